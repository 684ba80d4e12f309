"""A browser on a node's console, and a node that has something to show."""

import pytest

from clients import numbered, values, write
from cluster import PROMPT_CLEANUP, Cluster
from console import HOSTILE, ODD_RECORDS, commit
from monitoring import http_port, with_http


@pytest.fixture
def visit(window, start_node, start_cluster):
    """Opens a node's console, and fails the test for any error, dialog or foreign request.
    The fixtures that start nodes are named so that their nodes outlive the page."""
    faults, listeners = [], {}

    def open_console(node, address="", expected=None):
        """`expected` is part of the errors that the test is going to cause."""
        secure = node.settings.get("https.listener")
        origin = f"https://{secure}/" if secure else f"http://127.0.0.1:{http_port(node)}/"
        for event, listener in listeners.items():
            window.remove_listener(event, listener)
        window.goto("about:blank")
        listeners.update(
            console=lambda it: expected and expected in it.text or faults.append(it.text),
            pageerror=lambda error: faults.append(error),
            dialog=lambda dialog: (faults.append(dialog.message), dialog.dismiss()),
            request=lambda it: it.url.startswith(origin) or faults.append(it.url),
        )
        for event, listener in listeners.items():
            window.on(event, listener)
        window.set_viewport_size({"width": 1100, "height": 700})
        window.emulate_media(color_scheme="light")
        window.goto(f"{origin}#/{address}")
        return window

    yield open_console
    injected = window.locator("main :is(img, script, b)").count()
    for event, listener in listeners.items():
        window.remove_listener(event, listener)
    window.evaluate("localStorage.clear()")
    window.goto("about:blank")
    window.context.clear_cookies()
    window.unroute_all(behavior="ignoreErrors")
    assert (faults, injected) == ([], 0)


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    settings = with_http(num_shards=2) | PROMPT_CLEANUP
    with Cluster(tmp_path_factory.mktemp("console"), settings=settings) as cluster:
        cluster.create(2, name="orders", config={"retention.ms": 86_400_000})
        cluster.create(120, name="wide")
        cluster.create(name="odd")
        write(cluster, "orders", [{"value": value, "partition": 0} for value in numbered(60)])
        write(cluster, "odd", ODD_RECORDS)
        assert len(values(cluster, "odd", client_id=HOSTILE)) == len(ODD_RECORDS)
        commit(cluster, "billing", "orders", 18)
        commit(cluster, HOSTILE, "odd", 2)
        yield cluster
