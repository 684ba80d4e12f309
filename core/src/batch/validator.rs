//! Validates a producer's batch before it is appended, as Kafka's `LogValidator` does.

use bytes::{Buf, Bytes};

use super::compression::compress;
use super::fast_path::accept_simple_records;
use super::header::ATTRIBUTES;
use super::{
    Batch, BatchConfig, HEADER_BYTES, Header, Malformed, Records, Undecodable, crc32c, decompress,
};
use crate::{ApiError, Codec, ErrorCode, Offset};

/// Compressing a byte costs about this many times as much as decompressing it.
const COMPRESSION_COST: usize = 16;
/// Replaces `COMPRESSION_COST` for zstd levels above `FAST_ZSTD_LEVEL`.
const SLOW_COMPRESSION_COST: usize = 128;
const FAST_ZSTD_LEVEL: i32 = 9;
/// Setting up a codec costs as much as decompressing this many bytes.
const SETUP_BYTES: usize = 4 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BatchError {
    Refused {
        error: ApiError,
        /// All the invalid records or none, since clients assume that an unlisted record is valid.
        records: Vec<RecordFault>,
    },
    /// Validation was abandoned, because it needs more than the remaining work budget.
    TooMuchWork,
}

/// An invalid record's index in its batch, and what is wrong with the record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordFault {
    pub index: i32,
    pub cause: &'static str,
}

/// The limits and budgets that all the batches of one Produce request share.
#[derive(Debug)]
pub struct LogValidator<'a> {
    pub wall_ms: i64,
    /// Produce before v7 cannot carry zstd.
    pub allows_zstd: bool,
    /// The largest size that one batch may decompress to.
    pub max_decompressed_bytes: usize,
    /// The remaining work budget, in bytes of decompression.
    pub work_left: usize,
    /// How many more record errors the response has room for.
    pub faults_left: usize,
    pub scratch: &'a mut Vec<u8>,
}

fn refused(code: ErrorCode, message: impl Into<String>) -> BatchError {
    BatchError::Refused { error: code.because(message), records: Vec::new() }
}

fn invalid(message: impl Into<String>) -> BatchError {
    refused(ErrorCode::InvalidRecord, message)
}

impl From<Malformed> for BatchError {
    fn from(fault: Malformed) -> Self {
        match fault {
            Malformed::Magic(0 | 1) => invalid(fault.to_string()),
            _ => refused(ErrorCode::CorruptMessage, fault.to_string()),
        }
    }
}

impl LogValidator<'_> {
    /// Checks one partition's bytes, and returns the batch in the form that the topic stores.
    pub fn validate(
        &mut self,
        mut bytes: Bytes,
        config: &BatchConfig,
    ) -> Result<Batch, BatchError> {
        let mut header = Header::read(&bytes)?
            .filter(|header| header.size() <= bytes.len())
            .ok_or_else(|| invalid("the request holds no whole batch for this partition"))?;
        if header.size() < bytes.len() {
            return Err(invalid("a request may hold only one batch for each partition"));
        }
        check_size(bytes.len(), config)?;
        header.expect_checksum(crc32c(&bytes[ATTRIBUTES..]))?;
        let codec = self.check_header(&header)?;
        bytes.advance(HEADER_BYTES);

        if codec != Codec::None {
            self.work_left =
                self.work_left.checked_sub(SETUP_BYTES).ok_or(BatchError::TooMuchWork)?;
        }
        let limit = self.max_decompressed_bytes.min(self.work_left);
        let plain = decompress(codec, &bytes, limit, self.scratch).map_err(|fault| match fault {
            Undecodable::OverLimit(_) if limit < self.max_decompressed_bytes => {
                BatchError::TooMuchWork
            }
            Undecodable::OverLimit(_) => {
                refused(ErrorCode::MessageTooLarge, format!("the batch is too large: {fault}"))
            }
            Undecodable::Corrupt(_) => invalid(format!("the batch is invalid: {fault}")),
        });
        let plain = match plain {
            Ok(plain) => plain,
            Err(error) => {
                // A failed decompression is charged to the budget too.
                self.work_left = self.work_left.saturating_sub(self.scratch.len());
                return Err(error);
            }
        };
        if codec != Codec::None {
            self.work_left -= plain.len();
        }
        let max_timestamp =
            check_records(&header, plain, config, self.wall_ms, &mut self.faults_left)?;

        let stored_codec = config.compression.unwrap_or(codec);
        if stored_codec != codec {
            let is_slow = stored_codec == Codec::Zstd && config.zstd_level > FAST_ZSTD_LEVEL;
            let cost = if is_slow { SLOW_COMPRESSION_COST } else { COMPRESSION_COST };
            let work = self.work_left.checked_sub((plain.len() + SETUP_BYTES) * cost);
            self.work_left = work.ok_or(BatchError::TooMuchWork)?;
            let recoded = compress(stored_codec, plain, config).map_err(|cause| {
                refused(ErrorCode::MessageTooLarge, format!("cannot recompress the batch: {cause}"))
            })?;
            check_size(HEADER_BYTES + recoded.len(), config)?;
            bytes = recoded.into();
            header.set_codec(stored_codec);
        }
        if stored_codec != codec || max_timestamp != header.max_timestamp() {
            header.set_max_timestamp(max_timestamp, false);
            header.seal(&bytes);
        }
        header.assign(Offset(0), header.leader_epoch());
        Ok(Batch { header, records: bytes })
    }

    fn check_header(&self, header: &Header) -> Result<Codec, BatchError> {
        let (count, delta) = (header.record_count(), header.last_offset_delta());
        if count <= 0 || delta != count - 1 {
            let cause =
                format!("the batch states {count} records and a last offset delta of {delta}");
            return Err(invalid(cause));
        }
        if header.is_control() || header.has_delete_horizon() {
            return Err(invalid("only a broker may write control batches and delete horizons"));
        }
        if header.is_transactional() && header.producer().is_none() {
            return Err(invalid("a transactional batch needs a producer id"));
        }
        if header.has_log_append_time() {
            let cause = "a producer may not set the timestamp type to LogAppendTime";
            return Err(refused(ErrorCode::InvalidTimestamp, cause));
        }
        if header.sequenced().is_some_and(|batch| batch.first < 0 || batch.epoch < 0) {
            return Err(invalid("a batch with a producer id needs an epoch and a sequence"));
        }
        match header.codec() {
            Some(Codec::Zstd) if !self.allows_zstd => Err(refused(
                ErrorCode::UnsupportedCompressionType,
                "zstd needs Produce v7 or later",
            )),
            Some(codec) => Ok(codec),
            None => Err(invalid("the batch names an unknown compression codec")),
        }
    }
}

fn check_size(size: usize, config: &BatchConfig) -> Result<(), BatchError> {
    let (code, setting, limit) = if size > config.max_message_bytes as usize {
        (ErrorCode::MessageTooLarge, "max.message.bytes", config.max_message_bytes)
    } else if size > config.segment_bytes as usize {
        (ErrorCode::RecordListTooLarge, "segment.bytes", config.segment_bytes)
    } else {
        return Ok(());
    };
    Err(refused(code, format!("the batch has {size} bytes, and the topic's {setting} is {limit}")))
}

/// Checks each record, and returns the maximum timestamp, which some clients' headers leave out.
fn check_records(
    header: &Header,
    plain: &[u8],
    config: &BatchConfig,
    wall_ms: i64,
    faults_left: &mut usize,
) -> Result<i64, BatchError> {
    let allowed = if config.log_append_time {
        i64::MIN..=i64::MAX
    } else {
        wall_ms.saturating_sub(config.timestamp_before_max_ms)
            ..=wall_ms.saturating_add(config.timestamp_after_max_ms)
    };
    let base_timestamp = header.base_timestamp();
    let accepted = accept_simple_records(plain, config.compact);
    let newest = base_timestamp.checked_add(accepted.max_timestamp_delta).filter(|newest| {
        accepted.count > 0 && allowed.contains(&base_timestamp) && allowed.contains(newest)
    });
    let (mut count, mut max_timestamp, rest) = match newest {
        Some(newest) => (accepted.count, newest.max(-1), accepted.rest),
        None => (0, -1, plain),
    };
    let mut faults = Faults { error: None, records: Vec::new(), room: faults_left };
    for record in Records::new(rest) {
        let record = record.map_err(|cause| malformed(header, count, cause))?;
        if record.offset_delta != count {
            return Err(malformed(header, count, "its offset delta is not its place in the batch"));
        }
        let timestamp = base_timestamp.wrapping_add(record.timestamp_delta);
        if config.compact && record.key.is_none() {
            faults.note(ErrorCode::InvalidRecord, count, NO_KEY, String::new);
        } else if !allowed.contains(&timestamp) && timestamp != -1 {
            let detail = || format!(": {timestamp} is not in {allowed:?}");
            faults.note(ErrorCode::InvalidTimestamp, count, BAD_TIME, detail);
        }
        max_timestamp = max_timestamp.max(timestamp);
        count += 1;
    }
    if count != header.record_count() {
        let stated = header.record_count();
        return Err(invalid(format!("the batch states {stated} records and holds {count}")));
    }
    match faults.error {
        Some(error) => Err(BatchError::Refused { error, records: faults.records }),
        None => Ok(max_timestamp),
    }
}

/// The error for a record that cannot be parsed. The records after it cannot be checked.
#[cold]
fn malformed(header: &Header, index: i32, cause: &'static str) -> BatchError {
    let error = ErrorCode::InvalidRecord
        .because(format!("record {index} of the batch is invalid: {cause}"));
    let named = (index < header.record_count()).then_some(RecordFault { index, cause });
    BatchError::Refused { error, records: named.into_iter().collect() }
}

const NO_KEY: &str = "a compacted topic needs a key";
const BAD_TIME: &str = "its timestamp is outside the topic's limits";

/// Collects the records that are well formed but violate the topic's settings.
struct Faults<'a> {
    error: Option<ApiError>,
    records: Vec<RecordFault>,
    room: &'a mut usize,
}

impl Faults<'_> {
    /// The first fault becomes the batch's error, except that a bad timestamp outranks a missing
    /// key, as in Kafka.
    #[cold]
    fn note(
        &mut self,
        code: ErrorCode,
        index: i32,
        cause: &'static str,
        detail: impl FnOnce() -> String,
    ) {
        let outranks = |first: &ApiError| first.code != code && code == ErrorCode::InvalidTimestamp;
        if self.error.as_ref().is_none_or(outranks) {
            let message = format!("record {index} of the batch is invalid: {cause}{}", detail());
            self.error = Some(code.because(message));
        }
        match self.room.checked_sub(1) {
            Some(left) => {
                *self.room = left;
                self.records.push(RecordFault { index, cause });
            }
            None => self.records = Vec::new(),
        }
    }
}
