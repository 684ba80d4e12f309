//! One partition's leader, ISR and ELR through broker failures, elections and reassignments.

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
    Reassign(&'static [i32]),
    Cancel,
    Elect(Election),
    Wait(Millis),
}

const UNCLEAN: Step = Set("unclean.leader.election.enable", "true");

fn take(fixture: &mut Fixture, step: Step) -> Outcome {
    let (now, partition) = (fixture.now, NamedPartition { topic: "t".into(), index: 0 });
    let reassign = |target| Request::AlterReassignments {
        reassignments: vec![Reassignment { partition: partition.clone(), target }],
        allow_replication_factor_change: true,
    };
    match step {
        Fence(id) => fixture.controller.port_refused(fixture.process(id)),
        Unfence(id) | Leave(id) => {
            let heartbeat = BrokerHeartbeat { leaving: matches!(step, Leave(_)), ..HEALTHY };
            fixture.controller.heartbeat(fixture.process(id), heartbeat, now);
        }
        CleanStart(id) | CrashStart(id) => {
            let offer = fixture.offer(id, matches!(step, CleanStart(_)));
            fixture.controller.register(offer, RegisteredProcess::Unlinked, now).unwrap();
        }
        Unregister(id) => {
            _ = fixture.controller.decide(NodeId(1), Request::UnregisterBroker(NodeId(id)), 0)?
        }
        Damage(id) => {
            let (broker_epoch, partitions) =
                (fixture.epoch(NodeId(id)), vec![fixture.partition().0]);
            fixture.ask(id, Request::ReplicaFailed { broker_epoch, partitions });
        }
        Isr(isr) => {
            let leader = fixture.partition().1.leader.unwrap().0;
            assert_eq!(fixture.alter_isr(leader, fixture.proposal(isr)), IsrOutcome::Applied);
        }
        End(id, epoch, offset) => fixture.report_end(id, fixture.index, epoch, offset),
        Ends(id, epochs) => fixture.report_epochs(id, fixture.index, epochs),
        Set(key, value) => fixture.set(ConfigResource::Topic("t".into()), key, value)?,
        Reassign(target) => fixture.ask_one(reassign(Some(nodes(target))))?,
        Cancel => fixture.ask_one(reassign(None))?,
        Elect(election) => {
            fixture
                .ask_one(Request::ElectLeaders { election, partitions: Some(vec![partition]) })?;
        }
        Wait(span_ms) => {
            fixture.now += span_ms;
            fixture.controller.heard_at.values_mut().for_each(|at| *at += span_ms);
        }
    }
    fixture.commit();
    fixture.controller.tick(fixture.now);
    fixture.commit();
    Ok(())
}

/// Runs the steps. `expected` names the leader and each non-empty list, or else the first error.
#[track_caller]
fn check(on: &[i32], steps: &[Step], expected: &str) {
    let mut fixture = Fixture::with_partition(on);
    if let Err(error) = steps.iter().try_for_each(|step| take(&mut fixture, *step)) {
        return assert_eq!(format!("{:?}", error.code), expected);
    }
    let state = fixture.partition().1;
    let mut found = state.leader.map_or("none".into(), |leader| format!("{leader} leads"));
    let moved = if state.replicas == nodes(on) { Nodes::new() } else { state.replicas.clone() };
    let lists = [("isr", &state.isr), ("elr", &state.elr), ("on", &moved)];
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
    check(&[1, 2, 3], &[Isr(&[1, 3]), Fence(1)], "3 leads, isr [3], elr [1]");
}

#[test]
fn only_replicas_that_left_an_isr_below_the_minimum_stay_electable() {
    let down = [Fence(3), Fence(2), Fence(1)];
    let then = |more: &[Step]| [&down, more].concat();
    check(&[1, 2, 3], &down, "none, elr [2, 1]");
    check(&[1, 2, 3], &then(&[Unfence(3), End(3, 0, 9), Wait(5000)]), "none, elr [2, 1]");
    check(&[1, 2, 3], &then(&[Unfence(2)]), "2 leads, isr [2], elr [1]");
    check(&[1, 2, 3], &then(&[CleanStart(2)]), "2 leads, isr [2], elr [1]");
    check(&[1, 2, 3], &then(&[CrashStart(1)]), "none, elr [2]");
    check(&[1, 2, 3], &[Isr(&[1]), Isr(&[1, 2])], "1 leads, isr [1, 2]");
}

#[test]
fn a_new_minimum_isr_clears_the_elr_of_a_partition_that_is_led() {
    let raise = Set("min.insync.replicas", "3");
    check(&[1, 2, 3], &[Isr(&[1]), raise], "1 leads, isr [1]");
    check(&[1, 2, 3], &[Isr(&[1]), Set("retention.ms", "1")], "1 leads, isr [1], elr [2, 3]");
    check(&[1, 2], &[Fence(2), Fence(1), raise], "none, elr [2, 1]");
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
    let mut fixture = Fixture::with_partition(&[1, 2]);
    let early = fixture.index;
    [CrashStart(1), CrashStart(2), End(1, 0, 5)]
        .into_iter()
        .for_each(|step| take(&mut fixture, step).unwrap());
    fixture.report_end(2, early, 0, 3);
    assert_eq!(fixture.partition().1.leader, None);
}

#[test]
fn an_unclean_election_takes_the_best_log_that_is_up() {
    let then = |more: &[Step]| [&[Isr(&[1, 2]), Fence(2), Fence(1)], more].concat();
    let on = &[1, 2, 3, 4];
    check(on, &then(&[End(3, 0, 1), End(4, 0, 2), UNCLEAN, Wait(100)]), "4 leads, isr [4]");
    check(on, &then(&[UNCLEAN, End(3, 0, 1)]), "none, elr [2, 1]");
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
    check(&[1, 2], &[Damage(1), Fence(2)], "none, elr [2]");
    check(&[1, 2], &[Damage(1), Isr(&[1, 2]), Fence(2)], "1 leads, isr [1], elr [2]");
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
    check(&[1, 2], &then(&[Wait(300_000)]), "2 leads, isr [2], elr [1]");
}

#[test]
fn a_reassignment_ends_when_the_new_replicas_are_in_sync_and_enough() {
    check(
        &[1, 2],
        &[Reassign(&[3, 4]), Isr(&[1, 2, 3])],
        "1 leads, isr [3, 1, 2], on [3, 4, 1, 2]",
    );
    check(&[1, 2], &[Reassign(&[3, 4]), Isr(&[1, 2, 3, 4])], "3 leads, isr [3, 4], on [3, 4]");
    check(&[1, 2], &[Reassign(&[2, 1])], "1 leads, isr [1, 2], on [2, 1]");
    check(&[1, 2, 3], &[Reassign(&[2])], "2 leads, isr [2], on [2]");
    check(&[1, 2, 3], &[Fence(3), Reassign(&[2, 3])], "1 leads, isr [1, 2], on [2, 3, 1]");
    check(&[1], &[Reassign(&[2]), Reassign(&[3]), Isr(&[1, 3])], "3 leads, isr [3], on [3]");
    check(&[1], &[Reassign(&[9])], "InvalidReplicaAssignment");
}

#[test]
fn cancelling_a_reassignment_restores_the_old_replicas_unless_that_loses_records() {
    check(&[1, 2], &[Reassign(&[3, 4]), Isr(&[1, 2, 3]), Cancel], "1 leads, isr [1, 2]");
    check(&[1, 2], &[Reassign(&[3]), Reassign(&[4]), Cancel], "1 leads, isr [1, 2]");
    check(&[1], &[Reassign(&[2, 3]), Isr(&[1, 2]), Fence(1), Cancel], "InvalidReplicaAssignment");
    check(&[1], &[Cancel], "NoReassignmentInProgress");
}

#[test]
fn cancelling_a_reassignment_never_drops_a_replica_that_the_minimum_isr_counted_on() {
    let start = Reassign(&[3, 4]);
    check(&[1, 2], &[start, Isr(&[1, 3]), Cancel], "InvalidReplicaAssignment");
    check(&[1, 2], &[start, Isr(&[1, 3]), Fence(3), Cancel], "InvalidReplicaAssignment");
    check(&[1, 2], &[start, Isr(&[1]), Cancel], "1 leads, isr [1], elr [2]");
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
        let mut fixture = Fixture::with_partition(&[1, 2, 3]);
        [Isr(&[1]), Fence(3)].into_iter().for_each(|step| take(&mut fixture, step).unwrap());
        let mut change = fixture.proposal(&[1, 2]);
        spoil(&mut change);
        assert_eq!(fixture.alter_isr(from, change), IsrOutcome::Refused(expected));
        assert_eq!(fixture.partition().1.isr, nodes(&[1]));
    }
}

#[test]
fn a_late_duplicate_of_a_rejected_isr_change_is_not_applied() {
    let mut fixture = Fixture::with_partition(&[1, 2]);
    take(&mut fixture, Fence(2)).unwrap();
    let change = fixture.proposal(&[1, 2]);
    assert_ne!(fixture.alter_isr(1, change.clone()), IsrOutcome::Applied);
    take(&mut fixture, Unfence(2)).unwrap();
    assert_ne!(fixture.alter_isr(1, change), IsrOutcome::Applied);
}

#[test]
fn a_late_registration_from_a_dead_process_does_not_displace_a_live_one() {
    let mut fixture = Fixture::with_partition(&[1]);
    let late = fixture.offer(1, false);
    take(&mut fixture, CrashStart(1)).unwrap();
    let live = fixture.process(1);
    fixture.controller.register(late, RegisteredProcess::Unlinked, 0).unwrap();
    assert_eq!(fixture.process(1), live);
}

#[test]
fn without_the_unclean_restart_rule_a_crashed_replica_is_elected() {
    penstock_core::sabotage::remove(Some(penstock_core::sabotage::Rule::UncleanRestart));
    check(&[1, 2], &[Fence(2), CrashStart(1)], "1 leads, isr [1], elr [2]");
    penstock_core::sabotage::remove(None);
}
