//! One request's time, by stage. A shard's clock moves only a few times in a turn, so a request
//! costs no reading of its own, and shares its turn's times with the others in it.

use std::fmt;

use super::RequestKind;

/// Microseconds on a steady clock that all of a node's shards share.
pub(crate) type Micros = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The request is read but not begun, is being validated, or is done but behind an earlier
    /// request.
    Queue,
    CrossCore,
    Append,
    Sync,
    /// Waiting for followers, or for the controllers to commit.
    Replication,
    ColdRead,
    Send,
    /// Waiting that the client asked for: a long poll, or a group's rebalance. This stage makes no
    /// request slow.
    Wait,
}

impl Stage {
    pub const ALL: [Self; 8] = [
        Self::Queue,
        Self::CrossCore,
        Self::Append,
        Self::Sync,
        Self::Replication,
        Self::ColdRead,
        Self::Send,
        Self::Wait,
    ];

    pub fn name(self) -> &'static str {
        ["queue", "cross_core", "append", "sync", "replication_wait", "cold_read", "send", "wait"]
            [self as usize]
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stopwatch {
    pub api: i16,
    pub kind: RequestKind,
    last: Micros,
    pub(super) spent: [u32; Stage::ALL.len()],
}

/// When a batch passed each step on its partition's shard.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct AppendTimings {
    pub is_remote: bool,
    pub taken: Micros,
    pub written: Micros,
    /// How long the log was syncing between `taken` and `written`.
    pub syncing: Micros,
    pub answered: Micros,
}

impl Stopwatch {
    pub fn new(api: i16, read_at: Micros) -> Self {
        Self { api, kind: RequestKind::Other, last: read_at, spent: Default::default() }
    }

    /// Gives a stage the time from the last lap to `at`, if that is later.
    pub fn lap(&mut self, stage: Stage, at: Micros) {
        let (spent, time) = (&mut self.spent[stage as usize], at.saturating_sub(self.last));
        *spent = spent.saturating_add(time.min(u32::MAX.into()) as u32);
        self.last += time;
    }

    pub fn follow(&mut self, timings: &AppendTimings, now: Micros) {
        let crossing = if timings.is_remote { Stage::CrossCore } else { Stage::Queue };
        self.lap(crossing, timings.taken);
        self.lap(Stage::Append, timings.written.saturating_sub(timings.syncing));
        self.lap(Stage::Sync, timings.written);
        self.lap(Stage::Replication, timings.answered);
        self.lap(crossing, now);
    }

    fn worked(&self) -> impl Iterator<Item = (Stage, Micros)> {
        let stages = Stage::ALL.into_iter().zip(self.spent.map(Micros::from));
        stages.filter(|(stage, _)| *stage != Stage::Wait)
    }

    pub fn worked_us(&self) -> Micros {
        self.worked().map(|(_, spent)| spent).sum()
    }

    pub fn longest(&self) -> Stage {
        self.worked().max_by_key(|(_, spent)| *spent).expect("there are stages").0
    }
}

impl fmt::Display for Stopwatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ms = |time: Micros| time as f64 / 1e3;
        let parts = self.worked().filter(|(_, spent)| *spent >= 100);
        let parts: Vec<_> =
            parts.map(|(stage, spent)| format!("{} {:.1}", stage.name(), ms(spent))).collect();
        let (total, longest) = (ms(self.worked_us()), self.longest().name());
        write!(f, "{total:.1} ms, mostly in stage {longest} [{}]", parts.join(", "))
    }
}

/// A clock that runs only while one log syncs.
#[derive(Default)]
pub(crate) struct SyncClock {
    total: Micros,
    since: Option<Micros>,
}

impl SyncClock {
    pub fn start(&mut self, now: Micros) {
        self.since.get_or_insert(now);
    }

    pub fn stop(&mut self, now: Micros) {
        (self.total, self.since) = (self.read(now), None);
    }

    pub fn read(&self, now: Micros) -> Micros {
        self.total + self.since.map_or(0, |since| now.saturating_sub(since))
    }
}
