"""Headless Chromium browses records in the console."""

import random
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from clients import read, write
from cluster import eventually
from console import MARKUP, press
from monitoring import get, get_json
from txn_producer import TxnProducer

FOR_EVER = {"retention.ms": -1}


@pytest.fixture
def node(stocked):
    return stocked.brokers[1]


def test_records_are_shown_as_text_whatever_they_hold(visit, node):
    page = visit(node, "records?topic=orders")
    page.get_by_role("combobox", name="Topic").select_option("odd")
    keys = [MARKUP, "deleted", r"binary\xff\x00", "long", r"a\u{202e}b", "empty", "late"]
    expect(page.locator(".record .key")).to_have_text(keys)
    expect(page.locator(".record .value")).to_contain_text(
        [f"<b>{MARKUP}</b>", "tombstone", r"binary\x89PNG\r\n", "cutxxx", r"one\ntwo\u{1b}[0m"]
    )
    records = page.locator(".record")
    records.first.get_by_role("button").focus()
    page.keyboard.press("Enter")
    for record in records.all()[3:]:
        record.get_by_role("button").press("Space")
    expect(records.nth(0).locator("pre")).to_have_text([MARKUP, f"<b>{MARKUP}</b>"])
    expect(records.nth(0).locator("dt, dd")).to_have_text([MARKUP, MARKUP, "none", "null"])
    expect(records.nth(3)).to_contain_text("19.5 KiB · only the start is shown")
    assert records.nth(4).locator("pre").last.text_content() == "one\ntwo\\u{1b}[0m"
    assert records.nth(5).locator("pre").text_content() == (
        '{\n  "id": 12345678901234567890,\n  "tags": [\n    "a,b",\n    {}\n  ]\n}'
    )
    expect(records.nth(6)).to_contain_text(re.compile(r"46116860184273\d{5} ms"))


def expect_offsets(page, offsets):
    expect(page.locator(".record .offset")).to_have_text([str(offset) for offset in offsets])


def test_records_are_paged_both_ways(visit, node):
    page = visit(node, "records?topic=orders&partition=0", expected="status of 400")
    expect_offsets(page, range(35, 60))
    expect(page.get_by_role("button", name="Newer")).to_be_disabled()
    press(page, "Older")
    expect_offsets(page, range(10, 35))
    page.keyboard.press("Enter")
    expect_offsets(page, range(10))
    expect(page.get_by_role("button", name="Older")).to_be_disabled()
    press(page, "Newer")
    expect_offsets(page, range(10, 35))
    page.get_by_label("From offset").fill("57")
    press(page, "Read")
    expect_offsets(page, range(57, 60))
    for partition, says in [("1", "This partition is empty"), ("7", "cannot be read")]:
        page.get_by_role("spinbutton", name="Partition").fill(partition)
        press(page, "Read")
        expect(page.locator(".empty")).to_contain_text(says)


def test_paging_back_crosses_the_gaps_of_a_compacted_log(visit, stocked, node):
    config = {"cleanup.policy": "compact", "max.compaction.lag.ms": 100}
    topic = stocked.create(config=config)
    write(stocked, topic, [{"key": b"%d" % min(n, 60), "value": b"v"} for n in range(2000)])
    eventually(lambda: len(read(stocked, topic)) == 61, "the topic is compacted")
    page = visit(node, f"records?topic={topic}")
    expect_offsets(page, [*range(36, 60), 1999])
    press(page, "Older")
    expect_offsets(page, range(11, 36))


def test_records_of_transactions_say_their_outcome_and_their_markers_are_hidden(visit, node):
    txn = TxnProducer(node)
    topic = txn.create()
    for number in range(30):
        txn.write(topic, b"v")
        txn.finish(number % 2 == 0)
    page = visit(node, f"records?topic={topic.name}")
    expect_offsets(page, range(10, 60, 2))
    expect(page.get_by_role("button", name="Newer")).to_be_disabled()
    press(page, "Older")
    expect_offsets(page, range(0, 10, 2))
    expect(page.locator(".record .value")).to_have_text(["v", "abortedv", "v", "abortedv", "v"])
    press(page, "Newer")
    expect_offsets(page, range(10, 60, 2))
    expect(page.get_by_role("button", name="Newer")).to_be_disabled()
    later = TxnProducer(node)
    txn.write(topic, b"first")
    later.write(topic, b"second")
    later.finish(True)
    press(page, "Newest")
    expect(page.locator(".record .value").nth(-2)).to_have_text("openfirst")
    expect(page.locator(".record .value").last).to_have_text("unstablesecond")


@pytest.mark.parametrize("condition", ["", "&text=7"])
def test_paging_across_partitions_skips_and_repeats_nothing(stocked, node, condition):
    topic, rng = stocked.create(5, config=FOR_EVER), random.Random(1)
    times = [1000 * n + rng.randrange(30_000) for n in range(1, 301)]
    records = [
        {"value": b"%d" % n, "timestamp": at, "partition": rng.choice([0, 0, 0, 1, 2, 4])}
        for n, at in enumerate(times)
    ]
    write(stocked, topic, records, batch_num_messages=7)
    wanted = sorted(str(n) for n in range(300) if not condition or "7" in str(n))
    for start, name, cursor in ("", "before", "older"), ("&offset=0", "after", "newer"):
        seen, place = [], start
        while place is not None:
            page = get_json(
                node, f"/api/records?topic={topic}&partition=all&count=9{condition}{place}"
            )
            assert len(page["records"]) <= 9
            seen += [record["value"]["text"] for record in page["records"]]
            place = f"&{name}={page[cursor]}" if page["offsets_left"] else None
        assert sorted(seen) == wanted


def test_a_topic_is_read_from_a_time_and_a_new_topic_clears_the_form(visit, stocked, node):
    topic, noon = stocked.create(3, config=FOR_EVER), 1_700_049_600_000
    records = [
        {"value": b"%d" % n, "partition": n % 3, "timestamp": noon + n * 60_000} for n in range(40)
    ]
    write(stocked, topic, records)
    page = visit(node, f"records?topic={topic}")
    values = page.locator(".record .value")
    expect(values).to_have_text([str(n) for n in range(15, 40)])
    local = page.evaluate(
        "ms => new Date(ms - new Date(ms).getTimezoneOffset() * 6e4).toISOString()",
        noon + 36 * 60_000,
    )
    page.get_by_label("Or from local time").fill(local[:16])
    press(page, "Read")
    expect(values).to_have_text(["36", "37", "38", "39"])
    page.get_by_label("Contains").fill("stale")
    page.get_by_label("From offset").fill("9")
    page.get_by_role("combobox", name="Topic").select_option("orders")
    expect_offsets(page, range(35, 60))
    assert [field.input_value() for field in page.locator("form input").all()] == [""] * 6


def test_records_are_found_by_key_by_header_and_by_text(visit, stocked, node):
    topic = stocked.create(2)
    records = [
        {"key": f"k{n}", "value": f"value {n}", "headers": [("n", f"{n % 1000}")]}
        for n in range(3000)
    ]
    records[1234]["value"] = "An ÉCLAIR, please"
    write(stocked, topic, records)
    page = visit(node, f"records?topic={topic}")
    for label, typed, keys in [
        ("Key is", "k12", {"k12"}),
        ("Header", "n=5", {"k5", "k1005", "k2005"}),
        ("Contains", "éclair", {"k1234"}),
        ("Contains", "VALUE 2999", {"k2999"}),
    ]:
        page.get_by_label(label).fill(typed)
        press(page, "Read")
        expect(page.locator(".record .key").filter(has_text=min(keys))).to_have_count(1)
        expect(page.locator(".progress")).to_contain_text("Searched 3,000 of 3,000 offsets")
        assert set(page.locator(".record .key").all_text_contents()) == keys
        page.get_by_label(label).fill("")


def test_a_short_step_of_a_search_fetches_little_more_than_it_reads(stocked, node):
    topic = stocked.create()
    write(stocked, topic, [b"x" * 1000] * 1000, batch_num_messages=10)
    page = get_json(node, f"/api/records?topic={topic}&text=x&count=25&before=50")
    [shown] = (it for it in get_json(node, "/api/topics")["topics"] if it["name"] == topic)
    assert len(page["records"]) == 25 and 25_000 < shown["consumed_bytes"] < 100_000


def search_with_steps_held(visit, stocked, node, matches, before=""):
    """Begins a search, and holds back its later steps, or those that read from `before`."""
    topic, held = stocked.create(), []
    write(stocked, topic, [b"match"] * matches)
    page = visit(node, "topics")
    page.route(f"**/api/records?*before={before}*", lambda route: held.append(route))
    page.evaluate("topic => location.hash = `#/records?topic=${topic}&text=match`", topic)
    eventually(lambda: page.evaluate("1") and held, "the second step is asked for")
    return page, held


def test_a_search_shows_its_progress_and_can_be_cancelled_and_continued(visit, stocked, node):
    page, held = search_with_steps_held(visit, stocked, node, 110)
    expect(page.locator(".progress")).to_contain_text("Searched 25 of 110 offsets")
    press(page, "Cancel")
    held.pop().continue_()
    expect(page.locator(".progress")).to_contain_text("Searched 50 of 110 offsets")
    page.unroute_all()
    assert held == []
    press(page, "Search on")
    expect(page.locator(".record")).to_have_count(110)


def test_a_search_that_goes_on_before_its_cancelled_step_ends_repeats_nothing(visit, stocked, node):
    page, held = search_with_steps_held(visit, stocked, node, 60, before=35)
    press(page, "Cancel")
    press(page, "Search on")
    held.pop(0).continue_()
    eventually(lambda: page.evaluate("1") and held, "the second step is asked for again")
    expect(page.locator(".progress")).to_contain_text("Searched 50 of 60 offsets")
    held.pop().continue_()
    expect(page.locator(".progress")).to_contain_text("Searched 60 of 60 offsets")
    expect_offsets(page, range(60))


def test_a_followed_record_gets_the_outcome_of_its_transaction(visit, node):
    txn = TxnProducer(node)
    txn.write(topic := txn.create(), b"v")
    page = visit(node, f"records?topic={topic.name}&follow=1")
    expect(page.locator(".record .value")).to_have_text("openv")
    txn.finish(False)
    expect(page.locator(".record .value")).to_have_text("abortedv")


def test_following_shows_new_records_until_it_is_stopped(visit, stocked, node):
    topic = stocked.create(2)
    page = visit(node, f"records?topic={topic}")
    press(page, "Follow")
    expect(page.locator(".empty")).to_have_text("Waiting for records")
    for number in range(2):
        write(stocked, topic, [{"value": b"%d" % number, "partition": 1 - number}])
        expect(page.locator(".record .value").last).to_have_text(str(number))
    press(page, "Follow")
    expect(page.get_by_role("button", name="Newest")).to_be_visible()
    expect(page.locator(".record .value")).to_have_text(["0", "1"])


def test_a_record_has_a_page_with_all_of_it_and_can_be_downloaded(visit, node):
    page = visit(node, "records?topic=odd", expected="status of 404")
    page.locator(".record").nth(3).get_by_role("button").click()
    page.get_by_role("link", name="Open the whole record").click()
    expect(page.locator("h1 bdi")).to_have_text("odd-0 at 3")
    expect(page.locator("pre").last).to_have_text("x" * 20_000)
    page.evaluate("location.hash = '#/record?topic=odd&partition=0&offset=2'")
    expect(page.locator("pre").last).to_have_text(r"\x89PNG\r\n")
    with page.expect_download() as started:
        page.get_by_role("link", name="Download the value").click()
    assert started.value.suggested_filename == "odd-0-2.value"
    assert Path(started.value.path()).read_bytes() == b"\x89PNG\r\n"
    page.evaluate("location.hash = '#/record?topic=odd&partition=0&offset=99'")
    expect(page.locator(".empty")).to_contain_text("odd-0 has no record at offset 99")
    assert get(node, "/api/records?topic=odd&after=1.x").status == 400
