"""`penstock topic` on one node, and what all the operating commands share."""

import contextlib
import os
import socket
import struct
import subprocess
import threading

import pytest
from confluent_kafka.admin import ConfigResource

from clients import numbered, write
from cluster import free_ports, penstock
from commands import Commands, placement
from raw_client import fresh_name


@pytest.fixture
def cli(single):
    return Commands(single)


def exists(cluster, topic):
    return topic in cluster.admin().list_topics(timeout=10).topics


def overrides(cluster, topic):
    admin = cluster.admin()
    [reply] = admin.describe_configs([ConfigResource("topic", topic)]).values()
    return {key: entry.value for key, entry in reply.result(10).items() if entry.source == 1}


def test_a_topic_is_created_with_sizes_and_times_as_people_type_them(single, cli):
    name = fresh_name()
    settings = ["-c", "retention.ms=7d", "-c", "retention.bytes=1GiB"]
    made = {"name": name, "created": True, "partition_count": 3, "replication_factor": 1}
    assert cli.json("topic", "create", name, "-p", 3, *settings) == made
    assert len(placement(single, name)) == 3
    assert overrides(single, name) == {"retention.ms": "604800000", "retention.bytes": str(2**30)}
    assert "already exists" in cli.refusal("topic", "create", name)
    assert cli.json("topic", "create", name, "--if-not-exists") == made | {"created": False}


def test_list_and_describe_tell_what_a_topic_holds(single, node, cli):
    name = single.create(2, config={"retention.ms": 3_600_000})
    write(single, name, [{"value": value, "partition": 1} for value in numbered(5)])
    size, described = len(node.log_bytes(name, 1)), cli.json("topic", "describe", name)
    summary = {
        "name": name,
        "id": (node.data / f"{name}-0/partition.metadata").read_text().split()[-1],
        "internal": False,
        "partition_count": 2,
        "replication_factor": 1,
        "size_bytes": size,
        "under_replicated_count": 0,
        "offline_count": 0,
    }
    assert summary in cli.json("topic", "list")["topics"]
    both = {"leader": 1, "replicas": [1], "isr": [1], "start_offset": 0}
    assert described == summary | {
        "configs": {"retention.ms": "3600000"},
        "partitions": [
            {"partition": 0, **both, "end_offset": 0, "size_bytes": 0},
            {"partition": 1, **both, "end_offset": 5, "size_bytes": size},
        ],
    }
    assert cli.json("topic", "describe", name, "--all")["configs"]["cleanup.policy"] == "delete"
    assert [name, "2", "1", str(size), "B", "ok"] in cli.rows("topic", "list")
    rows = cli.rows("topic", "describe", name)
    assert ["1", "1", "1", "1", "0", "5", str(size), "B"] in rows
    assert ["retention.ms", "3600000", "(1h)", "topic"] in rows


def test_alter_changes_settings_and_adds_partitions(single, cli):
    name = single.create(config={"segment.ms": 60_000})
    change = ["topic", "alter", name, "-p", 3, "-c", "retention.ms=2w"]
    change += ["--delete-config", "segment.ms"]
    assert ["partitions:", "1", "->", "3"] in cli.rows(*change, "--dry-run")
    assert (overrides(single, name), len(placement(single, name))) == ({"segment.ms": "60000"}, 1)
    assert cli.json(*change) == {
        "name": name,
        "dry_run": False,
        "partition_count": 3,
        "replication_factor": 1,
        "configs": {"retention.ms": "1209600000", "segment.ms": None},
        "moves": [],
        "elections": [],
        "bytes_to_copy": 0,
    }
    assert overrides(single, name) == {"retention.ms": "1209600000"}
    assert len(placement(single, name)) == 3


@pytest.mark.parametrize(
    "change",
    [
        "--config=retention.ms=1h",
        "--config=retention.bytes=1GiB",
        "--config=cleanup.policy=compact,delete",
        "--delete-config=retention.ms",
    ],
)
def test_a_setting_that_may_delete_records_needs_consent(single, cli, change):
    name = single.create(config={"retention.ms": -1})
    assert "may delete records" in cli.refusal("topic", "alter", name, change)
    assert overrides(single, name) == {"retention.ms": "-1"}
    cli.raw("topic", "alter", name, change, "--yes")
    assert overrides(single, name) != {"retention.ms": "-1"}


def test_a_topic_is_deleted_only_with_consent(single, cli):
    name, other = single.create(), single.create()
    assert "--yes" in cli.refusal("topic", "delete", name, feed=b"y\n")
    for answer in "n", "":
        status, question = cli.answering(answer, "topic", "delete", name)
        assert status == 1 and name in question
    assert "absent does not exist" in cli.refusal("topic", "delete", name, "absent", "--yes")
    assert exists(single, name)
    assert cli.answering("y", "topic", "delete", name)[0] == 0
    assert cli.json("topic", "delete", name, other, "--if-exists", "-y") == {"deleted": [other]}
    assert not exists(single, name) and not exists(single, other)


def test_bad_input_is_refused_with_its_cause_and_changes_nothing(single, cli):
    name = single.create(2)
    for line, cause in {
        "topic create new -c retention.ms=soon": "`soon` is not a length of time",
        "topic create new -c retention.bytes=7d": "`7d` is not a size",
        "topic create new -c retention": "KEY=VALUE",
        "topic create new -c no.such.setting=1": "no.such.setting",
        "topic create new -r 2": "InvalidReplicationFactor",
        "topic create new -p 0": "--partitions",
        "topic create a/b": "InvalidTopic",
        "topic describe new": "topic new does not exist",
        "topic alter new -p 2": "topic new does not exist",
        f"topic alter {name}": "required",
        f"topic alter {name} -p 1": "cannot be removed",
        f"topic alter {name} -p 3 -r 2": "2 replicas need 2 brokers",
        f"topic alter {name} -p 3 -c compression.type=rar": "rar",
        f"topic alter {name} --delete-config no.such.setting": "no.such.setting",
        "consume new": "topic new does not exist",
        f"consume {name} -p 2": "no partition 2",
        f"consume {name} --since 1738324800": "milliseconds",
        f"consume {name} -o middle": "earliest, latest",
        f"produce {name} -p 2": "no partition 2",
        "produce a/b": "InvalidTopic",
        "cluster drain 9": "no broker 9",
        "cluster drain 1 --yes": "too few live, uncordoned brokers",
        "cluster status --timeout 5": "length of time",
        "cluster status -b kafka:port": "HOST:PORT",
    }.items():
        assert cause in cli.refusal(*line.split()), line
    assert not exists(single, "new") and len(placement(single, name)) == 2


def test_a_trim_asks_and_deletes_only_what_it_showed(single, cli):
    name, compacted = single.create(2), single.create(config={"cleanup.policy": "compact"})
    for partition in 0, 1:
        cli.raw("produce", name, "-p", partition, feed=b"a\nb\nc\n")
    assert "Delete 6 records" in cli.refusal("topic", "trim", name, "--all")
    assert "only compacted" in cli.refusal("topic", "trim", compacted, "--all", "-y")
    assert cli.json("topic", "trim", name, "--before-time", "1h")["partitions"] == []
    trimmed = cli.json("topic", "trim", name, "--before", 2, "-p", 1, "-y")
    assert trimmed["partitions"] == [{"partition": 1, "from_offset": 0, "to_offset": 2}]
    assert sorted(record["value"] for record in cli.records(name)) == ["a", "b", "c", "c"]


def test_counts_take_a_scale_and_no_time_needs_no_unit():
    for line in [
        "profile fetch --rate 2k --duration 8",
        "profile fetch --rate 2MiB/s",
        "profile cache --watch 0 --timeout 0",
        "profile disk --duration 0.5",
        "consume t -n 1.5k -o -2k",
        "group reset g --shift -1M",
        "topic create t -p 1k",
        "quota set --connections 1k",
        "user set u --iterations 8k",
        "bench --keys 1M --partitions 1k --payload-pool 2k --retries 1k --producers 1k",
    ]:
        # Flags are read in order, so a bad one would end the command before its help.
        assert penstock(*line.split(), "--help").returncode == 0, line
    for line, cause in {
        "profile fetch --rate max": "above zero",
        "consume t -n many": "not a count",
        "bench --producers 1M": "too large",
    }.items():
        assert cause in penstock(*line.split(), "--help").stderr, line


def test_output_to_a_closed_pipe_is_dropped_and_the_work_is_done(single, cli):
    name = single.create()
    reader, writer = os.pipe()
    os.close(reader)
    with cli.started("topic", "alter", name, "-p", 2, stdout=writer) as process:
        os.close(writer)
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert len(placement(single, name)) == 2


def test_any_bootstrap_server_that_answers_will_do(single):
    closed = [f"127.0.0.1:{port}" for port in free_ports(3)]
    for some in closed[:1], closed:
        result = penstock("topic", "list", "-b", ",".join(some))
        assert result.returncode == 1
        assert all(f"{address}: connection refused" in result.stderr for address in some)
    both = f"{closed[0]},{single.bootstrap}"
    assert single.id in penstock("cluster", "-b", both, "status").stdout
    assert "[default: localhost:9092]" in penstock("topic", "list", "--help").stdout


@contextlib.contextmanager
def impostor(replies):
    """Answers the requests of one connection with these bytes, and then stays silent."""

    def serve():
        with server.accept()[0] as connection, contextlib.suppress(OSError):
            for reply in replies:
                connection.recv(4096)
                connection.sendall(reply)
            while connection.recv(4096):
                pass

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{server.getsockname()[1]}"


def frame(layout, *fields):
    body = struct.pack(layout, *fields)
    return struct.pack(">i", len(body)) + body


def offering_metadata(lowest, highest):
    return frame(">ihihhh", 1, 0, 1, 3, lowest, highest)


@pytest.mark.parametrize(
    ("replies", "cause"),
    [
        ([b"HTTP/1.1 400 Bad Request\r\n\r\n"], 'its response begins "HTTP"'),
        ([b"\x15\x03\x03\x00\x02\x02\x50"], "the listener speaks TLS"),
        ([frame(">ihi", 77, 0, 0)], "wrong correlation id"),
        ([frame(">ihi", 1, 0, 2**31 - 1)], "ApiVersions response is garbled"),
        ([offering_metadata(0, 4), frame(">iii", 2, 0, 2**31 - 1)], "Metadata response is garbled"),
        ([offering_metadata(0, 1)], "no version of Metadata"),
        ([], "timed out"),
    ],
)
def test_a_port_that_is_no_broker_gets_a_clear_error(replies, cause):
    with impostor(replies) as address:
        result = penstock("topic", "list", "-b", address, "--timeout", "30s" if replies else "1s")
    assert result.returncode == 1 and address in result.stderr and cause in result.stderr


def test_the_shell_completes_commands_and_flags():
    script = penstock("completions", "bash").stdout
    for words, completed in ("topic al", "alter"), ("group reset --to-t", "--to-time"):
        words = ["penstock", *words.split()]
        complete = f"""COMP_WORDS=({" ".join(words)}) COMP_CWORD={len(words) - 1}
            _penstock penstock {words[-1]} {words[-2]}; echo "${{COMPREPLY[@]}}" """
        shell = subprocess.run("bash", input=script + complete, capture_output=True, text=True)
        assert shell.stdout.split() == [completed]
    for shell in "zsh", "fish":
        assert "rebalance" in penstock("completions", shell).stdout
