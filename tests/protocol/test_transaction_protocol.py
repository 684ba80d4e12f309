"""The rules of transactions, request by request, by the first protocol unless a version says so."""

import time

import pytest

import wire
from cluster import eventually
from members import Classic, Group
from monitoring import Scrape, with_http
from raw_client import (
    FOREVER_MS,
    RawClient,
    by_partition,
    every_version,
    fetch_request,
    restart,
    unknown_topic,
)
from txn_producer import READ_COMMITTED, TxnProducer, batch_summary, stable_offset
from wire import batch, pack


@pytest.fixture
def txn(sharded):
    transactor = TxnProducer(sharded)
    yield transactor
    transactor.close()


def read_committed(client, topic, offset=0, **options):
    return client.read(topic, offset, isolation_level=READ_COMMITTED, **options)


def aborted(fetched):
    return [(entry.producer_id, entry.first_offset) for entry in fetched.aborted_transactions]


def producers(client, topic):
    asked = [{"name": topic.name, "partition_indexes": [0]}]
    [partition] = client.request("DescribeProducers", topics=asked).topics[0].partitions
    assert partition.error_code == wire.NONE
    return partition.active_producers


def mark(client, topic, producer_id, epoch, commits=False, **fields):
    marker = {"producer_id": producer_id, "producer_epoch": epoch, "transaction_result": commits}
    marker |= {"topics": [{"name": topic.name, "partition_indexes": [0]}]}
    response = client.request(
        "WriteTxnMarkers", markers=[marker | {"coordinator_epoch": 99} | fields]
    )
    return response.markers[0].topics[0].partitions[0].error_code


def stable(group, topic, version=9):
    [partition] = group.fetch({topic.name: [0]}, version, require_stable=True).topics[0].partitions
    return partition.error_code, partition.committed_offset


@every_version("Fetch")
def test_a_committed_reader_stops_at_an_open_transaction_and_is_told_of_aborted_ones(txn, version):
    topic = txn.create()
    txn.append(topic, batch([b"plain"]))
    txn.write(topic, b"aborted")
    txn.finish(False)
    txn.write(topic, b"open")
    txn.append(topic, batch([b"behind"]))
    found = read_committed(txn, topic, version=version)
    assert batch_summary(found.records) == [b"plain", b"aborted", "MARKER"]
    assert (found.high_watermark, found.last_stable_offset, aborted(found)) == (5, 3, [(txn.id, 1)])
    everything = txn.read(topic, version=version)
    assert (len(batch_summary(everything.records)), everything.last_stable_offset) == (5, 3)
    assert not everything.aborted_transactions
    assert read_committed(txn, topic, 4, version=version).records == b""
    txn.finish(True)
    found = read_committed(txn, topic, 3, version=version)
    assert (batch_summary(found.records), aborted(found)) == ([b"open", b"behind", "MARKER"], [])


def test_a_commit_wakes_a_long_poll_and_look_ups_stop_where_readers_do(sharded, txn):
    topic, reader = txn.create(), RawClient(sharded)
    txn.append(topic, batch([b"plain"]))
    later = int(time.time() * 1000) + 5000
    txn.write(topic, b"open", time=later)
    assert (stable_offset(reader, topic), stable_offset(reader, topic, later)) == (1, -1)
    assert (reader.offset_at(topic, -1).offset, reader.offset_at(topic, later).offset) == (2, 1)
    request = fetch_request(topic, {0: 1}, max_wait_ms=FOREVER_MS, isolation_level=READ_COMMITTED)
    polling = reader.send_request("Fetch", **request)
    txn.finish(True)
    assert batch_summary(by_partition(reader.read_response(polling))[0].records) == [
        b"open",
        "MARKER",
    ]
    assert (stable_offset(reader, topic), stable_offset(reader, topic, later)) == (3, 1)


def test_a_write_outside_its_transaction_opens_none(txn):
    topic = txn.create(2)
    stray = txn.next_produce(topic, b"never added")
    assert txn.deliver(stray, 10).error_code == wire.INVALID_TXN_STATE
    assert txn.deliver(stray, 11).error_code == wire.TRANSACTION_ABORTABLE
    txn.add(topic, 1)
    assert "has not added" in txn.deliver(stray).error_message
    txn.add(topic, 0)
    txn.finish(False)
    assert txn.deliver(stray).error_code == wire.TRANSACTION_ABORTABLE
    nameless = stray | {"transactional_id": None}
    assert txn.deliver(nameless).error_code == wire.TRANSACTIONAL_ID_AUTHORIZATION_FAILED
    foreign = stray | {"transactional_id": "nobody's"}
    assert txn.deliver(foreign).error_code == wire.INVALID_PRODUCER_ID_MAPPING
    assert batch_summary(txn.read(topic).records) == ["MARKER"] and stable_offset(txn, topic) == 1


def test_pipelined_batches_keep_their_order_and_a_repeat_is_known_after_the_end(txn):
    topic = txn.create()
    txn.add(topic)
    requests = [txn.next_produce(topic, b"%d" % n) for n in range(5)]
    pending = [txn.send_request("Produce", **request) for request in requests]
    results = [txn.read_response(one).responses[0].partition_responses[0] for one in pending]
    assert [(result.error_code, result.base_offset) for result in results] == [
        (0, n) for n in range(5)
    ]
    plain = txn.next_produce(topic, b"not transactional", attributes=0)
    assert txn.deliver(plain).error_code == wire.INVALID_TXN_STATE
    txn.finish(True)
    assert txn.deliver(requests[4]).base_offset == 4
    assert stable_offset(txn, topic) == txn.offset_at(topic, -1).offset == 6


def test_a_successor_shuts_the_old_epoch_out_of_everything(sharded, txn, group):
    topic, untouched = txn.create(), txn.create()
    txn.write(topic, b"zombie")
    assert txn.add_group(group) == wire.NONE
    successor = TxnProducer(sharded, txn.name)
    assert successor.id == txn.id and successor.epoch > txn.epoch
    assert aborted(read_committed(txn, topic)) == [(txn.id, 0)]
    for target in (topic, untouched):
        successor.add(target)
        assert (
            txn.deliver(txn.next_produce(target, b"late")).error_code == wire.INVALID_PRODUCER_EPOCH
        )
    assert txn.commit(group, topic, 1) == wire.INVALID_PRODUCER_EPOCH
    old_and_new = [wire.INVALID_PRODUCER_EPOCH, wire.PRODUCER_FENCED]
    assert [txn.end(True, version) for version in (1, 2)] == old_and_new
    assert [txn.try_add(topic, version=version)[0] for version in (1, 2)] == old_and_new
    assert [txn.add_group(group, version) for version in (1, 2)] == old_and_new
    assert [txn.init(version, **txn.who) for version in (3, 4)] == old_and_new


@every_version("EndTxn")
def test_flink_can_end_a_transaction_from_a_new_connection_and_again(sharded, txn, version):
    topic = txn.create()
    assert txn.epoch == 0 and txn.end(True, version) == wire.INVALID_TXN_STATE
    txn.write(topic, b"a")
    for _ in range(3):
        assert (
            RawClient(sharded).request("EndTxn", version, committed=True, **txn.who).error_code
            == wire.NONE
        )
    abort = RawClient(sharded).request("EndTxn", version, committed=False, **txn.who)
    assert abort.error_code == wire.INVALID_TXN_STATE
    txn.await_state("CompleteCommit")
    assert batch_summary(txn.read(topic).records) == [b"a", "MARKER"]


@every_version("AddPartitionsToTxn")
def test_partitions_are_added_all_or_none(txn, version):
    topic, codes = txn.create(), [wire.OPERATION_NOT_ATTEMPTED, wire.UNKNOWN_TOPIC_OR_PARTITION]
    assert txn.try_add(topic, 0, 7, version=version) == codes
    assert txn.try_add(unknown_topic(), version=version) == codes[1:]
    assert txn.described().transaction_state == "Empty"
    assert txn.try_add(topic, version=version) == [wire.NONE]
    assert [(t.topic, t.partitions) for t in txn.described().topics] == [(topic.name, [0])]


def test_a_timeout_is_bounded_and_aborts(sharded):
    txn = TxnProducer(sharded, timeout_ms=2000)
    for timeout_ms in (0, 900_001):
        assert txn.init(transaction_timeout_ms=timeout_ms) == wire.INVALID_TRANSACTION_TIMEOUT
    topic = txn.create()
    txn.write(topic, b"abandoned")
    txn.await_state("CompleteAbort")
    assert aborted(read_committed(txn, topic)) == [(txn.id, 0)]
    assert txn.end(True) == wire.PRODUCER_FENCED


def test_a_transaction_ends_even_if_one_of_its_topics_is_deleted(txn):
    kept, doomed = txn.create(), txn.create()
    txn.write(kept, b"a")
    txn.write(doomed, b"b")
    assert txn.delete(doomed.name).error_code == wire.NONE
    namesake = txn.create(name=doomed.name)
    txn.finish(True)
    assert (stable_offset(txn, kept), stable_offset(txn, namesake)) == (2, 0)


@pytest.mark.parametrize("version", range(5))
def test_offsets_are_unstable_until_their_transaction_ends(txn, group, version):
    topic = txn.create()
    assert group.commit(topic.name, 1) == wire.NONE
    not_added = wire.TRANSACTION_ABORTABLE if version >= 4 else wire.INVALID_TXN_STATE
    assert txn.commit(group, topic, 5, version) == not_added
    for commits, offset, expected in [(False, 5, 1), (True, 7, 7)]:
        assert (
            txn.add_group(group, version) == txn.commit(group, topic, offset, version) == wire.NONE
        )
        assert stable(group, topic) == stable(group, topic, 7) == (wire.UNSTABLE_OFFSET_COMMIT, -1)
        assert group.offsets() == {(topic.name, 0): 1}
        txn.finish(commits)
        assert stable(group, topic) == (wire.NONE, expected)


def test_the_later_commit_wins_whichever_transaction_ends_first(sharded, txn, group):
    topic, other = txn.create(), TxnProducer(sharded)
    for transactor, offset in [(txn, 5), (other, 6)]:
        assert transactor.add_group(group) == transactor.commit(group, topic, offset) == wire.NONE
    other.finish(True)
    txn.finish(True)
    assert stable(group, topic) == (wire.NONE, 6)
    assert txn.add_group(group) == txn.commit(group, topic, 8) == group.commit(topic.name, 9) == 0
    txn.finish(True)
    assert stable(group, topic) == (wire.NONE, 9)


def test_a_member_that_has_lost_its_place_cannot_commit(txn, group):
    topic, member = txn.create(), Classic(group)
    member.settle_alone()
    assert txn.add_group(group) == wire.NONE
    who = {"member_id": member.id, "generation_id": member.generation}
    assert txn.commit(group, topic, 1, **who | {"generation_id": 99}) == wire.ILLEGAL_GENERATION
    assert txn.commit(group, topic, 1, **who | {"member_id": "gone"}) == wire.UNKNOWN_MEMBER_ID
    assert txn.commit(group, topic, 1, **who) == txn.commit(group, topic, 2) == wire.NONE


@every_version("ListTransactions")
def test_transactions_are_listed_and_described(txn, version):
    def listed(**filters):
        response = txn.request("ListTransactions", version, **filters)
        assert response.error_code == wire.NONE
        return txn.name in [state.transactional_id for state in response.transaction_states]

    topic, began = txn.create(), time.time() * 1000
    txn.append(topic, batch([b"plain"]))
    txn.write(topic, b"a")
    assert listed() and listed(state_filters=["Ongoing", "?"], producer_id_filters=[txn.id])
    assert not listed(state_filters=["Empty"]) and not listed(producer_id_filters=[txn.id + 1])
    assert not listed(state_filters=["?"])
    assert txn.request("ListTransactions", version, state_filters=["?"]).unknown_state_filters == [
        "?"
    ]
    assert listed(duration_filter=3_600_000) == (version < 1)
    assert listed(transactional_id_pattern=f"{txn.name[:8]}.*")
    assert listed(transactional_id_pattern=txn.name[:8]) == (version < 2)
    found = txn.described()
    assert (found.producer_id, found.transaction_timeout_ms) == (txn.id, 60_000)
    assert began - 1 <= found.transaction_start_time_ms <= time.time() * 1000
    [unknown] = txn.request("DescribeTransactions", transactional_ids=["?"]).transaction_states
    assert unknown.error_code == wire.TRANSACTIONAL_ID_NOT_FOUND
    [producer] = producers(txn, topic)
    assert (producer.producer_id, producer.last_sequence) == (txn.id, 0)
    assert (producer.current_txn_start_offset, producer.coordinator_epoch) == (1, -1)


def test_an_operator_can_abort_what_hangs_and_the_metrics_show_it(start_node):
    node = start_node(with_http(transaction_partition_verification_enable="false"))
    txn = TxnProducer(node)
    assert txn.init() == wire.NONE
    topic = txn.create()
    assert txn.deliver(txn.next_produce(topic, b"never added")).error_code == wire.NONE
    txn.append(topic, batch([b"a", b"b"]))
    labels = {"topic": topic.name, "partition": "0"}
    eventually(lambda: Scrape(node)("unstable_records", **labels) == 3, "the records are held back")
    [held] = Scrape(node).samples("oldest_transaction_seconds", **labels)
    assert held.labels["producer_id"] == str(txn.id) and 0 <= held.value < 100
    assert mark(txn, topic, txn.id, txn.epoch, commits=True) == wire.INVALID_REQUEST
    assert mark(txn, topic, txn.id, txn.epoch - 1) == wire.INVALID_PRODUCER_EPOCH
    assert mark(txn, topic, txn.id, txn.epoch) == mark(txn, topic, txn.id, txn.epoch) == wire.NONE
    assert (stable_offset(txn, topic), aborted(read_committed(txn, topic))) == (4, [(txn.id, 0)])
    eventually(lambda: not Scrape(node).samples("unstable_records"), "nothing is held back")


def test_an_operators_marker_of_v2_must_bump_the_epoch(txn):
    topic = txn.create()
    txn.write(topic, b"a")
    for bump, code, stable_to in (0, wire.INVALID_PRODUCER_EPOCH, 0), (1, wire.NONE, 2):
        assert mark(txn, topic, txn.id, txn.epoch + bump, transaction_version=2) == code
        assert stable_offset(txn, topic) == stable_to


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_an_open_transaction_and_its_offsets_outlive_a_restart(start_node, how):
    node = start_node()
    txn, group = TxnProducer(node), Group(node)
    topic = txn.create()
    txn.write(topic, b"aborted")
    txn.finish(False)
    txn.write(topic, b"open")
    assert txn.add_group(group) == txn.commit(group, topic, 3) == wire.NONE
    getattr(node, how)()
    client, group = restart(node, topic), Group(node, group.name)
    eventually(
        lambda: stable(group, topic) == (wire.UNSTABLE_OFFSET_COMMIT, -1), "the group is loaded"
    )
    assert (stable_offset(client, topic), aborted(read_committed(client, topic))) == (
        2,
        [(txn.id, 0)],
    )
    index = node.segments(topic.name)[0].with_suffix(".txnindex")
    assert index.read_bytes() == pack("hqqqq", 0, txn.id, 0, 1, 2)
    eventually(
        lambda: not client.request("EndTxn", committed=True, **txn.who).error_code,
        "the transaction commits",
    )
    eventually(
        lambda: (stable_offset(client, topic), stable(group, topic)) == (4, (0, 3)), "visible"
    )


def test_deleting_the_start_of_a_transaction_leaves_the_rest_hidden(txn):
    topic = txn.create()
    txn.write(topic, b"deleted")
    txn.write(topic, b"left")
    asked = [{"name": topic.name, "partitions": [{"partition_index": 0, "offset": 1}]}]
    txn.request("DeleteRecords", topics=asked, timeout_ms=30_000)
    assert stable_offset(txn, topic) == 1 and read_committed(txn, topic, 1).records == b""
    txn.finish(False)
    assert aborted(read_committed(txn, topic, 1)) == [(txn.id, 0)]


def test_an_unused_id_expires_and_starts_empty(start_node):
    interval = "transaction.remove.expired.transaction.cleanup.interval.ms"
    txn = TxnProducer(start_node({"transactional.id.expiration.ms": 200, interval: 50}))
    old = txn.id
    eventually(
        lambda: txn.described().error_code == wire.TRANSACTIONAL_ID_NOT_FOUND,
        "the transactional id expires",
    )
    assert txn.try_add(txn.create()) == [wire.INVALID_PRODUCER_ID_MAPPING]
    assert txn.init() == wire.NONE and txn.id != old and txn.epoch == 0


def test_a_garbled_rpc_closes_only_its_connection(sharded, client):
    client.socket.sendall(pack("ihh", 4, 10_000, 2))
    assert client.is_dropped()
    RawClient(sharded).check_round_trip()
