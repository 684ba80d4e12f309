//! What a node's threads share: things fixed at start, the throttles, and the few facts and counts
//! that belong to no one shard.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use penstock_config::NodeConfig;
use penstock_coordinator::Memory;
use penstock_core::metadata::{Image, cordon};
use penstock_core::{ErrorCode, Millis, NodeId, PartitionId};
use penstock_remote::Remote;
use penstock_security::audit::{AuditLog, Event};
use penstock_security::oauth::TokenValidator;
use penstock_storage::disk::SharedDisk;

use crate::capacity::Capacity;
use crate::link_sources::LinkSources;
use crate::load::ShardLoads;
use crate::pacer::Pacer;
use crate::semaphore::Semaphore;
use crate::telemetry::Telemetry;
use crate::throttle::{ClientQuotaManager, Throttle};
use crate::view::View;

/// Numbers a node's client connections from 1, in the order that it accepted them.
pub type ConnectionNumber = u64;

/// Reports on the page cache and on recent traffic, which only a node with real files and threads has.
pub trait Reporter: Send + Sync {
    /// Answers an encoded query, and may block. `may_see` says whether the client may see a group's
    /// offsets in a topic.
    fn cache_report(
        &self,
        query: &[u8],
        may_see: &dyn Fn(&str, &str) -> bool,
    ) -> Result<Vec<u8>, ErrorCode>;

    /// Answers an encoded query from what has been sampled already.
    fn node_report(&self, query: &[u8]) -> Result<Vec<u8>, ErrorCode>;
}

impl std::fmt::Debug for dyn Reporter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Reporter")
    }
}

#[derive(Debug)]
pub struct Node {
    pub config: NodeConfig,
    pub cluster_id: String,
    pub disk: SharedDisk,
    pub capacity: Capacity,
    /// Each shard's NUMA node. Empty if that is not known.
    pub numa_nodes: Vec<usize>,
    pub coordinator_memory: Memory,
    pub telemetry: Telemetry,
    pub reporter: OnceLock<Box<dyn Reporter>>,
    /// The bucket of tiered storage, if that is on.
    pub remote: Option<Remote>,
    pub links: LinkSources,
    pub audit_log: Option<Arc<AuditLog>>,
    /// By index into `listeners`, for those that take OAuth tokens.
    pub token_validators: BTreeMap<usize, Arc<TokenValidator>>,
    pub(crate) leader_throttle: Throttle,
    pub(crate) follower_throttle: Throttle,
    pub(crate) pacer: Pacer,
    pub(crate) quotas: ClientQuotaManager,
    /// For each log directory, how many shards have overdue I/O in it.
    pub(crate) overdue_shards: Vec<AtomicUsize>,
    pub(crate) loads: ShardLoads,
    pub(crate) compactions: Semaphore,
    /// Consumers' fetch sessions, and the partitions that all fetch sessions list.
    pub(crate) fetch_sessions: Semaphore,
    pub(crate) session_entries: Semaphore,
    /// Share sessions, and the partitions that they list.
    pub(crate) share_sessions: Semaphore,
    pub(crate) share_session_entries: Semaphore,
    newest_view: Mutex<Arc<View>>,
    /// When each follower last fetched, through any shard.
    followers_seen: Mutex<BTreeMap<NodeId, Millis>>,
    /// The log directory that AlterReplicaLogDirs has chosen for each replica that is yet to come.
    preferred_log_dirs: Mutex<BTreeMap<PartitionId, usize>>,
    /// What is left of the block of producer ids that the controller gave this node.
    producer_ids: Mutex<Range<i64>>,
    last_connection: AtomicU64,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

impl Node {
    pub fn new(
        config: NodeConfig,
        cluster_id: String,
        disk: SharedDisk,
        capacity: Capacity,
    ) -> Self {
        let (leader_throttle, follower_throttle, quotas, last_connection) = Default::default();
        Self {
            numa_nodes: Vec::new(),
            coordinator_memory: Memory::default(),
            telemetry: Telemetry::default(),
            reporter: OnceLock::new(),
            remote: None,
            links: LinkSources::default(),
            audit_log: None,
            token_validators: BTreeMap::new(),
            overdue_shards: config.log_dirs.iter().map(|_| AtomicUsize::new(0)).collect(),
            loads: ShardLoads::new(capacity.shards),
            compactions: Semaphore::new(capacity.compactions),
            fetch_sessions: Semaphore::new(config.fetch_session_slots),
            session_entries: Semaphore::new(capacity.session_entries),
            share_sessions: Semaphore::new(config.groups.max_share_sessions),
            share_session_entries: Semaphore::new(capacity.session_entries),
            newest_view: Mutex::new(Arc::new(View::empty(&config))),
            followers_seen: Mutex::default(),
            preferred_log_dirs: Mutex::default(),
            producer_ids: Mutex::default(),
            pacer: Pacer::default(),
            config,
            cluster_id,
            disk,
            capacity,
            leader_throttle,
            follower_throttle,
            quotas,
            last_connection,
        }
    }

    /// Records an event, if the node keeps an audit log.
    pub fn audit(&self, event: impl FnOnce() -> Event) {
        if let Some(log) = &self.audit_log {
            log.record(event());
        }
    }

    pub(crate) fn producer_ids(&self) -> MutexGuard<'_, Range<i64>> {
        lock(&self.producer_ids)
    }

    /// Whether the directory with this index into `log.dirs` hangs.
    pub fn is_hung(&self, log_dir: usize) -> bool {
        self.overdue_shards[log_dir].load(Relaxed) > 0
    }

    /// The index into `log.dirs` of the directory that holds a partition's directory.
    pub(crate) fn log_dir_of(&self, dir: &Path) -> usize {
        let found = self.config.log_dirs.iter().position(|one| Some(&**one) == dir.parent());
        found.expect("a replica is placed in a log directory")
    }

    /// Whether each log directory is cordoned, in the order of `log.dirs`.
    pub(crate) fn cordoned_log_dirs(&self, image: &Image) -> Vec<bool> {
        let cordoned = image.cordoned_log_dirs(self.config.node_id);
        self.config.absolute_log_dirs().map(|dir| cordon::is_listed(cordoned, &dir)).collect()
    }

    pub(crate) fn preferred_log_dirs(&self) -> MutexGuard<'_, BTreeMap<PartitionId, usize>> {
        lock(&self.preferred_log_dirs)
    }

    /// Numbers a connection. Call this at accept, since the connection may then wait for its shard.
    pub fn next_connection(&self) -> ConnectionNumber {
        self.last_connection.fetch_add(1, Relaxed) + 1
    }

    pub(crate) fn last_connection(&self) -> ConnectionNumber {
        self.last_connection.load(Relaxed)
    }

    /// The last view that the control thread made, which a shard may not have received yet. A client
    /// that another shard has rejected learns the next leader from it.
    pub(crate) fn newest_view(&self) -> Arc<View> {
        lock(&self.newest_view).clone()
    }

    /// Returns the view that is replaced, so that it is freed outside the lock.
    pub(crate) fn set_newest_view(&self, view: Arc<View>) -> Arc<View> {
        std::mem::replace(&mut lock(&self.newest_view), view)
    }

    pub(crate) fn saw_follower(&self, node: NodeId, now_ms: Millis) {
        lock(&self.followers_seen).insert(node, now_ms);
    }

    pub(crate) fn is_follower_silent(&self, node: NodeId, now_ms: Millis) -> bool {
        let session_ms = self.config.broker_session_timeout_ms;
        lock(&self.followers_seen).get(&node).is_none_or(|seen| seen + session_ms < now_ms)
    }
}
