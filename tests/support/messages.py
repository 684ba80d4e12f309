"""Encodes requests and decodes responses at any version, from Kafka's own message schemas.

The schemas are those that kafka-python ships. Its decoder is not used, because it forgives
what Java's does not: bytes left over, and nulls in fields that may not have them.
"""

import copy
import functools
import re
from types import SimpleNamespace

from kafka.protocol.schemas import load_json

from missing_schemas import NOT_SHIPPED, add_newer_fields
from share_schemas import SHARE_SCHEMAS
from wire import Reply, pack, uvarint

NO_ID = bytes(16)
LAST_REBALANCE_TAG = 10_000
CACHE_REPORT_TAG = 10_000
PRODUCE_TIMES_TAG = 10_000
FIXED = {"bool": "?", "int8": "b", "int16": "h", "int32": "i", "int64": "q", "uuid": "16s"}
FIXED |= {"uint16": "H", "float64": "d"}


@functools.cache
def schema(name):
    if ours := NOT_SHIPPED.get(name) or SHARE_SCHEMAS.get(name):
        return {"name": name, **ours}
    return add_newer_fields(name, copy.deepcopy(load_json(name)))


@functools.cache
def snake_case(name):
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


@functools.cache
def covers(versions, version):
    if versions in (None, "none"):
        return False
    if versions.endswith("+"):
        return version >= int(versions[:-1])
    first, _, last = versions.partition("-")
    return int(first) <= version <= int(last or first)


def default(field):
    kind, text = field["type"], str(field.get("default", ""))
    if text == "null":
        return None
    if kind.startswith(("int", "float")):
        return int(text or "0", 0)
    plain = {"bool": text == "true", "string": text, "uuid": NO_ID, "records": b"", "bytes": b""}
    return [] if kind.startswith("[]") else plain.get(kind)


class Codec:
    def __init__(self, api, version):
        self.request, self.response = schema(f"{api}Request"), schema(f"{api}Response")
        self.key, self.version = self.request["apiKey"], version
        self.flexible = covers(self.request["flexibleVersions"], version)
        self.no_tags = b"\0" if self.flexible else b""

    def encode(self, values):
        """Encodes a request from after its client id, omitting fields that this version lacks."""
        values = dict(values)
        tag = values.pop("empty_tag", None)
        body = self.no_tags + self._write_struct(self.request["fields"], values)
        return body if tag is None else body[:-1] + b"\1" + uvarint(tag) + b"\0"

    def decode(self, reply):
        """Decodes a response from after its correlation id. Absent fields get their defaults."""
        if self.flexible and self.request["name"] != "ApiVersionsRequest":
            self._read_struct([], reply)
        message = self._read_struct(self.response["fields"], reply)
        assert reply.at == len(reply.data), "a response ends where its frame does"
        return message

    def _untagged(self, fields):
        return [f for f in fields if covers(f["versions"], self.version) and "tag" not in f]

    def _write_struct(self, fields, values):
        assert set(values) <= {snake_case(field["name"]) for field in fields}, values.keys()
        parts = (
            self._write(field, field["type"], values.get(snake_case(field["name"]), default(field)))
            for field in self._untagged(fields)
        )
        return b"".join(parts) + self.no_tags

    def _write(self, field, kind, value):
        if kind in FIXED:
            return pack(FIXED[kind], value)
        if kind == field["type"] and kind[0].isupper() and "nullableVersions" in field:
            return b"\xff" if value is None else b"\1" + self._write_struct(field["fields"], value)
        if isinstance(value, dict):
            return self._write_struct(field["fields"], value)
        value = value.encode() if isinstance(value, str) else value
        size = -1 if value is None else len(value)
        prefix = uvarint(size + 1) if self.flexible else pack(length_layout(kind), size)
        if kind.startswith("[]"):
            return prefix + b"".join(self._write(field, kind[2:], item) for item in value or [])
        return prefix + (value or b"")

    def _read_struct(self, fields, reply):
        values = {snake_case(field["name"]): default(field) for field in fields}
        for field in self._untagged(fields):
            values[snake_case(field["name"])] = self._read(field, field["type"], reply)
        for _ in range(read_uvarint(reply) if self.flexible else 0):
            tag = read_uvarint(reply)
            content = Reply(read_bytes(reply, read_uvarint(reply)))
            if tag == PRODUCE_TIMES_TAG and self.response["name"] == "FetchResponse":
                assert len(content.data) == 16
                continue
            if tag == LAST_REBALANCE_TAG:
                values["last_rebalance"] = content.data.decode()
                continue
            [field] = [f for f in fields if "tag" in f and int(f["tag"]) == tag]
            assert covers(field["versions"], self.version), f"{field['name']} is too new"
            values[snake_case(field["name"])] = self._read(field, field["type"], content)
        return SimpleNamespace(**values)

    def _read(self, field, kind, reply):
        if kind in FIXED:
            return reply.take(FIXED[kind])[0]
        if kind[0].isupper():
            if kind == field["type"] and "nullableVersions" in field and reply.take("b") != (1,):
                return None
            return self._read_struct(field["fields"], reply)
        size = read_uvarint(reply) - 1 if self.flexible else reply.take(length_layout(kind))[0]
        if size < 0:
            assert covers(field.get("nullableVersions"), self.version), f"{field['name']} is null"
            return None
        if kind.startswith("[]"):
            return [self._read(field, kind[2:], reply) for _ in range(size)]
        content = read_bytes(reply, size)
        return content.decode() if kind == "string" else content


def length_layout(kind):
    return "h" if kind == "string" else "i"


def read_bytes(reply, size):
    return reply.take(f"{size}s")[0]


def read_uvarint(reply):
    [byte] = reply.take("B")
    return byte if byte < 0x80 else byte & 0x7F | read_uvarint(reply) << 7
