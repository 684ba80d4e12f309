"""Clients in Go and JavaScript, each with a protocol implementation of its own."""

import os
import subprocess
from pathlib import Path

import pytest

from clients import values
from members import Group

HERE = Path(__file__).parent / "programs"
# Where Debian and Ubuntu install Go libraries.
GO = {"GO111MODULE": "off", "GOPATH": "/usr/share/gocode"}


def sarama(tmp_path):
    program = tmp_path / "sarama"
    build = ["go", "build", "-o", program, HERE / "sarama.go"]
    cache = {} if "HOME" in os.environ else {"GOCACHE": str(tmp_path / "cache")}
    subprocess.run(build, env=os.environ | GO | cache, check=True)
    return [program]


def kafkajs(_):
    return ["node", HERE / "kafkajs.js"]


@pytest.mark.parametrize("client", [sarama, kafkajs])
def test_the_client_produces_and_its_group_resumes_where_it_committed(
    single, node, tmp_path, client
):
    program, topic, group = client(tmp_path), single.create(partitions=3), Group(node)
    for first in 0, 50:
        command = [*program, single.bootstrap, topic, group.name, str(first), "50"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        assert sorted(map(int, done.stdout.split())) == list(range(first, first + 50))
        assert sum(group.offsets().values()) == first + 50
    assert sorted(map(int, values(single, topic, 3))) == list(range(100))
    assert group.described().group_state == "Empty"
