//! Measures any broker that speaks Kafka's protocol, and shows what faults cost on a local cluster.

mod check;
mod cores;
pub mod drill;
pub mod fetch_profile;
mod figures;
mod host;
mod load;
pub mod omb;
pub mod page;
mod phases;
pub mod results;
mod run;
mod search;
mod series;
mod settings;
mod temp_cluster;
mod text_file;
mod topics;

pub use check::Tally;
pub use cores::Cores;
pub use host::Host;
pub use load::COMMIT_INTERVAL_MS;
pub use phases::{Phase, Progress};
pub use run::{Plan, Target, run};
pub use series::{Series, Setup};
pub use settings::{Acks, GroupProtocol, Settings};
pub use temp_cluster::default_data_dir;
