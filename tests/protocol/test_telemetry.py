"""Client telemetry (KIP-714): subscriptions, pushes, and what Prometheus then sees."""

import gzip

import pytest
from confluent_kafka import Consumer, Producer

import wire
from admin import Admin
from cluster import Cluster, eventually
from messages import NO_ID
from monitoring import Scrape, promtool, with_http
from raw_client import CLIENT_METRICS_RESOURCE, RawClient, fresh_name

GZIP, MAX_BYTES, HOUR_MS = 1, 20_000, 3_600_000


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = with_http(num_shards=2, telemetry_max_bytes=MAX_BYTES)
    settings["group.initial.rebalance.delay.ms"] = 0
    with Cluster(tmp_path_factory.mktemp("telemetry"), settings=settings) as running:
        yield running


@pytest.fixture
def node(cluster):
    return cluster.brokers[1]


def subscribe(node, name, metrics="app.", interval_ms=HOUR_MS, selectors=""):
    """Subscribes to the clients whose id starts with `name`."""
    match = f"client_id=(?s){name}.*,{selectors}"
    values = {"metrics": metrics, "interval.ms": interval_ms, "match": match}
    assert Admin(node).change(name, values, CLIENT_METRICS_RESOURCE) == wire.NONE


def field(number, content):
    """A Protobuf field of text or of a message."""
    content = content.encode() if isinstance(content, str) else content
    return bytes([number << 3 | 2]) + wire.uvarint(len(content)) + content


def gauge(name, value=1, **attributes):
    """OTLP for one metric. Several can be joined."""
    pairs = (field(7, field(1, key) + field(2, field(1, it))) for key, it in attributes.items())
    point = b"\x31" + value.to_bytes(8, "little") + b"".join(pairs)
    return field(1, field(2, field(2, field(1, name) + field(5, field(1, point)))))


class Client:
    """A client that makes a new connection for each request, and so moves between shards."""

    def __init__(self, node, client_id):
        self.node, self.client_id, self.id = node, client_id, NO_ID

    def request(self, api, **fields):
        connection = RawClient(self.node)
        connection.client_id = self.client_id
        connection.request("ApiVersions", client_software_name="raw", client_software_version="1")
        response = connection.request(api, 0, **{"client_instance_id": self.id, **fields})
        connection.close()
        return response

    def ask(self):
        response = self.request("GetTelemetrySubscriptions")
        if not response.error_code:
            self.id, self.subscription_id = response.client_instance_id, response.subscription_id
        return response

    def push(self, metrics=b"", **fields):
        fields = {"subscription_id": self.subscription_id, "metrics": metrics, **fields}
        return self.request("PushTelemetry", **fields).error_code


def asked(node, name):
    client = Client(node, name)
    assert client.ask().error_code == wire.NONE
    return client


def test_real_clients_latencies_reach_prometheus(cluster, node):
    name, topic = fresh_name(), cluster.create()
    subscribe(node, name, "*", 100, "client_software_name=confluent-kafka-python")
    producer = Producer(cluster.client(client_id=name))
    consumer = Consumer(cluster.client(client_id=name, group_id=name))
    consumer.subscribe([topic])

    def has_all():
        producer.produce(topic, b"a")
        producer.flush(30)
        consumer.poll(0.05)
        scrape = Scrape(node)

        def value(metric, kind="value", **labels):
            labels |= {"metric": f"org.apache.kafka.{metric}", "client_id": name}
            return scrape.samples(f"client_metric_{kind}", **labels)

        return (
            value("producer.node.request.latency.max", broker="1")
            and value("producer.connection.creation.total", "total")
            and value("consumer.fetch.manager.fetch.latency.avg")
            and scrape.samples("client_info", client_id=name, group=name)
            and scrape
        )

    promtool("check", "metrics", feed=eventually(has_all, "both clients push").text)
    consumer.close()


def test_a_client_gets_the_union_of_the_subscriptions_that_match_it(node):
    name = fresh_name()
    subscribe(node, name, "a.,b.", 2000, "client_software_name=raw,client_source_address=127.*")
    subscribe(node, name[:-1], "b.,c.", 1000, r"client_source_port=\d+")
    subscribe(node, name[:-2], "*", 100, "client_software_version=2")
    told = Client(node, name).ask()
    assert (told.requested_metrics, told.push_interval_ms) == (["a.", "b.", "c."], 1000)
    assert (told.telemetry_max_bytes, told.accepted_compression_types) == (MAX_BYTES, [4, 3, 1, 2])
    told = Client(node, "another").ask()
    assert (told.requested_metrics, told.push_interval_ms) == ([], 300_000)
    assert told.client_instance_id != NO_ID


def test_pushes_are_throttled_except_for_the_last(node):
    name = fresh_name()
    subscribe(node, name)
    client = asked(node, name)
    assert client.push(gzip.compress(gauge("app.x", 5)), compression_type=GZIP) == wire.NONE
    assert client.push(gauge("app.x", 6)) == wire.THROTTLING_QUOTA_EXCEEDED
    assert client.ask().error_code == wire.THROTTLING_QUOTA_EXCEEDED
    assert Scrape(node)("client_metric_value", client_id=name) == 5
    assert client.push(gauge("app.x", 7), terminating=True) == wire.NONE
    assert client.push(gauge("app.x", 8), terminating=True) == wire.INVALID_REQUEST
    assert Scrape(node)("client_metric_value", client_id=name) == 7


def test_a_changed_subscription_makes_the_client_ask_again(node):
    name = fresh_name()
    subscribe(node, name)
    client = asked(node, name)
    assert client.push(gauge("app.x")) == wire.NONE
    subscribe(node, name, "other.")
    assert client.push(gauge("app.x")) == wire.UNKNOWN_SUBSCRIPTION_ID
    assert client.ask().requested_metrics == ["other."]
    assert client.push(gauge("app.x") + gauge("other.x", 3)) == wire.NONE
    assert Scrape(node)("client_metric_value", client_id=name) == 3


BAD_PUSHES = {
    "no id": ({"client_instance_id": NO_ID}, wire.INVALID_REQUEST),
    "no codec": ({"compression_type": -1}, wire.UNSUPPORTED_COMPRESSION_TYPE),
    "large": ({"metrics": bytes(MAX_BYTES + 1)}, wire.TELEMETRY_TOO_LARGE),
    "large inside": (
        {"metrics": gzip.compress(bytes(MAX_BYTES + 1)), "compression_type": GZIP},
        wire.TELEMETRY_TOO_LARGE,
    ),
    "not gzip": ({"metrics": b"plain", "compression_type": GZIP}, wire.INVALID_RECORD),
    "truncated": ({"metrics": gauge("app.x")[:-1]}, wire.INVALID_RECORD),
}


@pytest.mark.parametrize(("fields", "code"), BAD_PUSHES.values(), ids=BAD_PUSHES)
def test_a_bad_push_gets_kafkas_error(node, fields, code):
    subscribe(node, "bad")
    assert asked(node, "bad").push(**fields) == code


def test_a_clients_text_stays_in_label_values(node):
    odd = '"} 1\npenstock_ready 0\\\r\0'
    shown = odd.translate(dict.fromkeys(b"\n\r\0", "\ufffd"))
    name = fresh_name()
    subscribe(node, name, "*")
    metrics = [gauge("penstock_ready", 7), gauge(odd, topic=odd, le=odd), gauge("a", b="c" * 600)]
    assert asked(node, name + odd).push(b"".join(metrics * 2)) == wire.NONE
    scrape = Scrape(node)
    promtool("check", "metrics", feed=scrape.text)
    found = scrape.samples("client_metric_value", client_id=name + shown)
    assert [(it.labels["metric"], it.labels["topic"], it.labels["attributes"]) for it in found] == [
        (shown, shown, f"le={shown}"),
        ("penstock_ready", "", ""),
    ]
    assert len(scrape.samples("ready")) == 1 and scrape("client_metric_series_dropped_total") == 2


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ({"interval.ms": 99}, wire.INVALID_REQUEST),
        ({"interval": 100}, wire.INVALID_REQUEST),
        ({"interval.ms": "often"}, wire.INVALID_CONFIG),
        ({"match": "user=alice"}, wire.INVALID_CONFIG),
    ],
)
def test_a_bad_subscription_gets_kafkas_error(node, values, code):
    assert Admin(node).change("refused", values, CLIENT_METRICS_RESOURCE) == code


def test_a_cluster_takes_100_subscriptions(start_node):
    admin, configs = Admin(start_node()), [{"name": "metrics", "value": "*"}]
    resource = {"resource_type": CLIENT_METRICS_RESOURCE, "configs": configs}
    resources = [resource | {"resource_name": str(number)} for number in range(101)]
    codes = [it.error_code for it in admin.request("AlterConfigs", resources=resources).responses]
    assert codes == [wire.NONE] * 100 + [wire.POLICY_VIOLATION]
    assert admin.change("0", {"metrics": "a."}, CLIENT_METRICS_RESOURCE) == wire.NONE


def test_without_a_subscription_no_metrics_are_asked_for(sharded):
    client = asked(sharded, "app")
    assert client.ask().requested_metrics == []
    assert client.push(gauge("app.x"), subscription_id=0) == wire.UNKNOWN_SUBSCRIPTION_ID
