"""Byte rates by user and client id, and limits on connections by address."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import wire
from access import ALL, TOPIC, SecurityAdmin, acl
from cluster import eventually
from raw_client import (
    BROKER_RESOURCE,
    RawClient,
    by_partition,
    every_version,
    fetch_request,
    produce_request,
)
from secured import await_log, seen_by

RATE = 200_000
BATCH = wire.batch([b"x" * 10_000])
# These requests use 2.5 seconds of the quota, of which the first second is free.
REQUESTS = 50
KEYS = {"Produce": "producer_byte_rate", "Fetch": "consumer_byte_rate"}
both_ways = pytest.mark.parametrize("api", KEYS)


@pytest.fixture
def topic(operator):
    topic = operator.create()
    operator.grant(acl("*", ALL, TOPIC, topic.name))
    operator.append(topic, BATCH)
    return topic


def move(client, api, topic):
    """Transfers one batch, and returns the seconds of throttle that come with the response."""
    if api == "Produce":
        response = client.request(api, **produce_request(topic, {0: BATCH}))
        assert response.responses[0].partition_responses[0].error_code == wire.NONE
    else:
        response = client.request(api, **fetch_request(topic, {0: 0}, each_bytes=1))
        assert len(by_partition(response)[0].records) == len(BATCH)
    return response.throttle_time_ms / 1000


def least_time(requests, unpaid):
    """`unpaid` requests are answered before their pause is served."""
    return ((requests - unpaid) * len(BATCH) - RATE) / (RATE * 1.1)


@both_ways
@pytest.mark.parametrize("kind", ["user", "client-id"])
def test_connections_on_all_shards_share_a_quota_that_spares_their_neighbour(
    acl_cluster, operator, topic, api, kind
):
    user = operator.new_user()
    operator.limit({kind: user}, **{KEYS[api]: RATE})
    clients = [RawClient(seen_by(acl_cluster, user)) for _ in range(5)]
    neighbour = RawClient(seen_by(acl_cluster, "alice"))

    def work(client):
        client.client_id = user
        return [move(client, api, topic) for _ in range(REQUESTS // len(clients))]

    with ThreadPoolExecutor(len(clients)) as pool:
        started, jobs = time.monotonic(), [pool.submit(work, client) for client in clients]

        def is_done():
            assert move(neighbour, api, topic) == 0
            return all(job.done() for job in jobs) and time.monotonic()

        elapsed = eventually(is_done, "the work is done") - started
    assert all(sum(job.result()[:-1]) <= elapsed + 0.02 for job in jobs), "each pause is served"
    assert elapsed >= least_time(REQUESTS, len(clients))


@both_ways
def test_connecting_again_does_not_escape_a_quota(acl_cluster, operator, topic, api):
    user = operator.new_user()
    operator.limit({"user": user}, **{KEYS[api]: RATE})
    node, started = seen_by(acl_cluster, user), time.monotonic()
    for _ in range(REQUESTS):
        move(RawClient(node), api, topic)
    assert time.monotonic() - started >= least_time(REQUESTS, 1)


@both_ways
def test_the_throttle_is_the_debt_and_ends_with_the_quota(acl_cluster, operator, topic, api):
    user = operator.new_user()
    operator.limit({"user": user}, **{KEYS[api]: 100})
    client, started = RawClient(seen_by(acl_cluster, user)), time.monotonic()
    told = move(client, api, topic)
    owed = len(BATCH) / 100 - 1
    # A produce also pays for its header, and a node that is under a second old has less to give.
    assert owed - (time.monotonic() - started) - 0.01 <= told <= owed + 2
    operator.limit({"user": user}, **{KEYS[api]: None})
    assert move(client, api, topic) == 0


def test_followers_are_not_held_to_the_quota_of_the_user_that_they_share(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True)
    name = cluster.create(on=[1, 2])
    operator = SecurityAdmin(cluster.brokers[1])
    operator.limit({"user": None}, consumer_byte_rate=10)
    assert operator.produce(name, BATCH).error == wire.NONE
    assert wire.Connection(cluster.brokers[1]).fetch(name, 0).records
    cluster.brokers[2].stop()
    cluster.start(cluster.brokers[2])
    assert operator.produce(name, BATCH).error == wire.NONE
    eventually(
        lambda: len(cluster.brokers[2].log_bytes(name)) == 2 * len(BATCH), "the log is copied"
    )


@every_version("AlterClientQuotas")
def test_quotas_are_set_described_and_removed(operator, version):
    user = operator.new_user()
    alone, paired = {"user": user}, {"user": user, "client-id": None}
    assert operator.try_limit(alone, version, True, producer_byte_rate=5) == wire.NONE
    assert operator.try_limit(paired, version, consumer_byte_rate=7) == wire.NONE
    assert operator.quotas("user", user, version) == {"consumer_byte_rate": 7}
    assert operator.quotas("user", user, version, strict=True) == {}
    for entity, rates in [
        (alone, {"request_percentage": 0}),
        (alone, {"connection_creation_rate": 5}),
        (alone, {"producer_byte_rate": -1}),
        (alone, {"producer_byte_rate": float("nan")}),
        ({"ip": "a-name"}, {"connection_creation_rate": 5}),
        ({}, {"producer_byte_rate": 5}),
    ]:
        assert operator.try_limit(entity, version, **rates) == wire.INVALID_REQUEST
    assert operator.try_limit(paired, version, consumer_byte_rate=None) == wire.NONE
    assert operator.quotas("user", user, version) == {}


def admitted(node):
    try:
        client = RawClient(node)
        return client.request("ApiVersions", 0) and client
    except ConnectionError:
        return None


def test_an_address_may_have_only_so_many_connections(start_cluster):
    cluster = start_cluster(1)
    node = cluster.brokers[1]
    operator = SecurityAdmin(node)
    assert operator.change("", {"max.connections.per.ip": 3}, BROKER_RESOURCE) == wire.NONE
    held = [eventually(lambda: admitted(node), "there is room") for _ in range(2)]
    assert not admitted(node)
    await_log(cluster, lambda: admitted(node), "max.connections.per.ip")
    held.pop().close()
    held.append(eventually(lambda: admitted(node), "a closed connection makes room"))
    overrides = {"max.connections.per.ip.overrides": "127.0.0.1:4,127.0.0.2:0"}
    assert operator.change("", overrides, BROKER_RESOURCE) == wire.NONE
    held.append(eventually(lambda: admitted(node), "the override makes room"))
    assert not admitted(node)


def test_an_address_may_connect_only_so_often(start_cluster):
    cluster = start_cluster(1)
    node = cluster.brokers[1]
    SecurityAdmin(node).limit({"ip": "127.0.0.1"}, connection_creation_rate=5)
    started = time.monotonic()
    count = sum(bool(admitted(node)) for _ in range(100))
    assert 1 <= count <= 5 * (time.monotonic() - started + 1) + 1
    await_log(cluster, lambda: admitted(node), "connection_creation_rate")
    eventually(lambda: admitted(node), "the client is let in again")
