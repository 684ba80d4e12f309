//! `.txnindex` files, each of which lists the transactions aborted in its segment. The files are
//! only for Kafka's tools: a log uses its checkpoint and its batches.

use std::path::Path;

use penstock_core::{Offset, ProducerId};

use super::{Log, Segment};
use crate::Result;
use crate::disk::Disk;
use crate::segment::{self, TRANSACTION_INDEX};
use crate::transactions::AbortedTxn;

const ENTRY_VERSION: [u8; 2] = [0, 0];

/// Decodes an entry, and returns whether it has the one known version.
pub(crate) fn txn_entry(entry: &[u8; 34]) -> (AbortedTxn, bool) {
    let (version, fields) = entry.split_at(ENTRY_VERSION.len());
    let field = |at: usize| i64::from_be_bytes(fields.as_chunks().0[at]);
    let [first, last, last_stable] = [1, 2, 3].map(|at| Offset(field(at)));
    let aborted = AbortedTxn { producer: ProducerId(field(0)), first, last, last_stable };
    (aborted, version == ENTRY_VERSION)
}

/// The contents of one segment's `.txnindex`. A segment without entries has no such file.
#[derive(Debug)]
pub(super) struct TxnIndex {
    pub base: Offset,
    pub entries: Vec<AbortedTxn>,
}

impl TxnIndex {
    fn contents(&self) -> Option<Vec<u8>> {
        let entry = |one: &AbortedTxn| {
            let fields = [one.producer.0, one.first.0, one.last.0, one.last_stable.0];
            ENTRY_VERSION.into_iter().chain(fields.into_iter().flat_map(i64::to_be_bytes))
        };
        (!self.entries.is_empty()).then(|| self.entries.iter().flat_map(entry).collect())
    }

    pub fn write(&self, disk: &dyn Disk, dir: &Path) -> Result<()> {
        let path = segment::path(dir, self.base, TRANSACTION_INDEX);
        match self.contents() {
            Some(contents) => disk.write(&path, &contents).map(drop),
            None => disk.remove(&path),
        }
    }
}

impl Log {
    fn aborted_in(&self, segment: &Segment) -> &[AbortedTxn] {
        self.transactions.ending_between(segment.summary.base, segment.summary.end)
    }

    /// The transaction indexes whose files are out of date.
    pub(super) fn stale_txn_indexes(&self) -> Vec<TxnIndex> {
        let stale = self.segments.iter().filter_map(|segment| {
            let (base, entries) = (segment.summary.base, self.aborted_in(segment));
            (segment.txn_indexed != Some(entries.len()))
                .then(|| TxnIndex { base, entries: entries.into() })
        });
        stale.collect()
    }

    /// Rewrites missing or wrong transaction indexes, given the directory's sorted `names`. Blocks.
    pub(super) fn repair_txn_indexes(&mut self, names: &[String]) -> Result<()> {
        for at in 0..self.segments.len() {
            let base = self.segments[at].summary.base;
            let index = TxnIndex { base, entries: self.aborted_in(&self.segments[at]).into() };
            let found = match names.binary_search(&format!("{base:020}.{TRANSACTION_INDEX}")) {
                Ok(_) => self.disk.read(&segment::path(&self.dir, base, TRANSACTION_INDEX))?,
                Err(_) => None,
            };
            // If the write fails, as on a full disk, the next checkpoint retries it.
            let is_right = found == index.contents() || index.write(&*self.disk, &self.dir).is_ok();
            self.segments[at].txn_indexed = is_right.then_some(index.entries.len());
        }
        Ok(())
    }
}
