"""`penstock produce` and `penstock consume`, each held against real clients."""

import base64
import json
import random
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from confluent_kafka import Producer, TopicPartition
from kafka.partitioner.default import murmur2

from clients import numbered, read, values, write
from cluster import QUIET
from commands import Commands
from raw_client import fresh_name


@pytest.fixture
def cli(single):
    return Commands(single)


def lines(items):
    return b"".join(item + b"\n" for item in items)


def test_lines_go_in_and_come_out_unchanged(single, cli):
    name, sent = fresh_name(), [b"", b"\xff\r\x00", b"x" * 900_000, *numbered(20_000, width=100)]
    assert cli.raw("produce", name, feed=lines(sent)[:-1]) == b""
    assert values(single, name) == sent
    assert cli.raw("consume", name) == lines(sent)


def test_a_file_saved_on_windows_gives_the_same_records(single, cli):
    name, mark = single.create(), "\ufeff".encode()
    cli.raw("produce", name, feed=mark + b"one\r\n\r\ntwo\r\n")
    cli.raw("produce", name, "--json", feed=mark + b'{"value": "3"}\r\n \r\n{"value": "4"}\n\n')
    assert values(single, name) == [b"one", b"", b"two", b"3", b"4"]


def test_a_copy_through_json_keeps_each_record_in_its_partition(single, cli):
    source, copy, small = single.create(3), single.create(3), single.create(1)
    write(single, source, [{"key": b"k", "value": b"%d" % n, "partition": n} for n in range(3)])
    feed = b"".join(sorted(cli.raw("consume", source, "--json").splitlines(True), reverse=True))
    cli.raw("produce", copy, "--json", feed=feed)
    assert {r.value(): r.partition() for r in read(single, copy, 3)} == {b"0": 0, b"1": 1, b"2": 2}
    assert "no partition 2. --repartition" in cli.refusal("produce", small, "--json", feed=feed)
    cli.raw("produce", small, "--json", "--repartition", feed=feed)
    assert values(single, small) == [b"2", b"1", b"0"]


def test_keys_go_where_java_clients_put_them(single, cli):
    name, rng = single.create(7), random.Random(1)
    keys = [rng.randbytes(n % 23).translate(None, b"\t\n") for n in range(300)]
    cli.raw("produce", name, "-K", r"\t", feed=lines(key + b"\ta\tb" for key in keys))
    found = [(r.key(), r.partition(), r.value()) for r in read(single, name, 7)]
    assert sorted(found) == sorted((k, (murmur2(k) & 0x7FFFFFFF) % 7, b"a\tb") for k in keys)


def test_records_without_keys_are_spread_unless_a_partition_is_named(single, cli):
    name = single.create(3)
    cli.raw("produce", name, feed=lines(numbered(6)))
    cli.raw("produce", name, "-p", 2, "-k", "k", "-H", "a=1", "-H", "a=b=c", feed=b"last\n")
    records = sorted(read(single, name, 3), key=lambda r: (r.partition(), r.offset()))
    assert [record.partition() for record in records] == [0, 0, 1, 1, 2, 2, 2]
    assert (records[-1].key(), records[-1].headers()) == (b"k", [("a", b"1"), ("a", b"b=c")])
    assert cli.raw("consume", name, "-p", 2, "-o", -1, "-K", " => ") == b"k => last\n"


def test_json_carries_whole_records_from_one_topic_to_another(single, cli):
    source, copy, now = single.create(), single.create(), int(time.time() * 1000)
    headers = [("h", b"1"), ("h", None)]
    sent = [{"key": "é", "value": b"\xff\n", "headers": headers}, {"key": b"", "value": None}]
    write(single, source, [fields | {"timestamp": now - n} for n, fields in enumerate(sent)])
    where = {"topic": source, "partition": 0}
    assert cli.records(source) == [
        {
            **where,
            "offset": 0,
            "timestamp_ms": now,
            "key": "é",
            "value": {"base64": base64.b64encode(b"\xff\n").decode()},
            "headers": [{"name": "h", "value": "1"}, {"name": "h", "value": None}],
        },
        {**where, "offset": 1, "timestamp_ms": now - 1, "key": "", "value": None, "headers": []},
    ]
    cli.raw("produce", copy, "--json", feed=cli.raw("consume", source, "--json"))
    [before, after] = (
        [(r.key(), r.value(), r.headers(), r.timestamp()) for r in read(single, topic)]
        for topic in (source, copy)
    )
    assert before == after


@pytest.mark.parametrize(
    ("flag", "good", "bad", "cause"),
    [
        ("-K:", b"k:v", b"v", 'no ":"'),
        ("--json", b'{"value": "v"}', b'{"vaule": "v"}', "vaule"),
        ("--json", b'{"value": "v"}', b'{"value": 7}', "must be a string"),
        ("--json", b'{"value": "v"}', b'{"key": {"base64": "!"}}', "base64"),
    ],
)
def test_a_bad_line_stops_the_rest_and_is_named(single, cli, flag, good, bad, cause):
    name = single.create()
    error = cli.refusal("produce", name, flag, feed=lines([good, bad, good]))
    assert "1 record acknowledged: line 2" in error and cause in error
    assert values(single, name) == [b"v"]


def test_batches_shrink_to_the_topics_limit_until_one_record_is_too_large(single, cli):
    name, sent = single.create(config={"max.message.bytes": 2000}), numbered(200, width=100)
    error = cli.refusal("produce", name, feed=lines([*sent, b"x" * 3000]))
    assert "200 records acknowledged" in error and "MessageTooLarge" in error
    assert values(single, name) == sent


def test_produce_creates_no_topic_where_the_broker_would_not(start_cluster):
    cli = Commands(start_cluster(1, settings={"auto.create.topics.enable": "false"}))
    assert "topic absent does not exist" in cli.refusal("produce", "absent", feed=b"x\n")


def test_another_broker_with_other_versions_works_as_well():
    host = Producer({"test.mock.num.brokers": 3, **QUIET})
    brokers = host.list_topics("mocked", timeout=10).brokers.values()
    mock = SimpleNamespace(bootstrap=",".join(f"{b.host}:{b.port}" for b in brokers))
    cli, sent = Commands(mock), numbered(100)
    cli.raw("produce", "mocked", feed=lines(sent))
    assert sorted(cli.raw("consume", "mocked").split()) == sent
    [topic] = cli.json("topic", "list")["topics"]
    assert (topic["name"], topic["size_bytes"]) == ("mocked", None)


def test_consume_reads_every_codec(single, cli):
    name, codecs = single.create(), ["gzip", "snappy", "lz4", "zstd"]
    for codec in codecs:
        write(single, name, [codec.encode() * 100] * 3, compression_type=codec)
    expected = [codec.encode() * 100 for codec in codecs for _ in range(3)]
    assert cli.raw("consume", name) == lines(expected)


def test_consume_starts_from_an_offset_or_a_time(single, cli):
    name, now = single.create(), int(time.time()) * 1000
    times = [now - (9 - n) * 3_600_000 for n in range(10)]
    write(single, name, [{"value": str(n), "timestamp": ms} for n, ms in enumerate(times)])
    admin = single.admin()
    [deletion] = admin.delete_records([TopicPartition(name, 0, 2)]).values()
    deletion.result(10)
    for flags, expected in {
        "": "23456789",
        "-o 0": "23456789",
        "-o 5 -n 2": "56",
        "-o 99": "",
        "-o -3": "789",
        "-o -99": "23456789",
        "-n 0": "",
        "--since 150m": "789",
        f"--since {times[4]}": "456789",
        f"--since {datetime.fromtimestamp(times[8] / 1000, UTC).isoformat()}": "89",
        "--since 2999-01-01": "",
    }.items():
        assert cli.raw("consume", name, *flags.split()).decode().split() == list(expected), flags


def test_a_live_pipe_passes_on_each_line_as_it_comes(single, cli):
    name = single.create(2)
    with (
        cli.started("produce", name) as producer,
        cli.started("consume", name, "--follow", "--json") as consumer,
    ):
        for word in "one", "two":
            producer.stdin.write(word.encode() + b"\n")
            producer.stdin.flush()
            assert json.loads(consumer.stdout.readline())["value"] == word
        cli.raw("topic", "alter", name, "-p", 3)
        cli.raw("produce", name, "-p", 2, feed=b"new\n")
        assert json.loads(consumer.stdout.readline())["partition"] == 2
        producer.stdin.close()
        consumer.stdout.close()
        for process in producer, consumer:
            assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_consume_from_latest_waits_for_a_new_record(single, cli):
    name = single.create()
    write(single, name, [b"old"])
    with cli.started("consume", name, "-o", "latest", "-n", 1) as consumer:
        while consumer.poll() is None:
            cli.raw("produce", name, feed=b"new\n")
        assert (consumer.stdout.read(), consumer.returncode) == (b"new\n", 0)


def test_consume_tells_of_records_deleted_under_it_and_ends_quietly_on_a_closed_pipe(single, cli):
    name, sent = single.create(), numbered(40, width=100_000)
    cli.raw("produce", name, feed=lines(sent))
    with cli.started("consume", name) as slow, cli.started("consume", name) as cut:
        assert slow.stdout.readline() == cut.stdout.readline() == lines(sent[:1])
        cut.stdout.close()
        assert (cut.stderr.read(), cut.wait()) == (b"", 0)
        admin = single.admin()
        [deletion] = admin.delete_records([TopicPartition(name, 0, 39)]).values()
        deletion.result(10)
        assert slow.stdout.readlines()[-1] == lines(sent[39:])
        assert f"to 38 of {name}-0 were deleted unread" in slow.stderr.read().decode()
        assert slow.wait() == 0
