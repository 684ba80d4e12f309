//! Reads a partition's records from the bucket, by offset and by time.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use penstock_core::batch::crc32c;
use penstock_core::metadata::{ManifestHead, ObjectId, Span};
use penstock_core::{Offset, PartitionId};
use penstock_storage::StorageError;
use penstock_storage::epochs::Epochs;
use penstock_storage::log::TimestampAndOffset;

use crate::format::{ChunkEntry, Entry, Index, SEGMENT, key};
use crate::{Chunk, Remote, RemoteError, Result};

/// How many chunks a reader may load ahead. At 30 ms a request, this many reach 500 MB/s.
const CHUNKS_AHEAD: usize = 16;

impl Remote {
    pub fn epochs(&self, partition: PartitionId, head: &ManifestHead) -> Result<Epochs> {
        Ok(self.manifest(partition, head)?.epochs.clone())
    }

    /// The chunk that stands for `offset`, which must lie within the manifest.
    pub fn chunk(
        &self,
        partition: PartitionId,
        head: &ManifestHead,
        offset: Offset,
    ) -> Result<Chunk> {
        let (manifest, mut segments) = (self.manifest(partition, head)?, Vec::new());
        let collect = |segment: &Entry| {
            segments.push(*segment);
            let bytes: u64 = segments[1..].iter().map(|it| it.span.bytes).sum();
            Ok((segments.len() > CHUNKS_AHEAD || bytes > (CHUNKS_AHEAD * self.chunk_bytes) as u64)
                .then_some(()))
        };
        self.find_segment(partition, &manifest, |span| span.end > offset, collect)?;
        let missing =
            || damaged(&key(partition, head.id, "manifest"), format!("it lacks offset {offset}"));
        let (segment, later) = segments.split_first().ok_or_else(missing)?;
        let index = self.load::<Index>(partition, segment.id)?;
        let rest = &index.chunks[index.chunks.partition_point(|it| it.end <= offset)..];
        let (entry, next) = rest.split_first().ok_or_else(missing)?;
        let mut chunk = self.download(partition, segment.id, entry, &index)?;
        // Of a later segment, only the first chunk is known.
        let short = later.iter().take_while(|it| it.span.bytes <= self.chunk_bytes as u64).count();
        let bases = next
            .iter()
            .map(|it| it.base)
            .chain(later.iter().take(short + 1).map(|it| it.span.base));
        chunk.ahead = bases.take(CHUNKS_AHEAD).collect();
        Ok(chunk)
    }

    fn download(
        &self,
        partition: PartitionId,
        segment: ObjectId,
        entry: &ChunkEntry,
        index: &Index,
    ) -> Result<Chunk> {
        let key = key(partition, segment, SEGMENT);
        let bytes =
            self.bucket.get(&key, Some(entry.position..entry.position + u64::from(entry.bytes)))?;
        self.counts.downloaded_bytes.fetch_add(bytes.len() as u64, Relaxed);
        let intact = (crc32c(&bytes) == entry.crc).then_some(bytes);
        intact
            .and_then(|bytes| Chunk::new(entry.base..entry.end, bytes, &index.aborted))
            .ok_or_else(|| {
                damaged(
                    &key,
                    format!("offsets {} to {} have a wrong checksum", entry.base, entry.end + -1),
                )
            })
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
                let chunk = self.download(partition, segment.id, entry, &index)?;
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
                            let chunk = self.download(partition, segment.id, entry, &index)?;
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
