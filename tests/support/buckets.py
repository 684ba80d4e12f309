"""Buckets for tiered storage: a directory, and a real S3 server on loopback."""

import contextlib
import http.client
import json
import re
import shutil
import subprocess
import uuid

import pytest

from cluster import PROMPT_CLEANUP, eventually, free_ports

BUCKET, KEY, SECRET = "bucket", "tests", "tests-secret"
TIERED = {"remote.storage.enable": "true", "local.retention.bytes": 0, "segment.bytes": 20_000}


class Bucket:
    launcher = ()

    def settings(self, **more):
        tiering = {"remote.log.storage.system.enable": "true", "remote.log.storage.url": self.url}
        more = {name.replace("_", "."): value for name, value in more.items()}
        return tiering | {"remote.log.upload.interval.ms": 300} | PROMPT_CLEANUP | more

    def prepare(self, cluster):
        for node in cluster.nodes.values():
            node.launcher = self.launcher


class Directory(Bucket):
    def __init__(self, path):
        path.mkdir()
        self.path, self.url = path, path.as_uri()

    def keys(self):
        files = (path for path in self.path.rglob("*") if path.is_file())
        return {str(path.relative_to(self.path)) for path in files}


class S3Bucket(Bucket):
    """A prefix of its own. The endpoint and the credentials are set, so that no node looks for any
    elsewhere."""

    def __init__(self, server, port=None, secret=SECRET):
        self.server, self.prefix = server, f"some/{uuid.uuid4().hex}"
        self.url = f"s3://{BUCKET}/{self.prefix}"
        self.launcher = environment(port or server.port, secret)

    def keys(self):
        status, listing = self.server.request("GET", f"/{BUCKET}?list-type=2&prefix={self.prefix}/")
        assert status == 200 and "<IsTruncated>false" in listing, listing
        return set(re.findall(f"<Key>{self.prefix}/(.*?[^/])</Key>", listing))


def environment(port, secret=SECRET):
    """A command prefix that points S3's clients at a port on loopback."""
    variables = {"ENDPOINT": f"http://127.0.0.1:{port}", "ALLOW_HTTP": "true", "REGION": "local"}
    variables |= {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": secret}
    return ["env", *(f"AWS_{name}={value}" for name, value in variables.items())]


class S3Server:
    """SeaweedFS. It checks a signed request's signature, and lets unsigned requests in."""

    def __init__(self, root):
        if not shutil.which("weed"):
            pytest.skip("SeaweedFS is missing")
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        users = [{"name": "tests", "credentials": credentials}, {"name": "anonymous"}]
        identities = [user | {"actions": ["Admin", "Read", "Write", "List"]} for user in users]
        (root / "s3.json").write_text(json.dumps({"identities": identities}))
        parts = ["s3", "master", "volume", "filer"]
        names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        flags = ports | {"dir": root, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3": "true"}
        flags |= {"s3.config": root / "s3.json", "s3.port.iceberg": 0, "master.telemetry": "false"}
        flags |= {"volume.max": 1000, "master.volumeSizeLimitMB": 1024, "volume.minFreeSpace": 0}
        flags |= {f"{part}.localSocket": root / f"{part}.sock" for part in ("s3", "filer")}
        command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        with (root / "output").open("w") as output:
            self.process = subprocess.Popen(command, cwd=root, stdout=output, stderr=output)
        self.port = ports["s3.port"]

    def request(self, method, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        with contextlib.closing(connection):
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def __enter__(self):
        def is_ready():
            with contextlib.suppress(OSError):
                self.request("PUT", f"/{BUCKET}")
                # A new server takes one write at once, and holds the next for some 20 seconds.
                puts = (self.request("PUT", f"/{BUCKET}/ready/{at}", bytes(20_000)) for at in "ab")
                return all(status == 200 for status, _ in puts)

        try:
            eventually(is_ready, "SeaweedFS takes writes", 120)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
