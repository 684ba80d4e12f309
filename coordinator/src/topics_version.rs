//! Detects changes to the set of topics, partitions and ACLs. Only these require subscriptions to
//! be resolved again, unlike the far more frequent changes of leaders and replicas.

use std::sync::Arc;

use penstock_core::metadata::{Image, Topic};

/// The most changed topics that are examined. Beyond them the version rises regardless.
const MAX_EXAMINED: usize = 200;

#[derive(Default)]
pub(crate) struct TopicsVersion {
    seen: Arc<Image>,
    version: u64,
}

impl TopicsVersion {
    /// A counter that rises when a topic is created, grows or is deleted, or when the ACLs change.
    pub fn update(&mut self, image: &Image) -> u64 {
        if image.index != self.seen.index {
            let size = |topic: Option<&Arc<Topic>>| topic.map(|topic| topic.partitions.len());
            let has_changed = (image.topics_changed_since(&self.seen).enumerate())
                .any(|(count, (old, new))| count == MAX_EXAMINED || size(old) != size(new));
            let (old, new) = (&self.seen.access, &image.access);
            let have_acls_changed = !Arc::ptr_eq(old, new) && old.acls != new.acls;
            self.version += u64::from(has_changed || have_acls_changed);
            self.seen = Arc::new(image.clone());
        }
        self.version
    }

    /// The image of the last update.
    pub fn image(&self) -> &Arc<Image> {
        &self.seen
    }
}
