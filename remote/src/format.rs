//! A partition's objects. A manifest lists pages and the latest segments, a page lists segments, and a
//! segment's index lists its chunks. So no object grows much with the log.
//!
//! A segment holds batches as a log does. Each other object has the envelope of Penstock's own files,
//! and ends with tagged fields.

use std::path::Path;
use std::sync::Arc;

use penstock_core::metadata::format::TaggedFields;
use penstock_core::metadata::{ManifestHead, ObjectId, Overrides, Span};
use penstock_core::{Offset, PartitionId};
use penstock_storage::envelope;
use penstock_storage::epochs::Epochs;
use penstock_storage::transactions::AbortedTxn;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Remote, RemoteError, Result};

const VERSION: u32 = 1;
/// The memory of a cached object apart from its contents, which take several times their stored size.
const CACHED_BYTES: usize = 64;

pub(crate) const SEGMENT: &str = "log";

pub(crate) trait Object: Serialize + DeserializeOwned + Send + Sync + 'static {
    const EXTENSION: &str;
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub head: ManifestHead,
    pub topic: TopicInfo,
    pub epochs: Epochs,
    pub pages: Vec<Entry>,
    /// The segments after the last page's.
    pub segments: Vec<Entry>,
}

/// What each manifest says of its topic.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TopicInfo {
    pub name: String,
    pub partitions: usize,
    pub overrides: Overrides,
}

/// A page or a segment. Each starts where the one before ends, so its first batch may follow a gap.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub id: ObjectId,
    pub span: Span,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Page(pub Vec<Entry>);

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Index {
    pub chunks: Vec<ChunkEntry>,
    /// The aborted transactions that may have a record in the segment.
    pub aborted: Vec<AbortedTxn>,
}

/// Whole batches that are downloaded and verified together.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ChunkEntry {
    pub base: Offset,
    pub end: Offset,
    pub position: u64,
    pub bytes: u32,
    pub max_timestamp: i64,
    /// Unlike a batch's own checksum, this covers its offset and its leader epoch.
    pub crc: u32,
}

impl Object for Manifest {
    const EXTENSION: &str = "manifest";
}

impl Object for Page {
    const EXTENSION: &str = "page";
}

impl Object for Index {
    const EXTENSION: &str = "index";
}

pub(crate) fn dir(partition: PartitionId) -> String {
    format!("{}/{}", partition.topic.0, partition.index)
}

pub(crate) fn key(partition: PartitionId, id: ObjectId, extension: &str) -> String {
    format!("{}/{:020}-{:016x}.{extension}", dir(partition), id.serial, id.tag)
}

/// The id and the extension in an object's name.
pub(crate) fn parse_name(name: &str) -> Option<(ObjectId, &str)> {
    let (serial, rest) = name.split_once('-')?;
    let (tag, extension) = rest.split_once('.')?;
    let id = ObjectId { serial: serial.parse().ok()?, tag: u64::from_str_radix(tag, 16).ok()? };
    [SEGMENT, Index::EXTENSION, Page::EXTENSION, Manifest::EXTENSION]
        .contains(&extension)
        .then_some((id, extension))
}

pub(crate) fn joined(entries: impl IntoIterator<Item = Entry>) -> Span {
    entries.into_iter().map(|entry| entry.span).reduce(Span::join).unwrap_or_default()
}

impl Remote {
    pub(crate) fn store<T: Object>(
        &self,
        partition: PartitionId,
        id: ObjectId,
        value: T,
    ) -> Result<()> {
        let (key, bytes) = (
            key(partition, id, T::EXTENSION),
            envelope::encode(VERSION, &(&value, TaggedFields::default())),
        );
        let size = bytes.len();
        self.bucket.put(&key, &mut std::iter::once(Ok(bytes.into())))?;
        self.remember(key, Arc::new(value), size);
        Ok(())
    }

    pub(crate) fn load<T: Object>(&self, partition: PartitionId, id: ObjectId) -> Result<Arc<T>> {
        let key = key(partition, id, T::EXTENSION);
        let cached = self.metadata.lock().expect("a panic ends the process").get(&key).cloned();
        if let Some(value) = cached {
            return Ok(value.downcast().expect("a key's extension gives its type"));
        }
        let bytes = self.bucket.get(&key, None)?;
        let (value, _): (T, TaggedFields) =
            envelope::decode(VERSION, &bytes, Path::new(&key)).map_err(RemoteError::Unreadable)?;
        let value = Arc::new(value);
        self.remember(key, value.clone(), bytes.len());
        Ok(value)
    }

    fn remember<T: Object>(&self, key: String, value: Arc<T>, size: usize) {
        let bytes = CACHED_BYTES + key.len() + size;
        self.metadata.lock().expect("a panic ends the process").insert(key, value, bytes);
    }

    pub(crate) fn manifest(
        &self,
        partition: PartitionId,
        head: &ManifestHead,
    ) -> Result<Arc<Manifest>> {
        if head.all.is_empty() { Ok(Arc::default()) } else { self.load(partition, head.id) }
    }

    /// Calls `each` with the segments that `is_wanted`, in order, until it returns a value. A page is
    /// loaded only if it `is_wanted` as a whole.
    pub(crate) fn find_segment<T>(
        &self,
        partition: PartitionId,
        manifest: &Manifest,
        is_wanted: impl Fn(&Span) -> bool,
        mut each: impl FnMut(&Entry) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut among = |segments: &[Entry]| {
            let wanted = segments.iter().filter(|entry| is_wanted(&entry.span));
            wanted.map(&mut each).find_map(Result::transpose).transpose()
        };
        for page in manifest.pages.iter().filter(|page| is_wanted(&page.span)) {
            if let found @ Some(_) = among(&self.load::<Page>(partition, page.id)?.0)? {
                return Ok(found);
            }
        }
        among(&manifest.segments)
    }
}
