"""The console and `penstock consume` decode what Confluent's serializers write."""

import base64
import decimal
import http.server
import json
import struct
import threading
import time
from io import BytesIO

import fastavro
import pytest
from playwright.sync_api import expect

from clients import write
from cluster import Cluster, free_ports
from commands import Commands
from console import MARKUP, press
from monitoring import get_json, with_http

MONEY = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
PRICE = {"type": "record", "name": "shop.Price", "fields": [{"name": "amount", "type": MONEY}]}
FIELDS = {"note": "string", "price": ["null", "shop.Price"], "weight": "float", "tag": "bytes"}
ORDER = {
    "type": "record",
    "name": "shop.Order",
    "fields": [{"name": n, "type": t} for n, t in FIELDS.items()],
}
CHAIN = {"type": "record", "name": "Link", "fields": [{"name": "next", "type": ["null", "Link"]}]}
PROTO = """syntax = "proto3";
import "shop/unit.proto";
import "google/protobuf/timestamp.proto";
message First { int32 n = 1; }
message Second {
  map<string, string> labels = 1;
  message Inner { string user_name = 1; Unit unit = 2; google.protobuf.Timestamp at = 3; }
}"""
ANY = """syntax = "proto3";
import "google/protobuf/any.proto";
message A { google.protobuf.Any a = 1; }"""
WIDE = f'syntax = "proto3"; message W {{ repeated W more = 1; int32 {"n" * 10_000} = 2; }}'
SLOW_IDS = range(1000, 1200)
RESPONSES = {
    "/schemas/ids/1": {
        "schema": json.dumps(ORDER),
        "references": [{"name": "shop.Price", "subject": "price", "version": 1}],
    },
    "/subjects/price/versions/1": {"schema": json.dumps(PRICE)},
    "/schemas/ids/2": {
        "schema": PROTO,
        "schemaType": "PROTOBUF",
        "references": [{"name": "shop/unit.proto", "subject": "shop/unit.proto", "version": 3}],
    },
    "/subjects/shop%2Funit.proto/versions/3": {
        "schema": 'syntax = "proto3"; enum Unit { NONE = 0; KG = 1; }',
        "schemaType": "PROTOBUF",
    },
    "/schemas/ids/3": {"schema": "{}", "schemaType": "JSON"},
    "/schemas/ids/4": {"schema": '"string"'},
    "/schemas/ids/5": {"schema": json.dumps(CHAIN)},
    "/schemas/ids/6": {"schema": '{"type": "array", "items": "null"}'},
    "/schemas/ids/7": {"schema": ANY, "schemaType": "PROTOBUF"},
    "/schemas/ids/8": {"schema": WIDE, "schemaType": "PROTOBUF"},
}


def framed(schema_id, body):
    return struct.pack(">bI", 0, schema_id) + body


def field(number, body):
    """A Protobuf field that holds bytes or a message."""
    length, digits = len(body), []
    while length > 127:
        length, digits = length >> 7, [*digits, length & 127 | 128]
    return bytes([number << 3 | 2, *digits, length]) + body


def nested_any(depth):
    body = b""
    for _ in range(depth):
        body = field(1, field(1, b"type.googleapis.com/A") + field(2, body))
    return framed(7, b"\x00" + body)


def avro_order():
    named, encoded = {}, BytesIO()
    fastavro.parse_schema(PRICE, named)
    order = {
        "note": MARKUP,
        "price": {"amount": decimal.Decimal("-12.50")},
        "weight": 0.1,
        "tag": b"\xff",
    }
    fastavro.schemaless_writer(encoded, fastavro.parse_schema(ORDER, named), order)
    return encoded.getvalue()


DECODED = [
    (
        framed(1, avro_order()),
        {"note": MARKUP, "price": {"amount": "-12.50"}, "weight": 0.1, "tag": "/w=="},
    ),
    (framed(2, b"\x00\x08\x07"), {"n": 7}),
    (
        framed(2, b"\x04\x02\x00" + b"\x0a\x03ann\x10\x01\x1a\x02\x08\x3c"),
        {"user_name": "ann", "unit": "KG", "at": "1970-01-01T00:01:00Z"},
    ),
    (framed(3, b'{\n"id": 12345678901234567890123}'), {"id": 12345678901234567890123}),
]
UNDECODED = [
    framed(9, b"no such schema"),
    framed(1, b"\xff"),
    framed(2, b"\x02\x7e"),
    framed(3, b"{"),
    framed(5, b"\x02" * 100_000),
    framed(6, b"\xfe\xff\xff\xff\x0f"),
    nested_any(3000),
    framed(8, b"\x00" + field(1, b"") * 10_000),
    b"plain",
]


class Registry(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        is_known = self.headers["Authorization"] == "Basic " + base64.b64encode(b"me:pass").decode()
        if self.path.removeprefix("/schemas/ids/") in map(str, SLOW_IDS):
            time.sleep(0.05)
        body = json.dumps(RESPONSES.get(self.path, {})).encode()
        self.send_response(401 if not is_known else 200 if self.path in RESPONSES else 404)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://me:pass@127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, url):
    settings = with_http(num_shards=1, schema_registry_url=url)
    with Cluster(tmp_path_factory.mktemp("schemas"), settings=settings) as cluster:
        keyed = [{"key": framed(4, b"\x04k%d" % n), "value": it[0]} for n, it in enumerate(DECODED)]
        write(cluster, cluster.create(name="good"), keyed)
        write(cluster, cluster.create(name="bad"), UNDECODED)
        yield cluster


def test_consume_prints_json_and_keeps_the_bytes_for_produce(cluster, url, tmp_path):
    cli, down = Commands(cluster), f"http://127.0.0.1:{free_ports(1)[0]}"
    lines = cli.raw("consume", "good", "--schema-registry", f"{down},{url}").splitlines()
    assert [json.loads(line) for line in lines] == [decoded for _, decoded in DECODED]
    (file := tmp_path / "client.properties").write_text(f"schema.registry.url={url}\n")
    exported = cli.raw("consume", "good", "--json", "--command-config", file)
    first = json.loads(exported.splitlines()[0])
    assert (first["decoded_key"], first["decoded_value"]) == ("k0", DECODED[0][1])
    cli.raw("produce", copy := cluster.create(), "--json", feed=exported)
    assert cli.raw("consume", copy) == b"".join(raw + b"\n" for raw, _ in DECODED)


def test_consume_warns_of_what_fits_no_schema_and_fails_without_its_registry(cluster, url):
    cli = Commands(cluster)
    result = cli.run("consume", "bad", "--schema-registry", url)
    assert result.returncode == 0 and result.stdout == b"".join(raw + b"\n" for raw in UNDECODED)
    assert result.stderr.count(b"warning: cannot decode by schema") == 8
    message = cli.refusal("consume", "good", "--schema-registry", url.replace("pass", "hunter2"))
    assert "401" in message and "hunter2" not in message
    assert "begin with http://" in cli.refusal("consume", "good", "--schema-registry", "host:8081")


def test_a_nested_message_is_found_whether_or_not_its_index_counts_maps(cluster, url):
    topic = cluster.create()
    write(cluster, topic, [framed(2, b"\x04\x02%c\x0a\x03ann" % it) for it in (0, 2)])
    lines = Commands(cluster).raw("consume", topic, "--schema-registry", url).splitlines()
    assert lines == [b'{"user_name":"ann","unit":"NONE"}'] * 2


def test_a_search_reports_its_progress_though_each_record_asks_the_registry(cluster):
    topic = cluster.create()
    write(cluster, topic, [framed(it, b"a number") for it in SLOW_IDS])
    page = get_json(cluster.brokers[1], f"/api/records?topic={topic}&offset=0&text=absent")
    assert 0 < page["offsets_read"] == len(SLOW_IDS) - page["offsets_left"] < len(SLOW_IDS) / 2


def test_the_console_lays_out_and_searches_what_it_decodes(visit, cluster):
    node = cluster.brokers[1]
    page = visit(node, "records?topic=good")
    expect(page.locator(".record .value .tag")).to_have_text(
        ["avro", "protobuf", "protobuf", "json"]
    )
    page.locator(".record").first.get_by_role("button").click()
    expect(page.locator(".contents")).to_contain_text("decoded by AVRO schema 1")
    assert page.locator("pre").last.text_content() == json.dumps(DECODED[0][1], indent=2)
    page.get_by_label("Contains").fill("12.50")
    page.get_by_label("Key is").fill("k0")
    press(page, "Read")
    expect(page.locator(".record")).to_have_count(1)
    values = [it["value"] for it in get_json(node, "/api/records?topic=bad")["records"]]
    assert ["decoding_error" in value for value in values] == [True] * 8 + [False]
