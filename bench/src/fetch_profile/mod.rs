//! Measures what the page cache does for fetches, on a broker started for the purpose: hot and cold
//! reads by each send path, and the latency of tail reads with and without a backfill.

mod broker;
mod page;
mod reader;
mod tail;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use penstock_client::units::show_size;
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
    pub tail: [Tail; 2],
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
    let (cores, mut notes) = (Cores::split(None)?, Vec::new());
    step("Writing the backlog");
    let mut broker = ProfiledBroker::start(plan, &cores)?;
    let mut reads = Vec::new();
    // The default send path comes last, so that the tail is measured with it.
    for send_path in SEND_PATHS.into_iter().rev() {
        step(&format!("Reading by {send_path}"));
        broker.restart(send_path)?;
        let read = |is_hot| broker.read(send_path, is_hot, plan.duration / 4);
        reads.splice(..0, [read(true)?, read(false)?]);
    }
    let mut tail = |with_backfill, title| {
        step(title);
        tail::measure(&broker, &tail_settings, &cores, with_backfill, &mut notes)
    };
    let tail = [tail(false, "The tail alone")?, tail(true, "The tail beside a backfill")?];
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
