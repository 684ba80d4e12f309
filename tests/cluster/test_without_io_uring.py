"""A node where a container runs it: without io_uring, and within a cgroup's limits."""

import errno
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cgroups import cpu_quota, memory_limit
from clients import numbered, values, write
from cluster import PENSTOCK, SUPPORT, Cluster, eventually
from monitoring import Scrape, with_http
from raw_client import RawClient
from wire import batch


def refusing(code=errno.EPERM):
    return [sys.executable, SUPPORT / "without_io_uring.py", str(code)]


def backend(node):
    [sample] = Scrape(node).samples("io_backend")
    return sample.labels["backend"]


def rings(node):
    descriptors = Path(f"/proc/{node.process.pid}/fd").iterdir()
    return sum("io_uring" in os.path.realpath(one) for one in descriptors)


@pytest.mark.parametrize(
    "setting, launcher, expected, notices",
    [
        ("auto", [], "io_uring", 0),
        ("epoll", [], "epoll", 0),
        ("auto", refusing(), "epoll", 1),
        ("auto", refusing(errno.ENOSYS), "epoll", 1),
        ("auto", ["prlimit", "--memlock=0"], "epoll", 1),
    ],
    ids=["allowed", "chosen", "EPERM", "ENOSYS", "memlock"],
)
def test_a_node_uses_what_it_may_and_says_so_once(
    start_node, monkeypatch, setting, launcher, expected, notices
):
    monkeypatch.delenv("KAFKA_IO_BACKEND", raising=False)
    node = start_node(with_http(io_backend=setting), launcher)
    client, records = RawClient(node), [b"small", b"x" * 500_000]
    topic = client.create(config={"flush.messages": 1})
    for record in records:
        client.append(topic, batch([record]))
    assert client.values(topic) == records
    assert (backend(node), rings(node) > 0) == (expected, expected == "io_uring")
    assert len(re.findall("using epoll, since .*(seccomp|ulimit -l)", node.log())) == notices


@pytest.mark.parametrize("first_refused", [2, 3, 4])
def test_a_thread_that_is_refused_a_ring_after_the_first_check_uses_epoll(
    start_node, tmp_path, monkeypatch, first_refused
):
    monkeypatch.delenv("KAFKA_IO_BACKEND", raising=False)
    fault = f"--inject=io_uring_setup:error=ENOMEM:when={first_refused}+"
    strace = ["strace", "-D", "-f", "--trace=io_uring_setup", fault, "-o", tmp_path / "trace"]
    node = start_node(with_http(), strace)
    client = RawClient(node)
    topic = client.create()
    client.append(topic, batch([b"x" * 500_000]))
    assert client.values(topic) == [b"x" * 500_000]
    assert (backend(node), node.log().count("using epoll")) == ("epoll", 1)


def test_a_shard_on_epoll_leaves_large_writes_and_syncs_to_other_threads(start_node, tmp_path):
    trace = tmp_path / "trace"
    calls = "trace=fdatasync,sendfile,pwrite64,pwritev,pwritev2"
    strace = ["strace", "-D", "-f", "-y", "-s0", "-e", calls, "-o", trace]
    node = start_node({"io.backend": "epoll"}, strace)
    client = RawClient(node)
    topic = client.create(config={"flush.messages": 2})
    for record in (b"x" * 500_000, b"synced"):
        client.append(topic, batch([record]))
    assert len(client.values(topic)) == 2
    on_segment = rf"(\d+) +(\w+)\(.*{topic.name}-0/0+\.log>"
    eventually(lambda: "sendfile(" in trace.read_text(), "the fetch is traced")
    used = {
        (Path(f"/proc/{thread}/comm").read_text().split("-")[0], call.rstrip("2"))
        for thread, call in re.findall(on_segment, trace.read_text())
    }
    assert {call for thread, call in used if thread == "shard"} == {"sendfile"}
    assert {("writer", "pwritev"), ("writer", "fdatasync")} <= used


def test_bench_and_profile_work_without_a_ring(tmp_path):
    def run(*arguments):
        command = [*refusing(), PENSTOCK, *arguments, "--json"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    result = run("bench", "--rate", "1000", "--duration", "1s", "--warmup", "0")
    assert result["produce_latency_ms"]["samples"] == result["end_to_end_latency_ms"]["samples"] > 0
    figures = run("profile", "disk", ".", "--size=8MiB", "--duration=0.02", "--queue-depth=2")[
        "figures"
    ]
    assert all("seccomp" in one["skipped"] for one in figures if one["queue_depth"] == 2)
    assert {"fdatasync", "write-sequential-buffered"} <= {
        one["id"] for one in figures if not one["skipped"]
    }


def test_budgets_fit_a_memory_limit_and_a_setting_still_wins(tmp_path):
    cluster = Cluster(tmp_path, settings={"offsets.memory.max.bytes": 1 << 30})
    node = cluster.brokers[1]
    with memory_limit(256 << 20) as node.launcher, cluster:
        topic, records = cluster.create(), numbered(600, width=500_000)
        write(cluster, topic, records)
        assert values(cluster, topic) == records
        command = [PENSTOCK, "cluster", "settings", "--all", "--json", "-b", cluster.bootstrap]
        described = json.loads(subprocess.check_output(command))["settings"]
        settings = {one["name"]: one["value"] for one in described}
        for name in "socket.request", "group.memory", "transaction.memory":
            assert settings[f"{name}.max.bytes"] == str(32 << 20)
        assert settings["offsets.memory.max.bytes"] == str(1 << 30)
        assert "to fit 256 MiB of memory" in node.log()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a lower quota needs two CPUs")
def test_a_cpu_quota_sets_the_number_of_shards_and_unpins_them(tmp_path):
    cluster = Cluster(tmp_path)
    node = cluster.brokers[1]
    with cpu_quota(1.5) as node.launcher, cluster:
        threads = Path(f"/proc/{node.process.pid}/task").iterdir()
        names = {int(one.name): (one / "comm").read_text().strip() for one in threads}
        assert {name for name in names.values() if name.startswith("shard")} == {"shard-0"}
        for thread in (thread for thread, name in names.items() if name == "shard-0"):
            assert os.sched_getaffinity(thread) == os.sched_getaffinity(0)
        eventually(lambda: "1 (not pinned" in node.log(), "the node says so")
