"""The HTTP listener: metrics, health, the timing of requests, and who may ask."""

import contextlib
import json
import re
import socket
import subprocess

import pytest

import wire
from clients import numbered, values, write
from cluster import Cluster, eventually
from members import Group
from monitoring import Scrape, get, get_json, give_each_http, http_port, with_http
from raw_client import MIB, RawClient, new_topic, unknown_topic
from wire import batch


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    settings = with_http(num_shards=2, http_allowed_hosts="Console.Example")
    with Cluster(tmp_path_factory.mktemp("watched"), settings=settings) as cluster:
        yield cluster


@pytest.fixture
def node(watched):
    return watched.brokers[1]


def slow_lines(node, *words):
    lines = node.log().splitlines()
    return [line for line in lines if "a slow " in line and all(word in line for word in words)]


def test_bytes_and_records_are_counted_by_topic_and_by_client(watched, node):
    topic, hostile = watched.create(2), 'a "b"\\c\n<i>é'
    write(watched, topic, numbered(500, width=100))
    assert len(values(watched, topic, 2, client_id=hostile)) == 500
    stored, scrape = sum(len(node.log_bytes(topic, p)) for p in range(2)), Scrape(node)
    assert scrape("produced_bytes_total", topic=topic) == stored
    assert scrape("produced_records_total", topic=topic) == 500
    assert scrape("fetched_bytes_total", topic=topic, reader="consumer", source="cache") == stored
    assert scrape("fetched_bytes_total", topic=topic) == stored
    assert scrape("client_fetched_bytes_total", client_id=hostile, source="cache") == stored
    eventually(lambda: Scrape(node)("log_bytes", topic=topic) == stored, "the survey sees it")
    RawClient(node).delete(topic)
    eventually(lambda: topic not in Scrape(node).text, "a deleted topic has no series")


def test_every_family_has_a_type_and_help_and_every_histogram_adds_up(watched, node):
    RawClient(node).check_round_trip()
    scrape = Scrape(node)
    assert all(family.documentation and family.type != "unknown" for family in scrape.families)
    series = [(s.name, *s.labels.items()) for family in scrape.families for s in family.samples]
    assert len(series) == len(set(series))
    buckets = scrape.samples("request_duration_seconds_bucket", api="Produce")
    assert [bucket.value for bucket in buckets] == sorted(bucket.value for bucket in buckets)
    assert buckets[-1].labels["le"] == "+Inf"
    assert buckets[-1].value == scrape("request_duration_seconds_count", api="Produce") > 0
    assert (scrape("ready"), scrape("active_controller"), scrape("shard_responsive")) == (1, 1, 2)
    assert 0 < scrape("shard_cpu_seconds_total") <= scrape("process_cpu_seconds_total")
    assert 0 < scrape("disk_free_bytes", dir=str(node.data)) <= scrape("disk_size_bytes")
    assert 0 < scrape("process_open_fds") < scrape("process_max_fds")


def test_refusals_are_counted_by_api_and_error(node):
    client, before = RawClient(node), Scrape(node)
    topic = client.create()
    assert client.refusal(topic, batch([b"a"])[:-1] + b"!") == wire.CORRUPT_MESSAGE
    assert client.read(topic, 5).error_code == wire.OFFSET_OUT_OF_RANGE
    assert client.offset_at(unknown_topic(), -1).error_code == wire.UNKNOWN_TOPIC_OR_PARTITION
    assert client.try_create(new_topic(topic.name)).error_code == wire.TOPIC_ALREADY_EXISTS
    client.send(999, 0, b"")
    assert client.is_dropped()
    after = Scrape(node)
    for api, error in [
        ("Produce", "CorruptMessage"),
        ("Fetch", "OffsetOutOfRange"),
        ("ListOffsets", "UnknownTopicOrPartition"),
        ("CreateTopics", "TopicAlreadyExists"),
    ]:
        counts = [s("request_errors_total", api=api, error=error) for s in (before, after)]
        assert counts[1] - counts[0] == 1, api
    assert after("connection_faults_total") - before("connection_faults_total") == 1


def test_a_groups_lag_is_the_records_past_its_offsets(node):
    group = Group(node)
    topic = group.create(2)
    group.append_each(topic, {0: batch(numbered(10)), 1: batch(numbered(30))})
    assert group.commit(topic.name, 4) == group.commit(topic.name, 10, partition=1) == wire.NONE
    eventually(
        lambda: Scrape(node)("group_lag_records", group=group.name, topic=topic.name) == 26,
        "the lag is 6 and 20",
    )
    [listed] = get_json(node, f"/api/groups?name={group.name}")["groups"]
    assert [partition["lag_records"] for partition in listed["partitions"]] == [6, 20]


def test_only_this_nodes_names_are_served_and_nothing_can_be_changed(node):
    for path in ["/", "/api/node", "/api/records?topic=a", "/metrics", "/health"]:
        for host in ["evil.example", "localhost.evil.example:80", "192.0.2.1", "a@localhost", ""]:
            answer = get(node, path, host=host)
            assert answer.status == 403 and "http.allowed.hosts" in answer.text, (path, host)
    for host in ["localhost:1", "[::1]", "127.0.0.1", "console.example.", socket.gethostname()]:
        assert get(node, "/", host=host).status == 200, host
    assert [get(node, "/", method=m).status for m in ("HEAD", "POST", "DELETE")] == [200, 405, 405]
    assert get(node, "/../Cargo.toml").status == 404
    assert "default-src 'none'" in get(node, "/").headers["Content-Security-Policy"]


def test_a_bad_query_is_refused_with_its_cause(node):
    name = RawClient(node).create().name
    for query, status, cause in [
        ("records", 400, "needs a topic"),
        ("records?topic=%00%ff", 404, "does not exist"),
        (f"records?topic={name}&partition=7", 400, "no partition 7"),
        (f"records?topic={name}&offset=1e99", 400, "offset must be a whole number"),
        ("topic?name=missing", 404, "does not exist"),
        ("cache?limit=-1", 400, "limit must be"),
    ]:
        answer = get(node, f"/api/{query}")
        assert (answer.status, cause in answer.text) == (status, True), answer
    assert get_json(node, f"/api/records?topic={name}&offset={2**63 - 1}")["records"] == []


def test_idle_and_garbled_connections_shut_nobody_out(node):
    with contextlib.ExitStack() as stack:
        for junk in [b"", b"GET / HT", b"\0\0\0\x10junk\r\n\r\n", b"GET /" + b"a" * 50_000] * 25:
            sock = stack.enter_context(socket.create_connection(("127.0.0.1", http_port(node))))
            with contextlib.suppress(OSError):
                sock.sendall(junk)
        assert get(node, "/health").text == get(node, "/ready").text == "ok\n"


def test_beyond_loopback_probes_take_any_name_and_the_console_does_not(start_node):
    settings = with_http()
    node = start_node({"http.listener": settings["http.listener"].replace("127.0.0.1", "0.0.0.0")})
    statuses = [get(node, p, host="broker-0.svc").status for p in ("/metrics", "/ready", "/")]
    assert statuses == [200, 200, 403]


def test_a_long_poll_is_not_slow_and_a_response_left_unread_is(start_node):
    buffers = {"socket.send.buffer.bytes": 65536}
    node = start_node(with_http(slow_request_threshold_ms=300) | buffers)
    client = RawClient(node)
    topic = client.create()
    assert client.fetch(topic.name, 0, wait_ms=700).records == b""
    eventually(
        lambda: Scrape(node)("request_stage_seconds_sum", stage="wait") >= 0.69,
        "the long poll counts",
    )
    assert slow_lines(node, "Fetch", "stage wait") == []
    assert Scrape(node)("request_duration_seconds_sum", api="Fetch") < 0.69
    for _ in range(16):
        client.append(topic, batch([bytes(MIB - 100)]))
    unread = client.send_fetch(topic.name, 0, max_bytes=16 * MIB)
    # A long poll on another connection lets the time pass.
    RawClient(node).fetch(topic.name, 16, wait_ms=1500)
    assert len(client.fetched(unread).records) > 15 * MIB
    eventually(lambda: Scrape(node)("slow_requests_total", stage="send") == 1, "the send is slow")
    assert slow_lines(node, 'Fetch request from client "acceptance" at 127.0.0.1', "in stage send")


def test_each_stage_is_timed_and_slow_requests_are_logged_sparingly(start_node):
    node = start_node(with_http(slow_request_threshold_ms=0))
    client = RawClient(node)
    topic = client.create(2, {"flush.messages": 1})
    for _ in range(100):
        for partition in range(2):
            client.append(topic, batch([b"a"]), partition)
    client.request("ApiVersions", 2)
    scrape = Scrape(node)
    timed = {
        stage: scrape("request_stage_seconds_count", kind="produce", stage=stage)
        for stage in ("append", "sync", "cross_core", "send", "replication_wait")
    }
    assert timed["append"] > 0 and timed["sync"] > 0 and timed["send"] > 0
    assert 0 < timed["cross_core"] <= 100 and timed["replication_wait"] == 0
    total = scrape("request_duration_seconds_sum", api="Produce")
    assert scrape("request_stage_seconds_sum", kind="produce") == pytest.approx(total, abs=1e-4)
    assert scrape("slow_requests_total") >= 200
    seconds = get_json(node, "/api/node")["uptime_seconds"]
    assert 0 < len(slow_lines(node)) <= 2 * (seconds + 2)


def test_a_stuck_shard_fails_the_health_check_and_does_not_hold_up_a_scrape(start_node, tmp_path):
    # Only an append made on the shard's own thread is a pwritev.
    stall = ["-e", "trace=pwritev", "-e", "inject=pwritev:delay_enter=5s:when=1"]
    node = start_node(
        with_http(num_shards=1, broker_session_timeout_ms=1000, broker_heartbeat_interval_ms=100),
        launcher=["strace", "-D", "-f", "--seccomp-bpf", *stall, "-o", tmp_path / "trace"],
    )
    client = RawClient(node)
    topic = client.create()
    client.append(topic, batch([b"a"]))
    assert Scrape(node)("produced_records_total") == 1

    def stuck():
        client.send_produce(topic.name, batch([bytes(10_000)]))
        return get(node, "/health").status == 503

    eventually(stuck, "the node is unhealthy")
    assert "a shard has made no progress" in get(node, "/ready").text
    scrape = Scrape(node)
    assert (scrape("shard_responsive"), scrape("produced_records_total")) == (0, 1)
    eventually(lambda: get(node, "/ready").status == 200, "the node recovers")
    assert Scrape(node)("shard_stalled_seconds_total") >= 5
    assert slow_lines(node, "Produce", "in stage append")


def test_a_frozen_follower_shows_as_a_wait_and_in_the_isr_and_elections(start_cluster):
    settings = {"auto.leader.rebalance.enable": "false"}
    cluster = start_cluster(dedicated_controller=True, settings=settings, prepare=give_each_http)
    one, two, three = cluster.brokers.values()
    topic = cluster.create(on=[1, 2, 3], config={"min.insync.replicas": 2})
    cluster.await_isr(topic, [1, 2, 3])
    three.freeze()
    assert RawClient(one).produce(topic, batch([b"a"]), timeout_ms=30_000).error == wire.NONE
    eventually(
        lambda: slow_lines(one, "Produce", "in stage replication_wait"), "the request is logged"
    )
    scrape = Scrape(one)
    assert (scrape("isr_shrinks_total"), scrape("under_replicated_partitions")) == (1, 1)
    assert (scrape("brokers", state="down"), scrape("under_min_isr_partitions")) == (1, 0)
    assert scrape("fetched_bytes_total", topic=topic, reader="follower") > 0
    three.thaw()
    eventually(lambda: Scrape(one)("isr_expansions_total") == 1, "the follower is back")
    one.kill()
    successor = cluster.leader(topic)
    assert (
        Scrape(successor)("leader_elections_total") == Scrape(successor)("leader_partitions") == 1
    )
    assert Scrape(successor)("unclean_leader_elections_total") == 0

    controller = cluster.nodes[100]
    assert get(controller, "/ready").status == 200
    assert (Scrape(controller)("active_controller"), Scrape(two)("active_controller")) == (1, 0)
    assert len(get_json(controller, f"/api/records?topic={topic}")["records"]) == 1
    controller.kill()
    eventually(lambda: "no controller answers" in get(two, "/ready").text, "the node is not ready")
    assert get(two, "/health").status == 200


def test_an_unclean_election_is_counted(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True, prepare=give_each_http)
    one, two = cluster.brokers.values()
    topic = cluster.create(on=[1, 2], config={"unclean.leader.election.enable": "true"})
    two.stop()
    cluster.await_isr(topic, [1])
    one.kill()
    eventually(
        lambda: Scrape(cluster.nodes[100])("offline_partitions") == 1, "the partition has no leader"
    )
    two.start()
    eventually(lambda: Scrape(two)("leader_partitions") == 1, "the stale replica leads")
    eventually(
        lambda: Scrape(two)("unclean_leader_elections_total") == 1, "the election is counted"
    )


def test_a_node_with_a_file_serves_no_http_unless_told_and_says_why_it_cannot(start_node):
    node = start_node()
    sockets = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    assert len([line for line in sockets if f"pid={node.process.pid}," in line]) == 2
    node.stop()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        node.configure({"http.listener": f"127.0.0.1:{taken.getsockname()[1]}"})
        node.start()
        assert node.process.wait(60) == 1
    assert re.search("cannot serve HTTP on .*in use.*http.listener", node.log())


def test_a_node_that_waits_for_its_cluster_is_healthy_and_not_ready(tmp_path):
    cluster = Cluster(tmp_path, 3)
    give_each_http(cluster)
    node = cluster.brokers[1]
    node.start()
    try:
        eventually(lambda: get(node, "/health").status == 200, "the node is alive")
        eventually(lambda: "waits for a quorum" in get(node, "/ready").text, "the node says why")
        assert get(node, "/ready").status == 503
        assert (Scrape(node)("ready"), Scrape(node)("survey_complete")) == (0, 0)
        assert "quorum" in json.loads(get(node, "/api/node").text)["not_ready_because"]
    finally:
        node.kill()
