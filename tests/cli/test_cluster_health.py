"""What `cluster status` and `doctor` say of a weakened quorum and of a full disk."""

import shlex

import wire
from cluster import Cluster, eventually, penstock
from commands import Commands
from monitoring import Scrape, with_http
from raw_client import RawClient
from wire import batch


def checked(cli, check, section="findings"):
    return [entry for entry in cli.json("doctor")[section] if entry["id"] == check]


def dedicate_three_controllers(cluster):
    voters = cluster.nodes[1].settings["controller.quorum.voters"].rpartition(",")[0]
    for node in cluster.nodes.values():
        for_clients, for_controllers = node.settings["listeners"].split(",")
        role, listener = (
            ("broker", for_clients) if node.id == 4 else ("controller", for_controllers)
        )
        node.configure(
            {"process.roles": role, "listeners": listener, "controller.quorum.voters": voters}
        )
        if node.id != 4:
            cluster.brokers.pop(node.id).port = None


def test_a_controller_that_has_just_stopped_fails_the_check_until_it_is_back(start_cluster):
    cluster = start_cluster(4, settings={"num.shards": 1}, prepare=dedicate_three_controllers)
    cli = Commands(cluster)

    def is_healthy():
        return cli.run("cluster", "status", "--check").returncode == 0

    eventually(is_healthy, "every voter has caught up")
    assert checked(cli, "quorum-size", "passed")
    leader = cli.json("cluster", "status")["controller"]
    follower = cluster.nodes[leader % 3 + 1]
    follower.kill()
    result = cli.run("cluster", "status", "--check")
    assert result.returncode == 1 and f"2 of 3 up: {follower.id} is down" in result.stdout.decode()
    states = {voter["id"]: voter["state"] for voter in cli.json("cluster", "status")["voters"]}
    assert states == dict.fromkeys([1, 2, 3], "up") | {follower.id: "down"}
    [finding] = checked(cli, "quorum-health")
    assert (
        finding["found"] == f"controller {follower.id} is down, and of 3 voters no other may stop"
    )
    follower.start()
    eventually(is_healthy, "the voter is back")
    assert checked(cli, "quorum-health", "passed")


def test_a_full_disk_shows_and_the_advice_frees_a_partition_of_one_segment(small_disk):
    with Cluster(small_disk, settings=with_http(num_shards=1)) as cluster:
        cli, node, records = Commands(cluster), cluster.brokers[1], batch([bytes(900_000)])
        client = RawClient(node)
        topic = client.create()
        assert [finding["severity"] for finding in checked(cli, "quorum-size")] == ["advice"]
        while not (error := client.try_append(topic, records).error_code):
            pass
        assert error == wire.KAFKA_STORAGE_ERROR and len(node.segments(topic.name)) == 1

        assert "not healthy" in cli.refusal("cluster", "status", "--check")
        assert ["Disk", "full", str(node.data), "on", "broker", "1"] in cli.rows(
            "cluster", "status"
        )
        assert cli.json("cluster", "status")["brokers"][0]["full_dirs"] == [str(node.data)]
        assert Scrape(node)("disk_free_bytes") < len(records)
        assert checked(cli, "retention-overfill") == []
        [finding] = checked(cli, "disk-full")
        assert finding["severity"] == "critical" and "is full" in finding["found"]

        assert "# DELETES" in finding["fix"]
        _, *fix = shlex.split(finding["fix"], comments=True)
        assert penstock(*fix, "--yes").returncode == 0
        eventually(lambda: not client.try_append(topic, records).error_code, "writes resume")
        cli.raw("cluster", "status", "--check")


def test_the_advised_retention_keeps_a_partition_of_one_large_segment_from_filling(small_disk):
    with Cluster(small_disk, settings={"num.shards": 1}) as cluster:
        cli, records = Commands(cluster), batch([bytes(500_000)])
        client = RawClient(cluster.brokers[1])
        topic = client.create()
        for _ in range(40):
            client.append(topic, records)
        [finding] = checked(cli, "retention-overfill")
        assert "# DELETES the oldest records" in finding["fix"]
        assert penstock(*shlex.split(finding["fix"], comments=True)[1:], "--yes").returncode == 0
        # Retention deletes the old segment only once `retention.bytes` of newer data follow it.
        limit = int(cli.json("topic", "describe", topic.name)["configs"]["retention.bytes"])
        for _ in range(limit // len(records) + 1):
            client.append(topic, records)
