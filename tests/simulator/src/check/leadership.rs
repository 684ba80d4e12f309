//! Checks that each epoch has one leader: in the metadata, in who serves consumers, and in what
//! reaches the logs. A leader is one incarnation of a broker, since the next incarnation may have
//! lost what the last one wrote.

use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_core::batch::Header;
use penstock_core::metadata::Image;
use penstock_core::{BrokerEpoch, LeaderEpoch, NodeId, TopicId};

use super::{CheckResult, Checker};
use crate::actor::Incarnation;
use crate::plan::TOPIC;

#[derive(Default)]
pub struct Leaders {
    images: BTreeMap<u64, Arc<Image>>,
    /// The leader that the metadata assigns, by topic, partition and epoch.
    assigned: BTreeMap<(TopicId, usize, LeaderEpoch), Option<(NodeId, BrokerEpoch)>>,
    test_topic: Option<TopicId>,
    serving: BTreeMap<(usize, LeaderEpoch), Incarnation>,
}

impl Leaders {
    pub(super) fn image(&mut self, image: &Arc<Image>) -> CheckResult {
        match self.images.insert(image.index, image.clone()) {
            Some(other) if Arc::ptr_eq(&other, image) || other == *image => return Ok(()),
            Some(_) => return Checker::Leadership.fails(format!("images {} differ", image.index)),
            None => {}
        }
        for (id, state) in image.topics.values().flat_map(|topic| topic.iter()) {
            let topic = &image.topics[&id.topic].name;
            let (index, epoch) = (id.index as usize, state.leader_epoch);
            let leader = state.leader.map(|node| (node, image.brokers[&node].epoch));
            self.test_topic = self.test_topic.or((&**topic == TOPIC).then_some(id.topic));
            let first = *self.assigned.entry((id.topic, index, epoch)).or_insert(leader);
            if first != leader {
                return Checker::Leadership.fails(format!(
                    "epoch {epoch} of {topic}-{index} was given to {first:?} and to {leader:?}"
                ));
            }
        }
        Ok(())
    }

    /// Records that a read in `epoch` was answered without an error.
    pub fn served(
        &mut self,
        index: usize,
        epoch: LeaderEpoch,
        incarnation: Incarnation,
    ) -> CheckResult {
        let first = *self.serving.entry((index, epoch)).or_insert(incarnation);
        let assigned =
            self.test_topic.and_then(|topic| *self.assigned.get(&(topic, index, epoch))?);
        if first != incarnation
            || assigned.is_none_or(|assigned| assigned.0 != NodeId(incarnation.node as i32))
        {
            return Checker::Leadership.fails(format!(
                "{incarnation:?} served epoch {epoch} of partition {index}, which was given to {assigned:?} \
                 and first served by {first:?}"
            ));
        }
        Ok(())
    }
}

/// No two logs of a partition ever hold different batches at one offset in one epoch.
pub(super) fn one_writer<'a>(logs: impl Iterator<Item = (usize, &'a Vec<Header>)>) -> CheckResult {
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
