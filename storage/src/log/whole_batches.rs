//! Cuts a slice to whole batches and finds their offsets, for a share group, whose broker must know
//! which records it sends. The index spares a read of most headers.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use penstock_core::Offset;
use penstock_core::batch::{HEADER_BYTES, Header};

use super::read::LOOKUP_BYTES;
use super::{Log, Records, Segment, Slice};
use crate::index::offset_entry;
use crate::segment::{Cursor, Wait, damage};

/// What to keep of a slice. Its first batch is always kept.
#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    /// No batch is kept that starts at or after this offset.
    pub end: Offset,
    pub max_bytes: usize,
    pub finds_aborted: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WholeBatches {
    /// From the first batch's base offset to the offset after the last batch.
    pub offsets: Range<Offset>,
    /// The batches of aborted transactions, with their markers, if they were asked for.
    pub aborted: Vec<Range<Offset>>,
}

impl Log {
    /// Enough bytes for a read to get the batches that its segment has of these offsets. `None` if
    /// the segment's index is not in memory.
    pub fn bytes_to_cover(&self, offsets: &Range<Offset>) -> Option<usize> {
        let Segment { summary, indexes, .. } = &self.segments[self.segment_holding(offsets.start)];
        let (indexes, last) = (indexes.as_ref()?, offsets.end - summary.base - 1);
        let entries = indexes.offsets();
        let past = entries.get(entries.partition_point(|it| offset_entry(it).0 < last) + 1);
        let end = past.map_or(summary.size, |entry| offset_entry(entry).1);
        Some(end.saturating_sub(indexes.position_before(summary.base, offsets.start)) as usize)
    }

    /// Cuts a slice that has a batch, and was read in the log's present generation. The slice's
    /// pages are cached, so this waits for the device only if they have been evicted since.
    pub fn keep_whole_batches(
        &self,
        slice: &mut Slice,
        limits: BatchLimits,
    ) -> io::Result<WholeBatches> {
        let (base, from) = slice.place;
        let size = slice.records.size().min(limits.max_bytes.max(slice.first_batch_bytes));
        let limit = from + size as u32;
        let read_ahead = if slice.first_batch_bytes < LOOKUP_BYTES / 2 { LOOKUP_BYTES } else { 0 };
        let mut cursor = None;
        let mut header_at = |position: u32| {
            let header = match &slice.records {
                Records::Copied(bytes) => Header::read(&bytes[(position - from) as usize..]),
                Records::Range { file, .. } => {
                    let open = || Cursor::new(&**file, limit, read_ahead, Wait::Allowed);
                    Header::read(cursor.get_or_insert_with(open).bytes(position, HEADER_BYTES)?)
                }
            };
            header.ok().flatten().ok_or_else(|| damage(position, "no batch starts here"))
        };
        let first = header_at(from)?;
        let mut offsets = first.base_offset()..first.next_offset();
        let overlapping =
            self.transactions.aborted_between(offsets.start, limits.end.max(offsets.end));
        let overlapping = overlapping.take_while(|_| limits.finds_aborted);
        let transactions =
            BTreeMap::from_iter(overlapping.map(|it| ((it.producer, it.last), it.first)));
        let mut aborted = Vec::new();
        let mut note = |header: &Header| {
            let Some((producer, _)) = header.producer().filter(|_| header.is_transactional())
            else {
                return;
            };
            let at = header.base_offset();
            let next = transactions.range((producer, at)..).next();
            if next.is_some_and(|((owner, _), first)| *owner == producer && *first <= at) {
                aborted.push(at..header.next_offset());
            }
        };
        note(&first);
        let mut position = from + first.size() as u32;
        if transactions.is_empty() {
            position = position.max(self.last_indexed_within(base, limits.end, limit));
        }
        while position as usize + HEADER_BYTES <= limit as usize && offsets.end < limits.end {
            let header = header_at(position)?;
            if header.base_offset() >= limits.end || header.size() > (limit - position) as usize {
                break;
            }
            note(&header);
            (position, offsets.end) = (position + header.size() as u32, header.next_offset());
        }
        drop(cursor);
        slice.has_more |= ((position - from) as usize) < slice.records.size();
        slice.records.truncate((position - from) as usize);
        Ok(WholeBatches { offsets, aborted })
    }

    /// The position of a late batch that the index shows to lie below both `end` and `limit`, or 0.
    fn last_indexed_within(&self, base: Offset, end: Offset, limit: u32) -> u32 {
        let indexes = self.segments[self.segment_at(base)].indexes.as_ref();
        let entries = indexes.map_or(&[][..], |indexes| indexes.offsets());
        let below_end = entries.partition_point(|entry| offset_entry(entry).0 < end - base);
        // Only the next entry's position proves that an entry's batch ends in time.
        let started = entries.partition_point(|entry| offset_entry(entry).1 <= limit);
        let whole = &entries[..below_end.min(started.saturating_sub(1))];
        whole.last().map_or(0, |entry| offset_entry(entry).1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::ReadRequest;
    use crate::log::tests::Rig;

    #[test]
    fn a_slice_keeps_every_whole_batch_within_its_limits() {
        let (rng, mut rig) = (&mut fastrand::Rng::with_seed(1), Rig::new(1 << 20));
        rig.append(rng, 300).unwrap();
        let below = rig.log.end();
        for _ in 0..2000 {
            let offset = Offset(rng.i64(0..below.0));
            let (end, max_bytes) = (below.min(offset + rng.i64(1..200)), rng.usize(..20_000));
            let covering = rig.log.bytes_to_cover(&(offset..end)).unwrap();
            let mut slice =
                rig.read(ReadRequest { offset, below, max_bytes: covering, at_least_one: true });
            let limits = BatchLimits { end, max_bytes, finds_aborted: false };
            let kept = rig.log.keep_whole_batches(&mut slice, limits).unwrap().offsets;
            let (mut bytes, mut offsets) = (Vec::new(), None);
            for batch in rig.batches.iter().filter(|it| it.header.next_offset() > offset) {
                let (header, is_first) = (&batch.header, bytes.is_empty());
                if !is_first
                    && (header.base_offset() >= end || bytes.len() + header.size() > max_bytes)
                {
                    break;
                }
                bytes.extend(batch.to_vec());
                offsets.get_or_insert(header.base_offset()..end).end = header.next_offset();
            }
            assert_eq!((Some(kept), slice.records.load().unwrap()), (offsets, bytes.into()));
        }
    }
}
