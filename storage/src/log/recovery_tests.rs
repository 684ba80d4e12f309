//! Tests what a log makes of its files when it opens: checkpoints, offset gaps, torn writes, flipped
//! bits and failed syncs.

use std::ops::Range;
use std::path::Path;

use penstock_core::batch::{BatchBuilder, Marker};
use penstock_core::metadata::FeatureLevel;
use penstock_core::{Codec, LeaderEpoch, Offset, ProducerId};

use super::damage_rig::{files, filled, path, span};
use super::tests::{DIR, Rig, TOPIC, open, open_at};
use super::*;
use crate::StorageError;
use crate::disk::Disk;
use crate::producers::SequenceCheck;

#[test]
fn recovery_keeps_gaps_whatever_the_policy_and_the_level() {
    for (level, has_checkpoint) in
        [(FeatureLevel::V2, true), (FeatureLevel::V1, true), (FeatureLevel::V1, false)]
    {
        let mut rig = Rig::new(800);
        rig.log.set_level(level);
        if has_checkpoint {
            rig.log.allow_gaps_below(Offset(1000));
            rig.checkpoint().unwrap();
        }
        filled(800, 12, &[2, 3, 10]).batches.into_iter().for_each(|batch| rig.copy(batch).unwrap());
        assert!(!rig.config.compact);
        assert_eq!(rig.restarted().readable().len(), 12);
    }
}

#[test]
fn a_flipped_bit_past_the_recovery_point_truncates_nothing_after_it() {
    for has_checkpoint in [false, true] {
        let mut intact = Rig::new(800);
        if has_checkpoint {
            intact.checkpoint().unwrap();
        }
        filled(800, 12, &[]).batches.into_iter().for_each(|batch| intact.copy(batch).unwrap());
        let size = intact.batches[0].size();
        // A raised epoch that is still within the partition's is detectable only by later batches.
        let places = (0..size).filter(|at| !(12..16).contains(at));
        for (number, at) in
            [1, 3, 5, 8].into_iter().flat_map(|number| places.clone().map(move |at| (number, at)))
        {
            let mut rig = intact.restarted();
            rig.flip(number, at, 1 << (at % 8));
            let mut rig = rig.restarted();
            assert_eq!(rig.scrub(), [span(&rig.batches[number])], "byte {at} of batch {number}");
            rig.checkpoint().unwrap();
            let mut rig = rig.restarted();
            rig.scrub();
            rig.repair_from(&intact).unwrap();
            assert_eq!((rig.readable().len(), rig.log.epochs()), (12, intact.log.epochs()));
            let retry = rig.batches[7].header.sequenced().unwrap();
            assert!(matches!(rig.log.producers().check(&retry, 0), SequenceCheck::Duplicate(_)));
        }
    }
}

#[test]
fn a_flipped_bit_among_a_records_own_zeros_is_not_taken_for_a_power_loss() {
    let mut intact = Rig::new(1 << 20);
    for _ in 0..3 {
        let padded = BatchBuilder::default().record(1, None, Some(&[0; 1100]));
        intact.write(padded.build(Codec::None)).unwrap();
    }
    for at in (0..intact.batches[1].size()).filter(|at| !(12..16).contains(at)) {
        let mut rig = intact.restarted();
        rig.flip(1, at, 1 << (at % 8));
        let mut rig = rig.restarted();
        assert_eq!((rig.scrub().len(), rig.readable()), (1, vec![0, 2]), "byte {at}");
    }
}

#[test]
fn a_hole_that_ends_before_a_batchs_checksum_is_taken_for_a_power_loss() {
    let batch = |size| {
        let builder = BatchBuilder::default().record(1, None, Some(&vec![1; size]));
        builder.build(Codec::None)
    };
    for lead in [12, 16] {
        let mut rig = Rig::new(1 << 20);
        let first = (0..512).map(batch).find(|it| it.size() == 512 - lead).unwrap();
        [first, batch(30), batch(30)].into_iter().for_each(|it| rig.write(it).unwrap());
        for (at, byte) in rig.batches[1].to_vec().into_iter().enumerate().take(lead) {
            rig.flip(1, at, byte);
        }
        assert_eq!(rig.restarted().log.end(), Offset(1), "{lead} bytes");
    }
}

#[test]
fn a_base_offset_that_flips_into_a_gap_is_found_after_a_power_loss() {
    for seed in 0..20 {
        let mut rig = filled(1 << 20, 3, &[0]);
        rig.checkpoint().unwrap();
        rig.disk.lose_power(&mut fastrand::Rng::with_seed(seed));
        let mut rig = rig.restarted();
        rig.flip(0, 7, 2);
        assert_eq!((rig.scrub().len(), rig.readable()), (1, vec![1, 2]), "seed {seed}");
    }
}

#[test]
fn an_epoch_beyond_the_partitions_is_damage_though_it_ends_its_segment() {
    let mut rig = filled(800, 12, &[]);
    let last = rig.batches.iter().position(|it| span(it).end == rig.log.segments[0].summary.end);
    rig.flip(last.unwrap(), 13, 1);
    let context = OpenContext { leader_epoch: LeaderEpoch(2), ..OpenContext::default() };
    rig.log = Log::open(rig.log.disk.clone(), DIR.as_ref(), TOPIC, &rig.config, context).unwrap();
    assert_eq!(rig.scrub(), [span(&rig.batches[last.unwrap()])]);
}

#[test]
fn an_emptied_log_still_says_where_and_in_which_epoch_it_ends() {
    for epoch in [LeaderEpoch(3), LeaderEpoch::NONE] {
        let mut rig = Rig::new(1000);
        rig.log = rig.log.restart_at(Offset(11), epoch, 0).unwrap();
        let log = rig.restarted().log;
        assert!(log.epochs().ends(log.end()).eq([(epoch, Offset(11))]));
    }
}

#[test]
fn a_last_batch_keeps_a_new_epoch_only_if_the_epoch_file_lists_it() {
    let mut begun = Rig::new(10_000);
    begun.config.flush_messages = 1;
    for epoch in [0, 2] {
        begun.epoch = epoch;
        begun
            .write(BatchBuilder::default().record(1, None, Some(b"v")).build(Codec::None))
            .unwrap();
    }
    for seed in 0..20 {
        let disk = begun.disk.fork();
        disk.lose_power(&mut fastrand::Rng::with_seed(seed));
        let log = open(&disk, &begun.config).unwrap();
        assert_eq!((log.epochs().latest(), log.end()), (LeaderEpoch(2), Offset(2)));
    }

    let mut flipped = filled(10_000, 3, &[]);
    flipped.flip(2, 15, 2);
    let at_level_1 = open_at(&flipped.disk.fork(), &flipped.config, FeatureLevel::V1).unwrap();
    assert_eq!(at_level_1.end(), Offset(6), "release 0.1.0 lists an epoch only afterwards");
    let Rig { log, disk, .. } = flipped.restarted();
    assert_eq!((log.epochs().latest(), log.end()), (LeaderEpoch(0), Offset(4)));
    assert_eq!(files(&disk, ".kept").len(), 1);
}

#[test]
fn an_epoch_that_starts_before_the_file_says_so_is_damage() {
    let mut rig = filled(1 << 20, 12, &[]);
    rig.flip(4, 15, 1);
    assert_eq!(rig.restarted().scrub(), [span(&rig.batches[4])]);
}

#[test]
fn an_epoch_that_flips_between_its_neighbours_is_damage_and_is_repaired() {
    let mut intact = Rig::new(10_000);
    for epoch in [0, 0, 3, 3, 4, 7, 7] {
        intact.epoch = epoch;
        intact
            .write(BatchBuilder::default().record(1, None, Some(b"v")).build(Codec::None))
            .unwrap();
    }
    for (number, mask) in [(1, 1), (2, 1), (2, 3), (4, 7), (5, 1)] {
        let mut rig = intact.restarted();
        rig.flip(number, 15, mask);
        let mut rig = rig.restarted();
        assert_eq!(rig.scrub(), [span(&rig.batches[number])]);
        rig.repair_from(&intact).unwrap();
        assert_eq!((rig.readable().len(), rig.log.epochs()), (7, intact.log.epochs()));
    }
}

#[test]
fn an_epoch_that_was_guessed_at_damage_does_not_hinder_the_repair() {
    let intact = filled(1 << 20, 12, &[]);
    let mut rig = intact.restarted();
    rig.flip(4, 70, 1);
    rig.disk.remove(&Path::new(DIR).join(crate::epochs::FILE_NAME)).unwrap();
    let mut rig = rig.restarted().restarted();
    assert_eq!(rig.scrub(), [span(&rig.batches[4])]);
    rig.repair_from(&intact).unwrap();
    assert_eq!((rig.readable().len(), rig.log.epochs()), (12, intact.log.epochs()));
}

#[test]
fn damage_past_the_recovery_point_leaves_the_epochs_before_it_trusted() {
    let (mut rig, all) = (filled(800, 10, &[]), filled(800, 30, &[]));
    rig.checkpoint().unwrap();
    all.batches[10..].iter().for_each(|batch| rig.copy(batch.clone()).unwrap());
    rig.flip(5, 15, 1);
    rig.flip(25, 70, 1);
    let mut rig = rig.restarted();
    assert_eq!(rig.scrub(), [span(&rig.batches[5]), span(&rig.batches[25])]);
    rig.repair_from(&all).unwrap();
    assert_eq!((rig.readable().len(), rig.log.epochs()), (30, all.log.epochs()));
}

/// Two transactions of one producer, the first aborted and the second committed, between plain records.
fn with_two_transactions() -> Rig {
    let (mut rig, producer) = (Rig::new(1 << 20), ProducerId(9));
    let plain = || BatchBuilder::default().record(1, None, Some(b"b")).build(Codec::None);
    rig.write(plain()).unwrap();
    for (at, commits) in [(0, false), (1, true)] {
        let records = BatchBuilder::transactional(producer, 0, at).record(1, None, Some(b"a"));
        let serial = Some(1 + at as u64);
        let marker = Marker { producer, epoch: 0, commits, coordinator_epoch: 1, serial };
        for batch in [records.build(Codec::None), marker.batch(1), plain()] {
            rig.write(batch).unwrap();
        }
    }
    rig
}

#[test]
fn a_transaction_whose_marker_recovery_could_not_read_is_undecided_until_the_repair() {
    for level in [FeatureLevel::V1, FeatureLevel::V2] {
        let intact = with_two_transactions();
        let mut rig = intact.restarted();
        rig.flip(2, 62, 1);
        for _ in 0..3 {
            rig = rig.restarted();
            rig.log.set_level(level);
            assert_eq!(rig.scrub(), [span(&rig.batches[2])]);
            assert_eq!(rig.log.undecided(), [Range { start: Offset(1), end: Offset(3) }]);
            assert_eq!(rig.log.last_stable(Offset(7)), Offset(7));
            rig.checkpoint().unwrap();
        }
        rig.repair_from(&intact).unwrap();
        assert_eq!(rig.log.transactions(), intact.log.transactions());
        assert!(!rig.log.has_faults());
    }
}

#[test]
fn a_repaired_range_is_decided_though_another_stays_damaged() {
    let mut other = with_two_transactions();
    let mut rig = other.restarted();
    other.checkpoint().unwrap();
    other.flip(5, 62, 1);
    other.scrub();
    [2, 5].into_iter().for_each(|number| rig.flip(number, 62, 1));
    let mut rig = rig.restarted();
    rig.scrub();
    assert_eq!(rig.log.undecided(), [Offset(1)..Offset(3), Offset(4)..Offset(6)]);
    rig.repair_from(&other).unwrap();
    assert_eq!(rig.log.undecided(), [Range { start: Offset(4), end: Offset(6) }]);
    assert_eq!(rig.log.transactions().aborted_between(Offset(0), Offset(4)).count(), 1);
}

#[test]
fn truncated_bytes_are_kept_unless_plainly_torn_and_go_with_the_logs_start() {
    let mut rig = filled(1 << 20, 3, &[]);
    let (mut last, size) = (rig.batches[2].to_vec(), rig.log.size());
    let torn = rig.restarted();
    torn.disk.open(&path(Offset(0)), Access::Write).unwrap().set_size(size - 1).unwrap();
    assert_eq!(files(&torn.restarted().disk, ".kept").len(), 0);

    for at in [7, 10, 70] {
        let mut rig = rig.restarted();
        rig.flip(2, at, 64);
        last[at] ^= 64;
        let mut rig = rig.restarted();
        assert_eq!((rig.log.end(), files(&rig.disk, ".kept")), (Offset(4), vec![last.clone()]));
        last[at] ^= 64;
        rig.checkpoint().unwrap();
        let mut rig = rig.restarted();
        rig.write(rig.batches[2].clone()).unwrap();
        assert_eq!(files(&rig.disk, ".kept").len(), 1);
        rig.log.advance_start(Offset(5));
        rig.checkpoint().unwrap();
        assert_eq!(files(&rig.disk, ".kept").len(), 0);
    }
    rig.log.keep_from(Offset(4), 0).unwrap();
    assert!(files(&rig.disk, ".kept")[0].ends_with(&last));
}

#[test]
fn bytes_whose_sync_failed_are_on_the_disk_after_the_next_process_syncs() {
    for flush_messages in [i64::MAX, 1] {
        let mut rig = filled(1 << 20, 5, &[]);
        rig.disk.fail_next_sync(true);
        assert!(matches!(rig.checkpoint(), Err(StorageError::Sync { .. })));
        rig.config.flush_messages = flush_messages;
        let mut rig = rig.restarted();
        (0..2).for_each(|_| rig.disk.evict_idle());
        if flush_messages > 1 {
            rig.checkpoint().unwrap();
        }
        assert_eq!(rig.log.synced_end(), Offset(10));
        rig.disk.lose_power(&mut fastrand::Rng::with_seed(1));
        assert_eq!(rig.restarted().readable().len(), 5);
    }
}

#[test]
fn a_topic_id_whose_sync_failed_is_on_the_disk_after_the_next_process_syncs() {
    let mut rig = Rig::new(1 << 20);
    rig.disk.fail_next_sync(true);
    assert!(rig.checkpoint().unwrap_err().to_string().contains("partition.metadata"));
    let mut rig = rig.restarted();
    (0..2).for_each(|_| rig.disk.evict_idle());
    rig.checkpoint().unwrap();
    rig.disk.lose_power(&mut fastrand::Rng::with_seed(1));
    crate::partition_dir::confirm(&rig.disk, DIR.as_ref(), TOPIC).unwrap();
}

#[test]
fn a_checkpoint_has_the_bytes_of_its_level() {
    const V1: &str = "00000002191fa0d9000a0001000ad10200040402089eb19f870c0c86d2a7c90a0100000202000\
                      400010004000412000200010002080200000000011200080001080112060002010001120601\
                      00040000000112040608";
    const V2: &str = "00000003444e7b41000a0001000ad10200040402089eb19f870c0c86d2a7c90a0100000202000\
                      400010004000412000200010002080200000000011200080001080112060002010001120601\
                      0004000000011204060805000106010201000202010003020100040101";
    let mut rig = filled(1 << 20, 1, &[]);
    let open = || BatchBuilder::transactional(ProducerId(9), 0, 0).record(1, None, None);
    let abort = Marker {
        producer: ProducerId(9),
        epoch: 0,
        commits: false,
        coordinator_epoch: 1,
        serial: Some(1),
    };
    for batch in [open().build(Codec::None), abort.batch(1), open().build(Codec::None)] {
        rig.write(batch).unwrap();
    }
    rig.log.allow_gaps_below(Offset(3));
    rig.log.faults_mut().suspects.insert(Offset(0));
    rig.log.faults_mut().partly_indexed.insert(Offset(0));
    for (level, golden) in [(FeatureLevel::V1, V1), (FeatureLevel::V2, V2)] {
        rig.log.faults_mut().needs_replay = level == FeatureLevel::V2;
        rig.log.set_level(level);
        rig.checkpoint().unwrap();
        let bytes = files(&rig.disk, ".checkpoint").remove(0);
        assert_eq!(bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), golden);
        assert_eq!(StoredCheckpoint::decode(&bytes, DIR.as_ref()).unwrap().encode(level), bytes);
    }
}
