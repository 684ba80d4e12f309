//! Reads verified batches from the device for another replica, which repairs its log with them.

use std::ops::Range;

use bytes::Bytes;
use penstock_core::{LeaderEpoch, Offset};

use super::Log;
use super::damage::SegmentView;
use crate::disk::Access;
use crate::index::position_before;
use crate::segment::{Cursor, SCAN_BYTES, Wait};
use crate::verify::{Boundary, Damage, Verifier};
use crate::{AtPath, Result};

/// An excerpt ends with the first batch that makes it at least this large.
const EXCERPT_BYTES: usize = 1 << 20;

/// Intact batches from the start of a range of offsets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Excerpt {
    pub batches: Bytes,
    /// The log has no other batch in the range below this offset.
    pub reached: Offset,
    /// The leader epoch of the offset that ends the range, if the log has that offset.
    pub epoch_after: LeaderEpoch,
}

#[derive(Debug)]
pub struct ExcerptRead {
    view: SegmentView,
    known: Vec<Damage>,
    offsets: Range<Offset>,
    epoch_after: LeaderEpoch,
}

impl Log {
    /// Prepares to read an excerpt. Returns `None` if the log does not cover the start of the
    /// range, or is swapping in a cleaned segment.
    pub fn excerpt(&self, offsets: Range<Offset>) -> Option<ExcerptRead> {
        // Compaction may have removed every record between the log start and the first segment.
        let covered = self.start.min(self.first_offset())..self.end();
        if !covered.contains(&offsets.start) || self.swapping.is_some() {
            return None;
        }
        let at = self.segment_holding(offsets.start);
        let has_end = offsets.end < self.end();
        Some(ExcerptRead {
            view: self.view(at),
            known: self.damage_in(self.segments[at].summary.base).into(),
            epoch_after: if has_end { self.epochs.at(offsets.end) } else { LeaderEpoch::NONE },
            offsets,
        })
    }
}

impl ExcerptRead {
    /// Reads the excerpt. If the range starts in known damage, returns the offset where the damage
    /// ends instead. Blocks.
    pub fn run(mut self) -> Result<std::result::Result<Excerpt, Offset>> {
        let Range { start, end } = self.offsets;
        if let Some(damage) = self.known.iter().find(|damage| damage.offsets.contains(&start)) {
            return Ok(Err(damage.offsets.end));
        }
        self.view.load_entries();
        let (path, entries) = (self.view.path(), self.view.entries());
        let expected = &self.view.expected;
        let file = self.view.disk.open(&path, Access::Direct)?;
        let cursor = Cursor::new(&*file, expected.size, SCAN_BYTES, Wait::Direct);
        let at = Boundary::at(expected.base, position_before(entries, start - expected.base));
        let mut verifier = Verifier::new(cursor, expected, entries, at);
        let (mut batches, mut reached) = (Vec::new(), start);
        while batches.len() < EXCERPT_BYTES
            && reached < end
            && verifier.pass_known(&self.known, start)
        {
            match verifier.next_batch() {
                Ok(Some((header, _))) if header.last_offset() < start => {}
                Ok(Some((header, _))) if header.base_offset() >= end => reached = end,
                Ok(Some((header, records))) => {
                    batches.extend_from_slice(header.as_bytes());
                    batches.extend_from_slice(records);
                    reached = header.next_offset();
                }
                Err(fault) if batches.is_empty() => return Err(fault).at("read", &path),
                // The next excerpt starts at the fault, and reports the error.
                Ok(None) | Err(_) => break,
            }
        }
        let excerpt = Excerpt { batches: batches.into(), reached, epoch_after: self.epoch_after };
        Ok(if reached > start { Ok(excerpt) } else { Err(start + 1) })
    }
}
