"""Measures what an open console costs a node with 5,000 partitions and a group on all of them."""

import os
import time
from pathlib import Path

from confluent_kafka import Consumer, TopicPartition

from clients import write
from cluster import Cluster, eventually
from monitoring import http_port, with_http

TOPICS, PARTITIONS, SECONDS = 50, 100, 30
# Checkpoints are put off, since those of the new logs would count as the console's cost.
HOUR_MS = 3_600_000
PAGES = ["", "topics", "topic?name=t0", "cache", "groups", "group?name=all"]


def cpu_seconds(node):
    user, system = Path(f"/proc/{node.process.pid}/stat").read_text().rsplit(")")[1].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def test_what_each_page_costs(tmp_path, window):
    with Cluster(
        tmp_path, settings=with_http(log_flush_offset_checkpoint_interval_ms=HOUR_MS)
    ) as cluster:
        node = cluster.brokers[1]
        for topic in (topics := [cluster.create(PARTITIONS, name=f"t{n}") for n in range(TOPICS)]):
            write(cluster, topic, [{"value": b"v", "partition": n} for n in range(PARTITIONS)])
        consumer = Consumer(cluster.client(group_id="all"))
        offsets = [TopicPartition(topic, n, 1) for topic in topics for n in range(PARTITIONS)]
        eventually(lambda: consumer.commit(offsets=offsets, asynchronous=False), "a commit")
        consumer.close()
        for page in PAGES:
            window.goto(f"http://127.0.0.1:{http_port(node)}/#/{page}")
            window.wait_for_selector("main:not([aria-busy]) .card")
            assert window.locator(".notes, #outage p").count() == 0
            before = cpu_seconds(node)
            time.sleep(SECONDS)
            print(f"\n#/{page}: {(cpu_seconds(node) - before) / SECONDS:.1%} of a core", end="")
