//! What a seed fixes before anything runs: the cluster, its settings and the timing.

use std::ops::Range;

use fastrand::Rng;
use penstock_config::NodeConfig;
use penstock_core::Millis;
use penstock_core::metadata::FeatureLevel;
use penstock_core::protocol::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};

pub const TOPIC: &str = "events";
/// The internal topics, each with its number of partitions.
const OFFSETS: (&str, usize) = (OFFSETS_TOPIC, 1);
const TRANSACTIONS: (&str, usize) = (TRANSACTIONS_TOPIC, 2);
const RACK_AWARE: &str = "org.apache.kafka.common.replica.RackAwareReplicaSelector";
pub const TRANSACTIONAL_IDS: usize = 3;
pub const MAX_NODES: usize = 7;
/// The base ports, to which a node adds its id.
pub const BROKER_PORTS: u16 = 1000;
pub const CONTROLLER_PORTS: u16 = 2000;

/// What the clients do. A seed gives a different run with each workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    Plain,
    /// Transactions beside some plain traffic, with requests that come late or twice.
    Transactions,
}

#[derive(Debug)]
pub struct Plan {
    pub workload: Workload,
    pub nodes: usize,
    /// The number of voters, which are the first nodes.
    pub voters: usize,
    pub brokers: Range<usize>,
    pub partitions: usize,
    pub replication_factor: usize,
    /// The lowest `min.insync.replicas`. The admin client may raise the setting by one.
    pub min_isr: usize,
    pub flushes_every_write: bool,
    /// The initial `segment.bytes`. The admin client may double the setting.
    pub segment_bytes: usize,
    /// Any number of disks may lose data, and elections may be unclean. Records may then be lost,
    /// but an epoch must still have one leader, and the cluster must still converge.
    pub allows_data_loss: bool,
    /// The cluster's first feature level. The admin client raises it if it is not the newest.
    pub bootstrap_level: FeatureLevel,
    /// The topic is compacted for some of the time. Compaction removes the batches of the producers
    /// with `acks=1`, which all have one key, and leaves gaps.
    pub compacts: bool,
    /// Idle files are evicted from the page cache.
    pub evicts: bool,
    scrub_ms: Millis,
    pub fault_phase_ms: Millis,
    /// A multiplier for the gaps between faults, since a transaction needs many steps to succeed.
    pub fault_spacing: Millis,
    pub network_ms: Millis,
    pub disk_ms: Millis,
    pub mailbox_ms: Millis,
    /// One delay in this many is a long one.
    pub spike_odds: u32,
    /// One eligible request in this many arrives late or twice.
    pub late_request_odds: u32,
    /// How many writes in a hundred complete within the turn that starts them.
    pub inline_write_percent: u8,
    /// One turn of a shard in this many has backpressure.
    pub backpressure_odds: u32,
    pub session_ms: Millis,
    lag_ms: Millis,
    checkpoint_ms: Millis,
    fetch_bytes: usize,
    restores_leaders: bool,
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Plan {
    pub fn new(workload: Workload, rng: &mut Rng) -> Self {
        // Nodes, voters, and the first broker.
        let shapes = [(3, 3, 0), (3, 3, 0), (4, 3, 0), (4, 1, 1), (5, 1, 1), (6, 3, 3)];
        let (nodes, voters, first_broker) = pick(rng, &shapes);
        let replication = [(3, 2), (3, 2), (3, 2), (3, 2), (2, 2), (3, 3), (3, 1), (2, 1)];
        let (replication_factor, min_isr) = pick(rng, &replication);
        let is_plain = workload == Workload::Plain;
        let compacts = is_plain && rng.u8(..3) == 0;
        Self {
            workload,
            nodes,
            voters,
            brokers: first_broker..nodes,
            partitions: pick(rng, if is_plain { &[1, 1, 2, 2, 3] } else { &[2, 2, 3] }),
            replication_factor,
            min_isr,
            flushes_every_write: rng.u8(..4) == 0,
            compacts,
            evicts: rng.bool(),
            scrub_ms: pick(rng, &[700, 3000]),
            segment_bytes: pick(rng, if compacts { &[400, 1000] } else { &[400, 5000, 1 << 20] }),
            allows_data_loss: rng.u8(..10) == 0,
            bootstrap_level: pick(rng, &[FeatureLevel::V1, FeatureLevel::V2, FeatureLevel::V2]),
            fault_phase_ms: rng.u64(if is_plain { 2000..6000 } else { 4000..9000 }),
            fault_spacing: if is_plain { 1 } else { pick(rng, &[1, 2, 4]) },
            network_ms: pick(rng, &[1, 3, 10]),
            disk_ms: pick(rng, &[1, 3, 10]),
            mailbox_ms: pick(rng, &[0, 1, 3]),
            spike_odds: pick(rng, &[30, 200, 5000]),
            late_request_odds: if is_plain { u32::MAX } else { pick(rng, &[4, 10, 50]) },
            inline_write_percent: pick(rng, &[0, 50, 95]),
            backpressure_odds: pick(rng, &[10, 100, u32::MAX]),
            session_ms: pick(rng, &[400, 600, 900]),
            lag_ms: pick(rng, &[150, 300, 1000]),
            checkpoint_ms: pick(rng, &[300, 1500, 60_000]),
            fetch_bytes: pick(rng, &[200, 2000, 1 << 20]),
            restores_leaders: rng.bool(),
        }
    }

    pub fn topics(&self) -> usize {
        if self.workload == Workload::Plain { 1 } else { 3 }
    }

    /// Picks a topic and a partition index. The internal topics are included if they are used.
    pub fn any_partition(&self, rng: &mut Rng) -> (&'static str, usize) {
        let events = (TOPIC, self.partitions);
        let (topic, partitions) = match self.workload {
            Workload::Plain => events,
            Workload::Transactions => {
                pick(rng, &[events, events, OFFSETS, TRANSACTIONS, TRANSACTIONS])
            }
        };
        (topic, rng.usize(..partitions))
    }

    pub fn config(&self, node: usize) -> NodeConfig {
        let address = |ports: u16, node| format!("localhost:{}", usize::from(ports) + node);
        let (mut roles, mut listeners) = (Vec::new(), Vec::new());
        if self.brokers.contains(&node) {
            roles.push("broker");
            listeners.push(format!("PLAINTEXT://{}", address(BROKER_PORTS, node)));
        }
        if node < self.voters {
            roles.push("controller");
            listeners.push(format!("CONTROLLER://{}", address(CONTROLLER_PORTS, node)));
        }
        let voters = (0..self.voters).map(|id| format!("{id}@{}", address(CONTROLLER_PORTS, id)));
        let pairs: &[(&str, &str)] = &[
            ("node.id", &node.to_string()),
            ("process.roles", &roles.join(",")),
            ("listeners", &listeners.join(",")),
            ("controller.listener.names", "CONTROLLER"),
            ("controller.quorum.voters", &voters.collect::<Vec<_>>().join(",")),
            ("controller.quorum.election.timeout.ms", &(self.session_ms * 2 / 3).to_string()),
            ("broker.session.timeout.ms", &self.session_ms.to_string()),
            ("broker.heartbeat.interval.ms", &(self.session_ms / 3).to_string()),
            ("replica.lag.time.max.ms", &self.lag_ms.to_string()),
            ("replica.fetch.wait.max.ms", "150"),
            ("replica.fetch.backoff.ms", "200"),
            ("replica.fetch.max.bytes", &self.fetch_bytes.to_string()),
            ("auto.leader.rebalance.enable", &self.restores_leaders.to_string()),
            ("leader.imbalance.check.interval.seconds", "1"),
            ("log.dirs", "/data"),
            ("log.cleaner.backoff.ms", if self.compacts { "300" } else { "15000" }),
            ("log.scrub.interval.ms", &self.scrub_ms.to_string()),
            ("log.flush.offset.checkpoint.interval.ms", &self.checkpoint_ms.to_string()),
            ("metadata.log.max.record.bytes.between.snapshots", "1500"),
            ("offsets.topic.num.partitions", &OFFSETS.1.to_string()),
            ("offsets.topic.replication.factor", &self.replication_factor.to_string()),
            ("transaction.state.log.num.partitions", &TRANSACTIONS.1.to_string()),
            ("transaction.state.log.replication.factor", &self.replication_factor.to_string()),
            ("transaction.state.log.min.isr", &self.min_isr.to_string()),
        ];
        let min_isr = self.min_isr.to_string();
        let mut pairs = pairs.to_vec();
        if self.workload == Workload::Transactions {
            // The selector lets the auditor fetch from followers.
            pairs.push(("replica.selector.class", RACK_AWARE));
            // The internal topics must be as durable as the test topic.
            pairs.push(("min.insync.replicas", &min_isr));
            pairs.extend(self.flushes_every_write.then_some(("log.flush.interval.messages", "1")));
        }
        NodeConfig::from_pairs(&pairs).expect("the settings are valid")
    }
}
