//! Identifiers and positions, as distinct types so that one cannot stand in for another.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.0, f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.0, f)
            }
        }
    )*};
}

ids! {
    /// A node's `node.id`.
    NodeId(i32);
    /// A record's position in its partition.
    Offset(i64);
    /// A counter of a partition's leader changes.
    LeaderEpoch(i32);
    /// Identifies one registration of a broker, and so one run of its process.
    BrokerEpoch(i64);
    /// Identifies an idempotent producer.
    ProducerId(i64);
    /// Identifies a topic. A name may be reused, but an id never is.
    TopicId(Uuid);
}

impl Offset {
    pub const NONE: Self = Self(-1);
}

impl LeaderEpoch {
    pub const NONE: Self = Self(-1);
}

impl Add<i64> for Offset {
    type Output = Self;

    fn add(self, records: i64) -> Self {
        Self(self.0.wrapping_add(records))
    }
}

impl Sub for Offset {
    type Output = i64;

    fn sub(self, earlier: Self) -> i64 {
        self.0.wrapping_sub(earlier.0)
    }
}

/// One partition of one topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartitionId {
    pub topic: TopicId,
    pub index: i32,
}

/// Sixteen bytes, written as Kafka writes them: 22 characters of URL-safe base64.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Uuid(pub [u8; 16]);

impl Uuid {
    pub const ZERO: Self = Self([0; 16]);

    /// A version 4 UUID whose text does not start with a dash, which would read as a flag.
    pub fn random(rng: &mut fastrand::Rng) -> Self {
        loop {
            let id = uuid::Builder::from_random_bytes(rng.u128(..).to_be_bytes()).into_uuid();
            let id = Self::from(id);
            if !id.to_string().starts_with('-') {
                return id;
            }
        }
    }
}

impl From<uuid::Uuid> for Uuid {
    fn from(id: uuid::Uuid) -> Self {
        Self(id.into_bytes())
    }
}

impl From<Uuid> for uuid::Uuid {
    fn from(id: Uuid) -> Self {
        Self::from_bytes(id.0)
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&URL_SAFE_NO_PAD.encode(self.0))
    }
}

impl fmt::Debug for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a UUID of 22 URL-safe base64 characters")]
pub struct BadUuid(String);

impl FromStr for Uuid {
    type Err = BadUuid;

    /// Parses as leniently as Java's decoder, so that every id that Kafka accepted keeps working.
    fn from_str(text: &str) -> Result<Self, BadUuid> {
        let lenient = GeneralPurposeConfig::new()
            .with_decode_allow_trailing_bits(true)
            .with_decode_padding_mode(DecodePaddingMode::Indifferent);
        let bytes = GeneralPurpose::new(&base64::alphabet::URL_SAFE, lenient).decode(text).ok();
        bytes.and_then(|bytes| bytes.try_into().ok()).map(Self).ok_or_else(|| BadUuid(text.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_random_id_reads_back_and_never_looks_like_a_flag() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let id = Uuid::random(&mut rng);
            let text = id.to_string();
            assert!(text.len() == 22 && !text.starts_with('-'));
            assert_eq!(text.parse(), Ok(id));
        }
        assert!("too-short".parse::<Uuid>().is_err());
    }
}
