"""What a reassignment costs producers, when it yields to them and when it does not."""

import os
import statistics
import time

import pytest
from confluent_kafka import Producer

import wire
from admin import Admin, place
from clients import write
from raw_client import BROKER_RESOURCE

GIB = float(os.environ.get("MOVE_GIB", 2))
ROUNDS = 3
RECORD = bytes(1024)


def produce(producer, topic, rate, is_over):
    """Returns the records a second, and the median and the 99th percentile in milliseconds. Without
    a rate, 500 records are in flight."""
    latencies, start, sent, next_check = [], time.monotonic(), 0, 0

    def delivered(error, message):
        assert error is None
        latencies.append(message.latency() * 1000)

    while (elapsed := time.monotonic() - start) < next_check or not is_over(elapsed):
        next_check = max(next_check, int(elapsed * 2 + 1) / 2)
        while sent < (elapsed * rate if rate else len(latencies) + 500):
            producer.produce(topic.name, RECORD, on_delivery=delivered)
            sent += 1
        producer.poll(0.001)
    assert producer.flush(60) == 0 and len(latencies) == sent
    percentiles = statistics.quantiles(latencies, n=100)
    return elapsed, sent / elapsed, percentiles[49], percentiles[98]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("rate", [2000, None], ids=["paced", "flat out"])
def test_producers_beside_a_reassignment(start_cluster, rate):
    # At the default intervals, a release build fills the disk before retention deletes anything.
    retention = {"log.retention.check.interval.ms": 1000, "log.segment.delete.delay.ms": 0}
    cluster = start_cluster(3, settings={"num.shards": 1} | retention)
    admin, bulk = Admin(cluster.brokers[1]), place(cluster, [1], {})
    busy = place(cluster, [1, 2, 3], {"retention.bytes": 1 << 27, "segment.bytes": 1 << 26})
    for _ in range(int(GIB * 8)):
        write(cluster, bulk.name, [bytes(1 << 19)] * 256)
    producer, home = Producer(cluster.client(acks="all", linger_ms=1)), 1
    runs = {"no move": [], "a move that yields": [], "a move at full speed": []}
    for _ in range(ROUNDS):
        for name, yields in ("a move that yields", "true"), ("a move at full speed", "false"):
            change = {"reassignment.yield.enable": yields}
            assert admin.change("", change, BROKER_RESOURCE) == wire.NONE
            runs["no move"].append(produce(producer, busy, rate, lambda elapsed: elapsed > 4))
            home = home % 3 + 1
            assert admin.try_reassign(bulk, [home]) == wire.NONE
            runs[name].append(produce(producer, busy, rate, lambda _: not admin.reassignments()))
    for name, figures in runs.items():
        for seconds, records, median, slow in figures:
            print(f"{name}: {seconds:.1f} s, {records:.0f}/s, p50 {median:.1f} p99 {slow:.1f} ms")
