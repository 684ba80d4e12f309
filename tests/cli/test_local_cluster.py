"""`penstock start --nodes`: a whole cluster from one command."""

import contextlib
import os
import pty
import random
import re
import shlex
import shutil
import signal
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import wire
from admin import Admin, leading
from cluster import PENSTOCK, eventually
from commands import Terminal
from monitoring import request
from raw_client import BROKER_RESOURCE, Topic, new_topic
from wire import batch


def free_run(count):
    """The first of `count` free ports in a row, below those that the kernel hands out."""
    for first in random.sample(range(10_000, 30_000), 100):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise AssertionError("no free ports")


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Workspace:
    """An empty working directory, free ports, and the commands run there."""

    def __init__(self, root):
        self.cwd, self.data = root, root / "penstock-data"
        self.port, self.processes = free_run(12), []

    def spawn(self, *arguments, env=None, hangup="default"):
        self.log = self.cwd / f"output-{len(self.processes)}"
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                ["env", f"--{hangup}-signal=HUP", PENSTOCK, "start", *arguments],
                cwd=self.cwd,
                env={"PATH": os.environ["PATH"], **(env or {})},
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self.processes.append(self.process)

    @property
    def output(self):
        return self.log.read_text()

    def flags(self, nodes):
        return "--nodes", str(nodes), "--port", str(self.port)

    def alone(self):
        return "--override", f"listeners=PLAINTEXT://127.0.0.1:{self.port}"

    def run(self, *arguments, **options):
        self.spawn(*arguments, **options)
        eventually(
            lambda: self.process.poll() is not None or "Try" in self.output, "the cluster is ready"
        )
        assert self.process.poll() is None, self.output

    def start(self, nodes, *arguments):
        """Starts a local cluster, and returns its nodes' process ids."""
        self.run(*self.flags(nodes), *arguments)
        return [int(pid) for pid in re.findall(r"Node \d+ +pid (\d+)", self.output)]

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.output

    def refusal(self, *arguments, **options):
        self.spawn(*arguments, **options)
        assert self.process.wait(60) == 1, self.output
        [message] = re.split(r"^error: ", self.output, flags=re.MULTILINE)[1:]
        return message

    def node(self, i):
        return SimpleNamespace(id=i, host="127.0.0.1", port=self.port + i - 1)

    def create(self, on):
        result = Admin(self.node(1)).try_create(new_topic("kept", -1, -1, on=[on]))
        assert result.error_code == wire.NONE
        topic = Topic(result.name, result.topic_id)
        leading(self.node(on[0]), topic).append(topic, batch([b"a"]))
        return topic


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(tmp_path)
    yield workspace
    for process in workspace.processes:
        process.kill()
        process.wait()


def test_three_nodes_start_and_the_command_that_they_suggest_works(workspace):
    pids = workspace.start(3, "--override", "num.partitions=2")
    assert len(pids) == 3 and all(map(is_alive, pids))
    assert ",".join(f"127.0.0.1:{workspace.port + i}" for i in range(3)) in workspace.output
    [command] = re.findall(r"^  Try +(.*)", workspace.output, re.MULTILINE)
    tried = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=60)
    assert tried.stdout == "hello\n", tried.stderr
    for i in 1, 2, 3:
        assert f"\n[node {i}] " in f"\n{workspace.output}"
        admin = Admin(workspace.node(i))
        assert [len(p.replica_nodes) for p in admin.describe("greetings").partitions] == [3, 3]
        settings = admin.configs(str(i), BROKER_RESOURCE)
        assert settings["min.insync.replicas"].value == settings["num.partitions"].value == "2"


@pytest.mark.parametrize("nodes, voters, copies", [(1, 1, 1), (2, 2, 2), (6, 5, 3)])
def test_voters_and_replicas_follow_the_number_of_nodes(workspace, nodes, voters, copies):
    assert len(workspace.start(nodes)) == nodes
    admin = Admin(workspace.node(nodes))
    assert len(admin.quorum().current_voters) == voters
    assert admin.try_create(new_topic("t", -1, -1)).replication_factor == copies
    assert admin.configs("t")["min.insync.replicas"].value == ("2" if nodes >= 3 else "1")
    workspace.stop()


def test_the_data_is_used_again_on_other_ports_and_with_one_node_wiped(workspace):
    workspace.start(3)
    topic, cluster_id = (
        workspace.create([1, 2, 3]),
        Admin(workspace.node(1)).request("Metadata").cluster_id,
    )
    workspace.stop()
    shutil.rmtree(workspace.data / "node-3")
    workspace.port = free_run(9)
    workspace.start(3)
    admin = Admin(workspace.node(3))
    assert admin.request("Metadata").cluster_id == cluster_id
    leader = admin.await_state(topic, isr=[1, 2, 3]).leader_id
    assert leading(workspace.node(leader), topic).values(topic) == [b"a"]


def test_a_killed_node_leaves_the_rest_running_and_the_printed_command_revives_it(workspace):
    pids = workspace.start(3, "--override", "num.partitions=7")
    topic = workspace.create([2, 1, 3])
    os.kill(pids[1], signal.SIGKILL)
    said = r"node 2 has ended .*the others keep running.*: (.*)\n"
    program, verb, *arguments = shlex.split(
        eventually(lambda: re.search(said, workspace.output), "the loss is reported")[1]
    )
    assert leading(workspace.node(1), topic).append(topic, batch([b"b"])) == 1
    assert (program, verb) == (PENSTOCK, "start")
    workspace.run(*arguments)
    revived = Admin(workspace.node(2))
    revived.await_state(topic, isr=[1, 2, 3])
    assert revived.configs("2", BROKER_RESOURCE)["num.partitions"].value == "7"


@pytest.mark.parametrize(
    "how", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=["sigterm", "ctrl-c", "hangup"]
)
def test_a_signal_stops_every_node_cleanly_even_a_frozen_one(workspace, how):
    pids = workspace.start(3)
    os.kill(pids[2], signal.SIGSTOP)
    os.killpg(workspace.process.pid, how)
    assert workspace.process.wait(60) == 0, workspace.output
    assert not any(map(is_alive, pids))
    assert all(f"node {i} has stopped" in workspace.output for i in (1, 2, 3))


@pytest.mark.parametrize("nodes", [None, 2])
def test_a_hangup_that_was_ignored_stays_ignored(workspace, nodes):
    workspace.run(*(workspace.flags(nodes) if nodes else workspace.alone()), hangup="ignore")
    for pid in workspace.process.pid, *re.findall(r"Node \d+ +pid (\d+)", workspace.output):
        os.kill(int(pid), signal.SIGHUP)
    workspace.stop()
    assert "on SIGTERM" in workspace.output and "SIGHUP" not in workspace.output


def test_a_hangup_stops_a_node_cleanly(workspace):
    workspace.run(*workspace.alone())
    workspace.process.send_signal(signal.SIGHUP)
    assert workspace.process.wait(60) == 0
    assert "stopping on SIGHUP" in workspace.output and "has stopped" in workspace.output


@pytest.mark.parametrize("nodes", [None, 2])
def test_the_stop_is_clean_when_the_terminal_has_closed(workspace, nodes):
    ours, theirs = pty.openpty()
    line = ["setsid", "--ctty", "env", "--default-signal=HUP", PENSTOCK, "start"]
    line += workspace.flags(nodes) if nodes else workspace.alone()
    process = subprocess.Popen(line, cwd=workspace.cwd, stdin=theirs, stdout=theirs, stderr=theirs)
    workspace.processes.append(process)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as screen:
        Terminal(process, screen).until("Try")
    assert process.wait(60) == 0


def test_no_node_outlives_a_killed_parent(workspace):
    pids = workspace.start(3)
    workspace.process.kill()
    eventually(lambda: not any(map(is_alive, pids)), "every node is gone")


def test_a_node_that_cannot_start_stops_the_others_with_its_message(workspace):
    with socket.create_server(("127.0.0.1", workspace.port + 1)):
        message = workspace.refusal(*workspace.flags(3))
    assert message.startswith("node 2 did not start") and str(workspace.port + 1) in message
    assert "--port" in message
    workspace.start(3)


def test_a_clusters_directory_is_refused_to_anything_else_with_what_to_do(workspace):
    workspace.start(2)
    running = workspace.process
    assert "locked by a running node" in workspace.refusal(*workspace.flags(2))
    running.terminate()
    assert running.wait(60) == 0
    for nodes in 1, 3:
        assert "made with --nodes 2" in workspace.refusal(*workspace.flags(nodes))
    assert "penstock start --nodes 2" in workspace.refusal(*workspace.alone())
    assert "belongs to cluster" in workspace.refusal(
        *workspace.flags(2), env={"CLUSTER_ID": "another"}
    )


def test_a_directory_with_a_single_nodes_data_or_other_files_is_left_untouched(workspace):
    workspace.run(*workspace.alone())
    workspace.stop()
    before = sorted(workspace.data.iterdir())
    assert "single node's data" in workspace.refusal(*workspace.flags(3))
    assert sorted(workspace.data.iterdir()) == before
    shutil.rmtree(workspace.data)
    workspace.data.mkdir()
    (workspace.data / "notes.txt").touch()
    assert "notes.txt" in workspace.refusal(*workspace.flags(3))


def test_arguments_that_do_not_fit_are_refused_before_anything_is_written(workspace):
    three = workspace.flags(3)
    for arguments, words in [
        ((*three, "server.properties"), "cannot be used with"),
        (workspace.flags(0), "--nodes"),
        (("--port", str(workspace.port)), "required"),
        (("--nodes", "3", "--port", "65531"), "lower --port"),
        ((*three, "--override", "node.id=4"), "node.id cannot be set with --nodes"),
        ((*three, "--override", "num.partitions=many"), "num.partitions"),
    ]:
        assert words in workspace.refusal(*arguments)
    assert "KAFKA_LOG_DIRS" in workspace.refusal(*three, env={"KAFKA_LOG_DIRS": "elsewhere"})
    assert not workspace.data.exists()


def test_a_cluster_on_other_ports_serves_its_console_after_them(workspace):
    with socket.create_server(("127.0.0.1", workspace.port + 6)):
        workspace.start(3)
    for node in (1, 2, 3):
        port = workspace.port + 6 + node
        assert f"http://127.0.0.1:{port}" in workspace.output
        assert f'"node_id":{node},' in request(port, "/api/cluster").text
    workspace.stop()


def test_each_node_serves_http_on_a_port_of_its_own(workspace):
    workspace.start(3, "--override", f"http.listener=127.0.0.1:{workspace.port + 8}")
    for node in (1, 2, 3):
        port = workspace.port + 7 + node
        assert f"http://127.0.0.1:{port}" in workspace.output
        assert f'node_id="{node}"' in request(port, "/metrics").text
    workspace.stop()
    assert "needs 3 ports" in workspace.refusal(
        *workspace.flags(3), "--override", "http.listener=:65535"
    )
