//! The cluster-wide settings that the active controller acts on. At level 1 they come from the
//! controller's own file. From level 2 on the brokers' files count too, and the log holds the
//! merged result, so that every broker can tell clients the effective values.

use std::sync::Arc;

use penstock_config::{ClusterConfig, UNCLEAN_ELECTION, merge_cluster_wide};
use penstock_core::metadata::{FeatureLevel, Image, Overrides, Record, Topic};
use penstock_core::sabotage::{Rule, is_removed};

use super::delta::MetadataDelta;

pub(super) struct ClusterSettings {
    own_file: Overrides,
    pub effective: ClusterConfig,
}

impl ClusterSettings {
    pub fn new(own_file: Overrides) -> Self {
        Self { effective: ClusterConfig::read(&own_file), own_file }
    }

    /// Merges the nodes' files, and records any change in the metadata log.
    pub fn record(&mut self, delta: &mut MetadataDelta) {
        let image = delta.image();
        if image.level == FeatureLevel::V1 {
            let count = self.effective.min_isr.unwrap_or(1);
            if image.default_min_isr != count {
                delta.push(Record::DefaultMinIsr(count));
            }
            return;
        }
        let brokers = image.brokers.values().map(|broker| &broker.file_settings);
        let brokers = brokers.filter(|_| !is_removed(Rule::BrokersMinIsr));
        let merged = merge_cluster_wide(brokers.chain([&self.own_file]));
        self.effective = ClusterConfig::read(&merged);
        if merged != *image.file_settings {
            tracing::info!("the nodes' files now set these for the whole cluster: {merged:?}");
            delta.push(Record::FileSettings(Arc::new(merged)));
        }
    }

    pub fn allows_unclean(&self, image: &Image, topic: &Topic) -> bool {
        let layers = [&topic.overrides, &image.cluster_overrides];
        let set = layers.iter().find_map(|layer| layer.get(UNCLEAN_ELECTION));
        set.map_or(self.effective.unclean_election, |it| it.trim().eq_ignore_ascii_case("true"))
    }
}
