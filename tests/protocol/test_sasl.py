"""SASL authentication and its credentials."""

import subprocess
import time

import pytest
from confluent_kafka.admin import ScramCredentialInfo, ScramMechanism, UserScramCredentialUpsertion
from kafka import KafkaProducer
from kafka.errors import KafkaError

import wire
from access import SecurityAdmin, credential
from clients import values, write
from cluster import Cluster, eventually, penstock
from raw_client import RawClient, every_version
from secured import (
    MECHANISMS,
    SCRAMS,
    Security,
    authenticate,
    await_log,
    await_refusal,
    jaas,
    sasl_exchange,
    seen_by,
)

FAILED = wire.SASL_AUTHENTICATION_FAILED
INVALID = "invalid user name or password"
both_protocols = pytest.mark.parametrize("protocol", ["SASL_PLAINTEXT", "SASL_SSL"], scope="module")
every_mechanism = pytest.mark.parametrize("mechanism", MECHANISMS)


@pytest.fixture(scope="module")
def protocol():
    return "SASL_PLAINTEXT"


def stranger(cluster):
    return RawClient(seen_by(cluster, None))


def verdict(cluster, *login):
    return authenticate(stranger(cluster), *login).error_code


def python_producer(cluster, mechanism, password=None, **settings):
    login = cluster.security.kafka_python(password=password) | {"sasl_mechanism": mechanism}
    return KafkaProducer(bootstrap_servers=cluster.bootstrap, **login, **settings)


@both_protocols
@every_mechanism
def test_each_client_authenticates(acl_cluster, mechanism):
    topic = acl_cluster.create()
    write(acl_cluster, topic, [b"new"], sasl_mechanism=mechanism)
    login = acl_cluster.client_security | {"sasl.mechanism": mechanism}
    kcat = [
        "kcat",
        "-b",
        acl_cluster.bootstrap,
        "-Pt",
        topic,
        *(f"-X{k}={v}" for k, v in login.items()),
    ]
    subprocess.run(kcat, input=b"old", check=True, timeout=30)
    producer = python_producer(acl_cluster, mechanism)
    producer.send(topic, b"python").get(30)
    producer.close()
    assert values(acl_cluster, topic, sasl_mechanism=mechanism) == [b"new", b"old", b"python"]


@both_protocols
@every_mechanism
def test_each_client_is_told_of_a_wrong_password(acl_cluster, caplog, mechanism):
    wrong = {"sasl.mechanism": mechanism, "sasl.password": "mistaken"}
    await_refusal(
        acl_cluster, wrong, INVALID, f'{mechanism} authentication as "admin" failed: {INVALID}'
    )

    def attempt():
        with pytest.raises(KafkaError) as raised:
            python_producer(acl_cluster, mechanism, "mistaken", bootstrap_timeout_ms=500)
        return INVALID in f"{raised.value} {caplog.text}"

    eventually(attempt, "kafka-python names the cause", 20)
    assert not acl_cluster.logged("mistaken")


@every_version("SaslAuthenticate")
def test_an_unknown_user_is_told_no_more_than_one_with_a_wrong_password(acl_cluster, version):
    for mechanism in MECHANISMS[:2]:
        assert (
            authenticate(stranger(acl_cluster), mechanism, "alice", None, version).error_code
            == wire.NONE
        )
        clients = {user: stranger(acl_cluster) for user in ("alice", "nobody")}
        known, unknown = (
            authenticate(p, mechanism, user, "x", version) for user, p in clients.items()
        )
        assert known == unknown and known.error_code == FAILED
        assert all(client.is_dropped() for client in clients.values())


@every_version("SaslHandshake")
def test_a_mechanism_that_is_not_enabled_is_answered_with_those_that_are(acl_cluster, version):
    client = stranger(acl_cluster)
    response = client.request("SaslHandshake", version, mechanism="GSSAPI")
    assert (response.error_code, *response.mechanisms) == (
        wire.UNSUPPORTED_SASL_MECHANISM,
        *MECHANISMS,
    )
    assert client.is_dropped()


@every_mechanism
def test_after_the_first_version_of_the_handshake_tokens_are_bare(acl_cluster, mechanism):
    def attempt(password):
        def exchange(token):
            client.socket.sendall(wire.pack("i", len(token)) + token)
            return client.stream.read(int.from_bytes(client.stream.read(4)))

        client = stranger(acl_cluster)
        assert client.request("SaslHandshake", 0, mechanism=mechanism).error_code == wire.NONE
        sasl_exchange(mechanism, "alice", password, exchange)
        return client

    assert attempt("alice-secret").request("Metadata").brokers
    assert attempt("mistaken").is_dropped()


def test_authentication_out_of_order_or_malformed_ends_the_connection(acl_cluster):
    client = stranger(acl_cluster)
    assert client.request("SaslAuthenticate", auth_bytes=b"x").error_code == wire.ILLEGAL_SASL_STATE
    assert client.is_dropped()
    for mechanism, token in [
        ("PLAIN", b"admin\0alice\0alice-secret"),
        ("PLAIN", b"\xff"),
        (SCRAMS[0], b""),
        (SCRAMS[0], b"n,a=admin,n=alice,r=x"),
    ]:
        client = stranger(acl_cluster)
        client.request("SaslHandshake", mechanism=mechanism)
        pending = client.send_request("SaslAuthenticate", auth_bytes=token)
        client.send_request("Metadata")
        assert client.read_response(pending).error_code == FAILED and client.is_dropped()


def test_a_listener_without_sasl_says_so(client):
    assert client.request("SaslHandshake", mechanism="PLAIN").error_code == wire.ILLEGAL_SASL_STATE
    assert client.request("SaslAuthenticate").error_code == wire.ILLEGAL_SASL_STATE


def test_before_authentication_frames_are_small_and_time_is_short(start_cluster):
    cluster = start_cluster(1, settings={"authentication.timeout.ms": 1500})
    settled, idle = RawClient(cluster.brokers[1]), stranger(cluster)

    def oversized():
        client = stranger(cluster)
        client.socket.sendall(wire.pack("ih", 16_385, 18))
        assert client.is_dropped()

    await_log(cluster, oversized, "sasl.server.max.receive.size")
    assert idle.is_dropped()
    settled.check_round_trip()


@pytest.mark.parametrize("mechanism", MECHANISMS[:2])
def test_a_session_expires_unless_it_is_reauthenticated_as_the_same_user(start_cluster, mechanism):
    cluster = start_cluster(1, settings={"listener.name.plaintext.connections.max.reauth.ms": 1000})
    lapsing, renewing, started = stranger(cluster), stranger(cluster), time.monotonic()
    assert authenticate(renewing, mechanism, "alice").session_lifetime_ms == 1000
    authenticate(lapsing, mechanism, "alice")

    def has_lapsed():
        assert authenticate(renewing, mechanism, "alice").error_code == wire.NONE
        try:
            lapsing.request("Metadata")
        except ConnectionError:
            return True

    eventually(has_lapsed, "the login runs out")
    assert time.monotonic() - started > 0.99
    assert authenticate(renewing, mechanism, "alice").error_code == wire.NONE
    assert renewing.request("Metadata").brokers
    assert "cannot change its user" in authenticate(renewing, mechanism, "admin").error_message
    assert renewing.is_dropped()
    assert (
        authenticate(RawClient(cluster.brokers[1]), SCRAMS[1], "admin").error_code
        == wire.ILLEGAL_SASL_STATE
    )


def test_plain_takes_users_from_the_settings_before_stored_ones(start_cluster):
    entry = jaas("node", "node-secret").replace(";", ' user_bob="b b" user_alice="listed";')
    cluster = start_cluster(1, settings={"listener.name.plaintext.plain.sasl.jaas.config": entry})
    assert verdict(cluster, "PLAIN", "bob", "b b") == wire.NONE
    assert verdict(cluster, "PLAIN", "alice", "listed") == wire.NONE
    assert verdict(cluster, "PLAIN", "alice") == verdict(cluster, SCRAMS[0], "bob", "b b") == FAILED
    assert verdict(cluster, "PLAIN", "admin") == verdict(cluster, SCRAMS[0], "alice") == wire.NONE


def test_librdkafka_sets_and_describes_a_credential(acl_cluster):
    admin, info = acl_cluster.admin(), ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 8192)
    change = UserScramCredentialUpsertion("a=b,c", info, b"fresh")
    admin.alter_user_scram_credentials([change])["a=b,c"].result(30)
    [found] = admin.describe_user_scram_credentials().result(30)["a=b,c"].scram_credential_infos
    assert (found.mechanism, found.iterations) == (info.mechanism, 8192)
    assert verdict(acl_cluster, SCRAMS[1], "a=3Db=2Cc", "fresh") == wire.NONE


def test_a_credential_is_replaced_and_removed_and_a_bad_one_is_refused(acl_cluster):
    operator = SecurityAdmin(acl_cluster.brokers[1])
    user = operator.new_user()
    assert operator.alter_users(credential(user, "next")) == [wire.NONE]
    assert [verdict(acl_cluster, SCRAMS[0], user, p) for p in (None, "next")] == [FAILED, wire.NONE]
    for upsertions, code in [
        ([credential(user, iterations=4095)], wire.UNACCEPTABLE_CREDENTIAL),
        ([credential(user) | {"salted_password": b"short"}], wire.UNACCEPTABLE_CREDENTIAL),
        ([credential("")], wire.UNACCEPTABLE_CREDENTIAL),
        ([credential("a" * 1025)], wire.UNACCEPTABLE_CREDENTIAL),
        ([credential(user) | {"mechanism": 3}], wire.UNSUPPORTED_SASL_MECHANISM),
        ([credential(user)] * 2, wire.DUPLICATE_RESOURCE),
    ]:
        assert operator.alter_users(*upsertions) == [code]
    for code in wire.NONE, wire.RESOURCE_NOT_FOUND:
        assert operator.alter_users(deletions=[{"name": user, "mechanism": 1}]) == [code]
    assert verdict(acl_cluster, SCRAMS[0], user, "next") == FAILED
    [result] = operator.request("DescribeUserScramCredentials", users=[{"name": user}]).results
    assert result.error_code == wire.RESOURCE_NOT_FOUND


def test_add_scram_takes_kafkas_forms_and_never_repeats_a_bad_one(tmp_path):
    security = Security(tmp_path, "SASL_PLAINTEXT")
    security.format_flags += ["-S", 'SCRAM-SHA-512=[name="bob",password="a,b",iterations=8192]']
    with Cluster(tmp_path, security=security) as cluster:
        assert verdict(cluster, SCRAMS[1], "bob", "a,b") == wire.NONE
        assert verdict(cluster, SCRAMS[0], "bob", "a,b") == FAILED
    command = ["storage", "format", "--config", cluster.brokers[1].config, "-t", cluster.id, "-S"]
    for text in "PLAIN=[name=a,password=hush]", "SCRAM-SHA-256=[password=hush]", "hush":
        done = penstock(*command, text)
        assert done.returncode and "--add-scram" in done.stderr and "hush" not in done.stderr
