//! Charges a shard's time to `request_percentage` quotas. The shard reads its clock only a few times
//! in a turn, so each turn's time is shared out by the work of what the turn has received and sent.

use std::sync::Arc;

use penstock_core::Millis;

use crate::load::{REQUEST, Work};
use crate::metrics::Micros;
use crate::throttle::{BURST_MS, Throttle};

/// As in Kafka, no request delays its client by more than a second. A turn that a stall has
/// lengthened therefore does little harm.
const MAX_COST_NS: f64 = 1e9;

#[derive(Default)]
pub(crate) struct RequestTime {
    work: Work,
    /// The work under a quota, with that quota's percentage and throttle.
    charged: Vec<(Work, f64, Arc<Throttle>)>,
}

impl RequestTime {
    /// Counts a frame of this size, whoever it is from or for.
    #[inline]
    pub fn count(&mut self, bytes: usize) {
        self.work += REQUEST + bytes as Work;
    }

    /// Charges a frame of this size to a quota.
    pub fn charge(&mut self, bytes: usize, percent: f64, throttle: &Arc<Throttle>) {
        self.charged.push((REQUEST + bytes as Work, percent, throttle.clone()));
    }

    #[inline]
    pub fn end_turn(&mut self, took_us: Micros, now_ms: Millis) {
        let total = std::mem::take(&mut self.work);
        for (work, percent, throttle) in self.charged.drain(..) {
            let used_ns = took_us as f64 * 1e3 * work as f64 / total.max(work) as f64;
            throttle.spend_time(
                (used_ns * 100.0 / percent).min(MAX_COST_NS) as u64,
                BURST_MS,
                now_ms,
            );
        }
    }
}
