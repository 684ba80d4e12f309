"""A cluster link between two clusters, operated through `penstock link`."""

import json
import uuid

from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import ConfigResource

from clients import read, write
from cluster import Cluster, eventually
from commands import Commands

COMPACTED = {"cleanup.policy": "compact", "segment.bytes": 1000, "min.cleanable.dirty.ratio": 0}


def cluster_in(root, name, brokers=1, settings=None, **options):
    (root / name).mkdir(exist_ok=True)
    return Cluster(root / name, brokers, settings={"num.shards": 2} | (settings or {}), **options)


def contents(cluster, topic, isolation="read_committed"):
    """All that a consumer sees of each record, by partition and offset."""
    partitions = len(cluster.admin().list_topics(topic, timeout=10).topics[topic].partitions)
    return {
        (it.partition(), it.offset()): (it.timestamp(), it.key(), it.value(), it.headers())
        for it in read(cluster, topic, partitions, isolation_level=isolation)
    }


def setting(cluster, topic, name):
    admin, resource = cluster.admin(), ConfigResource("topic", topic)
    return admin.describe_configs([resource])[resource].result(30)[name].value


def commit(cluster, group, topic, offset, partition=0):
    admin, at = cluster.admin(), TopicPartition(topic, partition, offset, "a note")
    asked = ConsumerGroupTopicPartitions(group, [at])
    [done] = admin.alter_consumer_group_offsets([asked])[group].result(30).topic_partitions
    assert done.error is None


def committed(cluster, group):
    admin = cluster.admin()
    listed = admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])[group]
    return {(it.topic, it.partition): it.offset for it in listed.result(30).topic_partitions}


def consume(cluster, group, topic, count):
    """Reads `count` records as a member of the group, and commits."""
    settings = {"enable_auto_commit": False, "auto_offset_reset": "earliest"}
    consumer, read = Consumer(cluster.client(group_id=group, **settings)), []
    consumer.subscribe([topic])

    def has_all():
        read.extend(it.value() for it in consumer.consume(count - len(read), 0.5) if not it.error())
        return len(read) == count

    eventually(has_all, f"{count} records are read")
    consumer.commit(asynchronous=False)
    consumer.close()
    return read


def read_from(cluster, topic, offset, count):
    """Reads as an application does that stores its own offset. Returns the next one too."""
    consumer, read = Consumer(cluster.client(group_id="unused", enable_auto_commit=False)), []
    consumer.assign([TopicPartition(topic, 0, offset)])

    def has_all():
        read.extend(it for it in consumer.consume(count - len(read), 0.5) if not it.error())
        return len(read) == count

    eventually(has_all, f"{count} records are read")
    consumer.close()
    return [it.value() for it in read], read[-1].offset() + 1


def table(cluster, topic):
    latest = {key: value for _, key, value, _ in contents(cluster, topic).values()}
    return {key: value for key, value in latest.items() if value is not None}


def update_table(cluster, topic, round_):
    """Sets or deletes each of 40 keys several times, and returns their last values."""
    changes = [(b"%d" % (n % 40), b"%0100d" % (n + round_) if n % 7 else None) for n in range(600)]
    records = [{"key": key, "value": value} for key, value in changes]
    write(cluster, topic, records, batch_num_messages=5, compression_type="lz4")
    return dict(changes)


def transactional(cluster, name=None):
    producer = Producer(cluster.client(transactional_id=name or uuid.uuid4().hex))
    producer.init_transactions(30)
    return producer


def transact(producer, topic, values, commits=None):
    """Writes a transaction to partition 0, and leaves it open if `commits` is None."""
    producer.begin_transaction()
    for value in values:
        producer.produce(topic, value, partition=0)
    assert producer.flush(30) == 0
    if commits is not None:
        (producer.commit_transaction if commits else producer.abort_transaction)(30)


class Link:
    """The link copies the topics and groups whose names begin with its own."""

    def __init__(self, source, target, name=None):
        self.source, self.target, self.cli = source, target, Commands(target)
        self.name = name or f"link-{uuid.uuid4().hex[:8]}"

    def named(self, suffix):
        return f"{self.name}.{suffix}"

    def topic(self, suffix="topic", **options):
        """Creates a topic on the source."""
        return self.source.create(name=self.named(suffix), **options)

    def creation(self, *flags, sole=None):
        """With `sole`, the link is told of no other broker of the source."""
        bootstrap = f"{sole.host}:{sole.port}" if sole else self.source.bootstrap
        own = ("--topics", f"{self.name}.*", "--groups", f"{self.name}.*")
        return "link", "create", self.name, "--from", bootstrap, *own, *flags

    def create(self, *flags, **options):
        self.cli.raw(*self.creation(*flags, **options))
        return self

    def do(self, verb, *arguments):
        return self.cli.json("link", verb, self.name, *arguments)

    def refusal(self, verb, *arguments):
        return self.cli.refusal("link", verb, self.name, *arguments)

    def status(self):
        done = self.cli.run("link", "status", self.name, "--json")
        assert done.stdout, done
        status = json.loads(done.stdout)
        assert done.returncode == (not status["healthy"]), done
        return status

    def partitions(self, topic):
        return {it["name"]: it["partitions"] for it in self.status()["topics"]}[topic]

    def await_copied(self, topic):
        """Waits until the copy ends where the source does now."""
        described = Commands(self.source).json("topic", "describe", topic)["partitions"]
        ends = [partition["end_offset"] for partition in described]
        try:
            eventually(
                lambda: [it["copied_offset"] for it in self.partitions(topic)] == ends,
                f"{topic} is copied up to {ends}",
            )
        except AssertionError as failure:
            raise AssertionError(self.status()) from failure

    def await_stop(self, topic):
        """Returns why partition 0 has stopped."""
        eventually(lambda: self.partitions(topic)[0]["is_stopped"], f"{topic} has stopped")
        return self.partitions(topic)[0]["problem"]

    def await_remark(self, kind, *words):
        def lines():
            return [line for line in self.status()[kind] if all(word in line for word in words)]

        eventually(lines, f"one of the {kind} has {words}")

    def await_offsets(self, group, offsets):
        eventually(lambda: committed(self.target, group) == offsets, f"{group} is at {offsets}")

    def assert_same(self, topic):
        """Returns the committed records, once both sides have the same."""
        self.await_copied(topic)
        for isolation in "read_uncommitted", "read_committed":
            records = contents(self.source, topic, isolation)
            assert contents(self.target, topic, isolation) == records, isolation
        return records
