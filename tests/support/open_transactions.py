"""Leaves transactions open for the commands to find: a real producer's, or one that hangs."""

import contextlib

from confluent_kafka import Producer

import wire
from batches import record, with_header
from cluster import eventually
from messages import NO_ID
from raw_client import RawClient, Topic, produce_request

UNVERIFIED = {"transaction.partition.verification.enable": "false"}
TRANSACTIONAL = 0x10


def transactional(cluster, name, **settings):
    producer = Producer(cluster.client(transactional_id=name, retry_backoff_ms=10, **settings))
    producer.init_transactions(60)
    return producer


def begin(producer, topic, values, partitions=(0,), **fields):
    # Otherwise librdkafka looks a new topic up only at its next scan, within a second.
    producer.list_topics(topic, 30)
    producer.begin_transaction()
    for partition in partitions:
        for value in values:
            producer.produce(topic, value, partition=partition, **fields)
    assert producer.flush(30) == 0


def finish(cluster, producer, name, commits=True):
    """Ends the transaction of the id `name`, and waits for its markers."""
    (producer.commit_transaction if commits else producer.abort_transaction)(30)

    def is_complete(node):
        with contextlib.closing(RawClient(node)) as client:
            reply = client.request("DescribeTransactions", 0, transactional_ids=[name])
        return reply.transaction_states[0].transaction_state.startswith("Complete")

    eventually(lambda: any(map(is_complete, cluster.brokers.values())), f"{name} is complete")


def hang(cluster, topic, producer_id, epoch=0):
    """Opens a hanging transaction in partition 0, and returns its offset."""
    batch = with_header(record(b"hanging"), 1, TRANSACTIONAL, sender=(producer_id, epoch, 0))
    request = produce_request(Topic(topic, NO_ID), {0: batch})
    with contextlib.closing(RawClient(cluster.leader(topic))) as client:
        [response] = client.request("Produce", 9, transactional_id="lost", **request).responses
    [result] = response.partition_responses
    assert result.error_code == wire.NONE, result
    return result.base_offset
