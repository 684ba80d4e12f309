//! Recovers the batches past a log's recovery point.
//!
//! A crash tears only the end of the log, or leaves runs of zeros where pages never reached the
//! disk. The log is truncated there. Any other fault that intact batches follow is damage, and
//! stays to be repaired. Truncated bytes are saved in a `.kept` file unless they are plainly torn.
//!
//! When a sync fails, Linux marks the pages clean and keeps serving them. The next process reads
//! bytes that the disk lacks, and its sync writes nothing. So recovery rewrites what it recovers.

use std::io;
use std::ops::Range;
use std::path::Path;

use penstock_core::batch::{HEADER_BYTES, Header};
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{LeaderEpoch, Offset};

use super::{Log, Segment, kept_files};
use crate::disk::{Access, DiskFile, SECTOR_BYTES};
use crate::epochs::EpochBounds;
use crate::index::{IndexChecksums, Indexes};
use crate::segment::{self, Cursor, SCAN_BYTES, Summary};
use crate::verify::{Boundary, Damage, Expected, Verifier, out_of_place};
use crate::{AtPath, Result, StorageError};

/// A longer tail is never checked for being torn, and is always saved in a `.kept` file.
const MAX_TORN_BYTES: u64 = 16 << 20;
/// This many zeros at the end of a sector may be a write that never reached the disk.
const HOLE_BYTES: usize = 8;

pub(super) struct Tail<'a> {
    pub log: &'a mut Log,
    pub interval_bytes: u32,
    pub wall_ms: i64,
    /// The partition's current leader epoch, which no batch can exceed.
    pub leader_epoch: LeaderEpoch,
    /// Whether `leader-epoch-checkpoint` lists every epoch that has begun in this log.
    pub are_epochs_announced: bool,
    /// The log's bound on offset gaps, or `None` if the checkpoint does not record it.
    pub gaps_below: Option<Offset>,
    /// The checkpoint's error, if the checkpoint is unreadable.
    pub lost_checkpoint: Option<&'a StorageError>,
    pub is_in_sync: bool,
    /// The first offset of the damage that directly precedes the next batch.
    pub damage_start: Option<Offset>,
    pub has_met_gap: bool,
}

impl Tail<'_> {
    /// Recovers the segments at `bases`, the first of which may be the checkpoint's last.
    pub fn read(&mut self, bases: &[Offset]) -> Result<()> {
        let last_stored = self.log.segments.last().map(|last| last.summary.base);
        let mut has_changed = false;
        for (at, &base) in bases.iter().enumerate() {
            let end = self.log.segments.last().map_or(self.log.synced_end, |last| last.summary.end);
            if Some(base) != last_stored {
                if base != end {
                    self.set_aside(base, end)?;
                    has_changed = true;
                    continue;
                }
                let summary = Summary::empty(base, self.wall_ms);
                self.log.segments.push(Segment::new(summary, IndexChecksums::default()));
            }
            has_changed |= self.read_segment(bases.get(at + 1).copied())?;
        }
        // Without this sync, a second crash could bring back the old tail behind new batches.
        if has_changed { self.log.disk.sync_dir(&self.log.dir) } else { Ok(()) }
    }

    /// Reads the rest of the last segment, and returns whether the segment had to be truncated.
    fn read_segment(&mut self, next_base: Option<Offset>) -> Result<bool> {
        let at = self.log.segments.len() - 1;
        let mut opener = self.log.opener(at, self.interval_bytes);
        let (path, mut summary) = (opener.path(), opener.summary);
        let file = self.log.disk.open(&path, Access::Write)?;
        let size = file.size().at("read", &path)?;
        if size > 0 && size == summary.size.into() {
            return Ok(false);
        }
        (opener.file, opener.needs_indexes) = (Some(file.clone()), summary.size > 0);
        opener.is_closed = false;
        let opened = opener.run()?;
        if opened.is_partly_indexed {
            self.log.mark_partly_indexed(summary.base);
        }
        let mut indexes = opened.indexes.unwrap_or_default();
        let fault = match self.scan(&*file, size, next_base, &mut summary, &mut indexes) {
            Err(fault) if fault.kind() == io::ErrorKind::InvalidData => Some(fault),
            other => other.map(|()| None).at("read", &path)?,
        };
        if let Some(fault) = &fault {
            self.truncate((&path, &*file), summary.size.into()..size, summary.end, fault)?;
        }
        if next_base.is_some() {
            indexes.note_newest(&summary);
        }
        indexes.store(&*self.log.disk, &self.log.dir, summary.base);
        let segment = &mut self.log.segments[at];
        // Without a checkpoint the whole log is read. Nearly all was synced, so skip the rewrite.
        if self.lost_checkpoint.is_none() && !is_removed(Rule::RewrittenTail) {
            write_again(&*file, segment.summary.size..summary.size).at("write", &path)?;
        }
        (segment.summary, segment.stored) = (summary, indexes.checksums());
        Ok(fault.is_some())
    }

    fn scan(
        &mut self,
        file: &dyn DiskFile,
        size: u64,
        next_base: Option<Offset>,
        summary: &mut Summary,
        indexes: &mut Indexes,
    ) -> io::Result<()> {
        let expected = Expected {
            base: summary.base,
            size: size.min(i32::MAX as u64) as u32,
            end: None,
            gaps_below: self.gaps_below.unwrap_or(Offset(i64::MAX)),
            epochs: None,
            bounds: EpochBounds { latest: LeaderEpoch(i32::MAX), ..self.log.epoch_bounds.clone() },
        };
        let mut verifier = Verifier::whole(file, &expected, &[]);
        verifier.move_to(Boundary::after(summary, self.log.epochs.latest()));
        while u64::from(summary.size) < size {
            let at = verifier.boundary();
            let batch = match self.doubtful_at(&mut verifier, summary, next_base) {
                Some(header) => Err(out_of_place(at.position, &header)),
                None => verifier.next_batch().and_then(|batch| {
                    batch.ok_or_else(|| segment::damage(at.position, "the file is too long"))
                }),
            };
            let (header, records) = match batch {
                Ok(batch) => batch,
                Err(fault) if fault.kind() == io::ErrorKind::InvalidData => {
                    let damage = damage_at(&mut verifier, &expected, fault, next_base)?;
                    indexes.add_damage(summary, damage.bytes.end, damage.offsets.end);
                    self.note(damage);
                    continue;
                }
                Err(error) => return Err(error),
            };
            let (offset, epoch) = (header.base_offset(), header.leader_epoch());
            if offset > summary.end && is_removed(Rule::RecordedGaps) {
                return Err(out_of_place(at.position, &header));
            } else if offset > summary.end {
                self.log.allow_gaps_below(offset);
                self.has_met_gap = true;
            }
            self.log.transactions.add(&header, records, self.wall_ms);
            indexes.add(summary, &header, self.interval_bytes);
            match self.damage_start.take() {
                Some(start) => {
                    let recorded = &self.log.epoch_bounds.recorded;
                    self.log.epochs.add_after_damage(epoch, start..offset, recorded);
                }
                None => _ = self.log.epochs.add(epoch, offset),
            }
            self.log.producers.add(&header, self.wall_ms);
        }
        Ok(())
    }

    /// Returns the next batch's header if no later header confirms it, and the batch starts an
    /// epoch that has not begun, overlaps the next segment, or follows an unexplained gap.
    fn doubtful_at(
        &self,
        verifier: &mut Verifier,
        summary: &Summary,
        next_base: Option<Offset>,
    ) -> Option<Header> {
        let header = verifier.cursor().header(summary.size).ok()?;
        let (offset, span) = (header.base_offset(), i64::from(header.last_offset_delta()) + 1);
        let end = Offset(offset.0.saturating_add(span));
        let is_gap_unexplained =
            self.gaps_below.is_none() && !self.has_met_gap && next_base != Some(end);
        let epoch = header.leader_epoch();
        let is_unannounced = self.are_epochs_announced
            && next_base.is_none()
            && !self.log.epoch_bounds.recorded.contains(epoch);
        let is_doubtful = (epoch > self.log.epochs.latest()
            && (epoch > self.leader_epoch || is_unannounced))
            || (offset > summary.end
                && (is_gap_unexplained || next_base.is_some_and(|next| next < end)));
        (is_doubtful && verifier.cursor().header(summary.size + header.size() as u32).is_err())
            .then_some(header)
    }

    fn note(&mut self, damage: Damage) {
        self.damage_start.get_or_insert(damage.offsets.start);
        self.log.mark_undecided(damage.offsets);
        self.log.mark_partly_indexed(damage.segment);
    }

    fn truncate(
        &mut self,
        (path, file): (&Path, &dyn DiskFile),
        bytes: Range<u64>,
        end: Offset,
        fault: &io::Error,
    ) -> Result<()> {
        self.check_truncation_is_safe(path, fault)?;
        let (size, name) = (bytes.end - bytes.start, path.display());
        if is_plainly_torn(file, &bytes).at("read", path)? {
            tracing::warn!(
                "truncated a torn tail of {size} bytes from {name}, which now ends before offset \
                 {end}: {fault}"
            );
        } else {
            let kept = self.log.keep((path, file), bytes.clone(), end, self.wall_ms)?;
            tracing::warn!(
                "truncated {size} bytes from {name}, which now ends before offset {end}: {fault}. \
                 They may be damaged rather than torn, and are kept in {}",
                kept.display()
            );
        }
        file.set_size(bytes.start).at("truncate", path)?;
        file.sync().synced(path)
    }

    /// Removes a segment from the log, because the previous segment does not end where it starts.
    fn set_aside(&mut self, base: Offset, end: Offset) -> Result<()> {
        let (disk, dir) = (self.log.disk.clone(), self.log.dir.clone());
        let path = segment::path(&dir, base, segment::LOG);
        let cause = format!("the log before it ends at offset {end}");
        self.check_truncation_is_safe(&path, &cause)?;
        if disk.open(&path, Access::Read)?.size().at("read", &path)? > 0 {
            let kept = kept_files::path(&dir, base, self.wall_ms);
            disk.rename(&path, &kept)?;
            let (name, kept_name) = (path.display(), kept.display());
            tracing::warn!(
                "removed {name} from its log, because {cause}; the file is kept as {kept_name}"
            );
            self.log.kept.push((base, kept));
        }
        segment::remove(&*disk, &dir, base)
    }

    /// Fails if the checkpoint is lost and the replica is in sync. A truncation may then remove
    /// synced records, which is safe only if the cluster does not rely on this log.
    fn check_truncation_is_safe(&self, path: &Path, fault: &dyn std::fmt::Display) -> Result<()> {
        match self.lost_checkpoint.filter(|_| self.is_in_sync) {
            Some(lost) => Err(StorageError::damaged(path, format!("{fault}; and {lost}"))),
            None => Ok(()),
        }
    }
}

/// Returns the damage that caused `fault`, and moves the verifier past it. Returns the fault itself
/// if a crash explains it or no batch follows it.
fn damage_at(
    verifier: &mut Verifier,
    expected: &Expected,
    fault: io::Error,
    next_base: Option<Offset>,
) -> io::Result<Damage> {
    let (Boundary { position, offset, .. }, cause) = (verifier.boundary(), fault.to_string());
    let within = verifier.skip_damage(io::Error::new(fault.kind(), cause.clone()))?;
    let (cursor, left) = (verifier.cursor(), (expected.size - position) as usize);
    let mut is_last_batch = || {
        cursor.bytes(position, HEADER_BYTES).is_ok_and(|it| Header::stated_size(it) == Some(left))
            || (left as u64 <= MAX_TORN_BYTES
                && cursor.bytes(position, left).is_ok_and(Header::checksum_holds))
    };
    let at_end = next_base.filter(|next| *next > offset && is_last_batch()).map(|next| Damage {
        segment: expected.base,
        bytes: position..expected.size,
        offsets: offset..next,
        entries: Vec::new(),
        cause,
        is_forbidden: false,
    });
    match within.or(at_end) {
        Some(damage) if !has_hole(verifier.cursor(), &damage, expected.size)? => Ok(damage),
        _ => Err(fault),
    }
}

/// Rewrites bytes in place, which dirties their pages for the next sync.
fn write_again(file: &dyn DiskFile, bytes: Range<u32>) -> io::Result<()> {
    let mut buffer = vec![0; SCAN_BYTES.min(bytes.len())];
    bytes.clone().step_by(SCAN_BYTES).try_for_each(|position| {
        let piece = &mut buffer[..SCAN_BYTES.min((bytes.end - position) as usize)];
        file.read_at(piece, position.into())?;
        file.write_at(piece, position.into())
    })
}

/// Whether the bytes have a run of zeros such as a power loss leaves. Records may hold zeros too,
/// so a batch that is within one bit of its checksum has no hole.
fn has_hole(cursor: &mut Cursor, damage: &Damage, file_size: u32) -> io::Result<bool> {
    let bytes = &damage.bytes;
    // The checksum omits a batch's first fields, so it holds over a hole that ends within them.
    let lead = (SECTOR_BYTES - bytes.start as usize % SECTOR_BYTES).min(bytes.len());
    let length = (bytes.len() as u32).saturating_sub(12);
    let fields = damage.offsets.start.0.to_be_bytes().into_iter().chain(length.to_be_bytes());
    if fields.take(lead).map(u8::count_ones).sum::<u32>() > 1
        && cursor.bytes(bytes.start, lead)?.iter().all(|byte| *byte == 0)
    {
        return Ok(true);
    }
    if Header::is_within_one_bit(cursor.bytes(bytes.start, bytes.len())?) {
        return Ok(false);
    }
    // A hole may run on into the next batch's base offset, which starts with zeros anyway.
    let end = bytes.end.saturating_add(size_of::<Offset>() as u32).min(file_size);
    let (start, mut zeros) = (bytes.start as usize, 0);
    for (at, byte) in (start..).zip(cursor.bytes(bytes.start, (end - bytes.start) as usize)?) {
        zeros = if *byte == 0 { zeros + 1 } else { 0 };
        // A header has zeros of its own, such as those of a small producer id.
        let is_in_header = zeros <= at - start && at < start + HEADER_BYTES;
        // Past the batch's end, count only a run of zeros that began well within the batch.
        let own = zeros.saturating_sub((at + 1).saturating_sub(bytes.end as usize));
        if (at + 1) % SECTOR_BYTES == 0 && own >= HOLE_BYTES && !is_in_header {
            return Ok(true);
        }
    }
    // A hole that ends with the file may be short. A record's last byte is often zero anyway.
    Ok(bytes.end == file_size && zeros > 1)
}

/// Whether a file's last bytes are all zeros, or the start of a batch whose rest was never written.
fn is_plainly_torn(file: &dyn DiskFile, bytes: &Range<u64>) -> io::Result<bool> {
    if bytes.end - bytes.start > MAX_TORN_BYTES {
        return Ok(false);
    }
    let mut rest = vec![0; (bytes.end - bytes.start) as usize];
    file.read_at(&mut rest, bytes.start)?;
    Ok(match Header::read(&rest) {
        Ok(None) => true,
        Ok(Some(header)) => header.size() > rest.len() && !Header::checksum_holds(&rest),
        Err(_) => rest.iter().all(|byte| *byte == 0),
    })
}
