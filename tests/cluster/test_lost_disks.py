"""One disk or node that fails in an awkward way costs no record and stops no partition."""

import resource
import shutil

import wire
from clients import numbered, values, write
from cluster import eventually
from wire import Connection, batch

SAFE = {"min.insync.replicas": 2}


def test_brokers_keep_their_partitions_when_the_only_controller_is_wiped(start_cluster):
    cluster = start_cluster(1, dedicated_controller=True)
    broker, controller = cluster.brokers[1], cluster.nodes[100]
    topic = cluster.create()
    write(cluster, topic, [b"precious"])
    broker.stop()
    controller.stop()
    shutil.rmtree(controller.data)
    controller.format(cluster.id)
    controller.start()
    broker.start()
    assert broker.process.wait(60) == 1
    assert "earlier metadata log" in broker.log()
    assert b"precious" in broker.log_bytes(topic)
    assert len(cluster.logged("broker 1 registers")) == 1, "a refused broker must not register"


def test_a_new_leader_waits_for_a_new_producers_first_batch(start_cluster):
    cluster = start_cluster()
    topic = cluster.create(on=[1, 2, 3], config=SAFE)
    producer = Connection(cluster.brokers[1]).new_producer_id()
    cluster.brokers[1].stop()
    successor = Connection(cluster.leader(topic))
    first, second = (batch([value], producer, 0, n) for n, value in enumerate(numbered(2)))
    assert successor.produce(topic, second).error == wire.NOT_LEADER_OR_FOLLOWER
    assert [successor.produce(topic, one) for one in (first, second)] == [(0, 0), (0, 1)]


def test_a_leader_that_cannot_write_gives_up_leadership(start_cluster):
    cluster = start_cluster()
    topic = cluster.create(on=[1, 2, 3], config=SAFE)
    sent = numbered(200, width=10_000)
    write(cluster, topic, sent[:100])
    full = (len(cluster.brokers[1].log_bytes(topic)), resource.RLIM_INFINITY)
    resource.prlimit(cluster.brokers[1].process.pid, resource.RLIMIT_FSIZE, full)
    write(cluster, topic, sent[100:])
    cluster.await_isr(topic, [2, 3])
    assert values(cluster, topic) == sent


def test_a_damaged_replica_does_not_hold_up_the_election_after_a_crash_of_all(start_cluster):
    cluster = start_cluster()
    topic, nodes = cluster.create(on=[1, 2, 3], config=SAFE), cluster.brokers.values()
    write(cluster, topic, numbered(100))
    for node in nodes:
        node.stop()
    cluster.start(*nodes)
    cluster.await_isr(topic, [1, 2, 3])
    for node in nodes:
        node.freeze()
    for node in nodes:
        node.kill()
    with cluster.brokers[3].segments(topic)[0].open("r+b") as segment:
        segment.truncate(10)
    cluster.start(*nodes)
    cluster.await_isr(topic, [1, 2, 3])
    eventually(lambda: values(cluster, topic) == numbered(100), "every record is there")
