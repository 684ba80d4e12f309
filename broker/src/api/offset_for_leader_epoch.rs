//! OffsetForLeaderEpoch: where an epoch ends, by which a consumer notices a truncation.

use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use penstock_core::LeaderEpoch;

use crate::api::gather::ask_partitions;
use crate::api::prelude::*;
use crate::message::{OffsetQuery, OffsetSpec, PartitionRequest, QueryOutcome, QueryResult};

impl Handler for OffsetForLeaderEpochRequest {
    const SHAPE: &'static [Field] =
        &[since(3, &INT32), Each(&Struct(&[TEXT, Each(&Struct(&[INT32, INT32, INT32]))]))];

    fn handle(self, call: &mut Call) -> Step {
        let (mut requests, mut response) = (Vec::new(), OffsetForLeaderEpochResponse::default());
        let is_node = call.auth().may(Operation::ClusterAction, CLUSTER);
        for topic in self.topics {
            let mut result =
                OffsetForLeaderTopicResult::default().with_topic(text(&topic.topic).into());
            for asked in topic.partitions {
                let route = match is_node {
                    true => call.ctx.view.route(&topic.topic, asked.partition),
                    false => call.auth().route(Operation::Describe, &topic.topic, asked.partition),
                };
                let spec = OffsetSpec::EndOfEpoch(LeaderEpoch(asked.leader_epoch));
                let query = OffsetQuery::uncommitted(LeaderEpoch(asked.current_leader_epoch), spec);
                requests.push(route.map(|route| (route, PartitionRequest::Offset(query))));
                result.partitions.push(EpochEndOffset::default().with_partition(asked.partition));
            }
            response.topics.push(result);
        }
        let respond = move |call: &mut Call, found: Vec<QueryOutcome>| {
            let results = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
            for (result, found) in results.zip(found) {
                match found {
                    Ok(QueryResult::Offset(end)) => {
                        (result.leader_epoch, result.end_offset) =
                            (end.leader_epoch.0, end.offset.0)
                    }
                    Ok(_) => {}
                    Err(code) => result.error_code = code.into(),
                }
            }
            call.reply(&response)
        };
        ask_partitions(requests, respond)
    }
}
