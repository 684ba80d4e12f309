"""A cluster link between two healthy clusters: what it copies, and what an operator can do."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import Consumer
from confluent_kafka.admin import NewPartitions

import access
import wire
from access import SecurityAdmin, acl, credential
from admin import Admin
from batches import CODECS, build, parse
from buckets import TIERED, Directory
from clients import numbered, values, write
from cluster import PROMPT_CLEANUP, eventually
from commands import Commands
from links import (
    COMPACTED,
    Link,
    cluster_in,
    commit,
    committed,
    contents,
    setting,
    transact,
    transactional,
)
from members import Group
from monitoring import Scrape, get_json, with_http
from raw_client import EARLIEST, EARLIEST_LOCAL, Topic
from secured import AUTHORIZER, Security, password_of
from steady_load import Load


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    settings = PROMPT_CLEANUP | {"log.retention.hours": 1000}
    with cluster_in(tmp_path_factory.mktemp("links"), "source", settings=settings) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    with cluster_in(tmp_path_factory.mktemp("links"), "target", settings=with_http()) as cluster:
        yield cluster


@pytest.fixture
def link(source, target):
    link = Link(source, target)
    yield link
    link.cli.run("link", "delete", link.name, "--yes")


def raw(cluster, name):
    admin = Admin(cluster.brokers[1])
    return admin, Topic(name, admin.describe(name).topic_id)


def delete_records(cluster, topic, offset):
    asked = [{"name": topic, "partitions": [{"offset": offset}]}]
    response = Admin(cluster.brokers[1]).request("DeleteRecords", topics=asked, timeout_ms=30_000)
    return response.topics[0].partitions[0].error_code


def test_records_keep_their_partition_offset_timestamp_key_and_headers(link, source, target):
    topic = link.topic(partitions=3)
    appended = link.topic("appended", config={"message.timestamp.type": "LogAppendTime"})
    records = [
        {"key": b"%d" % n, "value": value, "headers": [("n", b"%d" % n), ("none", None)]}
        for n, value in enumerate([*numbered(500), None, b""])
    ]
    write(source, topic, records, batch_num_messages=7)
    write(source, appended, numbered(5))
    link.create()
    assert len(link.assert_same(topic)) == 502 and len(link.assert_same(appended)) == 5
    write(source, topic, records[:10])
    assert len(link.assert_same(topic)) == 512
    assert sum(it["equal_records"] for it in link.do("verify")["partitions"]) == 517
    status = link.status()
    assert (status["state"], status["lag_records"], status["problems"]) == ("active", 0, [])
    assert [link.name, source.bootstrap, "active", "2", "0"] in [
        row[:5] for row in link.cli.rows("link", "list")
    ]
    scrape = Scrape(target.brokers[1])
    assert scrape("link_copied_bytes_total") >= len(source.brokers[1].log_bytes(topic))


def test_batches_are_not_recompressed(link, source, target):
    admin, topic = raw(source, link.topic())
    for codec in CODECS:
        admin.append(topic, build(numbered(20), codec))
    assert admin.change(topic.name, {"compression.type": "gzip"}) == wire.NONE
    link.create().await_copied(topic.name)
    stored = [parse(it.brokers[1].log_bytes(topic.name)) for it in (source, target)]
    assert len(stored[0]) == len(CODECS)
    assert [it.raw[16:] for it in stored[0]] == [it.raw[16:] for it in stored[1]]


def test_gaps_and_the_log_start_carry_over_and_outlast_a_restart(link, source, target):
    compacted, trimmed = link.topic("compacted", config=COMPACTED), link.topic("trimmed")
    keyed = [{"key": b"%d" % (n % 5 or n), "value": b"%0100d" % n} for n in range(200)]
    write(source, compacted, keyed, batch_num_messages=2)
    eventually(lambda: len(contents(source, compacted)) < 60, "the source is compacted")
    Admin(source.brokers[1]).change(compacted, {"min.compaction.lag.ms": 3_600_000})
    write(source, trimmed, numbered(100), batch_num_messages=10)
    assert delete_records(source, trimmed, 35) == wire.NONE
    link.create()
    assert min(link.assert_same(trimmed)) == (0, 35)
    kept = link.assert_same(compacted)
    assert delete_records(source, trimmed, 60) == wire.NONE
    admin, topic = raw(target, trimmed)
    eventually(lambda: admin.offset_at(topic, EARLIEST).offset == 60, "the start follows")
    target.brokers[1].kill()
    target.start(target.brokers[1])
    write(source, trimmed, numbered(5, 100))
    assert link.assert_same(compacted) == kept and len(link.assert_same(trimmed)) == 45
    assert [it["difference"] for it in link.do("verify")["partitions"]] == [None, None]


def test_transactions_carry_over_and_a_promotion_aborts_the_open_ones(link, source, target):
    topic, producer, slow = link.topic(), transactional(source), transactional(source)
    transact(producer, topic, [b"committed"], True)
    transact(producer, topic, [b"aborted"], False)
    transact(slow, topic, [b"slow"])
    transact(producer, topic, [b"behind"], True)
    eventually(lambda: len(contents(source, topic, "read_uncommitted")) == 4, "all is written")
    link.create().await_copied(topic)
    assert values(target, topic) == [b"committed"]
    slow.commit_transaction(30)
    eventually(lambda: values(target, topic) == [b"committed", b"slow", b"behind"], "it commits")
    transact(slow, topic, [b"open"])
    link.assert_same(topic)
    [promoted] = link.do("promote")["partitions"]
    assert (promoted["offset"], promoted["aborted_transactions"]) == (9, 1)
    # Both clusters count their producer ids up from 0.
    for _ in range(3):
        transact(transactional(target), topic, [b"own"], True)
    expected = [b"committed", b"slow", b"behind"] + [b"own"] * 3
    eventually(lambda: values(target, topic) == expected, "the new records are stable")
    transact(producer, topic, [b"never copied"], True)
    assert link.do("verify")["partitions"][0]["difference"] is None


def test_new_topics_partitions_settings_and_offsets_follow(link, source, target):
    unrelated, group = source.create(), link.named("group")
    link.create()
    topic = link.topic(config={"segment.ms": 5_000_000, "max.message.bytes": 5000})
    write(source, topic, numbered(10))
    commit(source, group, topic, 4)
    commit(source, group, unrelated, 1)
    commit(source, "unrelated", topic, 2)
    link.await_offsets(group, {(topic, 0): 4})
    assert setting(target, topic, "segment.ms") == "5000000"
    assert setting(target, topic, "retention.ms") == str(1000 * 3_600_000)
    admin = source.admin()
    admin.create_partitions([NewPartitions(topic, 3)])[topic].result(30)
    changes = {"segment.ms": None, "retention.bytes": 1 << 30, "preallocate": "true"}
    assert Admin(source.brokers[1]).change(topic, changes) == wire.NONE
    source.leader(topic, 2)
    write(source, topic, [{"value": b"new", "partition": 2}])
    commit(source, group, topic, 2)
    commit(source, group, topic, 1000, partition=2)
    link.await_offsets(group, {(topic, 0): 2, (topic, 2): 1})
    assert len(link.assert_same(topic)) == 11
    assert setting(target, topic, "retention.bytes") == str(1 << 30)
    assert setting(target, topic, "segment.ms") == setting(source, topic, "segment.ms")
    link.await_remark("notices", topic, "preallocate")
    [[fetched]] = (
        it.partitions for it in Group(target.brokers[1], group).fetch({topic: [0]}).topics
    )
    assert fetched.metadata.startswith("a note") and fetched.committed_leader_epoch == -1
    assert committed(target, "unrelated") == {}
    commit(target, group, topic, 3)
    commit(source, group, topic, 5)
    link.await_offsets(group, {(topic, 0): 5, (topic, 2): 1})
    commit(source, group, topic, 1)
    commit(source, group, topic, 0, partition=2)
    link.await_offsets(group, {(topic, 0): 5, (topic, 2): 0})
    assert unrelated not in target.admin().list_topics(timeout=10).topics


def test_a_linked_topic_refuses_writes_and_says_why(link, source, target):
    name = link.topic()
    write(source, name, numbered(3))
    link.create().await_copied(name)
    admin, topic = raw(target, name)
    refused = admin.try_append(topic, wire.batch([b"x"]))
    assert refused.error_code == wire.POLICY_VIOLATION
    assert f"penstock link promote {link.name}" in refused.error_message
    assert "read-only" in link.cli.refusal("produce", name, feed=b"x\n")
    assert delete_records(target, name, 2) == wire.POLICY_VIOLATION
    more = [{"name": name, "count": 2, "assignments": None}]
    [grown] = admin.request("CreatePartitions", topics=more, timeout_ms=30_000).results
    assert grown.error_code == wire.POLICY_VIOLATION
    assert len(link.assert_same(name)) == 3


def test_a_local_topic_of_the_same_name_is_left_alone(link, source, target):
    topic, other, group = link.topic(), link.topic("other"), link.named("group")
    write(source, topic, numbered(5))
    write(target, target.create(name=topic), [b"local"])
    commit(source, group, topic, 5)
    commit(source, group, other, 0)
    link.create("--reverse").await_remark("notices", topic, "has a topic of that name")
    link.await_offsets(group, {(other, 0): 0})
    write(target, topic, [b"still writable"])
    assert values(target, topic) == [b"local", b"still writable"]
    assert f"does not copy topic {topic}" in link.refusal("promote", topic)


def test_a_promotion_waits_for_a_topic_that_the_link_has_yet_to_find(link, source, target):
    link.create()
    topic = link.topic()
    write(source, topic, numbered(5))
    link.do("promote", topic)
    write(target, topic, [b"own"])
    assert values(target, topic) == [*numbered(5), b"own"]
    assert "does not copy topic misspelt" in link.refusal("promote", topic, "misspelt")


def test_a_link_is_throttled_paused_resumed_and_deleted(link, source, target):
    topic = link.topic()
    write(source, topic, numbered(200, width=10_000), batch_num_messages=1)
    link.create("--throttle", "10kB/s")
    eventually(lambda: link.partitions(topic)[0]["copied_offset"], "the copy begins")
    [partition], node = link.partitions(topic), target.brokers[1]
    assert partition["lag_records"] > 100 and partition["lag_seconds"] > 0
    eventually(lambda: Scrape(node)("link_lag_records", topic=topic) > 100, "the metrics have it")
    assert link.name in [it["name"] for it in get_json(node, "/api/links")["links"]]
    link.do("pause")
    link.do("alter", "--no-throttle")
    assert "the link is paused" in link.refusal("promote")
    # A second link's copy shows that the first has had time.
    witness = Link(source, target)
    write(source, witness.topic(), numbered(200, width=10_000))
    witness.create().await_copied(witness.named("topic"))
    witness.do("delete", "--yes")
    assert link.status()["state"] == "paused" and link.partitions(topic)[0]["copied_offset"] < 100
    link.do("resume")
    link.assert_same(topic)
    assert "--yes" in link.refusal("delete")
    link.do("delete", "--yes")
    assert f"there is no link {link.name}" in link.refusal("status")
    write(target, topic, [b"own"])
    assert len(values(target, topic)) == 201
    link.create().await_remark("notices", topic, "has a topic of that name")
    assert "copies no topic" in link.refusal("promote")


def test_a_promotion_is_refused_until_the_source_is_quiet(link, source, target):
    busy, quiet, group = link.topic("busy"), link.topic("quiet"), link.named("group")
    write(source, quiet, numbered(3))
    link.create().await_copied(quiet)
    with Load(source, Topic(busy, None)) as load:
        load.await_progress()
        assert "still being written to" in link.refusal("promote")
        assert link.do("promote", quiet)["promoted"] == [quiet]
        write(target, quiet, [b"own"])
        load.check()
    commit(source, group, busy, load.sent)
    assert link.do("promote")["promoted"] == [busy, quiet]
    assert committed(target, group) == {(busy, 0): load.sent}
    write(target, busy, numbered(1, load.sent))
    assert values(target, busy) == numbered(load.sent + 1)
    assert values(target, quiet) == [*numbered(3), b"own"]
    assert link.status()["state"] == "promoted"
    assert [it["difference"] for it in link.do("verify")["partitions"]] == [None, None]


def test_a_promotion_is_refused_while_a_group_commits_on_the_source(link, source, target):
    topic, group, stop = link.topic(), Group(source.brokers[1], link.named("g")), threading.Event()
    write(source, topic, [b""] * 20_000)
    commit(source, group.name, topic, 0)
    link.create().await_offsets(group.name, {(topic, 0): 0})

    def keep_committing():
        for offset in range(1, 20_000):
            if stop.wait(0.005):
                return
            assert group.commit(topic, offset) == wire.NONE

    with ThreadPoolExecutor() as pool:
        committing = pool.submit(keep_committing)
        try:
            refusal = link.refusal("promote", "--timeout", "4s")
        finally:
            stop.set()
    committing.result()
    assert "offsets" in refusal
    link.do("promote")
    assert committed(target, group.name) == committed(source, group.name)


def test_a_group_that_has_moved_keeps_its_own_offsets(link, source, target):
    topic, group = link.topic(), link.named("group")
    write(source, topic, numbered(20))
    commit(source, group, topic, 5)
    link.create().await_offsets(group, {(topic, 0): 5})
    consumer = Consumer(target.client(group_id=group, enable_auto_commit=False))
    consumer.subscribe([topic])
    assert eventually(lambda: consumer.poll(0.5) is not None, "the group reads here")
    commit(source, group, topic, 15)
    link.await_remark("notices", group, "has members here")
    assert committed(target, group) == {(topic, 0): 5}
    consumer.close()


def test_records_deleted_before_they_were_copied_stop_the_partition(link, source, target):
    topic, other = link.topic(), link.topic("other")
    write(source, topic, numbered(10))
    link.create().await_copied(topic)
    link.do("pause")
    write(source, topic, numbered(10, 10), batch_num_messages=1)
    assert delete_records(source, topic, 15) == wire.NONE
    link.do("resume")
    assert "deleted offsets 10 to 14 before they were copied" in link.await_stop(topic)
    assert "--skip-deleted" in link.cli.run("link", "status", link.name).stdout.decode()
    assert "deleted offsets 10 to 14" in link.refusal("promote")
    assert "deleted offsets 10 to 14" in link.cli.run("cluster", "status").stdout.decode()
    node = target.brokers[1]
    eventually(lambda: Scrape(node)("link_stuck_partitions", topic=topic) == 1, "it is a metric")
    write(source, other, numbered(3))
    link.assert_same(other)
    assert values(target, topic) == numbered(10)
    link.do("resume", "--skip-deleted")
    assert min(link.assert_same(topic)) == (0, 15)


def test_a_topic_that_is_created_again_stops_its_copy(link, source, target):
    topic = link.topic()
    write(source, topic, numbered(10))
    link.create().await_copied(topic)
    assert Admin(source.brokers[1]).delete(topic).error_code == wire.NONE
    link.await_remark("problems", topic, "the source no longer has it", "--force")
    write(source, link.topic(), numbered(20, 100))
    assert "deleted the topic and created it again" in link.await_stop(topic)
    assert values(target, topic) == numbered(10)
    assert Admin(target.brokers[1]).delete(topic).error_code == wire.NONE
    assert len(link.assert_same(topic)) == 20


def test_bad_requests_name_their_cause(link, source, target, tmp_path):
    def refusal(*flags, name="bad"):
        return link.cli.refusal("link", "create", name, *flags)

    here, config = ("--from", source.bootstrap), tmp_path / "client.properties"
    assert "this cluster's own id" in refusal("--from", target.bootstrap)
    assert "for topics" in refusal(*here, "--topics", "(")
    assert "authorizer.class.name" in refusal(*here, "--acls")
    assert "A link's name" in refusal(*here, name="a/b")
    assert str(config) in refusal(*here, "--from-config", config)
    config.write_text("security.protocol=SASL_PLAINTEXT\nsasl.mechanism=GSSAPI\n")
    assert "GSSAPI" in refusal(*here, "--from-config", config)
    link.create().await_remark("notices", "matches no topic")
    assert "copies no topic" in link.refusal("verify")
    assert "already exists" in refusal(*here, name=link.name)
    assert "no link absent" in link.cli.refusal("link", "pause", "absent")


def test_a_secured_source_needs_only_read_and_describe_rights(tmp_path):
    (tmp_path / "source").mkdir()
    security = Security(tmp_path / "source")
    open_to_all = {"authorizer.class.name": AUTHORIZER, "super.users": "User:ANONYMOUS"}
    with (
        cluster_in(tmp_path, "source", security=security) as source,
        cluster_in(
            tmp_path, "target", settings=open_to_all | with_http(http_console_enable="true")
        ) as target,
    ):
        link, operator = Link(source, target), SecurityAdmin(source.brokers[1])
        topic, group, node = link.topic(), link.named("group"), target.brokers[1]
        write(source, topic, numbered(10))
        commit(source, group, topic, 7)
        wrong = security.command_config("alice", "wrong")
        assert "uthentication" in link.cli.refusal(*link.creation("--from-config", wrong))
        operator.grant(
            acl("alice", access.DESCRIBE, access.TOPIC, "*"),
            acl("alice", access.DESCRIBE_CONFIGS, access.TOPIC, "*"),
            acl("alice", access.DESCRIBE, access.GROUP, "*"),
            acl("alice", access.DESCRIBE, *access.THE_CLUSTER),
            acl("bob", access.WRITE, access.TOPIC, topic),
            acl("bob", access.WRITE, access.TOPIC, "unrelated"),
        )
        link.create("--from-config", security.command_config("alice"), "--acls")
        eventually(lambda: "ACLs do not allow" in str(link.partitions(topic)), "the cause is named")
        operator.grant(acl("alice", access.READ, access.TOPIC, "*"))
        # The link has its own copy of the trust store.
        trusted = security.authority.path.read_bytes()
        security.authority.path.unlink()
        node.stop()
        target.start(node)
        link.await_offsets(group, {(topic, 0): 7})
        security.authority.path.write_bytes(trusted)
        assert contents(target, topic) == contents(source, topic)
        assert SecurityAdmin(node).acls("bob") == {(topic, access.WRITE)}
        operator.revoke("bob")
        eventually(lambda: not SecurityAdmin(node).acls("bob"), "the ACL is removed here too")
        shown = [link.status(), link.cli.raw("link", "list"), get_json(node, "/api/links")]
        shown += [node.log(), Scrape(node).text, Commands(target).raw("cluster", "status")]
        assert password_of("alice") not in str(shown)
        assert (node.data / "metadata").stat().st_mode & 0o007 == 0

        assert operator.alter_users(credential("alice", "rotated")) == [wire.NONE]
        node.stop()
        target.start(node)
        write(source, topic, numbered(5, 10))
        eventually(lambda: "uthentication" in str(link.status()), "the old password is refused")
        rotated = security.command_config("alice", "rotated")
        link.do("alter", "--from", source.bootstrap, "--from-config", rotated)
        eventually(lambda: len(contents(target, topic)) == 15, "the copy goes on")


def test_link_commands_need_rights_on_the_cluster(source, tmp_path):
    (tmp_path / "target").mkdir()
    security = Security(tmp_path / "target")
    with cluster_in(tmp_path, "target", security=security) as target:
        link, operator = Link(source, target), SecurityAdmin(target.brokers[1])
        admin = "--command-config", security.command_config()
        alice = "--command-config", security.command_config("alice")
        link.create(*admin)
        assert "lacks Describe on Cluster" in link.refusal("status", *alice)
        operator.grant(acl("alice", access.DESCRIBE, *access.THE_CLUSTER))
        assert link.do("status", *alice)["state"] == "active"
        for verb in ["pause"], ["alter", "--no-throttle"], ["delete", "--yes"]:
            assert "lacks Alter on Cluster" in link.refusal(*verb, *alice)
        another = Link(source, target).creation(*alice)
        assert "lacks Alter on Cluster" in link.cli.refusal(*another)
        operator.grant(acl("alice", access.ALTER, *access.THE_CLUSTER))
        link.do("pause", *alice)
        assert link.do("status", *alice)["state"] == "paused"


def test_records_are_copied_from_a_bucket_to_a_bucket(tmp_path):
    settings = Directory(tmp_path / "bucket").settings()
    with (
        cluster_in(tmp_path, "source", settings=settings) as source,
        cluster_in(tmp_path, "target", settings=settings) as target,
    ):
        link = Link(source, target)
        name = link.topic(config=TIERED)

        def await_eviction(cluster):
            admin, topic = raw(cluster, name)
            eventually(lambda: admin.offset_at(topic, EARLIEST_LOCAL).offset > 250, "it is evicted")

        write(source, name, numbered(300, width=1000), batch_num_messages=5)
        await_eviction(source)
        link.create().await_copied(name)
        await_eviction(target)
        [verified] = link.do("verify")["partitions"]
        assert (verified["equal_records"], verified["difference"]) == (300, None)
