//! One producer's batches for one partition, from the first record to the acknowledgement. Batches
//! are sent in order. After a failure, nothing is sent until every batch in flight has completed.

use std::collections::VecDeque;

use super::Nanos;
use super::batch::{OpenBatch, ProducerIdentity, SealedBatch};
use super::compressor::Compressor;
use crate::check::Written;

#[derive(Default)]
pub(super) struct PartitionQueue {
    pub open: Option<OpenBatch>,
    pub sealed: VecDeque<SealedBatch>,
    pub written: Written,
    pub identity: Option<ProducerIdentity>,
    /// Whether the partition is in its producer's list of partitions with something to send.
    pub is_listed: bool,
    in_flight: usize,
    /// The broker that the batches in flight were sent to.
    node: i32,
    pub held_until: Option<Nanos>,
    needs_new_epoch: bool,
}

impl PartitionQueue {
    pub fn new(identity: Option<ProducerIdentity>) -> Self {
        Self { identity, ..Self::default() }
    }

    pub fn has_unsent(&self) -> bool {
        self.open.is_some() || !self.sealed.is_empty()
    }

    pub fn seal(&mut self, compressor: &mut Compressor) {
        self.sealed.extend(self.open.take().map(|open| open.seal(compressor, self.identity)));
    }

    pub fn may_send_to(&self, node: i32, now: Nanos) -> bool {
        match self.held_until {
            Some(until) => self.in_flight == 0 && until <= now,
            None => self.in_flight == 0 || self.node == node,
        }
    }

    pub fn take_for(&mut self, node: i32) -> Option<SealedBatch> {
        let first_number = self.sealed.front()?.numbers.start;
        if std::mem::take(&mut self.needs_new_epoch)
            && let Some(identity) = &mut self.identity
        {
            (identity.epoch, identity.first_number) =
                (identity.epoch.saturating_add(1), first_number);
            self.sealed.iter_mut().for_each(|batch| batch.set_identity(*identity));
        }
        (self.in_flight, self.node, self.held_until) = (self.in_flight + 1, node, None);
        self.sealed.pop_front()
    }

    /// Has the next record start a new epoch at sequence 0. Every earlier record must have completed.
    pub fn begin_epoch(&mut self, identity: ProducerIdentity) {
        self.identity = Some(ProducerIdentity { first_number: self.written.count, ..identity });
    }

    /// Whether the broker has lost records of this producer, so that its epoch must be bumped.
    pub fn needs_new_epoch(&self) -> bool {
        self.needs_new_epoch
    }

    pub fn acknowledged(&mut self) {
        self.in_flight -= 1;
    }

    pub fn give_up(&mut self, batch: &SealedBatch) {
        self.in_flight -= 1;
        self.written.failed.push(batch.numbers.clone());
    }

    /// Puts a failed batch back in order. If the broker reported a sequence gap and no earlier
    /// batch is queued to fill it, the broker has lost records, and only an epoch bump lets writes
    /// continue.
    pub fn retry(&mut self, batch: SealedBatch, not_before: Nanos, is_out_of_sequence: bool) {
        let place = self.sealed.partition_point(|it| it.numbers.start < batch.numbers.start);
        self.needs_new_epoch |= is_out_of_sequence && place == 0;
        self.sealed.insert(place, batch);
        (self.in_flight, self.held_until) = (self.in_flight - 1, Some(not_before));
    }
}

#[cfg(test)]
mod tests {

    use penstock_core::Codec;
    use penstock_core::batch::Header;

    use super::super::record::Stamp;
    use super::*;

    /// Returns two batches of one record each, both in flight to node 1.
    fn in_flight() -> (PartitionQueue, [SealedBatch; 2]) {
        let identity = Some(ProducerIdentity {
            id: penstock_core::ProducerId(7),
            epoch: 0,
            first_number: 0,
            is_transactional: false,
        });
        let mut queue = PartitionQueue::new(identity);
        let batches = [10, 11].map(|number| {
            let open = queue.open.insert(OpenBatch::new(Vec::new(), number));
            open.push(Stamp { producer: 0, number, due: 0 }, 0, None, &[]);
            queue.seal(&mut Compressor::new(Codec::None, false));
            queue.take_for(1).unwrap()
        });
        (queue, batches)
    }

    fn next_epoch_and_sequence(queue: &mut PartitionQueue) -> (i16, i32) {
        let header = Header::read(&queue.take_for(2).unwrap().bytes).unwrap().unwrap();
        header.sequenced().map(|batch| (batch.epoch, batch.first)).unwrap()
    }

    #[test]
    fn failed_batches_wait_for_the_rest_and_go_again_as_they_were() {
        let (mut queue, [first, second]) = in_flight();
        assert!(queue.may_send_to(1, 0) && !queue.may_send_to(2, 0));
        queue.retry(first, 5, false);
        assert!(!queue.may_send_to(1, 9));
        queue.retry(second, 5, true);
        assert!(!queue.may_send_to(2, 4) && queue.may_send_to(2, 5));
        assert_eq!([0, 1].map(|_| next_epoch_and_sequence(&mut queue)), [(0, 10), (0, 11)]);
    }

    #[test]
    fn a_gap_that_no_retry_can_fill_starts_a_new_epoch() {
        let (mut queue, batches) = in_flight();
        batches.into_iter().for_each(|batch| queue.retry(batch, 0, true));
        assert_eq!([0, 1].map(|_| next_epoch_and_sequence(&mut queue)), [(1, 0), (1, 1)]);
    }
}
