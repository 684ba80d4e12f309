//! Writes a partition's next manifest, which drops expired segments and may add a new one.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use penstock_core::batch::crc32c;
use penstock_core::metadata::{ManifestHead, ObjectId, Span};
use penstock_core::{Offset, PartitionId};
use penstock_storage::log::SegmentExport;

use crate::format::{
    ChunkEntry, Entry, Index, Manifest, Object, Page, SEGMENT, dir, joined, key, parse_name,
};
use crate::{Remote, RemoteError, Result, TopicInfo};

/// The most pages that one update drops, so that it stays short.
const MAX_EXPIRED_PAGES: usize = 4;

#[derive(Debug)]
pub struct Update {
    pub partition: PartitionId,
    /// The committed manifest.
    pub head: ManifestHead,
    /// A random number.
    pub tag: u64,
    /// `None` if the topic is leaving tiered storage, so that every segment goes.
    pub topic: Option<TopicInfo>,
    pub expiry: Expiry,
    pub export: Option<SegmentExport>,
}

/// Which of the oldest segments to drop. Any one reason is enough.
#[derive(Clone, Copy, Debug)]
pub struct Expiry {
    /// Segments that end at or below this offset, which is the partition's start.
    pub below: Offset,
    /// Segments whose newest record is older than this.
    pub before_ms: i64,
    /// Segments that fit in this many bytes together.
    pub excess_bytes: u64,
}

#[derive(Debug)]
pub struct Updated {
    pub head: ManifestHead,
    /// The keys to delete once the head is committed.
    pub garbage: Vec<String>,
}

impl Expiry {
    pub fn covers(&self, span: &Span) -> bool {
        !span.is_empty()
            && (span.end <= self.below
                || span.newest_ms < self.before_ms
                || span.bytes <= self.excess_bytes)
    }
}

impl Remote {
    /// After an error the bucket may have objects that no manifest lists, for a [sweep](Self::sweep).
    pub fn update(&self, update: Update) -> Result<Updated> {
        let Update { partition, head, tag, topic, mut expiry, export } = update;
        let start = expiry.below;
        expiry.below = if topic.is_some() { start } else { Offset(i64::MAX) };
        let id = ObjectId { serial: head.id.serial + 1, tag };
        let mut manifest = Manifest::clone(&*self.manifest(partition, &head)?);
        // Metadata that has lost a manifest must not lead to a sweep of that manifest's objects.
        let is_later = |name: &String| parse_name(name).is_some_and(|it| it.0.serial > id.serial);
        if head.all.is_empty() && self.bucket.list(&dir(partition))?.iter().any(is_later) {
            return Err(RemoteError::Ahead(dir(partition)));
        }
        let garbage = (head.id.serial > 0).then(|| key(partition, head.id, Manifest::EXTENSION));
        let mut updated = Updated { head, garbage: garbage.into_iter().collect() };
        self.expire(partition, id, &mut manifest, expiry, &mut updated)?;
        // Retention raises the start, whereas leaving tiered storage keeps the local records.
        updated.head.start = topic.as_ref().map_or(start, |_| start.max(updated.head.start));
        let kept = joined(manifest.pages.iter().chain(&manifest.segments).copied());
        if kept.is_empty() {
            (manifest.epochs, updated.head.lineage) = (Default::default(), tag);
        }
        if let Some(export) = export {
            let base = if kept.is_empty() { export.offsets.start } else { kept.end };
            manifest.segments.push(Entry { id, span: self.upload(partition, id, base, &export)? });
            manifest.epochs.extend(&export.epochs);
        }
        if manifest.segments.len() >= self.page_segments {
            let segments = std::mem::take(&mut manifest.segments);
            // The update may have rewritten the first page under its own id.
            let id = ObjectId { tag: !tag, ..id };
            manifest.pages.push(Entry { id, span: joined(segments.iter().copied()) });
            self.store(partition, id, Page(segments))?;
        }
        let all = joined(manifest.pages.iter().chain(&manifest.segments).copied());
        let oldest =
            self.find_segment(partition, &manifest, |_| true, |first| Ok(Some(first.span)))?;
        manifest.epochs = manifest.epochs.between(all.base, all.end);
        let (oldest, last_epoch) = (oldest.unwrap_or_default(), manifest.epochs.latest());
        updated.head = ManifestHead { id, all, oldest, last_epoch, ..updated.head };
        // A partition that has left the bucket leaves nothing there.
        if topic.is_some() || !all.is_empty() {
            let topic = topic.unwrap_or(manifest.topic);
            self.store(partition, id, Manifest { head: updated.head, topic, ..manifest })?;
        }
        Ok(updated)
    }

    fn expire(
        &self,
        partition: PartitionId,
        id: ObjectId,
        manifest: &mut Manifest,
        mut expiry: Expiry,
        updated: &mut Updated,
    ) -> Result<()> {
        if !expiry.covers(&updated.head.oldest) {
            return Ok(());
        }
        let (garbage, mut gone_pages) = (&mut updated.garbage, Vec::new());
        let mut drop_expired = |segments: &mut Vec<Entry>| {
            let mut is_expired = |segment: &&Entry| {
                let covers = expiry.covers(&segment.span);
                expiry.excess_bytes = expiry.excess_bytes.saturating_sub(segment.span.bytes);
                covers
            };
            let count = segments.iter().take_while(&mut is_expired).count();
            for Entry { id, span } in segments.drain(..count) {
                garbage.extend([SEGMENT, Index::EXTENSION].map(|it| key(partition, id, it)));
                updated.head.start = span.end;
            }
            count
        };
        while let Some(first) =
            manifest.pages.first_mut().filter(|_| gone_pages.len() < MAX_EXPIRED_PAGES)
        {
            let Page(mut segments) = Page::clone(&*self.load(partition, first.id)?);
            if drop_expired(&mut segments) == 0 {
                break;
            }
            gone_pages.push(key(partition, first.id, Page::EXTENSION));
            if !segments.is_empty() {
                *first = Entry { id, span: joined(segments.iter().copied()) };
                self.store(partition, id, Page(segments))?;
                break;
            }
            manifest.pages.remove(0);
        }
        if manifest.pages.is_empty() {
            drop_expired(&mut manifest.segments);
        }
        garbage.append(&mut gone_pages);
        Ok(())
    }

    /// Uploads a segment and its index. The segment stands for the offsets from `base` on.
    fn upload(
        &self,
        partition: PartitionId,
        id: ObjectId,
        base: Offset,
        export: &SegmentExport,
    ) -> Result<Span> {
        let mut span = Span { base, end: base, bytes: 0, max_timestamp: -1, newest_ms: 0 };
        let mut index = Index { chunks: Vec::new(), aborted: export.aborted.clone() };
        let source = export.open().map_err(RemoteError::Local)?;
        let mut parts = source.chunks(self.chunk_bytes).map(|read| {
            let (bytes, end, max_timestamp) = read.map_err(RemoteError::Local)?;
            let (base, position, crc) = (span.end, span.bytes, crc32c(&bytes));
            index.chunks.push(ChunkEntry {
                base,
                end,
                position,
                bytes: bytes.len() as u32,
                max_timestamp,
                crc,
            });
            span = span.join(Span {
                base,
                end,
                bytes: bytes.len() as u64,
                max_timestamp,
                newest_ms: 0,
            });
            Ok(Bytes::from(bytes))
        });
        self.bucket.put(&key(partition, id, SEGMENT), &mut parts)?;
        drop(parts);
        self.counts.uploaded_bytes.fetch_add(span.bytes, Relaxed);
        self.store(partition, id, index)?;
        let is_dated = (0..export.closed_ms).contains(&span.max_timestamp);
        Ok(Span { newest_ms: if is_dated { span.max_timestamp } else { export.closed_ms }, ..span })
    }
}
