"""Creating, describing and deleting topics."""

import pytest
from confluent_kafka.admin import ConfigResource

import wire
from cluster import eventually
from raw_client import (
    BROKER_RESOURCE,
    MIB,
    TOPIC_RESOURCE,
    RawClient,
    fresh_name,
    new_topic,
    restart,
)
from wire import batch

FROM_TOPIC, FROM_FILE, FROM_DEFAULT = 1, 4, 5
BOOLEAN, STRING, INT, LONG, DOUBLE, LIST, PASSWORD = 1, 2, 3, 5, 6, 7, 9


def test_a_topic_can_be_written_from_any_connection_as_soon_as_it_is_created(sharded, client):
    others = [RawClient(sharded) for _ in range(4)]
    for n in range(24):
        topic = client.create(partitions=3)
        others[n % 4].append_each(topic, dict.fromkeys(range(3), batch([b"a"])))
        assert [p.leader_id for p in others[n % 3].describe(topic.name).partitions] == [1, 1, 1]


REFUSED = {
    "no-partitions": ({"partitions": 0}, wire.INVALID_PARTITIONS),
    "negative-partitions": ({"partitions": -2}, wire.INVALID_PARTITIONS),
    "no-replicas": ({"replicas": 0}, wire.INVALID_REPLICATION_FACTOR),
    "too-many-replicas": ({"replicas": 2}, wire.INVALID_REPLICATION_FACTOR),
    "count-and-assignment": ({"on": [[1]]}, wire.INVALID_REQUEST),
    **{
        name: ({"partitions": -1, "replicas": -1, "on": on}, wire.INVALID_REPLICA_ASSIGNMENT)
        for name, on in {"unknown-broker": [[7]], "broker-twice": [[1, 1]], "nobody": [[]]}.items()
    },
    "unknown-setting": ({"config": {"segment.byte": MIB}}, wire.INVALID_CONFIG),
    "bad-value": ({"config": {"compression.type": "brotli"}}, wire.INVALID_CONFIG),
    "out-of-range": ({"config": {"min.insync.replicas": 0}}, wire.INVALID_CONFIG),
    "tiered-storage": ({"config": {"remote.storage.enable": "true"}}, wire.INVALID_CONFIG),
}


@pytest.mark.parametrize("validate_only", [False, True], ids=["create", "validate"])
@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_topic_is_refused_with_a_reason(client, case, validate_only):
    name, (options, error) = fresh_name(), REFUSED[case]
    result = client.try_create(new_topic(name, **options), validate_only=validate_only)
    assert result.error_code == error
    assert result.error_message
    assert all(key in result.error_message for key in options.get("config", {}))
    assert client.describe(name).error_code == wire.UNKNOWN_TOPIC_OR_PARTITION


def test_validating_checks_the_name_and_creates_nothing(client):
    name, taken = fresh_name(), client.create().name
    errors = {name: wire.NONE, taken: wire.TOPIC_ALREADY_EXISTS, "": wire.INVALID_TOPIC_EXCEPTION}
    response = client.request(
        "CreateTopics", topics=list(map(new_topic, errors)), validate_only=True
    )
    assert {result.name: result.error_code for result in response.topics} == errors
    assert client.describe(name).error_code == wire.UNKNOWN_TOPIC_OR_PARTITION


def test_a_name_given_twice_is_refused_and_the_rest_are_created(client):
    twice, once = fresh_name(), fresh_name()
    response = client.request("CreateTopics", topics=[new_topic(n) for n in (twice, once, twice)])
    assert {r.name: r.error_code for r in response.topics} == {
        twice: wire.INVALID_REQUEST,
        once: wire.NONE,
    }


def test_names_that_differ_only_in_dots_and_underscores_collide(client):
    client.create(name="orders.eu")
    assert client.try_create(new_topic("orders_eu")).error_code == wire.INVALID_TOPIC_EXCEPTION


def test_the_longest_name_can_be_written_deleted_and_used_again(client):
    for _ in range(2):
        topic = client.create(name="x" * 249)
        assert client.append(topic, batch([b"a"])) == 0
        assert client.delete(topic.name).error_code == wire.NONE


def test_partitions_can_be_placed_by_hand(client):
    result = client.try_create(new_topic(fresh_name(), -1, -1, on=[[1], [1], [1]]))
    assert (result.error_code, result.num_partitions) == (wire.NONE, 3)
    assert [p.replica_nodes for p in client.describe(result.name).partitions] == [[1]] * 3


def test_a_topic_without_a_count_gets_the_brokers_whether_asked_for_or_made_on_first_use(
    start_node,
):
    client = RawClient(start_node({"num.partitions": 5}))
    assert client.try_create(new_topic("asked-for", -1, -1)).num_partitions == 5
    for version in 0, 3, 4, 13:
        name = fresh_name()
        first = client.describe(name, version, create=True)
        assert first.error_code in (0, wire.UNKNOWN_TOPIC_OR_PARTITION, wire.LEADER_NOT_AVAILABLE)
        assert (
            len(eventually(lambda n=name: client.describe(n).partitions, "it is created", 30)) == 5
        )


@pytest.mark.parametrize(("broker", "requested"), [("false", True), ("true", False)])
def test_making_a_topic_on_first_use_takes_both_broker_and_client(start_node, broker, requested):
    client = RawClient(start_node({"auto.create.topics.enable": broker}))
    assert (
        client.describe("unwanted", create=requested).error_code == wire.UNKNOWN_TOPIC_OR_PARTITION
    )
    client.create(name="wanted")
    assert [topic.name for topic in client.request("Metadata", topics=None).topics] == ["wanted"]


def test_an_illegal_name_is_not_made_on_first_use(client):
    assert client.describe("../up", create=True).error_code == wire.INVALID_TOPIC_EXCEPTION


def test_a_topic_can_be_described_and_deleted_by_its_id(client):
    topic = client.create()
    by_id = [{"name": None, "topic_id": topic.id}]
    assert [found.name for found in client.request("Metadata", topics=by_id).topics] == [topic.name]
    result = client.delete(None, topic_id=topic.id)
    assert (result.error_code, result.name, result.topic_id) == (wire.NONE, *topic)
    assert client.request("Metadata", topics=by_id).topics[0].error_code == wire.UNKNOWN_TOPIC_ID
    assert client.delete(None, topic_id=topic.id).error_code == wire.UNKNOWN_TOPIC_ID


def test_deletion_can_be_switched_off(start_node):
    client = RawClient(start_node({"delete.topic.enable": "false"}))
    topic = client.create()
    assert client.delete(topic.name).error_code == wire.TOPIC_DELETION_DISABLED
    assert client.append(topic, batch([b"a"])) == 0


def test_a_deleted_topics_files_leave_the_disk(start_node):
    node = start_node({"log.segment.delete.delay.ms": 0})
    client = RawClient(node)
    topic = client.create(partitions=4)
    client.append_each(topic, dict.fromkeys(range(4), batch([b"a"])))
    client.delete(topic.name)

    def is_gone():
        return not any(path.stat().st_size for path in node.data.rglob("0*.log"))

    eventually(lambda: is_gone() and not list(node.data.glob(f"{topic.name}*")), "files go", 30)


def test_nothing_of_a_deleted_topic_reaches_a_new_one_with_its_name(client):
    old, producer = client.create(config={"segment.ms": 123_456}), client.new_producer_id()
    client.append(old, batch([b"old"], producer, 0, 0))
    client.delete(old.name)
    new = client.create(name=old.name)
    assert new.id != old.id
    assert client.refusal(old, batch([b"late"])) == wire.UNKNOWN_TOPIC_ID
    assert client.append(new, batch([b"new"], producer, 0, 0)) == 0
    assert client.read(old).error_code == wire.UNKNOWN_TOPIC_ID
    assert client.values(new) == [b"new"]
    assert client.configs(new.name)["segment.ms"].config_source == FROM_DEFAULT


def test_appends_in_flight_when_a_topic_is_deleted_never_reach_its_successor(sharded, client):
    writer, topic = RawClient(sharded), client.create(partitions=3)
    for _ in range(10):
        partitions = [{"index": i, "records": batch([b"x" * 20_000])} for i in range(3)]
        data = [{"topic_id": topic.id, "partition_data": partitions}]
        pending = [
            writer.send_request("Produce", acks=1, timeout_ms=30_000, topic_data=data)
            for _ in range(30)
        ]
        client.delete(topic.name)
        topic = client.create(partitions=3, name=topic.name)
        for request in pending:
            writer.read_response(request)
        assert [client.values(topic, index) for index in range(3)] == [[], [], []]


def test_topics_their_settings_and_their_deletion_outlive_a_crash(start_node):
    node = start_node()
    client = RawClient(node)
    kept = client.create(partitions=3, config={"segment.ms": 123_456})
    for name in "deleted", "reborn":
        client.append(client.create(name=name), batch([b"old"]))
        client.delete(name)
    reborn = client.create(name="reborn")
    node.kill()
    client = restart(node, kept, reborn)
    topics = client.request("Metadata", topics=None).topics
    assert {(t.name, t.topic_id): len(t.partitions) for t in topics} == {kept: 3, reborn: 1}
    assert client.configs(kept.name)["segment.ms"].value == "123456"
    assert client.values(reborn) == []


EVERY_SETTING = {
    "cleanup.policy": "compact,delete",
    "compression.gzip.level": "5",
    "compression.lz4.level": "5",
    "compression.type": "lz4",
    "compression.zstd.level": "5",
    "delete.retention.ms": "1001",
    "file.delete.delay.ms": "1002",
    "flush.messages": "1003",
    "flush.ms": "1004",
    "follower.replication.throttled.replicas": "0:1",
    "index.interval.bytes": "1005",
    "leader.replication.throttled.replicas": "*",
    "local.retention.bytes": "1006",
    "local.retention.ms": "1007",
    "max.compaction.lag.ms": "2008",
    "max.message.bytes": "1009",
    "message.downconversion.enable": "false",
    "message.format.version": "3.0-IV1",
    "message.timestamp.after.max.ms": "1010",
    "message.timestamp.before.max.ms": "1011",
    "message.timestamp.difference.max.ms": "1012",
    "message.timestamp.type": "LogAppendTime",
    "min.cleanable.dirty.ratio": "0.25",
    "min.compaction.lag.ms": "1013",
    "min.insync.replicas": "2",
    "preallocate": "true",
    "remote.log.copy.disable": "false",
    "remote.log.delete.on.disable": "false",
    "remote.storage.enable": "false",
    "retention.bytes": "2014",
    "retention.ms": "2015",
    "segment.bytes": "2000000",
    "segment.index.bytes": "2016",
    "segment.jitter.ms": "1017",
    "segment.ms": "2018",
    "unclean.leader.election.enable": "true",
}


def test_every_topic_setting_of_kafkas_is_accepted_and_read_back(client):
    configs = client.configs(client.create(config=EVERY_SETTING).name)
    assert {name: config.value for name, config in configs.items()} == EVERY_SETTING
    assert {config.config_source for config in configs.values()} == {FROM_TOPIC}


def test_the_minimum_isr_is_capped_at_the_replica_count(client):
    assert client.append(client.create(config={"min.insync.replicas": 2}), batch([b"a"])) == 0


def test_a_setting_comes_with_its_source_type_and_synonyms(start_node):
    client = RawClient(start_node({"log.segment.bytes": 3 * MIB, "message.max.bytes": 5000}))
    topic = client.create(config={"segment.bytes": 2 * MIB})
    configs = client.configs(topic.name, include_synonyms=True, include_documentation=True)
    expected = {
        "segment.bytes": (str(2 * MIB), FROM_TOPIC, INT),
        "max.message.bytes": ("5000", FROM_FILE, INT),
        "retention.ms": ("604800000", FROM_DEFAULT, LONG),
        "cleanup.policy": ("delete", FROM_DEFAULT, LIST),
        "compression.type": ("producer", FROM_DEFAULT, STRING),
        "preallocate": ("false", FROM_DEFAULT, BOOLEAN),
        "min.cleanable.dirty.ratio": ("0.5", FROM_DEFAULT, DOUBLE),
    }
    for name, facts in expected.items():
        config = configs[name]
        assert (config.value, config.config_source, config.config_type) == facts
        assert config.documentation
    assert [(s.name, s.value, s.source) for s in configs["segment.bytes"].synonyms] == [
        ("segment.bytes", str(2 * MIB), FROM_TOPIC),
        ("log.segment.bytes", str(3 * MIB), FROM_FILE),
        ("log.segment.bytes", str(1 << 30), FROM_DEFAULT),
    ]
    assert client.configs(topic.name)["segment.bytes"].synonyms == []
    assert client.refusal(topic, batch([b"x" * 5000])) == wire.MESSAGE_TOO_LARGE


def test_a_brokers_settings_give_its_version_and_hide_its_secrets(start_node):
    node = start_node({"ssl.key.password": "hunter2"})
    configs = RawClient(node).configs("1", BROKER_RESOURCE, include_synonyms=True)
    secret = configs["ssl.key.password"]
    assert (secret.value, secret.is_sensitive, secret.config_type) == (None, True, PASSWORD)
    assert "hunter2" not in repr(configs) + node.log()
    assert configs["inter.broker.protocol.version"].value.startswith("3.9")
    assert (configs["node.id"].value, configs["node.id"].read_only) == ("1", True)


def test_describing_what_does_not_exist_fails_for_that_resource_alone(client):
    errors = {
        (TOPIC_RESOURCE, client.create().name): wire.NONE,
        (TOPIC_RESOURCE, fresh_name()): wire.UNKNOWN_TOPIC_OR_PARTITION,
        (BROKER_RESOURCE, "7"): wire.INVALID_REQUEST,
        (BROKER_RESOURCE, "one"): wire.INVALID_REQUEST,
    }
    resources = [{"resource_type": kind, "resource_name": name} for kind, name in errors]
    results = client.request("DescribeConfigs", resources=resources).results
    assert {(r.resource_type, r.resource_name): r.error_code for r in results} == errors


def test_librdkafka_describes_and_deletes_a_topic(single):
    name, admin = single.create(config={"retention.ms": 5000}), single.admin()
    [described] = admin.describe_configs([ConfigResource("topic", name)]).values()
    assert described.result(30)["retention.ms"].value == "5000"
    admin.delete_topics([name])[name].result(30)
    assert name not in admin.list_topics(timeout=30).topics
