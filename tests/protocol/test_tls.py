"""TLS listeners: stores, client certificates, reloading, and large transfers."""

import random
import socket
import ssl
import subprocess

import pytest
from kafka import KafkaProducer
from kafka.errors import KafkaError

import wire
from admin import Admin
from batches import values_in
from certificates import Authority
from clients import numbered, values, write
from cluster import START, Cluster, eventually
from raw_client import (
    BROKER_RESOURCE,
    MIB,
    RawClient,
    by_partition,
    fetch_request,
    fresh_name,
    new_topic,
)
from secured import Security, await_log, await_refusal, seen_by, start_tls


@pytest.fixture(scope="module")
def protocol():
    return "SSL"


def showing(cluster, identity, version=ssl.TLSVersion.TLSv1_3):
    client, context = RawClient(seen_by_stranger(cluster)), cluster.security.context(identity)
    context.maximum_version = version
    start_tls(client, context)
    return client


def seen_by_stranger(cluster):
    node = seen_by(cluster, None)
    node.handshake = None
    return node


def principal(client):
    """The principal of a caller without permissions, as the denial names it."""
    return client.try_create(new_topic(fresh_name())).error_message.split('"')[1]


def served_serial(cluster):
    return RawClient(cluster.brokers[1]).socket.getpeercert()["serialNumber"].lstrip("0")


def serial(identity):
    return f"{identity.certificate.serial_number:X}"


def test_both_clients_connect_with_a_certificate(acl_cluster):
    topic = acl_cluster.create()
    write(acl_cluster, topic, numbered(100))
    producer = KafkaProducer(
        bootstrap_servers=acl_cluster.bootstrap, **acl_cluster.security.kafka_python()
    )
    producer.send(topic, b"last").get(30)
    producer.close()
    assert values(acl_cluster, topic) == [*numbered(100), b"last"]


def expired(security):
    return security.authority.issue("CN=admin", expired=True)


def foreign(security):
    return Authority(security.root, "foreign").issue("CN=admin")


@pytest.mark.parametrize(
    ("identity", "told", "logged"),
    [(expired, "certificate expired", "expired"), (foreign, "unknown ca", "not from an authority")],
)
def test_a_bad_client_certificate_is_refused_with_its_cause(
    acl_cluster, caplog, identity, told, logged
):
    identity = identity(acl_cluster.security)
    path = str(identity.pem())
    own = {"ssl.key.location": path, "ssl.certificate.location": path}
    # librdkafka shows no certificate unless it is from an authority that the broker names.
    if told == "unknown ca":
        await_refusal(acl_cluster, own, "certificate required", "presented no client certificate")
    else:
        await_refusal(acl_cluster, own, told, logged)

    def attempt():
        with pytest.raises(KafkaError) as raised:
            KafkaProducer(
                bootstrap_servers=acl_cluster.bootstrap,
                security_protocol="SSL",
                ssl_context=acl_cluster.security.context(identity),
                bootstrap_timeout_ms=500,
            )
        return told in f"{raised.value} {caplog.text}".lower()

    eventually(attempt, "kafka-python names the cause", 20)
    await_log(acl_cluster, attempt, "TLS failed", logged)


def test_a_missing_certificate_gets_an_alert_that_tls_1_2_has(acl_cluster):
    with pytest.raises(ssl.SSLError, match="ALERT_HANDSHAKE_FAILURE"):
        showing(acl_cluster, None, ssl.TLSVersion.TLSv1_2)


def test_a_client_that_distrusts_the_node_or_speaks_plaintext_is_named_in_the_log(acl_cluster):
    distrust = {"ssl.ca.location": str(Authority(acl_cluster.security.root, "foreign").path)}
    await_refusal(
        acl_cluster, distrust, "certificate verify failed", "does not trust the authority"
    )
    await_refusal(acl_cluster, {"security.protocol": "PLAINTEXT"}, "down", "does not speak TLS")


def test_a_node_whose_certificate_has_expired_is_told_so(tmp_path):
    cluster = Cluster(tmp_path, security=Security(tmp_path, "SSL"))
    node = cluster.brokers[1]
    node.configure(
        {"listener.name.plaintext.ssl.keystore.location": expired(cluster.security).pem()}
    )
    node.start()
    try:
        await_refusal(cluster, {}, "certificate verify failed", "our certificate has expired")
    finally:
        node.kill()


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_subject_is_mapped_by_the_first_rule_that_fits(acl_cluster, version):
    for subject, user in ("CN=alice", "alice"), (r"CN=a\,b,OU=Staff", r"CN=a\\,b,OU=Staff"):
        client = showing(acl_cluster, acl_cluster.security.authority.issue(subject), version)
        assert client.socket.version() == version.name.replace("_", ".")
        assert principal(client) == f"User:{user}"


@pytest.mark.parametrize(("mode", "user"), [("none", "ANONYMOUS"), ("requested", "alice")])
def test_a_certificate_may_be_optional(start_cluster, mode, user):
    own = {"listener.name.plaintext.ssl.client.auth": mode}
    cluster = start_cluster(1, settings=own | {"ssl.principal.mapping.rules": "RULE:CN=(.*)/$1/L"})
    issue = cluster.security.authority.issue
    assert principal(showing(cluster, None)) == "User:ANONYMOUS"
    assert principal(showing(cluster, issue("CN=Alice"))) == f"User:{user}"
    if mode == "requested":
        with pytest.raises(OSError):
            showing(cluster, issue("O=Nameless")).request("Metadata")
        eventually(lambda: cluster.logged("no rule", "O=Nameless"), "the cause is logged")


def encrypted_pem(identity):
    return {"ssl.keystore.location": identity.pem("hush"), "ssl.key.password": "hush"}


def pkcs12(identity):
    return {"ssl.keystore.location": identity.p12("hush"), "ssl.keystore.password": "hush"}


def inline(identity):
    key, begin, chain = identity.pem().read_text().partition("-----BEGIN CERT")
    texts = {"ssl.keystore.key": key, "ssl.keystore.certificate.chain": begin + chain}
    texts["ssl.truststore.certificates"] = (identity.root / "authority.pem").read_text()
    files = {"ssl.keystore.location": None, "ssl.truststore.location": None}
    return files | {name: text.replace("\n", " ") for name, text in texts.items()}


@pytest.mark.parametrize("store", [encrypted_pem, pkcs12, inline])
def test_each_kind_of_store_is_served(tmp_path, store):
    cluster = Cluster(tmp_path, security=Security(tmp_path, "SSL"))
    identity = cluster.security.authority.issue("CN=node")
    trusted = cluster.security.authority.p12("hush")
    trust = {"ssl.truststore.location": trusted, "ssl.truststore.password": "hush"}
    cluster.brokers[1].configure(trust | store(identity))
    with cluster:
        assert served_serial(cluster) == serial(identity)
        assert not cluster.logged("hush") and not cluster.logged("BEGIN")


def test_a_store_that_cannot_be_used_stops_the_start_and_says_what_to_do(tmp_path):
    cluster = Cluster(tmp_path, security=Security(tmp_path, "SSL"))
    node, identity = cluster.brokers[1], cluster.security.authority.issue("CN=node")
    (jks := tmp_path / "node.jks").write_bytes(b"\xfe\xed\xfe\xed\0\0\0\2")
    (jceks := tmp_path / "node.jceks").write_bytes(b"\xce\xce\xce\xce\0\0\0\2")
    for settings, words in [
        ({"ssl.keystore.location": jks}, "damaged or truncated"),
        ({"ssl.keystore.location": jceks}, f"keytool -importkeystore -srckeystore '{jceks}'"),
        ({"ssl.keystore.location": tmp_path / "absent"}, "No such file"),
        ({"ssl.keystore.location": cluster.security.authority.path}, "no private key"),
        (pkcs12(identity) | {"ssl.keystore.password": "hushed"}, "ssl.keystore.password does not"),
        (encrypted_pem(identity) | {"ssl.key.password": "hushed"}, "ssl.key.password does not"),
    ]:
        node.configure(settings)
        done = subprocess.run([*START, node.config], capture_output=True, text=True, timeout=60)
        assert done.returncode and words in done.stderr and "hush" not in done.stderr, done.stderr


def test_a_changed_certificate_is_served_without_a_restart_unless_it_is_bad(start_cluster):
    cluster = start_cluster(1)
    node, issue = cluster.brokers[1], cluster.security.authority.issue
    admin, path = Admin(node), node.settings["ssl.keystore.location"]
    second, third = issue("CN=node"), issue("CN=node")
    second.pem().rename(path)
    eventually(lambda: served_serial(cluster) == serial(second), "the new file is served")
    third._replace(key=second.key).pem().rename(path)
    eventually(
        lambda: cluster.logged("keeping", "not the first certificate's"), "the new key is refused"
    )
    expired(cluster.security).pem().rename(path)
    eventually(lambda: cluster.logged("keeping", "expired on"), "so is an expired one")
    assert served_serial(cluster) == serial(second)

    key = "listener.name.plaintext.ssl.keystore.location"
    assert admin.change("1", {key: path}, BROKER_RESOURCE) == wire.INVALID_CONFIG
    assert admin.change("", {key: third.pem()}, BROKER_RESOURCE) == wire.INVALID_REQUEST
    assert admin.change("1", {key: (moved := third.pem())}, BROKER_RESOURCE) == wire.NONE
    eventually(lambda: served_serial(cluster) == serial(third), "the named file is served")
    assert admin.configs("1", BROKER_RESOURCE)[key].value == str(moved)


def test_large_transfers_are_intact_through_tiny_buffers_and_a_slow_reader(start_cluster):
    buffers = {"socket.send.buffer.bytes": 4096, "socket.receive.buffer.bytes": 16_384}
    cluster = start_cluster(1, settings=buffers)
    client, rng = RawClient(cluster.brokers[1]), random.Random(1)
    topic = client.create(config={"max.message.bytes": 8 * MIB})
    sent = [rng.randbytes(size) for size in (1, 16_384, 131_071, 3 * MIB, 7, MIB)]
    pending = [client.send_produce(topic.name, wire.batch([value])) for value in sent]
    assert [client.produced(one) for one in pending] == [(wire.NONE, n) for n in range(len(sent))]

    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
    request = fetch_request(topic, {0: 0}, each_bytes=8 * MIB)
    pending = [client.send_request("Fetch", **request) for _ in range(2)]
    # Other clients are served while this client reads nothing.
    RawClient(cluster.brokers[1]).check_round_trip()
    for one in pending:
        assert values_in(by_partition(client.read_response(one))[0].records) == sent
    assert values(cluster, topic.name) == sent


def test_a_handshake_has_a_deadline(start_cluster):
    cluster = start_cluster(1, settings={"authentication.timeout.ms": 1500})
    settled, silent = RawClient(cluster.brokers[1]), RawClient(seen_by_stranger(cluster))
    assert silent.is_dropped() and settled.request("Metadata").brokers
