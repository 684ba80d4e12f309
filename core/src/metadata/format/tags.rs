//! Tagged fields, as in Kafka's flexible versions. Each field has a number and a length, so a
//! reader can skip unknown fields.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The tagged fields at the end of a structure. A field with its default value is omitted.
///
/// A controller drops unknown fields when it rewrites a record. So a new field needs a new feature
/// level unless losing the field does no harm.
pub trait Tags: Default + Serialize + DeserializeOwned {
    fn with<V: Serialize + Default + PartialEq>(self, tag: u32, value: &V) -> Self;

    /// Reads a field, or returns `None` if the field is malformed.
    fn get<V: DeserializeOwned + Default>(&self, tag: u32) -> Option<V>;
}

/// The tagged fields of level 1, which has none. This type takes no bytes.
#[derive(Default, Serialize, Deserialize)]
pub struct NoTags;

#[derive(Default, Serialize, Deserialize)]
pub struct TaggedFields(BTreeMap<u32, Bytes>);

impl Tags for NoTags {
    fn with<V>(self, _: u32, _: &V) -> Self {
        self
    }

    fn get<V: Default>(&self, _: u32) -> Option<V> {
        Some(V::default())
    }
}

impl Tags for TaggedFields {
    fn with<V: Serialize + Default + PartialEq>(mut self, tag: u32, value: &V) -> Self {
        if *value != V::default() {
            let bytes = postcard::to_stdvec(value).expect("every collection knows its length");
            self.0.insert(tag, bytes.into());
        }
        self
    }

    fn get<V: DeserializeOwned + Default>(&self, tag: u32) -> Option<V> {
        self.0.get(&tag).map_or_else(|| Some(V::default()), |it| postcard::from_bytes(it).ok())
    }
}
