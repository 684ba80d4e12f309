//! What the active controller takes from its own settings file.

use penstock_core::Millis;
use penstock_core::metadata::{Image, Topic};
use penstock_core::settings::{Layers, NodeConfig, Overrides};

const UNCLEAN: &str = "unclean.leader.election.enable";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub default_partitions: usize,
    pub default_replication_factor: usize,
    pub default_min_isr: u32,
    pub delete_topic_enable: bool,
    pub session_ms: Millis,
    /// How often preferred leaders are restored, if they are.
    pub rebalance_ms: Option<Millis>,
    unclean: bool,
}

impl Policy {
    pub fn new(config: &NodeConfig) -> Self {
        let none = &Overrides::new();
        let topic = Layers { node: none, cluster: none, file: config }.topic(none);
        let rebalance_ms = config.leader_imbalance_check_interval_ms;
        Self {
            default_partitions: config.num_partitions.max(1) as usize,
            default_replication_factor: config.default_replication_factor.max(1) as usize,
            default_min_isr: topic.min_insync_replicas.into(),
            delete_topic_enable: config.delete_topic_enable,
            session_ms: config.broker_session_timeout_ms,
            rebalance_ms: config.auto_leader_rebalance.then_some(rebalance_ms),
            unclean: topic.unclean_leader_election,
        }
    }

    pub fn allows_unclean(&self, image: &Image, topic: &Topic) -> bool {
        let set = topic.overrides.get(UNCLEAN).or_else(|| image.cluster_overrides.get(UNCLEAN));
        set.map_or(self.unclean, |value| value.trim().eq_ignore_ascii_case("true"))
    }
}
