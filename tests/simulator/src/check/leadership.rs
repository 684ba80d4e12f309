//! One leader per epoch: in the metadata, in who serves consumers, and in what reaches the logs.
//! A leader is one run of one broker, since the next run may have forgotten what this one wrote.

use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_core::batch::Header;
use penstock_core::metadata::Image;
use penstock_core::{BrokerEpoch, LeaderEpoch, NodeId};

use super::{Checker, Verdict};
use crate::agenda::Run;
use crate::plan::TOPIC;

#[derive(Default)]
pub struct Leaders {
    images: BTreeMap<u64, Arc<Image>>,
    /// By topic too.
    named: BTreeMap<(String, usize, LeaderEpoch), Option<(NodeId, BrokerEpoch)>>,
    serving: BTreeMap<(usize, LeaderEpoch), Run>,
}

impl Leaders {
    pub(super) fn image(&mut self, image: &Arc<Image>) -> Verdict {
        match self.images.insert(image.index, image.clone()) {
            Some(other) if Arc::ptr_eq(&other, image) || other == *image => return Ok(()),
            Some(_) => return Checker::Leadership.fails(format!("images {} differ", image.index)),
            None => {}
        }
        for (id, state) in image.topics.values().flat_map(|topic| topic.iter()) {
            let topic = &image.topics[&id.topic].name;
            let (index, epoch) = (id.index as usize, state.leader_epoch);
            let leader = state.leader.map(|node| (node, image.brokers[&node].epoch));
            let first = *self.named.entry((topic.to_string(), index, epoch)).or_insert(leader);
            if first != leader {
                return Checker::Leadership.fails(format!(
                    "epoch {epoch} of {topic}-{index} was given to {first:?} and to {leader:?}"
                ));
            }
        }
        Ok(())
    }

    /// A read that named `epoch` was answered without an error.
    pub fn served(&mut self, index: usize, epoch: LeaderEpoch, run: Run) -> Verdict {
        let first = *self.serving.entry((index, epoch)).or_insert(run);
        let named = self.named.get(&(TOPIC.into(), index, epoch)).copied().flatten();
        if first != run || named.is_none_or(|named| named.0 != NodeId(run.node as i32)) {
            return Checker::Leadership.fails(format!(
                "{run:?} served epoch {epoch} of partition {index}, which was given to {named:?} \
                 and first served by {first:?}"
            ));
        }
        Ok(())
    }
}

/// No two logs of a partition ever hold different batches at one offset in one epoch.
pub(super) fn one_writer<'a>(logs: impl Iterator<Item = (usize, &'a Vec<Header>)>) -> Verdict {
    let mut written = BTreeMap::new();
    for (index, batch) in logs.flat_map(|(index, log)| log.iter().map(move |it| (index, it))) {
        let (epoch, offset) = (batch.leader_epoch(), batch.base_offset());
        if *written.entry((index, epoch, offset)).or_insert(batch.crc()) != batch.crc() {
            return Checker::Leadership.fails(format!(
                "two batches were written at offset {offset} of partition {index} in epoch {epoch}"
            ));
        }
    }
    Ok(())
}
