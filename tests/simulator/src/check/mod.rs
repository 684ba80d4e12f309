//! The checkers. They see what clients see, the metadata images and the files on the disks, but no
//! internal state of a shard.

pub mod atomicity;
pub mod bucket;
pub mod completion;
mod deletions;
mod durability;
mod epoch_bumps;
pub mod fencing;
pub mod files;
mod flip;
pub mod groups;
mod leadership;
pub mod lineage;
pub mod liveness;
pub mod logs;
pub mod offsets;
mod sequence;
pub mod shares;
mod watermark;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use penstock_core::batch::Header;
use penstock_core::metadata::{Image, Partition};
use penstock_core::{Offset, PartitionId};
use penstock_storage::disk::MemoryDisk;

use crate::Totals;
use crate::plan::{Plan, TOPIC};
pub use flip::Flip;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checker {
    Leadership,
    Durability,
    Sequence,
    HighWatermark,
    Atomicity,
    Fencing,
    EpochBump,
    Completion,
    Convergence,
    Liveness,
    Groups,
    Shares,
    Link,
    Files,
    /// A client got a response that it cannot handle.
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

pub type CheckResult<T = ()> = Result<T, Failure>;

impl Checker {
    pub fn name(self) -> &'static str {
        match self {
            Self::Leadership => "one leader per epoch",
            Self::Durability => "durability",
            Self::Sequence => "producer sequence",
            Self::HighWatermark => "high watermark",
            Self::Atomicity => "atomicity",
            Self::Fencing => "fencing",
            Self::EpochBump => "epoch bump",
            Self::Completion => "completion",
            Self::Convergence => "convergence",
            Self::Liveness => "liveness",
            Self::Groups => "groups",
            Self::Shares => "share group",
            Self::Link => "link",
            Self::Files => "files",
            Self::Protocol => "protocol",
            Self::Exit => "unexpected exit",
            Self::Panic => "panic",
        }
    }

    pub(crate) fn fails<T>(self, what: impl Into<String>) -> CheckResult<T> {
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
    pub epoch_bumps: epoch_bumps::EpochBumps,
    pub groups: groups::Groups,
    pub shares: shares::Shares,
    pub liveness: liveness::Liveness,
    pub deletions: deletions::Deletions,
    /// The stable offset that was last fetched for each transactional id.
    pub last_offsets: BTreeMap<usize, i64>,
    /// The problem that the last audit found, which is a failure if it persists.
    pub left_open: Option<Failure>,
    committed: durability::CommittedBatches,
    /// Each partition's log as a process left it, on any node.
    old_logs: Vec<(usize, Vec<Header>)>,
    partitions: usize,
    allows_data_loss: bool,
    compacts: bool,
    delivery_limit: Option<i16>,
    /// By partition, the offsets that consumers were led past.
    skipped: Vec<(usize, Range<Offset>)>,
}

impl Checks {
    pub fn new(plan: &Plan) -> Self {
        Self {
            newest: Arc::default(),
            leaders: Default::default(),
            watermarks: watermark::Watermarks::new(plan.allows_data_loss),
            transactions: Default::default(),
            fences: Default::default(),
            epoch_bumps: Default::default(),
            groups: Default::default(),
            shares: Default::default(),
            delivery_limit: plan.delivery_limit,
            liveness: Default::default(),
            deletions: deletions::Deletions::new(plan),
            last_offsets: BTreeMap::new(),
            left_open: None,
            committed: Default::default(),
            old_logs: Vec::new(),
            partitions: plan.partitions,
            allows_data_loss: plan.allows_data_loss,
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

    pub fn partition_id(&self, index: usize) -> PartitionId {
        let topic = self.newest.topic_named(TOPIC).expect("the topic exists").id;
        PartitionId { topic, index: index as i32 }
    }

    /// The offset after the last batch that a client knows to be committed.
    pub fn committed_end(&self, index: usize) -> Offset {
        let last = self.committed.last_below(index, Offset(i64::MAX));
        last.map_or(Offset(0), |(at, batch)| at + batch.record_count().into())
    }

    /// A client was told that the partition's log starts at `start`.
    pub fn log_starts(&self, index: usize, start: Offset, wall_ms: i64) -> CheckResult {
        self.deletions.check_start((index, start), &self.committed, wall_ms)
    }

    /// Returns `result`, or success if the plan allows data loss.
    pub fn if_durable(&self, result: CheckResult) -> CheckResult {
        if self.allows_data_loss { Ok(()) } else { result }
    }

    pub fn image(&mut self, image: &Arc<Image>, totals: &mut Totals) -> CheckResult {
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
    ) -> CheckResult {
        if self.allows_data_loss || !self.is_permanent(batch) {
            return Ok(());
        }
        self.committed.add(partition, offset, batch, how)
    }

    /// False for a batch that compaction may remove or rewrite.
    pub fn is_permanent(&self, batch: &Header) -> bool {
        !self.compacts || batch.producer().is_some()
    }

    /// Records that a fetch response skipped `offsets`.
    pub fn skipped(&mut self, partition: usize, offsets: Range<Offset>) -> CheckResult {
        if !self.compacts {
            let what = format!("a consumer of partition {partition} was led past {offsets:?}");
            return Checker::Protocol.fails(what);
        }
        self.skipped.push((partition, offsets));
        Ok(())
    }

    /// A consumer was told that the log no longer holds what it read up to `offset`.
    pub fn read_is_gone(&self, partition: usize, offset: Offset) -> CheckResult {
        if self.allows_data_loss { Ok(()) } else { durability::read_is_gone(partition, offset) }
    }

    /// A producer's oldest batch was refused as out of order.
    pub fn out_of_order(&self, partition: usize, batch: &Header) -> CheckResult {
        if self.allows_data_loss { Ok(()) } else { sequence::out_of_order(partition, batch) }
    }

    /// Records the logs on a disk, before they are lost or truncated.
    pub fn record_logs(&mut self, disk: &MemoryDisk) {
        for index in 0..self.partitions {
            let log = logs::read(disk, index, self.compacts);
            let log = log.headers().filter(|batch| self.is_permanent(batch)).collect();
            self.old_logs.push((index, log));
        }
    }

    /// Runs the final checks on the log that each partition's replicas have converged on.
    pub fn finish(&mut self, logs: &[Vec<Header>], starts: &[Offset], wall_ms: i64) -> CheckResult {
        let old = self.old_logs.iter().map(|(index, log)| (*index, log));
        leadership::one_writer(old.chain(logs.iter().enumerate()))?;
        if !self.allows_data_loss {
            self.committed.is_within(logs, starts)?;
            for (index, (log, &start)) in logs.iter().zip(starts).enumerate() {
                self.log_starts(index, start, wall_ms)?;
                sequence::is_dense(index, log, start == Offset(0))?;
                self.fences.check_log(index, log)?;
                self.epoch_bumps.check_log(index, log)?;
            }
            for (index, offsets) in &self.skipped {
                durability::was_gap(*index, offsets, &logs[*index])?;
            }
            self.transactions.check_committed()?;
            self.check_shared(logs, starts, wall_ms)?;
            for (&id, &offset) in &self.last_offsets {
                let floor = offsets::floor(&self.transactions, id);
                offsets::fetched(&mut self.transactions, id, &[offset], floor)?;
            }
        }
        Ok(())
    }

    /// Checks every batch that the share group was to get, now that it has passed them all.
    fn check_shared(
        &mut self,
        logs: &[Vec<Header>],
        starts: &[Offset],
        wall_ms: i64,
    ) -> CheckResult {
        let Some(limit) = self.delivery_limit else { return Ok(()) };
        let visible = self.transactions.visible_batches();
        for (index, (log, start)) in logs.iter().zip(starts).enumerate() {
            let elections = self.partition(index).map_or(0, |state| state.leader_epoch.0);
            (0..elections).for_each(|_| self.shares.may_have_missed(index, wall_ms));
            let is_due = |batch: &&Header| {
                let at = batch.base_offset();
                at >= self.deletions.requested[index].max(*start)
                    && (!batch.is_transactional() || visible.contains(&(index, at)))
            };
            log.iter()
                .filter(is_due)
                .try_for_each(|batch| self.shares.check_passed(index, batch, limit))?;
        }
        Ok(())
    }
}

fn count_changes(older: &Image, image: &Image, totals: &mut Totals) {
    let is_raised = image.level > older.level && !older.topics.is_empty();
    totals.add("feature levels raised in mid-run", is_raised.into());
    for (node, votes) in
        image.should_vote.iter().filter(|it| older.should_vote.get(it.0) != Some(it.1))
    {
        let voted = older.quorum.iter().any(|it| it.votes && it.raft_id.node() == *node);
        totals
            .add(if *votes { "voters added" } else { "voters removed" }, (voted != *votes).into());
    }
    for (id, new) in image.topics.values().flat_map(|topic| topic.iter()) {
        let Some((_, old)) = older.partition(id) else { continue };
        totals.add("elections", (new.leader.is_some() && new.leader != old.leader).into());
        let serial =
            |it: &Partition| it.remote.as_ref().map_or(0, |remote| remote.manifest.id.serial);
        totals.add("manifests committed", serial(new).saturating_sub(serial(old)));
        totals.add("ISR changes", (new.isr != old.isr).into());
        totals.add("changes of replicas", (new.replicas != old.replicas).into());
    }
}
