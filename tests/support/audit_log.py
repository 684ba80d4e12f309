"""Reads a node's audit log. `name` is `access` or `changes`."""

import json

from cluster import eventually


def lines(node, name):
    paths = sorted((node.data / "audit").glob(f"{name}.jsonl*"), reverse=True)
    whole = (line for path in paths for line in path.read_bytes().splitlines(keepends=True))
    return [json.loads(line) for line in whole if line.endswith(b"\n")]


def matching(node, name, /, **fields):
    return [line for line in lines(node, name) if fields.items() <= line.items()]


def recorded(node, name, /, **fields):
    return eventually(lambda: matching(node, name, **fields), f"{name} has {fields}", 20)
