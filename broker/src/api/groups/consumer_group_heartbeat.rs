//! ConsumerGroupHeartbeat: the one request of the consumer protocol (KIP-848).

use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use penstock_coordinator::{ConsumerGroupHeartbeat, Partitions, Request, Response, User};
use penstock_core::{PartitionId, TopicId};

use super::{ask_group, client, identity, owned, subscription, visible_topics};
use crate::api::prelude::*;

impl Handler for ConsumerGroupHeartbeatRequest {
    const SHAPE: &'static [Field] = &[
        TEXT,
        TEXT,
        INT32,
        TEXT,
        TEXT,
        INT32,
        Each(&TEXT),
        since(1, &TEXT),
        TEXT,
        Each(&Struct(&[UUID, Each(&INT32)])),
    ];

    fn handle(self, call: &mut Call) -> Step {
        let (permitted, topics) =
            match subscription(&self.group_id, &self.subscribed_topic_names, call) {
                Ok(topics) => (Ok(()), topics),
                Err(refusal) => (Err(refusal), None),
            };
        let held = self.topic_partitions.map(|topics| {
            let ids = topics.iter().flat_map(|one| {
                one.partitions
                    .iter()
                    .map(|&index| PartitionId { topic: TopicId(one.topic_id.into()), index })
            });
            ids.collect()
        });
        let beat = ConsumerGroupHeartbeat {
            identity: identity(&self.member_id, &self.instance_id, self.member_epoch),
            client: client(call),
            user: call.ctx.node.config.security.authorizer.is_some().then(|| User {
                principal: call.client.principal.to_string(),
                address: call.client.address,
            }),
            rack: owned(&self.rack_id),
            rebalance_timeout_ms: self.rebalance_timeout_ms.try_into().ok(),
            topics,
            regex: owned(&self.subscribed_topic_regex),
            assignor: owned(&self.server_assignor),
            owned: held,
        };
        let request = match self.member_id.is_empty() && call.header.version >= 1 {
            true => Err(ErrorCode::InvalidRequest.because("from v1, a member makes up its own id")),
            false => Ok(Request::ConsumerHeartbeat(Box::new(beat))),
        };
        ask_group(&self.group_id, permitted.and(request), call, |call, reply| {
            let (code, cause) = error_fields(&reply);
            let response = ConsumerGroupHeartbeatResponse::default()
                .with_error_code(code)
                .with_error_message(cause);
            let Ok(Response::ConsumerGroupHeartbeat { member, epoch, interval_ms, assignment }) =
                reply
            else {
                return call.reply(&response);
            };
            // An assigned partition is only an index, so several count as one item.
            call.reply_with(assignment.as_ref().map_or(0, |it| it.len() / 8), move |snapshot| {
                response
                    .with_member_id(Some(member.into()))
                    .with_member_epoch(epoch)
                    .with_heartbeat_interval_ms(interval_ms as i32)
                    .with_assignment(assignment.as_ref().map(|it| listed(it, snapshot)))
            })
        })
    }
}

fn listed(partitions: &Partitions, snapshot: &Snapshot) -> Assignment {
    let topics = visible_topics(partitions, snapshot).map(|(id, indexes)| {
        TopicPartitions::default().with_topic_id(id.0.into()).with_partitions(indexes)
    });
    Assignment::default().with_topic_partitions(topics.collect())
}
