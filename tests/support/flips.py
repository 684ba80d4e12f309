"""Flips bits in a node's segments."""

import os
from mmap import PAGESIZE

import pytest

from batches import parse
from cluster import eventually
from page_cache import evict, never_evicts, resident_bytes


def flip(path, at, mask=1, cached=False):
    """Flips bits of one byte. Unless `cached`, returns once the page has left the page cache."""
    if not cached and never_evicts(path):
        pytest.skip("this filesystem keeps every page in memory")
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, at)[0]
        os.pwrite(file.fileno(), bytes([byte ^ mask]), at)
        # A repair may replace the segment at any moment, so the descriptor names the file.
        opened, page = f"/proc/self/fd/{file.fileno()}", at - at % PAGESIZE

        def is_evicted():
            evict(opened)
            return resident_bytes(opened, page, page + PAGESIZE) == 0

        # The kernel ignores the advice for a page that is in use.
        if not cached:
            eventually(is_evicted, f"the flipped page of {path} is evicted")


def flip_value(node, topic, value, **options):
    [segment] = [path for path in node.segments(topic) if value in path.read_bytes()]
    flip(segment, segment.read_bytes().index(value), **options)


def flip_base_offset(node, topic, offset):
    """Adds 128 to a batch's base offset, in the page cache as well as on the disk."""
    segment = [path for path in node.segments(topic) if int(path.stem) <= offset][-1]
    before = [one for one in parse(segment.read_bytes()) if one.offset < offset]
    flip(segment, sum(len(one.raw) for one in before) + 7, 128, cached=True)
