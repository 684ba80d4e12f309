"""What tiered storage costs producers, consumers of old records, moves and a node's start."""

import contextlib
import http.client
import json
import os
import socket
import socketserver
import threading
import time
from pathlib import Path

import pytest
from bystander import cpu_seconds, shard_cpu_file
from confluent_kafka import Consumer, TopicPartition
from figures import show, touch_memory

import wire
from admin import Admin, leading, place
from buckets import BUCKET, TIERED, Directory, S3Bucket, S3Server
from clients import write
from cluster import eventually
from raw_client import EARLIEST_LOCAL, LATEST, MIB, Topic

ROUNDS, DELAY_S = 5, 0.03


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        # The server stands for a service on other machines, and so yields the CPU.
        for task in Path(f"/proc/{server.process.pid}/task").iterdir():
            os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
        yield server


def await_eviction(admin, topic, partitions=1):
    def is_evicted(index):
        local, end = (admin.offset_at(topic, at, index).offset for at in (EARLIEST_LOCAL, LATEST))
        return local == end

    eventually(lambda: all(map(is_evicted, range(partitions))), "the local logs are empty", 300)


@contextlib.contextmanager
def pinned(pid, cpus):
    def pin(cpus):
        for task in Path(f"/proc/{pid}/task").iterdir():
            os.sched_setaffinity(int(task.name), cpus)

    before = os.sched_getaffinity(pid)
    pin(cpus)
    try:
        yield
    finally:
        pin(before)


def shard_seconds(node):
    return cpu_seconds(shard_cpu_file(node))


@pytest.mark.timeout(1800)
def test_producers_beside_uploads(start_cluster, s3, bench):
    bucket = S3Bucket(s3)
    settings = bucket.settings(remote_log_upload_interval_ms=600_000, num_shards=1)
    # The node has one core to itself, for its shard and its uploads. The client has the others.
    own, *others = sorted(os.sched_getaffinity(0))
    bucket.launcher = ["taskset", "--cpu-list", str(own), *bucket.launcher]
    cluster = start_cluster(1, settings=settings, prepare=bucket.prepare)
    flags = f"-b {cluster.bootstrap} --rate 20k --partitions 2 --warmup 1 --duration 5"
    flags += " --topic-config segment.bytes=16777216"

    def run(is_tiered):
        touch_memory(1 << 30)
        start = shard_seconds(cluster.brokers[1])
        result = bench.json(f"{flags} --topic-config remote.storage.enable={json.dumps(is_tiered)}")
        return result["produce_latency_ms"]["p99"], shard_seconds(cluster.brokers[1]) - start

    with pinned(s3.process.pid, others), pinned(os.getpid(), others):
        pairs = [(run(True), run(False)) for _ in range(2 * ROUNDS + 1)]
    for at, name in enumerate(["produce p99", "the shard's CPU"]):
        show(f"{name}, with uploads against without", [on[at] / off[at] for on, off in pairs])


class Delaying(socketserver.BaseRequestHandler):
    """Relays a connection, and holds back each GET."""

    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target)) as upstream:
            threading.Thread(target=self.relay_responses, args=[upstream], daemon=True).start()
            with contextlib.suppress(OSError):
                while data := self.request.recv(MIB):
                    time.sleep(DELAY_S * data.startswith(b"GET "))
                    upstream.sendall(data)

    def relay_responses(self, upstream):
        out, into = os.pipe()
        with contextlib.suppress(OSError), open(out), open(into, "w"):
            while size := os.splice(upstream.fileno(), into, MIB):
                while size:
                    size -= os.splice(out, self.request.fileno(), size)


@contextlib.contextmanager
def distant(port):
    """A port at which each GET takes 30 ms longer."""
    socketserver.ThreadingTCPServer.request_queue_size = 128
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Delaying) as relay:
        relay.target, relay.daemon_threads = port, True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield relay.server_address[1]
        relay.shutdown()


@pytest.mark.timeout(1800)
def test_a_consumer_of_old_records(start_cluster, s3):
    with distant(s3.port) as port:
        bucket, count = S3Bucket(s3, port), 32_768
        settings = bucket.settings(remote_log_upload_interval_ms=5000, num_shards=1)
        cluster = start_cluster(1, settings=settings, prepare=bucket.prepare)
        config = {"remote.storage.enable": "true", "local.retention.bytes": 0}
        name = cluster.create(config=config | {"segment.bytes": 128 * MIB})
        for _ in range(32):
            write(cluster, name, [os.urandom(1 << 16)] * (count // 32))
        await_eviction(Admin(cluster.brokers[1]), Topic(name, None))

        def download():
            connection = http.client.HTTPConnection("127.0.0.1", port)
            start, buffer = time.monotonic(), bytearray(MIB)
            for key in (key for key in bucket.keys() if key.endswith(".log")):
                connection.request("GET", f"/{BUCKET}/{bucket.prefix}/{key}")
                response = connection.getresponse()
                while response.readinto(buffer):
                    pass
            return time.monotonic() - start

        def consume():
            consumer = Consumer(cluster.client(group_id="unused", fetch_queue_backoff_ms=1))
            start, left = time.monotonic(), count
            consumer.assign([TopicPartition(name, 0, 0)])
            while left:
                left -= len(consumer.consume(min(left, 64), 30))
            seconds = time.monotonic() - start
            consumer.close()
            return seconds

        pairs = [(download(), consume()) for _ in range(ROUNDS)]
    show("a consumer's rate against a plain download's", [plain / ours for plain, ours in pairs])
    show("a consumer's MiB a second", [count / 16 / ours for _, ours in pairs])


@pytest.mark.timeout(1800)
def test_a_move_by_the_size_in_the_bucket(start_cluster, s3):
    bucket = S3Bucket(s3)
    cluster = start_cluster(settings=bucket.settings(num_shards=1), prepare=bucket.prepare)
    admin, values = Admin(cluster.brokers[1]), [os.urandom(1 << 16)] * 1024

    def stock(remote_parts):
        """A partition with 64 MiB on the disk, and so many times that in the bucket alone."""
        topic = place(cluster, [1], TIERED | {"segment.bytes": 64 * MIB})
        for _ in range(remote_parts):
            write(cluster, topic.name, values)
        await_eviction(admin, topic)
        assert admin.change(topic.name, {"local.retention.bytes": -2}) == wire.NONE
        write(cluster, topic.name, values)
        return topic

    def move(topic, node):
        start = time.monotonic()
        assert admin.try_reassign(topic, [node]) == wire.NONE
        leading(cluster.brokers[node], topic)
        return time.monotonic() - start

    small, large = stock(0), stock(15)
    ratios = [move(large, 2 + at % 2) / move(small, 2 + at % 2) for at in range(ROUNDS)]
    show("a move of 1 GiB, with 64 MiB local, against one of 64 MiB", ratios)


@pytest.mark.timeout(3600)
def test_a_start_by_the_number_of_segments(start_cluster, tmp_path):
    bucket, partitions = Directory(tmp_path / "bucket"), 4
    # A start replays the metadata log since its last snapshot, whatever wrote to it.
    snapshots = {"metadata.log.max.record.bytes.between.snapshots": 65_536}
    cluster = start_cluster(1, settings=bucket.settings(num_shards=1) | snapshots)
    name, node = (
        cluster.create(partitions, config=TIERED | {"segment.bytes": 100}),
        cluster.brokers[1],
    )
    topic, records = Topic(name, None), [{"value": b"x", "partition": at % 4} for at in range(1000)]

    def restart():
        node.stop()
        start = time.monotonic()
        cluster.start(node)
        eventually(lambda: not Admin(node).offset_at(topic, LATEST).error_code, "it leads")
        return time.monotonic() - start, node.anonymous_mib

    def grow(thousands):
        for _ in range(thousands):
            write(cluster, name, records, batch_num_messages=1)
            await_eviction(Admin(node), topic, partitions)
        return [restart() for _ in range(ROUNDS)]

    pairs = list(
        zip(grow(1), grow(int(os.environ.get("SEGMENTS", 100_000)) // 1000 - 1), strict=True)
    )
    segments = sum(key.endswith(".log") for key in bucket.keys())
    for at, figure in enumerate(["a start", "memory after a start"]):
        show(
            f"{figure}, with {segments} against 1,000", [many[at] / few[at] for few, many in pairs]
        )
