"""`penstock bench` as applications run: in consumer groups and in transactions."""

import json

import pytest
from confluent_kafka import Consumer, TopicPartition

from benchmark import BRIEF, damage, errors, notes
from cluster import eventually
from raw_client import RawClient
from txn_producer import update_features

PROTOCOLS = ["classic", "consumer"]
LONG = "--rate 500 --warmup 0 --duration 1h --json"


def groups_of(cluster):
    admin = cluster.admin()
    return [group.group_id for group in admin.list_consumer_groups().result(30).valid]


def interrupted(bench, process):
    process.terminate()
    return json.loads(bench.finish(process, 1))


@pytest.mark.parametrize("kind", PROTOCOLS)
def test_consumers_share_a_real_group_and_commit(bench, single, kind):
    flags = f"--group-protocol {kind} --consumers 3 --commit-interval 50ms"
    process = bench.measuring(f"-b {single.bootstrap} {flags} {LONG}")
    [name], admin = groups_of(single), single.admin()
    group = admin.describe_consumer_groups([name])[name].result(30)
    shares = [
        [it.partition for it in member.assignment.topic_partitions] for member in group.members
    ]
    assert group.type.name.lower() == kind and sorted(map(len, shares)) == [2, 3, 3]
    assert sorted(partition for share in shares for partition in share) == list(range(8))
    outsider = Consumer({"bootstrap.servers": single.bootstrap, "group.id": name})
    first = [TopicPartition(name.removesuffix("-group-0"), 0)]
    eventually(lambda: outsider.committed(first, 30)[0].offset > 0, "an offset is committed")
    outsider.close()
    result = interrupted(bench, process)
    assert result["offset_commits"] >= 3 and damage(result) == [0, 0, 0]
    assert groups_of(single) == [] and "topics_left" not in notes(result)


@pytest.mark.parametrize("kind", [*PROTOCOLS, "share"])
def test_each_subscription_is_a_group_that_reads_everything(bench, single, kind):
    flags = f"--group-protocol {kind} --topics 2 --subscriptions 2 --consumers 2"
    result = bench.json(f"-b {single.bootstrap} {flags} {BRIEF}")
    assert result["end_to_end_latency_ms"]["samples"] == 1000 and damage(result) == [0, 0, 0]
    assert result["settings"]["commit_interval_ms"] == (None if kind == "share" else 5000)
    assert result["transactions"] is None


def test_a_share_group_has_more_consumers_than_partitions_and_loses_no_record(bench, start_cluster):
    cluster = start_cluster(settings={"num.shards": 1})
    flags = f"-b {cluster.bootstrap} --group-protocol share --partitions 3 --consumers 8"
    assert "no --commit-interval" in bench.refusal(f"{flags} --commit-interval 1s")
    process = bench.measuring(f"{flags} --rate 1000 --warmup 0 --duration 3 --json")
    cluster.brokers[1].kill()
    result = json.loads(bench.finish(process))
    assert "Disconnected" in errors(result) and damage(result) == [0, 0, 0]
    assert result["end_to_end_latency_ms"]["samples"] == result["acknowledged"] > 0


def test_consumers_see_a_record_only_once_its_transaction_commits(bench, single):
    flags = "--rate 1000 --warmup 0 --duration 1 --producers 2 --transaction-interval 400ms"
    result = bench.json(f"-b {single.bootstrap} {flags}")
    assert result["acknowledged"] == result["end_to_end_latency_ms"]["samples"] == 1000
    assert result["transactions"] >= 2 and damage(result) == [0, 0, 0]
    assert result["end_to_end_latency_ms"]["max"] >= 390


@pytest.mark.parametrize("level", [1, 2])
def test_transactions_use_the_protocol_that_the_cluster_names(bench, start_cluster, level):
    cluster = start_cluster(1)
    client = RawClient(cluster.brokers[1])
    assert not update_features(client, {"transaction.version": level}, upgrade_type=2)
    flags = "--rate 1000 --warmup 0 --duration 0.3 --producers 1 --transaction-interval 50ms"
    result = bench.json(f"-b {cluster.bootstrap} {flags}")
    ids = [it.transactional_id for it in client.request("ListTransactions").transaction_states]
    [state] = client.request("DescribeTransactions", transactional_ids=ids).transaction_states
    assert result["transactions"] > 0 and damage(result) == [0, 0, 0]
    assert state.producer_epoch == (result["transactions"] if level == 2 else 0)


@pytest.mark.parametrize("kind", PROTOCOLS)
def test_the_check_holds_while_coordinators_and_leaders_die(bench, start_cluster, kind):
    cluster = start_cluster(settings={"num.shards": 1})
    flags = f"--group-protocol {kind} --commit-interval 20ms --transaction-interval 50ms"
    flags += " --producers 6 --subscriptions 6 --consumers 2 --rate 1000 --warmup 0 --duration 3"
    process = bench.measuring(f"-b {cluster.bootstrap} {flags} --json")
    cluster.brokers[1].kill()
    result = json.loads(bench.finish(process))
    assert "Disconnected" in errors(result) and damage(result) == [0, 0, 0]
    assert result["end_to_end_latency_ms"]["samples"] == 6 * result["acknowledged"] > 0


def test_records_of_open_transactions_are_not_taken_for_consumer_lag(bench, single):
    flags = f"-b {single.bootstrap} --rate 1000 --warmup 0 --transaction-interval 10s"
    assert "consumers_behind" not in notes(bench.json(f"{flags} --duration 0.5"))
    flags = flags.replace("10s", "300ms") + " --producers 2 --backlog 1MiB --duration 2"
    backlog = bench.json(flags)["backlog"]
    assert backlog["drained_under_load"] and backlog["drain_seconds"] < 1.5
