//! Recovery of a quorum that has lost its majority for good: one survivor's log is rewritten so that
//! the survivor is the only voter.
//!
//! The lost voters may have committed entries that the survivor lacks. So every counter skips past
//! what they can have used, and no leader or ISR in the survivor's metadata is trusted.

use std::sync::Arc;

use penstock_core::metadata::{
    Broker, FeatureLevel, Image, Member, Partition, RaftId, RaftState, Record, Snapshot,
};
use penstock_core::{Endpoint, LeaderEpoch, NodeId, Uuid};

use crate::quorum;

/// More producer ids than a cluster allocates between two backups of its metadata.
pub(crate) const LOST_PRODUCER_IDS: i64 = 1 << 32;
/// More epochs of one partition, of the brokers or of the quorum than a survivor can have missed.
pub(crate) const LOST_EPOCHS: i32 = 1 << 16;
const LOST_ENTRIES: u64 = 1 << 32;
/// The start of 2025, in milliseconds since 1970.
const CLOCK_START_MS: i64 = 1_735_689_600_000;
/// At this rate, the clock reaches `MAX_CLOCK_EPOCH` in 68 years.
const MS_PER_EPOCH: i64 = 4000;
const MAX_CLOCK_EPOCH: i64 = 1 << 29;
const PRODUCER_IDS_PER_MS: i64 = 1000;

/// A leader epoch above any that lost metadata gave to a partition, even to one that `image` does not
/// know. It rises with the clock, so that two recoveries from one old log share no epoch, and with
/// each recovery, since each has raised every known partition's epoch.
pub(crate) fn unused_leader_epoch(image: &Image, wall_ms: i64) -> LeaderEpoch {
    let by_clock =
        (wall_ms.saturating_sub(CLOCK_START_MS) / MS_PER_EPOCH).clamp(0, MAX_CLOCK_EPOCH);
    let skipped = LOST_EPOCHS.saturating_mul(image.recoveries.len().max(1) as i32);
    LeaderEpoch(skipped.saturating_add(by_clock as i32))
}

/// What a stopped controller's log holds.
pub struct Survivor {
    /// The metadata after the log's last entry. An entry that this node never saw committed may
    /// still have been committed and acknowledged.
    pub image: Arc<Image>,
    /// The term of the last entry. The best survivor has the highest, and then the highest index.
    pub last_term: u64,
    term: u64,
}

impl Survivor {
    /// An error is the reason why the log cannot be recovered from.
    pub fn read(stored: RaftState) -> Result<Self, String> {
        let (mut last_term, mut image) =
            stored.snapshot.map(|it| (it.term, it.image)).unwrap_or_default();
        for entry in &stored.entries {
            quorum::replay(&mut image, entry)?;
            last_term = entry.term;
        }
        if image.metadata_log_id == Uuid::ZERO {
            return Err("this node's metadata log is empty. Recover on a node that has one".into());
        }
        Ok(Self { image, last_term, term: stored.term })
    }

    /// The log in which `node`, at `endpoint`, is the only voter. The other voters get their votes
    /// back when they return with empty logs.
    pub fn recover(
        self,
        (node, endpoint): (NodeId, Endpoint),
        wall_ms: i64,
        rng: &mut fastrand::Rng,
    ) -> RaftState {
        let (mut image, id) = (Arc::unwrap_or_clone(self.image), RaftId::fresh(node, rng));
        let voters = image.quorum.iter().filter(|it| it.votes).map(|it| it.raft_id.node());
        image.should_vote.extend(voters.chain([node]).map(|voter| (voter, true)));
        image.quorum = vec![Member { raft_id: id, endpoint, votes: true }];
        image.recoveries = image.recoveries.iter().copied().chain([Uuid::random(rng)]).collect();
        image.level = image.level.max(FeatureLevel::V2);
        image.index += LOST_ENTRIES;
        image.last_broker_epoch.0 += i64::from(LOST_EPOCHS);
        let by_clock = wall_ms.saturating_mul(PRODUCER_IDS_PER_MS).min(i64::MAX / 2);
        image.next_producer_id = (image.next_producer_id + LOST_PRODUCER_IDS).max(by_clock);
        for broker in image.brokers.clone().values() {
            image.replay(&Record::Broker(Arc::new(Broker {
                fenced: true,
                ..Broker::clone(broker)
            })));
        }
        let unused = unused_leader_epoch(&image, wall_ms);
        for topic in image.topics.clone().values() {
            let changed = topic.iter().map(|(id, it)| (id.index, without_leader(it, unused)));
            image.replay(&Record::Partitions { topic: topic.id, changed: changed.collect() });
        }
        let term = self.term + LOST_EPOCHS as u64;
        RaftState {
            level: image.level,
            id: Some(id),
            term,
            commit: image.index,
            snapshot: Some(Snapshot { term, image: Arc::new(image) }),
            ..RaftState::default()
        }
    }
}

/// The partition with no replica eligible to lead, so that it waits to compare all their logs.
fn without_leader(partition: &Partition, unused: LeaderEpoch) -> Arc<Partition> {
    let (leader, isr, elr, last_known_elr) = Default::default();
    Arc::new(Partition {
        leader,
        isr,
        elr,
        last_known_elr,
        leader_epoch: LeaderEpoch(partition.leader_epoch.0.saturating_add(LOST_EPOCHS)).max(unused),
        partition_epoch: partition.partition_epoch.saturating_add(LOST_EPOCHS),
        ..partition.clone()
    })
}
