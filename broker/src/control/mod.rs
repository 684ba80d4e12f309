//! The control thread's part of a node: it drives the control plane, and is the one writer of the
//! views that shards get. A reply reaches a client only once every shard has the view behind it.

mod leftovers;
mod placement;
mod views;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use penstock_config::NodeConfig;
use penstock_controller::{ControlPlane, FirstAccess, Input, LogEnd, Output, Status};
use penstock_core::Endpoint;
use penstock_core::access::{Access, Change};
use penstock_core::metadata::{CleanStop, FeatureLevel, Image, RaftState};
use penstock_core::{Millis, NodeId, Now, PartitionId, Uuid};
use penstock_storage::raft_log::RaftLog;
use penstock_storage::{StorageError, clean_stop, metadata_log_id, partition_dir};

use crate::message::{Asker, Content, Report};
use crate::view::{ShardId, View};
use crate::{Message, Node, ToControl};
use views::Views;

pub enum ControlOutput {
    /// The control plane's `Connect`, `Send`, `Close` or `Persist`.
    Plane(Output),
    /// To be delivered in order.
    Shard(u16, Message),
    /// Clients may be accepted from now on.
    Ready,
    /// Leadership has been handed over, so the listeners should close.
    Leaving,
    /// The node has stopped. If cleanly, the caller is to leave the [`clean_stop`] mark.
    Stopped(Option<CleanStop>),
    Fatal(String),
}

/// How a node stands, for those who monitor it.
#[derive(Clone, Debug)]
pub struct Standing {
    pub image: Arc<Image>,
    pub status: Status,
    pub stage: Stage,
    pub are_shards_healthy: bool,
    /// How often this node has learnt of another active controller.
    pub controller_changes: u64,
    pub(crate) view: Arc<View>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// It reads its metadata log.
    #[default]
    Loading,
    /// It has yet to be admitted by a controller, and to catch up.
    Joining,
    /// Clients are accepted.
    Open,
    Stopping,
}

impl Standing {
    /// Of a node that is starting.
    pub(crate) fn new(config: &NodeConfig) -> Self {
        let (image, status, stage, controller_changes) = Default::default();
        let view = Arc::new(View::empty(config));
        Self { image, status, stage, are_shards_healthy: true, controller_changes, view }
    }
}

pub struct Control {
    node: Arc<Node>,
    plane: ControlPlane,
    first_access: FirstAccess,
    views: Views,
    image: Arc<Image>,
    status: Status,
    /// The last one known, and how often that has changed.
    controller: (Option<NodeId>, u64),
    outputs: VecDeque<ControlOutput>,
    askers: BTreeMap<u64, (ShardId, Asker)>,
    last_request: u64,
    /// Each with the ping that every shard must have answered first.
    held: VecDeque<(u64, ControlOutput)>,
    pings: Pings,
    queries: BTreeMap<u64, Query>,
    /// Whether the data directories are known to belong to this metadata log.
    has_claimed_dirs: bool,
    is_ready: bool,
    /// How many shards have yet to stop, and whether the others did so cleanly.
    stopping: Option<(usize, bool)>,
}

struct Pings {
    last: u64,
    answered: Vec<u64>,
    /// Of those that some shard has not answered, the oldest first.
    sent_ms: VecDeque<Millis>,
    next_ms: Millis,
    are_shards_healthy: bool,
}

struct Query {
    /// As the control plane knows it.
    id: u64,
    ends: Vec<(PartitionId, Option<LogEnd>)>,
    missing: usize,
}

impl Control {
    /// Reads what the node's directories hold, which blocks. The caller runs each `Persist` on the
    /// Raft log, which only a controller has.
    pub fn open(
        node: Arc<Node>,
        voters: Vec<(NodeId, Endpoint)>,
        credentials: Vec<Change>,
        seed: u64,
        now: Now,
    ) -> Result<(Self, Option<RaftLog>), StorageError> {
        let (disk, config) = (&node.disk, &node.config);
        // These come first, so that a format from the future is refused before anything is written.
        let log_dirs = if config.is_broker { &config.log_dirs[..] } else { &[] };
        metadata_log_id::check(&**disk, log_dirs)?;
        let scan = partition_dir::scan(&**disk, log_dirs)?;
        let last_stop = clean_stop::read(&**disk, log_dirs, &scan)?;
        let (raft_log, stored) = match config.is_controller {
            true => {
                RaftLog::open(disk.clone(), &config.metadata_log_dir).map(|(l, s)| (Some(l), s))?
            }
            false => (None, RaftState::default()),
        };
        if voters.len() == 2 {
            tracing::warn!("two voters survive no failure of either; use one or three");
        }
        let shards = node.capacity.shards;
        let first_access =
            config.security.is_guarded.then(|| FirstAccess::new(&stored, &credentials));
        let mut control = Self {
            first_access: first_access.unwrap_or_default(),
            plane: ControlPlane::new(
                config,
                &node.cluster_id,
                voters,
                stored,
                last_stop,
                seed,
                now,
            ),
            views: Views::new(node.clone(), scan),
            image: Arc::default(),
            status: Status::default(),
            controller: (None, 0),
            outputs: VecDeque::new(),
            askers: BTreeMap::new(),
            last_request: 0,
            held: VecDeque::new(),
            pings: Pings {
                last: 0,
                answered: vec![0; shards],
                sent_ms: VecDeque::new(),
                next_ms: now.steady_ms,
                are_shards_healthy: true,
            },
            queries: BTreeMap::new(),
            has_claimed_dirs: false,
            is_ready: false,
            stopping: None,
            node,
        };
        control.plane.bootstrap(credentials);
        Ok((control, raft_log))
    }

    /// Keeps a cluster that this node founds from starting above `level`, as an older founder does.
    pub fn limit_founding_level(&mut self, level: FeatureLevel) {
        self.plane.limit_founding_level(level);
    }

    pub fn image(&self) -> &Arc<Image> {
        &self.image
    }

    /// What callers of the controller's listener are checked against.
    pub(crate) fn access(&self) -> &Access {
        self.first_access.or_newer(&self.image)
    }

    pub fn status(&self) -> Status {
        self.status
    }

    /// `stage` is the driver's to say.
    pub(crate) fn standing(&self, stage: Stage) -> Standing {
        Standing {
            image: self.image.clone(),
            status: self.status,
            stage,
            are_shards_healthy: self.pings.are_shards_healthy,
            controller_changes: self.controller.1,
            view: self.views.last().clone(),
        }
    }

    /// For news of links, `Persisted` and `Shutdown`.
    pub fn handle(&mut self, input: Input, now: Now) {
        self.plane.handle(input, now);
    }

    pub fn receive(&mut self, ToControl(shard, report): ToControl, now: Now) {
        match report {
            Report::Request { asker, request, timeout_ms } => {
                self.last_request += 1;
                self.askers.insert(self.last_request, (shard, asker));
                self.plane
                    .handle(Input::Request { id: self.last_request, request, timeout_ms }, now);
            }
            Report::LogEnds(id, ends) => {
                let query = self.queries.get_mut(&id).expect("a query stays until it is answered");
                query.ends.extend(ends);
                query.missing -= 1;
                self.finish_query(id, now);
            }
            Report::Pong(number) => self.pings.answered[usize::from(shard)] = number,
            Report::Released(dir) => self.views.released(&dir),
            Report::Stopped { is_clean } => {
                let (left, were_clean) = self.stopping.expect("a shard stops when it is told to");
                self.count_stopped(left - 1, were_clean && is_clean);
            }
            Report::Fatal(reason) => self.outputs.push_back(ControlOutput::Fatal(reason)),
        }
    }

    pub fn next_deadline(&self) -> Millis {
        self.plane.next_deadline().unwrap_or(Millis::MAX).min(self.pings.next_ms)
    }

    /// Call until it returns `None`, after input and by the [deadline](Self::next_deadline).
    pub fn poll(&mut self, now: Now) -> Option<ControlOutput> {
        if self.outputs.is_empty() {
            self.watch_shards(now);
            while let Some(output) = self.plane.poll(now) {
                self.carry_out(output, now);
            }
            self.publish(now);
            let answered = self.pings.answered_by_all();
            while let Some((_, output)) = self.held.pop_front_if(|held| held.0 <= answered) {
                self.outputs.push_back(output);
            }
        }
        self.outputs.pop_front()
    }

    fn carry_out(&mut self, output: Output, now: Now) {
        match output {
            Output::Image(image) => self.image = image,
            Output::Status(status) => {
                self.status = status;
                if let Some(active) = status.active_controller {
                    let before = self.controller.0.replace(active);
                    self.controller.1 += u64::from(before.is_some_and(|before| before != active));
                }
            }
            Output::Reply { id, response } => {
                let (shard, asker) = self.askers.remove(&id).expect("a request is answered once");
                let reply = Message(Content::Reply(asker, Box::new(response)));
                self.publish(now);
                self.held.push_back((self.pings.last, ControlOutput::Shard(shard, reply)));
            }
            Output::QueryLogEnds { id, partitions } => {
                self.publish(now);
                self.start_query(id, partitions, now);
            }
            Output::Fatal(reason) => self.outputs.push_back(ControlOutput::Fatal(reason)),
            Output::Stopped => {
                self.publish(now);
                self.outputs.push_back(ControlOutput::Leaving);
                self.tell_shards(|| Content::Stop);
                self.count_stopped(self.node.capacity.shards, true);
            }
            other => self.outputs.push_back(ControlOutput::Plane(other)),
        }
    }

    fn count_stopped(&mut self, left: usize, is_clean: bool) {
        self.stopping = Some((left, is_clean));
        if left == 0 {
            let epoch = self.status.broker_epoch.filter(|_| is_clean);
            let image = &self.views.last().image;
            let metadata_index = if image.level >= FeatureLevel::V2 { image.index } else { 0 };
            let stop = epoch.map(|epoch| CleanStop { epoch, metadata_index });
            self.outputs.push_back(ControlOutput::Stopped(stop));
        }
    }

    fn tell_shards(&mut self, mut content: impl FnMut() -> Content) {
        let shards = 0..self.node.capacity.shards as ShardId;
        self.outputs.extend(shards.map(|shard| ControlOutput::Shard(shard, Message(content()))));
    }

    fn publish(&mut self, now: Now) {
        if self.stopping.is_some() {
            return;
        }
        // Whatever can still refuse the start comes before the registration, which would outlast it.
        let have_shards_started = self.pings.answered_by_all() > 0;
        if self.node.config.is_broker
            && have_shards_started
            && self.image.metadata_log_id != Uuid::ZERO
            && !std::mem::replace(&mut self.has_claimed_dirs, true)
        {
            if let Err(reason) = self.claim_dirs() {
                self.stopping = Some((self.node.capacity.shards, false));
                return self.outputs.push_back(ControlOutput::Fatal(reason));
            }
            self.plane.handle(Input::MayRegister, now);
        }
        if let Some((view, changes)) = self.views.next(&self.image, self.status) {
            let mut changes = changes.into_iter();
            self.tell_shards(|| Content::View(view.clone(), changes.next().unwrap_or_default()));
            self.ping(now);
        }
        let config = &self.node.config;
        let serves = self.status.broker_epoch.is_some() && self.image.is_active(config.node_id);
        if (serves || !config.is_broker) && !std::mem::replace(&mut self.is_ready, true) {
            self.held.push_back((self.pings.last, ControlOutput::Ready));
        }
    }

    /// This blocks, once, before any shard has a replica.
    fn claim_dirs(&self) -> Result<(), String> {
        match metadata_log_id::claim(
            &*self.node.disk,
            &self.node.config.log_dirs,
            self.image.metadata_log_id,
        ) {
            Ok(None) => Ok(()),
            Ok(Some(dir)) => Err(format!(
                "{} holds partitions of an earlier metadata log: the controllers have lost theirs and \
                 begun anew. Nothing was removed. Restore their metadata directories, or move the \
                 partitions away to start empty",
                dir.display()
            )),
            Err(error) => Err(error.to_string()),
        }
    }

    fn ping(&mut self, now: Now) {
        self.pings.last += 1;
        self.pings.sent_ms.push_back(now.steady_ms);
        self.pings.next_ms = now.steady_ms + self.node.config.broker_session_timeout_ms / 3;
        let number = self.pings.last;
        self.tell_shards(|| Content::Ping(number));
    }

    /// A node with a stuck shard must not look alive.
    fn watch_shards(&mut self, now: Now) {
        let session_ms = self.node.config.broker_session_timeout_ms;
        let unanswered = (self.pings.last - self.pings.answered_by_all()) as usize;
        let pings = &mut self.pings;
        pings.sent_ms.drain(..pings.sent_ms.len() - unanswered);
        // If this thread is late too, the whole process was paused, which is no shard's fault.
        if now.steady_ms > pings.next_ms + session_ms / 3 {
            pings.sent_ms.iter_mut().for_each(|sent| *sent = now.steady_ms);
        }
        let are_healthy =
            pings.sent_ms.front().is_none_or(|sent| now.steady_ms <= sent + session_ms);
        if std::mem::replace(&mut pings.are_shards_healthy, are_healthy) != are_healthy {
            match are_healthy {
                true => tracing::info!("every shard is making progress again"),
                false => tracing::error!("a shard has made no progress for {session_ms} ms"),
            }
            self.plane.handle(Input::ShardsHealthy(are_healthy), now);
        }
        match unanswered {
            _ if now.steady_ms < pings.next_ms => {}
            0 => self.ping(now),
            _ => pings.next_ms = now.steady_ms + session_ms / 3,
        }
    }

    fn start_query(&mut self, id: u64, partitions: Vec<PartitionId>, now: Now) {
        let (mut ends, mut by_shard) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for partition in partitions {
            match self.views.owner(partition) {
                Some(shard) => by_shard.entry(shard).or_default().push(partition),
                None => {
                    let is_known = self.status.broker_epoch.is_some();
                    ends.push((partition, is_known.then(LogEnd::default)));
                }
            }
        }
        self.last_request += 1;
        let number = self.last_request;
        self.queries.insert(number, Query { id, ends, missing: by_shard.len() });
        for (shard, partitions) in by_shard {
            let query = Message(Content::QueryLogEnds(number, partitions));
            self.outputs.push_back(ControlOutput::Shard(shard, query));
        }
        self.finish_query(number, now);
    }

    fn finish_query(&mut self, number: u64, now: Now) {
        if self.queries[&number].missing == 0
            && let Some(Query { id, ends, .. }) = self.queries.remove(&number)
        {
            self.plane.handle(Input::LogEnds { id, ends }, now);
        }
    }
}

impl Pings {
    fn answered_by_all(&self) -> u64 {
        self.answered.iter().copied().min().unwrap_or(self.last)
    }
}
