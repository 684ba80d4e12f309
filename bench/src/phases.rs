//! Drives a load through its phases, and samples the CPU and memory of the processes involved.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use penstock_client::units::show_size;
use penstock_host::process::Usage;

use crate::Settings;
use crate::load::{Counts, Findings, Load, MS, Nanos, START_DELAY, nanos, seconds};
use crate::results::{Backlog, Measurements, Note};
use crate::temp_cluster::TempCluster;

const TICK: Nanos = 20 * MS;
const MAX_INTERVALS: Nanos = 120;
/// How long an interrupted run may go on reading its records back.
const INTERRUPTED_READ_BACK: Nanos = 5000 * MS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The run is waiting for the time given by `--start-at`.
    Waiting,
    WarmingUp,
    BuildingBacklog,
    Measuring,
    ReadingBack,
}

#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub phase: Phase,
    /// How much of the whole run is done, from 0 to 1.
    pub share: f64,
    /// The produce rate over the latest interval of the timeline.
    pub records_per_second: f64,
}

pub(crate) struct PhaseDriver<'a> {
    load: Load,
    settings: &'a Settings,
    own: Option<(&'a mut TempCluster, u64)>,
    brokers: Usage,
    generator: Usage,
    interval: Nanos,
    marks: Vec<f64>,
    /// The number of acknowledged records at the latest CPU sample.
    acknowledged: u64,
    progress: Progress,
    drain: Option<Drain>,
    interrupted_at: Option<Nanos>,
    notes: Vec<Note>,
}

/// A backlog that is being read.
struct Drain {
    since: Nanos,
    consumed_before: u64,
    unread: u64,
    result: Option<Backlog>,
}

/// The shortest round interval that keeps the timeline within `MAX_INTERVALS` points.
pub(crate) fn timeline_interval(settings: &Settings) -> Nanos {
    // Without a set rate, a rough guess at the throughput is good enough.
    let bytes_per_second =
        settings.rate.map_or(5e8, |rate| rate as f64 * settings.record_bytes as f64);
    let building = settings.backlog_bytes as f64 / bytes_per_second;
    let length = nanos(settings.warmup_seconds + building + settings.duration_seconds);
    let least = length / MAX_INTERVALS;
    let mut round = [100, 250, 500, 1000, 2000, 5000, 10_000, 30_000].map(|ms| ms * MS).into_iter();
    round.find(|interval| *interval >= least).unwrap_or(least.next_multiple_of(60_000 * MS))
}

fn free_bytes(cluster: &TempCluster) -> Result<u64> {
    let space = nix::sys::statvfs::statvfs(cluster.dir()).context("cannot read the free space")?;
    Ok(space.blocks_available() * space.fragment_size())
}

impl<'a> PhaseDriver<'a> {
    pub fn new(
        load: Load,
        settings: &'a Settings,
        pids: &[i32],
        own: Option<&'a mut TempCluster>,
    ) -> Result<Self> {
        let reserve = own.as_deref().map(free_bytes).transpose()?.map(|free| free / 4);
        Ok(Self {
            load,
            settings,
            own: own.zip(reserve),
            brokers: Usage::of(pids),
            generator: Usage::of(&[std::process::id().cast_signed()]),
            interval: timeline_interval(settings),
            marks: Vec::new(),
            acknowledged: 0,
            progress: Progress { phase: Phase::Waiting, share: 0.0, records_per_second: 0.0 },
            drain: None,
            interrupted_at: None,
            notes: Vec::new(),
        })
    }

    pub fn run(mut self, show: &mut dyn FnMut(Progress)) -> Result<Measurements> {
        let settings = self.settings;
        let (start, duration) = (nanos(settings.warmup_seconds), nanos(settings.duration_seconds));
        if settings.backlog_bytes == 0 {
            self.load.control().end_by(start + duration);
        }
        self.load.control().set_reading(settings.consumers > 0);
        while self.load.control().until_origin() > START_DELAY {
            self.tick(Nanos::MAX, show)?;
        }
        std::thread::sleep(self.load.control().until_origin());
        self.progress.phase = Phase::WarmingUp;
        while self.load.control().now() < start {
            self.tick(start, show)?;
        }
        let before = [self.generator.cpu_seconds(), self.brokers.cpu_seconds()];
        if settings.backlog_bytes > 0 {
            self.build_backlog(show)?;
            self.load.control().end_by(self.load.control().now() + duration);
        }
        self.progress.phase = Phase::Measuring;
        while self.load.control().now() < self.load.control().end() {
            self.tick(self.load.control().end(), show)?;
        }
        let after = [self.generator.cpu_seconds(), self.brokers.cpu_seconds()];
        self.marks.push(after[1]);

        self.progress.phase = Phase::ReadingBack;
        self.read_back(show)?;
        if self.brokers.any_has_exited && self.own.is_none() {
            let text = "A process named by --broker-pid has ended, and counts only until then.";
            self.notes.push(Note::new("node_ended", text.into()));
        }
        let backlog =
            self.drain.take().map(|drain| drain.result.unwrap_or_else(|| self.drained(&drain)));
        let control = self.load.control();
        let (started_at_unix_ms, end, errors) =
            (control.origin_unix_ms(), control.end(), control.errors());
        let Findings { meters, tally, committed } = self.load.finish()?;
        Ok(Measurements {
            started_at_unix_ms,
            window: start..end,
            interval: self.interval,
            meters,
            tally,
            committed,
            errors,
            generator_cpu_seconds: after[0] - before[0],
            broker_cpu_seconds: after[1] - before[1],
            broker_cpu_marks: self.marks,
            broker_memory_bytes: self.brokers.peak_memory_bytes,
            backlog,
            notes: self.notes,
        })
    }

    fn read_back(&mut self, show: &mut dyn FnMut(Progress)) -> Result<()> {
        while let counts = self.tick(Nanos::MAX, show)?
            && !self.load.has_read_all(counts)
        {
            let control = self.load.control();
            if self.interrupted_at.is_some_and(|at| control.now() > at + INTERRUPTED_READ_BACK) {
                let text = "Not every record was read back. The check covers those that were.";
                self.notes.push(Note::new("unchecked", text.into()));
                break;
            }
            control.set_reading(self.settings.consumers > 0 || self.load.has_written_all(counts));
        }
        Ok(())
    }

    /// An interrupt ends the measurement early. Before the measurement, it fails the run.
    fn watch_for_interrupt(&mut self) -> Result<()> {
        let (interrupt, control) = (penstock_host::check_interrupt(), self.load.control());
        if !matches!(self.progress.phase, Phase::Measuring | Phase::ReadingBack) {
            return interrupt;
        }
        if interrupt.is_err() && self.interrupted_at.is_none() {
            let now = *self.interrupted_at.insert(control.now());
            if now < control.end() {
                control.end_by(now + 1);
                let text = "The run was interrupted, and has the figures of the time before that.";
                self.notes.push(Note::new("interrupted", text.into()));
            }
        }
        Ok(())
    }

    /// The consumer lag of the average subscription, in records.
    fn unread(&self, counts: Counts) -> u64 {
        counts.acknowledged.saturating_sub(counts.consumed / u64::from(self.settings.subscriptions))
    }

    /// How many records open transactions may hold back from the consumers, at the rate so far.
    fn uncommitted(&self, counts: Counts) -> u64 {
        let interval = self.settings.transaction_seconds();
        (counts.acknowledged as f64 * interval / seconds(self.load.control().now())) as u64
    }

    fn build_backlog(&mut self, show: &mut dyn FnMut(Progress)) -> Result<()> {
        self.progress.phase = Phase::BuildingBacklog;
        self.load.control().set_reading(false);
        let wanted = self.settings.backlog_bytes.div_ceil(self.settings.record_bytes as u64);
        loop {
            let counts = self.tick(Nanos::MAX, show)?;
            let (unread, control) = (self.unread(counts), self.load.control());
            self.progress.share = unread as f64 / wanted as f64;
            if unread >= wanted {
                control.set_reading(true);
                let (since, consumed_before) = (control.now(), counts.consumed);
                self.drain = Some(Drain { since, consumed_before, unread, result: None });
                return Ok(());
            }
        }
    }

    fn drained(&self, drain: &Drain) -> Backlog {
        let (control, size) = (self.load.control(), self.settings.record_bytes as u64);
        let drain_seconds = seconds(control.now() - drain.since);
        let read = (control.counts().consumed - drain.consumed_before) * size;
        Backlog {
            bytes: drain.unread * size,
            drain_seconds,
            mib_per_second: read as f64 / f64::from(1 << 20) / drain_seconds,
            drained_under_load: control.now() < control.end(),
        }
    }

    /// Takes any samples that are due, and then sleeps briefly, but not past `until`.
    fn tick(&mut self, until: Nanos, show: &mut dyn FnMut(Progress)) -> Result<Counts> {
        self.watch_for_interrupt()?;
        let counts = self.load.poll()?;
        self.watch_own_cluster()?;
        let (now, end) = (self.load.control().now(), self.load.control().end());
        let is_marking = !matches!(self.progress.phase, Phase::Waiting | Phase::ReadingBack);
        while is_marking && self.marks.len() as u64 * self.interval <= now.min(end - 1) {
            self.marks.push(self.brokers.cpu_seconds());
            self.brokers.sample_memory();
            let added = counts.acknowledged
                - std::mem::replace(&mut self.acknowledged, counts.acknowledged);
            self.progress.records_per_second = added as f64 / seconds(self.interval);
        }
        // The backlog counts as drained at 1%, since the newest records are always in flight.
        if let Some(drain) = self.drain.as_ref().filter(|drain| drain.result.is_none())
            && self.unread(counts) <= drain.unread / 100 + self.uncommitted(counts)
        {
            self.drain = Some(Drain { result: Some(self.drained(drain)), ..*drain });
        }
        if end < Nanos::MAX {
            self.progress.share = now as f64 / end as f64;
        }
        show(Progress { share: self.progress.share.min(1.0), ..self.progress });
        let next_mark = if is_marking { self.marks.len() as u64 * self.interval } else { until };
        let pause = until.min(next_mark).saturating_sub(self.load.control().now()).min(TICK);
        std::thread::sleep(Duration::from_nanos(pause));
        Ok(counts)
    }

    fn watch_own_cluster(&mut self) -> Result<()> {
        let Some((cluster, reserve)) = &mut self.own else { return Ok(()) };
        while let Some((id, cause)) = cluster.next_exit()? {
            ensure!(!cluster.processes.pids().is_empty(), "node {id} has ended: {cause}");
            self.notes
                .push(Note::new("node_ended", format!("Node {id} ended during the run: {cause}.")));
        }
        let (control, free) = (self.load.control(), free_bytes(cluster)?);
        if free >= *reserve || control.now() >= control.end() {
            return Ok(());
        }
        let full = format!(
            "has used three quarters of the free space in {}, which leaves {}",
            cluster.dir().parent().unwrap_or(cluster.dir()).display(),
            show_size(free)
        );
        if self.progress.phase != Phase::Measuring {
            bail!("the run {full}. Choose a larger disk with --data-dir, or set a lower --rate");
        }
        control.end_by(control.now());
        let text = format!("The run ended early: it {full}. --data-dir chooses another disk.");
        self.notes.push(Note::new("cut_short", text));
        Ok(())
    }
}
