//! Makes batches, as a producer would.

use super::BatchConfig;
use super::compression::compress;
use super::header::{CONTROL, TRANSACTIONAL};
use super::{Batch, Header};
use crate::{Codec, ProducerId};

#[derive(Clone, Debug)]
pub struct BatchBuilder {
    records: Vec<u8>,
    count: i32,
    /// The first record's, and the greatest.
    timestamps: (i64, i64),
    producer: (i64, i16, i32),
    flags: u8,
}

impl Default for BatchBuilder {
    fn default() -> Self {
        Self {
            records: Vec::new(),
            count: 0,
            timestamps: (-1, -1),
            producer: (-1, -1, -1),
            flags: 0,
        }
    }
}

impl BatchBuilder {
    pub fn idempotent(producer: ProducerId, epoch: i16, sequence: i32) -> Self {
        Self { producer: (producer.0, epoch, sequence), ..Self::default() }
    }

    pub fn transactional(producer: ProducerId, epoch: i16, sequence: i32) -> Self {
        Self { flags: TRANSACTIONAL, ..Self::idempotent(producer, epoch, sequence) }
    }

    pub(super) fn control(producer: ProducerId, epoch: i16) -> Self {
        Self { flags: TRANSACTIONAL | CONTROL, ..Self::idempotent(producer, epoch, -1) }
    }

    #[must_use]
    pub fn record(mut self, timestamp: i64, key: Option<&[u8]>, value: Option<&[u8]>) -> Self {
        if self.count == 0 {
            self.timestamps = (timestamp, timestamp);
        }
        self.timestamps.1 = self.timestamps.1.max(timestamp);
        let mut body = vec![0];
        put_varlong(&mut body, timestamp.wrapping_sub(self.timestamps.0));
        put_varlong(&mut body, self.count.into());
        for field in [key, value] {
            put_varlong(&mut body, field.map_or(-1, |bytes| bytes.len() as i64));
            body.extend_from_slice(field.unwrap_or_default());
        }
        body.push(0);
        put_varlong(&mut self.records, body.len() as i64);
        self.records.append(&mut body);
        self.count += 1;
        self
    }

    pub fn build(self, codec: Codec) -> Batch {
        let records = match codec {
            Codec::None => self.records,
            _ => compress(codec, &self.records, &BatchConfig::default()).expect("there is memory"),
        };
        let mut header = Header::new(self.count, self.timestamps, self.producer);
        header.set_codec(codec);
        header.add_flags(self.flags);
        header.seal(&records);
        Batch { header, records: records.into() }
    }
}

pub(super) fn put_varlong(out: &mut Vec<u8>, value: i64) {
    let mut zigzag = ((value << 1) ^ (value >> 63)) as u64;
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}
