"""Real clients' transactions on three nodes, through kills and compaction."""

import asyncio
import itertools
import subprocess
import sys

import aiokafka
import kafka
import pytest
from confluent_kafka import Producer

from clients import numbered, read, values, write
from cluster import PROMPT_CLEANUP, SUPPORT, eventually
from open_transactions import begin, transactional
from txn_producer import batch_summary

PARTITIONS = 6
COMMITTED = {"isolation_level": "read_committed"}


@pytest.mark.timeout(300)
def test_every_input_is_copied_once_while_brokers_and_workers_are_killed(start_cluster, tmp_path):
    cluster = start_cluster(
        settings={"group.min.session.timeout.ms": 1000, "min.insync.replicas": 2}
    )
    source, sink = (cluster.create(PARTITIONS, 3) for _ in range(2))
    script, everyone, inputs = SUPPORT / "copying_worker.py", cluster.bootstrap, []

    def start(number):
        with (tmp_path / f"worker-{number}").open("ab") as log:
            command = [sys.executable, script, everyone, source, sink, f"{source}-{number}"]
            return subprocess.Popen(command, stdout=log, stderr=log)

    def feed():
        """Adds records and waits until the workers begin on them, so that a fault hits mid-work."""
        before = sum(len(node.log_bytes(sink, p)) for node in running() for p in range(PARTITIONS))
        more = numbered(1500, len(inputs))
        write(cluster, source, [{"value": value, "key": value} for value in more])
        inputs.extend(more)
        eventually(
            lambda: (
                sum(len(n.log_bytes(sink, p)) for n in running() for p in range(PARTITIONS))
                > before + 5000
            ),
            "the workers are copying",
            120,
        )

    def running():
        return [node for node in cluster.brokers.values() if node.running]

    def is_whole():
        topics = cluster.admin().list_topics(timeout=5).topics.values()
        return all(len(p.isrs) == 3 for topic in topics for p in topic.partitions.values())

    workers = [start(number) for number in range(2)]
    try:
        for node, number in zip(cluster.brokers.values(), itertools.cycle(range(2))):
            feed()
            node.kill()
            feed()
            workers[number].kill()
            workers[number].wait()
            workers[number] = start(number)
            cluster.start(node)
            eventually(is_whole, "every replica is in sync")
        expected = [b"copy of " + value for value in inputs]
        eventually(
            lambda: set(values(cluster, sink, PARTITIONS, **COMMITTED)) >= set(expected),
            "every input has been copied",
            120,
        )
        assert sorted(values(cluster, sink, PARTITIONS, **COMMITTED)) == expected
        assert [worker.poll() for worker in workers] == [None, None]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def test_compaction_removes_aborted_records_and_then_their_markers(single, node):
    config = {"cleanup.policy": "compact", "segment.bytes": 1000, "delete.retention.ms": 100}
    topic = single.create(config=config | {"min.cleanable.dirty.ratio": 0.01})
    producer = Producer(single.client(transactional_id=topic))
    producer.init_transactions(60)
    for value, end in [
        (b"kept", producer.commit_transaction),
        (b"aborted", producer.abort_transaction),
    ]:
        producer.begin_transaction()
        producer.produce(topic, value, key=b"key")
        assert producer.flush(30) == 0
        end(30)
    eventually(lambda: batch_summary(node.log_bytes(topic)).count("MARKER") == 2, "both have ended")
    padding = [{"key": value, "value": value * 30} for value in numbered(8)]
    write(single, topic, padding, batch_num_messages=1)
    first = [b"kept", "MARKER", padding[0]["value"]]
    eventually(lambda: batch_summary(node.log_bytes(topic))[:3] == first, "only the commit is left")
    eventually(lambda: not list(node.data.glob(f"{topic}-0/*.txnindex")), "so is no index")
    assert [record.value() for record in read(single, topic, **COMMITTED)][:2] == first[::2]


def test_markers_and_tombstones_wait_for_a_replica_that_is_away(start_cluster):
    cluster = start_cluster(settings=PROMPT_CLEANUP)
    config = {"cleanup.policy": "compact", "segment.bytes": 1000, "delete.retention.ms": 0}
    config |= {"min.cleanable.dirty.ratio": 0.01, "min.insync.replicas": 1}
    # `witness` has no replica offline, so it shows when `topic` would have been compacted.
    topic, witness = (cluster.create(on=on, config=config) for on in ([1, 2], [1]))
    leader, away = cluster.brokers[1], cluster.brokers[2]
    producers = {name: transactional(cluster, name) for name in (topic, witness)}
    for name, producer in producers.items():
        write(cluster, name, [{"key": b"gone", "value": b"deleted"}])
        begin(producer, name, [b"aborted"], key=b"key")
    away.stop()
    cluster.await_isr(topic, [1])
    padding = [{"key": value, "value": value * 30} for value in numbered(8)]
    for name, producer in producers.items():
        producer.abort_transaction(60)
        eventually(
            lambda name=name: "MARKER" in batch_summary(leader.log_bytes(name)),
            "the transaction has ended",
        )
        write(cluster, name, [{"key": b"gone", "value": None}, *padding], batch_num_messages=1)
    expected = [record["value"] for record in padding]
    eventually(
        lambda: batch_summary(leader.log_bytes(witness)) == expected, "the witness is compacted"
    )
    assert batch_summary(leader.log_bytes(topic))[-10:] == ["MARKER", b"", *expected]
    cluster.start(away)
    cluster.await_isr(topic, [1, 2])
    eventually(
        lambda: batch_summary(leader.log_bytes(topic)) == expected, "compaction removes the markers"
    )
    leader.stop()
    cluster.leader(topic)
    state = {record.key(): record.value() for record in read(cluster, topic, **COMMITTED)}
    assert [value for value in state.values() if value] == expected


def test_kafka_python_and_aiokafka_commit_abort_and_read_committed(shared_cluster):
    topic = shared_cluster.create(2, 3)
    producer = kafka.KafkaProducer(
        bootstrap_servers=shared_cluster.bootstrap.split(","), transactional_id=topic
    )
    producer.init_transactions()
    for value, end in [(b"a", producer.commit_transaction), (b"x", producer.abort_transaction)]:
        producer.begin_transaction()
        for partition in range(2):
            producer.send(topic, value, partition=partition).get(30)
        end()
    producer.close()

    async def again():
        async with aiokafka.AIOKafkaProducer(
            bootstrap_servers=shared_cluster.bootstrap, transactional_id=topic
        ) as other:
            for value, end in [
                (b"y", other.abort_transaction),
                (b"b", other.commit_transaction),
            ]:
                await other.begin_transaction()
                for partition in range(2):
                    await other.send_and_wait(topic, value, partition=partition)
                await end()
        reading = {"bootstrap_servers": shared_cluster.bootstrap, "auto_offset_reset": "earliest"}
        async with aiokafka.AIOKafkaConsumer(topic, **reading, **COMMITTED) as consumer:
            return [(await asyncio.wait_for(consumer.getone(), 30)).value for _ in range(4)]

    assert sorted(asyncio.run(again())) == [b"a", b"a", b"b", b"b"]
