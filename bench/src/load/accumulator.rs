//! Generates one producer's records as they come due, and accumulates them into batches.
//!
//! At a set rate, a record's due time depends only on its index. A record that is generated late,
//! because the buffer was full or the thread was descheduled, is still measured from its due time.

use std::collections::VecDeque;

use penstock_core::Codec;

use super::batch::{self, OpenBatch, ProducerIdentity, SealedBatch};
use super::compressor::Compressor;
use super::partition_queue::PartitionQueue;
use super::record::Stamp;
use super::worker::StepContext;
use super::{MS, Nanos, Shared, nanos};

/// The memory for unacknowledged records, which is the Java producer's default `buffer.memory`.
const BUFFER_BYTES: u64 = 32 << 20;
/// The most bytes generated in one step, so that the thread's other clients are not kept waiting.
const STEP_BYTES: usize = 512 << 10;
/// How long after the end a producer that is behind may still catch up.
const GRACE: Nanos = 1000 * MS;
/// Due times are multiples of this. At high rates several records then share a due time, and one
/// histogram update serves them all.
const TICK: Nanos = 10_000;

#[derive(Default)]
pub(super) struct Accumulator {
    /// The producer's index among the producers of its topic.
    id: u16,
    schedule: Option<Schedule>,
    pub queues: Vec<PartitionQueue>,
    /// The partitions that have something to send.
    pub listed: VecDeque<usize>,
    pub generated: u64,
    /// Records that have been generated, and have neither been acknowledged nor failed.
    pub buffered: u64,
    pub is_exhausted: bool,
    /// The sticky partition, which takes the records without keys until its batch is sealed.
    sticky: usize,
    batch_records: u64,
    pub linger: Nanos,
    payload_cursor: usize,
    rng: fastrand::Rng,
    spare_buffers: Vec<Vec<u8>>,
}

/// When one producer's records are due. The producers' phases are staggered, so that their combined
/// rate is even.
#[derive(Clone, Copy)]
struct Schedule {
    period: f64,
    phase: f64,
}

impl Schedule {
    fn due(self, index: u64) -> Nanos {
        (self.phase + index as f64 * self.period + 0.5) as Nanos / TICK * TICK
    }

    fn count_before(self, time: Nanos) -> u64 {
        ((time.next_multiple_of(TICK) as f64 - 0.5 - self.phase) / self.period).ceil() as u64
    }
}

impl Accumulator {
    pub fn new(topic: usize, id: u16, identity: Option<ProducerIdentity>, shared: &Shared) -> Self {
        let settings = &shared.settings;
        let (partitions, producers) = (settings.partitions as usize, settings.producers as usize);
        let place = topic * producers + usize::from(id);
        let schedule = settings.rate.map(|rate| 1e9 / rate as f64).map(|beat| Schedule {
            period: beat * (settings.topics as usize * producers) as f64,
            phase: beat * place as f64,
        });
        let has_keys = settings.keys > 0;
        Self {
            id,
            schedule,
            queues: (0..partitions).map(|_| PartitionQueue::new(identity)).collect(),
            sticky: usize::from(id) * partitions / producers,
            batch_records: batch::capacity(settings.batch_bytes, settings.record_bytes, has_keys),
            linger: nanos(settings.linger_ms / 1e3),
            rng: fastrand::Rng::with_seed(place as u64),
            ..Self::default()
        }
    }

    /// How many more records may be generated now. Without a rate, that is only what
    /// `ready_brokers` more requests can carry, since time in our own queue would count as broker
    /// latency.
    fn room(&self, ready_brokers: usize, shared: &Shared) -> u64 {
        let record_bytes = shared.settings.record_bytes as u64;
        let room =
            (BUFFER_BYTES / record_bytes).max(self.batch_records).saturating_sub(self.buffered);
        if self.schedule.is_some() {
            return room;
        }
        let batches = (shared.settings.request_bytes as u64 / record_bytes / self.batch_records)
            .clamp(1, self.queues.len() as u64);
        let sealed: usize = self.listed.iter().map(|at| self.queues[*at].sealed.len()).sum();
        let wanted = (batches * ready_brokers as u64).saturating_sub(sealed as u64);
        room.min(wanted * self.batch_records)
    }

    pub fn generate(&mut self, ready_brokers: usize, context: &mut StepContext) {
        let (shared, now, end) = (context.shared, context.now, context.meter.window.end);
        if self.is_exhausted {
            return;
        }
        let most = ((STEP_BYTES / shared.settings.record_bytes) as u64).max(1);
        let most = most.next_multiple_of(self.batch_records).min(self.room(ready_brokers, shared));
        for _ in 0..most {
            let due = self.schedule.map_or(now, |schedule| schedule.due(self.generated));
            if due > now || due >= end {
                break;
            }
            self.append(due, shared, context.compressor);
        }
        self.is_exhausted =
            now >= end && self.schedule.is_none_or(|schedule| schedule.due(self.generated) >= end);
        let is_overdue = !self.is_exhausted && now >= end.saturating_add(GRACE);
        if let Some(schedule) = self.schedule.filter(|_| is_overdue) {
            self.abandon(schedule, context);
        }
    }

    #[inline]
    fn append(&mut self, due: Nanos, shared: &Shared, compressor: &mut Compressor) {
        let key = (shared.settings.keys > 0).then(|| self.rng.u64(..shared.settings.keys));
        let partition = key.map_or(self.sticky, |key| (key % self.queues.len() as u64) as usize);

        let queue = &mut self.queues[partition];
        let stamp = Stamp { producer: self.id, number: queue.written.count, due };
        let open = queue.open.get_or_insert_with(|| {
            if !std::mem::replace(&mut queue.is_listed, true) {
                self.listed.push_back(partition);
            }
            OpenBatch::new(self.spare_buffers.pop().unwrap_or_default(), stamp.number)
        });
        // In a compressed batch all records share the first one's timestamp, as `Compressor` requires.
        let is_shared = compressor.codec != Codec::None && open.count() > 0;
        let dated = if is_shared { open.first_due() } else { due };
        let timestamp = shared.control.origin_unix_ms() + (dated / MS) as i64;
        open.push(stamp, timestamp, key, shared.payloads.next(&mut self.payload_cursor));
        queue.written.count += 1;
        (self.generated, self.buffered) = (self.generated + 1, self.buffered + 1);
        if open.count() == self.batch_records {
            self.seal(partition, compressor);
        }
    }

    pub fn seal(&mut self, partition: usize, compressor: &mut Compressor) {
        self.queues[partition].seal(compressor);
        if partition == self.sticky {
            self.sticky = (partition + 1) % self.queues.len();
        }
    }

    pub fn seal_all(&mut self, compressor: &mut Compressor) {
        for partition in Vec::from_iter(self.listed.iter().copied()) {
            if self.queues[partition].open.is_some() {
                self.seal(partition, compressor);
            }
        }
    }

    /// Counts the overdue records as unsent, in at most a thousand steps.
    fn abandon(&mut self, schedule: Schedule, context: &mut StepContext) {
        let due = schedule.count_before(context.meter.window.end);
        let step = due.saturating_sub(self.generated).div_ceil(1000).max(1);
        let settings = &context.shared.settings;
        let readers = if settings.consumers == 0 { 0 } else { settings.subscriptions.into() };
        for first in (self.generated..due).step_by(step as usize) {
            let count = step.min(due - first);
            context.meter.gave_up(context.now, schedule.due(first + count - 1), count, readers);
        }
        self.is_exhausted = true;
    }

    /// Schedules a wake-up for when a batch will be full or will have lingered. Records are
    /// generated only at wake-ups, so a high rate does not mean one wake-up for each record.
    pub fn schedule_wakeup(&self, ready_brokers: usize, context: &mut StepContext) {
        let mut fullest = 0;
        for queue in self.listed.iter().map(|at| &self.queues[*at]) {
            let lingered = queue.open.as_ref().map(|open| open.first_due() + self.linger);
            let times = [lingered, queue.held_until].into_iter().flatten();
            if let Some(time) = times.filter(|time| *time > context.now).min() {
                context.wake_by(time);
            }
            fullest = fullest.max(queue.open.as_ref().map_or(0, OpenBatch::count));
        }
        if self.is_exhausted || ready_brokers == 0 || self.room(ready_brokers, context.shared) == 0
        {
            return;
        }
        context.wake_by(self.schedule.map_or(context.now, |schedule| {
            let full = schedule.due(self.generated + self.batch_records - fullest - 1);
            full.min(schedule.due(self.generated) + self.linger)
        }));
    }

    /// Ends each partition with a record that tells its readers that no more will come.
    pub fn close(&mut self, timestamp: i64) {
        for queue in &mut self.queues {
            let mut open = OpenBatch::new(Vec::new(), queue.written.count);
            let stamp = Stamp { producer: self.id, number: 0, due: Stamp::CLOSING };
            open.push(stamp, timestamp, None, &[]);
            (queue.open, queue.identity, queue.is_listed) = (Some(open), None, true);
            queue.seal(&mut Compressor::new(Codec::None, false));
        }
        self.listed = (0..self.queues.len()).collect();
        self.buffered = self.queues.len() as u64;
    }

    pub fn release(&mut self, batch: SealedBatch) {
        self.buffered -= batch.count();
        if let Ok(mut buffer) = batch.bytes.try_into_mut() {
            buffer.clear();
            self.spare_buffers.push(buffer.into());
        }
    }
}
