"""Kafka's Java clients and tools, from the distribution in KAFKA_HOME, against three nodes."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import wire
from admin import Admin, await_replicas, place
from clients import numbered, values, write
from cluster import eventually
from commands import Commands
from members import at_coordinator
from open_transactions import begin, transactional

KAFKA_HOME = os.environ.get("KAFKA_HOME")
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
VALUES = numbered(2000, width=100)
# Each JVM lives for seconds, so it starts without the optimising compiler.
JVM_FLAGS = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
pytestmark = pytest.mark.skipif(not KAFKA_HOME, reason="KAFKA_HOME names no Kafka distribution")


def lines(records):
    return b"".join(record + b"\n" for record in records)


def run(command, feed=b"", env=None):
    done = subprocess.run(map(str, command), input=feed, capture_output=True, timeout=120, env=env)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


@pytest.fixture(scope="module")
def java_client(tmp_path_factory):
    """The command that runs JavaClient.java."""
    classes, libs = tmp_path_factory.mktemp("java"), f"{KAFKA_HOME}/libs/*"
    run(["javac", "-cp", libs, "-d", classes, Path(__file__).parent / "programs/JavaClient.java"])
    return ["java", *JVM_FLAGS, "-cp", f"{classes}:{libs}", "JavaClient"]


@pytest.fixture
def cluster(shared_cluster):
    return shared_cluster


@pytest.fixture
def java(java_client, cluster):
    """Runs a scenario of JavaClient.java, and returns the words that it printed."""
    return lambda *words, feed=b"": run([*java_client, cluster.bootstrap, *words], feed).split()


@pytest.fixture
def tool(cluster, tmp_path):
    """Runs `kafka-NAME.sh`, given NAME and the flags as one line, and returns its output."""
    # A blank KAFKA_JMX_OPTS keeps the scripts from opening a JMX port.
    env = os.environ | {"KAFKA_JMX_OPTS": " ", "KAFKA_JVM_PERFORMANCE_OPTS": " ".join(JVM_FLAGS)}
    env["LOG_DIR"] = str(tmp_path)

    def run_tool(line, feed=b""):
        name, *flags = line.format(bootstrap=f"--bootstrap-server {cluster.bootstrap}").split()
        return run([f"{KAFKA_HOME}/bin/kafka-{name}.sh", *flags], feed, env)

    return run_tool


def rows(text):
    return [line.split() for line in text.splitlines()]


@pytest.mark.parametrize("codec", CODECS)
def test_each_codec_is_stored_as_sent_and_read_back(cluster, java, codec):
    topic = cluster.create(replicas=3)
    offsets = java("produce", topic, codec, feed=lines(VALUES))
    assert list(map(int, offsets)) == list(range(len(VALUES)))
    assert set(wire.codecs(cluster.leader(topic).log_bytes(topic))) == {CODECS.index(codec)}
    assert values(cluster, topic) == VALUES
    assert java("read", topic, "read_uncommitted") == [value.decode() for value in VALUES]


def test_an_idempotent_producer_loses_and_repeats_nothing_in_a_failover(start_cluster, java_client):
    cluster = start_cluster()
    topic, sent = cluster.create(on=[1, 2, 3]), numbered(20_000, width=100)
    command = [*java_client, cluster.bootstrap, "produce", topic, "none"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as producer:
        try:
            producer.stdin.write(lines(sent[:10_000]))
            eventually(lambda: cluster.brokers[1].log_bytes(topic), "the leader has records")
            cluster.brokers[1].kill()
            offsets, _ = producer.communicate(lines(sent[10_000:]), 120)
        finally:
            producer.kill()
    assert list(map(int, offsets.split())) == list(range(len(sent)))
    assert values(cluster, topic) == sent


@pytest.mark.parametrize("kind", ["classic", "consumer"])
def test_two_members_share_a_topic_and_resume_from_their_commits(cluster, java, kind):
    topic, group = cluster.create(4, 3), f"java-{kind}"
    for first in 0, 40:
        read = [word.split(":") for word in java("group", topic, group, kind, first)]
        assert sorted(int(value) for _, _, value in read) == list(range(first, first + 40))
        owners = {(member, partition) for member, partition, _ in read}
        assert sorted(member for member, _ in owners) == ["0", "0", "1", "1"]
    assert at_coordinator(cluster, group).offsets() == {(topic, p): 20 for p in range(4)}
    assert at_coordinator(cluster, group).listed().group_type == kind


def test_only_a_committed_transaction_shows_its_records_and_offsets(cluster, java):
    topic = cluster.create(replicas=3)
    assert java("transact", topic, "java-txn") == ["fenced", "1"]
    assert java("read", topic, "read_committed") == ["committed"]
    assert java("read", topic, "read_uncommitted") == ["committed", "aborted", "fenced"]


def test_the_admin_client_describes_creates_and_alters(cluster, java):
    topic, admin = cluster.create(replicas=3), Admin(cluster.brokers[1])
    write(cluster, topic, numbered(7))
    assert java("admin", topic) == [cluster.id, "3", "3", "7", "2"]
    admin.await_setting(topic, "retention.ms", 123456)
    assert len(admin.describe(topic).partitions) == 5
    assert [len(p.replica_nodes) for p in admin.describe(f"{topic}-new").partitions] == [2, 2]


def test_kafka_topics_creates_grows_describes_and_deletes(cluster, tool):
    def counts():
        topics = [Admin(node).describe("made") for node in cluster.brokers.values()]
        return {len(topic.partitions) for topic in topics}

    tool("topics {bootstrap} --create --topic made --partitions 2 --replication-factor 3")
    eventually(lambda: counts() == {2}, "every broker knows the topic")
    tool("topics {bootstrap} --alter --topic made --partitions 4")
    eventually(lambda: counts() == {4}, "every broker knows the new partitions")
    described = tool("topics {bootstrap} --describe --topic made")
    assert "PartitionCount: 4\tReplicationFactor: 3" in described
    assert described.count("Leader: ") == 4
    assert "made" in tool("topics {bootstrap} --list").split()
    tool("topics {bootstrap} --delete --topic made")
    eventually(lambda: counts() == {0}, "every broker has dropped the topic")


def test_kafka_configs_changes_a_topic_the_brokers_and_a_quota(cluster, tool):
    topic = cluster.create(replicas=3)
    for entity, setting in [
        (f"topics --entity-name {topic}", "retention.ms=123456"),
        ("brokers --entity-default", "log.retention.ms=987654321"),
        ("clients --entity-name slow", "producer_byte_rate=1024"),
    ]:
        configs = f"configs {{bootstrap}} --entity-type {entity}"
        tool(f"{configs} --alter --add-config {setting}")
        eventually(lambda c=configs, s=setting: s in tool(f"{c} --describe"), f"{setting} is shown")
    Admin(cluster.brokers[1]).await_setting(topic, "retention.ms", 123456)


def test_the_console_tools_and_kafka_consumer_groups_agree_on_lag(cluster, tool):
    topic, sent = cluster.create(replicas=3), numbered(10)
    tool(f"console-producer {{bootstrap}} --topic {topic}", lines(sent))
    assert values(cluster, topic) == sent
    consume = f"console-consumer {{bootstrap}} --topic {topic} --group console --from-beginning"
    assert tool(f"{consume} --max-messages 6").encode() == lines(sent[:6])

    groups = "consumer-groups {bootstrap} --group console"
    described = [row[:6] for row in rows(tool(f"{groups} --describe"))]
    assert ["console", topic, "0", "6", "10", "4"] in described
    assert "console" in tool("consumer-groups {bootstrap} --list").split()
    tool(f"{groups} --reset-offsets --topic {topic} --to-offset 8 --execute")
    assert tool(f"{consume} --max-messages 2").encode() == lines(sent[8:])
    tool(f"{groups} --delete")
    assert at_coordinator(cluster, "console").offsets() == {}


def test_the_tools_reassign_a_partition_and_elect_its_preferred_leader(cluster, tool, tmp_path):
    topic, plan = place(cluster, [1, 2]), tmp_path / "plan.json"
    write(cluster, topic.name, VALUES)
    partitions = [{"topic": topic.name, "partition": 0, "replicas": [3, 1]}]
    plan.write_text(json.dumps({"version": 1, "partitions": partitions}))
    reassign = f"reassign-partitions {{bootstrap}} --reassignment-json-file {plan}"
    tool(f"{reassign} --execute")
    await_replicas(cluster, topic, [3, 1])
    assert f"{topic.name}-0 is completed" in tool(f"{reassign} --verify")
    election = f"--election-type preferred --topic {topic.name} --partition 0"
    tool(f"leader-election {{bootstrap}} {election}")
    Admin(cluster.brokers[3]).await_state(topic, leader=3, replicas=[3, 1])


def test_the_tools_delete_records_and_report_offsets_and_sizes(cluster, tool, tmp_path):
    topic, plan = cluster.create(on=[2]), tmp_path / "plan.json"
    write(cluster, topic, numbered(10))
    partitions = [{"topic": topic, "partition": 0, "offset": 4}]
    plan.write_text(json.dumps({"version": 1, "partitions": partitions}))
    assert "low_watermark: 4" in tool(f"delete-records {{bootstrap}} --offset-json-file {plan}")
    for time, offset in ("earliest", 4), ("latest", 10):
        found = tool(f"get-offsets {{bootstrap}} --topic {topic} --time {time}")
        assert found.split() == [f"{topic}:0:{offset}"]
    report = tool(f"log-dirs {{bootstrap}} --describe --broker-list 2 --topic-list {topic}")
    [directory] = json.loads(report.splitlines()[-1])["brokers"][0]["logDirs"]
    assert [p["size"] for p in directory["partitions"]] == [
        len(cluster.brokers[2].log_bytes(topic))
    ]


def test_the_tools_describe_the_cluster_its_quorum_and_its_features(cluster, tool):
    assert cluster.id in tool("cluster cluster-id {bootstrap}")
    leader = Admin(cluster.brokers[1]).quorum().leader_id
    assert ["LeaderId:", str(leader)] in rows(tool("metadata-quorum {bootstrap} describe --status"))
    [feature] = (r for r in rows(tool("features {bootstrap} describe")) if "penstock.version" in r)
    level = Commands(cluster).json("cluster", "features")["level"]
    assert feature[feature.index("FinalizedVersionLevel:") + 1] == str(level)
    assert tool("broker-api-versions {bootstrap}").count("Fetch(1): 4 to ") == 3


def test_kafka_transactions_finds_an_open_transaction(cluster, tool):
    topic, producer = cluster.create(replicas=3), transactional(cluster, "left-open")
    begin(producer, topic, [b"open"])
    listed = {row[0]: row[-1] for row in rows(tool("transactions {bootstrap} list"))}
    assert listed["left-open"] == "Ongoing"
    assert f"{topic}-0" in tool("transactions {bootstrap} describe --transactional-id left-open")
    producers = tool(f"transactions {{bootstrap}} describe-producers --topic {topic} --partition 0")
    [header, row] = rows(producers)
    assert row[header.index("CurrentTransactionStartOffset")] == "0"
