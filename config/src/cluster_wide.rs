//! The settings that the active controller applies to the whole cluster. Any node's file may set
//! them, so that a setting is not ignored for being in a broker's file rather than a controller's.

use std::path::PathBuf;

use penstock_core::Millis;
use penstock_core::metadata::{MIN_ISR, cordon};
use penstock_core::protocol::{CORDONED_LOG_DIRS, OFFSETS_TOPIC, TRANSACTIONS_TOPIC};

use super::layers::BrokerValues;
use super::setting::Values;
use super::{CLEANUP_POLICY_DEFAULT, NodeConfig, Overrides, Source, TIERED_STORAGE};

pub const UNCLEAN_ELECTION: &str = "unclean.leader.election.enable";
const DEFAULT_FACTOR: &str = "default.replication.factor";
const OFFSETS_FACTOR: &str = "offsets.topic.replication.factor";
const TRANSACTIONS_FACTOR: &str = "transaction.state.log.replication.factor";

pub const CLUSTER_WIDE: [&str; 10] = [
    "auto.leader.rebalance.enable",
    "broker.session.timeout.ms",
    DEFAULT_FACTOR,
    "delete.topic.enable",
    "leader.imbalance.check.interval.seconds",
    MIN_ISR,
    "num.partitions",
    OFFSETS_FACTOR,
    TRANSACTIONS_FACTOR,
    UNCLEAN_ELECTION,
];

/// The settings whose default is [`default_replication_factor`].
pub const REPLICATION_FACTORS: [&str; 3] = [DEFAULT_FACTOR, OFFSETS_FACTOR, TRANSACTIONS_FACTOR];

/// The replication factor when none is set, in a cluster of this many brokers.
pub fn default_replication_factor(brokers: usize) -> usize {
    brokers.clamp(1, 3)
}

impl NodeConfig {
    /// The node's static configuration, with each secret left empty.
    pub fn file(&self) -> &Overrides {
        &self.values
    }

    /// The cluster-wide settings that this node sets. As in Kafka, only brokers set the replication
    /// factors of the internal topics.
    pub fn cluster_wide(&self) -> Overrides {
        let has_say =
            |name: &&str| self.is_broker || ![OFFSETS_FACTOR, TRANSACTIONS_FACTOR].contains(name);
        let set = CLUSTER_WIDE.into_iter().filter(has_say).filter_map(|name| {
            let text = self.values.get(name)?.trim();
            let plain = text.parse::<i64>().map_or(text.to_lowercase(), |it| it.to_string());
            Some((name.into(), plain))
        });
        set.collect()
    }

    /// The settings that this node tells the controller: the cluster-wide ones, and a broker's log
    /// directories with their cordons, and what decides whether a topic may be tiered.
    pub fn for_controller(&self) -> Overrides {
        let mut settings = self.cluster_wide();
        if self.is_broker {
            let dirs = Vec::from_iter(self.absolute_log_dirs().map(|it| it.display().to_string()));
            settings.insert(cordon::LOG_DIRS.into(), dirs.join(","));
            let set = [CORDONED_LOG_DIRS, TIERED_STORAGE, CLEANUP_POLICY_DEFAULT]
                .map(|it| self.values.get_key_value(it));
            settings.extend(
                set.into_iter().flatten().map(|(name, value)| (name.clone(), value.clone())),
            );
        }
        settings
    }

    /// The log directories, by the paths that clients know them by.
    pub fn absolute_log_dirs(&self) -> impl Iterator<Item = PathBuf> {
        self.log_dirs.iter().map(|dir| std::path::absolute(dir).unwrap_or_else(|_| dir.clone()))
    }
}

/// Merges several nodes' [`cluster_wide`](NodeConfig::cluster_wide) settings. Where they differ,
/// the safer value wins: the larger number, or false.
pub fn merge_cluster_wide<'a>(files: impl IntoIterator<Item = &'a Overrides>) -> Overrides {
    let care = |value: &String| value.parse::<i64>().unwrap_or((value == "false").into());
    let mut merged = Overrides::new();
    for (name, value) in files.into_iter().flatten().filter(|it| CLUSTER_WIDE.contains(&&**it.0)) {
        if merged.get(name).is_none_or(|known| care(value) > care(known)) {
            merged.insert(name.clone(), value.clone());
        }
    }
    merged
}

/// The cluster-wide settings, typed. `None` means that a setting is unset, and that its default
/// depends on the cluster or the topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClusterConfig {
    pub num_partitions: usize,
    pub min_isr: Option<u32>,
    pub delete_topic_enable: bool,
    pub unclean_election: bool,
    pub session_ms: Millis,
    /// The interval of automatic preferred leader election, or `None` if that is disabled.
    pub rebalance_ms: Option<Millis>,
    default_factor: Option<usize>,
    offsets_factor: Option<usize>,
    transactions_factor: Option<usize>,
}

impl ClusterConfig {
    pub fn read(set: &Overrides) -> Self {
        let values = &BrokerValues(&[(Source::File, set)]);
        let if_set = |name| values.optional::<usize>(name).filter(|_| set.contains_key(name));
        let rebalance_seconds = values.get::<i64>("leader.imbalance.check.interval.seconds");
        Self {
            num_partitions: values.get("num.partitions"),
            min_isr: if_set(MIN_ISR).map(|count| count as u32),
            delete_topic_enable: values.flag("delete.topic.enable"),
            unclean_election: values.flag(UNCLEAN_ELECTION),
            session_ms: values.get("broker.session.timeout.ms"),
            rebalance_ms: (values.flag("auto.leader.rebalance.enable"))
                .then_some(rebalance_seconds.saturating_mul(1000) as Millis),
            default_factor: if_set(DEFAULT_FACTOR),
            offsets_factor: if_set(OFFSETS_FACTOR),
            transactions_factor: if_set(TRANSACTIONS_FACTOR),
        }
    }

    /// The configured replication factor for a topic that is created without one.
    pub fn replication_factor(&self, topic: &str) -> Option<usize> {
        match topic {
            OFFSETS_TOPIC => self.offsets_factor,
            TRANSACTIONS_TOPIC => self.transactions_factor,
            _ => self.default_factor,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn where_files_differ_the_larger_number_and_false_win() {
        let file = |pairs: &[_]| NodeConfig::from_pairs(pairs).unwrap().cluster_wide();
        let first = file(&[(MIN_ISR, "010"), (UNCLEAN_ELECTION, "TRUE"), ("num.shards", "1")]);
        let second = file(&[(MIN_ISR, "9"), (UNCLEAN_ELECTION, "False"), (DEFAULT_FACTOR, "2")]);
        let expected = file(&[(MIN_ISR, "10"), (UNCLEAN_ELECTION, "false"), (DEFAULT_FACTOR, "2")]);
        assert_eq!(merge_cluster_wide([&first, &second]), expected);
        assert_eq!(merge_cluster_wide([&second, &first]), expected);
        assert!(ClusterConfig::read(&merge_cluster_wide([&first, &file(&[])])).unclean_election);
    }
}
