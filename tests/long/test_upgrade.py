"""Release 0.1.0 and this one share a cluster until its feature level is raised."""

import contextlib
import subprocess
import sys
import threading

import pytest
from confluent_kafka import Producer

import wire
from admin import Admin, place
from clients import numbered, values, write
from cluster import REPOSITORY, START, SUPPORT, eventually
from commands import Commands
from wire import batch

FIRST_RELEASE = "405cf52"
PARTITIONS = 3
# A test's time includes the build of the release, which may wait for other builds.
pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def released():
    """The command that starts release 0.1.0."""
    binary = subprocess.check_output(
        [REPOSITORY / "scripts/build-released", FIRST_RELEASE], text=True
    )
    return [binary.strip(), "start"]


def running(command, *ids):
    def prepare(cluster):
        for i in ids:
            cluster.nodes[i].command = command

    return prepare


def switch(cluster, node, command):
    node.stop()
    assert node.process.returncode == 0, node.log()
    node.command = command
    cluster.start(node)


def levels(cli):
    """The cluster's level, and the highest that each running node reads."""
    features = cli.json("cluster", "features")
    up = (node for node in features["nodes"] if node["state"] == "up")
    return features["level"], {node["id"]: node["max_level"] for node in up}


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def refusal_to_start(node, command):
    """The error of a node that must exit, and leave its files as they were."""
    before, node.command = contents(node.data), command
    node.start()
    assert node.process.wait(60) == 1
    assert contents(node.data) == before
    return node.log().split("error: ")[-1]


@contextlib.contextmanager
def feeding(cluster, topic):
    """Writes under acks=all throughout. Yields the values so far, which all end up acknowledged."""
    producer = Producer(cluster.client(enable_idempotence=True, reconnect_backoff_max_ms=200))
    sent, errors, done = [], [], threading.Event()

    def feed():
        while not done.wait(0.02):
            [value] = numbered(1, len(sent))
            producer.produce(topic, value, value, on_delivery=lambda e, _: e and errors.append(e))
            sent.append(value)
            producer.poll(0)

    feeder = threading.Thread(target=feed)
    feeder.start()
    try:
        yield sent
    finally:
        done.set()
        feeder.join()
    assert (producer.flush(60), errors) == (0, [])


@contextlib.contextmanager
def copying(cluster, source, sink, log):
    """A group of two, whose members copy in transactions."""
    script = [sys.executable, SUPPORT / "copying_worker.py"]
    with log.open("ab") as output:
        commands = ([*script, cluster.bootstrap, source, sink, f"{source}-{n}"] for n in range(2))
        workers = [subprocess.Popen(one, stdout=output, stderr=output) for one in commands]
    try:
        yield
        assert [worker.poll() for worker in workers] == [None, None]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def test_a_cluster_rolls_forward_and_back_under_load_and_raises_its_level(
    start_cluster, released, tmp_path
):
    settings = {"group.min.session.timeout.ms": 1000, "min.insync.replicas": 2}
    # Each release then reads the other's snapshots too.
    settings["metadata.log.max.record.bytes.between.snapshots"] = 2000
    cluster = start_cluster(settings=settings, prepare=running(released, 1, 2, 3))
    cli, (first, second, third) = Commands(cluster), cluster.brokers.values()
    source, sink = (cluster.create(PARTITIONS, 3) for _ in range(2))

    def copies():
        return values(cluster, sink, PARTITIONS, isolation_level="read_committed")

    def is_whole(node):
        topics = Admin(node).request("Metadata", topics=None).topics
        return all(len(p.isr_nodes) == 3 for topic in topics for p in topic.partitions)

    def settle():
        for node in cluster.brokers.values():
            eventually(lambda node=node: is_whole(node), "every replica is in sync")
        latest = b"copy of " + eventually(lambda: sent[-1], "something is sent")
        eventually(lambda: latest in copies(), "the workers keep up", 120)

    def roll(node, command):
        switch(cluster, node, command)
        settle()

    with copying(cluster, source, sink, tmp_path / "workers"):
        with feeding(cluster, source) as sent:
            settle()
            assert "0.1.0" in cli.refusal("cluster", "features")
            roll(first, START)
            assert levels(cli) == (1, {1: 2, 2: 1, 3: 1})
            assert "reads only up to level 1" in cli.refusal("cluster", "upgrade", "--yes")
            roll(second, START)
            roll(third, START)
            assert cli.json("cluster", "upgrade", "--dry-run")["to"] == 2

            second.stop()
            assert "node 2 is not running" in cli.refusal("cluster", "upgrade", "--yes")
            second.command = released
            cluster.start(second)
            settle()
            assert levels(cli) == (1, {1: 2, 2: 1, 3: 2})
            assert "node 2" in cli.refusal("cluster", "upgrade", "--yes")
            roll(second, START)

            assert "--yes" in cli.refusal("cluster", "upgrade")
            assert cli.json("cluster", "upgrade", "-y") == {"from": 1, "to": 2, "dry_run": False}
            assert levels(cli) == (2, {1: 2, 2: 2, 3: 2})
            settle()
            third.stop()
            assert "only a newer Penstock can read" in refusal_to_start(third, released)
            third.command = START
            cluster.start(third)
        settle()
        expected = [b"copy of " + value for value in sent]
        eventually(lambda: set(copies()) >= set(expected), "every input has been copied", 120)
        assert sorted(copies()) == expected
    assert sorted(values(cluster, source, PARTITIONS)) == sent
    assert not cluster.logged("cannot read what node")


def test_a_cluster_bootstrapped_with_an_old_voter_starts_at_its_level(start_cluster, released):
    # The old voter's election timeout is so long that a new node bootstraps the cluster.
    def prepare(cluster):
        running(released, 3)(cluster)
        cluster.nodes[3].configure({"controller.quorum.election.timeout.ms": 60_000})

    cluster = start_cluster(prepare=prepare)
    topic = cluster.create(on=[3, 1, 2])
    write(cluster, topic, [b"mixed"])
    assert levels(Commands(cluster)) == (1, {1: 2, 2: 2, 3: 1})


def test_the_level_waits_for_a_dedicated_controller_and_then_bars_old_brokers(
    start_cluster, released
):
    def prepare(cluster):
        running(released, 100)(cluster)
        cluster.nodes[100].configure({"min.insync.replicas": None})

    cluster = start_cluster(
        2, dedicated_controller=True, settings={"min.insync.replicas": 2}, prepare=prepare
    )
    cli, (first, second) = Commands(cluster), cluster.brokers.values()
    topic, admin = place(cluster, [1, 2]), Admin(first)
    assert levels(cli) == (1, {1: 2, 2: 2, 100: 1})
    assert "node 100, the active controller" in cli.refusal("cluster", "upgrade", "--yes")
    # At level 1 only the controller's file counts, and the brokers say so.
    admin.await_setting(topic.name, "min.insync.replicas", 1)

    switch(cluster, cluster.nodes[100], START)
    eventually(
        lambda: cli.run("cluster", "upgrade", "--yes").returncode == 0, "the level is raised"
    )
    assert ["Feature", "level", "2"] in cli.rows("cluster", "features")
    admin.await_setting(topic.name, "min.insync.replicas", 2)
    second.stop()
    admin.await_state(topic, isr=[1])
    assert admin.refusal(topic, batch([b"too few"])) == wire.NOT_ENOUGH_REPLICAS
    assert "their releases are too far apart" in refusal_to_start(second, released)
