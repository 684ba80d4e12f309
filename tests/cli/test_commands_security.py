"""The commands against secured clusters, and those that manage users, ACLs and quotas."""

import contextlib
import json
import os
import subprocess
import uuid

import pytest

from benchmark import BRIEF, damage, errors, notes
from certificates import Authority
from cluster import PENSTOCK, Cluster, eventually, free_ports, penstock
from commands import Commands
from monitoring import Scrape, give_each_http
from secured import Security


class As(Commands):
    """Runs commands with a client file. `changes` replace its settings, and None removes one."""

    def __init__(self, cluster, user="admin", password=None, changes=None, via=None):
        super().__init__(cluster)
        usual = cluster.security.command_config(user, password)
        settings = dict(line.split("=", 1) for line in usual.read_text().splitlines())
        settings = {k: v for k, v in (settings | (changes or {})).items() if v is not None}
        self.file = usual.with_name(f"{uuid.uuid4().hex}.properties")
        self.file.write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        self.flags = ["-b", via or cluster.bootstrap, "--command-config", str(self.file)]

    def line(self, *arguments):
        return [PENSTOCK, *map(str, arguments), *self.flags]


@contextlib.contextmanager
def secured(root, protocol, brokers=1, settings=None, prepare=give_each_http):
    settings = {"num.shards": 2, **(settings or {})}
    cluster = Cluster(root, brokers, settings=settings, security=Security(root, protocol))
    prepare(cluster)
    with cluster:
        yield cluster


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    with secured(tmp_path_factory.mktemp("trio"), "SASL_SSL", 3) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def mutual(tmp_path_factory):
    with secured(tmp_path_factory.mktemp("mutual"), "SSL") as cluster:
        yield cluster


@pytest.fixture
def admin(trio):
    return As(trio)


@pytest.fixture
def user(admin):
    """A new user, whose password is `secret`."""
    name = f"user-{uuid.uuid4().hex[:8]}"
    admin.raw("user", "set", name, feed=b"secret\n")
    return name


def on_each(cluster):
    return [As(cluster, via=f"127.0.0.1:{node.port}") for node in cluster.brokers.values()]


@pytest.mark.parametrize("kind", ["trio", "mutual"])
def test_every_family_works_and_metrics_have_lag(request, kind):
    cluster = request.getfixturevalue(kind)
    cli, values = As(cluster), b"small\n" + b"x" * 300_000 + b"\n"
    cli.raw("topic", "create", "tour")
    cli.raw("produce", "tour", feed=values)
    assert cli.raw("consume", "tour") == values
    cli.raw("group", "reset", "tourists", "--topic", "tour", "--to", "earliest", "--yes")
    assert cli.json("group", "describe", "tourists")["lag_records"] == 2
    assert cli.json("txn", "list")["transactions"] == []
    assert len(cli.json("cluster", "status")["brokers"]) == len(cluster.brokers)
    eventually(
        lambda: any(
            sample.value == 2
            for node in cluster.brokers.values()
            for sample in Scrape(node).samples("group_lag_records", group="tourists")
        ),
        "the metrics have the group's lag",
    )
    report = cli.json("profile", "cache", "--topic", "tour", "--watch", "0")
    assert [node["error"] for node in report["nodes"]] == [None] * len(cluster.brokers)
    assert report["topic_totals"][0]["leader_size_bytes"] > 300_000


def test_the_file_may_come_from_the_environment_and_idle_keys_are_named(trio):
    file = As(trio, changes={"linger.ms": 5, "x" * 30: ""}).file
    env = os.environ | {"PENSTOCK_COMMAND_CONFIG": str(file)}
    line = [PENSTOCK, "topic", "list", "-b", trio.bootstrap]
    result = subprocess.run(line, env=env, capture_output=True, text=True)
    assert result.returncode == 0 and "no effect here: linger.ms, a long word" in result.stderr
    file.unlink()
    result = subprocess.run(line, env=env, capture_output=True, text=True)
    assert result.returncode == 1 and "(PENSTOCK_COMMAND_CONFIG)" in result.stderr


def test_each_refusal_names_its_cause(trio, mutual, single, tmp_path):
    stranger, own = Authority(tmp_path, "stranger"), mutual.security.authority
    no_login = {"security.protocol": "SSL", "sasl.mechanism": None, "sasl.jaas.config": None}
    no_tls = {"security.protocol": "SASL_PLAINTEXT"}
    no_tls |= {"ssl.truststore.type": None, "ssl.truststore.location": None}
    expired, foreign = own.issue("CN=admin", expired=True), stranger.issue("CN=admin")
    no_keys = {"ssl.keystore.location": None}
    for cli, cause in [
        (As(trio, password="wrong"), "password"),
        (As(trio, changes={"ssl.truststore.location": stranger.path}), "not from an authority"),
        (As(trio, via=f"localhost:{trio.brokers[1].port}"), 'not valid for name "localhost"'),
        (As(trio, changes=no_login), "wants SASL"),
        (As(trio, changes=no_tls), "security.protocol"),
        (As(trio, changes={"sasl.mechanism": "GSSAPI"}), "Penstock has PLAIN"),
        (As(trio, via=single.bootstrap), "plaintext"),
        (As(trio, via=single.bootstrap, changes=no_tls), "does not use SASL"),
        (Commands(trio), "--command-config"),
        (As(mutual, changes=no_keys), "requires a certificate"),
        (
            As(mutual, changes=no_keys | {"ssl.enabled.protocols": "TLSv1.2"}),
            "requires a certificate",
        ),
        (As(mutual, changes={"ssl.keystore.location": expired.pem()}), "has expired"),
        (As(mutual, changes={"ssl.keystore.location": foreign.pem()}), "does not trust"),
    ]:
        assert cause in cli.refusal("topic", "list", "--timeout", "1h"), cause


def test_a_brokers_expired_certificate_is_named(tmp_path):
    cluster = Cluster(tmp_path, security=Security(tmp_path, "SSL"))
    node = cluster.brokers[1]
    cli = As(cluster, via=f"{node.host}:{node.port}")
    expired = cluster.security.authority.issue("CN=node", expired=True).pem()
    node.configure({"listener.name.plaintext.ssl.keystore.location": expired})
    node.start()
    try:
        eventually(lambda: b"expired" in cli.run("topic", "list").stderr, "the expiry is named")
    finally:
        node.kill()


def test_an_acl_refusal_is_named_and_not_retried(trio, admin, user):
    admin.raw("topic", "create", "closed")
    cli = As(trio, user, "secret")
    for command in [
        "topic describe closed",
        "topic create other",
        "topic delete closed --yes",
        "produce closed",
        "consume closed",
        "consume absent",
        "group describe any",
        "txn describe any",
        "user list",
        "acl list",
        "quota list",
        "profile cache",
    ]:
        assert "AuthorizationFailed" in cli.refusal(*command.split(), "--timeout", "1h"), command
    assert cli.json("topic", "list")["topics"] == []
    assert "AuthorizationFailed" in cli.run("bench", *BRIEF.split()).stderr.decode()


def test_a_cache_profile_has_only_the_groups_that_the_user_may_describe(trio, admin, user):
    def profile(cli):
        result = cli.run("profile", "cache", "--watch", "0", "--json")
        return json.loads(result.stdout or "{}")

    def groups(cli):
        return {it["group"] for it in profile(cli).get("groups", []) if user in it["group"]}

    cli, describe = As(trio, user, "secret"), ["acl", "add", "--user", user, "--operation=describe"]
    shown, closed_group, closed_topic = (f"{user}-{name}" for name in ("a", "b", "c"))
    for topic in (shown, closed_topic):
        admin.raw("topic", "create", topic)
        admin.raw("produce", topic, feed=b"one\n")
    for group, topic in [(shown, shown), (closed_group, shown), (closed_topic, closed_topic)]:
        admin.raw("group", "reset", group, "--topic", topic, "--to", "earliest", "--yes")
    admin.raw(*describe, "--topic", shown, "--group", shown, "--group", closed_topic)
    assert "ClusterAuthorizationFailed" in cli.refusal("profile", "cache")
    admin.raw(*describe, "--cluster")
    eventually(lambda: len(groups(admin)) == 3, "the nodes have scanned the groups")
    assert eventually(lambda: groups(cli), "the user has a profile") == {shown}
    report = profile(cli)
    assert {it["group"] for one in report["partitions"] for it in one["groups"]} == {shown}
    assert any("lacks Describe" in note for note in report["notes"])


def test_users_are_set_and_deleted(trio, admin, user, tmp_path):
    def held(cli):
        found = (it for it in cli.json("user", "list")["users"] if it["name"] == user)
        return [(one["mechanism"], one["iterations"]) for it in found for one in it["credentials"]]

    assert all(
        held(cli) == [("SCRAM-SHA-256", 4096), ("SCRAM-SHA-512", 4096)] for cli in on_each(trio)
    )
    for mechanism in ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"):
        As(trio, user, "secret", {"sasl.mechanism": mechanism}).raw("topic", "list")

    (file := tmp_path / "password").write_text("new one\r\n")
    flags = ["--mechanism", "scram-sha-256", "--iterations", 5000, "--password-file", file]
    result = admin.run("user", "set", user, *flags)
    assert result.returncode == 0 and b"earlier password for SCRAM-SHA-512" in result.stderr
    As(trio, user, "new one").raw("topic", "list")
    assert "empty" in admin.refusal("user", "set", user, feed=b"\n")
    assert "one line" in admin.refusal("user", "set", user, feed=b"a\nb\n")
    assert "4096" in admin.refusal("user", "set", user, "--iterations", 1, feed=b"a")

    assert "--yes" in admin.refusal("user", "delete", user)
    admin.raw("user", "delete", user, "--mechanism", "SCRAM-SHA-512", "--yes")
    assert held(admin) == [("SCRAM-SHA-256", 5000)]
    assert admin.json("user", "delete", user, "--yes") == {"deleted": [user]}
    assert all(held(cli) == [] for cli in on_each(trio))
    assert "does not exist" in admin.refusal("user", "delete", user, "--yes")
    assert admin.json("user", "delete", user, "--if-exists") == {"deleted": []}


@pytest.mark.parametrize(("again", "status"), [("typo", 1), ("hush-hush", 0)])
def test_a_typed_password_is_hidden_and_asked_twice(trio, admin, again, status):
    with admin.on_terminal("user", "set", "typist") as terminal:
        for question, answer in [("Password for typist: ", "hush-hush"), ("Again: ", again)]:
            terminal.until(question)
            terminal.screen.write(f"{answer}\n".encode())
        assert terminal.finish() == status and "hush" not in terminal.shown
    assert As(trio, "typist", "hush-hush").run("topic", "list").returncode == status


def test_acls_open_and_close_topics(trio, admin, user):
    def listed(cli, *flags):
        acls = cli.json("acl", "list", "--user", user, *flags)["acls"]
        return {(it["permission"], it["operation"], it["resource"]) for it in acls}

    cli, topic, whom = As(trio, user, "secret"), f"{user}-a", ["--user", user]
    admin.raw("topic", "create", topic)
    producing = [*whom, "--producer", "--topic", user, "--prefix"]
    admin.raw("acl", "add", *producing)
    granted = {("allow", operation, "topic") for operation in ("write", "describe", "create")}
    assert all(listed(each, "--topic", topic) == granted for each in on_each(trio))
    assert listed(admin, "--topic", "unrelated") == set()
    cli.raw("produce", topic, feed=b"one\n")
    assert "AuthorizationFailed" in cli.refusal("consume", topic)
    admin.raw("acl", "add", *whom, "--consumer", "--topic", topic, "--group", "g")
    assert cli.raw("consume", topic) == b"one\n"

    denial = [f"--principal=User:{user}", "--deny", "--host=127.0.0.1", f"--topic={topic}"]
    admin.raw("acl", "add", *denial, "--operation", "WRITE")
    assert "AuthorizationFailed" in cli.refusal("produce", topic, feed=b"two\n")
    assert "--yes" in admin.refusal("acl", "remove", *producing)
    assert len(admin.json("acl", "remove", *whom, "--dry-run")["removed"]) == 6
    assert len(admin.json("acl", "remove", *producing, "--yes")["removed"]) == 3
    admin.raw("acl", "remove", *whom, "--yes")
    assert all(listed(each) == {("deny", "write", "topic")} for each in on_each(trio))
    assert "--deny" in admin.refusal("acl", "remove", *whom, "--yes")
    admin.raw("acl", "remove", *denial, "--yes")
    assert listed(admin) == set()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("acl add --user a --group g --operation write", "write means nothing for a group"),
        ("acl add --user a --topic t --operation read --host web-1", "IP address"),
        ("acl add --user a --topic t* --operation read", "--prefix"),
        ("acl add --user a --topic t --consumer", "--group"),
        ("acl add --user a --topic t --group g --producer", "--group means nothing"),
        ("acl add --user a --topic t", "--operation"),
        ("acl add --principal a --topic t --producer", "TYPE:NAME"),
        ("acl add --topic t --producer", "--user"),
        ("acl remove --yes", "name a user or a resource"),
        ("quota set --produce 1MiB", "--user"),
        ("quota set --user a", "--produce"),
        ("quota set --user a --produce 0", "above zero"),
        ("quota set --user a --connections 5", "for an address"),
        ("quota set --user a --ip 127.0.0.9 --connections 5", "cannot be used with"),
        ("quota remove --user nobody --yes", "no such quota"),
    ],
)
def test_nonsense_is_refused(admin, command, cause):
    assert cause in admin.refusal(*command.split())


def test_acls_need_an_authorizer(single):
    assert "authorizer.class.name" in Commands(single).refusal("acl", "list")


def test_quotas_are_set_and_removed(trio, admin):
    whom = ["--user", "q", "--default-client-id"]
    admin.raw("quota", "set", *whom, "--produce", "1MiB/s", "--fetch", "2MB")
    admin.raw("quota", "set", "--ip", "127.0.0.9", "--connections", 5)
    quota = {
        "entity": {"user": "q", "client_id": None},
        "produce_bytes_per_second": 1 << 20,
        "fetch_bytes_per_second": 2_000_000,
        "connections_per_second": None,
        "request_percentage": None,
        "mutations_per_second": None,
    }
    assert all(
        cli.json("quota", "list", "--user", "q")["quotas"] == [quota] for cli in on_each(trio)
    )
    assert ["-", "-", "127.0.0.9", "-", "-", "5/s", "-", "-"] in admin.rows("quota", "list")
    assert "--yes" in admin.refusal("quota", "remove", *whom)
    admin.raw("quota", "remove", *whom, "--fetch", "--yes")
    assert admin.json("quota", "list", *whom)["quotas"] == [
        quota | {"fetch_bytes_per_second": None}
    ]
    admin.raw("quota", "remove", *whom, "--yes")
    admin.raw("quota", "remove", "--ip", "127.0.0.9", "--yes")
    assert all(cli.json("quota", "list")["quotas"] == [] for cli in on_each(trio))


def sound(result):
    return (damage(result), errors(result)) == ([0, 0, 0], set())


@pytest.mark.parametrize("kind", ["trio", "mutual"])
def test_bench_runs_over_tls(request, bench, kind):
    flags = " ".join(As(request.getfixturevalue(kind)).flags)
    large = "--record-size 300KiB --rate 40 --warmup 0 --duration 0.5"
    application = "--group-protocol consumer --transaction-interval 100ms"
    result = bench.json(f"{flags} {BRIEF} {application}")
    assert sound(result) and sound(bench.json(f"{flags} {large}"))
    security, has_sasl = result["cluster"]["security"], kind == "trio"
    assert security["tls_cipher_suite"].startswith("TLS13_") and "throttled" not in notes(result)
    assert security["protocol"] == ("SASL_SSL" if has_sasl else "SSL")
    assert security["sasl_user"] == ("admin" if has_sasl else None)
    assert security["has_client_certificate"] != has_sasl


def test_bench_takes_security_from_a_driver_file(mutual, bench):
    file = As(mutual).file
    lines = [f"bootstrap.servers={mutual.bootstrap}", *file.read_text().splitlines()]
    (bench.root / "driver.yaml").write_text("commonConfig: " + json.dumps("\n".join(lines)))
    assert sound(bench.json(f"--driver driver.yaml {BRIEF}"))
    assert "-b names running ones" in bench.refusal(f"--command-config {file}")


def test_sessions_are_reauthenticated_and_a_quota_is_survived(tmp_path, bench):
    settings = {"listener.name.plaintext.connections.max.reauth.ms": 4000}
    with secured(tmp_path, "SASL_PLAINTEXT", settings=settings) as cluster:
        cli = As(cluster)
        assert "wants TLS or SASL" in Commands(cluster).refusal("topic", "list")
        cli.raw("topic", "create", "slow")
        with cli.started("consume", "slow", "-f", "-n", 1) as follower:
            flags = " ".join(cli.flags)
            assert sound(bench.json(f"{flags} --rate 200 --warmup 0 --duration 6"))
            assert sound(bench.json(f"{flags} --acks 0 --rate 200 --warmup 0 --duration 3"))
            cli.raw("produce", "slow", feed=b"late\n")
            assert follower.communicate() == (b"late\n", b"")
        cli.raw("quota", "set", "--user", "admin", "--produce", "200KiB", "--fetch", "200KiB")
        result = bench.json(f"{flags} --rate 5k --warmup 0 --duration 0.5")
        assert damage(result) == [0, 0, 0] and "throttled" in notes(result)
        assert result["throttled"]["produce"]["total_ms"] > 0


def entries(report, section, check):
    return [entry for entry in report[section] if entry["id"] == check]


def test_doctor_finds_open_listeners_and_says_what_it_may_not_check(tmp_path):
    extra = {
        "OPEN": "PLAINTEXT",
        "LAX": "SSL",
        "STRICT": "SSL",
        "CLEAR": "SASL_PLAINTEXT",
        "SALTED": "SASL_PLAINTEXT",
    }

    def prepare(cluster):
        node = cluster.brokers[1]
        own, protocols = node.settings["listeners"], node.settings["listener.security.protocol.map"]
        ports = iter(free_ports(len(extra)))
        node.configure(
            {
                # The node advertises localhost, which its certificate does not name.
                "listeners": ",".join(
                    [own.replace("PLAINTEXT://127.0.0.1", "PLAINTEXT://localhost")]
                    + [f"{name}://:{next(ports)}" for name in extra]
                ),
                "advertised.listeners": f"PLAINTEXT://127.0.0.1:{node.port}",
                "listener.security.protocol.map": ",".join(
                    [protocols, *map(":".join, extra.items())]
                ),
                "listener.name.lax.ssl.client.auth": "requested",
                "listener.name.salted.sasl.enabled.mechanisms": "SCRAM-SHA-256",
            }
        )
        give_each_http(cluster)

    with secured(tmp_path, "SASL_SSL", prepare=prepare) as cluster:
        cli = As(cluster)
        cli.raw("topic", "create", "t", "--config", "unclean.leader.election.enable=true")
        report = cli.json("doctor")
        for check, names in [
            ("unauthenticated-listener", ["LAX", "OPEN"]),
            ("cleartext-password", ["CLEAR"]),
        ]:
            found = entries(report, "findings", check)
            assert [it["found"].split()[2] for it in found] == names
            assert all(it["severity"] == "warning" and "SASL_SSL" in it["fix"] for it in found)
        assert "--command-config" in entries(report, "findings", "unclean-election")[0]["fix"]

        status = As(cluster, "alice").json("cluster", "status", "--check")
        assert (status["voters"], status["brokers"][0]["full_dirs"]) == (None, None)
        report = As(cluster, "alice").json("doctor")
        assert {"quorum-health", "quorum-size"} <= {note["id"] for note in report["unchecked"]}
        for check in ("unauthenticated-listener", "cleartext-password", "unclean-election"):
            assert entries(report, "unchecked", check) and not entries(report, "passed", check)

        cli.raw("group", "reset", "g", "--topic", "t", "--to", "earliest", "--yes")
        eventually(lambda: Scrape(cluster.brokers[1]).samples("group_lag_records"), "there is lag")


def test_doctor_passes_listeners_on_loopback(single):
    report = json.loads(penstock("doctor", "--json", "-b", single.bootstrap).stdout)
    assert entries(report, "passed", "unauthenticated-listener")
