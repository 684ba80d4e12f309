//! The checkpoint: all that a log knows at its recovery point, in one file that is replaced whole.
//! It takes its place only after everything below that point is durable.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use penstock_core::Offset;
use serde::{Deserialize, Serialize};

use super::Log;
use super::prepare::sync_segments;
use crate::disk::{Disk, SharedDisk, parent};
use crate::epochs::Epochs;
use crate::index::{Fingerprint, Tails};
use crate::producers::Producers;
use crate::segment::Summary;
use crate::{Result, partition_dir, sealed};

pub const FILE_NAME: &str = "penstock.checkpoint";
const DRAFT_NAME: &str = "penstock.checkpoint.tmp";
const VERSION: u32 = 1;
/// From this many logs on, syncing their whole filesystem twice is quicker than syncing each.
const SYNC_TOGETHER: usize = 32;

#[derive(Debug, Serialize, Deserialize)]
pub struct Stored {
    pub log_start: Offset,
    pub recovery_point: Offset,
    pub high_watermark: Offset,
    /// Those that hold a batch.
    pub segments: Vec<(Summary, Fingerprint)>,
    pub epochs: Epochs,
    pub producers: Producers,
}

impl Stored {
    pub fn read(disk: &dyn Disk, dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(FILE_NAME);
        disk.read(&path)?.map(|bytes| sealed::decode(VERSION, &bytes, &path)).transpose()
    }
}

#[derive(Debug)]
pub struct Checkpoint {
    disk: SharedDisk,
    dir: Arc<Path>,
    contents: Vec<u8>,
    tails: Vec<(Offset, Tails)>,
    unsynced_segments: Vec<Offset>,
    is_first: bool,
    outcome: Checkpointed,
}

#[derive(Debug)]
pub struct Checkpointed {
    recovery_point: Offset,
    high_watermark: Offset,
    named: Offset,
    fingerprints: Vec<(Offset, Fingerprint)>,
}

impl Log {
    pub fn needs_checkpoint(&self, high_watermark: Offset) -> bool {
        let unstored = |base: &Offset| self.segments[self.segment_at(*base)].has_unstored_entries();
        self.checkpointed.0 != self.end()
            || self.checkpointed.1 < high_watermark
            || self.held.iter().any(unstored)
    }

    /// A checkpoint at the written end. Appends may go on while it runs, but none may be in
    /// flight now, and no other checkpoint may be out.
    pub fn checkpoint(&self, high_watermark: Offset) -> Checkpoint {
        assert!(self.in_flight.is_none(), "producer state is at the written end");
        let (mut segments, mut tails, mut fingerprints) = (Vec::new(), Vec::new(), Vec::new());
        for segment in self.segments.iter().filter(|segment| segment.summary.size > 0) {
            let (base, mut stored) = (segment.summary.base, segment.stored);
            if let Some(indexes) = &segment.indexes
                && indexes.has_grown_since(stored)
            {
                tails.push((base, indexes.tails(stored)));
                stored = indexes.fingerprint();
                fingerprints.push((base, stored));
            }
            segments.push((segment.summary, stored));
        }
        let recovery_point = self.end();
        let high_watermark = high_watermark.max(self.checkpointed.1).min(recovery_point);
        let stored = Stored {
            log_start: self.start(),
            recovery_point,
            high_watermark,
            segments,
            epochs: self.epochs.clone(),
            producers: self.producers.clone(),
        };
        let named = self.active().summary.base;
        Checkpoint {
            disk: self.disk.clone(),
            dir: self.dir.clone(),
            contents: sealed::encode(VERSION, &stored),
            tails,
            unsynced_segments: self.unsynced_segments(recovery_point),
            is_first: self.named.is_none(),
            outcome: Checkpointed { recovery_point, high_watermark, named, fingerprints },
        }
    }

    pub fn checkpointed(&mut self, done: Checkpointed) {
        self.checkpointed = (done.recovery_point, done.high_watermark);
        self.synced_end = self.synced_end.max(done.recovery_point);
        self.named = self.named.max(Some(done.named));
        for (base, fingerprint) in done.fingerprints {
            let at = self.segment_at(base);
            self.segments[at].stored = fingerprint;
        }
    }
}

impl Checkpoint {
    pub fn run(self) -> Result<Checkpointed> {
        let disk = &*self.disk;
        self.write_indexes()?;
        sync_segments(disk, &self.dir, &self.unsynced_segments)?;
        partition_dir::sync_names(disk, &self.dir, self.is_first)?;
        disk.replace(&self.dir.join(FILE_NAME), &self.contents)?;
        Ok(self.outcome)
    }

    /// Runs the checkpoints of many logs, and returns their outcomes in the same order.
    pub fn run_all(all: Vec<Self>) -> Result<Vec<Checkpointed>> {
        if all.len() < SYNC_TOGETHER {
            return all.into_iter().map(Self::run).collect();
        }
        let disk = all[0].disk.clone();
        let log_dirs: BTreeSet<_> = all.iter().map(|one| parent(&one.dir).to_owned()).collect();
        let sync = || log_dirs.iter().try_for_each(|dir| disk.sync_filesystem(dir));
        for one in &all {
            one.write_indexes()?;
            disk.write(&one.dir.join(DRAFT_NAME), &one.contents)?;
        }
        sync()?;
        for one in &all {
            disk.rename(&one.dir.join(DRAFT_NAME), &one.dir.join(FILE_NAME))?;
        }
        sync()?;
        Ok(all.into_iter().map(|one| one.outcome).collect())
    }

    fn write_indexes(&self) -> Result<()> {
        self.tails.iter().try_for_each(|(base, tails)| tails.write(&*self.disk, &self.dir, *base))
    }
}
