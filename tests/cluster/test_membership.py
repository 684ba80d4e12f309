"""Who belongs to a cluster and its quorum, and how nodes join, leave and return."""

import shutil
import time
from collections import Counter

import pytest

import wire
from admin import METADATA_LOG, Admin, active_controller, await_copies, leading, place
from clients import numbered, values, write
from cluster import Cluster, Node, eventually, free_ports, penstock
from peer import every_version, fresh_name, new_topic
from wire import batch


def voters(admin):
    return sorted(voter.replica_id for voter in admin.quorum().current_voters)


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
            if node_id not in cluster.nodes:
                listed = node.settings["controller.quorum.voters"]
                listed += f",{node_id}@127.0.0.1:{controller_port}"
                node.configure({"controller.quorum.voters": listed})
        node.format(cluster_id)
        node.start()
        nodes.append(node)
        return node

    yield start
    for node in nodes:
        node.kill()


@every_version("DescribeCluster")
def test_every_node_describes_the_same_cluster(steady, version):
    expected = {(n.id, n.host, n.port, None) for n in steady.brokers.values()}
    for node in steady.brokers.values():
        response = Admin(node).ask("DescribeCluster", version)
        assert (response.error_code, response.cluster_id) == (wire.NONE, steady.id)
        assert {(b.broker_id, b.host, b.port, b.rack) for b in response.brokers} == expected
        assert response.controller_id in steady.brokers
    if version >= 1:
        refusals = (Admin(node).ask("DescribeCluster", version, endpoint_type=t) for t in (2, 9))
        assert [refusal.error_code for refusal in refusals] == [
            wire.MISMATCHED_ENDPOINT_TYPE,
            wire.UNSUPPORTED_ENDPOINT_TYPE,
        ]


@every_version("DescribeQuorum")
def test_every_node_describes_the_quorum(steady, version):
    for node in steady.brokers.values():
        response = Admin(node).ask("DescribeQuorum", version, topics=METADATA_LOG)
        [[quorum]] = (topic.partitions for topic in response.topics)
        assert (response.error_code, quorum.error_code) == (wire.NONE, wire.NONE)
        members = {voter.replica_id: voter for voter in quorum.current_voters}
        assert set(members) == {1, 2, 3} and quorum.observers == []
        assert members[quorum.leader_id].log_end_offset >= quorum.high_watermark > 0
        assert version < 1 or members[quorum.leader_id].last_caught_up_timestamp > 0
        listed = [f"{n.node_id}@{at.host}:{at.port}" for n in response.nodes for at in n.listeners]
        assert version < 2 or ",".join(sorted(listed)) == node.settings["controller.quorum.voters"]
    other = [{**METADATA_LOG[0], "topic_name": "other"}]
    [topic] = Admin(node).ask("DescribeQuorum", version, topics=other).topics
    assert topic.partitions[0].error_code == wire.UNKNOWN_TOPIC_OR_PARTITION


def test_any_node_creates_and_deletes_topics(steady):
    for node in steady.brokers.values():
        admin = Admin(node)
        assert admin.delete(admin.create().name).error_code == wire.NONE


def test_replicas_and_leaders_spread_evenly(steady):
    admin, name = Admin(steady.brokers[1]), fresh_name()
    assert admin.try_create(new_topic(name, 12, 2)).error_code == wire.NONE
    partitions = admin.describe(name).partitions
    assert Counter(p.leader_id for p in partitions) == {1: 4, 2: 4, 3: 4}
    assert Counter(i for p in partitions for i in p.replica_nodes) == {1: 8, 2: 8, 3: 8}


def test_only_a_topic_that_needs_all_of_several_copies_gets_a_warning(steady):
    for on, minimum, warned in ([1], 1, False), ([1, 2, 3], 2, False), ([1, 2], 2, True):
        topic = place(steady, on, {"min.insync.replicas": minimum})
        assert bool(steady.logged("WARN", topic.name, "one fault")) == warned


def test_a_partitions_copies_go_to_different_racks(form):
    racks = {1: "east", 2: "east", 3: "west", 4: "west"}

    def assign_racks(cluster):
        for i, rack in racks.items():
            cluster.brokers[i].configure({"broker.rack": rack})

    admin, name = Admin(form(4, True, prepare=assign_racks).brokers[1]), fresh_name()
    assert {b.node_id: b.rack for b in admin.ask("Metadata").brokers} == racks
    assert {b.broker_id: b.rack for b in admin.ask("DescribeCluster").brokers} == racks
    assert admin.try_create(new_topic(name, 8, 2)).error_code == wire.NONE
    partitions = admin.describe(name).partitions
    assert all({racks[i] for i in p.replica_nodes} == {"east", "west"} for p in partitions)
    assert Counter(p.leader_id for p in partitions) == dict.fromkeys(racks, 2)


def test_a_broker_that_has_left_is_listed_as_fenced_until_it_is_unregistered(form):
    cluster = form(2, lone_controller=True)
    admin, topic = Admin(cluster.brokers[1]), place(cluster, [1])

    def listed(**fields):
        return {b.broker_id: b.is_fenced for b in admin.ask("DescribeCluster", **fields).brokers}

    assert admin.ask("UnregisterBroker", broker_id=2).error_code == wire.INVALID_REQUEST
    cluster.brokers[2].kill()
    eventually(lambda: listed(include_fenced_brokers=True) == {1: False, 2: True}, "2 is fenced")
    assert listed() == {1: False}
    assert admin.ask("UnregisterBroker", broker_id=2).error_code == wire.NONE
    eventually(lambda: listed(include_fenced_brokers=True) == {1: False}, "2 is forgotten")
    assert admin.ask("UnregisterBroker", broker_id=2).error_code == wire.BROKER_ID_NOT_REGISTERED
    assert admin.move(topic, [1, 2]) == wire.INVALID_REPLICA_ASSIGNMENT
    cluster.start(cluster.brokers[2])
    assert admin.move(topic, [1, 2]) == wire.NONE


def test_a_node_of_another_cluster_is_turned_away_with_the_reason(steady, newcomer):
    stranger = newcomer(steady, 4, "another-cluster")
    assert stranger.process.wait(60) == 1
    message = stranger.output.read_text().split("error: ")[-1]
    assert "another-cluster" in message and steady.id in message
    assert Admin(steady.brokers[1]).live_brokers() == {1, 2, 3}


def test_a_node_that_the_quorum_turns_away_is_not_registered_as_a_broker(steady, newcomer):
    unlisted = newcomer(steady, 4, steady.id, votes=True)
    assert unlisted.process.wait(60) == 1
    assert "not one of the voters" in unlisted.output.read_text().split("error: ")[-1]
    for node in steady.brokers.values():
        listed = Admin(node).ask("DescribeCluster", include_fenced_brokers=True).brokers
        assert {broker.broker_id for broker in listed} == {1, 2, 3}


def test_a_second_broker_with_the_same_id_is_turned_away_with_the_reason(form, newcomer):
    cluster = form(1, lone_controller=True)
    topic, holder = place(cluster, [1]), cluster.brokers[1]
    admin = leading(holder, topic)
    before, twin = admin.state(topic), newcomer(cluster, 1, cluster.id)
    assert twin.process.wait(60) == 1
    message = twin.output.read_text().split("error: ")[-1]
    assert "node.id 1" in message and str(holder.port) in message
    assert admin.state(topic) == before
    assert admin.append(topic, batch([b"undisturbed"])) == 0


@pytest.mark.parametrize("is_active", [False, True], ids=["standby", "active"])
def test_a_second_voter_with_the_same_id_is_turned_away_with_the_reason(form, newcomer, is_active):
    cluster = form()
    active = active_controller(cluster)
    holder = next(node for node in cluster.nodes.values() if (node is active) == is_active)
    topic = place(cluster, [holder.id])
    twin = newcomer(cluster, holder.id, cluster.id, votes=True)
    assert twin.process.wait(60) == 1
    assert f"node.id {holder.id}" in twin.output.read_text().split("error: ")[-1]
    admin = leading(holder, topic)
    assert voters(admin) == [1, 2, 3] and not cluster.logged("leaves the quorum")
    assert admin.append(topic, batch([b"undisturbed"])) == 0


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_partitions_go_on_serving_while_the_quorum_is_lost(form, fault):
    cluster = form(3, lone_controller=True)
    topic, controller = place(cluster, [1, 2, 3], {"min.insync.replicas": 2}), cluster.nodes[100]
    admin, sent = leading(cluster.brokers[1], topic), []
    getattr(controller, fault)()
    # The outage outlasts a session of 3 s, after which a leader could begin to doubt itself.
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


def test_separate_controllers_are_found_through_bootstrap_servers(form):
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
                    # One address is enough to learn of the others.
                    "controller.quorum.bootstrap.servers": addresses[0],
                }
            )
            shutil.rmtree(node.data)
            flags = ["--initial-controllers", initial] if votes else ["--no-initial-controllers"]
            node.format(cluster.id, *flags)
            if votes:
                node.port = None
                del cluster.brokers[node.id]

    cluster = form(5, prepare=split_roles)
    admin = Admin(cluster.brokers[4])
    assert voters(admin) == [1, 2, 3] and admin.live_brokers() == {4, 5}
    assert sorted(observer.replica_id for observer in admin.quorum().observers) == [4, 5]
    assert admin.ask("Metadata").controller_id in (4, 5)
    for victim in active_controller(cluster), cluster.nodes[1]:
        victim.kill()
        topic = place(cluster, [4, 5])
        write(cluster, topic.name, [b"a"])
        assert values(cluster, topic.name) == [b"a"]
        victim.start()


def test_a_node_that_was_away_catches_up_from_a_metadata_snapshot(form):
    cluster = form(settings={"metadata.log.max.record.bytes.between.snapshots": 500})
    admin, absent = Admin(cluster.brokers[1]), cluster.brokers[3]
    doomed = place(cluster, [3, 1])
    absent.stop()
    logged = len(absent.output.read_text())
    assert admin.delete(doomed.name).error_code == wire.NONE
    names = {admin.create(config={"segment.ms": 123_456}).name for _ in range(60)}

    def knows_all(node):
        asked = Admin(node)
        assert {topic.name for topic in asked.ask("Metadata", topics=None).topics} == names
        assert asked.configs(min(names))["segment.ms"].value == "123456"

    cluster.start(absent)
    knows_all(absent)
    assert "from a snapshot" in absent.output.read_text()[logged:]
    eventually(lambda: not absent.segments(doomed.name), "the deleted topic's files go")
    for node in cluster.nodes.values():
        node.kill()
    cluster.start(*cluster.nodes.values())
    for node in cluster.nodes.values():
        knows_all(node)


def test_sigterm_hands_over_leadership_and_the_controllers_role(form):
    cluster = form()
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
    # Neither change was left for the others to find out about.
    assert cluster.logged("fencing") + cluster.logged("calling an election") == []


def test_each_voter_in_turn_is_wiped_and_rejoins_and_refills(form):
    cluster = form()
    topic = place(cluster, [1, 2, 3], {"min.insync.replicas": 2})
    write(cluster, topic.name, numbered(1000))
    for node in cluster.nodes.values():
        node.kill()
        shutil.rmtree(node.data)
        node.format(cluster.id)
        cluster.start(node)
        await_copies(cluster, topic, [1, 2, 3])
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


def test_a_voter_restored_from_an_older_copy_says_so(form, tmp_path):
    cluster = form()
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
    eventually(lambda: cluster.logged("ERROR", "older copy", "format it again"), "it says so")


def test_a_lone_voter_grows_to_three_and_is_outlived(tmp_path):
    cluster = Cluster(tmp_path, 3, settings={"num.shards": 2})
    first, *others = cluster.nodes.values()
    key = "controller.quorum.voters"
    all_three = first.settings[key]
    first.configure({key: all_three.split(",")[0]})
    try:
        cluster.start(first)
        before = Admin(first).create().name
        others[0].start()
        assert others[0].process.wait(60) == 1
        assert "not one of the voters" in others[0].output.read_text()
        first.stop()
        first.configure({key: all_three})
        cluster.start(first)
        cluster.start(*others)
        eventually(lambda: voters(Admin(first)) == [1, 2, 3], "all three vote")
        place(cluster, [1, 2, 3])
        first.stop()
        place(cluster, [2, 3])
        assert before in {it.name for it in Admin(others[0]).ask("Metadata", topics=None).topics}
    finally:
        cluster.__exit__()
