//! Share groups: their members, and the start offset that stands in for a committed one.

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::ResponseError::NonEmptyGroup;
use kafka_protocol::messages::alter_share_group_offsets_request::{
    AlterShareGroupOffsetsRequestPartition as Partition,
    AlterShareGroupOffsetsRequestTopic as Topic,
};
use kafka_protocol::messages::describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup;
use kafka_protocol::messages::{
    AlterShareGroupOffsetsRequest, DescribeShareGroupOffsetsRequest, ShareGroupDescribeRequest,
};
use penstock_core::protocol::LAST_REBALANCE_TAG;
use penstock_core::{NodeId, Offset};

use super::describe::{Group, Member, Protocol, last_rebalance, non_empty, partitions};
use crate::{Client, Error, Offsets, Result, TopicPartition, by_topic, check, sole_result, text};

/// The records that a share group has yet to finish, in the partitions where its broker can tell.
pub type ShareLags = BTreeMap<TopicPartition, u64>;

impl Client {
    pub(super) fn share_group(&mut self, id: &str, coordinator: NodeId) -> Result<Group> {
        let request = ShareGroupDescribeRequest::default().with_group_ids(vec![text(id)]);
        let request = request.with_unknown_tagged_field(LAST_REBALANCE_TAG, Bytes::new());
        let described = sole_result(self.call(coordinator, &request)?.groups, id)?;
        check(described.error_code, described.error_message.as_ref(), format_args!("group {id}"))?;
        let members = described.members.iter().map(|it| Member {
            assignment: partitions(
                it.assignment
                    .topic_partitions
                    .iter()
                    .map(|t| (t.topic_name.as_str(), &t.partitions)),
            ),
            id: it.member_id.to_string(),
            host: it.client_host.to_string(),
            client_id: it.client_id.to_string(),
            instance_id: None,
        });
        Ok(Group {
            members: members.collect(),
            id: id.into(),
            protocol: Protocol::Share,
            protocol_type: None,
            coordinator,
            assignor: non_empty(&described.assignor_name),
            state: described.group_state.to_string(),
            last_rebalance: last_rebalance(&described.unknown_tagged_fields),
        })
    }

    /// Fetches a share group's start offsets and lags from a given coordinator, without retries.
    pub(super) fn share_offsets_at(
        &mut self,
        coordinator: NodeId,
        group: &str,
    ) -> Result<(Offsets, ShareLags)> {
        let asked = DescribeShareGroupOffsetsRequestGroup::default().with_group_id(text(group));
        let request =
            DescribeShareGroupOffsetsRequest::default().with_groups(vec![asked.with_topics(None)]);
        let described = sole_result(self.call(coordinator, &request)?.groups, group)?;
        let subject = format!("cannot read the offsets of group {group}");
        check(described.error_code, described.error_message.as_ref(), &subject)?;
        let (mut offsets, mut lags) = (Offsets::new(), ShareLags::new());
        for topic in &described.topics {
            for one in topic.partitions.iter().filter(|it| it.start_offset >= 0) {
                let id = TopicPartition::new(&topic.topic_name, one.partition_index);
                lags.extend(u64::try_from(one.lag).map(|lag| (id.clone(), lag)));
                offsets.insert(id, Offset(one.start_offset));
            }
        }
        Ok((offsets, lags))
    }

    /// Sets the start offsets of a share group that has no members, and creates the group if need be.
    pub fn set_share_offsets(
        &mut self,
        group: &str,
        offsets: &BTreeMap<TopicPartition, Offset>,
    ) -> Result<()> {
        let partition = |id: &TopicPartition| {
            Partition::default().with_partition_index(id.index).with_start_offset(offsets[id].0)
        };
        let topic = |name, all| Topic::default().with_topic_name(name).with_partitions(all);
        let request = AlterShareGroupOffsetsRequest::default().with_group_id(text(group));
        let request = request.with_topics(by_topic(offsets.keys(), partition, topic));
        let altered = self.retry(|client| {
            let coordinator = client.coordinator(group)?;
            let response = client.call(coordinator, &request)?;
            let subject = format!("cannot set the offsets of group {group}");
            check(response.error_code, response.error_message.as_ref(), &subject)?;
            let mut results = response.responses.iter().flat_map(|topic| &topic.partitions);
            results.try_for_each(|one| check(one.error_code, one.error_message.as_ref(), &subject))
        });
        altered.map_err(|error| match error.code() {
            Some(NonEmptyGroup) => Error::GroupIsLive(group.into()),
            _ => error,
        })
    }
}
