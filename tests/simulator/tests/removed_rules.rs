//! Proof that the checkers can fail: each rule is removed in turn, and some seed must notice.

use penstock_core::sabotage::{self, Rule};
use penstock_simulator::Checker::*;
use penstock_simulator::{Checker, Workload, run};

const SEEDS: u64 = 2000;

/// Finds a seed that fails one of the checkers `by` without `rule`, and passes with it. The search
/// starts at `likely`, since some faults show in one seed of hundreds. A change to the simulator or
/// to what nodes send changes what a seed does, and then the search takes longer until
/// `likely` is set to the seed that `--nocapture` shows.
#[track_caller]
fn assert_caught(rule: Rule, workload: Workload, likely: u64, by: &[Checker]) {
    let notices = |seed: &u64| {
        run(*seed, workload, false).failure.is_some_and(|failure| by.contains(&failure.checker))
    };
    sabotage::remove(Some(rule));
    let caught = (likely..likely + SEEDS).find(notices);
    sabotage::remove(None);
    let seed = caught.expect("some seed catches it");
    println!("{rule:?} is caught by {by:?} at seed {seed}, searching from {likely}");
    assert_eq!(run(seed, workload, false).failure, None, "seed {seed}");
}

macro_rules! caught {
    ($($name:ident: $rule:ident, $workload:ident, $likely:literal, $by:expr;)*) => {$(
        #[test]
        fn $name() {
            assert_caught(Rule::$rule, Workload::$workload, $likely, &$by);
        }
    )*};
}

const SAFETY: [Checker; 4] = [Leadership, Durability, Sequence, HighWatermark];

caught! {
    without_epoch_truncation_replicas_diverge: EpochTruncation, Plain, 13, SAFETY;
    without_the_isr_union_too_much_is_committed: IsrUnion, Plain, 24, SAFETY;
    without_the_unclean_restart_rule_records_are_lost: UncleanRestart, Plain, 61, SAFETY;
    without_recorded_gaps_recovery_drops_records: RecordedGaps, Plain, 4378, [Files, Durability];
    without_the_gap_check_records_are_skipped: GapCheck, Plain, 103, [Protocol, Convergence];
    without_a_fresh_assignment_deleted_keys_return: FreshAssignment, Plain, 2640, [Convergence];
    without_recorded_deletion_old_metadata_deletes: RecordedDeletion, Plain, 25, [Files];
    without_the_trash_rule_a_foreign_directory_goes: OwnTrashOnly, Plain, 0, [Files];
    without_a_raft_recovery_point_damage_passes: RaftRecoveryPoint, Plain, 1, [Files];
    without_a_rewritten_tail_a_failed_sync_is_forgotten: RewrittenTail, Plain, 1927, [Protocol, Durability];
    without_sync_exclusion_a_checkpoint_covers_lost_bytes: SyncExclusion, Plain, 196, [Durability];
    without_verified_reads_damage_is_served: VerifiedReads, Plain, 296, [Durability];
    without_the_brokers_min_isr_topics_are_weaker: BrokersMinIsr, Plain, 67, [Convergence];
    without_ordered_moves_a_request_overtakes_another: OrderedMoves, Plain, 3533, [Sequence];
    without_recopied_segments_a_moved_log_is_wrong: RecopiedSegments, Moves, 357, [Panic, Files, Durability, Convergence];
    without_verification_a_transaction_hangs: Verification, Transactions, 9, [Completion];
    without_verification_a_stray_write_commits: Verification, Transactions, 6, [Atomicity];
    without_serials_a_late_marker_ends_another_transaction: MarkerSerial, Transactions, 2, [Atomicity];
    without_the_late_request_rule_a_transaction_splits: LateRequests, Transactions, 282, [Atomicity];
    without_the_epoch_bump_transactions_share_an_epoch: EpochBump, Transactions, 0, [Checker::EpochBump];
    without_the_implicit_add_a_transaction_gets_no_marker: ImplicitAdd, Transactions, 0, [Completion, Atomicity, Convergence];
    without_stored_share_state_an_accepted_record_returns: StoredShareState, Shares, 3, [Shares];
    without_state_epochs_a_former_leader_delivers: StateEpoch, Shares, 9, [Shares];
    without_stored_in_flight_records_a_failover_skips_them: StoredInFlight, Shares, 1, [Shares];
    without_uploads_first_records_are_lost: UploadFirst, Tiered, 0, [Durability, Protocol];
    without_serials_a_sweep_deletes_live_objects: SweepSerial, Tiered, 12, [Convergence];
    without_the_overlap_a_link_misses_a_truncation: LinkOverlap, Links, 6, [Link];
    without_aborts_a_promoted_topic_has_an_open_transaction: PromotionAborts, Links, 4, [Convergence];
    without_a_truncation_a_reversed_link_stops: ReversalTruncation, Links, 5, [Link];
    without_deferred_reads_a_stuck_partition_stalls_others: DeferredReads, Liveness, 27, [Liveness];
    without_the_io_timeout_a_hung_disk_keeps_leading: IoTimeout, Liveness, 3, [Liveness];
    without_a_kept_coordinator_other_groups_wait: KeptCoordinator, Liveness, 7, [Liveness];
    without_the_idle_producer_rule_a_move_refuses_it: IdleProducer, Liveness, 21, [Liveness];
}
