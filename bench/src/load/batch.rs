//! Builds a batch in the buffer that it is sent from, so that a payload is copied once.

use std::ops::Range;

use bytes::{BufMut, Bytes, BytesMut};
use integer_encoding::VarInt;
use penstock_core::Codec;
use penstock_core::batch::{HEADER_BYTES, crc32c};

use super::Nanos;
use super::meter::add_due;
use super::packer::Packer;
use super::record::{STAMP_BYTES, Stamp};

const KEY_BYTES: usize = 8;
/// The most that a record takes beyond its key and value, within a batch of 64 MiB.
const RECORD_OVERHEAD: usize = 20;
const CRC: Range<usize> = 17..21;
const PRODUCER: Range<usize> = 43..57;

/// A batch that still takes records.
pub(super) struct Open {
    bytes: BytesMut,
    numbers: Range<u64>,
    /// When its records were due, and how many at each time.
    dues: Vec<(Nanos, u32)>,
    timestamps: (i64, i64),
}

pub(super) struct Sealed {
    pub bytes: Bytes,
    pub numbers: Range<u64>,
    pub dues: Vec<(Nanos, u32)>,
    pub failures: u32,
}

/// Who wrote a batch, for the broker to tell a repeat by.
#[derive(Clone, Copy, Debug)]
pub(super) struct Identity {
    pub producer_id: i64,
    pub epoch: i16,
    /// The number of the record that has sequence 0 in this epoch.
    pub first_number: u64,
}

/// How many records go in a batch: as many as surely fit, and at least one.
pub(super) fn capacity(batch_bytes: usize, record_bytes: usize, has_keys: bool) -> u64 {
    let each = record_bytes + RECORD_OVERHEAD + if has_keys { KEY_BYTES } else { 0 };
    (batch_bytes.saturating_sub(HEADER_BYTES) / each).max(1) as u64
}

impl Open {
    pub fn new(mut bytes: BytesMut, first_number: u64, timestamp: i64) -> Self {
        bytes.clear();
        bytes.put_bytes(0, HEADER_BYTES);
        let (numbers, timestamps) = (first_number..first_number, (timestamp, timestamp));
        Self { bytes, numbers, dues: Vec::new(), timestamps }
    }

    pub fn count(&self) -> u64 {
        self.numbers.end - self.numbers.start
    }

    pub fn first_due(&self) -> Nanos {
        self.dues[0].0
    }

    #[inline]
    pub fn push(&mut self, stamp: Stamp, timestamp: i64, key: Option<u64>, payload: &[u8]) {
        // The length comes first, and is known last. One spare byte is for the attributes.
        let mut front = Front { bytes: [0; 64], end: Front::BODY + 1 };
        front.put_varint(timestamp - self.timestamps.0);
        front.put_varint(self.count() as i64);
        front.put_varint(if key.is_some() { KEY_BYTES as i64 } else { -1 });
        if let Some(key) = key {
            front.put(&key.to_be_bytes());
        }
        front.put_varint((STAMP_BYTES + payload.len()) as i64);
        front.put(&stamp.to_bytes());
        self.bytes.extend_from_slice(front.behind_length(payload.len() + 1));
        self.bytes.extend_from_slice(payload);
        // No headers.
        self.bytes.extend_from_slice(&[0]);

        self.numbers.end += 1;
        self.timestamps.1 = timestamp;
        add_due(&mut self.dues, stamp.due);
    }

    pub fn seal(mut self, packer: &mut Packer, identity: Option<Identity>) -> Sealed {
        let (codec, count) = (packer.codec, self.count());
        packer.pack(&mut self.bytes, count);
        if codec != Codec::None {
            self.timestamps.1 = self.timestamps.0;
        }
        let (count, size) = (count as i32, self.bytes.len() as i32);
        let mut header = &mut self.bytes[..];
        header.put_i64(0);
        header.put_i32(size - 12);
        // No leader epoch, format 2, and the checksum to come.
        header.put_slice(&[0xff, 0xff, 0xff, 0xff, 2, 0, 0, 0, 0]);
        header.put_i16(codec as i16);
        header.put_i32(count - 1);
        header.put_i64(self.timestamps.0);
        header.put_i64(self.timestamps.1);
        header.put_bytes(0xff, PRODUCER.len());
        header.put_i32(count);
        sign(&mut self.bytes, self.numbers.start, identity);
        Sealed { bytes: self.bytes.freeze(), numbers: self.numbers, dues: self.dues, failures: 0 }
    }
}

impl Sealed {
    pub fn count(&self) -> u64 {
        self.numbers.end - self.numbers.start
    }

    pub fn sign_anew(&mut self, identity: Identity) {
        let mut bytes = BytesMut::from(std::mem::take(&mut self.bytes));
        sign(&mut bytes, self.numbers.start, Some(identity));
        self.bytes = bytes.freeze();
    }
}

fn sign(batch: &mut [u8], number: u64, identity: Option<Identity>) {
    if let Some(identity) = identity {
        let mut fields = &mut batch[PRODUCER];
        fields.put_i64(identity.producer_id);
        fields.put_i16(identity.epoch);
        fields.put_i32((number - identity.first_number) as i32 & i32::MAX);
    }
    let crc = crc32c(&batch[CRC.end..]);
    batch[CRC].copy_from_slice(&crc.to_be_bytes());
}

/// A record up to its payload, put together on the stack.
struct Front {
    bytes: [u8; 64],
    end: usize,
}

impl Front {
    /// Leaves room for the length.
    const BODY: usize = 5;

    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        self.bytes[self.end..self.end + bytes.len()].copy_from_slice(bytes);
        self.end += bytes.len();
    }

    #[inline]
    fn put_varint(&mut self, value: i64) {
        self.end += value.encode_var(&mut self.bytes[self.end..]);
    }

    #[inline]
    fn behind_length(&mut self, following: usize) -> &[u8] {
        let length = (self.end - Self::BODY + following) as i64;
        let start = Self::BODY - length.required_space();
        length.encode_var(&mut self.bytes[start..]);
        &self.bytes[start..self.end]
    }
}

#[cfg(test)]
mod tests {
    use penstock_core::ProducerId;
    use penstock_core::batch::BatchBuilder;

    use super::*;

    #[test]
    fn batches_equal_those_of_the_common_builder_and_keep_to_their_size() {
        let codecs = [Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];
        for (codec, size) in codecs.into_iter().flat_map(|c| [0, 41, 1000, 9000].map(|s| (c, s))) {
            let (payload, has_keys) = (vec![7; size], size % 2 == 0);
            let mut open = Open::new(BytesMut::new(), 500, 1000);
            let mut expected = BatchBuilder::idempotent(ProducerId(9), 3, 100);
            for index in 0..capacity(20_000, STAMP_BYTES + size, has_keys) {
                let stamp = Stamp { producer: 2, number: 500 + index, due: index / 2 };
                let (timestamp, key) = (1000 + 50 * index as i64, has_keys.then_some(index));
                open.push(stamp, timestamp, key, &payload);
                let value = [&stamp.to_bytes()[..], &payload].concat();
                assert_eq!(Stamp::read(&value), Some(stamp));
                let key = key.map(u64::to_be_bytes);
                let timestamp = if codec == Codec::None { timestamp } else { 1000 };
                expected = expected.record(timestamp, key.as_ref().map(|k| &k[..]), Some(&value));
            }
            assert!(open.bytes.len() <= 20_000);
            let mut sealed = open.seal(&mut Packer::new(codec, true), None);
            sealed.sign_anew(Identity { producer_id: 9, epoch: 3, first_number: 400 });
            assert_eq!(sealed.bytes, expected.build(codec).to_vec(), "{codec:?}, {size}");
        }
    }
}
