"""Runs the operating commands of the real binary: in a pipe, or on a terminal."""

import contextlib
import json
import os
import pty
import subprocess

from cluster import PENSTOCK


class Commands:
    def __init__(self, cluster):
        self.cluster = cluster

    def line(self, *arguments):
        return [PENSTOCK, *map(str, arguments), "-b", self.cluster.bootstrap]

    def run(self, *arguments, feed=b""):
        return subprocess.run(self.line(*arguments), input=feed, capture_output=True, timeout=100)

    def raw(self, *arguments, feed=b""):
        """The output of a command that must succeed with nothing on standard error."""
        result = self.run(*arguments, feed=feed)
        assert (result.returncode, result.stderr) == (0, b""), result
        return result.stdout

    def rows(self, *arguments):
        """Splits each line of a command's output into words."""
        return [line.split() for line in self.raw(*arguments).decode().splitlines()]

    def json(self, *arguments):
        return json.loads(self.raw(*arguments, "--json"))

    def records(self, topic, *flags):
        lines = self.raw("consume", topic, "--json", *flags).splitlines()
        return [json.loads(line) for line in lines]

    def refusal(self, *arguments, feed=b""):
        """The error message of a command that must fail."""
        result = self.run(*arguments, feed=feed)
        assert result.returncode == 1 and result.stderr.startswith(b"error: "), result
        return result.stderr.decode()

    @contextlib.contextmanager
    def started(self, *arguments, **streams):
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | streams
        with subprocess.Popen(self.line(*arguments), **streams) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextlib.contextmanager
    def on_terminal(self, *arguments):
        ours, theirs = pty.openpty()
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        with (
            open(ours, "r+b", buffering=0) as screen,
            self.started(*arguments, **streams, env=os.environ | {"TERM": "xterm"}) as process,
        ):
            os.close(theirs)
            yield Terminal(process, screen)

    def answering(self, answer, *arguments):
        """Answers a command's prompt. Returns the exit status and the text before the prompt."""
        with self.on_terminal(*arguments) as terminal:
            shown = terminal.until("[y/N]")
            terminal.screen.write(answer.encode() + b"\n")
            return terminal.finish(), shown


class Terminal:
    def __init__(self, process, screen):
        self.process, self.screen, self.shown = process, screen, ""

    def read(self):
        """Returns False once the command has closed its terminal."""
        try:
            self.shown += self.screen.read(4096).decode()
        except OSError:
            return False
        return True

    def until(self, text):
        while text not in self.shown:
            assert self.read(), f"{text!r} is not in {self.shown!r}"
        return self.shown

    def finish(self):
        while self.read():
            pass
        return self.process.wait()


def placement(cluster, topic):
    """Each partition's leader, replicas and ISR, as librdkafka sees them."""
    partitions = cluster.admin().list_topics(timeout=10).topics[topic].partitions
    return [partitions[index] for index in sorted(partitions)]
