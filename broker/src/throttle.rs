//! A rate that all of a node's shards share. Only those who are held to it touch it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use penstock_core::Millis;

/// How much unused allowance may be saved up.
const BURST_MS: Millis = 1000;

/// Holds the time, in nanoseconds, until which the bytes sent so far are paid for.
#[derive(Debug, Default)]
pub(crate) struct Throttle(AtomicU64);

impl Throttle {
    /// When the next bytes may go, unless they may now.
    pub fn closed_until(&self, now_ms: Millis) -> Option<Millis> {
        Some(self.0.load(Relaxed) / 1_000_000).filter(|until| *until > now_ms)
    }

    /// Whether a new one would do the same.
    pub fn is_rested(&self, now_ms: Millis) -> bool {
        self.closed_until(now_ms.saturating_sub(BURST_MS)).is_none()
    }

    /// Forgets what is owed, so that a new rate takes effect at once.
    pub fn reset(&self) {
        self.0.store(0, Relaxed);
    }

    pub fn spend(&self, bytes: usize, bytes_per_second: u64, now_ms: Millis) {
        let cost = bytes as u64 * 1_000_000_000 / bytes_per_second.max(1);
        let earliest = now_ms.saturating_sub(BURST_MS) * 1_000_000;
        let pay = |until: u64| Some(until.max(earliest).saturating_add(cost));
        self.0.fetch_update(Relaxed, Relaxed, pay).expect("the closure always gives a value");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_sender_gets_the_rate_and_one_burst() {
        let throttle = Throttle::default();
        let mut sent = 0;
        for now_ms in 5000..15_000 {
            while throttle.closed_until(now_ms).is_none() {
                throttle.spend(100, 1000, now_ms);
                sent += 100;
            }
        }
        assert_eq!(sent, 11_000);
    }
}
