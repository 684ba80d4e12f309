//! A shard's counters. They are plain numbers that only their shard touches, and monitoring asks
//! the shard for a copy.

mod histogram;
mod stopwatch;

use std::collections::BTreeMap;

use foldhash::HashMap;
use kafka_protocol::messages::ApiKey;
use penstock_coordinator::share::ShareCounts;
use penstock_core::{ErrorCode, Millis, TopicId};
use penstock_storage::log::Slice;

pub use histogram::Histogram;
pub use stopwatch::Stage;
pub(crate) use stopwatch::{AppendTimings, Micros, Stopwatch, SyncClock};

/// The most client ids that one shard counts separately. Clients choose their ids, so any more are
/// counted together.
const MAX_CLIENTS: usize = 256;
const MAX_CLIENT_ID_BYTES: usize = 128;
/// An id that has fetched nothing for this long may give up its place.
const CLIENT_MEMORY_MS: Millis = 600_000;
const OTHER_CLIENTS: &[u8] = b"(other)";

/// Requests whose stages are counted together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    Produce,
    Fetch,
    FollowerFetch,
    Other,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct FetchedBytes {
    pub cache: u64,
    pub disk: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TopicCounts {
    pub produced_bytes: u64,
    pub produced_records: u64,
    pub by_consumers: FetchedBytes,
    pub by_followers: FetchedBytes,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ClientCounts {
    pub fetched: FetchedBytes,
    seen_ms: Millis,
}

/// How many requests of one kind were served, and how long they took in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Served {
    pub requests: u64,
    pub time_us: Micros,
}

/// The produces, and then the consumers' fetches.
pub(crate) type ClientRequests = [Served; 2];

/// Counts of events other than requests.
#[derive(Clone, Copy, Debug, Default)]
pub struct Events {
    pub turns: u64,
    pub cross_core_messages: u64,
    pub connections_moved: u64,
    pub replicas_moved: u64,
    pub stalls: u64,
    pub stalled_us: u64,
    pub elections: u64,
    pub unclean_elections: u64,
    pub isr_shrinks: u64,
    pub isr_expansions: u64,
    pub connection_faults: u64,
    pub failed_logins: u64,
    pub denials: u64,
    pub throttled_ms: u64,
    pub storage_errors: u64,
    /// Jobs on the bucket of tiered storage that failed.
    pub remote_errors: u64,
    /// The bytes of batches that cluster links have written.
    pub linked_bytes: u64,
    pub scrubbed_bytes: u64,
    pub damaged_ranges: u64,
    pub repaired_records: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Counts {
    /// Request times by API key, without the time that a request asked to wait.
    pub requests: Vec<Histogram>,
    /// Times by [`RequestKind`] and [`Stage`], of the requests that spent any time in that stage.
    pub stages: [[Histogram; Stage::ALL.len()]; RequestKind::ALL.len()],
    /// How many requests of each [`RequestKind`] there have been.
    served: [u64; RequestKind::ALL.len()],
    /// Slow requests, by the stage that took longest.
    pub slow_requests: [u64; Stage::ALL.len()],
    /// Errors by API key and error code.
    pub errors: BTreeMap<(i16, i16), u64>,
    pub topics: HashMap<TopicId, TopicCounts>,
    /// The sum of the deleted topics that `topics` no longer has.
    forgotten_topics: TopicCounts,
    pub clients: HashMap<Box<[u8]>, ClientCounts>,
    pub events: Events,
    pub shares: ShareCounts,
    next_client_sweep_ms: Millis,
}

/// Kafka's name for an API, or else its number.
pub fn api_name(key: i16) -> String {
    ApiKey::try_from(key).map_or(format!("API {key}"), |key| format!("{key:?}"))
}

impl RequestKind {
    pub const ALL: [Self; 4] = [Self::Produce, Self::Fetch, Self::FollowerFetch, Self::Other];

    pub fn name(self) -> &'static str {
        ["produce", "fetch", "follower_fetch", "other"][self as usize]
    }
}

/// The sums saturate, since a leader's come from the network.
impl std::ops::AddAssign for Served {
    fn add_assign(&mut self, other: Self) {
        self.requests = self.requests.saturating_add(other.requests);
        self.time_us = self.time_us.saturating_add(other.time_us);
    }
}

impl FetchedBytes {
    pub(crate) fn of(slice: &Slice) -> Self {
        let size = slice.records.size() as u64;
        let disk = size.min(slice.disk_bytes.into());
        Self { cache: size - disk, disk }
    }
}

impl std::ops::AddAssign for FetchedBytes {
    fn add_assign(&mut self, other: Self) {
        (self.cache, self.disk) = (self.cache + other.cache, self.disk + other.disk);
    }
}

impl std::ops::AddAssign for TopicCounts {
    fn add_assign(&mut self, other: Self) {
        self.produced_bytes += other.produced_bytes;
        self.produced_records += other.produced_records;
        self.by_consumers += other.by_consumers;
        self.by_followers += other.by_followers;
    }
}

impl TopicCounts {
    pub fn consumed_bytes(&self) -> u64 {
        self.by_consumers.cache + self.by_consumers.disk
    }

    /// The bytes that consumers and followers together fetched.
    pub fn fetched(&self) -> FetchedBytes {
        let mut both = self.by_consumers;
        both += self.by_followers;
        both
    }
}

impl Counts {
    /// The sum of all topics, deleted ones included, so that it never falls.
    pub fn traffic(&self) -> TopicCounts {
        let mut sum = self.forgotten_topics;
        self.topics.values().for_each(|topic| sum += *topic);
        sum
    }

    /// The produces and the consumers' fetches so far, without the time that they asked to wait.
    pub(crate) fn client_requests(&self) -> ClientRequests {
        [RequestKind::Produce, RequestKind::Fetch].map(|kind| {
            let worked = &self.stages[kind as usize][..Stage::Wait as usize];
            let requests = self.served[kind as usize];
            Served { requests, time_us: worked.iter().map(|stage| stage.sum_us).sum() }
        })
    }

    pub(crate) fn forget_topics(&mut self, is_deleted: impl Fn(&TopicId) -> bool) {
        let deleted = self.topics.extract_if(|id, _| is_deleted(id));
        deleted.for_each(|(_, topic)| self.forgotten_topics += topic);
    }

    pub(crate) fn request(&mut self, stopwatch: &Stopwatch) {
        let key = stopwatch.api as usize;
        if self.requests.len() <= key {
            self.requests.resize(key + 1, Histogram::default());
        }
        self.requests[key].observe(stopwatch.worked_us());
        self.served[stopwatch.kind as usize] += 1;
        for (histogram, &spent) in
            self.stages[stopwatch.kind as usize].iter_mut().zip(&stopwatch.spent)
        {
            if spent > 0 {
                histogram.observe(spent.into());
            }
        }
    }

    pub(crate) fn error(&mut self, api: i16, code: ErrorCode) {
        *self.errors.entry((api, code.into())).or_default() += 1;
    }

    pub(crate) fn topic(&mut self, id: TopicId) -> &mut TopicCounts {
        self.topics.entry(id).or_default()
    }

    pub(crate) fn fetched_by(&mut self, client_id: &[u8], bytes: FetchedBytes, now_ms: Millis) {
        let id = &client_id[..client_id.len().min(MAX_CLIENT_ID_BYTES)];
        let client = match self.clients.get_mut(id) {
            Some(client) => client,
            None => self.admit(id, now_ms),
        };
        client.fetched += bytes;
        client.seen_ms = now_ms;
    }

    fn admit(&mut self, id: &[u8], now_ms: Millis) -> &mut ClientCounts {
        if self.clients.len() >= MAX_CLIENTS && self.next_client_sweep_ms <= now_ms {
            self.next_client_sweep_ms = now_ms + CLIENT_MEMORY_MS / 10;
            self.clients.retain(|_, client| client.seen_ms + CLIENT_MEMORY_MS > now_ms);
        }
        let id = if self.clients.len() < MAX_CLIENTS { id } else { OTHER_CLIENTS };
        self.clients.entry(id.into()).or_default()
    }

    /// Adds another shard's counts to these.
    pub fn merge(&mut self, other: &Self) {
        self.requests.resize(self.requests.len().max(other.requests.len()), Histogram::default());
        let mine = self.stages.iter_mut().flatten().chain(&mut self.requests);
        let theirs = other.stages.iter().flatten().chain(&other.requests);
        mine.zip(theirs).for_each(|(mine, theirs)| mine.merge(theirs));
        self.slow_requests.iter_mut().zip(other.slow_requests).for_each(|(sum, one)| *sum += one);
        for (key, count) in &other.errors {
            *self.errors.entry(*key).or_default() += count;
        }
        for (id, theirs) in &other.topics {
            *self.topic(*id) += *theirs;
        }
        self.forgotten_topics += other.forgotten_topics;
        for (id, theirs) in &other.clients {
            self.clients.entry(id.clone()).or_default().fetched += theirs.fetched;
        }
        self.shares += other.shares;
        let (mine, theirs) = (&mut self.events, other.events);
        mine.turns += theirs.turns;
        mine.cross_core_messages += theirs.cross_core_messages;
        mine.connections_moved += theirs.connections_moved;
        mine.replicas_moved += theirs.replicas_moved;
        mine.stalls += theirs.stalls;
        mine.stalled_us += theirs.stalled_us;
        mine.elections += theirs.elections;
        mine.unclean_elections += theirs.unclean_elections;
        mine.isr_shrinks += theirs.isr_shrinks;
        mine.isr_expansions += theirs.isr_expansions;
        mine.connection_faults += theirs.connection_faults;
        mine.failed_logins += theirs.failed_logins;
        mine.denials += theirs.denials;
        mine.throttled_ms += theirs.throttled_ms;
        mine.storage_errors += theirs.storage_errors;
        mine.remote_errors += theirs.remote_errors;
        mine.linked_bytes += theirs.linked_bytes;
        mine.scrubbed_bytes += theirs.scrubbed_bytes;
        mine.damaged_ranges += theirs.damaged_ranges;
        mine.repaired_records += theirs.repaired_records;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn client_ids_past_the_limit_are_counted_together_until_others_have_gone_quiet() {
        let (mut counts, one) = (Counts::default(), FetchedBytes { cache: 1, disk: 0 });
        (0..1000).for_each(|id| counts.fetched_by(id.to_string().as_bytes(), one, 1));
        assert_eq!(counts.clients.len(), MAX_CLIENTS + 1);
        assert_eq!(counts.clients[OTHER_CLIENTS].fetched.cache, 1000 - MAX_CLIENTS as u64);
        counts.fetched_by(b"late", one, 1 + CLIENT_MEMORY_MS);
        assert_eq!(Vec::from_iter(counts.clients.keys().map(|id| &**id)), [b"late"]);
    }
}
