"""A share group's members and its operator, who send single requests."""

import uuid

import wire
from admin import Admin
from batches import parse
from cluster import eventually
from members import Group
from raw_client import GROUP_RESOURCE, MIB, RawClient

GAP, ACCEPT, RELEASE, REJECT, RENEW = range(5)
OPENING, CLOSING = 0, -1


class ShareGroup(Group):
    def configure(self, **settings):
        """Changes the group's own settings, whose names lack `share.` and have `_` for `.`."""
        values = {f"share.{name.replace('_', '.')}": value for name, value in settings.items()}
        assert Admin(self.node).change(self.name, values, GROUP_RESOURCE) == wire.NONE
        return self

    def described_shares(self, **fields):
        return self.request("ShareGroupDescribe", group_ids=[self.name], **fields).groups[0]

    def progress(self, topics=None, version=None):
        """Maps each partition to its start offset and its lag."""
        topics = topics and [{"topic_name": n, "partitions": p} for n, p in topics.items()]
        asked = [{"group_id": self.name, "topics": topics}]
        [group] = self.request("DescribeShareGroupOffsets", version, groups=asked).groups
        return group.error_code or {
            (topic.topic_name, it.partition_index): it.error_code or (it.start_offset, it.lag)
            for topic in group.topics
            for it in topic.partitions
        }

    def alter(self, topic, offset, partition=0):
        partitions = [{"partition_index": partition, "start_offset": offset}]
        topics = [{"topic_name": topic.name, "partitions": partitions}]
        response = self.request("AlterShareGroupOffsets", group_id=self.name, topics=topics)
        return response.error_code or response.responses[0].partitions[0].error_code

    def forget(self, topic):
        topics = [{"topic_name": topic.name}]
        response = self.request("DeleteShareGroupOffsets", group_id=self.name, topics=topics)
        return response.error_code or response.responses[0].error_code


class ShareMember(ShareGroup):
    """A member of the group. Its session is with `leader`, by default the group's coordinator."""

    def __init__(self, group, topic, leader=None, version=2):
        super().__init__(group.node, group.name)
        self.topic, self.version = topic, version
        self.id, self.epoch, self.assigned = uuid.uuid4().hex, 0, set()
        self.connect(leader or group.node)

    def connect(self, leader):
        self.session, self.session_epoch = RawClient(leader), OPENING

    def try_heartbeat(self, **fields):
        joining = {} if self.epoch else {"subscribed_topic_names": [self.topic.name]}
        who = {"group_id": self.name, "member_id": self.id, "member_epoch": self.epoch}
        return self.request("ShareGroupHeartbeat", **who | joining | fields)

    def heartbeat(self, **fields):
        """Returns the indexes of the member's partitions."""
        response = self.try_heartbeat(**fields)
        assert response.error_code == wire.NONE, response
        self.epoch = response.member_epoch
        if response.assignment:
            topics = response.assignment.topic_partitions
            self.assigned = {index for topic in topics for index in topic.partitions}
        return self.assigned

    def join(self):
        eventually(lambda: self.try_heartbeat().error_code == wire.NONE, "the member joins")
        self.heartbeat()
        return self

    def leave(self):
        assert self.try_heartbeat(member_epoch=-1).error_code == wire.NONE

    def start(self, api, batches=(), partitions=(0,), **fields):
        """Sends the session's next request. A batch is two offsets and their acknowledge types."""
        listed = [
            {"first_offset": first, "last_offset": last, "acknowledge_types": types}
            for first, last, *types in batches
        ]
        parts = [{"partition_index": i, "acknowledgement_batches": listed} for i in partitions]
        asked = {"group_id": self.name, "member_id": self.id}
        asked["topics"] = [{"topic_id": self.topic.id, "partitions": parts}]
        if "share_session_epoch" not in fields:
            asked["share_session_epoch"] = self.session_epoch
            self.session_epoch += 1
        return self.session.send_request(api, self.version, **asked | fields)

    def start_fetch(self, *batches, **fields):
        limits = {"min_bytes": 1, "max_bytes": MIB, "max_records": 500, "batch_size": 500}
        return self.start("ShareFetch", batches, **limits | fields)

    def try_fetch(self, *batches, **fields):
        return self.session.read_response(self.start_fetch(*batches, **fields))

    def take(self, *batches, max_wait_ms=30_000, **fields):
        """Waits for records, and returns them as `acquired` does."""
        return acquired(self.try_fetch(*batches, max_wait_ms=max_wait_ms, **fields))

    def finds_nothing(self):
        return self.take(max_wait_ms=50) == []

    def acknowledge(self, *batches, **fields):
        """Returns the error code."""
        response = self.session.read_response(self.start("ShareAcknowledge", batches, **fields))
        results = [it.error_code for topic in response.responses for it in topic.partitions]
        return response.error_code or results[0]


def partition_results(response):
    assert response.error_code == wire.NONE, response
    return [it for topic in response.responses for it in topic.partitions]


def acquired(response):
    """The first offset, the last offset and the delivery count of each range in a response."""
    ranges = []
    for it in partition_results(response):
        assert (it.error_code, it.acknowledge_error_code) == (wire.NONE, wire.NONE), it
        sent = {record.offset for batch in parse(it.records) for record in batch.records}
        own = [(r.first_offset, r.last_offset, r.delivery_count) for r in it.acquired_records]
        assert all(sent >= set(range(first, last + 1)) for first, last, _ in own), (own, sent)
        ranges += own
    return ranges
