"""What Kafdrop, Kafka UI and kafka_exporter ask of a cluster, and what they make of the answers.

The first two use Java's clients, and so the versions of Kafka 3.9. The exporter uses sarama, which
it tells to speak as to Kafka 2.0.
"""

import contextlib
from types import SimpleNamespace

import pytest

import wire
from access import acl_filter
from admin import Admin
from batches import build, now_ms, values_in
from clients import numbered
from cluster import eventually
from members import OFFSETS, Classic, Consumer, at_coordinator, subscription
from raw_client import BROKER_RESOURCE, EARLIEST, LATEST, TOPIC_RESOURCE, Topic
from txn_producer import READ_COMMITTED

RECORDS, COMMITTED, PARTITIONS = 10, 4, 3
START_MS = now_ms()
SET_ON_TOPIC, DEFAULT = 1, 5


def assignment(topic):
    """Every partition, as a classic consumer's leader encodes it."""
    partitions = wire.pack(f"i{PARTITIONS}i", PARTITIONS, *range(PARTITIONS))
    return wire.pack("hi", 0, 1) + wire.string(topic) + partitions + wire.pack("i", -1)


@pytest.fixture(scope="module")
def site(shared_cluster):
    """A topic with records in each partition, and a lagging group of each kind."""
    name = shared_cluster.create(PARTITIONS, 3, config={"retention.ms": 86_400_000})
    with contextlib.ExitStack() as stack:

        def kept(connection):
            return stack.enter_context(contextlib.closing(connection))

        brokers = {i: kept(Admin(node)) for i, node in shared_cluster.brokers.items()}
        leaders = [brokers[shared_cluster.leader(name, index).id] for index in range(PARTITIONS)]
        topic = Topic(name, leaders[0].describe(name).topic_id)
        records = build(numbered(RECORDS), stamps=[START_MS + n for n in range(RECORDS)])
        for index, leader in enumerate(leaders):
            leader.append(topic, records, index)

        offer = [{"name": "range", "metadata": subscription(name)}]
        idle = kept(at_coordinator(shared_cluster, "idle"))
        classic = at_coordinator(shared_cluster, "classic")
        classic = kept(Classic(classic, protocol_type="consumer", protocols=offer))
        classic.join()
        classic.sync({classic: assignment(name)})
        modern = kept(Consumer(at_coordinator(shared_cluster, "modern"), name))
        eventually(lambda: len(modern.heartbeat()) == PARTITIONS, "the member has every partition")
        groups = {group.name: group for group in (idle, classic, modern)}
        for group in groups.values():
            eventually(lambda g=group: g.commit(name, COMMITTED) == wire.NONE, "the group commits")
        for broker in brokers.values():
            eventually(lambda b=broker: not b.request("ListGroups").error_code, "groups are loaded")
        yield SimpleNamespace(
            topic=topic,
            brokers=brokers,
            any=brokers[1],
            leaders=leaders,
            groups=groups,
            batch_bytes=len(records),
        )


def listed_groups(site, version):
    """Asks each broker for its groups, so that a group that two brokers list counts twice."""
    lists = [broker.request("ListGroups", version) for broker in site.brokers.values()]
    assert not any(response.error_code for response in lists)
    groups = [group for response in lists for group in response.groups]
    assert sorted(group.group_id for group in groups) == sorted(site.groups)
    return {group.group_id: group for group in groups}


def test_the_exporter_finds_every_partitions_replicas_and_ends(site):
    metadata = site.any.request("Metadata", 7, topics=None)
    assert {broker.node_id for broker in metadata.brokers} == set(site.brokers)
    topics = {topic.name: topic for topic in metadata.topics}
    assert topics[OFFSETS].is_internal and not topics[site.topic.name].is_internal
    for partition in topics[site.topic.name].partitions:
        assert partition.leader_id == partition.replica_nodes[0]
        assert sorted(partition.isr_nodes) == sorted(partition.replica_nodes) == [1, 2, 3]
        leader, index = site.brokers[partition.leader_id], partition.partition_index
        ends = [leader.offset_at(site.topic, end, index, version=3) for end in (EARLIEST, LATEST)]
        assert [end.offset for end in ends] == [0, RECORDS]
    for partition in topics[OFFSETS].partitions:
        leader, index = site.brokers[partition.leader_id], partition.partition_index
        assert not leader.offset_at(Topic(OFFSETS, None), LATEST, index, version=3).error_code


def test_the_exporter_reports_the_lag_of_every_kind_of_group(site):
    for name in listed_groups(site, 0):
        group = site.groups[name]
        # The tool drops a group that is described with an error, as newer versions do to "modern".
        described = group.described(0)
        assert described.error_code == wire.NONE
        held = [member.member_assignment for member in described.members]
        assert held == ([assignment(site.topic.name)] if name == "classic" else [])
        assert group.offsets(version=4) == {(site.topic.name, 0): COMMITTED}


def test_kafka_ui_learns_the_version_and_the_features_from_the_controllers_settings(site):
    cluster = site.any.request("DescribeCluster", 1, include_cluster_authorized_operations=True)
    assert {broker.broker_id for broker in cluster.brokers} == set(site.brokers)
    assert cluster.cluster_id and cluster.cluster_authorized_operations > 0
    controller = site.brokers[cluster.controller_id]
    settings = controller.configs(str(cluster.controller_id), BROKER_RESOURCE)
    # Below 2.6 Kafka UI hides quotas, and below 2.3 it uses AlterConfigs.
    assert settings["inter.broker.protocol.version"].value.startswith("3.9-")
    assert settings["delete.topic.enable"].value == "true"
    # Kafdrop's page of ACLs fails on any other error.
    assert site.any.request("DescribeAcls", **acl_filter()).error_code == wire.SECURITY_DISABLED
    quotas = site.any.request("DescribeClientQuotas")
    assert (quotas.error_code, quotas.entries) == (wire.NONE, [])


def test_every_listed_topic_can_be_described_with_its_settings(site):
    names = [topic.name for topic in site.any.request("Metadata", 12, topics=None).topics]
    asked = {"topics": [{"name": name} for name in names], "response_partition_limit": 2000}
    described = site.any.request("DescribeTopicPartitions", **asked)
    assert [(t.name, t.error_code) for t in described.topics] == [(n, 0) for n in sorted(names)]

    resources = [{"resource_type": TOPIC_RESOURCE, "resource_name": name} for name in names]
    details = {"include_synonyms": True, "include_documentation": True}
    results = site.any.request("DescribeConfigs", resources=resources, **details).results
    settings = {one.resource_name: {c.name: c for c in one.configs} for one in results}
    assert settings[OFFSETS]["cleanup.policy"].value == "compact"
    own = settings[site.topic.name]
    assert all(setting.documentation for setting in own.values())
    assert [name for name in own if own[name].config_source == SET_ON_TOPIC] == ["retention.ms"]
    assert own["cleanup.policy"].synonyms[-1].source == DEFAULT


def test_kafka_ui_sums_each_brokers_disk_and_lists_a_topics_producers(site):
    for broker in site.brokers.values():
        [directory] = broker.request("DescribeLogDirs", topics=None).results
        [topic] = (topic for topic in directory.topics if topic.name == site.topic.name)
        assert [p.partition_size for p in topic.partitions] == [site.batch_bytes] * PARTITIONS
    asked = [{"name": site.topic.name, "partition_indexes": [0]}]
    [partition] = site.leaders[0].request("DescribeProducers", topics=asked).topics[0].partitions
    assert (partition.error_code, partition.active_producers) == (wire.NONE, [])


def test_javas_admin_client_describes_every_kind_of_group(site):
    listed = listed_groups(site, 5)
    # The tool leaves out groups of any other protocol type.
    assert {name: (g.protocol_type, g.group_state) for name, g in listed.items()} == {
        "idle": ("", "Empty"),
        "classic": ("consumer", "Stable"),
        "modern": ("consumer", "Stable"),
    }
    found = site.any.request("FindCoordinator", coordinator_keys=list(listed)).coordinators
    assert {one.key: one.node_id for one in found} == {n: g.node.id for n, g in site.groups.items()}
    for name, group in site.groups.items():
        # The tool tries ConsumerGroupDescribe, and on this error falls back to DescribeGroups.
        described = group.described_consumers(0)
        if name != "modern":
            assert described.error_code == wire.GROUP_ID_NOT_FOUND
            described = group.described(5)
        assert described.error_code == wire.NONE
        hosts = [member.client_host for member in described.members]
        assert hosts == ([] if name == "idle" else ["/127.0.0.1"])
        assert group.offsets() == {(site.topic.name, 0): COMMITTED}
        # A topic's page asks each group about all its partitions.
        of_topic = group.offsets({site.topic.name: range(PARTITIONS)})
        assert list(of_topic.values()) == [COMMITTED, -1, -1]


def test_kafdrop_browses_records_from_an_offset_or_a_time(site):
    leader = site.leaders[0]
    assert leader.offset_at(site.topic, START_MS + 6, version=9).offset == 6
    assert leader.offset_at(site.topic, START_MS + RECORDS, version=9).offset == -1
    fetched = leader.read(site.topic, 6, version=17, isolation_level=READ_COMMITTED)
    assert fetched.last_stable_offset == RECORDS
    assert values_in(fetched.records) == numbered(RECORDS)
