//! Reads a replica's log from its segment files, with none of the broker's own recovery.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use penstock_core::Offset;
use penstock_core::batch::{Batch, Header, Records};
use penstock_storage::disk::{Disk, MemoryDisk};

use crate::plan::{LOG_DIRS, TOPIC};

const PARTITION_METADATA_BYTES: usize = 43;

#[derive(Default)]
pub struct StoredLog {
    /// The base offset of the first segment.
    pub first: Offset,
    pub end: Offset,
    pub batches: Vec<Batch>,
    /// The offset at which a segment first has bytes that are no batch.
    pub first_fault: Option<Offset>,
}

pub fn dir(disk: &MemoryDisk, topic: &str, partition: usize) -> Option<PathBuf> {
    let mut dirs = LOG_DIRS.iter().map(|dir| Path::new(dir).join(format!("{topic}-{partition}")));
    // A power cut may leave a directory of that name, with a torn topic id, in the other log directory.
    let is_whole = |id: Vec<u8>| id.len() == PARTITION_METADATA_BYTES && !id.contains(&0);
    dirs.find(|dir| disk.on_device(&dir.join("partition.metadata")).is_some_and(is_whole))
}

/// The batches on the device, up to the first that is torn or out of sequence. If the log
/// `may_have_gaps`, any later offset is in sequence.
pub fn read(disk: &MemoryDisk, partition: usize, may_have_gaps: bool) -> StoredLog {
    let Some(dir) = dir(disk, TOPIC, partition) else { return StoredLog::default() };
    let names = disk.list(&dir).unwrap_or_default();
    let base = |name: &String| Some(Offset(name.strip_suffix(".log")?.parse().ok()?));
    let first = names.iter().find_map(base).unwrap_or_default();
    let mut log = StoredLog { first, end: first, ..StoredLog::default() };
    for name in names.iter().filter(|name| name.ends_with(".log")) {
        let mut bytes = Bytes::from(disk.on_device(&dir.join(name)).unwrap_or_default());
        while let Ok(Some(batch)) = Batch::split_from(&mut bytes) {
            let offset = batch.header.base_offset();
            if offset < log.end || (offset > log.end && !may_have_gaps) {
                return log;
            }
            log.end = batch.header.next_offset();
            log.batches.push(batch);
        }
        log.first_fault = log.first_fault.or((!bytes.is_empty()).then_some(log.end));
    }
    log
}

impl StoredLog {
    pub fn headers(&self) -> impl Iterator<Item = Header> {
        self.batches.iter().map(|batch| batch.header)
    }

    /// The last value of each key that no tombstone has deleted, among the records from `start` on.
    pub fn table(&self, start: Offset) -> BTreeMap<&[u8], &[u8]> {
        let mut table = BTreeMap::new();
        for batch in &self.batches {
            for record in Records::new(&batch.records).flatten() {
                match (record.key, record.value) {
                    _ if batch.header.base_offset() + record.offset_delta.into() < start => {}
                    (Some(key), Some(value)) => drop(table.insert(key, value)),
                    (Some(key), None) => drop(table.remove(key)),
                    (None, _) => {}
                }
            }
        }
        table
    }
}
