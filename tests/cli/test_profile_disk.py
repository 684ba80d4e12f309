"""`penstock profile disk`. Nothing here depends on how fast the disk is."""

import html
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from subprocess import PIPE

import pytest

from cluster import PENSTOCK, REPOSITORY, eventually, penstock

MIB = 1 << 20
PATTERNS = ["sequential", "random"]
IDS = [
    *(f"read-{pattern}-{mode}" for pattern in PATTERNS for mode in ["direct", "cold", "warm"]),
    *(f"write-{pattern}-{mode}" for pattern in PATTERNS for mode in ["buffered", "direct"]),
    "fdatasync",
]
SWEPT = [*(name for name in IDS if name.endswith("direct")), "append-fdatasync"]
BRIEF = ["--size", "4MiB", "--duration", "20ms", "--queue-depth", "1,4"]
CONCLUSIONS = "What this disk means for the broker"
needs_fio = pytest.mark.skipif(not shutil.which("fio"), reason="fio is not installed")


def kind(directory):
    return subprocess.check_output(["stat", "-fc", "%T", directory], text=True).strip()


@pytest.fixture
def disk():
    """/tmp may be in memory, and /var/tmp seldom is."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        if kind(directory) in ["tmpfs", "zfs"]:
            pytest.skip("/var/tmp does not use the page cache as a disk does")
        yield Path(directory)


def profile(directory, *flags):
    result = penstock("profile", "disk", directory, "--json", *flags)
    assert result.returncode == 0, result
    assert all(line.startswith("Measuring ") for line in result.stderr.splitlines()), result
    report = json.loads(result.stdout)
    return report, {figure["id"]: figure for figure in report["figures"]}


def blocks_read(command):
    """Runs a command. Returns its output, and the bytes that it read from a device."""
    with subprocess.Popen(command, stdout=PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return output, usage.ru_inblock * 512


def test_every_figure_is_measured_within_the_size_and_adds_up(disk):
    report, figures = profile(disk, *BRIEF)
    assert list(figures) == IDS and MIB <= report["file_bytes"] <= 4 * MIB
    manual = (REPOSITORY / "docs/tuning.md").read_text()
    for name, figure in figures.items():
        assert figure["skipped"] is None
        assert figure["bytes"] == figure["operations"] * figure["block_bytes"] > 0
        assert figure["bytes"] <= 4 * MIB or name.endswith("warm")
        assert figure["bytes_per_second"] == pytest.approx(figure["bytes"] / figure["seconds"])
        assert 0 < figure["p50_us"] <= figure["p99_us"] <= figure["max_us"]
        assert f"| `{name}` | `{figure['fio_options']}` |" in manual
    assert os.listdir(disk) == []


def test_cold_and_direct_reads_reach_the_device_and_a_neighbour_stays_cached(disk):
    neighbour = disk / "neighbour"
    with neighbour.open("wb") as file:
        file.write(os.urandom(4 * MIB))
        os.fsync(file.fileno())
    output, from_device = blocks_read([PENSTOCK, "profile", "disk", disk, "--json", *BRIEF])
    report = json.loads(output)
    figures = report["figures"] + report["queue_depth_sweep"]
    reads = [one for one in figures if one["id"].startswith("read")]
    assert from_device >= sum(one["bytes"] for one in reads if not one["id"].endswith("warm"))
    assert blocks_read(["cksum", neighbour])[1] < 4 * MIB


def test_the_time_limit_cuts_each_measurement_short(disk):
    report, figures = profile(disk, "--size", "64MiB", "--duration", "1ns", "--queue-depth", "8")
    assert report["file_bytes"] == MIB
    assert {figure["operations"] for figure in figures.values()} == {1}
    assert {step["operations"] for step in report["queue_depth_sweep"]} == {8}


def test_the_sweep_has_each_depth_once_and_the_estimates_come_from_it(disk):
    report, figures = profile(disk, *BRIEF, "--queue-depth", "64,4")
    steps = {(step["id"], step["queue_depth"]): step for step in report["queue_depth_sweep"]}
    assert list(steps) == [(name, depth) for name in SWEPT for depth in [1, 4, 64]]
    assert len(report["queue_depth_sweep"]) == len(steps)
    manual = (REPOSITORY / "docs/tuning.md").read_text()
    for (_, depth), step in steps.items():
        if step["block_bytes"] * depth > report["file_bytes"]:
            assert step["skipped"] == "the file has fewer blocks than the queue depth"
            continue
        assert step["bytes"] == step["operations"] * step["block_bytes"]
        assert step["operations"] >= depth and 0 < step["p50_us"] <= step["max_us"]
        options = re.sub(r"=4\b", "=N", step["fio_options"])
        assert depth != 4 or f"{options.split('--direct=1 ')[-1]}` |" in manual

    broker = report["broker"]
    ingest = figures["write-sequential-buffered"]["bytes_per_second"]
    assert broker["peak_ingest_bytes_per_second"] >= broker["ingest_bytes_per_second"] == ingest
    assert {one["partitions"]: one["p99_us"] for one in broker["flush_latency"]} == {
        depth: steps["append-fdatasync", depth]["p99_us"] for depth in [1, 4, 64]
    }
    assert report["error"] is None and os.listdir(disk) == []


def test_a_depth_that_needs_too_many_files_is_skipped(disk):
    line = [PENSTOCK, "profile", "disk", disk, "--json", *BRIEF, "--queue-depth", "200"]
    steps = json.loads(subprocess.check_output(["prlimit", "--nofile=100", *line]))
    assert "ulimit -n" in steps["queue_depth_sweep"][-1]["skipped"]


@needs_fio
def test_fio_runs_each_measurement_too_and_leaves_nothing(disk):
    report, _ = profile(disk, "--size", "1MiB", "--duration", "5ms", "--queue-depth", "2", "--fio")
    for figure in report["figures"] + report["queue_depth_sweep"]:
        assert figure["fio_bytes_per_second"] is not None, figure
    assert os.listdir(disk) == []


def test_a_missing_or_failing_fio_is_named(disk, tmp_path):
    def complaint():
        line = [PENSTOCK, "profile", "disk", disk, *BRIEF, "--fio"]
        result = subprocess.run(line, capture_output=True, text=True, env={"PATH": str(tmp_path)})
        assert result.returncode == 1, result
        return result.stderr

    assert "--fio needs fio" in complaint()
    (tmp_path / "fio").write_text("#!/bin/sh\necho 'no such engine' >&2\nexit 1\n")
    (tmp_path / "fio").chmod(0o755)
    assert "fdatasync failed" in complaint() and "no such engine" in complaint()


def test_the_report_has_its_command_and_charts_and_ends_in_the_conclusions(disk, tmp_path):
    directory, path = disk / "a <b>", tmp_path / "disk.html"
    directory.mkdir()
    profile(directory, *BRIEF, "--report", path)
    page = path.read_text()
    assert f"penstock profile disk '{directory}' --json" in html.unescape(page)
    assert "a <b>" not in page and "NaN" not in page and not re.search("<script|http", page)
    axes = re.findall(r'<span class="x">(.*?)</span>', page)
    assert axes == ["Queue depth"] * 4 + ["Files syncing at once"] * 2
    assert re.findall("<h2>(.*?)</h2>", page)[-1] == CONCLUSIONS
    assert all(words in page.split(CONCLUSIONS)[1] for words in ["ingest", "flush.messages=1"])


@pytest.mark.parametrize("flags", [[], pytest.param(["--fio"], marks=needs_fio)])
def test_an_interrupted_profile_keeps_what_it_measured(disk, tmp_path, flags):
    """The jobs before the first warm read end after one pass, and that read runs for the hour."""
    line = [PENSTOCK, "profile", "disk", disk, "--size", "1MiB", "--duration", "1h", *flags]
    line += ["--queue-depth", "4", "--json", "--report", tmp_path / "disk.html"]
    with subprocess.Popen(line, stdout=PIPE, stderr=PIPE, text=True) as process:
        try:
            assert any("read-sequential-warm" in progress for progress in process.stderr)
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    report = json.loads(output)
    assert (process.returncode, errors, report["error"]) == (
        1,
        "error: interrupted\n",
        "interrupted",
    )
    assert [step["id"] for step in report["queue_depth_sweep"]] == ["append-fdatasync"]
    assert report["broker"]["ingest_bytes_per_second"] > 0
    assert "ended early" in (tmp_path / "disk.html").read_text() and os.listdir(disk) == []


def test_the_report_is_written_even_if_the_output_is_not(disk, tmp_path):
    line = [PENSTOCK, "profile", "disk", disk, *BRIEF, "--report", tmp_path / "disk.html"]
    with open("/dev/full", "w") as full:
        result = subprocess.run(line, stdout=full, stderr=PIPE, text=True)
    assert result.returncode == 1 and "cannot write the output" in result.stderr
    assert CONCLUSIONS in (tmp_path / "disk.html").read_text()


def test_the_table_has_a_row_for_each_figure(disk):
    shown = penstock("profile", "disk", disk, *BRIEF).stdout
    tables, conclusions = shown.split(CONCLUSIONS)
    names = [line.split()[0] for line in tables.splitlines() if "B/s" in line]
    assert names == IDS + [name for name in SWEPT for _ in range(2)]
    assert "times as fast warm as cold" in tables and "flush.messages=1" in conclusions


def test_a_filesystem_in_memory_has_no_cold_or_direct_figures():
    if kind("/dev/shm") != "tmpfs":
        pytest.skip("/dev/shm is not a tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        for name, figure in profile(directory, *BRIEF)[1].items():
            lacks = name.endswith(("cold", "direct"))
            assert figure["skipped"] == ("the filesystem is in memory" if lacks else None)
            assert (figure["bytes_per_second"] is None) == lacks
        shown = penstock("profile", "disk", directory, *BRIEF).stdout
        assert "Not measured" in shown and "describe no disk" in shown


def test_a_kill_leaves_no_file(disk):
    line = [PENSTOCK, "profile", "disk", disk, "--size", "1MiB", "--duration", "1h"]
    with subprocess.Popen(line) as process:
        try:
            descriptors = Path(f"/proc/{process.pid}/fd")
            eventually(
                lambda: any(os.readlink(fd).startswith(f"{disk}/") for fd in descriptors.iterdir()),
                "its file is open",
            )
        finally:
            process.kill()
    assert os.listdir(disk) == []


def test_bad_arguments_are_named(tmp_path):
    (tmp_path / "file").touch()
    for arguments, words in [
        ([tmp_path / "missing"], "No such file"),
        ([tmp_path / "file", *BRIEF], "Not a directory"),
        ([tmp_path, "--size", str(2 * shutil.disk_usage(tmp_path).total)], "free in"),
        ([tmp_path, "--size", "4096"], "at least 1MiB"),
        ([tmp_path, "--size", "big"], "is not a size"),
        ([tmp_path, "--duration", "0s"], "--duration must"),
        ([tmp_path, "--queue-depth", "4,0"], "from 1 to 1024"),
        ([tmp_path, "--report", tmp_path / "missing/disk.html"], "cannot write the report"),
    ]:
        result = penstock("profile", "disk", *arguments)
        assert result.returncode == 1 and words in result.stderr, result
    line = ["prlimit", "--fsize=1048576", PENSTOCK, "profile", "disk", tmp_path, *BRIEF]
    assert "ulimit -f" in subprocess.run(line, capture_output=True, text=True).stderr
