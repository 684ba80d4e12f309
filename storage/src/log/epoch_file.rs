//! Keeps `leader-epoch-checkpoint` ahead of the log: an epoch is listed there before its first batch
//! is written. No checksum covers a batch's epoch, so recovery needs the file to tell an epoch that
//! has just begun from a corrupt one.

use std::path::Path;

use penstock_core::LeaderEpoch;
use penstock_core::batch::Header;

use super::Log;
use crate::disk::Disk;
use crate::{AtPath, Result, epochs};

/// How the file differs from the log's epochs.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct EpochFile {
    pub is_stale: bool,
    is_synced: bool,
    /// An epoch that the file lists though the log may have no batch of it yet.
    announced: Option<LeaderEpoch>,
}

#[derive(Debug)]
pub(super) struct EpochFileWrite {
    text: String,
    pub outcome: EpochFile,
}

impl EpochFile {
    /// Notes that the log has the first batch of `epoch`.
    pub fn began(&mut self, epoch: LeaderEpoch) {
        self.is_stale |= self.announced.take() != Some(epoch);
    }
}

impl Log {
    /// Writes and syncs the file after the log has lost epochs. A power cut could otherwise tear a
    /// later write, and leave a new epoch beside a former one's offset, which makes intact batches
    /// look damaged.
    pub(super) fn rewrite_epoch_file(&mut self) -> Result<()> {
        let path = self.dir.join(epochs::FILE_NAME);
        self.disk.write(&path, self.epochs.to_text().as_bytes())?.sync().synced(&path)?;
        self.epoch_file = EpochFile::default();
        Ok(())
    }

    /// Whether `next` starts an epoch that the file does not list.
    pub(super) fn must_announce(&self, next: &Header) -> bool {
        let epoch = next.leader_epoch();
        epoch > self.epochs.latest() && self.epoch_file.announced != Some(epoch)
    }

    /// The write that must precede `next`, if any. A batch that is synced needs a synced file.
    pub(super) fn epoch_file_write(
        &self,
        next: Option<&Header>,
        may_sync: bool,
    ) -> Option<EpochFileWrite> {
        let EpochFile { is_stale, is_synced, .. } = self.epoch_file;
        if !(is_stale || (may_sync && !is_synced) || next.is_some_and(|it| self.must_announce(it)))
        {
            return None;
        }
        let mut epochs = self.epochs.clone();
        let first = next.filter(|next| epochs.add(next.leader_epoch(), next.base_offset()));
        let announced = first.map(Header::leader_epoch);
        let outcome = EpochFile { is_stale: false, is_synced: may_sync, announced };
        Some(EpochFileWrite { text: epochs.to_text(), outcome })
    }
}

impl EpochFileWrite {
    pub fn run(&self, disk: &dyn Disk, dir: &Path) -> Result<()> {
        let path = dir.join(epochs::FILE_NAME);
        let file = disk.write(&path, self.text.as_bytes())?;
        if self.outcome.is_synced { file.sync().synced(&path) } else { Ok(()) }
    }
}
