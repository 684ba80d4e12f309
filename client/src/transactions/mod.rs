//! Transactions as their coordinators know them, joined with what is open in each partition.

mod abort;
mod coordinators;
mod hanging;
mod producers;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use penstock_core::{NodeId, ProducerId};

use crate::{Client, Partition, Result, TopicPartition, age};
use coordinators::Filter;
pub use hanging::{OpenStatus, OpenTransaction};

const ONGOING: &str = "Ongoing";
/// The states in which partitions still wait for a marker.
const OPEN_STATES: [&str; 4] = [ONGOING, "PrepareCommit", "PrepareAbort", "PrepareEpochFence"];

/// A transactional id, and its latest transaction.
#[derive(Clone, Debug)]
pub struct Transaction {
    pub id: String,
    pub coordinator: NodeId,
    pub state: String,
    pub producer: ProducerId,
    pub epoch: i16,
    pub timeout: Duration,
    pub started_ms: Option<i64>,
    /// The partitions that still need a marker, each with what the transaction has open there.
    pub partitions: BTreeMap<TopicPartition, Option<OpenTransaction>>,
}

#[derive(Clone, Debug)]
pub struct TransactionListing {
    /// The ids with an open transaction, oldest first, and then the other ids by name.
    pub transactions: Vec<Transaction>,
    /// The hanging transactions, in order of partition and offset.
    pub hanging: Vec<OpenTransaction>,
    /// The offline partitions, which could not be checked.
    pub offline: Vec<TopicPartition>,
}

impl Transaction {
    pub fn is_open(&self) -> bool {
        OPEN_STATES.contains(&&*self.state)
    }

    /// The transaction's age, or `None` unless it is open.
    pub fn age(&self) -> Option<Duration> {
        self.started_ms.filter(|_| self.is_open()).map(age)
    }

    pub fn open_transactions(&self) -> impl Iterator<Item = &OpenTransaction> {
        self.partitions.values().flatten()
    }

    /// Whether the coordinator is going to write a marker to this partition.
    fn covers(&self, id: &TopicPartition) -> bool {
        self.is_open() && self.partitions.contains_key(id)
    }

    fn attach(&mut self, open_txn: OpenTransaction) {
        if let Some(slot) = self.partitions.get_mut(&open_txn.partition) {
            *slot = Some(open_txn);
        }
    }
}

/// Splits partitions into the online ones and the offline ones.
fn split_online<'a>(
    partitions: impl Iterator<Item = &'a Partition>,
) -> (Vec<TopicPartition>, Vec<TopicPartition>) {
    let (mut online, mut offline) = (Vec::new(), Vec::new());
    for partition in partitions {
        let side = if partition.leader.is_some() { &mut online } else { &mut offline };
        side.push(partition.id.clone());
    }
    (online, offline)
}

impl Client {
    /// Lists the cluster's open and hanging transactions, and with `all` the idle transactional ids
    /// too.
    pub fn list_transactions(&mut self, all: bool) -> Result<TransactionListing> {
        let (online, offline) = split_online(self.metadata(None)?.partitions());
        let (hanging, live): (Vec<_>, Vec<_>) =
            self.open_transactions(&online)?.into_iter().partition(OpenTransaction::is_hanging);
        let found = self.transactions(if all { Filter::All } else { Filter::Open })?;
        let mut by_producer: BTreeMap<_, _> =
            found.into_iter().map(|one| (one.producer, one)).collect();
        for open_txn in live {
            if let Some(owner) = by_producer.get_mut(&open_txn.producer) {
                owner.attach(open_txn);
            }
        }
        let mut transactions: Vec<_> =
            by_producer.into_values().filter(|one| all || one.is_open()).collect();
        transactions.sort_by_cached_key(|one| {
            (!one.is_open(), one.started_ms.filter(|_| one.is_open()), one.id.clone())
        });
        Ok(TransactionListing { transactions, hanging, offline })
    }

    /// Describes one transactional id. Also returns its offline partitions, which could not be
    /// checked.
    pub fn transaction(&mut self, id: &str) -> Result<(Transaction, Vec<TopicPartition>)> {
        let mut transaction = self.describe_transaction(id)?;
        let cluster = self.metadata_of(transaction.partitions.keys())?;
        let (online, offline) =
            split_online(transaction.partitions.keys().filter_map(|id| cluster.partition(id)));
        for mut open_txn in self.open_in(&online)? {
            if open_txn.producer == transaction.producer {
                open_txn.attribute(Some(&transaction), false);
                transaction.attach(open_txn);
            }
        }
        Ok((transaction, offline))
    }

    /// Finds the transactional id of each of these producers.
    fn owners(
        &mut self,
        producers: BTreeSet<ProducerId>,
    ) -> Result<BTreeMap<ProducerId, Transaction>> {
        if producers.is_empty() {
            return Ok(BTreeMap::new());
        }
        let found = self.transactions(Filter::Producers(producers))?;
        Ok(found.into_iter().map(|one| (one.producer, one)).collect())
    }
}
