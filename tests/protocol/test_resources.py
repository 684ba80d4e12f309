"""What one client holds or asks for cannot take memory, descriptors or time from the others."""

import socket

import wire
from batches import build
from raw_client import FOREVER_MS, MIB, RawClient, by_partition, fetch_request
from wire import batch, pack, string

LONGEST_NAME = 32_767


def repeated(topic, records, count):
    """A Produce v7 that sends partition 0 the same batch many times."""
    head = pack("hhii", -1, 1, 30_000, 1) + string(topic.name) + pack("i", count)
    return head + (pack("ii", 0, len(records)) + records) * count


def test_refusals_of_impossible_names_are_not_remembered(start_node):
    node = start_node({"num.shards": 1}, ["prlimit", f"--as={400 * MIB}"])
    client = RawClient(node)
    for producer in range(15_000):
        refusal = client.produce("a" * LONGEST_NAME, batch([b"x"], producer, 0, 0))
        assert refusal.error == wire.UNKNOWN_TOPIC_OR_PARTITION


def test_a_fetch_session_does_not_keep_impossible_names_whole(start_node):
    client, session = RawClient(start_node()), 0
    for epoch in range(5):
        names = (f"{epoch}-{n}".ljust(LONGEST_NAME, "a") for n in range(100))
        topics = b"".join(string(name) + pack("iiqqi", 1, 0, 0, -1, 1) for name in names)
        head = pack("iiiibiii", -1, 0, 1, 1000, 0, session, epoch, 100)
        reply = client.call(1, 7, head + topics + pack("i", 0))
        _, error, session = reply.take("ihi")
        assert error == wire.NONE and len(reply.data) < 200_000


def test_requests_behind_long_polls_give_way_when_memory_is_short(start_node):
    node = start_node({"num.shards": 1, "queued.max.request.bytes": 4 * MIB})
    client = RawClient(node)
    busy, quiet = client.create(), client.create()
    holders = [RawClient(node) for _ in range(40)]
    for holder in holders:
        holder.send_fetch(quiet.name, 0, wait_ms=FOREVER_MS)
        holder.send_produce(busy.name, batch([bytes(100_000)]))
    assert client.append(client.create(), batch([bytes(500_000)])) == 0


def test_one_request_gets_only_so_much_decompression(start_node):
    node = start_node({"socket.request.max.bytes": 8 * MIB})
    client = RawClient(node)
    topic = client.create()
    reply = client.call(0, 7, repeated(topic, build([bytes(7 * MIB)], "zstd"), 100))
    reply.take("i"), reply.sized("h"), reply.take("i")
    errors = [reply.take("ihqqq")[1] for _ in range(100)]
    assert (errors[0], errors[-1]) == (wire.NONE, wire.MESSAGE_TOO_LARGE)


def test_readers_that_never_read_cannot_use_up_the_descriptors(start_node):
    node = start_node({"num.shards": 1}, ["prlimit", "--nofile=256"])
    client = RawClient(node)
    topic, other = client.create(24, {"segment.bytes": 400_000}), client.create()
    for _ in range(16):
        client.append_each(topic, dict.fromkeys(range(24), batch([bytes(300_000)])))
    deaf = [RawClient(node) for _ in range(16)]
    for offset, reader in enumerate(deaf):
        reader.send_request("Fetch", **fetch_request(topic, dict.fromkeys(range(24), offset)))
        assert reader.socket.recv(1, socket.MSG_PEEK)
    assert client.append(other, batch([b"goes on"])) == 0


def test_a_session_hears_of_a_partition_that_its_last_fetch_had_no_room_for(sharded, client):
    topic = client.create(partitions=40)
    client.append(topic, batch([bytes(5000)]))
    limits = {"max_bytes": 4000, "max_wait_ms": FOREVER_MS}
    everything = fetch_request(topic, dict.fromkeys(range(40), 0), session_epoch=0, **limits)
    session = client.request("Fetch", **everything).session_id
    onward = fetch_request(topic, {0: 1}, session_id=session, session_epoch=1, **limits)
    waiting = client.send_request("Fetch", **onward)
    RawClient(sharded).append(topic, batch([b"wake up"]), 39)
    assert b"wake up" in by_partition(client.read_response(waiting))[39].records


def test_a_client_that_has_finished_sending_still_gets_its_answer(client):
    sent = client.send_produce(client.create().name, batch([b"last words"]))
    client.socket.shutdown(socket.SHUT_WR)
    assert client.produced(sent) == (wire.NONE, 0)
    assert client.is_dropped()


def test_a_batch_behind_a_repeat_still_rolls_the_segment(sharded, client):
    topic, producer = client.create(config={"segment.bytes": 10_000}), client.new_producer_id()
    first = batch([b"a"], producer, 0, 0)
    client.append(topic, first)
    client.append(topic, batch([bytes(8000)]))
    head = pack("hhii", -1, 1, 30_000, 1) + string(topic.name) + pack("i", 2)
    both = (pack("ii", 0, len(one)) + one for one in (first, batch([bytes(9000)], producer, 0, 1)))
    client.call(0, 7, head + b"".join(both))
    assert [segment.stat().st_size <= 10_000 for segment in sharded.segments(topic.name)] == [1, 1]
