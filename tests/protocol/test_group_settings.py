"""The settings of a single group, and ListConfigResources."""

import pytest

import access
import wire
from admin import Admin
from audit_log import recorded
from cluster import eventually
from members import Consumer, Group
from raw_client import (
    BROKER_RESOURCE,
    CLIENT_METRICS_RESOURCE,
    GROUP_RESOURCE,
    TOPIC_RESOURCE,
    every_version,
    fresh_name,
)
from secured import seen_by

SESSION, INTERVAL = "consumer.session.timeout.ms", "consumer.heartbeat.interval.ms"
FROM_FILE, FROM_DEFAULT, FROM_GROUP = 4, 5, 8


@pytest.fixture
def admin(sharded):
    return Admin(sharded)


def own(admin, name):
    configs = admin.configs(name, GROUP_RESOURCE).items()
    return {key: it.value for key, it in configs if it.config_source == FROM_GROUP}


def test_settings_are_changed_replaced_and_described_without_a_group(admin):
    name, reset = fresh_name(), {"share.auto.offset.reset": "by_duration:P1DT2H"}
    assert admin.change(name, {SESSION: 50_000}, GROUP_RESOURCE, validate_only=True) == wire.NONE
    assert own(admin, name) == {}
    assert admin.change(name, {SESSION: 50_000}, GROUP_RESOURCE) == wire.NONE
    assert admin.change(name, reset, GROUP_RESOURCE) == wire.NONE
    assert own(admin, name) == {SESSION: "50000", **reset}
    session = admin.configs(name, GROUP_RESOURCE, include_synonyms=True)[SESSION]
    assert [(it.name, it.value, it.source) for it in session.synonyms] == [
        (SESSION, "50000", FROM_GROUP),
        (f"group.{SESSION}", "45000", FROM_DEFAULT),
    ]
    assert admin.replace(name, {INTERVAL: 6000}, GROUP_RESOURCE) == wire.NONE
    assert own(admin, name) == {INTERVAL: "6000"}


@pytest.mark.parametrize(
    "values",
    [
        {SESSION: 44_999},
        {SESSION: 60_001},
        {SESSION: "soon"},
        {"share.delivery.count.limit": 11},
        {"share.auto.offset.reset": "by_duration:-PT1H"},
        {"share.isolation.level": "serializable"},
        {"streams.num.standby.replicas": 1},
        {INTERVAL: 6000, "retention.ms": 1},
    ],
)
def test_a_bad_setting_is_refused_and_changes_nothing(admin, values):
    name = fresh_name()
    assert admin.change(name, values, GROUP_RESOURCE) == wire.INVALID_CONFIG
    assert own(admin, name) == {}


def test_there_are_no_settings_for_all_groups(admin):
    assert admin.change("", {SESSION: 50_000}, GROUP_RESOURCE) == wire.INVALID_REQUEST


def test_a_groups_settings_reach_only_its_members_and_outlive_a_restart(start_node):
    bounds = {"group.consumer.min.session.timeout.ms": 100, f"group.{INTERVAL}": 200}
    node = start_node(bounds | {"group.consumer.min.heartbeat.interval.ms": 50})
    group, other = Group(node), Group(node)
    assert Admin(node).configs(group.name, GROUP_RESOURCE)[INTERVAL].config_source == FROM_FILE
    assert Admin(node).change(group.name, {SESSION: 200}, GROUP_RESOURCE) == wire.INVALID_CONFIG
    values = {SESSION: 200, INTERVAL: 60}
    assert Admin(node).change(group.name, values, GROUP_RESOURCE) == wire.NONE
    assert Consumer(other, "topic").try_heartbeat().heartbeat_interval_ms == 200
    assert Consumer(group, "topic").try_heartbeat().heartbeat_interval_ms == 60
    eventually(lambda: group.described_consumers().group_state == "Empty", "the member expires")
    assert len(other.described_consumers().members) == 1
    node.kill()
    node.start()
    eventually(
        lambda: own(Admin(node), group.name) == {SESSION: "200", INTERVAL: "60"}, "they load"
    )


@every_version("ListConfigResources")
def test_resources_are_listed_by_type_while_they_have_settings(admin, version):
    def listed(*types):
        response = admin.request("ListConfigResources", version, resource_types=types)
        kinds = {(it.resource_type, it.resource_name) for it in response.config_resources}
        return response.error_code or {kind for kind, it in kinds if it in (name, "1")}

    name = admin.create().name
    admin.change(name, {SESSION: 50_000}, GROUP_RESOURCE)
    admin.change(name, {"metrics": "none."}, CLIENT_METRICS_RESOURCE)
    others = {BROKER_RESOURCE, TOPIC_RESOURCE} if version else set()
    assert listed() == others | {CLIENT_METRICS_RESOURCE} | ({GROUP_RESOURCE} if version else set())
    assert version == 0 or listed(GROUP_RESOURCE) == {GROUP_RESOURCE}
    assert version == 0 or listed(GROUP_RESOURCE, 3) == wire.UNSUPPORTED_VERSION
    admin.change(name, {SESSION: None}, GROUP_RESOURCE)
    admin.change(name, {"metrics": None}, CLIENT_METRICS_RESOURCE)
    assert listed() == others


def test_a_groups_settings_take_acls_on_the_group_and_are_audited(acl_cluster, operator):
    name, user = fresh_name(), operator.new_user()
    admin, resource = Admin(seen_by(acl_cluster, user)), {"resource_type": GROUP_RESOURCE}

    def outcomes():
        described = admin.request("DescribeConfigs", resources=[resource | {"resource_name": name}])
        return described.results[0].error_code, admin.change(
            name, {SESSION: 50_000}, GROUP_RESOURCE
        )

    denied = wire.GROUP_AUTHORIZATION_FAILED
    assert outcomes() == (denied, denied)
    operator.grant(access.acl(user, access.DESCRIBE_CONFIGS, access.GROUP, name))
    assert outcomes() == (wire.NONE, denied)
    operator.grant(access.acl(user, access.ALTER_CONFIGS, access.GROUP, name))
    assert outcomes() == (wire.NONE, wire.NONE)
    refusal = admin.change(name, {"metrics": "*"}, CLIENT_METRICS_RESOURCE)
    assert refusal == wire.CLUSTER_AUTHORIZATION_FAILED
    change = {"resource": f"Group:{name}", "detail": f"Set {SESSION}=50000", "outcome": "success"}
    recorded(acl_cluster.brokers[1], "changes", action="AlterConfigs", **change)
