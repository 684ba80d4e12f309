//! AddPartitionsToTxn: adds all the partitions, or none. Versions after 3 are for Kafka's brokers
//! alone.

use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use penstock_coordinator::transactions::Request;
use penstock_core::PartitionId;

use super::{ask, code, permit};
use crate::api::coordinated::id_and_epoch;
use crate::api::prelude::*;
use crate::view::CoordinatorType;

impl Handler for AddPartitionsToTxnRequest {
    const SHAPE: &'static [Field] = &[TEXT, INT64, INT16, Each(&Struct(&[TEXT, Each(&INT32)]))];
    const NEWEST: i16 = 3;

    fn handle(self, call: &mut Call) -> Step {
        let (mut found, mut results) = (Vec::new(), Vec::new());
        for topic in &self.v3_and_below_topics {
            found.extend(topic.partitions.iter().map(|index| find(&topic.name, *index, call)));
            let each = topic.partitions.iter().map(|index| {
                AddPartitionsToTxnPartitionResult::default().with_partition_index(*index)
            });
            let result =
                AddPartitionsToTxnTopicResult::default().with_name(text(&topic.name).into());
            results.push(result.with_results_by_partition(each.collect()));
        }
        if let Err(refusal) = permit(Operation::Write, &self.v3_and_below_transactional_id, call) {
            return respond(results, std::iter::repeat(refusal.code.into()), call);
        }
        let Ok(partitions) = found.iter().copied().collect() else {
            let codes = found
                .iter()
                .map(|one| one.err().unwrap_or(ErrorCode::OperationNotAttempted).into());
            return respond(results, codes, call);
        };
        let (producer, epoch) = (self.v3_and_below_producer_id, self.v3_and_below_producer_epoch);
        let request = Request::Add(id_and_epoch(producer, epoch), partitions);
        ask(&self.v3_and_below_transactional_id, request, call, |call, reply| {
            respond(results, std::iter::repeat(code(&reply, 2, call)), call)
        })
    }
}

fn find(name: &str, index: i32, call: &Call) -> Result<PartitionId, ErrorCode> {
    call.auth()
        .require(Operation::Write, (ResourceType::Topic, name))
        .map_err(|refusal| refusal.code)?;
    let topic = &call.ctx.view.named(name)?.topic;
    match topic.partition(index) {
        _ if CoordinatorType::stored_in(name) == Some(CoordinatorType::Transaction) => {
            Err(ErrorCode::InvalidTopic)
        }
        Some(_) => Ok(PartitionId { topic: topic.id, index }),
        None => Err(ErrorCode::UnknownTopicOrPartition),
    }
}

fn respond(
    mut topics: Vec<AddPartitionsToTxnTopicResult>,
    codes: impl Iterator<Item = i16>,
    call: &Call,
) -> Step {
    let results = topics.iter_mut().flat_map(|topic| &mut topic.results_by_partition);
    results.zip(codes).for_each(|(result, code)| result.partition_error_code = code);
    call.reply(&AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(topics))
}
