"""The quotas on request time and on partitions that are created and deleted."""

import time

import pytest

import wire
from access import ALL, TOPIC, acl
from admin import await_replicas, place
from clients import numbered, write
from commands import Commands
from raw_client import RawClient, fresh_name, new_topic
from secured import seen_by

# Any request takes more than this share of a second.
TINY_PERCENTAGE = 0.000001


@pytest.fixture
def user(operator):
    name = operator.new_user()
    operator.grant(acl(name, ALL, TOPIC, "*"))
    return name


def test_request_time_pauses_a_client_and_spares_its_neighbour(acl_cluster, operator, user):
    operator.limit({"user": user}, request_percentage=TINY_PERCENTAGE)
    assert operator.quotas("user", user) == {"request_percentage": TINY_PERCENTAGE}
    client, started = RawClient(seen_by(acl_cluster, user)), time.monotonic()
    throttles = [client.request("Metadata", topics=[]).throttle_time_ms for _ in range(4)]
    # Each request costs the most that one can, a second, and the first second is free.
    assert any(throttles) and time.monotonic() - started >= sum(throttles[:-1]) / 1100
    assert not any(operator.request("Metadata", topics=[]).throttle_time_ms for _ in range(4))
    operator.limit({"user": user}, request_percentage=1000)
    client = RawClient(seen_by(acl_cluster, user))
    assert not any(client.request("Metadata", topics=[]).throttle_time_ms for _ in range(50))


def test_every_kind_of_response_reports_the_throttle(acl_cluster, operator, user):
    operator.limit({"user": user}, request_percentage=TINY_PERCENTAGE)
    node = seen_by(acl_cluster, user)
    asked = [
        ("Metadata", 2, {"topics": []}),
        ("Metadata", 3, {"topics": []}),
        ("Metadata", None, {"topics": []}),
        ("ListGroups", 1, {}),
        ("DescribeCluster", None, {}),
        ("FindCoordinator", 0, {"key": "g"}),
        ("Fetch", None, {"max_wait_ms": 0}),
    ]
    clients = [RawClient(node) for _ in range(len(asked) + 8)]
    for _ in range(8):
        clients.pop().request("Metadata", topics=[])
    for client, (api, version, fields) in zip(clients, asked, strict=True):
        response = client.request(api, version, **fields)
        if (api, version) == ("Metadata", 2):
            assert len(response.brokers) == 1
        elif api == "FindCoordinator":
            assert response.error_code == wire.GROUP_AUTHORIZATION_FAILED
        else:
            assert 0 < response.throttle_time_ms < 20_000, (api, version)


def test_replication_spends_no_request_time(start_cluster):
    cluster = start_cluster(2)
    commands, topic = Commands(cluster), place(cluster, [1, 2], {"min.insync.replicas": 2})
    commands.raw("quota", "set", "--client-id", "writer", "--request-time", "1000%")
    commands.raw("quota", "set", "--default-client-id", "--request-time", TINY_PERCENTAGE)
    # At one fetch a second, these batches would take far longer than the producer waits.
    write(cluster, topic.name, numbered(1000), client_id="writer", batch_num_messages=1)
    cluster.client_security = {"client.id": "writer"}
    await_replicas(cluster, topic, [1, 2])


def test_mutations_past_the_burst_are_refused_until_they_are_paid_for(acl_cluster, operator, user):
    operator.limit({"user": user}, controller_mutation_rate=0.01)
    client, name = RawClient(seen_by(acl_cluster, user)), fresh_name()
    # What is only validated, or is refused, costs nothing.
    assert client.try_create(new_topic(name, 50), validate_only=True).error_code == wire.NONE
    assert client.try_create(new_topic(name, 50, 9)).error_code == wire.INVALID_REPLICATION_FACTOR
    both = client.request("CreateTopics", topics=[new_topic(name, 3), new_topic(fresh_name())])
    assert [it.error_code for it in both.topics] == [wire.NONE, wire.THROTTLING_QUOTA_EXCEEDED]
    assert 200_000 < both.throttle_time_ms <= 300_000
    again = RawClient(seen_by(acl_cluster, user))
    [grown] = again.request("CreatePartitions", topics=[{"name": name, "count": 4}]).results
    assert grown.error_code == again.delete(name).error_code == wire.THROTTLING_QUOTA_EXCEEDED
    assert again.describe(fresh_name(), create=True).error_code == wire.UNKNOWN_TOPIC_OR_PARTITION
    operator.create()
    # An older client cannot be refused, so it is served and then paused.
    old = again.request("DeleteTopics", 4, topic_names=[name], timeout_ms=30_000)
    assert old.responses[0].error_code == wire.NONE and old.throttle_time_ms > 500_000


def test_the_commands_set_show_and_remove_both_quotas(single):
    commands = Commands(single)
    commands.raw("quota", "set", "--user", "a", "--request-time", "12.5%", "--mutations", "0.5/s")
    assert commands.rows("quota", "list")[1][-2:] == ["12.5%", "0.5/s"]
    commands.raw("quota", "remove", "--user", "a", "--mutations", "--yes")
    [left] = commands.json("quota", "list")["quotas"]
    assert (left["request_percentage"], left["mutations_per_second"]) == (12.5, None)
    assert "above zero" in commands.refusal("quota", "set", "--user", "a", "--mutations", "nan")
