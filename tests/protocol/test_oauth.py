"""SASL/OAUTHBEARER, against an identity provider that the tests start."""

import contextlib
import copy
import hmac
import json
import time

import pytest

import wire
from admin import place
from audit_log import recorded
from clients import numbered, values, write
from cluster import Cluster, eventually, penstock
from identity_provider import Key, Provider, encoded, key_set
from raw_client import RawClient
from secured import Security
from steady_load import Load

JWKS_URL = "listener.name.plaintext.sasl.oauthbearer.jwks.endpoint.url"


@contextlib.contextmanager
def running(root, brokers=1, settings=None):
    with contextlib.closing(Provider(root)) as provider:
        settings = provider.node_settings() | (settings or {})
        security = Security(root, "SASL_PLAINTEXT")
        with Cluster(root, brokers, settings=settings, security=security) as cluster:
            yield provider, cluster


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with running(tmp_path_factory.mktemp("oauth")) as pair:
        yield pair


def connect(cluster):
    node = copy.copy(cluster.brokers[1])
    node.handshake = None
    return RawClient(node)


def send_token(client, token, acting_as=""):
    assert client.request("SaslHandshake", 1, mechanism="OAUTHBEARER").error_code == wire.NONE
    message = f"n,{acting_as},\x01auth=Bearer {token}\x01traceId=7\x01\x01"
    return client.send_request("SaslAuthenticate", auth_bytes=message.encode())


def log_in(cluster, token, acting_as="", client=None):
    client = client or connect(cluster)
    return client.read_response(send_token(client, token, acting_as))


def is_accepted(cluster, token):
    return log_in(cluster, token).error_code == wire.NONE


def test_librdkafka_logs_in_as_its_tokens_user(shared):
    provider, cluster = shared
    topic, as_admin = cluster.create(), copy.copy(cluster)
    as_admin.client_security = provider.librdkafka("admin")
    write(as_admin, topic, numbered(10))
    assert values(as_admin, topic) == numbered(10)
    as_admin.client_security = provider.librdkafka("alice")
    assert topic not in as_admin.admin().list_topics(timeout=30).topics


@pytest.mark.parametrize("algorithm", ["RS256", "PS256", "ES256", "EdDSA"])
def test_a_new_key_is_accepted_at_its_first_use(shared, algorithm):
    provider, cluster = shared
    provider.keys.append(Key(algorithm))
    response = log_in(cluster, provider.keys[-1].token(aud=["a", "kafka"], scope=["x"]), "a=alice")
    assert response.error_code == wire.NONE and 500_000 < response.session_lifetime_ms <= 600_000


def test_tokens_that_are_not_right_are_refused_with_the_cause(shared):
    provider, cluster = shared
    key = provider.keys[0]
    _, claims, signature = key.token().split(".")
    by_public_key = f"{encoded({'alg': 'HS256', 'kid': key.id})}.{claims}"
    mac = hmac.digest(key.jwk["n"].encode(), by_public_key.encode(), "sha256")
    for token, cause in [
        (f"{encoded({'alg': 'none'})}.{claims}.", "not a JWT that is signed"),
        (f"{by_public_key}.{encoded(mac)}", "not a JWT that is signed"),
        ("opaque", "not a JWT"),
        (f"{key.token('admin').rsplit('.', 1)[0]}.{signature}", "verifies the token's signature"),
        (Key("ES256", key.id).token(), "verifies the token's signature"),
        (key.token(seconds=-40), "has expired"),
        (key.token(exp=None), "no valid exp claim"),
        (key.token(nbf=int(time.time()) + 600), "not valid yet"),
        (key.token(aud="payroll"), "audience"),
        (key.token(aud=None), "no valid aud claim"),
        (key.token(iss="https://other.test/"), "issuer"),
        (key.token(iss=None), "no valid iss claim"),
        (key.token(sub=None), "names no user"),
        (key.token(scope=7), "scope claim"),
    ]:
        response = log_in(cluster, token)
        assert response.error_code == wire.SASL_AUTHENTICATION_FAILED, cause
        assert cause in response.error_message
    assert "act as another" in log_in(cluster, key.token(), "a=admin").error_message
    assert is_accepted(cluster, key.token(seconds=-5))
    assert signature not in cluster.brokers[1].log()


def test_a_user_with_the_name_of_no_user_is_audited_too(shared):
    provider, cluster = shared
    assert is_accepted(cluster, provider.keys[0].token("ANONYMOUS"))
    recorded(cluster.brokers[1], "access", principal="User:ANONYMOUS", action="OAUTHBEARER")


def test_a_connection_ends_with_its_token_unless_it_brings_another(shared):
    provider, cluster = shared
    key, lapsing, renewing = provider.keys[0], connect(cluster), connect(cluster)
    # The first token is valid only by the clock skew of 30 s, and for three more seconds.
    lifetimes = [log_in(cluster, key.token(seconds=-26), client=it) for it in (renewing, lapsing)]
    assert log_in(cluster, key.token(), client=renewing).error_code == wire.NONE
    time.sleep(max(it.session_lifetime_ms for it in lifetimes) / 1000)
    assert renewing.request("Metadata").brokers
    with pytest.raises(ConnectionError):
        lapsing.request("Metadata")
    assert "change its user" in log_in(cluster, key.token("admin"), client=renewing).error_message


def test_the_commands_log_in_by_client_credentials(shared, tmp_path):
    provider, cluster = shared
    path, topic = tmp_path / "client.properties", cluster.create()

    def list_topics(entry, url=f"{provider.url}/token"):
        path.write_text(
            "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=OAUTHBEARER\n"
            f"sasl.oauthbearer.token.endpoint.url={url}\nsasl.jaas.config={entry}\n"
        )
        return penstock("topic", "list", "-b", cluster.bootstrap, "--command-config", path)

    before, listed = len(provider.issued), list_topics(provider.jaas("admin"))
    assert topic in listed.stdout and listed.stderr == ""
    assert provider.issued[before:] == [("admin", ["kafka"])]
    refused = list_topics(provider.jaas("admin", "mistaken")).stderr
    assert "invalid_client" in refused and "mistaken" not in refused
    assert "https:" in list_topics(provider.jaas("admin"), "http://provider.invalid/").stderr
    (tmp_path / "token").write_text(f"\ufeff{provider.keys[0].token('admin')}\r\n")
    assert topic in list_topics("", f"file:{tmp_path}/token").stdout


def test_a_provider_that_hangs_or_fails_holds_up_no_valid_login_even_over_a_restart(tmp_path):
    with running(tmp_path) as (provider, cluster):
        [key], stranger, node = provider.keys, Key("EdDSA"), cluster.brokers[1]
        assert is_accepted(cluster, key.token())
        provider.answering.clear()
        before, waiting = provider.key_requests, [connect(cluster) for _ in range(20)]
        pending = [send_token(client, stranger.token()) for client in waiting]
        eventually(lambda: provider.key_requests > before, "the node asks for keys")
        assert is_accepted(cluster, key.token())
        write(cluster, cluster.create(), [b"served"])
        provider.is_failing = True
        provider.answering.set()
        for client, request in zip(waiting, pending, strict=True):
            assert client.read_response(request).error_code == wire.SASL_AUTHENTICATION_FAILED
        assert provider.key_requests - before < len(waiting) / 2
        node.kill()
        cluster.start(node)
        assert is_accepted(cluster, key.token())
        provider.keys, provider.is_failing = [stranger], False
        eventually(lambda: not is_accepted(cluster, key.token()), "the retired key is dropped")


def test_a_login_waits_for_the_first_keys_and_causes_no_further_fetch(tmp_path):
    with contextlib.closing(Provider(tmp_path)) as provider:
        provider.answering.clear()
        security = Security(tmp_path, "SASL_PLAINTEXT")
        with Cluster(tmp_path, settings=provider.node_settings(), security=security) as cluster:
            client = connect(cluster)
            pending = send_token(client, provider.keys[0].token())
            cluster.create()
            before = provider.key_requests
            provider.answering.set()
            assert client.read_response(pending).error_code == wire.NONE
            assert provider.key_requests == before


def test_keys_in_a_file_rotate_and_claims_may_have_other_names(tmp_path):
    path, old, new = tmp_path / "key set.json", Key("ES256"), Key("ES256")
    path.write_text(json.dumps(key_set([old])), encoding="utf-8-sig")
    settings = {JWKS_URL: path.as_uri(), "sasl.oauthbearer.sub.claim.name": "client_id"}
    with running(tmp_path, settings=settings) as (_, cluster):
        assert is_accepted(cluster, old.token(client_id="a")) and not is_accepted(
            cluster, old.token()
        )
        path.write_text(json.dumps(key_set([new])))
        assert is_accepted(cluster, new.token(client_id="a"))
        assert not is_accepted(cluster, old.token(client_id="a"))
        path.write_text(json.dumps(key_set([])))
        eventually(lambda: not is_accepted(cluster, new.token(client_id="a")), "no key is left")
        node = cluster.brokers[1]
        node.stop()
        for url, cause in [
            (path.as_uri(), "no RSA, EC or Ed25519 key"),
            (f"file:{tmp_path}/absent", "cannot use the keys"),
            ("http://provider.invalid/keys", "http: on loopback"),
            (None, "OAUTHBEARER needs sasl.oauthbearer.jwks.endpoint.url"),
        ]:
            node.configure({JWKS_URL: url})
            assert cause in penstock("start", node.config).stderr


def test_brokers_and_a_client_outlive_their_tokens_under_load(tmp_path):
    settings = {"sasl.mechanism.inter.broker.protocol": "OAUTHBEARER"}
    with contextlib.closing(Provider(tmp_path)) as provider:
        provider.token_seconds, security = 3, Security(tmp_path, "SASL_PLAINTEXT")
        cluster = Cluster(
            tmp_path, 2, settings=provider.node_settings() | settings, security=security
        )
        with cluster:
            topic = place(cluster, [1, 2], {"min.insync.replicas": 2})
            cluster.client_security = provider.librdkafka("admin")
            with Load(cluster, topic) as load:
                for user in "admin", "node":
                    eventually(
                        lambda user=user: [it[0] for it in provider.issued].count(user) >= 4,
                        f"{user} has renewed its token",
                    )
                load.check()
