"""Coordinators in a cluster: where they are, and what outlives them."""

import itertools

import pytest

import wire
from cluster import Node, eventually
from members import OFFSETS, RETRIABLE, Classic, Consumer, Group, at_coordinator, settled_pair
from peer import Peer


def moved(member, group):
    """The same member, on a connection to another node."""
    Peer.__init__(member, group.node)
    return member


@pytest.mark.parametrize("fault", [Node.stop, Node.kill])
def test_a_coordinator_fails_over_with_every_commit_and_no_rebalance(form, fault):
    cluster = form(settings={"offsets.topic.num.partitions": 1})
    topic = cluster.create(partitions=2, replicas=3)
    classic, modern = at_coordinator(cluster, "classic"), at_coordinator(cluster, "modern")
    for peer in map(Peer, cluster.brokers.values()):
        eventually(lambda peer=peer: not peer.describe(topic).error_code, "all know the topic")
    members, consumer = settled_pair(classic), Consumer(modern, topic)
    held, epoch, cause = consumer.beat(), consumer.epoch, classic.last_rebalance()
    assert {members[0].commit(topic, offset) for offset in range(50)} == {wire.NONE}
    assert consumer.commit(topic, 7) == wire.NONE

    fault(classic.node)
    classic, modern = at_coordinator(cluster, "classic"), at_coordinator(cluster, "modern")
    assert (classic.offsets(), modern.offsets()) == ({(topic, 0): 49}, {(topic, 0): 7})
    assert [moved(member, classic).heartbeat() for member in members] == [wire.NONE] * 2
    assert (members[1].sync().assignment, classic.last_rebalance()) == (b"right", cause)
    assert (moved(consumer, modern).beat(), consumer.epoch) == (held, epoch)


def test_groups_are_spread_over_the_nodes_and_served_only_by_their_own(steady):
    groups = [at_coordinator(steady, f"spread-{n}") for n in range(4)]
    assert {group.node.id for group in groups} == {1, 2, 3}
    for group, node in itertools.product(groups, steady.brokers.values()):
        there = Group(node, group.name)
        assert there.coordinator() == group.node.id
        code = wire.MEMBER_ID_REQUIRED if node is group.node else wire.NOT_COORDINATOR
        assert Classic(there).try_join().error_code == code


@pytest.mark.parametrize(("brokers", "copies"), [(1, 1), (2, 2), (4, 3)])
def test_the_offsets_topic_fits_the_cluster(form, brokers, copies):
    def unset(cluster):
        for node in cluster.nodes.values():
            node.configure({"offsets.topic.replication.factor": None})

    group = Group(form(brokers, prepare=unset).brokers[1])
    assert {len(p.replica_nodes) for p in group.describe(OFFSETS).partitions} == {copies}


def test_more_copies_than_brokers_is_explained_to_the_client_and_in_the_log(launch):
    node = launch({"offsets.topic.replication.factor": 3})
    [found] = Peer(node).ask("FindCoordinator", coordinator_keys=["a"]).coordinators
    assert found.error_code == wire.COORDINATOR_NOT_AVAILABLE
    assert "offsets.topic" in found.error_message
    eventually(lambda: found.error_message in node.output.read_text(), "it is logged")


def test_below_the_minimum_isr_commits_are_refused_and_members_stay(form):
    cluster = form(2, lone_controller=True, settings={"min.insync.replicas": 2})
    group = at_coordinator(cluster, "patient")
    topic, member = group.create().name, Classic(group).settle_alone()
    assert member.commit(topic, 1) == wire.NONE
    [follower] = (node for node in cluster.brokers.values() if node is not group.node)
    follower.stop()
    eventually(lambda: len(group.ask("Metadata").brokers) == 1, "the follower has left")
    assert member.commit(topic, 2) in RETRIABLE
    assert (member.heartbeat(), group.offsets()) == (wire.NONE, {(topic, 0): 1})
    cluster.start(follower)
    eventually(lambda: member.commit(topic, 3) == wire.NONE, "commits are taken again")


def test_a_commit_is_not_acknowledged_or_shown_before_it_is_replicated(form):
    settings = {"offsets.commit.timeout.ms": 300, "broker.session.timeout.ms": 600_000}
    cluster = form(2, lone_controller=True, settings=settings)
    group = at_coordinator(cluster, "careful")
    topic = group.create().name
    eventually(lambda: group.commit(topic, 1) == wire.NONE, "the follower keeps up")
    [follower] = (node for node in cluster.brokers.values() if node is not group.node)
    follower.freeze()
    assert group.commit(topic, 2) == wire.COORDINATOR_NOT_AVAILABLE
    assert group.fetch().error_code == wire.COORDINATOR_LOAD_IN_PROGRESS
    follower.thaw()
    eventually(lambda: group.commit(topic, 3) == wire.NONE, "commits are taken again")
    assert group.offsets() == {(topic, 0): 3}
