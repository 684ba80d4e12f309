//! OffsetFetch, of one group or, from v8, of several. A partition with no commit has offset -1.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopics;
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use penstock_coordinator::{
    FetchedOffsets, MemberIdentity, NamedPartition, OffsetAndMetadata, Reply, Request, Response,
};
use penstock_core::TopicId;
use penstock_core::protocol::COMMIT_AGE_TAG;

use super::{ask_group, ask_groups, identity, named};
use crate::api::prelude::*;

const TOPICS: Field = Each(&Struct(&[until(9, &TEXT), since(10, &UUID), Each(&INT32)]));

impl Handler for OffsetFetchRequest {
    const SHAPE: &'static [Field] = &[
        until(7, &TEXT),
        until(7, &TOPICS),
        since(8, &Each(&Struct(&[TEXT, since(9, &TEXT), since(9, &INT32), TOPICS]))),
        since(7, &INT8),
    ];

    fn handle(self, call: &mut Call) -> Step {
        let require_stable = self.require_stable;
        let wants_ages = self.unknown_tagged_fields.contains_key(&COMMIT_AGE_TAG);
        let ages_at = move |call: &Call| wants_ages.then_some(call.ctx.now.wall_ms);
        if call.header.version >= 8 {
            let (by_id, image) = (call.header.version >= 10, &call.ctx.view.image);
            let mut asked_ids = BTreeMap::new();
            for group in self.groups.iter().filter(|_| by_id) {
                let ids = || group.topics.as_deref().map(ids_of);
                asked_ids.entry(group.group_id.to_string()).or_insert_with(ids);
            }
            let asked = self.groups.iter().map(|group| {
                let identity =
                    identity(group.member_id.as_deref().unwrap_or(""), &None, group.member_epoch);
                let topics = group.topics.as_ref().map(|all| {
                    flatten(all.iter().filter_map(|one| {
                        let found =
                            || Some(&*image.topics.get(&TopicId(one.topic_id.into()))?.name);
                        Some((if by_id { found()? } else { &**one.name }, &one.partition_indexes))
                    }))
                });
                let request =
                    Request::FetchOffsets { identity, partitions: topics, require_stable };
                (&group.group_id, request)
            });
            return ask_groups(asked, call, move |call, replies| {
                let listed = asked_ids.values().flatten().flat_map(BTreeMap::values);
                let items = replies.iter().map(|(_, reply)| authorize(reply, call));
                let items = items.sum::<usize>().max(listed.map(BTreeSet::len).sum());
                let now_ms = ages_at(call);
                call.reply_with(items, move |snapshot| {
                    let groups = replies.into_iter().map(|(id, reply)| {
                        let mut topics = topics(&reply, now_ms, snapshot);
                        if let (Some(asked), Ok(Response::Offsets(offsets))) =
                            (asked_ids.remove(id.as_str()), &reply)
                        {
                            name_by_id(&mut topics, asked, offsets);
                        }
                        OffsetFetchResponseGroup::default()
                            .with_error_code(code(&reply))
                            .with_topics(topics)
                            .with_group_id(id)
                    });
                    OffsetFetchResponse::default().with_groups(groups.collect())
                })
            });
        }
        let asked = self
            .topics
            .map(|all| flatten(all.iter().map(|one| (&**one.name, &one.partition_indexes))));
        // v1 has no place for an error but the partitions.
        let bearers =
            asked.as_ref().filter(|_| call.header.version < 2).cloned().unwrap_or_default();
        ask_group(
            &self.group_id,
            Ok(Request::FetchOffsets {
                identity: MemberIdentity::default(),
                partitions: asked,
                require_stable,
            }),
            call,
            move |call, reply| {
                let now_ms = ages_at(call);
                call.reply_with(bearers.len() + authorize(&reply, call), move |snapshot| {
                    let (code, none) = (code(&reply), BTreeSet::new());
                    let topics = match &reply {
                        Ok(_) => topics(&reply, now_ms, snapshot),
                        Err(_) => {
                            let absent = bearers.iter().map(|partition| (partition, None));
                            listed(&Vec::from_iter(absent), &none, |_| None, snapshot)
                        }
                    };
                    let topics = topics.into_iter().map(|topic| older(topic, code));
                    OffsetFetchResponse::default()
                        .with_error_code(code)
                        .with_topics(topics.collect())
                })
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

fn flatten<'a>(topics: impl Iterator<Item = (&'a str, &'a Vec<i32>)>) -> Vec<NamedPartition> {
    topics.flat_map(|(name, indexes)| indexes.iter().map(|index| named(name, *index))).collect()
}

type IndexesById = BTreeMap<TopicId, BTreeSet<i32>>;

fn ids_of(topics: &[OffsetFetchRequestTopics]) -> IndexesById {
    let mut all = IndexesById::new();
    for topic in topics {
        all.entry(TopicId(topic.topic_id.into())).or_default().extend(&topic.partition_indexes);
    }
    all
}

/// Gives each topic its id. An id that was `asked` for and is not among them is unknown, also if its
/// name has passed to a new topic since the request began.
fn name_by_id(
    topics: &mut Vec<OffsetFetchResponseTopics>,
    mut asked: Option<IndexesById>,
    offsets: &FetchedOffsets,
) {
    topics.retain_mut(|topic| {
        let Some(id) = offsets.topic_id(&std::mem::take(&mut topic.name)) else { return false };
        topic.topic_id = id.0.into();
        asked.as_mut().is_none_or(|asked| asked.remove(&id).is_some())
    });
    let unknown = OffsetFetchResponsePartitions::default()
        .with_committed_offset(-1)
        .with_error_code(ErrorCode::UnknownTopicId.into());
    topics.extend(asked.into_iter().flatten().map(|(id, indexes)| {
        let partitions = indexes.into_iter().map(|at| unknown.clone().with_partition_index(at));
        let topic = OffsetFetchResponseTopics::default().with_topic_id(id.0.into());
        topic.with_partitions(partitions.collect())
    }));
}

/// Logs and counts the named topics that the client may not describe. Returns about how many items
/// the group's part of the response has.
fn authorize(reply: &Reply, call: &Call) -> usize {
    let Ok(Response::Offsets(offsets)) = reply else { return 1 };
    let asked = offsets.asked.as_deref().filter(|_| !call.client.may_do_anything);
    for topic in asked.unwrap_or_default().chunk_by(|one, next| one.0 == next.0) {
        _ = call.auth().require(Operation::Describe, (ResourceType::Topic, &topic[0].0));
    }
    1 + offsets.count()
}

/// With `now_ms`, each committed offset comes with its age at that time.
fn topics(
    reply: &Reply,
    now_ms: Option<i64>,
    snapshot: &Snapshot,
) -> Vec<OffsetFetchResponseTopics> {
    let Ok(Response::Offsets(offsets)) = reply else { return Vec::new() };
    let mut positions = offsets.positions();
    positions
        .retain(|((topic, _), _)| offsets.asked.is_some() || snapshot.may_describe_topic(topic));
    let age_ms = |at: &_| Some(now_ms?.saturating_sub(offsets.commit_time_ms(at)?).max(0));
    listed(&positions, &offsets.unstable, age_ms, snapshot)
}

type Position<'a> = (&'a NamedPartition, Option<Cow<'a, OffsetAndMetadata>>);

/// The client is to ask again for an offset that is unstable.
fn listed(
    positions: &[Position],
    unstable: &BTreeSet<NamedPartition>,
    age_ms: impl Fn(&NamedPartition) -> Option<i64>,
    snapshot: &Snapshot,
) -> Vec<OffsetFetchResponseTopics> {
    let partition = |&(at, ref position): &Position, is_allowed: bool| {
        let result = OffsetFetchResponsePartitions::default().with_partition_index(at.1);
        let absent = result.with_committed_offset(-1);
        match position {
            _ if !is_allowed => absent.with_error_code(ErrorCode::TopicAuthorizationFailed.into()),
            _ if unstable.contains(at) => {
                absent.with_error_code(ErrorCode::UnstableOffsetCommit.into())
            }
            None => absent,
            Some(position) => absent
                .with_committed_offset(position.offset.0)
                .with_committed_leader_epoch(position.leader_epoch.0.max(-1))
                .with_metadata(Some(text(&position.metadata)))
                .with_unknown_tagged_fields(
                    age_ms(at)
                        .map(|ms| (COMMIT_AGE_TAG, ms.to_be_bytes().to_vec().into()))
                        .into_iter()
                        .collect(),
                ),
        }
    };
    let topics = positions.chunk_by(|one, next| one.0.0 == next.0.0).map(|all| {
        let (name, _) = all[0].0;
        let is_allowed = snapshot.may_describe_topic(name);
        OffsetFetchResponseTopics::default()
            .with_name(text(name).into())
            .with_partitions(all.iter().map(|one| partition(one, is_allowed)).collect())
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
            .with_unknown_tagged_fields(one.unknown_tagged_fields)
            .with_error_code(if code == 0 { one.error_code } else { code })
    });
    OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
}
