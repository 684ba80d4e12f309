//! A producer's transactions. As in the Java producer, no record is written from the flush before a
//! commit until that commit is acknowledged. In Kafka's first protocol a partition is added before
//! its first batch is sent. In transactions v2 that batch adds it, and each commit bumps the epoch.

use anyhow::Result;
use kafka_protocol::ResponseError::OperationNotAttempted;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::{AddPartitionsToTxnRequest, EndTxnRequest};
use penstock_core::ProducerId;

use super::Nanos;
use super::accumulator::Accumulator;
use super::batch::ProducerIdentity;
use super::coordinator::Coordinator;
use super::worker::StepContext;

/// The last version of Produce before transactions v2.
const LAST_PRODUCE_BEFORE_V2: i16 = 11;
/// The version of EndTxn that belongs to transactions v2.
const END_TXN_OF_V2: i16 = 5;

pub(super) struct Transactions {
    pub coordinator: Coordinator,
    identity: ProducerIdentity,
    is_v2: bool,
    interval: Nanos,
    /// When the open transaction got its first record.
    began: Option<Nanos>,
    /// Whether the open transaction takes no more records.
    is_ending: bool,
    /// For each partition, whether the open transaction includes it.
    is_added: Vec<bool>,
    /// The partitions of the AddPartitionsToTxn request that is under way.
    adding: Vec<usize>,
}

impl Transactions {
    pub fn new(
        coordinator: Coordinator,
        identity: ProducerIdentity,
        is_v2: bool,
        interval: Nanos,
        partitions: usize,
    ) -> Self {
        let (is_added, adding) = (vec![false; partitions], Vec::new());
        Self {
            coordinator,
            identity,
            is_v2,
            interval,
            began: None,
            is_ending: false,
            is_added,
            adding,
        }
    }

    pub fn is_open(&self) -> bool {
        self.began.is_some()
    }

    pub fn takes_records(&self) -> bool {
        !self.is_ending
    }

    pub fn includes(&self, partition: usize) -> bool {
        self.is_v2 || self.is_added[partition]
    }

    pub fn newest_produce_version(&self) -> i16 {
        if self.is_v2 { i16::MAX } else { LAST_PRODUCE_BEFORE_V2 }
    }

    pub fn step(
        &mut self,
        topic: usize,
        accumulator: &mut Accumulator,
        context: &mut StepContext,
    ) -> Result<()> {
        self.coordinator.idle(context);
        if accumulator.buffered > 0 {
            self.began.get_or_insert(context.now);
        }
        let Some(end) = self.began.map(|began| began + self.interval) else { return Ok(()) };
        if context.now < end && !accumulator.is_exhausted {
            context.wake_by(end);
        } else if !std::mem::replace(&mut self.is_ending, true) {
            accumulator.seal_all(context.compressor);
        }
        if self.adding.is_empty() && !self.is_v2 {
            self.adding.extend(accumulator.listed.iter().filter(|at| !self.is_added[**at]));
        }
        if !self.adding.is_empty() {
            self.add_partitions(topic, context)?;
        } else if self.is_ending && accumulator.buffered == 0 {
            self.commit(accumulator, context)?;
        }
        Ok(())
    }

    fn add_partitions(&mut self, topic: usize, context: &mut StepContext) -> Result<()> {
        let (id, shared) = (self.coordinator.key.clone(), context.shared);
        let request = || {
            let topic = AddPartitionsToTxnTopic::default()
                .with_name(penstock_protocol::text(&shared.topics[topic]).into())
                .with_partitions(self.adding.iter().map(|at| *at as i32).collect());
            AddPartitionsToTxnRequest::default()
                .with_v3_and_below_transactional_id(id.into())
                .with_v3_and_below_producer_id(self.identity.id.0.into())
                .with_v3_and_below_producer_epoch(self.identity.epoch)
                .with_v3_and_below_topics(vec![topic])
        };
        let Some(response) = self.coordinator.call(context, request)? else { return Ok(()) };
        let topics = response.results_by_topic_v3_and_below.iter();
        let results = topics.flat_map(|topic| &topic.results_by_partition);
        let mut codes = results.map(|result| result.partition_error_code);
        let code = codes.find(|code| ![0, OperationNotAttempted.code()].contains(code));
        let is_added = self.coordinator.accepts(code.unwrap_or(0), context)?;
        // After an error, the next attempt also takes the partitions that have got records since.
        self.adding.drain(..).for_each(|at| self.is_added[at] = is_added);
        Ok(())
    }

    fn commit(&mut self, accumulator: &mut Accumulator, context: &mut StepContext) -> Result<()> {
        let id = self.coordinator.key.clone();
        let request = || {
            EndTxnRequest::default()
                .with_transactional_id(id.into())
                .with_producer_id(self.identity.id.0.into())
                .with_producer_epoch(self.identity.epoch)
                .with_committed(true)
        };
        let version = self.is_v2.then_some(END_TXN_OF_V2);
        if let Some(response) = self.coordinator.call_in(version, context, request)?
            && self.coordinator.accepts(response.error_code, context)?
        {
            (self.began, self.is_ending) = (None, false);
            self.is_added.fill(false);
            if response.producer_id.0 >= 0 {
                self.identity.id = ProducerId(response.producer_id.0);
                self.identity.epoch = response.producer_epoch;
                accumulator.queues.iter_mut().for_each(|queue| queue.begin_epoch(self.identity));
            }
            context.meter.transactions += 1;
        }
        Ok(())
    }
}
