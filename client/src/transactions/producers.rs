//! DescribeProducers: the transactions that leaders report as open in their partitions.

use std::collections::BTreeMap;

use bytes::Bytes;
use kafka_protocol::messages::DescribeProducersRequest;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::describe_producers_response::ProducerState;
use penstock_core::protocol::OPEN_SINCE_TAG;
use penstock_core::{NodeId, Offset, ProducerId};

use super::{OpenStatus, OpenTransaction};
use crate::{Client, Error, Position, Result, TopicPartition, by_topic, check};

/// Requests are kept small, since a response lists every producer of each partition, transactional
/// or not.
const PARTITIONS_PER_REQUEST: usize = 500;

impl Client {
    /// The open transactions in these partitions, not yet matched with transactional ids. Topics
    /// that are deleted meanwhile are left out.
    pub(crate) fn open_in(
        &mut self,
        partitions: &[TopicPartition],
    ) -> Result<Vec<OpenTransaction>> {
        let mut open_txns = Vec::new();
        for mut share in partitions.chunks(PARTITIONS_PER_REQUEST).map(<[_]>::to_vec) {
            open_txns.extend(loop {
                match self.measure(&share) {
                    Err(Error::NoSuchTopic(name)) => share.retain(|id| id.topic != name),
                    outcome => break outcome?,
                }
            });
        }
        Ok(open_txns)
    }

    fn measure(&mut self, partitions: &[TopicPartition]) -> Result<Vec<OpenTransaction>> {
        let mut open = self.call_leaders(partitions, Self::open_at)?;
        open.retain(|_, open_txns| !open_txns.is_empty());
        let held: Vec<_> = open.keys().cloned().collect();
        // The last stable offsets are read first, so that none is past its high watermark.
        let stable = self.stable_ends(&held)?;
        let ends = self.list_offsets(&held, Position::Latest)?;
        for (id, open_txns) in &mut open {
            open_txns[0].held_back = Some((ends[id] - stable[id]).max(0) as u64);
        }
        Ok(open.into_values().flatten().collect())
    }

    /// Asks one leader for its open transactions, without retries. Each partition's list is in
    /// order of offset.
    pub(super) fn open_at(
        &mut self,
        leader: NodeId,
        led: &[&TopicPartition],
    ) -> Result<BTreeMap<TopicPartition, Result<Vec<OpenTransaction>>>> {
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
                let mut open_txns: Vec<_> =
                    one.active_producers.iter().filter_map(|state| read(&id, state)).collect();
                open_txns.sort_by_key(|open_txn| open_txn.start);
                let subject = format_args!("cannot list the producers of {id}");
                let outcome = check(one.error_code, one.error_message.as_ref(), subject);
                answers.insert(id, outcome.map(|()| open_txns));
            }
        }
        Ok(answers)
    }
}

fn read(id: &TopicPartition, state: &ProducerState) -> Option<OpenTransaction> {
    let since = state.unknown_tagged_fields.get(&OPEN_SINCE_TAG);
    (state.current_txn_start_offset >= 0).then(|| OpenTransaction {
        partition: id.clone(),
        producer: ProducerId(state.producer_id.0),
        epoch: state.producer_epoch as i16,
        start: Offset(state.current_txn_start_offset),
        held_back: None,
        id: None,
        status: OpenStatus::Ongoing,
        since_ms: since.and_then(|bytes| Some(i64::from_be_bytes(bytes[..].try_into().ok()?))),
        last_ms: Some(state.last_timestamp).filter(|ms| *ms >= 0),
        coordinator_epoch: state.coordinator_epoch,
    })
}
