//! The subscriptions and assignments that classic consumers embed in JoinGroup and SyncGroup. Each
//! version only adds fields at the end, so a newer one reads as the newest known.

use std::collections::BTreeSet;

use bytes::{Buf, BufMut, Bytes};
use penstock_core::PartitionId;
use penstock_core::metadata::Image;

use crate::Partitions;
use crate::record::name;

/// The protocol type of classic consumers.
pub(crate) const PROTOCOL_TYPE: &str = "consumer";
const NEWEST_VERSION: i16 = 3;
pub(super) const MAX_SUBSCRIPTION_BYTES: usize = 1 << 20;

pub(crate) struct ClassicSubscription {
    pub topics: BTreeSet<String>,
    /// The partitions that the member has not revoked. An eager member has none as it joins.
    pub owned: Partitions,
    /// Whether the member also owns a partition that the image lacks.
    pub owns_unknown: bool,
    pub rack: Option<String>,
}

#[derive(Default)]
pub(crate) struct ClassicAssignment {
    pub partitions: Partitions,
    /// Whether the assignment also has a partition that the image lacks.
    pub has_unknown: bool,
    pub has_user_data: bool,
}

fn version(bytes: &mut &[u8]) -> Option<i16> {
    bytes.try_get_i16().ok().filter(|version| *version >= 0)
}

fn user_data<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size = bytes.try_get_i32().ok()?.max(0);
    bytes.split_off(..size as usize)
}

/// Reads partitions by topic. Returns those that the image has, and whether there were others.
fn partitions(bytes: &mut &[u8], image: &Image) -> Option<(Partitions, bool)> {
    let (mut partitions, mut has_unknown) = (Partitions::new(), false);
    for _ in 0..bytes.try_get_i32().ok()? {
        let topic = image.topic_named(&name(bytes)?);
        for _ in 0..bytes.try_get_i32().ok()? {
            let index = bytes.try_get_i32().ok()?;
            let topic = topic.filter(|topic| topic.partition(index).is_some());
            has_unknown |= topic.is_none();
            partitions.extend(topic.map(|topic| PartitionId { topic: topic.id, index }));
        }
    }
    Some((partitions, has_unknown))
}

/// Writes partitions by topic, and leaves out those of deleted topics.
pub(crate) fn put_partitions(out: &mut Vec<u8>, partitions: &Partitions, image: &Image) {
    let all = Vec::from_iter(partitions);
    let topics = all.chunk_by(|one, next| one.topic == next.topic);
    let topics =
        Vec::from_iter(topics.filter_map(|ids| Some((image.topics.get(&ids[0].topic)?, ids))));
    out.put_i32(topics.len() as i32);
    for (topic, ids) in topics {
        out.put_u16(topic.name.len() as u16);
        out.put_slice(topic.name.as_bytes());
        out.put_i32(ids.len() as i32);
        ids.iter().for_each(|id| out.put_i32(id.index));
    }
}

impl ClassicSubscription {
    /// Returns `None` if the metadata is malformed, or its names are over the limit.
    pub fn decode(mut bytes: &[u8], image: &Image) -> Option<Self> {
        let (version, start) = (version(&mut bytes)?, bytes.len());
        let mut topics = BTreeSet::new();
        for _ in 0..bytes.try_get_i32().ok()? {
            topics.insert(
                name(&mut bytes).filter(|_| start - bytes.len() <= MAX_SUBSCRIPTION_BYTES)?,
            );
        }
        user_data(&mut bytes)?;
        let (owned, owns_unknown) =
            if version >= 1 { partitions(&mut bytes, image)? } else { Default::default() };
        // The rack follows a generation. A null rack's length of -1 reads as one that runs over.
        let rack = bytes.get(4..).filter(|_| version >= 3).and_then(|mut rest| name(&mut rest));
        Some(Self { topics, owned, owns_unknown, rack: rack.filter(|rack| !rack.is_empty()) })
    }
}

impl ClassicAssignment {
    /// Returns `None` if the assignment is malformed. A member that has none has empty bytes.
    pub fn decode(mut bytes: &[u8], image: &Image) -> Option<Self> {
        if bytes.is_empty() {
            return Some(Self::default());
        }
        version(&mut bytes)?;
        let (partitions, has_unknown) = partitions(&mut bytes, image)?;
        Some(Self { partitions, has_unknown, has_user_data: !user_data(&mut bytes)?.is_empty() })
    }

    /// Encodes an assignment in the version of the member's `subscription`.
    pub fn encode(partitions: &Partitions, mut subscription: &[u8], image: &Image) -> Bytes {
        let version = version(&mut subscription).unwrap_or(0).min(NEWEST_VERSION);
        let mut out = version.to_be_bytes().to_vec();
        put_partitions(&mut out, partitions, image);
        out.put_i32(-1);
        out.into()
    }
}
