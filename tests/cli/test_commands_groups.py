"""`penstock group`, against groups that real clients form."""

import contextlib
import time

import pytest
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, TopicPartition

from admin import Admin
from clients import write
from cluster import eventually
from commands import Commands
from raw_client import fresh_name

HOUR = 3600


@pytest.fixture
def cli(shared_cluster):
    return Commands(shared_cluster)


def hourly(cluster, **placement):
    """A topic whose two partitions each have ten records, from ten hours old to one."""
    topic, now = cluster.create(2, **placement), time.time()
    times = [int((now - (10 - n) * HOUR) * 1000) for n in range(10)]
    records = [{"value": b"v", "partition": p, "timestamp": ms} for p in (0, 1) for ms in times]
    write(cluster, topic, records)
    return topic


def commit(cluster, group, topic, *offsets):
    with contextlib.closing(Consumer(cluster.client(group_id=group))) as consumer:
        positions = [TopicPartition(topic, *position) for position in enumerate(offsets)]
        eventually(lambda: consumer.commit(offsets=positions, asynchronous=False), "a commit")


def committed(cluster, group):
    admin = cluster.admin()
    reply = admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])[group]
    positions = sorted(reply.result(30).topic_partitions, key=lambda p: (p.topic, p.partition))
    return [position.offset for position in positions]


def about(hours):
    return pytest.approx(hours * HOUR, abs=HOUR / 4)


@contextlib.contextmanager
def member(cluster, group, topic, **settings):
    settings |= {"group_id": group, "enable_auto_commit": False, "client_id": "till"}
    with contextlib.closing(Consumer(cluster.client(**settings))) as consumer:
        consumer.subscribe([topic])
        eventually(lambda: [consumer.poll(0.1)] and consumer.assignment(), "an assignment")
        yield consumer


def test_lag_is_given_in_records_and_in_seconds(shared_cluster, cli):
    group, topic = fresh_name(), hourly(shared_cluster)
    commit(shared_cluster, group, topic, 7, 10)
    admin = shared_cluster.admin()
    summary = {
        "name": group,
        "type": "classic",
        "protocol_type": None,
        "state": "Empty",
        "coordinator": admin.describe_consumer_groups([group])[group].result(30).coordinator.id,
        "member_count": 0,
        "lag_records": 3,
        "lag_seconds": about(3),
    }
    assert summary in cli.json("group", "list")["groups"]
    both = {"topic": topic, "end_offset": 10, "member_id": None}
    assert cli.json("group", "describe", group) == summary | {
        "assignor": None,
        "last_rebalance": None,
        "members": [],
        "partitions": [
            {
                **both,
                "partition": 0,
                "committed_offset": 7,
                "lag_records": 3,
                "lag_seconds": about(3),
            },
            {**both, "partition": 1, "committed_offset": 10, "lag_records": 0, "lag_seconds": 0},
        ],
    }
    assert [group, "classic", "Empty", "0", "3"] in [row[:5] for row in cli.rows("group", "list")]
    assert [topic, "1", "10", "10", "0", "0.0", "-"] in cli.rows("group", "describe", group)

    [deletion] = admin.delete_records([TopicPartition(topic, 0, 9)]).values()
    deletion.result(10)
    assert cli.json("group", "describe", group)["lag_seconds"] == about(1)
    assert "__consumer_offsets" not in cli.raw("topic", "list").decode()
    assert "__consumer_offsets" in cli.raw("topic", "list", "--all").decode()
    assert "internal" in cli.refusal("topic", "delete", "__consumer_offsets", "--yes")


@pytest.mark.parametrize("rebalancing", ["classic", "consumer"])
def test_a_live_group_is_described_and_left_alone(shared_cluster, cli, rebalancing):
    group, topic = fresh_name(), hourly(shared_cluster)
    with member(
        shared_cluster, group, topic, group_protocol=rebalancing, group_instance_id="one"
    ) as live:
        live.commit(offsets=[TopicPartition(topic, 0, 4)], asynchronous=False)
        eventually(
            lambda: cli.json("group", "describe", group)["state"] == "Stable", "the group settles"
        )
        seen, me = cli.json("group", "describe", group), live.memberid()
        assert (seen["type"], seen["protocol_type"]) == (rebalancing, "consumer")
        assert seen["assignor"] == {"classic": "range", "consumer": "uniform"}[rebalancing]
        [described] = seen["members"]
        assert "127.0.0.1" in described.pop("host")
        assert described == {"member_id": me, "instance_id": "one", "client_id": "till"}
        owned = [(p["member_id"], p["lag_records"]) for p in seen["partitions"]]
        assert owned == [(me, 6), (me, 10)]
        assert me in seen["last_rebalance"]
        assert seen["last_rebalance"] in cli.raw("group", "describe", group).decode()
        assert "has members" in cli.refusal("group", "reset", group, "--to", "earliest", "--yes")
        assert "has members" in cli.refusal("group", "delete", group, "--yes")
        assert committed(shared_cluster, group) == [4]


@pytest.mark.parametrize("kind", ["connect", "consumer"])
def test_a_member_whose_assignment_cannot_be_read_is_still_shown(shared_cluster, cli, kind):
    group = fresh_name()
    cli.raw("group", "reset", group, "--topic", shared_cluster.create(), "--to", 0, "--yes")
    client = Admin(shared_cluster.brokers[cli.json("group", "describe", group)["coordinator"]])
    terms = {"protocol_type": kind, "protocols": [{"name": "own", "metadata": b"?"}]}
    waits = {"session_timeout_ms": 60_000, "rebalance_timeout_ms": 60_000}
    joined = client.request("JoinGroup", 3, group_id=group, **terms, **waits)
    me = {"member_id": joined.member_id}
    shares = [me | {"assignment": b"\0\0\x7f\xff\xff\xff"}]
    client.request(
        "SyncGroup", 2, group_id=group, generation_id=joined.generation_id, assignments=shares, **me
    )
    seen = cli.json("group", "describe", group)
    assert (seen["state"], seen["protocol_type"], seen["assignor"]) == ("Stable", kind, "own")
    assert [one["member_id"] for one in seen["members"]] == [joined.member_id]


def test_offsets_are_reset_to_an_end_an_offset_a_time_or_by_a_shift(shared_cluster, cli):
    group, topic = fresh_name(), hourly(shared_cluster)
    commit(shared_cluster, group, topic, 3, 5)
    for flags, expected in [
        ("--shift -4", [0, 1]),
        ("--shift 2", [2, 3]),
        ("--to latest", [10, 10]),
        ("--to-time 270m", [6, 6]),
        (f"--to 2 --topic {topic} --partition 1", [6, 2]),
        ("--to-time 1m", [10, 10]),
        ("--to earliest", [0, 0]),
        ("--to 99", [10, 10]),
    ]:
        cli.raw("group", "reset", group, *flags.split(), "--yes")
        assert committed(shared_cluster, group) == expected, flags


@pytest.mark.parametrize("rebalancing", ["classic", "consumer"])
def test_a_consumer_resumes_where_a_reset_put_it(shared_cluster, cli, rebalancing):
    group, topic = fresh_name(), hourly(shared_cluster)
    with member(shared_cluster, group, topic, group_protocol=rebalancing):
        pass
    assert "no offsets" in cli.refusal("group", "reset", group, "--to", 8, "--yes")
    cli.raw("group", "reset", group, "--topic", topic, "--to", 8, "--yes")
    settings = shared_cluster.client(group_id=group, group_protocol=rebalancing)
    with contextlib.closing(Consumer(settings)) as consumer:
        consumer.subscribe([topic])
        assert consumer.poll(60).offset() == 8


def test_a_reset_shows_its_plan_and_waits_for_consent(shared_cluster, cli):
    group, topic = fresh_name(), hourly(shared_cluster)
    commit(shared_cluster, group, topic, 3)
    reset = ["group", "reset", group, "--to", 1]
    step = {"topic": topic, "partition": 0, "from_offset": 3, "to_offset": 1, "lag_records": 9}
    assert cli.json(*reset, "--dry-run") == {"name": group, "dry_run": True, "partitions": [step]}
    assert "--yes" in cli.refusal(*reset)
    status, shown = cli.answering("n", *reset)
    assert status == 1 and [topic, "0", "3", "1", "9"] in map(str.split, shown.splitlines())
    assert "to shift" in cli.refusal("group", "reset", group, "--shift", 1, "-t", topic, "-y")
    assert committed(shared_cluster, group) == [3]
    assert cli.answering("yes", *reset)[0] == 0
    assert committed(shared_cluster, group) == [1]


def test_a_group_is_made_by_a_reset_and_deleted_with_consent(shared_cluster, cli):
    group, topic = fresh_name() + "\x1b[2J", hourly(shared_cluster)
    for command in ["describe"], ["delete", "-y"], ["reset", "--to", 0, "-y"]:
        assert "does not exist" in cli.refusal("group", *command, group)
    cli.raw("group", "reset", group, "--topic", topic, "--to", "latest", "--yes")
    assert b"\x1b" not in cli.raw("group", "list")
    assert "--yes" in cli.refusal("group", "delete", group)
    assert committed(shared_cluster, group) == [10, 10]
    assert cli.json("group", "delete", group, "--yes") == {"deleted": [group]}
    assert committed(shared_cluster, group) == []
    assert group not in [listed["name"] for listed in cli.json("group", "list")["groups"]]


def test_a_group_is_found_after_its_coordinator_dies_and_lost_lag_is_unknown(start_cluster):
    cluster = start_cluster(3)
    cli, topic = Commands(cluster), cluster.create(3)
    commit(cluster, "billing", topic, 0, 0, 0)
    lost = cluster.brokers[cli.json("group", "describe", "billing")["coordinator"]]
    lost.kill()
    for node in cluster.brokers.values():
        if node.running:
            eventually(lambda node=node: lost.id not in Admin(node).live_brokers(), "a fence")
    seen = cli.json("group", "describe", "billing")
    assert seen["coordinator"] != lost.id and seen["lag_records"] is None
    assert sorted(str(p["lag_records"]) for p in seen["partitions"]) == ["0", "0", "None"]
