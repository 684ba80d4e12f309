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
    with_header,
)
from cluster import eventually
from raw_client import MIB, RawClient, produce_request, restart, unknown_topic
from wire import batch, varint

HOUR_MS = 3_600_000
LAST_SEQUENCE = 2**31 - 1


@pytest.mark.parametrize("codec", CODECS)
def test_a_batch_is_stored_as_it_came_but_for_its_offset_and_epoch(sharded, client, codec):
    topic = client.create()
    sent = build([b"%d" % n * 500 for n in range(100)], codec)
    assert [client.append(topic, sent) for _ in range(2)] == [0, 100]
    fetched, epoch = client.read(topic).records, client.leader_epoch(topic)
    assert [(b.offset, b.epoch, b.raw[16:]) for b in parse(fetched)] == [
        (offset, epoch, sent[16:]) for offset in (0, 100)
    ]
    assert sharded.log_bytes(topic.name) == fetched


# Maps each case to its records and the record count that its header states.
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
def test_each_record_is_checked_inside_any_codec(client, codec):
    topic = client.create()
    errors = {
        name: client.refusal(topic, compressed(plain, count, codec))
        for name, (plain, count) in BAD_RECORDS.items()
    }
    assert errors == dict.fromkeys(BAD_RECORDS, wire.INVALID_RECORD)
    assert client.append(topic, batch([b"good"])) == 0


def at_fault(result):
    return result.error_code, [error.batch_index for error in result.record_errors]


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_every_record_that_the_topic_refuses_is_named(client, codec):
    dated = client.create(config={"message.timestamp.before.max.ms": 3_600_000})
    stamps = [now_ms(), 5, now_ms(), 6]
    result = client.try_append(dated, build([b"v"] * 4, codec, stamps))
    assert at_fault(result) == (wire.INVALID_TIMESTAMP, [1, 3])
    keyed = client.create(config={"cleanup.policy": "compact"})
    result = client.try_append(keyed, build([b"v"] * 3, codec))
    assert at_fault(result) == (wire.INVALID_RECORD, [0, 1, 2])


def test_a_batch_with_more_faults_than_a_response_has_room_for_names_none(client):
    topic = client.create(partitions=2, config={"cleanup.policy": "compact"})
    keyless = build([b""] * 6000, "zstd")
    [response] = client.request(
        "Produce", **produce_request(topic, {0: keyless, 1: keyless})
    ).responses
    first, second = map(at_fault, response.partition_responses)
    assert first == (wire.INVALID_RECORD, list(range(6000)))
    assert second == (wire.INVALID_RECORD, [])


BAD_BATCHES = {
    "old-magic": with_header(record(b"a"), 1, magic=1),
    "future-magic": with_header(record(b"a"), 1, magic=3),
    "no-records": with_header(b"", 0),
    "no-bytes": b"",
    "null": None,
    "half-a-header": batch([b"a"])[:30],
    "cut-short": batch([b"abcdef"])[:-3],
    "two-batches": batch([b"a"]) * 2,
    "control": with_header(record(b"a"), 1, CONTROL),
    "unknown-codec": with_header(record(b"a"), 1, 7),
    "negative-sequence": batch([b"a"], 5, 0, -1),
    **{
        f"not-{name}": with_header(b"plain text", 1, code)
        for name, (code, _) in CODECS.items()
        if code
    },
}


@pytest.mark.parametrize("name", BAD_BATCHES)
def test_a_malformed_batch_is_refused_and_leaves_nothing(client, name):
    topic = client.create()
    assert client.refusal(topic, BAD_BATCHES[name]) in (wire.INVALID_RECORD, wire.CORRUPT_MESSAGE)
    assert client.append(topic, batch([b"good"])) == 0


def test_each_partition_of_a_request_has_its_own_outcome(client):
    topic, good = client.create(partitions=3), batch([b"good"])
    request = produce_request(topic, {0: good, 1: good[:-2] + b"X\0", 2: good, 3: good, -1: good})
    [response] = client.request("Produce", **request).responses
    assert {r.index: (r.error_code, r.base_offset) for r in response.partition_responses} == {
        0: (wire.NONE, 0),
        1: (wire.CORRUPT_MESSAGE, -1),
        2: (wire.NONE, 0),
        3: (wire.UNKNOWN_TOPIC_OR_PARTITION, -1),
        -1: (wire.UNKNOWN_TOPIC_OR_PARTITION, -1),
    }


def test_the_size_limit_is_exact_and_counts_compressed_bytes(client):
    largest = batch([b"x" * 1000])
    topic = client.create(config={"max.message.bytes": len(largest)})
    assert client.append(topic, largest) == 0
    assert client.refusal(topic, batch([b"x" * 1001])) == wire.MESSAGE_TOO_LARGE
    assert client.append(topic, build([b"x" * 100_000], "gzip")) == 1
    noise = random.Random(1).randbytes(2000)
    assert client.refusal(topic, build([noise], "gzip")) == wire.MESSAGE_TOO_LARGE


def test_a_batch_that_outgrows_the_limit_when_the_topic_decompresses_it_is_refused(client):
    topic = client.create(config={"max.message.bytes": 1000, "compression.type": "uncompressed"})
    assert client.refusal(topic, build([b"x" * 100_000], "gzip")) == wire.MESSAGE_TOO_LARGE


def test_a_batch_larger_than_a_segment_is_refused(client):
    topic = client.create(config={"max.message.bytes": 4 * MIB, "segment.bytes": MIB})
    assert client.refusal(topic, batch([b"x" * 2 * MIB])) == wire.RECORD_LIST_TOO_LARGE


def test_zstd_needs_produce_version_seven(client):
    topic, records = client.create(), build([b"a"], "zstd")
    assert client.refusal(topic, records, version=6) == wire.UNSUPPORTED_COMPRESSION_TYPE
    assert client.append(topic, records, version=7) == 0


@pytest.mark.parametrize("target", ["uncompressed", "gzip", "snappy", "lz4", "zstd"])
def test_the_topics_codec_replaces_the_producers(client, target):
    topic, start = client.create(config={"compression.type": target}), now_ms()
    sent = [(b"%d" % n * 20_000, start - n) for n in range(5)]
    values, stamps = zip(*sent, strict=True)
    for codec in CODECS:
        client.append(topic, build(values, codec, stamps))
    stored = parse(client.read(topic).records)
    code, _ = CODECS["none" if target == "uncompressed" else target]
    assert [b.attributes for b in stored] == [code] * len(CODECS)
    for found in stored:
        assert [(r.value, r.timestamp) for r in found.records] == sent


@pytest.mark.parametrize("codec", ["none", "lz4"])
def test_log_append_time_replaces_the_producers_timestamps(client, codec):
    topic, before = client.create(config={"message.timestamp.type": "LogAppendTime"}), now_ms()
    stamp = client.try_append(topic, build([b"a", b"b"], codec, [1000, 2000])).log_append_time_ms
    assert before <= stamp <= now_ms()
    [stored] = parse(client.read(topic).records)
    assert stored.attributes & LOG_APPEND_TIME
    assert [r.timestamp for r in stored.records] == [stamp, stamp]
    found = client.offset_at(topic, 1500)
    assert (found.offset, found.timestamp) == (0, stamp)


@pytest.mark.parametrize("codec", ["none", "gzip"])
def test_a_missing_max_timestamp_is_taken_from_the_records(client, codec):
    topic, start = client.create(), now_ms()
    stamps = [start, start + 20, start + 10]
    client.append(topic, build([b"a", b"b", b"c"], codec, stamps, max_timestamp=-1))
    assert parse(client.read(topic).records)[0].max_timestamp == start + 20
    assert client.offset_at(topic, start + 15).offset == 1


@pytest.mark.parametrize(("side", "sign"), [("before", -1), ("after", 1)])
def test_a_record_dated_outside_the_topics_window_is_refused(client, side, sign):
    topic, now = client.create(config={f"message.timestamp.{side}.max.ms": HOUR_MS}), now_ms()
    outside = build([b"a", b"b"], stamps=[now, now + sign * 2 * HOUR_MS])
    assert client.refusal(topic, outside) == wire.INVALID_TIMESTAMP
    assert client.append(topic, build([b"a"], stamps=[now - sign * 2 * HOUR_MS])) == 0


def six_batches(producer):
    return [batch([b"a", b"b"], producer, 0, 2 * n) for n in range(6)]


def check_the_last_five_are_remembered(client, topic, sent):
    assert [client.append(topic, records) for records in sent[1:]] == [2, 4, 6, 8, 10]
    assert client.refusal(topic, sent[0]) == wire.OUT_OF_ORDER_SEQUENCE_NUMBER
    assert len(client.values(topic)) == 12


def test_a_retry_of_any_of_the_last_five_batches_gets_its_first_offset(sharded, client):
    topic, sent = client.create(), six_batches(client.new_producer_id())
    for records in sent:
        client.append(topic, records)
    check_the_last_five_are_remembered(RawClient(sharded), topic, sent)


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_all_five_batches_are_remembered_after_a_restart(start_node, ending):
    """Stricter than Kafka, which remembers one."""
    node = start_node()
    client = RawClient(node)
    topic, producer = client.create(), client.new_producer_id()
    sent = six_batches(producer)
    for records in sent:
        client.append(topic, records)
    getattr(node, ending)()
    client = restart(node, topic)
    check_the_last_five_are_remembered(client, topic, sent)
    assert client.new_producer_id() > producer


def test_a_retry_right_behind_its_original_is_not_appended(client):
    topic = client.create()
    sent = [records for records in six_batches(client.new_producer_id()) for _ in range(2)]
    pending = [client.send_produce(topic.name, records) for records in sent]
    assert [client.produced(p) for p in pending] == [(wire.NONE, n // 2 * 2) for n in range(12)]
    assert len(client.values(topic)) == 12


def test_a_retry_is_told_the_log_append_time_of_its_original(client):
    topic = client.create(config={"message.timestamp.type": "LogAppendTime"})
    records = batch([b"a"], client.new_producer_id(), 0, 0)
    first = client.try_append(topic, records)
    eventually(lambda: now_ms() > first.log_append_time_ms, "the clock moves on")
    assert client.try_append(topic, records) == first


def test_a_batch_that_only_overlaps_an_earlier_one_is_no_retry(client):
    topic, producer = client.create(), client.new_producer_id()
    client.append(topic, batch([b"a", b"b"], producer, 0, 0))
    longer = batch([b"a", b"b", b"c"], producer, 0, 0)
    assert client.refusal(topic, longer) == wire.OUT_OF_ORDER_SEQUENCE_NUMBER


def test_sequences_belong_to_one_producer_and_one_partition(client):
    topic = client.create(partitions=2)
    for offset in (0, 1):
        records = batch([b"a"], client.new_producer_id(), 0, 0)
        assert [client.append(topic, records, partition) for partition in (0, 1)] == [offset] * 2


def test_a_new_epoch_starts_at_sequence_zero_and_fences_the_old(client):
    topic, producer = client.create(), client.new_producer_id()
    first = batch([b"a"], producer, 0, 0)
    client.append(topic, first)
    assert client.refusal(topic, batch([b"b"], producer, 1, 1)) == wire.OUT_OF_ORDER_SEQUENCE_NUMBER
    assert client.append(topic, batch([b"b"], producer, 1, 0)) == 1
    assert client.refusal(topic, first) == wire.INVALID_PRODUCER_EPOCH


@pytest.mark.parametrize("count", [2, 4], ids=["between-batches", "inside-a-batch"])
def test_sequences_wrap_to_zero(client, count):
    topic, producer = client.create(), client.new_producer_id()
    wrapping = batch([b"a"] * count, producer, 0, LAST_SEQUENCE - 1)
    assert client.append(topic, wrapping) == 0
    assert client.append(topic, batch([b"b"], producer, 0, count - 2)) == count
    assert client.append(topic, wrapping) == 0


def test_a_producer_whose_state_has_expired_may_resume_at_any_sequence(start_node):
    client = RawClient(start_node({"producer.id.expiration.ms": 200}))
    topic, producer = client.create(), client.new_producer_id()
    client.append(topic, batch([b"a"], producer, 0, 0))
    later = batch([b"b"], producer, 0, 77)
    eventually(lambda: not client.try_append(topic, later).error_code, "the state expires", 30)
    assert client.values(topic) == [b"a", b"b"]


@pytest.mark.parametrize("version", [7, 12])
def test_a_batch_never_overtakes_one_refused_for_an_unknown_topic(sharded, client, version):
    """Stricter than Kafka, where the second lands and the first is refused for ever."""
    topic, producer = unknown_topic(), client.new_producer_id()
    first, second = batch([b"a"], producer, 0, 0), batch([b"b"], producer, 0, 1)
    assert client.refusal(topic, first, version=version) == wire.UNKNOWN_TOPIC_OR_PARTITION
    topic = RawClient(sharded).create(name=topic.name)
    client.refusal(topic, second, version=version)
    assert [client.append(topic, records, version=version) for records in (first, second)] == [0, 1]


def test_a_batch_never_overtakes_one_that_was_damaged_on_the_way(client):
    """CORRUPT_MESSAGE is retriable."""
    topic, producer = client.create(), client.new_producer_id()
    first, second = batch([b"a"], producer, 0, 0), batch([b"b"], producer, 0, 1)
    pending = [client.send_produce(topic.name, sent) for sent in (first[:-2] + b"X\0", second)]
    assert client.produced(pending[0]) == (wire.CORRUPT_MESSAGE, -1)
    assert client.produced(pending[1]).offset == -1
    assert [client.append(topic, records) for records in (first, second)] == [0, 1]
