//! Reads a replica's log from its segment files, with none of the broker's own recovery.

use std::path::Path;

use bytes::Bytes;
use penstock_core::batch::{Batch, Header};
use penstock_storage::disk::{Disk, MemoryDisk};

use crate::plan::TOPIC;

/// The batches up to the first that is torn or does not follow on from the last.
pub fn read(disk: &MemoryDisk, partition: usize) -> Vec<Header> {
    let dir = Path::new("/data").join(format!("{TOPIC}-{partition}"));
    let mut log: Vec<Header> = Vec::new();
    for name in disk.list(&dir).unwrap_or_default().iter().filter(|name| name.ends_with(".log")) {
        let contents = disk.read(&dir.join(name)).expect("a listed file can be read");
        let mut bytes = Bytes::from(contents.unwrap_or_default());
        while let Ok(Some(Batch { header, .. })) = Batch::split_from(&mut bytes) {
            if header.base_offset() != log.last().map(Header::next_offset).unwrap_or_default() {
                return log;
            }
            log.push(header);
        }
    }
    log
}
