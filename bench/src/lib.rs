//! Measures any broker that speaks Kafka's protocol, and shows what faults cost on a local cluster.

mod check;
mod cluster;
mod conductor;
mod cores;
pub mod drill;
pub mod fetch_profile;
mod host;
mod interrupt;
mod load;
pub mod omb;
pub mod results;
mod run;
mod search;
mod settings;
mod text_file;
mod topics;
mod usage;

pub use check::Tally;
pub use cluster::{Cluster, default_data_dir, free_addresses, node_command};
pub use conductor::{Phase, Progress};
pub use cores::{Cores, confine};
pub use host::Host;
pub use interrupt::{catch_interrupts, check as check_interrupt};
pub use run::{Plan, Target, run};
pub use search::find_max;
pub use settings::{Acks, Settings};
pub use usage::Usage;
