"""The layouts of the messages and fields that kafka-python has no schema for. All are flexible."""


def field(name, kind, fields=None, since=0, nullable=False, default=None):
    described = {"name": name, "type": kind, "versions": f"{since}+", "fields": fields}
    if nullable:
        described |= {"nullableVersions": "0+", "default": "null"}
    return described | ({} if default is None else {"default": default})


def message(key, *fields):
    return {"apiKey": key, "flexibleVersions": "0+", "fields": fields}


def text(name, **more):
    return field(name, "string", **more)


def number(name, **more):
    return field(name, "int32", **more)


def partitions(*naming, **more):
    topic = [field("TopicId", "uuid"), *naming, field("Partitions", "[]int32")]
    return field("TopicPartitions", "[]Topic", topic, **more)


THROTTLE = number("ThrottleTimeMs")
ERROR = [field("ErrorCode", "int16"), text("ErrorMessage", nullable=True)]
VOTER = [number("VoterId"), field("VoterDirectoryId", "uuid")]
PLACE = [text("InstanceId", nullable=True), text("RackId", nullable=True)]
MEMBER = [
    text("MemberId"),
    *PLACE,
    number("MemberEpoch"),
    text("ClientId"),
    text("ClientHost"),
    field("SubscribedTopicNames", "[]string"),
    text("SubscribedTopicRegex", nullable=True),
    field("Assignment", "Assignment", [partitions(text("TopicName"))]),
    field("TargetAssignment", "Assignment", [partitions(text("TopicName"))]),
    field("MemberType", "int8", since=1),
]
GROUP = [
    *ERROR,
    text("GroupId"),
    text("GroupState"),
    number("GroupEpoch"),
    number("AssignmentEpoch"),
    text("AssignorName"),
    field("Members", "[]Member", MEMBER),
    number("AuthorizedOperations"),
]

NOT_SHIPPED = {
    "UnregisterBrokerRequest": message(64, number("BrokerId")),
    "UnregisterBrokerResponse": message(64, THROTTLE, *ERROR),
    "AddRaftVoterRequest": message(
        80,
        text("ClusterId", nullable=True),
        number("TimeoutMs"),
        *VOTER,
        field("Listeners", "[]Listener", [text("Name"), text("Host"), field("Port", "uint16")]),
        field("AckWhenCommitted", "bool", since=1, default="true"),
    ),
    "AddRaftVoterResponse": message(80, THROTTLE, *ERROR),
    "RemoveRaftVoterRequest": message(81, text("ClusterId", nullable=True), *VOTER),
    "RemoveRaftVoterResponse": message(81, THROTTLE, *ERROR),
    "GetTelemetrySubscriptionsRequest": message(71, field("ClientInstanceId", "uuid")),
    "GetTelemetrySubscriptionsResponse": message(
        71,
        THROTTLE,
        field("ErrorCode", "int16"),
        field("ClientInstanceId", "uuid"),
        number("SubscriptionId"),
        field("AcceptedCompressionTypes", "[]int8"),
        number("PushIntervalMs"),
        number("TelemetryMaxBytes"),
        field("DeltaTemporality", "bool"),
        field("RequestedMetrics", "[]string"),
    ),
    "PushTelemetryRequest": message(
        72,
        field("ClientInstanceId", "uuid"),
        number("SubscriptionId"),
        field("Terminating", "bool"),
        field("CompressionType", "int8"),
        field("Metrics", "bytes"),
    ),
    "PushTelemetryResponse": message(72, THROTTLE, field("ErrorCode", "int16")),
    "ConsumerGroupHeartbeatRequest": message(
        68,
        text("GroupId"),
        text("MemberId"),
        number("MemberEpoch"),
        *PLACE,
        number("RebalanceTimeoutMs", default=-1),
        field("SubscribedTopicNames", "[]string", nullable=True),
        text("SubscribedTopicRegex", since=1, nullable=True),
        text("ServerAssignor", nullable=True),
        partitions(nullable=True),
    ),
    "ConsumerGroupHeartbeatResponse": message(
        68,
        THROTTLE,
        *ERROR,
        text("MemberId", nullable=True),
        number("MemberEpoch"),
        number("HeartbeatIntervalMs"),
        field("Assignment", "Assignment", [partitions()], nullable=True),
    ),
    "ConsumerGroupDescribeRequest": message(
        69, field("GroupIds", "[]string"), field("IncludeAuthorizedOperations", "bool")
    ),
    "ConsumerGroupDescribeResponse": message(69, THROTTLE, field("Groups", "[]Group", GROUP)),
}


def add_newer_fields(name, shipped):
    """Adds to a shipped schema the fields of the versions that are newer than kafka-python."""
    fields = shipped["fields"]
    if name == "ApiVersionsRequest":
        fields += [text("ClusterId", since=5, nullable=True), number("NodeId", since=5, default=-1)]
    elif name == "DeleteGroupsResponse":
        fields[-1]["fields"].append(text("ErrorMessage", since=3, nullable=True))
    elif name.startswith("TxnOffsetCommit"):
        topic = fields[-1]["fields"]
        topic[:1] = [topic[0] | {"versions": "0-5"}, field("TopicId", "uuid", since=6)]
    return shipped
