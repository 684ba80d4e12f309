"""`penstock bench` over several runs: sweeps, searches, alternating set-ups and comparisons."""

import json
import os
import re
import signal

import pytest

from benchmark import notes
from cluster import eventually

SHORT = "--warmup 0 --duration 0.2"
SEARCH = "--find-max --warmup 0.1 --duration 0.3 --record-size 16 --batch-size 1KiB"


def save(bench, name, runs):
    (bench.root / name).write_text(json.dumps({"format_version": 1, "runs": runs}))


def varied(run, rate, p99, **settings):
    """A copy of a run that holds this rate with this p99."""
    latency = {**run["produce_latency_ms"], "p99": p99}
    figures = {"produce_latency_ms": latency, "end_to_end_latency_ms": latency}
    settings = {**run["settings"], "rate": rate, **settings}
    return {**run, **figures, "records_per_second": rate, "settings": settings}


def test_the_search_reports_the_fastest_run_that_held_the_bound(bench):
    result = bench.json(f"{SEARCH} --p99 30s")
    search, found = result["search"], result["settings"]["rate"]
    trials = search["trials"]
    assert trials[0]["rate"] == max(int(search["unlimited_records_per_second"]), 1)
    assert found == max(trial["rate"] for trial in trials if trial["held"])
    assert all(trial["rate"] > found for trial in trials if not trial["held"])
    tried = [trial["rate"] for trial in trials + search["lower_rates"]]
    assert all(any(0.86 < rate / (found * n / 4) < 1.16 for rate in tried) for n in (1, 2, 3))
    assert "no rate holds a p99 of 0.001 ms" in bench.refusal(f"{SEARCH} --p99 1us")


def test_set_ups_alternate_and_swap_places(bench, single, start_cluster):
    other = start_cluster(1)
    flags = f"-b {single.bootstrap} --against {other.bootstrap} --sweep rate=500,1000 {SHORT}"
    runs = bench.json(f"{flags} --broker-pid {single.brokers[1].process.pid}")["runs"]
    runs.sort(key=lambda run: run["started_at_unix_ms"])
    a, b = single.bootstrap, other.bootstrap
    order = [(run["setup"], run["settings"]["rate"]) for run in runs]
    assert order == [(a, 500), (b, 500), (b, 1000), (a, 1000)]
    for run in runs:
        assert run["cluster"]["bootstrap"] == [run["setup"]]
        assert (run["broker"] is not None) == (run["setup"] == a)
    result = bench.json(f"compare {bench.processes[0].out}")
    assert result["results"] == [a, b] == [curve["name"] for curve in result["curves"]]
    assert [point["settings"] for point in result["points"]] == [{"rate": "500"}, {"rate": "1000"}]


def test_a_set_up_is_the_command_with_some_flags_changed(bench, single):
    others = "--against '--nodes 1' --against '--acks 1 --topic-config flush.messages=1'"
    text = bench.text(f"-b {single.bootstrap} --rate 500 {SHORT} {others}")
    assert re.search(r"baseline +--nodes 1 +Change +--acks 1 .* Change\nRecords/s", text)
    assert re.search(r"flush.messages=1 has acks=1 .*flush.messages=1 idempotence=false", text)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the default is one thread")
def test_one_set_ups_threads_leave_the_baselines_alone(bench, single):
    flags = f"-b {single.bootstrap} --rate 500 {SHORT} --against '--threads 1'"
    baseline, other = bench.json(flags)["runs"]
    assert len(baseline["generator"]["cpus"]) > len(other["generator"]["cpus"]) == 1


def test_a_set_up_may_not_set_what_the_sweep_varies(bench, single):
    flushes = "--sweep topic-config=flush.messages=1,9"
    for flags in [
        "--sweep acks=0,1 --against '--acks all'",
        "--sweep rate=1k,2k --against '--acks 1 --rate=5k'",
        f"{flushes} --against '--topic-config flush.messages=5'",
    ]:
        assert "which --sweep would override" in bench.refusal(flags), flags
    flags = f"-b {single.bootstrap} --rate 500 {SHORT} {flushes}"
    assert len(bench.json(f"{flags} --against '--topic-config flush.ms=5'")["runs"]) == 4


def test_a_comparison_shows_the_notes_that_only_one_set_up_has(bench):
    other = "--override backfill.protection.enabled=false"
    text = bench.text(f"--rate 500 {SHORT} --against '{other}'")
    assert len(re.findall(f"Note on {other}: .*backfill.protection.enabled", text)) == 1


def test_searches_alternate_too(bench, single):
    process = bench.spawn(f"-b {single.bootstrap} {SEARCH} --p99 30s --against '--acks 1' --json")
    runs = json.loads(bench.finish(process))["runs"]
    assert [(run["setup"], run["settings"]["acks"]) for run in runs if run["search"]] == [
        ("baseline", "all"),
        ("--acks 1", "1"),
    ]
    turns = re.findall(r"Run \((.*?)\).*: measuring", process.err.read_text())
    assert turns[:4] == ["baseline", "--acks 1", "--acks 1", "baseline"]


def test_an_interrupted_series_keeps_its_runs_and_writes_its_report(bench, single):
    flags = "--rate 500 --warmup 0 --sweep duration=0.2,1h,1h --json --report kept.html"
    process = bench.spawn(f"-b {single.bootstrap} {flags}")
    eventually(lambda: "2 of 3: measuring" in process.err.read_text(), "the second run measures")
    os.killpg(process.pid, signal.SIGINT)
    whole, cut = json.loads(bench.finish(process, 1))["runs"]
    assert whole["acknowledged"] == 100 and "interrupted" in notes(cut) - notes(whole)
    assert "The run was interrupted" in (bench.root / "kept.html").read_text()


def test_compare_tells_a_difference_from_noise(bench, single):
    run = bench.json(f"-b {single.bootstrap} --rate 500 --warmup 0 --duration 0.3")
    save(bench, "one.json", [run])
    for name, rates in ("a", [90, 100, 110]), ("b", [95, 105, 115]), ("c", [190, 200, 210]):
        same = varied(run, 500, 1, linger_ms=9 if name == "c" else 1)
        save(bench, f"{name}.json", [{**same, "records_per_second": rate} for rate in rates])
    text = bench.text("compare a.json b.json c.json")
    row = r"Records/s +100 ± 24\.8 +105 ± 24\.8 +\+5\.0%, noise +200 ± 24\.8 +\+100\.0%, better"
    assert re.search(row, text) and "c.json has linger_ms=9." in text
    [point] = bench.json("compare a.json b.json c.json")["points"]
    figures = point["metrics"][0]["figures"]
    assert [(it["value"], it["runs"], it["change"], it["verdict"]) for it in figures] == [
        (100, 3, None, None),
        (105, 3, 0.05, "noise"),
        (200, 3, 1, "better"),
    ]
    text = bench.text("compare one.json one.json")
    assert re.search(r"Records/s .* ± \d.*\+0\.0%, noise", text) and "--runs 5" in text


def test_compare_matches_sweeps_by_their_values_and_finds_each_knee(bench, single):
    run = bench.json(f"-b {single.bootstrap} --rate 500 {SHORT}")
    save(bench, "a.json", [varied(run, *it) for it in [(100, 1), (200, 1.2), (400, 9)]])
    save(bench, "b.json", [varied(run, *it) for it in [(800, 5), (400, 1.5), (200, 1.1)]])
    save(bench, "c.json", [varied(run, 400, 3)])
    result = bench.json("compare a.json b.json c.json")
    assert [(it["name"], it["knee"]) for it in result["curves"]] == [
        ("a.json", 200),
        ("b.json", 400),
    ]
    p99s = {
        point["settings"]["rate"]: [figure and figure["value"] for figure in row["figures"]]
        for point in result["points"]
        for row in point["metrics"]
        if row["metric"] == "produce_p99_ms"
    }
    assert p99s == {
        "100": [1, None, None],
        "200": [1.2, 1.1, None],
        "400": [9, 1.5, 3],
        "800": [None, 5, None],
    }
    assert "The knee of b.json is at 400 records/s" in bench.text("compare a.json b.json")


def test_an_interrupted_run_is_no_knee_and_a_knee_at_the_lowest_rate_may_be_lower(bench, single):
    run = bench.json(f"-b {single.bootstrap} --rate 500 {SHORT}")
    cut = {**varied(run, 800, 1), "notes": [{"code": "interrupted", "text": "Cut."}]}
    save(bench, "a.json", [varied(run, 200, 300), varied(run, 400, 900), cut])
    assert "is at 200 records/s, with a p99 of 300 ms. It may be lower" in bench.text(
        "compare a.json"
    )


def test_sweeps_match_where_a_setting_follows_the_swept_one_in_only_one(bench, single):
    flags = f"-b {single.bootstrap} --rate 500 {SHORT} --sweep acks=1,all"
    text = bench.text(f"{flags} --against '--idempotence false'")
    assert re.findall(r"^(acks=.*?) +baseline", text, re.M) == ["acks=1", "acks=all"]
    assert "baseline has idempotence=false,true." in text
