"""`penstock txn`, and what the other commands make of transactions, with real producers."""

import contextlib
import json
import threading
import time

import pytest
from confluent_kafka import Consumer, KafkaException, TopicPartition

import wire
from clients import numbered, values, write
from cluster import Cluster, eventually
from commands import Commands
from open_transactions import UNVERIFIED, begin, finish, hang, transactional
from proxy import Proxy
from raw_client import fresh_name
from txn_producer import TxnProducer, TxnProducerV2

HOUR = 3600
INIT_PRODUCER_ID = (22).to_bytes(2)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {"num.shards": 2, **UNVERIFIED}
    with Cluster(tmp_path_factory.mktemp("txn"), 3, settings=settings) as cluster:
        yield cluster


@pytest.fixture
def cli(cluster):
    return Commands(cluster)


def listed(cli, name, *flags):
    return [one for one in cli.json("txn", "list", *flags)["transactions"] if one["id"] == name]


def hanging(cli, topic):
    return [one for one in cli.json("txn", "list")["hanging"] if one["topic"] == topic]


def held(partitions):
    return [(one["start_offset"], one["held_back_records"]) for one in partitions]


def committed(cli, topic, *flags):
    return cli.raw("consume", topic, "--committed", *flags).split()


def test_asking_a_cluster_without_transactions_creates_nothing(start_cluster):
    cluster = start_cluster(1, settings=UNVERIFIED)
    cli, topic = Commands(cluster), cluster.create()
    assert cli.raw("txn", "list") == b"No transaction is open.\n"
    assert cli.json("txn", "list", "--all") == {"transactions": [], "hanging": [], "offline": []}
    for command in ["describe"], ["abort", "--yes"]:
        assert "transactional id ghost does not exist" in cli.refusal("txn", *command, "ghost")
    hang(cluster, topic, 4242)
    cli.raw("txn", "abort", "-t", topic, "-p", 0, "--yes")
    assert [one["name"] for one in cli.json("topic", "list", "--all")["topics"]] == [topic]


def test_the_transaction_that_holds_each_partition_back_is_named(cluster, cli):
    topic, first, second = cluster.create(2, 3), fresh_name(), fresh_name()
    write(cluster, topic, [{"value": b"before", "partition": 0}])
    early = transactional(cluster, first, transaction_timeout_ms=90_000)
    late = transactional(cluster, second)
    started = time.time()
    # A transaction's age does not come from its records' timestamps.
    begin(early, topic, [b"a", b"b"], timestamp=1000)
    written = time.time()
    begin(late, topic, [b"c"], partitions=(0, 1))

    least = time.time() - written
    every = cli.json("txn", "list")["transactions"]
    one, other = (it for it in every if it["id"] in (first, second))
    assert (one["id"], one["state"], one["timeout_seconds"]) == (first, "Ongoing", 90)
    for age in one["age_seconds"], one["partitions"][0]["open_seconds"]:
        assert least - 0.01 <= age <= time.time() - started + 0.01
    assert held(one["partitions"]) == [(1, 3)]
    assert held(other["partitions"]) == [(3, None), (0, 1)]
    rows = [row[1:3] + row[-4:] for row in cli.rows("txn", "list") if row[:1] == [topic]]
    assert rows == [
        ["0", "1", "3", str(one["producer_id"]), first, "no"],
        ["1", "0", "1", str(other["producer_id"]), second, "no"],
    ]

    [row] = (row for row in cli.rows("txn", "list") if row[:1] == [first])
    assert row[1:4] == ["Ongoing", str(one["producer_id"]), "0"]

    described = cli.json("txn", "describe", second)
    assert set(described) == {*other, "offline"} and described["coordinator"] in cluster.brokers
    assert held(described["partitions"]) == held(other["partitions"])
    assert "Holds back 1 record in 1 partition".split() in cli.rows("txn", "describe", second)

    finish(cluster, early, first)
    assert held(cli.json("txn", "describe", second)["partitions"]) == [(3, 2), (0, 1)]
    assert listed(cli, first) == []
    every = cli.json("txn", "list", "--all")["transactions"]
    still, done = (it for it in every if it["id"] in (first, second))
    assert (still["id"], done["state"], done["age_seconds"]) == (second, "CompleteCommit", None)
    finish(cluster, late, second)


def test_abort_asks_and_then_fences_the_producer(cluster, cli):
    topic, name = cluster.create(1, 3), fresh_name()
    producer = transactional(cluster, name)
    begin(producer, topic, [b"inside"])
    write(cluster, topic, [b"after"])
    assert "--yes" in cli.refusal("txn", "abort", name)
    status, shown = cli.answering("n", "txn", "abort", name)
    assert status == 1 and topic in shown and "fence" in shown
    assert cli.json("txn", "abort", name, "--dry-run")["dry_run"]
    assert f"Abort the id {name} instead" in cli.refusal("txn", "abort", "-t", topic, "-p", 0, "-y")
    assert committed(cli, topic) == []

    assert held(cli.json("txn", "abort", name, "--yes")["partitions"]) == [(0, 2)]
    assert committed(cli, topic) == [b"after"]
    with pytest.raises(KafkaException) as fenced:
        producer.commit_transaction(30)
    assert fenced.value.args[0].fatal()
    assert "has no open transaction" in cli.refusal("txn", "abort", name, "--yes")


def test_abort_spares_a_transaction_that_began_while_it_asked(cluster, cli):
    topic, name = cluster.create(), fresh_name()
    producer = transactional(cluster, name)
    begin(producer, topic, [b"shown"])
    with cli.on_terminal("txn", "abort", name) as terminal:
        terminal.until("[y/N]")
        finish(cluster, producer, name)
        begin(producer, topic, [b"next"])
        terminal.screen.write(b"y\n")
        assert terminal.finish() == 1 and "another transaction" in terminal.shown
    finish(cluster, producer, name)
    assert committed(cli, topic) == [b"shown", b"next"]


@pytest.mark.parametrize("kind", [TxnProducer, TxnProducerV2])
def test_abort_does_not_claim_a_transaction_that_committed_just_before_the_fence(
    start_cluster, kind
):
    class Overtaking(Proxy):
        def _request(self, frame, awaited):
            if (
                frame.startswith(INIT_PRODUCER_ID)
                and txn.described().transaction_state == "Ongoing"
            ):
                txn.finish(True)
            return super()._request(frame, awaited)

    with contextlib.closing(Overtaking()) as proxy:
        cluster = start_cluster(1, prepare=lambda cluster: proxy.put_before(cluster.brokers[1]))
        cli, txn = Commands(cluster), kind(cluster.brokers[1])
        topic = txn.create()
        txn.write(topic, b"committed")
        assert "may have committed" in cli.refusal("txn", "abort", txn.name, "--yes")
        assert committed(cli, topic.name) == [b"committed"]


def test_abort_fences_a_producer_of_transactions_v2_for_good(single, node):
    cli, txn = Commands(single), TxnProducerV2(node)
    topic = txn.create()
    txn.write(topic, b"aborted")
    cli.json("txn", "abort", txn.name, "--yes")
    assert (txn.end(False), committed(cli, topic.name)) == (wire.PRODUCER_FENCED, [])


def test_hanging_transactions_are_marked_and_aborted_one_by_one(cluster, cli):
    topic, elsewhere, name = cluster.create(1, 3), cluster.create(), fresh_name()
    producer = transactional(cluster, name)
    begin(producer, elsewhere, [b"proper"])
    owner = cli.json("txn", "describe", name)
    hang(cluster, topic, 1 << 40)
    # The producer's coordinator has an open transaction, but not in this partition.
    hang(cluster, topic, owner["producer_id"], owner["producer_epoch"])
    write(cluster, topic, [b"after"])
    found = hanging(cli, topic)
    assert held(found) == [(0, 3), (1, None)] and [one["id"] for one in found] == [None, name]
    assert [row[-1] for row in cli.rows("txn", "list") if row[:1] == [topic]] == ["yes", "yes"]

    abort = "txn", "abort", "--topic", topic, "--partition", 0
    assert "from offsets 0, 1" in cli.refusal(*abort, "--yes")
    assert "only at 0, 1" in cli.refusal(*abort, "--start-offset", 2, "--yes")
    assert "--yes" in cli.refusal(*abort, "--start-offset", 0)
    assert cli.json(*abort, "--start-offset", 0, "--yes")["producer_id"] == 1 << 40
    assert committed(cli, topic) == []
    assert cli.answering("y", *abort)[0] == 0
    assert values(cluster, topic, isolation_level="read_committed") == [b"after"]
    assert "no transaction is open" in cli.refusal(*abort, "--yes")
    finish(cluster, producer, name)
    assert committed(cli, elsewhere) == [b"proper"]


def test_transactions_that_come_and_go_are_never_called_hanging(cluster, cli):
    topic, stop, rounds = cluster.create(3, 3), threading.Event(), []
    producer = transactional(cluster, fresh_name(), linger_ms=0)

    def churn():
        while not stop.is_set():
            begin(producer, topic, [b"v"], partitions=[len(rounds) % 3])
            rounds.append(producer.commit_transaction(30))

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        looks = 0
        while looks < 15 or len(rounds) < 15:
            assert thread.is_alive() and hanging(cli, topic) == []
            looks += 1
    finally:
        stop.set()
        thread.join()


def test_what_is_offline_is_not_guessed_at(start_cluster):
    settings = {"transaction.state.log.replication.factor": 1, "transaction.state.log.min.isr": 1}
    cluster = start_cluster(3, dedicated_controller=True, settings=settings)
    cli, name = Commands(cluster), fresh_name()
    far = cluster.create(on=[3])
    cluster.brokers[3].stop()
    eventually(lambda: cluster.partition(far).leader == -1, "the partition is offline")
    result = cli.run("txn", "list", "--json")
    assert result.returncode == 0 and f"1 offline partition: {far}-0" in result.stderr.decode()
    assert json.loads(result.stdout)["offline"] == [{"topic": far, "partition": 0}]

    producer = transactional(cluster, name)
    coordinator = cli.json("txn", "describe", name)["coordinator"]
    topic = cluster.create(on=[3 - coordinator])
    begin(producer, topic, [b"orphan"])
    cluster.brokers[coordinator].stop()
    eventually(
        lambda: cli.run("cluster", "status").stdout.count(b"__transaction"),
        "the coordinator is gone",
    )
    for command in ["list"], ["abort", "-t", topic, "-p", 0, "--yes"]:
        assert "have no coordinator" in cli.refusal("txn", *command, "--timeout", "200ms")


def test_bad_requests_name_their_fault(cluster, cli):
    topic = cluster.create()
    transactional(cluster, fresh_name())
    for arguments, words in [
        (["describe", "ghost"], "transactional id ghost does not exist"),
        (["describe", ""], "cannot be empty"),
        (["abort"], "required"),
        (["abort", "-t", topic], "--partition"),
        (["abort", "id", "-t", topic, "-p", 0], "cannot be used with"),
        (["abort", "id", "--start-offset", 0], "cannot be used with"),
        (["abort", "-t", topic, "-p", 0, "--start-offset=-1"], "--start-offset"),
        (["abort", "-t", topic, "-p", 1], "has no partition 1"),
        (["abort", "-t", "ghost", "-p", 0], "topic ghost does not exist"),
    ]:
        assert words in cli.refusal("txn", *arguments)


def test_consume_drops_aborted_records_only_when_asked_to(cluster, cli):
    topic, names = cluster.create(), [fresh_name(), fresh_name()]
    one, other = (transactional(cluster, name) for name in names)
    # The transaction spans several fetches, so that some fetches begin inside it.
    bulk = numbered(30, width=100_000)
    begin(one, topic, bulk)
    begin(other, topic, [b"kept"])
    write(cluster, topic, [b"plain"])
    finish(cluster, one, names[0], commits=False)
    begin(one, topic, [b"again"])
    finish(cluster, other, names[1])
    finish(cluster, one, names[0])
    expected = [b"kept", b"plain", b"again"]
    assert committed(cli, topic) == committed(cli, topic, "-o", 15) == expected
    assert values(cluster, topic, isolation_level="read_committed") == expected
    assert cli.raw("consume", topic).split() == bulk + expected

    begin(one, topic, [b"open"])
    write(cluster, topic, [b"behind"])
    assert committed(cli, topic) == expected
    assert committed(cli, topic, "-o", -3) == [b"again"]
    assert committed(cli, topic, "-o", 37) == []
    assert cli.raw("consume", topic, "-o", -2).split() == [b"open", b"behind"]
    with cli.started("consume", topic, "--committed", "-f", "-n", 4) as follower:
        assert [follower.stdout.readline().strip() for _ in expected] == expected
        finish(cluster, one, names[0], commits=False)
        assert (follower.stdout.read(), follower.wait()) == (b"behind\n", 0)


def test_lag_in_seconds_passes_over_markers_and_aborted_records(cluster, cli):
    topic, name = cluster.create(), fresh_name()
    producer = transactional(cluster, name)

    def lag(offset):
        with contextlib.closing(Consumer(cluster.client(group_id=name))) as consumer:
            position = [TopicPartition(topic, 0, offset)]
            eventually(lambda: consumer.commit(offsets=position, asynchronous=False), "a commit")
        group = cli.json("group", "describe", name)
        return group["lag_records"], round(group["lag_seconds"] / HOUR)

    def begin_dated(hours):
        begin(producer, topic, [b"v"], timestamp=int((time.time() - hours * HOUR) * 1000))

    for hours, commits in (9, False), (7, True), (5, False):
        begin_dated(hours)
        finish(cluster, producer, name, commits)
    assert [lag(0), lag(3), lag(5)] == [(6, 7), (3, 0), (1, 0)]
    assert ["Lag", "1", "record"] in cli.rows("group", "describe", name)
    begin_dated(3)
    assert lag(3) == (4, 3)
    finish(cluster, producer, name)
