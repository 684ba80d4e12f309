"""An application changes its group protocol by a rolling restart, there and back."""

import pytest
from confluent_kafka import Consumer

from cluster import Cluster, eventually
from members import Group

PARTITIONS = 6
EAGER = {"partition_assignment_strategy": "range", "heartbeat_interval_ms": 100}
COOPERATIVE = EAGER | {"partition_assignment_strategy": "cooperative-sticky"}
BROKER_ASSIGNED = {"group_protocol": "consumer"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {"group.initial.rebalance.delay.ms": 0, "group.consumer.heartbeat.interval.ms": 100}
    settings["offsets.topic.num.partitions"] = 1
    with Cluster(tmp_path_factory.mktemp("switch"), settings=settings) as running:
        yield running


class Application:
    """Three consumers in one thread, which note each partition that they take and give up."""

    def __init__(self, cluster, is_static):
        self.cluster, self.is_static = cluster, is_static
        self.topic = cluster.create(partitions=PARTITIONS)
        self.consumers, self.owners, self.clashes = {}, {}, []

    def restart(self, number, protocol):
        def take(_, partitions):
            indexes = [it.partition for it in partitions]
            self.clashes += [index for index in indexes if index in self.owners]
            self.owners |= dict.fromkeys(indexes, number)

        def give_up(_, partitions):
            for it in partitions:
                del self.owners[it.partition]

        if number in self.consumers:
            self.consumers[number].close()
        static = {"group_instance_id": f"app-{number}"} if self.is_static else {}
        consumer = Consumer(self.cluster.client(group_id=self.topic, **static, **protocol))
        consumer.subscribe([self.topic], on_assign=take, on_revoke=give_up)
        self.consumers[number] = consumer

    def await_balance(self):
        def is_balanced():
            messages = [consumer.poll(0.01) for consumer in self.consumers.values()]
            assert [it.error() for it in messages if it is not None] == self.clashes == []
            return sorted(self.owners.values()) == [0, 0, 1, 1, 2, 2]

        eventually(is_balanced, "each consumer has two partitions")


@pytest.mark.parametrize(
    ("classic", "is_static"),
    [(EAGER, False), (COOPERATIVE, False), (COOPERATIVE, True)],
    ids=["eager", "cooperative", "static"],
)
def test_a_rolling_restart_switches_protocol_and_no_partition_has_two_owners(
    cluster, classic, is_static
):
    application = Application(cluster, is_static)
    group = Group(cluster.brokers[1], application.topic)
    for number in range(3):
        application.restart(number, classic)
    application.await_balance()
    for protocol, kind in (BROKER_ASSIGNED, "consumer"), (classic, "classic"):
        for number in range(3):
            application.restart(number, protocol)
            application.await_balance()

        def has_switched(kind=kind):
            application.await_balance()
            return (group.listed().group_type, group.listed().group_state) == (kind, "Stable")

        eventually(has_switched, f"the group is a stable {kind} group")
    for consumer in application.consumers.values():
        consumer.close()
