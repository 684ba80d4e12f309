//! Measures what the page cache does for fetches, on a broker started for the purpose: hot and cold
//! reads by each send path, and the latency of tail reads with and without a backfill.

mod broker;
pub mod cliff;
mod page;
mod reader;
mod tail;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use penstock_client::units::show_size;
use penstock_host::check_interrupt;
use serde::Serialize;

use crate::results::{Latency, LatencyHistogram, MIB};
use crate::{Cores, Host};
use broker::ProfiledBroker;
pub use broker::RECORD_BYTES;
pub use page::{page, read_table, tail_table};

const FORMAT_VERSION: u32 = 1;
const SEND_PATHS: [&str; 3] = ["sendfile", "splice", "copy"];
const LEAST_BYTES: u64 = 16 << 20;
/// Hot reads loop over at most this many bytes, so that they stay cached under a memory limit.
const HOT_BYTES: u64 = 256 << 20;

pub struct Plan {
    /// The directory in which the broker's temporary directory is created.
    pub dir: PathBuf,
    pub size_bytes: u64,
    /// The length of each tail measurement. Each read measurement takes a quarter of this time.
    pub duration: Duration,
    /// The produce rate of the tail measurements, in records of 1 KiB a second.
    pub rate: u64,
}

/// A profile's results. The field names are `--json` keys, and never change.
#[derive(Serialize)]
pub struct Profile {
    pub format_version: u32,
    pub host: Host,
    pub broker_cpus: Vec<usize>,
    pub client_cpus: Vec<usize>,
    pub size_bytes: u64,
    pub rate: u64,
    pub duration_seconds: f64,
    pub reads: Vec<Reads>,
    /// The tail measurement without a backfill, then the one with a backfill.
    pub tail: Vec<Tail>,
    pub notes: Vec<String>,
}

/// The results of one reader that keeps one fetch of 1 MiB in flight.
#[derive(Serialize)]
pub struct Reads {
    pub send_path: &'static str,
    /// The state of the page cache: `hot` or `cold`.
    pub cache: &'static str,
    pub bytes: u64,
    pub mib_per_second: f64,
    pub broker_cpu_seconds_per_gib: f64,
    pub latency_ms: Latency,
    /// The page cache hit rate, as the broker counts it.
    pub hit_rate: Option<f64>,
}

#[derive(Serialize)]
pub struct Tail {
    pub with_backfill: bool,
    pub produce_latency_ms: Latency,
    pub end_to_end_latency_ms: Latency,
    pub hit_rate: Option<f64>,
    pub backfill_mib_per_second: Option<f64>,
    pub backfill_hit_rate: Option<f64>,
    pub end_to_end_histogram_us: LatencyHistogram,
}

/// Runs the profile, and passes `step` the title of each step. Only the main thread may call this.
pub fn profile(plan: &Plan, step: &mut dyn FnMut(&str)) -> Result<Profile> {
    ensure!(plan.size_bytes >= LEAST_BYTES, "--size must be at least {}", show_size(LEAST_BYTES));
    let tail_settings = tail::settings(plan)?;
    let tail_bytes = plan.rate as f64 * RECORD_BYTES as f64 * (plan.duration.as_secs_f64() + 1.0);
    let needed = plan.size_bytes.saturating_add((2.0 * tail_bytes) as u64);
    broker::check_space(&plan.dir, needed, "Lower --size")?;
    let (cores, mut notes) = (Cores::split(None)?, Vec::new());
    step("Writing the backlog");
    let mut broker = ProfiledBroker::start(&plan.dir, &cores, &[])?;
    broker.fill(plan.size_bytes, step)?;
    let (mut reads, mut tail) = (Vec::new(), Vec::new());
    let mut measure = || {
        // The default send path comes last, so that the tail is measured with it.
        for send_path in SEND_PATHS.into_iter().rev() {
            step(&format!("Reading by {send_path}"));
            broker.restart(send_path)?;
            let read = |is_hot| broker.read(send_path, is_hot, plan.duration / 4);
            reads.splice(..0, [read(true)?, read(false)?]);
        }
        for (with_backfill, title) in
            [(false, "The tail alone"), (true, "The tail beside a backfill")]
        {
            step(title);
            tail.push(tail::measure(&broker, &tail_settings, &cores, with_backfill, &mut notes)?);
            check_interrupt()?;
        }
        Ok(())
    };
    let outcome = measure();
    keep_if_interrupted(outcome, !reads.is_empty(), &mut notes)?;
    if reads.iter().any(|one| one.cache == "cold" && one.hit_rate > Some(0.5)) {
        let why = "The cold reads came from memory: this filesystem keeps its pages. Choose a disk \
                   with --data-dir.";
        notes.push(why.into());
    }
    notes.dedup();
    Ok(Profile {
        format_version: FORMAT_VERSION,
        host: Host::this(),
        broker_cpus: cores.brokers,
        client_cpus: cores.generator,
        size_bytes: plan.size_bytes,
        rate: plan.rate,
        duration_seconds: plan.duration.as_secs_f64(),
        reads,
        tail,
        notes,
    })
}

/// Turns an interrupt into a note, if anything has been measured.
fn keep_if_interrupted(outcome: Result<()>, has_any: bool, notes: &mut Vec<String>) -> Result<()> {
    if outcome.is_err() && has_any && check_interrupt().is_err() {
        notes.push("The profile was interrupted, and has what was measured before that.".into());
        return Ok(());
    }
    outcome
}
