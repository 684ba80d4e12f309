"""Limits a process's memory, page cache included, with a cgroup of version 1 or 2."""

import contextlib
import uuid
from pathlib import Path

import pytest

ROOT = Path("/sys/fs/cgroup")


def parent_and_limit_file():
    """Under version 1 the parent is this process's cgroup, whose own limits then still apply.
    Version 2 lets no cgroup that has processes share its memory out, so the parent is one above."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = {kinds: path.lstrip("/") for _, kinds, path in (line.split(":", 2) for line in lines)}
    if "memory" in paths:
        return ROOT / "memory" / paths["memory"], "memory.limit_in_bytes"
    return ROOT / Path(paths[""]).parent, "memory.max"


@contextlib.contextmanager
def memory_limit(size):
    """Yields a launcher, which runs its command in a new cgroup of `size` bytes."""
    parent, limit_file = parent_and_limit_file()
    cgroup = parent / f"penstock-test-{uuid.uuid4().hex[:8]}"
    try:
        cgroup.mkdir()
    except OSError as error:
        pytest.skip(f"a memory limit needs the right to make a cgroup: {error}")
    try:
        (cgroup / limit_file).write_text(str(size))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs"]
    finally:
        cgroup.rmdir()
