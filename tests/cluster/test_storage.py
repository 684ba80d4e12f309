"""What is on disk, how it gets there, and what a restart makes of it."""

import base64
import ctypes
import os
import re
import resource
import struct

import pytest

import wire
from batches import build, now_ms, parse
from clients import numbered
from cluster import eventually, penstock
from commands import Commands
from open_transactions import UNVERIFIED, begin, finish, hang, transactional
from raw_client import MIB, RawClient, restart
from wire import batch

DAY_MS = 86_400_000
VALUES = numbered(300, width=10_000)


def fill(client, **config):
    """A new topic that holds VALUES in three segments, each record 1 ms after the one before."""
    topic = client.create(config={"segment.bytes": MIB, **config})
    for at in range(0, len(VALUES), 2):
        client.append(topic, build(VALUES[at : at + 2], stamps=[1000 + at, 1001 + at]))
    return topic


def overwrite(path, at, data):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)


def test_the_files_beside_a_segment_are_in_kafkas_formats(start_node):
    node = start_node()
    client = RawClient(node)
    topic = fill(client, **{"index.interval.bytes": 50_000})
    epoch = client.leader_epoch(topic)
    node.stop()
    for segment in node.segments(topic.name):
        positions, times, at = set(), set(), 0
        for found in parse(segment.read_bytes()):
            last = found.records[-1].offset - int(segment.stem)
            positions.add((last, at))
            times.add((found.max_timestamp, last))
            at += len(found.raw)
        for suffix, layout, possible in (".index", ">ii", positions), (".timeindex", ">qi", times):
            entries = list(struct.iter_unpack(layout, segment.with_suffix(suffix).read_bytes()))
            assert entries == sorted(set(entries) & possible)
            assert len(possible) / 4 < len(entries) < len(possible) / 2
    directory = node.data / f"{topic.name}-0"
    assert (directory / "leader-epoch-checkpoint").read_text() == f"0\n1\n{epoch} 0\n"
    topic_id = base64.urlsafe_b64encode(topic.id).decode().rstrip("=")
    assert (directory / "partition.metadata").read_text().splitlines() == [
        "version: 0",
        f"topic_id: {topic_id}",
    ]


def test_a_segment_rolls_when_its_records_span_segment_ms(sharded, client):
    topic, start = client.create(config={"segment.ms": DAY_MS}), now_ms() - 10 * DAY_MS
    for age in 0, DAY_MS // 2, DAY_MS + 1, DAY_MS + 2:
        client.append(topic, build([b"a"], stamps=[start + age]))
    assert [int(segment.stem) for segment in sharded.segments(topic.name)] == [0, 2]


def test_a_record_dated_far_ahead_does_not_hold_its_segment_open(sharded, client):
    topic = client.create(config={"segment.ms": 200})
    client.append(topic, build([b"from the future"], stamps=[now_ms() + 1000 * DAY_MS]))

    def rolls():
        client.append(topic, batch([b"a"]))
        return len(sharded.segments(topic.name)) > 1

    eventually(rolls, "the segment rolls", 30)


def unsynced_pages(path):
    """How many of a file's pages the disk does not have yet, or None if Linux will not say."""
    cachestat, whole_file, counts = 451, (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)()
    with path.open("rb") as file:
        failed = ctypes.CDLL(None).syscall(cachestat, file.fileno(), whole_file, counts, 0)
    _, dirty, being_written, _, _ = counts
    return None if failed else dirty + being_written


@pytest.fixture
def is_synced(sharded, tmp_path):
    probe = tmp_path / "probe"
    probe.write_bytes(b"dirty")
    if not unsynced_pages(probe):
        pytest.skip("dirty pages show only through cachestat (Linux 6.5), on a disk's filesystem")
    return lambda topic: not any(map(unsynced_pages, sharded.segments(topic.name)))


@pytest.mark.parametrize("acks", [1, -1])
def test_with_flush_messages_at_one_a_write_is_on_disk_before_its_answer(client, is_synced, acks):
    topic = client.create(config={"flush.messages": 1, "segment.bytes": MIB})
    for _ in range(12):
        client.append(topic, batch([b"x" * 200_000]), acks=acks)
        assert is_synced(topic)


# Linux writes a page back by itself after 30 s, so waiting that long would prove nothing.
SOONER_THAN_LINUX_S = 25


def test_flush_messages_syncs_after_that_many_records(client, is_synced):
    topic = client.create(config={"flush.messages": 6})
    for _ in range(3):
        client.append(topic, batch([b"a", b"b"]))
    eventually(lambda: is_synced(topic), "the log is synced", SOONER_THAN_LINUX_S)


def test_flush_ms_syncs_a_log_that_has_gone_quiet(client, is_synced):
    topic = client.create(config={"flush.ms": 100})
    for _ in range(2):
        client.append(topic, batch([b"a"]))
        eventually(lambda: is_synced(topic), "the log is synced", SOONER_THAN_LINUX_S)


@pytest.mark.skipif(os.environ.get("KAFKA_IO_BACKEND") == "epoll", reason="epoll has no ring")
def test_large_appends_go_through_the_ring_and_large_fetches_through_sendfile(start_node, tmp_path):
    trace = tmp_path / "trace"
    calls = "trace=io_uring_enter,sendfile,write,writev,pwrite64,pwritev,pwritev2"
    node = start_node(launcher=["strace", "-D", "-f", "-y", "-s0", "-e", calls, "-o", trace])
    client = RawClient(node)
    topic = client.create()
    client.append(topic, batch([b"x" * 500_000]))
    assert client.values(topic) == [b"x" * 500_000]
    on_segment = rf"(\w+)\(.*{topic.name}-0/0+\.log>"
    used = eventually(lambda: re.findall(on_segment, trace.read_text()), "a call is traced", 30)
    assert set(used) == {"sendfile"}
    assert "io_uring_enter(" in trace.read_text()


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_every_acknowledged_record_outlives_an_end_in_mid_stream(start_node, ending):
    node = start_node()
    client = RawClient(node)
    topic, acknowledged = client.create(partitions=4, config={"segment.bytes": MIB}), {}
    for round_ in range(3):
        sent = list(enumerate(numbered(400, 400 * round_, width=10_000)))
        pending = [client.send_produce(topic.name, batch([v]), n % 4, acks=1) for n, v in sent]
        for (n, value), request in zip(sent[:300], pending, strict=False):
            error, offset = client.produced(request)
            assert error == wire.NONE
            acknowledged[n % 4, offset] = value
        getattr(node, ending)()
        client = restart(node, topic, partitions=range(4))
        stored = [client.values(topic, index) for index in range(4)]
        assert all(values == sorted(set(values)) for values in stored)
        assert all(stored[index][at] == value for (index, at), value in acknowledged.items())
    node.stop()
    assert penstock("storage", "dump", node.data).returncode == 0


def test_a_failed_write_is_taken_back_and_writing_resumes_without_a_gap(start_node):
    node = start_node()
    client = RawClient(node)
    topic, producer = client.create(), client.new_producer_id()
    first, second, third = (batch([value], producer, 0, n) for n, value in enumerate(VALUES[:3]))
    client.append(topic, first)
    # The second write is short, and writing the remainder fails, as on a full disk.
    unlimited = resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (15_000, unlimited[1]))
    assert client.refusal(topic, second) == wire.KAFKA_STORAGE_ERROR
    assert client.values(topic) == VALUES[:1]
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, unlimited)
    assert client.refusal(topic, third) == wire.KAFKA_STORAGE_ERROR, (
        "a later batch may not overtake"
    )
    for records in second, third:
        client.append(topic, records)
    assert client.values(topic) == VALUES[:3]
    assert len(node.log_bytes(topic.name)) == 3 * len(first)
    assert "cannot write" in node.log()


def test_records_that_have_left_the_page_cache_are_served(start_node):
    node = start_node()
    client = RawClient(node)
    topic = fill(client, **{"flush.messages": 1})
    for segment in node.segments(topic.name):
        with segment.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert client.values(topic) == VALUES


def test_the_shard_count_may_change_between_starts(start_node):
    node = start_node()
    client = RawClient(node)
    topic, producer = client.create(partitions=12), client.new_producer_id()
    for n, (shards, end) in enumerate([(1, node.kill), (3, node.stop), (2, node.kill)]):
        batches = {index: batch([bytes([index, n])], producer, 0, n) for index in range(12)}
        client.append_each(topic, batches)
        end()
        node.configure({"num.shards": shards})
        client = restart(node, topic, partitions=range(12))
        client.append_each(topic, batches)
        for index in range(12):
            assert client.values(topic, index) == [bytes([index, m]) for m in range(n + 1)]


def test_partitions_spread_over_several_directories_and_are_found_again(start_node, tmp_path):
    disks = [tmp_path / name for name in ("a", "b", "c")]
    node = start_node({"log.dirs": ",".join(map(str, disks))})
    client = RawClient(node)
    topic = client.create(partitions=12)
    client.append_each(topic, {index: batch([bytes([index])]) for index in range(12)})
    assert [len(list(disk.glob(f"{topic.name}-*"))) for disk in disks] == [4, 4, 4]
    node.stop()
    moved = next(disks[1].glob(f"{topic.name}-*"))
    moved.rename(disks[2] / moved.name)
    client = restart(node, topic, partitions=range(12))
    assert [client.values(topic, index) for index in range(12)] == [[bytes([n])] for n in range(12)]


def test_more_partitions_than_file_descriptors_can_be_written_and_read(start_node):
    client = RawClient(start_node(launcher=["prlimit", "--nofile=256"]))
    topic = client.create(partitions=400)
    for value in b"a", b"b":
        for index in range(400):
            client.append(topic, batch([value]), index)
    assert all(client.values(topic, index) == [b"a", b"b"] for index in range(400))


@pytest.mark.parametrize(
    "tail",
    [b"\0\0\0", bytes(4096), batch([b"x" * 100])[:-1], batch([b"torn"])[:-2] + b"X\0"],
    ids=["part-of-a-header", "zeros", "part-of-a-batch", "bad-checksum"],
)
def test_a_torn_tail_is_truncated_and_reported(start_node, tail):
    node = start_node()
    client = RawClient(node)
    topic = client.create()
    client.append(topic, batch([b"whole"]))
    node.kill()
    [segment], logged = node.segments(topic.name), len(node.log())
    whole = segment.read_bytes()
    segment.write_bytes(whole + tail)
    client = restart(node, topic)
    assert segment.read_bytes() == whole
    assert f"{topic.name}-0" in node.log()[logged:]
    assert client.append(topic, batch([b"next"])) == 1


def test_wrong_indexes_are_rebuilt(start_node):
    node = start_node()
    topic = fill(RawClient(node))
    node.stop()
    first, second, third = node.segments(topic.name)
    for suffix in ".index", ".timeindex":
        first.with_suffix(suffix).unlink()
        overwrite(second.with_suffix(suffix), 24, b"\0\0\0\1" * 6)
        os.truncate(third.with_suffix(suffix), 13)
    client = restart(node, topic)
    for offset in range(0, len(VALUES), 2):
        assert parse(client.read(topic, offset, each_bytes=1).records)[0].offset == offset
        assert client.offset_at(topic, 1001 + offset).offset == offset + 1


DAMAGE = {
    "closed-segment-cut": lambda segments: os.truncate(segments[0], 500_000),
    "last-segment-cut": lambda segments: os.truncate(segments[-1], 500_000),
    "segment-missing": lambda segments: segments[1].unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_short_or_missing_segment_costs_only_its_records_until_it_is_restored(start_node, damage):
    node = start_node()
    topic = fill(RawClient(node))
    node.stop()
    segments = {path: path.read_bytes() for path in node.segments(topic.name)}
    DAMAGE[damage](list(segments))
    left = node.log_bytes(topic.name)
    lost = [offset for offset, value in enumerate(VALUES) if value not in left]
    client = restart(node, topic)
    eventually(
        lambda: client.read(topic, lost[0]).error_code == wire.CORRUPT_MESSAGE,
        "the range is known as lost",
    )
    for offset in range(0, len(VALUES), 2):
        result = client.read(topic, offset, each_bytes=1)
        if offset + 1 in lost:
            assert result.error_code == wire.CORRUPT_MESSAGE
        else:
            assert parse(result.records)[0].records[0].value == VALUES[offset]
    assert node.log_bytes(topic.name) == left
    assert client.append(topic, batch([b"more"])) == len(VALUES)
    for path, content in segments.items():
        path.write_bytes(content)
    eventually(
        lambda: client.read(topic, lost[0]).error_code == wire.NONE, "the range is served again"
    )
    assert client.values(topic) == [*VALUES, b"more"]


def test_dump_shows_files_batches_or_records(start_node):
    node = start_node()
    client = RawClient(node)
    topic = client.create()
    client.append(topic, batch([b"first", b"second"]))
    client.append(topic, build([b"third"], "zstd"))
    node.stop()
    [segment] = node.segments(topic.name)
    for path in node.data, segment.parent, segment:
        dumps = [penstock("storage", "dump", path, *f) for f in ([], ["--batches"], ["--records"])]
        assert [dump.returncode for dump in dumps] == [0, 0, 0]
        files, batches, records = (dump.stdout for dump in dumps)
        assert segment.name in files and "3 records" in files and "zstd" not in files
        assert "offsets=0..1" in batches and "zstd" in batches and "third" not in batches
        assert re.findall(r'value="(\w+)"', records) == ["first", "second", "third"]
        assert "PROBLEM" not in files + batches + records


def test_dump_shows_markers_aborted_ranges_and_open_transactions(start_cluster):
    cluster = start_cluster(1, settings=UNVERIFIED)
    node, topic = cluster.brokers[1], cluster.create()
    producer = transactional(cluster, topic)
    for commits in False, True:
        begin(producer, topic, [b"value"])
        finish(cluster, producer, topic, commits)
    hang(cluster, topic, 4242)
    Commands(cluster).raw("txn", "abort", "--topic", topic, "--partition", 0, "--yes")
    hang(cluster, topic, 4343)
    node.stop()
    [segment] = node.segments(topic)
    dumps = [penstock("storage", "dump", segment.parent, *f) for f in ([], ["--batches"])]
    assert [dump.returncode for dump in dumps] == [0, 0]
    files, batches = (dump.stdout for dump in dumps)
    assert "1 commit markers, 2 abort markers" in files and "marker=" not in files
    assert re.findall(r"open transaction producer=(\S+) first-offset=(\d+)", files) == [
        ("4343/0", "6")
    ]
    assert batches.count(" transactional") == 7
    markers = re.findall(r"marker=(\w+) coordinator-epoch=\d+ serial=(\w+)", batches)
    kinds, serials = zip(*markers, strict=True)
    assert kinds == ("abort", "commit", "abort")
    assert int(serials[0]) < int(serials[1]) and serials[2] == "none"

    index = segment.with_suffix(".txnindex")
    sound = index.read_bytes()
    shown = re.findall(r"aborted producer=(\d+) offsets=(\d+)..(\d+) last-stable=(\d+)", batches)
    entries = list(struct.iter_unpack(">hqqqq", sound))
    assert [(0, *map(int, entry)) for entry in shown] == entries
    assert len(entries) == 2 and entries[1] == (0, 4242, 4, 5, 6)
    for damaged, words in [
        (struct.pack(">hqqqq", 0, entries[0][1], 2, 3, 4), "does not match"),
        (struct.pack(">hqqqq", 0, 4343, 4, 5, 6), "does not match"),
        (b"\1" + sound[1:], "unknown version"),
        (sound[:-1], "is truncated"),
    ]:
        index.write_bytes(damaged)
        dump = penstock("storage", "dump", index)
        assert dump.returncode == 1 and words in dump.stdout


def test_dump_reports_each_kind_of_damage_and_changes_nothing(start_node):
    node = start_node()
    client = RawClient(node)
    faults = DAMAGE | {
        "flipped-byte": lambda segments: overwrite(segments[1], 300_000, b"X"),
        "wrong-offset": lambda segments: overwrite(segments[1], 7, b"\1"),
        "index": lambda segments: overwrite(segments[0].with_suffix(".index"), 7, b"\1"),
        "time-index": lambda segments: overwrite(segments[0].with_suffix(".timeindex"), 0, b"\1"),
    }
    topics = {name: fill(client) for name in faults}
    node.stop()
    for name, topic in topics.items():
        faults[name](node.segments(topic.name))
        directory = node.data / f"{topic.name}-0"
        before = {path: path.read_bytes() for path in directory.iterdir()}
        dump = penstock("storage", "dump", directory)
        assert (dump.returncode, "PROBLEM: " in dump.stdout) == (1, True), name
        assert {path: path.read_bytes() for path in directory.iterdir()} == before
    assert penstock("storage", "dump", node.data).returncode == 1


@pytest.mark.parametrize("name", ["missing", "."])
def test_dump_names_a_path_that_holds_no_log(tmp_path, name):
    dump = penstock("storage", "dump", tmp_path / name)
    assert dump.returncode == 1
    assert str(tmp_path / name) in dump.stderr
