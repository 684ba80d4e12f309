"""The Helm chart: what it renders, and its pods as a cluster."""

import json
import re
from types import SimpleNamespace

import pytest
import yaml
from confluent_kafka.admin import AdminClient, NewTopic

from certificates import Authority
from chart import HELM, Release, helm, render
from cluster import REPOSITORY, penstock
from container import why_no_containers
from network import CLIENT, Network
from steady_load import Load

pytestmark = pytest.mark.skipif(not HELM, reason="helm is not installed")
needs_containers = pytest.mark.skipif(bool(why_no_containers()), reason=str(why_no_containers()))

MANUAL = (REPOSITORY / "docs/install.md").read_text()
EXAMPLE = yaml.safe_load(re.search(r"```yaml\n(.*?)```", MANUAL, re.S)[1])
NODE_PORTS = {"enabled": True, "type": "NodePort"}
DEDICATED = {
    "controllers": {"dedicated": True, "replicas": 1},
    "brokers": {"replicas": 2},
    "external": NODE_PORTS | {"allowInsecure": True},
}


@pytest.mark.parametrize("values", [{}, EXAMPLE, DEDICATED], ids=["default", "manual", "dedicated"])
def test_the_chart_lints_and_its_pods_are_restricted_and_protected(values):
    linted = helm("lint", "--strict", values=values)
    assert linted.returncode == 0, linted.stdout
    objects = render(values)
    for name, stateful_set in objects["StatefulSet"].items():
        pod, selector = stateful_set["spec"]["template"]["spec"], stateful_set["spec"]["selector"]
        assert pod["securityContext"]["runAsNonRoot"] and pod["securityContext"]["runAsUser"]
        assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert not [key for key in pod if key.startswith("host")]
        assert all(volume.keys() <= {"name", "configMap", "secret"} for volume in pod["volumes"])
        for container in pod["initContainers"] + pod["containers"]:
            assert container["securityContext"] == {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            }
        budget = objects["PodDisruptionBudget"][name]["spec"]
        assert budget == {"maxUnavailable": 1, "selector": selector}
        spread = {
            one["topologyKey"]: one["labelSelector"] for one in pod["topologySpreadConstraints"]
        }
        assert spread["topology.kubernetes.io/zone"] == selector
        names = objects["Service"][stateful_set["spec"]["serviceName"]]["spec"]
        assert names["publishNotReadyAddresses"]
        assert names["selector"].items() <= selector["matchLabels"].items()


def test_the_manuals_values_reach_the_settings_services_and_monitor():
    objects = render(EXAMPLE | {"brokers": {"replicas": 4}})
    files = objects["ConfigMap"]["kafka-penstock"]["data"]
    assert "process.roles=broker,controller\n" in files["kafka-penstock-broker-2.properties"]
    last = files["kafka-penstock-broker-3.properties"]
    for line in "process.roles=broker", "log.retention.ms=259200000", "//kafka-3.example.com:9094":
        assert line + "\n" in last
    assert "kafka-3.example.com" in str(objects["Service"]["kafka-penstock-external-3"]["metadata"])
    monitor = objects["ServiceMonitor"]["kafka-penstock"]["spec"]
    [scraped] = (
        service["spec"]
        for service in objects["Service"].values()
        if monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    assert [port["name"] for port in scraped["ports"]] == [monitor["endpoints"][0]["port"]]


def test_new_settings_roll_the_pods_and_more_brokers_do_not():
    def template(values):
        return render(values)["StatefulSet"]["kafka-penstock-broker"]["spec"]["template"]

    assert template({}) == template({"brokers": {"replicas": 5}})
    assert template({}) != template({"settings": {"num.partitions": 2}})


@pytest.mark.parametrize(
    "values, cause",
    [
        ({"broker": {"replicas": 3}}, "'broker' not allowed"),
        ({"brokers": {"replicas": 2}}, "at least controllers.replicas"),
        ({"external": NODE_PORTS}, "needs tls.secretName and sasl.secretName"),
        ({"external": {"enabled": True, "allowInsecure": True}}, "external.host must"),
        ({"settings": {"node.id": 1}}, "cannot have node.id"),
        ({"settings": {"log.retention.ms": 2**63 - 1}}, "put it in quotes"),
    ],
)
def test_bad_values_are_refused_with_their_cause(values, cause):
    assert cause in helm("template", "kafka", values=values).stderr


def secured(root, address):
    """The secrets that the manual asks for, and the settings of the admin's client."""
    authority, password = Authority(root), "it's $ecret, = [too]"
    own = authority.issue("CN=node", address, "*.kafka-penstock-nodes.streams.svc.cluster.local")
    key, certificate = re.split("(?=-----BEGIN CERT)", own.pem().read_text())
    secrets = {
        "kafka-tls": {"tls.key": key, "tls.crt": certificate, "ca.crt": authority.path.read_text()},
        "kafka-users": {"node": password + "!", "admin": password},
    }
    client = {"security.protocol": "SASL_SSL", "ssl.ca.location": str(authority.path)}
    client |= {"sasl.mechanism": "SCRAM-SHA-512", "sasl.username": "admin"}
    return secrets, client | {"sasl.password": password}


def start_before_names_resolve(release):
    for pod in reversed(release.pods):
        pod.start()
    assert not any(pod.passes("readinessProbe") for pod in release.pods if "broker" in pod.name)
    for pod in release.pods:
        release.announce(pod)
    for pod in release.pods:
        pod.await_ready()


def start_load(release, replicas):
    admin = AdminClient(release.client())
    admin.create_topics([NewTopic("orders", 1, replicas)])["orders"].result(30)
    load = release.enter_context(Load(release, SimpleNamespace(name="orders")))
    load.await_progress()
    return load


@needs_containers
def test_a_rolling_update_under_load_changes_every_address_and_loses_nothing(image, tmp_path):
    values = EXAMPLE | {"external": NODE_PORTS}
    with Network(range(1, 8)) as network:
        security = secured(tmp_path, network.addresses[CLIENT])
        with Release(image, network, tmp_path, values, *security) as release:
            start_before_names_resolve(release)
            load = start_load(release, 3)

            def replace(pod):
                pod.start()
                release.announce(pod)
                pod.await_ready()
                own = release.node_ports[release.pods.index(pod)]
                seen = AdminClient(release.client(bootstrap_servers=own)).list_topics(timeout=30)
                assert len(seen.topics["orders"].partitions[0].isrs) == 3
                load.await_progress()

            def lose_address(pod):
                network.cut([pod.host], [it for it in (CLIENT, *network.hosts) if it != pod.host])

            for pod in reversed(release.pods):
                pod.container.stop()
                lose_address(pod)
                load.await_progress()
                replace(pod)
            # A machine that vanishes closes none of its connections.
            admin = AdminClient(release.client())
            leader = release.pods[
                admin.list_topics(timeout=30).topics["orders"].partitions[0].leader
            ]
            lose_address(leader)
            leader.container.kill()
            load.await_progress()
            replace(leader)
            load.check()
            nodes = AdminClient(release.client())
            racks = {node.id: node.rack for node in nodes.describe_cluster().result(30).nodes}
            assert racks == {0: "zone-0", 1: "zone-1", 2: "zone-2"}


@needs_containers
def test_dedicated_controllers_serve_brokers_on_machines_without_zones(image, tmp_path):
    with Network(range(1, 4)) as network, Release(image, network, tmp_path, DEDICATED) as release:
        for pod in release.pods:
            pod.zone = ""
        start_before_names_resolve(release)
        start_load(release, 2).check()
        status = penstock("cluster", "status", "--check", "--json", "-b", release.node_ports[0])
        status = json.loads(status.stdout)
        assert status["healthy"] and [voter["id"] for voter in status["voters"]] == [9000]
        assert [(one["id"], one["rack"]) for one in status["brokers"]] == [(0, None), (1, None)]
