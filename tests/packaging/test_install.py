"""The Debian package, and what the compose file would run. No test needs systemd or Docker."""

import contextlib
import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from cluster import PENSTOCK, REPOSITORY, SUPPORT, eventually, free_ports, penstock
from monitoring import request
from page_cache import evict

DOCKER = REPOSITORY / "packaging" / "docker"
CONFINED = [sys.executable, SUPPORT / "under_seccomp.py", DOCKER / "seccomp.json"]


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@contextlib.contextmanager
def running(command, output, **options):
    with output.open("wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def await_ready(process, output):
    eventually(
        lambda: process.poll() is not None or "is ready" in output.read_text(), "the node starts"
    )
    assert process.poll() is None, output.read_text()


def echo(port):
    kcat = ["kcat", "-b", f"localhost:{port}", "-t", "greetings"]
    run(*kcat, "-P", input="hello\n", timeout=60)
    return run(*kcat, "-C", "-e", timeout=60)


def test_the_package_holds_a_service_that_runs_and_a_page_for_each_command(tmp_path):
    run(REPOSITORY / "scripts" / "build-deb", PENSTOCK, tmp_path)
    [package] = tmp_path.glob("penstock_*.deb")
    assert "@" not in run("dpkg-deb", "--field", package)
    run("dpkg-deb", "--extract", package, tmp_path)
    for command in re.findall(r"^  (\w+)  ", penstock("--help").stdout.split("Options")[0], re.M):
        page = tmp_path / f"usr/share/man/man1/penstock-{command}.1.gz"
        if command != "help":
            text = gzip.decompress(page.read_bytes()).decode()
            assert ".SH SYNOPSIS" in text and penstock("--version").stdout.strip() in text
    assert "storage" in (tmp_path / "usr/share/bash-completion/completions/penstock").read_text()

    settings, ports = tmp_path / "etc/penstock/server.properties", free_ports(3)
    moved = dict(zip(("9092", "9093", "9644"), map(str, ports), strict=True))
    text = re.sub(r"\b9\d\d\d\b", lambda port: moved[port[0]], settings.read_text())
    settings.write_text(text.replace("=/var", f"={tmp_path}/var"))
    unit = (tmp_path / "usr/lib/systemd/system/penstock.service").read_text()
    command = re.search("^ExecStart=(.*)", unit, re.M)[1].split()
    command = [f"{tmp_path}{word}" if word.startswith("/") else word for word in command]
    run(command[0], "storage", "format", "--config", settings, "--cluster-id", "packaged")
    with running(command, tmp_path / "output") as node:
        await_ready(node, tmp_path / "output")
        assert echo(ports[0]) == "hello\n"
    assert "WARN" not in (tmp_path / "output").read_text()


def environment(service, root, ports):
    """A container's environment, with every node's own ports moved to this machine's loopback."""
    image = re.findall(r"(KAFKA_\w+)=(\S+)", (DOCKER / "Dockerfile").read_text())
    settings = {key: str(value) for key, value in (dict(image) | service["environment"]).items()}
    own = settings["KAFKA_NODE_ID"]
    published = {mapping.split(":")[1]: mapping.split(":")[2] for mapping in service["ports"]}

    def move(address):
        port = published[address[2]] if address[1] == "localhost" else address[2]
        return f"localhost:{ports[(address[1] or '').partition('node-')[2] or own, port]}"

    moved = {k: re.sub(r"(node-\d|localhost)?:(9\d+)", move, v) for k, v in settings.items()}
    return moved | {
        "KAFKA_LOG_DIRS": str(root / own),
        "PATH": f"{Path(PENSTOCK).parent}:{os.environ['PATH']}",
    }


def test_the_compose_files_nodes_form_a_cluster_under_its_seccomp_profile(tmp_path):
    services = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
    places = [(node, port) for node in "123" for port in ("9091", "9092", "9093", "9644")]
    ports = dict(zip(places, free_ports(len(places)), strict=True))
    with contextlib.ExitStack() as stack:
        nodes = {}
        for name, service in services.items():
            assert service["security_opt"] == ["seccomp=./seccomp.json"]
            command, settings = (
                [*CONFINED, DOCKER / "run"],
                environment(service, tmp_path, ports),
            )
            nodes[name] = stack.enter_context(running(command, tmp_path / name, env=settings))
        for name, node in nodes.items():
            await_ready(node, tmp_path / name)
            assert "epoll" not in (tmp_path / name).read_text()
        bootstrap = ("-b", f"localhost:{ports['1', '9092']}")
        creation = ("topic", "create", "greetings", *bootstrap)
        eventually(lambda: penstock(*creation).returncode == 0, "all three have registered")
        assert echo(ports["2", "9092"]) == "hello\n"
        for segment in tmp_path.glob("?/greetings-0/*.log"):
            evict(segment)
        assert echo(ports["3", "9092"]) == "hello\nhello\n"
        assert "greetings" in request(ports["1", "9644"], "/api/cache").text
        assert "3 of 3 up" in run(*CONFINED, PENSTOCK, "cluster", "status", *bootstrap)
        for name, node in nodes.items():
            node.terminate()
            assert node.wait(60) == 0, (tmp_path / name).read_text()
