//! The benchmark's load at a set rate, alone or beside a reader that takes the backlog from the
//! disk as fast as it can.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::broker::ProfiledBroker;
use super::reader::{self, Reader};
use super::{MIB, Plan, Tail};
use crate::{Cores, Settings, Target};

/// The codes of the benchmark's notes that also apply to the profile.
const RELEVANT_NOTES: [&str; 4] =
    ["generator_limited", "rate_not_held", "shared_cores", "debug_build"];

pub(super) fn settings(plan: &Plan) -> Result<Settings> {
    let settings = Settings {
        rate: Some(plan.rate),
        duration_seconds: plan.duration.as_secs_f64(),
        warmup_seconds: (plan.duration / 4).min(Duration::from_secs(1)).as_secs_f64(),
        ..Settings::default()
    };
    settings.check().map(|()| settings)
}

pub(super) fn measure(
    broker: &ProfiledBroker,
    settings: &Settings,
    cores: &Cores,
    with_backfill: bool,
    notes: &mut Vec<String>,
) -> Result<Tail> {
    let (bootstrap, pids) = (vec![broker.address.clone()], broker.pids());
    let target = Target::Running { bootstrap, pids, dialer: Default::default() };
    let (settings, cores, is_over) = (settings.clone(), cores.clone(), AtomicBool::new(false));
    let plan = crate::Plan { settings, target, cores, start_at: None };
    broker.evict()?;
    let ((run, speed), [hit_rate, backfill_hit_rate]) =
        broker.with_hit_rates([crate::load::CLIENT_ID, reader::CLIENT_ID], || {
            std::thread::scope(|scope| {
                let reader = with_backfill.then(|| scope.spawn(|| backfill(broker, &is_over)));
                let run = crate::run(&plan, &mut |_| {});
                is_over.store(true, Relaxed);
                let speed = reader.map(|reader| reader.join().expect("a panic ends the process"));
                Ok((run?, speed.transpose()?))
            })
        })?;
    let is_intact = !run.violated_guarantee();
    ensure!(is_intact, "records at the tail were lost, repeated, reordered or corrupted");
    let relevant = run.notes.into_iter().filter(|note| RELEVANT_NOTES.contains(&&*note.code));
    let new: Vec<_> = relevant.map(|note| note.text).filter(|text| !notes.contains(text)).collect();
    notes.extend(new);
    let measured = run.end_to_end_latency_ms.zip(run.histograms.end_to_end_us);
    let (end_to_end_latency_ms, end_to_end_histogram_us) =
        measured.context("nothing was read at the tail")?;
    Ok(Tail {
        with_backfill,
        produce_latency_ms: run.produce_latency_ms,
        end_to_end_latency_ms,
        hit_rate,
        backfill_mib_per_second: speed,
        backfill_hit_rate,
        end_to_end_histogram_us,
    })
}

/// Reads the backlog from the disk until `is_over` is set, and returns the speed in MiB/s.
fn backfill(broker: &ProfiledBroker, is_over: &AtomicBool) -> Result<f64> {
    // This thread shares the clients' CPUs, and any delay that it caused them would count as broker
    // latency.
    penstock_host::run_only_when_idle();
    let (started, mut bytes) = (Instant::now(), 0);
    loop {
        let mut reader = Reader::connect(&broker.address)?;
        while reader.offset < broker.records {
            bytes += reader.fetch()?;
            if is_over.load(Relaxed) {
                return Ok((bytes as f64 / MIB / started.elapsed().as_secs_f64()).round());
            }
        }
        broker.evict()?;
    }
}
