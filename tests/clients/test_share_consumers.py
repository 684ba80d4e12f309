"""librdkafka's share consumers, with `penstock group` beside them."""

import contextlib
from collections import Counter

import pytest
from confluent_kafka import AcknowledgeType, ShareConsumer

from clients import numbered, read, write
from cluster import PROMPT_CLEANUP, Node, eventually
from commands import Commands
from raw_client import fresh_name


def new_group(cluster):
    name = fresh_name()
    Commands(cluster).raw("group", "alter", name, "-c", "share.auto.offset.reset=earliest")
    return name


@contextlib.contextmanager
def consumers(cluster, group, topic, count):
    settings = {"group_id": group, "share_acknowledgement_mode": "explicit", "max_poll_records": 10}
    settings["fetch_wait_max_ms"] = 20
    with contextlib.ExitStack() as stack:
        made = (ShareConsumer(cluster.client(**settings)) for _ in range(count))
        members = [stack.enter_context(consumer) for consumer in made]
        for member in members:
            member.subscribe([topic])
        yield members


def work(member, verdict=lambda _: AcknowledgeType.ACCEPT):
    """Polls once. Returns the records, and whether their acknowledgements were confirmed."""
    records = [record for record in member.poll(0.02) if not record.error()]
    for record in records:
        member.acknowledge(record, verdict(record))
    return records, not any(member.commit_sync(30).values())


def test_a_queue_is_drained_described_and_reset(shared_cluster):
    cli, group = Commands(shared_cluster), new_group(shared_cluster)
    topic, values, seen = shared_cluster.create(replicas=3), numbered(100), Counter()
    write(shared_cluster, topic, values, batch_num_messages=5)
    verdicts = {values[3]: AcknowledgeType.RELEASE, values[4]: AcknowledgeType.REJECT}

    def drain(members, total):
        for member in members:
            records, _ = work(member, lambda it: verdicts.get(it.value(), AcknowledgeType.ACCEPT))
            seen.update(record.value() for record in records)
        return seen.total() >= total

    with consumers(shared_cluster, group, topic, 3) as members:
        eventually(lambda: drain(members, 104), "the queue is drained")
        assert seen == dict.fromkeys(values, 1) | {values[3]: 5}
        eventually(lambda: len(cli.json("group", "describe", group)["members"]) == 3, "all join")
        assert [group, "share", "Stable", "3", "0"] in [r[:5] for r in cli.rows("group", "list")]
        assert "stop" in cli.refusal("group", "reset", group, "--to", "90", "--yes").lower()
    cli.raw("group", "reset", group, "--to", "90", "--yes")
    assert group in cli.raw("cluster", "export").decode()
    [partition] = cli.json("group", "describe", group)["partitions"]
    assert (partition["committed_offset"], partition["lag_records"]) == (90, 10)
    seen.clear()
    with consumers(shared_cluster, group, topic, 1) as members:
        eventually(lambda: drain(members, 10), "the last records come again")
    assert sorted(seen) == values[90:]
    cli.raw("group", "delete", group, "--yes")
    assert group not in cli.raw("group", "list").decode()


def test_a_compacted_topic_is_drained_from_the_disk(start_cluster):
    cluster = start_cluster(1, settings=PROMPT_CLEANUP | {"group.share.heartbeat.interval.ms": 200})
    topic = cluster.create(config={"cleanup.policy": "compact", "max.compaction.lag.ms": 100})
    kept = sorted({*range(1, 3000, 250), 2999})
    sent = [{"key": b"%d" % (n if n in kept else 2999), "value": b"%d" % n} for n in range(3000)]
    write(cluster, topic, sent, batch_num_messages=7)
    eventually(lambda: [r.offset() for r in read(cluster, topic)] == kept, "it is compacted")
    group, seen = new_group(cluster), []
    cluster.brokers[1].stop()
    cluster.start(cluster.brokers[1])

    def drain(member):
        seen.extend(record.offset() for record in work(member)[0])
        return len(seen) >= len(kept)

    with consumers(cluster, group, topic, 1) as [member]:
        eventually(lambda: drain(member), "the queue is drained")
    [partition] = Commands(cluster).json("group", "describe", group)["partitions"]
    assert (seen, partition["lag_records"]) == (kept, 0)


@pytest.mark.parametrize("fault", [Node.kill, Node.stop])
def test_a_failover_repeats_no_accepted_record_and_skips_no_other(start_cluster, fault):
    settings = {"offsets.topic.num.partitions": 1, "group.share.heartbeat.interval.ms": 200}
    cluster = start_cluster(settings=settings)
    topic, group, values = (
        cluster.create(partitions=3, replicas=3),
        new_group(cluster),
        numbered(900),
    )
    records = [{"value": value, "partition": n % 3} for n, value in enumerate(values)]
    write(cluster, topic, records, batch_num_messages=10)
    delivered, accepted = set(), set()

    def drain(members, total):
        for member in members:
            records, is_confirmed = work(member)
            got = {record.value() for record in records}
            assert not got & accepted
            delivered.update(got)
            accepted.update(got if is_confirmed else ())
        return len(delivered) >= total

    with consumers(cluster, group, topic, 3) as members:
        eventually(lambda: drain(members, 200), "the members are at work")
        # The coordinator's node leads one of the topic's partitions too.
        fault(cluster.leader("__consumer_offsets"))
        eventually(lambda: drain(members, len(values)), "the queue is drained")
    assert sorted(delivered) == values
