"""A move from three nodes of the Apache Kafka in KAFKA_HOME, with nodes killed on both sides."""

import os
import shutil
import subprocess

import pytest

from clients import numbered, values, write
from cluster import PROMPT_CLEANUP, eventually
from links import (
    COMPACTED,
    Link,
    cluster_in,
    consume,
    contents,
    read_from,
    table,
    transact,
    transactional,
    update_table,
)
from raw_client import Topic
from steady_load import Load

KAFKA_HOME = os.environ.get("KAFKA_HOME")
REPLICATED = {"default.replication.factor": 3, "min.insync.replicas": 2}
pytestmark = pytest.mark.skipif(not KAFKA_HOME, reason="KAFKA_HOME names no Kafka distribution")


@pytest.fixture
def link(tmp_path):
    source = cluster_in(tmp_path, "kafka", 3, REPLICATED | PROMPT_CLEANUP)
    # A blank KAFKA_JMX_OPTS keeps the scripts from opening a JMX port.
    launcher = ["env", "KAFKA_JMX_OPTS= ", "KAFKA_HEAP_OPTS=-Xmx512m", f"LOG_DIR={tmp_path}"]
    launcher.append("KAFKA_JVM_PERFORMANCE_OPTS=-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
    for node in source.nodes.values():
        shutil.rmtree(node.data)
        node.launcher, node.command = launcher, [f"{KAFKA_HOME}/bin/kafka-server-start.sh"]
        format_ = [
            f"{KAFKA_HOME}/bin/kafka-storage.sh",
            "format",
            "-t",
            source.id,
            "-c",
            node.config,
        ]
        subprocess.run(launcher + format_, check=True, capture_output=True)
    with source, cluster_in(tmp_path, "penstock", 3, REPLICATED | PROMPT_CLEANUP) as target:
        yield Link(source, target)


@pytest.mark.timeout(1200)
def test_consumers_read_every_record_once_across_a_move(link):
    source, target, group = link.source, link.target, link.named("group")
    topic, ledger = link.topic(replicas=3), link.topic("ledger", replicas=3)
    keyed = link.topic(
        "keyed", partitions=2, replicas=3, config=COMPACTED | {"segment.bytes": 5000}
    )
    producer, expected, latest = transactional(source), [], {}

    latest |= update_table(source, keyed, 0)
    eventually(lambda: len(contents(source, keyed)) < 600, "Kafka has compacted the topic")
    link.create().await_copied(topic)
    with Load(source, Topic(topic, None)) as load:
        for round_, side in enumerate([source, target, source, target, source]):
            load.await_progress()
            latest |= update_table(source, keyed, round_)
            transact(producer, ledger, numbered(3, 3 * round_))
            node = side.leader(ledger if round_ == 2 else topic)
            node.kill()
            load.await_progress()
            (producer.abort_transaction if round_ % 2 else producer.commit_transaction)(120)
            expected += [] if round_ % 2 else numbered(3, 3 * round_)
            side.start(node)
            for name in topic, ledger, keyed:
                side.await_isr(name, [1, 2, 3])
        before = consume(source, group, topic, 500)
        stored, offset = read_from(source, ledger, 0, 4)
        load.check()
    transact(producer, ledger, [b"left open"])
    print(link.cli.raw("link", "promote", link.name).decode())
    print(link.cli.raw("link", "verify", link.name).decode())
    assert contents(target, topic) == contents(source, topic)
    assert table(target, keyed) == {key: value for key, value in latest.items() if value}
    write(target, topic, numbered(10, load.sent))
    after = consume(target, group, topic, load.sent + 10 - len(before))
    assert before + after == numbered(load.sent + 10)
    transact(transactional(target), ledger, [b"own"], True)
    rest, _ = read_from(target, ledger, offset, len(expected) + 1 - len(stored))
    assert stored + rest == [*expected, b"own"] == values(target, ledger)
