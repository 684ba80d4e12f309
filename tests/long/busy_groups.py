"""Loads one shard with regex groups, a large group and whole-cluster requests."""

import contextlib
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from bystander import watching

import wire
from cluster import Cluster, eventually
from members import Group
from messages import read_uvarint
from monitoring import with_http
from raw_client import LATEST, TOPIC_RESOURCE, new_topic
from wire import pack, uvarint

TOPICS, PARTITIONS, TEAMS, MEMBERS, METADATA_CLIENTS = 5000, 10, 1000, 2000, 4


def compact(text):
    return uvarint(len(text) + 1) + text.encode()


def team_regex(team):
    """Every tenth regex has no literal text to search for, and so is run on every topic's name."""
    return rf".*[.]team-{team}[.].*" if team % 10 == 0 else rf".*\.team-{team}\..*"


def join_request(group, member, regex):
    fields = pack("i", 0) + b"\0\0" + pack("i", 300_000) + b"\1" + compact(regex) + b"\0\1\0"
    return b"\0" + compact(group) + compact(member) + fields


class Member:
    """A member on the consumer protocol with a connection of its own. It sends heartbeats when it
    is told to, and acknowledges a new assignment at once."""

    def __init__(self, node, group, name, regex):
        self.connection, self.who = wire.Connection(node), b"\0" + compact(group) + compact(name)
        self.request, self.due = join_request(group, name, regex), 0
        self.epoch, self.partitions, self.assignment = 0, 0, b"\1"

    def send(self):
        self.pending = self.connection.send(68, 1, self.request)

    def receive(self):
        reply = self.connection.receive(self.pending)
        assert reply.take("bih")[2] == wire.NONE, reply.data
        for _ in ("error message", "member id"):
            size = max(read_uvarint(reply) - 1, 0)
            reply.at += size
        self.epoch, interval_ms, has_assignment = reply.take("iib")
        owned, self.due = b"\0", time.monotonic() + interval_ms / 1000
        if has_assignment == 1:
            owned, self.partitions = reply.data[reply.at : -2], 0
            for _ in range(read_uvarint(reply) - 1):
                reply.at += 16
                count = read_uvarint(reply) - 1
                self.partitions += count
                reply.at += 4 * count + 1
            if owned != self.assignment:
                self.assignment, self.due = owned, 0
        self.request = self.who + pack("ibbi", self.epoch, 0, 0, -1) + b"\0\0\0" + owned + b"\0"


def beat_until(members, is_done):
    """Members that are due together send together, so the first call joins them all at once."""
    while not is_done():
        now = time.monotonic()
        due = [member for member in members if member.due <= now]
        for member in due:
            member.send()
        for member in due:
            member.receive()
        time.sleep(0.02)


@contextlib.contextmanager
def asking_for_metadata(node):
    """Each of the clients asks for the whole cluster's metadata once a second."""
    stop = threading.Event()

    def ask():
        connections = [wire.Connection(node) for _ in range(METADATA_CLIENTS)]
        while not stop.wait(1):
            sent = [one.send(3, 12, b"\0\0\0\0\0") for one in connections]
            for connection, pending in zip(connections, sent, strict=True):
                assert len(connection.receive(pending).data) > 20 * TOPICS * PARTITIONS

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(ask)
        try:
            yield
        finally:
            stop.set()
        asking.result()


def create_topics(client, names):
    ends = [{"partition_index": index, "timestamp": LATEST} for index in range(PARTITIONS)]
    for first in range(0, len(names), 100):
        topics = [new_topic(name, PARTITIONS) for name in names[first : first + 100]]
        created = client.request("CreateTopics", 4, topics=topics, timeout_ms=25_000).topics
        assert {one.error_code for one in created} == {wire.NONE}
        asked = [{"name": one.name, "partitions": ends} for one in created]

        def are_open(asked=asked):
            found = client.request("ListOffsets", replica_id=-1, topics=asked).topics
            return not any(one.error_code for topic in found for one in topic.partitions)

        eventually(are_open, "the logs are open")


def whole_cluster_requests(names):
    """Each API with the fields of a request whose response covers the cluster."""

    def every(**fields):
        partitions = [{"partition_index": index, **fields} for index in range(PARTITIONS)]
        return [{"name": name, "partitions": partitions} for name in names]

    resources = [{"resource_type": TOPIC_RESOURCE, "resource_name": name} for name in names]
    teams = [f"team-{number}" for number in range(TEAMS)]
    return {
        "ListGroups": {},
        "ConsumerGroupDescribe": {"group_ids": ["large", *teams]},
        "OffsetCommit": {"group_id": "mirror", "topics": every(committed_offset=0)},
        "OffsetFetch": {"groups": [{"group_id": "mirror", "topics": None}]},
        "DeleteGroups": {"groups_names": ["mirror"]},
        "ListOffsets": {"replica_id": -1, "topics": every(timestamp=LATEST)},
        "DescribeLogDirs": {"topics": None},
        "DescribeConfigs": {"resources": resources},
        "DescribeTopicPartitions": {},
        "ListPartitionReassignments": {"topics": None},
    }


def measure(root):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    settings = with_http(num_shards=1, offsets_topic_num_partitions=50)
    with Cluster(root, settings=settings) as cluster:
        node, topic = cluster.brokers[1], cluster.create()
        client = Group(node)
        names = [f"production.europe.team-{n % TEAMS}.orders-{n}" for n in range(TOPICS)]
        create_topics(client, names)
        with watching(node, topic, "idle"):
            time.sleep(5)

        teams = [Member(node, f"team-{n}", "only", team_regex(n)) for n in range(TEAMS)]
        large = [Member(node, "large", f"m-{n}", r"production\..*") for n in range(MEMBERS)]

        def is_assigned(topics):
            shares, total = [member.partitions for member in large], topics * PARTITIONS
            is_even = max(shares) - min(shares) <= 1
            return is_even and sum(shares) == sum(one.partitions for one in teams) == total

        with asking_for_metadata(node):
            with watching(node, topic, "groups join"):
                beat_until(teams + large, lambda: is_assigned(TOPICS))
            with watching(node, topic, "a new topic is assigned"):
                create_topics(client, ["production.asia.team-0.refunds"])
                beat_until(teams + large, lambda: is_assigned(TOPICS + 1))
        for api, fields in whole_cluster_requests(names).items():
            with watching(node, topic, api):
                _, correlation_id = client.send_request(api, **fields)
                client.receive(correlation_id)
                time.sleep(0.2)
