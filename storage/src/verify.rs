//! Scans a segment's batches, verifies each one, and finds where damage ends.
//!
//! A batch's checksum omits its base offset, length and leader epoch. The base offset is checked
//! against the adjacent batches and the offset index, and the epoch against the log's epochs.

use std::io;
use std::ops::Range;

use penstock_core::batch::{HEADER_BYTES, Header};
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{LeaderEpoch, Offset};

use crate::disk::DiskFile;
use crate::epochs::{EpochBounds, Epochs};
use crate::error::is_unreadable;
use crate::index::{Indexes, OffsetEntry, entries_within, offset_entry};
use crate::segment::{self, Cursor, SCAN_BYTES, Summary, Wait};

/// How far to search for the true end of a batch whose length is damaged.
const LONGEST_BATCH_SOUGHT: u32 = 16 << 20;
/// How many apparent headers are tried as a damaged batch's end. Records may resemble headers.
const ENDS_TRIED: usize = 16;

/// What a log knows of one segment, which the segment's batches must agree with.
#[derive(Clone, Debug)]
pub(crate) struct Expected {
    pub base: Offset,
    pub size: u32,
    /// The segment's end offset, or `None` while recovery is still finding it.
    pub end: Option<Offset>,
    /// A batch may follow an offset gap only if it starts at or below this offset.
    pub gaps_below: Offset,
    /// The segment's epochs, or `None` if the log's list is unreliable. Epochs must then rise
    /// within `bounds`.
    pub epochs: Option<Epochs>,
    pub bounds: EpochBounds,
}

/// Bytes of a segment that hold no intact batch, and the offsets that they should hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damage {
    pub(crate) segment: Offset,
    pub(crate) bytes: Range<u32>,
    pub offsets: Range<Offset>,
    /// The offset index's entries within `bytes`.
    pub(crate) entries: Vec<OffsetEntry>,
    pub cause: String,
    /// Whether the node lacks permission to open the file, whose bytes may then be intact.
    pub is_forbidden: bool,
}

/// A boundary between two batches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Boundary {
    pub position: u32,
    /// The lowest offset at which the next batch may start.
    pub offset: Offset,
    /// Whether `offset` is where the previous batch ends, so that any later start is a gap.
    is_exact: bool,
    /// The lowest leader epoch that the next batch may have.
    epoch: LeaderEpoch,
}

pub(crate) struct Verifier<'a> {
    cursor: Cursor<'a>,
    expected: &'a Expected,
    /// The offset index, or the part of it that the scan will pass.
    entries: &'a [OffsetEntry],
    at: Boundary,
}

impl Boundary {
    /// The end of the batches that `summary` counts, the last of which has `epoch`.
    pub fn after(summary: &Summary, epoch: LeaderEpoch) -> Self {
        Self { position: summary.size, offset: summary.end, is_exact: true, epoch }
    }

    /// The boundary at `position` in the segment that starts at `base`.
    pub fn at(base: Offset, position: u32) -> Self {
        Self { position, offset: base, is_exact: position == 0, epoch: LeaderEpoch::NONE }
    }
}

impl Damage {
    pub(crate) fn start(&self) -> Boundary {
        Boundary { is_exact: true, ..Boundary::at(self.offsets.start, self.bytes.start) }
    }

    pub(crate) fn end(&self) -> Boundary {
        Boundary::at(self.offsets.end, self.bytes.end)
    }
}

/// Indexes a segment from its batches. Also returns its summary, and whether it has damage.
pub(crate) fn build_indexes(
    log: &dyn DiskFile,
    expected: &Expected,
    is_closed: bool,
    interval_bytes: u32,
) -> io::Result<(Indexes, Summary, bool)> {
    let (mut indexes, mut summary) = (Indexes::default(), Summary::empty(expected.base, 0));
    let (mut verifier, mut is_partial) = (Verifier::whole(log, expected, &[]), false);
    loop {
        match verifier.next_batch() {
            Ok(Some((header, _))) => indexes.add(&mut summary, &header, interval_bytes),
            Ok(None) => break,
            Err(fault) => {
                let damage = verifier.skip_damage(fault)?.expect("the segment's end is known");
                indexes.add_damage(&mut summary, damage.bytes.end, damage.offsets.end);
                is_partial = true;
            }
        }
    }
    if is_closed {
        indexes.note_newest(&summary);
    }
    Ok((indexes, summary, is_partial))
}

pub(crate) fn out_of_place(position: u32, header: &Header) -> io::Error {
    let (offset, epoch) = (header.base_offset(), header.leader_epoch());
    segment::damage(position, format!("a batch at offset {offset}, epoch {epoch} is out of place"))
}

impl<'a> Verifier<'a> {
    pub fn new(
        cursor: Cursor<'a>,
        expected: &'a Expected,
        entries: &'a [OffsetEntry],
        at: Boundary,
    ) -> Self {
        Self { cursor, expected, entries, at }
    }

    /// Creates a verifier that scans a whole segment through the page cache.
    pub fn whole(
        file: &'a dyn DiskFile,
        expected: &'a Expected,
        entries: &'a [OffsetEntry],
    ) -> Self {
        let cursor = Cursor::new(file, expected.size, SCAN_BYTES, Wait::Allowed);
        Self::new(cursor, expected, entries, Boundary::at(expected.base, 0))
    }

    /// The boundary that the scan has reached.
    pub fn boundary(&self) -> Boundary {
        self.at
    }

    pub fn move_to(&mut self, boundary: Boundary) {
        self.at = boundary;
    }

    pub fn cursor(&mut self) -> &mut Cursor<'a> {
        &mut self.cursor
    }

    /// Returns the next batch, or `None` at the segment's end. An error does not advance the scan.
    pub fn next_batch(&mut self) -> io::Result<Option<(Header, &[u8])>> {
        let position = self.at.position;
        if position >= self.expected.size {
            return Ok(None);
        }
        let header = self.check(self.at)?;
        self.at = Boundary {
            position: position + header.size() as u32,
            offset: header.next_offset(),
            is_exact: true,
            epoch: header.leader_epoch(),
        };
        let records =
            self.cursor.bytes(position + HEADER_BYTES as u32, header.size() - HEADER_BYTES);
        Ok(Some((header, records?)))
    }

    /// Skips the `known` damage at the scan's position, if all of that damage lies below `wanted`.
    /// Returns whether the scan can continue.
    pub fn pass_known(&mut self, known: &[Damage], wanted: Offset) -> bool {
        match known.iter().find(|damage| damage.bytes.contains(&self.at.position)) {
            Some(damage) if damage.offsets.end > wanted => return false,
            Some(damage) => self.at = damage.end(),
            None => {}
        }
        true
    }

    /// The header of the batch at a boundary, if that batch is intact.
    fn check(&mut self, at: Boundary) -> io::Result<Header> {
        let Expected { base, size, end, gaps_below, epochs, bounds } = self.expected;
        let position = at.position;
        let header = self.cursor.header(position)?;
        let (first, epoch) = (header.base_offset(), header.leader_epoch());
        let out_of_place = || Err(out_of_place(position, &header));
        if first > at.offset && is_removed(Rule::GapCheck) {
            return self.cursor.records(position, &header).map(|_| header);
        }
        // The offset index counts from the segment's base, in 32 bits.
        let latest = Offset(base.0.saturating_add(u32::MAX.into()));
        if !(at.offset..=latest).contains(&first)
            || !header.has_sound_span()
            || i64::from(header.last_offset_delta()) > latest - first
        {
            return out_of_place();
        }
        let past = position + header.size() as u32;
        let is_indexed = match entries_within(self.entries, position..past) {
            [] => false,
            [entry] if offset_entry(entry) == (header.last_offset() - *base, position) => true,
            _ => return out_of_place(),
        };
        let follows_gap = first > at.offset;
        let overruns =
            |end| header.next_offset() > end || (past == *size && header.next_offset() < end);
        let has_wrong_epoch = match epochs {
            Some(epochs) => epochs.at(first) != epoch,
            None => {
                let next = || self.cursor.header(past).ok().map(|next| next.leader_epoch());
                epoch < at.epoch
                    || !bounds.allow(epoch, first)
                    || (!bounds.repaired.contains(base) && bounds.has_ended(epoch, first, next))
            }
        };
        if (follows_gap && at.is_exact && first > *gaps_below)
            || end.is_some_and(overruns)
            || has_wrong_epoch
        {
            return out_of_place();
        }
        // Only later batches can show that an offset or an epoch was raised by damage.
        if follows_gap
            && !is_indexed
            && let Ok(next) = self.cursor.header(past)
            && (at.offset..header.next_offset()).contains(&next.base_offset())
        {
            return out_of_place();
        }
        if epochs.is_none() && epoch > at.epoch && self.epoch_falls_back(past, &header, at.epoch) {
            return out_of_place();
        }
        self.cursor.records(position, &header)?;
        Ok(header)
    }

    /// Whether the batch at `position` and the next one, if any, have an epoch that is lower than
    /// `header`'s and at least `before`.
    fn epoch_falls_back(&mut self, position: u32, header: &Header, before: LeaderEpoch) -> bool {
        let Ok(next) = self.cursor.header(position) else { return false };
        let after = self.cursor.header(position + next.size() as u32).unwrap_or(next);
        let earlier = before.max(LeaderEpoch(0))..header.leader_epoch();
        next.base_offset() >= header.next_offset()
            && [next, after].iter().all(|later| earlier.contains(&later.leader_epoch()))
    }

    /// Advances the scan from the batch that caused `fault` to the next intact batch, or to the
    /// segment's end. Returns `None` if no intact batch follows and the end is not known.
    pub fn skip_damage(&mut self, fault: io::Error) -> io::Result<Option<Damage>> {
        if !is_unreadable(&fault) {
            return Err(fault);
        }
        let Boundary { position, offset, .. } = self.at;
        let end = self.expected.end.map(|end| (self.expected.size, end));
        let Some((past, resumes)) = self.next_intact()?.or(end) else { return Ok(None) };
        self.at = Boundary { position: past, offset: resumes, is_exact: true, ..self.at };
        Ok(Some(Damage {
            segment: self.expected.base,
            bytes: position..past,
            offsets: offset..resumes,
            entries: entries_within(self.entries, position..past).into(),
            cause: fault.to_string(),
            is_forbidden: false,
        }))
    }

    /// The position and base offset of the first intact batch past the damaged one. The search
    /// follows only lengths, checksums and the index, so it never mistakes a record for a batch.
    fn next_intact(&mut self) -> io::Result<Option<(u32, Offset)>> {
        let (from, size) = (self.at.position, self.expected.size);
        let later = entries_within(self.entries, from + 1..size);
        let mut position = from;
        for limit in later.iter().map(|entry| offset_entry(entry).1).chain([size]) {
            let is_first = position == from;
            while let Some(next) = self.end_by_length(position).filter(|next| *next < limit) {
                if let found @ Some(_) = self.intact_at(next)? {
                    return Ok(found);
                }
                position = next;
            }
            let true_end = if is_first { self.end_by_checksum(from, limit) } else { None };
            for next in true_end.into_iter().chain((limit < size).then_some(limit)) {
                if let found @ Some(_) = self.intact_at(next)? {
                    return Ok(found);
                }
            }
            position = limit;
        }
        Ok(None)
    }

    fn intact_at(&mut self, position: u32) -> io::Result<Option<(u32, Offset)>> {
        let at = Boundary { position, offset: self.at.offset + 1, is_exact: false, ..self.at };
        match self.check(at) {
            Ok(header) => Ok(Some((position, header.base_offset()))),
            Err(fault) if is_unreadable(&fault) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Where the batch at `position` ends, unless its length is the damaged part.
    fn end_by_length(&mut self, position: u32) -> Option<u32> {
        let size = Header::stated_size(self.cursor.bytes(position, HEADER_BYTES).ok()?)?;
        position.checked_add(size.try_into().ok()?)
    }

    /// Where the batch at `position` ends, if its length is the only damaged part.
    fn end_by_checksum(&mut self, position: u32, limit: u32) -> Option<u32> {
        let size = (limit - position).min(LONGEST_BATCH_SOUGHT);
        let lowest = self.at.offset.0;
        let bytes = self.cursor.bytes(position, size as usize).ok()?;
        let is_header = |at: &usize| {
            let header = Header::read(&bytes[*at..]).ok().flatten();
            let ahead = header.and_then(|header| header.base_offset().0.checked_sub(lowest));
            ahead.is_some_and(|ahead| (1..=u32::MAX.into()).contains(&ahead))
        };
        let mut ends = (HEADER_BYTES..bytes.len()).filter(is_header).take(ENDS_TRIED);
        ends.find(|end| Header::checksum_holds(&bytes[..*end])).map(|end| position + end as u32)
    }
}
