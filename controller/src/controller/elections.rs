//! Elections that no failure forces: an operator's requests, and preferred leader rebalancing.

use penstock_core::ErrorCode::{EligibleLeadersNotAvailable, PreferredLeaderNotAvailable};
use penstock_core::metadata::{Image, Partition};
use penstock_core::{ErrorCode, LeaderEpoch, NodeId, PartitionId};
use tracing::{info, warn};

use super::delta::MetadataDelta;
use super::partition_change::PartitionChange;
use super::unclean_recovery::UncleanRecoveries;
use crate::{Election, NamedPartition, Outcome};

pub(super) fn elect_leaders(
    delta: &mut MetadataDelta,
    recoveries: &UncleanRecoveries,
    election: Election,
    partitions: Option<Vec<NamedPartition>>,
) -> Vec<(NamedPartition, Outcome)> {
    let partitions = partitions.unwrap_or_else(|| needing_election(delta, election));
    let results = partitions.into_iter().map(|named| {
        let outcome = delta.find(&named).and_then(|id| {
            let outcome = delta.edit(id, |edit| elect(edit, id, recoveries, election));
            outcome.expect("the partition was just found")
        });
        (named, outcome)
    });
    results.collect()
}

fn is_needed(election: Election, image: &Image, partition: &Partition) -> bool {
    match election {
        Election::Preferred => partition.leader != image.preferred_leader(partition),
        Election::Unclean => partition.leader.is_none(),
    }
}

fn needing_election(delta: &MetadataDelta, election: Election) -> Vec<NamedPartition> {
    let all = delta.image().topics.values().flat_map(|topic| {
        let needy = topic.iter().filter(|(_, it)| is_needed(election, delta.image(), it));
        needy.map(|(id, _)| NamedPartition { topic: topic.name.to_string(), index: id.index })
    });
    all.collect()
}

fn elect(
    edit: &mut PartitionChange,
    id: PartitionId,
    recoveries: &UncleanRecoveries,
    election: Election,
) -> Outcome {
    if !is_needed(election, edit.image, &edit.next) {
        return Err(ErrorCode::ElectionNotNeeded.because(format!("{edit} needs no election.")));
    }
    match election {
        Election::Preferred if prefer(edit) => Ok(()),
        Election::Preferred => Err(PreferredLeaderNotAvailable
            .because(format!("The preferred leader of {edit} is not in sync."))),
        Election::Unclean if recoveries.elect_unclean(id, edit) => Ok(()),
        Election::Unclean => {
            Err(EligibleLeadersNotAvailable.because(format!("No replica of {edit} is up.")))
        }
    }
}

/// Elects the preferred leader, and returns false if that replica is not in sync.
pub(super) fn prefer(edit: &mut PartitionChange) -> bool {
    let preferred = edit.image.preferred_leader(&edit.next).filter(|it| edit.next.isr.contains(it));
    edit.next.leader = preferred.or(edit.next.leader);
    preferred.is_some()
}

pub(super) fn restore_preferred_leaders(delta: &mut MetadataDelta) {
    let image = delta.image().clone();
    let displaced = |_: &_, partition: &_| is_needed(Election::Preferred, &image, partition);
    let moved = delta.edit_all(displaced, |edit| _ = prefer(edit));
    if moved > 0 {
        info!("{moved} partitions go back to their preferred leaders, now in sync");
    }
}

/// Raises the leader epoch above `stored`, the latest in the leader's log. Returns true if it rose.
pub(super) fn raise_leader_epoch(
    delta: &mut MetadataDelta,
    leader: NodeId,
    id: PartitionId,
    stored: LeaderEpoch,
) -> bool {
    /// No real epoch comes near this limit, and the rest of the range is left for later elections.
    const LIMIT: LeaderEpoch = LeaderEpoch(1 << 30);
    let pass = |edit: &mut PartitionChange| {
        let is_behind =
            edit.next.leader == Some(leader) && (edit.next.leader_epoch..LIMIT).contains(&stored);
        if is_behind {
            warn!("the leader epoch of {edit} skips past {stored}, which its log has reached");
            edit.next.leader_epoch = LeaderEpoch(stored.0 + 1);
        }
        is_behind
    };
    delta.edit(id, pass) == Some(true)
}
