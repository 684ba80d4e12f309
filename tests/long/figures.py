"""What the benchmarks share: a node's CPU time, and how a series of figures is printed."""

import statistics
from pathlib import Path


def cpu_seconds(node, threads=""):
    """The CPU time of the node's present threads whose names begin with `threads`."""
    tasks = Path(f"/proc/{node.process.pid}/task").iterdir()
    named = (task for task in tasks if (task / "comm").read_text().startswith(threads))
    return sum(int((task / "schedstat").read_text().split()[0]) for task in named) / 1e9


def show(name, figures):
    print(f"{name}: {statistics.median(figures):.2f} ({min(figures):.2f} to {max(figures):.2f})")
