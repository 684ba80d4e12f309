//! Tiered storage: which topics may use it, and the commits of their partitions' manifests.

use penstock_config::{
    CLEANUP_POLICY_DEFAULT, DELETE_ON_DISABLE, REMOTE_STORAGE, TIERED_STORAGE, is_set,
};
use penstock_core::metadata::{FeatureLevel, Image, Overrides, Topic};
use penstock_core::{ErrorCode, NodeId};

use super::delta::MetadataDelta;
use crate::{Outcome, RemoteCommit};

pub(super) fn is_tiered(overrides: &Overrides) -> bool {
    is_set(overrides, REMOTE_STORAGE)
}

/// Checks a topic's new settings against those that it had `before`, and against the brokers'.
pub(super) fn check_settings(image: &Image, before: &Overrides, after: &Overrides) -> Outcome {
    let compacts = |policy: &String| policy.contains("compact");
    let own_policy =
        after.get("cleanup.policy").or(image.cluster_overrides.get(CLEANUP_POLICY_DEFAULT));
    let in_files = image.brokers.values().map(|it| it.file_settings.get(CLEANUP_POLICY_DEFAULT));
    let dynamic = image.broker_overrides.values().map(|it| it.get(CLEANUP_POLICY_DEFAULT));
    let mut defaults = in_files.chain(dynamic).flatten();
    let lacking =
        image.brokers.values().find(|broker| !is_set(&broker.file_settings, TIERED_STORAGE));
    let cause = match (is_tiered(before), is_tiered(after)) {
        (true, false) if !is_set(after, DELETE_ON_DISABLE) => format!(
            "Turning {REMOTE_STORAGE} off deletes the records that only the bucket has. Set \
             {DELETE_ON_DISABLE}=true with it, or set remote.log.copy.disable=true to keep them."
        ),
        (_, true) if own_policy.map_or_else(|| defaults.any(compacts), compacts) => {
            "A compacted topic cannot use tiered storage.".into()
        }
        (false, true) if image.level < FeatureLevel::V2 => {
            format!("{REMOTE_STORAGE} needs feature level 2: run `penstock cluster upgrade`.")
        }
        (false, true) if let Some(broker) = lacking => {
            format!(
                "{REMOTE_STORAGE} needs {TIERED_STORAGE}=true, which broker {} lacks.",
                broker.id
            )
        }
        _ => return Ok(()),
    };
    Err(ErrorCode::InvalidConfig.because(cause))
}

/// Refuses to turn tiered storage on while the bucket has records from before it was turned off.
pub(super) fn check_return(topic: &Topic, after: &Overrides) -> Outcome {
    let mut logs = topic.partitions.iter().filter_map(|it| it.remote.as_ref());
    let returns = is_tiered(after) && !is_tiered(&topic.overrides);
    if returns && logs.any(|log| !log.manifest.all.is_empty()) {
        let cause = "The topic's earlier records are still being deleted from the bucket.";
        return Err(ErrorCode::InvalidConfig.because(cause));
    }
    Ok(())
}

/// Takes a commit from the partition's leader alone, and a manifest only if it succeeds the committed
/// one. The leader learns the outcome from the metadata.
pub(super) fn commit(delta: &mut MetadataDelta, from: NodeId, commit: RemoteCommit) {
    delta.edit(commit.partition, |edit| {
        if (edit.next.leader, edit.next.leader_epoch) != (Some(from), commit.leader_epoch) {
            return;
        }
        let remote = edit.next.remote.get_or_insert_default();
        let follows =
            commit.manifest.is_none_or(|it| it.id.serial == remote.manifest.id.serial + 1);
        if follows {
            remote.start = remote.start.max(commit.start);
            remote.manifest = commit.manifest.unwrap_or(remote.manifest);
        }
    });
}
