"""Responses and assignments that are too large for a shard to make in one turn."""

import pytest

import wire
from cluster import Cluster, eventually
from members import Consumer, Group
from raw_client import LATEST, TOPIC_RESOURCE, RawClient, new_topic
from txn_producer import TxnProducer

TOPICS, PARTITIONS, IDS = 300, 4, 2200
NAMES = [f"large-{number:03}" for number in range(TOPICS)]
EVERY_PARTITION = [(name, index) for name in NAMES for index in range(PARTITIONS)]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    settings = {"offsets.topic.num.partitions": 2, "transaction.state.log.num.partitions": 2}
    with Cluster(tmp_path_factory.mktemp("large"), settings={"num.shards": 2, **settings}) as nodes:
        topics = [new_topic(name, PARTITIONS) for name in NAMES]
        created = RawClient(nodes.brokers[1]).request("CreateTopics", topics=topics).topics
        assert [(one.name, bool(one.configs)) for one in created] == [(n, True) for n in NAMES]
        yield nodes.brokers[1]


def ours(topics, index="partition_index"):
    found = [(topic.name, getattr(one, index)) for topic in topics for one in topic.partitions]
    return sorted(pair for pair in found if pair[0].startswith("large-"))


def pipelined(client, api, requests):
    """Sends the requests a hundred at a time, and returns the responses."""
    responses = []
    for first in range(0, len(requests), 100):
        sent = [client.send_request(api, **fields) for fields in requests[first : first + 100]]
        responses += map(client.read_response, sent)
    return responses


@pytest.mark.parametrize("version", [0, 13])
def test_metadata_has_every_partition_and_keeps_its_place_among_responses(node, version):
    client = RawClient(node)
    asked = [[] if version == 0 else None, [{"name": NAMES[0]}], [{"name": n} for n in NAMES]]
    sent = [client.send_request("Metadata", version, topics=topics) for topics in asked]
    whole, one, named = (ours(client.read_response(pending).topics) for pending in sent)
    assert whole == named == EVERY_PARTITION and one == EVERY_PARTITION[:PARTITIONS]


def test_every_partition_is_described_and_has_its_offset_listed(node):
    client = RawClient(node)
    partitions = [{"partition_index": index, "timestamp": LATEST} for index in range(PARTITIONS)]
    asked = [{"name": name, "partitions": partitions} for name in NAMES]
    client.produce(NAMES[-1], wire.batch([b"last"]), PARTITIONS - 1)

    def ends():
        topics = client.request("ListOffsets", replica_id=-1, topics=asked).topics
        offsets = [one.offset for topic in topics for one in topic.partitions]
        return -1 not in offsets and offsets

    assert eventually(ends, "every log is open") == [0] * (len(EVERY_PARTITION) - 1) + [1]
    [directory] = client.request("DescribeLogDirs", topics=None).results
    assert ours(directory.topics) == EVERY_PARTITION and directory.total_bytes > 0
    assert client.request("ListPartitionReassignments", topics=None).topics == []
    resources = [{"resource_type": TOPIC_RESOURCE, "resource_name": name} for name in NAMES]
    described = client.request("DescribeConfigs", resources=resources).results
    assert [one.resource_name for one in described if one.configs] == NAMES

    paged, cursor = [], None
    while True:
        page = client.request(
            "DescribeTopicPartitions", response_partition_limit=499, cursor=cursor
        )
        paged += ours(page.topics)
        if not (cursor := page.next_cursor and vars(page.next_cursor)):
            break
    assert paged == EVERY_PARTITION


def test_a_regex_over_many_topics_is_assigned_described_and_committed(node):
    member = Consumer(Group(node), subscribed_topic_regex=r".*ge-\d+")
    eventually(lambda: not member.fetch().error_code, "the coordinator is loaded")
    assert len(eventually(member.heartbeat, "the member has a target")) == len(EVERY_PARTITION)
    [described] = member.described_consumers().members
    assert sorted(one.topic_name for one in described.assignment.topic_partitions) == NAMES
    partitions = [{"partition_index": n, "committed_offset": n} for n in range(PARTITIONS)]
    topics = [{"name": name, "partitions": partitions} for name in NAMES]
    member.request("OffsetCommit", group_id=member.name, topics=topics, **member.identity())
    for version in (7, 9):
        assert member.offsets(version=version) == {pair: pair[1] for pair in EVERY_PARTITION}


def test_thousands_of_groups_are_listed_described_and_deleted(node):
    client, ids = Group(node), [f"many-{number:04}" for number in range(IDS)]
    eventually(lambda: not client.request("ListGroups").error_code, "the coordinators are loaded")
    topics = [{"name": NAMES[0], "partitions": [{"partition_index": 0}]}]
    pipelined(client, "OffsetCommit", [{"group_id": name, "topics": topics} for name in ids])

    def listed():
        groups = client.request("ListGroups").groups
        return sorted(one.group_id for one in groups if one.group_id.startswith("many-"))

    assert listed() == ids
    described = client.request("DescribeGroups", groups=ids).groups
    assert [(one.group_id, one.group_state) for one in described] == [(n, "Empty") for n in ids]
    client.request("DeleteGroups", groups_names=ids)
    assert listed() == []


def test_thousands_of_transactional_ids_are_listed_and_matched(node):
    client, ids = TxnProducer(node, "first"), [f"many-{number:040}" for number in range(IDS)]
    eventually(lambda: not client.request("ListTransactions").error_code, "all are loaded")
    inits = [{"transactional_id": name, "transaction_timeout_ms": 1000} for name in ids]
    assert {one.error_code for one in pipelined(client, "InitProducerId", inits)} == {wire.NONE}

    def listed(pattern):
        response = client.request("ListTransactions", transactional_id_pattern=pattern)
        return sorted(one.transactional_id for one in response.transaction_states)

    assert listed(None) == ["first", *ids]
    assert listed(".*7") == ids[7::10]
