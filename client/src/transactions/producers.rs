//! What leaders say is open in their partitions.

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::messages::DescribeProducersRequest;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::describe_producers_response::ProducerState;
use penstock_core::protocol::OPEN_SINCE_TAG;
use penstock_core::{NodeId, Offset, ProducerId};

use super::{Hold, Standing};
use crate::client::by_topic;
use crate::error::check;
use crate::{Client, Error, Position, Result, TopicPartition};

/// An answer names every producer of a partition, transactional or not.
const PARTITIONS_PER_REQUEST: usize = 500;

impl Client {
    /// Not yet attributed to any id. Topics that are deleted meanwhile are left out.
    pub(super) fn open_in(&mut self, partitions: &[TopicPartition]) -> Result<Vec<Hold>> {
        let mut holds = Vec::new();
        for mut share in partitions.chunks(PARTITIONS_PER_REQUEST).map(<[_]>::to_vec) {
            holds.extend(loop {
                match self.measure(&share) {
                    Err(Error::NoSuchTopic(name)) => share.retain(|id| id.topic != name),
                    outcome => break outcome?,
                }
            });
        }
        Ok(holds)
    }

    fn measure(&mut self, partitions: &[TopicPartition]) -> Result<Vec<Hold>> {
        let mut open = self.ask_leaders(partitions, Self::open_at)?;
        open.retain(|_, holds| !holds.is_empty());
        let held: Vec<_> = open.keys().cloned().collect();
        // In this order, so that none is past its end.
        let stable = self.stable_ends(&held)?;
        let ends = self.list_offsets(&held, Position::Latest)?;
        for (id, holds) in &mut open {
            holds[0].held_back = Some((ends[id] - stable[id]).max(0) as u64);
        }
        Ok(open.into_values().flatten().collect())
    }

    /// Asks once. Each partition's are in order of offset.
    pub(super) fn open_at(
        &mut self,
        leader: NodeId,
        led: &[&TopicPartition],
    ) -> Result<BTreeMap<TopicPartition, Result<Vec<Hold>>>> {
        let topics = by_topic(
            led.iter().copied(),
            |id| id.index,
            |name, all| TopicRequest::default().with_name(name).with_partition_indexes(all),
        );
        let request = DescribeProducersRequest::default()
            .with_topics(topics)
            .with_unknown_tagged_field(OPEN_SINCE_TAG, Bytes::new());
        let mut answers = BTreeMap::new();
        for topic in self.call(leader, &request)?.topics {
            for one in topic.partitions {
                let id = TopicPartition::new(&topic.name, one.partition_index);
                let mut holds: Vec<_> =
                    one.active_producers.iter().filter_map(|state| read(&id, state)).collect();
                holds.sort_by_key(|hold| hold.start);
                let subject = format_args!("cannot list the producers of {id}");
                let outcome = check(one.error_code, one.error_message.as_ref(), subject);
                answers.insert(id, outcome.map(|()| holds));
            }
        }
        Ok(answers)
    }
}

fn read(id: &TopicPartition, state: &ProducerState) -> Option<Hold> {
    let since = state.unknown_tagged_fields.get(&OPEN_SINCE_TAG);
    (state.current_txn_start_offset >= 0).then(|| Hold {
        partition: id.clone(),
        producer: ProducerId(state.producer_id.0),
        epoch: state.producer_epoch as i16,
        start: Offset(state.current_txn_start_offset),
        held_back: None,
        id: None,
        standing: Standing::Ongoing,
        since_ms: since.and_then(|bytes| Some(i64::from_be_bytes(bytes[..].try_into().ok()?))),
        last_ms: Some(state.last_timestamp).filter(|ms| *ms >= 0),
        coordinator_epoch: state.coordinator_epoch,
    })
}
