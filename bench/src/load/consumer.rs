//! A consumer that reads its share of a topic's partitions with fetch sessions, and checks every
//! record.

use anyhow::{Result, ensure};
use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use kafka_protocol::protocol::Encodable;
use penstock_core::batch::{HEADER_BYTES, Header, Records, decompress};

use super::connection::{Connection, Outcome};
use super::record::Stamp;
use super::routes::Routes;
use super::worker::StepContext;
use super::{BACKOFF, MS, Nanos, Shared};
use crate::check::Seen;

/// The Java consumer's default `fetch.max.wait.ms` and `fetch.max.bytes`.
const MAX_WAIT: Nanos = 500 * MS;
const MAX_RESPONSE_BYTES: i32 = 50 << 20;
const MAX_PLAIN_BYTES: usize = 128 << 20;
const SESSIONS_FROM: i16 = 7;

#[derive(Default)]
pub(super) struct Consumer {
    pub topic: usize,
    /// The position in each assigned partition, in order of partition.
    pub cursors: Vec<Cursor>,
    pub connections: Vec<Connection<()>>,
    /// The fetch session of each connection, at the same index.
    sessions: Vec<Session>,
    /// How many closing records are still to come, over all producers and partitions.
    open_streams: usize,
    pub corrupt: u64,
    scratch: Vec<u8>,
    dues: Vec<(Nanos, u32)>,
}

pub(super) struct Cursor {
    pub partition: usize,
    leader: i32,
    offset: i64,
    /// For each producer, the records read so far, and whether its closing record has been read.
    pub seen: Vec<(Seen, bool)>,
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
    pub fn new(topic: usize, place: usize, shared: &Shared) -> Self {
        let settings = &shared.settings;
        let seen = vec![Default::default(); settings.producers.into()];
        let partitions = (place..settings.partitions as usize).step_by(settings.readers() as usize);
        let cursor = |partition| Cursor { partition, leader: -1, offset: 0, seen: seen.clone() };
        let cursors: Vec<_> = partitions.map(cursor).collect();
        Self { topic, open_streams: cursors.len() * seen.len(), cursors, ..Self::default() }
    }

    pub fn is_finished(&self) -> bool {
        self.open_streams == 0
    }

    pub fn update_routes(&mut self, routes: &Routes) {
        for cursor in &mut self.cursors {
            let leader = routes.leaders[self.topic][cursor.partition];
            let former = std::mem::replace(&mut cursor.leader, leader);
            if self.connections.iter().all(|connection| connection.node != leader) {
                self.connections.push(Connection::closed(leader));
                self.sessions.push(Session::default());
            }
            for (connection, session) in self.connections.iter().zip(&mut self.sessions) {
                session.is_outdated |=
                    former != leader && [former, leader].contains(&connection.node);
            }
        }
    }

    pub fn step(&mut self, context: &mut StepContext) -> Result<()> {
        let is_reading = context.shared.control.is_reading() && !self.is_finished();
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
            .with_max_wait_ms((MAX_WAIT.min(context.shared.request_timeout / 2) / MS) as i32)
            .with_min_bytes(1)
            .with_max_bytes(MAX_RESPONSE_BYTES)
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
            if let Some((cursor, records)) = found.zip(data.records.as_ref()) {
                self.read(cursor, records, context)?;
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

    /// Reads the batches of one partition. The last batch may be truncated, and is then fetched
    /// again.
    fn read(&mut self, at: usize, records: &Bytes, context: &mut StepContext) -> Result<()> {
        let mut rest = &records[..];
        while let Some(header) = Header::read(rest)?
            && let Some(batch) = rest.split_off(..header.size())
        {
            if header.next_offset().0 > self.cursors[at].offset {
                self.cursors[at].offset = header.next_offset().0;
                let intact = self.check(at, &header, &batch[HEADER_BYTES..], context.shared);
                self.corrupt +=
                    u64::try_from(header.record_count()).unwrap_or(0).saturating_sub(intact);
                context.meter.read(context.now, &self.dues);
            }
        }
        Ok(())
    }

    /// Returns how many of the batch's records are as a producer wrote them.
    fn check(&mut self, at: usize, header: &Header, records: &[u8], shared: &Shared) -> u64 {
        self.dues.clear();
        let codec = header.codec().filter(|_| header.verify(records).is_ok());
        let plain =
            codec.map(|codec| decompress(codec, records, MAX_PLAIN_BYTES, &mut self.scratch));
        let Some(Ok(plain)) = plain else { return 0 };
        let (streams, mut intact) = (&mut self.cursors[at].seen, 0);
        for value in Records::new(plain).map_while(Result::ok).filter_map(|record| record.value) {
            let Some(stamp) = Stamp::read(value) else { continue };
            let Some((seen, is_closed)) = streams.get_mut(usize::from(stamp.producer)) else {
                continue;
            };
            if stamp.due == Stamp::CLOSING {
                self.open_streams -= usize::from(!std::mem::replace(is_closed, true));
            } else if value.len() == shared.settings.record_bytes {
                seen.see(stamp.number);
                super::meter::add_due(&mut self.dues, stamp.due);
            } else {
                continue;
            }
            intact += 1;
        }
        intact
    }
}
