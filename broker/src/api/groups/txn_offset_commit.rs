//! TxnOffsetCommit. The transaction's coordinator is asked first, so that no offset is left waiting
//! for a marker that will never come. From version 5 on, which belongs to transactions v2, that
//! request adds the group's partition to the transaction. Version 6 names topics by id.

use std::sync::Arc;

use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use penstock_coordinator::{OffsetAndMetadata, Reply, Request};
use penstock_core::{LeaderEpoch, Offset, TopicId};

use super::{ask_group, fill_in, identity, named, owned, topic_code};
use crate::api::coordinated::id_and_epoch;
use crate::api::gather::ask_leaders;
use crate::api::prelude::*;
use crate::message::Rpc;
use crate::view::CoordinatorType;

const PARTITION: &[Field] = &[INT32, INT64, since(2, &INT32), TEXT];

impl Handler for TxnOffsetCommitRequest {
    const SHAPE: &'static [Field] = &[
        TEXT,
        TEXT,
        INT64,
        INT16,
        since(3, &INT32),
        since(3, &TEXT),
        since(3, &TEXT),
        Each(&Struct(&[until(5, &TEXT), since(6, &UUID), Each(&Struct(PARTITION))])),
    ];

    fn handle(self, call: &mut Call) -> Step {
        let (mut offsets, mut response) = (Vec::new(), TxnOffsetCommitResponse::default());
        let (version, view) = (call.header.version, &call.ctx.view);
        for topic in &self.topics {
            let mut result = TxnOffsetCommitResponseTopic::default()
                .with_name(text(&topic.name).into())
                .with_topic_id(topic.topic_id);
            let name = match version {
                ..6 => Some(topic.name.as_str()),
                _ => view.image.topics.get(&TopicId(topic.topic_id.into())).map(|it| &*it.name),
            };
            let code = name.map_or(ErrorCode::UnknownTopicId.into(), |name| topic_code(name, call));
            for asked in &topic.partitions {
                let (offset, leader_epoch) =
                    (Offset(asked.committed_offset), LeaderEpoch(asked.committed_leader_epoch));
                let metadata = owned(&asked.committed_metadata).unwrap_or_default();
                offsets.extend(name.filter(|_| code == 0).map(|name| {
                    let position = OffsetAndMetadata { offset, leader_epoch, metadata };
                    (named(name, asked.partition_index), position)
                }));
                result.partitions.push(
                    TxnOffsetCommitResponsePartition::default()
                        .with_partition_index(asked.partition_index)
                        .with_error_code(code),
                );
            }
            response.topics.push(result);
        }
        let (id, group) = (self.transactional_id.to_string(), self.group_id.to_string());
        let ids = self.topics.iter().map(|topic| TopicId(topic.topic_id.into()));
        let topic_ids = (version >= 6).then(|| Arc::new(ids.collect()));
        let is_v2 = version >= 5 && view.image.serves_transactions_v2();
        let generation = self.generation_id_or_member_epoch;
        let identity = identity(&self.member_id, &self.group_instance_id, generation);
        let id_and_epoch = id_and_epoch(self.producer_id, self.producer_epoch);
        let require = |operation, resource| call.auth().require(operation, resource);
        let permitted = require(Operation::Write, (ResourceType::TransactionalId, &id))
            .and_then(|()| require(Operation::Read, (ResourceType::Group, &group)));
        if let Err(refusal) = permitted {
            return respond(response, Err(refusal), call);
        }
        let route = CoordinatorType::Group.route(&group, view).map_err(|error| error.code);
        let check = route.and_then(|route| {
            let coordinator = CoordinatorType::Transaction.partition(&id, view);
            let rpc = Rpc::before_write(id, id_and_epoch, route.partition, is_v2, &view.image);
            Ok((coordinator.ok_or(ErrorCode::CoordinatorNotAvailable)?, rpc))
        });
        let commit = move |call: &mut Call, mut serials: Vec<Result<u64, ErrorCode>>| {
            let request = serials.pop().transpose().map(|serial| Request::TxnOffsetCommit {
                identity,
                offsets,
                id_and_epoch,
                serial,
                topic_ids,
            });
            let request = request.map_err(|code| {
                unverified(code, version).because("its transaction is not known to be open")
            });
            ask_group(&group, request, call, |call, reply| respond(response, reply, call))
        };
        let check = (is_v2 || call.ctx.node.config.transactions.verifies).then_some(check);
        ask_leaders(Vec::from_iter(check), commit)
    }
}

fn respond(mut response: TxnOffsetCommitResponse, mut reply: Reply, call: &Call) -> Step {
    if let Err(ApiError {
        code: code @ (ErrorCode::GroupIdNotFound | ErrorCode::StaleMemberEpoch),
        ..
    }) = &mut reply
        && call.header.version < 6
    {
        *code = ErrorCode::IllegalGeneration;
    }
    let results = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
    fill_in(results.map(|result| &mut result.error_code), reply);
    call.reply(&response)
}

/// Any error but the transaction coordinator's own rejection has the client find the group's
/// coordinator and try again.
fn unverified(code: ErrorCode, version: i16) -> ErrorCode {
    match code {
        ErrorCode::ProducerFenced => ErrorCode::InvalidProducerEpoch,
        ErrorCode::InvalidTxnState if version >= 4 => ErrorCode::TransactionAbortable,
        ErrorCode::InvalidTxnState
        | ErrorCode::PolicyViolation
        | ErrorCode::InvalidProducerIdMapping
        | ErrorCode::NotCoordinator => code,
        _ => ErrorCode::CoordinatorNotAvailable,
    }
}
