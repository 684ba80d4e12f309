//! One producer's batches for one partition, from the first record to the acknowledgement.
//! Batches leave in order, and after a failure none leaves until all those in flight are back.

use std::collections::VecDeque;

use super::Nanos;
use super::batch::{Identity, Open, Sealed};
use super::packer::Packer;
use crate::check::Written;

#[derive(Default)]
pub(super) struct Stream {
    pub open: Option<Open>,
    pub sealed: VecDeque<Sealed>,
    pub written: Written,
    pub identity: Option<Identity>,
    /// Whether it is in its producer's list of those with something to send.
    pub is_listed: bool,
    in_flight: usize,
    /// Where those in flight went.
    node: i32,
    held_until: Option<Nanos>,
    needs_new_epoch: bool,
}

impl Stream {
    pub fn new(identity: Option<Identity>) -> Self {
        Self { identity, ..Self::default() }
    }

    pub fn has_unsent(&self) -> bool {
        self.open.is_some() || !self.sealed.is_empty()
    }

    pub fn seal(&mut self, packer: &mut Packer) {
        self.sealed.extend(self.open.take().map(|open| open.seal(packer, self.identity)));
    }

    pub fn may_send_to(&self, node: i32, now: Nanos) -> bool {
        match self.held_until {
            Some(until) => self.in_flight == 0 && until <= now,
            None => self.in_flight == 0 || self.node == node,
        }
    }

    pub fn held_until(&self) -> Option<Nanos> {
        self.held_until
    }

    pub fn take_for(&mut self, node: i32) -> Option<Sealed> {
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

    pub fn acknowledged(&mut self) {
        self.in_flight -= 1;
    }

    pub fn give_up(&mut self, batch: &Sealed) {
        self.in_flight -= 1;
        self.written.failed.push(batch.numbers.clone());
    }

    /// `is_out_of_sequence` is the broker's verdict. With no earlier batch to explain it, the broker
    /// has lost what came before, and only a new epoch lets the rest in.
    pub fn retry(&mut self, batch: Sealed, not_before: Nanos, is_out_of_sequence: bool) {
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

    /// Two batches of one record, both in flight to node 1.
    fn in_flight() -> (Stream, [Sealed; 2]) {
        let identity = Some(Identity { producer_id: 7, epoch: 0, first_number: 0 });
        let mut stream = Stream::new(identity);
        let batches = [10, 11].map(|number| {
            let open = stream.open.insert(Open::new(Vec::new(), number));
            open.push(Stamp { producer: 0, number, due: 0 }, 0, None, &[]);
            stream.seal(&mut Packer::new(Codec::None, false));
            stream.take_for(1).unwrap()
        });
        (stream, batches)
    }

    fn next_epoch_and_sequence(stream: &mut Stream) -> (i16, i32) {
        let header = Header::read(&stream.take_for(2).unwrap().bytes).unwrap().unwrap();
        header.sequenced().map(|batch| (batch.epoch, batch.first)).unwrap()
    }

    #[test]
    fn failed_batches_wait_for_the_rest_and_go_again_as_they_were() {
        let (mut stream, [first, second]) = in_flight();
        assert!(stream.may_send_to(1, 0) && !stream.may_send_to(2, 0));
        stream.retry(first, 5, false);
        assert!(!stream.may_send_to(1, 9));
        stream.retry(second, 5, true);
        assert!(!stream.may_send_to(2, 4) && stream.may_send_to(2, 5));
        assert_eq!([0, 1].map(|_| next_epoch_and_sequence(&mut stream)), [(0, 10), (0, 11)]);
    }

    #[test]
    fn a_gap_that_no_retry_can_fill_starts_a_new_epoch() {
        let (mut stream, batches) = in_flight();
        batches.into_iter().for_each(|batch| stream.retry(batch, 0, true));
        assert_eq!([0, 1].map(|_| next_epoch_and_sequence(&mut stream)), [(1, 0), (1, 1)]);
    }
}
