//! AlterShareGroupOffsets: sets the start offsets of a share group that has no members.

use kafka_protocol::messages::alter_share_group_offsets_response::{
    AlterShareGroupOffsetsResponsePartition as Partition,
    AlterShareGroupOffsetsResponseTopic as Topic,
};
use penstock_coordinator::{Request, share};
use penstock_core::{Offset, PartitionId};

use super::{ask_group, fill_in, readable_topic};
use crate::api::prelude::*;

impl Handler for AlterShareGroupOffsetsRequest {
    const SHAPE: &'static [Field] = &[TEXT, Each(&Struct(&[TEXT, Each(&Struct(&[INT32, INT64]))]))];

    fn handle(self, call: &mut Call) -> Step {
        let (mut offsets, mut topics) = (Vec::new(), Vec::new());
        for asked in &self.topics {
            let found = readable_topic(&asked.topic_name, call);
            let (code, cause) = error_fields(&found);
            let blank = Partition::default().with_error_code(code).with_error_message(cause);
            let mut result = Topic::default().with_topic_name(text(&asked.topic_name).into());
            for one in &asked.partitions {
                result.partitions.push(blank.clone().with_partition_index(one.partition_index));
                let id = |&topic| PartitionId { topic, index: one.partition_index };
                offsets.extend(found.iter().map(|topic| (id(topic), Offset(one.start_offset))));
            }
            topics.push(result.with_topic_id(found.unwrap_or_default().0.into()));
        }
        let request = Request::Share(share::Request::AlterOffsets(offsets));
        ask_group(&self.group_id, Ok(request), call, move |call, reply| {
            let (code, cause) = error_fields(&reply);
            let results = topics.iter_mut().flat_map(|topic| &mut topic.partitions);
            fill_in(results.map(|result| &mut result.error_code), reply);
            let response = AlterShareGroupOffsetsResponse::default().with_responses(if code == 0 {
                topics
            } else {
                Vec::new()
            });
            call.reply(&response.with_error_code(code).with_error_message(cause))
        })
    }
}
