//! What a seed fixes before anything runs: the cluster, its settings and the timing.

use std::ops::Range;

use fastrand::Rng;
use penstock_config::NodeConfig;
use penstock_core::Millis;
use penstock_core::protocol::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};

pub const TOPIC: &str = "events";
/// A topic that is deleted and created again.
pub const SCRATCH_TOPIC: &str = "scratch";
/// The topic and the group that a cluster link copies.
pub const LINKED_TOPIC: &str = "linked";
pub const LINKED_GROUP: &str = "linked-group";
pub const CLUSTER_ID: &str = "simulated";
pub const LOG_DIRS: [&str; 2] = ["/data", "/more"];
/// The internal topics, each with its number of partitions.
pub const OFFSETS: (&str, usize) = (OFFSETS_TOPIC, 1);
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
    /// Steady traffic on a quiet network, while one part at a time is sick for a long time.
    Liveness,
    /// Plain traffic or transactions, while a second admin client moves replicas between log
    /// directories, throttles reassignments and cordons brokers.
    Moves,
    /// Plain traffic or transactions, which a share group consumes.
    Shares,
    /// Plain traffic or transactions in a tiered topic, whose bucket is slow and fails. Some seeds have
    /// a share group.
    Tiered,
    /// Plain or tiered traffic, while a cluster link copies another topic, is promoted and is reversed.
    Links,
}

/// What befalls the logs of a link's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    Nothing,
    Truncation,
    Deletion,
    Compaction,
}

/// What moves the log start offset of the test topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletion {
    Never,
    DeleteRecords,
    RetentionMs(i64),
    RetentionBytes(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupProtocol {
    Classic,
    Consumer,
    /// A member picks one of the two whenever it starts again.
    Mixed,
}

#[derive(Debug)]
pub struct Plan {
    pub workload: Workload,
    pub nodes: usize,
    /// The number of initial voters, which are the first nodes.
    pub voters: usize,
    /// Every node is a controller, and a client adds and removes voters. No controller is wiped.
    pub changes_voters: bool,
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
    /// Some nodes begin as a release that reads only feature level 1. The admin client keeps trying
    /// to raise the level, which must wait until all of them have restarted as the newest release.
    pub has_old_nodes: bool,
    /// The topic is compacted for some of the time. Compaction removes the batches of the producers
    /// with `acks=1`, which delete their own keys, and leaves gaps.
    pub compacts: bool,
    pub deletion: Deletion,
    /// The protocol of the consumer group, if there is one.
    pub group: Option<GroupProtocol>,
    /// The share group's delivery count limit, if there is such a group.
    pub delivery_limit: Option<i16>,
    pub recreates_topic: bool,
    /// The local retention of the test topics, as a setting and its value, if they are tiered.
    pub local_retention: Option<(&'static str, i64)>,
    /// How many of [`LOG_DIRS`] each broker has. The first holds the Raft log too.
    pub log_dirs: usize,
    /// Whether the plan is for [`Workload::Moves`]. `workload` is then that of the other clients.
    pub has_mover: bool,
    /// `None` if there is no cluster link.
    pub source_mishap: Option<Mishap>,
    pub io_timeout_ms: Millis,
    pub replicas_per_turn: usize,
    /// The shorter this is, the more often connections and replicas move between shards.
    pub load_window_ms: Millis,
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
        if workload == Workload::Moves {
            let others = pick(rng, &[Workload::Plain, Workload::Plain, Workload::Transactions]);
            return Self { log_dirs: 2, has_mover: true, ..Self::new(others, rng) };
        }
        if workload == Workload::Links {
            use Mishap::*;
            let others = pick(rng, &[Workload::Plain, Workload::Plain, Workload::Tiered]);
            let source_mishap = Some(pick(rng, &[Nothing, Truncation, Deletion, Compaction]));
            let (others, fault_phase_ms) = (Self::new(others, rng), rng.u64(4000..9000));
            return Self {
                source_mishap,
                fault_phase_ms,
                has_old_nodes: false,
                allows_data_loss: false,
                ..others
            };
        }
        if workload == Workload::Shares {
            let others = pick(rng, &[Workload::Plain, Workload::Plain, Workload::Transactions]);
            let delivery_limit = Some(pick(rng, &[3, 25, 25]));
            return Self { delivery_limit, has_old_nodes: false, ..Self::new(others, rng) };
        }
        if workload == Workload::Tiered {
            let others = pick(
                rng,
                &[Workload::Plain, Workload::Plain, Workload::Transactions, Workload::Shares],
            );
            let local = [
                ("local.retention.bytes", 0),
                ("local.retention.bytes", 700),
                ("local.retention.ms", 400),
            ];
            let (local_retention, segment_bytes) =
                (Some(pick(rng, &local)), pick(rng, &[400, 1000]));
            return Self {
                local_retention,
                segment_bytes,
                compacts: false,
                has_old_nodes: false,
                ..Self::new(others, rng)
            };
        }
        // Nodes, voters, and the first broker.
        let shapes = [(3, 3, 0), (3, 3, 0), (4, 3, 0), (4, 1, 1), (5, 1, 1), (6, 3, 3)];
        let (nodes, voters, first_broker) = pick(rng, &shapes);
        let replication = [(3, 2), (3, 2), (3, 2), (3, 2), (2, 2), (3, 3), (3, 1), (2, 1)];
        let (replication_factor, min_isr) = pick(rng, &replication);
        let is_plain = workload == Workload::Plain;
        let compacts = is_plain && rng.u8(..3) == 0;
        let retention_ms =
            if compacts { Deletion::Never } else { Deletion::RetentionMs(rng.i64(500..3000)) };
        let retention_bytes =
            if compacts { Deletion::Never } else { Deletion::RetentionBytes(rng.usize(800..4000)) };
        let deletions = [
            Deletion::Never,
            Deletion::Never,
            Deletion::DeleteRecords,
            retention_ms,
            retention_bytes,
        ];
        let deletion = if is_plain { pick(rng, &deletions) } else { Deletion::Never };
        let has_small_segments = compacts || deletion != Deletion::Never;
        let protocol = pick(rng, &[GroupProtocol::Classic, GroupProtocol::Consumer]);
        let plan = Self {
            workload,
            nodes,
            voters,
            changes_voters: false,
            brokers: first_broker..nodes,
            partitions: pick(rng, if is_plain { &[1, 1, 2, 2, 3] } else { &[2, 2, 3] }),
            replication_factor,
            min_isr,
            flushes_every_write: rng.u8(..4) == 0,
            compacts,
            deletion,
            group: (is_plain && rng.u8(..4) == 0).then_some(protocol),
            delivery_limit: None,
            local_retention: None,
            recreates_topic: is_plain && rng.u8(..4) == 0,
            log_dirs: pick(rng, &[1, 1, 2]),
            has_mover: false,
            source_mishap: None,
            io_timeout_ms: pick(rng, &[200, 600, 10_000]),
            replicas_per_turn: pick(rng, &[1, 500]),
            load_window_ms: pick(rng, &[3, 10, 250]),
            evicts: rng.bool(),
            scrub_ms: pick(rng, &[700, 3000]),
            segment_bytes: pick(
                rng,
                if has_small_segments { &[400, 1000] } else { &[400, 5000, 1 << 20] },
            ),
            allows_data_loss: rng.u8(..10) == 0,
            has_old_nodes: rng.u8(..3) == 0,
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
        };
        if workload == Workload::Liveness {
            return plan.for_liveness(protocol, rng);
        }
        let mixes =
            protocol == GroupProtocol::Consumer && !plan.has_old_nodes && rng.clone().bool();
        let plan = Self {
            group: plan.group.map(|it| if mixes { GroupProtocol::Mixed } else { it }),
            ..plan
        };
        Self { changes_voters: !plan.has_old_nodes && rng.clone().u8(..4) == 0, ..plan }
    }

    /// The number of controllers, which are the first nodes.
    pub fn controllers(&self) -> usize {
        if self.changes_voters { self.nodes } else { self.voters }
    }

    /// Fixes what the liveness checker's time limits depend on. Followers may lag for longer than any
    /// ailment lasts, so no partition recovers by merely waiting.
    fn for_liveness(self, protocol: GroupProtocol, rng: &mut Rng) -> Self {
        let (nodes, voters, first_broker) = pick(rng, &[(4, 3, 0), (4, 3, 0), (5, 1, 1)]);
        Self {
            nodes,
            voters,
            brokers: first_broker..nodes,
            partitions: 4,
            replication_factor: 3,
            min_isr: 2,
            group: Some(protocol),
            log_dirs: pick(rng, &[1, 2, 2]),
            io_timeout_ms: 600,
            segment_bytes: pick(rng, &[2000, 1 << 20]),
            allows_data_loss: false,
            has_old_nodes: false,
            network_ms: pick(rng, &[1, 3]),
            disk_ms: pick(rng, &[1, 3]),
            spike_odds: u32::MAX,
            late_request_odds: u32::MAX,
            session_ms: 450,
            lag_ms: 10_000,
            fetch_bytes: 1 << 20,
            restores_leaders: false,
            ..self
        }
    }

    /// The topics that must exist before the faults begin.
    pub fn topics(&self) -> &'static [&'static str] {
        match self.workload {
            Workload::Transactions => &[TOPIC, OFFSETS_TOPIC, TRANSACTIONS_TOPIC],
            _ if self.has_groups() => &[TOPIC, OFFSETS_TOPIC],
            _ => &[TOPIC],
        }
    }

    /// Picks a topic and a partition index. The internal topics are included if they are used.
    pub fn any_partition(&self, rng: &mut Rng) -> (&'static str, usize) {
        let events = (TOPIC, self.partitions);
        let (topic, partitions) = match self.workload {
            _ if self.source_mishap.is_some() => {
                pick(rng, &[events, OFFSETS, (LINKED_TOPIC, 1), (LINKED_TOPIC, 2)])
            }
            Workload::Transactions => {
                pick(rng, &[events, events, OFFSETS, TRANSACTIONS, TRANSACTIONS])
            }
            _ if self.has_groups() => pick(rng, &[events, OFFSETS]),
            _ => events,
        };
        (topic, rng.usize(..partitions))
    }

    pub fn has_groups(&self) -> bool {
        self.group.is_some() || self.delivery_limit.is_some()
    }

    pub fn is_tiered(&self) -> bool {
        self.local_retention.is_some()
    }

    /// The settings that make a test topic tiered, if it is to be.
    pub fn tiering(&self) -> impl Iterator<Item = (&'static str, String)> {
        let settings = |(name, value): (_, i64)| {
            [(name, value.to_string()), ("remote.storage.enable", "true".into())]
        };
        self.local_retention.into_iter().flat_map(settings)
    }

    pub fn has_retention(&self) -> bool {
        matches!(self.deletion, Deletion::RetentionMs(_) | Deletion::RetentionBytes(_))
    }

    pub fn group_session_ms(&self) -> Millis {
        if self.workload == Workload::Liveness { 5000 } else { 700 }
    }

    pub fn config(&self, node: usize) -> NodeConfig {
        let address = |ports: u16, node| format!("localhost:{}", usize::from(ports) + node);
        let (mut roles, mut listeners) = (Vec::new(), Vec::new());
        if self.brokers.contains(&node) {
            roles.push("broker");
            listeners.push(format!("PLAINTEXT://{}", address(BROKER_PORTS, node)));
        }
        if node < self.controllers() {
            roles.push("controller");
            listeners.push(format!("CONTROLLER://{}", address(CONTROLLER_PORTS, node)));
        }
        let is_newcomer = (self.voters..self.controllers()).contains(&node);
        let (finds_quorum_by, addresses): (_, Vec<_>) = match is_newcomer {
            true => (
                "controller.quorum.bootstrap.servers",
                (0..self.nodes).map(|id| address(CONTROLLER_PORTS, id)).collect(),
            ),
            false => (
                "controller.quorum.voters",
                (0..self.voters)
                    .map(|id| format!("{id}@{}", address(CONTROLLER_PORTS, id)))
                    .collect(),
            ),
        };
        let pairs: &[(&str, &str)] = &[
            ("node.id", &node.to_string()),
            ("process.roles", &roles.join(",")),
            ("listeners", &listeners.join(",")),
            ("controller.listener.names", "CONTROLLER"),
            (finds_quorum_by, &addresses.join(",")),
            ("controller.quorum.election.timeout.ms", &(self.session_ms * 2 / 3).to_string()),
            ("broker.session.timeout.ms", &self.session_ms.to_string()),
            ("broker.heartbeat.interval.ms", &(self.session_ms / 3).to_string()),
            ("replica.lag.time.max.ms", &self.lag_ms.to_string()),
            ("replica.fetch.wait.max.ms", "150"),
            ("replica.fetch.backoff.ms", "200"),
            ("replica.fetch.max.bytes", &self.fetch_bytes.to_string()),
            ("auto.leader.rebalance.enable", &self.restores_leaders.to_string()),
            ("leader.imbalance.check.interval.seconds", "1"),
            ("log.dirs", &LOG_DIRS[..self.log_dirs].join(",")),
            ("log.io.timeout.ms", &self.io_timeout_ms.to_string()),
            ("log.initial.task.delay.ms", "0"),
            (
                "log.retention.check.interval.ms",
                if self.has_retention() || self.is_tiered() { "250" } else { "300000" },
            ),
            ("group.initial.rebalance.delay.ms", "20"),
            ("group.min.session.timeout.ms", "100"),
            ("group.consumer.session.timeout.ms", &self.group_session_ms().to_string()),
            ("group.consumer.heartbeat.interval.ms", "100"),
            ("group.share.session.timeout.ms", "700"),
            ("group.share.heartbeat.interval.ms", "100"),
            ("group.share.record.lock.duration.ms", "1000"),
            ("group.share.partition.max.record.locks", "100"),
            ("group.share.max.delivery.count.limit", "25"),
            ("log.cleaner.backoff.ms", if self.compacts { "200" } else { "15000" }),
            ("log.scrub.interval.ms", &self.scrub_ms.to_string()),
            ("log.flush.offset.checkpoint.interval.ms", &self.checkpoint_ms.to_string()),
            ("metadata.log.max.record.bytes.between.snapshots", "1500"),
            ("default.replication.factor", &self.replication_factor.to_string()),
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
        } else {
            pairs.extend([
                ("offsets.topic.segment.bytes", "1000"),
                ("offsets.commit.timeout.ms", "200"),
            ]);
        }
        if self.is_tiered() {
            pairs.extend([
                ("remote.log.storage.system.enable", "true"),
                ("remote.log.storage.url", "s3://simulated"),
                ("remote.log.upload.interval.ms", "600"),
            ]);
        }
        // The other topics must be as durable as the test topic. At feature level 1 the controller
        // needs the setting in its own file.
        if self.brokers.contains(&node) || self.has_old_nodes {
            pairs.push(("min.insync.replicas", &min_isr));
        }
        pairs.extend(self.flushes_every_write.then_some(("log.flush.interval.messages", "1")));
        NodeConfig::from_pairs(&pairs).expect("the settings are valid")
    }
}
