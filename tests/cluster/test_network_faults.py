"""Links are cut and healed under an idempotent producer, with 3 replicas and a minimum ISR of 2."""

import contextlib
import time

import pytest

import wire
from admin import Admin, active_controller, await_replicas, place
from cluster import Cluster, eventually
from network import CLIENT, Network, why_unavailable
from steady_load import Load

NODES = [1, 2, 3]

pytestmark = pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))


class Scenario:
    def __init__(self, network, cluster, cleanup):
        self.network, self.cluster, self.cleanup = network, cluster, cleanup

    def begin(self, controller_leads=False):
        """Starts the load. Returns the leader, then the followers with any controller last."""
        controller = active_controller(self.cluster).id
        others = [i for i in NODES if i != controller]
        order = [controller, *others] if controller_leads else [*others, controller]
        self.topic = place(self.cluster, order, {"min.insync.replicas": 2})
        self.load = Load(self.cluster, self.topic)
        self.cleanup.callback(self.load.stop)
        self.load.await_progress()
        return order

    def at(self, node):
        return Admin(self.cluster.brokers[node])

    def await_takeover_by(self, survivors):
        self.at(survivors[0]).await_state(self.topic, isr=survivors)

    def await_service_by(self, survivors):
        self.await_takeover_by(survivors)
        self.load.await_progress()

    def heal_and_check(self):
        load = self.load
        self.network.heal()
        for node in NODES:
            self.at(node).await_state(self.topic, isr=NODES)
        load.check()
        await_replicas(self.cluster, self.topic, NODES)
        assert all(node.running for node in self.cluster.nodes.values())


@pytest.fixture
def scenario(tmp_path):
    settings = {"num.shards": 2, "replica.lag.time.max.ms": 2000}
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(Network(NODES))
        cluster = Cluster(tmp_path, 3, settings=settings, hosts=network.addresses)
        for node in cluster.nodes.values():
            node.launcher = network.launcher(node.id)
        yield Scenario(network, stack.enter_context(cluster), stack)


@pytest.mark.parametrize("controller_leads", [False, True], ids=["plain", "also-controller"])
def test_a_leader_cut_from_its_followers_loses_and_repeats_nothing(scenario, controller_leads):
    leader, *followers = scenario.begin(controller_leads)
    scenario.network.cut([leader], followers)
    scenario.await_takeover_by(followers)
    scenario.heal_and_check()


def test_a_producer_leaves_a_leader_that_is_cut_from_its_followers(scenario):
    leader, *followers = scenario.begin()
    scenario.network.cut([leader], followers)
    scenario.await_service_by(followers)
    scenario.heal_and_check()


def test_a_leader_cut_from_everyone_loses_and_repeats_nothing(scenario):
    leader, *followers = scenario.begin()
    scenario.network.cut([leader], [*followers, CLIENT])
    scenario.await_service_by(followers)
    scenario.heal_and_check()


def test_a_leader_that_is_heard_but_cannot_hear_loses_and_repeats_nothing(scenario):
    leader, *followers = scenario.begin()
    scenario.network.drop(followers, [leader])
    scenario.await_takeover_by(followers)
    scenario.heal_and_check()


def test_batches_whose_acknowledgements_were_lost_are_not_repeated_by_the_next_leader(scenario):
    leader, *followers = scenario.begin()
    scenario.network.drop([leader], [CLIENT])
    eventually(
        lambda: scenario.load.sent > len(scenario.load.acknowledged) + 100, "the producer waits"
    )
    scenario.network.drop([leader], followers)
    scenario.await_service_by(followers)
    scenario.heal_and_check()


def test_an_active_controller_that_is_cut_off_is_replaced_while_writes_go_on(scenario):
    *others, controller = scenario.begin()
    scenario.network.cut([controller], others)
    scenario.await_service_by(others)
    assert active_controller(scenario.cluster, scenario.cluster.brokers[others[0]]).id in others
    scenario.heal_and_check()


def test_a_leader_that_only_the_controller_reaches_refuses_writes_until_the_links_heal(scenario):
    leader, *followers = scenario.begin()
    port = scenario.cluster.brokers[leader].port
    scenario.network.drop(followers, [leader], f"tcp dport {port}")
    admin = scenario.at(leader)
    admin.await_state(scenario.topic, leader=leader, isr=[leader])
    assert admin.refusal(scenario.topic, wire.batch([b"refused"])) == wire.NOT_ENOUGH_REPLICAS
    scenario.heal_and_check()


def test_brief_cuts_of_each_node_in_turn_lose_and_repeat_nothing(scenario):
    for victim in scenario.begin():
        scenario.network.cut([victim], [i for i in (*NODES, CLIENT) if i != victim])
        # The fault outlasts the producer's request timeout, but not a broker session.
        time.sleep(1.6)
        scenario.network.heal()
        scenario.load.await_progress()
    scenario.heal_and_check()
