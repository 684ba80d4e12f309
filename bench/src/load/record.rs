//! The generator's record values: a stamp with the record's number and due time, then a payload
//! from a pool.

use anyhow::{Context, Result, ensure};

use super::Nanos;
use crate::settings::{STAMP_BYTES, Settings};

const NUMBER_BITS: u32 = 48;
/// The pool's minimum size. No payload repeats within this many bytes or two batches, where a codec
/// could find the repeat.
const POOL_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    /// The producer's index among the producers of its topic.
    pub producer: u16,
    /// The record's index among its producer's records in its partition.
    pub number: u64,
    pub due: Nanos,
}

impl Stamp {
    /// The `due` of a producer's last record in a partition, which tells consumers to stop.
    pub const CLOSING: Nanos = Nanos::MAX;

    #[inline]
    pub fn to_bytes(self) -> [u8; STAMP_BYTES] {
        let name = u64::from(self.producer) << NUMBER_BITS | self.number;
        (u128::from(name) << 64 | u128::from(self.due)).to_be_bytes()
    }

    #[inline]
    pub fn read(value: &[u8]) -> Option<Self> {
        let bits = u128::from_be_bytes(*value.first_chunk()?);
        let name = (bits >> 64) as u64;
        let (producer, number) = ((name >> NUMBER_BITS) as u16, name & ((1 << NUMBER_BITS) - 1));
        Some(Self { producer, number, due: bits as u64 })
    }
}

/// The pool of payloads. In each record's value, a payload follows the stamp.
pub(super) struct Payloads {
    bytes: Vec<u8>,
    each: usize,
}

impl Payloads {
    pub fn new(settings: &Settings) -> Result<Self> {
        let (size, each) = (settings.record_bytes, settings.record_bytes - STAMP_BYTES);
        if let Some(path) = &settings.payload_file {
            let unreadable = || format!("cannot read the payload file {}", path.display());
            let found = std::fs::metadata(path).with_context(unreadable)?.len();
            ensure!(
                found == size as u64,
                "the payload file {} has {found} bytes, but the record size is {size}",
                path.display()
            );
            let mut bytes = std::fs::read(path).with_context(unreadable)?;
            bytes.resize(size, 0);
            return Ok(Self { bytes: bytes.split_off(STAMP_BYTES), each });
        }
        let enough = POOL_BYTES.max(2 * settings.batch_bytes).div_ceil(size);
        let random = (each as f64 * (1.0 - settings.compressible)).round() as usize;
        let mut bytes = vec![0; settings.payload_pool.unwrap_or(enough) * each];
        let mut rng = fastrand::Rng::with_seed(0);
        bytes.chunks_mut(each.max(1)).for_each(|payload| rng.fill(&mut payload[..random]));
        Ok(Self { bytes, each })
    }

    /// Returns the payload at `cursor` and advances the cursor, which must start at 0.
    #[inline]
    pub fn next(&self, cursor: &mut usize) -> &[u8] {
        if *cursor == self.bytes.len() {
            *cursor = 0;
        }
        *cursor += self.each;
        &self.bytes[*cursor - self.each..*cursor]
    }
}
