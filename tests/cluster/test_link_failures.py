"""Cluster links while nodes die on both sides, a source loses records, or is lost whole."""

import shutil

import pytest

import wire
from admin import Admin
from clients import numbered, values, write
from cluster import PROMPT_CLEANUP, eventually
from links import (
    COMPACTED,
    Link,
    cluster_in,
    commit,
    committed,
    consume,
    contents,
    read_from,
    setting,
    table,
    transact,
    transactional,
    update_table,
)
from raw_client import Topic
from steady_load import Load


@pytest.fixture
def link(tmp_path):
    with cluster_in(tmp_path, "source") as source, cluster_in(tmp_path, "target") as target:
        yield Link(source, target)


def test_a_move_with_nodes_killed_on_both_sides_delivers_every_record_once(tmp_path):
    settings = {"default.replication.factor": 3, "min.insync.replicas": 2, "num.shards": 1}
    with (
        cluster_in(tmp_path, "source", 3, settings | PROMPT_CLEANUP) as source,
        cluster_in(tmp_path, "target", 3, settings) as target,
    ):
        link = Link(source, target)
        topic, group = link.topic(replicas=3), link.named("group")
        ledger, producer = link.topic("ledger", replicas=3), transactional(source)
        keyed = link.topic("keyed", replicas=3, config=COMPACTED | {"segment.bytes": 5000})
        latest = update_table(source, keyed, 0)
        eventually(lambda: len(contents(source, keyed)) < 600, "the source has compacted the topic")
        # The broker that the link was told of is down when a later leader here connects.
        link.create(sole=source.brokers[1]).await_copied(topic)
        with Load(source, Topic(topic, None)) as load:
            for round_, side in enumerate([source, target, target, source]):
                load.await_progress()
                latest |= update_table(source, keyed, round_)
                transact(producer, ledger, numbered(2, 2 * round_))
                node = side.leader(topic) if round_ != 2 else side.brokers[1]
                node.kill()
                reached = load.sent
                load.await_progress()
                eventually(
                    lambda: (link.partitions(topic)[0]["copied_offset"] or 0) > reached,  # noqa: B023
                    "the copy goes on",
                )
                side.start(node)
                side.await_isr(topic, [1, 2, 3])
                (producer.abort_transaction if round_ % 2 else producer.commit_transaction)(60)
            before = consume(source, group, topic, 150)
            stored, offset = read_from(source, ledger, 0, 2)
            load.check()
        for node in source.brokers[1], target.leader(topic):
            node.kill()
        target.start(node)
        link.do("promote")
        assert [it["difference"] for it in link.do("verify")["partitions"]] == [None] * 3
        assert contents(target, topic) == contents(source, topic)
        assert table(target, keyed) == {key: value for key, value in latest.items() if value}
        write(target, topic, numbered(10, load.sent))
        after = consume(target, group, topic, load.sent + 10 - len(before))
        assert before + after == numbered(load.sent + 10)
        rest, _ = read_from(target, ledger, offset, 2)
        assert stored + rest == [*numbered(2), *numbered(2, 4)] == values(target, ledger)
        eventually(
            lambda: len({it.log_bytes(topic) for it in target.brokers.values()}) == 1,
            "every replica holds the same bytes",
        )


def test_a_source_that_loses_copied_records_stops_those_partitions(link):
    source, node = link.source, link.source.brokers[1]
    shorter, rewritten, sound = (link.topic(name) for name in ("shorter", "rewritten", "sound"))
    for topic in shorter, rewritten, sound:
        write(source, topic, numbered(5))
    node.stop()
    backup = shutil.copytree(node.data, node.data.with_name("backup"))
    source.start(node)
    for topic in shorter, rewritten:
        write(source, topic, numbered(5, 5))
    link.create()
    for topic in shorter, rewritten, sound:
        link.await_copied(topic)
    link.do("pause")
    node.stop()
    shutil.rmtree(node.data)
    backup.rename(node.data)
    source.start(node)
    for topic in rewritten, rewritten, sound:
        write(source, topic, numbered(5, 100))
    link.do("resume")
    for topic in shorter, rewritten:
        assert "the source has truncated records that were copied" in link.await_stop(topic)
        assert values(link.target, topic) == numbered(10)
    assert len(link.assert_same(sound)) == 10
    assert "the records differ" in link.cli.run("link", "verify", link.name).stdout.decode()
    link.do("resume", "--skip-deleted")
    assert "truncated" in link.await_stop(rewritten)
    assert values(link.target, rewritten) == numbered(10)


def test_a_standby_takes_over_and_the_link_is_reversed_twice(link):
    first, second, topic, group = link.source, link.target, link.topic(), link.named("group")
    write(first, topic, numbered(100, width=1000))
    transact(hanging := transactional(first), topic, [b"open"])
    commit(first, group, topic, 50)
    link.create().await_copied(topic)
    link.await_offsets(group, {(topic, 0): 50})
    link.do("pause")
    hanging.commit_transaction(30)
    write(first, topic, [b"never copied"] * 5)
    commit(first, group, topic, 107)
    commit(first, "unlinked", topic, 107)
    assert Admin(first.brokers[1]).change(topic, {"segment.ms": 5_000_000}) == wire.NONE
    first.brokers[1].kill()
    link.do("resume")
    assert "--force" in link.refusal("promote", "--timeout", "1s")
    [promoted] = link.do("promote", "--force")["partitions"]
    assert (promoted["offset"], promoted["aborted_transactions"]) == (101, 1)
    write(second, topic, [b"second"] * 10)
    commit(second, group, topic, 104)

    first.start(first.brokers[1])
    segment = first.brokers[1].segments(topic)[0]
    inode, back = segment.stat().st_ino, Link(second, first, link.name)
    back.create("--reverse")
    back.await_offsets(group, {(topic, 0): 104})
    assert len(back.assert_same(topic)) == 110 and segment.stat().st_ino == inode
    assert first.logged("truncates offsets 101 to 106")
    assert committed(first, "unlinked") == {(topic, 0): 101}
    assert setting(first, topic, "segment.ms") == setting(second, topic, "segment.ms")

    back.do("promote")
    write(first, topic, [b"first again"])
    link.do("delete")
    link.create("--reverse")
    expected = [*numbered(100, width=1000), *[b"second"] * 10, b"first again"]
    assert [it[2] for it in link.assert_same(topic).values()] == expected
    assert committed(second, group) == {(topic, 0): 104}
