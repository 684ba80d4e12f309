"""What each release has stored opens whole, and what a later one stores is left alone."""

import json
import shutil
import struct

import pytest
from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from crc32c import crc32c

import wire
from buckets import Directory
from cluster import eventually, penstock
from raw_client import RawClient, Topic
from released import (
    ARCHIVES,
    BUCKETS,
    CODECS,
    PROTOCOLS,
    TIERED_VALUES,
    command,
    secured_node,
    value,
)
from share_members import ShareGroup, ShareMember
from txn_producer import TxnProducerV2, features, update_features


def each_archive_in(directory):
    return pytest.mark.parametrize("name", sorted(it.name for it in directory.glob("*.tar.gz")))


def restore(name, root):
    """A node with a release's data directory and bucket, not yet started."""
    settings = {}
    if (BUCKETS / name).exists():
        bucket = Directory(root / "bucket")
        settings = bucket.settings()
        shutil.unpack_archive(BUCKETS / name, bucket.path)
    cluster = secured_node(root, **settings)
    shutil.rmtree(cluster.brokers[1].data)
    shutil.unpack_archive(ARCHIVES / name, cluster.brokers[1].data)
    return cluster


@pytest.fixture
def restored(tmp_path):
    """A node at feature level 1, not yet started."""
    return restore("0.1.0.tar.gz", tmp_path)


def read(cluster, topic, partition=0, **settings):
    settings = {"group_id": "classic", "enable_auto_commit": False, **settings}
    consumer = Consumer(cluster.client(enable_partition_eof=True, check_crcs=True, **settings))
    consumer.assign([TopicPartition(topic, partition, -2)])
    records = []
    while not (message := consumer.poll(30)).error():
        records.append((message.key(), message.value()))
    consumer.close()
    assert message.error().code() == KafkaError._PARTITION_EOF
    return records


def committed(cluster, group):
    consumer = Consumer(cluster.client(group_id=group))
    return consumer.committed([TopicPartition("events", 0)], 30)[0].offset


def check_transactions(cluster, name):
    producer = Producer(cluster.client(transactional_id=name))
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(name, "later")
    producer.commit_transaction(30)
    expected = [(None, b"committed"), (None, b"later")]
    eventually(lambda: read(cluster, name) == expected, "the open one is aborted")
    assert len(read(cluster, name, isolation_level="read_uncommitted")) == 4
    assert committed(cluster, name) == 1


@each_archive_in(ARCHIVES)
def test_a_releases_data_opens_whole(name, tmp_path):
    with restore(name, tmp_path) as cluster:
        runs = [(codec, n) for run in (range(30), range(30, 40)) for codec in CODECS for n in run]
        alice = cluster.security.librdkafka("alice")
        for partition, deleted in ((0, 0), (1, 15)):
            written = [(None, value(codec, n)) for codec, n in runs if n % 2 == partition]
            assert read(cluster, "events", partition, **alice) == written[deleted:]
        assert dict(read(cluster, "state")) == {b"%d" % (n % 3): value(c, n) for c, n in runs}
        assert [committed(cluster, group) for group in PROTOCOLS] == [7, 7]
        assert "1048576" in json.dumps(json.loads(command(cluster, "quota list --json")))
        assert "compact" in command(cluster, "topic describe state")

        check_transactions(cluster, "checkpointed")
        check_transactions(cluster, "recovered")
        assert not cluster.logged("ERROR")


def values(cluster, topic):
    return [value for _, value in read(cluster, topic)]


@each_archive_in(BUCKETS)
def test_what_a_release_stored_for_level_2_opens_whole(name, tmp_path):
    with restore(name, tmp_path) as cluster:
        node = cluster.brokers[1]
        assert values(cluster, "tiered") == TIERED_VALUES
        assert "org.apache.kafka.producer." in command(cluster, "client-metrics list")
        assert "earliest" in command(cluster, "group settings workers")

        client = RawClient(node)
        queue = Topic("queue", client.describe("queue").topic_id)
        member = ShareMember(ShareGroup(node, "workers"), queue).join()
        assert member.take() == [(1, 1, 2), (4, 4, 2)]

        producer = TxnProducerV2(node, "second")
        producer.write(Topic("second", client.describe("second").topic_id), b"later")
        producer.finish(True)
        assert values(cluster, "second") == [b"committed", b"later"]

        [link] = json.loads(command(cluster, "link list --json"))["links"]
        assert (link["name"], link["state"]) == ("old", "paused")
        later = wire.batch([b"later"])
        assert client.produce("old.linked", later).error == wire.POLICY_VIOLATION
        assert client.produce("old.promoted", later).error == wire.NONE
        assert values(cluster, "old.linked") == [b"old.linked"]
        assert values(cluster, "old.promoted") == [b"old.promoted", b"later"]
        assert not cluster.logged("ERROR")


@each_archive_in(BUCKETS)
def test_a_topic_is_restored_from_a_releases_bucket(name, tmp_path):
    old = Directory(tmp_path / "old")
    shutil.unpack_archive(BUCKETS / name, old.path)
    with secured_node(tmp_path, **Directory(tmp_path / "new").settings()) as cluster:
        command(cluster, f"topic restore tiered --from {old.url} --yes")
        assert values(cluster, "tiered") == TIERED_VALUES


OWN_FILES = ["meta.properties", "initial-credentials", "metadata/raft.log"]
OWN_FILES += ["penstock.history", "penstock.stopped"]


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def postdate(path):
    """Gives one of Penstock's own files a version that no release has."""
    data = path.read_bytes()
    if path.suffix == ".properties":
        path.write_bytes(data.replace(b"version=1", b"version=99"))
    elif path.name == "raft.log":
        path.write_bytes(data.replace(struct.pack(">I", 1), struct.pack(">I", 99), 1))
    else:
        path.write_bytes(struct.pack(">II", 99, crc32c(data[8:]) ^ 99) + data[8:])


@pytest.mark.parametrize("name", OWN_FILES)
def test_a_node_from_the_future_is_refused_untouched(restored, name):
    node = restored.brokers[1]
    path = node.data / name
    postdate(path)
    before = contents(node.data)
    result = penstock("start", node.config)
    assert result.returncode == 1 and path.name in result.stderr and "version 99" in result.stderr
    assert contents(node.data) == before


def test_a_partition_from_the_future_is_refused_untouched_and_the_rest_are_served(restored):
    directory = restored.brokers[1].data / "events-1"
    postdate(directory / "penstock.checkpoint")
    before = contents(directory)
    with restored as cluster:
        eventually(lambda: cluster.logged("events-1", "version 99"), "the checkpoint is refused")
        assert cluster.logged("events-1", "run the release that wrote them")
        assert not cluster.logged("remove its directory")
        assert len(read(cluster, "events")) == 100
        cluster.brokers[1].stop()
    assert contents(directory) == before


def test_the_features_that_store_something_new_wait_for_level_2(restored):
    with restored as cluster:
        login = ["-b", cluster.bootstrap, "--command-config", cluster.security.command_config()]
        settings = (
            "group alter g -c share.delivery.count.limit=3",
            "client-metrics set m --metrics *",
        )
        for line in "cluster cordon 1", "cluster rebalance --throttle 1MB/s", *settings:
            refusal = penstock(*line.split(), *login)
            assert refusal.returncode == 1 and "feature level 2" in refusal.stderr
        topics = [{"name": "events", "partitions": [0]}]
        dirs = [{"path": str(cluster.brokers[1].data), "topics": topics}]
        [result] = RawClient(cluster.brokers[1]).request("AlterReplicaLogDirs", dirs=dirs).results
        assert result.partitions[0].error_code == wire.UNSUPPORTED_VERSION
        member = ShareMember(ShareGroup(cluster.brokers[1]), Topic("events", bytes(16)))
        for refusal in member.try_heartbeat(), member.try_fetch():
            assert "need feature level 2" in refusal.error_message
        assert "is not cordoned" in command(cluster, "cluster drain 1 --leaders-only")
        command(cluster, "cluster upgrade --yes")
        assert "Cordoned broker 1" in command(cluster, "cluster cordon 1")


def test_transactions_v2_wait_for_level_2(restored):
    with restored as cluster:
        txn, feature = TxnProducerV2(cluster.brokers[1]), "transaction.version"
        topic = txn.create()
        write = txn.next_produce(topic, b"a")
        assert feature not in features(txn)[1]
        assert update_features(txn, {feature: 2}) == wire.INVALID_UPDATE_VERSION
        assert txn.deliver(write).error_code == wire.TRANSACTION_ABORTABLE
        assert txn.try_add(topic) == [wire.NONE] and txn.deliver(write).error_code == wire.NONE
        txn.finish(True)
        assert txn.epoch == 0
        both = {feature: 1, "penstock.version": 2}
        assert update_features(txn, both) == wire.INVALID_UPDATE_VERSION
        assert update_features(txn, both | {feature: 2}) == wire.NONE
        assert features(txn)[1][feature] == 2
        txn.write(topic, b"b")
        txn.finish(True)
        assert txn.epoch == 1
