//! Checks a log's transactions against a plain list of what was written, through failed writes,
//! restarts, truncation and compaction.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use penstock_core::batch::{Batch, BatchBuilder, Marker, Records};
use penstock_core::{Codec, Offset, ProducerId};

use super::tests::{DIR, Rig, open};
use super::*;
use crate::disk::Disk;

#[derive(Clone, Copy)]
enum Written {
    /// A record's producer, if it is transactional, and its key.
    Record(Option<i64>, u8),
    Marker(i64, bool),
}

/// A log and its model. Each batch has one record, so its index in `written` is its offset.
struct Model {
    rig: Rig,
    written: Vec<Written>,
}

impl Model {
    fn new(compact: bool) -> Self {
        let mut rig = Rig::new(500);
        let config = &mut rig.config;
        (config.compact, config.delete, config.index_interval_bytes) = (compact, !compact, 100);
        (config.delete_retention_ms, config.min_cleanable_dirty_ratio) = (100, 0.0);
        Self { rig, written: Vec::new() }
    }

    fn batch(&self, written: Written) -> Batch {
        let offset = self.written.len();
        match written {
            Written::Record(producer, key) => {
                let of = |id| BatchBuilder::transactional(ProducerId(id), 0, offset as i32);
                producer
                    .map(of)
                    .unwrap_or_default()
                    .record(0, Some(&[key]), Some(b"v"))
                    .build(Codec::None)
            }
            Written::Marker(id, commits) => {
                let serial = Some(offset as u64 + 1);
                Marker { producer: ProducerId(id), epoch: 0, commits, coordinator_epoch: 0, serial }
                    .batch(0)
            }
        }
    }

    fn write(&mut self, written: Written) {
        self.rig.write(self.batch(written)).unwrap();
        self.written.push(written);
    }

    fn fail_to_write(&mut self, written: Written) {
        let (mut batch, Rig { log, config, .. }) = (self.batch(written), &mut self.rig);
        batch.header.assign(log.end(), log.epochs().latest().max(Default::default()));
        while let Some(work) = log.prepare(Some(&batch.header), config, false, 0) {
            log.prepared(work.run().unwrap());
        }
        log.stage(batch, config, 0);
        let write = log.begin_write(config, false).unwrap();
        log.end_write(write, Err(WriteError::Write(std::io::Error::other("full")))).unwrap_err();
    }

    /// The offset of the marker that ends a record's transaction, and whether the marker commits.
    fn fate(&self, offset: usize) -> Option<(usize, bool)> {
        let Written::Record(Some(producer), _) = self.written[offset] else {
            return Some((offset, true));
        };
        self.written.iter().enumerate().skip(offset).find_map(|(at, written)| match *written {
            Written::Marker(by, commits) if by == producer => Some((at, commits)),
            _ => None,
        })
    }

    fn last_stable(&self, high_watermark: usize) -> usize {
        let is_held =
            |offset: &usize| self.fate(*offset).is_none_or(|fate| fate.0 >= high_watermark);
        (0..high_watermark).find(is_held).unwrap_or(high_watermark)
    }

    /// The keys that a `read_committed` consumer should get, by offset.
    fn committed(&self, from: usize) -> BTreeMap<usize, u8> {
        let visible =
            (from..self.last_stable(self.written.len())).filter_map(|at| match self.written[at] {
                Written::Record(_, key) if self.fate(at).is_some_and(|fate| fate.1) => {
                    Some((at, key))
                }
                _ => None,
            });
        visible.collect()
    }

    /// Reads as the Java consumer does, which uses only the current fetch's aborted transactions.
    fn consume(&mut self, from: usize, max_bytes: usize) -> BTreeMap<usize, u8> {
        let (mut offset, mut seen) = (Offset(from as i64), BTreeMap::new());
        let below = self.rig.log.last_stable(self.rig.log.end());
        while offset < below {
            let slice = self.rig.read(ReadRequest { offset, below, max_bytes, at_least_one: true });
            let mut listed = self.rig.log.aborted_in_slice(&slice, offset, below);
            let (mut bytes, mut dropping) = (slice.records.load().unwrap(), BTreeSet::new());
            while let Some(Batch { header, records }) = Batch::split_from(&mut bytes).unwrap() {
                dropping.extend(
                    listed.extract_if(.., |it| it.1 <= header.last_offset()).map(|it| it.0),
                );
                if let Some(marker) = Marker::read(&header, &records) {
                    dropping.retain(|producer| marker.commits || *producer != marker.producer);
                } else if header.producer().is_none_or(|by| !dropping.contains(&by.0)) {
                    let key = Records::new(&records).next().map(|it| it.unwrap().key.unwrap()[0]);
                    seen.extend(key.map(|key| (header.base_offset().0 as usize, key)));
                }
                offset = header.next_offset();
            }
        }
        seen
    }

    /// Reads as a share group does, whose broker finds the aborted batches.
    fn consume_shared(&mut self, from: usize, rng: &mut fastrand::Rng) -> BTreeSet<usize> {
        let (mut offset, mut seen) = (Offset(from as i64), BTreeSet::new());
        let below = self.rig.log.last_stable(self.rig.log.end());
        while offset < below {
            let mut slice =
                self.rig.read(ReadRequest { offset, below, max_bytes: 400, at_least_one: true });
            let end = below.min(offset + rng.i64(1..8));
            let limits = BatchLimits { end, max_bytes: rng.usize(..400), finds_aborted: true };
            let WholeBatches { offsets, aborted } =
                self.rig.log.keep_whole_batches(&mut slice, limits).unwrap();
            let kept =
                (offset.0..offsets.end.0).filter(|at| !aborted.iter().any(|it| it.start.0 == *at));
            seen.extend(
                kept.map(|at| at as usize)
                    .filter(|at| matches!(self.written[*at], Written::Record(..))),
            );
            offset = offsets.end;
        }
        seen
    }

    fn compact(&mut self) {
        let expiry = Expiry::at(self.rig.wall_ms);
        let (rig, limits) = (
            &mut self.rig,
            CompactionLimits { memory_bytes: 1 << 16, seed: 1, expiry, cancelled: Arc::default() },
        );
        let mut round = Some(rig.log.compaction(&rig.config, rig.log.end(), rig.wall_ms, limits));
        while let Some(step) = round {
            round = rig.log.compacted(step.run().unwrap());
            rig.checkpoint().unwrap();
        }
    }

    fn reopen(&mut self) {
        self.rig.log = open(&self.rig.disk, &self.rig.config).unwrap();
    }

    /// Each entry of every `.txnindex`: its producer, and its first and last offset.
    fn indexed(&self) -> Vec<[i64; 3]> {
        let names = self
            .rig
            .disk
            .list(DIR.as_ref())
            .unwrap()
            .into_iter()
            .filter(|it| it.ends_with(".txnindex"));
        let bytes: Vec<_> = names
            .flat_map(|name| self.rig.disk.read(&Path::new(DIR).join(name)).unwrap().unwrap())
            .collect();
        let field =
            |entry: &[u8], at: usize| i64::from_be_bytes(*entry[at..].first_chunk().unwrap());
        bytes.chunks(34).map(|entry| [2, 10, 18].map(|at| field(entry, at))).collect()
    }
}

fn invent(rng: &mut fastrand::Rng) -> Written {
    match rng.u8(..10) {
        0..3 => Written::Marker(rng.i64(0..3), rng.bool()),
        3 => Written::Record(None, rng.u8(..6)),
        _ => Written::Record(Some(rng.i64(0..3)), rng.u8(..6)),
    }
}

#[test]
fn readers_of_committed_records_get_just_those_whatever_happens_to_the_log() {
    for seed in 0..60 {
        let (rng, mut model) = (&mut fastrand::Rng::with_seed(seed), Model::new(false));
        let mut replicated = 0;
        for _ in 0..120 {
            let end = model.written.len();
            match rng.u8(..20) {
                0 => model.rig.checkpoint().unwrap(),
                1 => model.reopen(),
                2 => model.fail_to_write(invent(rng)),
                3 | 4 => {
                    replicated = rng.usize(replicated..=end);
                    model.rig.log.on_high_watermark(Offset(replicated as i64));
                }
                5 => {
                    let (new_end, rig) = (rng.usize(end.saturating_sub(12)..=end), &mut model.rig);
                    let log = std::mem::replace(&mut rig.log, Rig::new(500).log);
                    rig.log = log.truncate(Offset(new_end as i64), &rig.config, 0).unwrap();
                    model.written.truncate(new_end);
                    replicated = replicated.min(new_end);
                }
                _ => model.write(invent(rng)),
            }
            let end = model.written.len();
            let (watermark, from) = (rng.usize(replicated..=end), rng.usize(..=end));
            let found = model.rig.log.last_stable(Offset(watermark as i64));
            assert_eq!(found.0 as usize, model.last_stable(watermark), "seed {seed}");
            assert_eq!(
                model.consume(from, rng.usize(1..400)),
                model.committed(from),
                "seed {seed}"
            );
            let committed = model.committed(from).into_keys().collect();
            assert_eq!(model.consume_shared(from, rng), committed, "seed {seed}");
            for producer in 0..3 {
                let last = model
                    .written
                    .iter()
                    .rposition(|it| matches!(it, Written::Marker(by, _) if *by == producer));
                let last_marker = model.rig.log.transactions().last_marker(ProducerId(producer));
                assert_eq!(
                    last_marker.map(|last_marker| last_marker.serial as usize - 1),
                    last,
                    "seed {seed}"
                );
            }
        }
        model.rig.checkpoint().unwrap();
        let known = model.rig.log.transactions().aborted_between(Offset(0), Offset(i64::MAX));
        let known: Vec<_> = known.map(|one| [one.producer.0, one.first.0, one.last.0]).collect();
        assert_eq!(model.indexed(), known, "seed {seed}");
    }
}

#[test]
fn compaction_leaves_each_keys_last_committed_record_and_nothing_aborted_is_ever_seen() {
    for seed in 0..40 {
        let (rng, mut model) = (&mut fastrand::Rng::with_seed(seed), Model::new(true));
        for _ in 0..200 {
            match rng.u8(..20) {
                0 => model.reopen(),
                1 | 2 => {
                    model.rig.wall_ms += 60;
                    model.compact();
                }
                _ => model.write(invent(rng)),
            }
            let (seen, all) = (model.consume(0, rng.usize(1..900)), model.committed(0));
            let latest = |records: &BTreeMap<usize, u8>| {
                BTreeMap::from_iter(records.iter().map(|(at, key)| (*key, *at)))
            };
            assert!(seen.keys().all(|offset| all.contains_key(offset)), "seed {seed}");
            assert_eq!(latest(&seen), latest(&all), "seed {seed}");
        }
    }
}

#[test]
fn aborted_records_go_at_once_and_their_marker_after_the_tombstones_time() {
    let mut model = Model::new(true);
    let story = [
        Written::Record(Some(1), 0),
        Written::Marker(1, false),
        Written::Record(Some(2), 1),
        Written::Marker(2, true),
    ];
    story
        .into_iter()
        .chain((10..30).map(|key| Written::Record(None, key)))
        .for_each(|it| model.write(it));
    let mut left_after = |wall_ms| {
        model.rig.wall_ms = wall_ms;
        model.compact();
        let slice = model.rig.read(ReadRequest {
            offset: Offset(0),
            below: Offset(4),
            max_bytes: 500,
            at_least_one: true,
        });
        let mut bytes = slice.records.load().unwrap();
        let batches = std::iter::from_fn(|| Batch::split_from(&mut bytes).unwrap());
        let filled = batches.filter(|batch| batch.header.record_count() > 0);
        (Vec::from_iter(filled.map(|batch| batch.header.base_offset().0)), model.indexed())
    };
    assert_eq!(left_after(0), (vec![1, 2, 3], vec![[1, 0, 1]]));
    assert_eq!(left_after(99), (vec![1, 2, 3], vec![[1, 0, 1]]));
    assert_eq!(left_after(100), (vec![2, 3], vec![]));
    // Rebuild the transactions from the batches alone, as a follower would.
    model.rig.log.replay_batches(0, |_| {}).unwrap();
    assert_eq!(model.rig.log.transactions().open().count(), 0);
}

#[test]
fn a_missing_or_wrong_transaction_index_is_written_again() {
    let mut model = Model::new(false);
    [Written::Record(Some(7), 0), Written::Marker(7, false)]
        .into_iter()
        .for_each(|it| model.write(it));
    model.rig.checkpoint().unwrap();
    let path = segment::path(DIR.as_ref(), Offset(0), segment::TRANSACTION_INDEX);
    model.rig.disk.remove(&path).unwrap();
    model.reopen();
    assert_eq!(model.indexed(), [[7, 0, 1]]);
    model.rig.disk.write(&path, &[9; 100]).unwrap();
    model.reopen();
    assert_eq!(model.indexed(), [[7, 0, 1]]);
}
