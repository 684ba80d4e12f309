"""Coordinators in a cluster: where they are, and what outlives them."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import wire
from cluster import Node, eventually, penstock
from members import OFFSETS, RETRIABLE, Classic, Consumer, Group, at_coordinator, settled_pair
from raw_client import RawClient, every_version


def moved(member, group):
    """The same member, on a connection to another node."""
    RawClient.__init__(member, group.node)
    return member


@pytest.mark.parametrize(
    ("fault", "protocol"),
    [(Node.stop, None), (Node.kill, None), (Node.stop, "SASL_SSL"), (Node.kill, "SSL")],
)
def test_a_coordinator_fails_over_with_every_commit_and_no_rebalance(start_cluster, fault):
    cluster = start_cluster(settings={"offsets.topic.num.partitions": 1})
    topic = cluster.create(partitions=2, replicas=3)
    classic, modern = at_coordinator(cluster, "classic"), at_coordinator(cluster, "modern")
    for client in map(RawClient, cluster.brokers.values()):
        eventually(
            lambda client=client: not client.describe(topic).error_code, "all know the topic"
        )
    members, consumer = settled_pair(classic), Consumer(modern, topic)
    held, epoch, cause = consumer.heartbeat(), consumer.epoch, classic.last_rebalance()
    assert {members[0].commit(topic, offset) for offset in range(50)} == {wire.NONE}
    assert consumer.commit(topic, 7) == wire.NONE

    fault(classic.node)
    classic, modern = at_coordinator(cluster, "classic"), at_coordinator(cluster, "modern")
    assert (classic.offsets(), modern.offsets()) == ({(topic, 0): 49}, {(topic, 0): 7})
    assert [moved(member, classic).heartbeat() for member in members] == [wire.NONE] * 2
    assert (members[1].sync().assignment, classic.last_rebalance()) == (b"right", cause)
    assert (moved(consumer, modern).heartbeat(), consumer.epoch) == (held, epoch)


def test_commits_and_members_outlast_the_offsets_topic_growing_and_moving(start_cluster):
    settings = {"offsets.topic.num.partitions": 1, "offsets.topic.replication.factor": 1}
    cluster = start_cluster(settings=settings)
    topic, group = cluster.create(replicas=2), at_coordinator(cluster, "moving")
    for client in map(RawClient, cluster.brokers.values()):
        eventually(
            lambda client=client: not client.describe(topic).error_code, "all know the topic"
        )
    member, first, offsets = Classic(group).settle_alone(), group.node, itertools.count()

    def operate():
        for command in ("topic", "alter", OFFSETS, "-r", "2"), ("cluster", "drain", str(first.id)):
            done = penstock(*command, "--yes", "-b", cluster.bootstrap)
            assert done.returncode == 0, done.stderr

    def commit():
        while (code := member.commit(topic, offset := next(offsets))) != wire.NONE:
            assert code in RETRIABLE
            moved(member, at_coordinator(cluster, "moving"))
        return offset

    with ThreadPoolExecutor() as pool:
        operation, last = pool.submit(operate), commit()
        while not operation.done():
            last = commit()
        operation.result()
    first.kill()
    group = at_coordinator(cluster, "moving")
    assert (group.offsets(), moved(member, group).heartbeat()) == ({(topic, 0): last}, wire.NONE)


def test_groups_are_spread_over_the_nodes_and_served_only_by_their_own(shared_cluster):
    groups = [at_coordinator(shared_cluster, f"spread-{n}") for n in range(4)]
    assert {group.node.id for group in groups} == {1, 2, 3}
    for group, node in itertools.product(groups, shared_cluster.brokers.values()):
        there = Group(node, group.name)
        assert there.coordinator() == group.node.id
        code = wire.MEMBER_ID_REQUIRED if node is group.node else wire.NOT_COORDINATOR
        assert Classic(there).try_join().error_code == code


@every_version("DescribeGroups")
def test_another_node_does_not_describe_a_group_and_says_so(shared_cluster, version):
    group = at_coordinator(shared_cluster, "described")
    other = next(node for node in shared_cluster.brokers.values() if node is not group.node)
    assert Group(other, group.name).described(version).error_code == wire.NOT_COORDINATOR


@pytest.mark.parametrize(("brokers", "replicas"), [(1, 1), (2, 2), (4, 3)])
def test_the_offsets_topic_fits_the_cluster(start_cluster, brokers, replicas):
    def unset(cluster):
        for node in cluster.nodes.values():
            node.configure({"offsets.topic.replication.factor": None})

    group = Group(start_cluster(brokers, prepare=unset).brokers[1])
    assert {len(p.replica_nodes) for p in group.describe(OFFSETS).partitions} == {replicas}


def test_more_replicas_than_brokers_is_explained_to_the_client_and_in_the_log(start_node):
    node = start_node({"offsets.topic.replication.factor": 3})
    [found] = RawClient(node).request("FindCoordinator", coordinator_keys=["a"]).coordinators
    assert found.error_code == wire.COORDINATOR_NOT_AVAILABLE
    assert "offsets.topic" in found.error_message
    eventually(lambda: found.error_message in node.log(), "the error is logged")


def test_below_the_minimum_isr_commits_are_refused_and_members_stay(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True, settings={"min.insync.replicas": 2})
    group = at_coordinator(cluster, "patient")
    topic, member = group.create().name, Classic(group).settle_alone()
    assert member.commit(topic, 1) == wire.NONE
    [follower] = (node for node in cluster.brokers.values() if node is not group.node)
    follower.stop()
    eventually(lambda: len(group.request("Metadata").brokers) == 1, "the follower has left")
    assert member.commit(topic, 2) in RETRIABLE
    assert (member.heartbeat(), group.offsets()) == (wire.NONE, {(topic, 0): 1})
    cluster.start(follower)
    eventually(lambda: member.commit(topic, 3) == wire.NONE, "commits are taken again")


def test_a_commit_is_not_acknowledged_or_shown_before_it_is_replicated(start_cluster):
    settings = {"offsets.commit.timeout.ms": 300, "broker.session.timeout.ms": 600_000}
    cluster = start_cluster(2, dedicated_controller=True, settings=settings)
    group = at_coordinator(cluster, "careful")
    topic = group.create().name
    eventually(lambda: group.commit(topic, 1) == wire.NONE, "the follower keeps up")
    [follower] = (node for node in cluster.brokers.values() if node is not group.node)
    follower.freeze()
    assert group.commit(topic, 2) == wire.COORDINATOR_NOT_AVAILABLE
    assert group.fetch().error_code == wire.NOT_COORDINATOR
    follower.thaw()
    eventually(lambda: group.commit(topic, 3) == wire.NONE, "commits are taken again")
    assert group.offsets() == {(topic, 0): 3}


def test_an_offset_fetch_behind_a_failed_commit_gets_a_code_that_older_java_clients_retry(
    start_cluster,
):
    settings = {"offsets.commit.timeout.ms": 3000, "broker.session.timeout.ms": 600_000}
    cluster = start_cluster(2, dedicated_controller=True, settings=settings)
    group = at_coordinator(cluster, "careful")
    topic, reader = group.create().name, Group(group.node, group.name)
    [follower] = (node for node in cluster.brokers.values() if node is not group.node)
    follower.freeze()
    topics = [{"name": topic, "partitions": [{"committed_offset": 1}]}]
    group.send_request("OffsetCommit", group_id=group.name, topics=topics)
    refusal = eventually(lambda: reader.fetch().error_code, "the commit fails")
    assert refusal in {wire.NOT_COORDINATOR, wire.COORDINATOR_LOAD_IN_PROGRESS}
