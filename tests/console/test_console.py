"""Headless Chromium clicks through the console of real nodes."""

import json
import re
import tempfile

import pytest
from playwright.sync_api import expect

import wire
from admin import Admin
from buckets import TIERED, Directory
from cluster import REPOSITORY, eventually
from console import (
    HOSTILE_SHOWN,
    ODD_RECORDS,
    card,
    cells,
    commit,
    figure,
    press,
    settle,
    tab,
)
from monitoring import get, get_json, give_each_http, with_http
from page_cache import evict, never_evicts, warm
from raw_client import MIB, RawClient

SOURCES = REPOSITORY / "server" / "console"
TABS = ["Overview", "Topics", "Cache", "Groups", "Records", "Links"]


@pytest.fixture
def node(stocked):
    return stocked.brokers[1]


def test_every_file_of_the_console_is_built_in(node):
    files = [path for path in SOURCES.rglob("*") if path.is_file()]
    assert len(files) > 20
    for path in files:
        address = f"/{path.relative_to(SOURCES)}".removesuffix("index.html")
        assert get(node, address).text == path.read_text(), address


def test_the_overview_shows_health_and_live_traffic(visit, stocked, node):
    page, client = visit(node), RawClient(node)
    expect(card(page, "Cluster").locator(".verdict")).to_have_text("Healthy")
    expect(card(page, "Cluster")).to_contain_text(stocked.id)
    expect(cells(card(page, "Brokers"), "this node")).to_contain_text(
        [f"controller127.0.0.1:{node.port}", "Up"]
    )
    expect(card(page, "Shards").locator("tbody tr")).to_have_count(2)
    expect(card(page, "Disk space")).to_contain_text(str(node.data))
    expect(card(page, "Page cache").get_by_role("listitem", name="orders-0")).to_contain_text(
        "billing"
    )

    assert client.produce("wide", wire.batch([b"x" * (MIB // 2)])).error == wire.NONE
    assert len(client.fetch("wide", 0).records) > MIB // 2
    for label in ("Produced", "Consumed"):
        expect(figure(page, label)).to_have_text(re.compile(r"^[\d.]+ KiB/s$"))
    for label in ("Produce p99", "Fetch p99"):
        expect(figure(page, label)).to_have_text(re.compile(r"^[\d.]+ (µs|ms|s)$"))
    expect(figure(page, "Share of fetched bytes")).to_have_text("100%")
    expect(cells(card(page, "Where request time goes"), "Cold read")).to_have_text(["0%", "0%"])
    throughput = card(page, "Throughput")
    expect(throughput.locator(".line").first).to_have_attribute("d", re.compile(r"^M[\d.,]+L"))
    throughput.get_by_role("img").first.press("ArrowLeft")
    expect(card(page, "Latency in the broker").locator(".aside")).to_have_text(
        re.compile(r"at \d\d:\d\d:\d\d")
    )
    press(page, "5 min")
    expect(throughput).to_contain_text("5 min ago")


def test_throughput_goes_on_when_a_topic_is_deleted(visit, stocked, node):
    client, doomed = RawClient(node), [stocked.create() for _ in range(20)]
    for topic in doomed:
        assert client.produce(topic, wire.batch([b"x" * (MIB // 2)])).error == wire.NONE
    before = get_json(node, "/api/node")["totals"]["produced_bytes"]
    page = visit(node)
    admin = stocked.admin()
    for deletion in admin.delete_topics(doomed).values():
        deletion.result(30)
    assert get_json(node, "/api/node")["totals"]["produced_bytes"] == before
    expect(figure(page, "Produced")).to_have_text(re.compile(r"^[\d.]+ [KM]iB/s$"))
    expect(card(page, "Throughput").locator(".line").first).to_have_attribute(
        "d", re.compile(r"^M[^M]+$")
    )


def test_the_focus_follows_a_row_that_moves(visit, stocked, node):
    page = visit(node, "topics")
    link = page.get_by_role("link", name="orders")
    link.focus()
    first = stocked.create(name="a-topic-that-sorts-first-and-is-long-" + "x" * 80 + "-ending-7")
    end = page.get_by_role("link", name=first).locator(".text").last
    expect(end).to_be_in_viewport(ratio=1)
    expect(end).to_contain_text("ending-7")
    expect(link).to_be_focused()
    page.evaluate("location.hash = '#/topics?topics.sort=Partitions'")
    expect(page.locator("tbody tr").first).to_contain_text("wide")
    expect(link).to_be_focused()


def test_topics_are_searched_sorted_and_paged(visit, node):
    page = visit(node, "topics")
    expect(cells(page, "orders")).to_contain_text(["orders", "Healthy", "2", "1"])
    press(page, "Partitions")
    expect(page.locator("tbody tr").first).to_contain_text("wide")
    search = page.get_by_role("searchbox")
    search.press_sequentially("WID")
    expect(page.locator("tbody tr")).to_have_count(1)
    # A refresh brings the rates, and leaves the box as it is.
    expect(cells(page, "wide").last).to_have_text("0 B/s")
    expect(search).to_be_focused()
    page.get_by_role("link", name="wide").click()
    expect(page.locator(".pager")).to_contain_text("1–50 of 120")
    press(page, "Last")
    expect(page.locator("tbody tr")).to_have_count(20)
    expect(cells(page, "119")).to_have_text(
        ["119", "In sync", "1", "1", "1", "0", "0", "0", "0 B", "Browse"]
    )
    page.go_back()
    expect(search).to_have_value("WID")
    search.fill("orders")
    page.get_by_role("link", name="orders").click()
    expect(card(page, "Settings").locator("dt, dd")).to_have_text(["retention.ms", "86400000"])


def test_fifty_thousand_partitions_are_drawn_a_page_at_a_time(visit, node):
    topic = get_json(node, "/api/topic?name=orders")
    topic["partitions"] = [topic["partitions"][0] | {"partition": n} for n in range(50_000)]
    topic["partitions"][43_210] |= {"leader": None, "isr": []}
    page = visit(node, "topics")
    body = json.dumps(topic, separators=(",", ":"))
    page.route("**/api/topic?*", lambda route: route.fulfill(body=body))
    page.get_by_role("link", name="orders").click()
    expect(page.locator(".pager")).to_contain_text("1–50 of 50,000")
    expect(page.locator("tbody tr")).to_have_count(50)
    press(page, "State")
    expect(page.locator("tbody tr").first.locator("td")).to_contain_text(["43210", "Offline"])


@pytest.mark.skipif(never_evicts(tempfile.gettempdir()), reason="nothing can be evicted here")
def test_a_strip_shows_what_was_evicted_and_the_group_that_is_there(visit, stocked, node):
    stocked.create(name="cold")
    client = RawClient(node)
    for _ in range(64):
        assert client.produce("cold", wire.batch([b"x" * (MIB // 8 - 72)])).error == wire.NONE
    [log] = node.segments("cold")
    commit(stocked, "backfill", "cold", 16)
    evict(log, 0, 4 * MIB)

    page = visit(node, "topic?name=cold")
    page.get_by_role("link", name="See its cache").click()
    strip = page.locator(".log").get_by_role("img")
    drawn = "strip => [strip.ariaLabel, ...[...strip.children].map((it) => it.childElementCount)]"

    def shows_half():
        # Each try evicts again, since the kernel may keep a busy page or take an idle one.
        evict(log, 0, 4 * MIB)
        warm(log, 4 * MIB, 4 * MIB)
        return strip.evaluate(drawn) == ["50% cached", *[0] * 32, *[1] * 32]

    eventually(shows_half, "the strip shows the newer half alone", 20)
    expect(cells(card(page, "Groups"), "backfill")).to_contain_text(["48", "Out of the cache"])
    whole, pin = strip.bounding_box(), page.locator(".pin").bounding_box()
    assert (pin["x"] - whole["x"]) / whole["width"] == pytest.approx(0.25, abs=0.02)
    page.locator(".log").get_by_role("link", name="backfill").click()
    expect(figure(page, "Cache")).to_have_text("Out of the cache")


def test_a_tiered_topic_shows_its_three_tiers(visit, start_node, tmp_path):
    node = start_node(with_http() | Directory(tmp_path / "bucket").settings())
    Admin(node).create(name="clicks", config=TIERED | {"segment.bytes": MIB})
    assert RawClient(node).produce("clicks", wire.batch([b"x" * (MIB // 2)])).error == wire.NONE
    row = cells(card(visit(node, "cache"), "Tiered topics"), "clicks")
    expect(row).to_have_text(["clicks", "0 B", "0 B", "512 KiB"])


def test_a_group_shows_its_lag_and_leads_to_its_next_record(visit, node):
    page = visit(node, "groups")
    expect(cells(page, "billing")).to_contain_text(["Empty", "orders", "Broker 1", "42"])
    page.get_by_role("link", name="billing").click()
    expect(figure(page, "Lag")).to_have_text("42")
    committed = ["orders", "0", "18", "60", re.compile(r"\d s|min"), "42"]
    uncommitted = ["orders", "1", "\u2013", "0", "0 s", "0"]
    expect(cells(page, "orders")).to_have_text([*committed, *uncommitted])
    page.get_by_role("link", name="0", exact=True).click()
    expect(page.locator(".record .value").first).to_have_text("00000018")


def test_hostile_client_ids_and_group_names_stay_text_and_work_in_links(visit, node):
    page = visit(node, "cache")
    row = cells(card(page, "Hits by client"), "onerror")
    expect(row).to_contain_text([HOSTILE_SHOWN, "KiB", "0 B", "100%"])
    expect(cells(card(page, "Hits by topic"), "odd").nth(3)).to_have_text("100%")
    expect(page.get_by_role("listitem", name="odd-0")).to_contain_text(HOSTILE_SHOWN)
    assert page.locator("main :is(img, script)").count() == 0
    tab(page, "Groups")
    page.get_by_role("link", name="onerror").click()
    expect(page.locator("h1 bdi")).to_have_text(HOSTILE_SHOWN)
    expect(figure(page, "Lag")).to_have_text(str(len(ODD_RECORDS) - 2))
    assert page.title().startswith(HOSTILE_SHOWN)


def test_every_page_fits_a_phone_and_follows_its_theme_until_switched(visit, node):
    page, light, dark = visit(node), "rgb(255, 255, 255)", "rgb(21, 25, 32)"
    first = page.locator(".card").first
    expect(first).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 700})
    for name in TABS:
        tab(page, name)
        expect(first).to_have_css("background-color", dark)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name
    for address in "topic?name=wide", "group?name=billing", "record?topic=odd&partition=0&offset=3":
        page.evaluate("address => location.hash = `#/${address}`", address)
        expect(page.locator(".crumb")).to_contain_text(address[:4], ignore_case=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, address
    press(page, "Dark theme")
    expect(first).to_have_css("background-color", light)
    page.reload()
    expect(first).to_have_css("background-color", light)
    expect(page.get_by_role("button", name="Dark theme")).to_have_attribute("aria-pressed", "false")


def test_a_hidden_tab_asks_for_nothing(visit, node):
    page = visit(node, "groups")
    settle(page)
    # A headless tab is never hidden, so it is told that it is.
    page.evaluate("""() => {
        const [send, listen] = [fetch, document.addEventListener.bind(document)];
        Object.assign(window, {asked: [], waiting: 0});
        window.fetch = (url, options) => (asked.push(url), send(url, options));
        document.addEventListener = (...given) => (waiting++, listen(...given));
        window.hide = (value) => {
            Object.defineProperty(document, "hidden", {value, configurable: true});
            document.dispatchEvent(new Event("visibilitychange"));
        };
        hide(true);
    }""")
    eventually(lambda: page.evaluate("waiting") == 2, "both polls wait for the tab to be shown")
    assert page.evaluate("asked") == []
    page.evaluate("hide(false)")
    eventually(
        lambda: set(page.evaluate("asked")) >= {"api/cluster", "api/groups"}, "the page asks again"
    )


def test_what_does_not_exist_is_said_so(visit, node):
    page = visit(node, "topic?name=<b>gone</b>", expected="status of 404")
    expect(page.locator(".empty")).to_contain_text("topic <b>gone</b> does not exist")
    for address, says in [("group?name=%ff", "no such group"), ("constructor", "no such page")]:
        page.evaluate("address => location.hash = `#/${address}`", address)
        expect(page.locator(".empty")).to_contain_text(says)


def test_a_new_node_says_what_to_do_and_is_followed_through_a_restart(visit, start_node):
    node = start_node(with_http())
    page = visit(node, expected="net::ERR_")
    for name, says in [
        ("Topics", f"penstock topic create orders --partitions 6 -b 127.0.0.1:{node.port}"),
        ("Cache", "no partitions yet"),
        ("Groups", "no groups yet"),
        ("Records", "no topics yet"),
        ("Overview", "penstock produce greetings"),
    ]:
        tab(page, name)
        expect(page.locator(".empty").first).to_contain_text(says)
    RawClient(node).check_round_trip()
    expect(figure(page, "Produced")).to_have_text(re.compile(r"^[1-9]"))
    node.kill()
    expect(page.get_by_role("alert")).to_contain_text("The node does not answer")
    node.start()
    expect(page.get_by_role("alert")).to_be_empty()
    expect(figure(page, "Produced")).to_have_text("0 B/s")
    expect(card(page, "Cluster").locator(".verdict")).to_have_text("Healthy")


def test_a_controller_shows_the_cluster_and_a_broker_that_is_down(visit, start_cluster):
    cluster = start_cluster(2, dedicated_controller=True, prepare=give_each_http)
    topic = cluster.create(on=[1, 2])
    page = visit(cluster.nodes[100])
    expect(card(page, "Cluster")).to_contain_text("Node 100")
    expect(card(page, "Shards").locator("tbody tr")).to_have_count(4)
    cluster.brokers[2].kill()
    for name in ("Groups", "Records"):
        tab(page, name)
        expect(page.locator(".empty")).to_contain_text("This node is only a controller")
    tab(page, "Overview")
    expect(page.locator(".problems li")).to_have_text(
        ["Broker 2 is down", "1 partition with a replica out of sync"]
    )
    page.get_by_role("link", name="1 partition").click()
    expect(cells(page, topic)).to_contain_text([topic, "1 under-replicated", "1", "2", "0 B"])
    page.get_by_role("link", name=topic).click()
    expect(page.locator(".replica.leader")).to_have_text("1")
    expect(page.locator(".replica.out-of-sync")).to_have_text("2")
