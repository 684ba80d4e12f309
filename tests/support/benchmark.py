"""Runs `penstock bench` and `penstock drill` with a temporary directory of their own."""

import json
import os
import shlex
import subprocess
from pathlib import Path

from cluster import PENSTOCK, eventually

BRIEF = "--rate 1000 --warmup 0 --duration 0.5"


class Bench:
    def __init__(self, root):
        self.root, self.temporary, self.processes = root, root / "tmp", []
        self.temporary.mkdir()

    def spawn(self, flags, command="bench", **streams):
        out, err = (self.root / f"{name}-{len(self.processes)}" for name in ("out", "err"))
        with out.open("wb") as stdout, err.open("wb") as stderr:
            process = subprocess.Popen(
                [PENSTOCK, command, *shlex.split(flags)],
                cwd=self.root,
                env={"TMPDIR": self.temporary, "TERM": "xterm", "KAFKA_NODE_ID": "77"},
                process_group=0,
                **{"stdout": stdout, "stderr": stderr, **streams},
            )
        process.out, process.err = out, err
        self.processes.append(process)
        return process

    def measuring(self, flags):
        process = self.spawn(flags)
        eventually(
            lambda: "measuring" in process.err.read_text() or process.poll() is not None,
            "the measurement begins",
        )
        assert process.poll() is None, process.err.read_text()
        return process

    def finish(self, process, status=0):
        """Waits for the process, checks that it left nothing behind, and returns its output."""
        assert process.wait(180) == status, process.err.read_text()
        assert self.brokers() == [] and list(self.temporary.iterdir()) == []
        return process.out.read_text()

    def text(self, flags, command="bench"):
        return self.finish(self.spawn(flags, command))

    def json(self, flags, command="bench", status=0):
        return json.loads(self.finish(self.spawn(f"{flags} --json", command), status))

    def refusal(self, flags, command="bench"):
        process = self.spawn(flags, command)
        assert self.finish(process, 1) == ""
        return process.err.read_text()

    def brokers(self):
        """The ids of the processes whose working directory is in the temporary directory."""

        def works_there(path):
            try:
                return os.readlink(path).startswith(str(self.temporary))
            except OSError:
                return False

        return [int(p.parent.name) for p in Path("/proc").glob("[0-9]*/cwd") if works_there(p)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


def damage(result):
    return [result["lost"], result["duplicated"], result["reordered"]]


def notes(result):
    return {note["code"] for note in result["notes"]}


def errors(result):
    return {error["name"] for error in result["errors"]}
