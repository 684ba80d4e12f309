"""`penstock bench` and its files: workloads, drivers and results."""

import json
import time

import pytest

from benchmark import BRIEF, Bench, damage
from cluster import REPOSITORY

EXAMPLES = REPOSITORY / "docs" / "examples"


def test_a_workload_and_a_driver_set_the_run_and_flags_override_them(bench):
    files = f"--workload {EXAMPLES}/workload.yaml --driver {EXAMPLES}/driver.yaml"
    result = bench.json(f"{files} --nodes 3 {BRIEF}")
    expected = {
        "rate": 1000,
        "partitions": 6,
        "record_bytes": 1024,
        "compressible": 0.75,
        "payload_pool": 500,
        "producers": 2,
        "consumers": 3,
        "copies": 3,
        "topic_config": {"min.insync.replicas": "2"},
        "request_timeout_ms": 60_000,
        "linger_ms": 2,
        "batch_bytes": 65_536,
        "codec": "lz4",
        "fetch_bytes": 4 << 20,
    }
    assert {key: result["settings"][key] for key in expected} == expected
    assert result["acknowledged"] == 500 and damage(result) == [0, 0, 0]


def test_files_saved_on_windows_name_the_brokers_the_pace_and_a_payload(bench, single):
    for folder in "workloads", "payload":
        (bench.root / "omb" / folder).mkdir(parents=True)
    (bench.root / "omb/payload/small.data").write_bytes(b"x" * 100)
    workload = (
        "messageSize: 100\npayloadFile: payload/small.data\nproducerRate: '200'\n"
        "keyDistributor: KEY_ROUND_ROBIN\nwarmupDurationMinutes: 0\ntestDurationMinutes: 0.01\n"
        "sampleRateMillis: 1000\n"
    )
    (bench.root / "omb/workloads/w.yaml").write_text(workload, "utf-16", newline="\r\n")
    driver = f"commonConfig: |\n  bootstrap.servers={single.bootstrap}\n  client.rack=east\n"
    (bench.root / "d.yaml").write_text(driver, "utf-8-sig", newline="\r\n")
    process = bench.spawn("--workload omb/workloads/w.yaml --driver d.yaml --json")
    result = json.loads(bench.finish(process))
    assert "client.rack in commonConfig has no effect" in process.err.read_text()
    assert result["cluster"]["bootstrap"] == [single.bootstrap] and result["acknowledged"] == 120
    settings = result["settings"]
    assert settings["payload_file"] == "omb/payload/small.data" and settings["keys"] == 10_000
    assert (settings["batch_bytes"], settings["linger_ms"]) == (16_384, 5)


def test_a_payload_is_found_above_a_workload_in_the_working_directory(bench, single, tmp_path):
    (tmp_path / "small.data").write_bytes(b"x" * 100)
    (folder := tmp_path / "workloads").mkdir()
    (folder / "w.yaml").write_text("payloadFile: small.data\n")
    result = Bench(folder).json(f"-b {single.bootstrap} --workload w.yaml {BRIEF}")
    assert result["settings"]["record_bytes"] == 100


def test_a_file_that_cannot_be_followed_is_refused_by_key(bench):
    for flag, text, words in [
        ("workload", "", "one YAML document"),
        ("workload", "topics: [", "not YAML"),
        ("workload", "topics: 1\ntopics: 2", "duplicated key"),
        ("workload", "messagesize: 5", "Did you mean messageSize?"),
        ("workload", "topics: many", "bad.yaml: topics: invalid value 'many'"),
        ("workload", "testDurationMinutes: 5m", "testDurationMinutes must be a plain number"),
        ("workload", "topics: 100000", "bad.yaml sets topics: --topics, --producers"),
        ("workload", "messageSize: 8\ntopics: 2", "bad.yaml sets messageSize: --record-size must"),
        ("driver", "producerConfig: max.request.size=0", "bad.yaml sets max.request.size: --req"),
        ("driver", "consumerConfig: group.protocol=eager", "bad.yaml: group.protocol: invalid"),
        ("workload", "keyDistributor: ZIPF", "keyDistributor must be"),
        ("workload", "payloadFile: gone.data", "sets payloadFile: cannot read the --payload-file"),
        ("workload", "payloadFile: bad.yaml\nmessageSize: 99", "but the record size is 99"),
        ("driver", "driverClass: org.example.PulsarDriver", "does not speak Kafka's protocol"),
        ("driver", "commonConfig: security.protocol=SSL", "security.protocol=SSL cannot"),
        ("driver", "producerConfig: acks=2", "bad.yaml: acks: invalid value '2'"),
    ]:
        (bench.root / "bad.yaml").write_text(text)
        assert words in bench.refusal(f"--{flag} bad.yaml"), text


def test_a_damaged_or_foreign_result_file_is_refused_by_name(bench, single):
    good = json.dumps(bench.json(f"-b {single.bootstrap} {BRIEF}"))
    (bench.root / "good.json").write_text(good)

    def changed(**fields):
        return json.dumps({**json.loads(good), **fields})

    for text, words in [
        (changed(histograms={"produce_us": "HISTFAAAAA=="}), "histogram is damaged"),
        (changed(format_version=9), "it has format_version 9"),
        (changed(settings={**json.loads(good)["settings"], "topics": 0}), "--topics"),
        (good[: len(good) // 2], "EOF"),
        ("{}", "format_version"),
        ('{"format_version": 1, "runs": []}', "holds no run"),
        ('{"format_version": 1, "reads": []}', "missing field"),
        ("<!doctype html>", "expected value"),
    ]:
        (bench.root / "bad.json").write_text(text)
        for command in "compare good.json bad.json", "merge bad.json":
            message = bench.refusal(command)
            assert "bad.json is not the output of" in message and words in message, message


def test_a_result_with_only_the_fields_of_0_1_0_is_compared_and_drawn(bench, single):
    bench.text(f"-b {single.bootstrap} {BRIEF} --json")
    old = REPOSITORY / "tests" / "released" / "search-result.json"
    result = bench.json(f"compare {old} {bench.processes[0].out} --report old.html")
    [curve] = result["curves"]
    assert [point["rate"] for point in curve["points"]] == sorted(
        trial["rate"] for trial in json.loads(old.read_text())["search"]["trials"]
    )
    page = (bench.root / "old.html").read_text()
    assert "Throughput against rate" in page and f"penstock bench compare {old} " in page
    assert "segment.bytes" not in " ".join(result["remarks"])


def test_generators_start_together_and_their_histograms_add_up(bench, single):
    start = int(time.time()) + 5
    flags = f"-b {single.bootstrap} --start-at {start} --warmup 0 --duration 1 --json"
    processes = [
        bench.spawn(f"{flags} --rate 900"),
        bench.spawn(f"{flags} --rate 100 --linger 2s"),
    ]
    quick, slow = (json.loads(bench.finish(process)) for process in processes)
    for run in quick, slow:
        assert run["started_at_unix_ms"] == pytest.approx(start * 1000, abs=500)
    merged = bench.json(f"merge {processes[0].out} {processes[1].out}")
    assert merged["settings"]["rate"] == merged["acknowledged"] == 1000
    assert merged["records_per_second"] == quick["records_per_second"] + slow["records_per_second"]
    latency, parts = merged["produce_latency_ms"], [r["produce_latency_ms"] for r in (quick, slow)]
    assert latency["samples"] == 1000 and latency["max"] == max(part["max"] for part in parts)
    assert latency["p95"] >= parts[1]["p50"] >= 1490 and latency["p50"] >= parts[0]["p50"]
    assert latency["mean"] == pytest.approx(0.9 * parts[0]["mean"] + 0.1 * parts[1]["mean"])

    merged["settings"]["topics"] = 9000
    (bench.root / "large.json").write_text(json.dumps(merged))
    assert "9,000 topics" in bench.text("merge large.json")

    slow["started_at_unix_ms"] += 60_000
    (bench.root / "later.json").write_text(json.dumps(slow))
    assert "same --start-at" in bench.refusal(f"merge {processes[0].out} later.json")
    assert "hold the same run" in bench.refusal("merge later.json later.json")
