"""Flips bits in a node's segments."""

import os

from batches import parse


def flip(path, at, mask=1, evict=True):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, at)[0]
        os.pwrite(file.fileno(), bytes([byte ^ mask]), at)
        if evict:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def flip_value(node, topic, value, **options):
    [segment] = [path for path in node.segments(topic) if value in path.read_bytes()]
    flip(segment, segment.read_bytes().index(value), **options)


def flip_base_offset(node, topic, offset):
    """Adds 128 to a batch's base offset, in the page cache as well as on the disk."""
    segment = [path for path in node.segments(topic) if int(path.stem) <= offset][-1]
    before = [one for one in parse(segment.read_bytes()) if one.offset < offset]
    flip(segment, sum(len(one.raw) for one in before) + 7, 128, evict=False)
