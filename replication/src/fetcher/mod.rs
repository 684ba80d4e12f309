//! A shard's connections to the leaders that it follows, one for each [`Source`]. Each has one fetch
//! session, with one fetch in flight. A request lists only the partitions whose position has changed.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use bytes::Bytes;
use kafka_protocol::messages::fetch_request::{
    FetchPartition, FetchTopic, ForgottenTopic, ReplicaState,
};
use kafka_protocol::messages::{ApiVersionsRequest, FetchRequest, FetchResponse};
use kafka_protocol::protocol::Request;
use penstock_config::NodeConfig;
use penstock_core::metadata::Image;
use penstock_core::{
    BrokerEpoch, Endpoint, ErrorCode, LeaderEpoch, Millis, NodeId, Offset, PartitionId, PeerLink,
    TopicId,
};
use penstock_protocol::{ConnectionId, encode_request, fetch_response, text};

use crate::follower::{FetchPosition, FetchState, FetchedPartition};
use crate::timing::{backoff_ms, renewal_ms};

/// The first version that carries the follower's broker epoch. Every release must go on serving it.
const FETCH_VERSION: i16 = 15;
/// The correlation ids of a fetch, and of the request that ends a fetch's long poll.
const FETCH_ID: i32 = 1;
const WAKEUP_ID: i32 = 2;
const MAX_TIMEOUT_MS: Millis = 60_000;
/// How long the next fetch waits for the last one's batches to be written.
const WRITE_WAIT_MS: Millis = 20;
/// A leader that has just died is replaced within this many tries, which need no warning.
const QUIET_FAILURES: u32 = 6;

/// Which fetcher a replica uses. Replicas outside the ISR have a fetcher of their own, so that their
/// large responses and disk reads delay no `acks=all` produce.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    pub leader: NodeId,
    pub is_in_sync: bool,
}

pub trait FetcherNetwork {
    /// Starts to connect. This ends in [`Fetchers::connected`] or [`Fetchers::fail`].
    fn connect(&mut self, source: Source, endpoint: &Endpoint) -> ConnectionId;
    fn send(&mut self, id: ConnectionId, frame: Bytes);
    fn close(&mut self, id: ConnectionId);
}

pub struct FetcherContext<'a> {
    pub config: &'a NodeConfig,
    pub cluster_id: &'a str,
    pub image: &'a Image,
    pub broker_epoch: Option<BrokerEpoch>,
    pub now_ms: Millis,
    pub network: &'a mut dyn FetcherNetwork,
    /// The last error of each fetcher that has failed for longer than a failover takes.
    pub failures: &'a mut BTreeMap<Source, String>,
}

/// `K` tells a replica that is being removed from a new replica of the same partition.
#[derive(Default)]
pub struct Fetchers<K> {
    by_source: BTreeMap<Source, Fetcher<K>>,
    /// Lines for the caller to log.
    pub warnings: Vec<String>,
    /// What the last response said of its leader's produces, for the caller to take.
    pub produce_times: Option<[u64; 2]>,
}

#[derive(Default)]
struct Fetcher<K> {
    partitions: BTreeMap<PartitionId, (K, FetchState)>,
    /// How many partitions are [`FetchState::Writing`].
    writing: usize,
    /// When the next fetch goes ahead without the partitions that are still writing.
    write_deadline: Option<Millis>,
    /// The partitions whose position may differ from the one in the session.
    changed: BTreeSet<PartitionId>,
    /// A partition has a position to fetch from, and should not have to wait out a long poll.
    needs_wakeup: bool,
    link: PeerLink<ConnectionId>,
    /// When the connect or the fetch that is in flight times out.
    deadline: Option<Millis>,
    /// How many fetches in a row have timed out. Each gets longer, in case the link is merely slow.
    timeouts: u32,
    /// The leader's registration when it was last dialled.
    dialled: Option<(BrokerEpoch, Endpoint)>,
    session: Session,
}

/// The fetch session on one connection, as the leader has it.
#[derive(Default)]
struct Session {
    id: i32,
    epoch: i32,
    positions: BTreeMap<PartitionId, FetchPosition>,
    has_sent_wakeup: bool,
}

impl<K: Copy + Default + PartialEq> Fetchers<K> {
    pub fn set(&mut self, source: Source, id: PartitionId, key: K, state: FetchState) {
        let fetcher = self.by_source.entry(source).or_default();
        let before = fetcher.partitions.insert(id, (key, state)).map(|(_, state)| state);
        if before != Some(state) {
            fetcher.writing += usize::from(state == FetchState::Writing);
            fetcher.writing -= usize::from(before == Some(FetchState::Writing));
            fetcher.needs_wakeup |= matches!(state, FetchState::At(_));
            fetcher.changed.insert(id);
        }
    }

    pub fn remove(&mut self, source: Source, id: PartitionId, key: K) {
        let Some(fetcher) = self.by_source.get_mut(&source) else { return };
        if fetcher.partitions.get(&id).is_some_and(|partition| partition.0 == key) {
            let before = fetcher.partitions.remove(&id).map(|(_, state)| state);
            fetcher.writing -= usize::from(before == Some(FetchState::Writing));
            fetcher.changed.insert(id);
        }
    }

    pub fn connected(&mut self, source: Source, ctx: &FetcherContext) {
        if let Some(fetcher) = self.by_source.get_mut(&source) {
            fetcher.link.connected(renewal_ms(ctx.config, ctx.now_ms));
            fetcher.deadline = None;
        }
    }

    /// Closes the connection to a leader, and dials again after a backoff.
    pub fn fail(&mut self, source: Source, cause: &dyn Display, ctx: &mut FetcherContext) {
        let fetcher = self.by_source.get_mut(&source);
        self.warnings.extend(fetcher.and_then(|fetcher| fetcher.fail(source, cause, ctx)));
    }

    /// Takes a leader's frame, and returns the partitions in it.
    pub fn handle_frame(
        &mut self,
        source: Source,
        frame: Bytes,
        ctx: &mut FetcherContext,
    ) -> Vec<(PartitionId, FetchedPartition)> {
        let is_fetch = !frame.starts_with(&WAKEUP_ID.to_be_bytes());
        let Some(fetcher) = self.by_source.get_mut(&source).filter(|_| is_fetch) else {
            return Vec::new();
        };
        let cause = match fetch_response::decode(frame, FETCH_VERSION) {
            Ok(response) if response.error_code == 0 => {
                ctx.failures.remove(&source);
                self.produce_times = fetch_response::produce_times(&response);
                return fetcher.fetched(response);
            }
            Ok(response) => format!("it answered {:?}", ErrorCode::from(response.error_code)),
            Err(cause) => cause,
        };
        self.fail(source, &cause, ctx);
        Vec::new()
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        let deadline = |fetcher: &Fetcher<K>| {
            fetcher.link.next_dial_ms().or(fetcher.deadline).or(fetcher.write_deadline)
        };
        self.by_source.values().filter_map(deadline).min()
    }

    /// Dials, fetches and disconnects as needed. Call this after the replicas have advanced.
    pub fn advance(&mut self, ctx: &mut FetcherContext) {
        self.by_source.retain(|&source, fetcher| {
            if fetcher.partitions.is_empty() {
                fetcher.disconnect(ctx);
                ctx.failures.remove(&source);
                return false;
            }
            if let Err(cause) = fetcher.advance(source, ctx) {
                self.warnings.extend(fetcher.fail(source, &cause, ctx));
            }
            true
        });
    }
}

impl<K> Fetcher<K> {
    fn disconnect(&mut self, ctx: &mut FetcherContext) {
        self.link.close().into_iter().for_each(|id| ctx.network.close(id));
    }

    /// Returns a warning, once the failures have gone on for longer than a failover takes.
    fn fail(
        &mut self,
        source: Source,
        cause: &dyn Display,
        ctx: &mut FetcherContext,
    ) -> Option<String> {
        let closed = self.link.fail(ctx.now_ms, |failures| backoff_ms(failures, ctx.config));
        closed.into_iter().for_each(|id| ctx.network.close(id));
        let warning = (self.link.failures() > QUIET_FAILURES)
            .then(|| format!("cannot fetch from node {}: {cause}", source.leader))?;
        ctx.failures.insert(source, warning.clone());
        Some(warning)
    }

    fn new_deadline(&self, ctx: &FetcherContext) -> Option<Millis> {
        let timeout_ms = ctx.config.broker_session_timeout_ms << self.timeouts.min(5);
        Some(ctx.now_ms + ctx.config.replica_fetch_wait_max_ms + timeout_ms.min(MAX_TIMEOUT_MS))
    }

    fn advance(&mut self, source: Source, ctx: &mut FetcherContext) -> Result<(), &'static str> {
        let broker = ctx.image.brokers.get(&source.leader);
        let address =
            broker.and_then(|broker| Some((broker.epoch, broker.inter_broker_endpoint()?)));
        if address != self.dialled.as_ref().map(|(epoch, endpoint)| (*epoch, endpoint)) {
            self.dialled = address.map(|(epoch, endpoint)| (epoch, endpoint.clone()));
            self.disconnect(ctx);
            self.link = PeerLink::default();
        }
        self.pause_slow_writers(ctx.now_ms);
        match self.link.established() {
            None if self.link.is_dial_due(ctx.now_ms) => return self.dial(source, ctx),
            None if self.link.connection().is_none() => {}
            established if self.deadline.is_some_and(|deadline| deadline <= ctx.now_ms) => {
                self.timeouts += u32::from(established.is_some());
                return Err("it did not answer in time");
            }
            None => {}
            // Any request behind a follower's long poll makes the leader answer that poll.
            Some(id)
                if self.deadline.is_some()
                    && self.needs_wakeup
                    && !self.session.has_sent_wakeup =>
            {
                self.session.has_sent_wakeup = true;
                ctx.network.send(id, encode(&ApiVersionsRequest::default(), 0, WAKEUP_ID));
            }
            Some(_) if self.deadline.is_some() || self.writing > 0 => {}
            Some(_) if self.link.is_renewal_due(ctx.now_ms) => {
                self.disconnect(ctx);
                return self.dial(source, ctx);
            }
            Some(id) => {
                let request = self.next_request(ctx);
                (self.deadline, self.needs_wakeup) = (self.new_deadline(ctx), false);
                self.session.has_sent_wakeup = false;
                ctx.network.send(id, encode(&request, FETCH_VERSION, FETCH_ID));
            }
        }
        Ok(())
    }

    /// Keeps one partition's slow write from holding up the next fetch of the others.
    fn pause_slow_writers(&mut self, now_ms: Millis) {
        if self.writing == 0 || self.deadline.is_some() {
            self.write_deadline = None;
        } else if *self.write_deadline.get_or_insert(now_ms + WRITE_WAIT_MS) <= now_ms {
            for id in &self.changed {
                if let Some((_, state @ FetchState::Writing)) = self.partitions.get_mut(id) {
                    *state = FetchState::Paused;
                }
            }
            (self.writing, self.write_deadline) = (0, None);
        }
    }

    fn dial(&mut self, source: Source, ctx: &mut FetcherContext) -> Result<(), &'static str> {
        let (_, endpoint) = self.dialled.as_ref().ok_or("it has no inter-broker listener")?;
        self.link.dialled(ctx.network.connect(source, endpoint));
        (self.deadline, self.session) = (self.new_deadline(ctx), Session::default());
        Ok(())
    }

    fn next_request(&mut self, ctx: &FetcherContext) -> FetchRequest {
        let (session, config) = (&mut self.session, ctx.config);
        if session.epoch == 0 {
            session.positions.clear();
            self.changed.extend(self.partitions.keys());
        }
        let follower = ReplicaState::default()
            .with_replica_id(config.node_id.0.into())
            .with_replica_epoch(ctx.broker_epoch.map_or(-1, |epoch| epoch.0));
        let mut request = FetchRequest::default()
            .with_cluster_id((session.epoch == 0).then(|| text(ctx.cluster_id)))
            .with_replica_state(follower)
            .with_max_wait_ms(config.replica_fetch_wait_max_ms as i32)
            .with_min_bytes(config.replica_fetch_min_bytes as i32)
            .with_max_bytes(config.replica_fetch_response_max_bytes as i32)
            .with_session_id(session.id)
            .with_session_epoch(session.epoch);
        for id in std::mem::take(&mut self.changed) {
            let topic_id = uuid::Uuid::from(id.topic.0);
            if let Some(&(_, FetchState::At(position))) = self.partitions.get(&id) {
                session.positions.insert(id, position);
                let partition = FetchPartition::default()
                    .with_partition(id.index)
                    .with_current_leader_epoch(position.leader_epoch.0)
                    .with_fetch_offset(position.offset.0)
                    .with_log_start_offset(position.log_start.0)
                    .with_last_fetched_epoch(position.last_epoch.0)
                    .with_partition_max_bytes(config.replica_fetch_max_bytes as i32);
                if request.topics.last().is_none_or(|topic| topic.topic_id != topic_id) {
                    request.topics.push(FetchTopic::default().with_topic_id(topic_id));
                }
                request.topics.last_mut().expect("it has one").partitions.push(partition);
            } else if session.positions.remove(&id).is_some() {
                let forgotten = ForgottenTopic::default().with_topic_id(topic_id);
                request.forgotten_topics_data.push(forgotten.with_partitions(vec![id.index]));
            }
        }
        request
    }

    fn fetched(&mut self, response: FetchResponse) -> Vec<(PartitionId, FetchedPartition)> {
        let (session, mut fetched) = (&mut self.session, Vec::new());
        session.id = response.session_id;
        session.epoch = if session.id == 0 { 0 } else { session.epoch % i32::MAX + 1 };
        (self.deadline, self.timeouts) = (None, 0);
        self.link.succeeded();
        for topic in response.responses {
            let topic_id = TopicId(topic.topic_id.into());
            for part in topic.partitions {
                let id = PartitionId { topic: topic_id, index: part.partition_index };
                let Some(&position) = session.positions.get(&id) else { continue };
                let (epoch, end) = (part.diverging_epoch.epoch, part.diverging_epoch.end_offset);
                let partition = FetchedPartition {
                    position,
                    error: (part.error_code != 0).then(|| part.error_code.into()),
                    high_watermark: Offset(part.high_watermark),
                    log_start: Offset(part.log_start_offset),
                    diverging: (end >= 0).then_some((LeaderEpoch(epoch), Offset(end))),
                    records: part.records.unwrap_or_default(),
                };
                fetched.push((id, partition));
            }
        }
        fetched
    }
}

fn encode(request: &impl Request, version: i16, correlation_id: i32) -> Bytes {
    encode_request(request, version, correlation_id, "penstock").expect("the request is valid")
}
