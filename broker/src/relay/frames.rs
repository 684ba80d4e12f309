//! Errands on the wire. They share the brokers' listener with Kafka's requests, under a key that
//! is no API's: the key, a version, then a postcard value. A reply has no key.

use bytes::Bytes;
use penstock_core::{ErrorCode, PartitionId};
use serde::Serialize;

use super::Errand;

pub(crate) const API_KEY: i16 = 10_000;
const KEY: [u8; 2] = API_KEY.to_be_bytes();
const VERSION: [u8; 2] = 1i16.to_be_bytes();

pub(crate) fn is_errand(frame: &[u8]) -> bool {
    frame.starts_with(&KEY)
}

/// A whole frame, with its length.
fn frame(key: &[u8], value: &impl Serialize) -> Bytes {
    let mut frame =
        postcard::to_extend(value, [&[0; 4], key, &VERSION].concat()).expect("plain data encodes");
    let size = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&size.to_be_bytes());
    frame.into()
}

pub(super) fn request(number: u64, partition: PartitionId, errand: &Errand) -> Bytes {
    frame(&KEY, &(number, partition, errand))
}

pub(super) fn read_request(frame: &[u8]) -> Option<(u64, PartitionId, Errand)> {
    postcard::from_bytes(frame.strip_prefix(&KEY)?.strip_prefix(&VERSION)?).ok()
}

pub(super) fn reply(number: u64, outcome: Result<u64, ErrorCode>) -> Bytes {
    frame(&[], &(number, outcome))
}

pub(super) fn read_reply(frame: &[u8]) -> Option<(u64, Result<u64, ErrorCode>)> {
    postcard::from_bytes(frame.strip_prefix(&VERSION)?).ok()
}
