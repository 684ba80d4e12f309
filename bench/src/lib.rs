//! Measures any broker that speaks Kafka's protocol, and shows what faults cost on a local cluster.

mod check;
mod cores;
pub mod drill;
pub mod fetch_profile;
mod host;
mod load;
pub mod omb;
mod phases;
pub mod results;
mod run;
mod search;
mod settings;
mod temp_cluster;
mod text_file;
mod topics;

pub use check::Tally;
pub use cores::Cores;
pub use host::Host;
pub use phases::{Phase, Progress};
pub use run::{Plan, Target, run};
pub use search::find_max;
pub use settings::{Acks, Settings};
pub use temp_cluster::default_data_dir;
