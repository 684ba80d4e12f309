"""Who belongs to a cluster and its quorum, and how nodes join, leave and return."""

import shutil
import time
from collections import Counter

import pytest

import wire
from admin import METADATA_LOG, Admin, active_controller, await_replicas, leading, place
from clients import numbered, values, write
from cluster import Cluster, Node, eventually, free_ports, penstock
from raw_client import every_version, fresh_name, new_topic
from wire import batch


@pytest.fixture
def newcomer(tmp_path):
    """Starts one more node, with the cluster's settings but ports and files of its own."""
    nodes = []

    def start(cluster, node_id, cluster_id, votes=False):
        root = tmp_path / "newcomer"
        root.mkdir()
        port, controller_port = free_ports(2)
        node = Node(node_id, root, port)
        shutil.copy(cluster.brokers[1].config, node.config)
        own = {"node.id": node_id, "listeners": f"PLAINTEXT://127.0.0.1:{node.port}"}
        node.configure({"process.roles": "broker", "log.dirs": node.data, **own})
        if votes:
            listeners = f"{own['listeners']},CONTROLLER://127.0.0.1:{controller_port}"
            node.configure({"process.roles": "broker,controller", "listeners": listeners})
        node.format(cluster_id)
        node.start()
        nodes.append(node)
        return node

    yield start
    for node in nodes:
        node.kill()


@every_version("DescribeCluster")
def test_every_node_describes_the_same_cluster(shared_cluster, version):
    expected = {(n.id, n.host, n.port, None) for n in shared_cluster.brokers.values()}
    for node in shared_cluster.brokers.values():
        response = Admin(node).request("DescribeCluster", version)
        assert (response.error_code, response.cluster_id) == (wire.NONE, shared_cluster.id)
        assert {(b.broker_id, b.host, b.port, b.rack) for b in response.brokers} == expected
        assert response.controller_id in shared_cluster.brokers
    if version >= 1:
        refusals = (
            Admin(node).request("DescribeCluster", version, endpoint_type=t) for t in (2, 9)
        )
        assert [refusal.error_code for refusal in refusals] == [
            wire.MISMATCHED_ENDPOINT_TYPE,
            wire.UNSUPPORTED_ENDPOINT_TYPE,
        ]


@every_version("DescribeQuorum")
def test_every_node_describes_the_quorum(shared_cluster, version):
    for node in shared_cluster.brokers.values():
        response = Admin(node).request("DescribeQuorum", version, topics=METADATA_LOG)
        [[quorum]] = (topic.partitions for topic in response.topics)
        assert (response.error_code, quorum.error_code) == (wire.NONE, wire.NONE)
        members = {voter.replica_id: voter for voter in quorum.current_voters}
        assert set(members) == {1, 2, 3} and quorum.observers == []
        assert members[quorum.leader_id].log_end_offset >= quorum.high_watermark > 0
        assert version < 1 or members[quorum.leader_id].last_caught_up_timestamp > 0
        listed = [f"{n.node_id}@{at.host}:{at.port}" for n in response.nodes for at in n.listeners]
        assert version < 2 or ",".join(sorted(listed)) == node.settings["controller.quorum.voters"]
    other = [{**METADATA_LOG[0], "topic_name": "other"}]
    [topic] = Admin(node).request("DescribeQuorum", version, topics=other).topics
    assert topic.partitions[0].error_code == wire.UNKNOWN_TOPIC_OR_PARTITION


def test_any_node_creates_and_deletes_topics(shared_cluster):
    for node in shared_cluster.brokers.values():
        admin = Admin(node)
        assert admin.delete(admin.create().name).error_code == wire.NONE


def test_replicas_and_leaders_spread_evenly(shared_cluster):
    admin, name = Admin(shared_cluster.brokers[1]), fresh_name()
    assert admin.try_create(new_topic(name, 12, 2)).error_code == wire.NONE
    partitions = admin.describe(name).partitions
    assert Counter(p.leader_id for p in partitions) == {1: 4, 2: 4, 3: 4}
    assert Counter(i for p in partitions for i in p.replica_nodes) == {1: 8, 2: 8, 3: 8}


def test_only_a_topic_that_needs_all_of_several_replicas_gets_a_warning(shared_cluster):
    for on, minimum, warned in ([1], 1, False), ([1, 2, 3], 2, False), ([1, 2], 2, True):
        topic = place(shared_cluster, on, {"min.insync.replicas": minimum})
        assert bool(shared_cluster.logged("WARN", topic.name, "one fault")) == warned


def test_a_partitions_replicas_go_to_different_racks(start_cluster):
    racks = {1: "east", 2: "east", 3: "west", 4: "west"}

    def assign_racks(cluster):
        for i, rack in racks.items():
            cluster.brokers[i].configure({"broker.rack": rack})

    admin, name = Admin(start_cluster(4, True, prepare=assign_racks).brokers[1]), fresh_name()
    assert {b.node_id: b.rack for b in admin.request("Metadata").brokers} == racks
    assert {b.broker_id: b.rack for b in admin.request("DescribeCluster").brokers} == racks
    assert admin.try_create(new_topic(name, 8, 2)).error_code == wire.NONE
    partitions = admin.describe(name).partitions
    assert all({racks[i] for i in p.replica_nodes} == {"east", "west"} for p in partitions)
    assert Counter(p.leader_id for p in partitions) == dict.fromkeys(racks, 2)


def test_a_broker_that_has_left_is_listed_as_fenced_until_it_is_unregistered(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True)
    admin, topic = Admin(cluster.brokers[1]), place(cluster, [1])

    def listed(**fields):
        return {
            b.broker_id: b.is_fenced for b in admin.request("DescribeCluster", **fields).brokers
        }

    assert admin.request("UnregisterBroker", broker_id=2).error_code == wire.INVALID_REQUEST
    cluster.brokers[2].kill()
    eventually(lambda: listed(include_fenced_brokers=True) == {1: False, 2: True}, "2 is fenced")
    assert listed() == {1: False}
    assert admin.request("UnregisterBroker", broker_id=2).error_code == wire.NONE
    eventually(lambda: listed(include_fenced_brokers=True) == {1: False}, "2 is forgotten")
    assert (
        admin.request("UnregisterBroker", broker_id=2).error_code == wire.BROKER_ID_NOT_REGISTERED
    )
    assert admin.try_reassign(topic, [1, 2]) == wire.INVALID_REPLICA_ASSIGNMENT
    cluster.start(cluster.brokers[2])
    assert admin.try_reassign(topic, [1, 2]) == wire.NONE


def test_a_node_of_another_cluster_is_turned_away_with_the_reason(shared_cluster, newcomer):
    stranger = newcomer(shared_cluster, 4, "another-cluster")
    assert stranger.process.wait(60) == 1
    message = stranger.log().split("error: ")[-1]
    assert "another-cluster" in message and shared_cluster.id in message
    assert Admin(shared_cluster.brokers[1]).live_brokers() == {1, 2, 3}


def test_a_second_broker_with_the_same_id_is_turned_away_with_the_reason(start_cluster, newcomer):
    cluster = start_cluster(1, dedicated_controller=True)
    topic, holder = place(cluster, [1]), cluster.brokers[1]
    admin = leading(holder, topic)
    before, twin = admin.state(topic), newcomer(cluster, 1, cluster.id)
    assert twin.process.wait(60) == 1
    message = twin.log().split("error: ")[-1]
    assert "node.id 1" in message and str(holder.port) in message
    assert admin.state(topic) == before
    assert admin.append(topic, batch([b"undisturbed"])) == 0


@pytest.mark.parametrize("is_active", [False, True], ids=["standby", "active"])
def test_a_second_voter_with_the_same_id_is_turned_away_with_the_reason(
    start_cluster, newcomer, is_active
):
    cluster = start_cluster()
    active = active_controller(cluster)
    holder = next(node for node in cluster.nodes.values() if (node is active) == is_active)
    topic = place(cluster, [holder.id])
    twin = newcomer(cluster, holder.id, cluster.id, votes=True)
    assert twin.process.wait(60) == 1
    assert f"node.id {holder.id}" in twin.log().split("error: ")[-1]
    admin = leading(holder, topic)
    assert admin.voters() == [1, 2, 3] and not cluster.logged("leaves the quorum")
    assert admin.append(topic, batch([b"undisturbed"])) == 0


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_partitions_go_on_serving_while_the_quorum_is_lost(start_cluster, fault):
    cluster = start_cluster(3, dedicated_controller=True)
    topic, controller = place(cluster, [1, 2, 3], {"min.insync.replicas": 2}), cluster.nodes[100]
    admin, sent = leading(cluster.brokers[1], topic), []
    getattr(controller, fault)()
    # The outage outlasts a session of 3 s, after which a leader could begin to reject writes.
    until = time.monotonic() + 4
    while time.monotonic() < until:
        [value] = numbered(1, len(sent))
        assert admin.append(topic, batch([value])) == len(sent)
        sent.append(value)
        time.sleep(0.02)
    assert values(cluster, topic.name) == sent
    refused = admin.try_create(new_topic(fresh_name()), timeout_ms=200)
    assert refused.error_code == wire.REQUEST_TIMED_OUT
    controller.start() if fault == "kill" else controller.thaw()
    place(cluster, [1, 2, 3])
    assert admin.append(topic, batch([b"after"])) == len(sent)
    assert not cluster.logged("fencing")


def test_separate_controllers_are_found_through_bootstrap_servers(start_cluster):
    def split_roles(cluster):
        listed = cluster.nodes[1].settings["controller.quorum.voters"].split(",")[:3]
        addresses = [voter.split("@")[1] for voter in listed]
        ids = (penstock("storage", "random-uuid").stdout.strip() for _ in listed)
        initial = ",".join(f"{voter}:{i}" for voter, i in zip(listed, ids, strict=True))
        for node in cluster.nodes.values():
            for_clients, for_controllers = node.settings["listeners"].split(",")
            votes = node.id <= 3
            node.configure(
                {
                    "process.roles": "controller" if votes else "broker",
                    "listeners": for_controllers if votes else for_clients,
                    "controller.quorum.voters": None,
                    # One controller's address is enough to discover the other controllers.
                    "controller.quorum.bootstrap.servers": addresses[0],
                }
            )
            shutil.rmtree(node.data)
            flags = ["--initial-controllers", initial] if votes else ["--no-initial-controllers"]
            node.format(cluster.id, *flags)
            if votes:
                node.port = None
                del cluster.brokers[node.id]

    cluster = start_cluster(5, prepare=split_roles)
    admin = Admin(cluster.brokers[4])
    assert admin.voters() == [1, 2, 3] and admin.live_brokers() == {4, 5}
    assert sorted(observer.replica_id for observer in admin.quorum().observers) == [4, 5]
    assert admin.request("Metadata").controller_id in (4, 5)
    for victim in active_controller(cluster), cluster.nodes[1]:
        victim.kill()
        topic = place(cluster, [4, 5])
        write(cluster, topic.name, [b"a"])
        assert values(cluster, topic.name) == [b"a"]
        victim.start()


def test_a_node_that_was_away_catches_up_from_a_metadata_snapshot(start_cluster):
    cluster = start_cluster(settings={"metadata.log.max.record.bytes.between.snapshots": 500})
    admin, absent = Admin(cluster.brokers[1]), cluster.brokers[3]
    doomed = place(cluster, [3, 1])
    absent.stop()
    logged = len(absent.log())
    assert admin.delete(doomed.name).error_code == wire.NONE
    names = {admin.create(config={"segment.ms": 123_456}).name for _ in range(60)}

    def knows_all(node):
        asked = Admin(node)
        assert {topic.name for topic in asked.request("Metadata", topics=None).topics} == names
        assert asked.configs(min(names))["segment.ms"].value == "123456"

    cluster.start(absent)
    knows_all(absent)
    assert "from a snapshot" in absent.log()[logged:]
    eventually(lambda: not absent.segments(doomed.name), "the deleted topic's files go")
    for node in cluster.nodes.values():
        node.kill()
    cluster.start(*cluster.nodes.values())
    for node in cluster.nodes.values():
        knows_all(node)


def test_sigterm_hands_over_leadership_and_the_controllers_role(start_cluster):
    cluster = start_cluster()
    leaver = active_controller(cluster)
    heir, other = (node for node in cluster.nodes.values() if node is not leaver)
    topic = place(cluster, [leaver.id, heir.id, other.id], {"min.insync.replicas": 2})
    leading(leaver, topic).append(topic, batch([b"a"]))
    leaver.stop()
    assert leaver.process.returncode == 0
    assert leading(heir, topic).append(topic, batch([b"b"])) == 1
    assert active_controller(cluster) in (heir, other)
    assert cluster.logged(f"broker {leaver.id} is shutting down")
    assert cluster.logged("handing the active controller's role")
    # Controlled shutdown needed neither a fencing nor an election timeout.
    assert cluster.logged("fencing") + cluster.logged("calling an election") == []


def test_each_voter_in_turn_is_wiped_and_rejoins_and_catches_up(start_cluster):
    cluster = start_cluster()
    topic = place(cluster, [1, 2, 3], {"min.insync.replicas": 2})
    write(cluster, topic.name, numbered(1000))
    for node in cluster.nodes.values():
        node.kill()
        shutil.rmtree(node.data)
        node.format(cluster.id)
        cluster.start(node)
        await_replicas(cluster, topic, [1, 2, 3])
        # The next round needs this node's vote.
        eventually(
            lambda node=node: (
                len(cluster.logged("becomes a voter")) >= node.id
                and (quorum := Admin(node).quorum()).observers == []
                and sorted(voter.replica_id for voter in quorum.current_voters) == [1, 2, 3]
            ),
            f"node {node.id} votes again",
        )
    write(cluster, topic.name, numbered(1000, 1000))
    assert values(cluster, topic.name) == numbered(2000)


def test_a_voter_restored_from_an_older_copy_says_so(start_cluster, tmp_path):
    cluster = start_cluster()
    active = active_controller(cluster)
    node = next(node for node in cluster.nodes.values() if node is not active)
    node.stop()
    shutil.copytree(node.data, tmp_path / "copy")
    cluster.start(node)
    place(cluster, [node.id, active.id])

    def has_acknowledged():
        quorum = Admin(active).quorum()
        return all(it.log_end_offset >= quorum.high_watermark for it in quorum.current_voters)

    eventually(has_acknowledged, "every voter has the whole log")
    node.kill()
    shutil.rmtree(node.data)
    (tmp_path / "copy").rename(node.data)
    node.start()
    eventually(
        lambda: cluster.logged("ERROR", "older copy", "format it again"), "the voter says so"
    )


def test_a_lone_voter_grows_to_three_and_is_outlived(tmp_path):
    cluster = Cluster(tmp_path, 3, settings={"num.shards": 2})
    first, *others = cluster.nodes.values()
    key = "controller.quorum.voters"
    all_three = first.settings[key]
    first.configure({key: all_three.split(",")[0]})
    try:
        cluster.start(first)
        before = Admin(first).create().name
        cluster.start(others[0])
        assert Admin(first).voters() == [1]
        first.stop()
        first.configure({key: all_three})
        cluster.start(first)
        cluster.start(others[1])
        eventually(lambda: Admin(first).voters() == [1, 2, 3], "all three vote")
        place(cluster, [1, 2, 3])
        first.stop()
        place(cluster, [2, 3])
        assert before in {
            it.name for it in Admin(others[0]).request("Metadata", topics=None).topics
        }
    finally:
        cluster.__exit__()
