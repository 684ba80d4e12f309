"""Order, framing, and what closes a connection."""

import random

import pytest

import wire
from batches import values_in
from cluster import eventually
from messages import Codec
from raw_client import (
    FOREVER_MS,
    MIB,
    RawClient,
    by_partition,
    fetch_request,
    produce_request,
    unknown_topic,
)
from wire import batch, pack, string


def test_mixed_requests_are_answered_in_order_and_see_the_appends_before_them(client):
    topic, rng = client.create(partitions=6), random.Random(1)
    ends, pending = [0] * 6, []
    for _ in range(300):
        index, api = rng.randrange(6), rng.choice(["Produce", "Produce", "Fetch", "Metadata"])
        records = batch([b"x" * rng.choice([1, 50_000])])
        fields = {
            "Produce": produce_request(topic, {index: records}, rng.choice([1, -1])),
            "Fetch": fetch_request(topic, {index: ends[index]}),
            "Metadata": {},
        }
        pending.append((api, index, ends[index], client.send_request(api, **fields[api])))
        ends[index] += api == "Produce"
    for api, index, end, request in pending:
        response = client.read_response(request)
        if api == "Produce":
            assert response.responses[0].partition_responses[0].base_offset == end
        elif api == "Fetch":
            assert by_partition(response)[index].high_watermark == end


def test_a_request_behind_a_waiting_fetch_is_answered_after_it(sharded, client):
    topic = client.create()
    fetch = client.send_request("Fetch", **fetch_request(topic, {0: 0}, max_wait_ms=FOREVER_MS))
    behind = client.send_request("Metadata")
    RawClient(sharded).append(topic, batch([b"wake up"]))
    assert values_in(by_partition(client.read_response(fetch))[0].records) == [b"wake up"]
    assert client.read_response(behind).brokers


def test_each_connections_appends_keep_their_order_among_those_of_others(sharded, client):
    topic = client.create(partitions=3)
    writers = [RawClient(sharded) for _ in range(4)]
    for n in range(100):
        for who, writer in enumerate(writers):
            batches = dict.fromkeys(range(3), batch([bytes([who, n])]))
            last = writer.send_request(
                "Produce", **produce_request(topic, batches, acks=int(n == 99))
            )
    for writer in writers:
        writer.read_response(last)
    for partition in range(3):
        stored = client.values(topic, partition)
        for who in range(4):
            assert [n for writer, n in stored if writer == who] == list(range(100))


def test_appends_sent_just_before_hanging_up_still_land(sharded, client):
    topic, writer = client.create(), RawClient(sharded)
    for n in range(50):
        writer.send_produce(topic.name, batch([bytes([n])]), acks=0)
    writer.close()
    eventually(lambda: client.values(topic) == [bytes([n]) for n in range(50)], "all 50 land", 30)


def test_a_request_may_arrive_a_byte_at_a_time(sharded, client):
    codec, other = Codec("Metadata", 12), RawClient(sharded)
    for byte in client.frame(codec.key, codec.version, codec.encode({})):
        client.socket.sendall(bytes([byte]))
        other.request("Metadata")
    assert client.read_response((codec, client.sent)).brokers


def test_a_null_client_id_and_unknown_tagged_fields_are_accepted(client):
    codec, tags = Codec("Metadata", 12), b"\1\x63\3abc"
    request = pack("hhih", codec.key, codec.version, 7, -1) + tags + codec.encode({})[1:-1] + tags
    client.socket.sendall(pack("i", len(request)) + request)
    assert client.read_response((codec, 7)).brokers


def test_a_newer_api_versions_request_gets_our_range_in_version_zero_and_may_try_again(client):
    response = Codec("ApiVersions", 0).decode(client.call(18, 99, b"\0a shape from the future"))
    assert response.error_code == wire.UNSUPPORTED_VERSION
    assert (18, 0, 5) in [(a.api_key, a.min_version, a.max_version) for a in response.api_keys]
    assert client.request("ApiVersions", 0).error_code == wire.NONE


@pytest.mark.parametrize("version", [0, 1, 2])
def test_produce_before_version_three_is_refused(sharded, client, version):
    topic = client.create()
    try:
        assert client.refusal(topic, batch([b"old"]), version=version) == wire.UNSUPPORTED_VERSION
    except ConnectionResetError:
        pass  # Kafka 4 also refuses by closing the connection.
    assert RawClient(sharded).values(topic) == []


def framed(api, version, body=b""):
    request = pack("hhi", api, version, 1) + string("compat") + body
    return pack("i", len(request)) + request


NONSENSE = {
    "negative-size": pack("i", -1),
    "empty-frame": pack("i", 0),
    "oversized-frame": pack("i", 100 * MIB + 1),
    "half-a-header": pack("ih", 2, 3),
    "unknown-api": framed(9999, 0),
    "negative-api": framed(-1, 0),
    "unknown-version": framed(3, 99, b"\0\1\0\0\0"),
    "retired-version": framed(1, 3, pack("iiiii", -1, 0, 0, 0, 0)),
    "no-body": framed(3, 1),
    "string-past-the-end": framed(3, 1, pack("ih", 1, 500) + b"short"),
    "endless-varint": framed(3, 12, b"\0" + b"\xff" * 20),
    "tls-hello": b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
}


@pytest.mark.parametrize("name", NONSENSE)
def test_nonsense_closes_its_own_connection_and_no_other(sharded, client, name):
    stranger = RawClient(sharded)
    stranger.socket.sendall(NONSENSE[name])
    assert stranger.is_dropped()
    assert client.request("Metadata").brokers


def test_a_flood_of_nonsense_is_logged_but_not_line_for_line(start_node):
    node = start_node()
    before = len(node.log())
    for _ in range(300):
        stranger = RawClient(node)
        stranger.socket.sendall(NONSENSE["unknown-api"])
        assert stranger.is_dropped()
    logged = eventually(lambda: node.log()[before:], "a line is logged", 30)
    assert "127.0.0.1" in logged
    assert len(logged.splitlines()) < 100


@pytest.mark.parametrize("fault", ["topic", "checksum", "sequence"])
def test_an_error_under_acks_zero_closes_the_connection(client, fault):
    topic, producer = client.create(), client.new_producer_id()
    client.append(topic, batch([b"a"], producer, 0, 0))
    name, records = {
        "topic": (unknown_topic().name, batch([b"b"])),
        "checksum": (topic.name, batch([b"b"])[:-2] + b"X\0"),
        "sequence": (topic.name, batch([b"b"], producer, 0, 9)),
    }[fault]
    client.send_produce(name, records, acks=0)
    assert client.is_dropped()


def test_a_batch_that_is_too_large_under_acks_zero_is_logged(start_node):
    node = start_node()
    client = RawClient(node)
    topic = client.create(config={"max.message.bytes": 1000})
    client.send_produce(topic.name, batch([b"x" * 1000]), acks=0)
    assert client.is_dropped()

    def is_logged():
        lines = node.log().splitlines()
        return any(topic.name in line and "max.message.bytes" in line for line in lines)

    eventually(is_logged, "the topic and its limit are logged", 30)
