"""Connections and replicas that move between shards, and budgets that many shards share."""

import os
import re
from pathlib import Path

import pytest
from confluent_kafka.admin import NewTopic

import wire
from batches import values_in
from cluster import Cluster, eventually, penstock
from hot_partitions import HOT, PARTITIONS, HotPartitions
from monitoring import Scrape, give_each_http, with_http
from raw_client import FOREVER_MS, RawClient, by_partition, fetch_request
from wire import batch


def connections_moved(node):
    return Scrape(node)("shard_connections_moved_total")


def on_each_shard(node):
    """Two connections, which a node with two shards and no other client puts on both."""
    eventually(lambda: Scrape(node)("shard_connections") == 0, "earlier clients have gone")
    return [RawClient(node), RawClient(node)]


def test_shards_hand_out_producer_ids_from_one_block(start_node):
    node = start_node(with_http())
    request = {"transactional_id": None, "transaction_timeout_ms": 60_000}
    clients = on_each_shard(node) * 2
    ids = [client.request("InitProducerId", 4, **request).producer_id for client in clients]
    assert ids == [0, 1, 2, 3]


@pytest.mark.parametrize("protocol", [None, "SASL_SSL"])
def test_a_consumer_moves_to_its_partitions_shard_and_keeps_its_session(start_cluster):
    node = start_cluster(1, settings=with_http()).brokers[1]
    readers = on_each_shard(node)
    writer = RawClient(node)
    topic = writer.create(3)
    opening = fetch_request(topic, {0: 0, 2: 0}, session_epoch=0)
    sessions = [reader.request("Fetch", **opening).session_id for reader in readers]
    offsets = {0: 0, 2: 0}
    for epoch in range(1, 61):
        # Partition 2 is idle until the end, so only a watch that has moved too can deliver it.
        partition, value = (0 if epoch < 60 else 2), b"%04000d" % epoch
        request = fetch_request(topic, {0: offsets[0]}, max_wait_ms=FOREVER_MS, session_epoch=epoch)
        pending = [
            reader.send_request("Fetch", **request, session_id=session)
            for reader, session in zip(readers, sessions, strict=True)
        ]
        offsets[partition] = writer.append(topic, batch([value]), partition) + 1
        for reader, one in zip(readers, pending, strict=True):
            assert values_in(by_partition(reader.read_response(one))[partition].records) == [value]
    owner = max(sample.value for sample in Scrape(node).samples("shard_connections"))
    assert owner == 3 and connections_moved(node) >= 1


def write_in_pipelines(node):
    writers = on_each_shard(node)
    topic = writers[0].create()
    for number, writer in enumerate(writers):
        values = [b"%d" % (number * 1000 + n) for n in range(1000)]
        pending = [writer.send_produce(topic.name, batch([value])) for value in values]
        wanted = [(wire.NONE, int(value)) for value in values]
        assert [writer.produced(one) for one in pending] == wanted
    return writers


def test_a_pipeline_of_produces_keeps_its_order_as_its_connection_moves(start_node):
    node = start_node(with_http())
    writers = write_in_pipelines(node)
    assert connections_moved(node) >= 1
    assert Scrape(node)("shard_connections") == len(writers)


@pytest.mark.parametrize("before", range(14, 19))
def test_a_connection_does_not_move_away_from_a_batch_that_it_must_retry(start_node, before):
    """One value of `before` has the rejected batch come just as its connection is due to move."""
    writers = on_each_shard(start_node(with_http()))
    topic = writers[0].create(config={"max.message.bytes": 1000}).name
    for writer, producer in [(one, one.new_producer_id()) for one in writers]:
        assert {writer.produce(topic, batch([b"x"])).error for _ in range(before)} == {wire.NONE}
        first, second = (batch([bytes(size)], producer, 0, n) for n, size in enumerate([2000, 1]))
        assert writer.produce(topic, first).error == wire.MESSAGE_TOO_LARGE
        assert writer.produce(topic, second).error == wire.OUT_OF_ORDER_SEQUENCE_NUMBER


def test_without_balancing_no_connection_moves(start_node):
    node = start_node(with_http(shard_balance_enable="false"))
    write_in_pipelines(node)
    assert connections_moved(node) == 0


def test_hot_replicas_move_to_an_idle_shard_and_no_producer_notices(start_cluster):
    cluster = start_cluster(prepare=give_each_http)
    admin, nodes = cluster.admin(), cluster.brokers.values()
    topic = NewTopic("hot", PARTITIONS, replica_assignment=[[1, 2, 3]] * PARTITIONS)
    admin.create_topics([topic])["hot"].result(30)
    for node in nodes:
        eventually(lambda n=node: cluster.partition("hot", via=n), "every node has the topic")
    traffic = HotPartitions(cluster, "hot", batch_num_messages=1)

    def have_all_moved_some():
        traffic.write()
        return all(Scrape(node)("shard_replicas_moved_total") for node in nodes)

    eventually(have_all_moved_some, "the leader and the followers have moved replicas", 120)
    traffic.write()
    traffic.verify()
    for partition in HOT:
        logs = [node.log_bytes("hot", partition) for node in nodes]
        assert logs[0] == logs[1] == logs[2]


def test_the_limit_on_fetch_sessions_is_the_whole_nodes(start_node):
    node = start_node({"num.shards": 64, "max.incremental.fetch.session.cache.slots": 3})
    readers = [RawClient(node) for _ in range(5)]
    opening = fetch_request(readers[0].create(), {0: 0}, session_epoch=0)
    has_session = [reader.request("Fetch", **opening).session_id != 0 for reader in readers]
    assert has_session == [True] * 3 + [False] * 2
    readers[0].close()
    eventually(lambda: readers[4].request("Fetch", **opening).session_id, "the slot is free")


@pytest.mark.skipif(
    [*map(int, re.findall(r"\d+", os.uname().release)[:2])] < [6, 15],
    reason="older kernels count every wait in a ring as iowait",
)
def test_an_idle_shard_waits_in_its_own_ring_and_not_as_iowait(start_node, monkeypatch):
    monkeypatch.delenv("KAFKA_IO_BACKEND", raising=False)
    io_uring_enter, no_iowait = "426", 1 << 7
    node, waits = start_node({"num.shards": 1, "io.backend": "io_uring"}), []
    threads = Path(f"/proc/{node.process.pid}/task").iterdir()
    shard = min(
        (it for it in threads if (it / "comm").read_text() == "shard-0\n"),
        key=lambda it: int(it.name),
    )

    def sample():
        call, *arguments = (shard / "syscall").read_text().split()
        if call == io_uring_enter and int(arguments[2], 16):
            waits.append(int(arguments[3], 16))
        return len(waits) == 10

    eventually(sample, "the shard waits")
    assert all(flags & no_iowait for flags in waits)


def test_without_smt_siblings_each_core_has_one_pinned_shard(tmp_path):
    with Cluster(tmp_path, settings={"shard.smt.siblings.enable": "false"}) as cluster:
        threads = Path(f"/proc/{cluster.brokers[1].process.pid}/task").iterdir()
        named = {(it / "comm").read_text(): int(it.name) for it in threads}
        shards = [thread for name, thread in named.items() if name.startswith("shard-")]
        cpus = [os.sched_getaffinity(shard) for shard in shards]
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {Path(siblings.format(*one)).read_text() for one in cpus}
    assert {len(one) for one in cpus} == {1} and len(cores) == len(shards)


@pytest.mark.parametrize("setting", ["shard.smt.siblings.enable", "shard.irq.cpus.enable"])
def test_a_list_of_cpus_beside_a_rule_for_choosing_them_is_refused(tmp_path, setting):
    node = Cluster(tmp_path).brokers[1]
    node.configure({"shard.cpus": min(os.sched_getaffinity(0)), setting: "false"})
    result = penstock("start", node.config)
    assert result.returncode != 0 and f"{setting}=false has no effect beside" in result.stderr
