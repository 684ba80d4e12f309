//! Reads its share of a topic's partitions through fetch sessions, and checks every record.

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use kafka_protocol::protocol::Encodable;
use penstock_core::batch::{HEADER_BYTES, Header, Records, decompress};

use super::link::{Link, Outcome};
use super::record::Stamp;
use super::routes::Routes;
use super::worker::Turn;
use super::{BACKOFF, MS, Nanos, Shared};
use crate::check::Seen;

/// Java's defaults.
const MAX_WAIT: Nanos = 500 * MS;
const MAX_RESPONSE_BYTES: i32 = 50 << 20;
const MAX_PLAIN_BYTES: usize = 128 << 20;
const SESSIONS_FROM: i16 = 7;

pub(super) struct Consumer {
    pub topic: usize,
    /// In order of partition.
    pub cursors: Vec<Cursor>,
    pub links: Vec<Link<()>>,
    /// One for each link.
    sessions: Vec<Session>,
    /// How many closing records are still to come.
    open_streams: usize,
    pub corrupt: u64,
    scratch: Vec<u8>,
    dues: Vec<(Nanos, u32)>,
}

pub(super) struct Cursor {
    pub partition: usize,
    leader: i32,
    offset: i64,
    /// For each producer: what has come, and whether that includes its closing record.
    pub seen: Vec<(Seen, bool)>,
}

#[derive(Default)]
struct Session {
    id: i32,
    /// Zero starts a session, with every partition.
    epoch: i32,
    /// The cursors that have moved since the last request.
    moved: Vec<usize>,
    /// Its partitions have changed since the request in flight was sent.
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
        Self {
            topic,
            open_streams: cursors.len() * seen.len(),
            cursors,
            links: Vec::new(),
            sessions: Vec::new(),
            corrupt: 0,
            scratch: Vec::new(),
            dues: Vec::new(),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.open_streams == 0
    }

    pub fn follow(&mut self, routes: &Routes) {
        for cursor in &mut self.cursors {
            let leader = routes.leaders[self.topic][cursor.partition];
            let former = std::mem::replace(&mut cursor.leader, leader);
            if self.links.iter().all(|link| link.node() != leader) {
                self.links.push(Link::closed(leader));
                self.sessions.push(Session::default());
            }
            for (link, session) in self.links.iter().zip(&mut self.sessions) {
                session.is_outdated |= former != leader && [former, leader].contains(&link.node());
            }
        }
    }

    pub fn step(&mut self, turn: &mut Turn) -> Result<()> {
        let is_reading = turn.shared.board.is_reading() && !self.is_finished();
        for at in 0..self.links.len() {
            while let Some(((), outcome)) = self.links[at].next::<FetchRequest>(turn) {
                match outcome {
                    Outcome::Answered(response) => self.take(at, &response, turn)?,
                    _ => self.sessions[at].epoch = 0,
                }
            }
            let node = self.links[at].node();
            let is_idle = is_reading && self.links[at].in_flight() == 0;
            if is_idle && self.cursors.iter().any(|cursor| cursor.leader == node) {
                if self.links[at].reopen(turn)? {
                    self.sessions[at].epoch = 0;
                }
                if self.links[at].is_ready(turn.now) {
                    self.fetch(at, turn);
                }
            }
            self.links[at].flush(turn);
        }
        Ok(())
    }

    fn fetch(&mut self, at: usize, turn: &mut Turn) {
        let (link, session) = (&mut self.links[at], &mut self.sessions[at]);
        let Some(version) = link.socket().map(|socket| socket.fetch_version) else { return };
        if turn.now < session.not_before {
            return turn.wake_by(session.not_before);
        }
        let mut wanted = std::mem::take(&mut session.moved);
        if std::mem::take(&mut session.is_outdated) || session.epoch == 0 {
            let cursors = 0..self.cursors.len();
            wanted = cursors.filter(|at| self.cursors[*at].leader == link.node()).collect();
            // A broker that keeps no session fills its answer from the front of the list.
            (session.epoch, session.rotation) = (0, (session.rotation + 1) % wanted.len());
            wanted.rotate_left(session.rotation);
        }
        let partitions = wanted.iter().map(|at| &self.cursors[*at]).map(|cursor| {
            FetchPartition::default()
                .with_partition(cursor.partition as i32)
                .with_fetch_offset(cursor.offset)
                .with_partition_max_bytes(turn.shared.settings.fetch_bytes as i32)
        });
        let name = penstock_protocol::text(&turn.shared.topics[self.topic]);
        let topic = FetchTopic::default().with_topic(name.into());
        let topic = (!wanted.is_empty()).then(|| topic.with_partitions(partitions.collect()));
        let mut request = FetchRequest::default()
            .with_max_wait_ms((MAX_WAIT.min(turn.shared.request_timeout / 2) / MS) as i32)
            .with_min_bytes(1)
            .with_max_bytes(MAX_RESPONSE_BYTES)
            .with_topics(topic.into_iter().collect());
        if version >= SESSIONS_FROM {
            (request.session_id, request.session_epoch) = (session.id, session.epoch);
        }
        let mut body = Vec::new();
        request.encode(&mut body, version).expect("every version has the fields that are set");
        link.send::<FetchRequest>(version, vec![body.into()], true, (), turn);
    }

    fn take(&mut self, at: usize, response: &FetchResponse, turn: &mut Turn) -> Result<()> {
        self.links[at].throttle(response.throttle_time_ms, turn.now);
        let session = &mut self.sessions[at];
        session.id = response.session_id;
        session.epoch = if session.id == 0 { 0 } else { session.epoch % i32::MAX + 1 };
        self.heed(response.error_code, at, turn)?;
        for data in response.responses.iter().flat_map(|topic| &topic.partitions) {
            self.heed(data.error_code, at, turn)?;
            let found = (self.cursors)
                .binary_search_by_key(&data.partition_index, |cursor| cursor.partition as i32);
            // Once a partition has a new leader, only that one moves its cursor.
            let found = found.ok().filter(|it| self.cursors[*it].leader == self.links[at].node());
            if let Some((cursor, records)) = found.zip(data.records.as_ref()) {
                self.read(cursor, records, turn)?;
                self.sessions[at].moved.push(cursor);
            }
        }
        Ok(())
    }

    fn heed(&mut self, code: i16, at: usize, turn: &Turn) -> Result<()> {
        let Some(error) = ResponseError::try_from_code(code) else { return Ok(()) };
        if error == ResponseError::OffsetOutOfRange {
            bail!(
                "a consumer's offset is no longer in its log, so the run cannot be checked. \
                 Retention has deleted records before they were read, or an unclean election has \
                 cut the log back"
            );
        }
        ensure!(error.is_retriable(), "a broker refused a fetch with {error}");
        turn.shared.board.note_error(&error.to_string());
        turn.shared.router.doubt();
        (self.sessions[at].epoch, self.sessions[at].not_before) = (0, turn.now + BACKOFF);
        Ok(())
    }

    /// The last batch may be cut short, and is then fetched again.
    fn read(&mut self, at: usize, records: &Bytes, turn: &mut Turn) -> Result<()> {
        let mut rest = &records[..];
        while let Some(header) = Header::read(rest)?
            && let Some(batch) = rest.split_off(..header.size())
        {
            if header.next_offset().0 > self.cursors[at].offset {
                self.cursors[at].offset = header.next_offset().0;
                let intact = self.check(at, &header, &batch[HEADER_BYTES..], turn.shared);
                self.corrupt +=
                    u64::try_from(header.record_count()).unwrap_or(0).saturating_sub(intact);
                turn.meter.read(turn.now, &self.dues);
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
