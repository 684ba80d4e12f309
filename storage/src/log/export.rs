//! Reads a segment's batches, verified, for an upload to tiered storage or for a cluster link.

use std::ops::Range;
use std::path::PathBuf;

use penstock_core::Offset;
use penstock_core::batch::Header;

use super::Log;
use super::damage::SegmentView;
use crate::disk::{Access, File};
use crate::epochs::Epochs;
use crate::index::position_before;
use crate::segment::{Cursor, Wait};
use crate::transactions::AbortedTxn;
use crate::verify::{Boundary, Verifier};
use crate::{AtPath, Result};

const READ_BYTES: usize = 1 << 20;

/// A job for a worker thread. It needs nothing of the log, which may change while it runs.
#[derive(Debug)]
pub struct SegmentExport {
    /// The batches that end above the range's start, up to its end, which is a batch's end.
    pub offsets: Range<Offset>,
    /// No record in the range is older for retention than this, the time of its last write.
    pub closed_ms: i64,
    pub epochs: Epochs,
    pub aborted: Vec<AbortedTxn>,
    view: SegmentView,
    /// An old segment is read past the page cache, so that it evicts nothing.
    wait: Wait,
}

pub struct OpenExport<'a> {
    export: &'a SegmentExport,
    view: SegmentView,
    file: File,
    path: PathBuf,
}

impl Log {
    /// The end of the segment that holds `offset`, if that segment is closed.
    pub fn closed_end(&self, offset: Offset) -> Option<Offset> {
        self.segments.get(self.segment_holding(offset) + 1).map(|next| next.summary.base)
    }

    /// The size of the segments that start at or after `offset`.
    pub fn size_from(&self, offset: Offset) -> u64 {
        let later = self.segments.iter().rev().take_while(|it| it.summary.base >= offset);
        later.map(|segment| u64::from(segment.summary.size)).sum()
    }

    /// Prepares to read `offsets`, which lie in one segment.
    pub fn export(&self, offsets: Range<Offset>, wall_ms: i64) -> SegmentExport {
        let at = self.segment_holding(offsets.start);
        SegmentExport {
            closed_ms: self.segments.get(at + 1).map_or(wall_ms, |next| next.summary.created_ms),
            epochs: self.epochs.between(offsets.start, offsets.end),
            aborted: self
                .transactions
                .aborted_between(offsets.start, offsets.end)
                .copied()
                .collect(),
            view: self.view(at),
            wait: if at + 2 < self.segments.len() { Wait::Direct } else { Wait::Allowed },
            offsets,
        }
    }
}

impl SegmentExport {
    pub fn open(&self) -> Result<OpenExport<'_>> {
        let (mut view, path) = (self.view.clone(), self.view.path());
        view.load_entries();
        Ok(OpenExport { export: self, file: view.disk.open(&path, Access::Read)?, view, path })
    }
}

impl OpenExport<'_> {
    /// The header of the batch that ends with the range, unless compaction has removed that batch.
    pub fn last_header(&self) -> Result<Option<Header>> {
        let (mut verifier, end) = (self.verifier(), self.export.offsets.end);
        while let Some((header, _)) = verifier.next_batch().at("read", &self.path)? {
            if header.next_offset() == end {
                return Ok(Some(header));
            }
        }
        Ok(None)
    }

    fn verifier(&self) -> Verifier<'_> {
        let (expected, entries, from) =
            (&self.view.expected, self.view.entries(), self.export.offsets.start);
        let cursor = Cursor::new(&*self.file, expected.size, READ_BYTES, self.export.wait);
        let start = Boundary::at(expected.base, position_before(entries, from - expected.base));
        Verifier::new(cursor, expected, entries, start)
    }

    /// Runs of whole batches, each with the offset after it and its greatest timestamp. A run ends with
    /// the first batch that takes it to `chunk_bytes`.
    pub fn chunks(
        &self,
        chunk_bytes: usize,
    ) -> impl Iterator<Item = Result<(Vec<u8>, Offset, i64)>> {
        let offsets = &self.export.offsets;
        let (mut verifier, mut end) = (self.verifier(), offsets.start);
        let mut next = move || {
            let (mut bytes, mut max_timestamp) = (Vec::new(), -1);
            while bytes.len() < chunk_bytes && end < offsets.end {
                let (header, records) =
                    verifier.next_batch()?.ok_or(std::io::ErrorKind::UnexpectedEof)?;
                if header.next_offset() > end {
                    bytes.extend_from_slice(header.as_bytes());
                    bytes.extend_from_slice(records);
                    (end, max_timestamp) =
                        (header.next_offset(), max_timestamp.max(header.max_timestamp()));
                }
            }
            std::io::Result::Ok((!bytes.is_empty()).then_some((bytes, end, max_timestamp)))
        };
        std::iter::from_fn(move || next().at("read", &self.path).transpose())
    }
}
