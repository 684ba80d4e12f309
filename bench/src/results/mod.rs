//! A run's results. The field names here are `--json` keys, and never change.

mod assemble;
mod cluster;
pub mod compare;
mod curve;
mod estimate;
mod file;
mod latency;
mod merge;
mod notes;
mod report;
mod sets;
pub mod summary;

use serde::{Deserialize, Serialize};

pub(crate) use crate::figures::rounded;
pub use crate::load::{ErrorSeen, Throttle};
use crate::{Host, Settings, Tally};
pub(crate) use assemble::{Measurements, assemble};
pub use cluster::{ClusterInfo, Security};
pub use curve::{Curve, curves};
pub use file::{read_runs, to_json};
pub use latency::{Histograms, Latency, LatencyHistogram};
pub use merge::merge;
pub(crate) use notes::debug_build;
pub(crate) use report::percentile_chart;
pub use report::report;
pub use sets::Set;

pub(crate) const FORMAT_VERSION: u32 = 1;
pub(crate) const MIB: f64 = (1 << 20) as f64;

/// One run's results. Rates and latencies cover the time after the warm-up. Byte counts are of
/// record values, before compression.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub format_version: u32,
    /// When the warm-up began. All other times count from this moment.
    pub started_at_unix_ms: i64,
    /// The command line that made the run.
    pub command: Option<String>,
    /// The name of the run's set-up, if the command had `--against`.
    pub setup: Option<String>,
    pub settings: Settings,
    pub host: Host,
    pub cluster: ClusterInfo,
    pub measured_seconds: f64,
    pub records_per_second: f64,
    pub mib_per_second: f64,
    pub consumed_records_per_second: f64,
    pub consumed_mib_per_second: f64,
    pub produce_latency_ms: Latency,
    pub end_to_end_latency_ms: Option<Latency>,
    #[serde(flatten)]
    pub tally: Tally,
    /// Records that came due but were never generated, because the producer was too far behind.
    pub unsent: u64,
    /// The transactions that were committed, if producers used any.
    pub transactions: Option<u64>,
    /// The OffsetCommit requests that succeeded, if consumers joined groups.
    pub offset_commits: Option<u64>,
    pub throttled: Option<Throttling>,
    pub errors: Vec<ErrorSeen>,
    /// The brokers' CPU and memory use, which is known only for brokers on this host.
    pub broker: Option<BrokerCost>,
    pub generator: GeneratorCost,
    pub backlog: Option<Backlog>,
    pub search: Option<Search>,
    pub notes: Vec<Note>,
    pub timeline: Vec<Point>,
    pub histograms: Histograms,
}

/// What the brokers' quotas throttled.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Throttling {
    pub produce: Throttle,
    pub fetch: Throttle,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BrokerCost {
    pub cpu_seconds: f64,
    /// The CPU time for each GiB produced, including its replication and consumption. `None` if
    /// nothing was produced.
    pub cpu_seconds_per_gib: Option<f64>,
    pub peak_memory_mib: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GeneratorCost {
    /// The number of generator processes. After a merge, the other fields are totals or worst
    /// cases.
    pub processes: usize,
    pub cpus: Vec<usize>,
    pub cpu_seconds: f64,
    pub cpu_seconds_per_gib: Option<f64>,
    /// The fraction of the time that the busiest thread had work.
    pub busy_share: f64,
    /// For 1% of the time, a thread was later than this in serving its producers.
    pub lateness_p99_ms: f64,
    pub was_limit: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Backlog {
    pub bytes: u64,
    /// How long the consumers took to bring the backlog down to 1% of its size.
    pub drain_seconds: f64,
    /// The consumers' speed while they drained the backlog, including newly produced records.
    pub mib_per_second: f64,
    /// Whether the backlog was drained while the producers were still running.
    pub drained_under_load: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Search {
    pub p99_bound_ms: f64,
    pub unlimited_records_per_second: f64,
    pub trials: Vec<Trial>,
    /// The runs below the rate that was found, which only fill in the curve of latency against rate.
    #[serde(default)]
    pub lower_rates: Vec<Trial>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    pub rate: u64,
    pub records_per_second: f64,
    /// The greater of the produce p99 and the end-to-end p99.
    pub p99_ms: f64,
    pub held: bool,
    pub generator_limited: bool,
    pub produce_latency_ms: Option<Latency>,
    pub end_to_end_latency_ms: Option<Latency>,
    pub broker_cpu_seconds_per_gib: Option<f64>,
}

impl Trial {
    /// Describes a run at a set rate. It holds if it keeps the rate, and its p99 is within the bound.
    pub(crate) fn of(run: &Run, p99_bound_ms: f64) -> Option<Self> {
        let end_to_end_p99_ms = run.end_to_end_latency_ms.map_or(0.0, |it| it.p99);
        let p99_ms = run.produce_latency_ms.p99.max(end_to_end_p99_ms);
        Some(Self {
            rate: run.settings.rate?,
            records_per_second: run.records_per_second,
            p99_ms,
            held: p99_ms <= p99_bound_ms && run.kept_its_rate(),
            generator_limited: run.generator.was_limit,
            produce_latency_ms: Some(run.produce_latency_ms),
            end_to_end_latency_ms: run.end_to_end_latency_ms,
            broker_cpu_seconds_per_gib: run.broker.as_ref().and_then(|it| it.cpu_seconds_per_gib),
        })
    }
}

/// A caveat on a run's figures.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub code: String,
    pub text: String,
}

/// One interval of the timeline. Rates count the records that arrived in the interval, and
/// latencies the records that were due in it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Point {
    pub start_seconds: f64,
    pub seconds: f64,
    pub records_per_second: f64,
    pub consumed_records_per_second: f64,
    pub produce_latency_ms: Option<PointLatency>,
    pub end_to_end_latency_ms: Option<PointLatency>,
    pub broker_cpu_seconds: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PointLatency {
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
}

impl Run {
    /// Whether the check found damage that Kafka's guarantees rule out under the run's settings.
    pub fn violated_guarantee(&self) -> bool {
        self.tally.corrupt > 0 || (self.settings.is_safe() && self.tally.is_damaged())
    }

    pub(crate) fn has_note(&self, code: &str) -> bool {
        self.notes.iter().any(|note| note.code == code)
    }

    /// Whether the run achieved its target rate. Some records are always in flight at the end,
    /// which is allowed for unless the warm-up made up for them.
    pub(crate) fn kept_its_rate(&self) -> bool {
        let on_the_way = self.produce_latency_ms.p99.min(self.settings.linger_ms + 100.0) / 1e3;
        let on_the_way = (on_the_way - self.settings.warmup_seconds).max(0.0);
        let expected = |rate| rate as f64 * (0.97 * self.measured_seconds - on_the_way) - 1.0;
        let acknowledged = self.records_per_second * self.measured_seconds;
        self.unsent == 0 && self.settings.rate.is_none_or(|rate| acknowledged >= expected(rate))
    }

    fn mib(&self, records: f64) -> f64 {
        records * self.settings.record_bytes as f64 / MIB
    }

    fn per_gib(&self, cpu_seconds: f64) -> Option<f64> {
        let gib = self.mib(self.records_per_second * self.measured_seconds) / 1024.0;
        (gib > 0.0).then(|| rounded(cpu_seconds / gib))
    }

    /// Computes the fields that are derived from other fields.
    fn derive(&mut self) {
        self.mib_per_second = rounded(self.mib(self.records_per_second));
        self.consumed_mib_per_second = rounded(self.mib(self.consumed_records_per_second));
        self.generator.cpu_seconds_per_gib = self.per_gib(self.generator.cpu_seconds);
        let per_gib = self.broker.as_ref().and_then(|broker| self.per_gib(broker.cpu_seconds));
        self.broker.iter_mut().for_each(|broker| broker.cpu_seconds_per_gib = per_gib);
    }
}

impl Note {
    pub fn new(code: &str, text: String) -> Self {
        Self { code: code.into(), text }
    }
}
