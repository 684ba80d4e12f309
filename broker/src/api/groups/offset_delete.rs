//! OffsetDelete: forgets a group's offsets of topics that it does not read.

use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use penstock_coordinator::Request;

use super::{ask_group, code, fill_in, named, topic_code};
use crate::api::prelude::*;

impl Handler for OffsetDeleteRequest {
    const SHAPE: &'static [Field] = &[TEXT, Each(&Struct(&[TEXT, Each(&Struct(&[INT32]))]))];

    fn handle(self, call: &mut Call) -> Step {
        let (mut asked, mut topics) = (Vec::new(), Vec::new());
        for topic in &self.topics {
            let code = topic_code(&topic.name, call);
            let indexes = topic.partitions.iter().map(|one| one.partition_index);
            asked.extend(
                indexes.clone().filter(|_| code == 0).map(|index| named(&topic.name, index)),
            );
            let blank = OffsetDeleteResponsePartition::default().with_error_code(code);
            let result = OffsetDeleteResponseTopic::default().with_name(text(&topic.name).into());
            topics.push(result.with_partitions(
                indexes.map(|index| blank.clone().with_partition_index(index)).collect(),
            ));
        }
        let request = Request::DeleteOffsets(asked);
        ask_group(&self.group_id, Ok(request), call, move |call, reply| {
            let response = OffsetDeleteResponse::default().with_error_code(code(&reply));
            if reply.is_err() {
                return call.reply(&response);
            }
            let results = topics.iter_mut().flat_map(|topic| &mut topic.partitions);
            fill_in(results.map(|result| &mut result.error_code), reply);
            call.reply(&response.with_topics(topics))
        })
    }
}
