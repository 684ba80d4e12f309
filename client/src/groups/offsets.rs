//! A group's committed offsets.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kafka_protocol::ResponseError::{IllegalGeneration, RebalanceInProgress, UnknownMemberId};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{OffsetCommitRequest, OffsetFetchRequest};
use penstock_core::protocol::COMMIT_AGE_TAG;
use penstock_core::{NodeId, Offset};

use super::share::ShareLags;
use super::{Group, Protocol, Reset};
use crate::{Client, Error, Offsets, Result, TopicPartition, by_topic, check, text};

impl Client {
    pub fn committed(&mut self, group: &str) -> Result<BTreeMap<TopicPartition, Offset>> {
        self.retry(|client| {
            let coordinator = client.coordinator(group)?;
            client.committed_at(coordinator, group)
        })
    }

    /// A group's committed offsets, or a share group's start offsets and lags.
    pub(super) fn offsets_of(&mut self, group: &Group) -> Result<(Offsets, ShareLags)> {
        if group.protocol != Protocol::Share {
            return Ok((self.committed(&group.id)?, ShareLags::new()));
        }
        self.retry(|client| {
            let coordinator = client.coordinator(&group.id)?;
            client.share_offsets_at(coordinator, &group.id)
        })
    }

    /// Fetches a group's committed offsets from a given coordinator, without retries.
    pub(super) fn committed_at(&mut self, coordinator: NodeId, group: &str) -> Result<Offsets> {
        let commits = self.commits_at(coordinator, group)?;
        Ok(commits.into_iter().map(|(id, (offset, _))| (id, offset)).collect())
    }

    /// Like [`committed_at`](Self::committed_at), with when each offset was committed: in
    /// milliseconds since 1970 by this machine's clock. Only Penstock reports that time.
    pub(super) fn commits_at(
        &mut self,
        coordinator: NodeId,
        group: &str,
    ) -> Result<BTreeMap<TopicPartition, (Offset, Option<i64>)>> {
        let request = OffsetFetchRequest::default().with_group_id(text(group)).with_topics(None);
        let request = request.with_unknown_tagged_field(COMMIT_AGE_TAG, Default::default());
        let subject = format!("cannot read the offsets of group {group}");
        let response = self.call(coordinator, &request)?;
        check(response.error_code, None, &subject)?;
        let (mut offsets, now_ms) = (BTreeMap::new(), Timestamp::now().as_millisecond());
        for topic in &response.topics {
            for one in &topic.partitions {
                check(one.error_code, None, &subject)?;
                let id = TopicPartition::new(&topic.name, one.partition_index);
                let age = one.unknown_tagged_fields.get(&COMMIT_AGE_TAG);
                let age_ms = age.and_then(|it| Some(i64::from_be_bytes(*it.first_chunk()?)));
                let time_ms = age_ms.map(|age_ms| now_ms - age_ms.clamp(0, now_ms.max(0)));
                offsets.insert(id, (Offset(one.committed_offset), time_ms));
            }
        }
        offsets.retain(|_, (offset, _)| offset.0 >= 0);
        Ok(offsets)
    }

    /// Commits planned offsets, which the coordinator allows only while the group is empty.
    pub fn reset(&mut self, group: &str, plan: &[Reset]) -> Result<()> {
        let offsets = plan.iter().map(|one| (one.id.clone(), one.to_offset)).collect();
        match self.group(group) {
            Ok(Group { protocol: Protocol::Share, .. }) => self.set_share_offsets(group, &offsets),
            Ok(_) | Err(Error::NoSuchGroup(_)) => self.commit(group, &offsets),
            Err(error) => Err(error),
        }
    }

    /// Commits offsets as they are given, for a group that has no members.
    pub fn commit(
        &mut self,
        group: &str,
        offsets: &BTreeMap<TopicPartition, Offset>,
    ) -> Result<()> {
        let topics = by_topic(
            offsets.keys(),
            |id| {
                OffsetCommitRequestPartition::default()
                    .with_partition_index(id.index)
                    .with_committed_offset(offsets[id].0)
            },
            |name, all| OffsetCommitRequestTopic::default().with_name(name).with_partitions(all),
        );
        let request = OffsetCommitRequest::default().with_group_id(text(group)).with_topics(topics);
        let committed = self.retry(|client| {
            let coordinator = client.coordinator(group)?;
            for topic in client.call(coordinator, &request)?.topics {
                for one in topic.partitions {
                    let id = TopicPartition::new(&topic.name, one.partition_index);
                    let subject = format_args!("cannot commit {id} for group {group}");
                    check(one.error_code, None, subject)?;
                }
            }
            Ok(())
        });
        committed.map_err(|error| match error.code() {
            Some(UnknownMemberId | IllegalGeneration | RebalanceInProgress) => {
                Error::GroupIsLive(group.into())
            }
            _ => error,
        })
    }
}
