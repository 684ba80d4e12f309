//! Reports which parts of each partition are in the page cache, how much history they cover, and
//! when each consumer group will fall out of the cache. No log data is read.

mod directory;
mod eviction;
mod forecast;
mod log;
mod merge;
mod pace;
mod remote;
mod report;

pub use directory::scan_directory;
pub use forecast::Forecaster;
pub use log::{Anchor, Consumed, ScannedLog, Segment};
pub use remote::{Query, cluster_report, fetch_report};
pub use report::{
    ClientHits, GroupOutlook, GroupPosition, Hits, NodeSummary, Outlook, PartitionReport, Report,
    TopicHits, TopicTotal,
};
