//! The changes that the metadata log holds, and the one place that applies them.

use std::sync::Arc;

use super::{
    Broker, FeatureLevel, Image, Link, Load, Member, NamedOverrides, Overrides, Partition, Topic,
    TopicLink,
};
use crate::{NodeId, TopicId, Uuid};

/// A metadata change. A record holds its subject's whole new state, so replay decides nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    MetadataLogId(Uuid),
    Quorum(Vec<Member>),
    Broker(Arc<Broker>),
    RemoveBroker(NodeId),
    CreateTopic(Arc<Topic>),
    DeleteTopic(TopicId),
    /// Replaces partitions. An index one past the topic's last adds a partition.
    Partitions {
        topic: TopicId,
        changed: Vec<(i32, Arc<Partition>)>,
    },
    TopicOverrides(TopicId, Arc<Overrides>),
    BrokerOverrides(NodeId, Arc<Overrides>),
    ClusterOverrides(Arc<Overrides>),
    DefaultMinIsr(u32),
    NextProducerId(i64),
    Access(crate::access::Change),
    Level(FeatureLevel),
    /// Sets [`Image::file_settings`], and needs level 2.
    FileSettings(Arc<Overrides>),
    /// Sets an entry of [`Image::should_vote`], and needs level 2.
    ShouldVote(NodeId, bool),
    /// Sets [`Image::chosen_transaction_version`], and needs level 2.
    TransactionVersion(u8),
    /// Sets or removes an entry of [`Image::group_overrides`], and needs level 2.
    GroupOverrides(Arc<str>, Arc<Overrides>),
    /// Sets or removes an entry of [`Image::client_metrics`], and needs level 2.
    ClientMetrics(Arc<str>, Arc<Overrides>),
    /// Sets or removes an entry of [`Image::links`], and needs level 2.
    Link(Arc<str>, Option<Arc<Link>>),
    /// Sets an entry of [`Image::topic_links`], and needs level 2.
    TopicLink(TopicId, Arc<TopicLink>),
}

fn set_or_remove(all: &mut NamedOverrides, name: &Arc<str>, overrides: &Arc<Overrides>) {
    match overrides.is_empty() {
        true => all.remove(name),
        false => all.insert(name.clone(), overrides.clone()),
    };
}

impl Image {
    /// Applies a record, ignoring any part about something that does not exist. The caller sets
    /// [`index`](Self::index), since an entry holds many records.
    pub fn replay(&mut self, record: &Record) {
        match record {
            Record::MetadataLogId(id) => self.metadata_log_id = *id,
            Record::Quorum(members) => self.quorum.clone_from(members),
            Record::ShouldVote(node, votes) => drop(self.should_vote.insert(*node, *votes)),
            Record::Broker(broker) => {
                self.last_broker_epoch = self.last_broker_epoch.max(broker.epoch);
                self.brokers.insert(broker.id, broker.clone());
            }
            Record::RemoveBroker(id) => drop(self.brokers.remove(id)),
            Record::CreateTopic(topic) => {
                topic.partitions.iter().for_each(|partition| self.count(partition, 1));
                self.names.insert(topic.name.clone(), topic.id);
                self.topics.insert(topic.id, topic.clone());
            }
            Record::DeleteTopic(id) => {
                let Some(topic) = self.topics.remove(id) else { return };
                topic.partitions.iter().for_each(|partition| self.count(partition, -1));
                self.names.remove(&topic.name);
                self.topic_links.remove(id);
                if self.level >= FeatureLevel::V2 {
                    self.deleted_topics.add(*id, topic.name.clone());
                }
            }
            Record::Partitions { topic, changed } => self.replace_partitions(*topic, changed),
            Record::TopicOverrides(id, overrides) => {
                if let Some(topic) = self.topics.get_mut(id) {
                    Arc::make_mut(topic).overrides = overrides.clone();
                }
            }
            Record::BrokerOverrides(id, overrides) if overrides.is_empty() => {
                self.broker_overrides.remove(id);
            }
            Record::BrokerOverrides(id, overrides) => {
                self.broker_overrides.insert(*id, overrides.clone());
            }
            Record::ClusterOverrides(overrides) => self.cluster_overrides = overrides.clone(),
            Record::GroupOverrides(id, it) => set_or_remove(&mut self.group_overrides, id, it),
            Record::ClientMetrics(name, it) => set_or_remove(&mut self.client_metrics, name, it),
            Record::Link(name, Some(link)) => drop(self.links.insert(name.clone(), link.clone())),
            Record::Link(name, None) => drop(self.links.remove(name)),
            Record::TopicLink(id, link) if self.topics.contains_key(id) => {
                self.topic_links.insert(*id, link.clone());
            }
            Record::TopicLink(..) => {}
            Record::DefaultMinIsr(count) => self.default_min_isr = *count,
            Record::NextProducerId(next) => self.next_producer_id = *next,
            Record::Access(change) => Arc::make_mut(&mut self.access).apply(change),
            Record::Level(level) => self.level = self.level.max(*level),
            Record::TransactionVersion(version) => self.chosen_transaction_version = Some(*version),
            Record::FileSettings(settings) => self.file_settings = settings.clone(),
        }
    }

    fn replace_partitions(&mut self, topic: TopicId, changed: &[(i32, Arc<Partition>)]) {
        let Some(topic) = self.topics.get_mut(&topic) else { return };
        let partitions = &mut Arc::make_mut(topic).partitions;
        let (mut moved, mut added) = (Vec::new(), Vec::new());
        for (index, new) in changed {
            if *index as usize == partitions.len() {
                partitions.push_back(new.clone());
                added.push(new);
            }
            let Some(slot) = partitions.get_mut(*index as usize) else { continue };
            let old = std::mem::replace(slot, new.clone());
            if old.replicas != new.replicas {
                moved.push((old, new));
            }
        }
        added.into_iter().for_each(|new| self.count(new, 1));
        for (old, new) in moved {
            self.count(&old, -1);
            self.count(new, 1);
        }
    }

    fn count(&mut self, partition: &Partition, step: i32) {
        for (position, node) in partition.replicas.iter().enumerate() {
            let load = self.load.entry(*node).or_default();
            load.replicas = load.replicas.saturating_add_signed(step);
            if position == 0 {
                load.preferred = load.preferred.saturating_add_signed(step);
            }
            if *load == Load::default() {
                self.load.remove(node);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn create(number: u16, replicas: &[i32]) -> Record {
        let replicas = replicas.iter().copied().map(NodeId).collect();
        Record::CreateTopic(Arc::new(Topic {
            id: id(number),
            name: format!("topic-{number}").into(),
            overrides: Arc::default(),
            partitions: imbl::vector![Arc::new(Partition { replicas, ..Partition::default() })],
        }))
    }

    fn id(number: u16) -> TopicId {
        TopicId(Uuid(u128::from(number).to_be_bytes()))
    }

    #[test]
    fn a_deleted_topic_leaves_nothing_behind_but_from_level_2_on_its_id_and_name() {
        let mut image = Image::default();
        image.replay(&create(1, &[1, 2]));
        assert_eq!(image.load[&NodeId(1)], Load { replicas: 1, preferred: 1 });
        image.replay(&Record::DeleteTopic(id(1)));
        assert_eq!(image, Image::default());
        for record in [Record::Level(FeatureLevel::V2), create(1, &[1]), Record::DeleteTopic(id(1))]
        {
            image.replay(&record);
        }
        let deleted_topics = [(id(1), "topic-1".into())].into_iter().collect();
        assert_eq!(image, Image { level: FeatureLevel::V2, deleted_topics, ..Image::default() });
    }

    #[test]
    fn the_minimum_isr_is_the_nearest_setting_capped_at_the_replica_count() {
        let set = |count: &str| Arc::new([(crate::metadata::MIN_ISR.into(), count.into())].into());
        let mut image = Image::default();
        for (record, expected) in [
            (create(1, &[1, 2, 3]), 1),
            (Record::DefaultMinIsr(3), 3),
            (Record::Level(FeatureLevel::V2), 2),
            (Record::FileSettings(set("3")), 3),
            (Record::ClusterOverrides(set("1")), 1),
            (Record::TopicOverrides(id(1), set("9")), 3),
        ] {
            image.replay(&record);
            let topic = &image.topics[&id(1)];
            assert_eq!(image.min_isr(topic, &topic.partitions[0]), expected);
        }
    }

    #[test]
    fn the_changed_topics_are_exactly_those_that_differ() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut image = Image::default();
        for round in 0..600 {
            let older = image.clone();
            let mut touched = BTreeSet::new();
            for _ in 0..rng.usize(..if round % 20 == 0 { 800 } else { 8 }) {
                let number = rng.u16(..9000);
                touched.insert(id(number));
                image.replay(&match (image.topics.contains_key(&id(number)), rng.bool()) {
                    (false, _) => create(number, &[1]),
                    (true, true) => Record::DeleteTopic(id(number)),
                    (true, false) => {
                        let overrides = [("round".into(), round.to_string())].into();
                        Record::TopicOverrides(id(number), Arc::new(overrides))
                    }
                });
            }
            let expected = touched.iter().map(|id| (older.topics.get(id), image.topics.get(id)));
            let expected: Vec<_> = expected.filter(|(old, new)| old != new).collect();
            assert!(image.topics_changed_since(&older).eq(expected), "round {round}");
        }
    }
}
