//! The cluster-wide settings that the active controller acts on. At level 1 they come from its own
//! file alone. From level 2 on the brokers' files count too, and the log holds the result, so that
//! every broker can tell clients what is in force.

use std::sync::Arc;

use penstock_config::{ClusterConfig, UNCLEAN_ELECTION, merge_cluster_wide};
use penstock_core::metadata::Overrides;
use penstock_core::metadata::{FeatureLevel, Image, Record, Topic};

use super::draft::Draft;

pub(super) struct Policy {
    own_file: Overrides,
    pub in_force: ClusterConfig,
}

impl Policy {
    pub fn new(own_file: Overrides) -> Self {
        Self { in_force: ClusterConfig::read(&own_file), own_file }
    }

    /// Brings the log up to date with the nodes' files.
    pub fn record(&mut self, draft: &mut Draft) {
        let image = draft.image();
        if image.level == FeatureLevel::V1 {
            let count = self.in_force.min_isr.unwrap_or(1);
            if image.default_min_isr != count {
                draft.push(Record::DefaultMinIsr(count));
            }
            return;
        }
        let brokers = image.brokers.values().map(|broker| &broker.file_settings);
        let merged = merge_cluster_wide(brokers.chain([&self.own_file]));
        self.in_force = ClusterConfig::read(&merged);
        if merged != *image.file_settings {
            tracing::info!("the nodes' files now set these for the whole cluster: {merged:?}");
            draft.push(Record::FileSettings(Arc::new(merged)));
        }
    }

    pub fn allows_unclean(&self, image: &Image, topic: &Topic) -> bool {
        let layers = [&topic.overrides, &image.cluster_overrides];
        let set = layers.iter().find_map(|layer| layer.get(UNCLEAN_ELECTION));
        set.map_or(self.in_force.unclean_election, |it| it.trim().eq_ignore_ascii_case("true"))
    }
}
