//! Times, counted in four buckets for each doubling.

use super::Micros;

/// The first bucket ends at 16 µs, and the last but one at 33.6 s.
const FIRST_BITS: u32 = 4;
const DOUBLINGS: usize = 21;
const STEP_BITS: u32 = 2;
const STEPS: usize = 1 << STEP_BITS;
const BUCKETS: usize = 1 + DOUBLINGS * STEPS + 1;

#[derive(Clone, Copy, Debug)]
pub struct Histogram {
    pub counts: [u64; BUCKETS],
    pub sum_us: u64,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { counts: [0; BUCKETS], sum_us: 0 }
    }
}

/// A bucket's upper bound, which the bucket includes.
fn bound(bucket: usize) -> Option<Micros> {
    let (doublings, steps) = ((bucket / STEPS) as u32, (bucket % STEPS) as u64);
    (bucket < BUCKETS - 1).then(|| (STEPS as u64 + steps) << (FIRST_BITS - STEP_BITS + doublings))
}

impl Histogram {
    pub(crate) fn observe(&mut self, time: Micros) {
        let bucket = match time.saturating_sub(1) {
            below if below >> FIRST_BITS == 0 => 0,
            below => {
                let step = (below >> (below.ilog2() - STEP_BITS)) as usize - STEPS;
                1 + (below.ilog2() - FIRST_BITS) as usize * STEPS + step
            }
        };
        self.counts[bucket.min(BUCKETS - 1)] += 1;
        self.sum_us += time;
    }

    pub fn merge(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(sum, count)| *sum += count);
        self.sum_us += other.sum_us;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// One bucket for each doubling, with its upper bound and its own count. The last has no bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Micros>, u64)> {
        let bounds = (0..=DOUBLINGS).map(|doublings| bound(doublings * STEPS)).chain([None]);
        let counts = [&self.counts[..1]].into_iter().chain(self.counts[1..].chunks(STEPS));
        bounds.zip(counts.map(|counts| counts.iter().sum()))
    }

    /// The time that this share of the counts is within, interpolated inside its bucket.
    pub fn quantile_us(&self, share: f64) -> Option<f64> {
        let mut rank = share * self.count() as f64;
        for (bucket, &count) in self.counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            if rank <= count as f64 {
                let low = bucket.checked_sub(1).and_then(bound).unwrap_or(0);
                let width = bound(bucket).unwrap_or(low) - low;
                return Some(low as f64 + width as f64 * rank / count as f64);
            }
            rank -= count as f64;
        }
        None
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

    #[test]
    fn a_median_is_within_an_eighth_of_the_true_time() {
        assert_eq!(Histogram::default().quantile_us(0.5), None);
        for time in (17..30_000_000).step_by(997) {
            let mut histogram = Histogram::default();
            histogram.observe(time);
            let ratio = histogram.quantile_us(0.5).unwrap() / time as f64;
            assert!((0.875..=1.125).contains(&ratio), "{time}");
        }
    }
}
