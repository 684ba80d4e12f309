//! Moves a log to another log directory while it changes, and cuts the power at every step.

use std::sync::Arc;

use penstock_core::{Offset, PartitionId, Uuid};

use super::tests::{DIR, Rig, TOPIC};
use super::*;
use crate::disk::Disk;
use crate::{future_dir, partition_dir};

const TARGET: &str = "more";

/// A log that has grown, been truncated and grown again between the steps of its copy.
fn half_copied(rng: &mut fastrand::Rng) -> (Rig, Box<LogCopy>) {
    let mut rig = Rig::new(2000);
    rig.disk.create_dir(TARGET.as_ref()).unwrap();
    rig.disk.sync_filesystem(TARGET.as_ref()).unwrap();
    let source = (PartitionId { topic: TOPIC, index: 0 }, Path::new(DIR).into());
    let mut copy = LogCopy::new(Arc::new(rig.disk.clone()), source, TARGET.as_ref(), Uuid([9; 16]));
    for _ in 0..6 {
        rig.append(rng, 8).unwrap();
        if rng.bool() {
            rig.checkpoint().unwrap();
        }
        let outcome;
        (copy, outcome) = rig.log.copy_step(copy, rng.u64(..4000)).run();
        outcome.unwrap();
        if rng.u8(..3) == 0 {
            let offset = Offset(rng.i64(0..rig.log.end().0));
            copy.forget_above(offset);
            rig.log = rig.log.truncate(offset, &rig.config, 0).unwrap();
            rig.batches.retain(|batch| batch.header.base_offset() < rig.log.end());
        }
    }
    rig.checkpoint().unwrap();
    (rig, copy)
}

/// Starts as a node would, and requires exactly one directory, with every batch.
fn restart(rig: &mut Rig) -> PathBuf {
    let log_dirs = ["data".into(), TARGET.into()];
    future_dir::recover(&rig.disk, &log_dirs).unwrap();
    let found = partition_dir::scan(&rig.disk, &log_dirs).unwrap();
    found.trash.iter().for_each(|path| rig.disk.remove(path).unwrap());
    let [only] = &found.partitions[..] else { panic!("{found:?}") };
    let disk = Arc::new(rig.disk.clone());
    rig.log = Log::open(disk, &only.path, TOPIC, &rig.config, OpenContext::default()).unwrap();
    rig.check();
    only.path.clone()
}

#[test]
fn a_switched_log_has_every_batch_and_takes_more() {
    for seed in 0..100 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (mut rig, copy) = half_copied(rng);
        rig.append(rng, 5).unwrap();
        let Switched::Done { log, trash } = Box::new(rig.log).switch_to(copy) else { panic!() };
        rig.log = *log;
        rig.disk.remove(&trash).unwrap();
        rig.check();
        rig.append(rng, 10).unwrap();
        rig.checkpoint().unwrap();
        rig.disk.lose_power(rng);
        assert_eq!(restart(&mut rig), Path::new("more/events-0"), "seed {seed}");
    }
}

#[test]
fn a_crash_at_any_step_of_a_switch_leaves_one_whole_log() {
    let (mut failed, mut interrupted) = (0, 0);
    for seed in 0..12 {
        for changes in 0.. {
            let (mut rig, copy) = half_copied(&mut fastrand::Rng::with_seed(seed));
            let rng = &mut fastrand::Rng::with_seed(seed << 16 | changes);
            rig.disk.fail_after(Some(changes));
            let idle = std::mem::replace(&mut rig.log, Rig::new(1).log);
            match Box::new(idle).switch_to(copy) {
                Switched::Done { .. } => break,
                Switched::Failed(..) => failed += 1,
                Switched::Interrupted(_) => interrupted += 1,
            }
            rig.disk.fail_after(None);
            if rng.bool() {
                rig.disk.lose_power(rng);
            }
            let chosen = restart(&mut rig);
            rig.disk.lose_power(rng);
            assert_eq!(restart(&mut rig), chosen, "seed {seed}, after {changes} changes");
        }
    }
    assert!(failed > 100 && interrupted == 3 * 12, "{failed} and {interrupted}");
}
