//! A quick batch of seeds, and proof that the checkers can fail.

use penstock_replication::sabotage::{self, Rule};
use penstock_simulator::{Checker, Totals, run};

#[track_caller]
fn passes(seed: u64) -> Totals {
    let report = run(seed, false);
    assert_eq!(report.failure, None, "seed {seed}");
    report.totals
}

/// A run that merely fails to converge does not count, and the seed must pass with the rule in.
#[track_caller]
fn is_missed(rule: Rule) {
    const SAFETY: [Checker; 4] =
        [Checker::Leadership, Checker::Durability, Checker::Sequence, Checker::HighWatermark];
    let is_unsafe = |seed: &u64| {
        run(*seed, false).failure.is_some_and(|failure| SAFETY.contains(&failure.checker))
    };
    sabotage::remove(Some(rule));
    let caught = (0..500).find(is_unsafe);
    sabotage::remove(None);
    passes(caught.expect("some seed catches it"));
}

#[test]
fn a_quick_batch_of_eventful_seeds_keeps_every_promise() {
    const SEEDS: u64 = 300;
    let mut totals = Totals::default();
    (0..SEEDS).for_each(|seed| totals.merge(&passes(seed)));
    for (what, least) in [
        ("records acknowledged with acks=all", 50 * SEEDS),
        ("elections", 3 * SEEDS),
        ("changes of replicas", SEEDS),
        ("elections by comparing logs", SEEDS / 4),
        ("truncations", SEEDS / 4),
        ("faults: disks wiped", SEEDS / 4),
    ] {
        assert!(totals.get(what) >= least, "too few {what}:\n{totals}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        let elsewhere = std::thread::spawn(move || run(seed, false)).join().unwrap();
        assert_eq!(run(seed, false), elsewhere, "seed {seed}");
    }
    assert_ne!(run(0, false).trace_hash, run(1, false).trace_hash);
}

// A change to the simulator or to what nodes send makes a seed tell another story.
#[test]
fn a_fetch_delayed_on_an_abandoned_connection_does_not_strand_an_idle_follower() {
    passes(2412);
}

#[test]
fn a_power_cut_does_not_change_a_surviving_batchs_epoch() {
    passes(13766);
}

#[test]
fn without_epoch_truncation_a_safety_checker_fails() {
    is_missed(Rule::EpochTruncation);
}

#[test]
fn without_the_isr_union_a_safety_checker_fails() {
    is_missed(Rule::IsrUnion);
}

#[test]
fn without_the_unclean_restart_rule_a_safety_checker_fails() {
    is_missed(Rule::UncleanRestart);
}

#[test]
fn a_stale_refusal_does_not_hold_a_producer_back_after_its_records_were_lost() {
    [7758, 10532, 15413].into_iter().for_each(|seed| drop(passes(seed)));
}
