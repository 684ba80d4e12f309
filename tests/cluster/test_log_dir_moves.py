"""Replicas move between a node's log directories: by AlterReplicaLogDirs, and by the commands."""

import shutil

import pytest

import wire
from admin import Admin, await_replicas, leading, place
from clients import numbered, values, write
from cluster import Cluster, eventually
from commands import Commands
from raw_client import BROKER_RESOURCE, every_version, unknown_topic
from steady_load import Load

RATE = "replica.alter.log.dirs.io.max.bytes.per.second"
BULK = numbered(16, width=500_000)


def add_disk(cluster, node, name):
    path = node.data.with_name(f"{name}-{node.id}")
    node.configure({"log.dirs": f"{node.settings['log.dirs']},{path}"})
    node.format(cluster.id, "--ignore-formatted")
    return path


@pytest.fixture(scope="module")
def two_disks(tmp_path_factory):
    """Two brokers, of which the first has two log directories."""
    cluster = Cluster(tmp_path_factory.mktemp("disks"), 2, True, {"num.shards": 2})
    add_disk(cluster, cluster.brokers[1], "more")
    with cluster:
        yield cluster


def alter(admin, topic, path, version=None):
    dirs = [{"path": str(path), "topics": [{"name": topic.name, "partitions": [0]}]}]
    [result] = admin.request("AlterReplicaLogDirs", version, dirs=dirs).results
    return result.partitions[0].error_code


def copies(admin, topic):
    """The replica and its future replica, by the path of their log directories."""
    asked = [{"topic": topic.name, "partitions": [0]}]
    dirs = admin.request("DescribeLogDirs", topics=asked).results
    return {one.log_dir: each.partitions[0] for one in dirs for each in one.topics}


def home_and_other(cluster, topic):
    """The log directory of broker 1 that has the replica, and the one that does not."""
    node = cluster.brokers[1]
    [home] = eventually(lambda: copies(Admin(node), topic), "the replica is open")
    [other] = set(node.settings["log.dirs"].split(",")) - {home}
    return home, other


def await_move(cluster, topic, path):
    root, admin = cluster.brokers[1].data.parent, Admin(cluster.brokers[1])
    eventually(lambda: list(copies(admin, topic)) == [path], f"the replica is in {path} alone")
    eventually(lambda: len(list(root.glob(f"*-1/{topic.name}-0*"))) == 1, "no copy is left")


@every_version("AlterReplicaLogDirs")
@pytest.mark.parametrize("replicas", [[1, 2], [2, 1]], ids=["leader", "follower"])
def test_a_replica_moves_back_and_forth_under_load(two_disks, version, replicas):
    topic, admin = place(two_disks, replicas, {"segment.bytes": 8000}), Admin(two_disks.brokers[1])
    home, other = home_and_other(two_disks, topic)
    with Load(two_disks, topic) as load:
        for path in other, home:
            load.await_progress()
            assert alter(admin, topic, path, version) == wire.NONE
            await_move(two_disks, topic, path)
        load.check()
    assert admin.state(topic).leader_epoch == 0


def test_a_bad_move_is_refused_and_a_directory_can_be_chosen_in_advance(two_disks):
    topic, admin = place(two_disks, [1]), Admin(two_disks.brokers[1])
    home, other = home_and_other(two_disks, topic)
    assert alter(admin, topic, "/nowhere") == wire.LOG_DIR_NOT_FOUND
    assert alter(admin, unknown_topic(), other) == wire.UNKNOWN_TOPIC_OR_PARTITION
    assert admin.change("1", {"cordoned.log.dirs": other}, BROKER_RESOURCE) == wire.NONE
    assert alter(admin, topic, other) == wire.INVALID_REPLICA_ASSIGNMENT
    described = admin.request("DescribeLogDirs", topics=[]).results
    assert {it.log_dir: it.is_cordoned for it in described} == {str(home): False, str(other): True}
    assert {home_and_other(two_disks, place(two_disks, [1]))[0] for _ in range(3)} == {home}
    assert admin.change("1", {"cordoned.log.dirs": None}, BROKER_RESOURCE) == wire.NONE

    coming = place(two_disks, [2])
    assert alter(admin, coming, home) == wire.REPLICA_NOT_AVAILABLE
    assert admin.try_reassign(coming, [1]) == wire.NONE
    await_move(two_disks, coming, home)


def test_a_throttled_move_shows_its_lag_can_be_cancelled_and_resumes_after_a_crash(two_disks):
    topic, node = place(two_disks, [1]), two_disks.brokers[1]
    write(two_disks, topic.name, BULK)
    (home, other), admin = home_and_other(two_disks, topic), Admin(node)
    assert admin.change("1", {RATE: 1000}, BROKER_RESOURCE) == wire.NONE

    def start_move():
        assert alter(admin, topic, other) == wire.NONE
        record = f"*-1/{topic.name}-0.*-future/penstock.future"
        eventually(lambda: list(node.data.parent.glob(record)), "the move is recorded")

    start_move()
    current, future = (copies(admin, topic)[path] for path in (home, other))
    assert (current.is_future_key, future.is_future_key) == (False, True)
    assert future.partition_size < current.partition_size / 2 and future.offset_lag > 8
    assert alter(admin, topic, home) == wire.NONE
    await_move(two_disks, topic, home)

    start_move()
    node.kill()
    two_disks.start(node)
    admin = leading(node, topic)
    assert copies(admin, topic)[other].is_future_key
    assert admin.change("1", {RATE: None}, BROKER_RESOURCE) == wire.NONE
    await_move(two_disks, topic, other)
    assert values(two_disks, topic.name) == BULK


def test_a_new_disk_fills_and_an_old_one_is_retired(start_cluster):
    cluster = start_cluster(3, settings={"num.shards": 1})
    cli, node, busy = Commands(cluster), cluster.brokers[1], place(cluster, [1, 2])
    heavy = [place(cluster, [1]) for _ in range(4)]
    for topic in heavy:
        write(cluster, topic.name, BULK)

    def held(path):
        return {one.name for one in path.glob("*-0")}

    with Load(cluster, busy) as load:
        node.stop()
        new = add_disk(cluster, node, "new")
        cluster.start(node)
        Admin(node).await_state(busy, isr=[1, 2])
        for topic in heavy:
            leading(node, topic)
        cli.raw("cluster", "rebalance", "--log-dirs", "-y")
        assert len(held(new) - {f"{busy.name}-0"}) == 2
        assert cli.json("cluster", "rebalance", "--log-dirs")["moves"] == []

        drain = ["cluster", "drain", 1, "--log-dir", node.data, "-y"]
        with cli.started(*drain, "--throttle", "1KB/s"):
            eventually(lambda: cli.json("cluster", "status")["log_dir_moves"], "the moves start")
        assert ["Cordoned", str(node.data), "on", "broker", "1"] in cli.rows("cluster", "status")
        assert len(cli.json(*drain, "--cancel")["cancelled"]) >= 2
        assert cli.json("cluster", "status")["log_dir_moves"] == []
        cli.raw(*drain)
        place(cluster, [1])
        assert held(node.data) == set()
        assert "no other log directory" in cli.refusal("cluster", "drain", 1, "--log-dir", new)
        assert "has no log directory /x" in cli.refusal("cluster", "drain", 1, "--log-dir", "/x")

        node.stop()
        node.configure({"log.dirs": new})
        shutil.move(node.data / "metadata", new)
        shutil.rmtree(node.data)
        node.data = new
        cluster.start(node)
        load.check()
    await_replicas(cluster, busy, [1, 2])
    assert cluster.logged("broker 1 registers", "after a clean shutdown")
    eventually(lambda: cli.json("cluster", "status")["healthy"], "the node votes again")
    assert all(values(cluster, topic.name) == BULK for topic in heavy)
    cli.raw("cluster", "uncordon", 1)
    assert not cluster.logged("ERROR")
