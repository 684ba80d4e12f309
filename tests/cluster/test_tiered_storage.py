"""Tiered storage, in a directory and on a real S3 server."""

import json
import signal
import subprocess

import pytest

import wire
from admin import Admin, leading, place
from batches import now_ms, record, with_header
from buckets import TIERED, Directory, S3Bucket, S3Server
from clients import numbered, read, values, write
from cluster import Cluster, eventually, penstock
from commands import Commands
from flips import flip_value
from monitoring import Scrape, with_http
from raw_client import (
    EARLIEST,
    EARLIEST_LOCAL,
    EARLIEST_PENDING_UPLOAD,
    LATEST,
    LATEST_TIERED,
    MAX_TIMESTAMP,
    Topic,
    fresh_name,
    new_topic,
)
from share_members import ACCEPT, ShareGroup, ShareMember
from txn_producer import TxnProducer

RECORDS = numbered(300, width=1000)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="module", params=["file", "s3"])
def tiered(request, tmp_path_factory):
    """One node and its bucket, shared by the module's tests."""
    root = tmp_path_factory.mktemp("tiered")
    is_file = request.param == "file"
    bucket = Directory(root / "bucket") if is_file else S3Bucket(request.getfixturevalue("s3"))
    cluster = Cluster(root, settings=bucket.settings() | with_http(num_shards=2))
    bucket.prepare(cluster)
    with cluster:
        cluster.bucket = bucket
        yield cluster


@pytest.fixture
def admin(tiered):
    return Admin(tiered.brokers[1])


@pytest.fixture
def directory(tmp_path):
    return Directory(tmp_path / "bucket")


def offsets(admin, topic, *queries):
    return [admin.offset_at(topic, query).offset for query in queries]


def await_eviction(admin, topic):
    """Waits until only the bucket has the topic's records."""
    [end] = offsets(admin, topic, LATEST)
    eventually(lambda: offsets(admin, topic, EARLIEST_LOCAL) == [end], "the local log is empty")


def fill(cluster, admin, config=None):
    topic = admin.create(config=TIERED | (config or {}))
    write(cluster, topic.name, RECORDS, batch_num_messages=5)
    await_eviction(admin, topic)
    return topic


def objects(cluster, topic):
    name = Commands(cluster).json("topic", "describe", topic.name)["id"]
    return lambda: {key for key in cluster.bucket.keys() if key.startswith(f"{cluster.id}/{name}/")}


def test_a_consumer_reads_across_both_tiers(tiered, admin):
    topic = fill(tiered, admin)
    assert admin.change(topic.name, {"local.retention.bytes": -2}) == wire.NONE
    eventually(lambda: not tiered.brokers[1].log_bytes(topic.name), "the files are gone")
    write(tiered, topic.name, [b"local"])
    assert values(tiered, topic.name) == [*RECORDS, b"local"]
    eventually(lambda: offsets(admin, topic, LATEST_TIERED) == [300], "a quiet log is uploaded")
    assert offsets(admin, topic, EARLIEST, EARLIEST_LOCAL, EARLIEST_PENDING_UPLOAD) == [0, 300, 301]
    [partition] = Commands(tiered).json("topic", "describe", topic.name)["partitions"]
    size = partition["remote"].pop("size_bytes")
    expected = {"local_start_offset": 300, "pending_records": 0, "upload_failure": None}
    assert size > 300_000 and (partition["start_offset"], partition["remote"]) == (0, expected)
    assert Scrape(tiered.brokers[1])("remote_downloaded_bytes_total") >= 300_000
    cli, profile = Commands(tiered), ("profile", "cache", "--watch", 0, "--topic", topic.name)
    eventually(lambda: cli.json(*profile)["topic_totals"][0]["bucket_bytes"] == size, "a new scan")
    assert b"IN-BUCKET" in cli.raw(*profile)


def test_a_topic_that_has_data_is_uploaded_in_parts(tiered, admin):
    topic, large = admin.create(), numbered(40, width=500_000)
    write(tiered, topic.name, large)
    assert admin.change(topic.name, TIERED | {"segment.bytes": 1 << 30}) == wire.NONE
    await_eviction(admin, topic)
    assert values(tiered, topic.name) == large


def test_look_ups_by_time_span_both_tiers(admin):
    topic, start = admin.create(config=TIERED | {"segment.bytes": 200}), now_ms()
    for delta in 10, 50, 20, 40, 30:
        admin.append(topic, with_header(record(b"v"), 1, times=(start + delta,) * 2))
    await_eviction(admin, topic)
    admin.change(topic.name, {"local.retention.bytes": -2})
    admin.append(topic, with_header(record(b"v"), 1, times=(start + 45,) * 2))
    assert offsets(admin, topic, start, start + 11, start + 51, MAX_TIMESTAMP) == [0, 1, -1, 1]
    asked = [{"name": topic.name, "partitions": [{"offset": 2}]}]
    admin.request("DeleteRecords", topics=asked, timeout_ms=30_000)
    assert offsets(admin, topic, start, start + 21, start + 41, MAX_TIMESTAMP) == [2, 3, 5, 5]


def test_aborted_records_stay_hidden_from_consumers_and_share_groups(tiered, admin):
    node = tiered.brokers[1]
    topic, producer = admin.create(config=TIERED | {"segment.bytes": 200}), TxnProducer(node)
    for value, commits in (b"first", True), (b"aborted", False), (b"last", True):
        for _ in range(3):
            producer.write(topic, value)
        producer.finish(commits)
    await_eviction(admin, topic)
    assert values(tiered, topic.name) == [b"first"] * 3 + [b"last"] * 3
    assert len(read(tiered, topic.name, isolation_level="read_uncommitted")) == 9
    group = ShareGroup(node).configure(
        auto_offset_reset="earliest", isolation_level="read_committed"
    )
    member, shared = ShareMember(group, topic).join(), []
    while 11 not in shared:
        for first, last, _ in member.take():
            shared += range(first, last + 1)
            assert member.acknowledge((first, last, ACCEPT)) == wire.NONE
    assert shared == [0, 1, 2, 3, 8, 9, 10, 11]


def test_deletions_of_records_and_topics_reach_the_bucket(tiered, admin):
    topic = fill(tiered, admin)
    keys = objects(tiered, topic)
    count = len(keys())
    asked = [{"name": topic.name, "partitions": [{"offset": 152}]}]
    [deleted] = admin.request("DeleteRecords", topics=asked, timeout_ms=30_000).topics[0].partitions
    assert (deleted.error_code, deleted.low_watermark) == (wire.NONE, 152)
    assert admin.read(topic, 151).error_code == wire.OFFSET_OUT_OF_RANGE
    assert values(tiered, topic.name) == RECORDS[152:]
    eventually(lambda: len(keys()) < count * 0.7, "the deleted segments leave the bucket")
    admin.delete(topic.name)
    again = admin.create(config=TIERED, name=topic.name)
    admin.append(again, wire.batch([b"new"]))
    await_eviction(admin, again)
    eventually(lambda: not keys(), "the deleted topic leaves the bucket")
    assert values(tiered, topic.name) == [b"new"]


def test_total_retention_covers_the_bucket(tiered, admin):
    topic = fill(tiered, admin)
    assert admin.change(topic.name, {"retention.bytes": 100_000}) == wire.NONE
    eventually(lambda: offsets(admin, topic, EARLIEST)[0] > 150, "the oldest segments expire")
    [start] = offsets(admin, topic, EARLIEST)
    assert start <= 201 and values(tiered, topic.name) == RECORDS[start:]
    assert admin.change(topic.name, {"retention.ms": 1}) == wire.NONE
    keys = objects(tiered, topic)
    eventually(lambda: len(keys()) == 1, "only the manifest is left")
    assert offsets(admin, topic, EARLIEST, LATEST) == [300, 300]


def test_a_topic_leaves_tiered_storage_only_when_told_how(tiered, admin):
    topic, off = fill(tiered, admin), {"remote.storage.enable": "false"}
    assert admin.change(topic.name, off) == wire.INVALID_CONFIG
    frozen = {"remote.log.copy.disable": "true"}
    assert admin.change(topic.name, frozen) == wire.INVALID_CONFIG
    assert admin.change(topic.name, frozen | {"local.retention.bytes": -2}) == wire.NONE
    write(tiered, topic.name, RECORDS[:50], batch_num_messages=5)
    assert values(tiered, topic.name) == RECORDS + RECORDS[:50]
    assert offsets(admin, topic, LATEST_TIERED) == [299]
    assert admin.change(topic.name, off | {"remote.log.delete.on.disable": "true"}) == wire.NONE
    keys = objects(tiered, topic)
    eventually(lambda: not keys(), "the topic leaves the bucket")
    assert values(tiered, topic.name) == RECORDS[:50]
    assert admin.change(topic.name, TIERED | {"remote.log.copy.disable": None}) == wire.NONE
    await_eviction(admin, topic)
    assert values(tiered, topic.name) == RECORDS[:50]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"cleanup.policy": "compact,delete"}, "compacted"),
        ({"local.retention.ms": 2000, "retention.ms": 1000}, "at most retention.ms"),
        ({"local.retention.bytes": -1, "retention.bytes": 1000}, "at most retention.bytes"),
        ({}, "which broker 1 lacks"),
    ],
)
def test_a_topic_that_cannot_be_tiered_is_refused(client, config, words):
    refusal = client.try_create(new_topic(fresh_name(), config=TIERED | config))
    assert refusal.error_code == wire.INVALID_CONFIG and words in refusal.error_message


@pytest.mark.parametrize(
    ("url", "words"),
    [
        (None, "needs remote.log.storage.url"),
        ("bucket/prefix", "s3://BUCKET/PREFIX"),
        ("https://example.test/bucket", "s3://BUCKET/PREFIX"),
        ("file:///no/such/directory", "/no/such/directory"),
    ],
)
def test_a_wrong_url_stops_the_start(tmp_path, url, words):
    node = Cluster(tmp_path).brokers[1]
    node.configure({"remote.log.storage.system.enable": "true"})
    node.configure({"remote.log.storage.url": url} if url else {})
    done = penstock("start", node.config)
    assert done.returncode == 1 and words in done.stderr


def test_a_new_replica_copies_only_the_local_part_and_knows_the_rest(start_cluster, directory):
    cluster = start_cluster(settings=directory.settings())
    topic, first = place(cluster, [1], TIERED), Admin(cluster.brokers[1])
    producer = first.request("InitProducerId", transactional_id=None).producer_id
    batch = wire.batch([b"once"], producer, 0, 0)
    first.append(topic, batch)
    write(cluster, topic.name, RECORDS, batch_num_messages=5)
    await_eviction(first, topic)
    eventually(lambda: not cluster.brokers[1].log_bytes(topic.name), "the files are gone")
    assert first.try_reassign(topic, [2]) == wire.NONE
    second = leading(cluster.brokers[2], topic)
    assert not cluster.brokers[2].log_bytes(topic.name)
    assert second.append(topic, batch) == 0 and second.end_of_epoch(topic, 0).end_offset == 301
    assert values(cluster, topic.name) == [b"once", *RECORDS]


def test_a_leader_that_has_lost_its_disk_goes_on_from_the_bucket(start_node, directory):
    node = start_node(directory.settings())
    admin = Admin(node)
    topic = admin.create(config=TIERED)
    admin.append(topic, wire.batch([b"uploaded"] * 3))
    await_eviction(admin, topic)
    node.kill()
    for path in (node.data / f"{topic.name}-0").iterdir():
        path.unlink()
    node.start()
    admin = leading(node, topic)
    assert admin.append(topic, wire.batch([b"next"])) == 3
    assert (
        eventually(lambda: admin.read(topic, 0).records, "the bucket is read").count(b"uploaded")
        == 3
    )


def test_a_damaged_object_is_never_served(start_cluster, directory):
    cluster = start_cluster(1, settings=directory.settings())
    admin = Admin(cluster.brokers[1])
    topic = fill(cluster, admin)
    first = min(directory.path.rglob("*.log"))
    intact = first.read_bytes()
    # Byte 7 is in the base offset, which a batch's own checksum omits.
    first.write_bytes(intact[:7] + b"\1" + intact[8:])
    assert admin.read(topic, max_wait_ms=30_000).error_code == wire.KAFKA_STORAGE_ERROR
    assert admin.read(topic, 250, max_wait_ms=30_000).records
    assert cluster.logged(first.name, "wrong checksum")
    first.write_bytes(intact)
    assert values(cluster, topic.name) == RECORDS


def test_a_damaged_segment_is_not_uploaded_until_it_is_trimmed(start_cluster, directory):
    cluster = start_cluster(1, settings=directory.settings())
    admin, cli = Admin(cluster.brokers[1]), Commands(cluster)
    topic = admin.create(config={"segment.bytes": 20_000})
    write(cluster, topic.name, RECORDS, batch_num_messages=1)
    flip_value(cluster.brokers[1], topic.name, RECORDS[100])
    assert admin.change(topic.name, TIERED) == wire.NONE
    eventually(lambda: cli.json("cluster", "status")["damage"], "the upload finds the damage")
    assert max(offsets(admin, topic, EARLIEST_LOCAL, LATEST_TIERED)) <= 100
    cli.raw("topic", "trim", topic.name, "--before", 150, "--yes")
    await_eviction(admin, topic)
    assert values(cluster, topic.name) == RECORDS[150:]


def test_a_hung_bucket_delays_no_produce_and_no_local_fetch(start_cluster, s3):
    bucket = S3Bucket(s3)
    cluster = start_cluster(1, settings=bucket.settings(), prepare=bucket.prepare)
    admin = Admin(cluster.brokers[1])
    topic = fill(cluster, admin)
    s3.process.send_signal(signal.SIGSTOP)
    try:
        write(cluster, topic.name, RECORDS, batch_num_messages=5)
        assert admin.read(topic, 0).records == b"" and admin.read(topic, 300).records
        assert offsets(admin, topic, EARLIEST, EARLIEST_LOCAL) == [0, 300]
        cluster.brokers[1].stop()
    finally:
        s3.process.send_signal(signal.SIGCONT)
    cluster.brokers[1].start()
    await_eviction(leading(cluster.brokers[1], topic), topic)
    assert values(cluster, topic.name) == RECORDS * 2


def test_a_wrong_credential_is_named_and_costs_no_record(start_cluster, s3):
    bucket = S3Bucket(s3, secret="wrong")
    cluster = start_cluster(1, settings=bucket.settings() | with_http(), prepare=bucket.prepare)
    name, node = cluster.create(config=TIERED), cluster.brokers[1]
    write(cluster, name, RECORDS, batch_num_messages=5)

    def status():
        done = penstock("cluster", "status", "-b", cluster.bootstrap)
        return "DEGRADED" in done.stdout and "SignatureDoesNotMatch" in done.stdout

    eventually(status, "the status names the cause")
    eventually(lambda: Scrape(node).samples("remote_failing_partitions", topic=name), "a metric")
    assert offsets(Admin(node), Topic(name, None), EARLIEST_LOCAL) == [0]


def test_two_clusters_share_a_prefix(tmp_path, directory):
    for root in tmp_path / "a", tmp_path / "b":
        root.mkdir()
    settings = directory.settings()
    with (
        Cluster(tmp_path / "a", settings=settings) as a,
        Cluster(tmp_path / "b", settings=settings) as b,
    ):
        admins = {cluster: Admin(cluster.brokers[1]) for cluster in (a, b)}
        kept, gone = (fill(cluster, admin) for cluster, admin in admins.items())
        admins[b].delete(gone.name)
        eventually(lambda: not any(b.id in key for key in directory.keys()), "b's topic is gone")
        assert values(a, kept.name) == RECORDS


def test_a_topic_is_restored_in_a_new_cluster_from_the_bucket_alone(tiered, admin, tmp_path):
    name = tiered.create(partitions=3, config=TIERED | {"retention.ms": 10**9})
    write(tiered, name, [{"value": it, "partition": 0} for it in RECORDS], batch_num_messages=5)
    write(tiered, name, [{"value": b"gone", "partition": 1}] * 7)
    cli, keys = Commands(tiered), objects(tiered, Topic(name, None))
    await_eviction(admin, Topic(name, None))
    before = keys()
    asked = [{"partition_index": 0, "offset": 2}, {"partition_index": 1, "offset": 7}]
    admin.request("DeleteRecords", topics=[{"name": name, "partitions": asked}], timeout_ms=30_000)
    restore = ["topic", "restore", name, "--from", tiered.bucket.url]

    def run(cluster, *arguments):
        line = [*tiered.bucket.launcher, *Commands(cluster).line(*arguments)]
        return subprocess.run(line, capture_output=True, text=True, timeout=60)

    def planned():
        plan = json.loads(run(tiered, *restore, "--name", "other", "--dry-run", "--json").stdout)
        return [(it["start_offset"], it["end_offset"]) for it in plan["partitions"]]

    eventually(lambda: planned() == [(2, 300), (7, 7), (0, 0)], "the manifests have the starts")
    assert "exists" in cli.refusal(*restore)
    new = Cluster(tmp_path, 2, dedicated_controller=True, settings=tiered.bucket.settings())
    tiered.bucket.prepare(new)
    with new:
        assert "has no topic" in run(new, "topic", "restore", "none", *restore[3:]).stderr
        done = run(new, *restore, "--yes")
        assert done.returncode == 0, done.stderr
        assert {key for key in before if "/0/" in key and key.endswith(".log")} <= keys()
        admin.delete(name)
        eventually(lambda: not keys(), "the original is gone")
        write(new, name, [{"value": b"new", "partition": index} for index in range(3)])
        got = {(it.partition(), it.offset()): it.value() for it in read(new, name, 3)}
        assert Commands(new).json("topic", "describe", name)["configs"]["retention.ms"] == str(
            10**9
        )
    old = {(0, offset): value for offset, value in enumerate(RECORDS) if offset >= 2}
    assert got == old | dict.fromkeys([(0, 300), (1, 7), (2, 0)], b"new")
