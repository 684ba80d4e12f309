//! The credentials and ACLs that a controller authenticates with until it has caught up. The
//! controller cannot wait for a quorum, since the other voters must authenticate to form one.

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
    /// Takes the state after the log's last entry, committed or not. A new log has only `seed`.
    pub fn new(stored: &RaftState, seed: &[Change]) -> Self {
        let image = stored.snapshot.as_ref().map(|it| it.image.clone()).unwrap_or_default();
        let mut access = Access::clone(&image.access);
        let mut has_metadata_log_id = image.metadata_log_id != Uuid::ZERO;
        let entries = stored.entries.iter().map(|it| metadata::decode::<Vec<Record>>(&it.records));
        for record in entries.flatten().flatten() {
            match record {
                Record::MetadataLogId(_) => has_metadata_log_id = true,
                Record::Access(change) => access.apply(&change),
                _ => {}
            }
        }
        seed.iter().filter(|_| !has_metadata_log_id).for_each(|change| access.apply(change));
        let index = stored.entries.last().map_or(image.index, |last| last.index);
        Self { index, access: Arc::new(access) }
    }

    pub fn or_newer<'a>(&'a self, image: &'a Image) -> &'a Arc<Access> {
        let has_caught_up = image.metadata_log_id != Uuid::ZERO && image.index >= self.index;
        if has_caught_up { &image.access } else { &self.access }
    }
}
