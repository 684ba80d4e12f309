"""A transactional producer made of single requests, which exposes every error."""

import uuid

import wire
from batches import CONTROL, now_ms, parse, record, with_header
from cluster import eventually
from raw_client import LATEST, RawClient, produce_request

TRANSACTIONAL = 0x10
READ_COMMITTED = 1


class TxnProducer(RawClient):
    """The producer needs a single node, which is then every coordinator and every leader."""

    # The last versions before transactions v2.
    versions = (("Produce", 11), ("TxnOffsetCommit", 4), ("EndTxn", 4))

    def __init__(self, node, name=None, timeout_ms=60_000):
        super().__init__(node)
        self.name, self.timeout_ms, self.sequences = name or uuid.uuid4().hex, timeout_ms, {}
        find = {"key_type": 1, "coordinator_keys": [self.name]}
        eventually(
            lambda: not self.request("FindCoordinator", **find).coordinators[0].error_code, "found"
        )
        eventually(lambda: self.init() == wire.NONE, "InitProducerId succeeds")

    def send_request(self, api, version=None, /, **fields):
        version = dict(self.versions).get(api) if version is None else version
        return super().send_request(api, version, **fields)

    @property
    def who(self):
        return {"transactional_id": self.name, "producer_id": self.id, "producer_epoch": self.epoch}

    def init(self, version=None, **fields):
        asked = {"transactional_id": self.name, "transaction_timeout_ms": self.timeout_ms}
        response = self.request("InitProducerId", version, **asked | fields)
        if response.error_code == wire.NONE:
            self.id, self.epoch, self.sequences = response.producer_id, response.producer_epoch, {}
        return response.error_code

    def try_add(self, topic, *partitions, version=None):
        who = {f"v3_and_below_{name}": value for name, value in self.who.items()}
        topics = [{"name": topic.name, "partitions": partitions or [0]}]
        response = self.request("AddPartitionsToTxn", version, v3_and_below_topics=topics, **who)
        [result] = response.results_by_topic_v3_and_below
        return [partition.partition_error_code for partition in result.results_by_partition]

    def add(self, topic, *partitions):
        eventually(lambda: not any(self.try_add(topic, *partitions)), "the partitions are added")

    def next_produce(self, topic, value, partition=0, attributes=TRANSACTIONAL, time=None):
        """Builds the next Produce request for a partition."""
        sequence = self.sequences.get((topic, partition), 0)
        self.sequences[topic, partition] = sequence + 1
        sender, times = (self.id, self.epoch, sequence), (time or now_ms(),) * 2
        records = with_header(record(value), 1, attributes, times, sender=sender)
        return produce_request(topic, {partition: records}) | {"transactional_id": self.name}

    def deliver(self, request, version=None):
        return self.request("Produce", version, **request).responses[0].partition_responses[0]

    def write(self, topic, value, partition=0, **options):
        """Returns the batch's offset."""
        self.add(topic, partition)
        result = self.deliver(self.next_produce(topic, value, partition, **options))
        assert result.error_code == wire.NONE, result
        return result.base_offset

    def end(self, committed, version=None):
        """Takes the id and epoch that the response gives, if it gives any."""
        response = self.request("EndTxn", version, committed=committed, **self.who)
        if response.producer_id >= 0:
            self.id, self.epoch, self.sequences = response.producer_id, response.producer_epoch, {}
        return response.error_code

    def finish(self, committed):
        """Returns once every marker is written."""
        assert self.end(committed) == wire.NONE
        self.await_state("CompleteCommit" if committed else "CompleteAbort")

    def described(self):
        return self.request(
            "DescribeTransactions", transactional_ids=[self.name]
        ).transaction_states[0]

    def await_state(self, state):
        eventually(
            lambda: self.described().transaction_state == state, f"the transaction is {state}"
        )

    def add_group(self, group, version=None):
        return self.request("AddOffsetsToTxn", version, group_id=group.name, **self.who).error_code

    def commit(self, group, topic, offset, version=None, **member):
        partitions = [{"partition_index": 0, "committed_offset": offset}]
        topics = [{"name": topic.name, "topic_id": topic.id, "partitions": partitions}]
        asked = {"group_id": group.name, "topics": topics}
        response = self.request("TxnOffsetCommit", version, **asked, **self.who, **member)
        return response.topics[0].partitions[0].error_code


class TxnProducerV2(TxnProducer):
    """A producer of transactions v2 (KIP-890), whose writes add their own partitions."""

    versions = ()

    def add(self, *_):
        """Adds nothing, so that `write` sends its batch alone."""


def features(client, version=None):
    """Each feature's supported range, and each feature's level in the cluster."""
    software = {"client_software_name": "compat", "client_software_version": "1"}
    told = client.request("ApiVersions", version, **software)
    supported = {it.name: (it.min_version, it.max_version) for it in told.supported_features}
    return supported, {it.name: it.max_version_level for it in told.finalized_features}


def update_features(client, levels, version=None, validate_only=False, **each):
    updates = [{"feature": name, "max_version_level": it, **each} for name, it in levels.items()]
    asked = {"feature_updates": updates, "validate_only": validate_only, "timeout_ms": 30_000}
    return client.request("UpdateFeatures", version, **asked).error_code


def stable_offset(client, topic, timestamp=LATEST, partition=0):
    topics = [
        {"name": topic.name, "partitions": [{"partition_index": partition, "timestamp": timestamp}]}
    ]
    response = client.request(
        "ListOffsets", replica_id=-1, isolation_level=READ_COMMITTED, topics=topics
    )
    return response.topics[0].partitions[0].offset


def batch_summary(log):
    """Each batch's first value, with MARKER for a control batch and nothing for an empty one."""
    filled = (batch for batch in parse(log) if batch.records)
    return ["MARKER" if b.attributes & CONTROL else b.records[0].value for b in filled]
