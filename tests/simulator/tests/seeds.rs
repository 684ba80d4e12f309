//! A quick batch of seeds for each workload.

use penstock_simulator::Workload::{Links, Liveness, Moves, Plain, Shares, Tiered, Transactions};
use penstock_simulator::{Totals, Workload, run};

/// Runs the first `seeds` seeds. Each must pass, and together they must reach the `minimums`.
#[track_caller]
fn assert_batch_passes(workload: Workload, seeds: u64, minimums: &[(&str, u64)]) {
    let mut totals = Totals::default();
    for seed in 0..seeds {
        let report = run(seed, workload, false);
        assert_eq!(report.failure, None, "seed {seed}");
        totals.merge(&report.totals);
    }
    for (what, least) in minimums {
        assert!(totals.get(what) >= *least, "too few {what}:\n{totals}");
    }
}

#[test]
fn a_quick_batch_of_eventful_seeds_keeps_every_guarantee() {
    const SEEDS: u64 = 300;
    let minimums = [
        ("records acknowledged with acks=all", 50 * SEEDS),
        ("elections", 3 * SEEDS),
        ("changes of replicas", SEEDS),
        ("elections by comparing logs", SEEDS / 4),
        ("feature levels raised in mid-run", SEEDS / 20),
        ("voters added", SEEDS / 4),
        ("voters removed", SEEDS / 4),
        ("truncations", SEEDS / 4),
        ("writes completed within their turn", 50 * SEEDS),
        ("turns with backpressure", 10 * SEEDS),
        ("connections moved between shards", 2 * SEEDS),
        ("replicas moved between shards", SEEDS),
        ("faults: bits flipped", SEEDS / 2),
        ("faults: failed syncs", SEEDS / 4),
        ("damage found or repaired", SEEDS),
        ("gaps consumed", SEEDS),
        ("faults: disks wiped", SEEDS / 5),
        ("faults: disks hung", SEEDS),
        ("faults: replicas moved away and back", SEEDS / 4),
        ("log start offsets advanced", SEEDS),
        ("group commits acknowledged", SEEDS),
        ("topics recreated", SEEDS / 4),
        ("inspections answered", SEEDS),
    ];
    assert_batch_passes(Plain, SEEDS, &minimums);
}

#[test]
fn a_quick_batch_of_seeds_with_moves_between_log_directories_keeps_every_guarantee() {
    const SEEDS: u64 = 60;
    let minimums = [
        ("moves between log directories begun or ended", 5 * SEEDS),
        ("cordons changed", SEEDS / 10),
    ];
    assert_batch_passes(Moves, SEEDS, &minimums);
}

#[test]
fn a_quick_batch_of_seeds_with_a_share_group_keeps_every_guarantee() {
    const SEEDS: u64 = 60;
    let minimums = [
        ("shared records acknowledged", 100 * SEEDS),
        ("shared records delivered again", 10 * SEEDS),
        ("acknowledgements of lost locks", SEEDS / 6),
        ("record locks renewed", SEEDS / 2),
    ];
    assert_batch_passes(Shares, SEEDS, &minimums);
}

#[test]
fn a_quick_batch_of_seeds_with_tiered_storage_keeps_every_guarantee() {
    const SEEDS: u64 = 40;
    assert_batch_passes(Tiered, SEEDS, &[("manifests committed", 10 * SEEDS)]);
}

#[test]
fn a_quick_batch_of_seeds_with_a_cluster_link_keeps_every_guarantee() {
    const SEEDS: u64 = 50;
    let minimums = [
        ("linked batches read", 100 * SEEDS),
        ("writes to promoted topics", SEEDS),
        ("links reversed", SEEDS / 8),
    ];
    assert_batch_passes(Links, SEEDS, &minimums);
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..25 {
        let workload = [Plain, Tiered, Shares, Transactions, Liveness, Links][seed as usize % 6];
        let elsewhere = std::thread::spawn(move || run(seed, workload, false)).join().unwrap();
        assert_eq!(run(seed, workload, false), elsewhere, "seed {seed}");
    }
    assert_ne!(run(0, Plain, false).trace_hash, run(1, Plain, false).trace_hash);
}

#[test]
fn a_quick_batch_of_seeds_with_one_sick_part_keeps_the_rest_going() {
    const SEEDS: u64 = 80;
    let minimums = [
        ("records acknowledged with acks=all", 500 * SEEDS),
        ("group commits acknowledged", 50 * SEEDS),
        ("ailments: hung directories", SEEDS / 4),
        ("ailments: stuck partitions", SEEDS / 10),
        ("ailments: isolated nodes", SEEDS / 10),
        ("ailments: moves under an idle producer", SEEDS / 10),
    ];
    assert_batch_passes(Liveness, SEEDS, &minimums);
}

#[test]
fn a_quick_batch_of_seeds_with_transactions_keeps_every_guarantee() {
    const SEEDS: u64 = 100;
    let minimums = [
        ("commits acknowledged", 5 * SEEDS),
        ("aborts acknowledged", SEEDS),
        ("aborted batches dropped", 10 * SEEDS),
        ("transactions in the same epoch as the last", SEEDS),
        ("epochs bumped by EndTxn", 2 * SEEDS),
        ("late requests in a later transaction of v2", SEEDS / 4),
        ("stable offsets fetched", 5 * SEEDS),
        ("offset fetches told to wait", SEEDS),
        ("batches from zombies", SEEDS / 2),
        ("batches outside transactions", SEEDS),
        ("producers killed", SEEDS),
        ("faults: RPCs delayed", SEEDS),
        ("faults: RPCs repeated", SEEDS),
        ("faults: requests delayed", SEEDS),
        ("faults: requests repeated", SEEDS),
    ];
    assert_batch_passes(Transactions, SEEDS, &minimums);
}
