//! CreatePartitions: adds partitions to topics.

use kafka_protocol::messages::create_partitions_request::CreatePartitionsAssignment;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use penstock_controller::{NewPartitions, Request};
use penstock_core::protocol::INTERNAL_TOPICS;

use super::mutation_quota::MutationQuota;
use super::{ask_controller, each_outcome};
use crate::api::prelude::*;

impl Handler for CreatePartitionsRequest {
    const SHAPE: &'static [Field] =
        &[Each(&Struct(&[TEXT, INT32, Each(&Struct(&[Each(&INT32)]))])), INT32, INT8];

    fn handle(self, call: &mut Call) -> Step {
        let nodes = |one: &CreatePartitionsAssignment| {
            one.broker_ids.iter().map(|id| NodeId(id.0)).collect()
        };
        let (mut topics, mut asked) = (Vec::new(), Vec::new());
        let quota = MutationQuota::of(call, self.validate_only);
        for topic in &self.topics {
            let held =
                call.ctx.view.image.topic_named(&topic.name).map_or(0, |it| it.partitions.len());
            let added = (topic.count.max(0) as usize).saturating_sub(held);
            let permitted = permit(&topic.name, call).and_then(|()| quota.admit(added));
            topics.extend(permitted.is_ok().then(|| NewPartitions {
                topic: topic.name.to_string(),
                total: topic.count,
                assignments: topic.assignments.as_ref().map(|all| all.iter().map(nodes).collect()),
            }));
            asked.push((text(&topic.name), permitted));
        }
        let request = Request::CreatePartitions { topics, validate_only: self.validate_only };
        ask_controller(request, self.timeout_ms, |call, reply| {
            let mut next = each_outcome(reply);
            let results = asked.into_iter().map(|(name, permitted)| {
                let (code, cause) =
                    error_fields(&permitted.and_then(|charge| charge.settle(next())));
                CreatePartitionsTopicResult::default()
                    .with_name(name.into())
                    .with_error_code(code)
                    .with_error_message(cause)
            });
            call.reply(&CreatePartitionsResponse::default().with_results(results.collect()))
        })
    }
}

fn permit(name: &str, call: &Call) -> Outcome {
    call.auth().require(Operation::Alter, (ResourceType::Topic, name))?;
    let cause =
        "an internal topic keeps its partition count, which says where each group's offsets are";
    if INTERNAL_TOPICS.contains(&name) {
        Err(ErrorCode::InvalidPartitions.because(cause))
    } else {
        Ok(())
    }
}
