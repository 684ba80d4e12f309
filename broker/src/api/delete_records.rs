//! DeleteRecords: moves partitions' starts, and answers once their in-sync replicas have stored them.

use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};
use penstock_core::access::Operation;
use penstock_core::{LeaderEpoch, Offset};

use super::{Call, Handler, Step};
use crate::message::{Fact, Find, Found, Target};
use penstock_protocol::shape::Field::{Each, Struct};
use penstock_protocol::shape::{Field, INT32, INT64, TEXT};
use penstock_protocol::text;

impl Handler for DeleteRecordsRequest {
    const SHAPE: &'static [Field] =
        &[Each(&Struct(&[TEXT, Each(&Struct(&[INT32, INT64]))])), INT32];

    fn handle(self, call: &mut Call) -> Step {
        let deadline_ms = call.env.now.steady_ms + self.timeout_ms.max(0) as u64;
        let (mut finds, mut response) = (Vec::new(), DeleteRecordsResponse::default());
        for topic in self.topics {
            let mut result =
                DeleteRecordsTopicResult::default().with_name(text(&topic.name).into());
            for asked in topic.partitions {
                let offset = (asked.offset != -1).then_some(Offset(asked.offset));
                let find = Find {
                    is_stable: false,
                    leader_epoch: LeaderEpoch::NONE,
                    target: Target::NewStart(offset, deadline_ms),
                };
                finds.push(
                    call.guard()
                        .route(Operation::Delete, &topic.name, asked.partition_index)
                        .map(|route| (route, find)),
                );
                result.partitions.push(
                    DeleteRecordsPartitionResult::default()
                        .with_partition_index(asked.partition_index),
                );
            }
            response.topics.push(result);
        }
        let respond = move |call: &mut Call, found: Vec<Found>| {
            let results = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
            for (result, found) in results.zip(found) {
                result.low_watermark =
                    if let Ok(Fact::At(start)) = found { start.offset.0 } else { -1 };
                result.error_code = found.err().map_or(0, i16::from);
            }
            call.reply(&response)
        };
        Step::Find(finds, Box::new(respond))
    }
}
