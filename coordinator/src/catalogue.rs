//! Tells a change in which topics and partitions exist from the far more frequent changes of leaders
//! and replicas. Only the first kind is worth matching every subscription against every topic again.

use std::sync::Arc;

use penstock_core::metadata::{Image, Topic};

#[derive(Default)]
pub(crate) struct Catalogue {
    seen: Image,
    edition: u64,
}

impl Catalogue {
    /// A number that changes when a topic comes, grows or goes.
    pub fn edition(&mut self, image: &Image) -> u64 {
        if image.index != self.seen.index {
            let size = |topic: Option<&Arc<Topic>>| topic.map(|topic| topic.partitions.len());
            let has_changed =
                image.topics_changed_since(&self.seen).any(|(old, new)| size(old) != size(new));
            self.edition += u64::from(has_changed);
            self.seen = image.clone();
        }
        self.edition
    }
}
