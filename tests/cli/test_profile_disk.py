"""`penstock profile disk`. Nothing here depends on how fast the disk is."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from cluster import PENSTOCK, REPOSITORY, eventually, penstock

MIB = 1 << 20
PATTERNS = ["sequential", "random"]
IDS = [
    *(f"read-{pattern}-{mode}" for pattern in PATTERNS for mode in ["direct", "cold", "warm"]),
    *(f"write-{pattern}-{mode}" for pattern in PATTERNS for mode in ["buffered", "direct"]),
    "fdatasync",
]
BRIEF = ["--size", "4MiB", "--duration", "50ms"]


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
    assert (result.returncode, result.stderr) == (0, ""), result
    report = json.loads(result.stdout)
    return report, {figure["id"]: figure for figure in report["figures"]}


def blocks_read(command):
    """Runs a command. Returns its output, and the bytes that it read from a device."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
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
    reads = [one for one in json.loads(output)["figures"] if one["id"].startswith("read")]
    assert from_device >= sum(one["bytes"] for one in reads if not one["id"].endswith("warm"))
    assert blocks_read(["cksum", neighbour])[1] < 4 * MIB


def test_the_time_limit_cuts_each_measurement_short(disk):
    report, figures = profile(disk, "--size", "64MiB", "--duration", "1ns")
    assert report["file_bytes"] == MIB
    assert {figure["operations"] for figure in figures.values()} == {1}


def test_the_table_has_a_row_for_each_figure(disk):
    shown = penstock("profile", "disk", disk, *BRIEF).stdout
    assert [line.split()[0] for line in shown.splitlines() if "iB/s" in line] == IDS
    assert "times as fast warm as cold" in shown


def test_a_filesystem_in_memory_has_no_cold_or_direct_figures():
    if kind("/dev/shm") != "tmpfs":
        pytest.skip("/dev/shm is not a tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        for name, figure in profile(directory, *BRIEF)[1].items():
            lacks = name.endswith(("cold", "direct"))
            assert figure["skipped"] == ("the filesystem is in memory" if lacks else None)
            assert (figure["bytes_per_second"] is None) == lacks
        assert "Not measured" in penstock("profile", "disk", directory, *BRIEF).stdout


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
    ]:
        result = penstock("profile", "disk", *arguments)
        assert result.returncode == 1 and words in result.stderr, result
    line = ["prlimit", "--fsize=1048576", PENSTOCK, "profile", "disk", tmp_path, *BRIEF]
    assert "ulimit -f" in subprocess.run(line, capture_output=True, text=True).stderr
