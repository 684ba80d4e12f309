"""Retention, compaction and their calls: at each version, across replicas, and on a full disk."""

import pytest
from confluent_kafka import Consumer, TopicPartition

import wire
from admin import Admin
from batches import build, now_ms
from clients import numbered, read, values, write
from cluster import PROMPT_CLEANUP, Cluster, eventually, penstock
from members import Classic, Group
from raw_client import (
    BROKER_RESOURCE,
    EARLIEST,
    MAX_TIMESTAMP,
    MIB,
    RawClient,
    Topic,
    every_version,
    fresh_name,
    produce_request,
    restart,
)
from wire import batch

SELECTOR = "org.apache.kafka.common.replica.RackAwareReplicaSelector"


def delete_records(client, topic, offset, version=None, timeout_ms=30_000):
    topics = [{"name": topic.name, "partitions": [{"partition_index": 0, "offset": offset}]}]
    response = client.request("DeleteRecords", version, topics=topics, timeout_ms=timeout_ms)
    result = response.topics[0].partitions[0]
    return result.error_code, result.low_watermark


def handle(client, name):
    return Topic(name, client.describe(name).topic_id)


def test_the_greatest_timestamp_is_sought_among_the_records_that_a_trim_left(client):
    topic, now = client.create(config={"segment.bytes": 1024}), now_ms()
    batches = [[0, 30, 10], [20, 5, 45], [40, 25], [50, 60]]
    for ages in batches:
        client.append(topic, build([b"x" * 120] * len(ages), stamps=[now - age for age in ages]))
    ages = [age for ages in batches for age in ages]
    for start in range(len(ages)):
        assert delete_records(client, topic, start) == (wire.NONE, start)
        found, least = client.offset_at(topic, MAX_TIMESTAMP), min(ages[start:])
        assert (found.offset, found.timestamp) == (ages.index(least), now - least)


def test_a_shorter_pause_of_the_cleaner_applies_dynamically_and_its_emptied_segments_are_sound(
    start_cluster,
):
    cluster = start_cluster(1, settings={"log.cleaner.backoff.ms": 3_600_000})
    node = cluster.brokers[1]
    admin = Admin(node)
    config = {"cleanup.policy": "compact", "segment.bytes": 1024, "min.cleanable.dirty.ratio": 0}
    topic = admin.create(config=config)
    for value in b"a", b"b", b"c":
        write(cluster, topic.name, [{"key": b"k", "value": value * 800}])
    assert admin.change("1", {"log.cleaner.backoff.ms": 100}, BROKER_RESOURCE) == wire.NONE
    eventually(lambda: b"a" * 800 not in node.log_bytes(topic.name), "the first value is gone")
    node.stop()
    done = penstock("storage", "dump", node.data / f"{topic.name}-0")
    assert done.returncode == 0, done.stdout


def test_a_consumer_reads_past_a_run_of_emptied_segments(start_cluster):
    cluster = start_cluster(1, settings={"log.cleaner.backoff.ms": 3_600_000})
    node, written = cluster.brokers[1], numbered(20, width=800)
    admin = Admin(node)
    config = {"cleanup.policy": "compact", "segment.bytes": 1024, "min.cleanable.dirty.ratio": 0}
    topic = admin.create(config=config)
    keyed = [{"key": b"k", "value": value} for value in written]
    write(cluster, topic.name, keyed, batch_num_messages=1)
    assert admin.change("1", {"log.cleaner.backoff.ms": 100}, BROKER_RESOURCE) == wire.NONE
    eventually(lambda: written[-3] not in node.log_bytes(topic.name), "the old values are gone")
    eventually(lambda: values(cluster, topic.name) == written[-2:], "the last two are left")


@every_version("DeleteRecords")
def test_delete_records_moves_the_start_within_what_is_committed(client, version):
    topic = client.create()
    client.append(topic, batch(numbered(10)))
    assert delete_records(client, topic, 4, version) == (wire.NONE, 4)
    assert delete_records(client, topic, 2, version) == (wire.NONE, 4)
    assert delete_records(client, topic, 11, version) == (wire.OFFSET_OUT_OF_RANGE, -1)
    assert client.read(topic, 3).error_code == wire.OFFSET_OUT_OF_RANGE
    assert [client.offset_at(topic, time).offset for time in (EARLIEST, 0)] == [4, 4]
    assert delete_records(client, topic, -1, version) == (wire.NONE, 10)
    compacted = client.create(config={"cleanup.policy": "compact"})
    assert delete_records(client, compacted, 0, version) == (wire.POLICY_VIOLATION, -1)


def test_a_timeout_of_zero_is_enough_where_there_is_no_follower_to_wait_for(client):
    topic = client.create(config={"flush.messages": 1})
    request = produce_request(topic, {0: batch(numbered(10))}) | {"timeout_ms": 0}
    [response] = client.request("Produce", **request).responses
    assert response.partition_responses[0].error_code == wire.NONE
    assert delete_records(client, topic, 4, timeout_ms=0) == (wire.NONE, 4)


@every_version("CreatePartitions")
def test_create_partitions_checks_the_count_and_the_assignment(client, version):
    topic = client.create(partitions=2)

    def grow(count, on=None, name=topic.name, validate_only=False):
        assignments = on and [{"broker_ids": ids} for ids in on]
        asked = {"topics": [{"name": name, "count": count, "assignments": assignments}]}
        response = client.request("CreatePartitions", version, **asked, validate_only=validate_only)
        return response.results[0].error_code

    assert grow(9, validate_only=True) == wire.NONE
    assert grow(2) == wire.INVALID_PARTITIONS
    assert grow(2**31 - 1) == wire.POLICY_VIOLATION
    assert grow(3, name=fresh_name()) == wire.UNKNOWN_TOPIC_OR_PARTITION
    assert grow(4, [[1]]) == grow(3, [[7]]) == wire.INVALID_REPLICA_ASSIGNMENT
    assert grow(3, [[1]]) == grow(5) == wire.NONE
    assert len(client.describe(topic.name).partitions) == 5
    assert client.append(topic, batch([b"new"]), 4) == 0


@every_version("DescribeLogDirs")
def test_describe_log_dirs_gives_each_replicas_size(sharded, client, version):
    topic, records = client.create(partitions=2), batch([b"sized"])
    client.append(topic, records, 1)
    for asked in None, [{"topic": topic.name, "partitions": [0, 1, 2]}]:
        [directory] = client.request("DescribeLogDirs", version, topics=asked).results
        [found] = (one for one in directory.topics if one.name == topic.name)
        sizes = {p.partition_index: p.partition_size for p in found.partitions if p.partition_size}
        assert (directory.log_dir, sizes) == (str(sharded.data), {1: len(records)})
        assert version < 4 or 0 < directory.usable_bytes <= directory.total_bytes


def test_describe_topic_partitions_pages_through_topics_in_order(client):
    names = sorted(client.create(partitions=3).name for _ in range(2))
    asked, cursor, pages = [{"name": name} for name in reversed(names)], None, []
    while cursor or not pages:
        request = {"topics": asked, "response_partition_limit": 2, "cursor": cursor}
        page = client.request("DescribeTopicPartitions", **request)
        pages.append([(t.name, p.partition_index) for t in page.topics for p in t.partitions])
        cursor = page.next_cursor and vars(page.next_cursor)
    everything = [(name, index) for name in names for index in range(3)]
    assert pages == [everything[:2], everything[2:4], everything[4:]]


@pytest.mark.parametrize(
    ("spellings", "retention_ms"),
    [
        ({"hours": 2}, 7_200_000),
        ({"hours": 2, "minutes": 3}, 180_000),
        ({"hours": 2, "minutes": 3, "ms": 4}, 4),
        ({"hours": 2, "minutes": -1}, -1),
    ],
)
def test_the_finest_spelling_of_the_brokers_retention_wins(start_node, spellings, retention_ms):
    settings = {f"log.retention.{unit}": n for unit, n in (spellings | {"bytes": 5}).items()}
    client = RawClient(start_node(settings))
    configs = client.configs(client.create().name)
    assert [configs[f"retention.{unit}"].value for unit in ("ms", "bytes")] == [
        f"{retention_ms}",
        "5",
    ]


def test_a_record_dated_far_ahead_expires_from_a_quiet_topic(node):
    client = RawClient(node)
    topic = client.create(config={"segment.ms": 200, "retention.ms": 200})
    client.append(topic, build([b"from the future"], stamps=[2 * now_ms()]))
    eventually(lambda: client.offset_at(topic, EARLIEST).offset == 1, "the segment expires")


def test_every_replica_follows_a_deletion_and_a_new_leader_keeps_it(start_cluster):
    cluster = start_cluster()
    name = cluster.create(on=[1, 2, 3], config={"segment.bytes": MIB})
    write(cluster, name, numbered(3000, width=1000), batch_size=50_000)
    client = RawClient(cluster.brokers[1])
    assert delete_records(client, handle(client, name), 2500) == (wire.NONE, 2500)
    assert [len(node.segments(name)) for node in cluster.brokers.values()] == [1, 1, 1]
    cluster.brokers[1].kill()
    cluster.leader(name)
    assert values(cluster, name) == numbered(500, start=2500, width=1000)


def test_a_follower_that_retention_has_left_behind_starts_empty(start_cluster):
    cluster = start_cluster(settings=PROMPT_CLEANUP)
    name = cluster.create(on=[1, 2], config={"segment.bytes": MIB, "retention.bytes": MIB})
    leader, follower = cluster.brokers[1], cluster.brokers[2]
    write(cluster, name, [b"early"])
    follower.stop()
    write(cluster, name, numbered(5000, width=1000), batch_size=50_000)
    eventually(lambda: len(leader.segments(name)) <= 2, "old segments are deleted")
    cluster.start(follower)
    cluster.await_isr(name, [1, 2])
    assert follower.log_bytes(name) == leader.log_bytes(name)
    assert "truncates its log fully" in follower.log()


def test_a_new_replica_copies_a_compacted_log_and_recovers_it(start_cluster):
    cluster = start_cluster(settings=PROMPT_CLEANUP)
    config = {"cleanup.policy": "compact", "max.compaction.lag.ms": 100}
    name = cluster.create(on=[1], config=config)
    sent = [{"key": b"%d" % (n if n < 10 else n % 5), "value": b"%d" % n} for n in range(1000)]
    write(cluster, name, sent, batch_num_messages=3, compression_type="zstd")
    latest = [5, 6, 7, 8, 9, 995, 996, 997, 998, 999]
    eventually(lambda: [r.offset() for r in read(cluster, name)] == latest, "the log is compacted")
    assert RawClient(cluster.brokers[1]).reassign(name, [2]) == wire.NONE
    cluster.await_isr(name, [2])
    cluster.brokers[2].kill()
    cluster.start(cluster.brokers[2])
    assert [(r.offset(), int(r.value())) for r in read(cluster, name)] == [(n, n) for n in latest]
    assert penstock("storage", "dump", cluster.brokers[2].data / f"{name}-0").returncode == 0


def test_a_consumer_reads_from_the_follower_in_its_rack(start_cluster):
    def assign_racks(cluster):
        for node in cluster.brokers.values():
            node.configure({"broker.rack": f"rack-{node.id}"})

    cluster = start_cluster(settings={"replica.selector.class": SELECTOR}, prepare=assign_racks)
    name = cluster.create(on=[1, 2, 3])
    write(cluster, name, [b"first"])
    leader = RawClient(cluster.brokers[1])
    topic = handle(leader, name)
    near, far = (leader.read(topic, rack_id=rack) for rack in ("rack-3", "rack-1"))
    assert (near.preferred_read_replica, near.records) == (3, b"")
    assert far.preferred_read_replica == -1 and b"first" in far.records
    consumer = Consumer(cluster.client(group_id="unused", client_rack="rack-3"))
    consumer.assign([TopicPartition(name, 0, 0)])
    write(cluster, name, [b"second"])
    assert [consumer.poll(30).value() for _ in range(2)] == [b"first", b"second"]
    assert RawClient(cluster.brokers[3]).values(topic) == [b"first", b"second"]


@pytest.mark.parametrize("relief", ["records", "topic"])
def test_a_full_disk_refuses_writes_serves_reads_restarts_and_resumes(small_disk, relief):
    with Cluster(small_disk, settings={"num.shards": 2}) as cluster:
        node, value = cluster.brokers[1], bytes(100_000)
        client = RawClient(node)
        big, other = (client.create(config={"file.delete.delay.ms": 0}) for _ in range(2))
        count = 0
        while not (error := client.try_append(big, batch([value])).error_code):
            count += 1
        assert error == wire.KAFKA_STORAGE_ERROR and count > 250
        assert "in reserve" in node.log()
        node.kill()
        client = restart(node, big, other)
        assert client.values(big) == [value] * count
        assert client.refusal(other, batch([value])) == wire.KAFKA_STORAGE_ERROR
        member = Classic(Group(node)).settle_alone()
        assert member.commit(big.name, count) == wire.NONE
        if relief == "records":
            assert delete_records(client, big, -1) == (wire.NONE, count)
        else:
            assert client.delete(big.name).error_code == wire.NONE
        eventually(lambda: not client.try_append(other, batch([value])).error_code, "writes resume")
