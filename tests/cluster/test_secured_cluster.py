"""Nodes that authenticate to each other, and what a secured node keeps to itself."""

import contextlib
import socket
import time
from http.client import HTTPConnection

import pytest
from confluent_kafka import Producer

import wire
from access import CLUSTER_ACTION, READ, THE_CLUSTER, TOPIC, SecurityAdmin, acl, credential
from admin import await_replicas, leading, place
from clients import numbered, values
from cluster import Cluster, eventually
from listeners import PLAIN
from monitoring import Scrape, get, http_port, with_http
from network import Network, why_unavailable
from raw_client import BROKER_RESOURCE, TOPIC_RESOURCE, RawClient
from secured import PASSWORDS, Security, authenticate, jaas, seen_by


@pytest.fixture(scope="module")
def protocol():
    return "SASL_SSL"


def test_nothing_is_lost_while_sessions_expire_and_a_leader_dies(start_cluster):
    cluster = start_cluster(settings={"connections.max.reauth.ms": 1000})
    topic = cluster.create(partitions=3, replicas=3, config={"min.insync.replicas": 2})
    producer, sent = Producer(cluster.client(transactional_id="steady")), []
    producer.init_transactions(60)

    def commit_for(seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            producer.begin_transaction()
            for n, value in enumerate(numbered(30, len(sent))):
                producer.produce(topic, value, partition=n % 3)
                sent.append(value)
            producer.commit_transaction(60)

    commit_for(2.5)
    cluster.leader(topic).kill()
    commit_for(1)
    eventually(lambda: sorted(values(cluster, topic, 3)) == sent, "every record is there once")


def test_users_acls_and_quotas_survive_a_snapshot_and_a_restart_with_a_new_password(start_cluster):
    cluster = start_cluster(settings={"metadata.log.max.record.bytes.between.snapshots": 500})
    topic, absent = place(cluster, [1, 2, 3]), cluster.brokers[3]
    absent.stop()
    operator = SecurityAdmin(cluster.brokers[1])
    user = operator.new_user()
    operator.grant(acl(user, READ, TOPIC, topic.name))
    operator.limit({"user": user}, consumer_byte_rate=1000)
    for _ in range(20):
        operator.new_user()
    cluster.start(absent)
    assert "from a snapshot" in absent.log()

    assert operator.alter_users(credential("node", "changed")) == [wire.NONE]
    for i in cluster.brokers:
        eventually(
            lambda i=i: (
                not authenticate(
                    RawClient(seen_by(cluster, None, i)), "SCRAM-SHA-256", "node", "changed"
                ).error_code
            ),
            f"node {i} has the new password",
        )
    for node in cluster.nodes.values():
        node.kill()
        node.configure({"sasl.jaas.config": jaas("node", "changed")})
    cluster.start(*cluster.nodes.values())
    await_replicas(cluster, topic, [1, 2, 3])
    for i, node in cluster.brokers.items():
        assert RawClient(seen_by(cluster, user, i)).describe(topic.name).error_code == wire.NONE
        assert SecurityAdmin(node).quotas("user", user) == {"consumer_byte_rate": 1000}


def test_a_controller_that_missed_a_change_of_password_rejoins(start_cluster):
    cluster = start_cluster()
    topic, absent = place(cluster, [1, 2, 3]), cluster.brokers[3]
    absent.stop()
    assert SecurityAdmin(cluster.brokers[1]).alter_users(credential("node", "changed")) == [
        wire.NONE
    ]
    place(cluster, [1, 2])
    for node in cluster.nodes.values():
        node.kill()
        node.configure({"sasl.jaas.config": jaas("node", "changed")})
    cluster.start(*cluster.nodes.values())
    await_replicas(cluster, topic, [1, 2, 3])


@pytest.mark.parametrize("protocol", ["SASL_SSL", "SSL"])
def test_a_broker_joins_a_lone_controller_only_with_cluster_action(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True)
    topic, joiner = place(cluster, [1, 2]), cluster.brokers[2]
    joiner.stop()
    own = cluster.security.authority.issue("CN=alice").pem()
    entry = jaas("alice", PASSWORDS["alice"])
    joiner.configure({"sasl.jaas.config": entry, "ssl.keystore.location": own})
    joiner.start()
    eventually(
        lambda: cluster.logged("refusing", "alice", "lacks ClusterAction"), "the node is refused"
    )
    operator = SecurityAdmin(cluster.brokers[1])
    assert operator.live_brokers() == {1}
    operator.grant(acl("alice", CLUSTER_ACTION, *THE_CLUSTER))
    leading(cluster.brokers[1], topic).append(topic, wire.batch([b"a"]))
    await_replicas(cluster, topic, [1, 2])


def test_a_node_with_a_wrong_password_is_told_so(start_cluster):
    cluster = start_cluster(1, dedicated_controller=True)
    broker = cluster.brokers[1]
    broker.kill()
    broker.configure({"sasl.jaas.config": jaas("node", "mistaken")})
    broker.start()
    eventually(lambda: "invalid user name or password" in broker.log(), "the broker is told")
    assert not cluster.logged("mistaken")


@pytest.mark.parametrize("protocol", [None])
def test_a_client_listener_does_not_answer_a_controller(start_cluster):
    cluster = start_cluster(1)
    node = cluster.brokers[1]
    port = int(node.settings["listeners"].rpartition(":")[2])
    with socket.create_connection((node.host, port), 30) as link, link.makefile("rb") as stream:
        size = stream.read(4)
        hello = size + stream.read(int.from_bytes(size))
    assert b"PENSTOCK" in hello
    client = RawClient(node)
    client.socket.sendall(hello)
    assert client.is_dropped()


def offered_salt(node, user):
    port = int(node.settings["listeners"].rpartition(":")[2])
    with socket.create_connection((node.host, port), 30) as link, link.makefile("rb") as stream:
        for frame in b"PENSTOCK-SASL\x01SCRAM-SHA-256", f"n,,n={user},r=nonce".encode():
            link.sendall(len(frame).to_bytes(4) + frame)
            reply = stream.read(int.from_bytes(stream.read(4)))
    return reply.split(b",s=")[1]


@pytest.mark.parametrize("protocol", ["SASL_PLAINTEXT"])
def test_controllers_salts_do_not_show_which_users_exist(start_cluster):
    nodes = start_cluster().nodes.values()
    for user in "alice", "nobody":
        assert len({offered_salt(node, user) for node in nodes}) == 1


def statuses(node):
    paths = "/", "/api/topics", "/metrics", "/health", "/ready"
    return [get(node, path).status for path in paths]


@pytest.mark.parametrize(
    ("protocol", "settings"),
    [("SASL_SSL", {"authorizer.class.name": ""}), ("PLAINTEXT", {"super.users": "User:ANONYMOUS"})],
)
def test_the_console_is_off_with_authentication_or_acls(start_cluster, settings):
    node = start_cluster(1, settings=with_http() | settings).brokers[1]
    eventually(lambda: statuses(node) == [403, 403, 200, 200, 200], "only the console is off")
    assert "http.console.enable" in get(node, "/").text


def test_an_enabled_console_answers_on_loopback_only(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    with Network([]) as network:
        settings = {"http.listener": "0.0.0.0:9644", "http.console.enable": "true"}
        with Cluster(tmp_path, settings=settings, security=Security(tmp_path)) as cluster:
            node, [address] = cluster.brokers[1], network.addresses.values()
            eventually(lambda: statuses(node) == [200] * 5, "the console answers on loopback")
            for path, status in ("/", 403), ("/api/topics", 403), ("/metrics", 200):
                with contextlib.closing(HTTPConnection(address, http_port(node))) as connection:
                    connection.request("GET", path, headers={"Host": "localhost"})
                    assert connection.getresponse().status == status


def test_no_secret_reaches_the_log_the_metrics_or_a_response(start_cluster):
    secrets = {
        "ssl.key.password": "hush-1",
        "listener.name.plaintext.ssl.keystore.password": "hush-2",
        "listener.name.plaintext.plain.sasl.jaas.config": f'{PLAIN} required user_bob="hush-3";',
        "listener.name.PLAINTEXT.SCRAM-SHA-512.sasl.jaas.config": jaas("bob", "hush-4"),
    }
    ignored = {"ssl.keystore.pasword": "hush-5", "delegation.token.secret.key": "hush-6"}
    cluster = start_cluster(1, settings=with_http() | secrets | ignored)
    node = cluster.brokers[1]
    operator = SecurityAdmin(node)
    configs = operator.configs("1", BROKER_RESOURCE, include_synonyms=True)
    assert all(configs[key.lower()].is_sensitive for key in secrets)
    shown = [configs, authenticate(RawClient(seen_by(cluster, None)), "PLAIN", "bob", "hush-7")]
    for kind, name in (
        (BROKER_RESOURCE, "1"),
        (BROKER_RESOURCE, ""),
        (TOPIC_RESOURCE, operator.create().name),
    ):
        for key, value in (secrets | ignored).items():
            for operation in 0, 2:
                edit = {"name": key, "value": value, "config_operation": operation}
                resource = {"resource_type": kind, "resource_name": name, "configs": [edit]}
                shown += operator.request("IncrementalAlterConfigs", resources=[resource]).responses
                assert shown[-1].error_code
    assert operator.alter_users(credential("bob", "hush-8")) == [wire.NONE]
    assert RawClient(seen_by(cluster, "alice")).describe("hidden").error_code
    scrape = Scrape(node)
    assert scrape("failed_logins_total") == 1 and scrape("acl_denials_total") >= 1
    text = f"{shown} {scrape.text} {node.log()}"
    assert "hush" not in text and "-secret" not in text
