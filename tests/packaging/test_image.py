"""The real image, with a client outside it."""

import contextlib
import re

import pytest

from cluster import REPOSITORY, eventually
from container import USER, Container, output_of, published, why_no_containers
from network import Network

pytestmark = pytest.mark.skipif(bool(why_no_containers()), reason=str(why_no_containers()))

HOSTS = {1: "broker", 2: "controller"}
APACHE_SETTINGS = {
    "KAFKA_LISTENER_SECURITY_PROTOCOL_MAP": "CONTROLLER:PLAINTEXT,IN:PLAINTEXT,OUT:PLAINTEXT",
    "KAFKA_INTER_BROKER_LISTENER_NAME": "IN",
    "KAFKA_CONTROLLER_LISTENER_NAMES": "CONTROLLER",
    "KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR": 1,
}


@pytest.fixture
def create(image, tmp_path):
    """Creates containers. Port 9092 of the first host is published on the client's localhost."""
    with Network(HOSTS) as network, contextlib.ExitStack() as stack:
        stack.enter_context(published(("127.0.0.1", 9092), lambda: (network.addresses[1], 9092)))
        names = [f"{network.addresses[host]} {name}\n" for host, name in HOSTS.items()]
        (tmp_path / "hosts").write_text("127.0.0.1 localhost\n" + "".join(names))

        def create(host=1, env=None, volumes=(), mounts=None):
            mounts = {"/etc/hosts": tmp_path / "hosts"} | (mounts or {})
            for point in (*image.config["Volumes"], *volumes):
                mounts[point] = image.volume(tmp_path / f"{host}{point.replace('/', '-')}", point)
            container = Container(
                image, network.launcher(host), tmp_path / f"{host}.out", mounts, env
            )
            stack.callback(container.kill)
            return container

        yield create


def echo():
    """Runs the README's client."""
    [script] = re.findall(
        r"```sh\n(echo hello .*?)```", (REPOSITORY / "README.md").read_text(), re.S
    )
    return output_of("sh", "-ec", script)


def test_the_readmes_line_serves_a_client_and_keeps_its_data(image, create):
    # The fixture stands in for the one flag of this line.
    assert "\ndocker run -p 9092:9092 penstock\n" in (REPOSITORY / "README.md").read_text()
    container, (kind, *health_check) = create(), image.config["Healthcheck"]["Test"]
    assert kind == "CMD" and "no node answers" in container.run(*health_check).stderr
    for greetings in (1, 2):
        container.start(*image.config["Cmd"]).await_log("is ready")
        eventually(lambda: container.run(*health_check).returncode == 0, "it is healthy")
        assert echo() == "hello\n" * greetings
        container.stop()
    log = container.output.read_text()
    assert log.count("using epoll") == 1 and "WARN" not in log
    trial = container.run("sh", "-c", "echo $UID; : > /tmp/file")
    assert trial.stdout == f"{USER}\n" and "Read-only file system" in trial.stderr
    programs = {path.name for path in (image.files / "usr/bin").iterdir()}
    assert programs == {"penstock", "sh", "bash", "sleep"}


def test_apaches_variables_form_a_cluster_without_a_cluster_id(image, create, tmp_path):
    shared = APACHE_SETTINGS | {
        "KAFKA_CONTROLLER_QUORUM_VOTERS": "2@controller:29093",
        "KAFKA_LOG_DIRS": "/var/lib/kafka/data",
    }
    roles = {
        1: {"KAFKA_ADVERTISED_LISTENERS": "OUT://localhost:9092,IN://broker:19092"},
        2: {"KAFKA_LISTENERS": "CONTROLLER://:29093"},
    }
    broker, controller = (
        create(
            host,
            shared | own | {"KAFKA_NODE_ID": host, "KAFKA_PROCESS_ROLES": HOSTS[host]},
            ["/var/lib/kafka/data"],
        )
        for host, own in roles.items()
    )
    broker.start(*image.config["Cmd"]).await_log("formatted")
    eventually(
        lambda: "waits for a quorum" in broker.run("penstock", "ready").stderr, "it says why"
    )
    controller.start(*image.config["Cmd"])
    broker.await_log("is ready")
    assert echo() == "hello\n"
    assert (tmp_path / "1-var-lib-kafka-data/greetings-0").is_dir()


def test_a_broker_joins_a_lone_combined_voter_without_a_cluster_id(image, create):
    shared = APACHE_SETTINGS | {"KAFKA_CONTROLLER_QUORUM_VOTERS": "2@controller:29093"}
    nodes = []
    for host, roles, listeners in [
        (2, "broker,controller", "IN://controller:19092,CONTROLLER://controller:29093"),
        (1, "broker", "IN://broker:19092"),
    ]:
        own = {"KAFKA_NODE_ID": host, "KAFKA_PROCESS_ROLES": roles, "KAFKA_LISTENERS": listeners}
        nodes.append(create(host, shared | own).start(*image.config["Cmd"]))
    for node in nodes:
        node.await_log("is ready")


def test_a_mounted_properties_file_is_read(image, create, tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/server.properties").write_text(
        "process.roles=broker,controller\nnode.id=7\ncontroller.quorum.voters=7@localhost:9093\n"
        "listeners=PLAINTEXT://:9092,CONTROLLER://:9093\ncontroller.listener.names=CONTROLLER\n"
        "advertised.listeners=PLAINTEXT://localhost:9092\nlog.dirs=/var/lib/penstock\n"
    )
    container = create(mounts={"/mnt/shared/config": tmp_path / "config"})
    container.start(*image.config["Cmd"]).await_log("is ready: node 7")
    assert echo() == "hello\n"


def test_the_steps_of_testcontainers_start_a_broker(create, tmp_path):
    settings = APACHE_SETTINGS | {
        "CLUSTER_ID": "4L6g3nShT-eMCtK--X86sw",
        "KAFKA_NODE_ID": 1,
        "KAFKA_PROCESS_ROLES": "broker,controller",
        "KAFKA_CONTROLLER_QUORUM_VOTERS": "1@localhost:9094",
        "KAFKA_LISTENERS": "OUT://:9092,IN://:9093,CONTROLLER://:9094",
        "KAFKA_LOG_FLUSH_INTERVAL_MESSAGES": 2**63 - 1,
    }
    # The container waits for a script, which is copied in once the published port is known.
    container, starter = create(env=settings, volumes=["/tmp"]), tmp_path / "starter"
    container.start("sh", "-c", "while [ ! -f /tmp/starter ]; do sleep 0.1; done; /tmp/starter")
    advertised = "export KAFKA_ADVERTISED_LISTENERS=OUT://localhost:9092,IN://broker:9093"
    starter.write_text(f"#!/bin/bash\n{advertised}\n/etc/kafka/docker/run \n")
    starter.chmod(0o777)
    starter.rename(tmp_path / "1-tmp/starter")
    container.await_log("Transitioning from RECOVERY to RUNNING")
    assert echo() == "hello\n"
