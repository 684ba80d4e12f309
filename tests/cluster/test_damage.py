"""Damaged bytes are never served, are repaired from another replica, and are named until then."""

import pytest
from confluent_kafka import Consumer, ElectionType, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

import wire
from batches import parse
from clients import numbered, values, write
from cluster import eventually
from commands import Commands
from flips import flip, flip_base_offset, flip_value
from monitoring import Scrape, give_each_http
from page_cache import evict, resident_bytes
from raw_client import RawClient, Topic
from wire import Connection, batch

OFFSETS = "__consumer_offsets"
SCRUBBING = {"log.scrub.interval.ms": 500}
CLEANING = {"log.initial.task.delay.ms": 0, "log.cleaner.backoff.ms": 200}
COMPACTED = {"cleanup.policy": "compact", "segment.bytes": 2000, "min.cleanable.dirty.ratio": 0}
SENT = numbered(300, width=200)


def fill(cluster, on, **config):
    """A topic whose records lie in several segments, ten to a batch."""
    topic = cluster.create(on=on, config={"segment.bytes": 20_000, **config})
    connection = Connection(cluster.leader(topic))
    for at in range(0, len(SENT), 10):
        assert connection.produce(topic, batch(SENT[at : at + 10])).error == wire.NONE
    return topic


def move(cluster, topic, replicas):
    assert Connection(cluster.brokers[1]).reassign(topic, replicas) == wire.NONE
    eventually(
        lambda: cluster.partition(topic).replicas == replicas, f"the partition moves to {replicas}"
    )
    cluster.await_isr(topic, replicas)


def read_up_to_an_error(cluster, topic):
    consumer = Consumer(cluster.client(group_id="unused", enable_auto_commit=False))
    consumer.assign([TopicPartition(topic, 0, 0)])
    read = []
    while not (message := consumer.poll(60)).error():
        read.append(message.value())
    consumer.close()
    return read, message.error().code()


def compact(cluster, topic):
    """Writes records of which every second has the same key, and waits for compaction."""
    sent = [{"key": b"odd" if int(value) % 2 else value, "value": value} for value in numbered(200)]
    write(cluster, topic, sent, batch_num_messages=1)
    replicas = [cluster.brokers[node] for node in cluster.partition(topic).replicas]
    eventually(lambda: not any(b"00000101" in it.log_bytes(topic) for it in replicas), "gaps")


def test_a_leader_serves_no_damaged_record_and_gives_up_leadership_while_it_is_repaired(
    shared_cluster,
):
    topic, node = fill(shared_cluster, [1, 2, 3]), shared_cluster.brokers[1]
    node_bytes = node.log_bytes(topic)
    flip_value(node, topic, SENT[25])
    assert values(shared_cluster, topic, **{"check.crcs": False}) == SENT
    eventually(lambda: node.log_bytes(topic) == node_bytes, "the record is repaired")
    eventually(lambda: shared_cluster.partition(topic).leader == 2, "the lead has moved")
    assert sorted(shared_cluster.partition(topic).isrs) == [1, 2, 3]
    assert shared_cluster.logged("ERROR", f"offsets 20 to 29 of {topic}-0 are damaged")


def test_a_segment_that_cannot_be_opened_is_written_anew(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True)
    topic, node = fill(cluster, [1, 2]), cluster.brokers[1]
    intact, segment = node.log_bytes(topic), node.segments(topic)[0]
    node.stop()
    cluster.start(node)
    cluster.await_isr(topic, [1, 2])
    segment.unlink()
    segment.mkdir()
    admin = cluster.admin()
    admin.elect_leaders(ElectionType.PREFERRED).result(30)
    eventually(lambda: cluster.leader(topic) is node, "the node leads again")
    assert values(cluster, topic) == SENT
    eventually(lambda: node.log_bytes(topic) == intact, "the segment is back")
    assert [path.is_dir() for path in segment.parent.glob("*.kept")] == [True]


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_three_replicas_that_are_damaged_in_different_places_end_whole(start_cluster, ending):
    cluster = start_cluster(settings=SCRUBBING, prepare=give_each_http)
    topic, nodes = fill(cluster, [1, 2, 3], **{"segment.bytes": 1 << 20}), cluster.brokers.values()
    intact = cluster.brokers[1].log_bytes(topic)
    if ending == "kill":
        for node in nodes:
            node.freeze()
    for node in nodes:
        getattr(node, ending)()
        flip_value(node, topic, SENT[100 + 10 * node.id])
    cluster.start(*nodes)
    eventually(lambda: all(node.log_bytes(topic) == intact for node in nodes), "all are intact")
    cluster.await_isr(topic, [1, 2, 3])
    assert values(cluster, topic) == SENT
    for node in nodes:
        eventually(
            lambda n=node: Scrape(n)("repaired_records_total") == 10, "the repair is counted"
        )
        assert Scrape(node)("damage_found_total") == 1
        assert not list(node.data.glob("*-stray")) and not list(node.data.rglob("*.kept"))


def test_the_scrub_finds_damage_that_nobody_reads_and_leaves_the_page_cache_alone(start_cluster):
    cluster = start_cluster(
        2, dedicated_controller=True, settings=SCRUBBING, prepare=give_each_http
    )
    topic, follower = fill(cluster, [1, 2]), cluster.brokers[2]
    intact, cold = follower.log_bytes(topic), follower.segments(topic)[1]
    flip_value(follower, topic, SENT[5])
    eventually(lambda: Scrape(follower)("repaired_records_total") == 10, "the log is repaired")
    eventually(lambda: evict(cold) or resident_bytes(cold) == 0, "the segment is evicted")
    scrubbed = Scrape(follower)("scrubbed_bytes_total")
    eventually(
        lambda: Scrape(follower)("scrubbed_bytes_total") > scrubbed + 2 * len(intact),
        "the scrub goes on",
    )
    assert resident_bytes(cold, start=10_000) == 0
    assert follower.log_bytes(topic) == intact


def test_a_scrub_that_is_always_behind_still_reaches_a_new_partition(start_cluster):
    settings = {"log.scrub.interval.ms": 10, "log.scrub.max.bytes.per.second": 1 << 22}
    cluster = start_cluster(1, settings=settings | {"num.shards": 1})
    fill(cluster, [1])
    topic = fill(cluster, [1])
    flip_value(cluster.brokers[1], topic, SENT[25])
    eventually(
        lambda: cluster.logged("ERROR", f"29 of {topic}-0 are damaged"), "the damage is found"
    )


def test_without_an_intact_replica_only_that_range_is_refused_and_it_is_named(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True, prepare=give_each_http)
    topic, node, commands = fill(cluster, [1]), cluster.brokers[1], Commands(cluster)
    flip_value(node, topic, SENT[25])
    assert read_up_to_an_error(cluster, topic) == (SENT[:20], KafkaError.INVALID_MSG)
    client = RawClient(node)
    named = Topic(topic, client.describe(topic).topic_id)
    assert parse(client.read(named, 30).records)[0].records[0].value == SENT[30]

    status = commands.json("cluster", "status")
    place = {"topic": topic, "partition": 0, "broker": 1, "first_offset": 20, "last_offset": 29}
    assert (status["healthy"], status["damage"]) == (False, [place])
    assert [topic, "0", "1", "20", "to", "29"] in commands.rows("cluster", "status")
    assert Scrape(node)("damaged_records", topic=topic, partition="0") == 10
    assert cluster.logged("ERROR", f"no replica has an intact copy of offsets 20 to 29 of {topic}")

    move(cluster, topic, [2])
    moved = [place | {"broker": 2}]
    eventually(
        lambda: commands.json("cluster", "status")["damage"] == moved, "the damage is named there"
    )
    assert all(value in cluster.brokers[2].log_bytes(topic) for value in SENT[:20] + SENT[30:])
    eventually(lambda: list(node.data.glob(f"{topic}-0*-stray")), "the damaged bytes are kept")

    commands.raw("topic", "trim", topic, "--partition", 0, "--before", 30, "--yes")
    move(cluster, topic, [1])
    assert values(cluster, topic) == SENT[30:]
    assert commands.json("cluster", "status")["healthy"]


@pytest.mark.parametrize("offset", [10, 80], ids=["inside-a-segment", "at-its-end"])
def test_a_flipped_base_offset_is_not_copied_as_a_gap(shared_cluster, offset):
    topic, leader = fill(shared_cluster, [1, 2]), shared_cluster.brokers[1]
    intact = leader.log_bytes(topic)
    flip_base_offset(leader, topic, offset)
    move(shared_cluster, topic, [1, 2, 3])
    assert shared_cluster.brokers[3].log_bytes(topic) == intact
    eventually(lambda: leader.log_bytes(topic) == intact, "the leader is repaired")


def test_a_flipped_record_in_the_leaders_cache_does_not_block_a_new_replica(shared_cluster):
    topic = fill(shared_cluster, [1, 2])
    intact = shared_cluster.brokers[1].log_bytes(topic)
    flip_value(shared_cluster.brokers[1], topic, SENT[25], cached=True)
    move(shared_cluster, topic, [1, 2, 3])
    assert shared_cluster.brokers[3].log_bytes(topic) == intact


def test_an_active_segment_that_is_restored_by_a_rename_loses_no_later_record(start_cluster):
    cluster = start_cluster(1, settings=SCRUBBING)
    topic, node = fill(cluster, [1], **{"segment.bytes": 1 << 20}), cluster.brokers[1]
    [segment], backup = node.segments(topic), node.data.parent / "backup"
    backup.write_bytes(segment.read_bytes())
    flip_value(node, topic, SENT[25])
    eventually(lambda: len(node.segments(topic)) == 2, "the damaged segment is closed")
    write(cluster, topic, [b"before"])
    backup.rename(segment)
    write(cluster, topic, [b"after"])
    eventually(lambda: cluster.logged("INFO", f"offsets of {topic}-0 are intact again"), "healed")
    assert values(cluster, topic) == [*SENT, b"before", b"after"]
    node.stop()
    cluster.start(node)
    assert values(cluster, topic) == [*SENT, b"before", b"after"]


def test_records_whose_abort_marker_is_lost_never_pass_for_committed(start_cluster):
    cluster = start_cluster(1)
    topic, node = cluster.create(on=[1]), cluster.brokers[1]
    write(cluster, topic, [b"first"])
    producer = Producer(cluster.client(transactional_id=topic))
    producer.init_transactions(60)
    for value in (b"aborted", b"committed"):
        producer.begin_transaction()
        producer.produce(topic, value)
        producer.flush(60)
        (producer.abort_transaction if value == b"aborted" else producer.commit_transaction)(60)
    eventually(lambda: len(parse(node.log_bytes(topic))) == 5, "both markers are written")
    node.kill()
    [segment] = node.segments(topic)
    flip(segment, sum(len(one.raw) for one in parse(segment.read_bytes())[:2]) + 62)
    (segment.parent / "penstock.checkpoint").unlink(missing_ok=True)
    cluster.start(node)
    assert read_up_to_an_error(cluster, topic) == ([b"first"], KafkaError.INVALID_MSG)
    consumer = Consumer(cluster.client(group_id="unused", enable_auto_commit=False))
    consumer.assign([TopicPartition(topic, 0, 3)])
    assert consumer.poll(60).value() == b"committed"
    consumer.close()


def test_a_replica_that_lost_its_topic_id_while_running_does_not_lead_with_an_empty_log(
    start_cluster,
):
    cluster = start_cluster(2, dedicated_controller=True)
    topic, first, second = fill(cluster, [1, 2]), cluster.brokers[1], cluster.brokers[2]
    second.stop()
    cluster.await_isr(topic, [1])
    flip(first.segments(topic)[0].parent / "partition.metadata", 25)
    first.stop()
    assert cluster.logged("ERROR", "has lost the topic id")
    cluster.start(first, second)
    cluster.await_isr(topic, [1, 2])
    assert values(cluster, topic) == SENT


def test_a_group_is_served_though_its_coordinators_log_is_damaged(start_cluster):
    cluster = start_cluster(settings={"offsets.topic.num.partitions": 1})
    topic = cluster.create(replicas=3)
    consumer = Consumer(cluster.client(group_id="readers"))
    consumer.commit(offsets=[TopicPartition(topic, 0, 7)], asynchronous=False)
    consumer.close()
    cluster.await_isr(OFFSETS, [1, 2, 3])
    leader = cluster.leader(OFFSETS)
    successor = cluster.brokers[cluster.partition(OFFSETS).replicas[1]]
    intact = successor.log_bytes(OFFSETS)
    flip_value(successor, OFFSETS, b"readers", cached=True)
    leader.stop()
    # librdkafka does not retry a look-up that a change of coordinator interrupts.
    eventually(lambda: cluster.leader(OFFSETS) is not successor, "the successor hands over")
    consumer = Consumer(cluster.client(group_id="readers"))
    assert consumer.committed([TopicPartition(topic, 0)], 60)[0].offset == 7
    consumer.close()
    eventually(lambda: successor.log_bytes(OFFSETS).startswith(intact), "the log is repaired")


def test_a_crash_truncates_nothing_from_a_replica_of_a_log_that_was_once_compacted(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True, settings=CLEANING)
    topic = cluster.create(on=[1], config=COMPACTED | {"flush.messages": 1})
    compact(cluster, topic)
    changes = [
        ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        for name, value in [("cleanup.policy", "delete"), ("segment.bytes", "1000000")]
    ]
    admin, change = cluster.admin(), ConfigResource("topic", topic, incremental_configs=changes)
    admin.incremental_alter_configs([change])[change].result(30)
    move(cluster, topic, [2])
    write(cluster, topic, [b"acknowledged and synced"])
    before = values(cluster, topic)
    cluster.brokers[2].kill()
    cluster.start(cluster.brokers[2])
    assert values(cluster, topic) == before


def test_a_replica_whose_damaged_records_were_compacted_elsewhere_is_copied_again(start_cluster):
    def only_the_first_compacts(cluster):
        cluster.brokers[2].configure({"log.cleaner.enable": "false"})

    cluster = start_cluster(2, True, SCRUBBING | CLEANING, only_the_first_compacts)
    topic, (leader, follower) = (
        cluster.create(on=[1, 2], config=COMPACTED),
        cluster.brokers.values(),
    )
    sent = [{"key": b"odd" if int(value) % 2 else value, "value": value} for value in numbered(200)]
    write(cluster, topic, sent, batch_num_messages=1)
    eventually(lambda: b"00000101" not in leader.log_bytes(topic), "the leader compacts")
    flip_value(follower, topic, b"00000011")
    eventually(lambda: list(follower.data.glob(f"{topic}-0.*-stray")), "its files are set aside")
    eventually(lambda: b"00000199" in follower.log_bytes(topic), "the follower has copied the log")
    move(cluster, topic, [2])
    assert set(values(cluster, topic)) >= set(numbered(200)[::2])
