//! The records of `__consumer_offsets` and `__transaction_state`. Each record holds the whole state
//! of its key, so compaction is safe.
//!
//! Committed offsets are in Kafka's format, which consumer lag monitors read. Other records have
//! key types that Kafka does not use, and a value that is a version followed by postcard data.
//!
//! An offset is in Kafka's version 3, the newest that every lag monitor knows. The topic id and any
//! retention time follow the last field, where monitors stop reading. At feature level 1 an offset
//! is in version 4, with those two as tagged fields, since release 0.1.0 reads no other.

use std::sync::Arc;

use bytes::{Buf, BufMut};
use penstock_core::metadata::FeatureLevel;
use penstock_core::{LeaderEpoch, Offset, PartitionId, ProducerId, TopicId, Uuid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::request::offsets::Committed;
use crate::{NamedPartition, OffsetAndMetadata};

const OFFSET_KEY: i16 = 1;
const OFFSET_V3: i16 = 3;
const OFFSET_V4: i16 = 4;
/// Tagged field 0, of 16 bytes.
const TOPIC_ID_TAG: [u8; 2] = [0, 16];
/// Tagged field 10000, of 8 bytes, which is specific to Penstock.
const RETENTION_TAG: [u8; 3] = [0x90, 0x4e, 8];
const GROUP_KEY: i16 = 10_000;
const MEMBER_KEY: i16 = 10_001;
const PENDING_OFFSETS_KEY: i16 = 10_002;
const TRANSACTION_KEY: i16 = 10_003;
/// The key types of share groups, which need feature level 2.
const SHARE_GROUP_KEY: i16 = 10_010;
const SHARE_MEMBER_KEY: i16 = 10_011;
const SHARE_PARTITION_KEY: i16 = 10_012;
const VERSION: i16 = 1;
/// The version of a member's record from feature level 2 on.
const MEMBER_V2: [u8; 2] = 2i16.to_be_bytes();

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub key: Vec<u8>,
    /// The value, or `None` for a tombstone.
    pub value: Option<Vec<u8>>,
}

/// The error for a record that is damaged or was written by a newer release.
#[derive(Debug, PartialEq, Eq)]
pub struct Unreadable;

pub(crate) enum Key {
    Offset(Arc<str>, NamedPartition),
    Group(Arc<str>),
    Member(Arc<str>, String),
    PendingOffsets(ProducerId),
    ShareGroup(Arc<str>),
    ShareMember(Arc<str>, String),
    SharePartition(Arc<str>, PartitionId),
}

fn key(kind: i16, names: &[&str]) -> Vec<u8> {
    let mut key = kind.to_be_bytes().to_vec();
    for name in names {
        key.put_u16(name.len() as u16);
        key.put_slice(name.as_bytes());
    }
    key
}

fn encode_state(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, VERSION.to_be_bytes().to_vec()).expect("plain data encodes")
}

impl Record {
    /// The group id or transactional id that the record is about. A producer's pending offsets
    /// have neither.
    pub fn id(&self) -> Option<&[u8]> {
        let (kind, rest) = self.key.split_first_chunk()?;
        let (size, rest) = rest.split_first_chunk()?;
        let id = rest.get(..u16::from_be_bytes(*size).into());
        id.filter(|_| i16::from_be_bytes(*kind) != PENDING_OFFSETS_KEY)
    }

    pub(crate) fn group<T: Serialize>(group: &str, state: Option<&T>) -> Self {
        Self { key: key(GROUP_KEY, &[group]), value: state.map(encode_state) }
    }

    pub(crate) fn member<T: Serialize>(group: &str, id: &str, state: Option<&T>) -> Self {
        Self { key: key(MEMBER_KEY, &[group, id]), value: state.map(encode_state) }
    }

    pub(crate) fn member_v2(group: &str, id: &str, state: &impl Serialize) -> Self {
        let value = postcard::to_extend(state, MEMBER_V2.to_vec()).expect("plain data encodes");
        Self { key: key(MEMBER_KEY, &[group, id]), value: Some(value) }
    }

    pub(crate) fn share_group<T: Serialize>(group: &str, state: Option<&T>) -> Self {
        Self { key: key(SHARE_GROUP_KEY, &[group]), value: state.map(encode_state) }
    }

    pub(crate) fn share_member<T: Serialize>(group: &str, id: &str, state: Option<&T>) -> Self {
        Self { key: key(SHARE_MEMBER_KEY, &[group, id]), value: state.map(encode_state) }
    }

    pub(crate) fn share_partition<T: Serialize>(
        group: &str,
        id: PartitionId,
        state: Option<&T>,
    ) -> Self {
        let mut key = key(SHARE_PARTITION_KEY, &[group]);
        key.put_slice(&id.topic.0.0);
        key.put_i32(id.index);
        Self { key, value: state.map(encode_state) }
    }

    pub(crate) fn pending_offsets<T: Serialize>(producer: ProducerId, state: Option<&T>) -> Self {
        let mut key = key(PENDING_OFFSETS_KEY, &[]);
        key.put_i64(producer.0);
        Self { key, value: state.map(encode_state) }
    }

    /// A record that changes nothing. A reply behind it is sent only if this broker still leads the
    /// partition.
    pub(crate) fn barrier() -> Self {
        Self::pending_offsets::<()>(ProducerId(-1), None)
    }

    pub(crate) fn transaction<T: Serialize>(id: &str, state: Option<&T>) -> Self {
        Self { key: key(TRANSACTION_KEY, &[id]), value: state.map(encode_state) }
    }

    pub(crate) fn offset(
        group: &str,
        partition: &NamedPartition,
        committed: &Committed,
        level: FeatureLevel,
    ) -> Self {
        let Committed { position, topic, wall_ms, retention_ms } = committed;
        // Version 3 cannot hold longer metadata, which only a raised limit allows.
        let is_v3 = level >= FeatureLevel::V2 && i16::try_from(position.metadata.len()).is_ok();
        let mut value = if is_v3 { OFFSET_V3 } else { OFFSET_V4 }.to_be_bytes().to_vec();
        value.put_i64(position.offset.0);
        value.put_i32(position.leader_epoch.0);
        if is_v3 {
            value.put_u16(position.metadata.len() as u16);
        } else {
            // Postcard encodes varints as Kafka does.
            value = postcard::to_extend(&(position.metadata.len() + 1), value)
                .expect("a number encodes");
        }
        value.put_slice(position.metadata.as_bytes());
        value.put_i64(*wall_ms);
        value.put_u8(1 + u8::from(retention_ms.is_some()));
        value.put_slice(&TOPIC_ID_TAG);
        value.put_slice(&topic.0.0);
        if let Some(retention_ms) = retention_ms {
            value.put_slice(&RETENTION_TAG);
            value.put_i64(*retention_ms);
        }
        Self { value: Some(value), ..Self::offset_tombstone(group, partition) }
    }

    pub(crate) fn offset_tombstone(group: &str, (topic, index): &NamedPartition) -> Self {
        let mut key = key(OFFSET_KEY, &[group, topic]);
        key.put_i32(*index);
        Self { key, value: None }
    }
}

pub(crate) fn decode_state<T: DeserializeOwned>(
    value: Option<&[u8]>,
) -> Result<Option<T>, Unreadable> {
    let read =
        |value: &[u8]| postcard::from_bytes(value.strip_prefix(&VERSION.to_be_bytes())?).ok();
    value.map(|value| read(value).ok_or(Unreadable)).transpose()
}

/// Decodes what [`Record::member_v2`] wrote. Returns `None` for a tombstone or another version.
pub(crate) fn decode_v2<T: DeserializeOwned>(
    value: Option<&[u8]>,
) -> Result<Option<T>, Unreadable> {
    let state = value.and_then(|value| value.strip_prefix(&MEMBER_V2));
    state.map(|state| postcard::from_bytes(state).map_err(|_| Unreadable)).transpose()
}

pub(crate) fn decode_offset(value: Option<&[u8]>) -> Result<Option<Committed>, Unreadable> {
    value.map(|value| committed(value).ok_or(Unreadable)).transpose()
}

pub(crate) fn decode_transaction<T: DeserializeOwned>(
    key: &[u8],
    value: Option<&[u8]>,
) -> Result<(Arc<str>, Option<T>), Unreadable> {
    let id = key.strip_prefix(&TRANSACTION_KEY.to_be_bytes()).and_then(|mut key| name(&mut key));
    Ok((id.ok_or(Unreadable)?.into(), decode_state(value)?))
}

pub(crate) fn decode_key(mut key: &[u8]) -> Option<Key> {
    let key = &mut key;
    Some(match key.try_get_i16().ok()? {
        OFFSET_KEY => Key::Offset(name(key)?.into(), (name(key)?, key.try_get_i32().ok()?)),
        GROUP_KEY => Key::Group(name(key)?.into()),
        MEMBER_KEY => Key::Member(name(key)?.into(), name(key)?),
        PENDING_OFFSETS_KEY => Key::PendingOffsets(ProducerId(key.try_get_i64().ok()?)),
        SHARE_GROUP_KEY => Key::ShareGroup(name(key)?.into()),
        SHARE_MEMBER_KEY => Key::ShareMember(name(key)?.into(), name(key)?),
        SHARE_PARTITION_KEY => {
            let (group, topic) =
                (name(key)?, TopicId(Uuid(key.try_get_u128().ok()?.to_be_bytes())));
            Key::SharePartition(group.into(), PartitionId { topic, index: key.try_get_i32().ok()? })
        }
        _ => return None,
    })
}

fn text(bytes: &mut &[u8], size: usize) -> Option<String> {
    String::from_utf8(bytes.split_off(..size)?.to_vec()).ok()
}

pub(crate) fn name(bytes: &mut &[u8]) -> Option<String> {
    let size = bytes.try_get_u16().ok()?;
    text(bytes, size.into())
}

fn committed(mut value: &[u8]) -> Option<Committed> {
    let version = value.try_get_i16().ok()?;
    let (offset, epoch) = (value.try_get_i64().ok()?, value.try_get_i32().ok()?);
    let metadata = match version {
        OFFSET_V3 => name(&mut value)?,
        OFFSET_V4 => {
            let size: usize;
            (size, value) = postcard::take_from_bytes(value).ok()?;
            text(&mut value, size.checked_sub(1)?)?
        }
        _ => return None,
    };
    let wall_ms = value.try_get_i64().ok()?;
    let (topic, rest) = value.get(1..)?.strip_prefix(&TOPIC_ID_TAG)?.split_first_chunk()?;
    let retention_ms =
        rest.strip_prefix(&RETENTION_TAG).and_then(|mut rest| rest.try_get_i64().ok());
    let position =
        OffsetAndMetadata { offset: Offset(offset), leader_epoch: LeaderEpoch(epoch), metadata };
    Some(Committed { position, topic: TopicId(Uuid(*topic)), wall_ms, retention_ms })
}
