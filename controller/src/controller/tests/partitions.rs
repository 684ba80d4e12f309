//! What becomes of one partition as things happen to it and to its brokers.

use self::Step::*;
use super::*;

#[derive(Clone, Copy, Debug)]
enum Step {
    Fence(i32),
    Unfence(i32),
    Leave(i32),
    CleanStart(i32),
    CrashStart(i32),
    Unregister(i32),
    Damage(i32),
    Isr(&'static [i32]),
    /// A broker's last epoch and end offset.
    End(i32, i32, i64),
    /// Where each of a broker's epochs ends, the newest first.
    Ends(i32, &'static [(i32, i64)]),
    Set(&'static str, &'static str),
    Move(&'static [i32]),
    Cancel,
    Elect(Election),
    Wait(Millis),
}

const UNCLEAN: Step = Set("unclean.leader.election.enable", "true");

fn take(bench: &mut Bench, step: Step) -> Outcome {
    let (now, partition) = (bench.now, NamedPartition { topic: "t".into(), index: 0 });
    let reassign = |target| Request::AlterReassignments {
        reassignments: vec![Reassignment { partition: partition.clone(), target }],
        allow_replication_factor_change: true,
    };
    match step {
        Fence(id) => bench.controller.port_refused(bench.process(id)),
        Unfence(id) | Leave(id) => {
            let pulse = Pulse { leaving: matches!(step, Leave(_)), ..HEALTHY };
            bench.controller.heartbeat(bench.process(id), pulse, now);
        }
        CleanStart(id) | CrashStart(id) => {
            let offer = bench.offer(id, matches!(step, CleanStart(_)));
            bench.controller.register(offer, Holder::Unlinked, now).unwrap();
        }
        Unregister(id) => {
            _ = bench.controller.decide(NodeId(1), Request::UnregisterBroker(NodeId(id)), 0)?
        }
        Damage(id) => {
            let (broker_epoch, partitions) = (bench.epoch(NodeId(id)), vec![bench.partition().0]);
            bench.ask(id, Request::ReplicaFailed { broker_epoch, partitions });
        }
        Isr(isr) => {
            let leader = bench.partition().1.leader.unwrap().0;
            assert_eq!(bench.alter_isr(leader, bench.proposal(isr)), IsrOutcome::Applied);
        }
        End(id, epoch, offset) => bench.report_end(id, bench.index, epoch, offset),
        Ends(id, epochs) => bench.report_epochs(id, bench.index, epochs),
        Set(key, value) => bench.set(ConfigResource::Topic("t".into()), key, value)?,
        Move(target) => bench.ask_one(reassign(Some(nodes(target))))?,
        Cancel => bench.ask_one(reassign(None))?,
        Elect(election) => {
            bench.ask_one(Request::ElectLeaders { election, partitions: Some(vec![partition]) })?;
        }
        Wait(span_ms) => {
            bench.now += span_ms;
            bench.controller.heard_at.values_mut().for_each(|at| *at += span_ms);
        }
    }
    bench.commit();
    bench.controller.tick(bench.now);
    bench.commit();
    Ok(())
}

/// `expected` names the leader, then each list that is not empty, or else the first refusal.
#[track_caller]
fn check(on: &[i32], steps: &[Step], expected: &str) {
    let mut bench = Bench::with_partition(on);
    if let Err(error) = steps.iter().try_for_each(|step| take(&mut bench, *step)) {
        return assert_eq!(format!("{:?}", error.code), expected);
    }
    let state = bench.partition().1;
    let mut found = state.leader.map_or("none".into(), |leader| format!("{leader} leads"));
    let moved = if state.replicas == nodes(on) { Nodes::new() } else { state.replicas.clone() };
    let lists = [("isr", &state.isr), ("eligible", &state.elr), ("on", &moved)];
    for (name, list) in lists.iter().filter(|(_, list)| !list.is_empty()) {
        found += &format!(", {name} {list:?}");
    }
    assert_eq!(found, expected);
}

#[test]
fn a_leader_that_goes_is_followed_by_the_next_in_the_isr() {
    for step in [Fence(1), Leave(1), CleanStart(1), CrashStart(1), Damage(1)] {
        check(&[1, 2, 3], &[step], "2 leads, isr [2, 3]");
    }
    check(&[1, 2, 3], &[Unregister(1)], "InvalidRequest");
    check(&[1, 2, 3], &[Isr(&[1, 3]), Fence(1)], "3 leads, isr [3], eligible [1]");
}

#[test]
fn only_replicas_that_left_an_isr_below_the_minimum_stay_electable() {
    let down = [Fence(3), Fence(2), Fence(1)];
    let then = |more: &[Step]| [&down, more].concat();
    check(&[1, 2, 3], &down, "none, eligible [2, 1]");
    check(&[1, 2, 3], &then(&[Unfence(3), End(3, 0, 9), Wait(5000)]), "none, eligible [2, 1]");
    check(&[1, 2, 3], &then(&[Unfence(2)]), "2 leads, isr [2], eligible [1]");
    check(&[1, 2, 3], &then(&[CleanStart(2)]), "2 leads, isr [2], eligible [1]");
    check(&[1, 2, 3], &then(&[CrashStart(1)]), "none, eligible [2]");
    check(&[1, 2, 3], &[Isr(&[1]), Isr(&[1, 2])], "1 leads, isr [1, 2]");
}

#[test]
fn a_new_minimum_isr_clears_the_eligible_replicas_of_a_partition_that_is_led() {
    let raise = Set("min.insync.replicas", "3");
    check(&[1, 2, 3], &[Isr(&[1]), raise], "1 leads, isr [1]");
    check(&[1, 2, 3], &[Isr(&[1]), Set("retention.ms", "1")], "1 leads, isr [1], eligible [2, 3]");
    check(&[1, 2], &[Fence(2), Fence(1), raise], "none, eligible [2, 1]");
}

#[test]
fn with_no_clean_replica_the_best_log_wins_once_all_have_answered() {
    let then = |more: &[Step]| [&[CrashStart(1), CrashStart(2), CrashStart(3)], more].concat();
    check(&[1, 2, 3], &then(&[End(1, 0, 5), End(2, 0, 9), Wait(60_000)]), "none");
    check(&[1, 2, 3], &then(&[End(1, 0, 5), End(2, 0, 9), End(3, 0, 7)]), "2 leads, isr [2]");
    check(&[1, 2, 3], &then(&[End(1, 0, 5), End(2, 0, 9), End(3, 1, 2)]), "3 leads, isr [3]");
    check(&[1, 2, 3], &then(&[End(2, 0, 9), CrashStart(2), End(1, 0, 5), End(3, 0, 7)]), "none");
    check(&[1, 2, 3], &then(&[End(2, 0, 9), Fence(2), End(1, 0, 5), End(3, 0, 7)]), "none");
    check(&[1], &[CrashStart(1)], "1 leads, isr [1]");
}

#[test]
fn a_later_epoch_wins_only_if_it_goes_on_from_the_best_log_last_known_to_be_complete() {
    let crashes = [CrashStart(1), CrashStart(2), CrashStart(3)];
    let then = |last| [&crashes[..], &[End(2, 0, 9), End(3, 0, 7), last]].concat();
    check(&[1, 2, 3], &then(Ends(1, &[(1, 20), (0, 8)])), "2 leads, isr [2]");
    check(&[1, 2, 3], &then(Ends(1, &[(1, 20), (0, 9)])), "1 leads, isr [1]");
    check(&[1, 2, 3], &then(End(1, 0, 10)), "1 leads, isr [1]");
}

#[test]
fn a_log_end_from_before_the_partition_lost_its_leader_does_not_count() {
    let mut bench = Bench::with_partition(&[1, 2]);
    let early = bench.index;
    [CrashStart(1), CrashStart(2), End(1, 0, 5)]
        .into_iter()
        .for_each(|step| take(&mut bench, step).unwrap());
    bench.report_end(2, early, 0, 3);
    assert_eq!(bench.partition().1.leader, None);
}

#[test]
fn an_unclean_election_takes_the_best_log_that_is_up() {
    let then = |more: &[Step]| [&[Isr(&[1, 2]), Fence(2), Fence(1)], more].concat();
    let on = &[1, 2, 3, 4];
    check(on, &then(&[End(3, 0, 1), End(4, 0, 2), UNCLEAN, Wait(100)]), "4 leads, isr [4]");
    check(on, &then(&[UNCLEAN, End(3, 0, 1)]), "none, eligible [2, 1]");
    check(on, &then(&[UNCLEAN, End(3, 0, 1), Wait(1000)]), "3 leads, isr [3]");
    check(on, &then(&[End(4, 0, 2), Elect(Election::Unclean)]), "4 leads, isr [4]");
    check(
        on,
        &then(&[Fence(3), Fence(4), Elect(Election::Unclean)]),
        "EligibleLeadersNotAvailable",
    );
    check(on, &[Elect(Election::Unclean)], "ElectionNotNeeded");
}

#[test]
fn a_damaged_replica_is_trusted_again_only_after_rejoining_or_restarting() {
    check(&[1], &[Damage(1), Fence(1), Unfence(1)], "none");
    check(&[1], &[Damage(1), CleanStart(1)], "1 leads, isr [1]");
    check(&[1, 2], &[Damage(1), Fence(2)], "none, eligible [2]");
    check(&[1, 2], &[Damage(1), Isr(&[1, 2]), Fence(2)], "1 leads, isr [1], eligible [2]");
}

#[test]
fn a_replica_that_failed_can_win_on_a_log_end_given_since() {
    let (best, other) = (End(1, 0, 9), End(2, 0, 5));
    check(&[1, 2], &[Damage(1), CrashStart(2), best, other], "1 leads, isr [1]");
    check(&[1, 2], &[CrashStart(1), CrashStart(2), best, Damage(1), other], "none");
}

#[test]
fn a_preferred_leader_returns_once_it_is_in_sync() {
    let then = |more: &[Step]| [&[Fence(1), Unfence(1)], more].concat();
    check(&[1, 2], &then(&[Elect(Election::Preferred)]), "PreferredLeaderNotAvailable");
    check(&[1, 2], &then(&[Isr(&[1, 2]), Elect(Election::Preferred)]), "1 leads, isr [1, 2]");
    check(&[1, 2], &then(&[Isr(&[1, 2]), Wait(300_000)]), "1 leads, isr [1, 2]");
    check(&[1, 2], &then(&[Wait(300_000)]), "2 leads, isr [2], eligible [1]");
}

#[test]
fn a_move_ends_when_the_new_replicas_are_in_sync_and_enough() {
    check(&[1, 2], &[Move(&[3, 4]), Isr(&[1, 2, 3])], "1 leads, isr [3, 1, 2], on [3, 4, 1, 2]");
    check(&[1, 2], &[Move(&[3, 4]), Isr(&[1, 2, 3, 4])], "3 leads, isr [3, 4], on [3, 4]");
    check(&[1, 2], &[Move(&[2, 1])], "1 leads, isr [1, 2], on [2, 1]");
    check(&[1, 2, 3], &[Move(&[2])], "2 leads, isr [2], on [2]");
    check(&[1, 2, 3], &[Fence(3), Move(&[2, 3])], "1 leads, isr [1, 2], on [2, 3, 1]");
    check(&[1], &[Move(&[2]), Move(&[3]), Isr(&[1, 3])], "3 leads, isr [3], on [3]");
    check(&[1], &[Move(&[9])], "InvalidReplicaAssignment");
}

#[test]
fn cancelling_a_move_restores_the_old_replicas_unless_that_loses_records() {
    check(&[1, 2], &[Move(&[3, 4]), Isr(&[1, 2, 3]), Cancel], "1 leads, isr [1, 2]");
    check(&[1, 2], &[Move(&[3]), Move(&[4]), Cancel], "1 leads, isr [1, 2]");
    check(&[1], &[Move(&[2, 3]), Isr(&[1, 2]), Fence(1), Cancel], "InvalidReplicaAssignment");
    check(&[1], &[Cancel], "NoReassignmentInProgress");
}

#[test]
fn cancelling_a_move_never_drops_a_copy_that_the_minimum_isr_counted_on() {
    let start = Move(&[3, 4]);
    check(&[1, 2], &[start, Isr(&[1, 3]), Cancel], "InvalidReplicaAssignment");
    check(&[1, 2], &[start, Isr(&[1, 3]), Fence(3), Cancel], "InvalidReplicaAssignment");
    check(&[1, 2], &[start, Isr(&[1]), Cancel], "1 leads, isr [1], eligible [2]");
}

#[test]
fn an_isr_change_is_refused_unless_it_matches_all_that_the_controller_knows() {
    type Spoil = fn(&mut IsrChange);
    let cases: [(i32, Spoil, ErrorCode); 8] = [
        (1, |it| it.leader_epoch.0 += 1, ErrorCode::FencedLeaderEpoch),
        (1, |it| it.partition_epoch -= 1, ErrorCode::InvalidUpdateVersion),
        (1, |it| it.partition.index = -1, ErrorCode::UnknownTopicId),
        (1, |it| it.isr[1].1.0 -= 1, ErrorCode::IneligibleReplica),
        (1, |it| it.isr.push((NodeId(3), BrokerEpoch(3))), ErrorCode::IneligibleReplica),
        (1, |it| it.isr.push((NodeId(4), BrokerEpoch(4))), ErrorCode::InvalidRequest),
        (1, |it| _ = it.isr.remove(0), ErrorCode::InvalidRequest),
        (2, |_| {}, ErrorCode::InvalidRequest),
    ];
    for (from, spoil, expected) in cases {
        let mut bench = Bench::with_partition(&[1, 2, 3]);
        [Isr(&[1]), Fence(3)].into_iter().for_each(|step| take(&mut bench, step).unwrap());
        let mut change = bench.proposal(&[1, 2]);
        spoil(&mut change);
        assert_eq!(bench.alter_isr(from, change), IsrOutcome::Refused(expected));
        assert_eq!(bench.partition().1.isr, nodes(&[1]));
    }
}

#[test]
fn a_late_copy_of_a_refused_isr_change_cannot_land() {
    let mut bench = Bench::with_partition(&[1, 2]);
    take(&mut bench, Fence(2)).unwrap();
    let change = bench.proposal(&[1, 2]);
    assert_ne!(bench.alter_isr(1, change.clone()), IsrOutcome::Applied);
    take(&mut bench, Unfence(2)).unwrap();
    assert_ne!(bench.alter_isr(1, change), IsrOutcome::Applied);
}

#[test]
fn a_late_registration_from_a_dead_run_does_not_displace_a_live_one() {
    let mut bench = Bench::with_partition(&[1]);
    let late = bench.offer(1, false);
    take(&mut bench, CrashStart(1)).unwrap();
    let live = bench.process(1);
    bench.controller.register(late, Holder::Unlinked, 0).unwrap();
    assert_eq!(bench.process(1), live);
}

#[test]
fn without_the_unclean_restart_rule_a_crashed_replica_is_elected() {
    penstock_core::sabotage::remove(Some(penstock_core::sabotage::Rule::UncleanRestart));
    check(&[1, 2], &[Fence(2), CrashStart(1)], "1 leads, isr [1], eligible [2]");
    penstock_core::sabotage::remove(None);
}
