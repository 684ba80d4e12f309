//! Tests that a running log finds flipped bits and lost files, never serves them, and is repaired.

use penstock_core::metadata::FeatureLevel;
use penstock_core::{LeaderEpoch, Offset};

use super::damage_rig::{files, filled, path, span};
use super::tests::{DIR, Rig, open_at};
use super::*;
use crate::StorageError;
use crate::disk::Disk;

#[test]
fn damage_is_not_served_when_the_device_answers_a_read_that_must_not_wait() {
    // The first size is copied into the response, and the second leaves by `sendfile`.
    for (count, damaged) in [(5, 0), (5, 2), (60, 0), (60, 30)] {
        let mut rig = filled(1 << 20, count, &[]);
        rig.flip(damaged, 70, 1);
        rig.disk.answer_at_once();
        rig.wall_ms += 1000;
        assert!(!rig.readable().contains(&damaged), "batch {damaged} of {count}");
    }
}

#[test]
fn any_flipped_bit_is_never_served_costs_one_batch_and_is_repaired() {
    for gaps in [&[][..], &[0, 3, 4, 8]] {
        let mut intact = filled(800, 12, gaps);
        intact.checkpoint().unwrap();
        let size = intact.batches[0].size();
        let everywhere = (0..12).flat_map(|number| (0..size).map(move |at| (number, at)));
        for (number, at) in everywhere {
            for bit in if at < 17 { 0..8 } else { at % 8..at % 8 + 1 } {
                let mut rig = intact.restarted();
                rig.flip(number, at, 1 << bit);
                assert!(!rig.readable().contains(&number), "byte {at} of batch {number}");
                let (found, lost) = (rig.scrub(), span(&rig.batches[number]));
                let others: Vec<_> = (0..12).filter(|other| *other != number).collect();
                assert!(
                    found.len() == 1 && found[0].start <= lost.start && lost.end <= found[0].end
                );
                assert_eq!(rig.readable(), others, "bit {bit} of byte {at} of batch {number}");
                rig.repair_from(&intact).unwrap();
                assert!(!rig.log.has_faults());
                assert_eq!(files(&rig.disk, ".log"), files(&intact.disk, ".log"));
            }
        }
    }
}

#[test]
fn what_was_cached_is_verified_again_once_it_has_been_evicted() {
    let mut rig = filled(1 << 20, 60, &[]);
    let wanted = ReadRequest {
        offset: Offset(0),
        below: Offset(120),
        max_bytes: 1 << 20,
        at_least_one: true,
    };
    assert!(
        matches!(rig.log.read(wanted, 200, 0), Read::Ready(_)),
        "its own writes need no worker thread"
    );
    rig.flip(30, 70, 1);
    rig.wall_ms = 1000;
    assert!(!rig.readable().contains(&30));
    let wanted = ReadRequest { below: Offset(60), ..wanted };
    assert!(matches!(rig.log.read(wanted, 200, 1000), Read::Ready(_)), "it is verified once");
}

#[test]
fn three_logs_that_are_damaged_in_different_places_repair_each_other() {
    let mut intact = filled(1 << 20, 30, &[]);
    intact.checkpoint().unwrap();
    let mut rigs = [0, 1, 2].map(|_| intact.restarted());
    for (rig, numbers) in rigs.iter_mut().zip([10..13, 11..15, 13..20]) {
        numbers.for_each(|number| rig.flip(number, 70, 1));
        assert_eq!(rig.scrub().len(), 1);
    }
    for (damaged, other) in [(0, 1), (0, 2), (1, 2), (1, 0), (2, 1)] {
        let [damaged, other] = rigs.get_disjoint_mut([damaged, other]).unwrap();
        damaged.repair_from(other).unwrap();
    }
    for rig in &rigs {
        assert_eq!(files(&rig.disk, ".log"), files(&intact.disk, ".log"));
    }
}

#[test]
fn a_missing_or_short_segment_costs_only_its_records_and_is_repaired_with_its_indexes() {
    let mut intact = filled(800, 20, &[]);
    intact.checkpoint().unwrap();
    for (at, is_missing) in (0..3).flat_map(|at| [(at, true), (at, false)]) {
        let (before, Summary { base, end, .. }) =
            (intact.restarted(), intact.log.segments[at].summary);
        let mut rig = before.restarted();
        match is_missing {
            true => segment::remove(&rig.disk, DIR.as_ref(), base).unwrap(),
            false => rig.disk.open(&path(base), Access::Write).unwrap().set_size(150).unwrap(),
        }
        let opened = open_at(&rig.disk, &rig.config, FeatureLevel::V1);
        assert!(matches!(opened, Err(StorageError::Damaged { .. })));
        rig = rig.restarted();
        let lost = base + if is_missing { 0 } else { 2 }..end;
        assert_eq!((rig.log.end(), rig.scrub()), (intact.log.end(), vec![lost.clone()]));
        assert_eq!(rig.readable().len() as i64, 20 - (lost.end - lost.start) / 2);
        rig.repair_from(&intact).unwrap();
        assert_eq!(rig.readable().len(), 20);
        assert_eq!(files(&rig.disk, ".index")[at], files(&intact.disk, ".index")[at]);
    }
}

#[test]
fn batches_of_another_history_are_not_taken_for_a_repair() {
    let (mut rig, mut other) = (filled(1 << 20, 12, &[]), Rig::new(1 << 20));
    rig.checkpoint().unwrap();
    for mut batch in rig.batches.clone() {
        batch.header.assign(batch.header.base_offset(), LeaderEpoch(0));
        other.copy(batch).unwrap();
    }
    rig.flip(7, 70, 1);
    let before = (rig.scrub(), files(&rig.disk, ".log"));
    assert_eq!(rig.repair_from(&other), Err(Mismatch));
    assert_eq!((rig.scrub(), files(&rig.disk, ".log")), before);
}

#[test]
fn a_replica_that_has_compacted_less_gives_only_the_batch_that_was_lost() {
    let whole = filled(1 << 20, 12, &[]);
    let mut compacted = Rig::new(1 << 20);
    compacted.log.allow_gaps_below(Offset(24));
    [0, 1, 4, 7, 11].iter().for_each(|at| compacted.copy(whole.batches[*at].clone()).unwrap());
    compacted.checkpoint().unwrap();
    let intact = files(&compacted.disk, ".log");
    compacted.flip(2, 70, 1);
    assert_eq!(compacted.scrub(), [Offset(4)..Offset(14)]);
    compacted.repair_from(&whole).unwrap();
    assert_eq!(files(&compacted.disk, ".log"), intact);

    let mut whole = whole;
    whole.flip(5, 70, 1);
    whole.scrub();
    assert_eq!(whole.repair_from(&compacted), Err(Mismatch), "a gap repairs nothing");
}

#[test]
fn a_truncation_into_damage_keeps_the_damaged_offsets_below_it() {
    let (mut rig, intact) = (filled(1 << 20, 12, &[]), filled(1 << 20, 12, &[]));
    rig.checkpoint().unwrap();
    (4..8).for_each(|number| rig.flip(number, 70, 1));
    rig.log = rig.log.truncate(Offset(12), &rig.config, 0).unwrap();
    assert_eq!((rig.log.end(), rig.scrub()), (Offset(12), vec![Offset(8)..Offset(12)]));
    rig.repair_from(&intact).unwrap();
    rig.checkpoint().unwrap();
    rig.batches.truncate(6);
    assert!(!rig.log.has_faults());
    assert_eq!(rig.restarted().readable().len(), 6);
}

#[test]
fn a_follower_takes_a_lost_range_as_damage_and_is_repaired_if_an_intact_replica_appears() {
    let (mut leader, intact) = (filled(1 << 20, 12, &[]), filled(1 << 20, 12, &[]));
    (4..7).for_each(|number| leader.flip(number, 70, 1));
    let (lost, mut follower) = (leader.scrub(), filled(1 << 20, 4, &[]));
    follower.log =
        follower.log.append_lost(leader.log.lost_at(Offset(8)).unwrap(), 200, 0).unwrap();
    intact.batches[7..].iter().for_each(|batch| follower.copy(batch.clone()).unwrap());
    follower.batches.clone_from(&intact.batches);
    let mut follower = follower.restarted();
    assert_eq!((follower.scrub(), follower.readable().len()), (lost, 9));
    follower.repair_from(&intact).unwrap();
    assert_eq!((follower.readable().len(), follower.log.epochs()), (12, intact.log.epochs()));
}

#[test]
fn a_lookup_by_time_never_passes_over_damage() {
    let mut rig = filled(1 << 20, 12, &[]);
    // The flip lowers the batch's greatest timestamp from 11 to 3.
    rig.flip(5, 42, 8);
    assert!(rig.log.find_time(11, Offset(0), 200).unwrap().run().is_err());
    rig.scrub();
    let mut result =
        |time, from| rig.log.find_time(time, Offset(from), 200).unwrap().run().unwrap().0;
    assert_eq!(result(11, 0), LookupResult::Damaged);
    assert!(matches!(result(11, 12), LookupResult::Found(found) if found.offset == Offset(12)));
}

#[test]
fn a_restart_remembers_which_segments_are_damaged_and_which_were_scrubbed() {
    let mut rig = filled(800, 12, &[]);
    rig.flip(8, 70, 1);
    rig.scrub();
    rig.checkpoint().unwrap();
    let rig = rig.restarted();
    assert!(rig.log.has_suspects() && !rig.log.needs_scrub(0) && rig.log.needs_scrub(1));
}
