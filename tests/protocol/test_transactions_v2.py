"""Transactions v2 (KIP-890), request by request, and the feature that turns clients to it."""

import copy
import struct

import pytest

import wire
from batches import parse, record, with_header
from cluster import eventually
from members import Classic, Consumer
from raw_client import RawClient, restart, unknown_topic
from txn_producer import (
    READ_COMMITTED,
    TxnProducer,
    TxnProducerV2,
    batch_summary,
    features,
    stable_offset,
    update_features,
)

FEATURE = "transaction.version"
SAFE_DOWNGRADE = 2
LAST_EPOCH = 2**15 - 2
TRANSACTION_KEY = 10_003


@pytest.fixture
def txn(sharded):
    transactor = TxnProducerV2(sharded)
    yield transactor
    transactor.close()


def senders(client, topic):
    """The producer id and the epoch of each batch."""
    return [struct.unpack_from(">qh", it.raw, 43) for it in parse(client.read(topic).records)]


def aborted(client, topic):
    fetched = client.read(topic, isolation_level=READ_COMMITTED)
    return [entry.first_offset for entry in fetched.aborted_transactions]


@pytest.mark.parametrize("version", [12, 13])
def test_a_write_adds_its_partition_and_each_end_bumps_the_epoch(txn, version):
    topic = txn.create()
    for epoch, commits in enumerate([True, False, True]):
        assert txn.epoch == epoch
        assert txn.deliver(txn.next_produce(topic, b"a"), version).error_code == wire.NONE
        assert [(t.topic, t.partitions) for t in txn.described().topics] == [(topic.name, [0])]
        txn.finish(commits)
    assert senders(txn, topic) == [(txn.id, epoch) for epoch in (0, 1, 1, 2, 2, 3)]
    assert (aborted(txn, topic), stable_offset(txn, topic)) == ([2], 6)


def test_a_client_of_the_first_protocol_may_send_the_newest_produce(sharded):
    txn = TxnProducer(sharded)
    topic = txn.create()
    for commits in True, False, True:
        txn.add(topic)
        assert txn.deliver(txn.next_produce(topic, b"a"), 13).error_code == wire.NONE
        txn.finish(commits)
    assert (senders(txn, topic), aborted(txn, topic)) == ([(txn.id, 0)] * 6, [2])


@pytest.mark.parametrize("commits", [True, False])
def test_a_retry_gets_the_same_answer_and_a_late_request_reaches_no_later_transaction(
    sharded, txn, group, commits
):
    topic, untouched, old = txn.create(), txn.create(), txn.who
    late_writes = [txn.next_produce(untouched, b"late")]
    txn.write(topic, b"first")
    late_writes.append(txn.next_produce(topic, b"late"))
    late = copy.copy(txn)

    def end_again(committed):
        answer = RawClient(sharded).request("EndTxn", committed=committed, **old)
        return answer.error_code, answer.producer_id, answer.producer_epoch

    txn.finish(commits)
    assert end_again(commits) == (wire.NONE, txn.id, txn.epoch)
    refusal = wire.INVALID_TXN_STATE if commits else wire.PRODUCER_FENCED
    assert end_again(not commits) == (refusal, -1, -1)
    txn.write(topic, b"second")
    assert end_again(commits) == (wire.PRODUCER_FENCED, -1, -1)
    assert [txn.deliver(it).error_code for it in late_writes] == [wire.INVALID_PRODUCER_EPOCH] * 2
    assert late.commit(group, topic, 1) == wire.INVALID_PRODUCER_EPOCH
    assert [t.topic for t in txn.described().topics] == [topic.name]
    txn.finish(True)
    assert batch_summary(txn.read(topic).records) == [b"first", "MARKER", b"second", "MARKER"]


def test_an_abort_needs_no_open_transaction_and_fences_a_write_still_on_its_way(txn):
    topic = txn.create()
    on_its_way = txn.next_produce(topic, b"late")
    assert txn.end(True) == wire.INVALID_TXN_STATE
    assert (txn.end(False), txn.epoch) == (wire.NONE, 1)
    assert txn.deliver(on_its_way).error_code == wire.INVALID_PRODUCER_EPOCH
    assert txn.described().transaction_state == "CompleteAbort"


def test_a_transaction_starts_at_sequence_zero(txn):
    topic = txn.create()
    first, second = (txn.next_produce(topic, value) for value in (b"a", b"b"))
    assert txn.deliver(second).error_code == wire.OUT_OF_ORDER_SEQUENCE_NUMBER
    assert [txn.deliver(it).base_offset for it in (first, second)] == [0, 1]


@pytest.mark.parametrize("version", [5, 6])
def test_an_offset_commit_adds_its_group(txn, group, version):
    topic = txn.create()
    assert group.commit(topic.name, 1) == wire.NONE
    for commits, offset, expected in (False, 5, 1), (True, 7, 7):
        assert txn.commit(group, topic, offset, version) == wire.NONE
        assert [t.topic for t in txn.described().topics] == ["__consumer_offsets"]
        txn.finish(commits)
        assert group.offsets() == {(topic.name, 0): expected}


def test_txn_offset_commit_v6_names_the_cause_of_a_refusal(txn, group):
    topic = txn.create()

    def codes(target, **member):
        return [txn.commit(group, target, 1, version, **member) for version in (5, 6)]

    assert codes(unknown_topic()) == [wire.UNKNOWN_TOPIC_OR_PARTITION, wire.UNKNOWN_TOPIC_ID]
    absent = codes(topic, member_id="m", generation_id=1)
    assert absent == [wire.ILLEGAL_GENERATION, wire.GROUP_ID_NOT_FOUND]
    member = Consumer(group, topic.name)
    member.heartbeat()
    stale = codes(topic, member_id=member.id, generation_id=member.epoch + 100)
    assert stale == [wire.ILLEGAL_GENERATION, wire.STALE_MEMBER_EPOCH]
    topics = [{"topic_id": topic.id, "partitions": [{}]}]
    [answer] = txn.request("TxnOffsetCommit", group_id=group.name, topics=topics, **txn.who).topics
    assert answer.topic_id == topic.id


def test_a_classic_member_of_another_generation_is_refused_as_before(txn, group):
    member = Classic(group).settle_alone()
    refusal = txn.commit(group, txn.create(), 1, member_id=member.id, generation_id=99)
    assert refusal == wire.ILLEGAL_GENERATION


def test_a_producer_goes_on_after_it_aborts_a_transaction_that_timed_out(sharded):
    txn = TxnProducerV2(sharded, timeout_ms=500)
    topic = txn.create()
    txn.write(topic, b"too slow")
    txn.await_state("CompleteAbort")
    assert txn.deliver(txn.next_produce(topic, b"a")).error_code == wire.INVALID_PRODUCER_EPOCH
    assert [txn.end(True), txn.end(False), txn.epoch] == [wire.PRODUCER_FENCED, wire.NONE, 1]
    assert txn.write(topic, b"next") == 2


def test_a_write_adds_its_partition_even_without_verification(start_node):
    txn = TxnProducerV2(start_node({"transaction.partition.verification.enable": "false"}))
    topic = txn.create()
    txn.write(topic, b"a")
    txn.finish(True)
    assert stable_offset(txn, topic) == 2


def store_epoch(node, txn, epoch):
    """Appends a copy of a new id's record with another epoch to the log of a stopped node."""
    [segment] = node.segments("__transaction_state")
    [batch] = parse(segment.read_bytes())
    [stored] = batch.records
    start = stored.value[:2] + wire.varint(txn.id)
    assert stored.value.startswith(start + wire.varint(0))
    value = start + wire.varint(epoch) + stored.value[len(start) + 1 :]
    key = wire.pack("hh", TRANSACTION_KEY, len(txn.name)) + txn.name.encode()
    copied = with_header(record(value, key=key), 1)
    with segment.open("ab") as tail:
        tail.write(wire.pack("qii", 1, len(copied) - 12, batch.epoch) + copied[16:])


def test_the_last_epoch_ends_with_a_new_producer_id(start_node):
    node = start_node({"transaction.state.log.num.partitions": 1})
    earlier = TxnProducerV2(node)
    topic, first = earlier.create(), earlier.id
    node.kill()
    store_epoch(node, earlier, LAST_EPOCH - 1)
    restart(node, topic)
    txn = TxnProducerV2(node, earlier.name)
    assert (txn.id, txn.epoch) == (first, LAST_EPOCH)
    txn.write(topic, b"last")
    old = txn.who
    eventually(lambda: txn.end(True) == wire.NONE, "the markers are written")
    assert txn.id != first and txn.epoch == 0
    assert txn.request("EndTxn", committed=True, **old).producer_id == txn.id
    txn.write(topic, b"first")
    assert senders(txn, topic) == [(first, LAST_EPOCH), (first, LAST_EPOCH + 1), (txn.id, 0)]
    assert (stable_offset(txn, topic), aborted(txn, topic)) == (2, [])


def test_the_feature_can_be_lowered_and_raised_under_an_open_transaction(start_node):
    node = start_node()
    txn = TxnProducerV2(node)
    topic = txn.create()
    txn.write(topic, b"a")
    supported, finalized = features(txn)
    assert (supported[FEATURE], finalized[FEATURE]) == ((0, 2), 2)
    supported, finalized = features(txn, 3)
    assert FEATURE not in supported and finalized[FEATURE] == 2
    for level in -1, 3, 1:
        assert update_features(txn, {FEATURE: level}) == wire.INVALID_UPDATE_VERSION
    lower = {"upgrade_type": SAFE_DOWNGRADE}
    both = {FEATURE: 1, "penstock.version": 1}
    assert update_features(txn, both, **lower) == wire.INVALID_UPDATE_VERSION
    assert update_features(txn, {FEATURE: 1}, validate_only=True, **lower) == wire.NONE
    assert features(txn)[1][FEATURE] == 2
    assert update_features(txn, {FEATURE: 1}, 0, allow_downgrade=True) == wire.NONE
    assert features(txn)[1][FEATURE] == 1
    assert update_features(txn, {FEATURE: 0, "penstock.version": 2}, **lower) == wire.NONE
    txn.finish(True)
    assert txn.epoch == 1

    node.stop()
    client = restart(node, topic)
    assert FEATURE not in features(client)[1]
    assert update_features(client, {FEATURE: 2}) == wire.NONE
    assert features(client)[1][FEATURE] == 2
