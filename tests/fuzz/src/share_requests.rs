//! Valid requests of a share group, from which fuzzing starts.

use kafka_protocol::messages::*;
use penstock_core::TopicId;

use crate::{TOPIC, frame};

fn group() -> GroupId {
    TOPIC.into()
}

fn heartbeat(epoch: i32) -> Vec<u8> {
    let request = ShareGroupHeartbeatRequest::default().with_group_id(group());
    let request = request.with_member_id("m".into()).with_member_epoch(epoch);
    frame(&request.with_subscribed_topic_names(Some(vec![TOPIC.into()])), 1)
}

fn alter_offsets() -> Vec<u8> {
    use alter_share_group_offsets_request::{
        AlterShareGroupOffsetsRequestPartition as Partition,
        AlterShareGroupOffsetsRequestTopic as Topic,
    };
    let partitions = [0, 1].map(|index| Partition::default().with_partition_index(index));
    let topic = Topic::default().with_topic_name(TOPIC.into()).with_partitions(partitions.into());
    frame(
        &AlterShareGroupOffsetsRequest::default().with_group_id(group()).with_topics(vec![topic]),
        0,
    )
}

fn fetch(topic: TopicId, epoch: i32) -> Vec<u8> {
    use share_fetch_request::{FetchPartition, FetchTopic};
    let partitions = [0, 1].map(|index| FetchPartition::default().with_partition_index(index));
    let topic =
        FetchTopic::default().with_topic_id(topic.0.into()).with_partitions(partitions.into());
    let request =
        ShareFetchRequest::default().with_group_id(Some(group())).with_member_id(Some("m".into()));
    let request = request.with_max_wait_ms(100).with_max_bytes(1000).with_max_records(10);
    frame(&request.with_share_session_epoch(epoch).with_topics(vec![topic]), 2)
}

/// Releases the first record.
fn acknowledge(topic: TopicId, epoch: i32) -> Vec<u8> {
    use share_acknowledge_request::{AcknowledgePartition, AcknowledgeTopic, AcknowledgementBatch};
    let batch = AcknowledgementBatch::default().with_acknowledge_types(vec![2]);
    let partition = AcknowledgePartition::default().with_acknowledgement_batches(vec![batch]);
    let topic =
        AcknowledgeTopic::default().with_topic_id(topic.0.into()).with_partitions(vec![partition]);
    let request = ShareAcknowledgeRequest::default().with_group_id(Some(group()));
    let request = request.with_member_id(Some("m".into())).with_share_session_epoch(epoch);
    frame(&request.with_topics(vec![topic]), 2)
}

/// A member joins, gets a record, releases it and gets it again.
pub fn consume(topic: TopicId) -> Vec<Vec<u8>> {
    vec![alter_offsets(), heartbeat(0), fetch(topic, 0), acknowledge(topic, 1), fetch(topic, 2)]
}

/// The group is described, its member leaves, and its offsets are deleted.
pub fn operate() -> Vec<Vec<u8>> {
    use delete_share_group_offsets_request::DeleteShareGroupOffsetsRequestTopic as Topic;
    use describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup as Group;
    let groups = vec![Group::default().with_group_id(group()).with_topics(None)];
    let topics = vec![Topic::default().with_topic_name(TOPIC.into())];
    vec![
        frame(&ShareGroupDescribeRequest::default().with_group_ids(vec![group()]), 1),
        frame(&DescribeShareGroupOffsetsRequest::default().with_groups(groups), 1),
        heartbeat(-1),
        frame(
            &DeleteShareGroupOffsetsRequest::default().with_group_id(group()).with_topics(topics),
            0,
        ),
    ]
}
