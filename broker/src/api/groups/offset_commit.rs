//! OffsetCommit, which is answered once the offsets are replicated.

use std::sync::Arc;

use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use penstock_coordinator::{OffsetAndMetadata, Reply, Request, Response};
use penstock_core::{LeaderEpoch, Offset, TopicId};

use super::{addressed, fill_in, identity, named, owned, topic_code};
use crate::api::gather::ask_coordinators;
use crate::api::prelude::*;

const PARTITION: &[Field] = &[INT32, INT64, since(6, &INT32), TEXT];

impl Handler for OffsetCommitRequest {
    const SHAPE: &'static [Field] = &[
        TEXT,
        INT32,
        TEXT,
        since(7, &TEXT),
        During(2, 4, &INT64),
        Each(&Struct(&[until(9, &TEXT), since(10, &UUID), Each(&Struct(PARTITION))])),
    ];

    fn handle(self, call: &mut Call) -> Step {
        let (mut offsets, mut response) = (Vec::new(), OffsetCommitResponse::default());
        let by_id = call.header.version >= 10;
        let ids = self.topics.iter().map(|topic| TopicId(topic.topic_id.into()));
        for (topic, id) in self.topics.iter().zip(ids.clone()) {
            let mut result = OffsetCommitResponseTopic::default()
                .with_name(text(&topic.name).into())
                .with_topic_id(topic.topic_id);
            let (name, code) = match call.ctx.view.image.topics.get(&id) {
                _ if !by_id => (&**topic.name, topic_code(&topic.name, call)),
                Some(found) => (&*found.name, topic_code(&found.name, call)),
                None => ("", ErrorCode::UnknownTopicId.into()),
            };
            for asked in &topic.partitions {
                let position = OffsetAndMetadata {
                    offset: Offset(asked.committed_offset),
                    leader_epoch: LeaderEpoch(asked.committed_leader_epoch),
                    metadata: owned(&asked.committed_metadata).unwrap_or_default(),
                };
                offsets.extend((code == 0).then(|| (named(name, asked.partition_index), position)));
                result.partitions.push(
                    OffsetCommitResponsePartition::default()
                        .with_partition_index(asked.partition_index)
                        .with_error_code(code),
                );
            }
            response.topics.push(result);
        }
        let request = Request::Commit {
            identity: identity(
                &self.member_id,
                &self.group_instance_id,
                self.generation_id_or_member_epoch,
            ),
            offsets,
            retention_ms: Some(self.retention_time_ms).filter(|ms| *ms != -1),
            topic_ids: by_id.then(|| Arc::new(ids.collect())),
        };
        let pieces = request.into_pieces(&self.group_id).into_iter();
        let requests = pieces.map(|piece| addressed(&self.group_id, piece, call)).collect();
        ask_coordinators(requests, move |call, replies| {
            let mut reply = replies.into_iter().reduce(merge).expect("a commit has a piece");
            if let Err(error) = &mut reply
                && call.header.version < 9
                && matches!(error.code, ErrorCode::GroupIdNotFound | ErrorCode::StaleMemberEpoch)
            {
                error.code = ErrorCode::IllegalGeneration;
            }
            let results = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
            fill_in(results.map(|result| &mut result.error_code), reply);
            let items = response.topics.iter().map(|topic| 1 + topic.partitions.len() / 8);
            call.reply_with(items.sum(), |_| response)
        })
    }
}

/// Joins the replies to two pieces of a commit. If either piece failed, the commit has failed.
fn merge(first: Reply, second: Reply) -> Reply {
    match (first?, second?) {
        (Response::Each(mut all), Response::Each(more)) => {
            all.extend(more);
            Ok(Response::Each(all))
        }
        _ => unreachable!("a commit is answered for each partition"),
    }
}
