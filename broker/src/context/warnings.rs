//! Limits how often a shard logs the warnings that clients and peers can cause at any rate.

use std::fmt::Arguments;

use penstock_core::Millis;

const INTERVAL_MS: Millis = 1000;

/// Each kind of warning is limited by itself, so that a flood of one kind hides no other.
#[derive(Clone, Copy)]
pub(crate) enum Warning {
    Connection,
    Coordinator,
    Denial,
    Link,
    LostProduce,
    Remote,
    Replication,
    SlowRequest,
    Storage,
}

/// For each kind: when the next warning may be logged, and how many there have been.
#[derive(Default)]
pub(super) struct Warnings([(Millis, u64); Warning::Storage as usize + 1]);

impl Warnings {
    pub fn log(&mut self, kind: Warning, text: Arguments, now_ms: Millis) {
        let (quiet_until, count) = &mut self.0[kind as usize];
        *count += 1;
        if *quiet_until <= now_ms {
            *quiet_until = now_ms + INTERVAL_MS;
            tracing::warn!("{text} ({count} like it on this shard so far)");
        }
    }
}
