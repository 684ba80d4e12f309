//! Cutting a follower's log back to where it agrees with its leader's.
//!
//! The recovery point is lowered durably first. Appends then go on in a new file, so that a range
//! still being sent is never refilled with another history.

use penstock_core::Offset;
use penstock_core::settings::TopicConfig;

use super::prepare::create_segment;
use super::{Log, Segment};
use crate::index::Fingerprint;
use crate::segment::{self, Cursor, SCAN_BYTES, Summary, Wait};
use crate::{AtPath, Result, epochs};

impl Log {
    /// Removes the batch that holds `offset` and all after it. This blocks, and no other work on
    /// the log may be out. After an error the log must be opened again.
    pub fn truncate(mut self, offset: Offset, config: &TopicConfig, wall_ms: i64) -> Result<Self> {
        if offset >= self.end() {
            return Ok(self);
        }
        let at = self.segments.partition_point(|segment| segment.summary.end <= offset);
        self.adopt(self.opener(at, config.index_interval_bytes).run()?);
        let base = self.segments[at].summary.base;
        let later: Vec<_> = self.segments.drain(at + 1..).map(|later| later.summary.base).collect();
        self.held.retain(|held| *held <= base);
        let path = segment::path(&self.dir, base, segment::LOG);
        self.active_mut().cut(offset).at("read", &path)?;
        let Summary { end, size, .. } = self.active().summary;
        self.epochs.truncate(end);
        self.producers.truncate(end);
        self.synced_end = self.synced_end.min(end);
        self.named = self.named.min(Some(base));
        self.checkpointed(self.checkpoint(self.start()).run()?);

        later.into_iter().rev().try_for_each(|base| self.remove_segment_files(base))?;
        let file = self.active().file.clone().expect("the segment was opened");
        file.set_size(size.into()).at("cut", &path)?;
        file.sync().synced(&path)?;
        if size == 0 {
            self.remove_segment_files(base)?;
        }
        // The old segments must be gone for good before a new one can lead up to them.
        self.disk.sync_dir(&self.dir)?;
        let next = create_segment(&*self.disk, &self.dir, Summary::empty(end, wall_ms))?;
        if size == 0 {
            *self.active_mut() = Segment::new(next.summary, Fingerprint::default());
            self.recent.clear();
            self.written_back = 0;
            self.adopt(next);
        } else {
            self.roll(next);
        }
        self.disk.write(&self.dir.join(epochs::FILE_NAME), self.epochs.to_text().as_bytes())?;
        self.disk.sync_dir(&self.dir)?;
        (self.named, self.needs_trim) = (Some(end), false);
        Ok(self)
    }

    pub(super) fn remove_segment_files(&self, base: Offset) -> Result<()> {
        [segment::LOG, segment::OFFSET_INDEX, segment::TIME_INDEX]
            .iter()
            .try_for_each(|extension| self.disk.remove(&segment::path(&self.dir, base, extension)))
    }
}

impl Segment {
    /// Makes the summary and the indexes end before the batch that holds `offset`.
    fn cut(&mut self, offset: Offset) -> std::io::Result<()> {
        let (Some(file), Some(indexes)) = (&self.file, &mut self.indexes) else {
            unreachable!("the segment was opened");
        };
        let whole = self.summary;
        let (size, newest) = indexes.truncate(whole.base, offset);
        let mut kept = Summary { size, newest, end: whole.base, ..whole };
        Cursor::new(&**file, whole.size, SCAN_BYTES, Wait::Allowed).find(size, |header| {
            let goes = header.last_offset() >= offset;
            if !goes {
                kept.add(header);
            }
            goes
        })?;
        indexes.note_newest(&kept);
        // The next checkpoint writes both files from their start.
        (self.summary, self.stored) = (kept, Fingerprint::default());
        Ok(())
    }
}
