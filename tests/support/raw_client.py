"""A connection that speaks every version of every API, and never retries or hides an error."""

import uuid
from collections import namedtuple

import pytest

import wire
from batches import parse
from cluster import eventually
from messages import NO_ID, Codec

MIB = 1 << 20
LATEST, EARLIEST, MAX_TIMESTAMP, EARLIEST_LOCAL, LATEST_TIERED = -1, -2, -3, -4, -5
EARLIEST_PENDING_UPLOAD = -6
TOPIC_RESOURCE, BROKER_RESOURCE, CLIENT_METRICS_RESOURCE, GROUP_RESOURCE = 2, 4, 16, 32
# Longer than the socket's timeout, so that a fetch which is not woken fails its test.
FOREVER_MS = 120_000

VERSIONS = {
    "Produce": range(3, 14),
    "Fetch": range(4, 19),
    "ListOffsets": range(12),
    "Metadata": range(14),
    "FindCoordinator": range(7),
    "ApiVersions": range(6),
    "CreateTopics": range(8),
    "DeleteTopics": range(7),
    "InitProducerId": range(6),
    "OffsetForLeaderEpoch": range(2, 5),
    "DescribeConfigs": range(5),
    "AlterConfigs": range(3),
    "IncrementalAlterConfigs": range(2),
    "ListConfigResources": range(2),
    "ElectLeaders": range(3),
    "AlterPartitionReassignments": range(2),
    "ListPartitionReassignments": range(1),
    "DescribeQuorum": range(3),
    "DescribeCluster": range(3),
    "UnregisterBroker": range(1),
    "AddRaftVoter": range(2),
    "RemoveRaftVoter": range(1),
    "UpdateFeatures": range(3),
    "DeleteRecords": range(3),
    "CreatePartitions": range(4),
    "AlterReplicaLogDirs": range(3),
    "DescribeLogDirs": range(6),
    "DescribeTopicPartitions": range(1),
    "JoinGroup": range(10),
    "SyncGroup": range(6),
    "Heartbeat": range(5),
    "LeaveGroup": range(6),
    "OffsetCommit": range(1, 11),
    "OffsetFetch": range(1, 11),
    "OffsetDelete": range(1),
    "ListGroups": range(6),
    "DescribeGroups": range(7),
    "DeleteGroups": range(4),
    "ConsumerGroupHeartbeat": range(2),
    "ConsumerGroupDescribe": range(2),
    "AddPartitionsToTxn": range(4),
    "AddOffsetsToTxn": range(5),
    "TxnOffsetCommit": range(7),
    "EndTxn": range(6),
    "WriteTxnMarkers": range(1, 3),
    "DescribeProducers": range(1),
    "DescribeTransactions": range(1),
    "ListTransactions": range(3),
    "DescribeAcls": range(4),
    "CreateAcls": range(4),
    "DeleteAcls": range(4),
    "SaslHandshake": range(2),
    "SaslAuthenticate": range(3),
    "DescribeClientQuotas": range(2),
    "AlterClientQuotas": range(2),
    "DescribeUserScramCredentials": range(1),
    "AlterUserScramCredentials": range(1),
    "ShareGroupHeartbeat": range(1, 2),
    "ShareGroupDescribe": range(1, 2),
    "ShareFetch": range(1, 3),
    "ShareAcknowledge": range(1, 3),
    "DescribeShareGroupOffsets": range(2),
    "AlterShareGroupOffsets": range(1),
    "DeleteShareGroupOffsets": range(1),
}

# The default versions of the APIs that most tests give topics' names and no ids.
BY_NAME = {"OffsetCommit": 9, "OffsetFetch": 9}

Topic = namedtuple("Topic", "name id")


def every_version(api):
    return pytest.mark.parametrize("version", VERSIONS[api])


def fresh_name():
    return f"topic-{uuid.uuid4().hex[:8]}"


def unknown_topic():
    return Topic(fresh_name(), uuid.uuid4().bytes)


def new_topic(name, partitions=1, replicas=1, config=None, on=()):
    """One entry of CreateTopics. `on` gives each partition's brokers."""
    return {
        "name": name,
        "num_partitions": partitions,
        "replication_factor": replicas,
        "assignments": [{"partition_index": i, "broker_ids": ids} for i, ids in enumerate(on)],
        "configs": [{"name": key, "value": str(value)} for key, value in (config or {}).items()],
    }


def produce_request(topic, batches, acks=-1):
    """`batches` maps partitions to their records."""
    partitions = [{"index": index, "records": records} for index, records in batches.items()]
    data = {"name": topic.name, "topic_id": topic.id, "partition_data": partitions}
    return {"acks": acks, "timeout_ms": 30_000, "topic_data": [data]}


def fetch_request(topic, offsets, each_bytes=MIB, epoch=-1, forget=(), **fields):
    """`offsets` maps partitions to their fetch offsets."""
    named = {"topic": topic.name, "topic_id": topic.id}
    common = {"partition_max_bytes": each_bytes, "current_leader_epoch": epoch}
    partitions = [{"partition": i, "fetch_offset": at, **common} for i, at in offsets.items()]
    return {
        "min_bytes": 1,
        "topics": [{**named, "partitions": partitions}] if offsets else [],
        "forgotten_topics_data": [{**named, "partitions": forget}] if forget else [],
        **fields,
    }


def by_partition(fetched):
    return {p.partition_index: p for topic in fetched.responses for p in topic.partitions}


class RawClient(wire.Connection):
    def send_request(self, api, version=None, /, **fields):
        """Sends a request, by default the newest, and returns what `read_response` needs."""
        codec = Codec(api, BY_NAME.get(api, VERSIONS[api][-1]) if version is None else version)
        return codec, self.send(codec.key, codec.version, codec.encode(fields))

    def read_response(self, pending):
        codec, correlation_id = pending
        return codec.decode(self.receive(correlation_id))

    def request(self, api, version=None, /, **fields):
        return self.read_response(self.send_request(api, version, **fields))

    def try_create(self, entry, version=None, **fields):
        [result] = self.request("CreateTopics", version, topics=[entry], **fields).topics
        return result

    def create(self, partitions=1, config=None, name=None):
        result = self.try_create(new_topic(name or fresh_name(), partitions, config=config))
        assert result.error_code == wire.NONE, result
        return Topic(result.name, result.topic_id)

    def delete(self, name, version=None, topic_id=NO_ID):
        entry = {"name": name, "topic_id": topic_id}
        request = {"topics": [entry], "topic_names": [name], "timeout_ms": 30_000}
        [result] = self.request("DeleteTopics", version, **request).responses
        return result

    def describe(self, name, version=None, create=False):
        request = {"topics": [{"name": name}], "allow_auto_topic_creation": create}
        [topic] = self.request("Metadata", version, **request).topics
        return topic

    def configs(self, name, kind=TOPIC_RESOURCE, keys=None, version=None, **fields):
        resource = {"resource_type": kind, "resource_name": name, "configuration_keys": keys}
        [result] = self.request("DescribeConfigs", version, resources=[resource], **fields).results
        assert (result.error_code, result.error_message or "") == (wire.NONE, "")
        return {config.name: config for config in result.configs}

    def try_append(self, topic, records, partition=0, version=None, acks=-1):
        request = produce_request(topic, {partition: records}, acks)
        [[result]] = (
            t.partition_responses for t in self.request("Produce", version, **request).responses
        )
        return result

    def append(self, *args, **options):
        """Returns the offset of a batch that must be accepted."""
        result = self.try_append(*args, **options)
        assert result.error_code == wire.NONE, result
        return result.base_offset

    def refusal(self, *args, **options):
        """Returns the error code of a batch that must be refused."""
        result = self.try_append(*args, **options)
        assert result.error_code != wire.NONE and result.base_offset == -1, result
        return result.error_code

    def append_each(self, topic, batches):
        [response] = self.request("Produce", **produce_request(topic, batches)).responses
        errors = {result.index: result.error_code for result in response.partition_responses}
        assert errors == dict.fromkeys(batches, wire.NONE)

    def read(self, topic, offset=0, partition=0, version=None, **options):
        response = self.request(
            "Fetch", version, **fetch_request(topic, {partition: offset}, **options)
        )
        assert response.error_code == wire.NONE
        return by_partition(response)[partition]

    def values(self, topic, partition=0):
        """Every value in the partition, whose offsets must run from 0 without a gap."""
        records = []
        while True:
            result = self.read(topic, len(records), partition)
            assert result.error_code == wire.NONE, result
            if len(records) == result.high_watermark:
                assert [record.offset for record in records] == list(range(len(records)))
                return [record.value for record in records]
            batches = parse(result.records)
            assert batches, f"nothing at {len(records)}, below {result.high_watermark}"
            records += [record for batch in batches for record in batch.records]

    def offset_at(self, topic, timestamp, partition=0, version=None, epoch=-1):
        asked = {"partition_index": partition, "timestamp": timestamp}
        topics = [{"name": topic.name, "partitions": [{**asked, "current_leader_epoch": epoch}]}]
        response = self.request(
            "ListOffsets", version, replica_id=-1, topics=topics, timeout_ms=30_000
        )
        return response.topics[0].partitions[0]

    def end_of_epoch(self, topic, asked, version=None, epoch=-1):
        partitions = [{"partition": 0, "leader_epoch": asked, "current_leader_epoch": epoch}]
        topics = [{"topic": topic.name, "partitions": partitions}]
        response = self.request("OffsetForLeaderEpoch", version, replica_id=-1, topics=topics)
        return response.topics[0].partitions[0]

    def leader_epoch(self, topic):
        return self.describe(topic.name).partitions[0].leader_epoch

    def check_round_trip(self):
        """Checks produce and fetch on a new topic that has a partition on every shard."""
        topic = self.create(partitions=4)
        for partition in range(4):
            assert self.append(topic, wire.batch([b"x" * 100_000]), partition) == 0
            assert self.values(topic, partition) == [b"x" * 100_000]


def restart(node, *topics, partitions=(0,)):
    """Starts a stopped node, and returns a connection once it serves the given partitions."""
    node.start()

    def serving():
        assert node.running, node.log()
        client = RawClient(node)
        ends = (client.offset_at(topic, LATEST, index) for topic in topics for index in partitions)
        is_up = client.request("Metadata").brokers and not any(end.error_code for end in ends)
        return is_up and client

    return eventually(serving, "the node serves again")
