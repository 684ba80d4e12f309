"""`penstock bench`: what it sends, what it measures, and what it leaves behind."""

import contextlib
import json
import os
import pty
import re
import signal
import time

import pytest

from benchmark import BRIEF, damage, errors, notes
from cluster import Cluster, eventually, free_ports
from proxy import FETCH, PRODUCE, Proxy, records

CLOSING = b"\xff" * 8


@pytest.fixture(scope="module")
def proxied(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("tapped"), settings={"num.shards": 1})
    with contextlib.closing(Proxy()) as proxy:
        proxy.put_before(cluster.brokers[1])
        with cluster:
            yield proxy


@pytest.fixture
def proxy(proxied):
    proxied.reset()
    return proxied


def payload_batches(proxy):
    return [batch for batch in proxy.batches if batch.data[-9:-1] != CLOSING]


def topics_of(cluster):
    return [name for name in cluster.admin().list_topics(timeout=30).topics if "bench" in name]


def freeze_for_a_second(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    time.sleep(1)
    process.send_signal(signal.SIGCONT)


def test_the_benchmark_starts_a_broker_on_cores_of_its_own_and_measures_it(bench):
    process = bench.measuring("--warmup 0.5 --duration 2 --rate 1000 --json")
    [pid] = bench.brokers()
    cpus = os.sched_getaffinity(pid), os.sched_getaffinity(process.pid)
    result = json.loads(bench.finish(process))
    assert cpus[0].isdisjoint(cpus[1]) or "shared_cores" in notes(result)
    assert result["cluster"]["pids"] == [pid] and set(result["cluster"]["cpus"]) == cpus[0]
    assert result["acknowledged"] == 2500 and damage(result) == [0, 0, 0]
    for latency in result["produce_latency_ms"], result["end_to_end_latency_ms"]:
        assert latency["samples"] == 2000
        assert 0 < latency["p50"] <= latency["p99"] <= latency["p99_99"] <= latency["max"]
    assert result["mib_per_second"] == pytest.approx(result["records_per_second"] / 1024, abs=1e-5)
    measured = [point for point in result["timeline"] if point["start_seconds"] >= 0.5]
    mean = sum(point["records_per_second"] for point in measured) / len(measured)
    assert mean == pytest.approx(result["records_per_second"])
    broker, gib = result["broker"], result["mib_per_second"] * 2 / 1024
    assert broker["cpu_seconds_per_gib"] == pytest.approx(broker["cpu_seconds"] / gib, rel=1e-3)
    assert broker["cpu_seconds"] > 0 and broker["peak_memory_mib"] > 1
    assert result["host"]["kernel"] == os.uname().release and result["settings"]["copies"] == 1
    assert "disk_not_tested" in notes(result) and "closed_loop" not in notes(result)


def test_on_a_terminal_it_shows_a_bar_and_then_the_figures(bench):
    screen, terminal = pty.openpty()
    process = bench.spawn("--nodes 3 --warmup 0 --duration 0.5 --batch-size 4KiB", stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as stream:
        while more := stream.read(4096):
            shown += more
    text = bench.finish(process)
    assert re.search(rb"\[[=> ]{30}\] +\d+%", shown)
    for pattern in [
        "3 brokers of Penstock .*, replication factor 3",
        r"Produced +[\d,.]+ records/s, [\d,.]+ MiB/s",
        r"Broker .* CPU seconds per GiB, .* MiB of memory",
        r"p50 +p90 +p99 +p99\.9 +p99\.99 +max\nProduce( +[\d,.]+){6}\nEnd to end( +[\d,.]+){6}",
        "0 lost, 0 duplicated, 0 reordered",
        "Note: Without --rate",
    ]:
        assert re.search(pattern, text), text


def test_a_broker_frozen_for_a_second_shows_in_a_fifth_of_five_seconds_of_records(bench, single):
    node = single.brokers[1].process
    flags = f"-b {single.bootstrap} --broker-pid {node.pid} --rate 1000 --warmup 0 --duration 5"
    process = bench.measuring(f"{flags} --json")
    freeze_for_a_second(node)
    result = json.loads(bench.finish(process))
    # A thousand records came due, and waited from a whole second down to nothing.
    for latency in result["produce_latency_ms"], result["end_to_end_latency_ms"]:
        assert latency["samples"] == 5000
        for name, least in ("p90", 495), ("p95", 745), ("p99", 945), ("max", 995):
            assert latency[name] >= least
        assert latency["p50"] < latency["p90"] < latency["p95"] < latency["p99"]
    assert sum(point["records_per_second"] == 0 for point in result["timeline"]) >= 8
    assert result["broker"]["cpu_seconds"] > 0 and damage(result) == [0, 0, 0]
    assert topics_of(single) == []


def test_a_generator_that_was_held_up_says_that_it_was_the_limit(bench, single):
    process = bench.measuring(f"-b {single.bootstrap} --rate 500 --warmup 0 --duration 3 --json")
    freeze_for_a_second(process)
    result = json.loads(bench.finish(process))
    assert result["generator"]["was_limit"] and "generator_limited" in notes(result)
    assert result["generator"]["lateness_p99_ms"] >= 950 and result["broker"] is None


def test_records_that_a_rate_calls_for_count_even_if_they_are_never_sent(bench):
    result = bench.json("--rate 1000M --record-size 16 --warmup 0 --duration 0.2 --codec gzip")
    assert result["unsent"] > 0 and "rate_not_held" in notes(result)
    assert result["unsent"] + result["acknowledged"] == pytest.approx(2e8, abs=1)
    assert result["produce_latency_ms"]["samples"] == pytest.approx(2e8, abs=1)
    assert result["produce_latency_ms"]["p50"] >= 1000 and damage(result) == [0, 0, 0]


@pytest.mark.parametrize(
    "tamper, expected",
    [
        (lambda values: values[:1] + values[2:], [1, 0, 0]),
        (lambda values: values[:2] + values[1:], [0, 1, 0]),
        (lambda values: [values[1], values[0], *values[2:]], [0, 0, 1]),
    ],
    ids=["dropped", "repeated", "swapped"],
)
def test_the_check_catches_one_record(bench, proxy, tamper, expected):
    proxy.tamper = tamper
    result = bench.json(f"-b {proxy.address} {BRIEF} --linger 20ms --idempotence false")
    assert damage(result) == expected and result["acknowledged"] == 500


def test_a_changed_record_is_corrupt_and_fails_the_run(bench, proxy):
    proxy.tamper = lambda values: [values[0][:-1], *values[1:]]
    result = bench.json(f"-b {proxy.address} {BRIEF} --linger 20ms --acks 1", status=1)
    assert (result["corrupt"], result["lost"]) == (1, 1)


@pytest.mark.parametrize("api", [PRODUCE, FETCH])
def test_a_garbled_array_length_in_a_reply_is_an_error_and_the_run_goes_on(bench, proxy, api):
    proxy.garble = api
    result = bench.json(f"-b {proxy.address} {BRIEF}")
    assert "GarbledResponse" in errors(result)
    assert result["acknowledged"] == 500 and damage(result) == [0, 0, 0]


def test_the_benchmark_speaks_the_oldest_versions_to_a_broker_that_has_no_others(bench, proxy):
    proxy.newest = {PRODUCE: 3, FETCH: 4}
    result = bench.json(f"-b {proxy.address} {BRIEF}")
    assert {pair for pair in proxy.versions if pair[0] in proxy.newest} == set(proxy.newest.items())
    assert result["end_to_end_latency_ms"]["samples"] == 500 and damage(result) == [0, 0, 0]


def test_the_flags_shape_what_is_sent(bench, proxy):
    result = bench.json(
        f"-b {proxy.address} --rate 200KB/s --warmup 0 --duration 1 --topics 2 --partitions 3 "
        "--producers 2 --consumers 2 --subscriptions 3 --record-size 200 --keys 6 "
        "--compressible 25% --batch-size 1000 --linger 1s"
    )
    assert result["acknowledged"] == 1000 and result["end_to_end_latency_ms"]["samples"] == 3000
    batches = payload_batches(proxy)
    assert len({(b.topic, b.partition) for b in batches}) == 6
    assert len({b.producer for b in batches} - {-1}) == 4 and {b.acks for b in batches} == {-1}
    assert max(len(b.data) for b in batches) in range(800, 1001)
    sent = [(key, value, b.partition) for b in batches for key, value in records(b.data)]
    assert len({key for key, _, _ in sent}) == len({(key, at) for key, _, at in sent}) == 6
    assert {len(value) for _, value, _ in sent} == {200}
    assert all(v.endswith(bytes(46)) and not v.endswith(bytes(50)) for _, v, _ in sent)


@pytest.mark.parametrize("acks", [0, 1])
def test_without_consumers_the_log_is_still_read_back(bench, proxy, acks):
    proxy.tamper = lambda values: values[1:]
    result = bench.json(f"-b {proxy.address} {BRIEF} --acks {acks} --consumers 0 --linger 20ms")
    assert {(b.acks, b.producer) for b in payload_batches(proxy)} == {(acks, -1)}
    assert result["end_to_end_latency_ms"] is None and damage(result) == [1, 0, 0]


def test_a_sweep_runs_each_codec(bench, proxy):
    names = ["none", "gzip", "snappy", "lz4", "zstd"]
    flags = f"-b {proxy.address} --rate 500 --warmup 0 --duration 0.2 --compressible 1"
    runs = bench.json(f"{flags} --sweep codec={','.join(names)} --report sweep.html")["runs"]
    assert [run["settings"]["codec"] for run in runs] == names
    assert all(damage(run) == [0, 0, 0] and run["acknowledged"] == 100 for run in runs)
    for codec in range(5):
        batches = [batch for batch in payload_batches(proxy) if batch.codec == codec]
        assert sum(batch.count for batch in batches) == 100
        assert (sum(len(batch.data) for batch in batches) < 50_000) == (codec > 0)
    assert (bench.root / "sweep.html").read_text().count("<summary>codec=") == 5


@pytest.mark.parametrize("codec", ["snappy", "lz4", "zstd"])
def test_batches_that_share_compressed_payloads_keep_their_own_records(bench, proxy, codec):
    flags = f"--codec {codec} --keys 1 --batch-size 11KiB --linger 2s"
    result = bench.json(f"-b {proxy.address} {BRIEF} {flags}")
    assert result["end_to_end_latency_ms"]["samples"] == 500 and damage(result) == [0, 0, 0]
    first, second = (batch.data[61:] for batch in payload_batches(proxy)[-2:])
    assert 0 < sum(a != b for a, b in zip(first, second, strict=True)) <= 10 * 16


def test_a_backlog_is_built_and_then_drained(bench, single):
    result = bench.json(f"-b {single.bootstrap} {BRIEF} --backlog 1MB")
    assert result["backlog"]["bytes"] >= 10**6 and result["backlog"]["mib_per_second"] > 0
    assert result["end_to_end_latency_ms"]["max"] >= 900 and result["measured_seconds"] > 1.4
    assert damage(result) == [0, 0, 0]


def test_the_benchmark_follows_leaders_that_die(bench, start_cluster):
    cluster = start_cluster(settings={"num.shards": 1})
    process = bench.measuring(f"-b {cluster.bootstrap} --rate 1000 --warmup 0 --duration 3 --json")
    cluster.brokers[1].kill()
    result = json.loads(bench.finish(process))
    assert result["settings"]["copies"] == 3 and "Disconnected" in errors(result)
    assert result["acknowledged"] == result["end_to_end_latency_ms"]["samples"] == 3000
    assert damage(result) == [0, 0, 0] and "topics_left" not in notes(result)


def test_the_benchmark_leaves_a_leader_that_stays_frozen(bench):
    flags = "--nodes 3 --request-timeout 1s --override broker.session.timeout.ms=1500"
    process = bench.measuring(f"{flags} --rate 500 --warmup 0 --duration 3 --json")
    os.kill(bench.brokers()[0], signal.SIGSTOP)
    result = json.loads(bench.finish(process))
    assert "RequestTimedOut" in errors(result) and result["produce_latency_ms"]["max"] >= 1000
    assert result["acknowledged"] == 1500 and damage(result) == [0, 0, 0]


def test_ctrl_c_keeps_the_figures_and_removes_its_brokers_and_its_topics(bench, single):
    for target in "--nodes 2", f"-b {single.bootstrap} --topics 2":
        process = bench.measuring(f"{target} --rate 100 --warmup 0 --duration 1h --json")
        assert len(bench.brokers() + topics_of(single)) == 2
        os.killpg(process.pid, signal.SIGINT)
        result = json.loads(bench.finish(process, 1))
        assert "interrupted" in process.err.read_text() and "interrupted" in notes(result)
        assert result["measured_seconds"] < 3600 and damage(result) == [0, 0, 0]
        eventually(lambda: topics_of(single) == [], "the topics are gone")


def test_ctrl_c_does_not_wait_for_a_frozen_broker(bench):
    process = bench.measuring("--rate 1000 --warmup 0 --duration 1h --request-timeout 1h --json")
    os.kill(*bench.brokers(), signal.SIGSTOP)
    os.killpg(process.pid, signal.SIGINT)
    result = json.loads(bench.finish(process, 1))
    assert {"interrupted", "unchecked"} <= notes(result) and damage(result) == [0, 0, 0]


def test_no_broker_outlives_a_killed_benchmark(bench):
    process = bench.measuring("--rate 100 --warmup 0 --duration 1h")
    assert len(bench.brokers()) == 1
    process.kill()
    eventually(lambda: bench.brokers() == [], "the broker is gone")


def test_the_death_of_its_only_broker_ends_the_run(bench):
    process = bench.measuring("--rate 100 --warmup 0 --duration 1h")
    os.kill(*bench.brokers(), signal.SIGKILL)
    bench.finish(process, 1)
    assert "node 1 has ended" in process.err.read_text()


def test_what_cannot_be_run_is_refused_with_the_cause(bench, single):
    running, nobody = f"-b {single.bootstrap} {BRIEF}", f"127.0.0.1:{free_ports(1)[0]}"
    for flags, words in [
        ("--rate fast", "--rate"),
        ("--duration 0", "--duration must be above zero"),
        ("--request-size 0", "--request-size must be above zero"),
        ("--record-size 8", "at least 16 bytes"),
        ("--acks 1 --idempotence", "--idempotence needs --acks all"),
        ("--replication-factor 3", "factor 3 needs as many brokers, and the cluster has 1"),
        ("--backlog 1GiB --consumers 0", "--backlog needs --consumers"),
        ("--group-protocol eager", "it must be classic, consumer or share"),
        ("--group-protocol classic --consumers 0", "--group-protocol needs --consumers"),
        ("--commit-interval 1s", "--commit-interval needs --group-protocol"),
        ("--transaction-interval 100ms --acks 1", "needs --idempotence and --acks all"),
        ("--transaction-interval 1h", "may be at most five minutes"),
        ("--against '--colour red'", "--against '--colour red': --colour is not a flag"),
        ("--against '--acks 2'", "it must be 0, 1 or all"),
        ("--against ''", "it must be HOST:PORT, or flags"),
        ("--against '--acks 1' --against '--acks 1'", "repeats another set-up"),
        ("--find-max --p99 5 --against '--rate 5k'", "--find-max chooses the rate"),
        ("--topics 100000", "one generator runs at most"),
        ("--threads 9999", "--threads must be from 1 to"),
        ("--find-max", "--p99"),
        ("--sweep colour=red,blue", "--colour is not a flag"),
        (f"{running} --sweep nodes=1,3", "-b starts no nodes"),
        ("--sweep acks=1,2", "it must be 0, 1 or all"),
        ("--start-at 2001-01-01T00:00Z", "that time has passed"),
        ("--report nowhere/report.html", "cannot write the report"),
        ("--data-dir nowhere", "cannot make a directory in nowhere"),
        ("--broker-pid 1", "--broker-pid needs -b"),
        ("--override log.dirs=elsewhere", "log.dirs is chosen for each node"),
        ("--override num.partitions=many", "node 1 did not start"),
        (f"-b {nobody}", f"{nobody}: connection refused"),
        (f"{running} --override a=b", "brokers that the benchmark starts"),
        (f"{running} --broker-pid 99999999", "no such process"),
        (f"{running} --topic-config colour=red", "colour"),
        (f"{running} --topic-config max.message.bytes=100", "MessageTooLarge"),
    ]:
        assert words in bench.refusal(flags), flags
    assert topics_of(single) == []
