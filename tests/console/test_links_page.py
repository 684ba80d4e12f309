"""The console's page of cluster links."""

import re

from playwright.sync_api import expect

from admin import Admin
from clients import numbered, write
from console import card, cells
from links import Link, cluster_in
from monitoring import with_http


def test_the_page_shows_the_lag_and_what_is_stuck(visit, start_cluster, tmp_path):
    target = start_cluster(1, settings=with_http())
    page = visit(target.brokers[1], "links")
    expect(page.locator("main")).to_contain_text("There are no links")
    with cluster_in(tmp_path, "source") as source:
        link = Link(source, target)
        slow, deleted = link.topic("slow"), link.topic("deleted")
        write(source, slow, numbered(900, width=500), batch_num_messages=1)
        link.create("--throttle", "1kB/s").await_copied(deleted)
        shown = card(page, f"{link.name}, from {source.bootstrap}")
        expect(cells(shown, slow).nth(1)).to_have_text("Copying")
        expect(cells(shown, slow).nth(3)).to_have_text(re.compile(r"^\d{3}$"))
        Admin(source.brokers[1]).delete(deleted)
        expect(cells(shown, deleted).nth(1)).to_have_text("Stuck")
        expect(shown).to_contain_text("the source no longer has it")
