//! The clock, commands and counters that the generator's threads share with the main thread. Only
//! the error list takes a lock.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::{Nanos, seconds};

pub(crate) struct RunControl {
    /// When the run's clock starts, also in Unix milliseconds. It is unset while groups form.
    origin: OnceLock<(Instant, i64)>,
    /// When the run ends. Records that are due at or after this time are not written.
    end: AtomicU64,
    is_reading: AtomicBool,
    is_cancelled: AtomicBool,
    errors: Mutex<Vec<ErrorSeen>>,
    finished_cursors: AtomicU64,
    threads: Vec<Counters>,
}

/// One thread's counters, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct Counters([AtomicU64; 5]);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub generated: u64,
    pub acknowledged: u64,
    pub consumed: u64,
    pub finished_producers: u64,
    /// The consumers that have their fair share of the partitions.
    pub settled_consumers: u64,
    /// The cursors that have been read to their end, and committed there if they are a group's.
    pub finished_cursors: u64,
}

impl RunControl {
    pub(super) fn new(threads: usize) -> Self {
        Self {
            origin: OnceLock::new(),
            end: Nanos::MAX.into(),
            is_reading: false.into(),
            is_cancelled: false.into(),
            errors: Mutex::default(),
            finished_cursors: 0.into(),
            threads: (0..threads).map(|_| Counters::default()).collect(),
        }
    }

    /// Has the run's clock start `delay` from now, and forgets the errors of the set-up.
    pub(super) fn schedule(&self, delay: Duration) {
        let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        self.origin.get_or_init(|| (Instant::now() + delay, (wall + delay).as_millis() as i64));
        self.errors.lock().expect("no holder panics").clear();
    }

    pub(super) fn is_scheduled(&self) -> bool {
        self.origin.get().is_some()
    }

    /// The time since the run's start, or zero before the start.
    pub fn now(&self) -> Nanos {
        self.origin.get().map_or(0, |(origin, _)| origin.elapsed().as_nanos() as Nanos)
    }

    pub fn until_origin(&self) -> Duration {
        let left = |(origin, _): &(Instant, _)| origin.saturating_duration_since(Instant::now());
        self.origin.get().map_or(Duration::MAX, left)
    }

    pub fn origin_unix_ms(&self) -> i64 {
        self.origin.get().map_or(0, |(_, unix_ms)| *unix_ms)
    }

    pub fn end(&self) -> Nanos {
        self.end.load(Relaxed)
    }

    /// Moves the run's end to `end`, unless it is already earlier.
    pub fn end_by(&self, end: Nanos) {
        self.end.fetch_min(end, Relaxed);
    }

    pub fn is_reading(&self) -> bool {
        self.is_reading.load(Relaxed)
    }

    pub fn set_reading(&self, is_reading: bool) {
        self.is_reading.store(is_reading, Relaxed);
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }

    pub(super) fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    pub(super) fn note_error(&self, name: &str) {
        let now = seconds(self.now());
        let error =
            ErrorSeen { name: name.into(), count: 1, first_seconds: now, last_seconds: now };
        error.add_to(&mut self.errors.lock().expect("no holder panics"));
    }

    /// The errors so far, in the order in which they were first seen.
    pub fn errors(&self) -> Vec<ErrorSeen> {
        self.errors.lock().expect("no holder panics").clone()
    }

    /// Counts a cursor as finished. Cursors move between threads, so no thread's count has them.
    pub(super) fn count_finished_cursor(&self) {
        self.finished_cursors.fetch_add(1, Relaxed);
    }

    pub(super) fn publish(&self, thread: usize, counts: Counts) {
        let Counts { generated, acknowledged, consumed, .. } = counts;
        let values = [
            generated,
            acknowledged,
            consumed,
            counts.finished_producers,
            counts.settled_consumers,
        ];
        self.threads[thread].0.iter().zip(values).for_each(|(to, value)| to.store(value, Relaxed));
    }

    pub fn counts(&self) -> Counts {
        let sum = |index: usize| self.threads.iter().map(|one| one.0[index].load(Relaxed)).sum();
        Counts {
            generated: sum(0),
            acknowledged: sum(1),
            consumed: sum(2),
            finished_producers: sum(3),
            settled_consumers: sum(4),
            finished_cursors: self.finished_cursors.load(Relaxed),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorSeen {
    /// Kafka's name for the error code, or Penstock's own name for a connection failure.
    pub name: String,
    pub count: u64,
    pub first_seconds: f64,
    pub last_seconds: f64,
}

impl ErrorSeen {
    /// Adds this error to a list that has each name once, in the order first added.
    pub(crate) fn add_to(&self, list: &mut Vec<Self>) {
        let Some(seen) = list.iter_mut().find(|seen| seen.name == self.name) else {
            return list.push(self.clone());
        };
        seen.count = seen.count.saturating_add(self.count);
        seen.first_seconds = seen.first_seconds.min(self.first_seconds);
        seen.last_seconds = seen.last_seconds.max(self.last_seconds);
    }
}
