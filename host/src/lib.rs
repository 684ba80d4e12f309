//! What Penstock asks of the Linux host: CPUs, priorities, signals and page cache residency.

mod cpus;
mod priority;
pub mod residency;
mod signals;

pub use cpus::shard_cpus;
pub use priority::{lower_priority, run_only_when_idle, wake_promptly};
pub use signals::stop_signals;
