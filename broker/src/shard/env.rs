//! What every part of a shard shares: the time, the view, and the way out.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Arguments;
use std::ops::Range;
use std::sync::Arc;

use penstock_config::NodeConfig;
use penstock_controller::IsrChange;
use penstock_core::{LeaderEpoch, Millis, NodeId, Now, PartitionId};
use penstock_protocol::ConnectionId;
use penstock_replication::LeaderContext;
use penstock_storage::StorageError;
use penstock_storage::log::Log;

use super::guard::Denials;
use super::refusals::Refusals;
use super::space::Allowance;
use crate::message::{Content, Message, Report, Work};
use crate::metrics::{Counts, Micros};
use crate::outbox::{Job, Lane};
use crate::relay::{Errand, Order, RepairRequest, Sender};
use crate::view::{ShardId, View};
use crate::{Node, Outbox, Slot};

/// By lane. A job may hold a descriptor from when it starts until it is taken back in.
const MAX_JOBS_OUT: [usize; 5] = [32, 16, 1, 16, 4];
const COMPLAINT_INTERVAL_MS: Millis = 1000;

pub(crate) struct Env {
    pub node: Arc<Node>,
    pub view: Arc<View>,
    /// The newest that any shard has told of, from which refused clients learn the next leader.
    pub newest_view: Arc<View>,
    /// The image index of the last view that the other shards were told of.
    previewed: u64,
    pub now: Now,
    pub now_us: Micros,
    pub counts: Counts,
    pub started_ms: Millis,
    pub rng: fastrand::Rng,
    pub out: Outbox,
    /// Batches refused before they reached a partition, and by the partitions owned here.
    pub early_refusals: Refusals,
    pub owner_refusals: Refusals,
    /// For the controller, at the end of the turn.
    pub isr_changes: Vec<IsrChange>,
    pub failed_replicas: Vec<PartitionId>,
    pub unwritable_replicas: Vec<PartitionId>,
    pub outrun_epochs: Vec<(PartitionId, LeaderEpoch)>,
    pub damaged_replicas: Vec<PartitionId>,
    /// For the relay, likewise.
    pub errands: Vec<Order>,
    last_errand: u64,
    pub repair_requests_out: usize,
    /// What is left of the block that the controller gave this shard.
    pub producer_ids: Range<i64>,
    /// By data directory: for clients, and for coordinators and markers.
    allowances: Vec<[Allowance; 2]>,
    followers_seen: BTreeMap<NodeId, Millis>,
    complaints: Complaints,
    last_connection: u64,
    /// By lane: how many are out, and those that wait their turn.
    jobs: [(usize, VecDeque<Job>); 5],
    pub pressure: Pressure,
    pub denials: Denials,
}

/// How a shard's sockets are faring.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pressure {
    pub is_short_of_memory: bool,
    /// How many more files its responses may hold open.
    pub files_to_spare: usize,
}

/// The kinds of log line that outsiders can cause at any rate.
#[derive(Default)]
pub(crate) struct Complaints {
    pub connections: Complaint,
    pub coordinators: Complaint,
    pub denials: Complaint,
    pub lost_produces: Complaint,
    pub replication: Complaint,
    pub slow_requests: Complaint,
    pub storage: Complaint,
}

#[derive(Default)]
pub(crate) struct Complaint {
    quiet_until: Millis,
    count: u64,
}

impl Env {
    pub fn new(node: Arc<Node>, index: ShardId, seed: u64, now: Now) -> Self {
        let view = Arc::new(View::empty(&node.config));
        Self {
            newest_view: view.clone(),
            previewed: 0,
            view,
            now,
            now_us: now.steady_ms * 1000,
            counts: Counts::default(),
            started_ms: now.steady_ms,
            rng: fastrand::Rng::with_seed(seed),
            out: Outbox::new(index, node.capacity.shards),
            early_refusals: Refusals::new(node.config.producer_id_expiration_ms),
            owner_refusals: Refusals::new(node.config.producer_id_expiration_ms),
            isr_changes: Vec::new(),
            failed_replicas: Vec::new(),
            unwritable_replicas: Vec::new(),
            outrun_epochs: Vec::new(),
            damaged_replicas: Vec::new(),
            repair_requests_out: 0,
            errands: Vec::new(),
            last_errand: 0,
            producer_ids: 0..0,
            allowances: vec![Default::default(); node.config.log_dirs.len()],
            followers_seen: BTreeMap::new(),
            complaints: Complaints::default(),
            last_connection: 0,
            jobs: Default::default(),
            denials: Denials::default(),
            pressure: Pressure { is_short_of_memory: false, files_to_spare: usize::MAX },
            node,
        }
    }

    pub fn me(&self) -> NodeId {
        self.node.config.node_id
    }

    pub fn preview(&mut self, view: Arc<View>) {
        if view.image.index >= self.newest_view.image.index {
            self.newest_view = view;
        }
    }

    /// Call before refusing requests because of the present view.
    pub fn share_view(&mut self) {
        if std::mem::replace(&mut self.previewed, self.view.image.index) != self.view.image.index {
            for shard in 0..self.node.capacity.shards as ShardId {
                self.out.post(shard, Content::Preview(self.view.clone()));
            }
        }
    }

    pub fn new_connection(&mut self) -> ConnectionId {
        self.last_connection += 1;
        ConnectionId(self.last_connection)
    }

    /// Gives the number that its outcome will come back with.
    pub fn send_errand(&mut self, sender: Sender, partition: PartitionId, errand: Errand) -> u64 {
        self.last_errand += 1;
        self.errands.push(Order { number: self.last_errand, sender, partition, errand });
        self.last_errand
    }

    /// Sends a repair's errand from the replica in `slot` to the one on `node`.
    pub fn ask_replica(
        &mut self,
        slot: Slot,
        id: PartitionId,
        node: NodeId,
        request: RepairRequest,
    ) -> u64 {
        self.repair_requests_out += 1;
        self.send_errand(Sender::Repair(slot), id, Errand::Repair(node, request))
    }

    pub fn situation(&self, log: &Log) -> LeaderContext<'_> {
        LeaderContext {
            image: &self.view.image,
            log_end: log.end(),
            now_ms: self.now.steady_ms,
            max_lag_ms: self.node.config.replica_lag_time_max_ms,
        }
    }

    /// Fails if the data directory has no room for that many bytes.
    pub fn take_space(
        &mut self,
        log_dir: usize,
        bytes: usize,
        is_privileged: bool,
    ) -> Result<(), StorageError> {
        let path = &self.node.config.log_dirs[log_dir];
        self.allowances[log_dir][usize::from(is_privileged)].take(
            bytes,
            is_privileged,
            path,
            &self.node,
            self.now.steady_ms,
        )
    }

    pub fn saw_follower(&mut self, node: NodeId) {
        self.followers_seen.insert(node, self.now.steady_ms);
    }

    pub fn is_follower_silent(&self, node: NodeId) -> bool {
        let session_ms = self.node.config.broker_session_timeout_ms;
        self.followers_seen.get(&node).is_none_or(|seen| seen + session_ms < self.now.steady_ms)
    }

    /// Has a helper do `work`, now or when fewer jobs are out.
    pub fn run(&mut self, lane: Lane, work: impl FnOnce() -> Work + Send + 'static) {
        let job =
            Job { lane, run: Box::new(move || Message(Content::Done(lane, Box::new(work())))) };
        let (out, waiting) = &mut self.jobs[lane as usize];
        if *out < MAX_JOBS_OUT[lane as usize] {
            *out += 1;
            self.out.jobs.push(job);
        } else {
            waiting.push_back(job);
        }
    }

    /// When a connection to a broker that is new now should be replaced, before its login runs out.
    /// It goes by this node's own listener for brokers.
    pub fn renewal_ms(&self) -> Millis {
        let listener = self.node.config.listener_for_brokers();
        let session_ms = listener.and_then(|it| it.security.sasl.as_ref()?.session_ms);
        session_ms.map_or(Millis::MAX, |ms| self.now.steady_ms + ms / 2)
    }

    pub fn jobs_waiting(&self, lane: Lane) -> usize {
        self.jobs[lane as usize].1.len()
    }

    pub fn job_returned(&mut self, lane: Lane) {
        let (out, waiting) = &mut self.jobs[lane as usize];
        match waiting.pop_front() {
            Some(next) => self.out.jobs.push(next),
            None => *out -= 1,
        }
    }

    /// Logs a warning, unless one of its kind was logged within the last second. All are counted.
    pub fn complain(&mut self, kind: fn(&mut Complaints) -> &mut Complaint, what: Arguments) {
        let complaint = kind(&mut self.complaints);
        complaint.count += 1;
        if complaint.quiet_until <= self.now.steady_ms {
            complaint.quiet_until = self.now.steady_ms + COMPLAINT_INTERVAL_MS;
            tracing::warn!("{what} ({} like it on this shard so far)", complaint.count);
        }
    }

    /// A failed sync stops the node. Anything else is logged, and may be tried again.
    pub fn storage_failed(&mut self, error: &StorageError) {
        self.counts.events.storage_errors += 1;
        if let StorageError::Sync { .. } = error {
            return self.out.report(Report::Fatal(format!(
                "{error}. The kernel may have dropped the data, so this node stops and leaves its \
                 partitions to their other replicas. Check the device before starting it again"
            )));
        }
        self.complain(|log| &mut log.storage, format_args!("{error}"));
    }
}

/// Counts a failure and says how long to wait. The first waits are short, because in a failover
/// most failures only mean that the other node hears the news a moment later.
pub(crate) fn backoff_ms(failures: &mut u32, config: &NodeConfig) -> Millis {
    *failures = failures.saturating_add(1);
    (2u64 << (*failures).min(20)).min(config.replica_fetch_backoff_ms).max(1)
}
