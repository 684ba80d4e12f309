//! DescribeShareGroupOffsets: the start offset of each share partition, and from v1 its lag, for which
//! the partition's leader is asked for its high watermark.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::describe_share_group_offsets_response::{
    DescribeShareGroupOffsetsResponseGroup as Group,
    DescribeShareGroupOffsetsResponsePartition as Partition,
    DescribeShareGroupOffsetsResponseTopic as Topic,
};
use penstock_coordinator::share::{self, Progress};
use penstock_coordinator::{Reply, Request, Response};
use penstock_core::{Offset, PartitionId};
use penstock_protocol::bounded_name;

use super::ask_groups;
use crate::api::gather::ask_high_watermarks;
use crate::api::prelude::*;

/// The partitions that a request names, by topic. `None` stands for all that have an offset.
type Asked = Option<Vec<(TopicName, Vec<i32>)>>;
type Offsets = BTreeMap<PartitionId, Progress>;
type HighWatermarks = BTreeMap<PartitionId, Result<Offset, ErrorCode>>;

impl Handler for DescribeShareGroupOffsetsRequest {
    const SHAPE: &'static [Field] = &[Each(&Struct(&[TEXT, Each(&Struct(&[TEXT, Each(&INT32)]))]))];

    fn handle(self, call: &mut Call) -> Step {
        let mut asked = BTreeMap::<GroupId, Asked>::new();
        for group in &self.groups {
            let topics = group.topics.as_ref().map(|topics| {
                let named = topics.iter().map(|it| {
                    (TopicName(text(bounded_name(&it.topic_name))), it.partitions.clone())
                });
                named.collect()
            });
            asked.insert(GroupId(text(&group.group_id)), topics);
        }
        let request = Request::Share(share::Request::DescribeOffsets);
        let requests = self.groups.iter().map(|group| (&group.group_id, request.clone()));
        ask_groups(requests, call, move |call, replies| {
            let groups = Vec::from_iter(replies.into_iter().map(|(id, reply)| {
                let asked = asked.remove(&id).flatten();
                (id, offsets(reply), asked)
            }));
            let known =
                groups.iter().flat_map(|(_, offsets, _)| offsets.iter().flat_map(Offsets::keys));
            let ids = Vec::from_iter(BTreeSet::from_iter(
                known.copied().filter(|_| call.header.version >= 1),
            ));
            ask_high_watermarks(ids.clone(), move |call, ends| {
                let ends: HighWatermarks = ids.into_iter().zip(ends).collect();
                let size = |(_, offsets, asked): &(_, Outcome<Offsets>, Asked)| {
                    offsets.as_ref().map_or(0, Offsets::len)
                        + asked.iter().flatten().map(|it| 1 + it.1.len()).sum::<usize>()
                };
                call.reply_with(groups.iter().map(size).sum(), move |snapshot| {
                    let groups = groups.into_iter().map(|(id, offsets, asked)| {
                        let (code, cause) = error_fields(&offsets);
                        let topics =
                            offsets.map(|offsets| topics(&offsets, asked, &ends, snapshot));
                        let group = Group::default()
                            .with_group_id(id)
                            .with_topics(topics.unwrap_or_default());
                        group.with_error_code(code).with_error_message(cause)
                    });
                    DescribeShareGroupOffsetsResponse::default().with_groups(groups.collect())
                })
            })
        })
    }
}

fn offsets(reply: Reply) -> Outcome<Offsets> {
    Ok(match reply? {
        Response::Share(share::Response::Offsets(all)) => all.into_iter().collect(),
        _ => Offsets::new(),
    })
}

fn topics(
    offsets: &Offsets,
    asked: Asked,
    ends: &HighWatermarks,
    snapshot: &Snapshot,
) -> Vec<Topic> {
    let image = &snapshot.view.image;
    let asked = asked.unwrap_or_else(|| {
        let ids = Vec::from_iter(offsets.keys());
        let topics = ids.chunk_by(|a, b| a.topic == b.topic).filter_map(|ids| {
            let topic = image
                .topics
                .get(&ids[0].topic)
                .filter(|it| snapshot.may_describe_topic(&it.name))?;
            Some((TopicName(text(&topic.name)), ids.iter().map(|id| id.index).collect()))
        });
        topics.collect()
    });
    let describe = |(name, indexes): (TopicName, Vec<i32>)| {
        let is_visible = snapshot.may_describe_topic(&name);
        let topic = image.topic_named(&name).filter(|_| is_visible).map(|topic| topic.id);
        let partition = |index| {
            let id = topic.map(|topic| PartitionId { topic, index });
            let blank = Partition::default()
                .with_partition_index(index)
                .with_start_offset(-1)
                .with_leader_epoch(-1)
                .with_lag(-1);
            match id.and_then(|id| Some((offsets.get(&id)?, ends.get(&id)))) {
                _ if !is_visible => {
                    blank.with_error_code(ErrorCode::TopicAuthorizationFailed.into())
                }
                None => blank,
                Some((progress, end)) => {
                    // The lag is unknown while the partition has no leader.
                    let end = end.and_then(|end| end.ok());
                    let lag = end.map(|end| {
                        (end - progress.start).saturating_sub(progress.completed).max(0)
                    });
                    let known = blank
                        .with_start_offset(progress.start.0)
                        .with_leader_epoch(progress.leader_epoch.0);
                    known.with_lag(lag.unwrap_or(-1))
                }
            }
        };
        let result = Topic::default().with_topic_id(topic.unwrap_or_default().0.into());
        result.with_partitions(indexes.into_iter().map(partition).collect()).with_topic_name(name)
    };
    asked.into_iter().map(describe).collect()
}
