//! Test helpers that damage a log, scrub it and repair it.

use std::ops::Range;
use std::path::{Path, PathBuf};

use penstock_core::batch::{Batch, BatchBuilder};
use penstock_core::{Codec, LeaderEpoch, Offset, ProducerId};

use super::tests::{DIR, Rig, open};
use super::*;
use crate::disk::{Disk, MemoryDisk};

/// A log of `count` batches of two records each, from one producer, with a new epoch every five.
/// After each batch whose number is in `gaps`, four offsets are left out.
pub(super) fn filled(segment_bytes: u32, count: usize, gaps: &[usize]) -> Rig {
    let (mut rig, mut offset) = (Rig::new(segment_bytes), Offset(0));
    if !gaps.is_empty() {
        rig.log.allow_gaps_below(Offset(1000));
        rig.checkpoint().unwrap();
    }
    for number in 0..count {
        let value = [number as u8 + 1; 20];
        let builder = BatchBuilder::idempotent(ProducerId(1), 0, 2 * number as i32);
        let builder =
            builder.record(1 + offset.0, None, Some(&value)).record(2, None, Some(&value));
        let mut batch = builder.build(Codec::None);
        batch.header.assign(offset, LeaderEpoch(number as i32 / 5));
        offset = batch.header.next_offset() + if gaps.contains(&number) { 4 } else { 0 };
        rig.copy(batch).unwrap();
    }
    rig
}

pub(super) fn span(batch: &Batch) -> Range<Offset> {
    batch.header.base_offset()..batch.header.next_offset()
}

pub(super) fn path(base: Offset) -> PathBuf {
    segment::path(DIR.as_ref(), base, segment::LOG)
}

pub(super) fn files(disk: &MemoryDisk, ending: &str) -> Vec<Vec<u8>> {
    let names = disk.list(DIR.as_ref()).unwrap().into_iter().filter(|name| name.ends_with(ending));
    names.map(|name| disk.on_device(&Path::new(DIR).join(name)).unwrap()).collect()
}

impl Rig {
    pub(super) fn restarted(&self) -> Self {
        let disk = self.disk.fork();
        let (log, config) = (open(&disk, &self.config).unwrap(), self.config.clone());
        Self { disk, config, log, batches: self.batches.clone(), epoch: 0, wall_ms: 0 }
    }

    /// Flips bits of a batch on the device, and empties the page cache.
    pub(super) fn flip(&mut self, number: usize, at: usize, mask: u8) {
        let offset = self.batches[number].header.base_offset();
        let base =
            self.log.segments.iter().rfind(|it| it.summary.base <= offset).unwrap().summary.base;
        let before = self.batches[..number].iter().filter(|it| it.header.base_offset() >= base);
        self.disk.sync_filesystem(DIR.as_ref()).unwrap();
        assert!(self.disk.flip(&path(base), before.map(Batch::size).sum::<usize>() + at, mask));
        (0..2).for_each(|_| self.disk.evict_idle());
    }

    pub(super) fn scrub(&mut self) -> Vec<Range<Offset>> {
        self.wall_ms += 1;
        while let Some(mut scrub) =
            self.log.scrub_suspect().or(self.log.scrub_due(self.wall_ms - 1))
        {
            while let Scrubbed::Unfinished(rest) =
                self.log.scrubbed(scrub.run().unwrap(), self.wall_ms)
            {
                scrub = rest;
            }
        }
        self.log.damage().map(|damage| damage.offsets.clone()).collect()
    }

    /// Returns the numbers of the batches that can be read, and asserts that no read returns wrong
    /// bytes.
    pub(super) fn readable(&mut self) -> Vec<usize> {
        let count = self.batches.len();
        let is_served = |number: &usize| {
            let (offset, below) = (self.batches[*number].header.base_offset(), self.log.end());
            let wanted = ReadRequest { offset, below, max_bytes: 1 << 20, at_least_one: true };
            let Some(slice) = self.try_read(wanted) else { return false };
            let all: Vec<u8> = self.batches[*number..].iter().flat_map(Batch::to_vec).collect();
            let bytes = slice.records.load().unwrap();
            assert!(!bytes.is_empty() && all.starts_with(&bytes), "batch {number} is served wrong");
            true
        };
        (0..count).filter(is_served).collect()
    }

    pub(super) fn repair_from(&mut self, other: &Self) -> std::result::Result<(), Mismatch> {
        let mut reached = Offset(0);
        while let Some((mut repair, _)) = self.log.repair(reached) {
            reached = repair.offsets().end;
            while let Some(wanted) = repair.wanted() {
                match other.log.excerpt(wanted).unwrap().run().unwrap() {
                    Ok(excerpt) => {
                        let patch = self.log.patch(&mut repair, excerpt, 0)?;
                        patch.into_iter().for_each(|patch| patch.run().unwrap());
                    }
                    Err(until) => repair.skip_to(until),
                }
            }
            self.log.scrub_again(repair.segment());
        }
        self.scrub();
        if self.log.needs_rebuild() {
            let log = std::mem::replace(&mut self.log, Rig::new(1).log);
            self.log = log.rebuild(200, 0).unwrap();
        }
        Ok(())
    }
}
