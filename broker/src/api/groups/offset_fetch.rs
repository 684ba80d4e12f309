//! OffsetFetch, of one group or, from v8, of several. A partition with no commit has offset -1.

use std::collections::BTreeMap;

use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use penstock_coordinator::{
    MemberIdentity, NamedPartition, OffsetAndMetadata, Reply, Request, Response,
};

use super::{ask_group, ask_groups, identity, named};
use crate::api::prelude::*;

const TOPICS: Field = Each(&Struct(&[TEXT, Each(&INT32)]));

impl Handler for OffsetFetchRequest {
    const SHAPE: &'static [Field] = &[
        until(7, &TEXT),
        until(7, &TOPICS),
        since(8, &Each(&Struct(&[TEXT, since(9, &TEXT), since(9, &INT32), TOPICS]))),
        since(7, &INT8),
    ];

    fn handle(self, call: &mut Call) -> Step {
        let require_stable = self.require_stable;
        if call.header.version >= 8 {
            let asked = self.groups.iter().map(|group| {
                let identity =
                    identity(group.member_id.as_deref().unwrap_or(""), &None, group.member_epoch);
                let topics = group
                    .topics
                    .as_ref()
                    .map(|all| flatten(all.iter().map(|one| (&one.name, &one.partition_indexes))));
                let request =
                    Request::FetchOffsets { identity, partitions: topics, require_stable };
                (&group.group_id, request)
            });
            // As in `ask_groups`, the first mention of a group counts.
            let lists_all = self.groups.iter().map(|it| (text(&it.group_id), it.topics.is_none()));
            let lists_all: BTreeMap<_, _> = lists_all.rev().collect();
            return ask_groups(asked, call, move |call, replies| {
                let groups = replies.into_iter().map(|(id, reply)| {
                    OffsetFetchResponseGroup::default()
                        .with_error_code(code(&reply))
                        .with_topics(topics(reply, lists_all[&id.0], call))
                        .with_group_id(id)
                });
                call.reply(&OffsetFetchResponse::default().with_groups(groups.collect()))
            });
        }
        let asked = self
            .topics
            .map(|all| flatten(all.iter().map(|one| (&one.name, &one.partition_indexes))));
        // v1 has no place for an error but the partitions.
        let bearers = asked.clone().filter(|_| call.header.version < 2).unwrap_or_default();
        let lists_all = asked.is_none();
        ask_group(
            &self.group_id,
            Ok(Request::FetchOffsets {
                identity: MemberIdentity::default(),
                partitions: asked,
                require_stable,
            }),
            call,
            move |call, reply| {
                let code = code(&reply);
                let none = || {
                    let absent = bearers.into_iter().map(|partition| (partition, None));
                    Response::Offsets(absent.collect(), Default::default())
                };
                let topics = topics(reply.or_else(|_| Ok(none())), lists_all, call)
                    .into_iter()
                    .map(|topic| older(topic, code));
                call.reply(
                    &OffsetFetchResponse::default()
                        .with_error_code(code)
                        .with_topics(topics.collect()),
                )
            },
        )
    }
}

/// Java's consumer before 3.9 throws on `COORDINATOR_NOT_AVAILABLE` here, and retries on
/// `NOT_COORDINATOR`.
fn code(reply: &Reply) -> i16 {
    match reply {
        Err(error) if error.code == ErrorCode::CoordinatorNotAvailable => {
            ErrorCode::NotCoordinator.into()
        }
        reply => super::code(reply),
    }
}

fn flatten<'a>(topics: impl Iterator<Item = (&'a TopicName, &'a Vec<i32>)>) -> Vec<NamedPartition> {
    topics.flat_map(|(name, indexes)| indexes.iter().map(|index| named(name, *index))).collect()
}

/// The client is to ask again for an offset that is unstable.
fn topics(reply: Reply, lists_all: bool, call: &Call) -> Vec<OffsetFetchResponseTopics> {
    let Ok(Response::Offsets(mut offsets, unstable)) = reply else { return Vec::new() };
    offsets.retain(|((topic, _), _)| !lists_all || call.auth().may_describe_topic(topic));
    let partition = |(at, position): &(NamedPartition, Option<OffsetAndMetadata>)| {
        let result = OffsetFetchResponsePartitions::default().with_partition_index(at.1);
        if let Err(refusal) = call.auth().require(Operation::Describe, (ResourceType::Topic, &at.0))
        {
            return result.with_committed_offset(-1).with_error_code(refusal.code.into());
        }
        if unstable.contains(at) {
            return result
                .with_committed_offset(-1)
                .with_error_code(ErrorCode::UnstableOffsetCommit.into());
        }
        let Some(position) = position else { return result.with_committed_offset(-1) };
        result
            .with_committed_offset(position.offset.0)
            .with_committed_leader_epoch(position.leader_epoch.0)
            .with_metadata(Some(text(&position.metadata)))
    };
    let topics = offsets.chunk_by(|one, next| one.0.0 == next.0.0).map(|all| {
        OffsetFetchResponseTopics::default()
            .with_name(text(&all[0].0.0).into())
            .with_partitions(all.iter().map(partition).collect())
    });
    topics.collect()
}

/// One topic of the response, in the layout of versions before 8.
fn older(topic: OffsetFetchResponseTopics, code: i16) -> OffsetFetchResponseTopic {
    let partitions = topic.partitions.into_iter().map(|one| {
        OffsetFetchResponsePartition::default()
            .with_partition_index(one.partition_index)
            .with_committed_offset(one.committed_offset)
            .with_committed_leader_epoch(one.committed_leader_epoch)
            .with_metadata(one.metadata)
            .with_error_code(if code == 0 { one.error_code } else { code })
    });
    OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
}
