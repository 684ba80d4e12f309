//! Times, counted in buckets that double.

use super::Micros;

/// The first bucket ends at 16 µs, and the last but one at 33.6 s.
const BUCKETS: usize = 23;
const FIRST_BITS: u32 = 4;

#[derive(Clone, Copy, Debug, Default)]
pub struct Histogram {
    counts: [u64; BUCKETS],
    pub sum_us: u64,
}

impl Histogram {
    pub(crate) fn observe(&mut self, time: Micros) {
        let bits = Micros::BITS - time.saturating_sub(1).leading_zeros();
        self.counts[(bits.saturating_sub(FIRST_BITS) as usize).min(BUCKETS - 1)] += 1;
        self.sum_us += time;
    }

    pub fn merge(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(sum, count)| *sum += count);
        self.sum_us += other.sum_us;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Each bucket's upper bound and its own count. The last bucket has no bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Micros>, u64)> {
        let bounds = (FIRST_BITS..).take(BUCKETS - 1).map(|bits| Some(1 << bits));
        bounds.chain([None]).zip(self.counts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_holds_its_own_bound() {
        let mut histogram = Histogram::default();
        [0, 16, 17, 32, 33, 1 << 40].into_iter().for_each(|time| histogram.observe(time));
        let filled: Vec<_> = histogram.buckets().filter(|bucket| bucket.1 > 0).collect();
        assert_eq!(filled, [(Some(16), 2), (Some(32), 2), (Some(64), 1), (None, 1)]);
    }
}
