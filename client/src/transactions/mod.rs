//! Transactions as their coordinators know them, joined with what is open in each partition.

mod abort;
mod coordinators;
mod holds;
mod producers;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use penstock_core::{NodeId, ProducerId};

use crate::{Client, Partition, Result, TopicPartition, age};
use coordinators::Filter;
pub use holds::{Hold, Standing};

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
    /// Those that are still to get its marker, each with what it has open there, if anything.
    pub partitions: BTreeMap<TopicPartition, Option<Hold>>,
}

#[derive(Clone, Debug)]
pub struct Survey {
    /// The open ones, oldest first, and then the others by id.
    pub transactions: Vec<Transaction>,
    /// In order of partition and offset.
    pub hanging: Vec<Hold>,
    /// The partitions that could not be asked.
    pub offline: Vec<TopicPartition>,
}

impl Transaction {
    pub fn is_open(&self) -> bool {
        OPEN_STATES.contains(&&*self.state)
    }

    /// `None` unless it is open.
    pub fn age(&self) -> Option<Duration> {
        self.started_ms.filter(|_| self.is_open()).map(age)
    }

    pub fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.partitions.values().flatten()
    }

    /// Whether its coordinator is going to write a marker to this partition.
    fn covers(&self, id: &TopicPartition) -> bool {
        self.is_open() && self.partitions.contains_key(id)
    }

    fn attach(&mut self, hold: Hold) {
        if let Some(slot) = self.partitions.get_mut(&hold.partition) {
            *slot = Some(hold);
        }
    }
}

/// The ids of those that have a leader, and of those that have none.
fn by_presence<'a>(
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
    /// The open and the hanging transactions of the cluster, and with `all` the idle ids too.
    pub fn survey_transactions(&mut self, all: bool) -> Result<Survey> {
        let (online, offline) = by_presence(self.metadata(None)?.partitions());
        let (hanging, live): (Vec<_>, Vec<_>) =
            self.holds(&online)?.into_iter().partition(Hold::is_hanging);
        let found = self.transactions(if all { Filter::All } else { Filter::Open })?;
        let mut by_producer: BTreeMap<_, _> =
            found.into_iter().map(|one| (one.producer, one)).collect();
        for hold in live {
            if let Some(owner) = by_producer.get_mut(&hold.producer) {
                owner.attach(hold);
            }
        }
        let mut transactions: Vec<_> =
            by_producer.into_values().filter(|one| all || one.is_open()).collect();
        transactions.sort_by_cached_key(|one| {
            (!one.is_open(), one.started_ms.filter(|_| one.is_open()), one.id.clone())
        });
        Ok(Survey { transactions, hanging, offline })
    }

    /// One id, and those of its partitions that could not be asked.
    pub fn transaction(&mut self, id: &str) -> Result<(Transaction, Vec<TopicPartition>)> {
        let mut transaction = self.coordinated(id)?;
        let cluster = self.metadata_of(transaction.partitions.keys())?;
        let (online, offline) =
            by_presence(transaction.partitions.keys().filter_map(|id| cluster.partition(id)));
        for mut hold in self.open_in(&online)? {
            if hold.producer == transaction.producer {
                hold.attribute(Some(&transaction), false);
                transaction.attach(hold);
            }
        }
        Ok((transaction, offline))
    }

    /// The ids that these producers hold.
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
