"""The brokers' CPU time for draining one partition of 16 KB batches: eight share consumers against
one plain consumer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import Consumer, ShareConsumer, TopicPartition
from figures import cpu_seconds, show

from clients import write
from commands import Commands
from raw_client import fresh_name

ROUNDS, MEMBERS, BATCH_BYTES = 5, 8, 16_384
# Both clients' default `max.poll.records`.
POLL_RECORDS = 500
# The default `share.partition.max.record.locks`, which no fetch can exceed.
LARGE_POLL = 2000


def cluster_seconds(cluster):
    return sum(map(cpu_seconds, cluster.brokers.values()))


def drain_plainly(cluster, topic, count, **settings):
    settings |= {"group_id": "unused", "enable_auto_commit": False, "fetch_queue_backoff_ms": 1}
    consumer = Consumer(cluster.client(**settings))
    consumer.assign([TopicPartition(topic, 0, 0)])
    start = cluster_seconds(cluster)
    while count > 0:
        count -= len(consumer.consume(min(count, POLL_RECORDS), 30))
    spent = cluster_seconds(cluster) - start
    consumer.close()
    return spent


def drain_shared(cluster, topic, count, **settings):
    group, counts = fresh_name(), [0] * MEMBERS
    Commands(cluster).raw("group", "alter", group, "-c", "share.auto.offset.reset=earliest")

    def work(index):
        with ShareConsumer(cluster.client(group_id=group, **settings)) as member:
            member.subscribe([topic])
            while sum(counts) < count:
                counts[index] += len(member.poll(0.1))

    start = cluster_seconds(cluster)
    with ThreadPoolExecutor(MEMBERS) as pool:
        list(pool.map(work, range(MEMBERS)))
    assert sum(map(bool, counts)) > 1
    return cluster_seconds(cluster) - start


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize(("record_bytes", "count"), [(1024, 1 << 20), (100, 1 << 21)])
def test_what_a_share_group_costs(start_cluster, nodes, record_bytes, count):
    cluster = start_cluster(nodes, settings={"num.shards": 1})
    topic, value = cluster.create(replicas=nodes), bytes(record_bytes)
    for _ in range(count >> 15):
        write(cluster, topic, [value] * (1 << 15), batch_size=BATCH_BYTES, linger_ms=100)
    alike = {"max_partition_fetch_bytes": POLL_RECORDS * (record_bytes + 10) + BATCH_BYTES // 2}
    ratios = {"both at their defaults": [], "equal fetches": [], f"polls of {LARGE_POLL}": []}
    for _ in range(ROUNDS):
        shared, plain = drain_shared(cluster, topic, count), drain_plainly(cluster, topic, count)
        large = drain_shared(cluster, topic, count, max_poll_records=LARGE_POLL)
        found = (
            shared / plain,
            shared / drain_plainly(cluster, topic, count, **alike),
            large / plain,
        )
        for measured, ratio in zip(ratios.values(), found, strict=True):
            measured.append(ratio)
    for name, it in ratios.items():
        show(f"{nodes} nodes, {record_bytes} B records, against a plain consumer, {name}", it)
    print(f"The last drain took {shared:.2f} s of CPU.")
