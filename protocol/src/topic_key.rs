//! A topic as a request names it: by name in older versions, and by id in newer ones.

use kafka_protocol::protocol::StrBytes;
use penstock_core::TopicId;
use penstock_core::protocol::MAX_NAME_BYTES;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TopicKey {
    Name(StrBytes),
    Id(TopicId),
}

/// A topic name that is safe to keep or repeat. An overlong one is shortened, but stays invalid.
pub fn bounded_name(name: &str) -> &str {
    &name[..name.ceil_char_boundary(MAX_NAME_BYTES + 1)]
}

impl TopicKey {
    /// The name is copied, since the request's own would hold its whole frame in memory.
    #[inline]
    pub fn new(name: &str, id: uuid::Uuid, by_id: bool) -> Self {
        if by_id { Self::Id(TopicId(id.into())) } else { Self::Name(crate::text(name)) }
    }

    pub fn could_exist(&self) -> bool {
        !matches!(self, Self::Name(name) if name.len() > MAX_NAME_BYTES)
    }
}

impl std::fmt::Display for TopicKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Name(name) => write!(f, "{:.250}", name.escape_debug().to_string()),
            Self::Id(id) => id.fmt(f),
        }
    }
}
