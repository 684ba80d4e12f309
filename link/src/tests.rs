use std::ops::Range;

use penstock_core::batch::{Batch, BatchBuilder};
use penstock_core::link_messages::SourceRead;
use penstock_core::metadata::{CopyPhase, PartitionLink};
use penstock_core::{Codec, LeaderEpoch, Offset, ProducerId};

use crate::{Answer, Copier, Fetched, ProducerIds, Verdict};

fn batch(offsets: Range<i64>, value: &str) -> Batch {
    let add = |builder: BatchBuilder, _| builder.record(0, None, Some(value.as_bytes()));
    let mut batch = offsets.clone().fold(BatchBuilder::default(), add).build(Codec::None);
    batch.header.assign(Offset(offsets.start), LeaderEpoch(3));
    batch
}

fn read(log: Range<i64>, batches: &[Batch]) -> SourceRead {
    let records = batches.iter().flat_map(Batch::to_vec).collect();
    let (log_start, end) = (Offset(log.start), Offset(log.end));
    SourceRead { log_start, high_watermark: end, last_stable: end, records, aborted: Vec::new() }
}

fn answer(read: SourceRead) -> crate::Result<Answer> {
    Answer::new(Fetched::Records(read), ProducerIds::new("source", "own"))
}

fn begun() -> PartitionLink {
    PartitionLink { phase: CopyPhase::Begun, ..PartitionLink::default() }
}

fn feed(copier: &mut Copier, log: Range<i64>, batches: &[Batch]) -> Verdict {
    copier.answered(answer(read(log, batches)).unwrap(), &begun(), None, 0)
}

/// A new leader's copier, for a log that ends with offsets 5 to 9.
fn resumed() -> Copier {
    Copier::new(Offset(10), Some(batch(5..10, "copied").header), 0)
}

fn queued(copier: &Copier) -> Vec<Range<i64>> {
    copier.queue.iter().map(|it| it.header.base_offset().0..it.header.next_offset().0).collect()
}

#[track_caller]
fn assert_stops(verdict: Verdict, is_skippable: bool, words: &str) {
    let Verdict::Stop(stop) = verdict else { panic!("{verdict:?}") };
    assert!(stop.is_skippable == is_skippable && stop.cause.contains(words), "{stop:?}");
}

#[test]
fn a_new_leader_goes_on_only_if_the_source_still_has_its_last_batch() {
    let mut copier = resumed();
    assert_eq!(copier.position().offset, Offset(9));
    let both = [batch(5..10, "copied"), batch(10..12, "new")];
    assert_eq!(feed(&mut copier, 0..12, &both), Verdict::GoOn);
    assert_eq!((copier.queue.len(), copier.position().offset), (1, Offset(12)));
    assert_eq!(copier.position().last_epoch, LeaderEpoch(3));
    for other in [batch(5..10, "other"), batch(8..11, "copied")] {
        assert_stops(feed(&mut resumed(), 0..12, &[other]), false, "truncated");
    }
}

#[test]
fn a_copy_begins_at_the_first_batch_that_the_source_has() {
    let (mut copier, link) = (Copier::new(Offset(0), None, 0), PartitionLink::default());
    let outside = Answer::new(Fetched::OutOfRange(Offset(7)), ProducerIds::new("a", "b")).unwrap();
    assert_eq!(copier.answered(outside, &link, None, 0), Verdict::GoOn);
    assert_eq!(copier.position().offset, Offset(7));
    let first = answer(read(7..10, &[batch(5..10, "v")])).unwrap();
    assert_eq!(copier.answered(first, &link, None, 0), Verdict::Begin(Offset(5)));
}

#[test]
fn deleted_records_stop_a_copy_only_if_it_lacks_them() {
    for (start, is_lost) in [(10, false), (11, true)] {
        let (mut copier, ids) = (resumed(), ProducerIds::new("a", "b"));
        let outside = Answer::new(Fetched::OutOfRange(Offset(start)), ids).unwrap();
        assert_eq!(copier.answered(outside, &begun(), None, 0), Verdict::GoOn);
        match feed(&mut copier, start..13, &[batch(start..13, "v")]) {
            verdict if is_lost => assert_stops(verdict, true, "offsets 10 to 10"),
            verdict => assert_eq!((verdict, copier.queue.len()), (Verdict::GoOn, 1)),
        }
    }
}

#[test]
fn a_gap_after_a_long_absence_may_hide_a_tombstone() {
    let after = |absence_ms| {
        let later = answer(read(0..21, &[batch(20..21, "v")])).unwrap();
        resumed().answered(later, &begun(), Some(100_000), absence_ms)
    };
    assert_eq!(after(99_000), Verdict::GoOn);
    assert_stops(after(101_000), true, "delete.retention.ms");
    let mut thinned = Batch::empty(3);
    thinned.header.assign(Offset(10), LeaderEpoch(3));
    let thinned = answer(read(0..13, &[thinned])).unwrap();
    assert_stops(resumed().answered(thinned, &begun(), Some(100_000), 101_000), true, "offset 10");
}

/// Gives the copier the second of every two offsets from a compacted source, a batch a second, while
/// `end` says where that source ends. Returns the second in which the copy stopped, if it did.
fn copy_with_gaps(copier: &mut Copier, seconds: Range<i64>, end: fn(i64) -> i64) -> Option<i64> {
    seconds.into_iter().find(|second| {
        let at = 11 + 2 * second;
        let one = answer(read(0..end(at + 1), &[batch(at..at + 1, "v")])).unwrap();
        copier.answered(one, &begun(), Some(100_000), second * 1000) != Verdict::GoOn
    })
}

#[test]
fn a_copy_that_is_never_absent_stops_once_it_lags_by_more_than_the_retention() {
    assert_eq!(copy_with_gaps(&mut resumed(), 0..1000, |copied| copied + 2 * 90), None);
    assert_eq!(copy_with_gaps(&mut resumed(), 0..1000, |copied| copied + 2 * 110), Some(101));
}

#[test]
fn a_first_copy_has_the_retention_from_its_first_record_on() {
    let mut copier = Copier::new(Offset(0), None, 0);
    assert_eq!(copy_with_gaps(&mut copier, 500..1000, |_| 5000), Some(601));
}

#[test]
fn missed_tombstones_are_accepted_by_an_operator_until_the_copy_catches_up_and_not_by_a_reversal() {
    let begin = |phase| {
        let (mut copier, link) = (resumed(), PartitionLink { phase, ..PartitionLink::default() });
        let first = answer(read(0..5000, &[batch(5..10, "copied")])).unwrap();
        assert_eq!(
            copier.answered(first, &link, Some(100_000), 200_000),
            Verdict::Begin(Offset(0))
        );
        copier
    };
    assert_eq!(copy_with_gaps(&mut begin(CopyPhase::New), 200..1000, |_| 5000), Some(200));
    let mut skipping = begin(CopyPhase::Skipping);
    assert_eq!(copy_with_gaps(&mut skipping, 200..1001, |_| 2012), None);
    assert_eq!(copy_with_gaps(&mut skipping, 1001..2000, |_| 5000), Some(1101));
}

#[test]
fn a_gap_too_wide_for_a_segment_is_filled() {
    let (mut copier, far) = (resumed(), 5 << 29);
    assert_eq!(feed(&mut copier, 0..far + 1, &[batch(far..far + 1, "v")]), Verdict::GoOn);
    let (one, two) = (10 + (1 << 30), 10 + (2 << 30));
    assert_eq!(queued(&copier), [10..one, one..two, far..far + 1]);
}

#[test]
fn a_damaged_batch_is_never_accepted() {
    let mut both = read(0..2, &[batch(0..1, "v"), batch(1..2, "v")]);
    let (mut bytes, size) = (both.records.to_vec(), batch(0..1, "v").size());
    *bytes.last_mut().unwrap() ^= 1;
    both.records = bytes.into();
    assert_eq!(answer(both.clone()).unwrap().bytes(), size);
    both.records = both.records.slice(size..);
    assert!(answer(both).unwrap_err().contains("bad batch"));
    assert!(answer(read(0..1, &[batch(-5..-4, "v")])).is_err());
}

#[test]
fn a_transaction_whose_marker_never_came_stops_the_copy() {
    let mut copier = resumed();
    feed(&mut copier, 0..10, &[batch(5..10, "copied")]);
    assert_eq!(copier.check_open(Offset(5)), None);
    feed(&mut copier, 0..10, &[]);
    assert!(copier.check_open(Offset(5)).is_some_and(|stop| !stop.is_skippable));
}

#[test]
fn a_producer_id_is_foreign_along_a_chain_and_comes_home_unchanged() {
    let copy = |id, from, to| ProducerIds::new(from, to).translate(id);
    let (own, copied) = (ProducerId(7), copy(ProducerId(7), "a", "b"));
    assert_eq!(copied, ProducerId(6143856665550942326), "stored batches depend on this value");
    assert_ne!(copied, copy(own, "c", "b"));
    assert_eq!((copy(copied, "b", "c"), copy(copied, "c", "a")), (copied, own));
}
