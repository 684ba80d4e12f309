//! DescribeQuorum: the controllers' Raft group, shown as Kafka's metadata partition.

use kafka_protocol::messages::describe_quorum_response::{
    Listener, Node, PartitionData, ReplicaState, TopicData,
};
use penstock_controller::{QuorumReplica, QuorumReport, Request, Response};
use penstock_core::protocol::METADATA_TOPIC;
use penstock_protocol::error_message;

use super::{ask_controller_if, unexpected_reply};
use crate::api::prelude::*;

impl Handler for DescribeQuorumRequest {
    const SHAPE: &'static [Field] = &[Each(&Struct(&[TEXT, Each(&Struct(&[INT32]))]))];

    fn handle(self, call: &mut Call) -> Step {
        let is_metadata = matches!(&self.topics[..], [topic] if *topic.topic_name == *METADATA_TOPIC
            && matches!(&topic.partitions[..], [partition] if partition.partition_index == 0));
        if !is_metadata {
            let unknown =
                PartitionData::default().with_error_code(ErrorCode::UnknownTopicOrPartition.into());
            let topics = self.topics.into_iter().map(|topic| {
                let indexes = topic.partitions.iter().map(|p| p.partition_index);
                let partitions = indexes.map(|index| unknown.clone().with_partition_index(index));
                TopicData::default()
                    .with_partitions(partitions.collect())
                    .with_topic_name(topic.topic_name)
            });
            return call.reply(&DescribeQuorumResponse::default().with_topics(topics.collect()));
        }
        ask_controller_if(Operation::Describe, Request::DescribeQuorum, 0, call, |call, reply| {
            match reply {
                Ok(Response::Quorum(report)) => call.reply(&describe(&report, call)),
                other => {
                    let error = other.err().unwrap_or_else(unexpected_reply);
                    let response =
                        DescribeQuorumResponse::default().with_error_code(error.code.into());
                    call.reply(&response.with_error_message(error_message(&error)))
                }
            }
        })
    }
}

fn describe(report: &QuorumReport, call: &Call) -> DescribeQuorumResponse {
    let states = |replicas: &[QuorumReplica]| {
        let states = replicas.iter().map(|replica| {
            let heard = call.ctx.now.wall_ms.saturating_sub_unsigned(replica.silent_ms).max(-1);
            ReplicaState::default()
                .with_replica_id(replica.node.0.into())
                .with_log_end_offset(replica.log_end as i64)
                .with_last_fetch_timestamp(heard)
                .with_last_caught_up_timestamp(if replica.log_end >= report.high_watermark {
                    heard
                } else {
                    -1
                })
        });
        states.collect()
    };
    let partition = PartitionData::default()
        .with_error_message(None)
        .with_leader_id(report.leader.0.into())
        .with_leader_epoch(report.term as i32)
        .with_high_watermark(report.high_watermark as i64)
        .with_current_voters(states(&report.voters))
        .with_observers(states(&report.observers));
    let nodes = report.voters.iter().filter(|_| call.header.version >= 2).filter_map(|voter| {
        let endpoint = voter.endpoint.as_ref()?;
        let listener =
            Listener::default().with_name(text("CONTROLLER")).with_host(text(&endpoint.host));
        Some(
            Node::default()
                .with_node_id(voter.node.0.into())
                .with_listeners(vec![listener.with_port(endpoint.port)]),
        )
    });
    let topic = TopicData::default().with_topic_name(text(METADATA_TOPIC).into());
    DescribeQuorumResponse::default()
        .with_error_message(None)
        .with_topics(vec![topic.with_partitions(vec![partition])])
        .with_nodes(nodes.collect())
}
