//! Tests logs against flipped bits, lost files, failed syncs and offset gaps.

use std::ops::Range;
use std::path::{Path, PathBuf};

use penstock_core::batch::{Batch, BatchBuilder, Marker};
use penstock_core::metadata::FeatureLevel;
use penstock_core::{Codec, LeaderEpoch, Offset, ProducerId};

use super::tests::{DIR, Rig, TOPIC, open, open_at};
use super::*;
use crate::StorageError;
use crate::disk::{Disk, MemoryDisk};
use crate::producers::SequenceCheck;

/// A log of `count` batches of two records each, from one producer, with a new epoch every five.
/// After each batch whose number is in `gaps`, four offsets are left out.
fn filled(segment_bytes: u32, count: usize, gaps: &[usize]) -> Rig {
    let (mut rig, mut offset) = (Rig::new(segment_bytes), Offset(0));
    if !gaps.is_empty() {
        rig.log.allow_gaps_below(Offset(1000));
        rig.checkpoint().unwrap();
    }
    for number in 0..count {
        let value = [number as u8 + 1; 20];
        let builder = BatchBuilder::idempotent(ProducerId(1), 0, 2 * number as i32);
        let builder =
            builder.record(1 + offset.0, None, Some(&value)).record(2, None, Some(&value));
        let mut batch = builder.build(Codec::None);
        batch.header.assign(offset, LeaderEpoch(number as i32 / 5));
        offset = batch.header.next_offset() + if gaps.contains(&number) { 4 } else { 0 };
        rig.copy(batch).unwrap();
    }
    rig
}

fn span(batch: &Batch) -> Range<Offset> {
    batch.header.base_offset()..batch.header.next_offset()
}

fn path(base: Offset) -> PathBuf {
    segment::path(DIR.as_ref(), base, segment::LOG)
}

fn files(disk: &MemoryDisk, ending: &str) -> Vec<Vec<u8>> {
    let names = disk.list(DIR.as_ref()).unwrap().into_iter().filter(|name| name.ends_with(ending));
    names.map(|name| disk.on_device(&Path::new(DIR).join(name)).unwrap()).collect()
}

impl Rig {
    fn restarted(&self) -> Self {
        let disk = self.disk.fork();
        let (log, config) = (open(&disk, &self.config).unwrap(), self.config.clone());
        Self { disk, config, log, batches: self.batches.clone(), epoch: 0, wall_ms: 0 }
    }

    /// Flips bits of a batch on the device, and empties the page cache.
    fn flip(&mut self, number: usize, at: usize, mask: u8) {
        let offset = self.batches[number].header.base_offset();
        let base =
            self.log.segments.iter().rfind(|it| it.summary.base <= offset).unwrap().summary.base;
        let before = self.batches[..number].iter().filter(|it| it.header.base_offset() >= base);
        self.disk.sync_filesystem(DIR.as_ref()).unwrap();
        assert!(self.disk.flip(&path(base), before.map(Batch::size).sum::<usize>() + at, mask));
        (0..2).for_each(|_| self.disk.evict_idle());
    }

    fn scrub(&mut self) -> Vec<Range<Offset>> {
        self.wall_ms += 1;
        while let Some(mut scrub) =
            self.log.scrub_suspect().or(self.log.scrub_due(self.wall_ms - 1))
        {
            while let Scrubbed::Unfinished(rest) =
                self.log.scrubbed(scrub.run().unwrap(), self.wall_ms)
            {
                scrub = rest;
            }
        }
        self.log.damage().map(|damage| damage.offsets.clone()).collect()
    }

    /// Returns the numbers of the batches that can be read, and asserts that no read returns wrong
    /// bytes.
    fn readable(&mut self) -> Vec<usize> {
        let count = self.batches.len();
        let is_served = |number: &usize| {
            let (offset, below) = (self.batches[*number].header.base_offset(), self.log.end());
            let wanted = ReadRequest { offset, below, max_bytes: 1 << 20, at_least_one: true };
            let Some(slice) = self.try_read(wanted) else { return false };
            let all: Vec<u8> = self.batches[*number..].iter().flat_map(Batch::to_vec).collect();
            let bytes = slice.records.load().unwrap();
            assert!(!bytes.is_empty() && all.starts_with(&bytes), "batch {number} is served wrong");
            true
        };
        (0..count).filter(is_served).collect()
    }

    fn repair_from(&mut self, other: &Self) -> std::result::Result<(), Mismatch> {
        let mut reached = Offset(0);
        while let Some((mut repair, _)) = self.log.repair(reached) {
            reached = repair.offsets().end;
            while let Some(wanted) = repair.wanted() {
                match other.log.excerpt(wanted).unwrap().run().unwrap() {
                    Ok(excerpt) => {
                        let patch = self.log.patch(&mut repair, excerpt, 0)?;
                        patch.into_iter().for_each(|patch| patch.run().unwrap());
                    }
                    Err(until) => repair.skip_to(until),
                }
            }
            self.log.scrub_again(repair.segment());
        }
        self.scrub();
        if self.log.needs_rebuild() {
            let log = std::mem::replace(&mut self.log, Rig::new(1).log);
            self.log = log.rebuild(200, 0).unwrap();
        }
        Ok(())
    }
}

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
