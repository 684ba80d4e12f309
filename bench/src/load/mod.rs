//! The load generator. It runs one pinned thread for each CPU, and the threads share no client and
//! take no lock.

mod accumulator;
mod batch;
mod compressor;
mod connection;
mod consumer;
mod meter;
mod partition_queue;
mod pending_socket;
mod produce_request;
mod producer;
mod record;
mod routes;
mod run_control;
mod socket;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::InitProducerIdRequest;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use penstock_client::{Client, Dialer, Error};
use penstock_core::ProducerId;

use crate::Settings;
use crate::check::Tally;
use batch::ProducerIdentity;
use consumer::Consumer;
pub(crate) use meter::{Meter, Series};
use producer::Producer;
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
/// The newest version of Produce and Fetch that is used. Later versions name topics by id.
const NEWEST_VERSION: i16 = 12;
/// The delay before a run's clock starts, which gives the threads time to start.
pub(crate) const START_DELAY: Duration = Duration::from_millis(20);
/// The shortest time without progress after which a run fails, once its writes should have ended.
const MIN_STALL_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) fn nanos(seconds: f64) -> Nanos {
    (seconds * 1e9).round() as Nanos
}

pub(crate) fn seconds(nanos: Nanos) -> f64 {
    nanos as f64 / 1e9
}

struct Shared {
    settings: Settings,
    topics: Vec<String>,
    payloads: Payloads,
    router: Router,
    dialer: Dialer,
    control: RunControl,
    origin_unix_ms: i64,
    request_timeout: Nanos,
}

/// A running load generator. Its `RunControl` says when the producers stop and whether the
/// consumers read.
pub(crate) struct Load {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<Result<Worker>>>,
    producers: u64,
    clients: u64,
    /// The latest counts, and when they last changed.
    progress: (Counts, Nanos),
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
        let mut shared = Shared {
            settings: settings.clone(),
            topics: topics.into(),
            payloads: Payloads::new(settings)?,
            router: Router::start(client, topics, settings.partitions)?,
            dialer: client.dialer().clone(),
            control: RunControl::new(Duration::ZERO, 0),
            origin_unix_ms: 0,
            request_timeout: nanos(settings.request_timeout_ms / 1e3),
        };
        let meter = || Meter::new(nanos(settings.warmup_seconds), interval);
        let workers = cpus.iter().map(|_| Worker::new(meter(), shared.router.routes()));
        let mut workers: Vec<_> = workers.collect();
        assign_clients(&mut workers, client, &shared)?;
        workers.iter_mut().try_for_each(|worker| worker.connect(&shared.dialer))?;

        let delay = start_at.map_or(Ok(START_DELAY), |time| time.duration_since(SystemTime::now()));
        let delay = delay.map_err(|late| {
            anyhow!("--start-at was {:.1?} ago when the topics were ready", late.duration())
        })?;
        shared.control = RunControl::new(delay, workers.len());
        shared.origin_unix_ms = shared.control.origin_unix_ms();
        let (shared, progress) = (Arc::new(shared), Default::default());
        let (producers, clients) = (producers as u64, clients as u64);
        let mut load = Self { shared, threads: Vec::new(), producers, clients, progress };
        for (index, (worker, &cpu)) in workers.into_iter().zip(cpus).enumerate() {
            let shared = load.shared.clone();
            let thread = std::thread::Builder::new().name(format!("load-{index}"));
            let thread = thread.spawn(move || worker.run(index, cpu, &shared));
            load.threads.push(thread.context("cannot start a thread")?);
        }
        Ok(load)
    }

    pub fn control(&self) -> &RunControl {
        &self.shared.control
    }

    pub fn threads(&self) -> usize {
        self.threads.len()
    }

    /// Returns the current counts. Fails if the run is interrupted, a thread has failed, or the
    /// cluster has stopped making progress.
    pub fn poll(&mut self) -> Result<Counts> {
        penstock_host::check_interrupt()?;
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
            let errors: Vec<_> = control.errors().into_iter().map(|error| error.name).collect();
            bail!(
                "the cluster has made no progress for {stall_timeout:.0?}, so the run cannot be \
                 checked. Errors seen: {}",
                if errors.is_empty() { "none".into() } else { errors.join(", ") }
            );
        }
        Ok(counts)
    }

    /// Whether every producer has finished. No consumer can finish before its topic's producers do.
    pub fn has_written_all(&self, counts: Counts) -> bool {
        counts.finished >= self.producers
    }

    pub fn has_read_all(&self, counts: Counts) -> bool {
        counts.finished == self.clients
    }

    /// Stops the threads, and returns each one's measurements with the result of the record check.
    pub fn finish(mut self) -> Result<(Vec<Meter>, Tally)> {
        self.shared.control.cancel();
        let workers = self.threads.drain(..).map(join).collect::<Result<Vec<_>>>()?;
        let producers = workers.iter().flat_map(|worker| &worker.producers);
        let queues: BTreeMap<_, _> =
            producers.map(|it| ((it.topic, it.id), &it.accumulator.queues)).collect();
        let mut tally = Tally::default();
        queues.values().copied().flatten().for_each(|queue| tally += queue.written.tally());
        for consumer in workers.iter().flat_map(|worker| &worker.consumers) {
            tally.corrupt += consumer.corrupt;
            for cursor in &consumer.cursors {
                for ((seen, _), id) in cursor.seen.iter().zip(0..=u16::MAX) {
                    tally += seen.damage(&queues[&(consumer.topic, id)][cursor.partition].written);
                }
            }
        }
        Ok((workers.into_iter().map(|worker| worker.meter).collect(), tally))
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

/// Assigns clients to threads round-robin. Producers come first, so that they share a thread with
/// consumers only when threads are few.
fn assign_clients(workers: &mut [Worker], client: &mut Client, shared: &Shared) -> Result<()> {
    let settings = &shared.settings;
    let mut turns = (0..workers.len()).cycle();
    for topic in 0..shared.topics.len() {
        for (id, at) in (0..settings.producers).zip(&mut turns) {
            penstock_host::check_interrupt()?;
            let identity = settings.idempotence.then(|| identity(client)).transpose()?;
            workers[at].producers.push(Producer::new(topic, id, identity, shared));
        }
    }
    for topic in 0..shared.topics.len() {
        let places = (0..settings.subscriptions).flat_map(|_| 0..settings.readers() as usize);
        for (place, at) in places.zip(&mut turns) {
            workers[at].consumers.push(Consumer::new(topic, place, shared));
        }
    }
    Ok(())
}

fn identity(client: &mut Client) -> Result<ProducerIdentity> {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let brokers = client.metadata(Some(&[]))?.brokers;
    ensure!(!brokers.is_empty(), "the cluster has no live broker");
    let mut attempts = 0;
    let identity = client.retry(|client| {
        attempts += 1;
        let response = client.call(brokers[attempts % brokers.len()].id, &request)?;
        if let Some(code) = ResponseError::try_from_code(response.error_code) {
            return Err(Error::Refused { code, message: format!("the broker returned {code}") });
        }
        let (id, epoch) = (ProducerId(response.producer_id.0), response.producer_epoch);
        Ok(ProducerIdentity { id, epoch, first_number: 0 })
    });
    identity.context("cannot get a producer id; --idempotence false needs none")
}
