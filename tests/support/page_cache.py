"""Moves files in and out of the page cache, and reports which of their pages are in it."""

import contextlib
import ctypes
import mmap
import os
import subprocess

LIBC = ctypes.CDLL(None)


def never_evicts(directory):
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", directory], text=True)
    return kind.strip() in ("tmpfs", "ramfs", "zfs")


def evict(path, start=0, size=0):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def pinned(path, start, size):
    """Caches a range and locks it, since some hosts reclaim pages even with memory to spare."""
    warm(path, start, size)
    with open(path, "rb") as file:
        mapped = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ, offset=start)
    with mapped:
        mapped.madvise(mmap.MADV_RANDOM)
        # mlock may fail at the limit on locked memory. Touching the pages then has to suffice.
        LIBC.mlock(ctypes.c_void_p(address_of(mapped)), ctypes.c_size_t(size))
        mapped[:: mmap.PAGESIZE]
        yield


def address_of(mapped):
    """Gets a mapping's address by the buffer protocol, since ctypes needs a writable buffer."""
    view = (ctypes.c_void_p * 12)()
    assert ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(mapped), view, 0) == 0
    address = view[0]
    ctypes.pythonapi.PyBuffer_Release(view)
    return address


def warm(path, start, size):
    """Reads exactly this range into the page cache, with no read-ahead."""
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        os.pread(file.fileno(), size, start)


def resident_bytes(path, start=0, end=None):
    """Counts a range's cached bytes with mincore, independently of Penstock."""
    size = os.path.getsize(path)
    if size == 0:
        return 0
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
        assert LIBC.mincore(ctypes.c_void_p(address_of(mapped)), ctypes.c_size_t(size), pages) == 0
    flags = pages.raw[start // mmap.PAGESIZE : end and end // mmap.PAGESIZE]
    return sum(flag & 1 for flag in flags) * mmap.PAGESIZE
