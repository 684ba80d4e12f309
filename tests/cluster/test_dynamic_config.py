"""Dynamic configuration of topics, brokers and the whole cluster."""

import pytest

import wire
from admin import APPEND, SUBTRACT, Admin, leading, place
from cluster import eventually
from raw_client import BROKER_RESOURCE, VERSIONS, every_version, fresh_name
from wire import batch

TOPIC_SOURCE, BROKER_SOURCE, CLUSTER_SOURCE, DEFAULT_SOURCE = 1, 2, 3, 5
LIMIT, BROKER_LIMIT, DEFAULT_LIMIT = "max.message.bytes", "message.max.bytes", 1048588

either_api = pytest.mark.parametrize(
    "alter, version",
    [(Admin.replace, v) for v in VERSIONS["AlterConfigs"]]
    + [(Admin.change, v) for v in VERSIONS["IncrementalAlterConfigs"]],
)


@pytest.fixture
def admins(shared_cluster):
    admins = {i: Admin(node) for i, node in shared_cluster.brokers.items()}
    yield admins
    for name in "", "1":
        assert admins[1].replace(name, {}, BROKER_RESOURCE) == wire.NONE
    for i, admin in admins.items():
        admin.await_setting(str(i), BROKER_LIMIT, DEFAULT_LIMIT, BROKER_RESOURCE)


def await_verdict(leader, topic, size, code):
    def reached():
        return leader.try_append(topic, batch([b"x" * size])).error_code == code

    eventually(reached, f"a batch of {size} bytes gets code {code}")


@either_api
def test_a_topics_setting_changed_through_any_node_applies_at_once(
    shared_cluster, admins, alter, version
):
    topic = place(shared_cluster, [1, 2, 3])
    leader = leading(shared_cluster.brokers[1], topic)
    for i, admin in admins.items():
        assert alter(admin, topic.name, {LIMIT: 1000 * i}, version=version) == wire.NONE
        for other in admins.values():
            assert other.await_setting(topic.name, LIMIT, 1000 * i).config_source == TOPIC_SOURCE
        await_verdict(leader, topic, 1000 * i - 500, wire.NONE)
        await_verdict(leader, topic, 1000 * i, wire.MESSAGE_TOO_LARGE)


@either_api
def test_a_brokers_setting_outranks_the_clusters_and_both_apply_dynamically(
    shared_cluster, admins, alter, version
):
    topics = {i: place(shared_cluster, [i]) for i in (1, 2)}
    assert alter(admins[3], "", {BROKER_LIMIT: 1000}, BROKER_RESOURCE, version) == wire.NONE
    for i, topic in topics.items():
        assert admins[i].await_setting(topic.name, LIMIT, 1000).config_source == CLUSTER_SOURCE
        await_verdict(admins[i], topic, 2000, wire.MESSAGE_TOO_LARGE)
    assert admins[2].configs("", BROKER_RESOURCE)[BROKER_LIMIT].value == "1000"

    assert alter(admins[1], "1", {BROKER_LIMIT: 5000}, BROKER_RESOURCE, version) == wire.NONE
    described = admins[1].await_setting("1", BROKER_LIMIT, 5000, BROKER_RESOURCE)
    assert [(synonym.source, synonym.value) for synonym in described.synonyms] == [
        (BROKER_SOURCE, "5000"),
        (CLUSTER_SOURCE, "1000"),
        (DEFAULT_SOURCE, str(DEFAULT_LIMIT)),
    ]
    await_verdict(admins[1], topics[1], 2000, wire.NONE)
    assert admins[2].refusal(topics[2], batch([b"x" * 2000])) == wire.MESSAGE_TOO_LARGE


@either_api
def test_a_bad_or_merely_validated_change_alters_nothing(shared_cluster, admins, alter, version):
    topic, admin = place(shared_cluster, [2]), admins[2]
    for bad in {"segment.ms": "soon"}, {"no.such.key": 1}, {"min.insync.replicas": 0}:
        assert alter(admin, topic.name, {LIMIT: 1, **bad}, version=version) == wire.INVALID_CONFIG
    missing = alter(admin, fresh_name(), {LIMIT: 1}, version=version)
    assert missing == wire.UNKNOWN_TOPIC_OR_PARTITION
    assert alter(admin, "2", {"log.dirs": "x"}, BROKER_RESOURCE, version) == wire.INVALID_REQUEST
    assert alter(admin, topic.name, {LIMIT: 1}, version=version, validate_only=True) == wire.NONE
    # Changes arrive in order, so an earlier change would be visible once this one is.
    assert admin.change(topic.name, {"segment.ms": 123_456}) == wire.NONE
    admin.await_setting(topic.name, "segment.ms", 123_456)
    assert admin.configs(topic.name)[LIMIT].config_source == DEFAULT_SOURCE


@every_version("AlterConfigs")
def test_alter_configs_resets_what_it_leaves_out(shared_cluster, admins, version):
    topic = place(shared_cluster, [1], {LIMIT: 1000})
    assert admins[1].replace(topic.name, {"segment.ms": 123_456}, version=version) == wire.NONE
    admins[1].await_setting(topic.name, "segment.ms", 123_456)
    assert admins[1].configs(topic.name)[LIMIT].config_source == DEFAULT_SOURCE


@every_version("IncrementalAlterConfigs")
def test_incremental_changes_append_subtract_and_delete_and_keep_the_rest(
    shared_cluster, admins, version
):
    topic, admin = place(shared_cluster, [1], {LIMIT: 1000, "segment.ms": 123_456}), admins[1]
    key = "leader.replication.throttled.replicas"
    for how, value, result in (APPEND, "0:1,0:2", "0:1,0:2"), (SUBTRACT, "0:1", "0:2"):
        assert admin.change(topic.name, {key: value}, version=version, how=how) == wire.NONE
        admin.await_setting(topic.name, key, result)
    assert admin.change(topic.name, {LIMIT: 1}, version=version, how=APPEND) == wire.INVALID_CONFIG
    assert admin.change(topic.name, {LIMIT: None}, version=version) == wire.NONE
    admin.await_setting(topic.name, LIMIT, DEFAULT_LIMIT)
    assert admin.configs(topic.name)["segment.ms"].value == "123456"


def test_the_minimum_isr_applies_dynamically_and_changes_outlast_a_restart(start_cluster):
    cluster = start_cluster(2, dedicated_controller=True)
    topic, (first, second) = place(cluster, [1, 2]), cluster.brokers.values()
    second.stop()
    admin = leading(first, topic)
    admin.append(topic, batch([b"one copy is enough"]))
    assert admin.change("", {"min.insync.replicas": 2}, BROKER_RESOURCE) == wire.NONE
    await_verdict(admin, topic, 1, wire.NOT_ENOUGH_REPLICAS)
    assert admin.change(topic.name, {"min.insync.replicas": 1}) == wire.NONE
    await_verdict(admin, topic, 1, wire.NONE)
    first.stop()
    cluster.nodes[100].stop()
    cluster.start(*cluster.nodes.values())
    assert Admin(second).configs("", BROKER_RESOURCE)["min.insync.replicas"].value == "2"
    assert Admin(second).configs(topic.name)["min.insync.replicas"].value == "1"
