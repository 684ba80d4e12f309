"""Writes the data directory that a release leaves for later ones to open.

Usage: released.py VERSION. Run it once for each release, and never replace an archive.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from cluster import Cluster, eventually, penstock
from secured import Security

ARCHIVES = Path(__file__).parents[1] / "released"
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


def main(version):
    hasty = {"log.cleaner.backoff.ms": 100, "metadata.log.max.record.bytes.between.snapshots": 900}
    with tempfile.TemporaryDirectory() as root, secured_node(Path(root), **hasty) as cluster:
        node = cluster.brokers[1]
        cluster.create(2, config=KEPT, name="events")
        cluster.create(config=KEPT | {"cleanup.policy": "compact"}, name="state")
        write(cluster, range(30))
        eventually(lambda: len(node.log_bytes("state")) < 10_000, "the log is compacted")
        command(cluster, "acl add --user alice --consumer --topic events --group classic")
        command(cluster, "quota set --user alice --fetch 1MiB")
        transact(cluster, "checkpointed")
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
        node.kill()
        with tarfile.open(ARCHIVES / f"{version}.tar.gz", "x:gz") as archive:
            archive.add(
                node.data, ".", filter=lambda it: it.replace(uname="", gname="", deep=False)
            )


if __name__ == "__main__":
    main(sys.argv[1])
