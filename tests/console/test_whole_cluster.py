"""Headless Chromium watches three nodes from one of them, while they work and while they fail."""

import contextlib
import json
import re
import signal

import pytest
from confluent_kafka import Consumer
from playwright.sync_api import expect

import wire
from batches import now_ms
from clients import write
from cluster import Cluster, eventually
from commands import Commands
from console import HOSTILE, HOSTILE_SHOWN, card, cells, figure, press, tab
from members import at_coordinator
from monitoring import Scrape, get, get_json, give_each_http, with_http

HOUR_MS = 3_600_000
BUSY = re.compile(r"^[\d.]+ [KM]iB/s$")


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    """Only node 1 serves HTTP."""
    cluster = Cluster(tmp_path_factory.mktemp("trio"), 3, settings={"num.shards": 1})
    cluster.brokers[1].configure(with_http())
    with cluster:
        yield cluster


def states(page):
    return card(page, "Brokers").locator("tbody .badge")


def test_the_traffic_of_every_broker_is_there_when_the_page_opens(visit, trio):
    topic, node = trio.create(on=[3, 2]), trio.brokers[1]
    write(trio, topic, [b"x" * 100_000] * 20)

    def produced():
        points = get_json(node, "/api/history?minutes=1")["points"]
        each = zip(*(point["brokers"] for point in points), strict=True)
        return [any(it and it["produced"] > 100_000 for it in rates) for rates in each]

    eventually(lambda: produced() == [False, False, True], "node 1 has broker 3's history")
    page = visit(node)
    expect(states(page)).to_have_text(["Up"] * 3)
    expect(card(page, "Shards").locator("tbody tr")).to_have_count(3)
    for other in trio.brokers.values():
        expect(card(page, "Disk space")).to_contain_text(str(other.data))
    expect(card(page, "Page cache")).to_contain_text("leader on 3")
    press(page, "Side by side")
    expect(card(page, "Produced").locator(".readout .muted")).to_have_text(
        ["Broker 1", "Broker 2", "Broker 3"]
    )
    expect(card(page, "Produced").locator(".scale span").first).to_have_text(BUSY)
    press(page, "1 hour")
    expect(card(page, "Produced")).to_contain_text("1 h ago")
    page.get_by_role("link", name="Broker 2").click()
    expect(card(page, "Shards").locator("tbody tr")).to_have_count(1)
    tab(page, "Cache")
    expect(card(page, "Brokers").locator("tbody tr")).to_have_count(3)
    expect(figure(page, "A consumer may lag by")).not_to_have_text("\u2013")


def test_topics_have_the_figures_that_the_command_prints(visit, trio):
    topic, node = trio.create(6, 3), trio.brokers[1]
    write(trio, topic, [{"value": b"x" * 1000, "partition": n % 5} for n in range(500)])
    described = Commands(trio).json("topic", "describe", topic)
    keys = "partition", "leader", "replicas", "isr", "start_offset", "end_offset", "size_bytes"
    shown = get_json(node, f"/api/topic?name={topic}")["partitions"]
    assert [{key: it[key] for key in keys} for it in shown] == described["partitions"]
    keys = "name", "size_bytes", "partition_count", "replication_factor", "offline_count"
    [listed] = (it for it in get_json(node, "/api/topics")["topics"] if it["name"] == topic)
    assert [listed[key] for key in keys] == [described[key] for key in keys]
    page = visit(node, f"topic?name={topic}")
    expect(figure(page, "Size")).to_have_text(f"{described['size_bytes'] / 1024:.0f} KiB")


def test_latency_agrees_with_the_benchmark(start_cluster, bench):
    # Followers that wait for more bytes put nearly all of a produce's time inside the leader.
    slow = {"replica.fetch.min.bytes": 1 << 19, "replica.fetch.wait.max.ms": 700}
    cluster = start_cluster(2, settings=slow, prepare=give_each_http)
    flags = "--rate 3 --linger 0 --warmup 0 --duration 3 --partitions 1"
    measured_ms = bench.json(f"-b {cluster.bootstrap} {flags}")["produce_latency_ms"]["max"]
    assert measured_ms > 350

    def agrees():
        points = get_json(cluster.brokers[1], "/api/history?minutes=60")["points"]
        shown_us = [it["total"]["produce"]["p99"] or 0 for it in points if it["total"]]
        return max(shown_us, default=0) / 1000 == pytest.approx(measured_ms, rel=0.4)

    eventually(agrees, f"the console's p99 is near {measured_ms} ms")


@pytest.mark.parametrize("kind", ["classic", "consumer"])
def test_a_group_shows_its_members_its_lag_in_time_and_its_last_rebalance(visit, trio, kind):
    topic, node, name = trio.create(4, 3), trio.brokers[1], f"readers-{kind}"
    old = now_ms() - 2 * HOUR_MS
    write(trio, topic, [{"value": b"v", "partition": n % 4, "timestamp": old} for n in range(8)])
    settings = {"group_id": name, "group_protocol": kind, "client_id": HOSTILE}
    with contextlib.closing(Consumer(trio.client(enable_auto_commit=False, **settings))) as member:
        member.subscribe([topic])
        eventually(lambda: [member.poll(0.1)] and member.assignment(), "an assignment")
        described = Commands(trio).json("group", "describe", name)
        page = visit(node, f"group?name={name}")
        [joined] = described["members"]
        expect(card(page, "Members").locator("td")).to_have_text(
            [HOSTILE_SHOWN + joined["host"], re.compile("."), f"{topic} 0\u20133"]
        )
        expect(figure(page, "Lag")).to_have_text(str(described["lag_records"]))
        expect(figure(page, "Lag in time")).to_have_text("2 h")
        expect(card(page, "Rebalances")).to_contain_text(described["last_rebalance"][-12:])
        [shown] = get_json(node, f"/api/groups?name={name}")["groups"]
        assert shown["lag_seconds"] == pytest.approx(described["lag_seconds"], rel=0.02)


def test_lag_in_seconds_is_a_metric_and_a_stalled_group_is_seen_to_grow(visit, start_cluster):
    cluster = start_cluster(1, prepare=give_each_http)
    topic, node, old = cluster.create(), cluster.brokers[1], now_ms() - HOUR_MS
    write(cluster, topic, [{"value": b"v", "timestamp": at} for at in (old - HOUR_MS, old)])
    assert at_coordinator(cluster, "stalled").commit(topic, 1) == wire.NONE
    seconds = eventually(lambda: Scrape(node)("group_lag_seconds", group="stalled"), "a sample")
    assert seconds == pytest.approx(3600, rel=0.05)
    page = visit(node, "groups")

    def grows():
        write(cluster, topic, [b"v"])
        return "Growing" in page.inner_text("main")

    eventually(grows, "the trend shows", 90)


def test_two_stopped_nodes_show_as_no_quorum_and_two_brokers_down(visit, start_cluster):
    cluster = start_cluster(prepare=give_each_http)
    topic = cluster.create(3, 3)
    page = visit(cluster.brokers[1])
    expect(card(page, "Cluster").locator(".verdict")).to_have_text("Healthy")
    cluster.brokers[2].kill()
    cluster.brokers[3].process.send_signal(signal.SIGSTOP)
    expect(card(page, "Cluster").locator(".verdict")).to_have_text("No quorum")
    expect(states(page)).to_have_text(["Up", "Down", "Down"])
    expect(page.locator(".problems")).to_contain_text("Brokers 2, 3 are down")
    expect(cells(card(page, "Brokers"), "Down").nth(1)).to_contain_text(re.compile(r"\d s old"))
    expect(card(page, "Throughput")).to_contain_text("without brokers 2, 3")
    tab(page, "Topics")
    expect(page.get_by_role("alert")).to_contain_text("No quorum")
    expect(cells(page, topic)).to_have_text([topic, "Unknown", "3", "3", *"\u2013" * 3])
    cluster.brokers[3].process.send_signal(signal.SIGCONT)
    cluster.start(cluster.brokers[2])
    expect(cells(page, topic).nth(1)).to_have_text("Healthy")
    expect(page.get_by_role("alert")).to_be_empty()


def test_a_group_whose_coordinator_is_stopped_is_not_called_deleted(visit, start_cluster):
    settings = {"offsets.topic.replication.factor": 1, "offsets.topic.num.partitions": 1}
    cluster = start_cluster(settings=settings, prepare=give_each_http)
    topic = cluster.create(1, 3)
    write(cluster, topic, [b"v"] * 7)
    assert at_coordinator(cluster, "billing").commit(topic, 2) == wire.NONE
    coordinator = cluster.leader("__consumer_offsets")
    watcher, stranger = (node for node in cluster.brokers.values() if node is not coordinator)
    page = visit(watcher, "group?name=billing")
    expect(figure(page, "Lag")).to_have_text("5")
    coordinator.kill()
    expect(figure(page, "State")).to_have_text("Coordinator unreachable")
    expect(figure(page, "Lag")).to_have_text("\u2013")
    expect(page.get_by_role("group", name="Lag", exact=True)).to_contain_text("was 5,")
    tab(page, "Groups")
    expect(cells(page, "billing").nth(1)).to_have_text("Coordinator unreachable")
    page = visit(stranger, "group?name=billing")
    expect(page.locator(".empty strong")).to_have_text("Coordinator unreachable")
    tab(page, "Groups")
    expect(page.locator(".empty strong")).to_have_text("The groups are not known")


def test_a_partition_that_is_offline_for_a_while_keeps_its_place_among_the_records(trio):
    topic, node = trio.create(on=[3]), trio.brokers[1]
    write(trio, topic, [b"v"] * 3)

    def page(place="", offline=()):
        def read():
            found = get(node, f"/api/records?topic={topic}&partition=all{place}")
            shown = found.status == 200 and json.loads(found.text)
            return shown and shown["offline_partitions"] == list(offline) and shown

        return eventually(read, f"the offline partitions are {offline}")

    followed = page()
    trio.brokers[3].kill()
    followed, searched = page(f"&after={followed['newer']}&before=", [0]), page("&text=v", [0])
    trio.start(trio.brokers[3])
    assert len(page(f"&text=v&before={searched['older']}")["records"]) == 3
    assert page(f"&after={followed['newer']}&before=")["records"] == []
