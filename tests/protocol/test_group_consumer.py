"""The consumer protocol (KIP-848), request by request."""

import pytest

import wire
from cluster import eventually
from members import Classic, Consumer, Group, subscription
from raw_client import every_version, fresh_name

LEAVING, AWAY = -1, -2


def all_of(topic, count):
    return {(topic.id, index) for index in range(count)}


@every_version("ConsumerGroupHeartbeat")
def test_a_partition_moves_only_once_its_owner_has_let_it_go(group, version):
    topic = group.create(partitions=4)
    first, second = (Consumer(group, topic.name, version=version) for _ in range(2))
    assert first.heartbeat() == all_of(topic, 4)
    assert second.heartbeat() == set()
    assert group.last_rebalance() == f"member {second.id} joined"
    kept = first.heartbeat()
    assert len(kept) == 2 and second.heartbeat() == set()
    assert first.heartbeat() == kept
    assert second.heartbeat() == all_of(topic, 4) - kept
    second.heartbeat(member_epoch=LEAVING)
    assert first.heartbeat() == all_of(topic, 4)


@every_version("ConsumerGroupDescribe")
def test_a_group_is_described_only_by_the_api_of_its_protocol(group, version):
    assert group.described_consumers(version).error_code == wire.GROUP_ID_NOT_FOUND
    topic = group.create(partitions=2)
    member = Consumer(group, topic.name, server_assignor="range", rack_id="east")
    member.heartbeat()
    found = group.described_consumers(version)
    assert (found.error_code, found.group_state, found.assignor_name) == (0, "Stable", "range")
    [m] = found.members
    assert (m.member_id, m.rack_id, m.member_epoch) == (member.id, "east", found.group_epoch)
    [held] = m.assignment.topic_partitions
    assert (held.topic_name, held.partitions) == (topic.name, [0, 1])
    assert m.target_assignment == m.assignment and m.subscribed_topic_names == [topic.name]
    assert group.described(6).error_code == wire.GROUP_ID_NOT_FOUND
    assert group.listed().group_type == "consumer"


def test_a_regular_expression_follows_topics_as_they_come_grow_and_go(group):
    stem = fresh_name()
    one = group.create(name=f"{stem}.1")
    group.create(name=f"{stem}.1.not")
    member = Consumer(group, subscribed_topic_regex=rf"{stem}\.\d")
    assert member.heartbeat() == all_of(one, 1)
    two = group.create(name=f"{stem}.2")
    group.request("CreatePartitions", topics=[{"name": one.name, "count": 2, "assignments": None}])
    assert member.heartbeat() == all_of(one, 2) | all_of(two, 1)
    group.delete(one.name)
    assert member.heartbeat() == all_of(two, 1)


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"subscribed_topic_regex": "("}, wire.INVALID_REGULAR_EXPRESSION),
        ({"subscribed_topic_regex": "(a{999}){999}"}, wire.INVALID_REGULAR_EXPRESSION),
        ({"server_assignor": "sticky"}, wire.UNSUPPORTED_ASSIGNOR),
        ({"subscribed_topic_names": None}, wire.INVALID_REQUEST),
        ({"member_id": ""}, wire.INVALID_REQUEST),
        ({"member_epoch": AWAY}, wire.UNKNOWN_MEMBER_ID),
        ({"member_epoch": 3}, wire.UNKNOWN_MEMBER_ID),
    ],
)
def test_a_bad_heartbeat_is_refused_with_the_cause_and_makes_no_group(group, fields, code):
    response = Consumer(group, "topic").try_heartbeat(**fields)
    assert response.error_code == code and response.error_message
    assert not group.listed()


def test_a_stale_epoch_neither_beats_nor_commits_nor_fetches(group):
    topic = group.create().name
    member = Consumer(group, topic)
    member.heartbeat()
    assert member.commit(topic, 1) == wire.NONE
    member.epoch += 1
    assert member.try_heartbeat().error_code == wire.FENCED_MEMBER_EPOCH
    assert member.commit(topic, 2) == wire.STALE_MEMBER_EPOCH
    fetched = group.fetch(member_id=member.id, member_epoch=member.epoch)
    assert fetched.error_code == wire.STALE_MEMBER_EPOCH
    assert group.offsets() == {(topic, 0): 1}


def test_a_static_member_keeps_its_partitions_while_it_is_away(group):
    topic = group.create()
    former, other, latter = (Consumer(group, topic.name, instance_id=name) for name in "aba")
    assert (former.heartbeat(), other.heartbeat()) == (all_of(topic, 1), set())
    assert latter.try_heartbeat().error_code == wire.UNRELEASED_INSTANCE_ID
    former.heartbeat(member_epoch=AWAY)
    assert (other.heartbeat(), latter.heartbeat()) == (set(), all_of(topic, 1))
    assert group.last_rebalance() == f"member {other.id} joined"
    assert Classic(group, instance="a").leave() == wire.NONE
    assert other.heartbeat() == all_of(topic, 1)


def test_a_group_that_is_not_of_consumers_changes_protocol_only_while_empty(group):
    topic = group.create().name
    classic, consumer = Classic(group).settle_alone(), Consumer(group, topic)
    classic.commit(topic, 5)
    assert "classic" in consumer.try_heartbeat().error_message
    classic.leave()
    consumer.heartbeat()
    assert Classic(group).try_join().error_code == wire.INCONSISTENT_GROUP_PROTOCOL
    consumer.heartbeat(member_epoch=LEAVING)
    assert Classic(group).settle_alone().offsets() == {(topic, 0): 5}


def test_both_protocols_share_a_group_until_only_classic_members_are_left(group):
    topic = group.create(partitions=2)
    protocols = [{"name": "range", "metadata": subscription(topic.name)}]
    classic = Classic(group, protocol_type="consumer", protocols=protocols)
    consumer = Consumer(group, topic.name)
    assert consumer.heartbeat() == all_of(topic, 2)
    assert (classic.join().leader, classic.heartbeat()) == ("", wire.NONE)
    types = {it.member_id: it.member_type for it in group.described_consumers().members}
    assert types == {classic.id: 0, consumer.id: 1}
    first_epoch, [(_, kept)] = consumer.epoch, consumer.heartbeat()
    consumer.heartbeat()
    stale = {"generation_id_or_member_epoch": first_epoch}
    assert consumer.commit(topic.name, 1, kept, **stale) == wire.NONE
    assert consumer.commit(topic.name, 1, 1 - kept, **stale) == wire.STALE_MEMBER_EPOCH
    assert classic.heartbeat() == wire.REBALANCE_IN_PROGRESS
    classic.join()
    topics = wire.pack("hi", 0, 1) + wire.string(topic.name) + wire.pack("ii", 1, 1 - kept)
    assert classic.sync().assignment == topics + wire.pack("i", -1)
    assert classic.commit(topic.name, 1, 1 - kept, **stale) == wire.ILLEGAL_GENERATION
    consumer.heartbeat(member_epoch=LEAVING)
    assert (group.listed().group_type, classic.commit(topic.name, 2)) == ("classic", wire.NONE)
    assert classic.heartbeat() == wire.REBALANCE_IN_PROGRESS
    assert classic.join().leader == classic.id


def test_a_member_that_keeps_what_it_must_give_up_is_removed(group):
    topic = group.create(partitions=2)
    slow = Consumer(group, topic.name, rebalance_timeout_ms=200)
    other = Consumer(group, topic.name)
    slow.heartbeat(), other.heartbeat(), slow.heartbeat()
    eventually(lambda: other.heartbeat() == all_of(topic, 2), "the other takes over")
    assert group.last_rebalance() == f"member {slow.id} did not give up its partitions in time"


def test_the_brokers_settings_bound_sessions_and_sizes(start_node):
    settings = {"session.timeout.ms": 3000, "heartbeat.interval.ms": 123, "max.size": 1}
    group = Group(start_node({f"group.consumer.{name}": value for name, value in settings.items()}))
    assert Consumer(group, "topic").try_heartbeat().heartbeat_interval_ms == 123
    assert Consumer(group, "topic").try_heartbeat().error_code == wire.GROUP_MAX_SIZE_REACHED
    eventually(lambda: group.described_consumers().group_state == "Empty", "the member expires")


def test_the_protocol_can_be_turned_off(start_node):
    group = Group(start_node({"group.coordinator.rebalance.protocols": "classic"}))
    assert Consumer(group, "topic").try_heartbeat().error_code == wire.UNSUPPORTED_VERSION
