"""Greedy, slow and malformed clients meet limits, and everyone else goes on."""

import contextlib
import random
import re
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import wire
from batches import CODECS, XERIAL_HEADER, build, record, values_in, with_header, xerial_block
from messages import Codec
from raw_client import (
    FOREVER_MS,
    LATEST,
    MIB,
    VERSIONS,
    RawClient,
    by_partition,
    fetch_request,
    fresh_name,
    new_topic,
    produce_request,
)
from wire import batch, pack, string, uvarint, varint

TIGHT = {"socket.request.max.bytes": 8 * MIB, "queued.max.request.bytes": 16 * MIB}
# This bound is far above what TIGHT allows, and far below what each test sends.
MEMORY_BOUND = 200 * MIB


@pytest.fixture(params=[[], ["prlimit", f"--as={2 << 30}"]], ids=["unlimited", "2GiB"])
def start_node(start_node, request):
    """Every test here also runs with little address space, where reserving is as bad as using."""
    return lambda settings=None: start_node(settings, request.param)


def peak_memory(node):
    status = Path(f"/proc/{node.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) << 10


def check_others_go_on(node):
    assert node.running, node.log()
    for _ in range(2):
        RawClient(node).check_round_trip()


def push(clients, data):
    """Offers `data` on each connection, until the broker takes no more of it."""
    left = {client.socket: memoryview(data) for client in clients}
    for sock in left:
        sock.setblocking(False)
    while left and (ready := select.select([], list(left), [], 0.3)[1]):
        for sock in ready:
            try:
                left[sock] = left[sock][sock.send(left[sock]) :]
            except ConnectionError:
                left[sock] = b""
            if not left[sock]:
                del left[sock]


def test_the_request_size_limit_is_exact(start_node):
    node = start_node({"socket.request.max.bytes": 200_000})
    client, codec = RawClient(node), Codec("Produce", 7)
    topic = client.create()

    def frame(value_bytes):
        request = produce_request(topic, {0: batch([b"x" * value_bytes])})
        return client.frame(codec.key, codec.version, codec.encode(request))

    overhead = len(frame(100_000)) - 4 - 100_000
    client.socket.sendall(frame(200_000 - overhead))
    assert client.produced(client.sent) == (wire.NONE, 0)
    client.socket.sendall(frame(200_001 - overhead)[:100])
    assert client.is_dropped()
    check_others_go_on(node)


def test_a_request_larger_than_the_whole_budget_still_gets_through(start_node):
    client = RawClient(start_node({"queued.max.request.bytes": MIB, "message.max.bytes": 8 * MIB}))
    topic, value = client.create(), b"x" * 5 * MIB
    client.append(topic, batch([value]))
    assert client.values(topic) == [value]


def test_fast_writers_are_slowed_and_lose_nothing(start_node):
    node = start_node({"queued.max.request.bytes": 4 * MIB, "log.segment.delete.delay.ms": 0})
    client, records = RawClient(node), batch([b"x" * 1_000_000])
    topic = client.create(partitions=4)

    def write(index):
        writer = RawClient(node)
        pending = [writer.send_produce(topic.name, records, index % 4) for _ in range(32)]
        return {writer.produced(request).error for request in pending}

    with ThreadPoolExecutor(8) as pool:
        outcomes = pool.map(write, range(8))
        check_others_go_on(node)
        assert list(outcomes) == [{wire.NONE}] * 8
    assert [client.offset_at(topic, LATEST, index).offset for index in range(4)] == [64] * 4
    assert peak_memory(node) < MEMORY_BOUND
    client.delete(topic.name)


def test_announcing_a_large_frame_reserves_nothing(start_node):
    node = start_node()
    boasters = [RawClient(node) for _ in range(40)]
    push(boasters, pack("ihhi", 100 * MIB, 0, 7, 1))
    check_others_go_on(node)
    assert peak_memory(node) < MEMORY_BOUND


def test_stalled_partial_frames_neither_fill_memory_nor_hold_up_others(start_node):
    node = start_node(TIGHT)
    stalled = [RawClient(node) for _ in range(40)]
    push(stalled, pack("ihhi", 8 * MIB, 0, 7, 1) + bytes(7 * MIB))
    check_others_go_on(node)
    assert peak_memory(node) < MEMORY_BOUND


def test_the_default_limits_withstand_partial_frames_of_the_largest_size(start_node):
    node = start_node()
    stalled = [RawClient(node) for _ in range(30)]
    push(stalled, pack("ihhi", 100 * MIB, 0, 7, 1) + bytes(99 * MIB))
    check_others_go_on(node)
    assert peak_memory(node) < 1 << 30


@pytest.mark.parametrize("api", ["Fetch", "Metadata"])
def test_clients_that_never_read_neither_fill_memory_nor_hold_up_others(start_node, api):
    node = start_node(TIGHT)
    client, codec = RawClient(node), Codec(api, 12)
    topic = client.create(partitions=200)
    for _ in range(8):
        client.append(topic, batch([b"x" * 1_000_000]))
    request = fetch_request(topic, {0: 0}, 8 * MIB) if api == "Fetch" else {"topics": None}
    deaf = [RawClient(node) for _ in range(10)]
    push(deaf, client.frame(codec.key, codec.version, codec.encode(request)) * 20_000)
    check_others_go_on(node)
    assert peak_memory(node) < MEMORY_BOUND
    for reader in deaf:
        reader.close()
    check_others_go_on(node)


def test_a_slow_reader_gets_all_its_records_even_if_the_topic_is_deleted_meanwhile(start_node):
    node = start_node({"log.segment.delete.delay.ms": 0})
    client, reader = RawClient(node), RawClient(node)
    topic, sent = client.create(), [bytes([n]) * 1_000_000 for n in range(30)]
    for value in sent:
        client.append(topic, batch([value]))
    pending = reader.send_request("Fetch", **fetch_request(topic, {0: 0}, 40 * MIB))
    assert reader.stream.peek(1)
    client.delete(topic.name)
    check_others_go_on(node)
    received = values_in(by_partition(reader.read_response(pending))[0].records)
    assert received and received == sent[: len(received)]


def test_a_connection_over_the_limit_waits_until_another_closes(start_node):
    node = start_node({"max.connections": 3})
    admitted = []
    for _ in range(3):
        admitted.append(RawClient(node))
        admitted[-1].request("Metadata")
    extra = RawClient(node)
    pending = extra.send_request("Metadata")
    for client in admitted:
        client.check_round_trip()
    assert select.select([extra.socket], [], [], 0)[0] == []
    admitted[0].close()
    assert extra.read_response(pending).brokers


def test_silent_connections_are_closed_but_not_one_that_awaits_a_fetch(start_node):
    node = start_node({"connections.max.idle.ms": 1500})
    waiting = RawClient(node)
    topic = waiting.create()
    pending = waiting.send_request("Fetch", **fetch_request(topic, {0: 0}, max_wait_ms=FOREVER_MS))
    mute, finished, halfway = RawClient(node), RawClient(node), RawClient(node)
    finished.request("Metadata")
    halfway.socket.sendall(pack("i", 1000) + b"part")
    assert mute.is_dropped() and finished.is_dropped() and halfway.is_dropped()
    RawClient(node).append(topic, batch([b"wake up"]))
    assert values_in(by_partition(waiting.read_response(pending))[0].records) == [b"wake up"]


HUGE, COMPACT_HUGE = pack("i", 2**31 - 1), uvarint(2**31 - 1)
HUGE_LENGTHS = {
    "metadata topics": (3, 1, HUGE),
    "compact metadata topics": (3, 12, b"\0" + COMPACT_HUGE),
    "header tags": (3, 12, COMPACT_HUGE),
    "header tag size": (3, 12, b"\1\0" + COMPACT_HUGE),
    "produce topics": (0, 7, pack("hhi", -1, 1, 0) + HUGE),
    "produce partitions": (0, 7, pack("hhii", -1, 1, 0, 1) + string("t") + HUGE),
    "produce records": (0, 7, pack("hhii", -1, 1, 0, 1) + string("t") + pack("ii", 1, 0) + HUGE),
    "fetch topics": (1, 4, pack("iiiib", -1, 0, 0, 0, 0) + HUGE),
    "fetch forgotten": (1, 7, pack("iiiibiii", -1, 0, 0, 0, 0, 0, -1, 0) + HUGE),
    "list offsets topics": (2, 1, pack("i", -1) + HUGE),
    "coordinator keys": (10, 4, b"\0\0" + COMPACT_HUGE),
    "software name": (18, 3, b"\0" + COMPACT_HUGE),
    "created topics": (19, 2, HUGE),
    "assigned brokers": (19, 2, pack("i", 1) + string("t") + pack("ihii", -1, -1, 1, 0) + HUGE),
    "deleted topics": (20, 1, HUGE),
    "epoch topics": (23, 2, HUGE),
    "config keys": (32, 1, pack("ib", 1, 2) + string("t") + HUGE),
}


def test_a_huge_length_in_a_tiny_request_only_closes_its_connection(start_node):
    node = start_node()
    for name, request in HUGE_LENGTHS.items():
        client = RawClient(node)
        client.send(*request)
        assert client.is_dropped(), name
    check_others_go_on(node)
    assert peak_memory(node) < MEMORY_BOUND


@pytest.mark.parametrize(
    ("api", "version", "before", "element", "after"),
    [
        (3, 9, b"\0", b"\1\0", b"\0\0\0\0"),
        (10, 4, b"\0\0", b"\1", b"\0"),
        (32, 4, b"\0", b"\4\x021\0\0", b"\1\1\0"),
    ],
    ids=["metadata", "find-coordinator", "describe-configs"],
)
def test_millions_of_tiny_elements_cannot_exhaust_memory(
    start_node, api, version, before, element, after
):
    node = start_node()
    client, count = RawClient(node), 40 * MIB // len(element)
    with contextlib.suppress(ConnectionError):
        client.send(api, version, before + uvarint(count + 1) + element * count + after)
        client.is_dropped()
    check_others_go_on(node)
    assert peak_memory(node) < 1 << 30


def test_a_topic_with_billions_of_partitions_is_refused(start_node):
    node = start_node()
    result = RawClient(node).try_create(new_topic(fresh_name(), 2**31 - 1))
    assert result.error_code != wire.NONE and result.error_message
    check_others_go_on(node)


def bomb(codec):
    """A batch of one well-formed record, of as many zeros as 7 MiB can hold, up to 1.5 GiB."""
    code, compress = CODECS[codec]
    start, compress = (XERIAL_HEADER, xerial_block) if codec == "xerial" else (b"", compress)
    zeros = bytes(compress(bytes(4 * MIB)))
    repeats = min(7 * MIB // len(zeros), 384)
    fields = b"\0\0\0" + varint(-1) + varint(repeats * 4 * MIB)
    head = varint(len(fields) + repeats * 4 * MIB + 1) + fields
    return with_header(
        start + bytes(compress(head)) + zeros * repeats + bytes(compress(b"\0")), 1, code
    )


def test_decompression_bombs_are_refused(start_node):
    node = start_node({"message.max.bytes": 8 * MIB})
    client = RawClient(node)
    topic = client.create()
    bombs = {codec: bomb(codec) for codec in ("gzip", "xerial", "lz4", "zstd")} | {
        "snappy that claims 4 GiB": with_header(uvarint(2**32 - 1) + b"\0a", 1, 2),
        "xerial that claims 2 GiB": with_header(XERIAL_HEADER + HUGE, 1, 2),
        "zstd with a 2 GiB window": with_header(b"\x28\xb5\x2f\xfd\x00\xa8\x09\x00\x00a", 1, 4),
        "billions of records": with_header(record(b"a"), 2**31 - 1),
    }
    for name, records in bombs.items():
        error = client.refusal(topic, records)
        assert error in (wire.MESSAGE_TOO_LARGE, wire.INVALID_RECORD, wire.CORRUPT_MESSAGE), name
    assert client.values(topic) == []
    check_others_go_on(node)
    assert peak_memory(node) < 512 * MIB


EDGES = [b"\0", b"\xff", b"\x7f\xff", b"\xff" * 4, b"\xff" * 8, HUGE, COMPACT_HUGE]
EDGES += [pack("i", -(2**31)), pack("q", 2**63 - 1), pack("q", -(2**63))]


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, edge = rng.randrange(len(data) + 1), rng.choice(EDGES)
        end, new = rng.choices(
            [(at + 1, rng.randbytes(1)), (at + len(edge), edge), (at, edge), (len(data), b"")],
            weights=[4, 4, 1, 1],
        )[0]
        data[at:end] = new
    return bytes(data)


def sound_requests(topic):
    resource = {"resource_type": 2, "resource_name": topic.name, "configuration_keys": ["flush.ms"]}
    created = new_topic("made", -1, -1, {"segment.ms": 1000}, [[1]])
    committed = [{"name": topic.name, "partitions": [{"committed_metadata": "note"}]}]
    fetched = [{"name": topic.name, "partition_indexes": [0]}]
    joining = {"protocol_type": "consumer", "protocols": [{"name": "range", "metadata": b"\0" * 6}]}
    beating = {"subscribed_topic_names": [topic.name], "subscribed_topic_regex": "t.*"}
    return {
        "JoinGroup": {"group_id": "a", "session_timeout_ms": 6000, **joining},
        "SyncGroup": {"group_id": "a", "assignments": [{"member_id": "m"}]},
        "LeaveGroup": {"group_id": "a", "members": [{"member_id": "m"}]},
        "OffsetCommit": {"group_id": "b", "topics": committed},
        "OffsetFetch": {"group_id": "b", "topics": fetched, "groups": [{"topics": fetched}]},
        "OffsetDelete": {"group_id": "a", "topics": [{"name": topic.name, "partitions": [{}]}]},
        "DescribeGroups": {"groups": ["a", "c"]},
        "ConsumerGroupHeartbeat": {"group_id": "c", "member_id": "m", "rebalance_timeout_ms": 1}
        | beating,
        "Produce": produce_request(topic, {0: batch([b"a"]), 1: batch([b"b"], 1, 0, 0)}),
        "Fetch": fetch_request(topic, {0: 0, 1: 0}, forget=[2], session_epoch=0),
        "ListOffsets": {"topics": [{"name": topic.name, "partitions": [{"timestamp": 5}]}]},
        "Metadata": {"topics": [{"name": topic.name}], "allow_auto_topic_creation": False},
        "FindCoordinator": {"key": "group", "coordinator_keys": ["group"]},
        "ApiVersions": {"client_software_name": "compat", "client_software_version": "1"},
        "CreateTopics": {"topics": [created]},
        "DeleteTopics": {"topics": [{"name": "made"}], "topic_names": ["made"]},
        "InitProducerId": {"transactional_id": "t", "transaction_timeout_ms": 100},
        "AddPartitionsToTxn": {
            "v3_and_below_transactional_id": "t",
            "v3_and_below_topics": [{"name": topic.name, "partitions": [0, 1]}],
        },
        "AddOffsetsToTxn": {"transactional_id": "t", "group_id": "b"},
        "TxnOffsetCommit": {
            "transactional_id": "t",
            "group_id": "b",
            "topics": [committed[0] | {"topic_id": topic.id}],
        },
        "EndTxn": {"transactional_id": "t"},
        "WriteTxnMarkers": {"markers": [{"topics": fetched}]},
        "DescribeProducers": {"topics": fetched},
        "DescribeTransactions": {"transactional_ids": ["t", ""]},
        "ListTransactions": {"state_filters": ["Empty"], "transactional_id_pattern": "(t+)*"},
        "OffsetForLeaderEpoch": {"topics": [{"topic": topic.name, "partitions": [{}]}]},
        "DescribeConfigs": {"resources": [resource]},
    }


def test_mutated_requests_never_kill_the_process(start_node):
    node, rng = start_node(), random.Random(1)
    client = RawClient(node)
    topic = client.create(partitions=2, name="target")
    client.append(topic, batch([b"something to fetch"]))
    client.request("FindCoordinator", coordinator_keys=["a"])
    client.request("FindCoordinator", coordinator_keys=["t"], key_type=1)
    requests = sound_requests(topic)
    kinds = [(api, version) for api in requests for version in VERSIONS[api]]
    for n in range(3000):
        api, version = rng.choice(kinds)
        codec = Codec(api, version)
        body = mutate(rng, codec.encode(requests[api]))
        # A mutated request may ask for a long wait, which is not worth sitting through.
        with contextlib.suppress(ConnectionError, socket.timeout):
            with contextlib.closing(RawClient(node)) as mutant:
                mutant.socket.settimeout(0.1)
                mutant.call(codec.key, version, body)
        assert node.running, f"{n}: {api} v{version} {body.hex()}\n{node.log()}"
    check_others_go_on(node)


def test_mutated_batches_with_true_checksums_are_answered_and_never_spoil_the_log(start_node):
    node, rng = start_node(), random.Random(1)
    client = RawClient(node)
    topics = [client.create(), client.create(config={"compression.type": "lz4"})]
    sound = [build([b"value" * 9] * 3, codec, [1000, 3000, 2000]) for codec in CODECS]
    accepted = dict.fromkeys(topics, 0)
    for _ in range(3000):
        topic, records = rng.choice(topics), rng.choice(sound)
        mutant = with_header(mutate(rng, records[61:]), 3, records[22], times=(1000, 3000))
        accepted[topic] += 3 * (client.try_append(topic, mutant).error_code == wire.NONE)
    assert {topic: client.offset_at(topic, LATEST).offset for topic in topics} == accepted
    assert [client.offset_at(topic, 2500).error_code for topic in topics] == [wire.NONE] * 2
    check_others_go_on(node)
