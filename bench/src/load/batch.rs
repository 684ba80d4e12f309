//! A producer's batches, with the record numbers and due times that the measurements need.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use penstock_core::ProducerId;
use penstock_core::batch::{BatchBuilder, HEADER_BYTES, Header};

use super::Nanos;
use super::compressor::Compressor;
use super::meter::add_due;
use super::record::Stamp;

const KEY_BYTES: usize = 8;
/// The most that a record takes beyond its key and value, within a batch of 64 MiB.
const RECORD_OVERHEAD: usize = 20;

/// A batch that still takes records.
pub(super) struct OpenBatch {
    builder: BatchBuilder,
    first_number: u64,
    /// Each time at which some of the batch's records were due, with the number of those records.
    dues: Vec<(Nanos, u32)>,
}

/// A batch that is encoded and ready to send.
pub(super) struct SealedBatch {
    pub bytes: Bytes,
    pub numbers: Range<u64>,
    pub dues: Vec<(Nanos, u32)>,
    pub failures: u32,
}

/// An idempotent producer's id and epoch in one partition.
#[derive(Clone, Copy, Debug)]
pub(super) struct ProducerIdentity {
    pub id: ProducerId,
    pub epoch: i16,
    /// The number of the record that has sequence 0 in this epoch.
    pub first_number: u64,
    pub is_transactional: bool,
}

impl ProducerIdentity {
    fn sequence(self, number: u64) -> i32 {
        (number - self.first_number) as i32 & i32::MAX
    }
}

/// How many records go in a batch: as many as surely fit, and at least one.
pub(super) fn capacity(batch_bytes: usize, record_bytes: usize, has_keys: bool) -> u64 {
    let each = record_bytes + RECORD_OVERHEAD + if has_keys { KEY_BYTES } else { 0 };
    (batch_bytes.saturating_sub(HEADER_BYTES) / each).max(1) as u64
}

impl OpenBatch {
    pub fn new(buffer: Vec<u8>, first_number: u64) -> Self {
        Self { builder: BatchBuilder::reusing(buffer), first_number, dues: Vec::new() }
    }

    pub fn count(&self) -> u64 {
        self.builder.record_count() as u64
    }

    pub fn first_due(&self) -> Nanos {
        self.dues[0].0
    }

    #[inline]
    pub fn push(&mut self, stamp: Stamp, timestamp: i64, key: Option<u64>, payload: &[u8]) {
        let key = key.map(u64::to_be_bytes);
        let key = key.as_ref().map(|it| &it[..]);
        self.builder.push(timestamp, key, Some([&stamp.to_bytes(), payload]), &[]);
        add_due(&mut self.dues, stamp.due);
    }

    pub fn seal(
        self,
        compressor: &mut Compressor,
        identity: Option<ProducerIdentity>,
    ) -> SealedBatch {
        let numbers = self.first_number..self.first_number + self.count();
        let mut builder = self.builder;
        if let Some(it) = identity {
            builder = builder.with_producer(it.id, it.epoch, it.sequence(numbers.start));
            builder = if it.is_transactional { builder.in_transaction() } else { builder };
        }
        SealedBatch { bytes: compressor.compress(builder), numbers, dues: self.dues, failures: 0 }
    }
}

impl SealedBatch {
    pub fn count(&self) -> u64 {
        self.numbers.end - self.numbers.start
    }

    /// Rewrites the batch's producer id, epoch and base sequence, after an epoch bump.
    pub fn set_identity(&mut self, identity: ProducerIdentity) {
        let mut bytes = BytesMut::from(std::mem::take(&mut self.bytes));
        let mut header = Header::read(&bytes).ok().flatten().expect("the builder wrote a header");
        header.set_producer(identity.id, identity.epoch, identity.sequence(self.numbers.start));
        header.seal_into(&mut bytes);
        self.bytes = bytes.freeze();
    }
}

#[cfg(test)]
mod tests {
    use penstock_core::Codec;

    use super::*;
    use crate::settings::STAMP_BYTES;

    #[test]
    fn a_batch_keeps_to_its_size_and_is_intact_after_an_epoch_bump() {
        for (codec, size) in
            Codec::ALL.into_iter().flat_map(|c| [0, 41, 1000, 9000].map(|s| (c, s)))
        {
            let (payload, has_keys) = (vec![7; size], size % 2 == 0);
            let mut open = OpenBatch::new(vec![1; 100], 500);
            let mut expected = BatchBuilder::idempotent(ProducerId(9), 3, 100);
            for index in 0..capacity(20_000, STAMP_BYTES + size, has_keys) {
                let stamp = Stamp { producer: 2, number: 500 + index, due: index / 2 };
                let (timestamp, key) = (1000 + 50 * index as i64, has_keys.then_some(index));
                open.push(stamp, timestamp, key, &payload);
                let value = [&stamp.to_bytes()[..], &payload].concat();
                assert_eq!(Stamp::read(&value), Some(stamp));
                let key = key.map(u64::to_be_bytes);
                expected = expected.record(timestamp, key.as_ref().map(|k| &k[..]), Some(&value));
            }
            assert!(HEADER_BYTES + open.builder.records().len() <= 20_000);
            let mut sealed = open.seal(&mut Compressor::new(codec, true), None);
            sealed.set_identity(ProducerIdentity {
                id: ProducerId(9),
                epoch: 3,
                first_number: 400,
                is_transactional: false,
            });
            assert_eq!(sealed.bytes, expected.build(codec).to_vec(), "{codec:?}, {size}");
        }
    }
}
