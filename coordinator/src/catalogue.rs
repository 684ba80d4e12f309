//! Tells a change in which topics, partitions and ACLs exist from the far more frequent changes of
//! leaders and replicas. Only the first kind is worth matching every subscription again.

use std::sync::Arc;

use penstock_core::metadata::{Image, Topic};

#[derive(Default)]
pub(crate) struct Catalogue {
    seen: Image,
    edition: u64,
}

impl Catalogue {
    /// A number that changes when a topic comes, grows or goes, and with the ACLs.
    pub fn edition(&mut self, image: &Image) -> u64 {
        if image.index != self.seen.index {
            let size = |topic: Option<&Arc<Topic>>| topic.map(|topic| topic.partitions.len());
            let has_changed =
                image.topics_changed_since(&self.seen).any(|(old, new)| size(old) != size(new));
            let (old, new) = (&self.seen.access, &image.access);
            let have_acls_changed = !Arc::ptr_eq(old, new) && old.acls != new.acls;
            self.edition += u64::from(has_changed || have_acls_changed);
            self.seen = image.clone();
        }
        self.edition
    }
}
