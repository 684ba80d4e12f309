"""Each API that producers, consumers and topic tools use, at each advertised version."""

import pytest

import wire
from batches import build, now_ms, values_in
from messages import NO_ID, Codec, schema
from raw_client import (
    EARLIEST,
    LATEST,
    VERSIONS,
    every_version,
    fresh_name,
    new_topic,
    unknown_topic,
)
from wire import batch

LEVEL = "penstock.version"


@every_version("ApiVersions")
def test_the_advertised_versions_are_those_tested_and_produce_from_zero(client, version):
    software = {"client_software_name": "compat", "client_software_version": "1.0"}
    response = client.request("ApiVersions", version, **software)
    assert response.error_code == wire.NONE
    advertised = {api.api_key: (api.min_version, api.max_version) for api in response.api_keys}
    assert advertised == {
        schema(f"{api}Request")["apiKey"]: (0 if api == "Produce" else versions[0], versions[-1])
        for api, versions in VERSIONS.items()
    }


@pytest.mark.parametrize("text", ["", "my client", "a_b", "-a", "1.", "é"])
def test_a_software_name_or_version_that_kafka_refuses_is_refused(client, text):
    for name, version in (text, "1.0-rc1"), ("a", text):
        software = {"client_software_name": name, "client_software_version": version}
        response = client.request("ApiVersions", 3, **software)
        assert (response.error_code, response.api_keys) == (wire.INVALID_REQUEST, [])


def test_a_client_that_means_another_cluster_or_node_is_told_to_bootstrap_again(client):
    own = client.request("Metadata", topics=[]).cluster_id
    for cluster_id, node_id, code in [
        (own, 1, wire.NONE),
        (own, 2, wire.REBOOTSTRAP_REQUIRED),
        ("other", 1, wire.REBOOTSTRAP_REQUIRED),
        (own, -1, wire.INVALID_REQUEST),
        (None, 1, wire.INVALID_REQUEST),
    ]:
        software = {"client_software_name": "compat", "client_software_version": "1"}
        response = client.request("ApiVersions", cluster_id=cluster_id, node_id=node_id, **software)
        assert (response.error_code, bool(response.api_keys)) == (code, code == wire.NONE)


def test_delete_groups_v3_says_why_a_group_was_not_deleted(client, group):
    [result] = client.request("DeleteGroups", groups_names=[group.name]).results
    assert result.error_code == wire.GROUP_ID_NOT_FOUND and group.name in result.error_message


@every_version("Metadata")
def test_metadata_names_the_broker_the_controller_and_each_leader(sharded, client, version):
    topic = client.create(partitions=3)
    response = client.request("Metadata", version, topics=[{"name": topic.name}])
    assert [(b.node_id, b.host, b.port) for b in response.brokers] == [
        (1, "127.0.0.1", sharded.port)
    ]
    assert version < 1 or response.controller_id == 1
    identity = (sharded.data / "meta.properties").read_text()
    assert version < 2 or f"cluster.id={response.cluster_id}\n" in identity
    [found] = response.topics
    assert (found.error_code, found.name, found.is_internal) == (wire.NONE, topic.name, False)
    assert found.topic_id == (topic.id if version >= 10 else NO_ID)
    assert sorted(partition.partition_index for partition in found.partitions) == [0, 1, 2]
    for p in found.partitions:
        assert (p.error_code, p.leader_id, p.replica_nodes, p.isr_nodes) == (wire.NONE, 1, [1], [1])
        assert p.offline_replicas == []
        assert version < 7 or p.leader_epoch >= 0


@every_version("Metadata")
def test_metadata_lists_all_topics_or_none(client, version):
    topic = client.create()
    everything = client.request("Metadata", version, topics=None if version else [])
    assert topic.name in [found.name for found in everything.topics]
    assert version == 0 or client.request("Metadata", version, topics=[]).topics == []


@every_version("CreateTopics")
def test_create_topics_makes_a_topic_once(client, version):
    entry = new_topic(fresh_name(), 2, config={"segment.ms": 123_456})
    result = client.try_create(entry, version)
    assert (result.name, result.error_code) == (entry["name"], wire.NONE)
    assert not result.error_message
    found = client.describe(result.name)
    assert len(found.partitions) == 2
    if version >= 5:
        assert (result.num_partitions, result.replication_factor) == (2, 1)
        assert {config.name: config.value for config in result.configs}["segment.ms"] == "123456"
    assert version < 7 or result.topic_id == found.topic_id != NO_ID
    assert client.try_create(entry, version).error_code == wire.TOPIC_ALREADY_EXISTS


@every_version("DeleteTopics")
def test_delete_topics_removes_a_topic_once(client, version):
    topic = client.create()
    result = client.delete(topic.name, version)
    assert (result.name, result.error_code) == (topic.name, wire.NONE)
    assert client.describe(topic.name).error_code == wire.UNKNOWN_TOPIC_OR_PARTITION
    assert client.delete(topic.name, version).error_code == wire.UNKNOWN_TOPIC_OR_PARTITION


@every_version("Produce")
def test_produce_answers_with_the_first_offset_or_an_error(client, version):
    topic = client.create()
    assert client.append(topic, batch([b"a", b"b"]), version=version) == 0
    result = client.try_append(topic, batch([b"c"]), version=version, acks=1)
    assert (result.error_code, result.base_offset, result.log_append_time_ms) == (wire.NONE, 2, -1)
    assert version < 5 or result.log_start_offset == 0
    assert client.values(topic) == [b"a", b"b", b"c"]
    unknown = wire.UNKNOWN_TOPIC_ID if version >= 13 else wire.UNKNOWN_TOPIC_OR_PARTITION
    assert client.refusal(unknown_topic(), batch([b"d"]), version=version) == unknown


@every_version("Fetch")
def test_fetch_answers_with_records_none_or_an_error(client, version):
    topic = client.create()
    sent = [b"x" * 200_000, b"small"]
    for value in sent:
        client.append(topic, batch([value]))
    for offset in (0, 1):
        result = client.read(topic, offset, version=version)
        assert (result.error_code, result.high_watermark) == (wire.NONE, 2)
        assert (result.last_stable_offset, result.preferred_read_replica) == (2, -1)
        assert version < 5 or result.log_start_offset == 0
        assert values_in(result.records) == sent[offset:]
    assert client.read(topic, 2, version=version).records == b""
    refused = client.read(unknown_topic(), version=version)
    unknown = wire.UNKNOWN_TOPIC_ID if version >= 13 else wire.UNKNOWN_TOPIC_OR_PARTITION
    assert (refused.error_code, refused.high_watermark, refused.records) == (unknown, -1, b"")


@every_version("ListOffsets")
def test_list_offsets_finds_both_ends_and_a_time(client, version):
    topic, start = client.create(), now_ms()
    client.append(topic, build([b"a", b"b", b"c"], stamps=[start, start + 10, start + 20]))
    found = [client.offset_at(topic, at, version=version) for at in (EARLIEST, LATEST, start + 5)]
    if version == 0:
        refused = client.offset_at(unknown_topic(), LATEST, version=0)
        assert [f.old_style_offsets for f in (*found, refused)] == [[0], [3], [1], []]
        return
    assert [(f.error_code, f.offset, f.timestamp) for f in found] == [
        (wire.NONE, 0, -1),
        (wire.NONE, 3, -1),
        (wire.NONE, 1, start + 10),
    ]
    assert version < 4 or {f.leader_epoch for f in found} == {client.leader_epoch(topic)}
    refused = client.offset_at(unknown_topic(), LATEST, version=version)
    assert (refused.error_code, refused.offset) == (wire.UNKNOWN_TOPIC_OR_PARTITION, -1)


@every_version("InitProducerId")
def test_init_producer_id_gives_a_new_id_each_time(client, version):
    request = {"transactional_id": None, "transaction_timeout_ms": 60_000}
    first, second = (client.request("InitProducerId", version, **request) for _ in range(2))
    for response in first, second:
        assert (response.error_code, response.producer_epoch) == (wire.NONE, 0)
        assert response.producer_id >= 0
    assert first.producer_id != second.producer_id


@every_version("FindCoordinator")
def test_find_coordinator_has_groups_and_transactions_alone(sharded, client, version):
    def find(key_type):
        keys = {"key": "a", "coordinator_keys": ["a", "b"], "key_type": key_type}
        response = client.request("FindCoordinator", version, **keys)
        assert version < 4 or [found.key for found in response.coordinators] == ["a", "b"]
        all_found = response.coordinators if version >= 4 else [response]
        return {(found.error_code, found.node_id, found.port) for found in all_found}

    assert find(0) == find(1) == {(wire.NONE, 1, sharded.port)}
    assert version < 1 or find(2) == {(wire.INVALID_REQUEST, -1, -1)}


@every_version("DescribeAcls")
def test_the_acl_apis_say_that_security_is_disabled(client, version):
    results = [
        client.request("DescribeAcls", version),
        *client.request("CreateAcls", version, creations=[{}, {}]).results,
        *client.request("DeleteAcls", version, filters=[{}]).filter_results,
    ]
    assert [result.error_code for result in results] == [wire.SECURITY_DISABLED] * 4


@every_version("OffsetForLeaderEpoch")
def test_the_current_epoch_ends_with_the_log_and_a_future_one_nowhere(client, version):
    topic = client.create()
    client.append(topic, batch([b"a", b"b"]))
    epoch = client.leader_epoch(topic)
    ends = [client.end_of_epoch(topic, asked, version) for asked in (epoch, epoch + 1)]
    assert [(end.error_code, end.leader_epoch, end.end_offset) for end in ends] == [
        (wire.NONE, epoch, 2),
        (wire.NONE, -1, -1),
    ]
    refused = client.end_of_epoch(unknown_topic(), 0, version)
    assert refused.error_code == wire.UNKNOWN_TOPIC_OR_PARTITION


@every_version("DescribeConfigs")
def test_describe_configs_gives_just_the_keys_asked_for(client, version):
    topic = client.create(config={"segment.ms": 123_456})
    configs = client.configs(topic.name, keys=["segment.ms", "no.such.key"], version=version)
    assert {name: config.value for name, config in configs.items()} == {"segment.ms": "123456"}


def test_describe_configs_v0_marks_what_the_topic_does_not_set_as_default(client):
    configs = client.configs(client.create(config={"segment.ms": 123_456}).name, version=0)
    assert [name for name, config in configs.items() if not config.is_default] == ["segment.ms"]


def test_bytes_after_a_v0_request_do_not_pass_for_a_later_versions_field(client):
    codec, resource = Codec("DescribeConfigs", 0), {"resource_type": 2}
    resource |= {"resource_name": client.create().name, "configuration_keys": None}
    reply = client.call(codec.key, 0, codec.encode({"resources": [resource]}) + b"\1")
    assert len(codec.decode(reply).results[0].configs) > 20


@every_version("UpdateFeatures")
def test_a_new_cluster_is_at_the_highest_level_which_cannot_be_lowered(client, version):
    def update(feature, level):
        updates = [{"feature": feature, "max_version_level": level}]
        response = client.request("UpdateFeatures", version, feature_updates=updates)
        assert bool(response.error_code) == bool(response.error_message), response
        return response.error_code

    for unchanged in [(LEVEL, 2), ("metadata.version", 21)]:
        assert update(*unchanged) == wire.NONE
    for refused in [(LEVEL, 0), (LEVEL, 1), (LEVEL, 258), ("metadata.version", 22), ("other", 1)]:
        assert update(*refused) == wire.INVALID_UPDATE_VERSION, refused
    told = client.request("ApiVersions", client_software_name="compat", client_software_version="1")
    assert (LEVEL, 1, 2) in [
        (f.name, f.min_version, f.max_version) for f in told.supported_features
    ]
    assert (LEVEL, 2) in [(f.name, f.max_version_level) for f in told.finalized_features]
