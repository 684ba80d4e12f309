use std::sync::Arc;

use penstock_core::NodeId;
use penstock_core::metadata::{Entry, FeatureLevel, Image, RaftId, Snapshot};

use super::*;
use crate::disk::{Disk, MemoryDisk};

const PATH: &str = "/metadata/raft.log";

fn open(disk: &MemoryDisk) -> Result<(RaftLog, RaftState)> {
    RaftLog::open(Arc::new(disk.clone()), Path::new("/"))
}

/// An append, an overwrite of the tail or a snapshot.
fn next_write(state: &RaftState, rng: &mut fastrand::Rng) -> RaftState {
    let term = state.term + 1;
    let base = state.snapshot.as_ref().map_or(0, |snapshot| snapshot.image.index);
    let after = rng.u64(base..=base + state.entries.len() as u64);
    let image = Arc::new(Image { index: after, ..Image::default() });
    let entries = (after + 1..after + rng.u64(1..4)).map(|index| Entry {
        index,
        term,
        changes_quorum: false,
        records: vec![index as u8; 40].into(),
    });
    let snapshot = (rng.u8(..5) == 0).then_some(Snapshot { term, image });
    let id = Some(RaftId::initial(NodeId(1)));
    let (level, entries) = (state.level.max(FeatureLevel(rng.u8(1..=2))), entries.collect());
    RaftState { level, id, term, vote: id, commit: base, snapshot, entries }
}

#[test]
fn a_crash_keeps_every_finished_write_and_all_or_none_of_the_last() {
    for seed in 0..500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let disk = MemoryDisk::default();
        let (mut finished, mut attempted) = <(RaftState, RaftState)>::default();
        for _ in 0..6 {
            let (mut log, found) = open(&disk).unwrap();
            assert!(found == finished || found == attempted, "seed {seed}");
            attempted = found;
            disk.fail_after(Some(rng.u64(..16)));
            loop {
                finished = attempted.clone();
                let write = next_write(&finished, &mut rng);
                attempted.merge(write.clone());
                if log.write(&write).is_err() {
                    break;
                }
            }
            disk.fail_after(None);
            if rng.bool() {
                disk.lose_power(&mut rng);
            }
        }
    }
}

fn three_writes() -> (MemoryDisk, Vec<u8>, usize) {
    let disk = MemoryDisk::default();
    let (mut log, _) = open(&disk).unwrap();
    let mut last_start = 0;
    for term in 1..=3 {
        last_start = log.end as usize;
        log.write(&RaftState { term, ..RaftState::default() }).unwrap();
    }
    let contents = disk.read(Path::new(PATH)).unwrap().unwrap();
    (disk, contents, last_start)
}

#[test]
fn damage_to_any_finished_write_is_reported_and_left_in_place() {
    let (disk, contents, _) = three_writes();
    for at in 0..contents.len() {
        let mut damaged = contents.clone();
        damaged[at] ^= 1;
        disk.write(Path::new(PATH), &damaged).unwrap();
        assert!(open(&disk).is_err(), "byte {at}");
        assert_eq!(disk.read(Path::new(PATH)).unwrap(), Some(damaged));
    }
}

#[test]
fn a_log_that_lost_its_end_after_a_clean_stop_is_refused_even_after_a_power_loss() {
    for seed in 0..20 {
        let (disk, contents, last_start) = three_writes();
        open(&disk).unwrap().0.sync_recovery_point().unwrap();
        disk.lose_power(&mut fastrand::Rng::with_seed(seed));
        disk.write(Path::new(PATH), &contents[..last_start]).unwrap();
        assert!(matches!(open(&disk), Err(StorageError::Damaged { .. })), "seed {seed}");
    }
}

#[test]
fn a_bad_last_write_that_nothing_vouches_for_is_truncated_and_its_bytes_are_kept() {
    let (disk, mut contents, last_start) = three_writes();
    *contents.last_mut().unwrap() ^= 1;
    disk.write(Path::new(PATH), &contents).unwrap();
    disk.remove(Path::new("/metadata/recovery-point")).unwrap();
    assert_eq!(open(&disk).unwrap().1.term, 2);
    let kept = disk.read(Path::new("/metadata/raft.log.torn")).unwrap();
    assert_eq!(kept.as_deref(), Some(&contents[last_start..]));
}

#[test]
fn a_removed_log_starts_empty_whatever_its_recovery_point_said() {
    let (disk, ..) = three_writes();
    disk.remove(Path::new(PATH)).unwrap();
    let (mut log, _) = open(&disk).unwrap();
    // The new log's first write lands, and its recovery point does not.
    disk.fail_after(Some(5));
    log.write(&RaftState { term: 1, ..RaftState::default() }).unwrap();
    disk.fail_after(None);
    assert_eq!(open(&disk).unwrap().1.term, 1);
}

#[test]
fn a_log_from_a_newer_release_is_refused() {
    let (disk, mut contents, _) = three_writes();
    contents[PREAMBLE_BYTES - 1] = 2;
    disk.write(Path::new(PATH), &contents).unwrap();
    assert!(matches!(open(&disk), Err(StorageError::FromTheFuture { version: 2, .. })));
}

#[test]
fn a_write_whose_sync_failed_is_durable_once_a_restart_has_seen_it() {
    let (disk, ..) = three_writes();
    let (mut log, _) = open(&disk).unwrap();
    disk.fail_next_sync(true);
    assert!(log.write(&RaftState { term: 4, ..RaftState::default() }).is_err());
    assert_eq!(open(&disk).unwrap().1.term, 4);
    disk.lose_power(&mut fastrand::Rng::with_seed(1));
    assert_eq!(open(&disk).unwrap().1.term, 4);
}
