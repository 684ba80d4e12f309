//! The records of `__consumer_offsets` and `__transaction_state`. Each holds a thing's whole state,
//! so compaction is safe.
//!
//! Committed offsets are in Kafka's format, which lag monitors read. All the rest are in our
//! own, under key types that Kafka does not use: a version, then a postcard value.
//!
//! A commit is in Kafka's version 3, the newest that every lag monitor knows. Its topic's id and any
//! retention time follow the last field, where those stop reading. At feature level 1 a commit is in
//! version 4, with the two as tagged fields, since release 0.1.0 reads no other.

use std::sync::Arc;

use bytes::{Buf, BufMut};
use penstock_core::metadata::FeatureLevel;
use penstock_core::{LeaderEpoch, Offset, ProducerId, TopicId, Uuid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::group::Membership;
use crate::offsets::Committed;
use crate::pending::Stake;
use crate::{NamedPartition, Position, consumer};

const OFFSET_KEY: i16 = 1;
const OFFSET_V3: i16 = 3;
const OFFSET_V4: i16 = 4;
/// Tagged field 0, of 16 bytes.
const TOPIC_ID_TAG: [u8; 2] = [0, 16];
/// Tagged field 10000, of 8 bytes, which is our own.
const RETENTION_TAG: [u8; 3] = [0x90, 0x4e, 8];
const GROUP_KEY: i16 = 10_000;
const MEMBER_KEY: i16 = 10_001;
const STAKE_KEY: i16 = 10_002;
const TRANSACTION_KEY: i16 = 10_003;
const VERSION: i16 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub key: Vec<u8>,
    /// `None` is a tombstone.
    pub value: Option<Vec<u8>>,
}

/// The record is damaged, or from a later release.
#[derive(Debug, PartialEq, Eq)]
pub struct Unreadable;

pub(crate) enum Stored {
    Group(Arc<str>, Box<Change>),
    Stake(ProducerId, Option<Stake>),
}

pub(crate) enum Change {
    Offset(NamedPartition, Option<Committed>),
    Group(Option<Membership>),
    Member(String, Option<consumer::Member>),
}

fn key(kind: i16, names: &[&str]) -> Vec<u8> {
    let mut key = kind.to_be_bytes().to_vec();
    for name in names {
        key.put_u16(name.len() as u16);
        key.put_slice(name.as_bytes());
    }
    key
}

fn own(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, VERSION.to_be_bytes().to_vec()).expect("plain data encodes")
}

impl Record {
    pub(crate) fn group(group: &str, state: Option<&Membership>) -> Self {
        Self { key: key(GROUP_KEY, &[group]), value: state.map(own) }
    }

    pub(crate) fn member(group: &str, id: &str, state: Option<&consumer::Member>) -> Self {
        Self { key: key(MEMBER_KEY, &[group, id]), value: state.map(own) }
    }

    pub(crate) fn stake(producer: ProducerId, state: Option<&Stake>) -> Self {
        let mut key = key(STAKE_KEY, &[]);
        key.put_i64(producer.0);
        Self { key, value: state.map(own) }
    }

    /// Changes nothing, but a reply behind it leaves only if its partition is still led from here.
    pub(crate) fn barrier() -> Self {
        Self::stake(ProducerId(-1), None)
    }

    pub(crate) fn transaction<T: Serialize>(id: &str, state: Option<&T>) -> Self {
        Self { key: key(TRANSACTION_KEY, &[id]), value: state.map(own) }
    }

    pub(crate) fn offset(
        group: &str,
        partition: &NamedPartition,
        committed: &Committed,
        level: FeatureLevel,
    ) -> Self {
        let Committed { position, topic, wall_ms, retention_ms } = committed;
        // Version 3 has no room for longer metadata, which only a raised limit lets in.
        let is_v3 = level >= FeatureLevel::V2 && i16::try_from(position.metadata.len()).is_ok();
        let mut value = if is_v3 { OFFSET_V3 } else { OFFSET_V4 }.to_be_bytes().to_vec();
        value.put_i64(position.offset.0);
        value.put_i32(position.leader_epoch.0);
        if is_v3 {
            value.put_u16(position.metadata.len() as u16);
        } else {
            // Postcard's varints are Kafka's.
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

fn or_tombstone<T>(value: Option<&[u8]>, read: fn(&[u8]) -> Option<T>) -> Option<Option<T>> {
    value.map_or(Some(None), |value| read(value).map(Some))
}

pub(crate) fn decode_transaction<T: DeserializeOwned>(
    key: &[u8],
    value: Option<&[u8]>,
) -> Result<(Arc<str>, Option<T>), Unreadable> {
    let id = key.strip_prefix(&TRANSACTION_KEY.to_be_bytes()).and_then(|mut key| name(&mut key));
    id.map(Arc::from).zip(or_tombstone(value, read_own)).ok_or(Unreadable)
}

pub(crate) fn decode(mut key: &[u8], value: Option<&[u8]>) -> Result<Stored, Unreadable> {
    let mut read = || {
        let kind = key.try_get_i16().ok()?;
        if kind == STAKE_KEY {
            return Some(Stored::Stake(
                ProducerId(key.try_get_i64().ok()?),
                or_tombstone(value, read_own)?,
            ));
        }
        let group = name(&mut key)?;
        let change = match kind {
            OFFSET_KEY => Change::Offset(
                (name(&mut key)?, key.try_get_i32().ok()?),
                or_tombstone(value, committed)?,
            ),
            GROUP_KEY => Change::Group(or_tombstone(value, read_own)?),
            MEMBER_KEY => Change::Member(name(&mut key)?, or_tombstone(value, read_own)?),
            _ => return None,
        };
        Some(Stored::Group(group.into(), Box::new(change)))
    };
    read().ok_or(Unreadable)
}

fn text(bytes: &mut &[u8], size: usize) -> Option<String> {
    String::from_utf8(bytes.split_off(..size)?.to_vec()).ok()
}

pub(crate) fn name(bytes: &mut &[u8]) -> Option<String> {
    let size = bytes.try_get_u16().ok()?;
    text(bytes, size.into())
}

fn read_own<T: DeserializeOwned>(value: &[u8]) -> Option<T> {
    postcard::from_bytes(value.strip_prefix(&VERSION.to_be_bytes())?).ok()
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
    let position = Position { offset: Offset(offset), leader_epoch: LeaderEpoch(epoch), metadata };
    Some(Committed { position, topic: TopicId(Uuid(*topic)), wall_ms, retention_ms })
}
