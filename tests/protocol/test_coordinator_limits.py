"""The limits on the memory of groups, committed offsets and transactional ids."""

import pytest

import wire
from cluster import eventually
from members import RETRIABLE, Classic, Consumer, Group
from raw_client import restart
from share_members import ShareGroup, ShareMember, partition_results
from txn_producer import TxnProducer, TxnProducerV2

LIMIT = 200_000


def accepted_until(refusal, attempt):
    """Calls `attempt` with new names until it is refused, and returns the accepted names."""
    names = []
    while len(names) < 2000:
        name = f"careless-{len(names)}"
        [code] = eventually(lambda name=name: {attempt(name)} - RETRIABLE, "a coordinator answers")
        if code != wire.NONE:
            assert code == refusal
            return names
        names.append(name)
    pytest.fail("nothing is refused")


def under(name, client):
    client.name = name
    return client


def restart_with(node, settings):
    node.stop()
    node.configure(settings)
    restart(node)


def test_new_groups_are_refused_at_the_limit_and_existing_ones_go_on(start_node):
    node = start_node({"group.memory.max.bytes": LIMIT})
    old, classic, careless = Group(node), Classic(Group(node)).settle_alone(), Group(node)
    topic = old.create().name
    member = Consumer(old, topic)
    assert member.heartbeat()
    flood = Consumer(careless, topic)
    names = accepted_until(
        wire.GROUP_MAX_SIZE_REACHED, lambda name: under(name, flood).try_heartbeat().error_code
    )
    assert "group.memory.max.bytes" in flood.try_heartbeat().error_message
    assert "group.memory.max.bytes" in node.log()
    large = [{"name": "default", "metadata": bytes(10_000)}]
    assert Classic(careless, protocols=large).try_join().error_code == wire.GROUP_MAX_SIZE_REACHED
    assert Group(node, "n" * 10_000).commit(topic, 1) == wire.INVALID_COMMIT_OFFSET_SIZE
    assert not careless.listed()

    successor = Consumer(old, topic)
    successor.heartbeat(), member.heartbeat(member_epoch=-1)
    assert successor.heartbeat() and successor.commit(topic, 1) == wire.NONE
    classic.offer["protocols"] = large
    assert classic.settle_alone().commit(topic, 1) == wire.NONE

    for name in names:
        assert under(name, flood).try_heartbeat(member_epoch=-1).error_code == wire.NONE
    assert Consumer(careless, topic).heartbeat()


def test_what_members_send_counts_against_the_limit(start_node):
    group = Group(start_node({"group.memory.max.bytes": LIMIT}))
    names = [f"{number:0200}" for number in range(1000)]
    assert Consumer(group, *names).try_heartbeat().error_code == wire.GROUP_MAX_SIZE_REACHED
    (member := Consumer(group, "topic")).heartbeat()
    grown = member.try_heartbeat(subscribed_topic_names=names)
    assert grown.error_code == wire.GROUP_MAX_SIZE_REACHED
    assert group.described_consumers().members[0].subscribed_topic_names == ["topic"]

    (leader := Classic(Group(group.node))).join()
    assert leader.sync({leader: bytes(LIMIT)}).error_code == wire.GROUP_MAX_SIZE_REACHED
    assert leader.sync({leader: b"small"}).assignment == b"small"


def test_first_commits_are_refused_at_the_limit_and_stored_offsets_load_above_it(start_node):
    node = start_node({"offsets.memory.max.bytes": LIMIT})
    old, careless = Group(node), Group(node)
    topic = old.create(partitions=2)
    eventually(lambda: old.commit(topic.name, 1) == wire.NONE, "the first commit is taken")
    names = accepted_until(
        wire.INVALID_COMMIT_OFFSET_SIZE,
        lambda name: under(name, careless).commit(topic.name, 5, metadata="m" * 4000),
    )
    assert len(names) < LIMIT / 4000 and "offsets.memory.max.bytes" in node.log()

    restart_with(node, {"offsets.memory.max.bytes": LIMIT // 10})
    for group in (Group(node, name) for name in names):
        eventually(lambda group=group: not group.fetch().error_code, "the group is loaded")
        assert group.offsets() == {(topic.name, 0): 5}
    old, new, producer = Group(node, old.name), Group(node), TxnProducer(node)
    assert new.commit(topic.name, 1) == wire.INVALID_COMMIT_OFFSET_SIZE
    assert old.commit(topic.name, 2, partition=1) == wire.NONE
    assert (producer.add_group(old), producer.add_group(new)) == (wire.NONE, wire.NONE)
    assert producer.commit(new, topic, 3) == wire.INVALID_COMMIT_OFFSET_SIZE
    assert producer.commit(old, topic, 3) == wire.NONE
    producer.finish(True)
    assert old.offsets() == {(topic.name, 0): 3, (topic.name, 1): 2}

    new.request("DeleteGroups", groups_names=names)
    assert new.commit(topic.name, 1) == wire.NONE


def test_new_transactional_ids_are_refused_at_the_limit_and_stored_ones_go_on(start_node):
    node = start_node({"transaction.memory.max.bytes": LIMIT})
    old, careless = TxnProducer(node), TxnProducer(node)
    topic = old.create()
    names = accepted_until(wire.POLICY_VIOLATION, lambda name: under(name * 50, careless).init())
    assert len(names) < LIMIT / 500 and "transaction.memory.max.bytes" in node.log()
    old.write(topic, b"at the limit")
    old.finish(True)

    restart_with(node, {"transaction.memory.max.bytes": LIMIT // 10})
    old = TxnProducer(node, old.name)
    old.write(topic, b"above the limit")
    old.finish(True)
    listed = eventually(
        lambda: not (found := old.request("ListTransactions")).error_code and found, "all load"
    )
    assert len(listed.transaction_states) == len(names) + 2
    assert under("new", old).init() == wire.POLICY_VIOLATION


def test_a_write_of_transactions_v2_is_refused_once_its_partition_does_not_fit(start_node):
    txn = TxnProducerV2(start_node({"transaction.memory.max.bytes": 4000}))
    topic = txn.create(40)
    results = [txn.deliver(txn.next_produce(topic, b"a", index)) for index in range(40)]
    assert [results[0].error_code, results[-1].error_code] == [wire.NONE, wire.POLICY_VIOLATION]
    assert "transaction.memory.max.bytes" in results[-1].error_message
    txn.finish(False)


def test_a_share_partition_counts_its_groups_name_and_a_fetch_is_refused_in_javas_terms(start_node):
    """Java's share consumer throws on an error that Kafka's fetches never return."""
    group = ShareGroup(start_node({"offsets.memory.max.bytes": LIMIT}), "g" * (LIMIT // 10))
    topic = group.create(partitions=20)
    member = ShareMember(group, topic).join()

    def refused():
        return partition_results(member.try_fetch(partitions=range(20), max_wait_ms=100))

    for result in eventually(refused, "the memory runs out", 10):
        assert result.error_code == wire.UNKNOWN_SERVER_ERROR
        assert "offsets.memory.max.bytes" in result.error_message
