"""Follows the manual's rotations of secrets, on three nodes under load."""

import os
import re
import shutil
import ssl
import subprocess
import textwrap
from pathlib import Path

import pytest
from cryptography import x509

from admin import place
from cluster import PENSTOCK, REPOSITORY, eventually
from monitoring import Scrape, get, give_each_http
from raw_client import RawClient
from secured import authenticate, seen_by
from steady_load import Load

NODES = [1, 2, 3]


@pytest.fixture(scope="module")
def protocol():
    return "SASL_SSL"


def steps(heading):
    """The code blocks of a section of the manual."""
    manual = (REPOSITORY / "docs/operating.md").read_text()
    section = manual.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [textwrap.dedent(it) for it in re.findall(r"```\w+\n(.*?) *```", section, re.S)]


def run(script, cluster, **variables):
    variables |= {
        "PATH": f"{Path(PENSTOCK).parent}:{os.environ['PATH']}",
        "PENSTOCK_BOOTSTRAP_SERVER": cluster.bootstrap,
        "PENSTOCK_COMMAND_CONFIG": str(cluster.security.command_config()),
    }
    command = ["bash", "-euo", "pipefail", "-c", script]
    done = subprocess.run(command, cwd=cluster.security.root, env=variables, capture_output=True)
    assert done.returncode == 0, done


def restart(cluster, node, load):
    node.stop()
    node.start()
    eventually(lambda: get(node, "/ready").status == 200, f"node {node.id} is ready")
    run("until penstock cluster status --check; do sleep 0.1; done", cluster)
    load.await_progress()


def test_the_inter_node_password_changes_without_an_outage(start_cluster, tmp_path):
    create, authorize, switch, delete = steps("Rotate the inter-node password")
    cluster = start_cluster(prepare=give_each_http)
    with Load(cluster, place(cluster, NODES, {"min.insync.replicas": 2})) as load:
        run(create, cluster)
        password = (tmp_path / "node-b.password").read_text().strip()
        for setting in (authorize, switch.replace("PASSWORD", password)):
            for node in cluster.nodes.values():
                node.configure(dict([setting.strip().split("=", 1)]))
                restart(cluster, node, load)
        run(delete, cluster)
        restart(cluster, cluster.nodes[1], load)
        load.check()
    assert cluster.logged("refusing") == []
    for i in NODES:
        connection = RawClient(seen_by(cluster, None, i))
        assert authenticate(connection, cluster.security.mechanism, "node").error_code


def use_the_guides_files(cluster):
    give_each_http(cluster)
    root, authority = cluster.security.root, cluster.security.authority
    authority.path = shutil.copy(authority.path, root / "ca.pem")
    cluster.client_security = cluster.security.librdkafka()
    for node in cluster.nodes.values():
        own = authority.issue(f"CN=node-{node.id}").pem().rename(root / f"node-{node.id}.pem")
        node.configure(
            {
                "ssl.keystore.location": own,
                "ssl.truststore.location": authority.path,
                "listener.name.controller.ssl.client.auth": "required",
            }
        )


def reported(node):
    samples = Scrape(node).samples("certificate_expiry_timestamp_seconds")
    return sorted(
        (*(it.labels[k] for k in ("store", "location", "subject", "serial")), it.value)
        for it in samples
    )


def stored(node):
    """What the metric must say of the node's files as they are now."""
    found = []
    for store in ("keystore", "truststore"):
        path = node.settings[f"ssl.{store}.location"]
        for one in x509.load_pem_x509_certificates(Path(path).read_bytes()):
            serial = one.serial_number.to_bytes(20).lstrip(b"\0").hex().upper()
            end = one.not_valid_after_utc.timestamp()
            found.append((store, path, one.subject.rfc4514_string(), serial, end))
    return sorted(found)


def await_reload(cluster):
    for node in cluster.nodes.values():
        eventually(lambda n=node: reported(n) == stored(n), f"node {node.id} reports its files")


def test_the_authority_changes_without_an_outage(start_cluster):
    create, trust_both, issue, trust_new = steps("Rotate the certificate authority")
    cluster = start_cluster(prepare=use_the_guides_files)
    topic, trusting_old = place(cluster, NODES, {"min.insync.replicas": 2}), seen_by(cluster, None)
    await_reload(cluster)
    with Load(cluster, topic) as load:
        run(create + trust_both, cluster)
        await_reload(cluster)
        load.check()
    # The client restarts, so that it trusts both authorities.
    for node in cluster.nodes.values():
        node.handshake = cluster.security.handshake()
    with Load(cluster, place(cluster, NODES, {"min.insync.replicas": 2})) as load:
        for i in NODES:
            run(issue, cluster, id=str(i))
            if i == 1:
                await_reload(cluster)
                # New connections are made between nodes that have different authorities.
                restart(cluster, cluster.nodes[2], load)
        await_reload(cluster)
        run(trust_new, cluster)
        await_reload(cluster)
        restart(cluster, cluster.nodes[1], load)
        load.check()
    assert cluster.logged("keeping the certificates") == []
    assert [len(reported(node)) for node in cluster.nodes.values()] == [2, 2, 2]
    with pytest.raises(ssl.SSLCertVerificationError):
        RawClient(trusting_old)


def test_the_metric_has_the_chain_in_use_and_not_a_file_that_failed_to_load(start_cluster):
    cluster = start_cluster(1, prepare=use_the_guides_files)
    node, authority = cluster.nodes[1], cluster.security.authority
    keystore = Path(node.settings["ssl.keystore.location"])
    keystore.write_bytes(keystore.read_bytes() + authority.path.read_bytes())
    await_reload(cluster)
    before = reported(node)
    assert [it[2] for it in before if it[0] == "keystore"] == ["CN=authority", "CN=node-1"]
    authority.issue("CN=late", expired=True).pem().rename(keystore)
    eventually(lambda: cluster.logged("keeping the certificates", "expired"), "it is refused")
    assert reported(node) == before
