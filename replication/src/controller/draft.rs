//! Where decisions put their records. The draft's image runs ahead of the committed one by every
//! record proposed so far, so each decision sees those before it. Only replay changes it.

use std::sync::Arc;

use penstock_core::metadata::{Image, Partition, Record, Topic};
use penstock_core::{ErrorCode, PartitionId, TopicId};

use super::edit::Edit;
use crate::{NamedPartition, Outcome};

pub(super) struct Draft {
    image: Image,
    records: Vec<Record>,
}

impl Draft {
    pub fn new(image: Image) -> Self {
        Self { image, records: Vec::new() }
    }

    pub fn image(&self) -> &Image {
        &self.image
    }

    pub fn push(&mut self, record: Record) {
        self.image.replay(&record);
        self.records.push(record);
    }

    pub fn has_records(&self) -> bool {
        !self.records.is_empty()
    }

    pub fn take_records(&mut self) -> Vec<Record> {
        std::mem::take(&mut self.records)
    }

    pub fn find(&self, named: &NamedPartition) -> Outcome<PartitionId> {
        let NamedPartition { topic: name, index } = named;
        let unknown = |what| ErrorCode::UnknownTopicOrPartition.because(what);
        let topic = self.image.topic_named(name);
        let topic = topic.ok_or_else(|| unknown(format!("There is no topic {name}.")))?;
        match topic.partition(*index) {
            Some(_) => Ok(PartitionId { topic: topic.id, index: *index }),
            None => Err(unknown(format!("Topic {name} has no partition {index}."))),
        }
    }

    /// Edits one partition, or returns `None` if there is no such partition.
    pub fn edit<T>(&mut self, id: PartitionId, change: impl FnOnce(&mut Edit) -> T) -> Option<T> {
        let (topic, partition) = self.image.partition(id)?;
        let mut edit = Edit::new(&self.image, topic, id.index, partition);
        let result = change(&mut edit);
        if let Some(next) = edit.finish() {
            self.push_partitions(id.topic, vec![(id.index, next)]);
        }
        Some(result)
    }

    /// Edits every partition that `wanted` picks, and returns how many changed.
    pub fn edit_all(
        &mut self,
        wanted: impl Fn(&Topic, &Partition) -> bool,
        change: impl Fn(&mut Edit),
    ) -> usize {
        let mut count = 0;
        for topic in self.image.topics.clone().values() {
            let picked = topic.iter().filter(|(_, partition)| wanted(topic, partition));
            let edited = picked.filter_map(|(id, partition)| {
                let mut edit = Edit::new(&self.image, topic, id.index, partition);
                change(&mut edit);
                Some((id.index, edit.finish()?))
            });
            let changed: Vec<_> = edited.collect();
            count += changed.len();
            self.push_partitions(topic.id, changed);
        }
        count
    }

    fn push_partitions(&mut self, topic: TopicId, changed: Vec<(i32, Arc<Partition>)>) {
        if !changed.is_empty() {
            self.push(Record::Partitions { topic, changed });
        }
    }
}
