//! The costly part of monitoring: what is cached, and where the groups stand. It is done only on
//! demand, by one thread, and is reused for long enough to bound its share of a core.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant, SystemTime};

use crate::inspector::Inspector;
use anyhow::{Result, anyhow};
use nix::time::ClockId;
use penstock_broker::PartitionStats;
use penstock_broker::metrics::FetchedBytes;
use penstock_client::TopicPartition;
use penstock_client::groups::AllOffsets;
use penstock_core::ProducerId;
use penstock_tuning::cache::{
    self, Anchor, ClientHits, Groups, Hits, Log, OffsetSnapshot, Report, ScannedLog, Segment,
    TopicHits,
};

use crate::http::client;
use crate::http::counters::Counters;

/// Paces are measured over at least this long where they can be, which spans two auto-commits.
const WINDOW: Duration = Duration::from_secs(10);
/// Earlier surveys are kept this far apart, and for this long.
const SPACING: Duration = Duration::from_secs(2);
const MEMORY: Duration = Duration::from_secs(600);
const LEAST_WINDOW: Duration = Duration::from_millis(500);

pub(crate) struct Survey {
    pub report: Report,
    pub all_offsets: AllOffsets,
    /// The partitions led here that have an open transaction.
    pub held: Vec<Held>,
    /// Whether nothing is missing from those.
    pub is_complete: bool,
    pub began: Instant,
    cpu_time: Duration,
}

/// A partition, and the transaction that its readers of committed records wait for.
pub(crate) struct Held {
    pub id: TopicPartition,
    pub producer: ProducerId,
    pub since_ms: i64,
    pub unstable_records: i64,
}

pub(crate) struct Surveys {
    inspector: Inspector,
    counters: Arc<Counters>,
    /// The latest, and whether the next is under way.
    state: Mutex<(Option<Arc<Survey>>, bool)>,
    done: Condvar,
    past: Mutex<VecDeque<Past>>,
}

struct Past {
    at: Instant,
    snapshot: OffsetSnapshot,
    topics: BTreeMap<String, FetchedBytes>,
    clients: BTreeMap<String, FetchedBytes>,
}

impl Surveys {
    pub fn new(inspector: Inspector, counters: Arc<Counters>) -> Self {
        let (state, done, past) = Default::default();
        Self { inspector, counters, state, done, past }
    }

    /// Makes a new one unless that would take more than one part in `thrift` of a core. After
    /// `timeout` it gives the last one instead.
    pub fn get(self: &Arc<Self>, thrift: u32, timeout: Duration) -> Option<Arc<Survey>> {
        let mut state = self.state.lock().expect("a panic ends the process");
        let is_fresh = |last: &Arc<Survey>| last.began.elapsed() < last.cpu_time * thrift;
        if state.0.as_ref().is_some_and(is_fresh) {
            return state.0.clone();
        }
        if !state.1 {
            let surveys = self.clone();
            let survey = move || {
                let survey = Arc::new(surveys.take());
                *surveys.state.lock().expect("a panic ends the process") = (Some(survey), false);
                surveys.done.notify_all();
            };
            state.1 = std::thread::Builder::new().name("survey".into()).spawn(survey).is_ok();
        }
        let waited = self.done.wait_timeout_while(state, timeout, |state| state.1);
        waited.expect("a panic ends the process").0.0.clone()
    }

    fn take(&self) -> Survey {
        let (began, node, mut notes) = (Instant::now(), self.inspector.node(), Vec::new());
        // Groups before logs, so that none is past its log's end.
        let all_offsets = match crate::http::health::openness(&self.inspector.node_status().0) {
            _ if !node.config.is_broker => Ok(AllOffsets::default()),
            Ok(()) => {
                client::connect(&self.inspector).and_then(|mut client| Ok(client.all_offsets()?))
            }
            Err(reason) => Err(anyhow!(reason)),
        };
        let all_offsets = all_offsets.unwrap_or_else(|error| AllOffsets {
            problems: vec![format!("{error:#}")],
            ..AllOffsets::default()
        });
        notes.extend(
            all_offsets.problems.iter().map(|why| format!("Some groups are missing: {why}")),
        );
        let (at, reading) = (Instant::now(), self.counters.read());
        let mut held = Vec::new();
        let logs = self.logs(&mut held, &mut notes);
        let topics = reading.fetched().map(|(name, bytes)| (name.clone(), bytes)).collect();
        let now = Past {
            at,
            snapshot: OffsetSnapshot::of(&logs, &all_offsets),
            topics,
            clients: reading.clients,
        };
        let is_complete = notes.is_empty();
        let report =
            Report { node_id: Some(node.config.node_id.0), notes, ..self.compare(now, &logs) };
        let cpu_time = ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
        Survey {
            report,
            all_offsets,
            held,
            is_complete,
            began,
            cpu_time: cpu_time.unwrap_or_default(),
        }
    }

    fn logs(&self, held: &mut Vec<Held>, notes: &mut Vec<String>) -> Vec<ScannedLog> {
        let partition_stats = self.inspector.partition_stats().unwrap_or_else(|shard| {
            notes.push(format!("The partitions are missing, as shard {shard} does not answer"));
            Vec::new()
        });
        let (image, mut failure) = (self.inspector.node_status().0.image, None);
        let survey = |outline: PartitionStats| {
            let id =
                TopicPartition::new(&image.topics.get(&outline.id.topic)?.name, outline.id.index);
            let first = outline
                .open
                .iter()
                .min_by_key(|(_, open)| open.first)
                .filter(|_| outline.is_leader);
            held.extend(first.map(|&(producer, open)| Held {
                id: id.clone(),
                producer,
                since_ms: open.since_ms,
                unstable_records: outline.unstable_records,
            }));
            survey(id, &outline).map_err(|error| failure = Some(error)).ok()
        };
        let logs = partition_stats.into_iter().filter_map(survey).collect();
        notes.extend(failure.map(|error| format!("Some partitions are missing: {error:#}")));
        logs
    }

    /// Holds the present against an earlier survey, and keeps it for a later one.
    fn compare(&self, now: Past, logs: &[ScannedLog]) -> Report {
        let mut past = self.past.lock().expect("a panic ends the process");
        past.retain(|earlier| now.at - earlier.at < MEMORY);
        while past.get(1).is_some_and(|second| now.at - second.at >= WINDOW) {
            past.pop_front();
        }
        let before = past.front().filter(|earlier| now.at - earlier.at >= LEAST_WINDOW);
        let seconds = |earlier: &Past| (now.at - earlier.at).as_millis() as f64 / 1e3;
        let (headroom, paced) =
            (cache::headroom_bytes(), before.map(|it| (&it.snapshot, seconds(it))));
        let groups = Groups::new(&now.snapshot, paced, logs, headroom.unwrap_or(0));
        let now_ms = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64);
        let topics = hits(&now.topics, before.map(|it| &it.topics));
        let clients = hits(&now.clients, before.map(|it| &it.clients));
        let sum = |past: &Past| {
            let add =
                |[cache, disk]: [u64; 2], one: &FetchedBytes| [cache + one.cache, disk + one.disk];
            past.topics.values().fold([0; 2], add)
        };
        let report = Report {
            headroom_bytes: headroom,
            hits: Some(Hits::new(sum(&now), before.map(sum))),
            topics: topics.map(|(topic, hits)| TopicHits { topic, hits }).collect(),
            clients: clients.map(|(client_id, hits)| ClientHits { client_id, hits }).collect(),
            ..Report::new(logs, Some(&groups), now_ms)
        };
        if past.back().is_none_or(|last| now.at - last.at >= SPACING) {
            past.push_back(now);
        }
        report
    }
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

fn survey(id: TopicPartition, outline: &PartitionStats) -> Result<ScannedLog> {
    let segments = outline.segments.iter().map(|segment| {
        let passed = segment.samples.iter().filter(|it| it.position <= segment.size);
        let passed = passed.map(|it| Anchor {
            position: it.position.into(),
            offset: Some(it.offset.0),
            wall_ms: it.wall_ms,
        });
        let start =
            Anchor { position: 0, offset: Some(segment.base.0), wall_ms: segment.created_ms };
        Segment {
            path: segment.path(&outline.dir),
            size: segment.size.into(),
            anchors: [start].into_iter().chain(passed).collect(),
            end_offset: Some(segment.end.0),
        }
    });
    Log { id, is_leader: Some(outline.is_leader), segments: segments.collect() }.scan()
}
