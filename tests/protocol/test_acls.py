"""ACLs: that every API is held to them, and what each of them allows."""

from types import SimpleNamespace

import pytest
from confluent_kafka import Consumer, KafkaException, Producer
from confluent_kafka.admin import AdminClient, NewTopic
from kafka import KafkaProducer
from kafka.errors import TopicAuthorizationFailedError

import access
import wire
from access import (
    ALL,
    CLUSTER_ACTION,
    DENY,
    DESCRIBE,
    GROUP,
    PREFIXED,
    READ,
    THE_CLUSTER,
    TOPIC,
    TRANSACTIONAL_ID,
    WRITE,
    SecurityAdmin,
    acl,
    acl_filter,
    credential,
    quota,
)
from admin import METADATA_LOG
from clients import values, write
from cluster import eventually
from members import Group
from messages import schema
from raw_client import (
    BROKER_RESOURCE,
    FOREVER_MS,
    VERSIONS,
    RawClient,
    by_partition,
    every_version,
    fetch_request,
    fresh_name,
    new_topic,
    produce_request,
    unknown_topic,
)
from secured import await_log, seen_by

NO_TOPIC, NO_GROUP = wire.TOPIC_AUTHORIZATION_FAILED, wire.GROUP_AUTHORIZATION_FAILED
NO_CLUSTER, NO_ID = wire.CLUSTER_AUTHORIZATION_FAILED, wire.TRANSACTIONAL_ID_AUTHORIZATION_FAILED
HANDSHAKES = {"ApiVersions", "SaslHandshake", "SaslAuthenticate"}
RELAY_KEY = 10_000


@pytest.fixture
def user(operator):
    """A new user with no ACL."""
    return operator.new_user()


def as_user(user):
    return {"sasl_username": user, "sasl_password": f"{user}-secret"}


def requests(topic):
    """For each API: a request, the code that refuses it, and the ACLs that it needs.

    Where the code is a field's name, the response is filtered, and that field is empty or zero.
    The topic's name is also the group's and the transactional id.
    """
    name = topic.name

    def on(kind, *operations):
        return [(operation, kind, name) for operation in operations]

    def cluster(operation):
        return [(operation, *THE_CLUSTER)]

    named, group, txn = {"name": name}, {"group_id": name}, {"transactional_id": name}
    parts = {"topics": [named | {"partitions": [{}]}]}
    indexes = {"topics": [named | {"partition_indexes": [0]}]}
    by_id = named | {"topic_id": topic.id}
    shared = group | {"member_id": "a", "topics": [{"topic_id": topic.id, "partitions": [{}]}]}
    resources = {"resources": [{"resource_type": 2, "resource_name": name}]}
    describe, read_group = on(TOPIC, DESCRIBE), on(GROUP, READ)
    write_id, alter = on(TRANSACTIONAL_ID, WRITE), cluster(access.ALTER)
    return {
        "Produce": (produce_request(topic, {0: wire.batch([b"a"])}), NO_TOPIC, on(TOPIC, WRITE)),
        "Fetch": (fetch_request(topic, {0: 0}), NO_TOPIC, on(TOPIC, READ)),
        "ListOffsets": (parts | {"replica_id": -1}, NO_TOPIC, describe),
        "Metadata": ({"topics": [named]}, NO_TOPIC, describe),
        "OffsetForLeaderEpoch": (
            {"topics": [{"topic": name, "partitions": [{}]}]},
            NO_TOPIC,
            describe,
        ),
        "DescribeTopicPartitions": ({"topics": [named]}, NO_TOPIC, describe),
        "DescribeProducers": (indexes, NO_TOPIC, on(TOPIC, READ)),
        "CreateTopics": ({"topics": [new_topic(name)]}, NO_TOPIC, on(TOPIC, access.CREATE)),
        "CreatePartitions": ({"topics": [named]}, NO_TOPIC, on(TOPIC, access.ALTER)),
        "DeleteRecords": (parts, NO_TOPIC, on(TOPIC, access.DELETE)),
        "DescribeConfigs": (resources, NO_TOPIC, on(TOPIC, access.DESCRIBE_CONFIGS)),
        "AlterConfigs": (resources, NO_TOPIC, on(TOPIC, access.ALTER_CONFIGS)),
        "IncrementalAlterConfigs": (resources, NO_TOPIC, on(TOPIC, access.ALTER_CONFIGS)),
        "ListConfigResources": ({}, NO_CLUSTER, cluster(access.DESCRIBE_CONFIGS)),
        "FindCoordinator": ({"key": name, "coordinator_keys": [name]}, NO_GROUP, read_group),
        "JoinGroup": (group, NO_GROUP, read_group),
        "SyncGroup": (group, NO_GROUP, read_group),
        "Heartbeat": (group, NO_GROUP, read_group),
        "LeaveGroup": (group | {"members": [{"member_id": "a"}]}, NO_GROUP, read_group),
        "ConsumerGroupHeartbeat": (group, NO_GROUP, read_group),
        "OffsetCommit": (
            group | {"topics": [by_id | {"partitions": [{}]}]},
            NO_GROUP,
            read_group + on(TOPIC, READ),
        ),
        "OffsetFetch": (
            group
            | indexes
            | {"groups": [group | {"topics": [by_id | {"partition_indexes": [0]}]}]},
            NO_GROUP,
            on(GROUP, DESCRIBE) + describe,
        ),
        "DescribeGroups": ({"groups": [name]}, NO_GROUP, on(GROUP, DESCRIBE)),
        "ConsumerGroupDescribe": ({"group_ids": [name]}, NO_GROUP, on(GROUP, DESCRIBE)),
        "ListGroups": ({}, "groups", on(GROUP, DESCRIBE)),
        "OffsetDelete": (group | parts, NO_GROUP, on(GROUP, access.DELETE) + on(TOPIC, READ)),
        "DeleteGroups": ({"groups_names": [name]}, NO_GROUP, on(GROUP, access.DELETE)),
        "ShareGroupHeartbeat": (
            group | {"subscribed_topic_names": [name]},
            NO_GROUP,
            read_group + describe,
        ),
        "ShareGroupDescribe": ({"group_ids": [name]}, NO_GROUP, on(GROUP, DESCRIBE)),
        "ShareFetch": (
            shared | {"max_records": 1, "max_bytes": 1},
            NO_GROUP,
            read_group + on(TOPIC, READ),
        ),
        "ShareAcknowledge": (shared, NO_GROUP, read_group),
        "DescribeShareGroupOffsets": ({"groups": [group]}, NO_GROUP, on(GROUP, DESCRIBE)),
        "AlterShareGroupOffsets": (group, NO_GROUP, read_group),
        "DeleteShareGroupOffsets": (group, NO_GROUP, on(GROUP, access.DELETE)),
        "InitProducerId": (txn | {"transaction_timeout_ms": 60_000}, NO_ID, write_id),
        "AddPartitionsToTxn": (
            {
                "v3_and_below_transactional_id": name,
                "v3_and_below_topics": [named | {"partitions": [0]}],
            },
            NO_ID,
            write_id + on(TOPIC, WRITE),
        ),
        "AddOffsetsToTxn": (txn | group, NO_ID, write_id + read_group),
        "TxnOffsetCommit": (
            txn | group | {"topics": [named | {"topic_id": topic.id, "partitions": [{}]}]},
            NO_ID,
            write_id + read_group + on(TOPIC, READ),
        ),
        "EndTxn": (txn, NO_ID, write_id),
        "DescribeTransactions": (
            {"transactional_ids": [name]},
            NO_ID,
            on(TRANSACTIONAL_ID, DESCRIBE),
        ),
        "ListTransactions": ({}, "transaction_states", on(TRANSACTIONAL_ID, DESCRIBE)),
        "WriteTxnMarkers": ({"markers": [indexes]}, NO_CLUSTER, alter),
        "ElectLeaders": (
            {"topic_partitions": [{"topic": name, "partitions": [0]}]},
            NO_CLUSTER,
            alter,
        ),
        "AlterPartitionReassignments": (parts, NO_CLUSTER, alter),
        "ListPartitionReassignments": ({}, NO_CLUSTER, cluster(DESCRIBE)),
        "UnregisterBroker": ({"broker_id": 77}, NO_CLUSTER, alter),
        "AddRaftVoter": ({"voter_id": 77}, NO_CLUSTER, alter),
        "RemoveRaftVoter": ({"voter_id": 77}, NO_CLUSTER, alter),
        "UpdateFeatures": ({"feature_updates": []}, NO_CLUSTER, alter),
        "DescribeQuorum": ({"topics": METADATA_LOG}, NO_CLUSTER, cluster(DESCRIBE)),
        "AlterReplicaLogDirs": (
            {"dirs": [{"path": "/none", "topics": [named | {"partitions": [0]}]}]},
            NO_CLUSTER,
            alter,
        ),
        "DescribeLogDirs": ({"topics": None}, "results", cluster(DESCRIBE)),
        "DescribeCluster": (
            {"include_cluster_authorized_operations": True},
            "cluster_authorized_operations",
            cluster(DESCRIBE),
        ),
        "DescribeAcls": (acl_filter(), NO_CLUSTER, cluster(DESCRIBE)),
        "CreateAcls": ({"creations": [acl(name, READ, TOPIC, name)]}, NO_CLUSTER, alter),
        "DeleteAcls": ({"filters": [acl_filter(name)]}, NO_CLUSTER, alter),
        "DescribeClientQuotas": ({}, NO_CLUSTER, cluster(access.DESCRIBE_CONFIGS)),
        "AlterClientQuotas": (
            {"entries": [quota({"user": name}, producer_byte_rate=None)]},
            NO_CLUSTER,
            cluster(access.ALTER_CONFIGS),
        ),
        "DescribeUserScramCredentials": ({"users": []}, NO_CLUSTER, cluster(DESCRIBE)),
        "AlterUserScramCredentials": ({"upsertions": [credential(name)]}, NO_CLUSTER, alter),
        # DeleteTopics comes last, since it removes the topic that the other requests use.
        "DeleteTopics": (
            {"topics": [named], "topic_names": [name]},
            NO_TOPIC,
            on(TOPIC, access.DELETE),
        ),
    }


def codes(value):
    """Every error code in a response."""
    if isinstance(value, SimpleNamespace):
        fields = vars(value)
        own = {code for name, code in fields.items() if name.endswith("error_code") and code}
        return own | codes(list(fields.values()))
    return set().union(*map(codes, value)) if isinstance(value, list) else set()


def test_every_api_is_refused_before_authentication_and_without_permission(
    acl_cluster, operator, user
):
    topic, refusals = operator.create(), {NO_TOPIC, NO_GROUP, NO_CLUSTER, NO_ID}
    table, stranger = requests(topic), seen_by(acl_cluster, None)
    advertised = {api.api_key for api in RawClient(stranger).request("ApiVersions", 2).api_keys}
    assert advertised == {schema(f"{api}Request")["apiKey"] for api in {*table, *HANDSHAKES}}
    group = Group(acl_cluster.brokers[1], topic.name)
    eventually(lambda: group.commit(topic.name, 0) == wire.NONE, "there is a group to hide")
    operator.request("FindCoordinator", key_type=1, coordinator_keys=[topic.name])
    begin = table["InitProducerId"][0]
    eventually(lambda: not codes(operator.request("InitProducerId", **begin)), "and a transaction")
    client = RawClient(seen_by(acl_cluster, user))

    for api, (fields, refusal, _) in table.items():
        for version in VERSIONS[api]:
            early = RawClient(stranger)
            early.send_request(api, version, **fields)
            assert early.is_dropped(), (api, version)
            response = client.request(api, version, **fields)
            if isinstance(refusal, str):
                assert not getattr(response, refusal), (api, version, response)
            else:
                assert codes(response) == {refusal}, (api, version, response)
    assert operator.values(topic) == [] and operator.acls(topic.name) == set()

    def is_refused(api):
        fields, refusal, _ = table[api]
        response = client.request(api, VERSIONS[api][-1], **fields)
        is_hidden = isinstance(refusal, str) and not getattr(response, refusal)
        return is_hidden or codes(response) & refusals

    for api, (*_, needed) in table.items():
        for lacking in [*(needed if len(needed) > 1 else []), None]:
            operator.grant(*(acl(user, *one) for one in needed if one != lacking))
            assert bool(is_refused(api)) == bool(lacking), (api, lacking)
            operator.revoke(user)


def test_both_clients_and_the_log_name_a_missing_permission(acl_cluster, operator, user):
    topic, reports = operator.create().name, []
    producer = Producer(acl_cluster.client(**as_user(user)))
    producer.produce(topic, b"a", on_delivery=lambda error, _: reports.append(error))
    assert producer.flush(30) == 0 and reports[0].code() == NO_TOPIC
    login = acl_cluster.security.kafka_python(user) | {"enable_idempotence": False}
    producer = KafkaProducer(bootstrap_servers=acl_cluster.bootstrap, **login)
    with pytest.raises(TopicAuthorizationFailedError):
        producer.send(topic, b"a").get(30)
    producer.close()
    client = RawClient(seen_by(acl_cluster, user))
    await_log(acl_cluster, lambda: client.describe(topic), user, "lacks Describe on Topic", topic)


def test_write_on_a_topic_is_all_that_an_idempotent_producer_needs(acl_cluster, operator, user):
    topic, client = operator.create(), RawClient(seen_by(acl_cluster, user))
    assert client.request("InitProducerId", transactional_id=None).error_code == NO_CLUSTER
    operator.grant(acl(user, WRITE, TOPIC, topic.name))
    write(acl_cluster, topic.name, [b"a"], **as_user(user))
    assert operator.values(topic) == [b"a"] and client.read(topic).error_code == NO_TOPIC
    request = produce_request(topic, {0: wire.batch([b"b"])})
    assert codes(client.request("Produce", transactional_id="other", **request)) == {NO_ID}


@pytest.mark.parametrize("group_protocol", ["classic", "consumer"])
def test_the_usual_acls_are_all_that_a_transactional_copier_needs(
    acl_cluster, operator, user, group_protocol
):
    source, sink, login = operator.create(), operator.create(), as_user(user)
    operator.append(source, wire.batch([b"a"]))
    operator.grant(acl(user, READ, TOPIC, source.name), acl(user, READ, GROUP, user))
    operator.grant(acl(user, WRITE, TOPIC, sink.name), acl(user, WRITE, TRANSACTIONAL_ID, user))
    reading = {"group_protocol": group_protocol, "auto_offset_reset": "earliest"}
    consumer = Consumer(acl_cluster.client(group_id=user, **reading, **login))
    consumer.subscribe([source.name])
    producer = Producer(acl_cluster.client(transactional_id=user, **login))
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(sink.name, consumer.poll(30).value())
    positions = consumer.position(consumer.assignment())
    producer.send_offsets_to_transaction(positions, consumer.consumer_group_metadata(), 30)
    producer.commit_transaction(30)
    assert consumer.committed(positions, 30)[0].offset == 1
    consumer.close()
    eventually(lambda: values(acl_cluster, sink.name) == [b"a"], "the copy is visible")


def test_a_prefix_lets_a_team_manage_its_own_topics(acl_cluster, operator, user):
    operator.grant(acl(user, ALL, TOPIC, f"{user}.", PREFIXED))
    admin = AdminClient(acl_cluster.client(**as_user(user)))
    own, other = admin.create_topics([NewTopic(f"{user}.a"), NewTopic(user)]).values()
    own.result(30)
    with pytest.raises(KafkaException, match="lacks Create on Topic"):
        other.result(30)
    assert list(admin.list_topics(timeout=30).topics) == [f"{user}.a"]
    admin.delete_topics([f"{user}.a"])[f"{user}.a"].result(30)


def test_a_denial_beats_an_allowance_for_its_own_operation_and_host(acl_cluster, operator, user):
    topic, client = operator.create(), RawClient(seen_by(acl_cluster, user))
    for rule, may_read, may_describe in [
        (acl(user, READ, TOPIC, "*", host="127.0.0.2"), False, False),
        (acl(user, READ, TOPIC, topic.name[:-1]), False, False),
        (acl(user, READ, TOPIC, "*", host="127.0.0.1"), True, True),
        (acl(user, ALL, TOPIC, "*", permission=DENY, host="127.0.0.2"), True, True),
        (acl(user, READ, TOPIC, topic.name[:-1], PREFIXED, DENY), False, True),
        (acl("*", ALL, TOPIC, topic.name, permission=DENY), False, False),
    ]:
        operator.grant(rule)
        refusals = client.read(topic).error_code, client.describe(topic.name).error_code
        assert refusals == (NO_TOPIC * (not may_read), NO_TOPIC * (not may_describe)), rule
    assert operator.read(topic).error_code == wire.NONE


@pytest.mark.parametrize("protocol", ["SASL_PLAINTEXT"])
def test_everyone_may_be_allowed_what_no_acl_covers(start_cluster):
    cluster = start_cluster(1, settings={"allow.everyone.if.no.acl.found": "true"})
    alice = RawClient(seen_by(cluster, "alice"))
    covered, uncovered = alice.create(), alice.create()
    SecurityAdmin(cluster.brokers[1]).grant(acl("bob", WRITE, TOPIC, covered.name))
    assert [alice.read(topic).error_code for topic in (covered, uncovered)] == [NO_TOPIC, wire.NONE]


def test_metadata_does_not_tell_whether_a_hidden_topic_exists(acl_cluster, operator, user):
    hidden, absent, client = operator.create(), fresh_name(), RawClient(seen_by(acl_cluster, user))
    known, unknown = (client.describe(name, create=True) for name in (hidden.name, absent))
    assert vars(known) | {"name": absent} == vars(unknown) and known.error_code == NO_TOPIC
    [by_id] = client.request("Metadata", topics=[{"topic_id": hidden.id, "name": None}]).topics
    assert (by_id.error_code, by_id.name, by_id.partitions) == (NO_TOPIC, None, [])
    refused = client.delete(None, topic_id=hidden.id)
    assert refused.error_code == NO_TOPIC and hidden.name not in str(refused)
    assert client.read(unknown_topic(), version=12).error_code == NO_TOPIC
    assert client.request("Metadata", topics=None).topics == []
    assert client.request("DescribeTopicPartitions").topics == []

    operator.grant(acl(user, DESCRIBE, TOPIC, absent))
    assert client.describe(absent, create=True).error_code == NO_TOPIC
    assert operator.describe(absent).error_code == wire.UNKNOWN_TOPIC_OR_PARTITION
    operator.grant(acl(user, access.CREATE, TOPIC, absent))
    eventually(lambda: not client.describe(absent, create=True).error_code, "the topic is created")
    [listed] = client.request(
        "Metadata", topics=None, include_topic_authorized_operations=True
    ).topics
    assert listed.topic_authorized_operations == 1 << DESCRIBE | 1 << access.CREATE


def test_a_groups_offsets_and_a_brokers_settings_need_their_own_acls(acl_cluster, operator, user):
    shown, hidden, group = (
        operator.create().name,
        operator.create().name,
        Group(acl_cluster.brokers[1]),
    )
    for topic in shown, hidden:
        eventually(
            lambda topic=topic: group.commit(topic, 1) == wire.NONE, "the offset is committed"
        )
    operator.grant(acl(user, READ, GROUP, group.name), acl(user, ALL, TOPIC, shown))
    member = Group(seen_by(acl_cluster, user), group.name)
    assert member.offsets() == {(shown, 0): 1}
    topics = [{"name": name, "partitions": [{"committed_offset": 2}]} for name in (hidden, shown)]
    response = member.request("OffsetCommit", group_id=group.name, topics=topics)
    assert [codes(topic) for topic in response.topics] == [{NO_TOPIC}, set()]
    assert group.offsets() == {(shown, 0): 2, (hidden, 0): 1}
    beat = {"group_id": group.name, "subscribed_topic_names": [hidden]}
    assert codes(member.request("ConsumerGroupHeartbeat", **beat)) == {NO_TOPIC}
    broker = [{"resource_type": BROKER_RESOURCE, "resource_name": "1"}]
    for api in "DescribeConfigs", "AlterConfigs", "IncrementalAlterConfigs":
        assert codes(member.request(api, resources=broker)) == {NO_CLUSTER}


def test_a_fetch_session_gets_nothing_once_its_acl_has_gone(acl_cluster, operator, user):
    topic, client = operator.create(), RawClient(seen_by(acl_cluster, user))
    operator.grant(acl(user, READ, TOPIC, topic.name))
    session = client.request("Fetch", **fetch_request(topic, {0: 0}, session_epoch=0)).session_id
    assert session
    request = fetch_request(topic, {}, session_id=session, max_wait_ms=FOREVER_MS)
    waiting = client.send_request("Fetch", session_epoch=1, **request)
    operator.revoke(user)
    operator.append(topic, wire.batch([b"private"]))
    for response in (
        client.read_response(waiting),
        client.request("Fetch", session_epoch=2, **request),
    ):
        result = by_partition(response)[0]
        assert (result.error_code, result.records, result.high_watermark) == (NO_TOPIC, b"", -1)


def test_replica_fetches_and_rpcs_need_cluster_action(acl_cluster, operator, user):
    topic, node = operator.create(), seen_by(acl_cluster, user)
    operator.grant(acl(user, ALL, TOPIC, topic.name))
    assert RawClient(node).read(topic, version=12, replica_id=2).error_code == NO_TOPIC

    def send_rpc(node):
        client = RawClient(node)
        client.send(RELAY_KEY, 1, b"")
        assert client.is_dropped()

    await_log(acl_cluster, lambda: send_rpc(node), "closed the", user, "lacks ClusterAction")
    await_log(acl_cluster, lambda: send_rpc(seen_by(acl_cluster, None)), "before authenticating")
    operator.grant(acl(user, CLUSTER_ACTION, *THE_CLUSTER))
    assert RawClient(node).read(topic, version=12, replica_id=2).error_code != NO_TOPIC


@every_version("CreateAcls")
def test_acls_are_created_found_and_deleted(operator, user, version):
    rules = [acl(user, READ, TOPIC, "ab"), acl(user, WRITE, TOPIC, "a", PREFIXED)]
    operator.grant(*rules, rules[0], version=version)
    assert operator.acls(user, "ab", version=version) == {("ab", READ)}
    # In v0 every ACL and every filter is literal.
    covering = {("ab", READ), ("a", WRITE)} if version else {("ab", READ)}
    assert operator.acls(user, "ab", access.MATCH, version=version) == covering
    for change in {"principal": user}, {"operation": 1}, {"resource_type": access.CLUSTER}:
        response = operator.request("CreateAcls", version, creations=[rules[0] | change])
        assert codes(response) == {wire.INVALID_REQUEST}
    assert len(operator.revoke(user, version)) == 2 and operator.acls(user) == set()


def test_too_many_changes_at_once_are_all_refused_with_the_limit(acl_cluster):
    operator = SecurityAdmin(acl_cluster.brokers[1])
    many = [acl("crowd", READ, TOPIC, f"t{n}") for n in range(10_001)]
    created = operator.request("CreateAcls", creations=many).results
    deleted = operator.request("DeleteAcls", filters=[acl_filter("crowd")] * 1001).filter_results
    for results, limit in (created, "10000"), (deleted, "1000"):
        assert {result.error_code for result in results} == {wire.POLICY_VIOLATION}
        assert limit in results[0].error_message
    assert not operator.acls("crowd")
