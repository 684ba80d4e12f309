"""`penstock bench` and its files: workloads and drivers in, results and reports out."""

import json
import re
import time
from html.parser import HTMLParser

import pytest

from benchmark import BRIEF, damage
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


def test_a_file_that_cannot_be_followed_is_refused_by_key(bench):
    for flag, text, words in [
        ("workload", "", "one YAML document"),
        ("workload", "topics: [", "not YAML"),
        ("workload", "topics: 1\ntopics: 2", "duplicated key"),
        ("workload", "messagesize: 5", "Did you mean messageSize?"),
        ("workload", "topics: many", "bad.yaml: topics: invalid value 'many'"),
        ("workload", "testDurationMinutes: 5m", "testDurationMinutes must be a plain number"),
        ("workload", "keyDistributor: ZIPF", "keyDistributor must be"),
        ("workload", "payloadFile: gone.data", "cannot read the payload file gone.data"),
        ("workload", "payloadFile: bad.yaml\nmessageSize: 99", "but the record size is 99"),
        ("driver", "driverClass: org.example.PulsarDriver", "does not speak Kafka's protocol"),
        ("driver", "commonConfig: security.protocol=SSL", "security.protocol=SSL cannot"),
        ("driver", "producerConfig: acks=2", "bad.yaml: acks: invalid value '2'"),
    ]:
        (bench.root / "bad.yaml").write_text(text)
        assert words in bench.refusal(f"--{flag} bad.yaml"), text


def test_the_report_is_one_page_with_its_three_charts(bench, single):
    result = bench.json(f"-b {single.bootstrap} {BRIEF} --report report.html")
    page, tags = (bench.root / "report.html").read_text(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert [a.get("href") or a["src"] for _, a in tags if {"href", "src"} & set(a)] == ["data:,"]
    charts = re.findall(r"<figure><figcaption><b>(.*?)</b>(.*?)</figure>", page, re.DOTALL)
    assert [
        (title.split(",")[0], len(re.findall('stroke-width="[25]"', svg))) for title, svg in charts
    ] == [
        ("Latency by percentile", 2),
        ("Throughput over time", 2),
        ("Latency by when records were due", 4),
    ]
    assert f"{result['acknowledged']} acknowledged, 0 lost" in page
    (bench.root / "saved.json").write_text(json.dumps(result))
    assert "500 acknowledged" in bench.text("merge saved.json --report again.html")
    assert (bench.root / "again.html").read_text().count("<svg") == 3


def test_compare_tells_a_difference_from_noise(bench, single):
    base = bench.json(f"-b {single.bootstrap} --rate 500 --warmup 0 --duration 0.3 --runs 3")
    (bench.root / "one.json").write_text(json.dumps(base["runs"][0]))
    for name, rates in ("a", [90, 100, 110]), ("b", [95, 105, 115]), ("c", [190, 200, 210]):
        for run, rate in zip(base["runs"], rates, strict=True):
            run["records_per_second"] = rate
            run["settings"]["linger_ms"] = 9 if name == "c" else 1
        (bench.root / f"{name}.json").write_text(json.dumps(base))
    text = bench.text("compare a.json b.json c.json")
    row = r"Records/s +100 ± 24\.8 +105 ± 24\.8 +\+5\.0%, noise +200 ± 24\.8 +\+100\.0%, better"
    assert re.search(row, text) and "c.json has linger_ms=9." in text
    text = bench.text("compare one.json one.json")
    assert re.search(r"Records/s .* ± \d.*\+0\.0%, noise", text) and "--runs 5" in text

    base["runs"][0]["settings"]["keys"] = 5
    (bench.root / "sweep.json").write_text(json.dumps(base))
    assert "different settings" in bench.refusal("compare a.json sweep.json")
    base["runs"][0]["histograms"]["produce_us"] = "HISTFAAAAA=="
    for text, words in (json.dumps(base), "histogram is damaged"), ("{}", "format_version"):
        (bench.root / "bad.json").write_text(text)
        assert words in bench.refusal("compare a.json bad.json")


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

    slow["started_at_unix_ms"] += 60_000
    (bench.root / "later.json").write_text(json.dumps(slow))
    assert "same --start-at" in bench.refusal(f"merge {processes[0].out} later.json")
    assert "hold the same run" in bench.refusal("merge later.json later.json")
