//! What Penstock asks of the Linux host: CPUs, cgroups, `/proc`, priorities, signals, page cache
//! residency and child processes.

pub mod cgroup;
pub mod cpu_list;
pub mod cpus;
pub mod local_cluster;
pub mod memory;
mod memory_limit;
pub mod mounts;
pub mod network_cards;
pub mod numa;
mod priority;
pub mod process;
pub mod residency;
mod root;
mod shard_cpus;
mod signals;
mod suspended_threads;

pub use memory_limit::MemoryLimit;
pub use priority::{lower_priority, lower_priority_for_bulk, run_only_when_idle, wake_promptly};
pub use root::Root;
pub use shard_cpus::{ShardCpu, ShardSettings, pins_shards, shard_cpus, usable_cpus};
pub use signals::{catch_interrupts, check_interrupt, stop_signals};
pub use suspended_threads::SuspendedThreads;
