"""Partition reassignment and leader election."""

import pytest

import wire
from admin import UNCLEAN, Admin, await_replicas, leading, place
from cluster import eventually
from raw_client import BROKER_RESOURCE, every_version, unknown_topic
from wire import batch

BULK = [bytes([n]) * 500_000 for n in range(12)]


def filled(cluster, on, values=(b"a", b"b"), config=None):
    topic = place(cluster, on, config)
    leader = leading(cluster.brokers[on[0]], topic)
    for value in values:
        leader.append(topic, batch([value]))
    return topic


def await_removal(node, topic):
    eventually(lambda: not node.segments(topic.name), f"node {node.id} drops its copy")


@pytest.fixture
def throttle(shared_cluster):
    """Sets the leaders' or the followers' rate on every broker; None lifts it."""

    def set_rate(side, rate):
        key = f"{side}.replication.throttled.rate"
        for node in shared_cluster.brokers.values():
            admin = Admin(node)
            assert admin.change(str(node.id), {key: rate}, BROKER_RESOURCE) == wire.NONE
            if rate:
                admin.await_setting(str(node.id), key, rate, BROKER_RESOURCE)

    yield set_rate
    for side in "leader", "follower":
        set_rate(side, None)


@every_version("AlterPartitionReassignments")
def test_a_partition_moves_to_other_brokers_with_its_records(shared_cluster, version):
    topic, admin = filled(shared_cluster, [1]), Admin(shared_cluster.brokers[1])
    assert admin.try_reassign(topic, [3], version) == wire.NONE
    admin.await_state(topic, leader=3, isr=[3], replicas=[3])
    assert leading(shared_cluster.brokers[3], topic).values(topic) == [b"a", b"b"]
    await_removal(shared_cluster.brokers[1], topic)
    assert admin.refusal(topic, batch([b"late"])) == wire.NOT_LEADER_OR_FOLLOWER


@every_version("AlterPartitionReassignments")
def test_the_replication_factor_rises_and_falls(shared_cluster, version):
    topic, admin = filled(shared_cluster, [1]), Admin(shared_cluster.brokers[2])
    assert admin.try_reassign(topic, [1, 2, 3], version) == wire.NONE
    await_replicas(shared_cluster, topic, [1, 2, 3])
    assert admin.try_reassign(topic, [2, 3], version) == wire.NONE
    admin.await_state(topic, leader=2, isr=[2, 3], replicas=[2, 3])
    assert leading(shared_cluster.brokers[2], topic).values(topic) == [b"a", b"b"]
    await_removal(shared_cluster.brokers[1], topic)


@every_version("AlterPartitionReassignments")
def test_an_impossible_reassignment_is_refused_and_changes_nothing(shared_cluster, version):
    topic, admin = place(shared_cluster, [1, 2]), Admin(shared_cluster.brokers[3])
    for replicas in [], [1, 1], [1, 9], [-1]:
        assert admin.try_reassign(topic, replicas, version) == wire.INVALID_REPLICA_ASSIGNMENT
    assert admin.try_reassign(topic, None, version) == wire.NO_REASSIGNMENT_IN_PROGRESS
    assert admin.try_reassign(unknown_topic(), [1], version) == wire.UNKNOWN_TOPIC_OR_PARTITION
    if version >= 1:
        refusal = admin.try_reassign(topic, [1], version, allow_replication_factor_change=False)
        assert refusal == wire.INVALID_REPLICATION_FACTOR
    assert admin.state(topic).replica_nodes == [1, 2]


@pytest.mark.parametrize("side", ["leader", "follower"])
def test_a_throttle_holds_a_reassignment_back_until_it_is_removed(shared_cluster, throttle, side):
    held = filled(shared_cluster, [1, 2], BULK, {f"{side}.replication.throttled.replicas": "*"})
    free, admin = filled(shared_cluster, [1, 2], BULK), Admin(shared_cluster.brokers[1])
    throttle(side, 1000)
    assert admin.try_reassign(held, [1, 3]) == wire.NONE
    # An unthrottled reassignment of as much data, started later, serves as the control.
    assert admin.try_reassign(free, [1, 3]) == wire.NONE
    admin.await_state(free, replicas=[1, 3])
    assert admin.reassignments()[held.name] == ([1, 3, 2], [3], [2])
    assert len(shared_cluster.brokers[3].log_bytes(held.name)) < sum(map(len, BULK)) / 2
    # The follower that is in sync is not held back.
    assert admin.append(held, batch([b"meanwhile"])) == len(BULK)
    assert set(admin.state(held).isr_nodes) == {1, 2}
    throttle(side, None)
    await_replicas(shared_cluster, held, [1, 3])
    assert held.name not in admin.reassignments()
    assert admin.values(held) == [*BULK, b"meanwhile"]


@every_version("AlterPartitionReassignments")
def test_a_reassignment_is_listed_by_every_node_until_it_is_cancelled(
    shared_cluster, throttle, version
):
    topic = filled(shared_cluster, [1, 2], BULK, {"follower.replication.throttled.replicas": "0:3"})
    still, admin = place(shared_cluster, [1]), Admin(shared_cluster.brokers[2])
    throttle("follower", 1000)
    assert admin.try_reassign(topic, [3, 1], version) == wire.NONE
    named = [{"name": t.name, "partition_indexes": [0]} for t in (topic, still, unknown_topic())]
    for node in shared_cluster.brokers.values():
        asked = Admin(node)
        asked.await_state(topic, replicas=[3, 1, 2])
        assert asked.reassignments(topics=named) == {topic.name: ([3, 1, 2], [3], [2])}
        assert topic.name in asked.reassignments() and asked.reassignments(topics=named[1:]) == {}
    assert admin.try_reassign(topic, None, version) == wire.NONE
    assert set(admin.await_state(topic, leader=1, isr=[1, 2]).replica_nodes) == {1, 2}
    eventually(lambda: topic.name not in admin.reassignments(), "the move is no longer listed")
    await_removal(shared_cluster.brokers[3], topic)
    assert leading(shared_cluster.brokers[1], topic).values(topic) == BULK


@every_version("ElectLeaders")
def test_a_preferred_election_gives_leadership_to_the_first_replica(shared_cluster, version):
    named, unnamed = (filled(shared_cluster, [1, 2]) for _ in range(2))
    admin = Admin(shared_cluster.brokers[3])
    assert admin.elect(named, version=version) == wire.ELECTION_NOT_NEEDED
    assert admin.elect(unknown_topic(), version=version) == wire.UNKNOWN_TOPIC_OR_PARTITION
    for topic in named, unnamed:
        assert admin.try_reassign(topic, [2, 1]) == wire.NONE
        admin.await_state(topic, leader=1, replicas=[2, 1])
    assert admin.elect(named, version=version) == wire.NONE
    everything = admin.elect(None, version=version)
    assert everything[unnamed.name] == wire.NONE and named.name not in everything
    for topic in named, unnamed:
        assert leading(shared_cluster.brokers[2], topic).values(topic) == [b"a", b"b"]


@pytest.mark.parametrize("version", [1, 2])
def test_an_unclean_election_on_request_logs_the_offsets_given_up(start_cluster, version):
    cluster = start_cluster(2, dedicated_controller=True)
    first, second = cluster.brokers.values()
    topic, lost = filled(cluster, [1, 2]), place(cluster, [1])
    assert Admin(first).elect(topic, UNCLEAN, version) == wire.ELECTION_NOT_NEEDED
    second.stop()
    Admin(first).append(topic, batch([b"c", b"d", b"e"]))
    first.stop()
    cluster.start(second)
    admin = Admin(second)
    admin.await_state(topic, leader=-1)
    assert admin.elect(topic, version=version) == wire.PREFERRED_LEADER_NOT_AVAILABLE
    assert admin.elect(lost, UNCLEAN, version) == wire.ELIGIBLE_LEADERS_NOT_AVAILABLE
    assert admin.elect(topic, UNCLEAN, version) == wire.NONE
    assert leading(second, topic).append(topic, batch([b"new"])) == 2
    assert cluster.logged("WARN", "unclean election", topic.name, "giving up")
    cluster.start(first)
    await_replicas(cluster, topic, [1, 2])
    assert admin.values(topic) == [b"a", b"b", b"new"]
    assert cluster.logged("WARN", topic.name, "truncates offsets 2 to 4")


def test_allowing_unclean_elections_for_the_cluster_revives_a_partition_at_once(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True)
    first, second = cluster.brokers.values()
    allow = "unclean.leader.election.enable"
    topic, strict = filled(cluster, [1, 2]), filled(cluster, [1, 2], config={allow: "false"})
    second.stop()
    Admin(first).append(topic, batch([b"given up"]))
    first.stop()
    cluster.start(second)
    admin = Admin(second)
    admin.await_state(topic, leader=-1)
    assert admin.change("", {allow: "true"}, BROKER_RESOURCE) == wire.NONE
    assert leading(second, topic).values(topic) == [b"a", b"b"]
    assert cluster.logged("WARN", "unclean election", topic.name, "from offset 2 on")
    assert admin.state(strict).leader_id == -1


def test_a_preferred_leader_returns_on_its_own(start_cluster):
    cluster = start_cluster(settings={"leader.imbalance.check.interval.seconds": 1})
    topic, preferred = filled(cluster, [1, 2, 3]), cluster.brokers[1]
    preferred.stop()
    leading(cluster.brokers[2], topic).append(topic, batch([b"c"]))
    cluster.start(preferred)
    assert leading(preferred, topic).values(topic) == [b"a", b"b", b"c"]
