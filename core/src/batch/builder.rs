//! Builds record batches. The header and the records share one buffer, so a payload is copied once.

use bytes::Bytes;

use super::compression::compress;
use super::header::{CONTROL, TRANSACTIONAL};
use super::{Batch, BatchConfig, HEADER_BYTES, Header};
use crate::{Codec, ProducerId};

#[derive(Clone, Debug)]
pub struct BatchBuilder {
    /// Room for the batch header, then the uncompressed records.
    buffer: Vec<u8>,
    max_bytes: usize,
    count: i32,
    /// The base timestamp and the maximum timestamp.
    timestamps: (i64, i64),
    /// The producer id, the producer epoch and the base sequence.
    producer: (i64, i16, i32),
    flags: u8,
}

impl Default for BatchBuilder {
    fn default() -> Self {
        Self::reusing(Vec::new())
    }
}

impl BatchBuilder {
    /// A builder that writes into the memory of `buffer`.
    pub fn reusing(mut buffer: Vec<u8>) -> Self {
        buffer.clear();
        buffer.resize(HEADER_BYTES, 0);
        let (timestamps, producer) = ((-1, -1), (-1, -1, -1));
        Self { buffer, max_bytes: usize::MAX, count: 0, timestamps, producer, flags: 0 }
    }

    pub fn idempotent(producer: ProducerId, epoch: i16, sequence: i32) -> Self {
        Self::default().with_producer(producer, epoch, sequence)
    }

    pub fn transactional(producer: ProducerId, epoch: i16, sequence: i32) -> Self {
        Self::idempotent(producer, epoch, sequence).in_transaction()
    }

    pub(super) fn control(producer: ProducerId, epoch: i16) -> Self {
        Self { flags: TRANSACTIONAL | CONTROL, ..Self::idempotent(producer, epoch, -1) }
    }

    #[must_use]
    pub fn with_producer(self, producer: ProducerId, epoch: i16, sequence: i32) -> Self {
        Self { producer: (producer.0, epoch, sequence), ..self }
    }

    #[must_use]
    pub fn in_transaction(self) -> Self {
        Self { flags: self.flags | TRANSACTIONAL, ..self }
    }

    /// Limits the batch's size before compression. The first record is accepted at any size.
    #[must_use]
    pub fn with_max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }

    #[must_use]
    pub fn record(mut self, timestamp: i64, key: Option<&[u8]>, value: Option<&[u8]>) -> Self {
        assert!(self.push(timestamp, key, value.map(|value| [value]), &[]), "the batch is full");
        self
    }

    /// Appends a record whose value is the parts of `value`, joined. Returns false, and appends
    /// nothing, if the record would take the batch over its size limit.
    #[inline]
    pub fn push<const PARTS: usize>(
        &mut self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<[&[u8]; PARTS]>,
        headers: &[(Bytes, Option<Bytes>)],
    ) -> bool {
        if self.count == 0 {
            self.timestamps = (timestamp, timestamp);
        }
        let timestamp_delta = timestamp.wrapping_sub(self.timestamps.0);
        let offset_delta = self.count.into();
        let header_fields =
            || headers.iter().flat_map(|(name, value)| [Some(&name[..]), value.as_deref()]);
        let key = key.map(|key| [key]);
        let length = 1
            + varlong_size(timestamp_delta)
            + varlong_size(offset_delta)
            + field_size(key)
            + field_size(value)
            + varlong_size(headers.len() as i64)
            + header_fields().map(|field| field_size(field.map(|it| [it]))).sum::<usize>();
        let (out, size) = (&mut self.buffer, varlong_size(length as i64) + length);
        if self.count > 0 && out.len() + size > self.max_bytes {
            return false;
        }
        out.reserve(size);
        put_varlong(out, length as i64);
        // A record's attributes are unused.
        out.push(0);
        put_varlong(out, timestamp_delta);
        put_varlong(out, offset_delta);
        put_field(out, key);
        put_field(out, value);
        put_varlong(out, headers.len() as i64);
        header_fields().for_each(|field| put_field(out, field.map(|it| [it])));
        self.timestamps.1 = self.timestamps.1.max(timestamp);
        self.count += 1;
        true
    }

    #[inline]
    pub fn record_count(&self) -> usize {
        self.count as usize
    }

    /// The records so far, uncompressed.
    pub fn records(&self) -> &[u8] {
        &self.buffer[HEADER_BYTES..]
    }

    /// The batch in the form that a log takes.
    pub fn build(self, codec: Codec) -> Batch {
        let mut header = self.header(codec);
        let records = match codec {
            Codec::None => Bytes::from(self.buffer).slice(HEADER_BYTES..),
            _ => self.compressed(codec).into(),
        };
        header.seal(&records);
        Batch { header, records }
    }

    /// The batch in one piece, as a Produce request carries it.
    pub fn encode(self, codec: Codec) -> Bytes {
        if codec == Codec::None {
            return self.finish(codec);
        }
        let compressed = self.compressed(codec);
        self.encode_precompressed(codec, &compressed, |_| {})
    }

    /// Like [`encode`](Self::encode), for a caller that has compressed the records itself. `patch`
    /// may edit the batch's copy of `compressed` before the checksum is computed.
    pub fn encode_precompressed(
        mut self,
        codec: Codec,
        compressed: &[u8],
        patch: impl FnOnce(&mut [u8]),
    ) -> Bytes {
        self.buffer.truncate(HEADER_BYTES);
        self.buffer.extend_from_slice(compressed);
        patch(&mut self.buffer[HEADER_BYTES..]);
        self.finish(codec)
    }

    fn finish(mut self, codec: Codec) -> Bytes {
        self.header(codec).seal_into(&mut self.buffer);
        self.buffer.into()
    }

    fn header(&self, codec: Codec) -> Header {
        let mut header = Header::new(self.count, self.timestamps, self.producer);
        header.set_codec(codec);
        header.add_flags(self.flags);
        header
    }

    fn compressed(&self, codec: Codec) -> Vec<u8> {
        compress(codec, self.records(), &BatchConfig::default()).expect("there is memory")
    }
}

/// The length that precedes a key or a value, which is -1 for null.
#[inline]
fn field_length<const PARTS: usize>(field: Option<[&[u8]; PARTS]>) -> i64 {
    field.map_or(-1, |parts| parts.iter().map(|part| part.len() as i64).sum())
}

#[inline]
fn field_size<const PARTS: usize>(field: Option<[&[u8]; PARTS]>) -> usize {
    let length = field_length(field);
    varlong_size(length) + length.max(0) as usize
}

#[inline]
fn put_field<const PARTS: usize>(out: &mut Vec<u8>, field: Option<[&[u8]; PARTS]>) {
    put_varlong(out, field_length(field));
    if let Some(parts) = field {
        parts.iter().for_each(|part| out.extend_from_slice(part));
    }
}

#[inline]
fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

#[inline]
fn varlong_size(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

#[inline]
pub(super) fn put_varlong(out: &mut Vec<u8>, value: i64) {
    let mut rest = zigzag(value);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}
