"""The layouts of the share groups' messages (KIP-932), which kafka-python ships no schema for."""

from missing_schemas import ERROR, THROTTLE, field, message, number, partitions, text

TOPIC_ID, TOPIC_NAME, INDEX = field("TopicId", "uuid"), text("TopicName"), number("PartitionIndex")
OFFSETS = [field("FirstOffset", "int64"), field("LastOffset", "int64")]
START = field("StartOffset", "int64")


def each(name, *fields, **more):
    return field(name, "[]Entry", list(fields), **more)


SESSION = [
    text("GroupId", nullable=True),
    text("MemberId", nullable=True),
    number("ShareSessionEpoch"),
]
RENEWS = field("IsRenewAck", "bool", since=2)
BATCHES = each("AcknowledgementBatches", *OFFSETS, field("AcknowledgeTypes", "[]int8"))
TOPICS = each("Topics", TOPIC_ID, each("Partitions", INDEX, BATCHES))
LEADER = field("CurrentLeader", "Leader", [number("LeaderId"), number("LeaderEpoch")])
ENDPOINTS = each(
    "NodeEndpoints", number("NodeId"), text("Host"), number("Port"), text("Rack", nullable=True)
)
FETCHED = [
    INDEX,
    *ERROR,
    field("AcknowledgeErrorCode", "int16"),
    text("AcknowledgeErrorMessage", nullable=True),
    LEADER,
    field("Records", "records"),
    each("AcquiredRecords", *OFFSETS, field("DeliveryCount", "int16")),
]
MEMBER = [
    text("MemberId"),
    text("RackId", nullable=True),
    number("MemberEpoch"),
    text("ClientId"),
    text("ClientHost"),
    field("SubscribedTopicNames", "[]string"),
    field("Assignment", "Assignment", [partitions(TOPIC_NAME)]),
]
GROUP = [
    *ERROR,
    text("GroupId"),
    text("GroupState"),
    number("GroupEpoch"),
    number("AssignmentEpoch"),
    text("AssignorName"),
    each("Members", *MEMBER),
    number("AuthorizedOperations"),
]
PROGRESS = [INDEX, START, number("LeaderEpoch"), field("Lag", "int64", since=1, default=-1), *ERROR]

SHARE_SCHEMAS = {
    "ShareGroupHeartbeatRequest": message(
        76,
        text("GroupId"),
        text("MemberId"),
        number("MemberEpoch"),
        text("RackId", nullable=True),
        field("SubscribedTopicNames", "[]string", nullable=True),
    ),
    "ShareGroupHeartbeatResponse": message(
        76,
        THROTTLE,
        *ERROR,
        text("MemberId", nullable=True),
        number("MemberEpoch"),
        number("HeartbeatIntervalMs"),
        field("Assignment", "Assignment", [partitions()], nullable=True),
    ),
    "ShareGroupDescribeRequest": message(
        77, field("GroupIds", "[]string"), field("IncludeAuthorizedOperations", "bool")
    ),
    "ShareGroupDescribeResponse": message(77, THROTTLE, each("Groups", *GROUP)),
    "ShareFetchRequest": message(
        78,
        *SESSION,
        *map(number, ["MaxWaitMs", "MinBytes", "MaxBytes", "MaxRecords", "BatchSize"]),
        field("ShareAcquireMode", "int8", since=2),
        RENEWS,
        TOPICS,
        each("ForgottenTopicsData", TOPIC_ID, field("Partitions", "[]int32")),
    ),
    "ShareFetchResponse": message(
        78,
        THROTTLE,
        *ERROR,
        number("AcquisitionLockTimeoutMs"),
        each("Responses", TOPIC_ID, each("Partitions", *FETCHED)),
        ENDPOINTS,
    ),
    "ShareAcknowledgeRequest": message(79, *SESSION, RENEWS, TOPICS),
    "ShareAcknowledgeResponse": message(
        79,
        THROTTLE,
        *ERROR,
        number("AcquisitionLockTimeoutMs", since=2),
        each("Responses", TOPIC_ID, each("Partitions", INDEX, *ERROR, LEADER)),
        ENDPOINTS,
    ),
    "DescribeShareGroupOffsetsRequest": message(
        90,
        each(
            "Groups",
            text("GroupId"),
            each("Topics", TOPIC_NAME, field("Partitions", "[]int32"), nullable=True),
        ),
    ),
    "DescribeShareGroupOffsetsResponse": message(
        90,
        THROTTLE,
        each(
            "Groups",
            text("GroupId"),
            each("Topics", TOPIC_NAME, TOPIC_ID, each("Partitions", *PROGRESS)),
            *ERROR,
        ),
    ),
    "AlterShareGroupOffsetsRequest": message(
        91, text("GroupId"), each("Topics", TOPIC_NAME, each("Partitions", INDEX, START))
    ),
    "AlterShareGroupOffsetsResponse": message(
        91,
        THROTTLE,
        *ERROR,
        each("Responses", TOPIC_NAME, TOPIC_ID, each("Partitions", INDEX, *ERROR)),
    ),
    "DeleteShareGroupOffsetsRequest": message(92, text("GroupId"), each("Topics", TOPIC_NAME)),
    "DeleteShareGroupOffsetsResponse": message(
        92, THROTTLE, *ERROR, each("Responses", TOPIC_NAME, TOPIC_ID, *ERROR)
    ),
}
