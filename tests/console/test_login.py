"""Users log in to the console of a secured cluster, and see what their ACLs allow."""

import contextlib
import http.client
import json

import pytest
from confluent_kafka import Consumer
from playwright.sync_api import expect

import wire
from access import DENY, DESCRIBE, GROUP, READ, THE_CLUSTER, TOPIC, SecurityAdmin, acl, credential
from audit_log import recorded
from clients import write
from cluster import Cluster, eventually, free_ports, penstock
from console import card, cells, press, tab
from members import at_coordinator
from secured import Security, password_of


def secured(root, protocol, brokers):
    cluster = Cluster(root, brokers, settings={"num.shards": 1}, security=Security(root, protocol))
    node = cluster.brokers[1]
    node.configure({"https.listener": f"127.0.0.1:{free_ports(1)[0]}"})
    if protocol == "SASL_SSL":
        node.configure({"listener.name.plaintext.ssl.client.auth": "none"})
    return cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with secured(tmp_path_factory.mktemp("login"), "SASL_SSL", 3) as cluster:
        for topic in "readable", "listed", "secret":
            write(cluster, cluster.create(1, 3, name=topic), [f"in {topic}"])
            for group in "ours", "theirs":
                assert at_coordinator(cluster, group).commit(topic, 0) == wire.NONE
        yield cluster


@pytest.fixture
def admin(cluster):
    return SecurityAdmin(cluster.brokers[1])


class Browser:
    """Sends requests from one address of the loopback network, with the last cookie that it got."""

    def __init__(self, cluster, source="127.0.0.1", identity=None):
        self.context, self.cookie = cluster.security.context(identity), ""
        self.address, self.source = cluster.brokers[1].settings["https.listener"], (source, 0)

    def send(self, path, body=None, kind="application/json"):
        connection = http.client.HTTPSConnection(
            self.address, timeout=30, context=self.context, source_address=self.source
        )
        headers = {"Cookie": self.cookie, "Content-Type": kind}
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        self.cookie = response.headers.get("Set-Cookie", self.cookie).split(";")[0]
        connection.close()
        return response

    def log_in(self, user, password=None):
        credentials = {"user": user, "password": password or password_of(user)}
        return self.send("/api/login", json.dumps(credentials))

    def json(self, path):
        response = self.send(path)
        assert response.status == 200, response.text
        return json.loads(response.text)


def log_in(page, user, password=None):
    page.get_by_label("User").fill(user)
    page.get_by_label("Password").fill(password or password_of(user))
    page.keyboard.press("Enter")


def test_a_user_logs_in_sees_what_is_allowed_and_logs_out(visit, cluster, admin):
    user = admin.new_user()
    admin.grant(acl(user, READ, TOPIC, "readable"), acl(user, DESCRIBE, TOPIC, "listed"))
    page = visit(cluster.brokers[1], "topics", expected="status of 40")
    log_in(page, user, "wrong")
    expect(page.get_by_role("status")).to_have_text("Invalid user name or password.")
    log_in(page, user)
    expect(page.locator("tbody tr a")).to_have_text(["listed", "readable"])
    assert page.evaluate("document.cookie") == ""
    tab(page, "Records")
    expect(page.locator(".empty")).to_contain_text("no ACL allows you Read on the topic listed")
    page.get_by_role("combobox", name="Topic").select_option("readable")
    expect(page.locator(".record .value")).to_have_text("in readable")
    tab(page, "Overview")
    expect(page.locator(".empty")).to_contain_text("They need Describe on the cluster")
    press(page, "Log out")
    log_in(page, "admin")
    expect(cells(card(page, "Brokers"), "Up")).to_have_count(3 * 8)
    expect(card(page, "Shards").locator("tbody tr")).to_have_count(3)


def test_what_the_acls_hide_is_not_said_to_be_absent(visit, cluster, admin):
    page = visit(cluster.brokers[1], expected="status of 401")
    log_in(page, admin.new_user())
    expect(card(page, "Cluster")).to_contain_text("no topics that you may see")
    for name in "Topics", "Groups":
        tab(page, name)
        expect(page.locator(".empty")).to_contain_text(f"no {name.lower()} that you may see")


def test_no_route_tells_a_user_of_what_the_acls_hide(cluster, admin):
    user, browser = admin.new_user(), Browser(cluster)
    open_to_all = ["cluster", "topics", "groups"]
    of_cluster = ["node", "history", "cache", "cache?broker=all"]
    of_secret = ["topic?name=secret", "topic?name=absent", "groups?name=theirs"]
    of_secret += [
        f"{it}?topic=secret&offset=0&part=value" for it in ("records", "record", "download")
    ]

    def statuses(routes):
        return {browser.send(f"/api/{route}").status for route in routes}

    assert statuses(open_to_all + of_cluster + of_secret) == {401}
    admin.grant(acl(user, READ, TOPIC, "readable"), acl(user, DESCRIBE, GROUP, "ours"))
    assert browser.log_in(user).status == 200
    assert statuses(of_cluster + of_secret) == {403} and browser.send("/metrics").status == 404
    denial = {"event": "denial", "principal": f"User:{user}", "address": "127.0.0.1"}
    recorded(cluster.brokers[1], "access", **denial, action="Read", resource="Topic:secret")
    [group] = eventually(lambda: browser.json("/api/groups")["groups"], "the group is listed")
    assert (group["name"], group["topics"], group["lag_records"]) == ("ours", ["readable"], 1)
    assert browser.json("/api/topic?name=readable")["settings"] is None
    assert browser.json("/api/cluster")["topic_count"] == 1
    for route in *open_to_all, "groups?name=ours":
        text = browser.send(f"/api/{route}").text
        assert not any(word in text for word in ("secret", "listed", "theirs", "data_dirs")), route

    admin.grant(acl(user, DESCRIBE, *THE_CLUSTER))
    eventually(lambda: statuses(of_cluster) == {200}, "the new ACL is in force")
    assert "theirs" not in browser.send("/api/cache?broker=all").text
    admin.grant(acl(user, READ, TOPIC, "readable", permission=DENY, host="127.0.0.1"))
    eventually(lambda: statuses(["records?topic=readable"]) == {403}, "the denial is in force")


def test_members_are_hidden_where_consumer_group_describe_would_refuse(cluster, admin):
    user, browser = admin.new_user(), Browser(cluster)
    admin.grant(acl(user, DESCRIBE, GROUP, "modern"))
    assert browser.log_in(user).status == 200
    settings = cluster.client(group_id="modern", group_protocol="consumer")
    with contextlib.closing(Consumer(settings)) as member:
        member.subscribe(["secret"])
        eventually(lambda: [member.poll(0.1)] and member.assignment(), "an assignment")

        def shown():
            return browser.json("/api/groups?name=modern")["groups"][0]

        assert "members" not in shown()
        admin.grant(acl(user, DESCRIBE, TOPIC, "secret"))
        eventually(lambda: len(shown()["members"]) == 1, "the member is shown")


def test_a_session_has_a_safe_cookie_and_ends_with_a_logout_or_a_new_password(cluster, admin):
    user, browser = admin.new_user(), Browser(cluster)
    cookie, *attributes = browser.log_in(user).headers["Set-Cookie"].split("; ")
    assert cookie.startswith("__Host-") and {"Secure", "HttpOnly", "SameSite=Strict"} < set(
        attributes
    )
    assert browser.send("/api/logout", "{}", "text/plain").status == 415
    assert browser.json("/api/cluster")["user"]["principal"] == f"User:{user}"
    browser.send("/api/logout", "{}")
    browser.cookie = cookie
    assert browser.send("/api/cluster").status == 401
    assert browser.log_in(user).status == 200
    assert admin.alter_users(credential(user, "another")) == [wire.NONE]
    eventually(lambda: browser.send("/api/cluster").status == 401, "the session ends")
    assert browser.send("/api/topics", "{}").status == 405


def test_guessing_is_bounded_and_other_addresses_go_on(cluster):
    guesser = Browser(cluster, "127.0.0.2")
    for body in "", "{}", json.dumps({"user": "a", "password": "x" * 5000}):
        assert guesser.send("/api/login", body).status == 400
    answers = [guesser.log_in(user, "guess") for user in ["alice", "nobody"] * 3]
    assert [answer.status for answer in answers] == [401] * 5 + [429]
    assert answers[0].text == answers[1].text and guesser.log_in("alice").status == 429
    assert Browser(cluster).log_in("alice").status == 200
    attempt = {"action": "console", "principal": "User:alice", "address": "127.0.0.2"}
    for error in "invalid user name or password", "too many failed attempts":
        recorded(cluster.brokers[1], "access", **attempt, outcome="failure", error=error)


def test_under_mutual_tls_the_certificate_is_the_login(tmp_path):
    with secured(tmp_path, "SSL", 1) as cluster:
        cluster.create(name="secret")
        for user, topics in ("admin", 1), ("alice", 0):
            browser = Browser(cluster, identity=cluster.security.authority.issue(f"CN={user}"))
            shown = browser.json("/api/cluster")
            assert (shown["user"]["principal"], shown["topic_count"]) == (f"User:{user}", topics)
        with pytest.raises(OSError):
            Browser(cluster).send("/api/cluster")
        node = cluster.brokers[1]
        assert f"https://{browser.address}" in node.log()
        recorded(node, "access", action="console", outcome="success", principal="User:alice")
        [refused] = recorded(node, "access", action="console", outcome="failure")
        assert "no certificate" in refused["error"]


def test_a_node_without_tls_says_what_the_listener_needs(tmp_path):
    overrides = [f"--override=log.dirs={tmp_path}", "--override=https.listener=127.0.0.1:1"]
    result = penstock("start", *overrides)
    assert result.returncode == 1 and "a client listener with SSL or SASL_SSL" in result.stderr
