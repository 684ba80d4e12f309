"""Certificates and stores as OpenSSL and keytool make them: who is trusted, and as which user."""

import ssl
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from admin import await_replicas, place
from clients import write
from cluster import Cluster, penstock
from listeners import add_listener, admits, connect, refusal, shell
from raw_client import fresh_name, new_topic
from secured import AUTHORIZER, start_tls

LOOPBACK = "subjectAltName=IP:127.0.0.1"
CA, NO_CA = "basicConstraints=critical,CA:TRUE", "basicConstraints=critical,CA:FALSE"
VERSIONS = [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3]
KEYTOOL = "keytool -J-XX:TieredStopAtLevel=1 -noprompt"


def issue(
    root, name, issuer=None, *extensions, subject=None, curve="P-256", flags="", mask="utf8only"
):
    """Writes NAME.key, NAME.crt, and both in NAME.pem. Without extensions it is X.509 version 1."""
    (root / f"{name}.cnf").write_text(f"[req]\ndistinguished_name=dn\nstring_mask={mask}\n[dn]\n")
    (root / f"{name}.ext").write_text("\n".join(extensions))
    signer = f"-CA {issuer}.crt -CAkey {issuer}.key" if issuer else f"-signkey {name}.key"
    shell(
        root,
        f"openssl ecparam -genkey -name {curve} -out {name}.key",
        f"openssl req -new -utf8 -config {name}.cnf -key {name}.key -subj '/CN={subject or name}'"
        f" | openssl x509 -req {signer} {flags} -out {name}.crt"
        + (f" -extfile {name}.ext" if extensions else ""),
        f"cat {name}.key {name}.crt {f'{issuer}.crt' if issuer else ''} > {name}.pem",
    )
    return root / f"{name}.pem"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """One node with a listener for each kind of store. All require a client certificate."""
    root = tmp_path_factory.mktemp("trust")
    issue(root, "ca", None, CA)
    issue(root, "old-ca")
    issue(root, "big-ca", None, CA, curve="P-521", flags="-sha512")
    issue(root, "pinned", None, NO_CA)
    issue(root, "unmarked", None, LOOPBACK)
    issue(root, "no-signing", None, CA, "keyUsage=digitalSignature")
    issue(root, "old-leaf", "big-ca")
    issue(root, "node", "ca", LOOPBACK)
    issue(root, "old-node", "ca", subject="localhost")
    issue(root, "big-node", "big-ca", LOOPBACK, curve="P-521", flags="-sha512")
    issue(root, "named", "ca", "subjectAltName=DNS:elsewhere.test", subject="localhost")
    issue(root, "stale", None, NO_CA, flags="-days -1")
    anchors = "ca old-ca big-ca pinned unmarked no-signing old-leaf stale"
    shell(
        root,
        f"cat {' '.join(f'{name}.crt' for name in anchors.split())} > trusted.pem",
        "openssl pkcs12 -export -in node.pem -name own -passout pass:store-pw -out node.p12",
        f"{KEYTOOL} -importkeystore -srckeystore node.p12 -srcstorepass store-pw -srcalias own"
        " -destkeystore node.jks -deststoretype JKS -deststorepass store-pw -destkeypass key-pw",
        f"{KEYTOOL} -importcert -file ca.crt -keystore ca.jks -storetype JKS -storepass trust-pw",
        "openssl x509 -in ca.crt -outform DER -out ca.cer",
    )
    node_jks = {"ssl.keystore.password": "store-pw", "ssl.key.password": "key-pw"}
    stores = {
        "pem": {},
        "old": {"ssl.keystore.location": root / "old-node.pem"},
        "big": {"ssl.keystore.location": root / "big-node.pem"},
        "named": {"ssl.keystore.location": root / "named.pem"},
        "jks": node_jks
        | {"ssl.keystore.location": root / "node.jks", "ssl.truststore.location": root / "ca.jks"},
        "apart": {
            "ssl.keystore.location": root / "node.crt",
            "ssl.key.location": root / "node.key",
            "ssl.truststore.location": root / "ca.cer",
        },
        "own-p12": {
            "ssl.truststore.location": root / "node.p12",
            "ssl.truststore.password": "store-pw",
        },
        "own-jks": {
            "ssl.truststore.location": root / "node.jks",
            "ssl.truststore.password": "store-pw",
        },
    }
    settings = {
        "ssl.keystore.location": root / "node.pem",
        "ssl.truststore.location": root / "trusted.pem",
        "ssl.client.auth": "required",
        "authorizer.class.name": AUTHORIZER,
        "super.users": "User:ANONYMOUS",
    }
    cluster = Cluster(root, settings=settings)
    node = cluster.brokers[1]
    ports = {name: add_listener(node, name, "SSL", own) for name, own in stores.items()}
    with cluster:
        yield SimpleNamespace(root=root, ports=ports, node=node)


def command(site, listener, host="127.0.0.1", **settings):
    """Runs one of Penstock's own commands, which uses the same TLS client as nodes do."""
    settings = {"security_protocol": "SSL", "ssl_ca_location": site.root / "trusted.pem"} | settings
    settings = {"ssl_keystore_location": site.root / "node.pem"} | settings
    path = site.root / "client.properties"
    path.write_text("".join(f"{k.replace('_', '.')}={v}\n" for k, v in settings.items()))
    address = f"{host}:{site.ports[listener]}"
    return penstock("topic", "list", "-b", address, "--command-config", path)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("issuer", "extensions", "options"),
    [
        ("ca", [], {}),
        ("old-ca", [], {}),
        ("ca", [CA], {}),
        ("ca", [NO_CA], {"curve": "P-521"}),
        ("big-ca", [NO_CA], {"flags": "-sha256"}),
        ("big-ca", [NO_CA], {"flags": "-sha384"}),
        ("big-ca", [], {"curve": "P-521", "flags": "-sha512"}),
    ],
)
def test_a_client_is_admitted_with_a_certificate_that_java_takes(
    site, version, issuer, extensions, options
):
    own = issue(site.root, "client", issuer, *extensions, **options)
    assert admits(site.ports["pem"], own, version=version)


@pytest.mark.parametrize("name", ["pinned", "unmarked", "no-signing"])
def test_a_trusted_certificate_that_is_no_authority_vouches_only_for_itself(site, name):
    assert admits(site.ports["pem"], site.root / f"{name}.pem")
    assert not admits(site.ports["pem"], issue(site.root, "admin", name, NO_CA))
    assert not admits(site.ports["pem"], issue(site.root, "twin", None, NO_CA, subject=name))


@pytest.mark.parametrize("issuer", ["old-leaf", "node"])
def test_a_certificate_from_an_authority_issues_no_others(site, issuer):
    assert not admits(site.ports["pem"], issue(site.root, "admin", issuer))


def test_every_check_still_holds_for_the_lenient_kinds(site):
    root, port = site.root, site.ports["pem"]
    issue(root, "middle", "ca", CA)
    assert admits(port, issue(root, "client", "middle"))
    issue(root, "unfit", "ca", CA, "keyUsage=digitalSignature")
    assert not admits(port, issue(root, "client", "unfit"))
    issue(root, "impostor", None, CA, subject="ca")
    assert not admits(port, issue(root, "client", "impostor"))
    assert not admits(port, issue(root, "client", "ca", flags="-days -1"))
    assert not admits(port, root / "stale.pem")
    assert not admits(port, issue(root, "client", "ca", CA, "extendedKeyUsage=serverAuth"))
    assert not admits(port, issue(root, "client", "ca", "keyUsage=keyEncipherment"))
    for issuer in "ca", "big-ca":
        issue(root, "client", issuer, subject="guest")
        der = x509.load_pem_x509_certificate((root / "client.crt").read_bytes()).public_bytes(
            Encoding.DER
        )
        changed = ssl.DER_cert_to_PEM_cert(der.replace(b"guest", b"admin"))
        (root / "client.pem").write_text((root / "client.key").read_text() + changed)
        assert not admits(port, root / "client.pem")


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("listener", ["old", "big", "jks", "apart"])
def test_each_kind_of_key_and_store_is_served(site, listener, version):
    port, trusted = site.ports[listener], site.root / "trusted.pem"
    assert admits(port, site.root / "node.pem", trusted, version)
    assert not admits(port, None, trusted, version)


@pytest.mark.parametrize("listener", ["own-p12", "own-jks"])
def test_a_key_store_that_serves_as_the_trust_store_does_not_trust_its_issuer(site, listener):
    assert admits(site.ports[listener], site.root / "node.pem")
    assert not admits(site.ports[listener], issue(site.root, "client", "ca", NO_CA))


@pytest.mark.parametrize("protocol", ["TLSv1.2", "TLSv1.3"])
def test_a_command_connects_with_each_kind_of_key(site, protocol):
    root = site.root
    apart = {
        "ssl_certificate_location": root / "big-node.crt",
        "ssl_key_location": root / "big-node.key",
    }
    jks = {"ssl_keystore_location": root / "node.jks", "ssl_key_password": "key-pw"}
    for own in (
        apart | {"ssl_keystore_location": ""},
        jks,
        {"ssl_keystore_location": root / "old-node.pem"},
    ):
        done = command(site, "big", ssl_enabled_protocols=protocol, **own)
        assert (done.returncode, done.stderr) == (0, "")


def test_a_common_name_names_the_host_only_if_no_dns_name_is_listed(site):
    # The node's answer names 127.0.0.1, which the command has no need to connect to.
    assert command(site, "old", "localhost").returncode == 0
    for listener, host in ("old", "127.0.0.1"), ("named", "localhost"), ("pem", "localhost"):
        assert "not valid for name" in command(site, listener, host).stderr
    assert command(site, "named", ssl_endpoint_identification_algorithm="").returncode == 0


def test_a_wrong_jks_password_is_named(site):
    jks = {"ssl_keystore_location": site.root / "node.jks"}
    assert (
        "ssl.keystore.password does not"
        in command(site, "pem", **jks, ssl_keystore_password="x").stderr
    )
    assert (
        "ssl.key.password does not"
        in command(site, "pem", **jks, ssl_keystore_password="store-pw").stderr
    )


@pytest.mark.parametrize("mask", ["utf8only", "MASK:0x4", "MASK:0x800"], ids=["UTF8", "T61", "BMP"])
def test_a_user_has_one_name_whatever_type_of_string_holds_it(site, mask):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(site.root / "ca.crt")
    context.load_cert_chain(issue(site.root, "client", "ca", NO_CA, subject="rené_job", mask=mask))
    client = connect(site.ports["pem"])
    start_tls(client, context)
    assert '"User:CN=rené_job"' in client.try_create(new_topic(fresh_name())).error_message


def test_nodes_that_share_one_self_signed_certificate_replicate(tmp_path):
    shared = issue(tmp_path, "all", None, CA, LOOPBACK)
    stores = {"ssl.keystore.location": shared, "ssl.truststore.location": shared}
    cluster = Cluster(tmp_path, 2, settings=stores | {"ssl.client.auth": "required"})
    for node in cluster.brokers.values():
        add_listener(node, "inner", "SSL")
        protocols = "CONTROLLER:SSL,PLAINTEXT:PLAINTEXT,INNER:SSL"
        node.configure(
            {"inter.broker.listener.name": "inner", "listener.security.protocol.map": protocols}
        )
    with cluster:
        topic = place(cluster, [1, 2])
        write(cluster, topic.name, [b"copied"])
        await_replicas(cluster, topic, [1, 2])


def test_a_key_that_cannot_be_used_is_named(site, tmp_path):
    node = Cluster(tmp_path).brokers[1]
    add_listener(node, "users", "SSL", {"ssl.certificate.location": site.root / "node.crt"})
    for settings, words in [
        ({"ssl.keystore.key": site.root / "node.key"}, "Files go in ssl.key.location"),
        (
            {"ssl.keystore.key": None, "ssl.key.location": site.root / "big-node.key"},
            "not the first",
        ),
        ({"ssl.key.location": issue(tmp_path, "odd", curve="secp256k1")}, "its key is none of"),
    ]:
        node.configure(settings)
        assert words in refusal(node)
