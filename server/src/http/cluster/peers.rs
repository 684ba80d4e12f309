//! Polls every broker for its report, through the inter-broker listener. Each has a thread, so that no
//! broker and no page waits for one that is frozen.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use penstock_client::{Client, Connection, Error};
use penstock_core::NodeId;
use penstock_core::metadata::FeatureLevel;

use super::history::{History, Interval};
use super::sampler::{FORMAT_VERSION, NodeFacts, NodeReport, ReportQuery, Sampler};
use crate::http::{client, health};
use crate::inspector::Inspector;

/// The time between polls while a console is open, and while none is.
const WATCHED_PERIOD_MS: i64 = 1000;
const UNWATCHED_PERIOD_MS: i64 = 10_000;
/// A console counts as open for this long after a request.
const WATCHED_MS: i64 = 5000;
/// How long a console's first request waits for new reports.
const FIRST_WAIT: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(2);
/// A report that is older than this no longer says how a broker is now.
const CURRENT_MS: i64 = 4000;
/// The span of a broker's recent rates.
const RECENT_MS: i64 = 10_000;

/// What is known of one node. Times are by this node's uptime.
#[derive(Default)]
pub(crate) struct Peer {
    /// Why the latest poll brought no report.
    pub failure: Option<String>,
    /// Whether the latest poll failed for the network.
    pub is_silent: bool,
    polled_ms: i64,
    pub reported_ms: Option<i64>,
    pub facts: Option<NodeFacts>,
    pub topics: BTreeMap<String, [f64; 2]>,
    pub history: History,
}

#[derive(Default)]
pub(crate) struct State {
    /// Every registered broker, and this node.
    pub by_id: BTreeMap<NodeId, Peer>,
    /// When this node last had an active controller, and so current metadata.
    pub quorum_seen_ms: Option<i64>,
    watched_until_ms: i64,
}

pub(crate) struct Peers {
    inspector: Inspector,
    sampler: Arc<Sampler>,
    state: Mutex<State>,
    /// Notified when a console opens, and after each poll.
    changed: Condvar,
}

impl Peer {
    pub fn has_been_polled(&self) -> bool {
        self.failure.is_some() || self.reported_ms.is_some()
    }

    pub fn is_current(&self, now_ms: i64) -> bool {
        self.failure.is_none() && self.reported_ms.is_some_and(|ms| now_ms - ms < CURRENT_MS)
    }

    /// The intervals of the last seconds, or none unless the broker's report is current.
    pub fn recent(&self, now_ms: i64) -> impl Iterator<Item = &Interval> + Clone {
        let end_ms = if self.is_current(now_ms) { i64::MAX } else { i64::MIN };
        self.history.within(now_ms - RECENT_MS..end_ms)
    }
}

impl Peers {
    pub fn new(inspector: Inspector, sampler: Arc<Sampler>) -> Self {
        Self { inspector, sampler, state: Mutex::default(), changed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }

    /// The state for an open console, whose requests keep the polls frequent.
    pub fn watch(&self) -> MutexGuard<'_, State> {
        let (mut state, now_ms) = (self.lock(), self.inspector.uptime_ms());
        if std::mem::replace(&mut state.watched_until_ms, now_ms + WATCHED_MS) > now_ms {
            return state;
        }
        self.changed.notify_all();
        let is_old = |state: &mut State| {
            state.by_id.values().any(|peer| peer.polled_ms <= now_ms - WATCHED_PERIOD_MS)
        };
        self.changed
            .wait_timeout_while(state, FIRST_WAIT, is_old)
            .expect("a panic ends the process")
            .0
    }

    /// A client inside this node that waits for no broker which is known to be silent.
    pub fn client(&self) -> Result<Client> {
        let mut client = client::connect(&self.inspector)?;
        let (state, now_ms) = (self.lock(), self.inspector.uptime_ms());
        let is_silent = |peer: &Peer| peer.is_silent && now_ms - peer.polled_ms < CURRENT_MS;
        client.unresponsive.extend(state.by_id.iter().filter(|it| is_silent(it.1)).map(|it| *it.0));
        Ok(client)
    }

    /// Starts polling the brokers that have registered since the last call.
    pub fn follow_metadata(self: &Arc<Self>) {
        let (image, me) =
            (self.inspector.node_status().0.image, self.inspector.node().config.node_id);
        let mut state = self.lock();
        if health::has_quorum(&self.inspector) {
            state.quorum_seen_ms = Some(self.inspector.uptime_ms());
        }
        for id in image.brokers.keys().copied().chain([me]) {
            let peers = self.clone();
            let thread = std::thread::Builder::new().name("peer".into());
            if !state.by_id.contains_key(&id) && thread.spawn(move || peers.follow(id)).is_ok() {
                state.by_id.insert(id, Peer::default());
            }
        }
    }

    /// Polls a node until it is unregistered.
    fn follow(&self, id: NodeId) {
        let (mut connection, mut query) = (None, ReportQuery::default());
        query.format_version = FORMAT_VERSION;
        while let began_ms = self.inspector.uptime_ms()
            && let Some(outcome) = self.poll(id, &mut connection, query)
        {
            let (mut state, now_ms) = (self.lock(), self.inspector.uptime_ms());
            let peer = state.by_id.entry(id).or_default();
            (peer.polled_ms, peer.is_silent) =
                (now_ms, matches!(outcome, Err(Error::Network { .. })));
            peer.failure = outcome.as_ref().err().map(Error::to_string);
            if let Ok(NodeReport { run, uptime_ms, state: facts, topics, intervals, .. }) = outcome
            {
                let known_ms = if run == query.run { query.after_ms } else { 0 };
                (query.run, query.after_ms) =
                    (run, intervals.last().map_or(known_ms, |it| it.end_ms));
                for mut interval in intervals {
                    interval.end_ms += now_ms - uptime_ms;
                    peer.history.push(interval);
                }
                (peer.reported_ms, peer.facts, peer.topics) = (Some(now_ms), Some(facts), topics);
            }
            self.changed.notify_all();
            loop {
                let is_eager = state.watched_until_ms > began_ms || began_ms < UNWATCHED_PERIOD_MS;
                let period_ms = if is_eager { WATCHED_PERIOD_MS } else { UNWATCHED_PERIOD_MS };
                let Ok(left_ms @ 1..) =
                    u64::try_from(began_ms + period_ms - self.inspector.uptime_ms())
                else {
                    break;
                };
                let waited = self.changed.wait_timeout(state, Duration::from_millis(left_ms));
                state = waited.expect("a panic ends the process").0;
            }
        }
        self.lock().by_id.remove(&id);
    }

    /// `None` if the broker is no longer registered.
    fn poll(
        &self,
        id: NodeId,
        connection: &mut Option<Connection>,
        query: ReportQuery,
    ) -> Option<Result<NodeReport, Error>> {
        if id == self.inspector.node().config.node_id {
            return Some(Ok(self.sampler.report(query)));
        }
        let image = self.inspector.node_status().0.image;
        let address = image.brokers.get(&id)?.inter_broker_endpoint();
        let mut ask = || {
            let address =
                address.ok_or_else(|| Error::Invalid("it has no inter-broker listener".into()))?;
            let mut open = match connection.take().filter(|it| !it.is_expiring()) {
                Some(open) => open,
                None => {
                    Connection::open(address, &address.host, &self.inspector.dialer(), TIMEOUT)?
                }
            };
            // Below this level the poll only finds out whether the broker responds.
            let query = (image.level >= FeatureLevel::V2).then(|| serde_json::to_vec(&query));
            let encoded =
                open.node_report(query.map(|it| it.expect("a query has only numbers")))?;
            *connection = Some(open);
            let why = "brokers share their figures from feature level 2 on";
            let report = serde_json::from_slice(&encoded.ok_or(Error::Invalid(why.into()))?).ok();
            let report = report.filter(|it: &NodeReport| it.format_version == FORMAT_VERSION);
            report.ok_or_else(|| Error::Invalid("its report needs a later release".into()))
        };
        Some(ask())
    }
}
