//! The Raft log in memory, and the image built from its applied entries. The store may be ahead of
//! the disk, and Raft tracks what is durable.

use std::sync::Arc;

use penstock_core::metadata::{self, Entry, Image, RaftState, Record, Snapshot};
use raft::eraftpb::{self, ConfState, EntryType, HardState};
use raft::{GetEntriesContext, StorageError};

/// The size charged for an entry besides its records, so that empty entries lead to a snapshot too.
const ENTRY_OVERHEAD_BYTES: u64 = 128;

pub(super) struct Store {
    pub image: Arc<Image>,
    /// The index and term just before `entries`.
    base: (u64, u64),
    entries: Vec<Entry>,
    hard_state: HardState,
    snapshot_index: u64,
    applied_bytes: u64,
}

/// Applies a committed entry.
pub(crate) fn replay(image: &mut Arc<Image>, entry: &Entry) -> Result<(), String> {
    let image = Arc::make_mut(image);
    if !entry.records.is_empty() {
        let records: Vec<Record> = metadata::decode(&entry.records)
            .map_err(|why| format!("cannot apply metadata entry {}: {why}", entry.index))?;
        records.iter().for_each(|record| image.replay(record));
    }
    image.index = entry.index;
    Ok(())
}

/// Converts an entry. Records go in the context, as Raft reads a quorum change's data as protobuf.
pub(super) fn to_raft(entry: &Entry) -> eraftpb::Entry {
    let Entry { index, term, changes_quorum, records } = entry.clone();
    let entry_type =
        if changes_quorum { EntryType::EntryConfChange } else { EntryType::EntryNormal };
    eraftpb::Entry { entry_type, index, term, context: records, ..Default::default() }
}

pub(super) fn from_raft(entry: eraftpb::Entry) -> Entry {
    let changes_quorum = entry.entry_type != EntryType::EntryNormal;
    Entry { index: entry.index, term: entry.term, changes_quorum, records: entry.context }
}

pub(super) fn conf_state(image: &Image) -> ConfState {
    let ids =
        |votes| image.quorum.iter().filter(move |it| it.votes == votes).map(|it| it.raft_id.0);
    ConfState::from((ids(true), ids(false)))
}

pub(super) fn to_raft_snapshot(image: &Image, term: u64, data: bytes::Bytes) -> eraftpb::Snapshot {
    let mut snapshot = eraftpb::Snapshot { data, ..Default::default() };
    let metadata = snapshot.mut_metadata();
    (metadata.index, metadata.term) = (image.index, term);
    metadata.set_conf_state(conf_state(image));
    snapshot
}

impl Store {
    pub fn new(state: RaftState) -> Self {
        let (term, image) = state.snapshot.map(|it| (it.term, it.image)).unwrap_or_default();
        let hard_state = HardState {
            term: state.term,
            vote: state.vote.map_or(raft::INVALID_ID, |id| id.0),
            commit: state.commit.max(image.index),
            ..Default::default()
        };
        let (base, snapshot_index) = ((image.index, term), image.index);
        Self { image, base, entries: state.entries, hard_state, snapshot_index, applied_bytes: 0 }
    }

    /// Stores Raft's latest hard state, and returns whether the term or the vote has changed.
    pub fn note_vote(&mut self, latest: Option<&HardState>) -> bool {
        let Some(latest) = latest else { return false };
        let before = std::mem::replace(&mut self.hard_state, latest.clone());
        (before.term, before.vote) != (latest.term, latest.vote)
    }

    pub fn append(&mut self, entries: &[Entry]) {
        if let Some(first) = entries.first() {
            self.entries.truncate((first.index - self.base.0 - 1) as usize);
            self.entries.extend_from_slice(entries);
        }
    }

    pub fn restore(&mut self, snapshot: &Snapshot) {
        self.image = snapshot.image.clone();
        self.base = (self.image.index, snapshot.term);
        self.entries.clear();
        (self.snapshot_index, self.applied_bytes) = (self.image.index, 0);
    }

    pub fn apply(&mut self, entry: &Entry) -> Result<(), String> {
        self.applied_bytes += entry.records.len() as u64 + ENTRY_OVERHEAD_BYTES;
        replay(&mut self.image, entry)
    }

    /// The entries after `index`, unless some are compacted.
    pub fn after(&self, index: u64) -> Option<&[Entry]> {
        self.entries.get(index.checked_sub(self.base.0)? as usize..)
    }

    pub fn applied_after(&self, index: u64) -> Option<&[Entry]> {
        self.after(index)?.get(..self.image.index.checked_sub(index)? as usize)
    }

    fn term_at(&self, index: u64) -> raft::Result<u64> {
        match index.checked_sub(self.base.0 + 1) {
            None if index == self.base.0 => Ok(self.base.1),
            None => Err(StorageError::Compacted.into()),
            Some(at) => Ok(self.entries.get(at as usize).ok_or(StorageError::Unavailable)?.term),
        }
    }

    pub fn applied_term(&self) -> u64 {
        self.term_at(self.image.index).expect("compaction stops at the image")
    }

    /// Returns a snapshot and the entries after it, once `threshold_bytes` have been applied.
    /// Entries since the previous snapshot stay in memory, to spare a lagging follower a snapshot.
    pub fn compact(&mut self, threshold_bytes: u64) -> Option<(Snapshot, Vec<Entry>)> {
        if self.applied_bytes < threshold_bytes {
            return None;
        }
        let base = (self.snapshot_index, self.term_at(self.snapshot_index).ok()?);
        self.entries.drain(..(base.0 - self.base.0) as usize);
        (self.base, self.snapshot_index, self.applied_bytes) = (base, self.image.index, 0);
        let snapshot = Snapshot { term: self.applied_term(), image: self.image.clone() };
        Some((snapshot, self.after(self.image.index)?.to_vec()))
    }
}

impl raft::Storage for Store {
    fn initial_state(&self) -> raft::Result<raft::RaftState> {
        Ok(raft::RaftState::new(self.hard_state.clone(), conf_state(&self.image)))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<eraftpb::Entry>> {
        let tail = low.checked_sub(1).and_then(|index| self.after(index));
        let wanted = tail.ok_or(StorageError::Compacted)?.get(..(high - low) as usize);
        let wanted = wanted.ok_or(StorageError::Unavailable)?;
        let (limit, mut bytes) = (max_size.into().unwrap_or(u64::MAX), 0);
        let fitting = wanted.iter().take_while(|entry| {
            bytes += entry.records.len() as u64 + ENTRY_OVERHEAD_BYTES;
            entry.index == low || bytes <= limit
        });
        Ok(fitting.map(to_raft).collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        self.term_at(index)
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.base.0 + self.entries.len() as u64)
    }

    fn snapshot(&self, _: u64, _: u64) -> raft::Result<eraftpb::Snapshot> {
        let data = metadata::encode(self.image.level, &self.image).into();
        Ok(to_raft_snapshot(&self.image, self.applied_term(), data))
    }
}
