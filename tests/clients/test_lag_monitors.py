"""Burrow, which reads commits from `__consumer_offsets` and asks for offsets in ListOffsets v0."""

import json
import os
import shutil
import socketserver
import struct
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import pytest
from confluent_kafka import Consumer, TopicPartition

from clients import numbered, write
from cluster import eventually, free_ports

BURROW = shutil.which("Burrow", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
CREATE, EXISTS = 1, 3


class ZooKeeper(socketserver.StreamRequestHandler):
    """A mock ZooKeeper. Burrow needs one to start, but only creates its root path there."""

    def frames(self):
        while size := self.rfile.read(4):
            yield self.rfile.read(int.from_bytes(size))

    def send(self, frame):
        self.wfile.write(struct.pack(">i", len(frame)) + frame)

    def handle(self):
        next(frames := self.frames())
        self.send(struct.pack(">iiqi16x", 0, 30_000, 1, 16))
        for frame in frames:
            request, kind = struct.unpack_from(">ii", frame)
            body = {CREATE: struct.pack(">i", 0), EXISTS: bytes(68)}.get(kind, b"")
            self.send(struct.pack(">iqi", request, 1, 0) + body)


@pytest.fixture
def zookeeper():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ZooKeeper) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_address[1]
        server.shutdown()


@pytest.mark.skipif(not BURROW, reason="Burrow is not installed")
def test_burrow_reports_a_groups_lag(single, zookeeper, tmp_path):
    topic, [port] = single.create(), free_ports(1)
    write(single, topic, numbered(10))
    consumer = Consumer(single.client(group_id="watched"))

    def lag():
        consumer.commit(offsets=[TopicPartition(topic, 0, 7, "note")], asynchronous=False)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{port}/v3/kafka/local/consumer/watched") as answer:
            [partition] = json.load(answer)["topics"][topic]
        return partition["offsets"][-1]["offset"], partition["current-lag"]

    consumer.commit(offsets=[TopicPartition(topic, 0, 7)], asynchronous=False)
    source = f'class-name="kafka"\nservers=["{single.bootstrap}"]\nclient-profile="recent"'
    (tmp_path / "burrow.toml").write_text(f"""
[general]
pidfile="{tmp_path}/pid"
[zookeeper]
servers=["127.0.0.1:{zookeeper}"]
[client-profile.recent]
kafka-version="2.0.0"
[cluster.local]
{source}
offset-refresh=1
[consumer.local]
{source}
cluster="local"
[httpserver.default]
address="127.0.0.1:{port}"
""")
    with (tmp_path / "burrow.log").open("w") as log:
        burrow = subprocess.Popen([BURROW, "-config-dir", tmp_path], stdout=log, stderr=log)
    try:
        assert eventually(lag, "Burrow knows the group", 30) == (7, 3)
    finally:
        burrow.kill()
        burrow.wait()
        consumer.close()
