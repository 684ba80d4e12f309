"""ShareFetch and ShareAcknowledge: who gets a share group's records, and what ends a lock."""

import re

import pytest

import access
import wire
from cluster import Cluster, eventually
from raw_client import RawClient, every_version, unknown_topic
from secured import seen_by
from share_members import (
    ACCEPT,
    CLOSING,
    GAP,
    OPENING,
    REJECT,
    RELEASE,
    RENEW,
    ShareGroup,
    ShareMember,
    acquired,
    partition_results,
)
from txn_producer import TxnProducer

TEN = wire.batch([b"record"] * 10)
RECORD_LIMIT = 1
NO_LIMITS = dict.fromkeys(["max_wait_ms", "min_bytes", "max_bytes", "max_records"], 0)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    settings = {"num.shards": 3, "group.share.min.record.lock.duration.ms": 1000}
    with Cluster(tmp_path_factory.mktemp("shares"), settings=settings) as cluster:
        yield cluster.brokers[1]


@pytest.fixture
def group(sharded):
    return ShareGroup(sharded).configure(auto_offset_reset="earliest")


@pytest.fixture
def topic(client):
    """A partition with three batches of ten records."""
    topic = client.create()
    for _ in range(3):
        client.append(topic, TEN)
    return topic


@pytest.fixture
def member(group, topic):
    return ShareMember(group, topic).join()


@pytest.fixture
def other(group, topic):
    return ShareMember(group, topic).join()


@every_version("ShareFetch")
def test_members_get_different_records_and_only_released_ones_come_again(group, topic, version):
    first, second = (ShareMember(group, topic, version=version).join() for _ in range(2))
    assert first.take(max_records=10) == [(0, 9, 1)]
    assert second.take(max_records=11) == [(10, 29, 1)]
    assert first.acknowledge((0, 3, ACCEPT, REJECT, RELEASE, GAP), (4, 9, ACCEPT)) == wire.NONE
    assert group.progress() == {(topic.name, 0): (2, 21)}
    assert second.take((10, 29, ACCEPT)) == [(2, 2, 2)]
    assert second.acknowledge((2, 2, ACCEPT)) == wire.NONE
    assert first.finds_nothing() and group.progress() == {(topic.name, 0): (30, 0)}


def test_groups_do_not_affect_each_other(sharded, topic, member):
    apart = ShareMember(ShareGroup(sharded).configure(auto_offset_reset="earliest"), topic).join()
    assert member.take() == apart.take() == [(0, 29, 1)]


@pytest.mark.parametrize(
    ("reset", "first"), [("latest", 30), ("earliest", 10), ("by_duration:PT1H", 10)]
)
def test_a_new_group_starts_where_its_setting_says(client, group, topic, reset, first):
    asked = [{"name": topic.name, "partitions": [{"offset": 10}]}]
    client.request("DeleteRecords", topics=asked, timeout_ms=30_000)
    member = ShareMember(group.configure(auto_offset_reset=reset), topic).join()
    assert member.take(max_records=1, max_bytes=1, max_wait_ms=0) == []
    eventually(group.progress, "the start is stored")
    client.append(topic, TEN)
    assert member.take() == [(first, 39, 1)]


def test_a_fetch_keeps_to_its_records_and_bytes(member):
    assert member.take(max_records=3, share_acquire_mode=RECORD_LIMIT) == [(0, 2, 1)]
    assert member.take(max_records=3) == [(3, 9, 1)]
    assert member.take(max_bytes=1) == [(10, 19, 1)]
    assert member.take(max_records=0) == []


def test_no_more_records_are_in_flight_than_the_group_allows(client, group, topic, member, other):
    group.configure(partition_max_record_locks=100)
    for _ in range(9):
        client.append(topic, TEN)
    assert member.take() == [(0, 99, 1)] and other.finds_nothing()
    waiting = other.start_fetch(max_wait_ms=30_000)
    assert member.acknowledge((50, 59, ACCEPT)) == wire.NONE
    assert acquired(other.session.read_response(waiting)) == [(100, 109, 1)]


def test_an_expired_lock_goes_to_another_member(group, member, other):
    group.configure(record_lock_duration_ms=1000)
    response = member.try_fetch(max_wait_ms=30_000)
    assert (acquired(response), response.acquisition_lock_timeout_ms) == ([(0, 29, 1)], 1000)
    group.configure(record_lock_duration_ms=60_000)
    assert other.take() == [(0, 29, 2)]
    assert member.acknowledge((0, 29, ACCEPT)) == wire.INVALID_RECORD_STATE
    assert other.acknowledge((0, 29, ACCEPT)) == wire.NONE


def test_a_renewed_lock_lasts_for_the_groups_duration_again(group, member, other):
    assert member.take() == [(0, 29, 1)]
    group.configure(record_lock_duration_ms=1000)
    assert member.take((5, 6, RENEW), is_renew_ack=True, **NO_LIMITS) == []
    assert other.take() == [(5, 6, 2)]
    group.configure(renew_acknowledge_enable="false")
    assert member.acknowledge((0, 0, RENEW), is_renew_ack=True) == wire.INVALID_RECORD_STATE


@pytest.mark.parametrize("ending", ["disconnect", "close", "close by fetch"])
def test_the_end_of_a_session_releases_its_records(member, other, ending):
    assert member.take() == [(0, 29, 1)]
    if ending == "close":
        assert member.acknowledge((0, 9, ACCEPT), share_session_epoch=CLOSING) == wire.NONE
    elif ending == "close by fetch":
        assert member.take((0, 9, ACCEPT), share_session_epoch=CLOSING) == []
    else:
        assert member.acknowledge((0, 9, ACCEPT)) == wire.NONE
        member.session.close()
    assert other.take() == [(10, 29, 2)]


def test_a_bad_record_reaches_the_delivery_limit_without_its_neighbours(group, topic, member):
    accepted, counts = set(), []
    while len(accepted) < 29 or len(counts) < 5:
        [(first, last, count)] = member.take()
        has_failed = first <= 13 <= last
        counts += [count] * has_failed
        accepted.update(() if has_failed else range(first, last + 1))
        assert member.acknowledge((first, last, RELEASE if has_failed else ACCEPT)) == wire.NONE
    assert counts == [1, 2, 3, 4, 5] and group.progress() == {(topic.name, 0): (30, 0)}


@pytest.mark.parametrize(
    ("batches", "code"),
    [
        ([(10, 19, ACCEPT)], wire.INVALID_RECORD_STATE),
        ([(0, 4, ACCEPT), (9, 10, RELEASE)], wire.INVALID_RECORD_STATE),
        ([(20, 2**63 - 2, ACCEPT)], wire.INVALID_REQUEST),
        ([(0, 2**63 - 1, ACCEPT)], wire.INVALID_REQUEST),
        ([(-1, 3, ACCEPT)], wire.INVALID_REQUEST),
        ([(4, 3, ACCEPT)], wire.INVALID_REQUEST),
        ([(0, 4, ACCEPT), (4, 9, ACCEPT)], wire.INVALID_REQUEST),
        ([(0, 2, ACCEPT, ACCEPT)], wire.INVALID_REQUEST),
        ([(0, 2)], wire.INVALID_REQUEST),
        ([(0, 2, 5)], wire.INVALID_REQUEST),
        ([(0, 2, -1)], wire.INVALID_REQUEST),
        ([(0, 2, RENEW)], wire.INVALID_REQUEST),
    ],
)
def test_an_invalid_acknowledgement_changes_nothing(group, topic, member, other, batches, code):
    assert (member.take(max_records=10), other.take(max_records=10)) == ([(0, 9, 1)], [(10, 19, 1)])
    assert member.acknowledge(*batches) == code
    [result] = partition_results(member.try_fetch(*batches, max_records=0))
    assert (result.error_code, result.acknowledge_error_code) == (wire.NONE, code)
    assert result.acknowledge_error_message
    assert member.acknowledge((0, 9, ACCEPT)) == other.acknowledge((10, 19, ACCEPT)) == wire.NONE
    assert group.progress() == {(topic.name, 0): (20, 10)}


def test_a_request_outside_the_session_is_refused_and_leaves_it_whole(member):
    def refusal(*batches, **fields):
        response = member.try_fetch(*batches, **{"share_session_epoch": 1} | fields)
        assert response.error_message and not response.responses
        return response.error_code

    assert refusal() == refusal(share_session_epoch=CLOSING) == wire.SHARE_SESSION_NOT_FOUND
    assert member.acknowledge(share_session_epoch=OPENING) == wire.INVALID_SHARE_SESSION_EPOCH
    assert member.take() == [(0, 29, 1)]
    assert refusal(share_session_epoch=2) == wire.INVALID_SHARE_SESSION_EPOCH
    assert refusal(member_id="another") == wire.SHARE_SESSION_NOT_FOUND
    assert refusal((0, 9, ACCEPT), share_session_epoch=OPENING) == wire.INVALID_REQUEST
    bad = {"member_id": "x" * 256}, {"member_id": None}, {"group_id": ""}, {"is_renew_ack": True}
    assert {refusal(**fields) for fields in [*bad, {"share_acquire_mode": 2}]} == {
        wire.INVALID_REQUEST
    }
    assert member.acknowledge((0, 29, ACCEPT)) == wire.NONE


def test_unknown_partitions_and_strangers_get_errors(sharded, topic, member):
    def errors(member, **fields):
        response = member.try_fetch(max_wait_ms=30_000, **fields)
        return {it.partition_index: it.error_code for it in partition_results(response)}

    assert errors(member, partitions=[7]) == {7: wire.UNKNOWN_TOPIC_OR_PARTITION}
    assert errors(ShareMember(member, unknown_topic())) == {0: wire.UNKNOWN_TOPIC_ID}
    stranger = ShareMember(ShareGroup(sharded), topic)
    assert errors(stranger) == {0: wire.UNKNOWN_TOPIC_OR_PARTITION}
    assert stranger.listed() is None


def test_a_new_batch_wakes_the_members_that_wait_in_turn(client, group, topic, member, other):
    assert member.take() == [(0, 29, 1)]
    waiting = {it: it.start_fetch(max_wait_ms=30_000, max_records=1) for it in (member, other)}
    client.append(topic, TEN)
    client.append(topic, TEN)
    got = [acquired(it.session.read_response(pending)) for it, pending in waiting.items()]
    assert sorted(got) == [[(30, 39, 1)], [(40, 49, 1)]]


def test_an_acknowledgement_does_not_wait_behind_a_long_poll(member):
    assert member.take() == [(0, 29, 1)]
    polling = member.start_fetch(max_wait_ms=2**31 - 1)
    acknowledging = member.start("ShareAcknowledge", [(0, 29, ACCEPT)])
    assert acquired(member.session.read_response(polling)) == []
    assert partition_results(member.session.read_response(acknowledging))[0].error_code == wire.NONE


def test_a_fetch_waits_for_its_minimum_of_bytes(client, topic, member):
    pending = member.start_fetch(max_wait_ms=30_000, min_bytes=4 * len(TEN))
    client.append(topic, TEN)
    assert acquired(member.session.read_response(pending)) == [(0, 39, 1)]
    client.append(topic, TEN)
    assert member.take(max_wait_ms=50, min_bytes=4 * len(TEN)) == [(40, 49, 1)]


def test_a_session_reads_every_partition_until_it_forgets_one(client, group):
    topic, seen = client.create(partitions=4), []
    member = ShareMember(group, topic).join()
    forget = [{"topic_id": topic.id, "partitions": [2]}]
    assert member.take(partitions=range(4), max_records=0) == []
    assert member.take(partitions=[], max_records=0, forgotten_topics_data=forget) == []
    client.append_each(topic, dict.fromkeys(range(4), TEN))
    while len(seen) < 3:
        response = member.try_fetch(partitions=[], max_wait_ms=30_000, max_records=10)
        seen += [it.partition_index for it in partition_results(response) if it.acquired_records]
    assert sorted(seen) == [0, 1, 3] and member.take(partitions=[], max_wait_ms=50) == []


@pytest.mark.parametrize(
    ("level", "before", "after"),
    [("read_committed", (0, 1, 1), (4, 7, 1)), ("read_uncommitted", (0, 6, 1), (7, 7, 1))],
)
def test_the_isolation_level_decides_on_aborted_and_open_transactions(
    sharded, client, group, level, before, after
):
    topic, producer = client.create(), TxnProducer(sharded)
    for committed in True, False:
        producer.write(topic, b"ended")
        producer.finish(committed)
    producer.write(topic, b"open")
    client.append(topic, wire.batch([b"behind it"] * 2))
    member = ShareMember(group.configure(isolation_level=level), topic).join()
    assert member.take() == [before] and member.finds_nothing()
    producer.finish(True)
    assert member.take() == [after]


def test_deleted_records_are_not_delivered_again(client, group, topic, member):
    assert member.take() == [(0, 29, 1)]
    asked = [{"name": topic.name, "partitions": [{"offset": 15}]}]
    client.request("DeleteRecords", topics=asked, timeout_ms=30_000)
    assert member.take((0, 29, RELEASE)) == [(15, 29, 2)]
    waiting = member.start_fetch(max_wait_ms=30_000)
    client.delete(topic.name)
    [result] = partition_results(member.session.read_response(waiting))
    # The code depends on which shard has heard of the deletion.
    unknown = wire.UNKNOWN_TOPIC_ID, wire.UNKNOWN_TOPIC_OR_PARTITION
    assert result.error_code in (*unknown, wire.NOT_LEADER_OR_FOLLOWER)


def test_a_broker_has_a_limit_on_sessions(start_node):
    node = start_node({"group.share.max.share.sessions": 1, "group.share.max.size": 1})
    topic = RawClient(node).create()
    first, second = (ShareMember(ShareGroup(node), topic).join() for _ in range(2))
    assert ShareMember(first, topic).try_heartbeat().error_code == wire.GROUP_MAX_SIZE_REACHED

    def opens(member):
        return member.try_fetch(share_session_epoch=OPENING).error_code

    assert (opens(first), opens(second)) == (wire.NONE, wire.SHARE_SESSION_LIMIT_REACHED)
    first.session.close()
    eventually(lambda: opens(second) == wire.NONE, "a closed connection frees its session")


def test_records_leave_through_sendfile(start_node, tmp_path):
    trace = tmp_path / "trace"
    node = start_node(launcher=["strace", "-D", "-f", "-y", "-s0", "-e", "sendfile", "-o", trace])
    client = RawClient(node)
    topic, records = client.create(), wire.batch([b"x" * 100_000])
    client.append(topic, records)
    member = ShareMember(ShareGroup(node).configure(auto_offset_reset="earliest"), topic).join()
    assert member.take() == [(0, 0, 1)]
    call = rf"sendfile\(.*{topic.name}-0/0+\.log>.*, {len(records)}\b"
    eventually(lambda: re.search(call, trace.read_text()), "the call is traced", 30)


def test_each_fetch_is_held_to_the_topics_acl_and_to_the_consumers_quota(acl_cluster, operator):
    user, topic = operator.new_user(), operator.create()
    for _ in range(4):
        operator.append(topic, wire.batch([b"x" * 20_000]))
    group = ShareGroup(acl_cluster.brokers[1]).configure(auto_offset_reset="earliest")
    reading = access.acl(user, access.READ, access.GROUP, group.name)
    operator.grant(reading, access.acl(user, access.READ, access.TOPIC, topic.name))
    member = ShareMember(group, topic, seen_by(acl_cluster, user)).join()
    assert member.take(max_records=1) == [(0, 0, 1)]

    operator.revoke(user)
    operator.grant(reading)
    [result] = partition_results(member.try_fetch((0, 0, ACCEPT), max_wait_ms=30_000))
    denied = wire.TOPIC_AUTHORIZATION_FAILED
    assert (result.error_code, result.acknowledge_error_code, result.records) == (
        denied,
        denied,
        b"",
    )

    operator.grant(access.acl(user, access.READ, access.TOPIC, topic.name))
    operator.limit({"user": user}, consumer_byte_rate=1000)
    response = member.try_fetch(max_wait_ms=30_000)
    assert acquired(response) == [(1, 1, 1)] and response.throttle_time_ms > 0
