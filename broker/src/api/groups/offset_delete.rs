//! OffsetDelete: forgets a group's offsets of topics that it does not read.

use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};
use penstock_coordinator::Request;

use super::{ask_group, code, codes, named};
use crate::api::{Call, Handler, Step};
use crate::wire::shape::Field::{Each, Struct};
use crate::wire::shape::{Field, INT32, TEXT};
use crate::wire::text;

impl Handler for OffsetDeleteRequest {
    const SHAPE: &'static [Field] = &[TEXT, Each(&Struct(&[TEXT, Each(&Struct(&[INT32]))]))];

    fn handle(self, call: &mut Call) -> Step {
        let asked = self.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|one| named(&topic.name, one.partition_index))
        });
        let request = Request::DeleteOffsets(asked.collect());
        let topics = self.topics.iter().map(|topic| {
            let partitions = topic.partitions.iter().map(|one| {
                OffsetDeleteResponsePartition::default().with_partition_index(one.partition_index)
            });
            OffsetDeleteResponseTopic::default()
                .with_name(text(&topic.name).into())
                .with_partitions(partitions.collect())
        });
        let mut topics: Vec<_> = topics.collect();
        ask_group(&self.group_id, Ok(request), call, move |call, reply| {
            let response = OffsetDeleteResponse::default().with_error_code(code(&reply));
            if reply.is_err() {
                return call.reply(&response);
            }
            let results = topics.iter_mut().flat_map(|topic| &mut topic.partitions);
            results.zip(codes(reply)).for_each(|(result, code)| result.error_code = code);
            call.reply(&response.with_topics(topics))
        })
    }
}
