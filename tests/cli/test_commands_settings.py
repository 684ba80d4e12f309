"""The commands that show and change the settings of brokers, groups and subscriptions."""

from admin import Admin
from commands import Commands
from monitoring import with_http
from raw_client import BROKER_RESOURCE

RATE = "follower.replication.throttled.rate"


def test_dynamic_settings_are_set_shown_and_removed_for_all_brokers_or_one(start_cluster):
    cluster = start_cluster(2, settings={"num.shards": 1, "num.partitions": 2})
    cli = Commands(cluster)

    def shown(*arguments):
        settings = cli.json("cluster", "settings", *arguments)["settings"]
        return [(it["value"], it["source"], it["brokers"]) for it in settings]

    change = "cluster", "alter", "-c", f"{RATE}=50MB/s"
    plan = cli.json(*change, "--dry-run")
    assert plan == {"broker": None, "dry_run": True, "configs": {RATE: "50000000"}}
    assert shown() == []
    cli.raw(*change)
    assert Admin(cluster.brokers[2]).configs("2", BROKER_RESOURCE)[RATE].value == "50000000"
    cli.raw("cluster", "alter", "--broker", 2, "-c", f"{RATE}=1MiB")
    assert shown() == [("1048576", "broker", [2]), ("50000000", "cluster", [1])]
    row = [RATE, "broker", "yes", "2", "1048576", "(1.0", "MiB/s)"]
    assert cli.rows("cluster", "settings", "--broker", 2)[1:] == [row]
    assert shown("num.partitions") == [("2", "file", [1, 2])]
    assert len(shown("--all")) > 100

    for line, cause in {
        "alter": "required",
        "alter -c log.retention.ms=1h": "may delete records",
        "alter -c node.id=5": "restart",
        "alter -c no.such.setting=1": "no.such.setting",
        "alter --delete-config no.such.setting": "no.such.setting",
        f"alter -c {RATE}=fast": "not a size",
        f"alter -c {RATE}=1 --broker 9": "no live broker 9",
        "settings no.such.setting": "no.such.setting",
    }.items():
        assert cause in cli.refusal("cluster", *line.split()), line

    for scope in ("--broker", 2), ():
        cli.raw("cluster", "alter", "--delete-config", RATE, *scope)
    assert shown() == []


def test_a_groups_settings_are_set_shown_and_removed(single):
    cli, key = Commands(single), "share.record.lock.duration.ms"

    def row():
        return next(row[1:] for row in cli.rows("group", "settings", "jobs") if row[0] == key)

    cli.raw("group", "alter", "jobs", "-c", f"{key}=20s", "--dry-run")
    assert row() == ["default", "30000", "(30s)"]
    assert cli.json("group", "alter", "jobs", "-c", f"{key}=20s")["configs"] == {key: "20000"}
    assert row() == ["group", "20000", "(20s)"]
    assert "group.share.min.record.lock" in cli.refusal("group", "alter", "jobs", "-c", f"{key}=2s")
    assert f"did you mean {key}?" in cli.refusal("group", "alter", "jobs", "-c", f"group.{key}=20s")
    assert "has no setting" in cli.refusal("group", "alter", "jobs", "--delete-config", "lock.ms")
    cli.raw("group", "alter", "jobs", "--delete-config", key)
    assert row()[0] == "default"


def test_client_metrics_subscriptions_are_set_listed_and_deleted(single, start_cluster):
    change = "client-metrics", "set", "apps"
    assert b"set http.listener" in Commands(single).run(*change, "--metrics", "*").stderr
    cli = Commands(start_cluster(1, settings=with_http()))
    assert "needs --metrics" in cli.refusal(*change, "--interval", "1s")
    cli.raw(*change, "--metrics", "a.,b.", "--match", "client_id=app-.*")
    assert "invalid regex for client_id" in cli.refusal(*change, "--match", "client_id=(")
    expected = {"name": "apps", "metrics": ["a.", "b."], "interval_ms": 1000}
    assert cli.json(*change, "--interval", "1s") == expected | {"match": ["client_id=app-.*"]}
    cli.raw(*change, "--match", "")
    assert cli.json("client-metrics", "list") == {"subscriptions": [expected | {"match": []}]}
    assert "does not exist" in cli.refusal("client-metrics", "delete", "apps", "other", "--yes")
    assert cli.json("client-metrics", "delete", "apps", "--yes") == {"deleted": ["apps"]}
    assert cli.raw("client-metrics", "list") == b"There are no subscriptions.\n"
