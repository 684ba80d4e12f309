//! What becomes of a partition's directory when the metadata may have moved on without it.
//!
//! A directory is deleted only when the metadata records that its topic was deleted or that its
//! replica was reassigned. Mere absence from the metadata proves nothing, since the metadata may
//! have been restored from a copy that is older than the directory.

use penstock_core::metadata::{FeatureLevel, Image, Partition};
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{NodeId, PartitionId};
use penstock_storage::partition_dir::FoundDir;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Disposition {
    /// The directory holds the broker's present replica.
    Use,
    Delete,
    /// The directory is renamed, so that no later assignment of its partition resumes it.
    SetAside,
    /// The metadata does not know the directory. It keeps its name, so that later metadata can find
    /// it.
    Leave,
}

/// The disposition of a directory that is found at start.
pub(super) fn of_found(found: &FoundDir, image: &Image, me: NodeId) -> Disposition {
    let Some(topic) = found.topic else { return Disposition::SetAside };
    match image.partition(PartitionId { topic, index: found.index }) {
        // An adopted topic may have a new name, which its replica gives to the directory.
        Some((topic, state)) if *topic.name != found.topic_name && state.adopts.is_some() => {
            Disposition::Leave
        }
        // A directory under another topic's name is a copy that somebody made.
        Some((topic, _)) if *topic.name != found.topic_name => Disposition::SetAside,
        Some((_, state)) => of_replica(found.added_in, state, me),
        None if image.deleted_topics.contains(topic, &found.topic_name) => Disposition::Delete,
        None if is_removed(Rule::RecordedDeletion) => Disposition::Delete,
        None => Disposition::Leave,
    }
}

/// The disposition of a running replica, whose partition was `before` and is now `after`. A broker
/// that was cut off sees many changes at once.
pub(super) fn of_changed(
    (before, after): (&Partition, &Partition),
    level: FeatureLevel,
    me: NodeId,
) -> Disposition {
    let (added_in, is_replica) = (before.assignment(me).added_in, after.replicas.contains(&me));
    if after.assignment(me) != before.assignment(me) {
        return of_replica(Some(added_in), after, me);
    }
    // Feature level 1 records no reassignments, so there the two states must show them. Removing a
    // replica raises the leader epoch, and adding it back takes another partition epoch.
    let may_have_left = added_in == 0
        && after.leader_epoch != before.leader_epoch
        && after.partition_epoch > before.partition_epoch + 1;
    match is_replica {
        true if may_have_left && is_catching_up(after, me) => Disposition::SetAside,
        true => Disposition::Use,
        false if level == FeatureLevel::V1 => Disposition::Delete,
        false => Disposition::SetAside,
    }
}

/// `added_in` says which assignment the directory was made for, if that can be told.
fn of_replica(added_in: Option<i32>, state: &Partition, me: NodeId) -> Disposition {
    let assignment = state.assignment(me);
    let is_marked_current = (assignment.added_in > 0 && added_in == Some(assignment.added_in))
        || is_removed(Rule::FreshAssignment);
    if state.replicas.contains(&me) && (is_marked_current || !is_catching_up(state, me)) {
        Disposition::Use
    } else if added_in.is_some_and(|added_in| added_in < assignment.removed_in) {
        Disposition::Delete
    } else {
        Disposition::SetAside
    }
}

/// Whether the replica is being added, and nothing relies on its log yet. Any other replica has
/// been in sync since it was last assigned, so its directory belongs to that assignment.
///
/// A log from an earlier assignment must not be resumed, because compaction has since dropped
/// tombstones and markers without waiting for that log.
fn is_catching_up(state: &Partition, me: NodeId) -> bool {
    let relied_on = [&state.isr, &state.elr, &state.last_known_elr];
    state.adding.contains(&me) && !relied_on.iter().any(|nodes| nodes.contains(&me))
}

#[cfg(test)]
mod tests {
    use penstock_core::LeaderEpoch;
    use penstock_core::metadata::Assignment;

    use super::Disposition::*;
    use super::*;

    const ME: NodeId = NodeId(2);

    /// `role` is this broker's: gone, adding, added (and in sync, though the move goes on) or held.
    fn state(role: &str, (added_in, removed_in): (i32, i32), epoch: i32) -> Partition {
        let me_if = |is: bool| is.then_some(ME).into_iter();
        Partition {
            replicas: me_if(role != "gone").chain([NodeId(1)]).collect(),
            isr: me_if(role == "added").chain([NodeId(1)]).collect(),
            adding: me_if(role.starts_with("add")).collect(),
            assignments: [(ME, Assignment { added_in, removed_in })].into(),
            leader_epoch: LeaderEpoch(epoch),
            partition_epoch: epoch,
            ..Partition::default()
        }
    }

    #[test]
    fn a_directory_is_deleted_only_after_a_recorded_move_and_resumed_only_in_its_own_assignment() {
        for (mark, role, assignment, expected) in [
            (Some(0), "held", (0, 0), Use),
            (None, "held", (5, 3), Use),
            (None, "added", (5, 3), Use),
            (Some(5), "adding", (5, 3), Use),
            (Some(0), "adding", (5, 3), Delete),
            (Some(2), "gone", (2, 3), Delete),
            (None, "adding", (5, 3), SetAside),
            // Level 1 records nothing.
            (Some(0), "adding", (0, 0), SetAside),
            (Some(0), "gone", (0, 0), SetAside),
            // The metadata is older than the directory.
            (Some(5), "gone", (0, 3), SetAside),
        ] {
            let disposition = of_replica(mark, &state(role, assignment, 9), ME);
            assert_eq!(disposition, expected, "{mark:?} {role} {assignment:?}");
        }
    }

    #[test]
    fn a_running_replica_starts_over_if_it_may_have_been_moved_away_and_back() {
        for (level, before, after, expected) in [
            (2, state("held", (0, 0), 1), state("held", (0, 0), 9), Use),
            (2, state("held", (0, 0), 1), state("gone", (0, 3), 9), Delete),
            (2, state("held", (0, 0), 1), state("adding", (5, 3), 9), Delete),
            (2, state("adding", (1, 0), 1), state("adding", (5, 3), 9), Delete),
            (2, state("adding", (1, 0), 1), state("adding", (1, 0), 9), Use),
            (2, state("held", (1, 0), 1), state("gone", (0, 0), 9), SetAside),
            (1, state("held", (0, 0), 1), state("gone", (0, 0), 9), Delete),
            (1, state("held", (0, 0), 1), state("adding", (0, 0), 9), SetAside),
            (1, state("adding", (0, 0), 1), state("adding", (0, 0), 2), Use),
        ] {
            let disposition = of_changed((&before, &after), FeatureLevel(level), ME);
            assert_eq!(disposition, expected, "{before:?} {after:?}");
        }
    }
}
