"""Committed offsets: storing, fetching, deleting and expiring them."""

import pytest

import wire
from batches import parse
from cluster import eventually
from members import OFFSETS, Classic, Group, subscription
from messages import NO_ID
from raw_client import Topic, every_version, fresh_name, restart
from wire import batch


def reader(group, topic):
    protocols = [{"name": "range", "metadata": subscription(topic)}]
    return Classic(group, protocol_type="consumer", protocols=protocols).settle_alone()


@every_version("OffsetCommit")
def test_a_commit_is_stored_or_refused_by_partition(group, version):
    topic = group.create().name
    assert group.commit(topic, 41, version=version, metadata="é") == wire.NONE
    assert group.commit(topic, 1, 1, version) == wire.UNKNOWN_TOPIC_OR_PARTITION
    assert group.commit(topic, 1, 0, version, "x" * 4097) == wire.OFFSET_METADATA_TOO_LARGE
    [[found]] = (topic.partitions for topic in group.fetch().topics)
    assert (found.committed_offset, found.metadata) == (41, "é")
    assert found.committed_leader_epoch == (7 if version >= 6 else -1)


@pytest.mark.parametrize("version", range(1, 10))
def test_a_partition_with_no_commit_is_listed_with_minus_one(group, version):
    topic = group.create(partitions=2).name
    asked, none = {topic: [0, 1], "absent": [0]}, {(topic, 1): -1, ("absent", 0): -1}
    assert group.offsets(asked, version) == {(topic, 0): -1, **none}
    group.commit(topic, 9)
    assert group.offsets(asked, version) == {(topic, 0): 9, **none}
    partitions = [p for found in group.fetch(asked, version).topics for p in found.partitions]
    assert {(p.error_code, p.metadata) for p in partitions} == {(wire.NONE, "")}
    assert version < 2 or group.offsets(None, version) == {(topic, 0): 9}


def test_version_10_names_topics_by_id(group):
    def fetched(topics):
        return {
            (topic.topic_id, p.partition_index): (p.committed_offset, p.error_code)
            for topic in group.fetch(topics, 10).topics
            for p in topic.partitions
        }

    topic, absent = group.create(partitions=2), fresh_name()
    assert group.commit(topic.name, 9, version=10) == wire.NONE
    assert group.commit(absent, 9, version=10) == wire.UNKNOWN_TOPIC_ID
    assert fetched(None) == {(topic.id, 0): (9, wire.NONE)}
    assert fetched({topic.name: [0, 1], absent: [3]}) == {
        (topic.id, 0): (9, wire.NONE),
        (topic.id, 1): (-1, wire.NONE),
        (NO_ID, 3): (-1, wire.UNKNOWN_TOPIC_ID),
    }


def test_only_a_current_member_commits_for_a_live_group(group):
    topic, member = group.create().name, Classic(group)
    member.id, member.generation = "stranger", 1
    assert member.commit(topic, 1, version=8) == wire.ILLEGAL_GENERATION
    assert member.commit(topic, 1) == wire.GROUP_ID_NOT_FOUND
    member = Classic(group)
    member.join()
    assert member.commit(topic, 2) == wire.REBALANCE_IN_PROGRESS
    member.sync()
    assert (member.commit(topic, 3), group.commit(topic, 4)) == (wire.NONE, wire.UNKNOWN_MEMBER_ID)
    member.generation -= 1
    assert member.commit(topic, 5) == wire.ILLEGAL_GENERATION
    assert group.offsets() == {(topic, 0): 3}


def test_a_commit_too_large_to_store_is_refused_whole(group):
    topic = group.create().name
    topics = [{"name": topic, "partitions": [{"committed_metadata": "x" * 4000}] * 5000}]
    [result] = group.request("OffsetCommit", group_id=group.name, topics=topics).topics
    assert {p.error_code for p in result.partitions} == {wire.INVALID_COMMIT_OFFSET_SIZE}
    assert group.offsets() == {}


def test_offsets_of_a_deleted_topic_never_reach_a_new_one_of_its_name(group):
    topic = group.create().name
    group.commit(topic, 100)
    group.delete(topic)
    group.create(name=topic)
    assert (group.offsets(), group.offsets({topic: [0]})) == ({}, {(topic, 0): -1})


def test_an_offset_is_deleted_unless_a_member_reads_its_topic(group):
    read, unread = group.create().name, group.create().name
    assert group.delete_offset(read) == wire.GROUP_ID_NOT_FOUND
    member = reader(group, read)
    assert [member.commit(topic, 1) for topic in (read, unread)] == [wire.NONE] * 2
    assert (group.delete_offset(read), group.delete_offset(unread)) == (
        wire.GROUP_SUBSCRIBED_TO_TOPIC,
        wire.NONE,
    )
    assert group.offsets() == {(read, 0): 1}


def test_an_offset_expires_once_nobody_reads_its_topic_and_the_group_goes_with_the_last(start_node):
    group = Group(start_node({"offsets.retention.check.interval.ms": 50}))
    read, unread = group.create().name, group.create().name
    member = reader(group, read)
    for topic in read, unread:
        assert member.commit(topic, 1, version=4, retention_time_ms=1) == wire.NONE
    eventually(lambda: group.offsets() == {(read, 0): 1}, "the unread topic's offset expires")
    member.leave()
    eventually(lambda: not group.listed(), "the group goes")


@pytest.mark.parametrize("codec", [0, 4])
def test_offsets_are_compacted_and_outlive_a_crash(start_node, codec):
    node = start_node(
        {
            "offsets.topic.num.partitions": 1,
            "offsets.topic.segment.bytes": 1 << 20,
            "offsets.topic.compression.codec": codec,
            "log.cleaner.backoff.ms": 50,
            "log.roll.ms": 200,
        }
    )
    group = Group(node)
    gone, topic = Group(node), group.create(partitions=2).name
    assert (gone.commit(topic, 1), group.commit(topic, 7, partition=1)) == (wire.NONE, wire.NONE)
    assert gone.remove() == wire.NONE
    log = Topic(OFFSETS, group.describe(OFFSETS).topic_id)
    commits = iter(range(1, 10**6))

    def compacted():
        last = [group.commit(topic, offset := next(commits)) or offset for _ in range(20)][-1]
        stored = sum(len(one.records) for one in parse(node.log_bytes(OFFSETS)))
        return stored < last / 2 and last

    last = eventually(compacted, "most commits have been compacted away")
    assert set(wire.codecs(group.read(log).records)) == {codec}
    node.kill()
    restart(node, log)
    assert Group(node, group.name).offsets() == {(topic, 0): last, (topic, 1): 7}
    assert not Group(node, gone.name).listed()


def test_clients_neither_write_to_the_offsets_topic_nor_add_partitions_to_it(group):
    found = group.describe(OFFSETS)
    assert found.is_internal
    assert group.configs(OFFSETS)["cleanup.policy"].value == "compact"
    refusal = group.refusal(Topic(OFFSETS, found.topic_id), batch([b"x"]))
    assert refusal == wire.INVALID_TOPIC_EXCEPTION
    topics = [{"name": OFFSETS, "count": 99, "assignments": None}]
    [result] = group.request("CreatePartitions", topics=topics).results
    assert result.error_code == wire.INVALID_PARTITIONS and "internal" in result.error_message


def test_groups_start_empty_when_the_offsets_topic_is_deleted(start_node):
    group = Group(start_node())
    topic = group.create().name
    group.commit(topic, 1)
    assert group.delete(OFFSETS).error_code == wire.NONE
    assert group.commit(topic, 2) == wire.NOT_COORDINATOR
    assert group.fetch({topic: [0]}, 1).topics[0].partitions[0].error_code == wire.NOT_COORDINATOR
    assert Group(group.node, group.name).offsets() == {}
