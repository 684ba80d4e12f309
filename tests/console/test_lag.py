"""The command, the console and the metrics count the same lag: what a group has yet to read."""

import contextlib

import pytest
from confluent_kafka import Consumer, TopicPartition

from clients import write
from cluster import Cluster, eventually
from commands import Commands
from monitoring import Scrape, get_json, with_http
from raw_client import RawClient, Topic, fresh_name
from share_members import ACCEPT, REJECT, ShareGroup, ShareMember


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("lag"), settings=with_http()) as cluster:
        yield cluster


def filled(cluster):
    topic = cluster.create(partitions=2)
    write(cluster, topic, [{"value": b"v", "partition": n % 2} for n in range(100)])
    return topic


def consumer(cluster, group, **settings):
    settings |= {"group_id": group, "enable_auto_commit": False}
    return contextlib.closing(Consumer(cluster.client(**settings)))


def commit(cluster, group, topic, *offsets):
    positions = [TopicPartition(topic, *position) for position in enumerate(offsets)]
    with consumer(cluster, group) as committer:
        eventually(lambda: committer.commit(offsets=positions, asynchronous=False), "a commit")


def check(cluster, group, lags):
    node, described = cluster.brokers[1], Commands(cluster).json("group", "describe", group)
    assert [partition["lag_records"] for partition in described["partitions"]] == lags
    assert described["lag_records"] == sum(lags)

    def shown():
        [listed] = get_json(node, f"/api/groups?name={group}")["groups"] or [{"partitions": []}]
        return [partition["lag_records"] for partition in listed["partitions"]]

    eventually(lambda: shown() == lags, f"the console shows {lags}")
    assert Scrape(node)("group_lag_records", group=group) == sum(lags)


def test_a_partition_without_a_commit_counts_from_its_first_record(cluster):
    group = fresh_name()
    commit(cluster, group, filled(cluster), 45)
    check(cluster, group, [5, 50])


@pytest.mark.parametrize("protocol_name", ["classic", "consumer"])
def test_a_group_that_has_never_committed_is_behind_by_all_that_it_is_assigned(
    cluster, protocol_name
):
    group, topic = fresh_name(), filled(cluster)
    with consumer(cluster, group, group_protocol=protocol_name) as member:
        member.subscribe([topic])
        eventually(lambda: [member.poll(0.1)] and member.assignment(), "an assignment")
        check(cluster, group, [50, 50])


def test_deleted_records_do_not_count(cluster):
    group, topic, admin = fresh_name(), filled(cluster), cluster.admin()
    commit(cluster, group, topic, 10, 40)
    for deletion in admin.delete_records([TopicPartition(topic, p, 30) for p in (0, 1)]).values():
        deletion.result(30)
    check(cluster, group, [20, 10])


def test_a_share_group_is_behind_by_the_records_that_it_has_not_finished(cluster, visit):
    node, name = cluster.brokers[1], filled(cluster)
    group = ShareGroup(node).configure(auto_offset_reset="earliest")
    member = ShareMember(group, Topic(name, RawClient(node).describe(name).topic_id)).join()
    assert member.take() == [(0, 49, 1)]
    assert member.acknowledge((0, 4, ACCEPT), (20, 29, REJECT)) == 0
    check(cluster, group.name, [35, 50])
    scrape = Scrape(node)
    assert scrape("share_acquired_records_total") == 50
    assert scrape("share_acknowledged_records_total", type="reject") == 10
    page = visit(node, f"group?name={group.name}")
    page.get_by_text("records that it has yet to finish").wait_for()
    page.get_by_text(member.id).first.wait_for()
