"""What leaders and followers promise clients as replicas fall behind, fail and take over."""

import os
import shutil

import pytest

import wire
from admin import Admin, await_replicas, leading, place
from cluster import eventually
from raw_client import LATEST, by_partition, every_version, fetch_request, produce_request
from wire import batch

# These timeouts are so long that no frozen broker is fenced or leaves an ISR by itself.
LONG_TIMEOUTS = {"broker.session.timeout.ms": 200_000, "replica.lag.time.max.ms": 200_000}


@pytest.fixture(scope="module", params=[None, "SASL_SSL"], ids=["open", "secured"])
def protocol(request):
    return request.param


def hand_over(admin, topic, replicas):
    assert admin.try_reassign(topic, replicas) == wire.NONE
    assert admin.elect(topic) == wire.NONE


def test_a_former_leader_names_its_successor_where_the_version_allows(shared_cluster):
    topic, successor = place(shared_cluster, [1, 2]), shared_cluster.brokers[2]
    former = leading(shared_cluster.brokers[1], topic)
    hand_over(former, topic, [2, 1])
    epoch = former.await_state(topic, leader=2).leader_epoch
    eventually(lambda: former.offset_at(topic, LATEST).error_code, "node 1 steps down")

    def check(response, result, code, names_leader, gives_address):
        assert result.error_code == code
        if names_leader:
            assert vars(result.current_leader) == {"leader_id": 2, "leader_epoch": epoch}
        addresses = [(n.node_id, n.host, n.port) for n in response.node_endpoints]
        assert addresses == ([(2, successor.host, successor.port)] if gives_address else [])

    for version in range(9, 14):
        response = former.request("Produce", version, **produce_request(topic, {0: batch([b"a"])}))
        [result] = response.responses[0].partition_responses
        check(response, result, wire.NOT_LEADER_OR_FOLLOWER, version >= 10, version >= 10)
    for version in range(15, 19):
        response = former.request("Fetch", version, **fetch_request(topic, {0: 0}, epoch=epoch - 1))
        result = by_partition(response)[0]
        check(response, result, wire.FENCED_LEADER_EPOCH, version >= 16, version >= 16)


def test_a_leader_that_steps_down_fails_its_waiting_produces(start_cluster):
    cluster = start_cluster(3, dedicated_controller=True, settings=LONG_TIMEOUTS)
    topic = place(cluster, [1, 2, 3])
    producer = leading(cluster.brokers[1], topic)
    cluster.brokers[3].freeze()
    waiting = producer.send_request("Produce", **produce_request(topic, {0: batch([b"waiting"])}))
    eventually(lambda: cluster.brokers[2].log_bytes(topic.name), "one follower has the batch")
    hand_over(Admin(cluster.brokers[2]), topic, [2, 1, 3])
    [result] = producer.read_response(waiting).responses[0].partition_responses
    assert (result.error_code, result.base_offset) == (wire.NOT_LEADER_OR_FOLLOWER, -1)
    assert result.current_leader.leader_id == 2


def test_a_duplicate_under_acks_all_waits_for_the_high_watermark(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True, settings=LONG_TIMEOUTS)
    topic, follower = place(cluster, [1, 2]), cluster.brokers[2]
    leader = leading(cluster.brokers[1], topic)
    records = batch([b"once"], leader.new_producer_id(), 0, 0)
    follower.freeze()
    assert leader.append(topic, records, acks=1) == 0
    assert leader.produce(topic.name, records, timeout_ms=200).error == wire.REQUEST_TIMED_OUT
    retry = leader.send_produce(topic.name, records, timeout_ms=30_000)
    follower.thaw()
    assert leader.produced(retry) == (wire.NONE, 0)
    assert leader.values(topic) == [b"once"]


def test_a_lagging_follower_leaves_the_isr_unfenced_and_returns_once_caught_up(start_cluster):
    cluster = start_cluster(
        2, dedicated_controller=True, settings=LONG_TIMEOUTS | {"replica.lag.time.max.ms": 1500}
    )
    topic, follower = place(cluster, [1, 2]), cluster.brokers[2]
    leader = leading(cluster.brokers[1], topic)
    follower.freeze()
    assert leader.append(topic, batch([b"waits for the shrink"])) == 0
    leader.await_state(topic, leader=1, isr=[1])
    assert leader.live_brokers() == {1, 2}
    follower.thaw()
    await_replicas(cluster, topic, [1, 2])


def test_below_the_minimum_isr_the_high_watermark_stands_still(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True)
    topic, (first, second) = (
        place(cluster, [1, 2], {"min.insync.replicas": 2}),
        cluster.brokers.values(),
    )
    leader = leading(first, topic)
    leader.append(topic, batch([b"committed"]))
    second.stop()
    leader.await_state(topic, isr=[1])
    assert leader.append(topic, batch([b"alone"]), acks=1) == 1
    assert leader.values(topic) == [b"committed"]
    # The replica that left the ISR has every committed record, so its election is clean.
    first.kill()
    cluster.start(second)
    Admin(second).await_state(topic, leader=2)
    cluster.start(first)
    await_replicas(cluster, topic, [1, 2])
    assert leading(second, topic).values(topic) == [b"committed"]
    assert not cluster.logged("unclean election")


def test_a_new_leader_never_shows_a_lower_high_watermark(start_cluster):
    cluster = start_cluster(3, dedicated_controller=True, settings=LONG_TIMEOUTS)
    topic = place(cluster, [1, 2, 3])
    former, successor = leading(cluster.brokers[1], topic), Admin(cluster.brokers[2])
    former.append(topic, batch([b"a", b"b"]))
    cluster.brokers[3].freeze()
    hand_over(successor, topic, [2, 1, 3])
    successor.await_state(topic, leader=2)
    for _ in range(50):
        latest, read = successor.offset_at(topic, LATEST), successor.read(topic)
        assert latest.offset == 2 or latest.error_code
        assert read.high_watermark in (2, -1)
    cluster.brokers[3].thaw()
    assert leading(cluster.brokers[2], topic).values(topic) == [b"a", b"b"]


@every_version("OffsetForLeaderEpoch")
def test_after_a_failover_the_old_epoch_ends_where_the_new_leaders_log_did(start_cluster, version):
    cluster = start_cluster(2, dedicated_controller=True)
    topic, (first, second) = (
        place(cluster, [1, 2], {"min.insync.replicas": 2}),
        cluster.brokers.values(),
    )
    former = leading(first, topic)
    former.append(topic, batch([b"a", b"b"]))
    old = former.leader_epoch(topic)
    second.stop()
    former.append(topic, batch([b"never copied"]), acks=1)
    first.kill()
    cluster.start(second)
    successor = Admin(second)
    new = successor.await_state(topic, leader=2).leader_epoch
    cluster.start(first)
    await_replicas(cluster, topic, [1, 2])
    assert successor.append(topic, batch([b"c"])) == 2
    ends = [successor.end_of_epoch(topic, asked, version, epoch=new) for asked in (old, new)]
    assert [(end.error_code, end.leader_epoch, end.end_offset) for end in ends] == [
        (wire.NONE, old, 2),
        (wire.NONE, new, 3),
    ]
    for epoch, code in (old, wire.FENCED_LEADER_EPOCH), (new + 1, wire.UNKNOWN_LEADER_EPOCH):
        assert successor.end_of_epoch(topic, old, version, epoch).error_code == code
    assert Admin(first).end_of_epoch(topic, old, version).error_code == wire.NOT_LEADER_OR_FOLLOWER
    assert b"never copied" not in first.log_bytes(topic.name)


def wipe(cluster, node, _topic):
    shutil.rmtree(node.data)
    node.format(cluster.id)


def remove_partition(_cluster, node, topic):
    shutil.rmtree(node.data / f"{topic.name}-0")


def cut_segment(_cluster, node, topic):
    os.truncate(node.segments(topic.name)[0], 1000)


@pytest.mark.parametrize("damage", [wipe, remove_partition, cut_segment])
def test_a_last_leader_that_returns_without_its_records_is_replicated_again_from_a_replica(
    start_cluster, damage
):
    cluster = start_cluster(2, dedicated_controller=True)
    topic = place(cluster, [1, 2], {"min.insync.replicas": 2, "segment.bytes": 100_000})
    first, second = cluster.brokers.values()
    sent, leader = [bytes([n]) * 40_000 for n in range(6)], leading(first, topic)
    for value in sent:
        leader.append(topic, batch([value]))
    second.stop()
    first.stop()
    damage(cluster, first, topic)
    cluster.start(first)
    cluster.start(second)
    await_replicas(cluster, topic, [1, 2])
    assert leading(cluster.leader(topic.name), topic).values(topic) == sent
