//! The checkers. They see what clients see, the metadata images and the files on the disks, and
//! nothing of a shard's insides.

pub mod atomicity;
pub mod completion;
pub mod convergence;
mod durability;
pub mod fencing;
mod leadership;
pub mod logs;
pub mod offsets;
mod sequence;
mod watermark;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use penstock_core::Offset;
use penstock_core::batch::Header;
use penstock_core::metadata::{Image, Partition};
use penstock_storage::disk::MemoryDisk;

use crate::Totals;
use crate::plan::{Plan, TOPIC};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checker {
    Leadership,
    Durability,
    Sequence,
    HighWatermark,
    Atomicity,
    Fencing,
    Completion,
    Convergence,
    /// A client got an answer that it has no way to handle.
    Protocol,
    /// A node gave up or could not start, though its disk worked.
    Exit,
    Panic,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub checker: Checker,
    pub what: String,
}

pub type Verdict<T = ()> = Result<T, Failure>;

impl Checker {
    pub fn name(self) -> &'static str {
        match self {
            Self::Leadership => "one leader per epoch",
            Self::Durability => "durability",
            Self::Sequence => "producer sequence",
            Self::HighWatermark => "high watermark",
            Self::Atomicity => "atomicity",
            Self::Fencing => "fencing",
            Self::Completion => "completion",
            Self::Convergence => "convergence",
            Self::Protocol => "protocol",
            Self::Exit => "unexpected exit",
            Self::Panic => "panic",
        }
    }

    pub(crate) fn fails<T>(self, what: impl Into<String>) -> Verdict<T> {
        Err(Failure { checker: self, what: what.into() })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.checker.name(), self.what)
    }
}

pub struct Checks {
    /// The latest image that any node has had.
    pub newest: Arc<Image>,
    pub leaders: leadership::Leaders,
    pub watermarks: watermark::Watermarks,
    pub transactions: atomicity::Transactions,
    pub fences: fencing::Fences,
    /// The stable offset that was last fetched for each transactional id.
    pub last_offsets: BTreeMap<usize, i64>,
    /// What the last audit found, which is a failure if it lasts.
    pub left_open: Option<Failure>,
    ledger: durability::Ledger,
    /// Each partition's log as a process left it, on any node.
    old_logs: Vec<(usize, Vec<Header>)>,
    partitions: usize,
    may_lose_records: bool,
    compacts: bool,
    /// By partition, the offsets that consumers were led past.
    skipped: Vec<(usize, Range<Offset>)>,
}

impl Checks {
    pub fn new(plan: &Plan) -> Self {
        Self {
            newest: Arc::default(),
            leaders: Default::default(),
            watermarks: watermark::Watermarks::new(plan.is_reckless),
            transactions: Default::default(),
            fences: Default::default(),
            last_offsets: BTreeMap::new(),
            left_open: None,
            ledger: Default::default(),
            old_logs: Vec::new(),
            partitions: plan.partitions,
            may_lose_records: plan.is_reckless,
            compacts: plan.compacts,
            skipped: Vec::new(),
        }
    }

    pub fn partition(&self, index: usize) -> Option<&Arc<Partition>> {
        self.partition_of(TOPIC, index)
    }

    pub fn partition_of(&self, topic: &str, index: usize) -> Option<&Arc<Partition>> {
        self.newest.topic_named(topic)?.partition(index as i32)
    }

    /// Passes anything where records may be lost.
    pub fn if_durable(&self, verdict: Verdict) -> Verdict {
        if self.may_lose_records { Ok(()) } else { verdict }
    }

    pub fn image(&mut self, image: &Arc<Image>, totals: &mut Totals) -> Verdict {
        if image.index > self.newest.index {
            count_changes(&self.newest, image, totals);
            self.newest = image.clone();
        }
        self.leaders.image(image)
    }

    /// A client was told that this batch is committed at `offset`.
    pub fn committed(
        &mut self,
        partition: usize,
        offset: Offset,
        batch: &Header,
        how: &'static str,
    ) -> Verdict {
        if self.may_lose_records || !self.is_permanent(batch) {
            return Ok(());
        }
        self.ledger.add(partition, offset, batch, how)
    }

    /// False for a batch that compaction may remove or rewrite.
    pub fn is_permanent(&self, batch: &Header) -> bool {
        !self.compacts || batch.producer().is_some()
    }

    /// A consumer was given a batch that lies past these offsets, and nothing for them.
    pub fn skipped(&mut self, partition: usize, offsets: Range<Offset>) -> Verdict {
        if !self.compacts {
            let what = format!("a consumer of partition {partition} was led past {offsets:?}");
            return Checker::Protocol.fails(what);
        }
        self.skipped.push((partition, offsets));
        Ok(())
    }

    /// A consumer was told that the log no longer holds what it read up to `offset`.
    pub fn read_is_gone(&self, partition: usize, offset: Offset) -> Verdict {
        if self.may_lose_records { Ok(()) } else { durability::read_is_gone(partition, offset) }
    }

    /// A producer's oldest batch was refused as out of order.
    pub fn out_of_order(&self, partition: usize, batch: &Header) -> Verdict {
        if self.may_lose_records { Ok(()) } else { sequence::out_of_order(partition, batch) }
    }

    /// Notes what a disk holds, before that is lost or cut.
    pub fn keep_for_later(&mut self, disk: &MemoryDisk) {
        for index in 0..self.partitions {
            let mut log = logs::read(disk, index, self.compacts);
            log.retain(|batch| self.is_permanent(batch));
            self.old_logs.push((index, log));
        }
    }

    /// Takes the log that each partition's replicas have converged on.
    pub fn finish(&mut self, logs: &[Vec<Header>]) -> Verdict {
        let old = self.old_logs.iter().map(|(index, log)| (*index, log));
        leadership::one_writer(old.chain(logs.iter().enumerate()))?;
        if !self.may_lose_records {
            self.ledger.is_within(logs)?;
            for (index, offsets) in &self.skipped {
                durability::was_gap(*index, offsets, &logs[*index])?;
            }
            logs.iter().enumerate().try_for_each(|(index, log)| sequence::is_dense(index, log))?;
            logs.iter().enumerate().try_for_each(|(index, log)| self.fences.hold_in(index, log))?;
            self.transactions.are_whole()?;
            for (&id, &offset) in &self.last_offsets {
                let floor = offsets::floor(&self.transactions, id);
                offsets::fetched(&mut self.transactions, id, &[offset], floor)?;
            }
        }
        Ok(())
    }
}

fn count_changes(older: &Image, image: &Image, totals: &mut Totals) {
    let is_raised = image.level > older.level && !older.topics.is_empty();
    totals.add("feature levels raised in mid-run", is_raised.into());
    for (id, new) in image.topics.values().flat_map(|topic| topic.iter()) {
        let Some((_, old)) = older.partition(id) else { continue };
        totals.add("elections", (new.leader.is_some() && new.leader != old.leader).into());
        totals.add("ISR changes", (new.isr != old.isr).into());
        totals.add("changes of replicas", (new.replicas != old.replicas).into());
    }
}
