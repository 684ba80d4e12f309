//! The most recently deleted topics. A topic's absence from the image does not prove that it was
//! deleted, since the image may have been restored from before the topic was created.

use std::sync::Arc;

use imbl::{OrdMap, Vector};

use crate::TopicId;

/// The most deletions remembered. A broker that misses more keeps the files of the earlier topics.
const MAX_TOPICS: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeletedTopics {
    oldest_first: Vector<TopicId>,
    names: OrdMap<TopicId, Arc<str>>,
}

impl DeletedTopics {
    pub fn contains(&self, id: TopicId, name: &str) -> bool {
        self.names.get(&id).is_some_and(|deleted| **deleted == *name)
    }

    pub fn contains_id(&self, id: TopicId) -> bool {
        self.names.contains_key(&id)
    }

    pub(super) fn add(&mut self, id: TopicId, name: Arc<str>) {
        if self.names.insert(id, name).is_none() {
            self.oldest_first.push_back(id);
        }
        if self.oldest_first.len() > MAX_TOPICS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.names.remove(&oldest);
        }
    }

    /// Each topic's id and name, the oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = (TopicId, Arc<str>)> {
        self.oldest_first.iter().map(|id| (*id, self.names[id].clone()))
    }
}

impl FromIterator<(TopicId, Arc<str>)> for DeletedTopics {
    fn from_iter<I: IntoIterator<Item = (TopicId, Arc<str>)>>(topics: I) -> Self {
        let mut deleted = Self::default();
        topics.into_iter().for_each(|(id, name)| deleted.add(id, name));
        deleted
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Uuid;

    #[test]
    fn only_the_oldest_deletion_is_forgotten_past_the_limit() {
        let id = |number: usize| TopicId(Uuid((u128::MAX - number as u128).to_be_bytes()));
        let deleted: DeletedTopics = (0..=MAX_TOPICS).map(|it| (id(it), "t".into())).collect();
        assert!(!deleted.contains(id(0), "t") && !deleted.contains(id(1), "another"));
        assert!(deleted.contains(id(1), "t") && deleted.contains(id(MAX_TOPICS), "t"));
    }
}
