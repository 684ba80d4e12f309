//! Appends to a log. Batches are staged into one [`Write`], and are visible once it completes.

use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::RawFd;

use penstock_config::TopicConfig;
use penstock_core::Offset;
use penstock_core::batch::{Batch, Header};

use super::{Log, Sample};
use crate::disk::File;
use crate::producers::Undo;
use crate::segment::{self, Summary};
use crate::{AtPath, Result};

/// The most batches in a write. Each batch takes two of the 1024 iovecs that a write may have.
const MAX_BATCHES: usize = 512;

const RECENT_BATCHES: usize = 32;

/// One vectored write to the end of a segment.
#[derive(Debug)]
pub struct Write {
    pub(crate) file: File,
    pub(crate) position: u64,
    pub(crate) batches: Vec<Batch>,
    /// Whether the write completes only after an fdatasync.
    pub(crate) sync: bool,
    /// Whether another sync of this log is running, which may block the write.
    pub is_beside_sync: bool,
    /// Earlier bytes whose writeback should be started in the background.
    pub(crate) writeback: Option<Range<u64>>,
    /// Later bytes whose blocks should be preallocated in the background.
    pub(crate) allocation: Option<Range<u64>>,
}

#[derive(Debug)]
pub enum WriteError {
    Write(io::Error),
    Sync(io::Error),
}

impl Write {
    /// Takes the job that starts writeback, for a worker thread. A busy device blocks the job, so
    /// on the ring it would occupy the kernel workers that appends need.
    pub fn take_writeback(&mut self) -> Option<impl FnOnce() + Send + use<>> {
        let (range, file) = (self.writeback.take()?, self.file.clone());
        Some(move || file.start_writeback(range))
    }

    /// Takes the job that preallocates blocks, for a worker thread that does no writeback.
    pub fn take_allocation(&mut self) -> Option<impl FnOnce() + Send + use<>> {
        let (range, file) = (self.allocation.take()?, self.file.clone());
        Some(move || file.allocate(range))
    }

    pub fn size(&self) -> usize {
        self.batches.iter().map(Batch::size).sum()
    }

    /// The bytes to write, in order.
    pub(crate) fn parts(&self) -> impl Iterator<Item = &[u8]> {
        self.batches.iter().flat_map(|batch| [batch.header.as_bytes(), &batch.records])
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.file.descriptor().expect("only real files meet the kernel")
    }

    /// Performs the write on the calling thread, which blocks.
    pub fn run(&self) -> std::result::Result<(), WriteError> {
        self.run_noting_sync(|| {})
    }

    /// Like [`run`](Self::run), and calls `syncing` between the write and its fdatasync, if it has one.
    pub fn run_noting_sync(&self, syncing: impl FnOnce()) -> std::result::Result<(), WriteError> {
        let mut parts: Vec<_> = self.parts().map(IoSlice::new).collect();
        self.file.write_vectored_at(&mut parts, self.position).map_err(WriteError::Write)?;
        if self.sync {
            syncing();
            self.file.sync().map_err(WriteError::Sync)?;
        }
        Ok(())
    }
}

#[derive(Debug)]
pub(super) struct InFlight {
    /// The active segment's summary once the write has completed.
    summary: Summary,
    undo: Vec<Undo>,
    batches: Vec<Batch>,
    interval_bytes: u32,
    /// When the write's last batch was staged.
    wall_ms: i64,
}

impl Log {
    pub fn is_writing(&self) -> bool {
        self.in_flight.is_some()
    }

    /// The offset of the next batch to be staged. A batch from a compacted log may start later.
    pub fn assigned_end(&self) -> Offset {
        self.in_flight.as_ref().map_or(self.end(), |write| write.summary.end)
    }

    /// Whether a batch fits in the write that is being staged, with no [`Prepare`](super::Prepare)
    /// before it.
    pub fn has_room(&self, header: &Header, config: &TopicConfig, wall_ms: i64) -> bool {
        let staged = self.in_flight.as_ref();
        let summary = staged.map_or(&self.active().summary, |write| &write.summary);
        staged.is_none_or(|write| write.batches.len() < MAX_BATCHES)
            && !self.must_announce(header)
            && !self.must_roll(summary, header, config, wall_ms)
    }

    /// Adds a batch, which has its offset and epoch, to the next write.
    pub fn stage(&mut self, batch: Batch, config: &TopicConfig, wall_ms: i64) {
        assert!(batch.header.base_offset() >= self.assigned_end(), "offsets rise");
        let undo = self.producers.add(&batch.header, wall_ms);
        self.transactions.add(&batch.header, &batch.records, wall_ms);
        let write = self.staging(config);
        write.undo.extend(undo);
        write.summary.add(&batch.header);
        write.batches.push(batch);
        write.wall_ms = wall_ms;
    }

    fn staging(&mut self, config: &TopicConfig) -> &mut InFlight {
        let summary = self.active().summary;
        self.in_flight.get_or_insert_with(|| InFlight {
            summary,
            undo: Vec::new(),
            batches: Vec::new(),
            interval_bytes: config.index_interval_bytes,
            wall_ms: 0,
        })
    }

    /// Turns the staged batches into a write, which syncs if `flush` or `flush.messages` says so.
    /// Returns `None` if there is nothing to write or to sync.
    pub fn begin_write(&mut self, config: &TopicConfig, flush: bool) -> Option<Write> {
        let unsynced = self.assigned_end() - self.synced_end;
        let sync = unsynced > 0 && (flush || unsynced >= config.flush_messages);
        if self.in_flight.is_none() && !sync {
            return None;
        }
        let staged = self.staging(config);
        let batches = std::mem::take(&mut staged.batches);
        let (end, wall_ms) = (staged.summary.size, staged.wall_ms);
        let position = self.active().summary.size;
        let writeback = self.writeback.take_due(position);
        let allocation = (end > position)
            .then(|| self.writeback.allocation(end, config.segment_bytes, wall_ms))
            .flatten();
        let file = self.active().file.clone().expect("the log was prepared");
        let (position, is_beside_sync) = (position.into(), false);
        Some(Write { file, position, batches, sync, is_beside_sync, writeback, allocation })
    }

    /// Makes a completed write visible, or rolls back a failed write's offsets and producer state.
    pub fn end_write(
        &mut self,
        write: Write,
        outcome: std::result::Result<(), WriteError>,
    ) -> Result<()> {
        let staged = self.in_flight.take().expect("a write was begun");
        if let Err(error) = outcome {
            staged.undo.into_iter().rev().for_each(|undo| self.producers.restore(undo));
            self.transactions.truncate(self.end());
            self.needs_trim = true;
            let path = segment::path(&self.dir, staged.summary.base, segment::LOG);
            return match error {
                WriteError::Write(cause) => Err(cause).at("write", &path),
                WriteError::Sync(cause) => Err(cause).synced(&path),
            };
        }
        let active = self.segments.last_mut().expect("a log has a segment");
        let indexes = active.indexes.as_mut().expect("the log was prepared");
        let is_empty = write.batches.is_empty();
        for batch in write.batches {
            let (header, position) = (&batch.header, active.summary.size);
            if self.recent.len() == RECENT_BATCHES {
                self.recent.pop_front();
            }
            self.recent.push_back((active.summary.end, position));
            indexes.add(&mut active.summary, header, staged.interval_bytes);
            if self.epochs.add(header.leader_epoch(), header.base_offset()) {
                self.epoch_file.began(header.leader_epoch());
            }
            self.unreplicated.add(position, batch);
        }
        active.used = true;
        active.cache_hints.wrote(write.position as u32..active.summary.size, staged.wall_ms);
        let (offset, position) = (active.summary.end, active.summary.size);
        if !is_empty {
            active.samples.add(Sample { offset, position, wall_ms: staged.wall_ms });
        }
        if write.sync {
            self.synced_end = self.end();
        }
        Ok(())
    }
}
