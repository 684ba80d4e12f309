"""Reads a node's HTTP listener, and moves its files in and out of the page cache."""

import contextlib
import ctypes
import http.client
import json
import mmap
import os
import subprocess
from collections import namedtuple

from prometheus_client.parser import text_string_to_metric_families

from cluster import free_ports

Answer = namedtuple("Answer", "status headers text")
MIB = 1 << 20
LIBC = ctypes.CDLL(None)


def with_http(**settings):
    """Settings for one node; underscores in names stand for dots."""
    dotted = {name.replace("_", "."): value for name, value in settings.items()}
    return {"http.listener": f"127.0.0.1:{free_ports(1)[0]}", **dotted}


def give_each_http(cluster):
    for node in cluster.nodes.values():
        node.configure(with_http())


def request(port, path, method="GET", host=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, path, headers={"Host": host} if host is not None else {})
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode())
    finally:
        connection.close()


def http_port(node):
    return int(node.settings["http.listener"].rpartition(":")[2])


def get(node, path, **options):
    return request(http_port(node), path, **options)


def get_json(node, path):
    answer = get(node, path)
    assert answer.status == 200, answer
    return json.loads(answer.text)


class Scrape:
    """`/metrics`, as Prometheus's own parser reads it."""

    def __init__(self, node):
        answer = get(node, "/metrics")
        assert answer.status == 200, answer
        self.text, self.families = answer.text, list(text_string_to_metric_families(answer.text))

    def samples(self, name, **labels):
        name = name if name.startswith("process_") else f"penstock_{name}"
        every = (sample for family in self.families for sample in family.samples)
        return [s for s in every if s.name == name and labels.items() <= s.labels.items()]

    def __call__(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(sample.value for sample in self.samples(name, **labels))


def keeps_its_pages(directory):
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", directory], text=True)
    return kind.strip() in ("tmpfs", "ramfs", "zfs")


def evict(path, start=0, size=0):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def pinned(path, start, size):
    """Warms a range and keeps it so, since some hosts reclaim pages even with memory to spare."""
    warm(path, start, size)
    with open(path, "rb") as file:
        mapped = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ, offset=start)
    with mapped:
        mapped.madvise(mmap.MADV_RANDOM)
        # Past the limit on locked memory, being mapped and just used has to do.
        LIBC.mlock(ctypes.c_void_p(address_of(mapped)), ctypes.c_size_t(size))
        mapped[:: mmap.PAGESIZE]
        yield


def address_of(mapped):
    """ctypes gives the address only of what may be written, so the buffer protocol is asked."""
    view = (ctypes.c_void_p * 12)()
    assert ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(mapped), view, 0) == 0
    address = view[0]
    ctypes.pythonapi.PyBuffer_Release(view)
    return address


def warm(path, start, size):
    """Exactly that range, with nothing read ahead."""
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        os.pread(file.fileno(), size, start)


def resident_bytes(path, start=0, end=None):
    """By mincore, apart from anything that Penstock says."""
    size = os.path.getsize(path)
    if size == 0:
        return 0
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
        assert LIBC.mincore(ctypes.c_void_p(address_of(mapped)), ctypes.c_size_t(size), pages) == 0
    flags = pages.raw[start // mmap.PAGESIZE : end and end // mmap.PAGESIZE]
    return sum(flag & 1 for flag in flags) * mmap.PAGESIZE
