//! The topic settings that decide which batches are valid, and how they are stored.

use crate::Codec;

/// Each field has the meaning of the topic setting that it is named after.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchConfig {
    pub max_message_bytes: u32,
    pub segment_bytes: u32,
    /// The topic's codec. `None` keeps the producer's codec.
    pub compression: Option<Codec>,
    /// The gzip level. -1 means the codec's default.
    pub gzip_level: i32,
    pub zstd_level: i32,
    pub log_append_time: bool,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
    pub compact: bool,
}

/// The default sets no limit, and uses each codec's usual level.
impl Default for BatchConfig {
    fn default() -> Self {
        Self {
            max_message_bytes: u32::MAX,
            segment_bytes: u32::MAX,
            compression: None,
            gzip_level: -1,
            zstd_level: 3,
            log_append_time: false,
            timestamp_before_max_ms: i64::MAX,
            timestamp_after_max_ms: i64::MAX,
            compact: false,
        }
    }
}
