//! The values of Penstock's own tagged fields for tiered storage.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::metadata::ManifestHead;
use crate::{Offset, TopicId};

/// How far a partition's leader has got with tiered storage.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteLogReport {
    /// The size of the partition's segments in the bucket.
    pub bytes: u64,
    /// The first offset on the leader's disk.
    pub local_start: Offset,
    /// How many committed records have yet to be uploaded.
    pub pending_records: i64,
    /// Why the last change to the bucket failed, if it did.
    pub failure: Option<String>,
}

/// A new topic whose objects are in the cluster's bucket already.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restoration {
    pub id: TopicId,
    /// The manifests of the partitions that have one.
    pub heads: BTreeMap<i32, ManifestHead>,
}

/// The value of a tagged field, in postcard's encoding. A reader ignores what follows the value, so
/// later fields go at the end.
pub trait TagValue: Serialize + DeserializeOwned {
    fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("plain data encodes")
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

impl TagValue for RemoteLogReport {}
impl TagValue for Restoration {}
