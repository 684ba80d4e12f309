//! OffsetForLeaderEpoch: where an epoch ends, by which a consumer notices a truncation.

use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};
use penstock_core::LeaderEpoch;
use penstock_core::access::Operation;

use super::{Call, Handler, Step};
use crate::message::{Fact, Find, Found, Target};
use crate::shard::CLUSTER;
use penstock_protocol::shape::Field::{Each, Struct};
use penstock_protocol::shape::{Field, INT32, TEXT, since};
use penstock_protocol::text;

impl Handler for OffsetForLeaderEpochRequest {
    const SHAPE: &'static [Field] =
        &[since(3, &INT32), Each(&Struct(&[TEXT, Each(&Struct(&[INT32, INT32, INT32]))]))];

    fn handle(self, call: &mut Call) -> Step {
        let (mut finds, mut response) = (Vec::new(), OffsetForLeaderEpochResponse::default());
        let is_node = call.guard().may(Operation::ClusterAction, CLUSTER);
        for topic in self.topics {
            let mut result =
                OffsetForLeaderTopicResult::default().with_topic(text(&topic.topic).into());
            for asked in topic.partitions {
                let route = match is_node {
                    true => call.env.view.route(&topic.topic, asked.partition),
                    false => call.guard().route(Operation::Describe, &topic.topic, asked.partition),
                };
                let target = Target::EndOfEpoch(LeaderEpoch(asked.leader_epoch));
                let find = Find {
                    leader_epoch: LeaderEpoch(asked.current_leader_epoch),
                    target,
                    is_stable: false,
                };
                finds.push(route.map(|route| (route, find)));
                result.partitions.push(EpochEndOffset::default().with_partition(asked.partition));
            }
            response.topics.push(result);
        }
        let respond = move |call: &mut Call, found: Vec<Found>| {
            let results = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
            for (result, found) in results.zip(found) {
                match found {
                    Ok(Fact::At(end)) => {
                        (result.leader_epoch, result.end_offset) =
                            (end.leader_epoch.0, end.offset.0)
                    }
                    Ok(_) => {}
                    Err(code) => result.error_code = code.into(),
                }
            }
            call.reply(&response)
        };
        Step::Find(finds, Box::new(respond))
    }
}
