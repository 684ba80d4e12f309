"""Writes the data directory and the bucket that a release leaves for later ones to open.

Usage: released.py VERSION. Run it once for each release, and never replace an archive.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

import wire
from buckets import Directory
from cluster import Cluster, eventually, penstock
from links import Link, cluster_in
from raw_client import RawClient
from secured import Security
from share_members import ACCEPT, REJECT, RELEASE, ShareGroup, ShareMember
from txn_producer import TxnProducerV2

ARCHIVES = Path(__file__).parents[1] / "released"
BUCKETS = ARCHIVES / "buckets"
# Each of these records fills a segment, and the bucket lists that many segments in pages.
TIERED_VALUES = [b"%-3000d" % number for number in range(300)]
CODECS = ("none", "gzip", "snappy", "lz4", "zstd")
PROTOCOLS = ("classic", "consumer")
KEPT = {"retention.ms": -1, "segment.bytes": 4096}
# These settings keep the offsets and transactions in an archive from expiring.
SETTINGS = {
    "offsets.retention.minutes": 2**31 - 1,
    "transaction.remove.expired.transaction.cleanup.interval.ms": 2**31 - 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
}


def secured_node(root, **settings):
    return Cluster(root, settings=SETTINGS | settings, security=Security(root, "SASL_PLAINTEXT"))


def command(cluster, line):
    login = ["-b", cluster.bootstrap, "--command-config", cluster.security.command_config()]
    result = penstock(*line.split(), *login)
    assert result.returncode == 0, result.stderr
    return result.stdout


def value(codec, number):
    return f"{codec} {number} ".encode() * 20


def write(cluster, numbers):
    for codec in CODECS:
        producer = Producer(cluster.client(compression_type=codec, enable_idempotence=True))
        for number in numbers:
            producer.produce("events", value(codec, number), partition=number % 2)
            producer.produce("state", value(codec, number), f"{number % 3}")
            assert producer.flush(30) == 0


def transact(cluster, name):
    """Commits one transaction, aborts one and leaves one open. `name` is topic, id and group."""
    cluster.create(config=KEPT, name=name)
    group = Consumer(cluster.client(group_id=name)).consumer_group_metadata()
    producer = Producer(cluster.client(transactional_id=name))
    producer.init_transactions(30)
    for offset, outcome in enumerate(("committed", "aborted", "open"), 1):
        producer.begin_transaction()
        producer.produce(name, outcome)
        producer.send_offsets_to_transaction([TopicPartition("events", 0, offset)], group, 30)
        assert producer.flush(30) == 0
        if outcome != "open":
            (producer.commit_transaction if offset == 1 else producer.abort_transaction)(30)
    return producer


def tier(cluster):
    """Leaves an aborted transaction and TIERED_VALUES in the bucket alone."""
    config = KEPT | {"remote.storage.enable": "true", "local.retention.bytes": 0}
    topic, node = cluster.create(config=config, name="tiered"), cluster.brokers[1]
    producer = Producer(cluster.client(transactional_id=topic, batch_num_messages=1))
    producer.init_transactions(30)
    for values, end in [
        ([b"aborted"], producer.abort_transaction),
        (TIERED_VALUES, producer.commit_transaction),
    ]:
        producer.begin_transaction()
        for one in values:
            producer.produce(topic, one)
        assert producer.flush(30) == 0
        end(30)
    eventually(lambda: len(node.segments(topic)) == 1, "the closed segments have left the disk")


def share(cluster):
    """Of five records, accepts the first and the third, and rejects the fourth."""
    node = cluster.brokers[1]
    client = RawClient(node)
    topic = client.create(name="queue", config=KEPT)
    for number in range(5):
        assert client.produce(topic.name, wire.batch([b"%d" % number])).error == wire.NONE
    group = ShareGroup(node, "workers").configure(auto_offset_reset="earliest")
    member = ShareMember(group, topic).join()
    assert member.take() == [(0, 4, 1)]
    assert member.acknowledge((0, 4, ACCEPT, RELEASE, ACCEPT, REJECT, RELEASE)) == wire.NONE


def transact_v2(cluster):
    """Commits one transaction of the second protocol, and leaves one open."""
    producer = TxnProducerV2(cluster.brokers[1], "second")
    topic = producer.create(config=KEPT, name=producer.name)
    producer.write(topic, b"committed")
    producer.finish(True)
    producer.write(topic, b"open")


def link(cluster, root):
    """Leaves one linked topic and one promoted. The link is paused, so that a node that opens the
    archive connects to nothing."""
    with cluster_in(root, "source") as source:
        source_link = Link(source, cluster, "old")
        topics = [source_link.topic(suffix, config=KEPT) for suffix in ("linked", "promoted")]
        producer = Producer(source.client(enable_idempotence=True))
        for topic in topics:
            producer.produce(topic, topic)
        assert producer.flush(30) == 0
        command(cluster, " ".join(source_link.creation("--throttle", "5MB/s")))
        eventually(lambda: b"old.linked" in cluster.brokers[1].log_bytes("old.linked"), "the copy")
        command(cluster, "link promote old old.promoted")
        command(cluster, "link pause old")


def pack(directory, path):
    with tarfile.open(path, "x:gz") as archive:
        archive.add(directory, ".", filter=lambda it: it.replace(uname="", gname="", deep=False))


def main(version, root):
    bucket = Directory(root / "bucket")
    settings = bucket.settings(metadata_log_max_record_bytes_between_snapshots=900)
    with secured_node(root, **settings) as cluster:
        node = cluster.brokers[1]
        cluster.create(2, config=KEPT, name="events")
        cluster.create(config=KEPT | {"cleanup.policy": "compact"}, name="state")
        write(cluster, range(30))
        eventually(lambda: len(node.log_bytes("state")) < 10_000, "the log is compacted")
        command(cluster, "acl add --user alice --consumer --topic events --group classic")
        command(cluster, "quota set --user alice --fetch 1MiB")
        command(cluster, "client-metrics set latency --metrics org.apache.kafka.producer.")
        transact(cluster, "checkpointed")
        tier(cluster)
        link(cluster, root)
        node.stop()
        # What follows has no checkpoint, so it must be recovered.
        cluster.start(node)
        write(cluster, range(30, 40))
        admin = AdminClient(cluster.client())
        [deletion] = admin.delete_records([TopicPartition("events", 1, 15)]).values()
        deletion.result(30)
        members = [Consumer(cluster.client(group_id=it, group_protocol=it)) for it in PROTOCOLS]
        for member in members:
            member.subscribe(["events"])
            eventually(
                lambda member=member: member.poll(0.1) or member.assignment(), "the member joins"
            )
            member.commit(offsets=[TopicPartition("events", 0, 7)], asynchronous=False)
        members.append(transact(cluster, "recovered"))
        share(cluster)
        transact_v2(cluster)
        node.kill()
        pack(node.data, ARCHIVES / f"{version}.tar.gz")
        pack(bucket.path, BUCKETS / f"{version}.tar.gz")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(sys.argv[1], Path(directory))
