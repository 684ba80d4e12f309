"""The classic group protocol, request by request."""

import pytest

import wire
from cluster import eventually
from members import Classic, Group, settled_pair
from raw_client import every_version


@every_version("JoinGroup")
def test_the_first_member_leads_and_is_shown_everybody(group, version):
    member = Classic(group)
    joined = member.join(version)
    assert (joined.generation_id, joined.leader, joined.protocol_name) == (1, member.id, "default")
    assert [(m.member_id, m.metadata) for m in joined.members] == [(member.id, b"mine")]
    assert version < 7 or joined.protocol_type == "connect"
    member.id = "stranger"
    assert member.try_join(version).error_code == wire.UNKNOWN_MEMBER_ID


@every_version("SyncGroup")
def test_a_sync_gives_the_assignment_to_the_current_generation_only(group, version):
    member = Classic(group)
    member.join()
    assert member.sync({member: b"\0\xff"}, version).assignment == b"\0\xff"
    assert member.sync(version=version).assignment == b"\0\xff"
    member.generation += 1
    assert member.sync(version=version).error_code == wire.ILLEGAL_GENERATION


@every_version("Heartbeat")
def test_a_heartbeat_tells_of_a_rebalance(group, version):
    member, newcomer = Classic(group).settle_alone(), Classic(group)
    assert member.heartbeat(version) == wire.NONE
    newcomer.start_join(reason="deployed")
    group.await_state("PreparingRebalance")
    assert member.heartbeat(version) == wire.REBALANCE_IN_PROGRESS
    assert group.last_rebalance() == f"member {newcomer.id} joined (deployed)"


@every_version("LeaveGroup")
def test_a_member_leaves_once(group, version):
    leader, other = settled_pair(group)
    assert other.leave(version, "closing") == wire.NONE
    assert other.leave(version) == wire.UNKNOWN_MEMBER_ID
    assert group.last_rebalance() == f"member {other.id} left" + " (closing)" * (version >= 5)
    assert [m.member_id for m in leader.join().members] == [leader.id]


@every_version("DescribeGroups")
def test_a_group_is_described_when_unknown_stable_and_empty(group, version):
    unknown = group.described(version)
    expected = (wire.NONE, "Dead") if version < 6 else (wire.GROUP_ID_NOT_FOUND, "")
    assert (unknown.error_code, unknown.group_state) == expected
    member = Classic(group, instance="one").settle_alone()
    found = group.described(version, include_authorized_operations=True)
    assert (found.group_state, found.protocol_type) == ("Stable", "connect")
    assert found.protocol_data == "default" and (version < 3 or found.authorized_operations > 0)
    [m] = found.members
    assert (m.member_id, m.member_metadata, m.member_assignment) == (member.id, b"mine", b"all")
    assert m.client_host == "/127.0.0.1" and (version < 4 or m.group_instance_id == "one")
    member.leave()
    empty = group.described(version)
    assert (empty.error_code, empty.group_state, empty.members) == (wire.NONE, "Empty", [])


@every_version("ListGroups")
def test_groups_are_listed_by_state_and_type(group, version):
    assert group.listed(version) is None
    Classic(group).settle_alone()
    listed = group.listed(version, states_filter=["stable"], types_filter=["Classic"])
    assert listed.protocol_type == "connect"
    assert version < 4 or not group.listed(version, states_filter=["Empty"])
    assert version < 5 or not group.listed(version, types_filter=["consumer"])


@every_version("DeleteGroups")
def test_only_an_empty_group_is_deleted(group, version):
    topic, member = group.create().name, Classic(group).settle_alone()
    assert member.commit(topic, 5) == wire.NONE
    assert group.remove(version) == wire.NON_EMPTY_GROUP
    member.leave()
    assert [group.remove(version) for _ in range(2)] == [wire.NONE, wire.GROUP_ID_NOT_FOUND]
    assert group.offsets() == {}


@pytest.mark.parametrize(
    ("offer", "code"),
    [
        ({"session_ms": 1}, wire.INVALID_SESSION_TIMEOUT),
        ({"session_ms": 2**31 - 1}, wire.INVALID_SESSION_TIMEOUT),
        ({"protocol_type": "sr"}, wire.INCONSISTENT_GROUP_PROTOCOL),
        ({"protocols": []}, wire.INCONSISTENT_GROUP_PROTOCOL),
        ({"protocols": [{"name": "other"}]}, wire.INCONSISTENT_GROUP_PROTOCOL),
        (
            {"protocols": [{"name": "default", "metadata": bytes(17 << 20)}]},
            wire.GROUP_MAX_SIZE_REACHED,
        ),
    ],
)
def test_a_join_that_cannot_work_disturbs_nobody(group, offer, code):
    member = Classic(group).settle_alone()
    assert Classic(group, **offer).try_join().error_code == code
    assert member.heartbeat() == wire.NONE


def test_a_group_needs_a_name(group):
    assert Classic(Group(group.node, "")).try_join().error_code == wire.INVALID_GROUP_ID


def test_a_static_member_returns_without_a_rebalance_and_fences_its_former_self(group):
    leader, former = settled_pair(group, instance="pod-1")
    latter = Classic(group, instance="pod-1")
    assert latter.join().generation_id == leader.generation
    assert latter.sync().assignment == b"right"
    assert (leader.heartbeat(), former.heartbeat()) == (wire.NONE, wire.FENCED_INSTANCE_ID)
    latter.id = ""
    assert latter.leave() == wire.NONE
    assert leader.heartbeat() == wire.REBALANCE_IN_PROGRESS


def test_a_silent_member_expires(group):
    member = Classic(group, session_ms=300)
    member.join(version=3)
    group.await_state("Empty")
    assert member.heartbeat() == wire.UNKNOWN_MEMBER_ID
    assert group.last_rebalance().startswith(f"member {member.id} sent no heartbeat")


def test_a_member_that_joins_and_never_syncs_expires(group):
    member = Classic(group, rebalance_ms=300)
    member.join()
    eventually(lambda: member.heartbeat() == wire.UNKNOWN_MEMBER_ID, "the member is removed")
    assert group.last_rebalance() == f"member {member.id} joined and never synced"


def test_a_member_that_is_given_an_id_and_never_returns_holds_nobody_up(group):
    ghost = Classic(group, session_ms=300)
    ghost.id = ghost.try_join().member_id
    member = Classic(group, rebalance_ms=600_000)
    assert [m.member_id for m in member.join().members] == [member.id]
    assert ghost.try_join().error_code == wire.UNKNOWN_MEMBER_ID


def test_a_new_group_waits_for_its_members_and_admits_no_more_than_its_limit(start_node):
    group = Group(start_node({"group.initial.rebalance.delay.ms": 600_000, "group.max.size": 2}))
    members = [Classic(group, instance=name, rebalance_ms=3000) for name in "ab"]
    for member in members:
        member.start_join()
    assert [member.joined().generation_id for member in members] == [1, 1]
    assert Classic(group).try_join().error_code == wire.GROUP_MAX_SIZE_REACHED


def test_a_lone_member_that_joins_again_does_not_wait_as_a_new_group_does(start_node):
    group = Group(start_node({"group.initial.rebalance.delay.ms": 600_000}))
    # Only the member's rebalance timeout ends the first wait.
    member = Classic(group, instance="only", rebalance_ms=500).settle_alone()
    member.offer["rebalance_timeout_ms"] = 600_000
    assert member.join().generation_id == 2
    successor = Classic(group, instance="only", rebalance_ms=600_000)
    assert successor.join().generation_id == 3
