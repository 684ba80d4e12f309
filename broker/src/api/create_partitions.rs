//! CreatePartitions: adds partitions to topics.

use kafka_protocol::messages::create_partitions_request::CreatePartitionsAssignment;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::{CreatePartitionsRequest, CreatePartitionsResponse};
use penstock_core::{ErrorCode, NodeId};
use penstock_replication::{MorePartitions, Request};

use super::metadata::INTERNAL_TOPICS;
use super::{Call, Handler, Step, ask_controller, each_verdict};
use crate::wire::shape::Field::{Each, Struct};
use crate::wire::shape::{Field, INT8, INT32, TEXT};
use crate::wire::{text, verdict};

impl Handler for CreatePartitionsRequest {
    const SHAPE: &'static [Field] =
        &[Each(&Struct(&[TEXT, INT32, Each(&Struct(&[Each(&INT32)]))])), INT32, INT8];

    fn handle(self, _: &mut Call) -> Step {
        let nodes = |one: &CreatePartitionsAssignment| {
            one.broker_ids.iter().map(|id| NodeId(id.0)).collect()
        };
        let topics = self
            .topics
            .iter()
            .filter(|topic| !INTERNAL_TOPICS.contains(&topic.name.as_str()))
            .map(|topic| MorePartitions {
                topic: topic.name.to_string(),
                total: topic.count,
                assignments: topic.assignments.as_ref().map(|all| all.iter().map(nodes).collect()),
            });
        let names: Vec<_> = self.topics.iter().map(|topic| text(&topic.name)).collect();
        let request = Request::CreatePartitions {
            topics: topics.collect(),
            validate_only: self.validate_only,
        };
        ask_controller(request, self.timeout_ms, |call, reply| {
            let mut next = each_verdict(reply);
            let results = names.into_iter().map(|name| {
                let (code, cause) = verdict(&match INTERNAL_TOPICS.contains(&&*name) {
   true => Err(ErrorCode::InvalidPartitions.because("an internal topic keeps its partition count, which says where each group's offsets are")),
   false => next(),
 });
                CreatePartitionsTopicResult::default()
                    .with_name(name.into())
                    .with_error_code(code)
                    .with_error_message(cause)
            });
            call.reply(&CreatePartitionsResponse::default().with_results(results.collect()))
        })
    }
}
