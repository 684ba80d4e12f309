//! DescribeProducers: what a partition's replica here knows of each producer.

use std::collections::BTreeSet;

use bytes::Bytes;
use kafka_protocol::messages::describe_producers_response::{
    self, PartitionResponse, TopicResponse,
};
use penstock_core::protocol::OPEN_SINCE_TAG;
use penstock_protocol::bounded_name;

use crate::api::gather::ask_partitions;
use crate::api::prelude::*;
use crate::message::{PartitionRequest, ProducerState, QueryOutcome, QueryResult};

impl Handler for DescribeProducersRequest {
    const SHAPE: &'static [Field] = &[Each(&Struct(&[TEXT, Each(&INT32)]))];

    fn handle(self, call: &mut Call) -> Step {
        let wants_since = self.unknown_tagged_fields.contains_key(&OPEN_SINCE_TAG);
        let asked = self.topics.iter().flat_map(|topic| {
            topic.partition_indexes.iter().map(|index| (bounded_name(&topic.name), *index))
        });
        // Each partition is asked once, since its response may be long.
        let request = |(name, index)| {
            let route = call.auth().route(Operation::Read, name, index);
            ((text(name), index), route.map(|route| (route, PartitionRequest::DescribeProducers)))
        };
        let (names, requests): (Vec<_>, _) =
            BTreeSet::from_iter(asked).into_iter().map(request).unzip();
        let build = move |found: Vec<QueryOutcome>| {
            let mut topics = Vec::<TopicResponse>::new();
            for ((name, index), found) in names.into_iter().zip(found) {
                if topics.last().is_none_or(|last| last.name.0 != name) {
                    topics.push(TopicResponse::default().with_name(name.into()));
                }
                let partition = PartitionResponse::default().with_partition_index(index);
                topics.last_mut().expect("it has one").partitions.push(match found {
                    Ok(QueryResult::Producers(all)) => partition.with_active_producers(
                        all.iter().map(|one| producer(one, wants_since)).collect(),
                    ),
                    other => partition.with_error_code(other.err().map_or(0, i16::from)),
                });
            }
            DescribeProducersResponse::default().with_topics(topics)
        };
        ask_partitions(requests, |call, found| {
            let items = found.iter().map(|one| match one {
                Ok(QueryResult::Producers(all)) => 1 + all.len(),
                _ => 1,
            });
            call.reply_with(items.sum(), |_| build(found))
        })
    }
}

fn producer(
    state: &ProducerState,
    wants_since: bool,
) -> describe_producers_response::ProducerState {
    let open = state.open.filter(|_| wants_since);
    let since = open.map(|open| Bytes::copy_from_slice(&open.since_ms.to_be_bytes()));
    describe_producers_response::ProducerState::default()
        .with_producer_id(state.id.producer.0.into())
        .with_producer_epoch(state.id.epoch.into())
        .with_last_sequence(state.last_sequence)
        .with_last_timestamp(state.last_ms)
        .with_coordinator_epoch(state.coordinator_epoch)
        .with_current_txn_start_offset(state.open.map_or(-1, |open| open.first.0))
        .with_unknown_tagged_fields(
            since.map(|since| (OPEN_SINCE_TAG, since)).into_iter().collect(),
        )
}
