//! Reads a replica's log from its segment files, with none of the broker's own recovery.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use penstock_core::batch::{Batch, Header};
use penstock_storage::disk::{Disk, MemoryDisk};

use crate::plan::TOPIC;

pub fn dir(topic: &str, partition: usize) -> PathBuf {
    Path::new("/data").join(format!("{topic}-{partition}"))
}

/// The batches on the device, up to the first that is torn or out of sequence. If the log
/// `may_have_gaps`, any later offset is in sequence.
pub fn read(disk: &MemoryDisk, partition: usize, may_have_gaps: bool) -> Vec<Header> {
    let (dir, mut log) = (dir(TOPIC, partition), Vec::<Header>::new());
    for name in disk.list(&dir).unwrap_or_default().iter().filter(|name| name.ends_with(".log")) {
        let mut bytes = Bytes::from(disk.on_device(&dir.join(name)).unwrap_or_default());
        while let Ok(Some(Batch { header, .. })) = Batch::split_from(&mut bytes) {
            let end = log.last().map(Header::next_offset).unwrap_or_default();
            if header.base_offset() < end || (header.base_offset() > end && !may_have_gaps) {
                return log;
            }
            log.push(header);
        }
    }
    log
}
