//! Raises the replication factor of the internal topics as brokers join. The first client that
//! needs an internal topic creates it, possibly before the cluster has its full size.

use penstock_config::default_replication_factor;
use penstock_core::NodeId;
use penstock_core::metadata::{Broker, FeatureLevel, Image, Nodes};
use penstock_core::protocol::INTERNAL_TOPICS;

use super::cluster_settings::ClusterSettings;
use super::delta::MetadataDelta;
use super::{placement, reassignment};

/// Whether more brokers can take replicas than `before`, because one has joined or been uncordoned.
pub(super) fn have_more_brokers(image: &Image, before: &Image) -> bool {
    placement::uncordoned(image).count() > placement::uncordoned(before).count()
}

/// Starts a reassignment for each partition that is below its replication factor. Does nothing
/// below level 2, where the controller does not know the factor in the brokers' files.
pub(super) fn replicate(delta: &mut MetadataDelta, settings: &ClusterSettings) {
    if delta.image().level < FeatureLevel::V2 {
        return;
    }
    let by_default = default_replication_factor(delta.image().brokers.len());
    for name in INTERNAL_TOPICS {
        let Some(topic) = delta.image().topic_named(name).cloned() else { continue };
        let factor = settings.effective.replication_factor(name).unwrap_or(by_default);
        // A reassignment that removes replicas is an operator's, and is left to finish.
        for (id, partition) in topic.iter().filter(|(_, partition)| partition.removing.is_empty()) {
            let mut target = partition.replicas.clone();
            while target.len() < factor
                && let Some(broker) = next_replica(delta.image(), &target)
            {
                target.push(broker);
            }
            if target != partition.replicas {
                delta.edit(id, |edit| reassignment::begin(edit, &target));
            }
        }
    }
}

/// The unfenced, uncordoned broker in the rack with the fewest of `replicas`, and then with the
/// least load.
fn next_replica(image: &Image, replicas: &Nodes) -> Option<NodeId> {
    let rank = |broker: &Broker| {
        let brokers = replicas.iter().filter_map(|node| image.brokers.get(node));
        let in_rack = brokers.filter(|it| it.rack.is_some() && it.rack == broker.rack).count();
        (in_rack, image.load.get(&broker.id).map_or(0, |load| load.replicas))
    };
    let open = image.brokers.values().filter(|it| !it.fenced && !image.is_cordoned(it.id));
    let free = open.filter(|it| !replicas.contains(&it.id));
    free.min_by_key(|broker| rank(broker)).map(|broker| broker.id)
}
