"""Byte rates by user and client id, and limits on connections by address."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import wire
from access import ALL, TOPIC, Warden, acl
from cluster import eventually
from peer import BROKER_RESOURCE, Peer, by_partition, every_version, fetch_request, produce_request
from secured import await_log, seen_by

RATE = 200_000
BATCH = wire.batch([b"x" * 10_000])
# Two and a half seconds of the quota, of which the first is free.
REQUESTS = 50
KEYS = {"Produce": "producer_byte_rate", "Fetch": "consumer_byte_rate"}
both_ways = pytest.mark.parametrize("api", KEYS)


@pytest.fixture
def warden(guarded):
    return Warden(guarded.brokers[1])


@pytest.fixture
def topic(warden):
    topic = warden.create()
    warden.grant(acl("*", ALL, TOPIC, topic.name))
    warden.append(topic, BATCH)
    return topic


def move(peer, api, topic):
    """Moves one batch, and returns the seconds of throttle that come with the response."""
    if api == "Produce":
        response = peer.ask(api, **produce_request(topic, {0: BATCH}))
        assert response.responses[0].partition_responses[0].error_code == wire.NONE
    else:
        response = peer.ask(api, **fetch_request(topic, {0: 0}, each_bytes=1))
        assert len(by_partition(response)[0].records) == len(BATCH)
    return response.throttle_time_ms / 1000


def least_time(requests, unpaid):
    """`unpaid` requests are answered before their pause is served."""
    return ((requests - unpaid) * len(BATCH) - RATE) / (RATE * 1.1)


@both_ways
@pytest.mark.parametrize("kind", ["user", "client-id"])
def test_connections_on_all_shards_share_a_quota_that_spares_their_neighbour(
    guarded, warden, topic, api, kind
):
    user = warden.new_user()
    warden.limit({kind: user}, **{KEYS[api]: RATE})
    peers = [Peer(seen_by(guarded, user)) for _ in range(5)]
    neighbour = Peer(seen_by(guarded, "alice"))

    def work(peer):
        peer.client_id = user
        return [move(peer, api, topic) for _ in range(REQUESTS // len(peers))]

    with ThreadPoolExecutor(len(peers)) as pool:
        started, jobs = time.monotonic(), [pool.submit(work, peer) for peer in peers]

        def is_done():
            assert move(neighbour, api, topic) == 0
            return all(job.done() for job in jobs) and time.monotonic()

        elapsed = eventually(is_done, "the work is done") - started
    assert all(sum(job.result()[:-1]) <= elapsed + 0.02 for job in jobs), "each pause is served"
    assert elapsed >= least_time(REQUESTS, len(peers))


@both_ways
def test_connecting_again_does_not_escape_a_quota(guarded, warden, topic, api):
    user = warden.new_user()
    warden.limit({"user": user}, **{KEYS[api]: RATE})
    node, started = seen_by(guarded, user), time.monotonic()
    for _ in range(REQUESTS):
        move(Peer(node), api, topic)
    assert time.monotonic() - started >= least_time(REQUESTS, 1)


@both_ways
def test_the_throttle_is_the_debt_and_ends_with_the_quota(guarded, warden, topic, api):
    user = warden.new_user()
    warden.limit({"user": user}, **{KEYS[api]: 100})
    peer, started = Peer(seen_by(guarded, user)), time.monotonic()
    told = move(peer, api, topic)
    owed = len(BATCH) / 100 - 1
    # A produce also pays for its header, and a node that is under a second old has less to give.
    assert owed - (time.monotonic() - started) - 0.01 <= told <= owed + 2
    warden.limit({"user": user}, **{KEYS[api]: None})
    assert move(peer, api, topic) == 0


def test_followers_are_not_held_to_the_quota_of_the_user_that_they_share(form):
    cluster = form(2, lone_controller=True)
    name = cluster.create(on=[1, 2])
    warden = Warden(cluster.brokers[1])
    warden.limit({"user": None}, consumer_byte_rate=10)
    assert warden.produce(name, BATCH).error == wire.NONE
    assert wire.Connection(cluster.brokers[1]).fetch(name, 0).records
    cluster.brokers[2].stop()
    cluster.start(cluster.brokers[2])
    assert warden.produce(name, BATCH).error == wire.NONE
    eventually(lambda: len(cluster.brokers[2].log_bytes(name)) == 2 * len(BATCH), "it is copied")


@every_version("AlterClientQuotas")
def test_quotas_are_set_described_and_removed(warden, version):
    user = warden.new_user()
    alone, paired = {"user": user}, {"user": user, "client-id": None}
    assert warden.try_limit(alone, version, True, producer_byte_rate=5) == wire.NONE
    assert warden.try_limit(paired, version, consumer_byte_rate=7) == wire.NONE
    assert warden.quotas("user", user, version) == {"consumer_byte_rate": 7}
    assert warden.quotas("user", user, version, strict=True) == {}
    for entity, rates in [
        (alone, {"request_percentage": 5}),
        (alone, {"connection_creation_rate": 5}),
        (alone, {"producer_byte_rate": -1}),
        (alone, {"producer_byte_rate": float("nan")}),
        ({"ip": "a-name"}, {"connection_creation_rate": 5}),
        ({}, {"producer_byte_rate": 5}),
    ]:
        assert warden.try_limit(entity, version, **rates) == wire.INVALID_REQUEST
    assert warden.try_limit(paired, version, consumer_byte_rate=None) == wire.NONE
    assert warden.quotas("user", user, version) == {}


def admitted(node):
    try:
        peer = Peer(node)
        return peer.ask("ApiVersions", 0) and peer
    except ConnectionError:
        return None


def test_an_address_may_have_only_so_many_connections(form):
    cluster = form(1)
    node = cluster.brokers[1]
    warden = Warden(node)
    assert warden.change("", {"max.connections.per.ip": 3}, BROKER_RESOURCE) == wire.NONE
    held = [eventually(lambda: admitted(node), "there is room") for _ in range(2)]
    assert not admitted(node)
    await_log(cluster, lambda: admitted(node), "max.connections.per.ip")
    held.pop().close()
    held.append(eventually(lambda: admitted(node), "a closed connection makes room"))
    overrides = {"max.connections.per.ip.overrides": "127.0.0.1:4,127.0.0.2:0"}
    assert warden.change("", overrides, BROKER_RESOURCE) == wire.NONE
    held.append(eventually(lambda: admitted(node), "the override makes room"))
    assert not admitted(node)


def test_an_address_may_connect_only_so_often(form):
    cluster = form(1)
    node = cluster.brokers[1]
    Warden(node).limit({"ip": "127.0.0.1"}, connection_creation_rate=5)
    started = time.monotonic()
    count = sum(bool(admitted(node)) for _ in range(100))
    assert 1 <= count <= 5 * (time.monotonic() - started + 1) + 1
    await_log(cluster, lambda: admitted(node), "connection_creation_rate")
    eventually(lambda: admitted(node), "it is let in again")
