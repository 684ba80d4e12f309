//! Token buckets that all of a node's shards share, for replication throttles and client quotas.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use penstock_core::Millis;
use penstock_core::access::{Entity, QuotaType};

/// How much unused rate a bucket can save up.
pub const BURST_MS: Millis = 1000;
/// The same for mutations. It is Kafka's default of 11 windows of a second.
pub const MUTATION_BURST_MS: Millis = 11_000;

/// Holds the time, in nanoseconds, until which the bytes sent so far are paid for.
#[derive(Debug, Default)]
pub struct Throttle(AtomicU64);

impl Throttle {
    /// When more may be sent. `None` means now.
    pub fn closed_until(&self, now_ms: Millis) -> Option<Millis> {
        Some(self.0.load(Relaxed) / 1_000_000).filter(|until| *until > now_ms)
    }

    /// True if the bucket is full, so that dropping it forgives no debt.
    pub fn is_full(&self, now_ms: Millis) -> bool {
        self.closed_until(now_ms.saturating_sub(MUTATION_BURST_MS)).is_none()
    }

    /// Forgets what is owed, so that a new rate takes effect at once.
    pub fn reset(&self) {
        self.0.store(0, Relaxed);
    }

    pub fn spend(&self, bytes: usize, bytes_per_second: u64, now_ms: Millis) {
        let cost_ns = bytes as u64 * 1_000_000_000 / bytes_per_second.max(1);
        self.spend_time(cost_ns, BURST_MS, now_ms);
    }

    /// Takes back a cost that bought nothing.
    pub fn refund(&self, cost_ns: u64) {
        self.0.update(Relaxed, Relaxed, |until| until.saturating_sub(cost_ns));
    }

    /// Spends what the rate takes `cost_ns` to pay for.
    pub fn spend_time(&self, cost_ns: u64, burst_ms: Millis, now_ms: Millis) {
        let earliest = now_ms.saturating_sub(burst_ms) * 1_000_000;
        let pay = |until: u64| Some(until.max(earliest).saturating_add(cost_ns));
        self.0.fetch_update(Relaxed, Relaxed, pay).expect("the closure always gives a value");
    }
}

/// The throttle of each client quota in use on a node. The lock is taken only when a connection's
/// user, client id or quota changes.
#[derive(Debug, Default)]
pub(crate) struct ClientQuotaManager(Mutex<Throttles>);

#[derive(Debug, Default)]
struct Throttles {
    by_quota: HashMap<(QuotaType, Entity, u64), Arc<Throttle>>,
    sweep_above: usize,
}

impl ClientQuotaManager {
    pub fn throttle(&self, key: (QuotaType, Entity, u64), now_ms: Millis) -> Arc<Throttle> {
        let mut all = self.0.lock().expect("a panic ends the process");
        if all.by_quota.len() > all.sweep_above {
            all.by_quota.retain(|_, it| Arc::strong_count(it) > 1 || !it.is_full(now_ms));
            all.sweep_above = 2 * all.by_quota.len() + 64;
        }
        all.by_quota.entry(key).or_default().clone()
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
