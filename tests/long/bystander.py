"""A producer in a process of its own, which measures how long other work holds up a node."""

import contextlib
import multiprocessing
import time
from pathlib import Path

import wire
from monitoring import Scrape

INTERVAL_S = 0.002


def shard_cpu_file(node):
    """The threads that a shard starts inherit its name, so the shard is the first of that name."""
    threads = Path(f"/proc/{node.process.pid}/task").iterdir()
    named = (one for one in threads if (one / "comm").read_text().startswith("shard-"))
    return min(named, key=lambda one: int(one.name)) / "schedstat"


def cpu_seconds(schedstat):
    return int(schedstat.read_text().split()[0]) / 1e9


def produce(node, topic, pipe):
    """Produces until told to stop. A record is due every 2 ms. Those that fall due during a produce
    share the next one, as in a client's batch, and each is timed from when it was due."""
    connection, schedstat = wire.Connection(node), shard_cpu_file(node)
    latencies, most_cpu, due = [], 0, time.monotonic()
    while not (latencies and pipe.poll()):
        if (early := due - time.monotonic()) > 0:
            time.sleep(early)
            due = time.monotonic()
        count, cpu = 1 + int((time.monotonic() - due) / INTERVAL_S), cpu_seconds(schedstat)
        assert connection.produce(topic, wire.batch([b"x"] * count)).error == wire.NONE
        latencies += [time.monotonic() - due - late * INTERVAL_S for late in range(count)]
        most_cpu = max(most_cpu, cpu_seconds(schedstat) - cpu)
        due += count * INTERVAL_S
    pipe.send((sorted(latencies), most_cpu))


@contextlib.contextmanager
def watching(node, topic, phase):
    """Prints what a producer sees during the block. The node must have one shard, and HTTP."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=produce, args=(node, topic, theirs), daemon=True
    )
    stalls, schedstat = Scrape(node)("shard_stalls_total"), shard_cpu_file(node)
    started, cpu = time.monotonic(), cpu_seconds(schedstat)
    process.start()
    theirs.close()
    try:
        yield
    finally:
        ours.send("stop")
        latencies, most_cpu = ours.recv()
        process.join()
    figures = {
        "s": time.monotonic() - started,
        "shard CPU s": cpu_seconds(schedstat) - cpu,
        "p50 ms": latencies[len(latencies) // 2] * 1000,
        "p99 ms": latencies[len(latencies) * 99 // 100] * 1000,
        "max ms": latencies[-1] * 1000,
        "most shard CPU during a produce ms": most_cpu * 1000,
        "stalls": Scrape(node)("shard_stalls_total") - stalls,
    }
    print(f"\n{phase}:", {name: round(value, 1) for name, value in figures.items()}, end="")
