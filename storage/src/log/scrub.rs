//! Scrubbing, which reads a segment from the device, bypassing the page cache, and verifies every
//! batch. A scrub runs in steps, so that the caller can limit its rate.

use std::io::ErrorKind::PermissionDenied;

use penstock_core::Offset;

use super::Log;
use super::damage::SegmentView;
use crate::disk::{Access, File};
use crate::segment::{Cursor, SCAN_BYTES, Wait};
use crate::verify::{Boundary, Damage, Verifier};
use crate::{AtPath, Result, StorageError};

const STEP_BYTES: u32 = 1 << 20;

/// The remaining work of one segment's scrub.
#[derive(Debug)]
pub struct Scrub {
    view: SegmentView,
    /// The log's compaction serial when the scrub began. A later compaction invalidates the scrub.
    serial: u64,
    is_suspect: bool,
    file: Option<File>,
    at: Boundary,
    found: Vec<Damage>,
    step_bytes: u32,
}

/// The result of one step of a scrub.
#[derive(Debug)]
pub enum Scrubbed {
    /// The scrub has more steps to run.
    Unfinished(Box<Scrub>),
    /// The scrub is done, with the new damage and the number of offsets that are damaged no longer.
    Finished { found: Vec<Damage>, healed: i64 },
}

impl Log {
    /// Starts a scrub of a suspect segment, if there is one and no segment swap is pending.
    pub fn scrub_suspect(&self) -> Option<Box<Scrub>> {
        let base = *self.faults.as_ref()?.suspects.first()?;
        self.scrub(self.segment_at(base), true)
    }

    /// Whether any segment was last scrubbed, or else created, at or before `due_ms`.
    pub fn needs_scrub(&self, due_ms: i64) -> bool {
        self.first_due(due_ms).is_some()
    }

    pub fn scrub_due(&self, due_ms: i64) -> Option<Box<Scrub>> {
        self.scrub(self.first_due(due_ms)?, false)
    }

    fn first_due(&self, due_ms: i64) -> Option<usize> {
        let due = self.segments.iter().enumerate();
        let due = due.filter(|(_, one)| one.summary.size > 0 && one.scrubbed_ms <= due_ms);
        due.min_by_key(|(_, segment)| segment.scrubbed_ms).map(|(at, _)| at)
    }

    fn scrub(&self, at: usize, is_suspect: bool) -> Option<Box<Scrub>> {
        if self.swapping.is_some() {
            return None;
        }
        let (view, serial) = (self.view(at), self.compaction.serial);
        let (at, found) = (Boundary::at(view.expected.base, 0), Vec::new());
        Some(Box::new(Scrub { view, serial, is_suspect, file: None, at, found, step_bytes: 0 }))
    }

    /// Applies a step's result. The log must not have been truncated since the scrub began.
    pub fn scrubbed(&mut self, mut scrub: Box<Scrub>, wall_ms: i64) -> Scrubbed {
        let base = scrub.view.expected.base;
        let Some(at) = self.find_segment(base).filter(|_| scrub.serial == self.compaction.serial)
        else {
            return Scrubbed::Finished { found: Vec::new(), healed: 0 };
        };
        if !scrub.has_ended() {
            return Scrubbed::Unfinished(scrub);
        }
        let before = self.damage_in(base).to_vec();
        let is_closed = at + 1 < self.segments.len();
        let segment = &mut self.segments[at];
        // A truncation into damage leaves surplus bytes without offsets once the rest is repaired.
        let is_surplus = |last: &mut Damage| is_closed && last.offsets.start == segment.summary.end;
        if let Some(surplus) = scrub.found.pop_if(is_surplus) {
            segment.summary.size = surplus.bytes.start;
        }
        segment.scrubbed_ms = wall_ms;
        before.iter().chain(&scrub.found).for_each(|it| segment.mark_unverified(it.bytes.clone()));
        // Roll a damaged active segment, or a restored backup would replace a file being written.
        self.wants_roll |= !is_closed && !scrub.found.is_empty();
        self.scrubs += 1;
        if before.is_empty() && scrub.found.is_empty() && !scrub.is_suspect {
            return Scrubbed::Finished { found: Vec::new(), healed: 0 };
        }
        // The scrub opened the file by name, which may now refer to a restored file. Reopen it.
        (self.segments[at].file, self.segments[at].cache_hints) = Default::default();
        let faults = self.faults_mut();
        faults.suspects.remove(&base);
        let first = faults.damage.partition_point(|damage| damage.segment < base);
        faults.damage.splice(first..first + before.len(), scrub.found.iter().cloned());
        self.forget_faults(|_| false);
        let outside = |some: &[Damage], others: &[Damage]| -> Vec<i64> {
            let others: rangemap::RangeSet<Offset> = others.iter().map(Damage::span).collect();
            let count = |one: &Damage| others.gaps(&one.span()).map(|it| it.end - it.start).sum();
            some.iter().map(count).collect()
        };
        let healed = outside(&before, &scrub.found).into_iter().sum();
        let news = outside(&scrub.found, &before);
        let found = scrub.found.into_iter().zip(news).filter(|(_, new)| *new > 0);
        Scrubbed::Finished { found: found.map(|(damage, _)| damage).collect(), healed }
    }
}

impl Damage {
    /// The damaged offsets, as a range that is never empty.
    fn span(&self) -> std::ops::Range<Offset> {
        self.offsets.start..self.offsets.end.max(self.offsets.start + 1)
    }
}

impl Scrub {
    /// Whether the segment is known or suspected to be damaged, so that readers await the result.
    pub fn is_urgent(&self) -> bool {
        self.is_suspect || !self.found.is_empty()
    }

    pub fn has_ended(&self) -> bool {
        self.at.position >= self.view.expected.size
    }

    /// How many bytes the last step verified.
    pub fn step_bytes(&self) -> u32 {
        self.step_bytes
    }

    /// Runs one step. Blocks. An error is never the segment's fault, since damage is a result.
    pub fn run(mut self: Box<Self>) -> Result<Box<Self>> {
        self.view.load_entries();
        let (from, path) = (self.at.position, self.view.path());
        let file = match self.file.take().map_or_else(|| self.open(), Ok) {
            Ok(file) => file,
            Err(error) if error.unreadable_file().is_some() => return Ok(self.lose_all(&error)),
            Err(error) => return Err(error),
        };
        let expected = &self.view.expected;
        let cursor = Cursor::new(&*file, expected.size, SCAN_BYTES, Wait::Direct);
        let mut verifier = Verifier::new(cursor, expected, self.view.entries(), self.at);
        while verifier.boundary().position < from.saturating_add(STEP_BYTES).min(expected.size) {
            if let Err(fault) = verifier.next_batch() {
                self.found.extend(verifier.skip_damage(fault).at("read", &path)?);
            }
        }
        self.at = verifier.boundary();
        drop(verifier);
        (self.file, self.step_bytes) = (Some(file), self.at.position - from);
        Ok(self)
    }

    fn open(&self) -> Result<File> {
        let file = self.view.disk.open(&self.view.path(), Access::Direct)?;
        // The fault may be only in the cached pages, in which case evicting them cures it.
        if self.is_suspect {
            file.evict(0..self.view.expected.size.into());
        }
        Ok(file)
    }

    fn lose_all(mut self: Box<Self>, error: &StorageError) -> Box<Self> {
        let expected = &self.view.expected;
        let damage = Damage {
            segment: expected.base,
            bytes: 0..expected.size,
            offsets: expected.base..expected.end.unwrap_or(expected.base),
            entries: self.view.entries().into(),
            cause: error.to_string(),
            is_forbidden: matches!(error, StorageError::Io { cause, .. } if cause.kind() == PermissionDenied),
        };
        self.at = damage.end();
        self.found.extend((expected.size > 0).then_some(damage));
        self
    }
}
