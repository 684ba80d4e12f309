"""What the benchmarks share: a node's CPU time, and how a series of figures is printed."""

import ctypes
import mmap
import statistics
import time


def cpu_seconds(node):
    """The CPU time of all the node's threads, with those that have ended."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(node.process.pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def touch_memory(size):
    """A virtual machine's first write to a free page can cost more than all that is measured."""
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        # The page cache takes large blocks, which small pages would leave untouched.
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)


def show(name, figures):
    print(f"{name}: {statistics.median(figures):.2f} ({min(figures):.2f} to {max(figures):.2f})")
