//! Client telemetry (KIP-714): what each client is subscribed to, when it may ask and push, and its
//! latest metrics. The node has one table, since a client moves between connections and shards.
//!
//! Only worker threads and scrapes lock the table, and a client that no subscription matches is
//! never in it.

mod otlp;
mod pushed;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use penstock_config::{DEFAULT_PUSH_INTERVAL_MS, NodeConfig, Subscription};
use penstock_core::metadata::{Image, NamedOverrides};
use penstock_core::{Codec, ErrorCode, Millis, Uuid};

use pushed::label;
pub use pushed::{Pushed, Sample, Series};

/// The most clients in the table, as in Kafka. A further one displaces the next to expire.
const MAX_CLIENTS: usize = 16_384;
/// A client expires after three push intervals, or after this long if that is more.
const MIN_EXPIRY_MS: Millis = 60_000;
const ALL_METRICS: &str = "*";

/// A client, as the connection of its first request showed it.
#[derive(Clone, Debug, Default)]
pub struct ClientInstance {
    pub id: Uuid,
    pub principal: String,
    pub client_id: String,
    pub software: [String; 2],
    pub address: String,
    pub port: u16,
}

/// The union of the subscriptions that match one client.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Requested {
    pub metrics: BTreeSet<String>,
    pub interval_ms: Millis,
}

pub(crate) struct Push<'a> {
    pub subscription_id: i32,
    pub is_terminating: bool,
    pub compression_type: i8,
    pub payload: &'a [u8],
}

/// What a scrape shows. Each client's texts are fit to be labels.
#[derive(Debug, Default)]
pub struct Report {
    pub clients: Vec<(ClientInstance, Arc<Pushed>)>,
    /// The pushes so far by their error code, which is zero for a success.
    pub pushes: BTreeMap<i16, u64>,
    pub dropped_series: u64,
}

#[derive(Debug, Default)]
pub struct Telemetry(Mutex<Table>);

/// An instance id and its principal's label. The id is on `/metrics` for anyone to read, so another
/// user who sends it must count as another client.
type Key = (Uuid, String);

#[derive(Debug, Default)]
struct Table {
    /// The index of the newest image seen, and that image's subscriptions.
    index: u64,
    settings: NamedOverrides,
    subscriptions: Vec<Subscription>,
    /// Counts the changes of the subscriptions.
    version: u64,
    /// The requests that clients share, so that the table holds a long list of metrics once.
    shared: Vec<Arc<Requested>>,
    clients: BTreeMap<Key, Entry>,
    expiries: BTreeSet<(Millis, Key)>,
    series: usize,
    pushes: BTreeMap<i16, u64>,
    dropped_series: u64,
}

#[derive(Debug)]
struct Entry {
    client: ClientInstance,
    requested: Arc<Requested>,
    /// The version of the subscriptions that `requested` is from.
    version: u64,
    expires_ms: Millis,
    next_get_ms: Millis,
    next_push_ms: Millis,
    is_terminated: bool,
    pushed: Arc<Pushed>,
}

impl Requested {
    pub fn nothing() -> Self {
        Self { metrics: BTreeSet::new(), interval_ms: DEFAULT_PUSH_INTERVAL_MS }
    }

    fn of(client: &ClientInstance, subscriptions: &[Subscription]) -> Self {
        let (id, port) = (client.id.to_string(), client.port.to_string());
        let [name, version] = &client.software;
        let selectors = [&id, &client.client_id, name, version, &client.address, &port];
        let matching = subscriptions.iter().filter(|it| it.matches(selectors.map(String::as_str)));
        let matching = Vec::from_iter(matching);
        let mut metrics = BTreeSet::from_iter(matching.iter().flat_map(|it| it.metrics.clone()));
        if metrics.contains(ALL_METRICS) {
            metrics.retain(|prefix| prefix == ALL_METRICS);
        }
        let interval_ms = matching.iter().map(|it| it.interval_ms).min();
        Self { metrics, interval_ms: interval_ms.unwrap_or(DEFAULT_PUSH_INTERVAL_MS) }
    }

    /// Every broker computes the same id, so a client can move to another without asking again.
    pub fn subscription_id(&self, client: Uuid) -> i32 {
        let start = crc32c::crc32c_append(self.interval_ms as u32, &client.0);
        let add = |crc, prefix: &String| {
            crc32c::crc32c_append(crc32c::crc32c_append(crc, prefix.as_bytes()), b",")
        };
        self.metrics.iter().fold(start, add) as i32
    }

    fn includes(&self, metric: &str) -> bool {
        // The greatest prefix that is not above the name either begins it, or shows how much of the
        // name a lesser prefix can cover.
        let mut name = metric;
        let range = |name| (std::ops::Bound::Unbounded, std::ops::Bound::Included(name));
        while let Some(prefix) = self.metrics.range::<str, _>(range(name)).next_back() {
            if name.starts_with(prefix.as_str()) {
                return true;
            }
            let common = name.bytes().zip(prefix.bytes()).take_while(|(a, b)| a == b).count();
            name = &name[..name.floor_char_boundary(common)];
        }
        self.metrics.contains(ALL_METRICS)
    }

    /// Checks the parts of a push that need no earlier request.
    pub fn admit(
        &self,
        client: Uuid,
        push: &Push,
        config: &NodeConfig,
    ) -> Result<Codec, ErrorCode> {
        if push.subscription_id != self.subscription_id(client) {
            return Err(ErrorCode::UnknownSubscriptionId);
        }
        let codec = Codec::ALL.get(push.compression_type as usize);
        let codec = codec.ok_or(ErrorCode::UnsupportedCompressionType)?;
        let fits = push.payload.len() <= config.telemetry_max_bytes;
        if fits { Ok(*codec) } else { Err(ErrorCode::TelemetryTooLarge) }
    }
}

impl ClientInstance {
    fn key(&self) -> Key {
        (self.id, label(&self.principal))
    }
}

impl Table {
    fn remove(&mut self, key: &Key) -> Option<Entry> {
        let entry = self.clients.remove(key)?;
        self.expiries.remove(&(entry.expires_ms, key.clone()));
        self.series -= entry.pushed.samples.len();
        Some(entry)
    }

    /// Puts a client back after [`Self::take`], unless it is subscribed to nothing.
    fn put(&mut self, mut entry: Entry, now_ms: Millis) {
        if entry.requested.metrics.is_empty() {
            return;
        }
        if self.clients.len() >= MAX_CLIENTS
            && let Some((_, key)) = self.expiries.first().cloned()
        {
            self.remove(&key);
        }
        let intervals_ms = if entry.is_terminated { 0 } else { 3 * entry.requested.interval_ms };
        entry.expires_ms = now_ms + intervals_ms.max(MIN_EXPIRY_MS);
        self.series += entry.pushed.samples.len();
        self.expiries.insert((entry.expires_ms, entry.client.key()));
        self.clients.insert(entry.client.key(), entry);
    }

    /// Takes a client out of the table, or makes its entry. A change of what the client is
    /// subscribed to drops its metrics and ends its throttles.
    fn take(&mut self, client: &ClientInstance) -> Entry {
        let known = match self.remove(&client.key()) {
            Some(entry) if entry.version == self.version => return entry,
            known => known,
        };
        let client = known.as_ref().map_or(client, |entry| &entry.client).clone();
        let requested = Requested::of(&client, &self.subscriptions);
        if let Some(entry) = known.filter(|entry| *entry.requested == requested) {
            return Entry { version: self.version, ..entry };
        }
        self.shared.retain(|it| Arc::strong_count(it) > 1);
        let requested = self
            .shared
            .iter()
            .find(|it| ***it == requested)
            .cloned()
            .unwrap_or_else(|| self.shared.push_mut(Arc::new(requested)).clone());
        Entry {
            client,
            requested,
            version: self.version,
            expires_ms: 0,
            next_get_ms: 0,
            next_push_ms: 0,
            is_terminated: false,
            pushed: Arc::default(),
        }
    }
}

impl Entry {
    fn admit(
        &mut self,
        push: &Push,
        config: &NodeConfig,
        now_ms: Millis,
    ) -> Result<Codec, ErrorCode> {
        if self.is_terminated {
            return Err(ErrorCode::InvalidRequest);
        }
        self.is_terminated = push.is_terminating;
        if now_ms < self.next_push_ms && !push.is_terminating {
            return Err(ErrorCode::ThrottlingQuotaExceeded);
        }
        self.next_push_ms = now_ms + self.requested.interval_ms;
        let outcome = self.requested.admit(self.client.id, push, config);
        // A client answers these two errors by asking for its subscription at once.
        self.next_get_ms = match outcome {
            Err(ErrorCode::UnknownSubscriptionId | ErrorCode::UnsupportedCompressionType) => 0,
            _ => self.next_push_ms,
        };
        outcome
    }
}

impl Telemetry {
    /// Locks the table, with the image's subscriptions and without the clients that have expired.
    fn table(&self, image: &Image, now_ms: Millis) -> MutexGuard<'_, Table> {
        let mut table = self.0.lock().expect("a panic ends the process");
        // One shard's image may be older than another's.
        if image.index > table.index {
            table.index = image.index;
            if image.client_metrics != table.settings {
                let compiled = image.client_metrics.values().map(|it| Subscription::read(it));
                table.subscriptions = compiled.flatten().collect();
                (table.settings, table.version) = (image.client_metrics.clone(), table.version + 1);
            }
        }
        let expiry_ms = if table.subscriptions.is_empty() { Millis::MAX } else { now_ms };
        while let Some((_, key)) = table.expiries.first().filter(|it| it.0 <= expiry_ms).cloned() {
            table.remove(&key);
        }
        table
    }

    /// Answers GetTelemetrySubscriptions. Call this on a worker thread.
    pub(crate) fn subscribe(
        &self,
        client: &ClientInstance,
        image: &Image,
        now_ms: Millis,
    ) -> Result<Arc<Requested>, ErrorCode> {
        let mut table = self.table(image, now_ms);
        let mut entry = table.take(client);
        let is_due = now_ms >= entry.next_get_ms;
        if is_due {
            // A client's first push comes after a random part of the interval.
            (entry.next_get_ms, entry.next_push_ms) = (now_ms + entry.requested.interval_ms, 0);
        }
        let requested = entry.requested.clone();
        table.put(entry, now_ms);
        if is_due { Ok(requested) } else { Err(ErrorCode::ThrottlingQuotaExceeded) }
    }

    /// Answers PushTelemetry. Call this on a worker thread.
    pub(crate) fn push(
        &self,
        client: &ClientInstance,
        push: &Push,
        (image, config): (&Image, &NodeConfig),
        now_ms: Millis,
    ) -> Result<(), ErrorCode> {
        let mut table = self.table(image, now_ms);
        let mut entry = table.take(client);
        let (codec, requested) = (entry.admit(push, config, now_ms), entry.requested.clone());
        table.put(entry, now_ms);
        drop(table);

        let payload = if requested.metrics.is_empty() { &[] } else { push.payload };
        let decoded = codec.and_then(|codec| {
            Pushed::decode(codec, payload, config.telemetry_max_bytes, |it| requested.includes(it))
        });

        let mut table = self.table(image, now_ms);
        *table
            .pushes
            .entry(decoded.as_ref().err().map_or(0, |code| (*code).into()))
            .or_default() += 1;
        let mut pushed = decoded?;
        if let Some(mut entry) = table.remove(&client.key()) {
            pushed.follow(&entry.pushed, config.telemetry_max_series - table.series);
            table.dropped_series += pushed.dropped as u64;
            entry.pushed = Arc::new(pushed);
            table.put(entry, now_ms);
        }
        Ok(())
    }

    pub fn report(&self, image: &Image, now_ms: Millis) -> Report {
        let table = self.table(image, now_ms);
        let shown = table.clients.values().filter(|entry| !entry.pushed.samples.is_empty());
        let clients = shown.map(|Entry { client, pushed, .. }| {
            let labelled = ClientInstance {
                principal: label(&client.principal),
                client_id: label(&client.client_id),
                ..client.clone()
            };
            (labelled, pushed.clone())
        });
        let (pushes, dropped_series) = (table.pushes.clone(), table.dropped_series);
        Report { clients: clients.collect(), pushes, dropped_series }
    }
}
