//! Keeps appends from filling a disk, without asking the filesystem before each one. A worker thread
//! measures the free space, and each shard may then write a share of it.

use std::io;

use penstock_core::Millis;
use penstock_storage::disk::Space;
use penstock_storage::{AtPath, Result};

use super::Context;
use crate::message::{JobResult, Pool, Slot};

/// How long a measurement is current, since other programs may fill or free the same disk.
const CURRENT_MS: Millis = 200;
/// Appends go on while a measurement of up to this age is renewed. They wait for an older one.
const USABLE_MS: Millis = 1000;

/// What one shard may still write to one log directory.
#[derive(Default)]
pub(crate) struct DiskBudget {
    /// The last measurement, or why it failed.
    space: Option<std::result::Result<Space, String>>,
    measured_ms: Millis,
    /// The bytes that this shard has taken since that measurement.
    taken: u64,
    is_measuring: bool,
    /// The replicas that wait for the next measurement.
    waiting: Vec<Slot>,
}

impl Context {
    /// Takes room for a write, or fails if the log directory has none. Returns false if the replica
    /// in `slot` must wait to be woken. Coordinators and markers are privileged: they may use a
    /// quarter of the reserve, so that consumers can join and drain a full disk.
    pub fn take_space(
        &mut self,
        (log_dir, slot): (usize, Slot),
        bytes: usize,
        is_privileged: bool,
    ) -> Result<bool> {
        let (budget, bytes) = (&mut self.disk_budgets[log_dir], bytes as u64);
        let age_ms = self.now.steady_ms - budget.measured_ms;
        let fail = |kind, cause: String| {
            Err(io::Error::new(kind, cause)).at("write to", &self.node.config.log_dirs[log_dir])
        };
        let (has_room, must_measure) = match &budget.space {
            Some(Ok(space)) => {
                let kept = space.reserve_bytes() / 4 * if is_privileged { 3 } else { 4 };
                let usable = space.free_bytes.saturating_sub(kept);
                if usable < bytes && age_ms < CURRENT_MS {
                    let cause = format!(
                        "its disk has {} bytes free, and keeps {kept} in reserve. Writes resume \
                         when retention or a deletion frees space",
                        space.free_bytes
                    );
                    return fail(io::ErrorKind::StorageFull, cause);
                }
                // Each shard takes a small share, since writes in flight are not yet counted as used
                // space.
                let share = (usable / 4 / self.node.capacity.shards as u64).max(bytes).min(usable);
                let is_usable =
                    age_ms < USABLE_MS || (budget.is_measuring && budget.waiting.is_empty());
                let total = budget.taken + bytes;
                (is_usable && total <= share, age_ms >= CURRENT_MS || total > share / 2)
            }
            Some(Err(cause)) if age_ms < CURRENT_MS => {
                return fail(io::ErrorKind::Other, cause.clone());
            }
            _ => (false, true),
        };
        if has_room {
            budget.taken += bytes;
        } else if budget.waiting.last() != Some(&slot) {
            budget.waiting.push(slot);
        }
        if must_measure && !std::mem::replace(&mut budget.is_measuring, true) {
            let node = self.node.clone();
            self.run(Pool::Health, log_dir, None, move || {
                JobResult::Measured(log_dir, node.disk.space(&node.config.log_dirs[log_dir]))
            });
        }
        Ok(has_room)
    }

    /// Takes a measurement, and returns the replicas that waited for it.
    pub fn measured(&mut self, log_dir: usize, space: Result<Space>) -> Vec<Slot> {
        let (space, measured_ms) = (Some(space.map_err(|it| it.to_string())), self.now.steady_ms);
        let renewed = DiskBudget { space, measured_ms, ..DiskBudget::default() };
        std::mem::replace(&mut self.disk_budgets[log_dir], renewed).waiting
    }
}
