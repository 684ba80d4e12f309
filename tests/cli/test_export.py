"""`cluster export` and `cluster apply`."""

import json
import re

import pytest
import yaml
from confluent_kafka import Consumer

from access import ALL, THE_CLUSTER, SecurityAdmin, acl
from admin import place
from cluster import REPOSITORY, Cluster, eventually
from commands import Commands
from raw_client import RawClient
from secured import SCRAMS, Security, authenticate, seen_by
from steady_load import Load

EXAMPLE = re.search(r"```yaml\n(.*?)```", (REPOSITORY / "docs/export.md").read_text(), re.S)[1]


class Operator(Commands):
    def __init__(self, cluster, user="admin"):
        super().__init__(cluster)
        self.config = cluster.security.command_config(user)
        self.file = cluster.security.root / "cluster.yaml"

    def line(self, *arguments):
        return super().line(*arguments, "--command-config", self.config)

    def export(self, *flags):
        return self.raw("cluster", "export", *flags).decode()

    def save(self, text):
        self.file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return self.file

    def apply(self, text, *flags):
        return self.json("cluster", "apply", self.save(text), "--yes", *flags)

    def refuse(self, text, *flags):
        return self.refusal("cluster", "apply", self.save(text), "--yes", *flags)


def secured(root, brokers):
    root.mkdir(exist_ok=True)
    settings = {"num.shards": 1}
    return Cluster(root, brokers, settings=settings, security=Security(root, "SASL_PLAINTEXT"))


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    with secured(tmp_path_factory.mktemp("export"), 3) as cluster:
        operator = Operator(cluster)
        operator.apply(EXAMPLE, "--offsets")
        yield operator


def subjects(outcome):
    return [f"{change['action']} {change['subject']}" for change in outcome["changes"]]


def test_the_manuals_example_applies_once_and_exports_as_it_was_meant(cli):
    assert cli.apply(EXAMPLE, "--offsets")["changes"] == []
    exported = yaml.safe_load(cli.export())
    assert exported["configs"] == {"log.retention.ms": 259_200_000}
    assert exported["brokers"] == {1: {"configs": {"follower.replication.throttled.rate": 50e6}}}
    assert exported["topics"]["orders"] == {
        "partitions": 6,
        "replication_factor": 3,
        "configs": {"cleanup.policy": "compact,delete", "retention.bytes": 10 << 30},
    }
    assert exported["groups"]["billing"] == {"orders": {0: 1200}}
    assert exported["group_configs"]["billing"] == {"consumer.session.timeout.ms": 60_000}
    assert exported["client_metrics"]["billing"]["match"] == "client_id=billing-.*"
    assert "users" not in exported and "groups" not in yaml.safe_load(cli.export("--no-offsets"))
    admin = SecurityAdmin(cli.cluster.brokers[2])
    assert admin.acls("alice", "orders") == {("orders", 3), ("orders", 4)}
    assert admin.quotas("user", "alice") == {"producer_byte_rate": 10 << 20}


def test_an_export_rebuilds_a_cluster_with_its_passwords_and_odd_names(cli, tmp_path):
    odd = ["007", "no", "~", "<<", "a: b # c", 'q"\\', "\x1b[2J\n\u2028\ufeff", "é🦀", "x" * 2000]
    groups = {name: {"orders": {1: 5}} for name in odd}
    quotas = [{"client_id": name[:1000], "consumer_byte_rate": 9} for name in odd]
    topics = {name: {"partitions": 1} for name in ("007", "no", "1.0", "null")}
    file = {"version": 1, "topics": topics, "groups": groups, "quotas": quotas}
    cli.apply(yaml.safe_dump(file), "--offsets")
    cli.raw("user", "set", "carol", "--iterations", "5000", feed=b"kept\n")
    backup = cli.export("--credentials")
    assert "\x1b" not in backup and yaml.safe_load(backup)["groups"].items() >= groups.items()
    with secured(tmp_path, 3) as empty:
        other = Operator(empty)
        outcome = other.apply(backup, "--offsets")
        assert "Past the end of the log: 10 offsets" in str(outcome["warnings"])
        assert other.export("--credentials") == backup
        for same in (backup, cli.export("--credentials", "--json")):
            assert other.apply(same, "--offsets", "--prune")["changes"] == []
        for scram, password in zip(SCRAMS * 2, ("kept", "kept", "no", "no"), strict=True):
            outcome = authenticate(RawClient(seen_by(empty, None, 3)), scram, "carol", password)
            assert bool(outcome.error_code) == (password == "no")


def test_changes_and_pruning_under_load_lose_nothing(tmp_path):
    with secured(tmp_path, 3) as cluster:
        cli, topic = Operator(cluster), place(cluster, [1, 2])
        with Load(cluster, topic) as load:
            lean = yaml.safe_load(cli.export("--credentials"))
            cli.apply(EXAMPLE, "--offsets")
            cli.raw("user", "set", "carol", feed=b"secret\n")
            cli.raw("topic", "alter", topic.name, "--config", "segment.ms=1d")
            before = cli.export("--credentials")
            outcome = cli.apply(yaml.safe_dump(lean), "--offsets")
            assert outcome["changes"] == [] and len(outcome["kept"]) == 16
            assert cli.apply("version: 1", "--prune", "--offsets")["changes"] == []

            lean["topics"][topic.name] |= {"partitions": 2, "replication_factor": 3}
            line = ["cluster", "apply", cli.save(yaml.safe_dump(lean)), "--prune", "--offsets"]
            assert b"- topic orders\n" in cli.raw(*line, "--dry-run")
            assert "Add --yes" in cli.refusal(*line)
            status, shown = cli.answering("n", *line)
            assert status == 1 and "replication_factor: 2 -> 3" in shown
            assert cli.export("--credentials") == before
            assert cli.answering("y", *line)[0] == 0
            assert yaml.safe_load(cli.export("--credentials")) == lean
            assert cli.raw(*line) == b"Nothing to change.\n"
            load.check()


def test_offsets_move_only_when_asked_and_only_in_an_idle_group(cli):
    cli.raw("topic", "create", "moving")
    at = "version: 1\ngroups:\n  movers:\n    moving: {0: %d}\n"
    assert subjects(cli.apply(at % 0, "--offsets")) == ["create group movers"]
    assert cli.apply(at % 7, "--prune")["changes"] == []
    consumer = Consumer(cli.cluster.client(group_id="movers", enable_auto_commit=False))
    consumer.subscribe(["moving"])
    eventually(lambda: consumer.poll(0.1) or consumer.assignment(), "the consumer has joined")
    assert "line 3: group movers has members" in cli.refuse(at % 7, "--offsets")
    assert cli.apply(at % 0, "--offsets")["changes"] == []
    consumer.close()
    assert cli.apply(at % 7, "--offsets")["changes"][0]["details"] == ["moving-0: 0 -> 7"]
    cli.raw("group", "delete", "movers", "--yes")


# Each case follows a valid change, which must not be made. `!!` marks the line of the error.
GOOD_START = "version: 1\nconfigs: {log.retention.ms: 1}\n"
ACL = "{principal: 'User:a', permission: allow, operation: read, resource: topic, name: t%s}"
BAD_FILES = {
    "topics:\n  a: b: c !!": "not valid YAML",
    "topics:\n  a:\n\tpartitions: 1 !!": "not valid YAML",
    "topics:\u00a0# Orders !!\n  a: {}": "no-break",
    "topic: {} !!": "has no key topic",
    "configs: {} !!": "configs is given twice, first on line 2",
    "---\nversion: 1 !!": "a second YAML document",
    "topics:\n  a: {}\n  a: {} !!": "a is given twice, first on line 4",
    "topics:\n  a.b: {}\n  a_b: {} !!": "collides with a.b",
    "topics:\n  a b: {} !!": "may hold only ASCII",
    "topics:\n  __consumer_offsets: {} !!": "is internal",
    "topics:\n  a:\n    partition: 1 !!": "has no key partition",
    "topics:\n  a:\n    partitions: 1.5 !!": "whole number",
    "topics:\n  a:\n    partitions: 99999999 !!": "may create 100000 partitions",
    "topics:\n  a:\n    partitions: 1\n    replication_factor: 4 !!": "needs as many brokers",
    "topics:\n  a:\n    configs:\n      flush.ms: 1\n      retension.ms: 1 !!": "retention.ms?",
    "topics:\n  a:\n    configs:\n      retention.ms: soon !!": "not a length of time",
    "topics:\n  a:\n    configs:\n      retention.ms: !!": "has no value",
    "topics:\n  a:\n    configs:\n      retention.ms: !env X !!": "the tag env",
    "topics:\n  orders:\n    partitions: 2 !!": "partitions cannot be removed",
    "topics:\n  orders:\n    replication_factor: 4 !!": "need 4 brokers",
    "topics:\n  orders:\n    configs:\n      cleanup.policy: shred !!": "shred",
    "brokers:\n  9: {} !!": "no live broker 9",
    "brokers:\n  1:\n    configs:\n      node.id: 5 !!": "cannot change while a broker runs",
    f"acls:\n  - {ACL % ''}\n  - {ACL % ''} !!": "the ACL is given twice",
    f"acls:\n  - {ACL % ', host: 10.0.0.0/8'} !!": "would never match",
    f"acls:\n  - {ACL.replace('User:', '') % ''} !!": "write it as User:NAME",
    f"acls:\n  - {ACL.replace('read', 'peek') % ''} !!": "operation cannot be peek",
    "acls:\n  - name: t !!": "resource is missing",
    "quotas:\n  - user: a\n    producer_byte_rate: 0 !!": "above zero",
    "quotas:\n  - {ip: 10.0.0.1, producer_byte_rate: 5} !!": "no quota producer_byte_rate",
    "quotas:\n  - user: “a” !!": "typographic quotes",
    "users:\n  a:\n    SCRAM-SHA-256:\n      iterations: 4096\n      salt: '?' !!": "not base64",
    "users: {} !!": "whom this command authenticates as",
    "groups:\n  g:\n    orders:\n      6: 1 !!": "has no partition 6",
    "groups:\n  g:\n    gone:\n      0: 1 !!": "topic gone will not exist",
    "topics: \0 !!": "NUL",
    "topics: " + "[" * 100 + " !!": "nested too deeply",
    "a: [&a0 x, "
    + "".join(f"&a{n + 1} [{f'*a{n}, ' * 9}], " for n in range(30))
    + "] !!": "too large",
}


def test_a_bad_file_changes_nothing_and_the_error_gives_the_line(cli):
    before = cli.export("--credentials")
    for text, cause in BAD_FILES.items():
        line = (GOOD_START + text).split(" !!")[0].count("\n") + 1
        error = cli.refuse(GOOD_START + text.replace(" !!", ""), "--prune", "--offsets")
        assert f"nothing changed: {cli.file}: line {line}: " in error and cause in error, text
    assert "line 1: the file is empty" in cli.refuse("# Nothing\n", "--prune")
    assert "line 1: this release reads only version 1" in cli.refuse("version: 2\nnew: 1")
    assert "line 2: it is not valid UTF-8" in cli.refuse(b"version: 1\ngroups: {caf\xe9: {}}")
    assert "over 64 MiB" in cli.refusal("cluster", "apply", "/dev/zero")
    assert cli.export("--credentials") == before


def test_a_file_means_the_same_however_it_was_saved(cli):
    shared = "version: 1\ntopics:\n  a: &t {partitions: 2}\n  b: {<<: *t, replication_factor: 1}\n"
    shared += "  c: {<<: *t, partitions: 3}\n"
    expected = cli.apply(shared, "--dry-run")["changes"]
    assert [change["details"] for change in expected] == [
        ["partitions: 2"],
        ["partitions: 2", "replication_factor: 1"],
        ["partitions: 3"],
    ]
    for saved in (
        shared.replace("\n", "\r\n").encode("utf-8-sig"),
        shared.encode("utf-16"),
        b"# caf\xe9\n---\n" + shared.encode() + b"---\n",
        json.dumps(yaml.safe_load(shared)),
    ):
        assert cli.apply(saved, "--dry-run")["changes"] == expected


def test_only_a_super_user_gets_credentials(cli, single):
    SecurityAdmin(cli.cluster.brokers[1]).grant(acl("alice", ALL, *THE_CLUSTER))
    alice = Operator(cli.cluster, "alice")
    eventually(lambda: alice.run("user", "list").returncode == 0, "alice has her ACL")
    assert "takes a super user" in alice.refusal("cluster", "export", "--credentials")
    assert "line 2: " in alice.refuse("version: 1\nusers: {}")
    described = SecurityAdmin(cli.cluster.brokers[1]).request("DescribeUserScramCredentials")
    # The decoder fails on a tagged field that Kafka lacks, so a plain request brings no keys.
    assert {"admin", "node"} <= {result.user for result in described.results}
    open_to_all = Commands(single)
    assert "authorizer.class.name" in open_to_all.refusal("cluster", "export", "--credentials")
    assert "acls" not in open_to_all.json("cluster", "export")
    refusal = open_to_all.refusal("cluster", "apply", cli.save(f"version: 1\nacls: [{ACL % ''}]"))
    assert "line 2: the cluster takes no ACLs" in refusal
