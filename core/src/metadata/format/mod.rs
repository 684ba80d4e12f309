//! How metadata is stored and sent, at each feature level.
//!
//! An encoded value is its level in one byte, followed by postcard data. Postcard identifies fields
//! and variants by position, so the stored types are separate from the in-memory types, and their
//! fields never change. From level 2 on each structure ends with [tagged fields](Tags), where new
//! fields go. A new variant goes last, and needs a new level.

mod layouts;
mod tags;
#[cfg(test)]
mod tests;

use std::marker::PhantomData;
use std::sync::Arc;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use self::tags::{NoTags, TaggedFields, Tags};
use super::FeatureLevel;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("it has the format of feature level {0}, which only a newer Penstock can read")]
    FromTheFuture(u8),
    #[error("it is malformed")]
    Malformed,
}

/// An in-memory type that has a stored form.
pub trait Format: Sized {
    /// The type that postcard encodes. `T` is the type of a structure's tagged fields.
    type Layout<T: Tags>: Serialize + DeserializeOwned;

    fn to_layout<T: Tags>(&self) -> Self::Layout<T>;

    /// Converts from the stored form, or returns `None` if a tagged field is malformed.
    fn from_layout<T: Tags>(layout: Self::Layout<T>) -> Option<Self>;
}

/// Encodes `value` at `level`. Level 1 has no tagged fields, so it omits what later levels added.
pub fn encode(level: FeatureLevel, value: &impl Format) -> Vec<u8> {
    let bytes = match level {
        FeatureLevel::V1 => postcard::to_extend(&value.to_layout::<NoTags>(), vec![level.0]),
        _ => postcard::to_extend(&value.to_layout::<TaggedFields>(), vec![level.0]),
    };
    bytes.expect("every collection knows its length")
}

/// The length of what [`encode`] would give.
pub fn encoded_len(level: FeatureLevel, value: &impl Format) -> usize {
    let counter = postcard::ser_flavors::Size::default();
    let length: postcard::Result<usize> = match level {
        FeatureLevel::V1 => postcard::serialize_with_flavor(&value.to_layout::<NoTags>(), counter),
        _ => postcard::serialize_with_flavor(&value.to_layout::<TaggedFields>(), counter),
    };
    1 + length.expect("every collection knows its length")
}

pub fn decode<V: Format>(bytes: &[u8]) -> Result<V, FormatError> {
    fn whole<V: Format, T: Tags>(body: &[u8]) -> Option<V> {
        let (layout, rest) = postcard::take_from_bytes::<V::Layout<T>>(body).ok()?;
        V::from_layout::<T>(layout).filter(|_| rest.is_empty())
    }
    let (&level, body) = bytes.split_first().ok_or(FormatError::Malformed)?;
    let value = match FeatureLevel(level) {
        FeatureLevel(0) => None,
        FeatureLevel::V1 => whole::<V, NoTags>(body),
        known if known <= FeatureLevel::NEWEST => whole::<V, TaggedFields>(body),
        _ => return Err(FormatError::FromTheFuture(level)),
    };
    value.ok_or(FormatError::Malformed)
}

/// A `#[serde(with)]` adapter for a message field that has level 1's layout at every level.
pub mod untagged {
    use super::*;

    pub fn serialize<V: Format, S: Serializer>(value: &V, to: S) -> Result<S::Ok, S::Error> {
        value.to_layout::<NoTags>().serialize(to)
    }

    pub fn deserialize<'de, V: Format, D: Deserializer<'de>>(from: D) -> Result<V, D::Error> {
        Nested::<V, NoTags>::deserialize(from).map(|nested| nested.0)
    }
}

/// A value in a layout, converted only as postcard reaches it, so that no image is held twice.
pub struct Nested<V, T>(V, PhantomData<T>);

fn nested<V: Clone, T>(value: &V) -> Nested<V, T> {
    Nested(value.clone(), PhantomData)
}

impl<V: Format, T: Tags> Serialize for Nested<V, T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.0.to_layout::<T>().serialize(to)
    }
}

impl<'de, V: Format, T: Tags> Deserialize<'de> for Nested<V, T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let value = V::from_layout::<T>(V::Layout::<T>::deserialize(from)?);
        Ok(Self(value.ok_or_else(|| D::Error::custom(FormatError::Malformed))?, PhantomData))
    }
}

impl<V: Format> Format for Arc<V> {
    type Layout<T: Tags> = V::Layout<T>;

    fn to_layout<T: Tags>(&self) -> Self::Layout<T> {
        V::to_layout::<T>(self)
    }

    fn from_layout<T: Tags>(layout: Self::Layout<T>) -> Option<Self> {
        V::from_layout::<T>(layout).map(Arc::new)
    }
}

impl<V: Format> Format for Vec<V> {
    type Layout<T: Tags> = Vec<V::Layout<T>>;

    fn to_layout<T: Tags>(&self) -> Self::Layout<T> {
        self.iter().map(V::to_layout::<T>).collect()
    }

    fn from_layout<T: Tags>(layout: Self::Layout<T>) -> Option<Self> {
        layout.into_iter().map(V::from_layout::<T>).collect()
    }
}
