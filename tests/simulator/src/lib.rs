//! A deterministic simulator. From one seed it builds a cluster of the [`Shard`]s and [`Control`]s
//! that ship, puts it through faults under real Kafka traffic, and checks what Penstock promises.
//!
//! Nothing here reads a clock, a real disk or an unseeded generator, so a seed replays exactly.
//!
//! [`Shard`]: penstock_broker::Shard
//! [`Control`]: penstock_broker::Control

mod actor;
mod check;
mod client;
mod convergence;
mod environment;
mod faults;
mod logging;
mod node;
mod plan;
mod totals;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use check::{Checker, Failure};
pub use plan::Workload;
pub use totals::Totals;

#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    pub failure: Option<Failure>,
    /// A hash of every delivered frame, with its time and its connection.
    pub trace_hash: u64,
    pub totals: Totals,
}

/// Runs one seed on this thread. With `prints_trace`, the nodes' logs go to standard output.
pub fn run(seed: u64, workload: Workload, prints_trace: bool) -> Report {
    logging::begin(prints_trace);
    let mut world = world::World::new(seed, workload);
    let outcome = catch_unwind(AssertUnwindSafe(|| world.run())).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        Checker::Panic.fails(text.or(panic.downcast_ref().copied()).unwrap_or("no message"))
    });
    if prints_trace && outcome.is_err() {
        world.log_files();
    }
    let mut totals = std::mem::take(&mut world.env.totals);
    logging::count_into(&mut totals);
    Report { failure: outcome.err(), trace_hash: world.env.network.trace_hash, totals }
}
