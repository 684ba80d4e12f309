"""Moves files in and out of the page cache, and reports which of their pages are in it."""

import contextlib
import ctypes
import mmap
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

CACHESTAT = 451
LIBC = ctypes.CDLL(None)
# Python's own mappings each hold a descriptor, which is too many for `kept_mapped`.
LIBC.mmap.restype = ctypes.c_void_p
LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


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


def reclaimed_bytes(path, start=0, end=None):
    """Counts a range's bytes that the kernel has evicted by itself, as some hosts do with memory
    to spare. What a program evicts leaves no such trace. Before Linux 6.5 the count is 0."""
    span, counts = (ctypes.c_uint64 * 2)(start, end - start if end else 0), (ctypes.c_uint64 * 5)()
    with open(path, "rb") as file:
        LIBC.syscall(CACHESTAT, file.fileno(), span, counts, 0)
    _cached, _dirty, _in_writeback, evicted, _recently_evicted = counts
    return evicted * mmap.PAGESIZE


def kept_bytes(path, start=0, end=None):
    """Counts a range's bytes that were cached and that no program has evicted since."""
    return resident_bytes(path, start, end) + reclaimed_bytes(path, start, end)


@contextlib.contextmanager
def kept_mapped(paths):
    """Maps the pages of the growing files that `paths` lists, as they are written. Some hosts
    reclaim unmapped pages with memory to spare. A memory limit still evicts mapped pages in the
    usual order, since the kernel ignores accesses through a mapping with MADV_RANDOM."""
    mapped_to, mappings, stopping = {}, [], threading.Event()

    def follow():
        while not stopping.wait(0.01):
            for path in paths():
                start = mapped_to.get(path, 0)
                end = path.stat().st_size // mmap.PAGESIZE * mmap.PAGESIZE
                if end > start:
                    with open(path, "rb") as file:
                        address = LIBC.mmap(
                            None, end - start, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), start
                        )
                    mappings.append((ctypes.c_void_p(address), ctypes.c_size_t(end - start)))
                    assert LIBC.madvise(*mappings[-1], mmap.MADV_RANDOM) == 0
                    pages = (ctypes.c_char * (end - start)).from_address(address)
                    assert pages[:: mmap.PAGESIZE]
                    mapped_to[path] = end

    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(follow)
        try:
            yield
        finally:
            stopping.set()
            following.result()
            for mapping in mappings:
                LIBC.munmap(*mapping)
