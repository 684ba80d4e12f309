//! Paces what a node copies for reassignments and for moves between log directories.
//!
//! A move with a throttle gets that rate. Any other move yields to clients: the node compares how
//! long their requests take with how long they took before it began to copy, halves the moves' rate
//! while they are slower, and raises it while they are not. So it does not matter whether the disk,
//! the network or the CPU is short, and a node without clients copies at full speed.
//!
//! Producers wait for followers too, so leaders tell their followers how long produces take.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use penstock_core::{Millis, Offset};

use crate::metrics::{Micros, Served};
use crate::throttle::Throttle;

/// How often the rate of the yielding moves is adjusted.
const PERIOD_MS: Millis = 250;
/// Yielding moves begin at this rate, and are never slowed below the lowest.
const FIRST_RATE: u64 = 32 << 20;
const LOWEST_RATE: u64 = 4 << 20;
/// How much unused rate yielding moves can save up. A longer burst would delay clients.
const BURST_US: Micros = 10_000;
/// Requests count as slower once they take a quarter and this much longer than usual.
const TOLERANCE_US: f64 = 100.0;
/// The weight of one period in the usual time of a request. A slower period counts for less, so that
/// a stall just before a move does not pass for usual.
const FASTER_WEIGHT: f64 = 0.2;
const SLOWER_WEIGHT: f64 = 0.1;
/// Moves that have copied nothing for this long have ended, and clients that have been silent for
/// this long have left.
const QUIET_MS: Millis = 1500;
/// A move that is held back asks again within this time, in case the settings have changed.
const RECHECK_MS: Millis = 250;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Direction {
    Sent,
    Fetched,
    BetweenLogDirs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    /// The node's moves in one direction that have the same rate share that rate.
    Throttled(Direction, u64),
    Yielding,
}

/// The node's produces, its consumers' fetches, and the produces of the leaders that it follows.
pub(crate) type Observed = [Served; 3];

#[derive(Debug, Default)]
pub(crate) struct Pacer(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    throttles: BTreeMap<(Direction, u64), Throttle>,
    /// The latest time at which a move was told to ask again.
    last_retry_ms: Millis,
    /// The rate of the yielding moves, or `None` before any client has been seen.
    rate: Option<u64>,
    /// The time until which the yielding moves' bytes are paid for.
    paid_until_us: Micros,
    /// Until when moves count as running, and clients as present.
    moves_until_ms: Millis,
    clients_until_ms: Millis,
    period: Period,
    /// The mean time of each kind of request while nothing is copied.
    usual_us: [Option<f64>; 3],
    /// The node's produces in the last period.
    produces: Served,
}

#[derive(Debug, Default)]
struct Period {
    start_ms: Millis,
    served: Observed,
    copied_bytes: u64,
}

/// Exempts the records that arrive during a move from yielding, so that the move gains on its
/// producers however slowly the older records are copied.
#[derive(Clone, Debug, Default)]
pub(crate) struct Backlog {
    /// What was left to copy at the last call, and whether the copy was then exempt.
    last: Option<(Range<Offset>, bool)>,
    /// How many more records have arrived than have been copied while exempt.
    credit: i64,
}

impl Backlog {
    /// The pace of a move that has the offsets `left` to copy, of a log that begins at `start`. `None`
    /// is full speed.
    pub fn pace(&mut self, pace: Pace, start: Offset, left: Range<Offset>) -> Option<Pace> {
        if let Some((last, was_exempt)) = &self.last {
            let copied = if *was_exempt { left.start - last.start.max(start) } else { 0 };
            self.credit = self.credit.saturating_add((left.end - last.end).max(0) - copied.max(0));
        }
        let is_exempt = pace == Pace::Yielding && self.credit > 0;
        self.last = Some((left, is_exempt));
        (!is_exempt).then_some(pace)
    }
}

impl Pacer {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("a panic ends the process")
    }

    /// When a move may ask again, or `None` if it may copy now. Moves get different times, so that
    /// thousands of them do not wake together.
    pub fn closed_until(&self, pace: Pace, now_ms: Millis) -> Option<Millis> {
        let mut state = self.state();
        let until = match pace {
            Pace::Throttled(way, rate) => state.throttles.get(&(way, rate))?.closed_until(now_ms),
            Pace::Yielding => Some(state.paid_until_us / 1000).filter(|until| *until > now_ms),
        }?;
        let queued = (state.last_retry_ms + 1).min(now_ms + RECHECK_MS);
        state.last_retry_ms = queued.max(now_ms);
        Some(until.max(queued).min(now_ms + RECHECK_MS))
    }

    pub fn spend(&self, pace: Pace, bytes: usize, now_ms: Millis) {
        let mut state = self.state();
        state.moves_until_ms = now_ms + QUIET_MS;
        if let Pace::Throttled(way, rate) = pace {
            state.throttles.retain(|key, it| *key == (way, rate) || !it.is_full(now_ms));
            return state.throttles.entry((way, rate)).or_default().spend(bytes, rate, now_ms);
        }
        state.period.copied_bytes += bytes as u64;
        if let Some(rate) = state.rate.filter(|_| now_ms < state.clients_until_ms) {
            let earliest = (now_ms * 1000).saturating_sub(BURST_US);
            state.paid_until_us =
                state.paid_until_us.max(earliest) + bytes as u64 * 1_000_000 / rate;
        }
    }

    /// Takes the requests that one shard has seen since its last call. Returns the node's produces in
    /// the last period and when that ended, if there have been any lately.
    pub fn observe(&self, served: Observed, now_ms: Millis) -> Option<(Millis, Served)> {
        let mut state = self.state();
        if served != Observed::default() {
            state.period.served.iter_mut().zip(served).for_each(|(sum, more)| *sum += more);
            state.clients_until_ms = now_ms + QUIET_MS;
            if now_ms >= state.period.start_ms + PERIOD_MS {
                state.end_period(now_ms);
            }
        }
        let ended_ms = state.period.start_ms;
        (state.produces.requests > 0 && now_ms < ended_ms + QUIET_MS)
            .then_some((ended_ms, state.produces))
    }
}

impl State {
    fn end_period(&mut self, now_ms: Millis) {
        let next = Period { start_ms: now_ms, ..Period::default() };
        let Period { start_ms, served, copied_bytes } = std::mem::replace(&mut self.period, next);
        let (rate, is_moving) = (self.rate.unwrap_or(FIRST_RATE), now_ms < self.moves_until_ms);
        self.produces = served[0];
        let mut are_slower = false;
        for (usual_us, served) in self.usual_us.iter_mut().zip(served) {
            if served.requests > 0 {
                let mean_us = served.time_us as f64 / served.requests as f64;
                let usual_us = usual_us.get_or_insert(mean_us);
                are_slower |= mean_us > *usual_us * 1.25 + TOLERANCE_US;
                // Requests that stay slow at the lowest rate are slow for another reason.
                if mean_us < *usual_us {
                    *usual_us -= (*usual_us - mean_us) * FASTER_WEIGHT;
                } else if !is_moving || rate == LOWEST_RATE {
                    *usual_us += (mean_us - *usual_us).min(*usual_us + 1.0) * SLOWER_WEIGHT;
                }
            }
        }
        let reached = copied_bytes * 1000 / (now_ms - start_ms);
        self.rate = Some(match are_slower {
            _ if !is_moving => FIRST_RATE,
            true => (rate / 2).max(LOWEST_RATE),
            // A rate that the moves do not use would be no limit once they could.
            false if reached < rate / 2 => rate,
            false => rate + rate / 4,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Runs a greedy move for 20 s after 5 s without one, on a link of 1,000 MiB a second. Returns
    /// the MiB a second of its last 10 s. `latency_us` is a request's time at a given rate.
    fn rate_reached(pace: Pace, latency_us: impl Fn(u64) -> Option<Micros>) -> u64 {
        let rates = [0, 1, 2].map(|kind| rate_beside(kind, pace, &latency_us));
        assert_eq!(rates, [rates[0]; 3], "every kind of request counts alike");
        rates[0]
    }

    fn rate_beside(kind: usize, pace: Pace, latency_us: impl Fn(u64) -> Option<Micros>) -> u64 {
        let (pacer, mut recent, mut total) = (Pacer::default(), 0, 0);
        for now_ms in 0..25_000 {
            if now_ms >= 5000 && pacer.closed_until(pace, now_ms).is_none() {
                pacer.spend(pace, MIB as usize, now_ms);
                (recent, total) = (recent + 1, total + u64::from(now_ms >= 15_000));
            }
            if now_ms % PERIOD_MS == 0
                && let Some(time_us) = latency_us(std::mem::take(&mut recent) * 1000 / PERIOD_MS)
            {
                let mut served = Observed::default();
                served[kind] = Served { requests: 1, time_us };
                pacer.observe(served, now_ms);
            }
        }
        total / 10
    }

    #[test]
    fn a_move_takes_what_clients_can_spare() {
        assert_eq!(rate_reached(Pace::Yielding, |_| None), 1000);
        assert_eq!(rate_reached(Pace::Yielding, |_| Some(1000)), 1000);
        let suffer_above = |limit| move |rate| Some(if rate > limit { 5000 } else { 1000 });
        assert!((100..200).contains(&rate_reached(Pace::Yielding, suffer_above(200))));
        assert!((4..20).contains(&rate_reached(Pace::Yielding, suffer_above(10))));
    }

    #[test]
    fn a_throttled_move_gets_its_rate_whatever_clients_do() {
        let pace = Pace::Throttled(Direction::Sent, 50 * MIB);
        assert_eq!(rate_reached(pace, |rate| Some(1000 + 1000 * rate)), 50);
    }

    #[test]
    fn a_yielding_move_copies_as_many_records_at_full_speed_as_arrive() {
        for (pace, expected) in [(Pace::Yielding, 300), (Pace::Throttled(Direction::Sent, 1), 0)] {
            let (mut backlog, mut left) = (Backlog::default(), Offset(0)..Offset(10_000));
            for _ in 0..100 {
                if backlog.pace(pace, Offset(0), left.clone()).is_none() {
                    left.start = left.start + 50;
                }
                left.end = left.end + 3;
            }
            assert_eq!(left.start, Offset(expected));
        }
    }
}
