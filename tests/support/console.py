"""What the console's browser tests share: odd data, and ways to find a page's parts."""

from playwright.sync_api import expect

import wire
from cluster import eventually
from members import Group

MARKUP = '<img src=x onerror="alert(1)"><script>alert(2)</script>'
HOSTILE = f"{MARKUP} #?&name=%zz+/../\u202e\n"
HOSTILE_SHOWN = f"{MARKUP} #?&name=%zz+/../\\u{{202e}}\\n"
ODD_RECORDS = [
    {"key": MARKUP, "value": f"<b>{MARKUP}</b>", "headers": [(MARKUP, MARKUP), ("none", None)]},
    {"key": "deleted", "value": None},
    {"key": b"\xff\x00", "value": b"\x89PNG\r\n"},
    {"key": "long", "value": "x" * 20_000},
    {"key": "a\u202eb", "value": "one\ntwo\x1b[0m"},
    {"key": "", "value": '{"id":12345678901234567890,"tags":["a,b",{}]}'},
    {"key": "late", "value": "far off", "timestamp": 2**62},
]

expect.set_options(timeout=20_000)


def commit(cluster, name, topic, offset):
    group = Group(cluster.brokers[1], name)
    eventually(lambda: group.commit(topic, offset) == wire.NONE, "the group commits")


def tab(page, name):
    link = page.get_by_role("navigation").get_by_role("link", name=name)
    link.click()
    expect(link).to_have_attribute("aria-current", "page")
    settle(page)


def settle(page):
    expect(page.locator("main:not([aria-busy]) h1")).to_be_attached()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def figure(page, label):
    return page.get_by_role("group", name=label, exact=True).locator(".figure")


def cells(within, text):
    return within.locator("tbody tr").filter(has_text=text).locator("td")
