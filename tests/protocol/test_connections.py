"""Order, framing, and what closes a connection."""

import random

import pytest

import wire
from batches import values_in
from cluster import eventually
from messages import Codec
from peer import (
    FOREVER_MS,
    MIB,
    Peer,
    by_partition,
    fetch_request,
    produce_request,
    unknown_topic,
)
from wire import batch, pack, string


def test_mixed_requests_are_answered_in_order_and_see_the_appends_before_them(peer):
    topic, rng = peer.create(partitions=6), random.Random(1)
    ends, posted = [0] * 6, []
    for _ in range(300):
        index, api = rng.randrange(6), rng.choice(["Produce", "Produce", "Fetch", "Metadata"])
        records = batch([b"x" * rng.choice([1, 50_000])])
        fields = {
            "Produce": produce_request(topic, {index: records}, rng.choice([1, -1])),
            "Fetch": fetch_request(topic, {index: ends[index]}),
            "Metadata": {},
        }
        posted.append((api, index, ends[index], peer.post(api, **fields[api])))
        ends[index] += api == "Produce"
    for api, index, end, request in posted:
        response = peer.answer(request)
        if api == "Produce":
            assert response.responses[0].partition_responses[0].base_offset == end
        elif api == "Fetch":
            assert by_partition(response)[index].high_watermark == end


def test_a_request_behind_a_waiting_fetch_is_answered_after_it(sharded, peer):
    topic = peer.create()
    fetch = peer.post("Fetch", **fetch_request(topic, {0: 0}, max_wait_ms=FOREVER_MS))
    behind = peer.post("Metadata")
    Peer(sharded).append(topic, batch([b"wake up"]))
    assert values_in(by_partition(peer.answer(fetch))[0].records) == [b"wake up"]
    assert peer.answer(behind).brokers


def test_each_connections_appends_keep_their_order_among_those_of_others(sharded, peer):
    topic = peer.create(partitions=3)
    writers = [Peer(sharded) for _ in range(4)]
    for n in range(100):
        for who, writer in enumerate(writers):
            batches = dict.fromkeys(range(3), batch([bytes([who, n])]))
            last = writer.post("Produce", **produce_request(topic, batches, acks=int(n == 99)))
    for writer in writers:
        writer.answer(last)
    for partition in range(3):
        stored = peer.values(topic, partition)
        for who in range(4):
            assert [n for writer, n in stored if writer == who] == list(range(100))


def test_appends_sent_just_before_hanging_up_still_land(sharded, peer):
    topic, writer = peer.create(), Peer(sharded)
    for n in range(50):
        writer.send_produce(topic.name, batch([bytes([n])]), acks=0)
    writer.close()
    eventually(lambda: peer.values(topic) == [bytes([n]) for n in range(50)], "all 50 land", 30)


def test_a_request_may_arrive_a_byte_at_a_time(sharded, peer):
    codec, other = Codec("Metadata", 12), Peer(sharded)
    for byte in peer.frame(codec.key, codec.version, codec.encode({})):
        peer.socket.sendall(bytes([byte]))
        other.ask("Metadata")
    assert peer.answer((codec, peer.sent)).brokers


def test_a_null_client_id_and_unknown_tagged_fields_are_accepted(peer):
    codec, tags = Codec("Metadata", 12), b"\1\x63\3abc"
    request = pack("hhih", codec.key, codec.version, 7, -1) + tags + codec.encode({})[1:-1] + tags
    peer.socket.sendall(pack("i", len(request)) + request)
    assert peer.answer((codec, 7)).brokers


def test_a_newer_api_versions_request_gets_our_range_in_version_zero_and_may_try_again(peer):
    response = Codec("ApiVersions", 0).decode(peer.call(18, 99, b"\0a shape from the future"))
    assert response.error_code == wire.UNSUPPORTED_VERSION
    assert (18, 0, 4) in [(a.api_key, a.min_version, a.max_version) for a in response.api_keys]
    assert peer.ask("ApiVersions", 0).error_code == wire.NONE


@pytest.mark.parametrize("version", [0, 1, 2])
def test_produce_before_version_three_is_refused(sharded, peer, version):
    topic = peer.create()
    try:
        assert peer.refusal(topic, batch([b"old"]), version=version) == wire.UNSUPPORTED_VERSION
    except ConnectionResetError:
        pass  # Kafka 4 refuses in this way.
    assert Peer(sharded).values(topic) == []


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
def test_nonsense_closes_its_own_connection_and_no_other(sharded, peer, name):
    stranger = Peer(sharded)
    stranger.socket.sendall(NONSENSE[name])
    assert stranger.is_dropped()
    assert peer.ask("Metadata").brokers


def test_a_flood_of_nonsense_is_logged_but_not_line_for_line(launch):
    node = launch()
    before = len(node.output.read_text())
    for _ in range(300):
        stranger = Peer(node)
        stranger.socket.sendall(NONSENSE["unknown-api"])
        assert stranger.is_dropped()
    logged = eventually(lambda: node.output.read_text()[before:], "a line is logged", 30)
    assert "127.0.0.1" in logged
    assert len(logged.splitlines()) < 100


@pytest.mark.parametrize("fault", ["topic", "checksum", "sequence"])
def test_an_error_under_acks_zero_closes_the_connection(peer, fault):
    topic, producer = peer.create(), peer.new_producer_id()
    peer.append(topic, batch([b"a"], producer, 0, 0))
    name, records = {
        "topic": (unknown_topic().name, batch([b"b"])),
        "checksum": (topic.name, batch([b"b"])[:-2] + b"X\0"),
        "sequence": (topic.name, batch([b"b"], producer, 0, 9)),
    }[fault]
    peer.send_produce(name, records, acks=0)
    assert peer.is_dropped()


def test_a_batch_that_is_too_large_under_acks_zero_is_logged(launch):
    node = launch()
    peer = Peer(node)
    topic = peer.create(config={"max.message.bytes": 1000})
    peer.send_produce(topic.name, batch([b"x" * 1000]), acks=0)
    assert peer.is_dropped()

    def is_logged():
        lines = node.output.read_text().splitlines()
        return any(topic.name in line and "max.message.bytes" in line for line in lines)

    eventually(is_logged, "the topic and its limit are logged", 30)
