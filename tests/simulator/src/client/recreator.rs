//! A client that keeps deleting its topic and creating it again, and in between writes and reads it
//! by id. No topic may show a record of an earlier one, or lack an acknowledged record of its own.

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreateTopicsRequest, DeleteTopicsRequest, FetchRequest, ProduceRequest,
};
use kafka_protocol::protocol::StrBytes;
use penstock_core::batch::{BatchBuilder, Records};
use penstock_core::{Codec, Millis, Offset, TopicId};

use super::connection::Reply;
use super::{NetworkClient, Role, next_batch};
use crate::check::{CheckResult, Checker};
use crate::environment::Environment;
use crate::plan::SCRATCH_TOPIC;

const TIMEOUT_MS: i32 = 300;

#[derive(Default)]
pub struct Recreator {
    /// The topic that the last request was for.
    topic: Option<TopicId>,
    /// The offset and the checksum of each batch that this topic has acknowledged.
    acknowledged: Vec<(Offset, u32)>,
    last_crc: u32,
    next_at: Millis,
}

impl Recreator {
    fn check_fetched(&self, reply: Reply, env: &mut Environment) -> CheckResult {
        let part = reply.decode::<FetchRequest>().responses.remove(0).partitions.remove(0);
        let (mut records, mut found) = (part.records.unwrap_or_default(), Vec::new());
        while let Some(batch) = next_batch(&mut records)? {
            let key = Records::new(&batch.records).flatten().find_map(|record| record.key);
            if key != self.topic.as_ref().map(|id| &id.0.0[..]) {
                return Checker::Durability
                    .fails("a topic has a record of a deleted topic of its name");
            }
            found.push((batch.header.base_offset(), batch.header.crc()));
        }
        env.totals.add("batches read from a recreated topic", found.len() as u64);
        // A leader may return less than it has, and a replaced one may have less.
        let end = found.last().map_or(Offset(0), |last| last.0);
        match self
            .acknowledged
            .iter()
            .find(|batch| batch.0 <= end && !found.is_empty() && !found.contains(batch))
        {
            Some((offset, _)) => env.checks.if_durable(
                Checker::Durability.fails(format!("offset {offset} of a recreated topic is gone")),
            ),
            None => Ok(()),
        }
    }
}

impl Role for Recreator {
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis {
        if !network.connection.is_idle() || env.faults_are_over() {
            return Millis::MAX;
        }
        if env.clock.now < self.next_at {
            return self.next_at;
        }
        let (connection, any) = (&mut network.connection, env.any_broker());
        let name = StrBytes::from_static_str(SCRATCH_TOPIC).into();
        let Some(topic) = env.checks.newest.topic_named(SCRATCH_TOPIC).cloned() else {
            let topic = CreatableTopic::default()
                .with_name(name)
                .with_num_partitions(1)
                .with_replication_factor(env.plan.replication_factor as i16)
                .with_configs(env.plan.tiering().map(super::admin::setting).collect());
            let request = CreateTopicsRequest::default().with_timeout_ms(TIMEOUT_MS);
            connection.send(any, &request.with_topics(vec![topic]), 7, env);
            return Millis::MAX;
        };
        if self.topic.replace(topic.id) != Some(topic.id) {
            self.acknowledged.clear();
            env.totals.add("topics recreated", 1);
        }
        let leader =
            topic.partition(0).and_then(|state| state.leader).map_or(any, |id| id.0 as usize);
        let id = topic.id.0.into();
        match env.rng.u8(..16) {
            0..2 => {
                let request = DeleteTopicsRequest::default().with_timeout_ms(TIMEOUT_MS);
                connection.send(
                    any,
                    &request.with_topics(vec![DeleteTopicState::default().with_topic_id(id)]),
                    6,
                    env,
                );
            }
            2 => {
                let topic = CreatePartitionsTopic::default()
                    .with_name(name)
                    .with_count(2)
                    .with_assignments(None);
                let request = CreatePartitionsRequest::default().with_timeout_ms(TIMEOUT_MS);
                connection.send(any, &request.with_topics(vec![topic]), 3, env);
            }
            3..8 => {
                let partition = FetchPartition::default().with_partition_max_bytes(1 << 20);
                let topic =
                    FetchTopic::default().with_topic_id(id).with_partitions(vec![partition]);
                connection.send(leader, &FetchRequest::default().with_topics(vec![topic]), 16, env);
            }
            _ => {
                let value = env.rng.u64(..).to_be_bytes();
                let batch = BatchBuilder::default()
                    .record(env.wall_ms(), Some(&topic.id.0.0), Some(&value))
                    .build(Codec::None);
                self.last_crc = batch.header.crc();
                let data =
                    PartitionProduceData::default().with_records(Some(batch.to_vec().into()));
                let topic =
                    TopicProduceData::default().with_topic_id(id).with_partition_data(vec![data]);
                let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(TIMEOUT_MS);
                connection.send(leader, &request.with_topic_data(vec![topic]), 13, env);
            }
        }
        Millis::MAX
    }

    fn handle_reply(
        &mut self,
        reply: Reply,
        _: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult {
        self.next_at = env.clock.now + env.rng.u64(..120);
        if reply.is::<FetchRequest>() {
            return self.check_fetched(reply, env);
        }
        if reply.is::<ProduceRequest>() {
            let answer = &reply.decode::<ProduceRequest>().responses[0].partition_responses[0];
            self.acknowledged.extend(
                (answer.error_code == 0).then_some((Offset(answer.base_offset), self.last_crc)),
            );
        }
        Ok(())
    }

    fn unfinished(&self, _: Option<&[Offset]>) -> Option<String> {
        None
    }
}
