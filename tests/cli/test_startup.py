"""Starting a node in each way that people do, and being told why it cannot start."""

import contextlib
import errno
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from cluster import PENSTOCK, SUPPORT, eventually, free_ports, penstock
from monitoring import request
from network import why_unavailable
from raw_client import BROKER_RESOURCE, FOREVER_MS, RawClient, fetch_request
from wire import batch, pack

CLUSTER_ID = "q1Sh-9_ISia_zwGINzRvyQ"
NOBODY = 65534


class Site:
    """An empty working directory, free ports, and the processes started there."""

    def __init__(self, root):
        self.root, self.cwd, self.file = root, root / "cwd", root / "server.properties"
        self.cwd.mkdir()
        self.port, self.controller_port, self.spare_port = free_ports(3)
        self.data = self.cwd / "data"
        self.binary, self.user, self.processes = PENSTOCK, {}, []

    def drop_root(self):
        """The binary is copied, since root's own directories may be closed to others."""
        if os.geteuid() == 0:
            self.binary = shutil.copy(PENSTOCK, self.root)
            self.root.chmod(0o755)
            os.chown(self.cwd, NOBODY, NOBODY)
            self.user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}

    def spawn(self, *arguments, env=None, launcher=()):
        self.log = self.root / f"output-{len(self.processes)}"
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [*launcher, self.binary, "start", *arguments],
                cwd=self.cwd,
                env={"PATH": os.environ["PATH"], **(env or {})},
                stdout=log,
                stderr=log,
                **self.user,
            )
        self.processes.append(self.process)

    @property
    def output(self):
        return self.log.read_text()

    def connect(self, port=None, host="127.0.0.1"):
        def serving():
            assert self.process.poll() is None, self.output
            client = RawClient(SimpleNamespace(port=port or self.port), host)
            return client.request("Metadata").brokers and client

        return eventually(serving, "the node serves")

    def start(self, *arguments, **options):
        self.spawn(*arguments, **options)
        return self.connect()

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        assert self.process.wait(60) == 0, self.output

    def refusal(self, *arguments, **options):
        """The one message of a start that must fail."""
        self.spawn(*arguments, **options)
        assert self.process.wait(60) == 1, self.output
        assert "panicked" not in self.output
        [message] = re.split(r"^error: ", self.output, flags=re.MULTILINE)[1:]
        return message

    def without_file(self, port=None):
        return "--override", f"listeners=PLAINTEXT://127.0.0.1:{port or self.port}"

    def settings(self, **changes):
        """The settings of a combined node; underscores in names stand for dots."""
        return {
            "process.roles": "broker,controller",
            "node.id": "1",
            "controller.quorum.voters": f"1@127.0.0.1:{self.controller_port}",
            "listeners": self.listeners(f"PLAINTEXT://127.0.0.1:{self.port}"),
            "controller.listener.names": "CONTROLLER",
            "log.dirs": str(self.data),
        } | {name.replace("_", "."): str(value) for name, value in changes.items()}

    def listeners(self, for_clients):
        return f"{for_clients},CONTROLLER://127.0.0.1:{self.controller_port}"

    def write(self, **changes):
        self.file.write_text("".join(f"{k}={v}\n" for k, v in self.settings(**changes).items()))
        return self.file

    def format(self, *flags):
        result = penstock("storage", "format", "-c", self.file, "-t", CLUSTER_ID, *flags)
        assert result.returncode == 0, result.stderr
        return self.file

    def formatted(self, **changes):
        self.write(**changes)
        return self.format()


@pytest.fixture
def site():
    # Only its owner may enter pytest's directory, so this test uses another.
    with tempfile.TemporaryDirectory() as root:
        site = Site(Path(root))
        yield site
        for process in site.processes:
            process.kill()
            process.wait()


def advertised(client):
    [broker] = client.request("Metadata").brokers
    return broker.host, broker.port


def test_with_no_set_up_it_prints_its_address_its_shards_and_a_command_to_try(site):
    site.start(*site.without_file()).check_round_trip()
    address = re.escape(f"127.0.0.1:{site.port}")
    eventually(lambda: re.search(f"kcat .*{address}", site.output), "a command is printed", 30)
    assert re.search(r"(?i)\d+ shards?|shards?\W+\d+", site.output)
    assert [path.name for path in site.cwd.iterdir()] == ["penstock-data"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
def test_a_signal_stops_it_cleanly_among_busy_clients_and_it_resumes(site, how):
    client = site.start(*site.without_file())
    topic, cluster_id = client.create(), client.request("Metadata").cluster_id
    client.append(topic, batch([b"kept"]))
    stalled = site.connect()
    stalled.socket.sendall(pack("i", 1000) + b"part")
    client.send_request("Fetch", **fetch_request(topic, {0: 1}, max_wait_ms=FOREVER_MS))
    site.stop(how)
    client = site.start(*site.without_file())
    assert client.request("Metadata").cluster_id == cluster_id
    eventually(lambda: not client.read(topic).error_code, "the topic is served")
    assert client.values(topic) == [b"kept"]


def test_with_no_file_it_takes_the_consoles_port_or_says_that_it_goes_without(site):
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            held.enter_context(socket.create_server(("127.0.0.1", 9644)))
        site.start(*site.without_file()).check_round_trip()
        assert re.search("127.0.0.1:9644.* without metrics and the console", site.output)
    site.stop()
    site.start(*site.without_file(), "--override", f"http.listener=127.0.0.1:{site.spare_port}")
    eventually(
        lambda: f"http://127.0.0.1:{site.spare_port}" in site.output, "the console is announced"
    )
    assert request(site.spare_port, "/ready").status == 200


def test_a_node_runs_as_an_ordinary_user(site):
    site.drop_root()
    site.start(*site.without_file()).check_round_trip()
    assert (site.cwd / "penstock-data").stat().st_uid != 0
    site.stop()


def test_a_node_runs_on_a_single_core(site):
    core = min(os.sched_getaffinity(0))
    site.start(*site.without_file(), launcher=["taskset", "-c", str(core)]).check_round_trip()


def test_variables_alone_configure_and_format_a_node(site):
    settings = site.settings(num_partitions=3, heap_opts="-Xmx1G")
    env = {"KAFKA_" + name.upper().replace(".", "_"): value for name, value in settings.items()}
    client = site.start(env=env | {"CLUSTER_ID": CLUSTER_ID})
    assert client.request("Metadata").cluster_id == CLUSTER_ID
    assert len(client.describe(client.create(partitions=-1).name).partitions) == 3
    assert (site.data / "meta.properties").exists()
    assert "WARN" not in site.output


def test_an_override_beats_a_variable_which_beats_the_file(site):
    file = site.formatted(num_partitions=2, log_roll_ms=2, log_roll_jitter_ms=2)
    env = {"KAFKA_NUM_PARTITIONS": "3", "KAFKA_LOG_ROLL_MS": "3"}
    client = site.start(file, "--override", "num.partitions=4", env=env)
    configs = client.configs("1", BROKER_RESOURCE)
    names = "num.partitions", "log.roll.ms", "log.roll.jitter.ms"
    assert [configs[name].value for name in names] == ["4", "3", "2"]


def test_an_unformatted_directory_needs_the_format_command_or_a_cluster_id(site):
    message = site.refusal(site.write())
    assert "penstock storage format" in message and "CLUSTER_ID" in message
    cluster_id = penstock("storage", "random-uuid").stdout.strip()
    client = site.start(site.file, env={"CLUSTER_ID": cluster_id})
    assert client.request("Metadata").cluster_id == cluster_id


STOCK = """\
# The keys of the file that Kafka ships for a combined node.
process.roles=broker,controller
node.id=1
{quorum}localhost:{controller}

listeners=PLAINTEXT://:{port},CONTROLLER://:{controller}
inter.broker.listener.name=PLAINTEXT
advertised.listeners=PLAINTEXT://localhost:{port},CONTROLLER://localhost:{controller}
controller.listener.names=CONTROLLER
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,\
SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL

num.network.threads=3
num.io.threads=8
socket.send.buffer.bytes=102400
socket.receive.buffer.bytes=102400
socket.request.max.bytes=104857600

log.dirs={data}
num.partitions=1
num.recovery.threads.per.data.dir=1
offsets.topic.replication.factor=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
#log.flush.interval.messages=10000
log.retention.hours=168
log.segment.bytes=1073741824
log.retention.check.interval.ms=300000
"""
SHARE_GROUPS = """\
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
"""


@pytest.mark.parametrize(
    ("quorum", "more", "flags"),
    [
        ("controller.quorum.voters=1@", "", []),
        ("controller.quorum.bootstrap.servers=", SHARE_GROUPS, ["--standalone"]),
    ],
    ids=["3.9", "4.x"],
)
def test_kafkas_stock_file_starts_without_a_warning(site, quorum, more, flags):
    places = {"port": site.port, "controller": site.controller_port, "data": site.data}
    site.file.write_text(STOCK.format(quorum=quorum, **places) + more)
    client = site.start(site.format(*flags))
    assert advertised(client) == ("localhost", site.port)
    client.check_round_trip()
    assert site.output.count("num.io.threads") == 1
    assert "WARN" not in site.output


def test_a_file_from_a_windows_editor_starts(site):
    settings = site.settings(listeners=site.listeners(f"PLAINTEXT://127.0.0.1:{site.port}"))
    lines = ["# 설정 — настройки"] + [f"{name} : {value}  " for name, value in settings.items()]
    text = "\n".join(lines).replace(",CONTROLLER", ",\\\n    CONTROLLER")
    site.file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    site.start(site.format()).check_round_trip()


def test_a_misspelt_key_is_a_warning_with_the_nearest_one(site):
    site.start(site.formatted(num_partitons=3))
    assert re.search(r"line 7.*num\.partitons.*num\.partitions", site.output)


def test_a_listener_without_a_host_advertises_the_host_name(site):
    file = site.formatted(
        listeners=f"PLAINTEXT://:{site.port},CONTROLLER://:{site.controller_port}"
    )
    assert advertised(site.start(file)) == (socket.gethostname(), site.port)


def test_each_named_listener_advertises_its_own_address(site):
    inside, outside = f"INSIDE://127.0.0.1:{site.port}", f"OUTSIDE://127.0.0.1:{site.spare_port}"
    file = site.formatted(
        listeners=site.listeners(f"{inside},{outside}"),
        advertised_listeners=f"{inside},OUTSIDE://broker.invalid:19092",
        listener_security_protocol_map="INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT",
        inter_broker_listener_name="INSIDE",
    )
    assert advertised(site.start(file)) == ("127.0.0.1", site.port)
    client = site.connect(site.spare_port)
    assert advertised(client) == ("broker.invalid", 19092)
    client.check_round_trip()


def test_a_node_serves_on_ipv6(site):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as error:
        pytest.skip(f"this host has no IPv6 loopback: {error}")
    file = site.formatted(
        listeners=f"PLAINTEXT://[::1]:{site.port},CONTROLLER://[::1]:{site.controller_port}",
        controller_quorum_voters=f"1@[::1]:{site.controller_port}",
    )
    site.spawn(file)
    client = site.connect(host="::1")
    assert advertised(client) == ("::1", site.port)
    client.check_round_trip()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_partitions": "many"}, ["line 7", "num.partitions", "whole number"]),
        ({"authorizer_class_name": "StandardAuthorizer"}, ["line 7", "authorizer.class.name"]),
        ({"listener_security_protocol_map": "PLAINTEXT:SASL_SSL"}, ["PLAINTEXT", "has no key"]),
    ],
    ids=["bad-value", "authorizer", "secured-listener"],
)
def test_a_setting_that_cannot_be_honoured_stops_the_start(site, changes, words):
    message = site.refusal(site.write(**changes), env={"CLUSTER_ID": CLUSTER_ID})
    assert all(word in message for word in words), message
    assert not site.data.exists()


def test_an_endless_file_is_refused_wherever_settings_or_keys_are_read(site):
    secured = {
        "listener.security.protocol.map": "PLAINTEXT:SSL,CONTROLLER:PLAINTEXT",
        "ssl.keystore.location": "/dev/zero",
    }
    listing = penstock(
        "topic", "list", "--command-config", "/dev/zero", "-b", f"localhost:{site.port}"
    )
    messages = [site.refusal("/dev/zero"), listing.stderr]
    messages.append(site.refusal(site.write(**secured), env={"CLUSTER_ID": CLUSTER_ID}))
    for message in messages:
        assert "/dev/zero" in message and "over 16 MiB" in message


def test_more_controllers_than_a_node_dials_are_refused(site):
    voters = ",".join(f"{n}@127.0.0.1:{site.controller_port}" for n in range(1, 66))
    message = site.refusal(site.write(**{"controller.quorum.voters": voters}))
    assert "may name 64 controllers in all, not 65" in message


def test_a_zookeeper_file_is_answered_with_the_settings_to_use(site):
    site.file.write_text("broker.id=0\nzookeeper.connect=zookeeper.invalid:2181\n")
    message = site.refusal(site.file)
    assert "process.roles=" in message and "controller.quorum.voters=" in message


@pytest.mark.parametrize("which", ["port", "controller_port"])
def test_a_taken_port_is_named_with_the_setting_that_moves_it(site, which):
    port = getattr(site, which)
    with socket.create_server(("127.0.0.1", port)):
        message = site.refusal(site.formatted())
    assert str(port) in message and "in use" in message and "listeners" in message
    site.start(site.file).check_round_trip()


def test_a_directory_in_use_is_refused_and_its_owner_goes_on(site):
    client = site.start(*site.without_file())
    message = site.refusal(*site.without_file(site.spare_port))
    assert "penstock-data is locked" in message and "log.dirs" in message
    client.check_round_trip()


def snapshot(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_directory_of_another_cluster_or_node_is_refused(site):
    other_id = "A" * 21 + "g"
    message = site.refusal(site.formatted(), env={"CLUSTER_ID": other_id})
    assert CLUSTER_ID in message and other_id in message
    voters = f"2@127.0.0.1:{site.controller_port}"
    message = site.refusal(site.write(node_id=2, controller_quorum_voters=voters))
    assert "belongs to node 1" in message and "node.id" in message


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("holiday.txt", "not a broker's", "holiday.txt"),
        ("bootstrap.checkpoint", "metadata of another kind", "Apache Kafka"),
    ],
    ids=["unrelated", "kafka"],
)
def test_a_foreign_directory_is_refused_and_left_untouched(site, name, text, cause):
    site.data.mkdir()
    (site.data / name).write_text(text)
    before = snapshot(site.data)
    message = site.refusal(site.write(), env={"CLUSTER_ID": CLUSTER_ID})
    assert cause in message and "log.dirs" in message
    assert snapshot(site.data) == before


def test_a_directory_that_the_user_cannot_write_is_named(site):
    site.drop_root()
    site.cwd.chmod(0o555)
    message = site.refusal(*site.without_file())
    assert "penstock-data" in message and "Permission denied" in message and "log.dirs" in message


ONLY_IO_URING = "--override", "io.backend=io_uring"


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOSYS], ids=errno.errorcode.get)
def test_io_uring_that_is_required_and_refused_by_seccomp_is_explained(site, code):
    launcher = [sys.executable, SUPPORT / "without_io_uring.py", str(code)]
    message = site.refusal(*site.without_file(), *ONLY_IO_URING, launcher=launcher)
    assert "io_uring_setup" in message and "seccomp" in message


def test_too_little_locked_memory_is_explained(site):
    site.drop_root()
    message = site.refusal(
        *site.without_file(), *ONLY_IO_URING, launcher=["prlimit", "--memlock=4096"]
    )
    assert "memlock" in message and "ulimit -l" in message


def test_a_listener_without_a_host_is_advertised_under_the_fully_qualified_name(site):
    if why := why_unavailable():
        pytest.skip(why)
    hosts = site.root / "hosts"
    script = f'hostname box && mount --bind {hosts} /etc/hosts && exec "$@"'
    launcher = ["unshare", "--uts", "--mount", "sh", "-c", script, "sh"]
    unnamed = "--override", f"advertised.listeners=PLAINTEXT://:{site.port}"
    for names, expected in ("box.example.test box", "box.example.test"), ("localhost box", "box"):
        hosts.write_text(f"127.0.0.1 {names}\n")
        client = site.start(*site.without_file(), *unnamed, launcher=launcher)
        assert advertised(client) == (expected, site.port)
        site.stop()
