//! ElectLeaders: preferred or unclean elections, on demand.

use std::collections::BTreeMap;

use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use penstock_controller::{Election, NamedPartition, Request, Response};

use super::{ask_controller_if, unexpected_reply};
use crate::api::prelude::*;

pub(super) fn named_partition(topic: &str, index: i32) -> NamedPartition {
    NamedPartition { topic: penstock_protocol::bounded_name(topic).into(), index }
}

impl Handler for ElectLeadersRequest {
    const SHAPE: &'static [Field] = &[since(1, &INT8), Each(&Struct(&[TEXT, Each(&INT32)])), INT32];

    fn handle(self, call: &mut Call) -> Step {
        let partitions: Option<Vec<_>> = self.topic_partitions.map(|topics| {
            let named = topics
                .iter()
                .flat_map(|t| t.partitions.iter().map(|index| named_partition(&t.topic, *index)));
            named.collect()
        });
        let asked = partitions.clone().unwrap_or_default();
        let election = match self.election_type {
            0 => Election::Preferred,
            1 => Election::Unclean,
            other => {
                let error =
                    ErrorCode::InvalidRequest.because(format!("there is no election type {other}"));
                return respond(call, asked, Err(error));
            }
        };
        let request = Request::ElectLeaders { election, partitions };
        ask_controller_if(Operation::Alter, request, self.timeout_ms, call, |call, reply| {
            respond(call, asked, reply)
        })
    }
}

fn respond(call: &Call, asked: Vec<NamedPartition>, reply: Outcome<Response>) -> Step {
    let (code, outcomes) = match reply {
        Ok(Response::Elected(outcomes)) => (0, outcomes),
        other => {
            let error = other.err().unwrap_or_else(unexpected_reply);
            (error.code.into(), asked.into_iter().map(|one| (one, Err(error.clone()))).collect())
        }
    };
    call.reply_with(outcomes.len(), move |snapshot| {
        let mut topics = BTreeMap::<_, Vec<_>>::new();
        for (NamedPartition { topic, index }, outcome) in outcomes {
            let (code, cause) = error_fields(&outcome);
            let result = PartitionResult::default().with_partition_id(index);
            let result = result.with_error_code(code).with_error_message(cause);
            topics.entry(topic).or_default().push(result);
        }
        let topics = topics.into_iter().map(|(name, results)| {
            ReplicaElectionResult::default()
                .with_topic(text(&name).into())
                .with_partition_result(results)
        });
        let response =
            ElectLeadersResponse::default().with_replica_election_results(topics.collect());
        response.with_error_code(if snapshot.version > 0 { code } else { 0 })
    })
}
