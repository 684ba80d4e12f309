//! Checks a log against a plain list of batches, through rolls, failures, truncation and power
//! loss.

use std::path::Path;
use std::sync::Arc;

use penstock_config::TopicConfig;
use penstock_core::batch::{Batch, BatchBuilder};
use penstock_core::{Codec, LeaderEpoch, Offset, ProducerId, TopicId, Uuid};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::disk::{Disk, MemoryDisk};
use crate::producers::SequenceCheck;
use crate::{StorageError, partition_dir};

pub(super) const DIR: &str = "data/events-0";
pub(super) const TOPIC: TopicId = TopicId(Uuid([7; 16]));

pub(super) struct Rig {
    pub disk: MemoryDisk,
    pub config: TopicConfig,
    pub log: Log,
    /// What the log should hold.
    pub batches: Vec<Batch>,
    pub epoch: i32,
    pub wall_ms: i64,
}

pub(super) fn open(disk: &MemoryDisk, config: &TopicConfig) -> Result<Log> {
    open_at(disk, config, FeatureLevel::NEWEST)
}

pub(super) fn open_at(disk: &MemoryDisk, config: &TopicConfig, level: FeatureLevel) -> Result<Log> {
    let context = OpenContext { level, ..OpenContext::default() };
    Log::open(Arc::new(disk.clone()), DIR.as_ref(), TOPIC, config, context)
}

fn batch(rng: &mut fastrand::Rng, sequence: i32) -> Batch {
    let mut builder = BatchBuilder::idempotent(ProducerId(1), 0, sequence);
    for _ in 0..rng.usize(1..4) {
        let size = if rng.u8(..8) == 0 { rng.usize(..1500) } else { rng.usize(..60) };
        builder = builder.record(rng.i64(0..1000), None, Some(&vec![rng.u8(1..); size]));
    }
    builder.build(if rng.u8(..4) == 0 { Codec::Snappy } else { Codec::None })
}

impl Rig {
    pub fn new(segment_bytes: u32) -> Self {
        let config = TopicConfig { segment_bytes, index_interval_bytes: 200, ..Default::default() };
        let disk = MemoryDisk::default();
        disk.create_dir("data".as_ref()).unwrap();
        disk.sync_filesystem("data".as_ref()).unwrap();
        let log = open(&disk, &config).unwrap();
        Self { disk, config, log, batches: Vec::new(), epoch: 0, wall_ms: 0 }
    }

    pub fn write(&mut self, mut batch: Batch) -> Result<()> {
        batch.header.assign(self.log.end(), LeaderEpoch(self.epoch));
        self.copy(batch)
    }

    /// Appends a batch that has its offset and its epoch.
    pub fn copy(&mut self, batch: Batch) -> Result<()> {
        let (log, config) = (&mut self.log, &self.config);
        while let Some(work) = log.prepare(Some(&batch.header), config, false, self.wall_ms) {
            log.prepared(work.run()?);
        }
        assert!(log.has_room(&batch.header, config, self.wall_ms));
        log.stage(batch.clone(), config, self.wall_ms);
        let write = log.begin_write(config, false).unwrap();
        let outcome = write.run();
        log.end_write(write, outcome)?;
        self.batches.push(batch);
        Ok(())
    }

    /// Appends random batches. One producer writes them all, so a batch's sequence is its offset.
    pub fn append(&mut self, rng: &mut fastrand::Rng, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| {
            self.epoch += i32::from(rng.u8(..10) == 0);
            self.write(batch(rng, self.log.end().0 as i32))
        })
    }

    pub fn checkpoint(&mut self) -> Result<()> {
        self.log.checkpointed(self.log.checkpoint(Offset(0)).run()?);
        Ok(())
    }

    /// Opens the log again, and requires a prefix of the batches that reaches `durable`.
    fn reopen(&mut self, durable: Offset) {
        if partition_dir::topic_id(&self.disk, DIR.as_ref()).unwrap().is_none() {
            partition_dir::set_aside(&self.disk, DIR.as_ref(), Uuid([self.epoch as u8; 16]))
                .unwrap();
            self.epoch += 1;
        }
        self.log = open(&self.disk, &self.config).unwrap();
        assert!(self.log.end() >= durable, "{} was synced, not {}", durable, self.log.end());
        self.batches.retain(|batch| batch.header.base_offset() < self.log.end());
        self.check();
    }

    pub fn read(&mut self, wanted: ReadRequest) -> Slice {
        self.try_read(wanted).expect("the log is intact")
    }

    pub fn try_read(&mut self, wanted: ReadRequest) -> Option<Slice> {
        let mut slice = self.log.read_blocking(wanted, 200, self.wall_ms).ok()??;
        if let Some(read_ahead) = self.log.record_read(0, &mut slice, true, self.wall_ms) {
            self.log.apply_cache_fill(read_ahead.run(), self.wall_ms);
        }
        Some(slice)
    }

    pub fn check(&mut self) {
        let end = self.batches.last().map_or(Offset(0), |last| last.header.next_offset());
        assert_eq!(self.log.end(), end);
        for batch in self.batches.clone() {
            let (offset, epoch) = (batch.header.last_offset(), batch.header.leader_epoch());
            let slice =
                self.read(ReadRequest { offset, below: end, max_bytes: 1, at_least_one: true });
            assert_eq!(slice.records.load().unwrap(), batch.to_vec());
            assert_eq!(self.log.epochs().at(offset), epoch);
        }
        let next = batch(&mut fastrand::Rng::with_seed(0), end.0 as i32).header;
        let check = self.log.producers().check(&next.sequenced().unwrap(), 0);
        assert!(
            !matches!(
                check,
                SequenceCheck::Duplicate(_)
                    | SequenceCheck::ExpiredProducer
                    | SequenceCheck::UnknownProducer
            ),
            "{check:?}"
        );
        let newest = self.batches.iter().map(|batch| batch.header.max_timestamp()).max();
        assert_eq!(self.log.max_timestamp(), newest.unwrap_or(-1));
    }

    fn find_time(&mut self, timestamp: i64) -> Option<TimestampAndOffset> {
        let mut from = Offset(0);
        loop {
            match self.log.find_time(timestamp, from, 200)?.run().unwrap().0 {
                LookupResult::Found(found) => return Some(found),
                LookupResult::TryFrom(offset) => from = offset,
                LookupResult::Damaged => panic!("the log is intact"),
            }
        }
    }

    fn file(&self, base: i64, extension: &str) -> File {
        let path = segment::path(DIR.as_ref(), Offset(base), extension);
        self.disk.open(&path, Access::Write).unwrap()
    }
}

fn first_at_or_after(batches: &[Batch], start: Offset, timestamp: i64) -> Option<(i64, i64)> {
    let records = batches.iter().flat_map(|Batch { header, records }| {
        let (codec, mut scratch) = (header.codec().unwrap(), Vec::new());
        let plain =
            penstock_core::batch::decompress(codec, records, 1 << 20, &mut scratch).unwrap();
        let stamps = penstock_core::batch::Records::new(plain).map(|r| r.unwrap().timestamp_delta);
        let stamps: Vec<_> = stamps.map(|delta| header.timestamp_at(delta)).collect();
        (header.base_offset().0..).zip(stamps)
    });
    records.into_iter().find(|record| record.0 >= start.0 && record.1 >= timestamp)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_read_returns_what_a_walk_over_the_batches_would(seed: u64, cold: bool, reopened: bool) {
        let (rng, mut rig) = (&mut fastrand::Rng::with_seed(seed), Rig::new(20_000));
        rig.append(rng, 120).unwrap();
        if reopened {
            rig.checkpoint().unwrap();
            rig.reopen(rig.log.end());
        }
        rig.disk.set_cold(cold);
        for _ in 0..50 {
            let first = rng.usize(..rig.batches.len());
            let allowed = rig.batches[first..rng.usize(first + 1..=rig.batches.len())].to_vec();
            let head = allowed[0].header;
            let wanted = ReadRequest {
                offset: Offset(rng.i64(head.base_offset().0..head.next_offset().0)),
                below: allowed.last().unwrap().header.next_offset(),
                max_bytes: rng.usize(..6000),
                at_least_one: rng.bool(),
            };
            let slice = rig.read(wanted);
            let read = slice.records.load().unwrap();
            let all: Vec<u8> = allowed.iter().flat_map(Batch::to_vec).collect();
            prop_assert!(all.starts_with(&read));
            prop_assert_eq!(slice.has_more, read.len() < all.len());
            prop_assert!(read.len() <= wanted.max_bytes.max(head.size()));
            let fits = wanted.at_least_one || head.size() <= wanted.max_bytes;
            prop_assert_eq!(read.len() >= head.size(), fits);
        }
    }

    #[test]
    fn a_time_finds_what_a_walk_over_the_records_would(seed: u64) {
        let (rng, mut rig) = (&mut fastrand::Rng::with_seed(seed), Rig::new(5000));
        rig.append(rng, 60).unwrap();
        rig.log = rig.log.truncate(Offset(rng.i64(..100).max(40)), &rig.config, 0).unwrap();
        rig.batches.retain(|batch| batch.header.base_offset() < rig.log.end());
        rig.log.advance_start(Offset(rng.i64(0..40)));
        for timestamp in (0..20).map(|_| rng.i64(900..1010)).chain([0]) {
            let found = rig.find_time(timestamp).map(|found| (found.offset.0, found.timestamp));
            prop_assert_eq!(found, first_at_or_after(&rig.batches, rig.log.start(), timestamp));
        }
    }

    #[test]
    fn no_failure_or_power_loss_loses_a_synced_batch_or_mixes_histories(seed: u64, flush: bool) {
        let (rng, mut rig) = (&mut fastrand::Rng::with_seed(seed), Rig::new(5000));
        rig.config.flush_messages = if flush { 1 } else { i64::MAX };
        for _ in 0..25 {
            rig.disk.fail_after((rng.u8(..3) == 0).then(|| rng.u64(..20)));
            let mut durable = rig.log.synced_end();
            let mut must_restart = rng.u8(..5) == 0;
            let mut outcome = Ok(());
            match rng.u8(..6) {
                0 => outcome = rig.checkpoint(),
                1 => rig.log.release(true),
                2 => {
                    let offset = Offset(rng.i64(0..=rig.log.end().0));
                    let kept = |batch: &&Batch| batch.header.last_offset() < offset;
                    let end = rig.batches.iter().rfind(kept).map(|last| last.header.next_offset());
                    durable = durable.min(end.unwrap_or_default());
                    // The batches that replace truncated ones come from a later leader.
                    rig.epoch += 1;
                    let placeholder = Rig::new(1).log;
                    let log = std::mem::replace(&mut rig.log, placeholder);
                    match log.truncate(offset, &rig.config, 0) {
                        Ok(log) => {
                            rig.log = log;
                            rig.batches.retain(|batch| kept(&batch));
                        }
                        Err(_) => must_restart = true,
                    }
                }
                _ => {
                    outcome = rig.append(rng, 8);
                    durable = if flush { rig.log.end() } else { rig.log.synced_end() };
                }
            }
            rig.disk.fail_after(None);
            if let Err(StorageError::Sync { .. }) = outcome {
                // The batch whose sync failed may still be recovered whole, so the case ends here.
                rig.disk.lose_power(rng);
                if durable > Offset(0) {
                    prop_assert!(open(&rig.disk, &rig.config).unwrap().end() >= durable);
                }
                break;
            }
            if must_restart {
                rig.disk.lose_power(rng);
                rig.epoch += 1;
                rig.reopen(durable);
            }
            rig.check();
        }
    }
}

#[test]
fn a_log_truncated_or_torn_at_any_byte_keeps_exactly_the_batches_before_it() {
    let (rng, mut rig) = (&mut fastrand::Rng::with_seed(3), Rig::new(1 << 20));
    rig.append(rng, 4).unwrap();
    rig.checkpoint().unwrap();
    rig.append(rng, 8).unwrap();
    let (disk, batches) = (rig.disk.clone(), rig.batches.clone());
    let ends: Vec<u64> =
        (1..=12).map(|n| batches[..n].iter().map(|batch| batch.size() as u64).sum()).collect();
    for (at, torn) in (ends[3]..ends[11]).flat_map(|at| [(at, false), (at, true)]) {
        (rig.disk, rig.batches) = (disk.fork(), batches.clone());
        let file = rig.file(0, segment::LOG);
        file.set_size(at).unwrap();
        if torn {
            file.write_at(&vec![0xa5; (ends[11] - at) as usize], at).unwrap();
        }
        rig.reopen(Offset(0));
        let whole = ends.iter().filter(|end| **end <= at).count();
        assert_eq!((rig.batches.len(), file.size().unwrap()), (whole, ends[whole - 1]));
        rig.append(rng, 1).unwrap();
        rig.check();
    }
}

#[test]
fn nothing_below_the_recovery_point_is_truncated_even_if_the_checkpoint_is_lost() {
    let (rng, mut rig) = (&mut fastrand::Rng::with_seed(4), Rig::new(1 << 20));
    rig.append(rng, 10).unwrap();
    rig.checkpoint().unwrap();
    let file = rig.file(0, segment::LOG);
    let size = file.size().unwrap() - 1;
    file.set_size(size).unwrap();
    assert_eq!(open(&rig.disk.fork(), &rig.config).unwrap().end(), rig.log.end());
    rig.disk.write(&Path::new(DIR).join(CHECKPOINT_FILE), b"not a checkpoint").unwrap();
    assert!(matches!(open(&rig.disk, &rig.config), Err(StorageError::Damaged { .. })));
    assert_eq!(file.size().unwrap(), size);
}

#[test]
fn a_checkpoint_from_a_later_release_is_refused() {
    let rig = Rig::new(1 << 20);
    let contents = crate::envelope::encode(99, &"more than this release knows");
    rig.disk.write(&Path::new(DIR).join(CHECKPOINT_FILE), &contents).unwrap();
    assert!(matches!(open(&rig.disk, &rig.config), Err(StorageError::FromTheFuture { .. })));
}

#[test]
fn a_wrong_index_is_rebuilt_as_it_was() {
    let (rng, mut rig) = (&mut fastrand::Rng::with_seed(5), Rig::new(5000));
    rig.append(rng, 60).unwrap();
    rig.checkpoint().unwrap();
    let path = segment::path(DIR.as_ref(), Offset(0), segment::OFFSET_INDEX);
    let good = rig.disk.read(&path).unwrap();
    rig.file(0, segment::OFFSET_INDEX).write_at(&[1], 7).unwrap();
    assert_ne!(rig.disk.read(&path).unwrap(), good);
    rig.reopen(rig.log.end());
    assert_eq!(rig.disk.read(&path).unwrap(), good);
}

#[test]
fn all_five_batches_of_a_producer_outlive_a_restart_from_the_checkpoint() {
    let (rng, mut rig) = (&mut fastrand::Rng::with_seed(6), Rig::new(1 << 20));
    rig.append(rng, 9).unwrap();
    rig.checkpoint().unwrap();
    rig.reopen(rig.log.end());
    for Batch { header, .. } in &rig.batches[4..] {
        let check = rig.log.producers().check(&header.sequenced().unwrap(), 0);
        assert!(
            matches!(check, SequenceCheck::Duplicate(k) if k.base_offset == header.base_offset())
        );
    }
}

#[test]
fn a_range_taken_before_a_truncation_is_never_overwritten() {
    for offset in [0, 1] {
        let mut rig = Rig::new(1 << 20);
        let large = |byte| BatchBuilder::default().record(0, None, Some(&[byte; 5000]));
        (0..2).for_each(|_| rig.write(large(1).build(Codec::None)).unwrap());
        let (offset, below) = (Offset(offset), Offset(2));
        let pending = rig.read(ReadRequest { offset, below, max_bytes: 1, at_least_one: true });
        rig.log = rig.log.truncate(offset, &rig.config, 0).unwrap();
        (0..2).for_each(|_| rig.write(large(2).build(Codec::None)).unwrap());
        assert!(pending.records.load().is_err());
    }
}

#[test]
fn a_segment_rolls_by_the_records_time_or_the_brokers() {
    let dated =
        |timestamp| BatchBuilder::default().record(timestamp, None, None).build(Codec::None);
    let mut rig = Rig::new(1 << 20);
    rig.config.segment_ms = 1000;
    let mut segments_after = |timestamp, wall_ms| {
        rig.wall_ms = wall_ms;
        rig.write(dated(timestamp)).unwrap();
        rig.log.segments.len()
    };
    assert_eq!([(5, 0), (1005, 0), (1006, 0)].map(|(t, now)| segments_after(t, now)), [1, 1, 2]);
    assert_eq!(
        [(i64::MAX, 0), (7, 1000), (7, 1001)].map(|(t, now)| segments_after(t, now)),
        [3, 3, 4]
    );
}

#[test]
fn an_idle_log_holds_no_file_and_no_index() {
    let (rng, mut rig) = (&mut fastrand::Rng::with_seed(7), Rig::new(5000));
    rig.append(rng, 200).unwrap();
    assert!(rig.log.open_files() <= OPEN_CLOSED_SEGMENTS + 1);
    rig.checkpoint().unwrap();
    rig.log.release(false);
    rig.log.release(false);
    assert_eq!((rig.log.held_segments(), rig.log.recent.capacity()), (0, 0));
    rig.check();
}

#[test]
fn retention_goes_by_size_or_age_and_never_past_the_high_watermark() {
    let mut rig = Rig::new(1000);
    for timestamp in [10, 20, i64::MAX, 40] {
        rig.wall_ms += 100;
        let builder = BatchBuilder::default().record(timestamp, None, Some(&[0; 700]));
        rig.write(builder.build(Codec::None)).unwrap();
    }
    let size = rig.log.size() / 4;
    let expired = |retention_bytes, retention_ms, high_watermark, wall_ms| {
        let config = TopicConfig { retention_bytes, retention_ms, ..rig.config.clone() };
        rig.log.expired_below(config.retention(), Offset(high_watermark), wall_ms).0
    };
    assert_eq!(expired(None, None, 4, i64::MAX), 0);
    assert_eq!([2 * size, 2 * size + 1].map(|bytes| expired(Some(bytes), None, 4, 0)), [2, 1]);
    assert_eq!(expired(Some(0), None, 3, 0), 3);
    // The third segment is dated far ahead, and ages from when the fourth was created.
    let by_age = [1010, 1011, 1400, 1401].map(|now| expired(None, Some(1000), 4, now));
    assert_eq!(by_age, [0, 1, 2, 4]);
}

#[test]
fn a_record_in_a_segment_that_stood_empty_for_long_gets_its_whole_retention() {
    let mut rig = Rig::new(1000);
    (rig.config.segment_ms, rig.config.retention_ms, rig.wall_ms) = (1000, Some(1000), 50_000);
    rig.write(BatchBuilder::default().record(50_000, None, None).build(Codec::None)).unwrap();
    let expired = |now| rig.log.expired_below(rig.config.retention(), Offset(1), now).0;
    assert_eq!([50_001, 51_000, 51_001].map(expired), [0, 0, 1]);
}

#[test]
fn an_active_segment_that_is_undated_or_dated_ahead_is_closed_and_then_ages() {
    for timestamp in [-1, i64::MAX] {
        let mut rig = Rig::new(1000);
        (rig.config.segment_ms, rig.config.retention_ms) = (1000, Some(500));
        let builder = BatchBuilder::default().record(timestamp, None, None);
        rig.write(builder.build(Codec::None)).unwrap();
        assert_eq!(
            [1000, 1001].map(|now| rig.log.roll_if_undated(&rig.config, now)),
            [false, true]
        );
        let roll = rig.log.prepare(None, &rig.config, false, 1001).unwrap();
        rig.log.prepared(roll.run().unwrap());
        let expired = |now| rig.log.expired_below(rig.config.retention(), Offset(1), now).0;
        assert_eq!([1501, 1502].map(expired), [0, 1]);
    }
}

#[test]
fn a_crash_at_any_step_of_dropping_or_restarting_leaves_the_old_log_or_the_new() {
    for (steps, restarts) in (0..60).flat_map(|steps| [(steps, false), (steps, true)]) {
        let (rng, mut rig) = (&mut fastrand::Rng::with_seed(steps), Rig::new(2000));
        rig.append(rng, 30).unwrap();
        rig.checkpoint().unwrap();
        let (end, start) = (rig.log.end(), rig.batches[20].header.base_offset());
        let new = if restarts { (end + 5, end + 5) } else { (start, end) };
        rig.disk.fail_after(Some(steps));
        let is_done = if restarts {
            rig.log.restart_at(end + 5, LeaderEpoch::NONE, 0).is_ok()
        } else {
            assert!(rig.log.advance_start(start) && rig.log.drop_hidden_segments());
            rig.checkpoint().is_ok()
        };
        rig.disk.lose_power(rng);
        let log = open(&rig.disk, &rig.config).unwrap();
        let found = (log.start(), log.end());
        assert!(found == new || (!is_done && found == (Offset(0), end)), "{found:?}");
        let is_log = |name: &&String| name.ends_with(".log");
        let files = rig.disk.list(DIR.as_ref()).unwrap();
        assert_eq!(files.iter().filter(is_log).count(), log.segments.len());
    }
}

#[test]
fn a_full_segment_has_no_room_even_when_nothing_is_staged() {
    let mut rig = Rig::new(1000);
    let large = BatchBuilder::default().record(0, None, Some(&[0; 700])).build(Codec::None);
    rig.write(large.clone()).unwrap();
    assert!(!rig.log.has_room(&large.header, &rig.config, 0));
}

#[test]
fn a_power_cut_after_a_truncation_leaves_no_epoch_at_a_former_epochs_offset() {
    let write = |rig: &mut Rig, epoch, count| {
        rig.epoch = epoch;
        let batch = || BatchBuilder::default().record(0, None, Some(b"x")).build(Codec::None);
        (0..count).for_each(|_| rig.write(batch()).unwrap());
    };
    for seed in 0..300 {
        let mut rig = Rig::new(1 << 20);
        write(&mut rig, 0, 4);
        write(&mut rig, 2, 1);
        rig.disk.sync_filesystem("data".as_ref()).unwrap();
        rig.log = rig.log.truncate(Offset(2), &rig.config, 0).unwrap();
        write(&mut rig, 4, 4);
        let segment = crate::segment::path(DIR.as_ref(), Offset(2), crate::segment::LOG);
        rig.disk.open(&segment, crate::disk::Access::Write).unwrap().sync().unwrap();
        rig.disk.lose_power(&mut fastrand::Rng::with_seed(seed));
        let log = open(&rig.disk, &rig.config).unwrap();
        assert!(!log.has_faults() && log.end() == Offset(6), "seed {seed}");
    }
}
