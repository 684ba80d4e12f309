//! Saves bytes that are removed from a log but may hold records. The bytes stay beside the
//! segments, as `<offset>-<time>.kept`, until the log start offset has passed that offset.

use std::ops::Range;
use std::path::{Path, PathBuf};

use penstock_core::Offset;

use super::Log;
use crate::disk::{Access, DiskFile};
use crate::segment::{self, SCAN_BYTES};
use crate::{AtPath, Result};

const EXTENSION: &str = ".kept";

pub(super) fn path(dir: &Path, offset: Offset, wall_ms: i64) -> PathBuf {
    dir.join(format!("{offset:020}-{wall_ms}{EXTENSION}"))
}

/// Returns the offset in the name of a `.kept` file.
pub(super) fn parse_name(name: &str) -> Option<Offset> {
    let (offset, wall_ms) = name.strip_suffix(EXTENSION)?.split_once('-')?;
    wall_ms.parse::<i64>().ok().and(offset.parse().ok().map(Offset))
}

impl Log {
    /// Copies `bytes` of a segment, which start at `offset`, to a durable `.kept` file. Blocks.
    pub(super) fn keep(
        &mut self,
        (source, file): (&Path, &dyn DiskFile),
        bytes: Range<u64>,
        offset: Offset,
        wall_ms: i64,
    ) -> Result<PathBuf> {
        let target = path(&self.dir, offset, wall_ms);
        let copy = self.disk.open(&target, Access::Create)?;
        let mut buffer = vec![0; SCAN_BYTES.min((bytes.end - bytes.start) as usize)];
        let copied = bytes.clone().step_by(SCAN_BYTES).try_for_each(|position| {
            let piece = &mut buffer[..SCAN_BYTES.min((bytes.end - position) as usize)];
            file.read_at(piece, position).at("read", source)?;
            copy.write_at(piece, position - bytes.start).at("write", &target)
        });
        // The log still has the bytes, so a failed sync is not fatal here and may be retried.
        if let Err(error) = copied.and_then(|()| copy.sync().at("sync", &target)) {
            self.disk.remove(&target)?;
            return Err(error);
        }
        self.disk.sync_dir(&self.dir)?;
        self.kept.push((offset, target.clone()));
        Ok(target)
    }

    /// Saves the batches from `offset` on in `.kept` files, before a truncation removes committed
    /// batches. Returns the first file's path. Blocks.
    pub fn keep_from(&mut self, offset: Offset, wall_ms: i64) -> Result<Option<PathBuf>> {
        if self.needs_checkpoint_soon() {
            self.checkpointed(self.checkpoint(self.start).run()?);
        }
        let mut first = None;
        for at in self.segment_holding(offset)..self.segments.len() {
            let (mut view, summary) = (self.view(at), self.segments[at].summary);
            view.load_entries();
            let from = crate::index::position_before(view.entries(), offset - summary.base);
            let source = segment::path(&self.dir, summary.base, segment::LOG);
            let file = match self.disk.open(&source, Access::Read) {
                Err(error) if error.is_not_found() => continue,
                other => other?,
            };
            let bytes = from.into()..file.size().at("read", &source)?.min(summary.size.into());
            if !bytes.is_empty() {
                let start = offset.max(summary.base);
                first.get_or_insert(self.keep((&source, &*file), bytes, start, wall_ms)?);
            }
        }
        Ok(first)
    }
}
