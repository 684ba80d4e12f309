//! Makes one producer's records as they come due, and gathers them into batches.
//!
//! At a set rate, when a record is due depends on nothing but its place in the order. One that is
//! made late, because the buffer was full or the thread was away, is still dated by when it was due.

use std::collections::VecDeque;

use penstock_core::Codec;

use super::batch::{self, Identity, Open, Sealed};
use super::packer::Packer;
use super::record::Stamp;
use super::stream::Stream;
use super::worker::Turn;
use super::{MS, Nanos, Shared, nanos};

/// For records not yet acknowledged, as in Java's producer.
const BUFFER_BYTES: u64 = 32 << 20;
/// The most made in one turn, so that the thread's other clients are not kept waiting.
const TURN_BYTES: usize = 512 << 10;
/// How long after the end a producer that is behind may still catch up.
const GRACE: Nanos = 1000 * MS;
/// Records come due on multiples of this. At high rates several then share a time, and one entry
/// in each histogram serves them all.
const TICK: Nanos = 10_000;

pub(super) struct Source {
    /// Among its topic's producers.
    id: u16,
    pace: Option<Pace>,
    pub streams: Vec<Stream>,
    /// The partitions that have something to send.
    pub listed: VecDeque<usize>,
    pub made: u64,
    /// Those made and neither acknowledged nor given up on.
    pub buffered: u64,
    pub is_exhausted: bool,
    /// Records without keys go here until the batch leaves.
    sticky: usize,
    batch_records: u64,
    pub linger: Nanos,
    payload_cursor: usize,
    rng: fastrand::Rng,
    spare_buffers: Vec<Vec<u8>>,
}

/// The producers take turns, so that together they keep an even beat.
#[derive(Clone, Copy)]
struct Pace {
    period: f64,
    phase: f64,
}

impl Pace {
    fn due(self, index: u64) -> Nanos {
        (self.phase + index as f64 * self.period + 0.5) as Nanos / TICK * TICK
    }

    fn count_before(self, time: Nanos) -> u64 {
        ((time.next_multiple_of(TICK) as f64 - 0.5 - self.phase) / self.period).ceil() as u64
    }
}

impl Source {
    pub fn new(topic: usize, id: u16, identity: Option<Identity>, shared: &Shared) -> Self {
        let settings = &shared.settings;
        let (partitions, producers) = (settings.partitions as usize, settings.producers as usize);
        let place = topic * producers + usize::from(id);
        let pace = settings.rate.map(|rate| 1e9 / rate as f64).map(|beat| Pace {
            period: beat * (settings.topics as usize * producers) as f64,
            phase: beat * place as f64,
        });
        let has_keys = settings.keys > 0;
        Self {
            id,
            pace,
            streams: (0..partitions).map(|_| Stream::new(identity)).collect(),
            listed: VecDeque::new(),
            made: 0,
            buffered: 0,
            is_exhausted: false,
            sticky: usize::from(id) * partitions / producers,
            batch_records: batch::capacity(settings.batch_bytes, settings.record_bytes, has_keys),
            linger: nanos(settings.linger_ms / 1e3),
            payload_cursor: 0,
            rng: fastrand::Rng::with_seed(place as u64),
            spare_buffers: Vec::new(),
        }
    }

    /// How many more records may be made now. Without a rate, that is only what `outlets` more
    /// requests can carry, since a queue of our own would count as the broker's latency.
    fn room(&self, outlets: usize, shared: &Shared) -> u64 {
        let record_bytes = shared.settings.record_bytes as u64;
        let room =
            (BUFFER_BYTES / record_bytes).max(self.batch_records).saturating_sub(self.buffered);
        if self.pace.is_some() {
            return room;
        }
        let batches = (shared.settings.request_bytes as u64 / record_bytes / self.batch_records)
            .clamp(1, self.streams.len() as u64);
        let sealed: usize = self.listed.iter().map(|at| self.streams[*at].sealed.len()).sum();
        room.min((batches * outlets as u64).saturating_sub(sealed as u64) * self.batch_records)
    }

    pub fn make(&mut self, outlets: usize, turn: &mut Turn) {
        let (shared, now, end) = (turn.shared, turn.now, turn.meter.window.end);
        if self.is_exhausted {
            return;
        }
        let most = ((TURN_BYTES / shared.settings.record_bytes) as u64).max(1);
        let most = most.next_multiple_of(self.batch_records).min(self.room(outlets, shared));
        for _ in 0..most {
            let due = self.pace.map_or(now, |pace| pace.due(self.made));
            if due > now || due >= end {
                break;
            }
            self.append(due, shared, turn.packer);
        }
        self.is_exhausted = now >= end && self.pace.is_none_or(|pace| pace.due(self.made) >= end);
        if let Some(pace) =
            self.pace.filter(|_| !self.is_exhausted && now >= end.saturating_add(GRACE))
        {
            self.abandon(pace, turn);
        }
    }

    #[inline]
    fn append(&mut self, due: Nanos, shared: &Shared, packer: &mut Packer) {
        let key = (shared.settings.keys > 0).then(|| self.rng.u64(..shared.settings.keys));
        let partition = key.map_or(self.sticky, |key| (key % self.streams.len() as u64) as usize);

        let stream = &mut self.streams[partition];
        let stamp = Stamp { producer: self.id, number: stream.written.count, due };
        let open = stream.open.get_or_insert_with(|| {
            if !std::mem::replace(&mut stream.is_listed, true) {
                self.listed.push_back(partition);
            }
            Open::new(self.spare_buffers.pop().unwrap_or_default(), stamp.number)
        });
        // In a compressed batch all records share the first one's timestamp, as `Packer` requires.
        let is_shared = packer.codec != Codec::None && open.count() > 0;
        let dated = if is_shared { open.first_due() } else { due };
        let timestamp = shared.origin_unix_ms + (dated / MS) as i64;
        open.push(stamp, timestamp, key, shared.payloads.next(&mut self.payload_cursor));
        stream.written.count += 1;
        (self.made, self.buffered) = (self.made + 1, self.buffered + 1);
        if open.count() == self.batch_records {
            self.seal(partition, packer);
        }
    }

    pub fn seal(&mut self, partition: usize, packer: &mut Packer) {
        self.streams[partition].seal(packer);
        if partition == self.sticky {
            self.sticky = (partition + 1) % self.streams.len();
        }
    }

    /// Counts the records that are overdue, in a thousand steps at most.
    fn abandon(&mut self, pace: Pace, turn: &mut Turn) {
        let due = pace.count_before(turn.meter.window.end);
        let step = due.saturating_sub(self.made).div_ceil(1000).max(1);
        let settings = &turn.shared.settings;
        let readers = if settings.consumers == 0 { 0 } else { settings.subscriptions.into() };
        for first in (self.made..due).step_by(step as usize) {
            let count = step.min(due - first);
            turn.meter.gave_up(turn.now, pace.due(first + count - 1), count, readers);
        }
        self.is_exhausted = true;
    }

    /// Asks to be woken when a batch will be full or will have lingered. Records are made only
    /// then, so a high rate does not mean a wake-up for each.
    pub fn plan(&self, outlets: usize, turn: &mut Turn) {
        let mut fullest = 0;
        for stream in self.listed.iter().map(|at| &self.streams[*at]) {
            let lingered = stream.open.as_ref().map(|open| open.first_due() + self.linger);
            let times = [lingered, stream.held_until()].into_iter().flatten();
            times.filter(|time| *time > turn.now).min().into_iter().for_each(|t| turn.wake_by(t));
            fullest = fullest.max(stream.open.as_ref().map_or(0, Open::count));
        }
        if self.is_exhausted || outlets == 0 || self.room(outlets, turn.shared) == 0 {
            return;
        }
        turn.wake_by(self.pace.map_or(turn.now, |pace| {
            let full = pace.due(self.made + self.batch_records - fullest - 1);
            full.min(pace.due(self.made) + self.linger)
        }));
    }

    /// Ends each partition with a record that tells its readers that no more will come.
    pub fn close(&mut self, timestamp: i64) {
        for stream in &mut self.streams {
            let mut open = Open::new(Vec::new(), stream.written.count);
            let stamp = Stamp { producer: self.id, number: 0, due: Stamp::CLOSING };
            open.push(stamp, timestamp, None, &[]);
            (stream.open, stream.identity, stream.is_listed) = (Some(open), None, true);
            stream.seal(&mut Packer::new(Codec::None, false));
        }
        self.listed = (0..self.streams.len()).collect();
        self.buffered = self.streams.len() as u64;
    }

    pub fn release(&mut self, batch: Sealed) {
        self.buffered -= batch.count();
        if let Ok(mut buffer) = batch.bytes.try_into_mut() {
            buffer.clear();
            self.spare_buffers.push(buffer.into());
        }
    }
}
