//! The order in which a job visits a file's blocks.

use super::job::{Job, Pattern};

/// The offsets of a job's requests in the first `span_bytes` of a file.
pub fn offsets(job: Job, span_bytes: u64) -> impl Iterator<Item = u64> {
    let (block_bytes, passes) = (job.block_bytes(), if job.repeats() { u64::MAX } else { 1 });
    let count = span_bytes / block_bytes;
    let blocks = (0..passes).flat_map(move |_| -> Box<dyn Iterator<Item = u64>> {
        match job.pattern {
            Pattern::Sequential => Box::new(0..count),
            Pattern::Random => Box::new(shuffled(count, fastrand::u64(..))),
        }
    });
    blocks.map(move |block| block * block_bytes)
}

/// Yields each number in `0..count` once, in a random order and in constant memory. A repeated
/// block would be a cache hit.
fn shuffled(count: u64, seed: u64) -> impl Iterator<Item = u64> {
    let span = count.next_power_of_two();
    let (mask, shift) = (span - 1, span.ilog2() / 2 + 1);
    // Adding, multiplying by an odd number and folding high bits down each permute `0..span`.
    let round = move |x: u64, odd: u64| {
        let x = x.wrapping_add(seed).wrapping_mul(odd) & mask;
        x ^ (x >> shift)
    };
    let odds = [0x9e37_79b9_7f4a_7c15, 0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb];
    (0..span).map(move |x| odds.into_iter().fold(x, round)).filter(move |x| *x < count)
}

#[cfg(test)]
mod tests {
    use super::shuffled;

    #[test]
    fn every_block_comes_once_and_seldom_after_its_neighbour() {
        for (count, seed) in [(1, 0), (2, 1), (256, 2), (1000, u64::MAX), (4097, 4)] {
            let mut blocks: Vec<_> = shuffled(count, seed).collect();
            assert!(blocks.windows(2).filter(|pair| pair[0] + 1 == pair[1]).count() < 10);
            blocks.sort_unstable();
            assert_eq!(blocks, Vec::from_iter(0..count));
        }
    }
}
