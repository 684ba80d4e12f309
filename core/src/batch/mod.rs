//! Record batches in Kafka's format 2, the same on the wire and on disk.

mod builder;
mod compression;
mod config;
mod filter;
mod header;
mod lz4_frame;
mod marker;
mod records;
mod skim;
#[cfg(test)]
mod tests;
mod validator;

use bytes::Bytes;

pub use builder::BatchBuilder;
pub use compression::{Undecodable, decompress};
pub use config::BatchConfig;
pub use header::{HEADER_BYTES, Header, Malformed, Sequenced};
pub use marker::Marker;
pub use records::{Record, Records};
pub use validator::{BatchError, LogValidator, RecordFault};

/// A batch whose header is held apart, so that it can change while the records are never copied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub header: Header,
    /// As the producer sent them, compressed or not.
    pub records: Bytes,
}

impl Batch {
    /// Takes the next batch off `bytes`, checking its framing and checksum but not its records.
    /// `None` means that no whole batch is left.
    pub fn split_from(bytes: &mut Bytes) -> Result<Option<Self>, Malformed> {
        let Some(header) = Header::read(bytes)? else { return Ok(None) };
        let Some(records) = bytes.get(HEADER_BYTES..header.size()) else { return Ok(None) };
        header.verify(records)?;
        let mut records = bytes.split_to(header.size());
        bytes::Buf::advance(&mut records, HEADER_BYTES);
        Ok(Some(Self { header, records }))
    }

    pub fn size(&self) -> usize {
        HEADER_BYTES + self.records.len()
    }

    /// Dates every record of the batch by the broker's clock.
    pub fn set_log_append_time(&mut self, wall_ms: i64) {
        self.header.set_max_timestamp(wall_ms, true);
        self.header.seal(&self.records);
    }

    pub fn to_vec(&self) -> Vec<u8> {
        [self.header.as_bytes(), &self.records[..]].concat()
    }
}

/// The checksum of batches, and of Penstock's own files.
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}
