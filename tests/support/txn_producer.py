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

    def __init__(self, node, name=None, timeout_ms=60_000):
        super().__init__(node)
        self.name, self.timeout_ms, self.sequences = name or uuid.uuid4().hex, timeout_ms, {}
        find = {"key_type": 1, "coordinator_keys": [self.name]}
        eventually(
            lambda: not self.request("FindCoordinator", **find).coordinators[0].error_code, "found"
        )
        eventually(lambda: self.init() == wire.NONE, "InitProducerId succeeds")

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

    def deliver(self, request):
        return self.request("Produce", **request).responses[0].partition_responses[0]

    def write(self, topic, value, partition=0, **options):
        """Returns the batch's offset."""
        self.add(topic, partition)
        result = self.deliver(self.next_produce(topic, value, partition, **options))
        assert result.error_code == wire.NONE, result
        return result.base_offset

    def end(self, committed, version=None):
        return self.request("EndTxn", version, committed=committed, **self.who).error_code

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
        asked = {"group_id": group.name, "topics": [{"name": topic.name, "partitions": partitions}]}
        response = self.request("TxnOffsetCommit", version, **asked, **self.who, **member)
        return response.topics[0].partitions[0].error_code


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
