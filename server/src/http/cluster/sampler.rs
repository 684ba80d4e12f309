//! Samples this node's counters every second, and reports them to the consoles that ask.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use penstock_broker::metrics::Counts;
use serde::{Deserialize, Serialize};

use super::history::{History, Interval};
use crate::http::counters::{Counters, ShardLoad};
use crate::http::data_dirs::{DataDir, data_dirs, hung_dirs};
use crate::http::health;
use crate::inspector::Inspector;

pub(super) const FORMAT_VERSION: u32 = 1;
/// The loads of shards and the rates of topics cover from one to two times this.
const WINDOW_MS: i64 = 5000;

/// Asks for the intervals that the asker lacks.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct ReportQuery {
    pub format_version: u32,
    /// The `run` of the last report. A node that has restarted since sends all of its intervals.
    pub run: u64,
    pub after_ms: i64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct NodeReport {
    pub format_version: u32,
    /// A random number for each start of the process.
    pub run: u64,
    pub uptime_ms: i64,
    pub state: NodeFacts,
    /// The bytes a second produced to and consumed from each topic that has traffic.
    pub topics: BTreeMap<String, [f64; 2]>,
    pub intervals: Vec<Interval>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct NodeFacts {
    version: String,
    uptime_seconds: f64,
    not_ready_because: Option<String>,
    data_dirs: Vec<DataDir>,
    hung_dirs: Vec<String>,
    damaged_replicas: usize,
    slow_requests: u64,
    errors: u64,
    shards: Vec<ShardFacts>,
}

#[derive(Serialize, Deserialize)]
struct ShardFacts {
    cpu: Option<usize>,
    is_responsive: bool,
    /// The shard's recent share of a core.
    load: Option<f64>,
    connections: usize,
    replicas: usize,
    stalls: u64,
}

#[derive(Default)]
struct Sample {
    at_ms: i64,
    counts: Counts,
    shards: Vec<ShardLoad>,
    damaged_replicas: usize,
    data_dirs: Vec<DataDir>,
}

#[derive(Default)]
struct State {
    history: History,
    latest: Arc<Sample>,
    /// The samples at which the last two windows began.
    window_starts: VecDeque<Arc<Sample>>,
}

pub(crate) struct Sampler {
    inspector: Inspector,
    counters: Arc<Counters>,
    run: u64,
    state: Mutex<State>,
}

impl Sampler {
    pub fn new(inspector: Inspector, counters: Arc<Counters>) -> Self {
        Self { inspector, counters, run: fastrand::u64(1..), state: Mutex::default() }
    }

    pub fn sample(&self) {
        let (totals, at_ms) = (self.counters.read_unnamed(), self.inspector.uptime_ms());
        let (damaged_replicas, data_dirs) = (totals.damage.len(), data_dirs(self.inspector.node()));
        let (counts, shards) = (totals.counts, totals.shards);
        let sample = Arc::new(Sample { at_ms, counts, shards, damaged_replicas, data_dirs });
        let mut state = self.state.lock().expect("a panic ends the process");
        let before = std::mem::replace(&mut state.latest, sample.clone());
        state.history.push(Interval::between(&before.counts, &sample.counts, before.at_ms..at_ms));
        if state.window_starts.back().is_none_or(|last| before.at_ms - last.at_ms >= WINDOW_MS) {
            let outdated = state.window_starts.len().saturating_sub(1);
            state.window_starts.drain(..outdated);
            state.window_starts.push_back(before);
        }
    }

    pub fn report(&self, query: ReportQuery) -> NodeReport {
        let state = self.state.lock().expect("a panic ends the process");
        let from_ms = if query.run == self.run { query.after_ms.saturating_add(1) } else { 0 };
        let intervals = state.history.within(from_ms..i64::MAX).cloned().collect();
        let now = state.latest.clone();
        let before = state.window_starts.front().cloned().unwrap_or_default();
        drop(state);

        let seconds = (now.at_ms - before.at_ms).max(1) as f64 / 1e3;
        let image = self.inspector.node_status().0.image;
        let topics = now.counts.topics.iter().filter_map(|(id, is)| {
            let was = before.counts.topics.get(id).copied().unwrap_or_default();
            let produced = is.produced_bytes.saturating_sub(was.produced_bytes);
            let bytes = [produced, is.consumed_bytes().saturating_sub(was.consumed_bytes())];
            let name = &image.topics.get(id).filter(|_| bytes != [0; 2])?.name;
            Some((name.to_string(), bytes.map(|bytes| (bytes as f64 / seconds).round())))
        });
        let shards = now.shards.iter().enumerate().map(|(index, shard)| {
            let &ShardLoad { cpu, is_responsive, connections, replicas, stalls, .. } = shard;
            let load =
                before.shards.get(index).map(|was| (shard.cpu_seconds - was.cpu_seconds) / seconds);
            ShardFacts { cpu, is_responsive, load, connections, replicas, stalls }
        });
        let hung = hung_dirs(self.inspector.node()).into_iter().filter(|(_, is_hung)| *is_hung);
        let state = NodeFacts {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: self.inspector.uptime().as_secs_f64(),
            not_ready_because: health::readiness(&self.inspector).err(),
            data_dirs: now.data_dirs.clone(),
            hung_dirs: hung.map(|(path, _)| path).collect(),
            damaged_replicas: now.damaged_replicas,
            slow_requests: now.counts.slow_requests.iter().sum(),
            errors: now.counts.errors.values().sum(),
            shards: shards.collect(),
        };
        let (format_version, run, uptime_ms) =
            (FORMAT_VERSION, self.run, self.inspector.uptime_ms());
        NodeReport { format_version, run, uptime_ms, state, topics: topics.collect(), intervals }
    }
}
