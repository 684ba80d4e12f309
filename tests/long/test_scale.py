"""Measures a node at a large size and at a tenth of it: connections, partitions, metadata and
the state of coordinators and producers."""

import contextlib
import resource
import tempfile
import time

import busy_groups
import floods
import producer_flood
import pytest

import wire
from batches import values_in
from cluster import Cluster, eventually
from raw_client import RawClient, Topic, by_partition, fetch_request, new_topic, produce_request
from wire import batch

TOPIC_PARTITIONS = 1000


@contextlib.contextmanager
def timed(figures, name):
    start = time.monotonic()
    yield
    figures[f"{name} s"] = round(time.monotonic() - start, 2)


def connections(root, count, figures):
    """Each connection writes a record and stays open."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with Cluster(root, settings={"socket.listen.backlog.size": 4096}) as cluster:
        node, topic = cluster.brokers[1], cluster.create()
        with timed(figures, "connect and write"):
            clients = [wire.Connection(node) for _ in range(count)]
            assert all(
                client.produce(topic, batch([b"x"])).error == wire.NONE for client in clients
            )
        figures["MiB"] = round(node.anonymous_mib)


def read_back(node, topics):
    client, starts = (
        eventually(lambda: RawClient(node), "the node listens"),
        dict.fromkeys(range(1000), 0),
    )

    def is_whole(topic):
        found = by_partition(client.request("Fetch", **fetch_request(topic, starts))).values()
        return all(not one.error_code and values_in(one.records) == [b"x"] for one in found)

    for topic in topics:
        eventually(lambda topic=topic: is_whole(topic), "every partition has its record", 600)


def partitions(root, count, figures):
    """Under a limit of 20,000 descriptors, each partition keeps a record through a crash."""
    cluster = Cluster(root)
    node = cluster.brokers[1]
    node.launcher = ["prlimit", "--nofile=20000"]
    with cluster:
        client, topics = RawClient(node), []
        with timed(figures, "create and write"):
            for number in range(count // TOPIC_PARTITIONS):
                created = client.try_create(new_topic(f"t{number}", TOPIC_PARTITIONS))
                topics.append(Topic(created.name, created.topic_id))
                records = dict.fromkeys(range(TOPIC_PARTITIONS), batch([b"x"]))
                [answer] = client.request(
                    "Produce", **produce_request(topics[-1], records)
                ).responses
                assert {one.error_code for one in answer.partition_responses} == {wire.NONE}
        figures["MiB"] = round(node.anonymous_mib)
        node.kill()
        with timed(figures, "restart and read"):
            node.start()
            read_back(node, topics)


def metadata(root, count, figures):
    """The partitions are on a frozen broker, so that no disk has to hold them."""
    settings = {"broker.session.timeout.ms": 600_000}
    settings["metadata.log.max.record.bytes.between.snapshots"] = count
    with Cluster(root, 2, dedicated_controller=True, settings=settings) as cluster:
        controller, client = cluster.nodes[100], RawClient(cluster.brokers[1])
        cluster.brokers[2].freeze()
        with timed(figures, "create"):
            for first in range(0, count, 50 * TOPIC_PARTITIONS):
                on = [[2]] * TOPIC_PARTITIONS
                topics = [new_topic(f"t{first}-{n}", -1, -1, on=on) for n in range(50)]
                created = client.request("CreateTopics", topics=topics, timeout_ms=25_000).topics
                assert {one.error_code for one in created} == {wire.NONE}
        controller.kill()
        with timed(figures, "restart and decide"):
            controller.start()
            assert client.try_create(new_topic("after", -1, -1, on=[[1]])).error_code == wire.NONE
        figures["controller MiB"] = round(controller.anonymous_mib)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("divisor", [10, 1])
@pytest.mark.parametrize(
    ("measure", "size"), [(connections, 10_000), (partitions, 50_000), (metadata, 1_000_000)]
)
def test_a_node_works_at_a_large_size(measure, size, divisor):
    # pytest would keep its own temporary directory, with 50,000 partitions in it.
    with tempfile.TemporaryDirectory() as root:
        measure(root, size // divisor, figures := {})
    print(measure.__name__, size // divisor, figures)


@pytest.mark.timeout(1800)
def test_a_bystander_produces_beside_busy_groups():
    with tempfile.TemporaryDirectory() as root:
        busy_groups.measure(root)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("kind", "count"),
    [(floods.groups, 50_000), (floods.offsets, 10_000), (floods.transactional_ids, 1_000_000)],
)
def test_ten_times_the_usual_coordinator_state_fits_the_default_limits(tmp_path, kind, count):
    assert floods.measure(tmp_path, kind, count, padding=0, cap_mib=1024) == 0


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("kind", "count", "padding"),
    [
        (floods.groups, 22_000, 32_000),
        (floods.offsets, 1700, 4000),
        (floods.transactional_ids, 22_000, 32_000),
    ],
)
def test_a_flood_of_ten_times_a_limit_is_refused(tmp_path, kind, count, padding):
    assert floods.measure(tmp_path, kind, count, padding, cap_mib=512, limit_mib=64) > count * 0.8


@pytest.mark.timeout(1800)
def test_a_flood_of_ten_times_the_limit_on_producers_is_refused(tmp_path):
    codes = producer_flood.measure(tmp_path, producers=10_000, cap_mib=1024)
    assert codes == {wire.NONE: 1_000_000, wire.THROTTLING_QUOTA_EXCEEDED: 9_000_000}
