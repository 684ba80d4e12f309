"""`penstock doctor`: on fake hosts, on this one, and on real clusters."""

import errno
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys

import pytest

from clients import write
from cluster import PENSTOCK, REPOSITORY, SUPPORT, eventually, free_ports, penstock
from commands import Commands
from fake_host import (
    CARD,
    CGROUP,
    CLOCK,
    CPUFREQ,
    GIB,
    HEALTHY,
    HUGE_PAGES,
    QUEUE,
    FakeHost,
    each_irq,
    limits,
    memory,
    mounts,
)
from open_transactions import UNVERIFIED, begin, hang, transactional

CGROUP_V1 = {
    **mounts(
        cgroups="30 1 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
        "31 1 0:27 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
        "32 1 0:28 /docker/a /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        "33 1 0:29 /docker/a /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"
    ),
    "proc/self/cgroup": "3:cpuset:/\n2:cpu,cpuacct:/docker/a\n1:memory:/docker/a\n0::/",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
}
ON_ONE_CPU = each_irq("effective_affinity_list", 0)

# Each row has a check, its severity, part of its finding or fix, and the files that trigger it.
FAULTS = [
    ("kernel", "warning", "5.4.0", {"proc/sys/kernel/osrelease": "5.4.0-150"}),
    ("io-uring", "advice", "io_uring_disabled=0", {"proc/sys/kernel/io_uring_disabled": 2}),
    ("open-files", "warning", "4096", limits(files=4096)),
    ("locked-memory", "advice", "64.0 KiB", limits(locked=65536)),
    ("cpu-governor", "warning", "1 of 2", {f"{CPUFREQ}/policy1/scaling_governor": "powersave"}),
    ("cpu-quota", "advice", "2.50 cores on 8 CPUs", {f"{CGROUP}/cpu.max": "250000 100000"}),
    ("cpu-quota", "warning", f"max | sudo tee /{CGROUP}/cpu.max", {f"{CGROUP}/cpu.max": "5 10"}),
    ("cpu-quota", "warning", "0.50", CGROUP_V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50000}),
    ("memory-limit", "advice", "4.0 GiB of 64.0", {f"{CGROUP}/memory.high": 4 * GIB}),
    (
        "memory-limit",
        "warning",
        "echo -1",
        CGROUP_V1 | {"sys/fs/cgroup/memory/memory.limit_in_bytes": GIB // 2},
    ),
    ("numa", "warning", "vm.zone_reclaim_mode=0", {"proc/sys/vm/zone_reclaim_mode": 1}),
    ("numa", "advice", "kernel.numa_balancing=0", {"proc/sys/kernel/numa_balancing": 1}),
    ("huge-pages", "advice", "echo madvise", {HUGE_PAGES: "[always] madvise never"}),
    ("huge-pages", "advice", "8.0 GiB", memory(huge_pages=4096)),
    ("swap", "warning", "sysctl -w vm.swappiness=1", memory(swap_kib=1 << 20)),
    ("dirty-pages", "advice", "background_ratio=5", {"proc/sys/vm/dirty_background_ratio": 10}),
    ("dirty-pages", "advice", "vm.dirty_bytes=", {"proc/sys/vm/dirty_bytes": GIB}),
    ("filesystem", "warning", "/data is nfs4", mounts("nfs4")),
    ("filesystem", "warning", "reboot", mounts("tmpfs")),
    ("filesystem", "advice", "btrfs", mounts("btrfs", device="0:33")),
    ("mount-options", "advice", "remount,noatime /data", mounts(flags="rw,relatime")),
    ("mount-options", "critical", "remount,rw /data", mounts(flags="ro,noatime", options="ro")),
    ("mount-options", "warning", "nobarrier", mounts("ext4", options="rw,nobarrier")),
    ("io-scheduler", "warning", "echo none", {f"{QUEUE}/scheduler": "none [bfq]"}),
    ("io-scheduler", "advice", "echo mq-deadline", {f"{QUEUE}/rotational": 1}),
    ("read-ahead", "advice", "nvme0n1 reads 128", {f"{QUEUE}/read_ahead_kb": 128}),
    ("nic-queues", "advice", "ff,ffffffff", {"sys/devices/system/cpu/online": "0-39"}),
    ("irq-affinity", "warning", "4 interrupts, on CPU 0", ON_ONE_CPU),
    ("irq-affinity", "advice", "irqbalance", ON_ONE_CPU | {"proc/7/comm": "irqbalance"}),
    ("socket-buffers", "advice", "'1 2 16777216'", {"proc/sys/net/ipv4/tcp_wmem": "1\t2\t65536"}),
    ("listen-backlog", "warning", "somaxconn=4096", {"proc/sys/net/core/somaxconn": 16}),
    ("clock-source", "warning", "echo tsc", {f"{CLOCK}/current_clocksource": "hpet"}),
]
HOST_CHECKS = {check for check, *_ in FAULTS}


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path)


def ids(report, section):
    return {entry["id"] for entry in report[section]}


def about(report, check, section="findings"):
    return [entry for entry in report[section] if entry["id"] == check]


@pytest.mark.parametrize("files", [{}, CGROUP_V1, mounts(device="0:33")])
def test_a_healthy_host_passes_every_check(host, files):
    host.put(files)
    report = host.json("doctor", "--check")
    assert (report["ok"], report["findings"], report["unchecked"]) == (True, [], [])
    assert ids(report, "passed") == HOST_CHECKS


@pytest.mark.parametrize("check, severity, words, files", FAULTS, ids=[f[0] for f in FAULTS])
def test_each_fault_has_one_finding_with_a_reason_and_a_fix(host, check, severity, words, files):
    host.put(files)
    before = host.values()
    [finding] = host.json("doctor")["findings"]
    assert (finding["id"], finding["severity"]) == (check, severity)
    assert words in finding["found"] + finding["fix"] and finding["why"]
    subprocess.run(["sh", "-n", "-c", finding["fix"]], check=True)

    shown = host.run("doctor", host.properties, "--check")
    assert shown.returncode == (severity != "advice")
    assert (
        f"{severity.upper()}: {check}" in shown.stdout
        and finding["fix"].split("\n")[0] in shown.stdout
    )
    assert host.values() == before


def test_the_nodes_settings_are_held_against_the_hosts_limits(host):
    host.put({f"{CGROUP}/cpu.max": "200000 100000"})
    host.configure({"num.shards": 4, "socket.send.buffer.bytes": 1 << 20, "log.dirs": "/data/a/b"})
    report = host.json("doctor")
    quota, buffers = report["findings"]
    assert (quota["severity"], quota["tunable"]) == ("warning", False)
    assert (buffers["fix"], buffers["tunable"]) == (
        "sudo sysctl -w net.core.wmem_max=1048576",
        True,
    )
    assert about(report, "filesystem", "passed")[0]["found"] == "/data is xfs"


def test_a_data_directory_is_followed_through_links_and_stacked_devices(host):
    host.put(mounts(device="253:0") | {"sys/block/dm-0/queue/read_ahead_kb": 128})
    host.put({f"{QUEUE}/scheduler": "none [bfq]"})
    host.link("sys/dev/block/253:0", "../../block/dm-0")
    host.link("sys/block/dm-0/slaves/nvme0n1p1", "../../nvme0n1/nvme0n1p1")
    host.link("srv/kafka", "/data/logs")
    host.configure({"log.dirs": "/elsewhere"})
    scheduler, ahead = host.json("doctor", "--data-dir", "/srv/kafka")["findings"]
    assert "/nvme0n1/" in scheduler["fix"] and "/dm-0/" in ahead["fix"]


def test_what_cannot_be_seen_is_not_checked(host):
    host.put({CPUFREQ: None, f"{CARD}/msi_irqs": None, f"{CLOCK}/current_clocksource": "novel"})
    report = json.loads(host.run("doctor", "--json", "--check").stdout)
    of_the_disk = {"filesystem", "mount-options", "io-scheduler", "read-ahead"}
    unseen = {"cpu-governor", "irq-affinity", "clock-source"} | of_the_disk
    assert (ids(report, "unchecked"), ids(report, "passed")) == (unseen, HOST_CHECKS - unseen)
    assert "--data-dir" in about(report, "filesystem", "unchecked")[0]["reason"]

    host.put({"proc": None, "sys": None})
    report = host.json("doctor")
    assert (ids(report, "unchecked"), report["passed"], report["findings"]) == (HOST_CHECKS, [], [])


@pytest.mark.parametrize("nonsense", ["", "] \x1b[ -1 :", "9" * 30])
def test_nonsense_in_every_file_is_survived_and_shown_escaped(host, nonsense):
    host.put(dict.fromkeys(HEALTHY, nonsense))
    host.put({"proc/meminfo": None})
    os.mkfifo(host.root / "proc/meminfo")
    result = host.run("doctor", host.properties)
    assert (result.returncode, result.stderr) == (0, "") and "\x1b" not in result.stdout


def test_bad_arguments_are_named(host):
    assert "cannot examine /nowhere" in host.refusal("doctor", "--data-dir", "/nowhere")
    assert "Not a directory" in host.refusal("doctor", "--data-dir", "/proc/meminfo")
    host.configure({"num.shards": "many"})
    assert "line 6" in host.refusal("doctor", host.properties)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "refused" in host.refusal("doctor", "-b", f"127.0.0.1:{deaf.getsockname()[1]}")
    shutil.rmtree(host.root)
    assert "as the root: No such file" in host.refusal("doctor")


def test_this_host_is_examined_and_no_cluster_is_contacted(tmp_path):
    line = [PENSTOCK, "doctor", "--json", "--data-dir", tmp_path]
    with socket.create_server(("127.0.0.1", 0)) as broker:
        named = {"PENSTOCK_BOOTSTRAP_SERVER": f"127.0.0.1:{broker.getsockname()[1]}"}
        report = json.loads(subprocess.check_output(line, env=os.environ | named))
        broker.setblocking(False)
        with pytest.raises(BlockingIOError):
            broker.accept()
    assert ids(report, "findings") | ids(report, "passed") | ids(report, "unchecked") == HOST_CHECKS
    assert {"kernel", "io-uring"} <= ids(report, "passed")

    filtered = [sys.executable, SUPPORT / "without_io_uring.py", str(errno.EPERM), *line]
    [finding] = about(json.loads(subprocess.check_output(filtered)), "io-uring")
    assert finding["severity"] == "advice" and "seccomp" in finding["fix"]
    assert "a node uses epoll" in str(finding)
    required = os.environ | {"KAFKA_IO_BACKEND": "io_uring"}
    [finding] = about(json.loads(subprocess.check_output(filtered, env=required)), "io-uring")
    assert finding["severity"] == "critical"


def test_the_manual_lists_every_check(host, shared_cluster):
    manual = (REPOSITORY / "docs/tuning.md").read_text()
    report = host.json("doctor", "-b", shared_cluster.bootstrap)
    assert all(f"| `{check}` |" in manual for check in ids(report, "passed"))


def await_entries(host, cluster, check, section):
    """Any broker may be asked, and one may be a moment behind the controller."""
    return eventually(
        lambda: about(host.json("doctor", "-b", cluster.bootstrap), check, section),
        f"{check} is under {section}",
    )


def follow(finding):
    for line in finding["fix"].splitlines():
        program, *arguments = shlex.split(line, comments=True)
        result = penstock(*arguments, "--yes")
        assert (program, result.returncode) == ("penstock", 0), result


@pytest.mark.parametrize(
    "check, topic",
    [
        ("single-copy", {"replicas": 1}),
        ("min-isr", {"replicas": 2, "config": {"min.insync.replicas": 2}}),
        ("min-isr", {"replicas": 3, "config": {"min.insync.replicas": 3}}),
        ("unclean-election", {"replicas": 3, "config": {"unclean.leader.election.enable": "true"}}),
    ],
)
def test_a_fragile_topic_is_found_and_its_fix_works(host, shared_cluster, check, topic):
    name = shared_cluster.create(**topic)
    [finding] = await_entries(host, shared_cluster, check, "findings")
    assert finding["severity"] == "warning" and name in finding["found"]
    assert host.run("doctor", "--check", "-b", shared_cluster.bootstrap).returncode == 1
    follow(finding)
    await_entries(host, shared_cluster, check, "passed")
    Commands(shared_cluster).raw("topic", "delete", name, "--yes")


def test_skewed_leaders_are_found_and_their_fix_works(host, shared_cluster):
    names = [shared_cluster.create(on=[2, 1, 3]) for _ in range(3)]
    [finding] = await_entries(host, shared_cluster, "leader-skew", "findings")
    assert "broker 2 leads 3 of 3" in finding["found"]
    follow(finding)
    await_entries(host, shared_cluster, "leader-skew", "passed")
    assert host.json("doctor", "--check", "-b", shared_cluster.bootstrap)["findings"] == []
    Commands(shared_cluster).raw("topic", "delete", *names, "--yes")


def test_a_disk_that_retention_will_overfill_is_found_and_its_fix_works(host, single):
    def findings(check="retention-overfill"):
        return about(host.json("doctor", "-b", single.bootstrap), check)

    # In a year, at this much an hour, a log outgrows the disk twice over.
    free, value = shutil.disk_usage(single.brokers[1].data).free, bytes(100_000)
    records = [{"value": value}] * (2 * free // (365 * 24) // len(value) + 1)
    old, brief = single.create(config={"retention.ms": -1}), single.create()
    write(single, old, [record | {"timestamp": 1000} for record in records])
    write(single, brief, records)
    assert findings() == []
    assert [finding["severity"] for finding in findings("single-copy")] == ["advice"]

    cli = Commands(single)
    cli.raw("topic", "alter", brief, "--config", "retention.ms=-1")
    [finding] = findings()
    assert finding["severity"] == "warning" and re.search(r"full in \d+d", finding["found"])
    assert brief in finding["fix"] and old not in finding["fix"]
    follow(finding)
    assert findings() == []

    cli.raw("topic", "alter", old, "--config", f"retention.bytes={2 * free}", "--yes")
    [finding] = findings()
    assert finding["severity"] == "advice" and old in finding["fix"]
    follow(finding)
    assert findings() == []


def test_hanging_and_old_transactions_are_found_and_their_fixes_work(host, start_cluster):
    def entries(*flags, section="findings"):
        report = host.json("doctor", "-b", cluster.bootstrap, *flags)
        return about(report, "stuck-transaction", section)

    cluster = start_cluster(1, settings=UNVERIFIED)
    lost, slow = cluster.create(), cluster.create()
    producer = transactional(cluster, "it's slow")
    begin(producer, slow, [b"a", b"b"])
    assert entries() == [] and "for 5m" in entries(section="passed")[0]["found"]

    hang(cluster, lost, 4242)
    [finding] = entries()
    assert finding["severity"] == "warning" and f"{lost}-0 for " in finding["found"]
    follow(finding)

    [finding] = entries("--max-transaction-age", "0s")
    assert re.search(rf"it's slow holds back {slow}-0 for .* \(2 records\)", finding["found"])
    follow(finding)
    assert entries("--max-transaction-age", "0s") == []


def test_an_advertised_address_that_leads_nowhere_or_astray_is_found(host, start_cluster, single):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        advertised = {"DEAF": deaf.getsockname()[1], "ASTRAY": single.brokers[1].port}
        ports = {}

        def prepare(cluster):
            node = cluster.brokers[1]
            own = node.settings["listeners"]
            ports.update(zip(advertised, free_ports(len(advertised)), strict=True))

            def listeners(ports):
                return ",".join(f"{name}://127.0.0.1:{port}" for name, port in ports.items())

            names = ["PLAINTEXT", "CONTROLLER", *advertised]
            node.configure(
                {
                    "listeners": f"{own},{listeners(ports)}",
                    "advertised.listeners": listeners({"PLAINTEXT": node.port} | advertised),
                    "listener.security.protocol.map": ",".join(f"{n}:PLAINTEXT" for n in names),
                }
            )

        cluster = start_cluster(1, prepare=prepare)
        cluster.create()
        assert about(host.json("doctor", "-b", cluster.bootstrap), "advertised-address", "passed")
        for name, words in [("DEAF", "connection refused"), ("ASTRAY", "another cluster")]:
            report = host.json("doctor", "-b", f"127.0.0.1:{ports[name]}")
            [finding] = about(report, "advertised-address")
            assert finding["severity"] == "critical" and words in finding["found"]
            assert f"127.0.0.1:{advertised[name]}" in finding["found"]
            assert ids(report, "unchecked") == {
                "disk-full",
                "retention-overfill",
                "stuck-transaction",
                "unauthenticated-listener",
                "cleartext-password",
            }
