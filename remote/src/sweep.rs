//! Deletes the objects that no manifest will ever list again.

use std::collections::BTreeSet;

use penstock_core::metadata::ManifestHead;
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{PartitionId, TopicId};

use crate::format::{Manifest, Object, dir, parse_name};
use crate::{Remote, Result};

impl Remote {
    pub fn delete(&self, keys: Vec<String>) -> Result<()> {
        self.bucket.delete(keys)
    }

    /// Deletes what failed attempts, crashes and deposed leaders have left in a partition. `head` must
    /// have been committed, but need not be the latest: a later manifest lists only objects that
    /// `head`'s does, or that have a later serial.
    pub fn sweep(&self, partition: PartitionId, head: &ManifestHead) -> Result<()> {
        let manifest = self.manifest(partition, head)?;
        let objects = self.objects(partition, &manifest)?.into_iter().map(|it| (it.0, it.1));
        let listed = BTreeSet::from_iter(objects.chain([(head.id, Manifest::EXTENSION)]));
        let is_garbage = |name: &String| {
            parse_name(name).is_some_and(|object| {
                (object.0.serial <= head.id.serial || is_removed(Rule::SweepSerial))
                    && !listed.contains(&object)
            })
        };
        self.delete_in(&dir(partition), is_garbage)
    }

    /// Deletes the objects of every topic that `was_deleted`.
    pub fn sweep_topics(&self, was_deleted: impl Fn(TopicId) -> bool) -> Result<()> {
        let is_gone = |name: &String| name.parse().is_ok_and(|id| was_deleted(TopicId(id)));
        for topic in self.bucket.list("")?.into_iter().filter(is_gone) {
            for partition in self.bucket.list(&topic)? {
                self.delete_in(&format!("{topic}/{partition}"), |name| parse_name(name).is_some())?;
            }
        }
        Ok(())
    }

    fn delete_in(&self, dir: &str, goes: impl Fn(&String) -> bool) -> Result<()> {
        let names = self.bucket.list(dir)?.into_iter().filter(goes);
        self.delete(names.map(|name| format!("{dir}/{name}")).collect())
    }
}
