//! A node's budget of memory. Half is divided among the shards, so that each can always work, and the
//! other half is lent to whichever shards need more.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A shard borrows at least this much at a time, so that it seldom touches the common count.
const STEP: usize = 1 << 20;

/// One shard's part of the budget. A clone is another shard's part, and has borrowed nothing.
#[derive(Debug)]
pub struct Budget {
    own: usize,
    borrowed: usize,
    common: Arc<AtomicUsize>,
    common_total: usize,
}

impl Budget {
    pub fn new(total: usize, shards: usize) -> Self {
        let own = if shards > 1 { total / 2 / shards } else { total };
        let common_total = total - own * shards.max(1);
        Self { own, borrowed: 0, common: Arc::new(AtomicUsize::new(common_total)), common_total }
    }

    /// How much the shard may use without borrowing more.
    pub(crate) fn limit(&self) -> usize {
        self.own + self.borrowed
    }

    /// Returns true if the shard may use this many bytes, after borrowing what it lacks.
    #[inline]
    pub(crate) fn covers(&mut self, bytes: usize) -> bool {
        bytes <= self.limit() || self.borrow(bytes - self.limit())
    }

    fn borrow(&mut self, lacking: usize) -> bool {
        let taken = |free: usize| lacking.max(STEP).min(free);
        let left = |free| (free >= lacking).then(|| free - taken(free));
        let before = self.common.try_update(Relaxed, Relaxed, left);
        before.map(|free| self.borrowed += taken(free)).is_ok()
    }

    /// Gives back what the shard has borrowed and does not need.
    #[inline]
    pub(crate) fn trim(&mut self, used: usize) {
        let needed = (used + STEP).saturating_sub(self.own);
        if self.borrowed > needed + STEP || (self.borrowed > 0 && used <= self.own / 2) {
            let kept = if used <= self.own / 2 { 0 } else { needed };
            self.common.fetch_add(std::mem::replace(&mut self.borrowed, kept) - kept, Relaxed);
        }
    }

    /// Whether the shards together have borrowed at most half of what there is to lend.
    pub(crate) fn is_ample(&self) -> bool {
        self.common.load(Relaxed) >= self.common_total / 2
    }

    /// Whether this shard holds borrowed memory while little is left for the others.
    pub(crate) fn is_crowding_others(&self) -> bool {
        self.borrowed > 0 && self.common.load(Relaxed) < STEP
    }
}

impl Clone for Budget {
    fn clone(&self) -> Self {
        Self { borrowed: 0, common: self.common.clone(), ..*self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_busy_shard_of_many_gets_half_the_budget_and_the_others_keep_their_share() {
        let mut busy = Budget::new(256 * STEP, 64);
        let mut other = busy.clone();
        assert!(busy.covers(130 * STEP) && !busy.covers(130 * STEP + 1));
        assert!(other.covers(2 * STEP) && !other.covers(2 * STEP + 1));
        assert!(busy.is_crowding_others() && !other.is_crowding_others() && !other.is_ample());
        busy.trim(10 * STEP);
        assert!(other.covers(100 * STEP) && !other.covers(130 * STEP));
        busy.trim(0);
        assert!(other.covers(130 * STEP));
    }
}
