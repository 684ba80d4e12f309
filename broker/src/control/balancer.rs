//! Chooses which replicas move between shards, from the shards' load reports.
//!
//! A shard or a replica counts as busy only if its last two reports agree, so that a burst moves
//! nothing. A replica's load is an estimate, so each round closes about half of a gap, and the next
//! reports show what is left.

use crate::load::{Load, LoadReport, percent};
use crate::message::Move;
use crate::view::ShardId;

/// Two shards are even if they differ by at most this part of the busier one's load.
const TOLERATED_PERCENT: u32 = 12;
/// A smaller difference between two shards is not worth a move.
const LEAST_GAP: Load = percent(1);
const MAX_MOVES: usize = 256;

/// `earlier` and `latest` have one report for each shard, and `numa_nodes` may be empty.
pub(super) fn plan(
    earlier: &[LoadReport],
    latest: &[LoadReport],
    numa_nodes: &[usize],
) -> Vec<Move> {
    let both = || earlier.iter().zip(latest);
    let at_least: Vec<_> = both().map(|(a, b)| a.load.min(b.load)).collect();
    let mut at_most: Vec<_> = both().map(|(a, b)| a.load.max(b.load)).collect();
    let mut busiest_first: Vec<_> = (0..latest.len()).collect();
    busiest_first.sort_by_key(|shard| std::cmp::Reverse(at_least[*shard]));
    let mut moves = Vec::new();
    for from in busiest_first {
        let mut load = at_least[from];
        let mut candidates = steady_replicas(&earlier[from], &latest[from]);
        while !candidates.is_empty() && moves.len() < MAX_MOVES {
            let Some(to) = target(from, load, &at_most, numa_nodes) else { break };
            let gap = load - at_most[to];
            let fits = candidates.iter().position(|it| it.1 <= gap / 4);
            let smallest = Some(candidates.len() - 1).filter(|at| candidates[*at].1 <= gap / 4 * 3);
            let has_shed = load < at_least[from];
            let Some(at) = fits.or(smallest.filter(|_| !has_shed)) else { break };
            let (id, moved) = candidates.remove(at);
            moves.push(Move::new(id, from as ShardId, to as ShardId));
            (load, at_most[to]) = (load.saturating_sub(moved), at_most[to] + moved);
            if at_least[from] - load >= load.saturating_sub(at_most[idlest(&at_most)]) / 2 {
                break;
            }
        }
    }
    moves
}

/// Moves each reported replica to a random shard.
pub(super) fn shuffle(reports: &[LoadReport], rng: &mut fastrand::Rng) -> Vec<Move> {
    let placed =
        (0..).zip(reports).flat_map(|(from, it)| it.replicas.iter().map(move |it| (it.0, from)));
    let moves = placed.map(|(id, from)| Move::new(id, from, rng.u16(..reports.len() as ShardId)));
    moves.filter(|one| one.from != one.to).collect()
}

/// The replicas that are in both reports, with the greater of their loads, the busiest first. One
/// that has under a ten-thousandth of its shard's load is not worth moving.
fn steady_replicas(
    earlier: &LoadReport,
    latest: &LoadReport,
) -> Vec<(penstock_core::PartitionId, Load)> {
    let before: foldhash::HashMap<_, _> = earlier.replicas.iter().copied().collect();
    let steady = latest.replicas.iter().filter_map(|&(id, load)| {
        let before = *before.get(&id)?;
        (load.min(before) > latest.load / 10_000).then_some((id, load.max(before)))
    });
    let mut steady: Vec<_> = steady.collect();
    steady.sort_by_key(|(id, load)| (std::cmp::Reverse(*load), *id));
    steady
}

fn idlest(loads: &[Load]) -> usize {
    (0..loads.len()).min_by_key(|shard| loads[*shard]).expect("a broker has a shard")
}

/// The idlest shard that is much less busy than `load`. One on the same NUMA node is preferred, since
/// that node's memory holds the replica's pages.
fn target(from: usize, load: Load, loads: &[Load], numa_nodes: &[usize]) -> Option<usize> {
    let tolerated = (load / 100 * TOLERATED_PERCENT).max(LEAST_GAP);
    let idler = (0..loads.len()).filter(|to| loads[*to] + tolerated < load);
    idler.min_by_key(|to| (numa_nodes.get(*to) != numa_nodes.get(from), loads[*to]))
}

#[cfg(test)]
mod tests {
    use penstock_core::{PartitionId, TopicId, Uuid};

    use super::*;

    /// Each shard's replicas, as an index and a load in percent of a core.
    type Shards = Vec<Vec<(i32, u32)>>;

    /// Reports whose estimates for the replicas are `estimate_percent` of their true loads.
    fn reports(shards: &Shards, estimate_percent: u32) -> Vec<LoadReport> {
        let id = |index| PartitionId { topic: TopicId(Uuid([1; 16])), index };
        let report = |replicas: &Vec<(i32, u32)>| LoadReport {
            load: percent(replicas.iter().map(|it| it.1).sum()),
            replicas: Vec::from_iter(
                replicas.iter().map(|it| (id(it.0), percent(it.1) / 100 * estimate_percent)),
            ),
        };
        shards.iter().map(report).collect()
    }

    /// Runs 12 rounds. Returns each shard's load, and the number of moves in the last two rounds.
    fn balanced(mut shards: Shards, estimate_percent: u32, numa: &[usize]) -> (Vec<u32>, usize) {
        let (mut earlier, mut late_moves) = (reports(&shards, estimate_percent), 0);
        for round in 0..12 {
            let latest = reports(&shards, estimate_percent);
            for Move { id, from, to, .. } in plan(&earlier, &latest, numa) {
                let from = &mut shards[usize::from(from)];
                let moved = from.remove(from.iter().position(|it| it.0 == id.index).unwrap());
                shards[usize::from(to)].push(moved);
                late_moves += usize::from(round >= 10);
            }
            earlier = latest;
        }
        (shards.iter().map(|it| it.iter().map(|it| it.1).sum()).collect(), late_moves)
    }

    fn all_on_the_first(loads: &[u32], shards: usize) -> Shards {
        let mut all = vec![Vec::new(); shards];
        all[0].extend((0..).zip(loads.iter().copied()));
        all
    }

    #[test]
    fn hot_replicas_spread_out_and_then_stay_even_if_the_estimates_are_off() {
        for estimate_percent in [60, 100, 130] {
            for (loads, shards) in [(&[45, 45][..], 2), (&[10; 8], 2), (&[1; 90], 2), (&[5; 16], 8)]
            {
                let (after, late) =
                    balanced(all_on_the_first(loads, shards), estimate_percent, &[]);
                let (least, most) = (after.iter().min().unwrap(), after.iter().max().unwrap());
                assert!(least * 10 >= most * 8 && late == 0, "{after:?} at {estimate_percent}%");
            }
        }
    }

    #[test]
    fn a_move_that_would_only_swap_the_imbalance_is_not_made() {
        assert_eq!(balanced(all_on_the_first(&[90], 2), 100, &[]), (vec![90, 0], 0));
        assert_eq!(balanced(all_on_the_first(&[20; 3], 2), 100, &[]), (vec![40, 20], 0));
        assert_eq!(balanced(all_on_the_first(&[60, 5, 5], 2), 100, &[]), (vec![60, 10], 0));
    }

    #[test]
    fn a_burst_moves_nothing() {
        let quiet = reports(&all_on_the_first(&[], 2), 100);
        let busy = reports(&all_on_the_first(&[20; 4], 2), 100);
        assert!(plan(&quiet, &busy, &[]).is_empty() && plan(&busy, &quiet, &[]).is_empty());
        assert!(!plan(&busy, &busy, &[]).is_empty());
    }

    #[test]
    fn a_replica_stays_on_its_numa_node_while_that_has_an_idler_shard() {
        assert_eq!(balanced(all_on_the_first(&[40; 2], 4), 100, &[0, 1, 0, 1]).0, [40, 0, 40, 0]);
        assert_eq!(balanced(all_on_the_first(&[20; 4], 4), 100, &[0, 1, 0, 1]).0, [20; 4]);
    }
}
