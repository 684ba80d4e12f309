//! Removes partitions' directories. A directory is first renamed, which frees its name for another
//! replica, and is deleted after `file.delete.delay.ms`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use penstock_core::{Millis, Uuid};
use penstock_storage::{Result, partition_dir};

use super::super::storage::Storage;
use super::{Replicas, Slot};
use crate::context::Context;
use crate::message::{ControlMessage, JobResult, Pool, Removal};

const RETRY_MS: Millis = 1000;
/// A directory that cannot be renamed in this many tries is left for the next start.
const MAX_ATTEMPTS: u32 = 10;

#[derive(Default)]
pub(super) struct Removals {
    /// For each directory name: how many such directories have yet to be renamed, and which replicas
    /// wait for the name.
    held_names: BTreeMap<OsString, (usize, Vec<Slot>)>,
    retries: VecDeque<(Millis, Removal)>,
    trash: BTreeSet<(Millis, PathBuf)>,
}

fn name(dir: &Path) -> OsString {
    dir.file_name().unwrap_or_default().into()
}

impl Removals {
    pub fn hold_name(&mut self, dir: &Path) {
        self.held_names.entry(name(dir)).or_default().0 += 1;
    }

    pub fn holds_names(&self) -> bool {
        !self.held_names.is_empty()
    }

    /// Returns true if the name of `dir` is held, and then has the replica woken once it is free.
    pub fn awaits_name(&mut self, dir: &Path, slot: Slot) -> bool {
        self.held_names.get_mut(&name(dir)).map(|(_, waiting)| waiting.push(slot)).is_some()
    }

    pub fn delete_at(&mut self, due_ms: Millis, path: PathBuf) {
        self.trash.insert((due_ms, path));
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        let (retry, trash) = (self.retries.front(), self.trash.first());
        retry.map(|it| it.0).into_iter().chain(trash.map(|it| it.0)).min()
    }

    pub fn tick(&mut self, ctx: &mut Context) {
        let now_ms = ctx.now.steady_ms;
        while let Some((_, removal)) = self.retries.pop_front_if(|retry| retry.0 <= now_ms) {
            start(removal, None, ctx);
        }
        while self.trash.first().is_some_and(|trash| trash.0 <= now_ms) {
            ctx.remove_dir(self.trash.pop_first().expect("it has one").1);
        }
    }
}

/// Renames a directory whose name is held. The worker thread also closes the replica's files.
pub(super) fn start(removal: Removal, storage: Option<Storage>, ctx: &mut Context) {
    let (disk, tag) = (ctx.node.disk.clone(), Uuid::random(&mut ctx.rng));
    ctx.run(Pool::Background, ctx.node.log_dir_of(&removal.dir), None, move || {
        drop(storage);
        let renamed = match removal.delete_after {
            Some(_) => partition_dir::rename_deleted(&*disk, &removal.dir, tag),
            None => partition_dir::set_aside(&*disk, &removal.dir, tag),
        };
        JobResult::Renamed(removal, renamed)
    });
}

impl Replicas {
    pub fn renamed(
        &mut self,
        removal: Removal,
        outcome: Result<Option<PathBuf>>,
        ctx: &mut Context,
    ) {
        let (removals, now_ms) = (&mut self.removals, ctx.now.steady_ms);
        match (outcome, removal.delete_after) {
            (Ok(None), _) => {}
            (Ok(Some(path)), Some(delay)) => removals.delete_at(now_ms.saturating_add(delay), path),
            (Ok(Some(path)), None) => tracing::warn!(
                "{} is not known to be a present replica's, nor to be unwanted; its files are kept \
                 in {}",
                removal.dir.display(),
                path.display()
            ),
            (Err(error), _) if removal.attempt < MAX_ATTEMPTS => {
                ctx.storage_failed(&error);
                let again = Removal { attempt: removal.attempt + 1, ..removal };
                return removals.retries.push_back((now_ms + RETRY_MS, again));
            }
            (Err(error), _) => tracing::error!("{error}; the next start will try again"),
        }
        let name = name(&removal.dir);
        let (left, _) = removals.held_names.get_mut(&name).expect("it was counted");
        *left -= 1;
        if *left == 0 {
            let (_, waiting) = removals.held_names.remove(&name).expect("it was just found");
            waiting.into_iter().for_each(|slot| _ = self.wake(slot));
        }
        ctx.out.tell_control(ControlMessage::Released(removal.dir));
    }
}
