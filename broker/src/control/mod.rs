//! The control thread's part of a node. It drives the control plane, and makes every view that the
//! shards get. The controller's response reaches a client only once every shard has the view that
//! includes the change.

mod balancer;
mod moves;
mod placement;
mod stray_dirs;
mod views;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use penstock_config::NodeConfig;
use penstock_controller::{ControlPlane, Input, LogEnd, Output, StartupAccess, Status, Transport};
use penstock_core::access::{Access, Change};
use penstock_core::metadata::{CleanShutdown, FeatureLevel, Image, RaftState};
use penstock_core::{Endpoint, Millis, NodeId, Now, PartitionId, Uuid};
use penstock_storage::raft_log::RaftLog;
use penstock_storage::{
    StorageError, clean_shutdown, future_dir, metadata_log_id, partition_dir, recoveries,
};

use crate::message::{
    ControlMessage, ControllerReplyTo, Message, MoveMessage, ShardMessage, ShardResponse, ToControl,
};
use crate::node::Node;
use crate::view::{ShardId, View};
use moves::Moves;
use views::Views;

/// What [`Control::turn`] uses besides the control plane's connections and Raft log.
pub trait ControlIo: Transport {
    /// Delivers a message to the shard with this index. Messages to one shard keep their order.
    fn post(&mut self, shard: usize, message: Message);
    /// Clients may be accepted from now on.
    fn start_listening(&mut self);
    /// The controlled shutdown has moved every leadership, so the listeners should close.
    fn stop_listening(&mut self);
}

/// What a turn has yet to carry out.
enum ControlOutput {
    Shard(ShardId, Box<ShardMessage>),
    Ready,
    Leaving,
    /// The node has stopped, with the mark to leave if it stopped cleanly.
    Stopped(Option<CleanShutdown>),
    Fatal(String),
}

/// A snapshot of a node's state, for monitoring.
#[derive(Clone, Debug)]
pub struct NodeStatus {
    pub image: Arc<Image>,
    pub status: Status,
    pub state: NodeState,
    pub are_shards_healthy: bool,
    /// How often this node has learnt of another active controller.
    pub controller_changes: u64,
    pub view: Arc<View>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NodeState {
    /// The node is reading its metadata log.
    #[default]
    Loading,
    /// The node has yet to register with a controller and to catch up.
    Joining,
    /// Clients are accepted.
    Open,
    Stopping,
}

impl NodeStatus {
    /// The status of a node that is starting.
    pub fn new(config: &NodeConfig) -> Self {
        let (image, status, state, controller_changes) = Default::default();
        let view = Arc::new(View::empty(config));
        Self { image, status, state, are_shards_healthy: true, controller_changes, view }
    }
}

pub struct Control {
    node: Arc<Node>,
    control_plane: ControlPlane,
    startup_access: StartupAccess,
    views: Views,
    moves: Moves,
    image: Arc<Image>,
    status: Status,
    /// The last known active controller, and how often that has changed.
    controller: (Option<NodeId>, u64),
    outputs: VecDeque<ControlOutput>,
    reply_tos: BTreeMap<u64, (ShardId, ControllerReplyTo)>,
    last_request: u64,
    /// Outputs that wait, each with the ping that every shard must have answered first.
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
    /// The ping that followed the last view.
    after_view: u64,
    answered: Vec<u64>,
    /// When each ping that some shard has not answered was sent, the oldest first.
    sent_ms: VecDeque<Millis>,
    next_ms: Millis,
    are_shards_healthy: bool,
}

struct Query {
    /// The control plane's id for the query.
    id: u64,
    ends: Vec<(PartitionId, Option<LogEnd>)>,
    missing: usize,
}

impl Control {
    /// Reads the node's directories, which blocks. Returns the Raft log too, if the node is a
    /// controller, for the driver's [`Transport::persist`].
    pub fn open(
        node: Arc<Node>,
        voters: Vec<(NodeId, Endpoint)>,
        credentials: Vec<Change>,
        seed: u64,
        now: Now,
    ) -> Result<(Self, Option<RaftLog>), StorageError> {
        let (disk, config) = (&node.disk, &node.config);
        // The data directories are read first, so that a newer format is refused before anything is
        // written.
        let log_dirs = if config.is_broker { &config.log_dirs[..] } else { &[] };
        metadata_log_id::check(&**disk, log_dirs)?;
        let futures = future_dir::recover(&**disk, log_dirs)?;
        let scan = partition_dir::scan(&**disk, log_dirs)?;
        let last_stop = clean_shutdown::read(&**disk, log_dirs, &scan)?;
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
        let startup_access =
            config.security.is_secured.then(|| StartupAccess::new(&stored, &credentials));
        let mut control = Self {
            startup_access: startup_access.unwrap_or_default(),
            control_plane: ControlPlane::new(
                config,
                &node.cluster_id,
                voters,
                stored,
                last_stop,
                seed,
                now,
            ),
            views: Views::new(node.clone(), scan, futures),
            moves: Moves::new(&node),
            image: Arc::default(),
            status: Status::default(),
            controller: (None, 0),
            outputs: VecDeque::new(),
            reply_tos: BTreeMap::new(),
            last_request: 0,
            held: VecDeque::new(),
            pings: Pings {
                last: 0,
                after_view: 0,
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
        control.control_plane.bootstrap(credentials);
        Ok((control, raft_log))
    }

    /// Makes the node claim to read only up to `level`, as an older release would.
    pub fn limit_level(&mut self, level: FeatureLevel) {
        self.control_plane.limit_level(level);
    }

    /// Makes busy replicas move between shards at random, instead of by load.
    pub fn shuffle_replicas(&mut self, seed: u64) {
        self.moves.shuffle = Some(fastrand::Rng::with_seed(seed));
    }

    pub fn image(&self) -> &Arc<Image> {
        &self.image
    }

    /// The credentials and ACLs that peers on the controller listener are checked against.
    pub fn access(&self) -> &Access {
        self.startup_access.or_newer(&self.image)
    }

    pub fn status(&self) -> Status {
        self.status
    }

    /// Only the driver knows `state`.
    pub fn node_status(&self, state: NodeState) -> NodeStatus {
        NodeStatus {
            image: self.image.clone(),
            status: self.status,
            state,
            are_shards_healthy: self.pings.are_shards_healthy,
            controller_changes: self.controller.1,
            view: self.views.last().clone(),
        }
    }

    /// Takes an input about a link, a Raft write or a shutdown.
    pub fn handle(&mut self, input: Input, now: Now) {
        self.control_plane.handle(input, now);
    }

    pub fn receive(&mut self, ToControl(shard, message): ToControl, now: Now) {
        match message {
            ControlMessage::Request { reply_to, request, timeout_ms } => {
                self.last_request += 1;
                self.reply_tos.insert(self.last_request, (shard, reply_to));
                self.control_plane
                    .handle(Input::Request { id: self.last_request, request, timeout_ms }, now);
            }
            ControlMessage::LogEnds(id, ends) => {
                let query = self.queries.get_mut(&id).expect("a query stays until it is answered");
                query.ends.extend(ends);
                query.missing -= 1;
                self.finish_query(id, now);
            }
            ControlMessage::Pong(number) => self.pings.answered[usize::from(shard)] = number,
            ControlMessage::Released(dir) => self.views.placement.released(&dir),
            ControlMessage::Switched(id, from, to) => self.views.placement.switched(id, &from, to),
            ControlMessage::Load(report) => {
                let have_one_view = self.stopping.is_none()
                    && self.pings.answered_by_all() >= self.pings.after_view;
                let (node, placement) = (&self.node, &self.views.placement);
                self.moves.reported((shard, report), node, placement, have_one_view);
            }
            ControlMessage::Arrived(id) => {
                self.moves.replica_arrived(id, &mut self.views.placement)
            }
            ControlMessage::Moved(id) => self.moves.ended(id),
            ControlMessage::Stopped { is_clean } => {
                let (left, were_clean) = self.stopping.expect("a shard stops when it is told to");
                self.count_stopped(left - 1, were_clean && is_clean);
            }
            ControlMessage::Fatal(reason) => self.outputs.push_back(ControlOutput::Fatal(reason)),
        }
    }

    /// Carries out everything that follows from the input so far and from the time. Returns the
    /// latest time for the next turn, or `None` once the node has stopped. An error is fatal.
    pub fn turn(&mut self, now: Now, io: &mut impl ControlIo) -> Result<Option<Millis>, String> {
        while let Some(output) = self.poll(now, io) {
            match output {
                ControlOutput::Shard(shard, message) => io.post(shard.into(), Message(*message)),
                ControlOutput::Ready => io.start_listening(),
                ControlOutput::Leaving => io.stop_listening(),
                ControlOutput::Stopped(None) => return Ok(None),
                ControlOutput::Stopped(Some(stop)) => {
                    let marked =
                        clean_shutdown::mark(&*self.node.disk, &self.node.config.log_dirs, stop);
                    return marked.map(|()| None).map_err(|error| error.to_string());
                }
                ControlOutput::Fatal(reason) => return Err(reason),
            }
        }
        let own = self.pings.next_ms.min(self.moves.next_round_ms);
        Ok(Some(self.control_plane.next_deadline().unwrap_or(Millis::MAX).min(own)))
    }

    fn poll(&mut self, now: Now, transport: &mut impl Transport) -> Option<ControlOutput> {
        if self.outputs.is_empty() {
            self.watch_shards(now);
            self.moves.tick(&self.node, &mut self.views.placement, now.steady_ms);
            self.send_move_messages();
            while let Some(output) = self.control_plane.poll(now, transport) {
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
                let (shard, reply_to) =
                    self.reply_tos.remove(&id).expect("a request is answered once");
                let message = match reply_to {
                    ControllerReplyTo::Client(reply_to) => {
                        ShardMessage::Response(reply_to, ShardResponse::Controller(response.into()))
                    }
                    ControllerReplyTo::Leaders(proposals) => ShardMessage::IsrAnswered(proposals),
                    ControllerReplyTo::Nobody => return,
                };
                self.publish(now);
                self.held.push_back((self.pings.last, ControlOutput::Shard(shard, message.into())));
            }
            Output::QueryLogEnds { id, partitions } => {
                self.publish(now);
                self.start_query(id, partitions, now);
            }
            Output::Fatal(reason) => self.outputs.push_back(ControlOutput::Fatal(reason)),
            Output::Stopped => {
                self.publish(now);
                self.settle_moves();
                self.outputs.push_back(ControlOutput::Leaving);
                self.tell_shards(|| ShardMessage::Stop);
                self.count_stopped(self.node.capacity.shards, true);
            }
        }
    }

    fn count_stopped(&mut self, left: usize, is_clean: bool) {
        self.stopping = Some((left, is_clean));
        if left == 0 {
            let epoch = self.status.broker_epoch.filter(|_| is_clean);
            let image = &self.views.last().image;
            let metadata_index = if image.level >= FeatureLevel::V2 { image.index } else { 0 };
            let stop = epoch.map(|epoch| CleanShutdown { epoch, metadata_index });
            self.outputs.push_back(ControlOutput::Stopped(stop));
        }
    }

    fn tell_shards(&mut self, mut message: impl FnMut() -> ShardMessage) {
        let shards = 0..self.node.capacity.shards as ShardId;
        self.outputs.extend(shards.map(|shard| ControlOutput::Shard(shard, message().into())));
    }

    fn settle_moves(&mut self) {
        self.moves.settle(&mut self.views.placement);
        self.send_move_messages();
    }

    fn send_move_messages(&mut self) {
        let output = |(shard, it)| ControlOutput::Shard(shard, ShardMessage::Move(it).into());
        self.outputs.extend(self.moves.messages.drain(..).map(output));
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
            self.control_plane.handle(Input::MayRegister, now);
        }
        if !self.moves.arrived.is_empty() {
            let arrived: Arc<[_]> = std::mem::take(&mut self.moves.arrived).into();
            let view = self.views.rerouted(arrived.iter().map(|one| one.id));
            self.tell_shards(|| ShardMessage::View(view.clone(), Vec::new()));
            self.tell_shards(|| ShardMessage::Move(MoveMessage::Reroute(arrived.clone())));
        }
        if self.views.is_news(&self.image, self.status) {
            self.settle_moves();
            let (view, changes) = self.views.next(&self.image, self.status);
            let mut changes = changes.into_iter();
            self.tell_shards(|| {
                ShardMessage::View(view.clone(), changes.next().unwrap_or_default())
            });
            self.ping(now);
            self.pings.after_view = self.pings.last;
        }
        let config = &self.node.config;
        let serves = self.status.broker_epoch.is_some() && self.image.is_active(config.node_id);
        if (serves || !config.is_broker) && !std::mem::replace(&mut self.is_ready, true) {
            self.held.push_back((self.pings.last, ControlOutput::Ready));
        }
    }

    /// Checks that the data directories belong to this metadata log, and marks them. This blocks,
    /// but only once, and before any shard has a replica.
    fn claim_dirs(&self) -> Result<(), String> {
        let Node { disk, config, .. } = &*self.node;
        let bound = recoveries::bind(&**disk, &config.log_dirs, &self.image.recoveries);
        if let Some(file) = bound.map_err(|error| error.to_string())? {
            return Err(format!(
                "this broker has followed a recovery of the quorum that the active controller knows \
                 nothing of, so that controller is a former voter. Stop the former voters, and move \
                 their metadata logs away. To follow them instead, which may lose what was written \
                 since the recovery, remove {}",
                file.display()
            ));
        }
        match metadata_log_id::bind(&**disk, &config.log_dirs, self.image.metadata_log_id) {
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
        self.tell_shards(|| ShardMessage::Ping(number));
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
            self.control_plane.handle(Input::ShardsHealthy(are_healthy), now);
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
            match self.views.placement.owner(partition) {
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
            let query = Box::new(ShardMessage::QueryLogEnds(number, partitions));
            self.outputs.push_back(ControlOutput::Shard(shard, query));
        }
        self.finish_query(number, now);
    }

    fn finish_query(&mut self, number: u64, now: Now) {
        if self.queries[&number].missing == 0
            && let Some(Query { id, ends, .. }) = self.queries.remove(&number)
        {
            self.control_plane.handle(Input::LogEnds { id, ends }, now);
        }
    }
}

impl Pings {
    fn answered_by_all(&self) -> u64 {
        self.answered.iter().copied().min().unwrap_or(self.last)
    }
}
