"""Group members and an admin client that send single requests to a group coordinator."""

import uuid

import wire
from cluster import eventually
from messages import LAST_REBALANCE_TAG
from raw_client import RawClient

OFFSETS = "__consumer_offsets"
RETRIABLE = {
    wire.COORDINATOR_LOAD_IN_PROGRESS,
    wire.COORDINATOR_NOT_AVAILABLE,
    wire.NOT_COORDINATOR,
}


def subscription(*topics):
    return wire.pack("hi", 0, len(topics)) + b"".join(map(wire.string, topics)) + wire.pack("i", -1)


class Group(RawClient):
    """A connection whose requests all name one group."""

    def __init__(self, node, name=None):
        super().__init__(node)
        self.node, self.name = node, uuid.uuid4().hex if name is None else name
        eventually(lambda: self.coordinator() != -1, "the group has a coordinator")

    def coordinator(self):
        return self.request("FindCoordinator", coordinator_keys=[self.name]).coordinators[0].node_id

    def identity(self):
        return {}

    def named(self, topic, version):
        """The field that names a topic in OffsetCommit and OffsetFetch."""
        by_id = version is not None and version >= 10
        return {"topic_id": self.describe(topic).topic_id} if by_id else {"name": topic}

    def commit(self, topic, offset, partition=0, version=None, metadata="", **fields):
        asked = {"partition_index": partition, "committed_offset": offset}
        asked |= {"committed_metadata": metadata, "committed_leader_epoch": 7}
        topics = [self.named(topic, version) | {"partitions": [asked]}]
        fields = self.identity() | fields
        response = self.request(
            "OffsetCommit", version, group_id=self.name, topics=topics, **fields
        )
        return response.topics[0].partitions[0].error_code

    def fetch(self, topics=None, version=9, require_stable=False, **fields):
        """The group's part of the response. `topics` maps names to partitions."""
        topics = topics and [
            self.named(n, version) | {"partition_indexes": p} for n, p in topics.items()
        ]
        asked = {"group_id": self.name, "topics": topics}
        groups = {"groups": [asked | fields], "require_stable": require_stable}
        response = self.request("OffsetFetch", version, **groups, **(asked if version < 8 else {}))
        return response.groups[0] if version >= 8 else response

    def offsets(self, *args, **options):
        fetched = self.fetch(*args, **options)
        assert fetched.error_code == wire.NONE, fetched
        return {
            (topic.name, p.partition_index): p.committed_offset
            for topic in fetched.topics
            for p in topic.partitions
        }

    def delete_offset(self, topic, partition=0):
        topics = [{"name": topic, "partitions": [{"partition_index": partition}]}]
        response = self.request("OffsetDelete", group_id=self.name, topics=topics)
        return response.error_code or response.topics[0].partitions[0].error_code

    def described(self, version=5, **fields):
        [group] = self.request("DescribeGroups", version, groups=[self.name] * 2, **fields).groups
        return group

    def described_consumers(self, version=None, **fields):
        return self.request(
            "ConsumerGroupDescribe", version, group_ids=[self.name], **fields
        ).groups[0]

    def last_rebalance(self):
        group = self.described(empty_tag=LAST_REBALANCE_TAG)
        if group.group_state == "Dead":
            group = self.described_consumers(empty_tag=LAST_REBALANCE_TAG)
        return group.last_rebalance

    def await_state(self, state):
        eventually(lambda: self.described().group_state == state, f"the group is {state}")

    def listed(self, version=None, **filters):
        response = self.request("ListGroups", version, **filters)
        assert response.error_code == wire.NONE
        return next((group for group in response.groups if group.group_id == self.name), None)

    def remove(self, version=None):
        return self.request("DeleteGroups", version, groups_names=[self.name]).results[0].error_code


def at_coordinator(cluster, name):
    """Connects to the group's coordinator, once the coordinator has loaded the group."""

    def found():
        for node in cluster.brokers.values():
            if node.running and (group := Group(node, name)).fetch().error_code == wire.NONE:
                return group

    return eventually(found, f"{name} has a coordinator")


class Classic(Group):
    def __init__(self, group, instance=None, session_ms=60_000, rebalance_ms=60_000, **offer):
        super().__init__(group.node, group.name)
        self.id, self.instance, self.generation = "", instance, -1
        self.offer = {
            "session_timeout_ms": session_ms,
            "rebalance_timeout_ms": rebalance_ms,
            "protocol_type": "connect",
            "protocols": [{"name": "default", "metadata": b"mine"}],
            **offer,
        }

    def who(self):
        return {"group_id": self.name, "member_id": self.id, "group_instance_id": self.instance}

    def identity(self):
        named = {"member_id": self.id, "group_instance_id": self.instance}
        return named | {"generation_id_or_member_epoch": self.generation}

    def try_join(self, version=None):
        return self.request("JoinGroup", version, **self.who(), **self.offer)

    def start_join(self, version=9, **fields):
        """Gets a member id if one is needed, then sends JoinGroup without awaiting the response."""
        if not self.id and not self.instance and version >= 4:
            response = self.try_join(version)
            assert response.error_code == wire.MEMBER_ID_REQUIRED, response
            self.id = response.member_id
        self.pending = self.send_request("JoinGroup", version, **self.who(), **self.offer, **fields)

    def joined(self):
        response = self.read_response(self.pending)
        assert response.error_code == wire.NONE, response
        self.id, self.generation = response.member_id, response.generation_id
        return response

    def join(self, *args, **fields):
        self.start_join(*args, **fields)
        return self.joined()

    def sync(self, assignments=None, version=None):
        listed = [{"member_id": m.id, "assignment": a} for m, a in (assignments or {}).items()]
        fields = {"generation_id": self.generation, "assignments": listed}
        return self.request("SyncGroup", version, **self.who(), **fields)

    def settle_alone(self):
        self.join()
        assert self.sync({self: b"all"}).assignment == b"all"
        return self

    def heartbeat(self, version=None):
        fields = {"generation_id": self.generation, **self.who()}
        return self.request("Heartbeat", version, **fields).error_code

    def leave(self, version=5, reason=None):
        members = [{"member_id": self.id, "group_instance_id": self.instance, "reason": reason}]
        fields = {"group_id": self.name, "member_id": self.id, "members": members}
        response = self.request("LeaveGroup", version, **fields)
        return response.error_code or (response.members[0].error_code if version >= 3 else 0)


def settled_pair(group, **second):
    """A leader and another member, in a stable group."""
    leader, other = Classic(group).settle_alone(), Classic(group, **second)
    other.start_join()
    group.await_state("PreparingRebalance")
    leader.join()
    other.joined()
    assert leader.sync({leader: b"left", other: b"right"}).assignment == b"left"
    assert other.sync().assignment == b"right"
    return leader, other


class Consumer(Group):
    """A KIP-848 group member, which acknowledges an assignment in its next heartbeat."""

    def __init__(self, group, *topics, version=1, **joining):
        super().__init__(group.node, group.name)
        self.id, self.epoch, self.held = uuid.uuid4().hex if version else "", 0, []
        self.version, self.instance = version, joining.pop("instance_id", None)
        self.joining = {"rebalance_timeout_ms": 60_000, "subscribed_topic_names": topics, **joining}

    def identity(self):
        return {"member_id": self.id, "generation_id_or_member_epoch": self.epoch}

    def try_heartbeat(self, **fields):
        held = [{"topic_id": t.topic_id, "partitions": t.partitions} for t in self.held]
        who = {"member_id": self.id, "member_epoch": self.epoch, "instance_id": self.instance}
        fields = who | {"topic_partitions": held} | ({} if self.epoch else self.joining) | fields
        return self.request("ConsumerGroupHeartbeat", self.version, group_id=self.name, **fields)

    def heartbeat(self, **fields):
        """Returns the member's assignment, as pairs of a topic id and a partition."""
        response = self.try_heartbeat(**fields)
        assert response.error_code == wire.NONE, response
        self.id, self.epoch = response.member_id, response.member_epoch
        if response.assignment:
            self.held = response.assignment.topic_partitions
        return {(topic.topic_id, index) for topic in self.held for index in topic.partitions}
