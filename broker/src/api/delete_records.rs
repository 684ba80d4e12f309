//! DeleteRecords: raises log start offsets, and responds once the in-sync replicas have stored
//! them.

use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use penstock_core::Offset;

use crate::api::gather::ask_partitions;
use crate::api::prelude::*;
use crate::message::{PartitionRequest, QueryOutcome, QueryResult};

impl Handler for DeleteRecordsRequest {
    const SHAPE: &'static [Field] =
        &[Each(&Struct(&[TEXT, Each(&Struct(&[INT32, INT64]))])), INT32];

    fn handle(self, call: &mut Call) -> Step {
        let deadline_ms = call.ctx.now.steady_ms + self.timeout_ms.max(0) as u64;
        let (mut requests, mut response) = (Vec::new(), DeleteRecordsResponse::default());
        for topic in self.topics {
            let mut result =
                DeleteRecordsTopicResult::default().with_name(text(&topic.name).into());
            for asked in topic.partitions {
                let offset = (asked.offset != -1).then_some(Offset(asked.offset));
                let request = PartitionRequest::DeleteRecords { offset, deadline_ms };
                let index = asked.partition_index;
                let route = call.auth().route(Operation::Delete, &topic.name, index);
                requests.push(route.map(|route| (route, request)));
                let partition = DeleteRecordsPartitionResult::default();
                result.partitions.push(partition.with_partition_index(index));
            }
            response.topics.push(result);
        }
        let respond = move |call: &mut Call, found: Vec<QueryOutcome>| {
            let results = response.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
            for (result, found) in results.zip(found) {
                result.low_watermark =
                    if let Ok(QueryResult::Offset(start)) = found { start.offset.0 } else { -1 };
                result.error_code = found.err().map_or(0, i16::from);
            }
            call.reply(&response)
        };
        ask_partitions(requests, respond)
    }
}
