//! Rewrites a batch without some of its records, for compaction. The remaining records keep their
//! offsets and timestamps.

use std::io;

use super::builder::put_varlong;
use super::compression::compress;
use super::{Batch, BatchConfig, Header, Record};
use crate::Codec;

impl Batch {
    /// Builds a batch from `header` and the records in `kept`. The batch spans the same offsets and
    /// sequences as before, even if `kept` is empty. A delete horizon replaces the base timestamp.
    pub fn filtered(
        mut header: Header,
        kept: &[Record],
        delete_horizon: Option<i64>,
        config: &BatchConfig,
    ) -> io::Result<Self> {
        let shift =
            delete_horizon.map_or(0, |horizon| header.base_timestamp().wrapping_sub(horizon));
        let (mut plain, mut head) = (Vec::new(), Vec::new());
        for record in kept {
            head.clear();
            head.push(0);
            put_varlong(&mut head, record.timestamp_delta.wrapping_add(shift));
            put_varlong(&mut plain, (head.len() + record.rest.len()) as i64);
            plain.extend_from_slice(&head);
            plain.extend_from_slice(record.rest);
        }
        let newest = kept.iter().map(|record| header.timestamp_at(record.timestamp_delta)).max();
        header.set_max_timestamp(newest.unwrap_or(-1).max(-1), header.has_log_append_time());
        header.set_record_count(kept.len() as i32);
        if let Some(horizon) = delete_horizon {
            header.set_delete_horizon(horizon);
        }
        let codec = header.codec().filter(|_| !kept.is_empty()).unwrap_or(Codec::None);
        let records = if codec == Codec::None { plain } else { compress(codec, &plain, config)? };
        header.set_codec(codec);
        header.seal(&records);
        Ok(Self { header, records: records.into() })
    }
}
