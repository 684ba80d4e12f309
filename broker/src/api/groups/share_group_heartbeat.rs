//! ShareGroupHeartbeat: how a share group's member joins, learns its partitions and leaves.

use kafka_protocol::messages::share_group_heartbeat_response::{Assignment, TopicPartitions};
use penstock_coordinator::{ClientInfo, Request, Response, share};

use super::{ask_group, client, owned, subscription, visible_topics};
use crate::api::prelude::*;

impl Handler for ShareGroupHeartbeatRequest {
    const SHAPE: &'static [Field] = &[TEXT, TEXT, INT32, TEXT, Each(&TEXT)];

    fn handle(self, call: &mut Call) -> Step {
        let request =
            subscription(&self.group_id, &self.subscribed_topic_names, call).map(|topics| {
                let ClientInfo { id: client_id, host: client_host } = client(call);
                let (member, epoch, rack) =
                    (self.member_id.to_string(), self.member_epoch, owned(&self.rack_id));
                let heartbeat =
                    share::Heartbeat { member, epoch, client_id, client_host, rack, topics };
                Request::Share(share::Request::Heartbeat(Box::new(heartbeat)))
            });
        ask_group(&self.group_id, request, call, |call, reply| {
            let (code, cause) = error_fields(&reply);
            let response = ShareGroupHeartbeatResponse::default()
                .with_error_code(code)
                .with_error_message(cause);
            let Ok(Response::ConsumerGroupHeartbeat { member, epoch, interval_ms, assignment }) =
                reply
            else {
                return call.reply(&response);
            };
            call.reply_with(assignment.as_ref().map_or(0, |it| it.len() / 8), move |snapshot| {
                let assignment = assignment.map(|partitions| {
                    let topics = visible_topics(&partitions, snapshot).map(|(id, indexes)| {
                        TopicPartitions::default()
                            .with_topic_id(id.0.into())
                            .with_partitions(indexes)
                    });
                    Assignment::default().with_topic_partitions(topics.collect())
                });
                let response =
                    response.with_member_id(Some(member.into())).with_member_epoch(epoch);
                response.with_heartbeat_interval_ms(interval_ms as i32).with_assignment(assignment)
            })
        })
    }
}
