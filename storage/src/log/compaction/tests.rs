//! Checks compaction against a model map, through failures and power losses.

use std::collections::BTreeMap;

use penstock_core::batch::{Batch, BatchBuilder, Records, decompress};
use penstock_core::{Codec, ProducerId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::disk::Disk;
use crate::log::ReadRequest;
use crate::log::tests::{DIR, Rig, open};

const CODECS: [Codec; 5] = [Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];

/// Each record's key, value and timestamp, by offset.
type Contents = BTreeMap<i64, (u8, Option<u8>, i64)>;

fn rig() -> Rig {
    let mut rig = Rig::new(600);
    let config = &mut rig.config;
    (config.compact, config.delete, config.flush_messages) = (true, false, 1);
    (config.delete_retention_ms, config.min_cleanable_dirty_ratio) = (100, 0.0);
    rig
}

fn put(rig: &mut Rig, records: &[(u8, Option<u8>)], codec: Codec, written: &mut Contents) {
    let mut builder = BatchBuilder::default();
    for (offset, &(key, value)) in (rig.log.end().0..).zip(records) {
        builder =
            builder.record(offset * 3, Some(&[key]), value.as_ref().map(std::slice::from_ref));
        written.insert(offset, (key, value, offset * 3));
    }
    rig.write(builder.build(codec)).unwrap();
}

/// Reads as a consumer does, a batch at a time.
fn batches(rig: &mut Rig) -> Vec<Batch> {
    let (mut offset, below, mut all) = (Offset(0), rig.log.end(), Vec::new());
    while offset < below {
        let slice = rig.read(ReadRequest { offset, below, max_bytes: 1, at_least_one: true });
        let batch = Batch::split_from(&mut slice.records.load().unwrap()).unwrap().unwrap();
        assert!(batch.header.next_offset() > offset);
        offset = batch.header.next_offset();
        all.push(batch);
    }
    all
}

fn contents(rig: &mut Rig) -> Contents {
    let mut contents = Contents::new();
    for Batch { header, records } in batches(rig) {
        let mut scratch = Vec::new();
        let plain = decompress(header.codec().unwrap(), &records, 1 << 20, &mut scratch).unwrap();
        for record in Records::new(plain).map(|record| record.unwrap()) {
            let offset = header.base_offset().0 + i64::from(record.offset_delta);
            let time = header.timestamp_at(record.timestamp_delta);
            contents.insert(offset, (record.key.unwrap()[0], record.value.map(|v| v[0]), time));
        }
    }
    contents
}

fn latest(contents: &Contents) -> BTreeMap<u8, u8> {
    let all: BTreeMap<_, _> = contents.values().map(|(key, value, _)| (*key, *value)).collect();
    all.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

/// Runs a round if one is due, and returns whether one was.
fn compact(rig: &mut Rig, memory_bytes: usize) -> crate::Result<bool> {
    let end = rig.log.end();
    if rig
        .log
        .compaction_need(&rig.config, end, rig.wall_ms, (Expiry::at(rig.wall_ms), Offset(0)))
        .is_none()
    {
        return Ok(false);
    }
    let limits = CompactionLimits {
        memory_bytes,
        seed: 1,
        expiry: Expiry::at(rig.wall_ms),
        cancelled: Arc::default(),
    };
    let mut round = Some(rig.log.compaction(&rig.config, end, rig.wall_ms, limits));
    while let Some(step) = round {
        round = rig.log.compacted(step.run()?);
        rig.log.release(true);
        contents(rig);
        rig.checkpoint()?;
    }
    Ok(true)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..Default::default() })]

    #[test]
    fn a_compacted_log_reads_as_the_same_map_whatever_fails(seed: u64, is_memory_scarce: bool) {
        let (rng, mut rig, mut written) = (&mut fastrand::Rng::with_seed(seed), rig(), Contents::new());
        let memory_bytes = if is_memory_scarce { 0 } else { 1 << 20 };
        for _ in 0..8 {
            for _ in 0..rng.usize(..12) {
                let record = |_| (rng.u8(..40), (rng.u8(..5) > 0).then(|| rng.u8(..)));
                let records: Vec<_> = (0..6).map(record).collect();
                put(&mut rig, &records[rng.usize(..6)..], CODECS[rng.usize(..5)], &mut written);
            }
            rig.wall_ms += rng.i64(..80).rem_euclid(80);
            rig.disk.fail_after(rng.bool().then(|| rng.u64(..60)));
            let has_failed = compact(&mut rig, memory_bytes).is_err();
            rig.disk.fail_after(None);
            if !written.is_empty() && (has_failed || rng.u8(..4) == 0) {
                rig.disk.lose_power(rng);
                rig.log = open(&rig.disk, &rig.config).unwrap();
            }
            let found = contents(&mut rig);
            prop_assert!(found.iter().all(|(offset, record)| written.get(offset) == Some(record)));
            prop_assert_eq!(latest(&found), latest(&written));
        }
        for _ in 0..2 {
            rig.wall_ms += 100;
            while compact(&mut rig, memory_bytes).unwrap() {}
        }
        // Below the active segment, only each key's last value is left.
        let active = rig.log.active().summary.base.0;
        let closed: Contents = written.range(..active).map(|(at, record)| (*at, *record)).collect();
        let found: Vec<_> = contents(&mut rig).range(..active).map(|(_, r)| (r.0, r.1)).collect();
        prop_assert_eq!(found.len(), latest(&closed).len());
        prop_assert!(found.iter().all(|(key, value)| latest(&closed).get(key) == value.as_ref()));
        let files = rig.disk.list(DIR.as_ref()).unwrap();
        let is_segments = |name: &&String| segment::parse_name(name).is_some();
        prop_assert_eq!(files.iter().filter(is_segments).count(), 3 * rig.log.segments.len());
    }
}

/// Writes until the segments so far are closed.
fn close_segment(rig: &mut Rig) {
    let before = rig.log.segments.len();
    while rig.log.segments.len() == before {
        put(rig, &[(200, Some(0))], Codec::None, &mut Contents::new());
    }
}

#[test]
fn a_tombstone_stays_for_delete_retention_ms_after_it_is_first_compacted() {
    let mut rig = rig();
    put(&mut rig, &[(1, Some(7)), (1, None)], Codec::Lz4, &mut Contents::new());
    close_segment(&mut rig);
    let mut keyed_one_at = |wall_ms| {
        rig.wall_ms = wall_ms;
        compact(&mut rig, 1 << 20).unwrap();
        contents(&mut rig).into_iter().filter(|(_, record)| record.0 == 1).collect::<Vec<_>>()
    };
    assert_eq!(keyed_one_at(5000), [(1, (1, None, 3))]);
    assert_eq!(keyed_one_at(5099), [(1, (1, None, 3))]);
    assert_eq!(keyed_one_at(5100), []);
}

#[test]
fn a_producers_last_batch_keeps_its_header_when_its_records_go() {
    let mut rig = rig();
    for sequence in 0..2 {
        let builder = BatchBuilder::idempotent(ProducerId(9), 0, sequence);
        rig.write(builder.record(0, Some(&[200]), Some(&[1])).build(Codec::Gzip)).unwrap();
    }
    close_segment(&mut rig);
    compact(&mut rig, 1 << 20).unwrap();
    let first = batches(&mut rig)[0].header;
    assert_eq!((first.base_offset(), first.record_count()), (Offset(1), 0));
    assert_eq!(first.sequenced().map(|batch| batch.last), Some(1));
}

#[test]
fn a_copy_of_a_compacted_log_knows_where_each_leader_epoch_starts() {
    let (mut leader, mut copy) = (rig(), rig());
    for epoch in [0, 0, 1, 1, 3, 3, 3, 3, 3, 3, 3, 3, 4, 4] {
        leader.epoch = epoch;
        put(&mut leader, &[(200, Some(1))], Codec::None, &mut Contents::new());
    }
    close_segment(&mut leader);
    compact(&mut leader, 1 << 20).unwrap();
    assert!(contents(&mut leader).keys().all(|offset| *offset >= 14));
    let kept = batches(&mut leader);
    assert!(kept.iter().all(|batch| ![3, 5, 13].contains(&batch.header.base_offset().0)));
    kept.into_iter().for_each(|batch| copy.copy(batch).unwrap());
    let end_of = |epoch| copy.log.epochs().end_of(LeaderEpoch(epoch), copy.log.end()).1.0;
    assert_eq!([0, 1, 2, 3].map(end_of), [2, 4, 4, 12]);
}

#[test]
fn the_lag_settings_hold_compaction_back_and_force_it() {
    let mut rig = rig();
    rig.wall_ms = 1000;
    close_segment(&mut rig);
    let (end, mut config) = (rig.log.end(), rig.config.clone());
    config.min_compaction_lag_ms = 5000;
    assert_eq!(rig.log.compaction_need(&config, end, 4000, (Expiry::at(4000), Offset(0))), None);
    assert_eq!(
        rig.log.compaction_need(&config, Offset(1), 9000, (Expiry::at(9000), Offset(0))),
        None,
        "it is not committed"
    );
    assert_eq!(
        rig.log.compaction_need(&config, end, 9000, (Expiry::at(9000), Offset(0))),
        Some(1.0)
    );
    assert!(!rig.log.needs_prepare());
    (config.min_cleanable_dirty_ratio, config.max_compaction_lag_ms) = (2.0, 8000);
    assert_eq!(rig.log.compaction_need(&config, end, 7000, (Expiry::at(7000), Offset(0))), None);
    assert_eq!(
        rig.log.compaction_need(&config, end, 9001, (Expiry::at(9001), Offset(0))),
        Some(1.0)
    );
    assert!(rig.log.needs_prepare(), "the active segment is overdue too");
}
