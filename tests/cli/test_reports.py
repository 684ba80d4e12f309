"""Headless Chromium opens the reports of `bench` and `profile fetch`, on a phone and on a desk."""

import json

import pytest

from benchmark import BRIEF

SHORT = "--warmup 0 --duration 0.2"
MARKUP = "<img src=x onerror=alert(1)>"
# Lists the texts of charts that lie outside the window or on another of their chart's ticks.
MISPLACED = """() => [...document.querySelectorAll('.plot > svg')].flatMap(chart => {
    const ticks = [...chart.querySelectorAll(':scope > text')];
    const box = tick => tick.getBoundingClientRect();
    const meet = (a, b) =>
        a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    return ticks.filter(tick => box(tick).left < 0 || box(tick).right > innerWidth
        || ticks.some(other => other !== tick && meet(box(tick), box(other)))
    ).map(tick => tick.textContent);
})"""


@pytest.fixture
def look(window, bench):
    """Opens a report, checks what holds for every report, and returns its open charts' legends."""

    def open_report(name):
        requests, path = [], bench.root / name
        window.on("request", listener := lambda request: requests.append(request.url))
        window.goto(path.as_uri())
        window.remove_listener("request", listener)
        assert requests == [path.as_uri()] and window.locator("img, script").count() == 0
        assert window.locator(".command").first.inner_text().startswith("penstock ")
        papers = set()
        for width, scheme in (400, "dark"), (1600, "light"):
            window.set_viewport_size({"width": width, "height": 900})
            window.emulate_media(color_scheme=scheme)
            assert window.evaluate("document.documentElement.scrollWidth") <= width
            assert window.evaluate(MISPLACED) == []
            papers.add(window.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(papers) == 2 and all(window.locator(".plot > span").all_text_contents())
        return {
            figure.locator("b").inner_text(): figure.locator(
                "figcaption span, dt"
            ).all_inner_texts()
            for figure in window.locator("body > .charts figure").all()
        }

    return open_report


def test_one_run_has_its_percentiles_and_its_timeline(bench, single, look, window):
    flags = f"-b {single.bootstrap} {BRIEF} --report one.html"
    result = bench.json(flags)
    charts = look("one.html")
    assert {title: len(legend) for title, legend in charts.items()} == {
        "Latency by percentile": 2,
        "Latency by when records were due": 4,
        "Throughput over time": 2,
    }
    assert "500 acknowledged, 0 lost" in window.inner_text("body")
    assert window.inner_text(".command") == result["command"]
    assert (
        result["command"]
        == f"penstock bench -b {single.bootstrap} {BRIEF} --report one.html --json"
    )
    result["command"] += MARKUP
    result["host"]["cpu_model"] = MARKUP
    (bench.root / "saved.json").write_text(json.dumps(result))
    assert "500 acknowledged" in bench.text("merge saved.json --report again.html")
    assert look("again.html") == charts and window.inner_text("body").count(MARKUP) == 2


def test_a_rate_sweep_of_two_set_ups_is_overlaid_with_their_knees(bench, single, look, window):
    flags = f"-b {single.bootstrap} {SHORT} --sweep rate=500,1k,2k --against '--acks 1'"
    assert bench.text(f"{flags} --report rates.html").count("The knee of") == 2
    lines = [f"{name} {it}" for name in ("baseline", "--acks 1") for it in ("p99", "p50", "p99.9")]
    charts = look("rates.html")
    assert charts["End-to-end latency against rate"] == lines
    assert charts["Produce latency against rate"] == lines
    assert window.locator(".mark").count() == 4


def test_results_are_overlaid_with_and_without_a_sweep(bench, single, look):
    for sweep in "", "--sweep batch-size=16KiB,128KiB,1MiB":
        text = bench.text(f"-b {single.bootstrap} --rate 500 {SHORT} {sweep} --json")
        names = ["a.json", "b.json", f"{MARKUP}.json"]
        for name in names:
            (bench.root / name).write_text(text)
        bench.text(f"compare a.json b.json '{names[2]}' --report all.html")
        charts = look("all.html")
        assert charts["Produce p99, ms" + (", by batch_bytes" if sweep else "")] == names
        assert all(legend == names for legend in charts.values())


def test_the_cliff_has_both_settings_in_every_chart(bench, look):
    bench.text("fetch --cliff --lags 8MiB,16MiB --rate 5k --report cliff.html", "profile")
    charts = look("cliff.html")
    assert charts["The reader's throughput"] == ["Protection on", "Protection off", "Inside memory"]
    assert {"The reader's cache hits", "The reader's fetches", "Device reads"} < set(charts)
