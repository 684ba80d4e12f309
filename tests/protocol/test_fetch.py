"""Fetches, their limits, waits and sessions, and offset look-ups."""

import random

import pytest

import wire
from batches import build, now_ms, parse, values_in
from raw_client import (
    EARLIEST,
    EARLIEST_LOCAL,
    EARLIEST_PENDING_UPLOAD,
    FOREVER_MS,
    LATEST,
    LATEST_TIERED,
    MAX_TIMESTAMP,
    MIB,
    RawClient,
    by_partition,
    fetch_request,
    restart,
)
from wire import batch


def fetch(client, *args, **options):
    return client.request("Fetch", **fetch_request(*args, **options))


def contents(response):
    assert response.error_code == wire.NONE
    return {index: values_in(found.records) for index, found in by_partition(response).items()}


def size(response):
    return sum(len(found.records) for found in by_partition(response).values())


def park(node, *args, **options):
    """Starts a fetch that only an event can end, and returns a function that awaits it."""
    reader = RawClient(node)
    reader.request("Metadata")
    pending = reader.send_request(
        "Fetch", **fetch_request(*args, max_wait_ms=FOREVER_MS, **options)
    )
    return lambda: reader.read_response(pending)


def test_any_offset_returns_the_whole_batch_that_holds_it(sharded, client):
    topic, rng = client.create(config={"segment.bytes": MIB}), random.Random(1)
    holders = []
    for _ in range(150):
        count = rng.randint(1, 5)
        offset = client.append(topic, batch([b"x" * rng.choice([10, 1000, 20_000])] * count))
        holders += [(offset, count)] * count
    assert len(sharded.segments(topic.name)) > 1
    for offset, holder in enumerate(holders):
        [found] = parse(client.read(topic, offset, each_bytes=1).records)
        assert (found.offset, len(found.records)) == holder


@pytest.mark.parametrize("limit", ["max_bytes", "each_bytes"])
def test_only_the_first_partition_with_data_may_exceed_a_limit(client, limit):
    topic, value = client.create(partitions=6), b"x" * 10_000
    for _ in range(2):
        client.append_each(topic, dict.fromkeys(range(1, 6), batch([value])))
    for order in [0, 1, 2, 3, 4, 5], [0, 5, 4, 3, 2, 1], [3, 0, 1, 2, 4, 5]:
        first = next(index for index in order if index)
        response = fetch(client, topic, dict.fromkeys(order, 0), **{limit: 100})
        assert contents(response) == {index: [] for index in order} | {first: [value]}


def test_a_partition_stays_within_its_own_limit(client):
    topic, records = client.create(partitions=3), batch([b"x" * 1000])
    for _ in range(10):
        client.append_each(topic, dict.fromkeys(range(3), records))
    response = fetch(client, topic, dict.fromkeys(range(3), 0), each_bytes=3 * len(records))
    assert [len(found.records) for found in by_partition(response).values()] == [
        3 * len(records)
    ] * 3


def test_the_brokers_own_limit_caps_a_fetch(start_node):
    client = RawClient(start_node({"fetch.max.bytes": 5000}))
    topic = client.create()
    for _ in range(20):
        client.append(topic, batch([b"x" * 1000]))
    assert 4000 < len(client.read(topic).records) <= 5000


def test_a_session_over_thousands_of_partitions_keeps_its_limit_and_starves_none(start_node):
    client = RawClient(start_node())
    topic, records = client.create(partitions=2000), batch([b"x" * 1000])
    client.append_each(topic, dict.fromkeys(range(2000), records))
    limit, served = 100 * len(records), set()
    # No offset ever advances, so each partition always has more to give.
    response = fetch(client, topic, dict.fromkeys(range(2000), 0), max_bytes=limit, session_epoch=0)
    session = {"session_id": response.session_id, "max_bytes": limit}
    for epoch in range(1, 41):
        assert 0 < size(response) <= limit
        served |= {index for index, values in contents(response).items() if values}
        response = fetch(client, topic, {}, session_epoch=epoch, **session)
    assert len(served) == 2000


def test_read_committed_sees_everything_when_no_transaction_is_open(client):
    topic = client.create()
    client.append(topic, batch([b"a", b"b"]))
    found = client.read(topic, isolation_level=1)
    assert (values_in(found.records), found.last_stable_offset) == ([b"a", b"b"], 2)
    assert not found.aborted_transactions


def test_a_zstd_topic_needs_fetch_version_ten(client):
    topic = client.create(config={"compression.type": "zstd"})
    client.append(topic, batch([b"a"]))
    assert client.read(topic, version=9).error_code == wire.UNSUPPORTED_COMPRESSION_TYPE
    assert values_in(client.read(topic, version=10).records) == [b"a"]


def test_a_wait_that_runs_out_returns_what_there_is_without_an_error(client):
    topic = client.create(partitions=2)
    client.append(topic, batch([b"a"]))
    response = fetch(client, topic, {0: 0, 1: 0}, max_wait_ms=100, min_bytes=MIB)
    assert contents(response) == {0: [b"a"], 1: []}
    assert [found.error_code for found in by_partition(response).values()] == [wire.NONE] * 2


def test_a_fetch_for_no_bytes_does_not_wait(client):
    assert client.read(client.create(), max_wait_ms=FOREVER_MS, min_bytes=0).records == b""


@pytest.mark.parametrize(
    ("index", "offset", "error"),
    [
        (1, 1, wire.OFFSET_OUT_OF_RANGE),
        (1, -1, wire.OFFSET_OUT_OF_RANGE),
        (2, 0, wire.UNKNOWN_TOPIC_OR_PARTITION),
    ],
)
def test_an_error_in_one_partition_ends_the_wait_for_all(client, index, offset, error):
    response = fetch(
        client, client.create(partitions=2), {0: 0, index: offset}, max_wait_ms=FOREVER_MS
    )
    found = {i: (p.error_code, p.records) for i, p in by_partition(response).items()}
    assert found == {0: (wire.NONE, b""), index: (error, b"")}


def test_an_append_on_any_shard_wakes_every_waiting_fetch(sharded, client):
    topic, offsets = client.create(partitions=6), dict.fromkeys(range(6), 0)
    for index in range(6):
        waiting = [park(sharded, topic, offsets) for _ in range(4)]
        client.append(topic, batch([b"wake up"]), index)
        for answer in waiting:
            assert contents(answer()) == {i: [] for i in offsets} | {index: [b"wake up"]}
        offsets[index] = 1


def test_min_bytes_adds_up_over_appends_and_shards(sharded, client):
    topic, records = client.create(partitions=6), batch([b"x" * 1000])
    answer = park(sharded, topic, dict.fromkeys(range(6), 0), min_bytes=12 * len(records))
    for n in range(12):
        client.append(topic, records, n % 6)
    assert size(answer()) == 12 * len(records)


def test_deleting_a_topic_ends_the_fetches_that_wait_on_it(sharded, client):
    topic = client.create()
    answer = park(sharded, topic, {0: 0})
    client.delete(topic.name)
    assert by_partition(answer())[0].error_code in (
        wire.UNKNOWN_TOPIC_ID,
        wire.UNKNOWN_TOPIC_OR_PARTITION,
        wire.NOT_LEADER_OR_FOLLOWER,
    )


class Session:
    """A fetch session on the first three of a new topic's four partitions."""

    def __init__(self, client, version=None):
        self.client, self.version, self.topic = client, version, client.create(partitions=4)
        self.id = self.epoch = 0
        full = self.next({0: 0, 1: 0, 2: 0})
        assert contents(full) == {0: [], 1: [], 2: []}
        self.id = full.session_id
        assert self.id != 0

    def next(self, offsets=None, **options):
        fields = {"session_id": self.id, "session_epoch": self.epoch} | options
        request = fetch_request(self.topic, offsets or {}, **fields)
        response = self.client.request("Fetch", self.version, **request)
        self.epoch += not response.error_code
        return response

    def append(self, index):
        self.client.append(self.topic, batch([b"new"]), index)


@pytest.mark.parametrize("version", [7, 12, 13, 18])
def test_an_incremental_fetch_lists_only_what_changed(client, version):
    session = Session(client, version)
    quiet = session.next()
    assert (quiet.session_id, contents(quiet)) == (session.id, {})
    session.append(1)
    assert contents(session.next()) == {1: [b"new"]}
    assert contents(session.next()) == {1: [b"new"]}
    assert contents(session.next({1: 1})) == {}


@pytest.mark.parametrize("version", [7, 18])
def test_a_session_gains_and_forgets_partitions(client, version):
    session = Session(client, version)
    assert contents(session.next({3: 0}, forget=[0])) == {3: []}
    session.append(0)
    session.append(3)
    assert contents(session.next()) == {3: [b"new"]}


def test_a_session_reports_a_new_high_watermark_even_without_room_for_the_records(client):
    session = Session(client)
    session.append(0)
    session.append(1)
    found = by_partition(session.next(max_bytes=1))
    assert {index: p.high_watermark for index, p in found.items()} == {0: 1, 1: 1}
    assert sorted(len(values_in(p.records)) for p in found.values()) == [0, 1]


def test_an_incremental_fetch_waits_on_partitions_that_it_does_not_name(sharded, client):
    session = Session(client)
    fields = {"session_id": session.id, "session_epoch": 1, "max_wait_ms": FOREVER_MS}
    pending = client.send_request("Fetch", **fetch_request(session.topic, {}, **fields))
    RawClient(sharded).append(session.topic, batch([b"new"]), 2)
    assert contents(client.read_response(pending)) == {2: [b"new"]}


def test_a_wrong_session_epoch_is_refused_and_spoils_nothing(client):
    session = Session(client)
    refused = session.next(session_epoch=5)
    assert (refused.error_code, refused.responses) == (wire.INVALID_FETCH_SESSION_EPOCH, [])
    assert contents(session.next()) == {}


def test_an_unknown_session_is_not_found(client):
    session = Session(client)
    refused = session.next(session_id=session.id ^ 0x40000000)
    assert (refused.error_code, refused.responses) == (wire.FETCH_SESSION_ID_NOT_FOUND, [])


def test_a_final_fetch_is_full_and_closes_its_session(client):
    session = Session(client)
    final = session.next({0: 0}, session_epoch=-1)
    assert (final.session_id, contents(final)) == (0, {0: []})
    assert session.next().error_code == wire.FETCH_SESSION_ID_NOT_FOUND


def test_a_fetch_is_served_without_a_session_when_there_is_no_slot(start_node):
    client = RawClient(start_node({"max.incremental.fetch.session.cache.slots": 0}))
    response = fetch(client, client.create(), {0: 0}, session_epoch=0)
    assert (response.session_id, contents(response)) == (0, {0: []})


def test_a_session_never_reads_a_new_topic_in_place_of_a_deleted_one(client):
    session = Session(client)
    client.delete(session.topic.name)
    client.append(client.create(4, name=session.topic.name), batch([b"another topic's"]))
    found = by_partition(session.next())[0]
    assert found.error_code in (wire.UNKNOWN_TOPIC_ID, wire.INCONSISTENT_TOPIC_ID)
    assert found.records == b""


def test_a_time_finds_the_first_record_at_or_after_it_in_any_segment(sharded, client):
    topic, rng = client.create(config={"segment.bytes": MIB}), random.Random(1)
    start = now_ms() - 60_000
    stamps = [start + 10 * n + rng.randrange(200) for n in range(600)]
    for at in range(0, 600, 3):
        client.append(topic, build([b"x" * 5000] * 3, stamps=stamps[at : at + 3]))
    assert len(sharded.segments(topic.name)) > 2
    for asked in range(start - 20, start + 6300, 17):
        expected = next(((n, stamp) for n, stamp in enumerate(stamps) if stamp >= asked), (-1, -1))
        found = client.offset_at(topic, asked)
        assert (found.error_code, found.offset, found.timestamp) == (wire.NONE, *expected)


def test_an_empty_partition_has_two_ends_and_no_times(client):
    topic = client.create()
    found = [client.offset_at(topic, at) for at in (EARLIEST, LATEST, 0, MAX_TIMESTAMP)]
    assert [f.error_code for f in found] == [wire.NONE] * 4
    assert [(f.offset, f.timestamp) for f in found] == [(0, -1), (0, -1), (-1, -1), (-1, -1)]


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_the_newest_timestamp_is_found_inside_its_batch(client, codec):
    topic, start = client.create(), now_ms()
    for stamps in [start, start + 1, start + 2], [start, start + 9, start + 3], [start] * 3:
        client.append(topic, build([b"a"] * 3, codec, stamps))
    found = client.offset_at(topic, MAX_TIMESTAMP)
    assert (found.offset, found.timestamp) == (4, start + 9)


def test_the_whole_log_is_local_and_none_of_it_tiered(client):
    topic = client.create()
    client.append(topic, batch([b"a"]))
    for at, offset in (EARLIEST_LOCAL, 0), (LATEST_TIERED, -1), (EARLIEST_PENDING_UPLOAD, -1):
        found = client.offset_at(topic, at)
        assert (found.error_code, found.offset) == (wire.NONE, offset)
    too_old = client.offset_at(topic, EARLIEST_PENDING_UPLOAD, version=10)
    assert too_old.error_code == wire.UNSUPPORTED_VERSION


def test_a_restart_begins_an_epoch_and_requests_in_any_other_are_fenced(start_node):
    node = start_node()
    client = RawClient(node)
    topic = client.create()
    client.append(topic, batch([b"a", b"b"]))
    old = client.leader_epoch(topic)
    node.kill()
    client = restart(node, topic)
    new = client.leader_epoch(topic)
    assert new > old
    assert client.offset_at(topic, LATEST).offset == 2
    client.append(topic, batch([b"c"]))
    assert [found.epoch for found in parse(client.read(topic).records)] == [old, new]
    ends = [client.end_of_epoch(topic, epoch) for epoch in (old, new)]
    assert [(end.leader_epoch, end.end_offset) for end in ends] == [(old, 2), (new, 3)]
    errors = {old: wire.FENCED_LEADER_EPOCH, new: wire.NONE, new + 1: wire.UNKNOWN_LEADER_EPOCH}
    for epoch, error in errors.items():
        assert client.read(topic, epoch=epoch).error_code == error
        assert client.offset_at(topic, LATEST, epoch=epoch).error_code == error
        assert client.end_of_epoch(topic, old, epoch=epoch).error_code == error
