//! A node's static configuration, typed.

use std::collections::BTreeSet;
use std::path::PathBuf;

use penstock_core::NodeId;

use super::layers::BrokerValues;
use super::remote::RemoteConfig;
use super::setting::{Conflict, Values};
use super::syntax::{parse_cpus, parse_endpoints, parse_voters};
use super::{
    Endpoint, GroupConfig, Host, Listener, Overrides, SecurityConfig, Source, TransactionConfig,
    listeners,
};

/// Where a node without a properties file serves HTTP.
pub const DEFAULT_HTTP_LISTENER: &str = "127.0.0.1:9644";
/// The most controller addresses that a node may be configured with.
pub const MAX_CONTROLLERS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendPath {
    Sendfile,
    Splice,
    Copy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoBackend {
    /// io_uring where the kernel allows it, and otherwise epoll.
    Auto,
    IoUring,
    Epoll,
}

#[derive(Clone, Debug)]
pub struct NodeConfig {
    pub node_id: NodeId,
    pub is_broker: bool,
    pub is_controller: bool,
    /// The voters in `controller.quorum.voters`, in order of id. Empty if that is not set.
    pub voters: Vec<(NodeId, Endpoint)>,
    pub bootstrap_controllers: Vec<Endpoint>,
    pub listeners: Vec<Listener>,
    pub inter_broker_listener: String,
    pub rack: Option<String>,
    /// The log directories, of which there is at least one.
    pub log_dirs: Vec<PathBuf>,
    pub metadata_log_dir: PathBuf,
    pub io_backend: IoBackend,
    pub num_shards: Option<usize>,
    pub shard_cpus: Option<Vec<usize>>,
    pub shards_use_smt_siblings: bool,
    pub shards_use_irq_cpus: bool,
    pub balances_shards: bool,
    pub socket_request_max_bytes: usize,
    /// `None` leaves the size to the machine, as does `None` for `cold_readers`.
    pub queued_max_request_bytes: Option<usize>,
    pub connections_max_idle_ms: Option<u64>,
    /// `None` lets the kernel tune the send buffer.
    pub socket_send_buffer_bytes: Option<usize>,
    /// `None` lets the kernel tune the receive buffer.
    pub socket_receive_buffer_bytes: Option<usize>,
    pub socket_listen_backlog: i32,
    pub auto_create_topics: bool,
    pub fetch_max_bytes: usize,
    pub fetch_session_slots: usize,
    pub send_path: SendPath,
    pub cold_readers: Option<usize>,
    pub has_backfill_protection: bool,
    pub slow_request_ms: u64,
    pub http_listener: Option<Endpoint>,
    /// The address, and the index of the Kafka listener whose certificate and users it takes.
    pub https_listener: Option<(Endpoint, usize)>,
    pub schema_registry_url: Option<super::Secret>,
    pub http_allowed_hosts: Vec<String>,
    pub telemetry_max_bytes: usize,
    pub telemetry_max_series: usize,
    pub producer_id_expiration_ms: i64,
    pub checkpoint_interval_ms: u64,
    pub io_timeout_ms: u64,
    pub max_producer_entries_per_shard: usize,
    /// The interval of the periodic scrub, or `None` if it is disabled.
    pub scrub_interval_ms: Option<i64>,
    pub scrub_bytes_per_second: u64,
    pub retention_check_interval_ms: u64,
    pub remote: RemoteConfig,
    pub initial_task_delay_ms: u64,
    pub compaction_enabled: bool,
    pub compaction_memory_bytes: usize,
    /// Whether consumers may fetch from a follower in their own rack (KIP-392).
    pub serves_nearest_replica: bool,
    pub partitions_per_page: usize,
    pub replica_lag_time_max_ms: u64,
    pub replica_fetch_wait_max_ms: u64,
    pub replica_fetch_min_bytes: usize,
    pub replica_fetch_max_bytes: usize,
    pub replica_fetch_response_max_bytes: usize,
    pub replica_fetch_backoff_ms: u64,
    pub broker_session_timeout_ms: u64,
    pub broker_heartbeat_interval_ms: u64,
    pub controller_election_timeout_ms: u64,
    pub controlled_shutdown: bool,
    pub metadata_snapshot_bytes: u64,
    pub groups: GroupConfig,
    pub transactions: TransactionConfig,
    pub security: SecurityConfig,
    /// Whether there was a settings file, rather than the built-in one.
    pub has_file: bool,
    /// The settings as text. Secrets are left empty, and other free text keeps its placeholders.
    pub(super) values: Overrides,
}

impl NodeConfig {
    /// This node's own listener for other brokers, if it has one.
    pub fn listener_for_brokers(&self) -> Option<&Listener> {
        self.listeners.iter().find(|listener| listener.name == self.inter_broker_listener)
    }

    /// Whether this is a combined node with no file and no quorum settings, which forms a cluster
    /// by itself.
    pub fn is_alone_by_default(&self) -> bool {
        let no_quorum = self.voters.is_empty() && self.bootstrap_controllers.is_empty();
        !self.has_file && no_quorum && self.is_broker && self.is_controller
    }

    pub(super) fn read(set: &Overrides, has_file: bool, host: &dyn Host) -> Result<Self, Conflict> {
        let values = &BrokerValues(&[(Source::File, set)]);
        let text = |name| values.get::<String>(name);
        let positive = |name| values.optional(name).filter(|&bytes: &usize| bytes > 0);
        let roles = values.list("process.roles");
        let node_id = node_id(values)?;
        let log_dirs = log_dirs(values)?;
        let listeners = listeners::read(values, set, host)?;
        let inter_broker_listener = values
            .text("inter.broker.listener.name")
            .unwrap_or_else(|| text("security.inter.broker.protocol"))
            .to_uppercase();
        let served = listeners.iter().map(|it| (it.name.as_str(), &it.security)).collect();
        Ok(Self {
            is_broker: roles.iter().any(|role| role == "broker"),
            is_controller: roles.iter().any(|role| role == "controller"),
            node_id,
            voters: parse_voters(&text("controller.quorum.voters")).unwrap_or_default(),
            bootstrap_controllers: parse_endpoints(&text("controller.quorum.bootstrap.servers"))
                .unwrap_or_default(),
            security: SecurityConfig::read(values, set, &served, &inter_broker_listener)?,
            https_listener: https_listener(values, &listeners)?,
            schema_registry_url: values.text("schema.registry.url").map(Into::into),
            listeners,
            inter_broker_listener,
            rack: values.text("broker.rack"),
            metadata_log_dir: values.optional("metadata.log.dir").unwrap_or(log_dirs[0].clone()),
            log_dirs,
            io_backend: match &*text("io.backend") {
                "io_uring" => IoBackend::IoUring,
                "epoll" => IoBackend::Epoll,
                _ => IoBackend::Auto,
            },
            num_shards: values.optional("num.shards"),
            shard_cpus: parse_cpus(&text("shard.cpus")).filter(|cpus| !cpus.is_empty()),
            shards_use_smt_siblings: values.flag("shard.smt.siblings.enable"),
            shards_use_irq_cpus: values.flag("shard.irq.cpus.enable"),
            balances_shards: values.flag("shard.balance.enable"),
            socket_request_max_bytes: values.get("socket.request.max.bytes"),
            queued_max_request_bytes: positive("queued.max.request.bytes"),
            connections_max_idle_ms: positive("connections.max.idle.ms").map(|ms| ms as u64),
            socket_send_buffer_bytes: positive("socket.send.buffer.bytes"),
            socket_receive_buffer_bytes: positive("socket.receive.buffer.bytes"),
            socket_listen_backlog: values.get("socket.listen.backlog.size"),
            auto_create_topics: values.flag("auto.create.topics.enable"),
            fetch_max_bytes: values.get("fetch.max.bytes"),
            fetch_session_slots: values.get("max.incremental.fetch.session.cache.slots"),
            has_backfill_protection: values.flag("backfill.protection.enable"),
            send_path: match &*text("fetch.send.path") {
                "splice" => SendPath::Splice,
                "copy" => SendPath::Copy,
                _ => SendPath::Sendfile,
            },
            cold_readers: values.optional("num.cold.readers"),
            slow_request_ms: values.get("slow.request.threshold.ms"),
            http_listener: Endpoint::parse(&text("http.listener")),
            http_allowed_hosts: values.list("http.allowed.hosts"),
            telemetry_max_bytes: values.get("telemetry.max.bytes"),
            telemetry_max_series: values.get("telemetry.max.series"),
            producer_id_expiration_ms: values.get("producer.id.expiration.ms"),
            checkpoint_interval_ms: values.get("log.flush.offset.checkpoint.interval.ms"),
            io_timeout_ms: values.get("log.io.timeout.ms"),
            max_producer_entries_per_shard: values.get("producer.state.max.entries.per.shard"),
            scrub_interval_ms: Some(values.get("log.scrub.interval.ms")).filter(|ms| *ms >= 0),
            scrub_bytes_per_second: values.get("log.scrub.max.bytes.per.second"),
            remote: RemoteConfig::read(values)?,
            retention_check_interval_ms: values.get("log.retention.check.interval.ms"),
            initial_task_delay_ms: values.get("log.initial.task.delay.ms"),
            compaction_enabled: values.flag("log.cleaner.enable"),
            compaction_memory_bytes: values.get("log.cleaner.dedupe.buffer.size"),
            serves_nearest_replica: text("replica.selector.class")
                == super::broker_table::RACK_SELECTOR,
            partitions_per_page: values.get("max.request.partition.size.limit"),
            replica_lag_time_max_ms: values.get("replica.lag.time.max.ms"),
            replica_fetch_wait_max_ms: values.get("replica.fetch.wait.max.ms"),
            replica_fetch_min_bytes: values.get("replica.fetch.min.bytes"),
            replica_fetch_max_bytes: values.get("replica.fetch.max.bytes"),
            replica_fetch_response_max_bytes: values.get("replica.fetch.response.max.bytes"),
            replica_fetch_backoff_ms: values.get("replica.fetch.backoff.ms"),
            broker_session_timeout_ms: values.get("broker.session.timeout.ms"),
            broker_heartbeat_interval_ms: values.get("broker.heartbeat.interval.ms"),
            controller_election_timeout_ms: values.get("controller.quorum.election.timeout.ms"),
            controlled_shutdown: values.flag("controlled.shutdown.enable"),
            metadata_snapshot_bytes: values.get("metadata.log.max.record.bytes.between.snapshots"),
            groups: GroupConfig::read(values, set)?,
            transactions: TransactionConfig::read(values, set),
            has_file,
            values: set.iter().map(without_secret).collect(),
        })
    }
}

/// Blanks the value of a secret, so that it cannot reach a log.
fn without_secret((key, value): (&String, &String)) -> (String, String) {
    let is_secret = super::broker_table::is_secret(key);
    (key.clone(), if is_secret { String::new() } else { value.clone() })
}

fn https_listener(
    values: &impl Values,
    listeners: &[Listener],
) -> Result<Option<(Endpoint, usize)>, Conflict> {
    const NAME: &str = "https.listener.name";
    let name = values.text(NAME).map(|name| name.to_uppercase());
    let Some(address) = Endpoint::parse(&values.get::<String>("https.listener")) else {
        return name.map_or(Ok(None), |_| {
            Err((NAME, format!("{NAME} is set, but https.listener is not")))
        });
    };
    let suits = |it: &Listener| {
        !it.is_controller
            && it.security.tls.is_some()
            && name.as_ref().is_none_or(|name| *name == it.name)
    };
    let index = listeners.iter().position(suits).ok_or_else(|| match &name {
        Some(name) => (NAME, format!("{NAME} is {name}, which is not a client listener with SSL or SASL_SSL")),
        None => {
            let why = "https.listener takes its certificate and its users from a client listener with \
                       SSL or SASL_SSL, and this node has none";
            ("https.listener", why.into())
        }
    })?;
    Ok(Some((address, index)))
}

fn node_id(values: &impl Values) -> Result<NodeId, Conflict> {
    let older = values.optional("broker.id").filter(|&id: &i32| id >= 0);
    match (values.optional("node.id"), older) {
        (Some(id), Some(older)) if id != older => {
            Err(("broker.id", format!("broker.id is {older} but node.id is {id}: remove one")))
        }
        (Some(id), _) | (None, Some(id)) => Ok(NodeId(id)),
        (None, None) => {
            Err(("node.id", "node.id is not set: give each node a number of its own".into()))
        }
    }
}

fn log_dirs(values: &impl Values) -> Result<Vec<PathBuf>, Conflict> {
    let is_controller_only = values.list("process.roles") == ["controller"];
    let mut keys =
        ["log.dirs", "log.dir"].into_iter().chain(is_controller_only.then_some("metadata.log.dir"));
    let Some(key) = keys.find(|key| values.text(key).is_some()) else {
        let problem = "log.dirs is not set: name a directory for this node's data, as in \
                       log.dirs=/var/lib/penstock. Kafka's default, /tmp/kafka-logs, may be emptied \
                       at any boot";
        return Err(("log.dirs", problem.into()));
    };
    let dirs: Vec<_> = values.list(key).into_iter().map(PathBuf::from).collect();
    if dirs.is_empty() || dirs.iter().collect::<BTreeSet<_>>().len() < dirs.len() {
        return Err((key, format!("{key} must name at least one directory, and none twice")));
    }
    Ok(dirs)
}
