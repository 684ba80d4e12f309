"""One stuck partition, disk, group or pipe holds up nothing else, and /ready tells the truth."""

import contextlib
import fcntl
import os
import socket
import subprocess
from pathlib import Path

import pytest

import wire
from admin import Admin, await_replicas, leading, place
from cluster import Cluster, eventually
from members import RETRIABLE, Classic, at_coordinator
from monitoring import Scrape, get, give_each_http, with_http
from raw_client import MIB, RawClient
from wire import batch

# Nothing times out by itself, so a test that has to wait for a stuck part fails.
NO_TIMEOUTS = {"broker.session.timeout.ms": 600_000, "replica.lag.time.max.ms": 600_000}


def make_first_segment_hang(cluster, node, topic):
    """Restarts the node with a named pipe as the index of the topic's first segment."""
    node.stop()
    index = node.segments(topic.name)[0].with_suffix(".index")
    index.unlink()
    os.mkfifo(index)
    cluster.start(node)


def test_a_read_that_hangs_stops_neither_acks_all_nor_another_reassignment(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True, settings=NO_TIMEOUTS | {"num.shards": 1})
    leader = cluster.brokers[1]
    stuck, moved = place(cluster, [1], {"segment.bytes": MIB}), place(cluster, [1])
    for topic in stuck, stuck, stuck, moved:
        leading(leader, topic).append(topic, batch([bytes(MIB * 2 // 3)]))
    make_first_segment_hang(cluster, leader, stuck)
    replicated, admin = place(cluster, [1, 2]), leading(leader, moved)

    assert admin.try_reassign(stuck, [1, 2]) == admin.try_reassign(moved, [1, 2]) == wire.NONE
    await_replicas(cluster, moved, [1, 2])
    assert [admin.append(replicated, batch([b"x"])) for _ in range(3)] == [0, 1, 2]
    assert admin.state(stuck).isr_nodes == [1]


@pytest.fixture
def freezable(tmp_path):
    """The mount point of a small filesystem of its own."""
    image, mount = tmp_path / "image", tmp_path / "mount"
    mount.mkdir()
    script = 'mkfs.ext4 -q "$0" 64M && mount -o loop "$0" "$1" && fsfreeze --version'
    is_usable = not subprocess.run(
        ["sh", "-c", script, image, mount], capture_output=True
    ).returncode
    try:
        if not is_usable:
            pytest.skip("mounting a filesystem needs root and a loop device")
        yield mount
    finally:
        subprocess.run(["umount", "--lazy", mount], capture_output=True)
        image.unlink(missing_ok=True)


def test_a_leader_whose_write_hangs_is_replaced_and_returns_by_itself(freezable, start_cluster):
    def store_on_it(cluster):
        node = cluster.brokers[1]
        node.configure({"metadata.log.dir": node.data, "log.dirs": freezable / "logs"})
        node.format(cluster.id, "--ignore-formatted")

    cluster = start_cluster(dedicated_controller=True, settings=NO_TIMEOUTS, prepare=store_on_it)
    topic, large = place(cluster, [1, 2, 3]), batch([bytes(MIB // 2)])
    producer, watcher = leading(cluster.brokers[1], topic), Admin(cluster.brokers[2])
    producer.append(topic, large)
    subprocess.run(["fsfreeze", "--freeze", freezable], check=True)
    try:
        hung = wire.Connection(cluster.brokers[1])
        sent = hung.send_produce(topic.name, large, timeout_ms=600_000)
        watcher.await_state(topic, leader=2, isr=[2, 3])
        assert hung.produced(sent).error == wire.NOT_LEADER_OR_FOLLOWER
        assert leading(cluster.brokers[2], topic).append(topic, batch([b"meanwhile"])) == 1
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", freezable], check=True)
    watcher.await_state(topic, isr=[1, 2, 3])
    assert cluster.logged("a write to", topic.name, "has taken over 10 s")


def test_a_commit_that_times_out_holds_up_no_other_group(start_cluster):
    settings = {"offsets.topic.num.partitions": 1, "offsets.commit.timeout.ms": 5000}
    cluster = start_cluster(2, dedicated_controller=True, settings=NO_TIMEOUTS | settings)
    unlucky, other = at_coordinator(cluster, "unlucky"), at_coordinator(cluster, "other")
    topic = other.create().name
    eventually(lambda: other.commit(topic, 5) == wire.NONE, "the follower keeps up")
    member = Classic(other).settle_alone()
    [follower] = (node for node in cluster.brokers.values() if node is not other.node)

    follower.freeze()
    assert unlucky.commit(topic, 1) in RETRIABLE
    assert (member.heartbeat(), other.offsets()) == (wire.NONE, {(topic, 0): 5})
    follower.thaw()
    eventually(lambda: unlucky.commit(topic, 2) == wire.NONE, "commits are taken again")
    assert unlucky.offsets() == {(topic, 0): 2}
    assert not cluster.logged("must be loaded again")


def test_a_node_whose_log_nobody_reads_serves_counts_what_it_drops_and_stops(tmp_path):
    cluster = Cluster(tmp_path, settings=with_http(num_shards=1, offsets_topic_num_partitions=1))
    node = cluster.brokers[1]
    unread, pipe = os.pipe()
    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
    os.write(pipe, bytes(3000))
    node.process = subprocess.Popen([*node.command, node.config], stdout=pipe, stderr=pipe)
    try:
        member = Classic(eventually(lambda: at_coordinator(cluster, "noisy"), "the node serves"))
        while not Scrape(node)("log_lines_dropped_total"):
            for _ in range(1000):  # Each rebalance is logged.
                member.settle_alone()
        RawClient(node).check_round_trip()
        node.stop()
        assert node.process.returncode == 0
    finally:
        node.kill()
        os.close(unread), os.close(pipe)


def test_the_backlog_takes_a_burst_of_connections_while_the_node_accepts_none(start_node):
    burst = min(200, int(Path("/proc/sys/net/core/somaxconn").read_text()))
    node = start_node()
    node.freeze()
    with contextlib.ExitStack() as stack:
        for _ in range(burst):
            last = stack.enter_context(socket.create_connection((node.host, node.port), 30))
        assert last.getpeername()[1] == node.port


def test_clients_are_refused_until_there_is_a_quorum(tmp_path):
    cluster = Cluster(tmp_path, 2)
    give_each_http(cluster)
    first, second = cluster.brokers.values()
    first.start()
    try:
        eventually(lambda: "waits for a quorum" in get(first, "/ready").text, "the node waits")
        with pytest.raises(ConnectionRefusedError):
            RawClient(first)
        second.start()
        eventually(lambda: RawClient(first).request("Metadata").brokers, "the node serves")
    finally:
        cluster.__exit__()


def test_a_node_is_ready_once_its_replicas_are_in_sync_or_cannot_be_yet(start_cluster):
    settings = {"leader.replication.throttled.rate": 1000}
    cluster = start_cluster(2, dedicated_controller=True, settings=settings, prepare=give_each_http)
    leader, follower = cluster.brokers.values()
    topic = place(cluster, [1, 2], {"leader.replication.throttled.replicas": "*"})
    follower.stop()
    for _ in range(20):
        leading(leader, topic).append(topic, batch([bytes(MIB // 2)]))
    leader.stop()

    # An ordered start from cold waits for this node, which cannot catch up before the next is up.
    cluster.start(follower)
    eventually(lambda: get(follower, "/ready").status == 200, "the first node is ready")
    cluster.start(leader)
    eventually(lambda: f"{topic.name}-0" in get(follower, "/ready").text, "the replica is named")
    assert (get(follower, "/ready").status, get(follower, "/health").status) == (503, 200)
    assert Admin(leader).change(topic.name, {"leader.replication.throttled.replicas": None}) == 0
    eventually(lambda: get(follower, "/ready").status == 200, "the follower has caught up")
    Admin(follower).await_state(topic, isr=[1, 2])
