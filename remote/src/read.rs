//! Reads a partition's records from the bucket, by offset and by time.

use std::ops::Range;
use std::path::Path;
use std::slice::from_ref;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use penstock_core::batch::crc32c;
use penstock_core::metadata::{ManifestHead, ObjectId, Span};
use penstock_core::{Offset, PartitionId};
use penstock_storage::StorageError;
use penstock_storage::epochs::Epochs;
use penstock_storage::log::TimestampAndOffset;

use crate::format::{ChunkEntry, Entry, Index, SEGMENT, key};
use crate::{Chunk, Remote, RemoteError, Result};

/// Chunks are loaded ahead in runs of this many, with one request for each run.
pub const RUN_CHUNKS: usize = 8;
/// How many runs a reader may load ahead: at first, and once it has reached such a run.
const FIRST_RUNS_AHEAD: usize = 3;
const RUNS_AHEAD: usize = 12;

/// The offsets of each run of `index` from the chunk `from` on. Runs start at multiples of their length.
fn runs(index: &Index, from: usize) -> impl Iterator<Item = Range<Offset>> {
    let (first, rest) = index.chunks[from..]
        .split_at(from.next_multiple_of(RUN_CHUNKS).min(index.chunks.len()) - from);
    let runs = [first].into_iter().chain(rest.chunks(RUN_CHUNKS));
    runs.filter_map(|run| Some(run.first()?.base..run.last()?.end))
}

impl Remote {
    pub fn epochs(&self, partition: PartitionId, head: &ManifestHead) -> Result<Epochs> {
        Ok(self.manifest(partition, head)?.epochs.clone())
    }

    /// The chunk that stands for `offset`, which must lie within the manifest. A load that `is_ahead` of
    /// its reader has the rest of that chunk's run too.
    pub fn chunks(
        &self,
        partition: PartitionId,
        head: &ManifestHead,
        offset: Offset,
        is_ahead: bool,
    ) -> Result<Vec<Chunk>> {
        let (manifest, mut segments) = (self.manifest(partition, head)?, Vec::new());
        let (run_bytes, wanted) = (
            (RUN_CHUNKS * self.chunk_bytes) as u64,
            if is_ahead { RUNS_AHEAD } else { FIRST_RUNS_AHEAD },
        );
        let collect = |segment: &Entry| {
            segments.push(*segment);
            let later: u64 = segments[1..].iter().map(|it| it.span.bytes.div_ceil(run_bytes)).sum();
            Ok((later >= wanted as u64).then_some(()))
        };
        self.find_segment(partition, &manifest, |span| span.end > offset, collect)?;
        let missing =
            || damaged(&key(partition, head.id, "manifest"), format!("it lacks offset {offset}"));
        let (segment, later) = segments.split_first().ok_or_else(missing)?;
        let index = self.load::<Index>(partition, segment.id)?;
        let first = index.chunks.partition_point(|it| it.end <= offset);
        let end = (first + 1)
            .next_multiple_of(if is_ahead { RUN_CHUNKS } else { 1 })
            .min(index.chunks.len());
        let entries =
            Some(&index.chunks[first..end]).filter(|it| !it.is_empty()).ok_or_else(missing)?;
        let mut chunks = self.download(partition, segment.id, entries, &index)?;
        let mut ahead = Vec::from_iter(runs(&index, end).take(wanted));
        for Entry { id, span } in later {
            // A reader that is waiting gets its chunk without the request for another index.
            let needs_index = ahead.len() < wanted && span.bytes > run_bytes;
            match (needs_index && is_ahead).then(|| self.load::<Index>(partition, *id)) {
                Some(Ok(index)) => ahead.extend(runs(&index, 0)),
                _ if needs_index => {
                    ahead.push(span.base..span.base + 1);
                    break;
                }
                _ => ahead.push(span.base..span.end),
            }
        }
        ahead.truncate(wanted);
        chunks.iter_mut().for_each(|chunk| chunk.ahead.clone_from(&ahead));
        Ok(chunks)
    }

    /// Downloads consecutive chunks of a segment.
    fn download(
        &self,
        partition: PartitionId,
        segment: ObjectId,
        entries: &[ChunkEntry],
        index: &Index,
    ) -> Result<Vec<Chunk>> {
        let (key, sizes) = (
            key(partition, segment, SEGMENT),
            Vec::from_iter(entries.iter().map(|it| it.bytes as usize)),
        );
        let pieces = self.bucket.get_pieces(&key, entries[0].position, &sizes)?;
        let chunk = |(entry, bytes): (&ChunkEntry, Bytes)| {
            self.counts.downloaded_bytes.fetch_add(bytes.len() as u64, Relaxed);
            let (first, last) = (entry.base, entry.end + -1);
            let intact = (crc32c(&bytes) == entry.crc).then_some(bytes);
            let chunk =
                intact.and_then(|bytes| Chunk::new(entry.base..entry.end, bytes, &index.aborted));
            chunk.ok_or_else(|| {
                damaged(&key, format!("offsets {first} to {last} have a wrong checksum"))
            })
        };
        let mut chunks = entries.iter().zip(pieces).map(chunk);
        // Damage in a later chunk is the error of that chunk's own load.
        let first = chunks.next().expect("there is an entry")?;
        Ok([first].into_iter().chain(chunks.map_while(Result::ok)).collect())
    }

    /// The first record at or after both `timestamp` and `from`.
    pub fn find_time(
        &self,
        partition: PartitionId,
        head: &ManifestHead,
        timestamp: i64,
        from: Offset,
    ) -> Result<Option<TimestampAndOffset>> {
        let manifest = self.manifest(partition, head)?;
        let may_have = |span: &Span| span.end > from && span.max_timestamp >= timestamp;
        self.find_segment(partition, &manifest, may_have, |segment| {
            let index = self.load::<Index>(partition, segment.id)?;
            for entry in
                index.chunks.iter().filter(|it| it.end > from && it.max_timestamp >= timestamp)
            {
                let chunk =
                    self.download(partition, segment.id, from_ref(entry), &index)?.remove(0);
                if let found @ Some(_) =
                    chunk.times(from, timestamp).find(|it| it.timestamp >= timestamp)
                {
                    return Ok(found);
                }
            }
            Ok(None)
        })
    }

    /// The first record with the greatest timestamp among those at or after `from`.
    pub fn find_greatest_time(
        &self,
        partition: PartitionId,
        head: &ManifestHead,
        from: Offset,
    ) -> Result<Option<TimestampAndOffset>> {
        let manifest = self.manifest(partition, head)?;
        let whole =
            manifest.pages.iter().chain(&manifest.segments).filter(|it| it.span.base > from);
        let mut greatest = whole.map(|it| it.span.max_timestamp).fold(0, i64::max);
        // Only the page, the segment and the chunk that hold `from` need a closer look. Even
        // those that start there may begin with a batch that has earlier records.
        let end = manifest
            .pages
            .iter()
            .map(|it| it.span.end)
            .find(|end| *end > from)
            .unwrap_or(head.all.end);
        self.find_segment(
            partition,
            &manifest,
            |span| span.end > from && span.base < end,
            |segment| {
                if segment.span.base > from {
                    greatest = greatest.max(segment.span.max_timestamp);
                    return Ok(None::<()>);
                }
                let index = self.load::<Index>(partition, segment.id)?;
                for entry in index.chunks.iter().filter(|it| it.end > from) {
                    greatest = match entry.base > from {
                        true => greatest.max(entry.max_timestamp),
                        false => {
                            let chunk = self
                                .download(partition, segment.id, from_ref(entry), &index)?
                                .remove(0);
                            chunk
                                .times(from, greatest)
                                .map(|it| it.timestamp)
                                .fold(greatest, i64::max)
                        }
                    };
                }
                Ok(None)
            },
        )?;
        self.find_time(partition, head, greatest, from)
    }
}

fn damaged(key: &str, what: String) -> RemoteError {
    RemoteError::Unreadable(StorageError::damaged(Path::new(key), what))
}
