//! Plans that weigh bytes, traffic and free space, and plans for log directories.

use super::*;
use crate::plan::{self, log_dirs};
use crate::{LogDir, Space};

const GIB: u64 = 1 << 30;

/// Gives the partitions these GiB and KiB a second, in a cycle.
fn usage(cluster: &Metadata, weights: &[(u64, u64)]) -> Usage {
    let weights =
        weights.iter().cycle().map(|it| Weight { bytes: it.0 * GIB, traffic: it.1 << 10 });
    let ids = cluster.partitions().map(|partition| partition.id.clone());
    Usage { weights: ids.zip(weights).collect(), ..Usage::default() }
}

/// Gives each broker one disk of these GiB, which holds nothing but its replicas.
fn with_disks(mut usage: Usage, cluster: &Metadata, sizes: &[u64]) -> Usage {
    for ((id, held), size) in (0..).zip(sums(cluster, &usage, 9, |it| it.bytes)).zip(sizes) {
        let space =
            Space { total_bytes: size * GIB, free_bytes: (size * GIB).saturating_sub(held) };
        usage.log_dirs.insert(NodeId(id), [("/data".into(), space)].into());
    }
    usage
}

/// For each broker, the weight of the partitions in which it is among the first `depth` replicas.
fn sums(cluster: &Metadata, usage: &Usage, depth: usize, of: fn(Weight) -> u64) -> Vec<u64> {
    let sum = |id| {
        let held =
            cluster.partitions().filter(|p| p.replicas.iter().take(depth).any(|it| *it == id));
        held.map(|partition| of(usage.weight(&partition.id))).sum()
    };
    all(cluster).into_iter().map(sum).collect()
}

fn planned(cluster: &Metadata, usage: &Usage, goal: Goal) -> Metadata {
    after(cluster, &plan::reassignments(cluster, usage, goal).unwrap())
}

proptest! {
    #[test]
    fn a_weighted_rebalance_keeps_the_racks_and_leaves_nothing_for_the_next(
        before in clusters("[abc-]", 1..=3),
        weights in vec((0..100u64, 0..5000u64), 1..30),
    ) {
        let usage = usage(&before, &weights);
        let next = planned(&before, &usage, Goal::Rebalance);
        for Partition { replicas, .. } in next.partitions() {
            prop_assert_eq!(racks(&next, replicas), racks(&next, &all(&next)).min(replicas.len()));
        }
        prop_assert_eq!(plan::reassignments(&next, &usage, Goal::Rebalance).unwrap(), []);
    }

    #[test]
    fn no_plan_copies_more_to_a_disk_than_it_has_free(
        before in clusters("[abc-]", 1..=3),
        weights in vec((0..100u64, 0..5000u64), 1..30),
        sizes in vec(100..1500u64, 8),
    ) {
        let usage = with_disks(usage(&before, &weights), &before, &sizes);
        for goal in [Goal::Rebalance, Goal::Drain(&[NodeId(0)]), Goal::ReplicationFactor("t0", 3)] {
            let moves = plan::reassignments(&before, &usage, goal).unwrap_or_default();
            for (broker, dirs) in &usage.log_dirs {
                let added = moves.iter().filter(|one| one.added().any(|it| it == *broker));
                let bytes: u64 = added.map(|one| usage.weight(&one.id).bytes).sum();
                prop_assert!(bytes <= dirs["/data"].free_bytes / 10 * 9, "{goal:?}");
            }
        }
    }

    #[test]
    fn log_directories_settle_in_one_plan(sizes in vec((0..3usize, 0..100u64), 0..40), small in 1..4u64) {
        let totals = [20_000, 20_000, 5000 * small];
        let mut dirs = directories(&totals, &sizes);
        for one in log_dirs::moves(NodeId(0), &dirs, |_| false, &[]).unwrap() {
            dirs.iter_mut().for_each(|dir| _ = dir.replicas.remove(&one.id));
            let target = dirs.iter_mut().find(|dir| dir.path == one.to).unwrap();
            target.replicas.insert(one.id, one.size_bytes);
        }
        prop_assert_eq!(log_dirs::moves(NodeId(0), &dirs, |_| false, &[]).unwrap(), []);
    }
}

#[test]
fn even_counts_do_not_hide_uneven_bytes_or_traffic() {
    let before = cluster("--", &[vec![vec![0], vec![1], vec![0], vec![1]]]);
    let by_bytes = usage(&before, &[(10, 0), (1, 0)]);
    let next = planned(&before, &by_bytes, Goal::Rebalance);
    assert_eq!(sums(&next, &by_bytes, 1, |it| it.bytes / GIB), [11, 11]);
    let by_traffic = usage(&before, &[(5, 9000), (5, 0)]);
    let next = planned(&before, &by_traffic, Goal::Rebalance);
    assert_eq!(sums(&next, &by_traffic, 1, |it| it.traffic >> 10), [9000, 9000]);
    let nearly_even = usage(&before, &[(100, 1000), (90, 900)]);
    assert_eq!(plan::reassignments(&before, &nearly_even, Goal::Rebalance).unwrap(), []);
}

#[test]
fn leaders_alone_even_out_traffic_and_copy_nothing() {
    let before = cluster("---", &[vec![vec![0, 1], vec![1, 0], vec![0, 1], vec![1, 0]]]);
    let usage = usage(&before, &[(1, 9000), (1, 0)]);
    for (goal, expected) in [
        (Goal::RebalanceLeaders, [9000, 9000, 0]),
        (Goal::DrainLeaders(&[NodeId(0)]), [0, 18_000, 0]),
    ] {
        let moves = plan::reassignments(&before, &usage, goal).unwrap();
        assert_eq!(replicas_copied(&moves), 0);
        assert_eq!(sums(&after(&before, &moves), &usage, 1, |it| it.traffic >> 10), expected);
    }
}

#[test]
fn a_full_disk_is_relieved_whatever_the_counts_and_a_drain_that_would_fill_one_is_refused() {
    let before = cluster("--", &[[vec![vec![0]; 9], vec![vec![1]; 9]].concat()]);
    let usage = with_disks(usage(&before, &[(10, 0)]), &before, &[100, 1000]);
    let next = planned(&before, &usage, Goal::Rebalance);
    assert_eq!(counts(&next, 1), [8, 10]);
    let later = with_disks(usage.clone(), &next, &[100, 1000]);
    assert_eq!(plan::reassignments(&next, &later, Goal::Rebalance).unwrap(), []);
    let error = plan::reassignments(&before, &usage, Goal::Drain(&[NodeId(1)])).unwrap_err();
    assert!(error.to_string().contains("takes 10.0 GiB, and no broker"), "{error}");
}

#[test]
fn a_cordoned_broker_gets_nothing_even_as_the_only_one_of_its_rack() {
    let before = cluster("aab", &[vec![vec![0, 1], vec![1, 0]]]);
    let usage = Usage { cordoned: [NodeId(2)].into(), ..Usage::default() };
    assert_eq!(plan::reassignments(&before, &usage, Goal::Rebalance).unwrap(), []);
    assert!(plan::reassignments(&before, &usage, Goal::Drain(&[NodeId(0)])).is_err());
}

/// Directories `/0`, `/1` and so on of these GiB, with a replica for each directory and size.
fn directories(totals: &[u64], replicas: &[(usize, u64)]) -> Vec<LogDir> {
    let dir = |(at, total): (usize, &u64)| {
        let held = (0..).zip(replicas).filter(|(_, replica)| replica.0 == at);
        let held = held.map(|(index, replica)| (TopicPartition::new("t", index), replica.1 * GIB));
        let free_bytes = total * GIB - held.clone().map(|it| it.1).sum::<u64>();
        let space = Some(Space { total_bytes: total * GIB, free_bytes });
        LogDir { path: format!("/{at}"), space, replicas: held.collect(), ..LogDir::default() }
    };
    totals.iter().enumerate().map(dir).collect()
}

#[test]
fn a_new_log_directory_fills_by_its_size_and_a_leaving_one_empties_if_there_is_room() {
    let dirs = directories(&[200, 600, 100], &[(0, 10); 12]);
    let targets = |is_cordoned: fn(&str) -> bool, leaving: &[String]| {
        let moves = log_dirs::moves(NodeId(0), &dirs, is_cordoned, leaving).ok()?;
        Some(["/1", "/2"].map(|path| moves.iter().filter(|one| one.to == path).count()))
    };
    assert_eq!(targets(|path| path == "/2", &[]), Some([9, 0]));
    assert_eq!(targets(|_| false, &["/0".into()]), Some([11, 1]));
    assert_eq!(targets(|path| path == "/1", &["/0".into()]), None);
}
