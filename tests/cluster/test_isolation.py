"""One stuck partition, disk, group or pipe holds up nothing else, and /ready tells the truth."""

import contextlib
import fcntl
import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

import wire
from admin import Admin, active_controller, await_replicas, leading, place
from cluster import Cluster, eventually, free_ports, penstock
from members import RETRIABLE, Classic, at_coordinator
from monitoring import Scrape, get, give_each_http, with_http
from raw_client import MIB, RawClient, by_partition, fetch_request, new_topic
from txn_producer import TxnProducer
from wire import batch

# Nothing times out by itself, so a test that has to wait for a stuck part fails.
NO_TIMEOUTS = {"broker.session.timeout.ms": 600_000, "replica.lag.time.max.ms": 600_000}
PROTOCOLS = "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT"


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


def test_a_consumer_goes_on_with_its_other_partitions_however_often_it_asks_for_a_stuck_one(
    start_cluster,
):
    cluster = start_cluster(1, settings={"log.io.timeout.ms": 30_000})
    node = cluster.brokers[1]
    topic = RawClient(node).create(2, {"segment.bytes": MIB})
    for partition in 0, 0, 1, 1:
        RawClient(node).append(topic, batch([bytes(MIB * 2 // 3)]), partition)
    make_first_segment_hang(cluster, node, topic)
    client = RawClient(node)
    eventually(lambda: not client.read(topic, 2, 1).error_code, "the logs are open")

    for _ in range(10):  # More often than the directory has threads.
        request = fetch_request(topic, {0: 0, 1: 0}, max_wait_ms=30_000)
        stuck, healthy = by_partition(client.request("Fetch", **request)).values()
        assert not stuck.records and healthy.records
    assert client.append(topic, batch([bytes(MIB * 2 // 3)]), 1) == 2


def test_many_readers_of_a_stuck_segment_leave_threads_for_the_other_partitions(start_cluster):
    cluster = start_cluster(1, settings={"log.io.timeout.ms": 600_000, "num.shards": 1})
    node, large = cluster.brokers[1], batch([bytes(MIB * 2 // 3)])
    topic = RawClient(node).create(2, {"segment.bytes": MIB})
    for partition in 0, 0, 1:
        RawClient(node).append(topic, large, partition)
    make_first_segment_hang(cluster, node, topic)
    client, readers = RawClient(node), [RawClient(node) for _ in range(40)]
    for partition in 0, 1:
        eventually(lambda it=partition: not client.read(topic, 1, it).error_code, "it is open")

    for reader in readers:
        reader.send_request("Fetch", **fetch_request(topic, {0: 0}, max_wait_ms=30_000))
    assert [client.append(topic, large, 1) for _ in range(3)] == [1, 2, 3]


def test_a_log_that_never_opens_refuses_its_producers(start_cluster):
    cluster = start_cluster(1, settings={"log.io.timeout.ms": 2000})
    node = cluster.brokers[1]
    topic = RawClient(node).create(2)
    RawClient(node).append(topic, batch([b"first"]))
    node.stop()
    epochs = node.segments(topic.name)[0].with_name("leader-epoch-checkpoint")
    epochs.unlink()
    os.mkfifo(epochs)
    cluster.start(node)
    client = RawClient(node)
    eventually(lambda: not client.try_append(topic, batch([b"x"]), 1).error_code, "one is open")
    assert client.refusal(topic, batch([b"second"])) == wire.KAFKA_STORAGE_ERROR


def move_once_emptied(cluster, topic, end):
    """Deletes the topic's records, moves it from nodes 1 and 2 to 3 and 4, and connects to 3."""
    admin, moved = Admin(cluster.brokers[1]), Admin(cluster.brokers[3])
    below = [{"name": topic.name, "partitions": [{"partition_index": 0, "offset": end}]}]
    admin.request("DeleteRecords", topics=below, timeout_ms=30_000)
    eventually(lambda: not cluster.brokers[1].log_bytes(topic.name), "the records are deleted")
    assert admin.try_reassign(topic, [3, 4]) == wire.NONE
    moved.await_state(topic, leader=3, isr=[3, 4])
    return moved


def test_an_idle_transactional_producer_needs_one_retry_too(start_cluster):
    cluster = start_cluster(4, dedicated_controller=True, settings=NO_TIMEOUTS)
    topic, asker = place(cluster, [1, 2]), Admin(cluster.brokers[1])

    def coordinator():
        found = asker.request("FindCoordinator", key_type=1, coordinator_keys=["idle"])
        return cluster.brokers.get(found.coordinators[0].node_id)

    def write(leader, request):
        [topic] = leader.request("Produce", dict(producer.versions)["Produce"], **request).responses
        return topic.partition_responses[0].error_code

    producer = TxnProducer(eventually(coordinator, "there is a coordinator"), "idle")
    producer.add(topic)
    first = producer.next_produce(topic, b"first")
    eventually(lambda: write(asker, first) == wire.NONE, "the first batch is written")
    producer.finish(True)
    moved = move_once_emptied(cluster, topic, 2)

    producer.add(topic)
    second = producer.next_produce(topic, b"later")
    assert [write(moved, second) for _ in range(2)] == [wire.NOT_LEADER_OR_FOLLOWER, wire.NONE]


def test_an_idle_producer_needs_one_retry_after_its_emptied_partition_has_moved(start_cluster):
    cluster = start_cluster(4, dedicated_controller=True, settings=NO_TIMEOUTS)
    topic = place(cluster, [1, 2])
    admin = leading(cluster.brokers[1], topic)
    producer = wire.Connection(cluster.brokers[1]).new_producer_id()
    admin.append(topic, batch([b"first"], producer, 0, 0))
    moved = move_once_emptied(cluster, topic, 1)

    second, third = (batch([b"later"], producer, 0, sequence) for sequence in (1, 2))
    assert [moved.refusal(topic, it) for it in (second, third)] == [wire.NOT_LEADER_OR_FOLLOWER] * 2
    assert [moved.append(topic, it) for it in (second, third)] == [1, 2]


def test_a_flood_of_producer_ids_closes_only_its_own_topic_to_new_producers(start_node):
    node = start_node({"num.shards": 1, "producer.state.max.entries.per.shard": 100})
    client = RawClient(node)
    flooded, other = client.create(), client.create()
    client.append(other, batch([b"x"], 1000, 0, 0))
    results = [client.try_append(flooded, batch([b"x"], producer, 0, 0)) for producer in range(200)]
    assert [it.error_code for it in results] == [0] * 99 + [wire.THROTTLING_QUOTA_EXCEEDED] * 101
    assert "producer.state.max.entries.per.shard" in results[-1].error_message
    assert client.append(flooded, batch([b"x"], 0, 0, 0)) == 0, "a retry is still recognised"
    assert client.append(flooded, batch([b"x"], 0, 0, 1)) == 99
    assert client.append(other, batch([b"x"], 1001, 0, 0)) == 1


def test_the_status_check_names_a_follower_that_cannot_log_in(start_cluster):
    def give_each_its_own_password(cluster):
        module = "org.apache.kafka.common.security.plain.PlainLoginModule required"
        for node, port in zip(cluster.brokers.values(), free_ports(2), strict=True):
            users = f'username="n" password="p{node.id}" user_n="p{node.id}"'
            listeners = f"PLAINTEXT://{node.host}:{node.port},SASL_PLAINTEXT://{node.host}:{port}"
            node.configure(
                {
                    "listeners": listeners,
                    "inter.broker.listener.name": "SASL_PLAINTEXT",
                    "listener.security.protocol.map": PROTOCOLS,
                    "sasl.enabled.mechanisms": "PLAIN",
                    "sasl.jaas.config": f"{module} {users};",
                }
            )

    def failed_check():
        checked = penstock("cluster", "status", "--check", "-b", cluster.bootstrap)
        return checked.returncode == 1 and checked.stdout

    cluster = start_cluster(2, True, NO_TIMEOUTS, give_each_its_own_password)
    place(cluster, [1, 2], {"min.insync.replicas": 2})
    assert "cannot fetch from node 1" in eventually(failed_check, "the check fails")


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


@contextlib.contextmanager
def frozen(mount):
    subprocess.run(["fsfreeze", "--freeze", mount], check=True)
    try:
        yield
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", mount], check=True)


def test_a_leader_whose_write_hangs_is_replaced_and_returns_by_itself(freezable, start_cluster):
    def store_on_it(cluster):
        node = cluster.brokers[1]
        node.configure({"metadata.log.dir": node.data, "log.dirs": freezable / "logs"})
        node.format(cluster.id, "--ignore-formatted")

    cluster = start_cluster(dedicated_controller=True, settings=NO_TIMEOUTS, prepare=store_on_it)
    topic, large = place(cluster, [1, 2, 3]), batch([bytes(MIB // 2)])
    producer, watcher = leading(cluster.brokers[1], topic), Admin(cluster.brokers[2])
    producer.append(topic, large)
    with frozen(freezable):
        hung = wire.Connection(cluster.brokers[1])
        sent = hung.send_produce(topic.name, large, timeout_ms=600_000)
        watcher.await_state(topic, leader=2, isr=[2, 3])
        assert hung.produced(sent).error == wire.KAFKA_STORAGE_ERROR
        assert leading(cluster.brokers[2], topic).append(topic, batch([b"meanwhile"])) == 1
    watcher.await_state(topic, isr=[1, 2, 3])
    assert cluster.logged("log directory", "hangs", "10000 ms")


def test_a_hung_directory_gives_up_its_idle_partitions_too_and_the_other_goes_on(
    freezable, start_cluster
):
    def add_it(cluster):
        give_each_http(cluster)
        node = cluster.brokers[1]
        node.configure({"metadata.log.dir": node.data, "log.dirs": f"{sick_dir},{node.data}"})
        node.format(cluster.id, "--ignore-formatted")

    def status():
        return json.loads(penstock("cluster", "status", "--json", "-b", cluster.bootstrap).stdout)

    sick_dir, settings = freezable / "logs", NO_TIMEOUTS | {"log.io.timeout.ms": 3000}
    cluster = start_cluster(dedicated_controller=True, settings=settings, prepare=add_it)
    node, watcher = cluster.brokers[1], Admin(cluster.brokers[2])
    # Replicas go to the two directories in turn.
    written, healthy, idle, _, at_minimum = (
        place(cluster, on, {"min.insync.replicas": 2}) for on in [[1, 2, 3]] * 4 + [[1, 2]]
    )
    for topic in written, healthy, idle, at_minimum:
        leading(node, topic).append(topic, batch([b"before"]))
    producer = Admin(node)
    with frozen(freezable):
        assert producer.refusal(written, batch([b"small"])) == wire.KAFKA_STORAGE_ERROR
        for topic in written, idle:
            watcher.await_state(topic, leader=2, isr=[2, 3])
        watcher.await_state(at_minimum, leader=2)
        added = place(cluster, [1, 2, 3])
        assert leading(node, added).append(added, batch([b"placed on the other"])) == 0
        assert producer.append(healthy, batch([b"meanwhile"])) == 1
        assert watcher.state(idle).isr_nodes == [2, 3]
        assert Scrape(node)("log_dir_hung", dir=str(sick_dir)) == 1
        assert f"{sick_dir} hangs" in get(node, "/ready").text
        assert status()["brokers"][0]["offline_dirs"] == [str(sick_dir)]
    for topic in written, idle:
        watcher.await_state(topic, isr=[1, 2, 3])
    eventually(lambda: status()["healthy"], "the cluster is healthy")


def test_an_active_controller_whose_disk_hangs_is_replaced_and_its_broker_keeps_up(
    freezable, start_cluster
):
    def store_metadata_on_it(cluster):
        cluster.brokers[3].configure({"metadata.log.dir": freezable / "metadata"})
        cluster.brokers[3].format(cluster.id, "--ignore-formatted")

    def is_active():
        active = active_controller(cluster, via=node)
        if active is not node:
            active.stop()
            cluster.start(active)
        return active is node

    cluster = start_cluster(prepare=store_metadata_on_it)
    node = cluster.brokers[3]
    eventually(is_active, "node 3 is the active controller")
    with frozen(freezable):
        # The request's outcome is unknown, since its controller is replaced.
        Admin(node).try_create(new_topic("first", 1, 3), timeout_ms=30_000)
        eventually(lambda: active_controller(cluster, via=node) is not node, "it has handed over")
        topic = place(cluster, [3, 1, 2])
        assert leading(node, topic).append(topic, batch([b"served"])) == 0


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
