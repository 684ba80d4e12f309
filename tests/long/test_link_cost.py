"""What a cluster link costs: its CPU against a follower's for the same bytes, and its lag."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from figures import cpu_seconds, show, touch_memory

import wire
from admin import Admin
from batches import record, with_header
from cluster import eventually
from links import Link, cluster_in
from raw_client import LATEST, Topic, new_topic

ROUNDS, SECONDS, BYTES_A_SECOND, PARTITIONS = 5, 6, 50e6, range(4)


@pytest.fixture
def link(tmp_path):
    """The source's broker 2 is a follower and nothing else."""
    settings = {"num.shards": 1, "reassignment.yield.enable": "false"}
    with (
        cluster_in(tmp_path, "source", 2, settings, dedicated_controller=True) as source,
        cluster_in(tmp_path, "target", 1, settings) as target,
    ):
        yield Link(source, target)


def create(link, suffix, replicas):
    entry = new_topic(link.named(suffix), -1, -1, on=[replicas] * len(PARTITIONS))
    result = Admin(link.source.brokers[1]).try_create(entry, timeout_ms=30_000)
    assert result.error_code == wire.NONE, result
    return Topic(result.name, result.topic_id)


def produce(link, topic, batch_bytes):
    """Writes as an idempotent producer does, at the benchmark's rate."""
    client, count = Admin(link.source.brokers[1]), batch_bytes // 1000
    producer = client.request("InitProducerId", transactional_id=None).producer_id
    body, began = b"".join(record(bytes(990), n) for n in range(count)), time.monotonic()
    pause = len(PARTITIONS) * len(body) / BYTES_A_SECOND
    for step in range(int(SECONDS / pause)):
        time.sleep(max(0, began + step * pause - time.monotonic()))
        batch = with_header(body, count, sender=(producer, 0, step * count))
        client.append_each(topic, dict.fromkeys(PARTITIONS, batch))
    assert time.monotonic() - began < 1.1 * SECONDS, "the machine cannot keep the rate"


def lag(source, copy, topic):
    """How long the copy takes to reach where the source ends now."""
    began = time.monotonic()
    for index, end in [(it, source.offset_at(topic, LATEST, it).offset) for it in PARTITIONS]:
        while copy.offset_at(topic, LATEST, index).offset < end:
            time.sleep(0.02)
    return time.monotonic() - began


def remove(link, topic):
    link.do("delete", "--yes")
    for cluster in link.source, link.target:
        assert Admin(cluster.brokers[1]).delete(topic.name).error_code == wire.NONE


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("batch_bytes", [16_000, 128_000])
def test_a_link_beside_a_follower(link, batch_bytes):
    nodes, ratios, lags = [link.target.brokers[1], link.source.brokers[2]], [], []
    source, copy = Admin(link.source.brokers[1]), Admin(link.target.brokers[1])
    for number in range(ROUNDS):
        topic = create(link, number, [1, 2])
        link.create().await_copied(topic.name)
        before = [cpu_seconds(node) for node in nodes]
        with ThreadPoolExecutor() as pool:
            producing = pool.submit(produce, link, topic, batch_bytes)
            while not producing.done():
                time.sleep(0.3)
                lags.append(lag(source, copy, topic))
            producing.result()
        linked, followed = (cpu_seconds(it) - at for it, at in zip(nodes, before, strict=True))
        ratios.append(linked / followed)
        remove(link, topic)
    show(f"batches of {batch_bytes} bytes at 50 MB/s: CPU against a follower's", ratios)
    show("lag in seconds", lags)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("batch_bytes", [16_000, 128_000])
def test_a_link_and_a_new_replica_copy_a_backlog(link, batch_bytes):
    node, follower, ratios = link.target.brokers[1], link.source.brokers[2], []
    source, copy = Admin(link.source.brokers[1]), Admin(node)
    for number in range(ROUNDS):
        produce(link, topic := create(link, number, [1]), batch_bytes)
        touch_memory(2 << 30)
        before = cpu_seconds(follower)
        added = [{"partition_index": index, "replicas": [1, 2]} for index in PARTITIONS]
        source.request(
            "AlterPartitionReassignments", topics=[{"name": topic.name, "partitions": added}]
        )
        eventually(lambda: not source.reassignments(), "the replicas have caught up")
        followed = cpu_seconds(follower) - before
        touch_memory(2 << 30)
        before = cpu_seconds(node)
        link.create()
        lag(source, copy, topic)
        ratios.append((cpu_seconds(node) - before) / followed)
        remove(link, topic)
    show(f"a backlog in batches of {batch_bytes} bytes: CPU against a follower's", ratios)
