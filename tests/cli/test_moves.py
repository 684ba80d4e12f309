"""Throttled, cancelled and weighted reassignments, and cordons, under checked load."""

from collections import Counter

from confluent_kafka import Producer

import wire
from admin import Admin, await_replicas, leading, place
from clients import numbered, values, write
from cluster import eventually
from commands import Commands, placement
from raw_client import BROKER_RESOURCE, new_topic
from steady_load import Load

ONE_SHARD = {"num.shards": 1, "leader.imbalance.check.interval.seconds": 1}
BULK = numbered(16, width=500_000)


def moves(cli):
    return {one["topic"]: one for one in cli.json("cluster", "status")["moves"]}


def cordons(cli):
    return {it["id"]: it["cordoned_log_dirs"] for it in cli.json("cluster", "status")["brokers"]}


def test_a_throttle_outlives_its_command_and_ends_with_its_moves(start_cluster, tmp_path):
    cluster = start_cluster(3, settings=ONE_SHARD)
    cli, admin = Commands(cluster), Admin(cluster.brokers[1])
    own = {"follower.replication.throttled.replicas": "0:2"}
    bulk, busy = place(cluster, [1, 2], own), place(cluster, [1, 2])
    write(cluster, bulk.name, BULK)
    cli.raw("cluster", "alter", "--config", "follower.replication.throttled.rate=7MB/s")
    settings, file = cli.json("cluster", "settings"), tmp_path / "cluster.yaml"
    file.write_bytes(cli.raw("cluster", "export"))

    with Load(cluster, busy) as load:
        with cli.started("cluster", "drain", 1, "--throttle", "1KB/s", "-y"):
            eventually(lambda: bulk.name in moves(cli), "the drain starts")
        load.await_progress()
        assert moves(cli)[bulk.name]["throttle"] == 1000
        assert len(cluster.brokers[3].log_bytes(bulk.name)) < sum(map(len, BULK)) / 2
        assert ["Cordoned", "broker", "1"] in cli.rows("cluster", "status")
        # Neither the cordon nor the replica on its way is a difference from the file.
        assert cli.raw("cluster", "export") == file.read_bytes()
        assert cli.json("cluster", "apply", file, "--prune", "--dry-run")["changes"] == []

        assert "--yes" in cli.refusal("cluster", "drain", 1, "--cancel")
        cancelled = cli.json("cluster", "drain", 1, "--cancel", "-y")["cancelled"]
        assert bulk.name in {one["topic"] for one in cancelled} and moves(cli) == {}
        assert sorted(admin.state(bulk).replica_nodes) == [1, 2]
        eventually(lambda: not cluster.brokers[3].segments(bulk.name), "the copy is removed")

        with cli.started("cluster", "drain", 1, "--throttle", "1KB/s", "-y"):
            eventually(lambda: bulk.name in moves(cli), "the drain starts again")
        cli.raw("cluster", "drain", 1, "--throttle", "20MB/s", "-y")
        assert moves(cli) == {}
        await_replicas(cluster, bulk, [2, 3])

        # A throttle that had stayed would keep this reassignment from ending.
        cli.raw("cluster", "uncordon", 1)
        cli.raw("topic", "alter", bulk.name, "--replication-factor", 3)
        load.check()
    assert values(cluster, bulk.name) == BULK
    assert cli.json("cluster", "settings") == settings
    assert all(admin.configs(bulk.name)[key].value == value for key, value in own.items())
    assert "above 0" in cli.refusal("cluster", "rebalance", "--throttle", "0")


def test_a_cordon_moves_leaders_keeps_replicas_away_and_survives_restarts(start_cluster):
    cluster = start_cluster(3, settings=ONE_SHARD)
    cli, first = Commands(cluster), cluster.brokers[1]
    shared, alone = place(cluster, [1, 2, 3]), place(cluster, [1])

    def leaders():
        return [Admin(cluster.brokers[2]).state(topic).leader_id for topic in (shared, alone)]

    def transaction_replicas():
        return {tuple(sorted(one.replicas)) for one in placement(cluster, "__transaction_state")}

    with Load(cluster, shared) as load:
        load.await_progress()
        cordoned = {"broker": 1, "cordoned_log_dirs": ["*"], "leader_count": 1}
        assert cli.json("cluster", "cordon", 1) == cordoned
        assert leaders() == [2, 1]
        first.stop()
        assert cordons(cli) == {1: ["*"], 2: [], 3: []}
        cluster.start(first)
        Admin(cluster.brokers[2]).await_state(shared, isr=[1, 2, 3])
        admin = leading(first, alone)
        assert admin.elect(shared) == wire.ELECTION_NOT_NEEDED

        cli.raw("topic", "create", "later", "-p", 6, "-r", 2)
        assert all(sorted(one.replicas) == [2, 3] for one in placement(cluster, "later"))
        assert "cordoned: [1]" in cli.refusal("topic", "create", "wide", "-r", 3)
        by_hand = admin.try_create(new_topic("by-hand", -1, -1, None, [[1]]))
        assert by_hand.error_code == wire.INVALID_REPLICA_ASSIGNMENT
        plan = cli.json("cluster", "rebalance", "--dry-run")
        assert all(1 in one["from"] or 1 not in one["to"] for one in plan["moves"])
        assert leaders() == [2, 1] and cli.json("cluster", "status")["healthy"]
        # The first transaction creates an internal topic, whose replication factor is 3.
        Producer(cluster.client(transactional_id="first")).init_transactions(30)
        assert transaction_replicas() == {(2, 3)}

        assert cli.json("cluster", "uncordon", 1)["leader_count"] == 2
        eventually(lambda: transaction_replicas() == {(1, 2, 3)}, "the topic gains a replica")
        load.check()
    assert "no broker 9" in cli.refusal("cluster", "cordon", 9)
    assert admin.change("1", {"cordoned.log.dirs": "/no"}, BROKER_RESOURCE) == wire.INVALID_CONFIG

    first.stop()
    first.configure({"cordoned.log.dirs": first.data})
    cluster.start(first)
    eventually(lambda: cordons(cli)[1] == ["*"], "the file cordons the broker")
    cli.raw("cluster", "uncordon", 1)
    assert cordons(cli)[1] == []


def test_a_rebalance_evens_out_bytes_once_and_leaders_alone_copy_nothing(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True, settings={"num.shards": 1})
    cli = Commands(cluster)
    heavy = [place(cluster, [1]) for _ in range(2)]
    busy, _ = (place(cluster, [2]) for _ in range(2))
    paired = [place(cluster, [1, 2]) for _ in range(2)]
    for topic in heavy:
        write(cluster, topic.name, BULK * 3)

    with Load(cluster, paired[0]) as load:
        load.await_progress()
        plan = cli.json("cluster", "rebalance", "--leaders-only", "-y")
        assert plan["bytes_to_copy"] == 0 and len(plan["elections"]) == 1
        assert all(sorted(one["from"]) == sorted(one["to"]) for one in plan["moves"])
        status = cli.json("cluster", "status")["brokers"]
        assert [(it["leader_count"], it["replica_count"]) for it in status] == [(3, 4), (3, 4)]
        load.check()

    with Load(cluster, busy) as load:
        load.await_progress()
        cli.raw("cluster", "rebalance", "-y")
        holders = Counter(placement(cluster, topic.name)[0].leader for topic in heavy)
        assert holders == {1: 1, 2: 1}
        assert cli.json("cluster", "rebalance")["moves"] == []
        load.check()
    assert all(values(cluster, topic.name) == BULK * 3 for topic in heavy)

    assert cli.json("cluster", "drain", 1, "--leaders-only", "-y")["bytes_to_copy"] == 0
    assert [placement(cluster, topic.name)[0].leader for topic in paired] == [2, 2]
    assert cordons(cli) == {1: ["*"], 2: []}
