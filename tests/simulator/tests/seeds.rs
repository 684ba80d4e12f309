//! A quick batch of seeds, and proof that the checkers can fail.

use penstock_core::sabotage::{self, Rule};
use penstock_simulator::Workload::{Plain, Transactions};
use penstock_simulator::{Checker, Totals, Workload, run};

#[track_caller]
fn passes(seed: u64, workload: Workload) -> Totals {
    let report = run(seed, workload, false);
    assert_eq!(report.failure, None, "seed {seed}");
    report.totals
}

/// The safety checkers. A run that merely fails to converge breaks no safety rule.
const SAFETY: &[Checker] =
    &[Checker::Leadership, Checker::Durability, Checker::Sequence, Checker::HighWatermark];

/// Finds a seed that fails one of the checkers `by` without `rule`, and passes with it.
#[track_caller]
fn assert_caught(rule: Rule, workload: Workload, by: &[Checker]) {
    let is_unsafe = |seed: &u64| {
        run(*seed, workload, false).failure.is_some_and(|failure| by.contains(&failure.checker))
    };
    sabotage::remove(Some(rule));
    let caught = (0..500).find(is_unsafe);
    sabotage::remove(None);
    passes(caught.expect("some seed catches it"), workload);
}

#[test]
fn a_quick_batch_of_eventful_seeds_keeps_every_guarantee() {
    const SEEDS: u64 = 300;
    let mut totals = Totals::default();
    (0..SEEDS).for_each(|seed| totals.merge(&passes(seed, Plain)));
    for (what, least) in [
        ("records acknowledged with acks=all", 50 * SEEDS),
        ("elections", 3 * SEEDS),
        ("changes of replicas", SEEDS),
        ("elections by comparing logs", SEEDS / 4),
        ("feature levels raised in mid-run", SEEDS / 20),
        ("truncations", SEEDS / 4),
        ("writes completed within their turn", 50 * SEEDS),
        ("turns with backpressure", 10 * SEEDS),
        ("faults: bits flipped", SEEDS / 2),
        ("faults: failed syncs", SEEDS / 4),
        ("damage found or repaired", SEEDS),
        ("gaps consumed", SEEDS),
        ("faults: disks wiped", SEEDS / 4),
    ] {
        assert!(totals.get(what) >= least, "too few {what}:\n{totals}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..25 {
        let workload = if seed < 20 { Plain } else { Transactions };
        let elsewhere = std::thread::spawn(move || run(seed, workload, false)).join().unwrap();
        assert_eq!(run(seed, workload, false), elsewhere, "seed {seed}");
    }
    assert_ne!(run(0, Plain, false).trace_hash, run(1, Plain, false).trace_hash);
}

// A change to the simulator or to what nodes send changes what a pinned seed does.
#[test]
fn a_fetch_delayed_on_an_abandoned_connection_does_not_strand_an_idle_follower() {
    passes(2412, Plain);
}

#[test]
fn a_power_cut_does_not_change_a_surviving_batchs_epoch() {
    passes(13766, Plain);
}

#[test]
fn without_epoch_truncation_a_safety_checker_fails() {
    assert_caught(Rule::EpochTruncation, Plain, SAFETY);
}

#[test]
fn without_the_isr_union_a_safety_checker_fails() {
    assert_caught(Rule::IsrUnion, Plain, SAFETY);
}

#[test]
fn without_the_unclean_restart_rule_a_safety_checker_fails() {
    assert_caught(Rule::UncleanRestart, Plain, SAFETY);
}

#[test]
fn a_stale_refusal_does_not_hold_a_producer_back_after_its_records_were_lost() {
    [7758, 10532, 15413].into_iter().for_each(|seed| drop(passes(seed, Plain)));
}

#[test]
fn a_quick_batch_of_seeds_with_transactions_keeps_every_guarantee() {
    const SEEDS: u64 = 100;
    let mut totals = Totals::default();
    (0..SEEDS).for_each(|seed| totals.merge(&passes(seed, Transactions)));
    for (what, least) in [
        ("commits acknowledged", 5 * SEEDS),
        ("aborts acknowledged", SEEDS),
        ("aborted batches dropped", 10 * SEEDS),
        ("transactions in the same epoch as the last", 2 * SEEDS),
        ("stable offsets fetched", 5 * SEEDS),
        ("offset fetches told to wait", SEEDS),
        ("batches from zombies", SEEDS / 2),
        ("batches outside transactions", SEEDS),
        ("producers killed", SEEDS),
        ("faults: RPCs delayed", SEEDS),
        ("faults: RPCs repeated", SEEDS),
        ("faults: requests delayed", SEEDS),
        ("faults: requests repeated", SEEDS),
    ] {
        assert!(totals.get(what) >= least, "too few {what}:\n{totals}");
    }
}

#[test]
fn without_verification_a_transaction_hangs_or_a_stray_write_commits() {
    for checker in [Checker::Completion, Checker::Atomicity] {
        assert_caught(Rule::Verification, Transactions, &[checker]);
    }
}

#[test]
fn without_serials_a_late_marker_ends_the_wrong_transaction() {
    assert_caught(Rule::MarkerSerial, Transactions, &[Checker::Atomicity]);
}

#[test]
fn a_replaced_coordinator_does_not_refuse_to_end_its_successors_transaction() {
    passes(1180, Transactions);
}

#[test]

fn a_replaced_coordinator_does_not_show_stale_offsets_as_stable() {
    passes(2509, Transactions);
    passes(5473, Transactions);
}
