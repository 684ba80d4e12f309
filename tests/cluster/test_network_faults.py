"""Links are cut and healed under an idempotent producer, with three copies and a minimum of two."""

import contextlib
import threading
import time

import pytest
from confluent_kafka import Producer

import wire
from admin import Admin, active_controller, await_copies, place
from clients import numbered, values
from cluster import Cluster, eventually
from network import CLIENT, Network, obstacle

NODES = [1, 2, 3]
MAX_RECORDS = 200_000

pytestmark = pytest.mark.skipif(bool(obstacle()), reason=str(obstacle()))


class Load:
    """A steady stream of numbered records, in many small batches so that several are in flight."""

    def __init__(self, cluster, topic):
        self.sent, self.acknowledged, self.failures, self.complaints = 0, [], [], []
        self.topic, self.stopping = topic, threading.Event()
        # Short time-outs make it give up on a silent node, and retry what may have landed.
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


class Scene:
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
        await_copies(self.cluster, self.topic, NODES)
        assert values(self.cluster, self.topic.name) == numbered(load.sent)
        assert all(node.running for node in self.cluster.nodes.values())


@pytest.fixture
def scene(tmp_path):
    settings = {"num.shards": 2, "replica.lag.time.max.ms": 2000}
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(Network(NODES))
        cluster = Cluster(tmp_path, 3, settings=settings, hosts=network.addresses)
        for node in cluster.nodes.values():
            node.launcher = network.launcher(node.id)
        yield Scene(network, stack.enter_context(cluster), stack)


@pytest.mark.parametrize("controller_leads", [False, True], ids=["plain", "also-controller"])
def test_a_leader_cut_from_its_followers_loses_and_repeats_nothing(scene, controller_leads):
    leader, *followers = scene.begin(controller_leads)
    scene.network.cut([leader], followers)
    scene.await_takeover_by(followers)
    scene.heal_and_check()


def test_a_producer_leaves_a_leader_that_is_cut_from_its_followers(scene):
    leader, *followers = scene.begin()
    scene.network.cut([leader], followers)
    scene.await_service_by(followers)
    scene.heal_and_check()


def test_a_leader_cut_from_everyone_loses_and_repeats_nothing(scene):
    leader, *followers = scene.begin()
    scene.network.cut([leader], [*followers, CLIENT])
    scene.await_service_by(followers)
    scene.heal_and_check()


def test_a_leader_that_is_heard_but_cannot_hear_loses_and_repeats_nothing(scene):
    leader, *followers = scene.begin()
    scene.network.drop(followers, [leader])
    scene.await_takeover_by(followers)
    scene.heal_and_check()


def test_batches_whose_acknowledgements_were_lost_are_not_repeated_by_the_next_leader(scene):
    leader, *followers = scene.begin()
    scene.network.drop([leader], [CLIENT])
    eventually(lambda: scene.load.sent > len(scene.load.acknowledged) + 100, "the producer waits")
    scene.network.drop([leader], followers)
    scene.await_service_by(followers)
    scene.heal_and_check()


def test_an_active_controller_that_is_cut_off_is_replaced_while_writes_go_on(scene):
    *others, controller = scene.begin()
    scene.network.cut([controller], others)
    scene.await_service_by(others)
    assert active_controller(scene.cluster, scene.cluster.brokers[others[0]]).id in others
    scene.heal_and_check()


def test_a_leader_that_only_the_controller_reaches_refuses_writes_until_the_links_heal(scene):
    leader, *followers = scene.begin()
    port = scene.cluster.brokers[leader].port
    scene.network.drop(followers, [leader], f"tcp dport {port}")
    admin = scene.at(leader)
    admin.await_state(scene.topic, leader=leader, isr=[leader])
    assert admin.refusal(scene.topic, wire.batch([b"refused"])) == wire.NOT_ENOUGH_REPLICAS
    scene.heal_and_check()


def test_brief_cuts_of_each_node_in_turn_lose_and_repeat_nothing(scene):
    for victim in scene.begin():
        scene.network.cut([victim], [i for i in (*NODES, CLIENT) if i != victim])
        # The length of the fault: past the producer's patience, and short of a session.
        time.sleep(1.6)
        scene.network.heal()
        scene.load.await_progress()
    scene.heal_and_check()
