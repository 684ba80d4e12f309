//! A group's state and members, from whichever API describes its type.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerProtocolAssignment, DescribeGroupsRequest,
};
use penstock_core::NodeId;
use penstock_core::protocol::LAST_REBALANCE_TAG;
use penstock_protocol::decode;

use crate::{Client, Error, Result, TopicPartition, check, sole_result, text};

const CONSUMER: &str = "consumer";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Classic,
    /// The consumer group protocol of KIP-848.
    Consumer,
    /// A share group, of KIP-932.
    Share,
}

#[derive(Clone, Debug)]
pub struct Group {
    pub id: String,
    pub coordinator: NodeId,
    pub protocol: Protocol,
    /// The protocol type, such as `consumer` or `connect`. A group that only stores offsets has
    /// none.
    pub protocol_type: Option<String>,
    pub state: String,
    pub assignor: Option<String>,
    pub members: Vec<Member>,
    /// Which member caused the last rebalance and why, if the broker reports that.
    pub last_rebalance: Option<String>,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct Member {
    #[serde(rename = "member_id")]
    pub id: String,
    pub instance_id: Option<String>,
    pub client_id: String,
    pub host: String,
    #[serde(skip)]
    pub assignment: Vec<TopicPartition>,
}

impl Group {
    /// Fails if the group has members, since they would overwrite its offsets.
    pub fn require_idle(&self) -> Result<()> {
        if self.members.is_empty() { Ok(()) } else { Err(Error::GroupIsLive(self.id.clone())) }
    }
}

pub(super) fn non_empty(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.into())
}

pub(super) fn last_rebalance(tags: &BTreeMap<i32, Bytes>) -> Option<String> {
    non_empty(&String::from_utf8_lossy(tags.get(&LAST_REBALANCE_TAG)?))
}

pub(super) fn partitions<'a>(
    topics: impl Iterator<Item = (&'a str, &'a Vec<i32>)>,
) -> Vec<TopicPartition> {
    let ids = topics.flat_map(|(name, all)| all.iter().map(|at| TopicPartition::new(name, *at)));
    let mut ids: Vec<_> = ids.collect();
    ids.sort();
    ids
}

/// Decodes a classic member's assignment. The group's leader wrote the bytes, so they may be
/// invalid. Every version starts with the fields of version 0.
fn classic_assignment(mut bytes: Bytes) -> Option<Vec<TopicPartition>> {
    let _version = bytes.try_get_i16().ok()?;
    let topics = decode::<ConsumerProtocolAssignment>(&mut bytes, 0).ok()?.assigned_partitions;
    Some(partitions(topics.iter().map(|topic| (topic.topic.as_str(), &topic.partitions))))
}

impl Client {
    pub(super) fn consumer_group(&mut self, id: &str, coordinator: NodeId) -> Result<Group> {
        let request = ConsumerGroupDescribeRequest::default()
            .with_group_ids(vec![text(id)])
            .with_unknown_tagged_field(LAST_REBALANCE_TAG, Bytes::new());
        let group = sole_result(self.call(coordinator, &request)?.groups, id)?;
        check(group.error_code, group.error_message.as_ref(), format_args!("group {id}"))?;
        let members = group.members.iter().map(|member| {
            let topics = member.assignment.topic_partitions.iter();
            Member {
                id: member.member_id.to_string(),
                instance_id: member.instance_id.as_deref().and_then(non_empty),
                client_id: member.client_id.to_string(),
                host: member.client_host.to_string(),
                assignment: partitions(topics.map(|t| (t.topic_name.as_str(), &t.partitions))),
            }
        });
        Ok(Group {
            id: id.into(),
            coordinator,
            protocol: Protocol::Consumer,
            protocol_type: Some(CONSUMER.into()),
            state: group.group_state.to_string(),
            assignor: non_empty(&group.assignor_name),
            members: members.collect(),
            last_rebalance: last_rebalance(&group.unknown_tagged_fields),
        })
    }

    pub(super) fn classic_group(&mut self, id: &str, coordinator: NodeId) -> Result<Group> {
        let request = DescribeGroupsRequest::default()
            .with_groups(vec![text(id)])
            .with_unknown_tagged_field(LAST_REBALANCE_TAG, Bytes::new());
        let group = sole_result(self.call(coordinator, &request)?.groups, id)?;
        check(group.error_code, group.error_message.as_ref(), format_args!("group {id}"))?;
        let members = group.members.iter().map(|member| {
            let is_readable = group.protocol_type.as_str() == CONSUMER;
            let assignment = is_readable.then(|| member.member_assignment.clone());
            Member {
                id: member.member_id.to_string(),
                instance_id: member.group_instance_id.as_deref().and_then(non_empty),
                client_id: member.client_id.to_string(),
                host: member.client_host.to_string(),
                assignment: assignment.and_then(classic_assignment).unwrap_or_default(),
            }
        });
        Ok(Group {
            id: id.into(),
            coordinator,
            protocol: Protocol::Classic,
            protocol_type: non_empty(&group.protocol_type),
            state: group.group_state.to_string(),
            assignor: non_empty(&group.protocol_data),
            members: members.collect(),
            last_rebalance: last_rebalance(&group.unknown_tagged_fields),
        })
    }
}
