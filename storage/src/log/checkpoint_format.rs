//! The format of `penstock.checkpoint`. Feature level 1 writes version 2. Later levels write
//! version 3, which is version 2 followed by tagged fields.
//!
//! Version 2 has no field for a log that needs a replay. It stores an [invalid](IndexChecksums::INVALID)
//! index checksum instead, which release 0.1.0 takes for an index to rebuild.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use penstock_core::Offset;
use penstock_core::metadata::FeatureLevel;
use penstock_core::metadata::format::{TaggedFields, Tags};
use serde::{Deserialize, Serialize};

use super::compaction::Progress;
use crate::disk::Disk;
use crate::epochs::Epochs;
use crate::index::IndexChecksums;
use crate::producers::Producers;
use crate::segment::Summary;
use crate::transactions::Transactions;
use crate::{Result, StorageError, envelope};

pub const FILE_NAME: &str = "penstock.checkpoint";
const UNTAGGED_VERSION: u32 = 2;
const TAGGED_VERSION: u32 = 3;

const GAPS_BELOW: u32 = 0;
const SCRUBBED_MS: u32 = 1;
const SUSPECTS: u32 = 2;
const PARTLY_INDEXED: u32 = 3;
const NEEDS_REPLAY: u32 = 4;
const UNDECIDED: u32 = 5;

/// The contents of a checkpoint. Postcard encodes these fields and their own fields by position, so
/// new fields must go in [`Integrity`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredCheckpoint {
    pub log_start: Offset,
    pub recovery_point: Offset,
    pub high_watermark: Offset,
    /// The segments that hold a batch.
    pub segments: Vec<(Summary, IndexChecksums)>,
    pub epochs: Epochs,
    pub producers: Producers,
    pub compaction: Progress,
    pub transactions: Transactions,
    /// The tagged fields, or `None` in version 2.
    #[serde(skip)]
    pub integrity: Option<Integrity>,
}

/// A log's offset gaps and damage. The same-named fields of `Log` and `Faults` document each.
#[derive(Debug, Default, PartialEq)]
pub struct Integrity {
    pub gaps_below: Offset,
    /// When each of [`StoredCheckpoint::segments`] was last scrubbed.
    pub scrubbed_ms: Vec<i64>,
    pub suspects: BTreeSet<Offset>,
    pub partly_indexed: BTreeSet<Offset>,
    pub needs_replay: bool,
    pub undecided: Vec<Range<Offset>>,
}

impl StoredCheckpoint {
    pub fn read(disk: &dyn Disk, dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(FILE_NAME);
        disk.read(&path)?.map(|bytes| Self::decode(&bytes, &path)).transpose()
    }

    pub(super) fn decode(bytes: &[u8], path: &Path) -> Result<Self> {
        if bytes.starts_with(&UNTAGGED_VERSION.to_be_bytes()) {
            return envelope::decode(UNTAGGED_VERSION, bytes, path);
        }
        let (stored, tags): (Self, TaggedFields) = envelope::decode(TAGGED_VERSION, bytes, path)?;
        let integrity = || {
            Some(Integrity {
                gaps_below: tags.get(GAPS_BELOW)?,
                scrubbed_ms: tags.get(SCRUBBED_MS)?,
                suspects: tags.get(SUSPECTS)?,
                partly_indexed: tags.get(PARTLY_INDEXED)?,
                needs_replay: tags.get(NEEDS_REPLAY)?,
                undecided: tags.get(UNDECIDED)?,
            })
        };
        let integrity =
            integrity().ok_or_else(|| StorageError::damaged(path, "it does not decode"))?;
        Ok(Self { integrity: Some(integrity), ..stored })
    }

    pub(super) fn encode(&self, level: FeatureLevel) -> Vec<u8> {
        let Some(integrity) = self.integrity.as_ref().filter(|_| level >= FeatureLevel::V2) else {
            return envelope::encode(UNTAGGED_VERSION, self);
        };
        let tags = TaggedFields::default()
            .with(GAPS_BELOW, &integrity.gaps_below)
            .with(SCRUBBED_MS, &integrity.scrubbed_ms)
            .with(SUSPECTS, &integrity.suspects)
            .with(PARTLY_INDEXED, &integrity.partly_indexed)
            .with(NEEDS_REPLAY, &integrity.needs_replay)
            .with(UNDECIDED, &integrity.undecided);
        envelope::encode(TAGGED_VERSION, &(self, tags))
    }
}
