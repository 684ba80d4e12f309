//! Record batches in Kafka's format 2, the same on the wire and on disk.

mod builder;
mod compression;
mod config;
mod fast_path;
mod filter;
mod header;
mod lz4_frame;
mod marker;
mod records;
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

/// A batch with its header stored separately, so that changing the header copies no records.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub header: Header,
    /// The records as the producer sent them, compressed or not.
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

    /// A batch without records that spans `count` offsets, like one that compaction has emptied.
    pub fn empty(count: i32) -> Self {
        let mut header = Header::new(count, (-1, -1), (-1, -1, -1));
        header.set_record_count(0);
        header.seal(&[]);
        Self { header, records: Bytes::new() }
    }

    /// Changes the producer id, and the checksum with it.
    pub fn set_producer_id(&mut self, producer: crate::ProducerId) {
        self.header.set_producer_id(producer);
        self.header.seal(&self.records);
    }

    pub fn size(&self) -> usize {
        HEADER_BYTES + self.records.len()
    }

    /// Sets the timestamp type to LogAppendTime, and the batch's timestamp to `wall_ms`.
    pub fn set_log_append_time(&mut self, wall_ms: i64) {
        self.header.set_max_timestamp(wall_ms, true);
        self.header.seal(&self.records);
    }

    pub fn to_vec(&self) -> Vec<u8> {
        [self.header.as_bytes(), &self.records[..]].concat()
    }
}

/// The CRC-32C that protects batches and Penstock's own files.
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}
