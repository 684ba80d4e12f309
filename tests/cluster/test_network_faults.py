"""Links are cut and healed under an idempotent producer, with 3 replicas and a minimum ISR of 2."""

import contextlib
import threading
import time

import pytest
from confluent_kafka import Producer

import wire
from admin import Admin, active_controller, await_replicas, place
from clients import numbered, values
from cluster import Cluster, eventually
from network import CLIENT, Network, why_unavailable

NODES = [1, 2, 3]
MAX_RECORDS = 200_000

pytestmark = pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))


class Load:
    """A steady stream of numbered records, in many small batches so that several are in flight."""

    def __init__(self, cluster, topic):
        self.sent, self.acknowledged, self.failures, self.complaints = 0, [], [], []
        self.topic, self.stopping = topic, threading.Event()
        # Short timeouts make the producer leave a silent node and retry what may be written.
        settings = cluster.client(
            enable_idempotence=True,
            linger_ms=1,
            request_timeout_ms=1000,
            socket_timeout_ms=1500,
            socket_connection_setup_timeout_ms=1000,
            topic_metadata_refresh_interval_ms=500,
            retry_backoff_max_ms=200,
            reconnect_backoff_max_ms=500,
            queue_buffering_max_messages=MAX_RECORDS,
            batch_num_messages=200,
            debug="eos,msg",
        )
        # librdkafka hides a sequence error that it can recover from, except in this log.
        self.producer = Producer(
            settings | {"log_level": 7, "logger": self, "error_cb": self.on_error}
        )
        self.thread = threading.Thread(target=self.run)
        self.thread.start()

    def log(self, _level, template, *arguments):
        line = template % arguments
        if "out of order sequence" in line.lower():
            self.complaints.append(line)

    def on_error(self, error):
        if error.fatal():
            self.failures.append(error)

    def on_delivery(self, error, message):
        if error:
            self.failures.append(error)
        else:
            self.acknowledged.append((message.offset(), message.value()))

    def run(self):
        try:
            while self.sent < MAX_RECORDS and not self.stopping.wait(0.005):
                for value in numbered(5, self.sent):
                    self.producer.produce(self.topic.name, value, on_delivery=self.on_delivery)
                    self.sent += 1
                self.producer.poll(0)
        except Exception as error:
            self.failures.append(error)

    def await_progress(self):
        """Waits for the acknowledgement of records that have not been sent yet."""
        goal = self.sent + 100
        eventually(lambda: self.failures or len(self.acknowledged) >= goal, "writes go on")
        assert self.failures == []

    def stop(self):
        self.stopping.set()
        self.thread.join()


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
        load.await_progress()
        load.stop()
        assert load.producer.flush(60) == 0
        assert (load.failures, load.complaints) == ([], [])
        assert sorted(load.acknowledged) == list(enumerate(numbered(load.sent)))
        await_replicas(self.cluster, self.topic, NODES)
        assert values(self.cluster, self.topic.name) == numbered(load.sent)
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
