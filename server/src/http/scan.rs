//! The costly part of monitoring: a scan of the page cache and of the groups' offsets. One thread
//! scans on demand, and a result is reused for long enough to bound that thread's CPU use. The
//! thread's name and the metrics call a scan a survey.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use penstock_broker::PartitionStats;
use penstock_broker::metrics::FetchedBytes;
use penstock_client::TopicPartition;
use penstock_client::groups::AllOffsets;
use penstock_core::ProducerId;
use penstock_core::link_messages::LinkedLogReport;
use penstock_core::protocol::OFFSETS_TOPIC;
use penstock_core::tag_values::RemoteLogReport;
use penstock_host::{Root, memory};
use penstock_tuning::cache::{
    Anchor, ClientHits, Consumed, Forecaster, Hits, Report, ScannedLog, Segment, TopicHits,
};

use crate::http::cluster::Peers;
use crate::http::counters::Counters;
use crate::http::health;
use crate::inspector::{Inspector, thread_cpu_time};

/// The shares of a core that scans may use: for scrapes and consoles, and for `profile cache`.
pub(crate) const MONITORING_CPU_PERCENT: u32 = 1;
pub(crate) const PROFILE_CPU_PERCENT: u32 = 10;
/// Recent hit rates are measured over at least this long where possible.
const WINDOW: Duration = Duration::from_secs(10);
/// The least time between two kept samples.
const SAMPLE_SPACING: Duration = Duration::from_secs(2);
const SAMPLE_RETENTION: Duration = Duration::from_secs(600);
const MIN_WINDOW: Duration = Duration::from_millis(500);

pub(crate) struct Scan {
    pub report: Report,
    pub all_offsets: AllOffsets,
    /// The oldest open transaction of each partition that this node leads.
    pub blocking: Vec<BlockingTxn>,
    /// The tiered partitions that this node leads.
    pub remote_logs: Vec<(TopicPartition, RemoteLogReport)>,
    /// The linked partitions that this node leads, each with its link's name and its topic's.
    pub linked_logs: Vec<([String; 2], LinkedLogReport)>,
    /// Whether every group and partition was scanned.
    pub is_complete: bool,
    pub began: Instant,
    /// When the groups' offsets had been read, in milliseconds since 1970.
    pub wall_ms: i64,
    /// The time spent on the scan and on what follows from it.
    cost_us: AtomicU64,
}

impl Scan {
    /// Adds a thread's CPU time to the scan's cost, which puts the next scan off.
    pub fn charge(&self, time: Duration) {
        self.cost_us.fetch_add(cost_us(time), Relaxed);
    }

    /// The report with the groups that someone `may_see` in a topic, and at most `limit` partitions.
    pub fn report_for(
        &self,
        may_see: &dyn Fn(&str, &str) -> bool,
        topic: Option<&str>,
        limit: usize,
    ) -> Report {
        let mut report =
            Report { age_seconds: self.began.elapsed().as_secs_f64(), ..self.report.clone() };
        report.hide_groups(may_see);
        report.narrow(topic, limit);
        report
    }
}

/// A partition's oldest open transaction, which blocks `read_committed` consumers.
pub(crate) struct BlockingTxn {
    pub id: TopicPartition,
    pub producer: ProducerId,
    pub since_ms: i64,
    pub unstable_records: i64,
}

pub(crate) struct Scanner {
    inspector: Inspector,
    counters: Arc<Counters>,
    peers: Arc<Peers>,
    /// The latest scan, and whether the next is under way.
    state: Mutex<(Option<Arc<Scan>>, bool)>,
    done: Condvar,
    samples: Mutex<VecDeque<Sample>>,
    forecaster: Mutex<Forecaster>,
}

/// The counters at one scan, from which later scans compute recent hit rates.
struct Sample {
    at: Instant,
    topics: BTreeMap<String, FetchedBytes>,
    clients: BTreeMap<String, FetchedBytes>,
}

impl Scanner {
    pub fn new(inspector: Inspector, counters: Arc<Counters>, peers: Arc<Peers>) -> Self {
        let (state, done, samples, forecaster) = Default::default();
        Self { inspector, counters, peers, state, done, samples, forecaster }
    }

    /// Returns a new scan, or the latest if scanning now would use more than `max_cpu_percent` of a
    /// core or takes longer than `timeout`.
    pub fn get(self: &Arc<Self>, max_cpu_percent: u32, timeout: Duration) -> Option<Arc<Scan>> {
        self.get_current(max_cpu_percent, timeout)
            .or_else(|| self.state.lock().expect("a panic ends the process").0.clone())
    }

    /// Like [`get`](Self::get), but returns `None` if the scan takes longer than `timeout`.
    pub fn get_current(
        self: &Arc<Self>,
        max_cpu_percent: u32,
        timeout: Duration,
    ) -> Option<Arc<Scan>> {
        let mut state = self.state.lock().expect("a panic ends the process");
        let is_fresh = |last: &Arc<Scan>| {
            last.began.elapsed() * max_cpu_percent
                < Duration::from_micros(last.cost_us.load(Relaxed)) * 100
        };
        if state.0.as_ref().is_some_and(is_fresh) {
            return state.0.clone();
        }
        if !state.1 {
            let scanner = self.clone();
            let scan = move || {
                let scan = Arc::new(scanner.run());
                *scanner.state.lock().expect("a panic ends the process") = (Some(scan), false);
                scanner.done.notify_all();
            };
            state.1 = std::thread::Builder::new().name("survey".into()).spawn(scan).is_ok();
        }
        let waited = self.done.wait_timeout_while(state, timeout, |state| state.1);
        let (state, _) = waited.expect("a panic ends the process");
        state.0.clone().filter(|_| !state.1)
    }

    fn run(&self) -> Scan {
        let (began, node) = (Instant::now(), self.inspector.node());
        // Offsets are read before logs, so that no committed offset is past its log's end.
        let all_offsets = self.all_offsets().unwrap_or_else(|error| AllOffsets {
            problems: vec![format!("{error:#}")],
            ..AllOffsets::default()
        });
        let (wall_ms, problems) = (wall_ms(), all_offsets.problems.iter());
        let mut notes = problems.map(|why| format!("Some groups are missing: {why}")).collect();
        let (at, totals) = (Instant::now(), self.counters.read());
        let (mut blocking, mut remote_logs, mut linked_logs) = Default::default();
        let logs = self.logs(&mut blocking, &mut remote_logs, &mut linked_logs, &mut notes);
        let topics = totals.fetched().map(|(name, bytes)| (name.clone(), bytes)).collect();
        let now = Sample { at, topics, clients: totals.clients };
        let is_complete = notes.is_empty();
        let mut report = self.with_hits(self.forecast(&logs, &all_offsets, notes), now);
        for (id, remote) in &remote_logs {
            report.add_bucket_bytes(&id.topic, remote.bytes);
        }
        let report = report.of_node(node.config.node_id.0);
        Scan {
            report,
            all_offsets,
            blocking,
            remote_logs,
            linked_logs,
            is_complete,
            began,
            wall_ms,
            cost_us: cost_us(thread_cpu_time()).into(),
        }
    }

    fn all_offsets(&self) -> Result<AllOffsets> {
        let node_status = self.inspector.node_status().0;
        if !self.inspector.node().config.is_broker {
            return Ok(AllOffsets::default());
        }
        health::check_listening(&node_status).map_err(anyhow::Error::msg)?;
        let mut all_offsets = self.peers.client()?.all_offsets()?;
        let stored =
            node_status.image.topic_named(OFFSETS_TOPIC).into_iter().flat_map(|it| it.iter());
        if let offline @ 1.. = stored.filter(|(_, partition)| partition.leader.is_none()).count() {
            all_offsets
                .problems
                .push(format!("partitions of {OFFSETS_TOPIC} have no leader: {offline}"));
        }
        Ok(all_offsets)
    }

    fn logs(
        &self,
        blocking: &mut Vec<BlockingTxn>,
        remote_logs: &mut Vec<(TopicPartition, RemoteLogReport)>,
        linked_logs: &mut Vec<([String; 2], LinkedLogReport)>,
        notes: &mut Vec<String>,
    ) -> Vec<ScannedLog> {
        let partition_stats = self.inspector.partition_stats().unwrap_or_else(|shard| {
            notes.push(format!("The partitions are missing, as shard {shard} does not answer"));
            Vec::new()
        });
        let (image, mut failure) = (self.inspector.node_status().0.image, None);
        let scan = |stats: PartitionStats| {
            let id = TopicPartition::new(&image.topics.get(&stats.id.topic)?.name, stats.id.index);
            let first = stats.open.iter().min_by_key(|(_, open)| open.first);
            let first = first.filter(|_| stats.is_leader);
            blocking.extend(first.map(|&(producer, open)| BlockingTxn {
                id: id.clone(),
                producer,
                since_ms: open.since_ms,
                unstable_records: stats.unstable_records,
            }));
            remote_logs.extend(stats.remote.clone().map(|report| (id.clone(), report)));
            let names =
                image.link_of(stats.id.topic).map(|it| [it.link.to_string(), id.topic.clone()]);
            linked_logs.extend(names.zip(stats.link.clone()));
            scan_log(id, &stats).map_err(|error| failure = Some(error)).ok()
        };
        let logs = partition_stats.into_iter().filter_map(scan).collect();
        notes.extend(failure.map(|error| format!("Some partitions are missing: {error:#}")));
        logs
    }

    fn forecast(
        &self,
        logs: &[ScannedLog],
        all_offsets: &AllOffsets,
        mut notes: Vec<String>,
    ) -> Report {
        let now_ms = wall_ms();
        let mut forecaster = self.forecaster.lock().expect("a panic ends the process");
        let page_cache = memory::page_cache(&Root::host());
        let groups = forecaster.forecast(logs, all_offsets, page_cache, now_ms, &mut notes);
        Report {
            notes,
            headroom_bytes: memory::headroom_bytes(),
            ..Report::new(logs, groups, now_ms)
        }
    }

    /// Adds hit rates, measured against an earlier sample, and keeps `now` for later scans.
    fn with_hits(&self, report: Report, now: Sample) -> Report {
        let mut samples = self.samples.lock().expect("a panic ends the process");
        samples.retain(|earlier| now.at - earlier.at < SAMPLE_RETENTION);
        while samples.get(1).is_some_and(|second| now.at - second.at >= WINDOW) {
            samples.pop_front();
        }
        let before = samples.front().filter(|earlier| now.at - earlier.at >= MIN_WINDOW);
        let seconds = |earlier: &Sample| (now.at - earlier.at).as_millis() as f64 / 1e3;
        let topics = hits(&now.topics, before.map(|it| &it.topics));
        let clients = hits(&now.clients, before.map(|it| &it.clients));
        let sum = |sample: &Sample| {
            let add =
                |[cache, disk]: [u64; 2], one: &FetchedBytes| [cache + one.cache, disk + one.disk];
            sample.topics.values().fold([0; 2], add)
        };
        let report = Report {
            measured_seconds: before.map(seconds),
            hits: Some(Hits::new(sum(&now), before.map(sum))),
            topics: topics.map(|(topic, hits)| TopicHits { topic, hits }).collect(),
            clients: clients.map(|(client_id, hits)| ClientHits { client_id, hits }).collect(),
            ..report
        };
        if samples.back().is_none_or(|last| now.at - last.at >= SAMPLE_SPACING) {
            samples.push_back(now);
        }
        report
    }
}

/// The shards that answer a monitoring thread spend about as much as that thread does.
fn cost_us(cpu_time: Duration) -> u64 {
    2 * cpu_time.as_micros() as u64
}

fn wall_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
}

fn hits(
    now: &BTreeMap<String, FetchedBytes>,
    before: Option<&BTreeMap<String, FetchedBytes>>,
) -> impl Iterator<Item = (String, Hits)> {
    now.iter().filter(|(_, bytes)| bytes.cache + bytes.disk > 0).map(move |(name, bytes)| {
        let before = before.map(|before| before.get(name).copied().unwrap_or_default());
        (name.clone(), Hits::new([bytes.cache, bytes.disk], before.map(|it| [it.cache, it.disk])))
    })
}

fn scan_log(id: TopicPartition, stats: &PartitionStats) -> Result<ScannedLog> {
    let segments = stats.segments.iter().map(|segment| {
        let sampled = segment.samples.iter().filter(|it| it.position <= segment.size);
        let sampled = sampled.map(|it| Anchor {
            position: it.position.into(),
            offset: Some(it.offset.0),
            wall_ms: it.wall_ms,
        });
        let start =
            Anchor { position: 0, offset: Some(segment.base.0), wall_ms: segment.created_ms };
        Segment {
            path: segment.path(&stats.dir),
            size: segment.size.into(),
            anchors: [start].into_iter().chain(sampled).collect(),
            end_offset: Some(segment.end.0),
        }
    });
    let consumed = stats.consumed.map(|it| Consumed {
        offset: it.offset.0,
        bytes: it.bytes,
        wall_ms: it.wall_ms,
    });
    ScannedLog::scan(id, Some(stats.is_leader), consumed, &Vec::from_iter(segments))
}
