//! A consumer that reads its share of a topic's partitions with fetch sessions, or that is a member of a
//! share group.

use anyhow::{Result, ensure};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use kafka_protocol::protocol::Encodable;

use super::connection::{Connection, Outcome};
use super::coordinator::{Coordinator, KeyType};
use super::cursor::{Cursor, Scratch};
use super::member::Member;
use super::routes::Routes;
use super::share_session::ShareSession;
use super::worker::StepContext;
use super::{BACKOFF, MAX_FETCH_BYTES, MAX_FETCH_WAIT, MS, Nanos, Shared};
use crate::Settings;

const SESSIONS_FROM: i16 = 7;

#[derive(Default)]
pub(super) struct Consumer {
    /// The index of the consumer's subscription among those of all topics.
    pub subscription: usize,
    topic: usize,
    /// The position in each assigned partition, in order of partition.
    pub cursors: Vec<Cursor>,
    pub member: Option<Member>,
    pub connections: Vec<Connection<()>>,
    /// The fetch session of each connection, at the same index.
    sessions: Vec<Session>,
    share_sessions: Vec<ShareSession>,
    scratch: Scratch,
}

#[derive(Default)]
struct Session {
    id: i32,
    /// The session epoch. Zero makes the next request a full fetch, which starts a new session.
    epoch: i32,
    /// The cursors that have moved since the last request.
    moved: Vec<usize>,
    /// Whether the session's partitions have changed since the request in flight was sent.
    is_outdated: bool,
    not_before: Nanos,
    rotation: usize,
}

impl Consumer {
    /// Makes the consumer at `place` among those of a subscription.
    pub fn new(subscription: usize, place: usize, shared: &Shared) -> Self {
        let (settings, of) = (&shared.settings, &shared.subscriptions[subscription]);
        let mut consumer = Self { subscription, topic: of.topic, ..Self::default() };
        if let Some(protocol) = settings.group_protocol {
            let ask =
                shared.router.routes().leaders[of.topic][place % settings.partitions as usize];
            let coordinator = Coordinator::new(of.group.clone(), KeyType::Group, ask);
            consumer.member =
                Some(Member::new(coordinator, protocol, &shared.topics[of.topic], settings));
        } else {
            let own = (place..settings.partitions as usize).step_by(settings.readers() as usize);
            consumer.cursors =
                own.filter_map(|partition| of.unowned().remove(&partition)).collect();
        }
        consumer
    }

    /// Whether the consumer has its fair share of the partitions.
    pub fn is_settled(&self, settings: &Settings) -> bool {
        if settings.is_share() {
            return self.member.as_ref().is_some_and(|member| !member.assignment.is_empty());
        }
        let (partitions, readers) = (settings.partitions as usize, settings.readers() as usize);
        (partitions / readers..=partitions.div_ceil(readers)).contains(&self.cursors.len())
    }

    pub fn update_routes(&mut self, routes: &Routes) {
        let leaders = &routes.leaders[self.topic];
        // A member may be assigned any partition.
        let needed = match self.member {
            Some(_) => leaders.clone(),
            None => self.cursors.iter().map(|cursor| leaders[cursor.partition]).collect(),
        };
        for leader in needed {
            if self.connections.iter().all(|connection| connection.node != leader) {
                self.connections.push(Connection::closed(leader));
                self.sessions.push(Session::default());
                self.share_sessions.push(ShareSession::default());
            }
        }
        for cursor in &mut self.cursors {
            let leader = leaders[cursor.partition];
            let former = std::mem::replace(&mut cursor.leader, leader);
            for (connection, session) in self.connections.iter().zip(&mut self.sessions) {
                session.is_outdated |=
                    former != leader && [former, leader].contains(&connection.node);
            }
        }
    }

    /// Takes a step in the group, and then hands over and takes up partitions as it has assigned
    /// them. A partition that its former owner still has is taken up in a later step.
    pub fn step_member(&mut self, context: &mut StepContext) -> Result<()> {
        let Some(member) = &mut self.member else { return Ok(()) };
        member.step(&mut self.cursors, context)?;
        let (assigned, cursors) = (&member.assignment, &mut self.cursors);
        if context.shared.settings.is_share()
            || cursors.iter().map(|cursor| &cursor.partition).eq(assigned)
        {
            return Ok(());
        }
        let mut unowned = context.shared.subscriptions[self.subscription].unowned();
        unowned.extend(cursors.drain(..).map(|cursor| (cursor.partition, cursor)));
        cursors.extend(assigned.iter().filter_map(|partition| unowned.remove(partition)));
        drop(unowned);
        self.update_routes(context.routes);
        for session in &mut self.sessions {
            (session.is_outdated, session.moved) = (true, Vec::new());
        }
        Ok(())
    }

    fn step_share(&mut self, context: &mut StepContext) -> Result<()> {
        let member = self.member.as_ref().expect("the consumer is in a share group");
        let subscription = &context.shared.subscriptions[self.subscription];
        for (session, connection) in self.share_sessions.iter_mut().zip(&mut self.connections) {
            session.step(connection, member, (subscription, &mut self.scratch), context)?;
        }
        // No partition is finished before the producers are.
        if context.now >= context.shared.control.end() {
            for cursor in subscription.unowned().values_mut() {
                if cursor.has_delivered_all(context.now)
                    && !std::mem::replace(&mut cursor.is_finished, true)
                {
                    context.shared.control.count_finished_cursor();
                }
            }
        }
        self.step_member(context)
    }

    pub fn step(&mut self, context: &mut StepContext) -> Result<()> {
        if context.shared.settings.is_share() {
            return self.step_share(context);
        }
        let is_reading =
            context.shared.control.is_reading() && !self.cursors.iter().all(Cursor::is_closed);
        for at in 0..self.connections.len() {
            while let Some(((), outcome)) = self.connections[at].next::<FetchRequest>(context) {
                match outcome {
                    Outcome::Response(response) => self.take(at, &response, context)?,
                    _ => self.sessions[at].epoch = 0,
                }
            }
            let node = self.connections[at].node;
            let is_idle = is_reading && self.connections[at].in_flight() == 0;
            if is_idle && self.cursors.iter().any(|cursor| cursor.leader == node) {
                if self.connections[at].reopen(context)? {
                    self.sessions[at].epoch = 0;
                }
                if self.connections[at].is_ready(context.now) {
                    self.fetch(at, context);
                }
            }
            self.connections[at].flush(context);
        }
        self.step_member(context)?;
        for cursor in self.cursors.iter_mut().filter(|it| it.is_closed() && !it.is_finished) {
            if self.member.is_none() || cursor.committed == cursor.offset {
                cursor.is_finished = true;
                context.shared.control.count_finished_cursor();
            }
        }
        Ok(())
    }

    fn fetch(&mut self, at: usize, context: &mut StepContext) {
        let (connection, session) = (&mut self.connections[at], &mut self.sessions[at]);
        let Some(version) = connection.socket().map(|socket| socket.fetch_version) else { return };
        if context.now < session.not_before {
            return context.wake_by(session.not_before);
        }
        let mut wanted = std::mem::take(&mut session.moved);
        if std::mem::take(&mut session.is_outdated) || session.epoch == 0 {
            let cursors = 0..self.cursors.len();
            wanted = cursors.filter(|at| self.cursors[*at].leader == connection.node).collect();
            // A broker without fetch sessions fills its response from the front, so the list
            // rotates.
            (session.epoch, session.rotation) = (0, (session.rotation + 1) % wanted.len());
            wanted.rotate_left(session.rotation);
        }
        let partitions = wanted.iter().map(|at| &self.cursors[*at]).map(|cursor| {
            FetchPartition::default()
                .with_partition(cursor.partition as i32)
                .with_fetch_offset(cursor.offset)
                .with_partition_max_bytes(context.shared.settings.fetch_bytes as i32)
        });
        let name = penstock_protocol::text(&context.shared.topics[self.topic]);
        let topic = FetchTopic::default().with_topic(name.into());
        let topic = (!wanted.is_empty()).then(|| topic.with_partitions(partitions.collect()));
        let mut request = FetchRequest::default()
            .with_max_wait_ms((MAX_FETCH_WAIT.min(context.shared.request_timeout / 2) / MS) as i32)
            .with_min_bytes(1)
            .with_isolation_level(context.shared.settings.transaction_interval_ms.is_some().into())
            .with_max_bytes(MAX_FETCH_BYTES)
            .with_topics(topic.into_iter().collect());
        if version >= SESSIONS_FROM {
            (request.session_id, request.session_epoch) = (session.id, session.epoch);
        }
        let mut body = Vec::new();
        request.encode(&mut body, version).expect("every version has the fields that are set");
        connection.send::<FetchRequest>(version, vec![body.into()], true, (), context);
    }

    fn take(
        &mut self,
        at: usize,
        response: &FetchResponse,
        context: &mut StepContext,
    ) -> Result<()> {
        self.connections[at].throttle(response.throttle_time_ms, context.now);
        context.meter.fetch_throttle.add(response.throttle_time_ms);
        let session = &mut self.sessions[at];
        session.id = response.session_id;
        session.epoch = if session.id == 0 { 0 } else { session.epoch % i32::MAX + 1 };
        self.handle_error(response.error_code, at, context)?;
        for data in response.responses.iter().flat_map(|topic| &topic.partitions) {
            self.handle_error(data.error_code, at, context)?;
            let found = (self.cursors)
                .binary_search_by_key(&data.partition_index, |cursor| cursor.partition as i32);
            // After a leader change, a late response from the old leader is ignored.
            let found =
                found.ok().filter(|it| self.cursors[*it].leader == self.connections[at].node);
            if let Some(cursor) = found.filter(|_| data.records.is_some()) {
                self.cursors[cursor].read(data, &mut self.scratch, context)?;
                self.sessions[at].moved.push(cursor);
            }
        }
        Ok(())
    }

    fn handle_error(&mut self, code: i16, at: usize, context: &StepContext) -> Result<()> {
        let Some(error) = ResponseError::try_from_code(code) else { return Ok(()) };
        ensure!(
            error != ResponseError::OffsetOutOfRange,
            "a consumer's offset is no longer in its log, so the run cannot be checked. \
             Retention has deleted records before they were read, or an unclean election has \
             truncated the log"
        );
        ensure!(error.is_retriable(), "a broker refused a fetch with {error}");
        context.shared.control.note_error(&error.to_string());
        context.shared.router.request_refresh();
        (self.sessions[at].epoch, self.sessions[at].not_before) = (0, context.now + BACKOFF);
        Ok(())
    }
}
