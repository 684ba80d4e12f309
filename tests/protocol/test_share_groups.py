"""A share group's members and offsets, as its coordinator keeps them."""

import pytest

import access
import wire
from audit_log import recorded
from cluster import eventually
from members import Classic, Consumer, Group
from raw_client import RawClient, every_version, restart, unknown_topic
from secured import seen_by
from share_members import ACCEPT, CLOSING, ShareGroup, ShareMember
from txn_producer import features, update_features

TEN = wire.batch([b"record"] * 10)


@pytest.fixture
def group(sharded):
    return ShareGroup(sharded).configure(auto_offset_reset="earliest")


@pytest.mark.parametrize(("members", "partitions"), [(1, 3), (2, 4), (3, 4), (5, 2)])
def test_every_partition_has_a_member_and_every_member_a_partition(
    client, group, members, partitions
):
    topic = client.create(partitions)
    joined = [ShareMember(group, topic).join() for _ in range(members)]
    assigned = {member.id: member.heartbeat() for member in joined}
    assert all(assigned.values()) and set().union(*assigned.values()) == set(range(partitions))
    assert sum(map(len, assigned.values())) < members + partitions
    described = group.described_shares()
    assert (described.group_state, described.assignor_name) == ("Stable", "simple")
    assert assigned == {
        it.member_id: set(it.assignment.topic_partitions[0].partitions) for it in described.members
    }


def test_assignments_follow_the_members_and_the_topics(client, group):
    topic = unknown_topic()
    first = ShareMember(group, topic).join()
    assert first.assigned == set()
    client.create(2, name=topic.name)
    eventually(lambda: first.heartbeat() == {0, 1}, "the new topic is assigned")
    second = ShareMember(group, topic).join()
    assert {*first.heartbeat()} ^ second.heartbeat() == {0, 1}
    assert second.heartbeat(subscribed_topic_names=["another"]) == set()
    client.request(
        "CreatePartitions", topics=[{"name": topic.name, "count": 3, "assignments": None}]
    )
    eventually(lambda: first.heartbeat() == {0, 1, 2}, "the new partition is assigned")
    for member in first, second:
        member.leave()
    listed = group.listed(types_filter=["Share"])
    assert (listed.group_type, listed.protocol_type, listed.group_state) == (
        "share",
        "share",
        "Empty",
    )


def test_a_bad_heartbeat_is_refused_and_harms_no_member(client, group):
    member = ShareMember(group, client.create()).join()
    for fields, code in [
        ({"member_epoch": member.epoch + 1}, wire.FENCED_MEMBER_EPOCH),
        ({"member_epoch": -2}, wire.INVALID_REQUEST),
        ({"member_id": "stranger"}, wire.UNKNOWN_MEMBER_ID),
        ({"member_id": ""}, wire.INVALID_REQUEST),
        ({"group_id": ""}, wire.INVALID_REQUEST),
        ({"rack_id": ""}, wire.INVALID_REQUEST),
        ({"member_id": "new", "member_epoch": 0}, wire.INVALID_REQUEST),
        ({"subscribed_topic_names": [f"{i:0200}" for i in range(6000)]}, wire.INVALID_REQUEST),
    ]:
        assert member.try_heartbeat(**fields).error_code == code, fields
    epoch = member.epoch
    assert (member.heartbeat(), member.epoch) == ({0}, epoch)


def test_share_version_is_on_and_cannot_be_turned_off(client):
    assert features(client)[1]["share.version"] == 1
    assert update_features(client, {"share.version": 1}) == wire.NONE
    refusal = update_features(client, {"share.version": 0}, upgrade_type=2)
    assert refusal == wire.INVALID_UPDATE_VERSION


def test_a_silent_member_is_removed(start_node):
    bounds = {"session.timeout.ms": 200, "heartbeat.interval.ms": 50}
    node = start_node({f"group.share.min.{name}": value for name, value in bounds.items()})
    group = ShareGroup(node).configure(session_timeout_ms=200, heartbeat_interval_ms=50)
    member = ShareMember(group, RawClient(node).create())
    eventually(lambda: member.try_heartbeat().heartbeat_interval_ms == 50, "the member joins")
    eventually(lambda: group.described_shares().group_state == "Empty", "the member expires")


def test_a_name_belongs_to_one_type_of_group(sharded, client, group):
    topic, missing = client.create(), wire.GROUP_ID_NOT_FOUND
    ShareMember(group, topic).join()
    assert Classic(group).try_join().error_code == wire.INCONSISTENT_GROUP_PROTOCOL
    assert Consumer(group, topic.name).try_heartbeat().error_code == missing
    assert (group.commit(topic.name, 1), group.described_consumers().error_code) == (missing,) * 2
    committer = ShareGroup(sharded)
    assert Group.commit(committer, topic.name, 1) == wire.NONE
    assert ShareMember(committer, topic).try_heartbeat().error_code == missing
    assert (committer.alter(topic, 0), committer.described_shares().error_code) == (missing,) * 2
    assert committer.offsets() == {(topic.name, 0): 1}


@every_version("DescribeShareGroupOffsets")
def test_the_offsets_of_an_empty_group_are_altered_and_deleted(client, group, version):
    topic, name = client.create(partitions=2), unknown_topic().name
    client.append(topic, TEN)
    assert (group.forget(topic), group.alter(topic, 4)) == (wire.GROUP_ID_NOT_FOUND, wire.NONE)
    assert group.progress({topic.name: [0, 1], name: [0]}, version) == {
        (topic.name, 0): (4, 6 if version else -1),
        (topic.name, 1): (-1, -1),
        (name, 0): (-1, -1),
    }
    unknown = wire.UNKNOWN_TOPIC_OR_PARTITION
    assert (group.alter(topic, 0, partition=2), group.alter(unknown_topic(), 0)) == (unknown,) * 2
    assert group.alter(topic, -2) == wire.INVALID_REQUEST

    def drain():
        member = ShareMember(group, topic).join()
        [(first, last, count)] = member.take()
        refusals = group.alter(topic, 0), group.forget(topic), group.remove()
        assert refusals == (wire.NON_EMPTY_GROUP,) * 3
        assert member.acknowledge((first, last, ACCEPT), share_session_epoch=CLOSING) == wire.NONE
        member.leave()
        return first, count

    assert drain() == (4, 1)
    assert (group.alter(topic, 7), drain()) == (wire.NONE, (7, 1))
    assert (group.forget(topic), group.forget(topic), group.progress()) == (wire.NONE, unknown, {})
    assert drain() == (0, 1)
    assert (group.remove(), group.listed(), drain()) == (wire.NONE, None, (0, 1))


def test_members_and_progress_outlive_a_crash(start_node):
    node = start_node()
    client, group = RawClient(node), ShareGroup(node).configure(auto_offset_reset="earliest")
    topic = client.create()
    client.append(topic, TEN)
    member = ShareMember(group, topic).join()
    assert member.take() == [(0, 9, 1)]
    assert member.acknowledge((0, 1, ACCEPT), (5, 7, ACCEPT)) == wire.NONE
    node.kill()
    restart(node, topic)
    member.connect(node)
    RawClient.__init__(member, node)
    eventually(lambda: member.try_heartbeat().error_code == wire.NONE, "the member is known")
    assert member.take() == [(2, 4, 2), (8, 9, 2)]


def test_changes_to_offsets_are_audited_and_hidden_topics_are_left_out(acl_cluster, operator):
    node, user, topic = acl_cluster.brokers[1], operator.new_user(), operator.create()
    group = ShareGroup(node)
    eventually(lambda: group.alter(topic, 0) == wire.NONE, "the group is made")
    ShareMember(group, topic).join()
    recorded(node, "changes", action="AlterShareGroupOffsets", resource=f"Group:{group.name}")
    operator.grant(access.acl(user, access.DESCRIBE, access.GROUP, group.name))
    seen = ShareGroup(seen_by(acl_cluster, user), group.name)
    denied = wire.TOPIC_AUTHORIZATION_FAILED
    assert (seen.progress(), seen.progress({topic.name: [0]})) == ({}, {(topic.name, 0): denied})
    assert seen.described_shares().error_code == denied


def test_a_start_offset_past_the_end_becomes_the_end(client, group):
    topic = client.create()
    client.append(topic, TEN)
    eventually(lambda: group.alter(topic, 2**63 - 1) == wire.NONE, "the group is made")
    assert group.progress() == {(topic.name, 0): (2**63 - 1, 0)}
    member = ShareMember(group, topic).join()
    assert member.finds_nothing()
    eventually(lambda: group.progress() == {(topic.name, 0): (10, 0)}, "the end is stored")
    client.append(topic, TEN)
    assert member.take() == [(10, 19, 1)]


def test_the_offsets_of_a_group_without_a_name_are_refused(sharded, client, group):
    topic, nameless = client.create(), ShareGroup(sharded)
    ShareMember(group, topic).join()
    nameless.name = ""
    refusals = nameless.alter(topic, 0), nameless.forget(topic), nameless.progress()
    assert refusals == (wire.INVALID_GROUP_ID,) * 3


def test_a_small_request_cannot_store_a_long_name_without_bound(sharded, client):
    topic, group = client.create(), ShareGroup(sharded, "g" * 30_000)
    eventually(lambda: group.alter(topic, 0) == wire.NONE, "the group is made")
    topics = [{"topic_name": topic.name, "partitions": [{"start_offset": 1}] * 1000}]
    response = group.request("AlterShareGroupOffsets", group_id=group.name, topics=topics)
    assert response.error_code == wire.INVALID_COMMIT_OFFSET_SIZE
    assert group.progress() == {(topic.name, 0): (0, 0)}
