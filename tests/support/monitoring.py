"""Reads a node's HTTP listener: metrics, health and the console's routes."""

import http.client
import json
import os
import shutil
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from cluster import free_ports

Response = namedtuple("Answer", "status headers text")


def with_http(**settings):
    """Settings for one node; underscores in names stand for dots."""
    dotted = {name.replace("_", "."): value for name, value in settings.items()}
    return {"http.listener": f"127.0.0.1:{free_ports(1)[0]}", **dotted}


def give_each_http(cluster):
    for node in cluster.nodes.values():
        node.configure(with_http())


def request(port, path, method="GET", host=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, path, headers={"Host": host} if host is not None else {})
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read().decode())
    finally:
        connection.close()


def http_port(node):
    return int(node.settings["http.listener"].rpartition(":")[2])


def get(node, path, **options):
    return request(http_port(node), path, **options)


def get_json(node, path):
    answer = get(node, path)
    assert answer.status == 200, answer
    return json.loads(answer.text)


def promtool(*arguments, feed=None):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    program = shutil.which("promtool", path=path)
    assert program, "promtool is missing; scripts/test installs it"
    line = [program, *arguments]
    done = subprocess.run(line, input=feed, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Scrape:
    """`/metrics`, as Prometheus's own parser reads it."""

    def __init__(self, node):
        answer = get(node, "/metrics")
        assert answer.status == 200, answer
        self.text, self.families = answer.text, list(text_string_to_metric_families(answer.text))

    def samples(self, name, **labels):
        name = name if name.startswith("process_") else f"penstock_{name}"
        every = (sample for family in self.families for sample in family.samples)
        return [s for s in every if s.name == name and labels.items() <= s.labels.items()]

    def __call__(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(sample.value for sample in self.samples(name, **labels))
