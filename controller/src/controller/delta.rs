//! The records that the controller has decided on, and the image that results. This image is ahead
//! of the committed one by every record proposed so far, so each decision sees the earlier ones.
//! Only replaying a record changes the image.

use penstock_core::metadata::{Image, Partition, Record, Topic, encoded_len};
use penstock_core::{ErrorCode, PartitionId};

use super::partition_change::PartitionChange;
use crate::{NamedPartition, Outcome};

/// The size limit of the image: half of the longest message between nodes, which must hold a
/// snapshot. The other half is for changes that cannot be rejected, such as elections.
const MAX_IMAGE_BYTES: usize = 512 << 20;

pub(super) struct MetadataDelta {
    image: Image,
    records: Vec<Record>,
    max_bytes: usize,
    size: Size,
}

/// What is known of the image's encoded length, which is expensive to compute.
#[derive(Clone, Copy)]
enum Size {
    Unknown,
    Exactly(usize),
    AtMost(usize),
}

impl MetadataDelta {
    pub fn new(image: Image) -> Self {
        Self { image, records: Vec::new(), max_bytes: MAX_IMAGE_BYTES, size: Size::Unknown }
    }

    /// A throwaway copy, for requests with `validate_only`.
    pub fn fork(&self) -> Self {
        Self { image: self.image.clone(), records: Vec::new(), ..*self }
    }

    #[cfg(test)]
    pub fn set_max_bytes(&mut self, max_bytes: usize) {
        self.max_bytes = max_bytes;
    }

    /// Fails if the image has reached its size limit. Call before a client's request adds to it.
    pub fn check_room(&mut self) -> Outcome {
        let bytes = match self.size {
            Size::Exactly(bytes) => bytes,
            Size::AtMost(bytes) if bytes < self.max_bytes => return Ok(()),
            _ => encoded_len(self.image.level, &self.image),
        };
        self.size = Size::Exactly(bytes);
        if bytes < self.max_bytes {
            return Ok(());
        }
        Err(ErrorCode::PolicyViolation.because(format!(
            "The cluster's metadata has reached its limit of {} MiB. Delete topics, settings, \
             ACLs, quotas or users.",
            self.max_bytes >> 20
        )))
    }

    pub fn image(&self) -> &Image {
        &self.image
    }

    pub fn push(&mut self, record: Record) {
        if let Record::Level(_) = record {
            self.size = Size::Unknown;
        } else if let Size::Exactly(bytes) | Size::AtMost(bytes) = self.size {
            // A record adds at most twice its size: the image holds a topic's name and id twice.
            let added = 2 * encoded_len(self.image.level, &record);
            self.size = Size::AtMost(bytes.saturating_add(added));
        }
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

    /// Changes one partition, or returns `None` if there is no such partition.
    pub fn edit<T>(
        &mut self,
        id: PartitionId,
        change: impl FnOnce(&mut PartitionChange) -> T,
    ) -> Option<T> {
        let (topic, partition) = self.image.partition(id)?;
        let mut edit = PartitionChange::new(&self.image, topic, id.index, partition);
        let result = change(&mut edit);
        if let Some(next) = edit.finish() {
            self.push(Record::Partitions { topic: id.topic, changed: vec![(id.index, next)] });
        }
        Some(result)
    }

    /// Applies `change` to every partition that `wanted` picks, and returns how many changed.
    pub fn edit_all(
        &mut self,
        wanted: impl Fn(&Topic, &Partition) -> bool,
        change: impl Fn(&mut PartitionChange),
    ) -> usize {
        let mut count = 0;
        for topic in self.image.topics.clone().values() {
            let picked = topic.iter().filter(|(_, partition)| wanted(topic, partition));
            let edited = picked.filter_map(|(id, partition)| {
                let mut edit = PartitionChange::new(&self.image, topic, id.index, partition);
                change(&mut edit);
                Some((id.index, edit.finish()?))
            });
            let changed: Vec<_> = edited.collect();
            count += changed.len();
            if !changed.is_empty() {
                self.push(Record::Partitions { topic: topic.id, changed });
            }
        }
        count
    }
}
