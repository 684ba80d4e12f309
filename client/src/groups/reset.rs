//! Resets the offsets of an empty group.

use penstock_core::Offset;
use serde::Serialize;

use crate::{Client, Error, Position, Result, TopicPartition};

/// Where a reset moves to. An offset outside the log is clamped to the log's start or end.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    At(Position),
    Offset(Offset),
    /// A distance from the committed offset, backwards if negative.
    Shift(i64),
}

#[derive(Clone, Debug, Serialize)]
pub struct Reset {
    #[serde(flatten)]
    pub id: TopicPartition,
    pub from_offset: Option<Offset>,
    pub to_offset: Offset,
    /// The consumer lag after the reset.
    pub lag_records: u64,
}

impl Client {
    /// Plans a reset without changing anything. Empty `topics` means the topics that the group has
    /// offsets for, and empty `partitions` means all. If topics are named, the group need not
    /// exist.
    pub fn plan_reset(
        &mut self,
        group: &str,
        topics: &[String],
        partitions: &[i32],
        target: Target,
    ) -> Result<Vec<Reset>> {
        let committed = match self.group(group) {
            Err(Error::NoSuchGroup(_)) if !topics.is_empty() => Default::default(),
            found => {
                let found = found?;
                found.require_idle()?;
                self.offsets_of(&found)?.0
            }
        };
        let mut ids = Vec::new();
        for topic in topics {
            ids.extend(self.topic(topic)?.select(partitions)?);
        }
        if topics.is_empty() {
            let cluster = self.metadata_of(committed.keys())?;
            ids.extend(committed.keys().filter(|id| cluster.partition(id).is_some()).cloned());
        }
        if ids.is_empty() {
            return Err(Error::Invalid(format!("group {group} has no offsets, so name a topic")));
        }
        ids.sort();
        ids.dedup();
        let found = match target {
            Target::At(position) => self.list_offsets(&ids, position)?,
            _ => committed.clone(),
        };
        let resets = self.bounds(&ids)?.into_iter().map(|(id, log)| {
            let to_offset = log.nearest(match (target, found.get(&id)) {
                (Target::Offset(offset), _) | (Target::At(_), Some(&offset)) => offset,
                (Target::Shift(by), Some(from)) => Offset(from.0.saturating_add(by)),
                (_, None) => {
                    let cause = format!("group {group} has no offset for {id} to shift");
                    return Err(Error::Invalid(cause));
                }
            });
            let (from_offset, lag_records) =
                (committed.get(&id).copied(), log.lag(Some(to_offset)));
            Ok(Reset { id, from_offset, to_offset, lag_records })
        });
        resets.collect()
    }
}
