//! The mark that a node leaves in each data directory once everything in it is synced.
//!
//! It names a broker epoch, so one that outlives a crash vouches for nothing newer. It also sums up
//! the partition directories, so one removed while the node was down makes the start unclean.

use std::path::PathBuf;

use penstock_core::BrokerEpoch;
use penstock_core::batch::crc32c;

use crate::disk::Disk;
use crate::partition_dir::{Survey, survey};
use crate::{Result, StorageError, sealed};

const FILE_NAME: &str = "penstock.stopped";
const VERSION: u32 = 1;

fn sum(survey: &Survey) -> u64 {
    let identified = survey.partitions.iter().filter_map(|found| Some((found.topic?, found.index)));
    identified
        .map(|(topic, index)| u64::from(crc32c(&[&topic.0.0[..], &index.to_be_bytes()].concat())))
        .sum()
}

pub fn mark(disk: &dyn Disk, log_dirs: &[PathBuf], epoch: BrokerEpoch) -> Result<()> {
    let contents = sealed::encode(VERSION, &(epoch, sum(&survey(disk, log_dirs)?)));
    log_dirs.iter().try_for_each(|dir| disk.replace(&dir.join(FILE_NAME), &contents))
}

/// The last run's broker epoch, if every directory agrees that it stopped cleanly.
pub fn read(disk: &dyn Disk, log_dirs: &[PathBuf], found: &Survey) -> Result<Option<BrokerEpoch>> {
    let (mut epochs, found) = (Vec::new(), sum(found));
    for path in log_dirs.iter().map(|dir| dir.join(FILE_NAME)) {
        let mark = disk.read(&path)?;
        epochs.push(match mark.map(|bytes| sealed::decode::<(_, u64)>(VERSION, &bytes, &path)) {
            Some(Ok((epoch, left))) if left == found => Some(epoch),
            Some(Err(error @ StorageError::FromTheFuture { .. })) => return Err(error),
            _ => None,
        });
    }
    epochs.dedup();
    Ok(if let [epoch] = epochs[..] { epoch } else { None })
}

#[cfg(test)]
mod tests {
    use penstock_core::{TopicId, Uuid};

    use super::*;
    use crate::disk::MemoryDisk;
    use crate::partition_dir::claim;

    #[test]
    fn a_stop_was_clean_only_if_every_directory_is_as_it_was_left() {
        let (disk, dirs) = (MemoryDisk::default(), ["a".into(), "b".into()]);
        let read = |disk: &MemoryDisk| read(disk, &dirs, &survey(disk, &dirs).unwrap()).unwrap();
        claim(&disk, "a/events-0".as_ref(), TopicId(Uuid([1; 16]))).unwrap();
        disk.create_dir("b".as_ref()).unwrap();
        assert_eq!(read(&disk), None);
        mark(&disk, &dirs, BrokerEpoch(5)).unwrap();
        assert_eq!(read(&disk), Some(BrokerEpoch(5)));
        for lost in ["a/events-0", "b/penstock.stopped"] {
            let disk = disk.fork();
            disk.remove(lost.as_ref()).unwrap();
            assert_eq!(read(&disk), None);
        }
    }
}
