//! The clean shutdown file, which a node writes to each data directory once all its data is synced.
//!
//! The file names a broker epoch, so a file that survives a crash says nothing about later epochs.
//! It also holds a checksum of the partition directories, so removing a directory while the node is
//! down makes the shutdown count as unclean.

use std::path::{Path, PathBuf};

use penstock_core::TopicId;
use penstock_core::batch::crc32c;
use penstock_core::metadata::CleanShutdown;

use crate::disk::Disk;
use crate::partition_dir::{DirScan, scan};
use crate::{Result, StorageError, envelope};

const FILE_NAME: &str = "penstock.stopped";
const VERSION: u32 = 1;

fn sum(scan: &DirScan) -> u64 {
    let identified = scan.partitions.iter().filter_map(|found| Some((found.topic?, found.index)));
    let checksum =
        |(topic, index): (TopicId, i32)| crc32c(&[&topic.0.0[..], &index.to_be_bytes()].concat());
    identified.map(checksum).map(u64::from).sum()
}

pub fn mark(disk: &dyn Disk, log_dirs: &[PathBuf], stop: CleanShutdown) -> Result<()> {
    let left = sum(&scan(disk, log_dirs)?);
    let contents = match stop.metadata_index {
        0 => envelope::encode(VERSION, &(stop.epoch, left)),
        index => envelope::encode(VERSION, &(stop.epoch, left, index)),
    };
    log_dirs.iter().try_for_each(|dir| disk.replace(&dir.join(FILE_NAME), &contents))
}

/// Returns the clean shutdown and the checksum of the partition directories. A file written at
/// feature level 1 has no metadata index.
fn decode(bytes: &[u8], path: &Path) -> Result<(CleanShutdown, u64)> {
    let (epoch, left, metadata_index) = envelope::decode(VERSION, bytes, path).or_else(|_| {
        envelope::decode(VERSION, bytes, path).map(|(epoch, left)| (epoch, left, 0))
    })?;
    Ok((CleanShutdown { epoch, metadata_index }, left))
}

/// Returns the last run's clean shutdown, if every directory records the same one.
pub fn read(
    disk: &dyn Disk,
    log_dirs: &[PathBuf],
    found: &DirScan,
) -> Result<Option<CleanShutdown>> {
    let (mut stops, found) = (Vec::new(), sum(found));
    for path in log_dirs.iter().map(|dir| dir.join(FILE_NAME)) {
        let mark = disk.read(&path)?;
        stops.push(match mark.map(|bytes| decode(&bytes, &path)) {
            Some(Ok((stop, left))) if left == found => Some(stop),
            Some(Err(error @ StorageError::FromTheFuture { .. })) => return Err(error),
            _ => None,
        });
    }
    stops.dedup();
    Ok(if let [stop] = stops[..] { stop } else { None })
}

#[cfg(test)]
mod tests {
    use penstock_core::{BrokerEpoch, TopicId, Uuid};

    use super::*;
    use crate::disk::MemoryDisk;
    use crate::partition_dir::create_or_check;

    #[test]
    fn a_stop_was_clean_only_if_every_directory_is_as_it_was_left() {
        let (disk, dirs) = (MemoryDisk::default(), ["a".into(), "b".into()]);
        let read = |disk: &MemoryDisk| read(disk, &dirs, &scan(disk, &dirs).unwrap()).unwrap();
        create_or_check(&disk, "a/events-0".as_ref(), TopicId(Uuid([1; 16]))).unwrap();
        disk.create_dir("b".as_ref()).unwrap();
        assert_eq!(read(&disk), None);
        for metadata_index in [0, 9] {
            let stop = CleanShutdown { epoch: BrokerEpoch(5), metadata_index };
            mark(&disk, &dirs, stop).unwrap();
            assert_eq!(read(&disk), Some(stop));
        }
        for lost in ["a/events-0", "b/penstock.stopped"] {
            let disk = disk.fork();
            disk.remove(lost.as_ref()).unwrap();
            assert_eq!(read(&disk), None);
        }
    }
}
