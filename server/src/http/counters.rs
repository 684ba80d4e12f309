//! Adds up the shards' counters. A shard that does not respond keeps its last sample, so no counter
//! falls.

use std::collections::BTreeMap;
use std::sync::Mutex;

use penstock_broker::metrics::{Counts, Events, FetchedBytes, TopicCounts};

use crate::inspector::{Inspector, ShardSample};

pub(crate) struct Counters {
    inspector: Inspector,
    last: Mutex<Vec<ShardSample>>,
}

#[derive(Default)]
pub(crate) struct Totals {
    pub counts: Counts,
    pub shards: Vec<ShardLoad>,
    /// The counters of the topics that still exist.
    pub topics: BTreeMap<String, TopicCounts>,
    pub clients: BTreeMap<String, FetchedBytes>,
    /// How many offsets are damaged, by topic and partition.
    pub damage: BTreeMap<(String, i32), i64>,
}

#[derive(serde::Serialize)]
pub(crate) struct ShardLoad {
    pub cpu: Option<usize>,
    pub is_responsive: bool,
    pub cpu_seconds: f64,
    pub connections: usize,
    pub replicas: usize,
    pub stalls: u64,
    #[serde(skip)]
    pub stalled_seconds: f64,
    #[serde(skip)]
    pub events: Events,
}

impl Counters {
    pub fn new(inspector: Inspector) -> Self {
        Self { last: Mutex::new(vec![ShardSample::default(); inspector.cpus().len()]), inspector }
    }

    pub fn read(&self) -> Totals {
        let (mut totals, image) = (self.read_unnamed(), self.inspector.node_status().0.image);
        let named =
            |(id, counts): (&_, &_)| Some((image.topics.get(id)?.name.to_string(), *counts));
        totals.topics = totals.counts.topics.iter().filter_map(named).collect();
        for (id, client) in &totals.counts.clients {
            *totals.clients.entry(String::from_utf8_lossy(id).into()).or_default() +=
                client.fetched;
        }
        totals
    }

    /// Leaves `topics` and `clients` empty.
    pub fn read_unnamed(&self) -> Totals {
        let (samples, mut totals) = (self.inspector.samples(), Totals::default());
        let mut last = self.last.lock().expect("a panic ends the process");
        for ((last, sample), &cpu) in last.iter_mut().zip(samples).zip(self.inspector.cpus()) {
            let is_responsive = sample.is_some();
            // A concurrent request may have stored a later sample already.
            if let Some(sample) = sample.filter(|sample| sample.cpu_time >= last.cpu_time) {
                *last = sample;
            }
            totals.counts.merge(&last.counts);
            totals.shards.push(ShardLoad {
                cpu,
                is_responsive,
                cpu_seconds: last.cpu_time.as_secs_f64(),
                connections: last.connections,
                replicas: last.replicas,
                stalls: last.counts.events.stalls,
                stalled_seconds: last.counts.events.stalled_us as f64 / 1e6,
                events: last.counts.events,
            });
        }
        let image = self.inspector.node_status().0.image;
        for (id, offsets) in last.iter().flat_map(|sample| &sample.damage) {
            let topic = image.topics.get(&id.topic);
            totals.damage.extend(topic.map(|it| ((it.name.to_string(), id.index), *offsets)));
        }
        totals
    }
}

impl Totals {
    /// The bytes that consumers and followers together fetched from each topic.
    pub fn fetched(&self) -> impl Iterator<Item = (&String, FetchedBytes)> {
        self.topics.iter().map(|(name, topic)| (name, topic.fetched()))
    }
}
