//! What every part of a shard shares: the time, the view of the cluster, counters and the outbox.

mod auth_helper;
mod bucket_sweep;
mod chunks;
mod controller_updates;
mod disk_budget;
mod hung_dirs;
mod jobs;
mod load_meter;
mod quota;
mod rejected_sequences;
mod request_context;
mod request_time;
mod warnings;

use std::collections::BTreeMap;
use std::fmt::Arguments;
use std::sync::Arc;

use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{Millis, NodeId, Now, PartitionId};
use penstock_replication::{FetcherContext, LeaderContext, RepairRequest, Source, backoff_ms};
use penstock_storage::StorageError;
use penstock_storage::log::Log;

use crate::message::{ControlMessage, Recipient, ReplyTo, Rpc, Slot};
use crate::metrics::{Counts, Micros};
use crate::node::Node;
use crate::outbox::Outbox;
use crate::view::{ShardId, View};
pub(crate) use auth_helper::AuthHelper;
pub use auth_helper::CLUSTER;
use auth_helper::Denials;
use chunks::Chunks;
use controller_updates::ControllerUpdates;
use disk_budget::DiskBudget;
use hung_dirs::DirHealth;
use jobs::Jobs;
pub(crate) use jobs::Lateness;
pub use jobs::MAX_LINK_JOBS;
use load_meter::LoadMeter;
pub(crate) use quota::ConnectionQuota;
pub(crate) use rejected_sequences::RejectedSequences;
pub(crate) use request_context::RequestContext;
use request_time::RequestTime;
pub(crate) use warnings::Warning;
use warnings::Warnings;

pub(crate) struct Context {
    pub node: Arc<Node>,
    pub view: Arc<View>,
    pub now: Now,
    pub now_us: Micros,
    pub counts: Counts,
    pub started_ms: Millis,
    pub rng: fastrand::Rng,
    pub out: Outbox,
    /// Batches that this shard's connections rejected before they reached a partition.
    pub connection_rejections: RejectedSequences,
    /// Batches that this shard's partitions rejected.
    pub partition_rejections: RejectedSequences,
    pub for_controller: ControllerUpdates,
    /// RPCs that the RPC channel sends before the turn ends.
    pub rpcs: Vec<OutgoingRpc>,
    last_rpc: u64,
    pub repair_rpcs_in_flight: usize,
    /// How many RPCs from other nodes this shard is serving.
    pub rpcs_being_served: usize,
    pub load: LoadMeter,
    pub request_time: RequestTime,
    /// In the order of `log.dirs`, as is `dir_health`.
    disk_budgets: Vec<DiskBudget>,
    pub dir_health: Vec<DirHealth>,
    /// When the age of the running jobs is next checked.
    pub io_check_ms: Option<Millis>,
    /// After a failed sync the shard starts no more I/O, since another sync would seem to succeed.
    pub has_failed_sync: bool,
    /// The entries of producer state in all of this shard's logs, and how many logs have any.
    pub producer_entries: (usize, usize),
    /// Why each fetcher keeps failing to reach its leader.
    pub fetch_failures: BTreeMap<Source, String>,
    pub chunks: Chunks,
    /// The linked partitions that have become ready to fetch, each with its leader on the source, if
    /// that is known.
    pub ready_links: Vec<(PartitionId, Option<NodeId>)>,
    is_sweeping_topics: bool,
    warnings: Warnings,
    jobs: Jobs,
    pub pressure: Pressure,
    pub denials: Denials,
}

pub(crate) struct OutgoingRpc {
    /// No two RPCs of one shard have the same number.
    pub number: u64,
    pub reply_to: ReplyTo,
    pub partition: PartitionId,
    pub rpc: Rpc,
}

/// How close a shard's connections are to their limits on memory and open files.
#[derive(Clone, Copy, Debug)]
pub struct Pressure {
    pub is_short_of_memory: bool,
    /// Whether the whole node has ample memory for requests.
    pub has_memory_to_spare: bool,
    /// How many more files the shard's responses may hold open.
    pub files_to_spare: usize,
}

impl Default for Pressure {
    fn default() -> Self {
        Self { is_short_of_memory: false, has_memory_to_spare: true, files_to_spare: usize::MAX }
    }
}

impl Context {
    pub fn new(node: Arc<Node>, index: ShardId, seed: u64, now: Now) -> Self {
        Self {
            view: Arc::new(View::empty(&node.config)),
            now,
            now_us: now.steady_ms * 1000,
            counts: Counts::default(),
            started_ms: now.steady_ms,
            rng: fastrand::Rng::with_seed(seed),
            out: Outbox::new(index, node.capacity.shards),
            connection_rejections: RejectedSequences::new(node.config.producer_id_expiration_ms),
            partition_rejections: RejectedSequences::new(node.config.producer_id_expiration_ms),
            for_controller: ControllerUpdates::default(),
            rpcs: Vec::new(),
            last_rpc: 0,
            repair_rpcs_in_flight: 0,
            rpcs_being_served: 0,
            load: LoadMeter::new(now.steady_ms),
            request_time: RequestTime::default(),
            disk_budgets: node.config.log_dirs.iter().map(|_| DiskBudget::default()).collect(),
            dir_health: vec![DirHealth::default(); node.config.log_dirs.len()],
            io_check_ms: None,
            has_failed_sync: false,
            producer_entries: (0, 0),
            fetch_failures: BTreeMap::new(),
            chunks: Chunks::new(node.capacity.chunk_cache_bytes),
            ready_links: Vec::new(),
            is_sweeping_topics: false,
            warnings: Warnings::default(),
            jobs: Jobs::new(node.config.log_dirs.len(), node.capacity.cold_readers),
            pressure: Pressure::default(),
            denials: Denials::default(),
            node,
        }
    }

    pub fn me(&self) -> NodeId {
        self.node.config.node_id
    }

    /// Queues an RPC, and returns the number that its outcome will come back with.
    pub fn send_rpc(&mut self, reply_to: ReplyTo, partition: PartitionId, rpc: Rpc) -> u64 {
        self.last_rpc += 1;
        self.rpcs.push(OutgoingRpc { number: self.last_rpc, reply_to, partition, rpc });
        self.last_rpc
    }

    /// Queues a repair RPC from the replica in `slot` to the replica on `node`.
    pub fn send_repair_rpc(
        &mut self,
        slot: Slot,
        id: PartitionId,
        node: NodeId,
        request: RepairRequest,
    ) -> u64 {
        self.repair_rpcs_in_flight += 1;
        self.send_rpc(self.out.reply_to(Recipient::Repair(slot), 0), id, Rpc::Repair(node, request))
    }

    pub fn leader_context(&self, log: &Log) -> LeaderContext<'_> {
        LeaderContext {
            image: &self.view.image,
            log_end: log.end(),
            now_ms: self.now.steady_ms,
            max_lag_ms: self.node.config.replica_lag_time_max_ms,
        }
    }

    pub fn fetcher_context(&mut self) -> FetcherContext<'_> {
        FetcherContext {
            config: &self.node.config,
            cluster_id: &self.node.cluster_id,
            image: &self.view.image,
            broker_epoch: self.view.status.broker_epoch,
            now_ms: self.now.steady_ms,
            network: &mut self.out,
            failures: &mut self.fetch_failures,
        }
    }

    /// Counts a failure in `failures`, and returns when to try again.
    pub fn retry_at(&self, failures: &mut u32) -> Millis {
        *failures = failures.saturating_add(1);
        self.now.steady_ms + backoff_ms(*failures, &self.node.config)
    }

    /// Logs a warning, unless one of its kind was logged within the last second.
    pub fn warn_throttled(&mut self, kind: Warning, text: Arguments) {
        self.warnings.log(kind, text, self.now.steady_ms);
    }

    /// A failed sync stops the node. Any other storage error is logged, and its work may be retried.
    pub fn storage_failed(&mut self, error: &StorageError) {
        self.counts.events.storage_errors += 1;
        if let StorageError::Sync { .. } = error {
            self.has_failed_sync = !is_removed(Rule::SyncExclusion);
            return self.out.tell_control(ControlMessage::Fatal(format!(
                "{error}. The kernel may have dropped the data, so this node stops and leaves its \
                 partitions to their other replicas. Check the device before starting it again"
            )));
        }
        self.warn_throttled(Warning::Storage, format_args!("{error}"));
    }
}
