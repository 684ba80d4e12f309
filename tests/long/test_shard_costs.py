"""Counts what each replicated batch costs three nodes, and measures how evenly hot partitions
spread over two shards and how soon an idle shard wakes. Counts are steady on a machine whose times
are not. `perf` needs root."""

import contextlib
import os
import statistics
import subprocess
import time
from collections import Counter, deque
from pathlib import Path

import pytest
from confluent_kafka.admin import NewTopic

import wire
from cluster import Cluster, eventually
from hot_partitions import PARTITIONS, HotPartitions
from monitoring import Scrape, give_each_http

BATCHES = 4000
# This is longer than a shard waits in its ring before it may park.
IDLE_SECONDS = 0.05
# The system calls that copy records into or out of the kernel, besides each replica's append.
COPYING = ["recvfrom", "sendto", "sendmsg", "preadv2"]


def counters(nodes):
    totals = Counter()
    for node in nodes:
        scrape = Scrape(node)
        totals["turns"] += scrape("shard_turns_total")
        totals["cross-core messages"] += scrape("shard_messages_total")
        for thread in Path(f"/proc/{node.process.pid}/task").glob("*/status"):
            status = dict(line.split(":", 1) for line in thread.read_text().splitlines())
            totals["wake-ups"] += int(status["voluntary_ctxt_switches"])
    return totals


@contextlib.contextmanager
def recording(nodes, path):
    events = ["raw_syscalls:sys_exit", *(f"syscalls:sys_exit_{name}" for name in COPYING)]
    pids = ",".join(str(node.process.pid) for node in nodes)
    command = ["perf", "record", "-q", "-m", "16M", "-e", ",".join(events), "-p", pids, "-o", path]
    # perf starts `cat` once it records, and stops when `cat` ends.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*command, "--", "cat"], **pipes) as perf:
        perf.stdin.write(b"\n")
        assert perf.stdout.readline() == b"\n"
        yield


def system_calls(path):
    """How many system calls a recording has, and how many bytes the copying ones returned."""
    script = ["perf", "script", "-i", path, "-F", "trace:event,trace"]
    calls = copied = 0
    for line in subprocess.check_output(script, text=True).splitlines():
        if "raw_syscalls" in line:
            calls += 1
        elif (returned := int(line.split()[-1], 16)) < 1 << 31:
            copied += returned
    return calls, copied


def produce(connections, records, count, in_flight, partitions):
    pending = deque()
    for number in range(count + len(connections) * in_flight):
        if number >= len(connections) * in_flight:
            connection, sent = pending.popleft()
            assert connection.produced(sent).error == wire.NONE
        if number < count:
            round_, index = divmod(number, len(connections))
            partition = (round_ + index * in_flight) % partitions
            connection = connections[index]
            pending.append((connection, connection.send_produce("costs", records, partition)))


@pytest.mark.skipif(os.geteuid() != 0, reason="perf reads tracepoints only as root")
@pytest.mark.parametrize(
    ("kib", "connections", "in_flight", "partitions"),
    [(16, 1, 1, 1), (16, 4, 5, PARTITIONS), (128, 4, 5, PARTITIONS)],
)
def test_what_a_replicated_batch_costs(tmp_path, kib, connections, in_flight, partitions):
    give_each_http(cluster := Cluster(tmp_path, 3, settings={"num.shards": 2}))
    with cluster:
        nodes, admin = cluster.brokers.values(), cluster.admin()
        topic = NewTopic("costs", partitions, replica_assignment=[[1, 2, 3]] * partitions)
        admin.create_topics([topic])["costs"].result(30)
        eventually(lambda: cluster.partition("costs"), "the leader has the topic")
        clients = [wire.Connection(cluster.brokers[1]) for _ in range(connections)]
        records = wire.batch([bytes(1000)] * kib)
        produce(clients, records, BATCHES // 10, in_flight, partitions)
        before = counters(nodes)
        with recording(nodes, tmp_path / "perf.data"):
            produce(clients, records, BATCHES, in_flight, partitions)
        spent = counters(nodes)
    spent.subtract(before)
    spent["system calls"], copied = system_calls(tmp_path / "perf.data")
    spent["copies"] = copied / len(records) + len(nodes) * BATCHES
    each = ", ".join(f"{name} {total / BATCHES:.2f}" for name, total in spent.items())
    print(f"\n{kib} KB, {connections * in_flight} in flight: {each}")


@pytest.mark.parametrize(("producers", "records"), [(1, 5), (1, 200), (2, 5), (4, 200)])
def test_how_evenly_hot_partitions_spread(tmp_path, producers, records):
    give_each_http(cluster := Cluster(tmp_path, settings={"num.shards": 2}))
    with cluster:
        node, topic = cluster.brokers[1], cluster.create(PARTITIONS)
        traffic = HotPartitions(cluster, topic, producers, linger_ms=5)

        def loads_over(seconds):
            def used():
                return [it.value for it in Scrape(node).samples("shard_cpu_seconds_total")]

            before, end = used(), time.monotonic() + seconds
            while time.monotonic() < end:
                traffic.write(records)
            return [f"{(b - a) / seconds:.1%}" for a, b in zip(before, used(), strict=True)]

        at_first, _, after_30_s = loads_over(2), loads_over(28), loads_over(5)
        moved = Scrape(node)("shard_replicas_moved_total")
        print(f"\n{producers} x {records} KB: {at_first}, then {after_30_s}, by {moved:.0f} moves")
        assert moved > 0 and traffic.errors == []


def test_how_soon_an_idle_shard_wakes(tmp_path):
    """One connection writes to partitions on both shards, so every other write crosses cores."""
    medians = {}
    for backend in "io_uring", "epoll":
        (root := tmp_path / backend).mkdir()
        with Cluster(root, settings={"num.shards": 2, "io.backend": backend}) as cluster:
            topic, connection = cluster.create(2), wire.Connection(cluster.brokers[1])
            records, trips = wire.batch([b"x"]), ([], [])
            for number in range(100):
                time.sleep(IDLE_SECONDS)
                began = time.monotonic()
                assert connection.produce(topic, records, number % 2).error == wire.NONE
                trips[number % 2].append(time.monotonic() - began)
            medians[backend] = max(map(statistics.median, trips))
    ring, epoll = medians.values()
    print(f"\nto an idle shard: {ring * 1e6:.0f} µs on io_uring, {ring / epoll:.2f} times epoll's")
