//! The envelope of Penstock's own small files: a version, a checksum, then a postcard value.

use std::path::Path;

use penstock_core::batch::crc32c;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Result, StorageError};

pub fn encode(version: u32, value: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_stdvec(value).expect("plain data encodes");
    let crc = crc32c(&body) ^ version;
    [&version.to_be_bytes()[..], &crc.to_be_bytes(), &body].concat()
}

pub fn decode<T: DeserializeOwned>(version: u32, bytes: &[u8], path: &Path) -> Result<T> {
    let damaged = |what| StorageError::damaged(path, what);
    let (head, body) = bytes.split_first_chunk().ok_or_else(|| damaged("it is truncated"))?;
    let head = u64::from_be_bytes(*head);
    let found = (head >> 32) as u32;
    // The checksum covers the version, so that damage is never taken for a newer format.
    if head as u32 != crc32c(body) ^ found {
        return Err(damaged("its checksum is wrong"));
    }
    if found > version {
        return Err(StorageError::FromTheFuture { path: path.into(), version: found });
    }
    let value = postcard::from_bytes(body).ok().filter(|_| found == version);
    value.ok_or(damaged("it does not decode"))
}
