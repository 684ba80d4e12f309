//! What a controller checks logins against until it has caught up. It cannot wait for a quorum,
//! since the quorum has to log in.

use std::sync::Arc;

use penstock_core::Uuid;
use penstock_core::access::{Access, Change};
use penstock_core::metadata::{self, Image, RaftState, Record};

#[derive(Default)]
pub struct StartupAccess {
    index: u64,
    access: Arc<Access>,
}

impl StartupAccess {
    /// As the log's last entry leaves it, committed or not. With no history yet, it is the `seed`.
    pub fn new(stored: &RaftState, seed: &[Change]) -> Self {
        let image =
            stored.snapshot.as_ref().map(|snapshot| snapshot.image.clone()).unwrap_or_default();
        let (mut access, mut has_history) =
            (Access::clone(&image.access), image.metadata_log_id != Uuid::ZERO);
        let entries =
            stored.entries.iter().map(|entry| metadata::decode::<Vec<Record>>(&entry.records));
        for record in entries.flatten().flatten() {
            match record {
                Record::MetadataLogId(_) => has_history = true,
                Record::Access(change) => access.apply(&change),
                _ => {}
            }
        }
        seed.iter().filter(|_| !has_history).for_each(|change| access.apply(change));
        Self {
            index: stored.entries.last().map_or(image.index, |last| last.index),
            access: Arc::new(access),
        }
    }

    pub fn or_newer<'a>(&'a self, image: &'a Image) -> &'a Arc<Access> {
        let has_caught_up = image.metadata_log_id != Uuid::ZERO && image.index >= self.index;
        if has_caught_up { &image.access } else { &self.access }
    }
}
