//! Measures a consumer that catches up, at lags from well inside memory to well past it, with and
//! without backfill protection. Each lag gets a new broker and a new log, so that the page cache is
//! as ingest alone leaves it.

mod page;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use penstock_client::units::show_size;
use penstock_host::process::device_read_bytes;
use penstock_host::{MemoryLimit, check_interrupt};
use serde::Serialize;

use super::broker::{ProfiledBroker, check_space};
use super::reader::{self, Reader};
use super::{FORMAT_VERSION, RECORD_BYTES, keep_if_interrupted};
use crate::load::{self, Findings, Load, LoadSpec, MS};
use crate::results::{Latency, LatencyHistogram, MIB};
use crate::temp_cluster::is_on_tmpfs;
use crate::{Cores, Host, Settings, topics};
pub use page::{page, table};

/// The default lags, in quarters of the memory.
const LAG_QUARTERS: [u64; 7] = [1, 2, 3, 4, 6, 8, 16];
const LEAST_LAG: u64 = 4 << 20;
const LEAST_MEMORY: u64 = 128 << 20;
/// The tail's first records wait for their segments to be made, which would outweigh a short catch-up.
const TAIL_WARMUP: Duration = Duration::from_millis(300);
/// The length of an interval of the tail's timeline, which the profile does not use.
const TAIL_INTERVAL: u64 = 60_000 * MS;

pub struct Plan {
    /// The directory in which the brokers' temporary directories are created.
    pub dir: PathBuf,
    /// A limit on the broker's memory, page cache included.
    pub memory_bytes: Option<u64>,
    /// The lags in bytes. Without any, they follow from the memory.
    pub lags: Vec<u64>,
    /// The produce rate at the tail, in records of 1 KiB a second.
    pub rate: u64,
}

/// The field names are `--json` keys, and never change.
#[derive(Serialize)]
pub struct Cliff {
    pub format_version: u32,
    pub host: Host,
    pub broker_cpus: Vec<usize>,
    pub client_cpus: Vec<usize>,
    pub memory_bytes: u64,
    pub rate: u64,
    pub points: Vec<CatchUp>,
    pub notes: Vec<String>,
}

/// One reader's way from a lag to the end of its log, with one fetch of 1 MiB in flight.
#[derive(Serialize)]
pub struct CatchUp {
    pub lag_bytes: u64,
    pub backfill_protection: bool,
    pub mib_per_second: f64,
    pub fetch_latency_ms: Latency,
    pub hit_rate: Option<f64>,
    pub device_read_bytes: Option<u64>,
    /// The end-to-end latency of another topic's records meanwhile.
    pub tail_latency_ms: Latency,
    pub tail_hit_rate: Option<f64>,
}

/// Runs the profile, and passes `step` the title of each step. Only the main thread may call this.
pub fn profile(plan: &Plan, step: &mut dyn FnMut(&str)) -> Result<Cliff> {
    let (host, cores) = (Host::this(), Cores::split(None)?);
    let usable = host.memory_bytes.context("cannot tell how much memory this machine has")?;
    let memory_bytes = plan.memory_bytes.unwrap_or(usable);
    let [least, most] = [LEAST_MEMORY, usable].map(show_size);
    ensure!(
        (LEAST_MEMORY..=usable).contains(&memory_bytes),
        "--memory must be from {least} to {most}"
    );
    let mut lags = plan.lags.clone();
    lags.extend(
        LAG_QUARTERS.map(|it| memory_bytes / 4 * it).iter().filter(|_| plan.lags.is_empty()),
    );
    lags.sort_unstable();
    lags.dedup();
    ensure!(lags[0] >= LEAST_LAG, "--lags must be at least {}", show_size(LEAST_LAG));
    ensure!(
        !is_on_tmpfs(&plan.dir),
        "{} is in memory. Choose a disk with --data-dir",
        plan.dir.display()
    );
    check_space(&plan.dir, lags[lags.len() - 1], "Set a lower --memory or shorter --lags")?;
    let tail = Settings {
        rate: Some(plan.rate),
        warmup_seconds: TAIL_WARMUP.as_secs_f64(),
        ..Settings::default()
    };
    tail.check()?;
    let limit = plan.memory_bytes.map(MemoryLimit::new).transpose().context(
        "--memory needs the right to make a cgroup. Without it, run the profile under \
         `systemd-run --user --scope -p MemoryMax=SIZE`",
    )?;

    let (mut points, mut notes) = (Vec::new(), Vec::new());
    let mut cases = lags.iter().flat_map(|lag| [(*lag, true), (*lag, false)]).zip(1..);
    let outcome = cases.try_for_each(|((lag, is_protected), number)| {
        let (size, count) = (show_size(lag), 2 * lags.len());
        let protection = if is_protected { "with" } else { "without" };
        step(&format!("{number} of {count}: a lag of {size}, {protection} backfill protection"));
        let setting = [("backfill.protection.enable".into(), is_protected.to_string())];
        let mut broker = ProfiledBroker::start(&plan.dir, &cores, &setting)?;
        limit.iter().try_for_each(|limit| limit.add(broker.pids()[0]))?;
        broker.fill(lag, step)?;
        points.push(measure(&broker, lag, is_protected, &tail, &cores)?);
        Ok(())
    });
    keep_if_interrupted(outcome, !points.is_empty(), &mut notes)?;
    notes.extend(crate::results::debug_build());
    let Cores { brokers: broker_cpus, generator: client_cpus } = cores;
    let (format_version, rate) = (FORMAT_VERSION, plan.rate);
    Ok(Cliff { format_version, host, broker_cpus, client_cpus, memory_bytes, rate, points, notes })
}

/// Reads the whole backlog once, beside a load at the tail of another topic.
fn measure(
    broker: &ProfiledBroker,
    lag_bytes: u64,
    backfill_protection: bool,
    settings: &Settings,
    cores: &Cores,
) -> Result<CatchUp> {
    let (mut client, topics) = (broker.client()?, topics::names(1));
    topics::create(&mut client, &topics, settings)?;
    let (cpus, interval) = (&cores.generator, TAIL_INTERVAL);
    let spec = LoadSpec { settings, topics: &topics, cpus, interval, start_at: None };
    let mut tail = Load::start(&mut client, spec)?;
    tail.control().set_reading(true);
    std::thread::sleep(tail.control().until_origin() + TAIL_WARMUP);

    let device_reads = || device_read_bytes(broker.pids()[0]);
    let (before, address, records) = (device_reads(), &broker.address, broker.records);
    let ((spent, latencies), [hit_rate, tail_hit_rate]) =
        broker.with_hit_rates([reader::CLIENT_ID, load::CLIENT_ID], || {
            let catch_up = || catch_up(Reader::connect(address)?, records);
            std::thread::scope(|scope| {
                scope.spawn(catch_up).join().expect("a panic ends the process")
            })
        })?;
    let device_read_bytes = device_reads().zip(before).map(|(after, before)| after - before);

    tail.control().end_by(tail.control().now());
    while let counts = tail.poll()?
        && !tail.has_read_all(counts)
    {
        check_interrupt()?;
        std::thread::sleep(Duration::from_millis(2));
    }
    let Findings { meters, tally, .. } = tail.finish()?;
    ensure!(!tally.is_damaged(), "records at the tail were lost, repeated, reordered or corrupted");
    let parts: Vec<_> =
        meters.into_iter().map(|it| LatencyHistogram(it.consumed.latency)).collect();
    let mib = records as f64 * RECORD_BYTES as f64 / MIB;
    Ok(CatchUp {
        lag_bytes,
        backfill_protection,
        mib_per_second: (mib / spent.as_secs_f64()).round(),
        fetch_latency_ms: latencies.latency(),
        hit_rate,
        device_read_bytes,
        tail_latency_ms: LatencyHistogram::sum(parts.iter()).latency(),
        tail_hit_rate,
    })
}

/// Fetches up to the offset `end`, and returns the time that took and the latency of each fetch.
fn catch_up(mut reader: Reader, end: i64) -> Result<(Duration, LatencyHistogram)> {
    // This thread shares the tail's CPUs, and any delay that it caused would count as broker latency.
    penstock_host::run_only_when_idle();
    let (started, mut latencies) = (Instant::now(), LatencyHistogram::empty());
    while reader.offset < end {
        check_interrupt()?;
        let sent = Instant::now();
        reader.fetch()?;
        latencies.record(sent.elapsed());
    }
    Ok((started.elapsed(), latencies))
}
