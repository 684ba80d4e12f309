"""What a produce checks, what it stores, and what an idempotent producer may count on."""

import random

import pytest

import wire
from batches import (
    CODECS,
    CONTROL,
    LOG_APPEND_TIME,
    build,
    compressed,
    now_ms,
    parse,
    record,
    seal,
)
from cluster import eventually
from peer import MIB, Peer, produce_request, restart, unknown_topic
from wire import batch, varint

HOUR_MS = 3_600_000
LAST_SEQUENCE = 2**31 - 1


@pytest.mark.parametrize("codec", CODECS)
def test_a_batch_is_stored_as_it_came_but_for_its_offset_and_epoch(sharded, peer, codec):
    topic = peer.create()
    sent = build([b"%d" % n * 500 for n in range(100)], codec)
    assert [peer.append(topic, sent) for _ in range(2)] == [0, 100]
    fetched, epoch = peer.read(topic).records, peer.leader_epoch(topic)
    assert [(b.offset, b.epoch, b.raw[16:]) for b in parse(fetched)] == [
        (offset, epoch, sent[16:]) for offset in (0, 100)
    ]
    assert sharded.log_bytes(topic.name) == fetched


# By name: the records, and how many the header says there are.
BAD_RECORDS = {
    "fewer-than-stated": (record(b"a"), 2),
    "more-than-stated": (record(b"a") + record(b"b", 1), 1),
    "repeated-offset": (record(b"a") + record(b"b"), 2),
    "skipped-offset": (record(b"a") + record(b"b", 2), 2),
    "cut-short": (record(b"abcdef")[:-3], 1),
    "negative-length": (varint(-5) + record(b"a")[1:], 1),
    "padded": (varint(9) + record(b"a")[1:] + b"\0\0", 1),
    "negative-header-count": (record(b"a")[:-1] + varint(-1), 1),
}


@pytest.mark.parametrize("codec", CODECS)
def test_each_record_is_checked_inside_any_codec(peer, codec):
    topic = peer.create()
    errors = {
        name: peer.refusal(topic, compressed(plain, count, codec))
        for name, (plain, count) in BAD_RECORDS.items()
    }
    assert errors == dict.fromkeys(BAD_RECORDS, wire.INVALID_RECORD)
    assert peer.append(topic, batch([b"good"])) == 0


def at_fault(result):
    return result.error_code, [error.batch_index for error in result.record_errors]


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_every_record_that_the_topic_refuses_is_named(peer, codec):
    dated = peer.create(config={"message.timestamp.before.max.ms": 3_600_000})
    stamps = [now_ms(), 5, now_ms(), 6]
    result = peer.try_append(dated, build([b"v"] * 4, codec, stamps))
    assert at_fault(result) == (wire.INVALID_TIMESTAMP, [1, 3])
    keyed = peer.create(config={"cleanup.policy": "compact"})
    result = peer.try_append(keyed, build([b"v"] * 3, codec))
    assert at_fault(result) == (wire.INVALID_RECORD, [0, 1, 2])


def test_a_batch_with_more_faults_than_a_response_has_room_for_names_none(peer):
    topic = peer.create(partitions=2, config={"cleanup.policy": "compact"})
    keyless = build([b""] * 6000, "zstd")
    [response] = peer.ask("Produce", **produce_request(topic, {0: keyless, 1: keyless})).responses
    first, second = map(at_fault, response.partition_responses)
    assert first == (wire.INVALID_RECORD, list(range(6000)))
    assert second == (wire.INVALID_RECORD, [])


BAD_BATCHES = {
    "old-magic": seal(record(b"a"), 1, magic=1),
    "future-magic": seal(record(b"a"), 1, magic=3),
    "no-records": seal(b"", 0),
    "no-bytes": b"",
    "null": None,
    "half-a-header": batch([b"a"])[:30],
    "cut-short": batch([b"abcdef"])[:-3],
    "two-batches": batch([b"a"]) * 2,
    "control": seal(record(b"a"), 1, CONTROL),
    "unknown-codec": seal(record(b"a"), 1, 7),
    "negative-sequence": batch([b"a"], 5, 0, -1),
    **{f"not-{name}": seal(b"plain text", 1, code) for name, (code, _) in CODECS.items() if code},
}


@pytest.mark.parametrize("name", BAD_BATCHES)
def test_a_malformed_batch_is_refused_and_leaves_nothing(peer, name):
    topic = peer.create()
    assert peer.refusal(topic, BAD_BATCHES[name]) in (wire.INVALID_RECORD, wire.CORRUPT_MESSAGE)
    assert peer.append(topic, batch([b"good"])) == 0


def test_each_partition_of_a_request_has_its_own_outcome(peer):
    topic, good = peer.create(partitions=3), batch([b"good"])
    request = produce_request(topic, {0: good, 1: good[:-2] + b"X\0", 2: good, 3: good, -1: good})
    [response] = peer.ask("Produce", **request).responses
    assert {r.index: (r.error_code, r.base_offset) for r in response.partition_responses} == {
        0: (wire.NONE, 0),
        1: (wire.CORRUPT_MESSAGE, -1),
        2: (wire.NONE, 0),
        3: (wire.UNKNOWN_TOPIC_OR_PARTITION, -1),
        -1: (wire.UNKNOWN_TOPIC_OR_PARTITION, -1),
    }


def test_the_size_limit_is_exact_and_counts_compressed_bytes(peer):
    largest = batch([b"x" * 1000])
    topic = peer.create(config={"max.message.bytes": len(largest)})
    assert peer.append(topic, largest) == 0
    assert peer.refusal(topic, batch([b"x" * 1001])) == wire.MESSAGE_TOO_LARGE
    assert peer.append(topic, build([b"x" * 100_000], "gzip")) == 1
    noise = random.Random(1).randbytes(2000)
    assert peer.refusal(topic, build([noise], "gzip")) == wire.MESSAGE_TOO_LARGE


def test_a_batch_that_outgrows_the_limit_when_the_topic_decompresses_it_is_refused(peer):
    topic = peer.create(config={"max.message.bytes": 1000, "compression.type": "uncompressed"})
    assert peer.refusal(topic, build([b"x" * 100_000], "gzip")) == wire.MESSAGE_TOO_LARGE


def test_a_batch_larger_than_a_segment_is_refused(peer):
    topic = peer.create(config={"max.message.bytes": 4 * MIB, "segment.bytes": MIB})
    assert peer.refusal(topic, batch([b"x" * 2 * MIB])) == wire.RECORD_LIST_TOO_LARGE


def test_zstd_needs_produce_version_seven(peer):
    topic, records = peer.create(), build([b"a"], "zstd")
    assert peer.refusal(topic, records, version=6) == wire.UNSUPPORTED_COMPRESSION_TYPE
    assert peer.append(topic, records, version=7) == 0


@pytest.mark.parametrize("target", ["uncompressed", "gzip", "snappy", "lz4", "zstd"])
def test_the_topics_codec_replaces_the_producers(peer, target):
    topic, start = peer.create(config={"compression.type": target}), now_ms()
    sent = [(b"%d" % n * 20_000, start - n) for n in range(5)]
    values, stamps = zip(*sent, strict=True)
    for codec in CODECS:
        peer.append(topic, build(values, codec, stamps))
    stored = parse(peer.read(topic).records)
    code, _ = CODECS["none" if target == "uncompressed" else target]
    assert [b.attributes for b in stored] == [code] * len(CODECS)
    for found in stored:
        assert [(r.value, r.timestamp) for r in found.records] == sent


@pytest.mark.parametrize("codec", ["none", "lz4"])
def test_log_append_time_replaces_the_producers_timestamps(peer, codec):
    topic, before = peer.create(config={"message.timestamp.type": "LogAppendTime"}), now_ms()
    stamp = peer.try_append(topic, build([b"a", b"b"], codec, [1000, 2000])).log_append_time_ms
    assert before <= stamp <= now_ms()
    [stored] = parse(peer.read(topic).records)
    assert stored.attributes & LOG_APPEND_TIME
    assert [r.timestamp for r in stored.records] == [stamp, stamp]
    found = peer.offset_at(topic, 1500)
    assert (found.offset, found.timestamp) == (0, stamp)


@pytest.mark.parametrize("codec", ["none", "gzip"])
def test_a_missing_max_timestamp_is_taken_from_the_records(peer, codec):
    topic, start = peer.create(), now_ms()
    stamps = [start, start + 20, start + 10]
    peer.append(topic, build([b"a", b"b", b"c"], codec, stamps, max_timestamp=-1))
    assert parse(peer.read(topic).records)[0].max_timestamp == start + 20
    assert peer.offset_at(topic, start + 15).offset == 1


@pytest.mark.parametrize(("side", "sign"), [("before", -1), ("after", 1)])
def test_a_record_dated_outside_the_topics_window_is_refused(peer, side, sign):
    topic, now = peer.create(config={f"message.timestamp.{side}.max.ms": HOUR_MS}), now_ms()
    outside = build([b"a", b"b"], stamps=[now, now + sign * 2 * HOUR_MS])
    assert peer.refusal(topic, outside) == wire.INVALID_TIMESTAMP
    assert peer.append(topic, build([b"a"], stamps=[now - sign * 2 * HOUR_MS])) == 0


def six_batches(producer):
    return [batch([b"a", b"b"], producer, 0, 2 * n) for n in range(6)]


def check_the_last_five_are_remembered(peer, topic, sent):
    assert [peer.append(topic, records) for records in sent[1:]] == [2, 4, 6, 8, 10]
    assert peer.refusal(topic, sent[0]) == wire.OUT_OF_ORDER_SEQUENCE_NUMBER
    assert len(peer.values(topic)) == 12


def test_a_retry_of_any_of_the_last_five_batches_gets_its_first_offset(sharded, peer):
    topic, sent = peer.create(), six_batches(peer.new_producer_id())
    for records in sent:
        peer.append(topic, records)
    check_the_last_five_are_remembered(Peer(sharded), topic, sent)


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_all_five_batches_are_remembered_after_a_restart(launch, ending):
    """Stricter than Kafka, which remembers one."""
    node = launch()
    peer = Peer(node)
    topic, producer = peer.create(), peer.new_producer_id()
    sent = six_batches(producer)
    for records in sent:
        peer.append(topic, records)
    getattr(node, ending)()
    peer = restart(node, topic)
    check_the_last_five_are_remembered(peer, topic, sent)
    assert peer.new_producer_id() > producer


def test_a_retry_right_behind_its_original_is_not_appended(peer):
    topic = peer.create()
    sent = [records for records in six_batches(peer.new_producer_id()) for _ in range(2)]
    posted = [peer.send_produce(topic.name, records) for records in sent]
    assert [peer.produced(p) for p in posted] == [(wire.NONE, n // 2 * 2) for n in range(12)]
    assert len(peer.values(topic)) == 12


def test_a_retry_is_told_the_log_append_time_of_its_original(peer):
    topic = peer.create(config={"message.timestamp.type": "LogAppendTime"})
    records = batch([b"a"], peer.new_producer_id(), 0, 0)
    first = peer.try_append(topic, records)
    eventually(lambda: now_ms() > first.log_append_time_ms, "the clock moves on")
    assert peer.try_append(topic, records) == first


def test_a_batch_that_only_overlaps_an_earlier_one_is_no_retry(peer):
    topic, producer = peer.create(), peer.new_producer_id()
    peer.append(topic, batch([b"a", b"b"], producer, 0, 0))
    longer = batch([b"a", b"b", b"c"], producer, 0, 0)
    assert peer.refusal(topic, longer) == wire.OUT_OF_ORDER_SEQUENCE_NUMBER


def test_sequences_belong_to_one_producer_and_one_partition(peer):
    topic = peer.create(partitions=2)
    for offset in (0, 1):
        records = batch([b"a"], peer.new_producer_id(), 0, 0)
        assert [peer.append(topic, records, partition) for partition in (0, 1)] == [offset] * 2


def test_a_new_epoch_starts_at_sequence_zero_and_fences_the_old(peer):
    topic, producer = peer.create(), peer.new_producer_id()
    first = batch([b"a"], producer, 0, 0)
    peer.append(topic, first)
    assert peer.refusal(topic, batch([b"b"], producer, 1, 1)) == wire.OUT_OF_ORDER_SEQUENCE_NUMBER
    assert peer.append(topic, batch([b"b"], producer, 1, 0)) == 1
    assert peer.refusal(topic, first) == wire.INVALID_PRODUCER_EPOCH


@pytest.mark.parametrize("count", [2, 4], ids=["between-batches", "inside-a-batch"])
def test_sequences_wrap_to_zero(peer, count):
    topic, producer = peer.create(), peer.new_producer_id()
    wrapping = batch([b"a"] * count, producer, 0, LAST_SEQUENCE - 1)
    assert peer.append(topic, wrapping) == 0
    assert peer.append(topic, batch([b"b"], producer, 0, count - 2)) == count
    assert peer.append(topic, wrapping) == 0


def test_a_producer_whose_state_has_expired_may_resume_at_any_sequence(launch):
    peer = Peer(launch({"producer.id.expiration.ms": 200}))
    topic, producer = peer.create(), peer.new_producer_id()
    peer.append(topic, batch([b"a"], producer, 0, 0))
    later = batch([b"b"], producer, 0, 77)
    eventually(lambda: not peer.try_append(topic, later).error_code, "the state expires", 30)
    assert peer.values(topic) == [b"a", b"b"]


@pytest.mark.parametrize("version", [7, 12])
def test_a_batch_never_overtakes_one_refused_for_an_unknown_topic(sharded, peer, version):
    """Stricter than Kafka, where the second lands and the first is refused for ever."""
    topic, producer = unknown_topic(), peer.new_producer_id()
    first, second = batch([b"a"], producer, 0, 0), batch([b"b"], producer, 0, 1)
    assert peer.refusal(topic, first, version=version) == wire.UNKNOWN_TOPIC_OR_PARTITION
    topic = Peer(sharded).create(name=topic.name)
    peer.refusal(topic, second, version=version)
    assert [peer.append(topic, records, version=version) for records in (first, second)] == [0, 1]


def test_a_batch_never_overtakes_one_that_was_damaged_on_the_way(peer):
    """CORRUPT_MESSAGE is retriable."""
    topic, producer = peer.create(), peer.new_producer_id()
    first, second = batch([b"a"], producer, 0, 0), batch([b"b"], producer, 0, 1)
    posted = [peer.send_produce(topic.name, sent) for sent in (first[:-2] + b"X\0", second)]
    assert peer.produced(posted[0]) == (wire.CORRUPT_MESSAGE, -1)
    assert peer.produced(posted[1]).offset == -1
    assert [peer.append(topic, records) for records in (first, second)] == [0, 1]
