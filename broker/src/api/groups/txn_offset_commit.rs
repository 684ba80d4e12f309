//! TxnOffsetCommit. The transaction's coordinator is asked first, so that no offset is left waiting
//! for a marker that will never come.

use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use penstock_coordinator::{OffsetAndMetadata, Reply, Request};
use penstock_core::{LeaderEpoch, Offset};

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
        Each(&Struct(&[TEXT, Each(&Struct(PARTITION))])),
    ];
    const NEWEST: i16 = 4;

    fn handle(self, call: &mut Call) -> Step {
        let (mut offsets, mut response) = (Vec::new(), TxnOffsetCommitResponse::default());
        for topic in &self.topics {
            let mut result =
                TxnOffsetCommitResponseTopic::default().with_name(text(&topic.name).into());
            let code = topic_code(&topic.name, call);
            for asked in &topic.partitions {
                let (offset, leader_epoch) =
                    (Offset(asked.committed_offset), LeaderEpoch(asked.committed_leader_epoch));
                let metadata = owned(&asked.committed_metadata).unwrap_or_default();
                offsets.extend((code == 0).then(|| {
                    let position = OffsetAndMetadata { offset, leader_epoch, metadata };
                    (named(&topic.name, asked.partition_index), position)
                }));
                result.partitions.push(
                    TxnOffsetCommitResponsePartition::default()
                        .with_partition_index(asked.partition_index)
                        .with_error_code(code),
                );
            }
            response.topics.push(result);
        }
        let (id, group, view) =
            (self.transactional_id.to_string(), self.group_id.to_string(), &call.ctx.view);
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
            let rpc = Rpc::VerifyTxn(id, id_and_epoch, route.partition);
            Ok((coordinator.ok_or(ErrorCode::CoordinatorNotAvailable)?, rpc))
        });
        let commit = move |call: &mut Call, mut serials: Vec<Result<u64, ErrorCode>>| {
            let request = serials.pop().transpose().map(|serial| Request::TxnOffsetCommit {
                identity,
                offsets,
                id_and_epoch,
                serial,
            });
            let request = request.map_err(|code| {
                unverified(code).because("its transaction is not known to be open")
            });
            ask_group(&group, request, call, |call, reply| respond(response, reply, call))
        };
        let check = call.ctx.node.config.transactions.verifies.then_some(check);
        ask_leaders(Vec::from_iter(check), commit)
    }
}

fn respond(mut response: TxnOffsetCommitResponse, reply: Reply, call: &Call) -> Step {
    let results = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
    fill_in(results.map(|result| &mut result.error_code), reply);
    call.reply(&response)
}

/// Any error but the transaction coordinator's own rejection has the client find the group's
/// coordinator and try again.
fn unverified(code: ErrorCode) -> ErrorCode {
    match code {
        ErrorCode::ProducerFenced => ErrorCode::InvalidProducerEpoch,
        ErrorCode::InvalidTxnState
        | ErrorCode::InvalidProducerIdMapping
        | ErrorCode::NotCoordinator => code,
        _ => ErrorCode::CoordinatorNotAvailable,
    }
}
