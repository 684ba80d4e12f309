//! Reports which parts of each partition are in the page cache, how much history they cover, and
//! when each consumer group will fall out of the cache. No log data is read.

mod directory;
mod forecast;
mod log;
mod remote;
mod report;

pub use penstock_host::memory::headroom_bytes;

pub use directory::scan_directory;
pub use forecast::{Groups, OffsetSnapshot};
pub use log::{Anchor, ScannedLog, Segment};
pub use remote::{fetch_report, http_listener_of};
pub use report::{
    ClientHits, GroupOutlook, GroupPosition, Hits, Outlook, PartitionReport, Report, TopicHits,
};
