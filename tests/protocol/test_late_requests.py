"""A transactional request that was held up in the network never reaches the next transaction."""

import copy

import pytest
from confluent_kafka import Producer

import wire
from clients import values
from cluster import eventually
from raw_client import RawClient
from txn_producer import TxnProducer, batch_summary
from wire import Connection

TRANSACTIONS = "__transaction_state"


def reconnected(txn, node):
    """The same producer on a new connection. The old one stays open."""
    again = copy.copy(txn)
    RawClient.__init__(again, node)
    return again


def test_a_delayed_end_txn_does_not_end_the_next_transaction(sharded, client):
    old, topic = TxnProducer(sharded), client.create()
    old.write(topic, b"committed")
    new = reconnected(old, sharded)
    new.finish(True)
    new.write(topic, b"aborted")
    with pytest.raises(ConnectionError):
        old.end(True)
    new.finish(False)
    assert batch_summary(sharded.log_bytes(topic.name)) == [
        b"committed",
        "MARKER",
        b"aborted",
        "MARKER",
    ]


def test_a_delayed_offset_commit_does_not_join_the_next_transaction(sharded, client, group):
    old, topic = TxnProducer(sharded), client.create()
    new = reconnected(old, sharded)
    for offset in 1, 2:
        eventually(lambda: new.add_group(group) == wire.NONE, "the group is added")
        eventually(
            lambda n=offset: new.commit(group, topic, n) == wire.NONE, "the offset is pending"
        )
        if offset == 2:
            with pytest.raises(ConnectionError):
                old.commit(group, topic, 1)
        new.finish(True)
    assert group.offsets() == {(topic.name, 0): 2}


def test_a_coordinator_that_returns_takes_no_end_txn_from_before_it_left(start_cluster):
    cluster = start_cluster(2, True, {"transaction.state.log.num.partitions": 1})
    topic, real = cluster.create(on=[1]), Producer(cluster.client(transactional_id="real"))
    real.init_transactions(60)
    cluster.await_isr(TRANSACTIONS, [1, 2])
    first = cluster.leader(TRANSACTIONS)
    [second] = (node for node in cluster.brokers.values() if node is not first)

    def coordinate(node, other):
        assert Connection(node).reassign(TRANSACTIONS, [node.id]) == wire.NONE
        eventually(
            lambda: cluster.partition(TRANSACTIONS).replicas == [node.id], "the partition has moved"
        )
        assert Connection(node).reassign(TRANSACTIONS, [node.id, other.id]) == wire.NONE
        cluster.await_isr(TRANSACTIONS, [1, 2])

    old, named = TxnProducer(first), RawClient(first).create()
    old.add(named)
    real.begin_transaction()
    real.produce(topic, b"a live producer goes on")
    assert real.flush(30) == 0
    coordinate(second, first)
    new = reconnected(old, second)
    eventually(lambda: new.end(True) == wire.NONE, "the retry is answered")
    new.add(named)
    coordinate(first, second)
    with pytest.raises(ConnectionError):
        old.end(True)
    reconnected(old, first).await_state("Ongoing")
    real.commit_transaction(60)
    eventually(
        lambda: values(cluster, topic) == [b"a live producer goes on"], "the record is committed"
    )
