"""`profile cache` over the Kafka listener: several nodes, ACLs, and which groups get an alarm."""

import json
import signal

import pytest
from confluent_kafka import Consumer, TopicPartition

import wire
from clients import write
from cluster import eventually
from commands import Commands
from members import Classic, Group
from messages import CACHE_REPORT_TAG
from monitoring import Scrape, with_http
from page_cache import kept_mapped
from raw_client import RawClient, Topic

PROFILE = ("profile", "cache", "--watch", "0")
RECORDS = [bytes(8 << 10)] * 16


def commit(cluster, group, topic, offset):
    consumer = Consumer(cluster.client(group_id=group))
    consumer.commit(offsets=[TopicPartition(topic, 0, offset)], asynchronous=False)
    consumer.close()


def profile_until(cli, holds, *flags):
    """A node may answer from a recent scan, so a change takes a moment to show."""
    return eventually(lambda: holds(it := cli.json(*PROFILE, *flags)) and it, "the profile has it")


def groups(report):
    return {group["group"]: group for group in report["groups"]}


def test_every_node_is_profiled_with_a_total_for_each_topic(shared_cluster):
    cluster, cli = shared_cluster, Commands(shared_cluster)
    topic = cluster.create(3, 3)
    write(cluster, topic, [{"value": RECORDS[0], "partition": n % 3} for n in range(30)])
    size = sum(len(cluster.brokers[1].log_bytes(topic, index)) for index in range(3))
    report = profile_until(
        cli, lambda it: it["topic_totals"][0]["size_bytes"] == 3 * size, "--topic", topic
    )
    [total], replicas = report["topic_totals"], report["partitions"]
    assert (total["topic"], total["replicas"], total["leader_size_bytes"]) == (topic, 9, size)
    assert total["resident_bytes"] == sum(one["resident_bytes"] for one in replicas)
    places = [(one["partition"], one["node_id"]) for one in replicas]
    assert places == [(index, node) for index in range(3) for node in (1, 2, 3)]
    assert [(it["node_id"], it["error"]) for it in report["nodes"]] == [
        (n, None) for n in (1, 2, 3)
    ]
    assert report["size_bytes"] == sum(node["size_bytes"] for node in report["nodes"])
    assert (report["node_id"], report["partition_count"]) == (None, 9)

    one = cli.json(*PROFILE, "--topic", topic, "--broker", 2)
    assert (one["node_id"], one["topic_totals"][0]["size_bytes"]) == (2, size)
    rows = cli.rows(*PROFILE, "--topic", topic)
    assert [row[1] for row in rows if row[:1] == [f"{topic}-0"]] == ["1", "2", "3"]
    assert [topic, "9"] in [row[:2] for row in rows]
    assert "no partition of topic absent" in cli.refusal(*PROFILE, "--topic", "absent")
    assert "longer than the 249 bytes" in cli.refusal(*PROFILE, "--topic", "x" * 5000)


def test_a_follower_has_groups_only_once_a_consumer_fetches_from_it(start_cluster):
    selector = "org.apache.kafka.common.replica.RackAwareReplicaSelector"
    cluster = start_cluster(settings={"replica.selector.class": selector})
    cli = Commands(cluster)
    topic = cluster.create(on=[1, 2, 3])
    write(cluster, topic, RECORDS)
    commit(cluster, "readers", topic, 4)

    def with_groups(report):
        return [one["node_id"] for one in report["partitions"] if one["groups"]]

    assert with_groups(profile_until(cli, with_groups, "--topic", topic)) == [1]
    follower = RawClient(cluster.brokers[3])
    handle = Topic(topic, follower.describe(topic).topic_id)
    eventually(lambda: follower.read(handle).records, "the follower serves a consumer")
    report = profile_until(cli, lambda it: with_groups(it) == [1, 3], "--topic", topic)
    assert groups(report)["readers"]["lag_records"] == len(RECORDS) - 4


def test_a_node_that_is_down_is_named_and_the_others_are_reported(start_cluster):
    cluster = start_cluster()
    cli, topic = Commands(cluster), cluster.create(1, 3)
    write(cluster, topic, RECORDS)
    cluster.brokers[3].kill()
    report = cli.json(*PROFILE, "--topic", topic)
    assert [node["error"] is None for node in report["nodes"]] == [True, True, False]
    assert report["topic_totals"][0]["replicas"] == 2
    eventually(
        lambda: b"Node 3 is left out: broker 3 is down" in cli.raw(*PROFILE), "node 3 is fenced"
    )
    assert "broker 3 is down" in cli.refusal(*PROFILE, "--broker", 3)


def test_a_malformed_query_is_refused(client):
    response = client.request("DescribeLogDirs", topics=[], empty_tag=CACHE_REPORT_TAG)
    assert response.error_code == wire.INVALID_REQUEST


@pytest.fixture
def cluster(start_cluster):
    """One node, whose records stay cached."""
    cluster = start_cluster(1, settings=with_http())
    with kept_mapped(lambda: cluster.brokers[1].data.glob("topic-*/*.log")):
        yield cluster


def test_a_group_that_has_left_an_idle_topic_falls_as_another_topic_is_written(cluster):
    cli, node = Commands(cluster), cluster.brokers[1]
    idle, busy = cluster.create(), cluster.create()
    write(cluster, idle, RECORDS)
    left, finished = (Classic(Group(node)).settle_alone() for _ in range(2))
    assert left.commit(idle, 4) == finished.commit(idle, len(RECORDS)) == wire.NONE
    assert left.leave() == finished.leave() == wire.NONE
    write(cluster, busy, RECORDS * 8)
    found = groups(cli.json(*PROFILE))
    assert (found[left.name]["outlook"], found[left.name]["is_stopped"]) == ("falling", True)
    assert (found[finished.name]["outlook"], found[finished.name]["is_stopped"]) == ("safe", False)
    assert b"stopped, falls out in" in cli.raw(*PROFILE)
    eventually(
        lambda: 0 < Scrape(node)("group_cache_seconds_left", group=left.name) < float("inf"),
        "the metric has the forecast",
    )


def test_a_slow_group_falls_and_one_that_is_between_commits_never_does(cluster):
    cli, node, topic, end = Commands(cluster), cluster.brokers[1], cluster.create(), 0
    slow, steady = Group(node), Group(node)

    def step():
        nonlocal end
        assert slow.commit(topic, end // 8) == steady.commit(topic, end) == wire.NONE
        write(cluster, topic, RECORDS)
        end += len(RECORDS)
        found = groups(cli.json(*PROFILE))
        outlooks = [found.get(group.name, {}).get("outlook") for group in (slow, steady)]
        assert outlooks[1] in (None, "unknown", "safe")
        return outlooks == ["falling", "safe"] and found

    found = eventually(step, "both rates are measured")
    assert not found[slow.name]["is_stopped"] and found[steady.name]["lag_records"] > 0


def test_an_interrupted_watch_prints_what_it_has(cluster):
    cli, topic = Commands(cluster), cluster.create()
    write(cluster, topic, RECORDS)
    commit(cluster, "silent", topic, 4)
    with cli.started("profile", "cache", "--json") as process:
        assert b"waiting for commits from 1 of 1 groups" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        report = json.load(process.stdout)
        assert process.wait() == 0
    assert groups(report)["silent"]["outlook"] == "unknown"
    assert report["notes"] == ["Watching the groups ended early: interrupted"]
