"""`penstock cluster settings` and `cluster alter`."""

from admin import Admin
from commands import Commands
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
