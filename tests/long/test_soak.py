"""Three nodes under retention, compaction, tiered storage, groups, a share group, transactions and
faults, with every record checked. A fourth node is their standby. It and node 3 are never stopped,
so that their memory and descriptors show any leak.

SOAK_MINUTES sets the length, which is an hour by default.
"""

import collections
import itertools
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaException,
    Producer,
    ShareConsumer,
    TopicPartition,
)

from buckets import Directory
from commands import Commands
from links import Link, cluster_in

MINUTES = float(os.environ.get("SOAK_MINUTES", 60))
PARTITIONS, KEYS, FAULT_SECONDS = 6, 500, 45
SMALL = {"segment.bytes": 1 << 20}
SETTINGS = {
    "min.insync.replicas": 2,
    "log.retention.check.interval.ms": 5000,
    "log.cleaner.backoff.ms": 2000,
    "log.segment.delete.delay.ms": 1000,
    "offsets.retention.minutes": 1,
    "offsets.retention.check.interval.ms": 10_000,
    "offsets.topic.segment.bytes": 1 << 17,
    "transaction.state.log.segment.bytes": 1 << 17,
    "producer.id.expiration.ms": 600_000,
    "metadata.log.max.record.bytes.between.snapshots": 1 << 14,
    # The default cache takes half the run to fill, which would look like a leak.
    "remote.log.cache.bytes": 32 << 20,
}


def persist(call, *arguments):
    while True:
        try:
            return call(*arguments)
        except KafkaException as error:
            if not error.args[0].retriable():
                raise


class Soak:
    def __init__(self, cluster):
        self.cluster, self.is_over, self.is_written = cluster, threading.Event(), threading.Event()
        self.client = cluster.client()
        # Maps each topic to its record counts by partition, or to its latest values by key.
        self.written = collections.defaultdict(collections.Counter)
        tiered = {"remote.storage.enable": "true", "local.retention.bytes": 1 << 20}
        for topic, more in ("plain", tiered), ("ledger", {}):
            config = SMALL | {"retention.bytes": 8 << 20} | more
            cluster.create(PARTITIONS, 3, config=config, name=topic)
        cluster.create(1, 3, config=SMALL | {"cleanup.policy": "compact"}, name="state")

    def write(self):
        failures = []
        report = {"on_delivery": lambda error, _: error and failures.append(error)}
        producer = Producer(self.client | {"enable.idempotence": True} | report)
        for number in itertools.count():
            partition, key = number % PARTITIONS, b"%d" % (number % KEYS)
            value = b"%-1000d" % self.written["plain"][partition]
            producer.produce("plain", value, partition=partition)
            producer.produce("state", b"%-200d" % number, key)
            self.written["plain"][partition] += 1
            self.written["state"][key] = number
            if number % 20 == 0 and (producer.poll(0), self.is_over.wait(0.04))[1]:
                break
        assert producer.flush(120) == 0 and not failures, failures[:3]

    def transact(self):
        # Closing an idle connection is what ends librdkafka's wait for a dead group coordinator.
        settings = {"transactional.id": "soak", "connections.max.idle.ms": 5000}
        producer = Producer(self.client | settings)
        group = Consumer(self.client | {"group.id": "carried"}).consumer_group_metadata()
        persist(producer.init_transactions)
        for number in itertools.takewhile(lambda _: not self.is_over.wait(0.05), itertools.count()):
            commits, counts = number % 5 > 0, self.written["ledger"]
            producer.begin_transaction()
            try:
                for partition in range(PARTITIONS):
                    value = b"%-1000d" % (counts[partition] if commits else -1)
                    producer.produce("ledger", value, partition=partition)
                offsets = [TopicPartition("plain", 0, number)]
                persist(producer.send_offsets_to_transaction, offsets, group)
                producer.flush()
                persist(producer.commit_transaction if commits else producer.abort_transaction)
                counts.update(range(PARTITIONS * commits))
            except KafkaException as error:
                assert error.args[0].txn_requires_abort(), error
                persist(producer.abort_transaction)

    def consumer(self, group, **settings):
        dotted = {name.replace("_", "."): value for name, value in settings.items()}
        return Consumer(self.client | {"group.id": group, "auto.offset.reset": "earliest"} | dotted)

    def read(self, topic, protocol):
        """A rebalance may show a record again, but only at the offset that it had."""
        consumer = self.consumer(topic, group_protocol=protocol)
        consumer.subscribe([topic])
        seen, offsets, idle_polls_left = collections.Counter(), {}, 120
        while not self.is_written.is_set() or seen != self.written[topic]:
            messages = [message for message in consumer.consume(1000, 0.5) if not message.error()]
            idle_polls_left -= self.is_written.is_set() and not messages
            assert idle_polls_left, f"{topic} has {seen} of {self.written[topic]}"
            for message in messages:
                if message.offset() > offsets.get(partition := message.partition(), -1):
                    assert int(message.value()) == seen[partition], (topic, message.offset())
                    seen[partition] += 1
                    offsets[partition] = message.offset()
        consumer.close()

    def share(self):
        """Every record must be delivered, in any order."""
        Commands(self.cluster).raw(
            "group", "alter", "queue", "-c", "share.auto.offset.reset=earliest"
        )
        below, ahead, idle_polls_left = collections.Counter(), set(), 240
        with ShareConsumer(self.client | {"group.id": "queue"}) as member:
            member.subscribe(["plain"])
            while not self.is_written.is_set() or below != self.written["plain"]:
                records = [record for record in member.poll(0.5) if not record.error()]
                idle_polls_left -= self.is_written.is_set() and not records
                assert idle_polls_left, f"the share group has {below} of {self.written['plain']}"
                for partition, number in ((it.partition(), int(it.value())) for it in records):
                    ahead.update([(partition, number)] * (number >= below[partition]))
                    while (partition, below[partition]) in ahead:
                        ahead.remove((partition, below[partition]))
                        below[partition] += 1

    def read_history(self):
        """Reads the oldest records of the tiered topic, whose values are their offsets."""
        for number in itertools.takewhile(lambda _: not self.is_over.wait(20), itertools.count()):
            consumer = self.consumer("history", enable_auto_commit=False)
            consumer.assign([TopicPartition("plain", number % PARTITIONS, OFFSET_BEGINNING)])
            records = [record for record in consumer.consume(3000, 10) if not record.error()]
            assert all(int(record.value()) == record.offset() for record in records)
            self.written["history"][0] += len(records)
            consumer.close()

    def come_and_go(self):
        for number in itertools.takewhile(lambda _: not self.is_over.wait(5), itertools.count()):
            consumer = self.consumer(f"passing-{number}")
            consumer.subscribe(["state"])
            consumer.consume(100, 5)
            consumer.close()

    def disturb(self):
        faults = itertools.cycle(itertools.product(("kill", "stop", "freeze"), (1, 2)))
        while not self.is_over.wait(FAULT_SECONDS):
            fault, victim = next(faults)
            node = self.cluster.brokers[victim]
            getattr(node, fault)()
            time.sleep(6)
            node.thaw() if fault == "freeze" else self.cluster.start(node)
            self.written["faults"][fault] += 1

    def check_state(self):
        consumer, found = self.consumer("last", enable_partition_eof=True), []
        consumer.assign([TopicPartition("state", 0, 0)])
        while not (message := consumer.poll(60)).error():
            found.append((message.key(), int(message.value())))
        assert dict(found) == self.written["state"]
        return len(found)


def usage(node):
    return round(node.anonymous_mib, 1), len(os.listdir(f"/proc/{node.process.pid}/fd"))


@pytest.mark.timeout(60 * MINUTES + 900)
def test_repeated_faults_lose_no_record_and_leak_nothing(tmp_path):
    settings = (
        Directory(tmp_path / "bucket").settings(remote_log_upload_interval_ms=60_000) | SETTINGS
    )
    with (
        cluster_in(tmp_path, "active", 3, settings) as cluster,
        cluster_in(tmp_path, "standby", 1, settings | {"min.insync.replicas": 1}) as standby,
    ):
        soak, samples, end = Soak(cluster), [], time.monotonic() + 60 * MINUTES
        link = Link(cluster, standby)
        link.cli.raw("link", "create", link.name, "--from", cluster.bootstrap)
        with ThreadPoolExecutor(8) as pool:
            jobs = (soak.write, soak.transact, soak.read_history, soak.come_and_go, soak.disturb)
            writers = [pool.submit(job) for job in jobs]
            readers = [pool.submit(soak.read, "plain", "classic"), pool.submit(soak.share)]
            readers.append(pool.submit(soak.read, "ledger", "consumer"))
            while time.monotonic() < end and not any(job.done() for job in writers + readers):
                samples.append(usage(cluster.brokers[3]) + usage(standby.brokers[1]))
                time.sleep(2)
            soak.is_over.set()
            failures = [job.exception() for job in writers]
            soak.is_written.set()
            failures += [job.exception() for job in readers]
        for telling in "ERROR", "the transaction of":
            print(*(cluster.logged(telling) + standby.logged(telling))[:10], sep="\n")
        assert not any(failures), failures
        print(
            {
                topic: soak.written[topic].total()
                for topic in ("plain", "ledger", "history", "faults")
            }
        )
        print(f"Compaction left {soak.check_state()} records of {KEYS} keys.")
        link.do("promote")
        print(link.cli.raw("link", "verify", link.name).decode())
    sixths = [samples[len(samples) * n // 6 : len(samples) * (n + 1) // 6] for n in range(6)]
    for column, name in enumerate(
        f"{node} {what}"
        for node in ("Node 3's", "The standby's")
        for what in ("MiB", "descriptors")
    ):
        medians = [statistics.median(sample[column] for sample in part) for part in sixths]
        print(f"{name}, by sixth of the run:", *medians)
        assert medians[-1] <= 1.25 * max(medians[1:3]), f"{name} leak"
