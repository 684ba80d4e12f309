//! Which parts of each partition are in the page cache, how much history that is, and when each
//! group will fall out of it. Nothing here reads a byte of a log.

mod directory;
mod forecast;
mod log;
mod remote;
mod report;

pub use penstock_host::memory::headroom_bytes;

pub use directory::survey_directory;
pub use forecast::{Groups, Pace};
pub use log::{Anchor, Log, Segment, Surveyed};
pub use remote::{fetch_report, http_listener_of};
pub use report::{
    ClientHits, GroupOutlook, Hits, Outlook, PartitionReport, Reader, Report, TopicHits,
};
