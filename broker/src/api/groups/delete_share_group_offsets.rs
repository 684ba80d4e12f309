//! DeleteShareGroupOffsets: forgets the state in some topics of a share group that has no members.

use kafka_protocol::messages::delete_share_group_offsets_response::DeleteShareGroupOffsetsResponseTopic as Topic;
use penstock_coordinator::{Request, share};

use super::{ask_group, fill_in, readable_topic};
use crate::api::prelude::*;

impl Handler for DeleteShareGroupOffsetsRequest {
    const SHAPE: &'static [Field] = &[TEXT, Each(&Struct(&[TEXT]))];

    fn handle(self, call: &mut Call) -> Step {
        let (mut ids, mut topics) = (Vec::new(), Vec::new());
        for asked in &self.topics {
            let found = readable_topic(&asked.topic_name, call);
            let (code, cause) = error_fields(&found);
            let result = Topic::default().with_error_code(code).with_error_message(cause);
            ids.extend(found.iter().copied());
            let result = result.with_topic_id(found.unwrap_or_default().0.into());
            topics.push(result.with_topic_name(text(&asked.topic_name).into()));
        }
        let request = Request::Share(share::Request::DeleteOffsets(ids));
        ask_group(&self.group_id, Ok(request), call, move |call, reply| {
            let (code, cause) = error_fields(&reply);
            fill_in(topics.iter_mut().map(|topic| &mut topic.error_code), reply);
            for topic in
                topics.iter_mut().filter(|it| it.error_code != 0 && it.error_message.is_none())
            {
                topic.error_message = Some(text("the group has no offset in the topic"));
            }
            topics.retain(|_| code == 0);
            let response = DeleteShareGroupOffsetsResponse::default().with_responses(topics);
            call.reply(&response.with_error_code(code).with_error_message(cause))
        })
    }
}
