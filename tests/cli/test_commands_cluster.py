"""`penstock cluster` and replication factor changes, on clusters that grow, shrink and fail."""

import re
import threading
from collections import Counter
from unittest.mock import ANY

from admin import Admin, active_controller
from clients import numbered, values, write
from cluster import Cluster, eventually
from commands import Commands, placement
from raw_client import BROKER_RESOURCE

BY_HAND = {"num.shards": 1, "auto.leader.rebalance.enable": "false"}
RATE = "leader.replication.throttled.rate"


def throttled_topic(cluster):
    """A topic on broker 1 whose reassignment stalls part of the way."""
    name = cluster.create(on=[1], config={"leader.replication.throttled.replicas": "*"})
    write(cluster, name, numbered(12, width=500_000))
    admin = Admin(cluster.brokers[1])
    admin.change("1", {RATE: 1}, BROKER_RESOURCE)
    admin.await_setting("1", RATE, 1, BROKER_RESOURCE)
    return name


def test_replicas_are_added_and_with_consent_removed(shared_cluster):
    cli, name, sent = Commands(shared_cluster), shared_cluster.create(6), numbered(600)
    write(shared_cluster, name, sent)
    leaders = [partition.leader for partition in placement(shared_cluster, name)]
    size = cli.json("topic", "describe", name)["size_bytes"]
    plan = cli.json("topic", "alter", name, "--replication-factor", 3, "--dry-run")
    assert (len(plan["moves"]), plan["bytes_to_copy"]) == (6, 2 * size)
    assert [p.replicas for p in placement(shared_cluster, name)] == [
        m["from"] for m in plan["moves"]
    ]

    assert cli.json("topic", "alter", name, "--replication-factor", 3) == plan | {"dry_run": False}
    assert [p.replicas for p in placement(shared_cluster, name)] == [m["to"] for m in plan["moves"]]
    assert all(sorted(p.isrs) == [1, 2, 3] for p in placement(shared_cluster, name))

    assert "Replicas will be deleted" in cli.refusal(
        "topic", "alter", name, "--replication-factor", 2
    )
    cli.raw("topic", "alter", name, "--replication-factor", 2, "--partitions", 9, "--yes")
    after = placement(shared_cluster, name)
    assert [len(p.replicas) for p in after] == [2] * 9
    assert Counter(broker for p in after[:6] for broker in p.replicas) == {1: 4, 2: 4, 3: 4}
    assert [p.leader for p in after[:6]] == leaders
    assert sorted(values(shared_cluster, name, 9)) == sent


def test_a_slow_reassignment_shows_progress_and_is_resumed_after_an_interruption(shared_cluster):
    cli, name = Commands(shared_cluster), throttled_topic(shared_cluster)
    with cli.on_terminal("topic", "alter", name, "--replication-factor", 2) as terminal:
        while not re.search(r"\[=+> +\] +\d+% +0/1 partitions, .+ of 5.7 MiB", terminal.shown):
            assert terminal.read(), terminal.shown

    status = cli.json("cluster", "status", "--check")
    [move] = status["moves"]
    assert (move["topic"], move["from"], len(move["to"])) == (name, [1], 2)
    with cli.on_terminal("topic", "alter", name, "--replication-factor", 2) as terminal:
        assert "Already in progress: 1 reassignment" in terminal.until("0/1 partitions")
        Admin(shared_cluster.brokers[1]).change("1", {RATE: None}, BROKER_RESOURCE)
        assert terminal.finish() == 0
    assert sorted(placement(shared_cluster, name)[0].isrs) == sorted(move["to"])


def test_a_reassignment_to_a_broker_that_dies_fails_and_can_be_cancelled(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True, settings=BY_HAND)
    cli, name = Commands(cluster), throttled_topic(cluster)
    with cli.on_terminal(
        "topic", "alter", name, "--replication-factor", 2, "--timeout", "1s"
    ) as terminal:
        terminal.until("0/1 partitions")
        cluster.brokers[2].kill()
        assert terminal.finish() == 1 and "as broker 2 is down" in terminal.shown
    cli.raw("topic", "alter", name, "--replication-factor", 1)
    assert placement(cluster, name)[0].replicas == [1]


def test_a_new_broker_gets_its_share_and_a_drained_one_can_go(tmp_path):
    cluster = Cluster(tmp_path, 4, dedicated_controller=True, settings=BY_HAND)
    racks = {1: "east", 2: "east", 3: "west", 4: "west"}
    for broker, rack in racks.items():
        cluster.brokers[broker].configure({"broker.rack": rack})
    late, cli, sent = cluster.nodes.pop(4), Commands(cluster), numbered(800)
    with cluster:
        cli.raw("topic", "create", "orders", "-p", 8, "-r", 2)
        write(cluster, "orders", sent)
        cluster.nodes[4] = late
        cluster.start(late)
        eventually(lambda: all(4 in Admin(n).live_brokers() for n in cluster.brokers.values()), "4")

        assert "--yes" in cli.refusal("cluster", "rebalance")
        status, shown = cli.answering("y", "cluster", "rebalance")
        assert status == 0 and "copy 4 replicas" in shown
        after = placement(cluster, "orders")
        assert Counter(b for p in after for b in p.replicas) == dict.fromkeys(racks, 4)
        assert Counter(p.leader for p in after) == dict.fromkeys(racks, 2)
        assert all({racks[b] for b in p.replicas} == {"east", "west"} for p in after)
        nothing = {"dry_run": False, "moves": [], "elections": [], "bytes_to_copy": 0}
        assert cli.json("cluster", "rebalance") == nothing

        assert "--yes" in cli.refusal("cluster", "drain", 1)
        assert len(cli.json("cluster", "drain", 1, "--yes")["moves"]) == 4
        after = placement(cluster, "orders")
        assert Counter(b for p in after for b in p.replicas) == {2: 8, 3: 4, 4: 4}
        assert "broker 1 is running" in cli.refusal("cluster", "unregister", 1, "--yes")
        cluster.brokers[1].stop()
        eventually(lambda: ["Brokers", "3", "of", "4", "up"] in cli.rows("cluster", "status"), "3")
        eventually(lambda: cli.json("cluster", "status")["healthy"], "no replica is missed")
        assert "--yes" in cli.refusal("cluster", "unregister", 1)
        assert cli.json("cluster", "unregister", 1, "-y") == {"unregistered": 1, "replica_count": 0}
        assert [broker["id"] for broker in cli.json("cluster", "status")["brokers"]] == [2, 3, 4]
        assert "not registered" in cli.refusal("cluster", "unregister", 1, "--yes")
        [few] = (it for it in cli.json("doctor")["findings"] if it["id"] == "quorum-size")
        assert (few["severity"], few["found"]) == ("warning", "the quorum has 1 voter")
        assert sorted(values(cluster, "orders", 8)) == sent


def test_status_shows_what_a_lost_broker_costs_and_a_drain_repairs_it(start_cluster):
    cluster = start_cluster(3, settings=BY_HAND)
    cli = Commands(cluster)
    cluster.create(on=[3], name="alone")
    cluster.create(on=[1, 3], name="paired")
    assert cli.json("cluster", "status", "--check") == {
        "cluster_id": cluster.id,
        "healthy": True,
        "controller": active_controller(cluster).id,
        "voters": [{"id": i, "state": "up", "lag": ANY} for i in (1, 2, 3)],
        "topic_count": 2,
        "partition_count": 2,
        "brokers": [
            {
                "id": broker,
                "address": f"127.0.0.1:{cluster.brokers[broker].port}",
                "rack": None,
                "state": "up",
                "cordoned_log_dirs": [],
                "leader_count": leaders,
                "replica_count": replicas,
                "size_bytes": 0,
                "full_dirs": [],
                "offline_dirs": [],
                "fetch_failures": [],
                "upload_failures": [],
                "link_failures": [],
            }
            for broker, leaders, replicas in [(1, 1, 1), (2, 0, 0), (3, 1, 2)]
        ],
        "offline": [],
        "under_replicated": [],
        "damage": [],
        "moves": [],
        "log_dir_moves": [],
    }

    cluster.brokers[3].kill()
    for node in cluster.brokers[1], cluster.brokers[2]:
        eventually(lambda node=node: Admin(node).live_brokers() == {1, 2}, "broker 3 is fenced")
    status = cli.json("cluster", "status")
    assert [broker["state"] for broker in status["brokers"]] == ["up", "up", "down"]
    assert [(p["topic"], p["leader"]) for p in status["offline"]] == [("alone", None)]
    short = {"topic": "paired", "partition": 0, "leader": 1, "replicas": [1, 3], "isr": [1]}
    assert status["under_replicated"] == [short]
    assert ["paired", "0", "under-replicated", "1", "1,3", "1"] in cli.rows("cluster", "status")
    assert ["alone", "1", "1", "-", "1", "offline"] in cli.rows("topic", "list")
    assert cli.json("topic", "describe", "alone")["partitions"][0]["end_offset"] is None
    assert "not healthy" in cli.refusal("cluster", "status", "--check")
    assert "alone-0 has no leader" in cli.refusal("consume", "alone", "--timeout", "2s")
    assert "broker 3 holds replicas and is down" in cli.refusal("cluster", "rebalance", "-y")
    assert "still holds 2 replicas" in cli.refusal("cluster", "unregister", 3)
    assert "alone-0 is offline" in cli.refusal("cluster", "drain", 3, "-y")

    cli.raw("topic", "delete", "alone", "-y")
    cli.raw("cluster", "unregister", 3, "-y")
    cli.raw("cluster", "drain", 3, "-y")
    assert placement(cluster, "paired")[0].replicas == [1, 2]
    status = cli.json("cluster", "status")
    assert (status["offline"], status["under_replicated"]) == ([], [])
    assert not status["healthy"] and status["voters"][2]["state"] == "down"


def test_a_pipe_loses_and_repeats_nothing_when_its_leader_is_killed(start_cluster):
    cluster = start_cluster(3, settings=BY_HAND)
    cli, name = Commands(cluster), cluster.create(on=[1, 2, 3])
    sent = [value + b"\n" for value in numbered(20_000, width=500)]

    def feed():
        producer.stdin.writelines(sent)
        producer.stdin.flush()

    with cli.started("produce", name) as producer, cli.started("consume", name, "-f") as consumer:
        feeder = threading.Thread(target=feed)
        feeder.start()
        assert consumer.stdout.readline() == sent[0]
        cluster.brokers[1].kill()
        feeder.join()
        producer.communicate(b"last\n")
        assert producer.returncode == 0
        for line in [*sent[1:], b"last\n"]:
            assert consumer.stdout.readline() == line
