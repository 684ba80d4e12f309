"""What a cluster does with nothing set, and with settings that only some nodes' files have."""

import contextlib

import wire
from admin import Admin, place
from clients import values, write
from cluster import Cluster, eventually
from open_transactions import begin, transactional
from raw_client import BROKER_RESOURCE, fresh_name, new_topic
from wire import batch

MIN_ISR = "min.insync.replicas"
INTERNAL = ["__consumer_offsets", "__transaction_state"]
SET_BY_THE_RIG = ["offsets.topic.replication.factor", "transaction.state.log.replication.factor"]
SET_BY_THE_RIG += ["transaction.state.log.min.isr"]


def unset(cluster):
    for node in cluster.nodes.values():
        node.configure(dict.fromkeys(SET_BY_THE_RIG))


def shown(admin, name, *kind):
    return {key: config.value for key, config in admin.configs(name, *kind).items()}


def test_three_nodes_with_nothing_set_keep_an_acknowledged_record_on_two(start_cluster):
    cluster = start_cluster(prepare=unset)
    admin, (_, second, third) = Admin(cluster.brokers[1]), cluster.brokers.values()
    write(cluster, "automatic", [b"first"])
    created = admin.try_create(new_topic("requested", -1, -1), timeout_ms=30_000)
    assert {config.name: config.value for config in created.configs}[MIN_ISR] == "2"
    for name in ["automatic", "requested"]:
        assert len(cluster.partition(name).replicas) == 3
        assert shown(admin, name)[MIN_ISR] == "2"
    assert shown(admin, "1", BROKER_RESOURCE)["default.replication.factor"] == "3"

    pair = place(cluster, [1, 3])
    assert shown(admin, pair.name)[MIN_ISR] == "1"
    third.kill()
    admin.await_state(pair, isr=[1])
    assert admin.append(pair, batch([b"one of two is enough"])) == 0
    write(cluster, "automatic", [b"second"])
    assert values(cluster, "automatic") == [b"first", b"second"]
    assert b"second" in second.log_bytes("automatic")


def test_a_cluster_that_grows_gives_its_internal_topics_three_replicas(tmp_path):
    cluster = Cluster(tmp_path, brokers=4, dedicated_controller=True, settings={"num.shards": 1})
    unset(cluster)
    first, second, third, fourth = cluster.brokers.values()

    def isr_sizes():
        states = [state for name in INTERNAL for state in admin.describe(name).partitions]
        return {(len(state.replica_nodes), len(state.isr_nodes)) for state in states}

    with contextlib.ExitStack() as stack:
        stack.push(cluster)
        cluster.start(cluster.nodes[100], first)
        admin, early = Admin(first), cluster.create(replicas=-1)
        assert shown(admin, "1", BROKER_RESOURCE)["default.replication.factor"] == "1"
        producer = transactional(cluster, early)
        begin(producer, early, [b"open while the cluster grows"])
        admin.request("FindCoordinator", key_type=0, coordinator_keys=["readers"])
        eventually(lambda: len(admin.describe(INTERNAL[0]).partitions) == 4, "the topic is created")
        for size, joining in [(2, [second]), (3, [third, fourth])]:
            cluster.start(*joining)
            eventually(lambda size=size: isr_sizes() == {(size, size)}, f"each has {size}")
            assert {shown(admin, name)[MIN_ISR] for name in INTERNAL} == {str(size - 1)}
        producer.commit_transaction(30)
        assert len(cluster.partition(early).replicas) == 1

        trio = place(cluster, [1, 2, 3])
        second.stop()
        third.stop()
        admin.await_state(trio, isr=[1])
        assert admin.refusal(trio, batch([b"one of three"])) == wire.NOT_ENOUGH_REPLICAS


def test_cluster_wide_settings_are_in_force_and_reported_whichever_file_has_them(start_cluster):
    of_broker = {MIN_ISR: "2", "num.partitions": "3", "delete.topic.enable": "false"}
    of_controller = {"default.replication.factor": "1", "unclean.leader.election.enable": "true"}

    def prepare(cluster):
        cluster.nodes[100].configure(of_controller | {MIN_ISR: 1})
        cluster.brokers[2].configure(of_broker)

    cluster = start_cluster(2, dedicated_controller=True, prepare=prepare)
    topic, admin, second = place(cluster, [1, 2]), Admin(cluster.brokers[1]), cluster.brokers[2]
    assert shown(admin, "1", BROKER_RESOURCE).items() >= (of_broker | of_controller).items()
    assert shown(admin, topic.name)["unclean.leader.election.enable"] == "true"
    created = admin.try_create(new_topic(fresh_name(), -1, -1), timeout_ms=30_000)
    assert (created.num_partitions, created.replication_factor) == (3, 1)
    [refused] = admin.request("DeleteTopics", topics=[{"name": topic.name}]).responses
    assert refused.error_code == wire.TOPIC_DELETION_DISABLED

    second.stop()
    admin.await_state(topic, isr=[1])
    assert admin.refusal(topic, batch([b"too few"])) == wire.NOT_ENOUGH_REPLICAS
    assert admin.request("UnregisterBroker", broker_id=2).error_code == wire.NONE
    assert shown(admin, topic.name)[MIN_ISR] == "1"
    eventually(
        lambda: not admin.try_append(topic, batch([b"enough"])).error_code, "the batch is taken"
    )
