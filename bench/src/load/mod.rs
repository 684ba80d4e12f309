//! The load generator. It runs one pinned thread for each CPU, and the threads share no client and
//! take no lock except in a rebalance, or to check a share group's records.

mod accumulator;
mod batch;
mod compressor;
mod connection;
mod consumer;
mod coordinator;
mod cursor;
mod member;
mod meter;
mod partition_queue;
mod pending_socket;
mod produce_request;
mod producer;
mod record;
mod routes;
mod run_control;
mod setup;
mod share_session;
mod socket;
mod transaction;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use penstock_client::{Client, Dialer, TopicPartition};

use crate::Settings;
use crate::check::Tally;
use cursor::Subscription;
pub use member::COMMIT_INTERVAL_MS;
pub use meter::Throttle;
pub(crate) use meter::{Meter, Series};
use record::Payloads;
use routes::Router;
pub use run_control::ErrorSeen;
pub(crate) use run_control::{Counts, RunControl};
use worker::Worker;

/// Nanoseconds: either a duration, or a time counted from the start of the run.
pub(crate) type Nanos = u64;

pub(crate) const MS: Nanos = 1_000_000;
pub(crate) const CLIENT_ID: &str = "penstock-bench";
/// The wait before a failed request or connection is retried.
const BACKOFF: Nanos = 50 * MS;
/// The Java consumer's default `fetch.max.wait.ms` and `fetch.max.bytes`.
const MAX_FETCH_WAIT: Nanos = 500 * MS;
const MAX_FETCH_BYTES: i32 = 50 << 20;
/// The delay before a run's clock starts, which gives the threads time to start.
pub(crate) const START_DELAY: Duration = Duration::from_millis(20);
/// The shortest time without progress after which a run fails, once its writes should have ended.
const MIN_STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the groups may take to settle before a run.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(90);

pub(crate) fn nanos(seconds: f64) -> Nanos {
    (seconds * 1e9).round() as Nanos
}

pub(crate) fn seconds(nanos: Nanos) -> f64 {
    nanos as f64 / 1e9
}

struct Shared {
    settings: Settings,
    topics: Vec<String>,
    subscriptions: Vec<Subscription>,
    payloads: Payloads,
    router: Router,
    dialer: Dialer,
    control: RunControl,
    request_timeout: Nanos,
}

/// A running load generator. Its `RunControl` says when the producers stop and whether the
/// consumers read.
pub(crate) struct Load {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<Result<Worker>>>,
    /// The latest counts, and when they last changed.
    progress: (Counts, Nanos),
}

/// What a load has measured and found.
pub(crate) struct Findings {
    /// Each thread's measurements.
    pub meters: Vec<Meter>,
    pub tally: Tally,
    /// The offsets that each group's coordinator last acknowledged.
    pub committed: BTreeMap<String, BTreeMap<TopicPartition, i64>>,
}

pub(crate) struct LoadSpec<'a> {
    pub settings: &'a Settings,
    pub topics: &'a [String],
    pub cpus: &'a [usize],
    /// The length of one interval of the timeline.
    pub interval: Nanos,
    pub start_at: Option<SystemTime>,
}

impl Load {
    pub fn start(client: &mut Client, spec: LoadSpec) -> Result<Self> {
        let LoadSpec { settings, topics, cpus, interval, start_at } = spec;
        let producers = topics.len() * usize::from(settings.producers);
        let readers = usize::from(settings.subscriptions) * settings.readers() as usize;
        let clients = producers + topics.len() * readers;
        let cpus = &cpus[..cpus.len().min(clients)];
        // If the limit stays too low, the connection that exceeds it reports the error.
        let _ = getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
        let subscriptions = (0..topics.len()).flat_map(|topic| {
            let groups = crate::topics::groups(&topics[topic], settings);
            groups.map(move |group| Subscription::new(topic, group, settings))
        });
        let shared = Arc::new(Shared {
            settings: settings.clone(),
            topics: topics.into(),
            subscriptions: subscriptions.collect(),
            payloads: Payloads::new(settings)?,
            router: Router::start(client, topics, settings.partitions)?,
            dialer: client.dialer().clone(),
            control: RunControl::new(cpus.len()),
            request_timeout: nanos(settings.request_timeout_ms / 1e3),
        });
        let meter = || Meter::new(nanos(settings.warmup_seconds), interval);
        let workers = cpus.iter().map(|_| Worker::new(meter(), shared.router.routes()));
        let mut workers: Vec<_> = workers.collect();
        setup::add_clients(&mut workers, client, &shared)?;
        workers.iter_mut().try_for_each(|worker| worker.connect(&shared.dialer))?;

        let mut load = Self { shared, threads: Vec::new(), progress: Default::default() };
        for (index, (worker, &cpu)) in workers.into_iter().zip(cpus).enumerate() {
            let shared = load.shared.clone();
            let thread = std::thread::Builder::new().name(format!("load-{index}"));
            let thread = thread.spawn(move || worker.run(index, cpu, &shared));
            load.threads.push(thread.context("cannot start a thread")?);
        }
        load.await_assignments((clients - producers) as u64)?;
        let delay = start_at.map_or(Ok(START_DELAY), |time| time.duration_since(SystemTime::now()));
        let delay = delay.map_err(|late| {
            anyhow!("--start-at was {:.1?} ago when the clients were ready", late.duration())
        })?;
        load.control().schedule(delay);
        Ok(load)
    }

    /// Waits until every partition has a consumer and every consumer its share, so that a run does
    /// not measure how its groups form.
    fn await_assignments(&mut self, consumers: u64) -> Result<()> {
        let (started, is_share) = (Instant::now(), self.shared.settings.is_share());
        let lacks_owners = |it: &Subscription| !is_share && !it.unowned().is_empty();
        while self.poll()?.settled_consumers < consumers
            || self.shared.subscriptions.iter().any(lacks_owners)
        {
            penstock_host::check_interrupt()?;
            ensure!(
                started.elapsed() < SETTLE_TIMEOUT,
                "the consumer groups have not settled in {SETTLE_TIMEOUT:?}. Errors seen: {}",
                self.error_names()
            );
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    fn error_names(&self) -> String {
        let errors: Vec<_> = self.control().errors().into_iter().map(|error| error.name).collect();
        if errors.is_empty() { "none".into() } else { errors.join(", ") }
    }

    pub fn control(&self) -> &RunControl {
        &self.shared.control
    }

    pub fn threads(&self) -> usize {
        self.threads.len()
    }

    /// Returns the current counts. Fails if a thread has failed, or the cluster has stopped making
    /// progress.
    pub fn poll(&mut self) -> Result<Counts> {
        if let Some(ended) = self.threads.iter().position(JoinHandle::is_finished) {
            join(self.threads.remove(ended))?;
        }
        let control = &self.shared.control;
        let (counts, now) = (control.counts(), control.now());
        if counts != self.progress.0 {
            self.progress = (counts, now);
        }
        let stall_timeout = MIN_STALL_TIMEOUT
            .max(Duration::from_nanos(self.shared.request_timeout) * 2)
            + Duration::from_secs_f64(self.shared.settings.linger_ms / 1e3);
        // A run with a backlog has no end time until the backlog is built.
        let since = match control.end() {
            Nanos::MAX if counts.generated > counts.acknowledged => self.progress.1,
            end => end.max(self.progress.1),
        };
        if Duration::from_nanos(now.saturating_sub(since)) > stall_timeout {
            bail!(
                "the cluster has made no progress for {stall_timeout:.0?}, so the run cannot be \
                 checked. Errors seen: {}",
                self.error_names()
            );
        }
        Ok(counts)
    }

    /// Whether every producer has finished. No consumer can finish before its topic's producers do.
    pub fn has_written_all(&self, counts: Counts) -> bool {
        let Shared { settings, topics, .. } = &*self.shared;
        counts.finished_producers == topics.len() as u64 * u64::from(settings.producers)
    }

    pub fn has_read_all(&self, counts: Counts) -> bool {
        let Shared { settings, subscriptions, .. } = &*self.shared;
        let cursors = subscriptions.len() as u64 * u64::from(settings.partitions);
        self.has_written_all(counts) && counts.finished_cursors == cursors
    }

    /// Stops the threads, and checks the records. In a partition that has not been read to its end,
    /// only a record that was skipped counts as lost.
    pub fn finish(mut self) -> Result<Findings> {
        self.shared.control.cancel();
        let mut workers = self.threads.drain(..).map(join).collect::<Result<Vec<_>>>()?;
        for consumer in workers.iter_mut().flat_map(|worker| &mut worker.consumers) {
            let cursors = consumer.cursors.drain(..).map(|cursor| (cursor.partition, cursor));
            self.shared.subscriptions[consumer.subscription].unowned().extend(cursors);
        }
        let producers = workers.iter().flat_map(|worker| &worker.producers);
        let queues: BTreeMap<_, _> =
            producers.map(|it| ((it.topic, it.id), &it.accumulator.queues)).collect();
        let (mut tally, mut committed) = (Tally::default(), BTreeMap::<_, BTreeMap<_, _>>::new());
        queues.values().copied().flatten().for_each(|queue| tally += queue.written.tally());
        for subscription @ Subscription { topic, group, .. } in &self.shared.subscriptions {
            for (&partition, cursor) in &*subscription.unowned() {
                tally.corrupt += cursor.corrupt;
                for ((seen, is_closed), id) in cursor.seen.iter().zip(0..=u16::MAX) {
                    tally += seen.damage(&queues[&(*topic, id)][partition].written, *is_closed);
                }
                if cursor.committed > 0 {
                    let id = TopicPartition::new(&self.shared.topics[*topic], partition as i32);
                    committed.entry(group.clone()).or_default().insert(id, cursor.committed);
                }
            }
        }
        if self.shared.settings.is_share() {
            // A share group promises no order.
            tally.reordered = 0;
        }
        let meters: Vec<_> = workers.into_iter().map(|worker| worker.meter).collect();
        // Producers that were stopped early have written records that are not acknowledged yet.
        let acknowledged = meters.iter().map(|meter| meter.produced.total).sum();
        tally.acknowledged = tally.acknowledged.min(acknowledged);
        Ok(Findings { meters, tally, committed })
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.control.cancel();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

fn join(thread: JoinHandle<Result<Worker>>) -> Result<Worker> {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
