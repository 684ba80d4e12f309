"""Known ranges are evicted and warmed, and the counters and the profiler must say so."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import wire
from batches import parse
from cluster import PENSTOCK, Cluster, eventually, free_ports, penstock
from commands import Commands
from members import Classic, Group
from monitoring import Scrape, http_port, with_http
from page_cache import (
    evict,
    kept_bytes,
    never_evicts,
    pinned,
    reclaimed_bytes,
    resident_bytes,
    warm,
)
from raw_client import MIB, RawClient
from wire import batch

pytestmark = pytest.mark.skipif(
    never_evicts(tempfile.gettempdir()), reason="nothing can be evicted from this filesystem"
)

# Eight batches with a value of this size make exactly a MiB.
VALUE_BYTES = (128 << 10) - 72
NOBODY = 65534
# What may stay of a trail: the kernel keeps a folio, of up to 2 MiB, that is in use when evicted.
IN_USE = 4 * MIB


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cached"), settings=with_http(num_shards=2)) as cluster:
        yield cluster


@pytest.fixture
def pin():
    with contextlib.ExitStack() as stack:
        yield lambda *span: stack.enter_context(pinned(*span))


def most_of(size):
    """A tolerant comparison, for pages that cannot be pinned since the node may drop them."""
    return pytest.approx(size, rel=0.25)


class Log:
    """One partition, in which offset n lies at n eighths of a MiB."""

    def __init__(self, node, mib, config=None):
        self.node, self.client = node, RawClient(node)
        self.topic = self.client.create(config=config)
        self.name, self.end = self.topic.name, 0
        self.grow(mib)

    def grow(self, mib):
        for _ in range(8 * mib):
            records = batch([(b"%8d" % self.end * (VALUE_BYTES // 8))])
            assert len(records) == MIB // 8
            assert self.client.produce(self.name, records).error == wire.NONE
            self.end += 1

    @property
    def file(self):
        return self.node.segments(self.name)[0]

    def evict(self):
        def is_cold():
            for path in self.node.segments(self.name):
                evict(path)
            return not any(resident_bytes(path) for path in self.node.segments(self.name))

        eventually(is_cold, "the log is out of the cache")
        # A node assumes that recent pages are still cached. A long poll lets that expire.
        self.client.fetch(self.name, self.end, wait_ms=100)

    def read(self, start_mib, end_mib, reader=None):
        reader = reader or self.client
        for mib in range(start_mib, end_mib):
            batches = parse(reader.fetch(self.name, 8 * mib).records)
            assert [int(b.records[0].value[-8:]) for b in batches] == [*range(8 * mib, 8 * mib + 8)]

    def fetched_mib(self):
        scrape = Scrape(self.node)
        sources = ("cache", "disk")
        return [scrape("fetched_bytes_total", topic=self.name, source=s) / MIB for s in sources]

    def profile(self, *flags):
        result = penstock("profile", "cache", "--topic", self.name, "--json", *map(str, flags))
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def live(self, watch="0s"):
        return self.profile("-b", f"127.0.0.1:{self.node.port}", "--watch", watch)


def test_bytes_from_the_disk_and_from_the_cache_are_told_apart(cached, pin):
    log = Log(cached.brokers[1], 32)
    log.read(0, 32)
    assert log.fetched_mib() == [32, 0]
    log.evict()
    pin(log.file, 24 * MIB, 8 * MIB)
    log.read(0, 32)
    assert log.fetched_mib() == [32 + 8, 24]
    scrape = Scrape(log.node)
    assert scrape("client_fetched_bytes_total", client_id="acceptance", source="disk") >= 24 * MIB
    assert scrape("request_stage_seconds_count", kind="fetch", stage="cold_read") > 0

    log.read(24, 32, RawClient(log.node))
    assert log.fetched_mib() == [32 + 16, 24]
    [hits] = [topic for topic in log.live()["topics"] if topic["topic"] == log.name]
    assert (hits["disk_bytes"], hits["hit_rate"]) == (24 * MIB, 0.666666)


def test_a_closed_segment_that_is_cached_counts_as_a_hit(start_node, pin):
    node = start_node(with_http())
    log = Log(node, 8, {"segment.bytes": 2 * MIB})
    for path in node.segments(log.name):
        pin(path, 0, 2 * MIB)
    node.stop()
    node.start()
    log.client = eventually(lambda: RawClient(node), "the node is back")
    log.read(0, 8)
    assert log.fetched_mib() == [8, 0]


def test_a_lagging_reader_is_read_ahead_of_and_leaves_only_what_it_found(cached):
    log = Log(cached.brokers[1], 48)
    log.evict()
    warm(log.file, 8 * MIB, 8 * MIB)
    log.read(0, 2)
    eventually(
        lambda: kept_bytes(log.file, 2 * MIB, 5 * MIB) == most_of(3 * MIB),
        "the range is read ahead",
    )
    assert resident_bytes(log.file, 44 * MIB) == 0
    log.read(2, 43)
    eventually(
        lambda: resident_bytes(log.file, 16 * MIB, 40 * MIB) <= IN_USE, "its trail is dropped"
    )
    assert resident_bytes(log.file, 0, 8 * MIB) <= IN_USE
    assert kept_bytes(log.file, 8 * MIB, 16 * MIB) == most_of(8 * MIB)


def test_without_backfill_protection_a_lagging_reader_leaves_its_pages(start_node):
    log = Log(start_node({"backfill.protection.enable": "false"}), 48)
    log.evict()
    log.read(0, 48)
    assert kept_bytes(log.file) == most_of(48 * MIB)


def test_pages_stay_for_a_reader_close_behind_and_go_once_it_has_passed(cached):
    log = Log(cached.brokers[1], 32, {"segment.bytes": 8 * MIB})
    log.evict()
    second, segments = RawClient(log.node), log.node.segments(log.name)
    log.read(0, 1, second)
    log.read(0, 32)
    assert [kept_bytes(path) for path in segments] == [most_of(8 * MIB)] * 4
    assert log.fetched_mib() == [pytest.approx(1, abs=1), most_of(32)]
    reclaimed = [0] * len(segments)
    for mib in range(1, 32):
        reclaimed = list(map(max, reclaimed, map(reclaimed_bytes, segments)))
        log.read(mib, mib + 1, second)
    hits, misses = log.fetched_mib()
    assert hits + misses == 64 and 24 - sum(reclaimed) / MIB <= hits <= 40
    eventually(lambda: sum(map(resident_bytes, segments[:3])) <= IN_USE, "the trail is dropped")


def test_pages_that_were_kept_and_then_evicted_count_as_disk_again(cached):
    log = Log(cached.brokers[1], 24)
    log.evict()
    log.read(0, 1, RawClient(log.node))
    log.read(0, 24)
    log.evict()
    before = log.fetched_mib()[1]
    log.read(0, 24, RawClient(log.node))
    assert log.fetched_mib()[1] - before == most_of(24)


def test_a_reader_far_behind_keeps_nothing_for_itself(cached):
    log = Log(cached.brokers[1], 96)
    log.evict()
    log.read(0, 1, RawClient(log.node))
    log.read(72, 96)
    eventually(
        lambda: resident_bytes(log.file, 72 * MIB, 94 * MIB) <= IN_USE, "the trail is dropped"
    )
    assert kept_bytes(log.file, 0, 4 * MIB) == most_of(4 * MIB)


@pytest.mark.parametrize("path", ["sendfile", "splice", "copy"])
def test_each_send_path_is_used_and_gives_every_reader_its_own_bytes(start_node, tmp_path, path):
    trace = tmp_path / "trace"
    node = start_node(
        {"fetch.send.path": path, "num.shards": 1, "socket.send.buffer.bytes": 40_000},
        ["strace", "-D", "-f", "--seccomp-bpf", "-e", "trace=sendfile,splice", "-o", trace],
    )
    log = Log(node, 4)
    readers = [RawClient(node) for _ in range(4)]
    asked = [reader.send_fetch(log.name, 8 * mib) for mib, reader in enumerate(readers)]
    stored = node.log_bytes(log.name)
    for mib in reversed(range(4)):
        assert readers[mib].fetched(asked[mib]).records == stored[mib * MIB : (mib + 1) * MIB]
    node.stop()
    eventually(lambda: f"{node.process.pid} " in trace.read_text(), "the trace is complete")
    calls = [call for call in ("sendfile", "splice") if f" {call}(" in trace.read_text()]
    assert calls == [path][: path != "copy"]


def test_the_profile_draws_what_is_resident_with_the_groups_on_it(cached, pin):
    log = Log(cached.brokers[1], 32)
    behind, ahead = Group(log.node), Group(log.node)
    assert behind.commit(log.name, 8 * 10) == ahead.commit(log.name, 8 * 28) == wire.NONE
    log.evict()
    pin(log.file, 4 * MIB, 4 * MIB)
    pin(log.file, 24 * MIB, 8 * MIB)
    report = eventually(
        lambda: (found := log.live())["partitions"][0]["resident_bytes"] == 12 * MIB and found,
        "the survey has what was warmed",
    )
    [partition] = report["partitions"]
    assert partition["strip"] == [0] * 8 + [1] * 8 + [0] * 32 + [1] * 16
    assert (partition["size_bytes"], partition["tail_bytes"]) == (32 * MIB, 8 * MIB)
    readers = {reader["group"]: reader for reader in partition["groups"]}
    assert readers[behind.name]["position_bytes"] == 10 * MIB
    assert (readers[behind.name]["outlook"], readers[behind.name]["lag_records"]) == ("out", 176)
    assert readers[ahead.name]["outlook"] != "out" and not report["holds_everything"]
    assert resident_bytes(log.file) == 12 * MIB

    rows = Commands(cached).rows("profile", "cache", "--topic", log.name, "--watch", "0s")
    [at] = [at for at, row in enumerate(rows) if row[:1] == [f"{log.name}-0"]]
    assert (rows[at][3], rows[at][-1]) == ("37.5%", "....####................########")
    letters = {row[1]: row[0] for row in rows if len(row) > 2}
    assert rows[at + 1] == [letters[behind.name], letters[ahead.name]]
    eventually(
        lambda: (
            Scrape(log.node).samples("group_cache_seconds_left", group=behind.name)[0].value == 0
        ),
        "the metric says so too",
    )


def test_history_reaches_back_to_the_oldest_byte_of_the_cached_tail(cached, pin):
    log = Log(cached.brokers[1], 8)
    log.client.fetch(log.name, log.end, wait_ms=1500)
    between = time.time()
    log.grow(8)
    whole = eventually(
        lambda: (p := log.live()["partitions"][0])["size_bytes"] == 16 * MIB and p, "all"
    )
    assert whole["history_seconds"] >= 1.5
    log.evict()
    pin(log.file, 12 * MIB, 4 * MIB)
    tail = eventually(
        lambda: (p := log.live()["partitions"][0])["tail_bytes"] == 4 * MIB and p, "part"
    )
    assert 0 < tail["history_seconds"] <= time.time() - between


def test_a_stopped_group_is_told_when_it_will_fall_out_and_one_that_keeps_up_is_not(
    start_node, pin
):
    log = Log(start_node(with_http()), 4)
    stopped, keeping_up = Classic(Group(log.node)).settle_alone(), Group(log.node)
    assert stopped.commit(log.name, log.end) == stopped.leave() == wire.NONE
    log.grow(4)
    pin(log.file, 4 * MIB, 4 * MIB)
    assert keeping_up.commit(log.name, log.end) == wire.NONE
    report = log.profile("--http", f"127.0.0.1:{http_port(log.node)}", "--watch", "0")
    outlooks = {group["group"]: group["outlook"] for group in report["groups"]}
    assert outlooks == {keeping_up.name: "safe", stopped.name: "falling"}
    assert report["partitions"][0]["write_bytes_per_second"] > 0


def kafka_directory(root):
    """A log directory as Kafka writes it, with a sparse index and a partition being deleted."""
    for name in ["clicks-eu-3", "old-0.1f2e3d-delete"]:
        (root / name).mkdir(parents=True)
        for base, age in [(0, 600), (5000, 100)]:
            path = root / name / f"{base:020}.log"
            path.write_bytes(os.urandom(8 * MIB))
            path.with_suffix(".index").write_bytes(bytes(8192))
            os.utime(path, (time.time() - age,) * 2)
    (root / "recovery-point-offset-checkpoint").write_text("0\n0\n")
    return sorted((root / "clicks-eu-3").glob("*.log"))


def test_a_bare_directory_is_profiled_without_a_page_brought_in(tmp_path, pin):
    _, newer = kafka_directory(tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    for path in files:
        evict(path)
    pin(newer, 4 * MIB, 4 * MIB)
    for directory in (tmp_path, newer.parent):
        result = penstock("profile", "cache", directory, "--json")
        report = json.loads(result.stdout)
        [partition] = report["partitions"]
        assert (partition["topic"], partition["partition"]) == ("clicks-eu", 3)
        assert partition["strip"] == [0] * 48 + [1] * 16
        assert 350 <= report["history_seconds"] < 450 and report["hits"] is None
    assert sum(map(resident_bytes, files)) == 4 * MIB


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_user_whom_the_kernel_would_mislead_is_refused():
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)
        kafka_directory(Path(root))
        command = [shutil.copy(PENSTOCK, root), "profile", "cache", root]
        result = subprocess.run(command, user=NOBODY, group=NOBODY, capture_output=True, text=True)
    assert result.returncode == 1 and "as the broker's user" in result.stderr


def test_the_profiler_says_why_it_has_nothing_to_look_at(start_node, tmp_path):
    node = start_node()
    (tmp_path / "empty").mkdir()
    for arguments, cause in [
        (["-b", f"127.0.0.1:{node.port}", "--broker", "9"], "no broker 9: choose among 1"),
        (["--http", f"127.0.0.1:{free_ports(1)[0]}"], "cannot reach a node's http.listener"),
        ([tmp_path / "missing"], "No such file"),
        ([tmp_path / "empty"], "holds no partitions"),
        ([node.data, "--topic", "missing"], "no partition of topic missing"),
    ]:
        result = penstock("profile", "cache", *arguments)
        assert result.returncode == 1 and cause in result.stderr, result


def test_the_fetch_profile_measures_every_path_and_evicts_only_its_own(bench, tmp_path):
    bystander = bench.root / "bystander"
    bystander.write_bytes(os.urandom(MIB))
    evict(bystander)
    warm(bystander, 0, MIB)
    profile = bench.json("fetch --size 32MiB --duration 1s --rate 500 --report a.html", "profile")
    kinds = [(path, cache) for path in ("sendfile", "splice", "copy") for cache in ("hot", "cold")]
    assert [(reads["send_path"], reads["cache"]) for reads in profile["reads"]] == kinds
    for reads in profile["reads"]:
        assert reads["bytes"] > 0 and reads["broker_cpu_seconds_per_gib"] > 0
        assert (reads["hit_rate"] > 0.5) == (reads["cache"] == "hot"), reads
    quiet, disturbed = profile["tail"]
    assert min(quiet["hit_rate"], disturbed["hit_rate"]) > 0.9
    assert quiet["backfill_hit_rate"] is None and disturbed["backfill_hit_rate"] < 0.5
    assert disturbed["end_to_end_latency_ms"]["samples"] > 0
    page = (tmp_path / "a.html").read_text()
    assert page.count('class="bars"') == 2 and "<svg" in page and "With a backfill" in page
    assert kept_bytes(bystander) > 0


def test_past_the_memory_limit_the_cliff_reads_the_device(bench):
    if os.geteuid() or not os.access("/sys/fs/cgroup", os.W_OK):
        pytest.skip("a memory limit needs the right to make a cgroup")
    cliff = bench.json("fetch --cliff --memory 128MiB --lags 256MiB,8MiB --rate 500", "profile")
    points = cliff["points"]
    cases = [(lag * MIB, is_on) for lag in (8, 256) for is_on in (True, False)]
    assert [(point["lag_bytes"], point["backfill_protection"]) for point in points] == cases
    for point in points[:2]:
        assert point["hit_rate"] > 0.5 and point["device_read_bytes"] < 4 * MIB
    for point in points[2:]:
        assert point["hit_rate"] < 0.5 and point["device_read_bytes"] >= 128 * MIB
    assert list(Path("/sys/fs/cgroup").glob(f"**/penstock-{bench.processes[0].pid}")) == []


def test_an_interrupted_profile_keeps_what_it_measured(bench):
    process = bench.spawn("fetch --cliff --lags 4MiB,4GiB --json", "profile")
    eventually(lambda: "3 of 4" in process.err.read_text(), "the long lag is being written")
    process.terminate()
    cliff = json.loads(bench.finish(process, 1))
    assert len(cliff["points"]) == 2 and "interrupted" in cliff["notes"][0]


def test_the_fetch_profile_refuses_what_it_cannot_do(bench):
    for flags, cause in [
        ("--size 1MiB", "--size must be at least 16"),
        ("--size 900TiB", "Lower --size"),
        ("--memory 1GiB", "--cliff"),
        ("--cliff --memory 1MiB", "--memory must be from 128"),
        ("--cliff --lags 1KiB", "--lags must be at least 4"),
        ("--cliff --lags 900TiB", "Set a lower --memory or shorter --lags"),
        ("--rate 0", "'--rate <RATE>': it must be above zero"),
        ("--duration 0s", "--duration must be above zero"),
        ("--data-dir missing", "cannot make a directory in missing"),
        ("--report missing/a.html", "cannot write the report"),
    ]:
        assert cause in bench.refusal(f"fetch {flags}", "profile")
