"""Limits a process's memory, page cache included, or its CPU time, with a cgroup."""

import contextlib
import uuid
from pathlib import Path

import pytest

ROOT = Path("/sys/fs/cgroup")


def parent_and_version(controller):
    """Under version 1 the parent is this process's cgroup, whose own limits then still apply.
    Version 2 lets no cgroup that has processes share out its limits, so its parent is used."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    paths = {kind: path.lstrip("/") for _, kinds, path in lines for kind in kinds.split(",")}
    if controller in paths:
        return ROOT / controller / paths[controller], 1
    return ROOT / Path(paths[""]).parent, 2


@contextlib.contextmanager
def limited(controller, files, limit):
    """Yields a launcher, which runs its command in a new cgroup. `files` has the name of the
    limit's file in each version."""
    parent, version = parent_and_version(controller)
    cgroup = parent / f"penstock-test-{uuid.uuid4().hex[:8]}"
    try:
        cgroup.mkdir()
    except OSError as error:
        pytest.skip(f"a {controller} limit needs the right to make a cgroup: {error}")
    try:
        (cgroup / files[version - 1]).write_text(str(limit))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs"]
    finally:
        cgroup.rmdir()


def memory_limit(size):
    return limited("memory", ["memory.limit_in_bytes", "memory.max"], size)


def cpu_quota(cores):
    """A new cgroup's period is 100 ms."""
    return limited("cpu", ["cpu.cfs_quota_us", "cpu.max"], int(cores * 100_000))
