//! A shard's connections to the leaders that it follows: one fetch session to each, with one fetch
//! in flight. A request lists only the partitions whose position has changed.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kafka_protocol::messages::fetch_request::{
    FetchPartition, FetchTopic, ForgottenTopic, ReplicaState,
};
use kafka_protocol::messages::{ApiVersionsRequest, FetchRequest, FetchResponse};
use penstock_core::Endpoint;
use penstock_core::{
    BrokerEpoch, ErrorCode, LeaderEpoch, Millis, NodeId, Offset, PartitionId, TopicId,
};
use penstock_protocol::ConnectionId;

use crate::message::Position;
use crate::outbox::Network;
use crate::replica::{Copied, Following, Slot};
use crate::shard::{Env, backoff_ms};
use penstock_protocol as wire;

/// The first with the follower's broker epoch. Every release must go on serving it.
const FETCH_VERSION: i16 = 15;
const FETCH_ID: i32 = 1;
const NUDGE_ID: i32 = 2;
const MAX_PATIENCE_MS: Millis = 60_000;

#[derive(Default)]
pub(crate) struct Fetchers(BTreeMap<NodeId, Fetcher>);

#[derive(Default)]
struct Fetcher {
    members: BTreeMap<PartitionId, (Slot, Following)>,
    /// How many members are [`Following::Writing`].
    writing: usize,
    /// Those whose position may differ from what the session has.
    changed: BTreeSet<PartitionId>,
    /// One of those is not in the session, and should not have to wait out a parked fetch.
    has_newcomer: bool,
    link: Option<Link>,
    failures: u32,
    /// Fetches in a row that timed out. Each gets longer, in case the link is merely slow.
    timeouts: u32,
    retry_at: Millis,
    /// The leader's registration when it was last dialled.
    dialled: Option<(BrokerEpoch, Endpoint)>,
}

struct Link {
    connection: ConnectionId,
    is_connected: bool,
    /// Of the connect or the fetch that is out.
    deadline: Option<Millis>,
    was_nudged: bool,
    /// Set by its first fetch.
    renewal_ms: Option<Millis>,
    session_id: i32,
    session_epoch: i32,
    session: BTreeMap<PartitionId, Position>,
}

impl Fetchers {
    pub fn set(&mut self, leader: NodeId, id: PartitionId, slot: Slot, following: Following) {
        let fetcher = self.0.entry(leader).or_default();
        let before = fetcher.members.insert(id, (slot, following)).map(|member| member.1);
        if before != Some(following) {
            fetcher.writing += usize::from(following == Following::Writing);
            fetcher.writing -= usize::from(before == Some(Following::Writing));
            fetcher.has_newcomer |= matches!(following, Following::At(_));
            fetcher.changed.insert(id);
        }
    }

    /// The slot tells a replica on its way out from a new one of the same partition.
    pub fn remove(&mut self, leader: NodeId, id: PartitionId, slot: Slot) {
        let Some(fetcher) = self.0.get_mut(&leader) else { return };
        if fetcher.members.get(&id).is_some_and(|member| member.0 == slot) {
            let before = fetcher.members.remove(&id).map(|member| member.1);
            fetcher.writing -= usize::from(before == Some(Following::Writing));
            fetcher.changed.insert(id);
        }
    }

    fn on(&mut self, connection: ConnectionId) -> Option<(NodeId, &mut Fetcher)> {
        let uses = |link: &Link| link.connection == connection;
        let found = self.0.iter_mut().find(|(_, fetcher)| fetcher.link.as_ref().is_some_and(uses));
        found.map(|(leader, fetcher)| (*leader, fetcher))
    }

    pub fn connected(&mut self, connection: ConnectionId) {
        if let Some(link) = self.on(connection).and_then(|(_, fetcher)| fetcher.link.as_mut()) {
            (link.is_connected, link.deadline) = (true, None);
        }
    }

    pub fn closed(
        &mut self,
        connection: ConnectionId,
        cause: &dyn std::fmt::Display,
        env: &mut Env,
    ) {
        if let Some((leader, fetcher)) = self.on(connection) {
            fetcher.fail(leader, cause, env);
        }
    }

    /// Takes a leader's frame, and hands each partition in it to `copied`.
    pub fn frame(
        &mut self,
        connection: ConnectionId,
        frame: Bytes,
        env: &mut Env,
        mut copied: impl FnMut(PartitionId, NodeId, Copied, &mut Env),
    ) {
        let Some((leader, fetcher)) = self.on(connection) else { return };
        if frame.starts_with(&NUDGE_ID.to_be_bytes()) {
            return;
        }
        let response = match wire::fetch_response::decode(frame, FETCH_VERSION) {
            Ok(FetchResponse { error_code: code, .. }) if code != 0 => {
                let cause = format!("it answered {:?}", ErrorCode::from(code));
                return fetcher.fail(leader, &cause, env);
            }
            Ok(response) => response,
            Err(cause) => return fetcher.fail(leader, &cause, env),
        };
        let link = fetcher.link.as_mut().expect("it was found by its link");
        (link.deadline, link.session_id) = (None, response.session_id);
        link.session_epoch =
            if link.session_id == 0 { 0 } else { link.session_epoch % i32::MAX + 1 };
        (fetcher.failures, fetcher.timeouts) = (0, 0);
        for topic in response.responses {
            for part in topic.partitions {
                let id = PartitionId {
                    topic: TopicId(topic.topic_id.into()),
                    index: part.partition_index,
                };
                let Some(&position) = link.session.get(&id) else { continue };
                let (epoch, end) = (part.diverging_epoch.epoch, part.diverging_epoch.end_offset);
                let answer = Copied {
                    position,
                    error: (part.error_code != 0).then(|| part.error_code.into()),
                    high_watermark: Offset(part.high_watermark),
                    log_start: Offset(part.log_start_offset),
                    diverging: (end >= 0).then_some((LeaderEpoch(epoch), Offset(end))),
                    records: part.records.unwrap_or_default(),
                };
                copied(id, leader, answer, env);
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        let deadline = |fetcher: &Fetcher| match &fetcher.link {
            Some(link) => link.deadline,
            None => Some(fetcher.retry_at),
        };
        self.0.values().filter_map(deadline).min()
    }

    /// Dials, fetches and hangs up as needed. Call it after the replicas have advanced.
    pub fn advance(&mut self, env: &mut Env) {
        self.0.retain(|&leader, fetcher| {
            if fetcher.members.is_empty() {
                fetcher.hang_up(env);
                return false;
            }
            fetcher.advance(leader, env);
            true
        });
    }
}

impl Fetcher {
    fn hang_up(&mut self, env: &mut Env) {
        env.out.network.extend(self.link.take().map(|link| Network::Close(link.connection)));
    }

    fn fail(&mut self, leader: NodeId, cause: &dyn std::fmt::Display, env: &mut Env) {
        /// A leader that has just died is replaced within this many tries, which needs no warning.
        const QUIET_FAILURES: u32 = 6;
        self.hang_up(env);
        self.retry_at = env.now.steady_ms + backoff_ms(&mut self.failures, &env.node.config);
        if self.failures > QUIET_FAILURES {
            env.complain(
                |log| &mut log.replication,
                format_args!("cannot fetch from node {leader}: {cause}"),
            );
        }
    }

    fn patience_ms(&self, env: &Env) -> Millis {
        let config = &env.node.config;
        let patience = config.broker_session_timeout_ms << self.timeouts.min(5);
        config.replica_fetch_wait_max_ms + patience.min(MAX_PATIENCE_MS)
    }

    fn advance(&mut self, leader: NodeId, env: &mut Env) {
        let (now_ms, deadline) = (env.now.steady_ms, env.now.steady_ms + self.patience_ms(env));
        let broker = env.view.image.brokers.get(&leader);
        let address =
            broker.and_then(|broker| Some((broker.epoch, broker.inter_broker_endpoint()?)));
        if address != self.dialled.as_ref().map(|(epoch, endpoint)| (*epoch, endpoint)) {
            self.dialled = address.map(|(epoch, endpoint)| (epoch, endpoint.clone()));
            (self.failures, self.retry_at) = (0, now_ms);
            self.hang_up(env);
        }
        match &mut self.link {
            None if self.retry_at <= now_ms => self.dial(leader, deadline, env),
            None => {}
            Some(link) if link.deadline.is_some_and(|deadline| deadline <= now_ms) => {
                self.timeouts += u32::from(link.is_connected);
                self.fail(leader, &"it did not answer in time", env);
            }
            Some(link) if !link.is_connected => {}
            // Any request behind a follower's parked fetch makes the leader answer it.
            Some(link) if link.deadline.is_some() => {
                let nudges = self.has_newcomer && !link.was_nudged;
                link.was_nudged |= nudges;
                if nudges {
                    let nudge = wire::encode_request(
                        &ApiVersionsRequest::default(),
                        0,
                        NUDGE_ID,
                        "penstock",
                    )
                    .expect("the request encodes");
                    env.out.send(link.connection, nudge);
                }
            }
            Some(_) if self.writing > 0 => {}
            Some(link) if link.renewal_ms.is_some_and(|due| due <= now_ms) => {
                self.hang_up(env);
                self.dial(leader, deadline, env);
            }
            Some(_) => self.fetch(deadline, env),
        }
    }

    fn dial(&mut self, leader: NodeId, deadline: Millis, env: &mut Env) {
        let Some((_, endpoint)) = &self.dialled else {
            return self.fail(leader, &"it has no address for brokers", env);
        };
        let connection = env.new_connection();
        env.out.network.push(Network::Connect(connection, endpoint.clone()));
        self.link = Some(Link {
            connection,
            is_connected: false,
            deadline: Some(deadline),
            was_nudged: false,
            renewal_ms: None,
            session_id: 0,
            session_epoch: 0,
            session: BTreeMap::new(),
        });
    }

    fn fetch(&mut self, deadline: Millis, env: &mut Env) {
        let link = self.link.as_mut().expect("it is connected");
        link.renewal_ms.get_or_insert_with(|| env.renewal_ms());
        let config = &env.node.config;
        if link.session_epoch == 0 {
            link.session.clear();
            self.changed.extend(self.members.keys());
        }
        let follower = ReplicaState::default()
            .with_replica_id(config.node_id.0.into())
            .with_replica_epoch(env.view.status.broker_epoch.map_or(-1, |epoch| epoch.0));
        let mut request = FetchRequest::default()
            .with_cluster_id((link.session_epoch == 0).then(|| wire::text(&env.node.cluster_id)))
            .with_replica_state(follower)
            .with_max_wait_ms(config.replica_fetch_wait_max_ms as i32)
            .with_min_bytes(config.replica_fetch_min_bytes as i32)
            .with_max_bytes(config.replica_fetch_response_max_bytes as i32)
            .with_session_id(link.session_id)
            .with_session_epoch(link.session_epoch);
        for id in std::mem::take(&mut self.changed) {
            let topic_id = uuid::Uuid::from(id.topic.0);
            if let Some(&(_, Following::At(position))) = self.members.get(&id) {
                link.session.insert(id, position);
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
            } else if link.session.remove(&id).is_some() {
                let forgotten = ForgottenTopic::default().with_topic_id(topic_id);
                request.forgotten_topics_data.push(forgotten.with_partitions(vec![id.index]));
            }
        }
        (link.deadline, link.was_nudged, self.has_newcomer) = (Some(deadline), false, false);
        env.out.send(
            link.connection,
            wire::encode_request(&request, FETCH_VERSION, FETCH_ID, "penstock")
                .expect("the request encodes"),
        );
    }
}
