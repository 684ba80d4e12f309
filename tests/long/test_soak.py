"""Three nodes under retention, compaction, groups, transactions and faults, with every record
checked. Node 3 is never stopped, so that its memory and descriptors show any leak.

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
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition

from cluster import Cluster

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
        for topic in ("plain", "ledger"):
            cluster.create(PARTITIONS, 3, config=SMALL | {"retention.bytes": 8 << 20}, name=topic)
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
    with Cluster(tmp_path, 3, settings=SETTINGS) as cluster:
        soak, samples, end = Soak(cluster), [], time.monotonic() + 60 * MINUTES
        with ThreadPoolExecutor(6) as pool:
            jobs = (soak.write, soak.transact, soak.come_and_go, soak.disturb)
            writers = [pool.submit(job) for job in jobs]
            readers = [pool.submit(soak.read, "plain", "classic")]
            readers.append(pool.submit(soak.read, "ledger", "consumer"))
            while time.monotonic() < end and not any(job.done() for job in writers + readers):
                samples.append(usage(cluster.brokers[3]))
                time.sleep(2)
            soak.is_over.set()
            failures = [job.exception() for job in writers]
            soak.is_written.set()
            failures += [job.exception() for job in readers]
        for telling in "ERROR", "the transaction of":
            print(*cluster.logged(telling)[:10], sep="\n")
        assert not any(failures), failures
        print({topic: soak.written[topic].total() for topic in ("plain", "ledger", "faults")})
        print(f"Compaction left {soak.check_state()} records of {KEYS} keys.")
    sixths = [samples[len(samples) * n // 6 : len(samples) * (n + 1) // 6] for n in range(6)]
    for column, name in enumerate(("MiB", "descriptors")):
        medians = [statistics.median(sample[column] for sample in part) for part in sixths]
        print(f"Node 3's {name}, by sixth of the run:", *medians)
        assert medians[-1] <= 1.25 * max(medians[1:3]), f"the node leaks {name}"
