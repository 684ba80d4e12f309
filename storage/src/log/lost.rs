//! Replicates past a range that no replica has intact. The follower records damage of the same
//! size, so it rejects the same reads as its leader, and can be repaired if an intact copy appears.

use penstock_core::{LeaderEpoch, Offset};

use super::Log;
use super::prepare::create_segment;
use crate::segment::{self, Summary};
use crate::{AtPath, Result};

/// A range of offsets that no replica has intact, as the leader describes it to a follower.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LostRange {
    pub until: Offset,
    pub bytes: u32,
    /// The leader epoch of the range's last offset.
    pub epoch: LeaderEpoch,
}

impl Log {
    /// Describes the damage that holds `offset`, for a follower to record as lost.
    pub fn lost_at(&self, offset: Offset) -> Option<LostRange> {
        let damage = self.damage().find(|damage| damage.offsets.contains(&offset))?;
        let (until, bytes) = (damage.offsets.end, damage.bytes.len() as u32);
        Some(LostRange { until, bytes, epoch: self.epochs.at(until + -1) })
    }

    /// Appends a segment of zeros in place of the lost offsets, which start at the log end. Blocks,
    /// with the same conditions as [`truncate`](Self::truncate).
    pub fn append_lost(
        mut self,
        lost: LostRange,
        interval_bytes: u32,
        wall_ms: i64,
    ) -> Result<Self> {
        let start = self.end();
        self.resize_active(self.active().summary.size, interval_bytes)?;
        if self.active().summary.size > 0 {
            self.roll(create_segment(&*self.disk, &self.dir, Summary::empty(start, wall_ms))?);
        }
        self.resize_active(lost.bytes, interval_bytes)?;
        let hole = self.active_mut();
        (hole.summary.size, hole.summary.end) = (lost.bytes, lost.until);
        hole.mark_unverified(0..lost.bytes);
        self.epoch_file.is_stale |= self.epochs.add(lost.epoch, start);
        self.mark_undecided(start..lost.until);
        self.mark_partly_indexed(start);
        self.roll(create_segment(&*self.disk, &self.dir, Summary::empty(lost.until, wall_ms))?);
        self.needs_trim = false;
        self.checkpointed(self.checkpoint(self.start).run()?);
        Ok(self)
    }

    fn resize_active(&mut self, size: u32, interval_bytes: u32) -> Result<()> {
        let opened = self.opener(self.segments.len() - 1, interval_bytes).run()?;
        let path = segment::path(&self.dir, opened.summary.base, segment::LOG);
        opened.file.set_size(size.into()).at("resize", &path)?;
        self.adopt(opened);
        Ok(())
    }
}
