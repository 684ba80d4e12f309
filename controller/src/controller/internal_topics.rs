//! Gives the internal topics more replicas as brokers join. They are created by the first client
//! that needs them, which may come while the cluster is still smaller than it is meant to be.

use penstock_config::default_replication_factor;
use penstock_core::NodeId;
use penstock_core::metadata::{Broker, FeatureLevel, Image, Nodes};
use penstock_core::protocol::INTERNAL_TOPICS;

use super::draft::Draft;
use super::policy::Policy;
use super::reassignment;

/// Starts a reassignment for each partition that is below its replication factor. It waits for
/// level 2, before which the controller does not know what factor the brokers' files ask for.
pub(super) fn replicate(draft: &mut Draft, policy: &Policy) {
    if draft.image().level < FeatureLevel::V2 {
        return;
    }
    let by_default = default_replication_factor(draft.image().brokers.len());
    for name in INTERNAL_TOPICS {
        let Some(topic) = draft.image().topic_named(name).cloned() else { continue };
        let factor = policy.in_force.replication_factor(name).unwrap_or(by_default);
        // A reassignment that removes replicas is an operator's, and is left to finish.
        for (id, partition) in topic.iter().filter(|(_, partition)| partition.removing.is_empty()) {
            let mut target = partition.replicas.clone();
            while target.len() < factor
                && let Some(broker) = next_replica(draft.image(), &target)
            {
                target.push(broker);
            }
            if target != partition.replicas {
                draft.edit(id, |edit| reassignment::begin(edit, &target));
            }
        }
    }
}

/// The live broker in the rack with the fewest of `replicas`, and then with the least load.
fn next_replica(image: &Image, replicas: &Nodes) -> Option<NodeId> {
    let rank = |broker: &Broker| {
        let holders = replicas.iter().filter_map(|node| image.brokers.get(node));
        let in_rack = holders.filter(|it| it.rack.is_some() && it.rack == broker.rack).count();
        (in_rack, image.load.get(&broker.id).map_or(0, |load| load.replicas))
    };
    let free = image.brokers.values().filter(|it| !it.fenced && !replicas.contains(&it.id));
    free.min_by_key(|broker| rank(broker)).map(|broker| broker.id)
}
