"""The audit log: what it records, what it hides, and its bounds."""

import json

import pytest

import wire
from access import ALL, READ, TOPIC, SecurityAdmin, acl
from admin import Admin
from audit_log import matching, recorded
from clients import numbered, write
from cluster import eventually, penstock
from monitoring import Scrape, with_http
from raw_client import BROKER_RESOURCE, RawClient, fresh_name, new_topic
from secured import PASSWORDS, authenticate, seen_by


@pytest.fixture(scope="module")
def protocol():
    return "SASL_SSL"


def test_logins_and_denials_name_the_principal_the_address_and_the_outcome(acl_cluster):
    node = acl_cluster.brokers[1]
    authenticate(RawClient(seen_by(acl_cluster, None)), "PLAIN", "alice", "a-wrong-password")
    name = fresh_name()
    RawClient(seen_by(acl_cluster, "alice")).try_create(new_topic(name))
    plain = wire.Connection(type(node)(1, node.data.parent, node.port))
    plain.socket.sendall(b"GET / HTTP/1.1\r\n\r\n")
    alice = {"principal": "User:alice", "address": "127.0.0.1", "node": 1, "version": 1}
    login = {"event": "login", "resource": "Listener:PLAINTEXT"}
    recorded(node, "access", **alice, **login, outcome="success", action="SCRAM-SHA-256")
    [failed] = recorded(node, "access", **alice, **login, outcome="failure", action="PLAIN")
    assert failed["error"] == "invalid user name or password"
    assert "TLS" in recorded(node, "access", **login, principal=None)[0]["error"]
    recorded(node, "access", **alice, event="denial", action="Create", resource=f"Topic:{name}")
    assert b"a-wrong-password" not in (node.data / "audit/access.jsonl").read_bytes()


def test_every_kind_of_change_is_recorded_without_its_secrets(acl_cluster):
    node, name = acl_cluster.brokers[1], fresh_name()
    admin, config = SecurityAdmin(node), acl_cluster.security.command_config()

    def command(*words):
        result = penstock(*words, "-b", acl_cluster.bootstrap, "--command-config", config)
        assert result.returncode == 0, result

    topic = admin.create(1, {"retention.ms": 123_456}, name)
    admin.try_create(new_topic(name))
    admin.try_create(new_topic("only-validated"), validate_only=True)
    write(acl_cluster, name, numbered(10))
    command("topic", "alter", name, "--partitions", "2", "--config", "segment.ms=654321", "--yes")
    command("topic", "trim", name, "--partition", "0", "--all", "--yes")
    command("cluster", "export", "--credentials")
    command("cluster", "cordon", "1")
    command("cluster", "uncordon", "1")
    user = admin.new_user()
    admin.grant(acl(user, READ, TOPIC, name))
    admin.revoke(user)
    admin.limit({"user": user}, request_percentage=12.5)
    secret = {"listener.name.plaintext.ssl.keystore.password": "a-store-password", "x.y": "a-guess"}
    admin.change("1", secret, BROKER_RESOURCE)
    admin.try_reassign(topic, [1])
    admin.elect(topic)
    admin.request("FindCoordinator", 3, key=name)
    eventually(
        lambda: (
            admin.request("DeleteGroups", groups_names=[name]).results[0].error_code
            == wire.GROUP_ID_NOT_FOUND
        ),
        "the coordinator answers",
    )
    admin.request("RemoveRaftVoter", voter_id=1)
    admin.request("UnregisterBroker", broker_id=9)
    admin.delete(None, topic_id=topic.id)
    of_topic = f"Topic:{name}"
    for action, resource, outcome, words in [
        ("CreateTopics", of_topic, "success", "retention.ms=123456"),
        ("CreateTopics", of_topic, "failure", "TopicAlreadyExists"),
        ("CreatePartitions", of_topic, "success", "partitions 2"),
        ("AlterConfigs", of_topic, "success", "Set segment.ms=654321"),
        ("DeleteRecords", of_topic, "success", "partition 0"),
        ("ExportCredentials", "Cluster:kafka-cluster", "success", ""),
        ("AlterUserScramCredentials", f"User:{user}", "success", "setting the SCRAM"),
        ("CreateAcls", of_topic, "success", user),
        ("DeleteAcls", of_topic, "success", user),
        ("AlterClientQuotas", "Cluster:kafka-cluster", "success", "to 12.5"),
        ("AlterConfigs", "Broker:1", "success", "cordon"),
        ("AlterConfigs", "Broker:1", "failure", "password=[hidden]"),
        ("AlterPartitionReassignments", of_topic, "success", "to [1]"),
        ("ElectLeaders", of_topic, "failure", "ElectionNotNeeded"),
        ("DeleteGroups", f"Group:{name}", "failure", ""),
        ("RemoveRaftVoter", "Cluster:kafka-cluster", "failure", "voter 1"),
        ("UnregisterBroker", "Broker:9", "failure", "BrokerIdNotRegistered"),
        ("DeleteTopics", of_topic, "success", ""),
    ]:
        fields = {"action": action, "resource": resource, "outcome": outcome}
        found = recorded(node, "changes", **fields, principal="User:admin", address="127.0.0.1")
        assert words in json.dumps(found), found
    text = "".join(path.read_text() for path in (node.data / "audit").iterdir())
    for hidden in (
        "a-store-password",
        "a-guess",
        "only-validated",
        f"{user}-secret",
        *PASSWORDS.values(),
    ):
        assert hidden not in text


def test_a_clients_text_stays_in_its_field(acl_cluster):
    node, forged = acl_cluster.brokers[1], 'x"}\n{"event":"change","principal":"User:forged'
    authenticate(RawClient(seen_by(acl_cluster, None)), "PLAIN", forged)
    recorded(node, "access", event="login", principal=f"User:{forged}")
    assert matching(node, "access", event="change") == []


def test_a_client_that_hangs_up_does_not_escape_the_log(start_cluster):
    cluster = start_cluster(1, dedicated_controller=True)
    node, name = cluster.brokers[1], fresh_name()
    recorded(cluster.nodes[100], "access", principal="User:node", resource="Listener:CONTROLLER")
    client, witness = Admin(node), Admin(node)
    client.send_request("CreateTopics", topics=[new_topic(name)], timeout_ms=30_000)
    client.close()
    eventually(lambda: witness.describe(name).error_code == wire.NONE, "the topic exists")
    [line] = recorded(node, "changes", resource=f"Topic:{name}")
    assert line["outcome"] in ("unknown", "success")


def test_a_flood_is_counted_and_bounded_and_displaces_no_change(start_cluster):
    limit = 1 << 16
    cluster = start_cluster(1, settings=with_http(**{"audit.log.max.bytes": limit}))
    node = cluster.brokers[1]
    admin, intruder = SecurityAdmin(node), RawClient(seen_by(cluster, "alice"))
    topic = admin.create()
    admin.grant(acl("bob", ALL, TOPIC, topic.name))
    for _ in range(50):
        intruder.delete(topic.name)
    names = [f"{number:0200}" for number in range(5000)]
    intruder.request("DeleteTopics", 4, topic_names=names)
    dropped = Scrape(node)("audit_events_dropped_total")
    assert dropped >= 4000
    node.stop()
    assert sum(path.stat().st_size for path in (node.data / "audit").iterdir()) <= limit
    assert matching(node, "changes", action="CreateTopics", resource=f"Topic:{topic.name}")
    assert 0 < sum(line["count"] for line in matching(node, "access", event="dropped")) <= dropped


def test_repeats_are_counted_and_an_open_node_keeps_no_log(start_cluster, single):
    cluster = start_cluster(1)
    node, intruder = cluster.brokers[1], RawClient(seen_by(cluster, "alice"))
    admin = RawClient(node)
    for _ in range(50):
        intruder.delete("payroll")
        admin.delete("payroll")
    node.stop()
    for name in "access", "changes":
        found = matching(node, name, outcome="failure", resource="Topic:payroll")
        assert sum(line["count"] for line in found) == 50 and len(found) < 10, name
    assert not (single.brokers[1].data / "audit").exists()
