//! Whole nodes in memory, with one shard each, on a network that loses and delays nothing.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use penstock_broker::{
    Capacity, Control, ControlIo, Frame, Job, Message, MovedConnection, Network, Node, Pressure,
    Resources, Shard, ShardIo, Slot, ToControl, Written,
};
use penstock_config::NodeConfig;
use penstock_controller::{Input, LinkId, Transport};
use penstock_core::metadata::RaftState;
use penstock_core::{Endpoint, Millis, Now, TopicId};
use penstock_protocol::{ConnectionId, ReadInterest, frame};
use penstock_storage::disk::{Disk, MemoryDisk};
use penstock_storage::log::Write;
use penstock_storage::raft_log::RaftLog;

const BROKER_PORTS: usize = 9000;
const CONTROLLER_PORTS: usize = 9100;
const TICK_MS: Millis = 50;
/// A limit, so that a connection that is always busy cannot stop the clock.
const ROUNDS_PER_TICK: usize = 40;
/// A node with more partitions is stopped, since a disk in memory copies a directory on each
/// change.
const MAX_PARTITIONS: usize = 200;

/// One end of a connection, on the node with that index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Control(usize, LinkId),
    Shard(usize, ConnectionId),
}

struct Host {
    control: Control,
    shard: Shard,
    /// The node has met a fatal error, or has too many partitions.
    has_stopped: bool,
    queues: Queues,
}

/// What a node's turns have asked for, and what waits for its next turns.
struct Queues {
    raft_log: RaftLog,
    is_ready: bool,
    for_control: Vec<ToControl>,
    persisted: Vec<u64>,
    for_shard: Vec<Message>,
    frames: VecDeque<Frame>,
    network: Vec<(End, Action)>,
    node: usize,
}

enum Action {
    Dial(u16),
    /// Some bytes of a stream of frames.
    Send(Bytes),
    Close,
}

#[derive(Default)]
struct Socket {
    /// The other end, or `None` if a client is there.
    peer: Option<End>,
    unread: VecDeque<Bytes>,
    /// The start of a frame that is being sent.
    partial: BytesMut,
}

pub struct Cluster {
    hosts: Vec<Host>,
    sockets: BTreeMap<End, Socket>,
    now: Now,
    accepted: u64,
    /// Every frame that has been read, with the end that read it.
    pub received: Vec<(End, Bytes)>,
}

fn config(index: usize, nodes: usize) -> NodeConfig {
    let voters: Vec<_> =
        (0..nodes).map(|at| format!("{at}@node:{}", CONTROLLER_PORTS + at)).collect();
    let listeners = format!(
        "PLAINTEXT://node:{},CONTROLLER://node:{}",
        BROKER_PORTS + index,
        CONTROLLER_PORTS + index
    );
    let settings = [
        ("node.id", &*index.to_string()),
        ("listeners", &listeners),
        ("controller.quorum.voters", &voters.join(",")),
        ("controller.quorum.election.timeout.ms", "200"),
        ("log.dirs", "/data,/more"),
        ("socket.request.max.bytes", "1000000"),
        ("offsets.topic.num.partitions", "1"),
        ("transaction.state.log.num.partitions", "1"),
        ("group.initial.rebalance.delay.ms", "0"),
        ("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer"),
        ("allow.everyone.if.no.acl.found", "true"),
    ];
    NodeConfig::from_pairs(&settings).expect("the settings are valid")
}

impl Cluster {
    /// Starts a cluster, deterministically, and runs it until every node is ready.
    pub fn start(nodes: usize) -> Self {
        let now = Now { steady_ms: 3_600_000, wall_ms: 1_700_000_000_000 };
        let host = |index| {
            let (config, disk) = (config(index, nodes), MemoryDisk::default());
            config
                .log_dirs
                .iter()
                .for_each(|dir| disk.create_dir(dir).expect("memory takes writes"));
            let (capacity, voters) = (
                Capacity::new(&config, 1, Resources::with_descriptors(1024)),
                config.voters.clone(),
            );
            let node = Arc::new(Node::new(config, "fuzzed".into(), Arc::new(disk), capacity));
            let (control, raft_log) = Control::open(node.clone(), voters, Vec::new(), 1, now)
                .expect("an empty disk opens");
            let (raft_log, shard) =
                (raft_log.expect("each node votes"), Shard::new(node, 0, 1, now));
            let (is_ready, for_control, persisted, for_shard, frames, network) = Default::default();
            let queues = Queues {
                raft_log,
                is_ready,
                for_control,
                persisted,
                for_shard,
                frames,
                network,
                node: index,
            };
            Host { control, shard, has_stopped: false, queues }
        };
        let mut cluster = Self {
            hosts: (0..nodes).map(host).collect(),
            sockets: BTreeMap::new(),
            now,
            accepted: 0,
            received: Vec::new(),
        };
        while !cluster.hosts.iter().all(|host| host.queues.is_ready) {
            cluster.advance(TICK_MS);
        }
        cluster
    }

    /// Connects a new client to a node.
    pub fn connect(&mut self, node: usize) -> End {
        let end = End::Shard(
            node,
            self.hosts[node].shard.accept(0, SocketAddr::from((Ipv4Addr::LOCALHOST, 1)), 1),
        );
        self.sockets.insert(end, Socket::default());
        end
    }

    pub fn is_idle(&self, end: End) -> bool {
        let End::Shard(node, id) = end else { return false };
        self.sockets.contains_key(&end)
            && self.hosts[node].shard.read_interest(id) == ReadInterest::Idle
    }

    pub fn topic_id(&self, name: &str) -> TopicId {
        self.hosts[0].control.image().topic_named(name).expect("the topic exists").id
    }

    /// Both ends of every connection between nodes.
    pub fn inter_node_ends(&self) -> Vec<End> {
        self.sockets
            .iter()
            .filter(|(_, socket)| socket.peer.is_some())
            .map(|(end, _)| *end)
            .collect()
    }

    pub fn inject(&mut self, to: End, frame: &[u8]) {
        self.sockets
            .entry(to)
            .and_modify(|socket| socket.unread.push_back(Bytes::copy_from_slice(frame)));
        self.run_until_idle();
    }

    /// Moves the clock in one step.
    pub fn advance(&mut self, ms: Millis) {
        self.now =
            Now { steady_ms: self.now.steady_ms + ms, wall_ms: self.now.wall_ms + ms as i64 };
        self.run_until_idle();
    }

    fn run_until_idle(&mut self) {
        for _ in 0..ROUNDS_PER_TICK {
            let mut is_busy = self.read();
            for node in 0..self.hosts.len() {
                if !self.hosts[node].has_stopped {
                    is_busy |= self.turn(node);
                }
            }
            if !is_busy {
                break;
            }
        }
    }

    fn read(&mut self) -> bool {
        let before = self.received.len();
        for (&end, socket) in &mut self.sockets {
            let (End::Control(node, _) | End::Shard(node, _)) = end;
            let host = &mut self.hosts[node];
            let is_full = matches!(end, End::Shard(_, id) if host.shard.read_interest(id) == ReadInterest::Muted);
            let Some(bytes) = socket.unread.pop_front_if(|_| !is_full && !host.has_stopped) else {
                continue;
            };
            self.received.push((end, bytes.clone()));
            match end {
                End::Control(_, link) => {
                    host.control.handle(Input::Received { link, bytes }, self.now)
                }
                End::Shard(_, connection) => {
                    host.queues.frames.push_back(Frame { connection, body: bytes, read_us: None })
                }
            }
        }
        self.received.len() > before
    }

    /// Runs a turn of the node's control thread and shard. Returns true if either did anything.
    fn turn(&mut self, node: usize) -> bool {
        let (Host { control, shard, has_stopped, queues }, now) = (&mut self.hosts[node], self.now);
        queues.for_control.drain(..).for_each(|message| control.receive(message, now));
        queues.persisted.drain(..).for_each(|seq| control.handle(Input::Persisted { seq }, now));
        let is_running = matches!(control.turn(now, queues), Ok(Some(_)));
        let partitions = control.image().topics.values().map(|topic| topic.partitions.len());
        *has_stopped = !is_running || partitions.sum::<usize>() > MAX_PARTITIONS;
        if !*has_stopped {
            shard.turn(now, 0, queues);
        }
        let is_busy =
            queues.for_control.len() + queues.persisted.len() + queues.for_shard.len() > 0;
        let network = std::mem::take(&mut queues.network);
        let is_busy = is_busy || !network.is_empty();
        for (end, action) in network {
            match action {
                Action::Dial(port) => self.dial(end, port),
                Action::Send(bytes) => self.send(end, &bytes),
                Action::Close => self.close(end),
            }
        }
        is_busy
    }

    fn dial(&mut self, from: End, port: u16) {
        let first = if let End::Control(..) = from { CONTROLLER_PORTS } else { BROKER_PORTS };
        let node = usize::from(port).checked_sub(first).filter(|node| *node < self.hosts.len());
        let Some(node) = node else { return self.hung_up(from) };
        let to = match from {
            End::Control(own, link) => {
                self.accepted += 1;
                let accepted = LinkId::Accepted(self.accepted);
                self.hosts[own].control.handle(Input::Connected { link }, self.now);
                self.hosts[node].control.handle(Input::Accepted { link: accepted }, self.now);
                End::Control(node, accepted)
            }
            End::Shard(own, id) => {
                self.hosts[own].shard.connected(id);
                self.connect(node)
            }
        };
        self.sockets.insert(from, Socket { peer: Some(to), ..Socket::default() });
        self.sockets.insert(to, Socket { peer: Some(from), ..Socket::default() });
    }

    fn send(&mut self, from: End, bytes: &[u8]) {
        let Some(Socket { peer, partial, .. }) = self.sockets.get_mut(&from) else { return };
        partial.extend_from_slice(bytes);
        if let (Some(frame), Some(peer)) = (frame::split(partial), *peer) {
            self.sockets.entry(peer).and_modify(|to| to.unread.push_back(frame));
        }
    }

    fn close(&mut self, end: End) {
        if let Some(peer) = self.sockets.remove(&end).and_then(|socket| socket.peer) {
            self.sockets.remove(&peer);
            self.hung_up(peer);
        }
    }

    fn hung_up(&mut self, end: End) {
        match end {
            End::Control(node, link) => {
                self.hosts[node].control.handle(Input::Closed { link, refused: false }, self.now)
            }
            End::Shard(node, id) => {
                self.hosts[node].shard.closed(id, &"the peer closed the connection", false)
            }
        }
    }
}

impl Transport for Queues {
    fn connect(&mut self, link: LinkId, endpoint: Endpoint, _: bool) {
        self.network.push((End::Control(self.node, link), Action::Dial(endpoint.port)));
    }

    fn send(&mut self, link: LinkId, bytes: Bytes) {
        self.network.push((End::Control(self.node, link), Action::Send(frame::of(&[&bytes]))));
    }

    fn close(&mut self, link: LinkId) {
        self.network.push((End::Control(self.node, link), Action::Close));
    }

    fn persist(&mut self, seq: u64, write: RaftState) {
        self.raft_log.write(&write).expect("memory takes writes");
        self.persisted.push(seq);
    }
}

impl ControlIo for Queues {
    fn post(&mut self, _: usize, message: Message) {
        self.for_shard.push(message);
    }

    fn start_listening(&mut self) {
        self.is_ready = true;
    }

    fn stop_listening(&mut self) {}
}

impl ShardIo for Queues {
    fn clock_us(&self) -> u64 {
        0
    }

    fn cpu_us(&mut self) -> u64 {
        0
    }

    fn deliver(&mut self, shard: &mut Shard) {
        self.for_shard.drain(..).for_each(|message| shard.receive(message));
    }

    fn next_frame(&mut self, _: &Shard) -> Option<Frame> {
        self.frames.pop_front()
    }

    fn write(&mut self, _: Slot, _: usize, write: Write) -> Option<Written> {
        Some(Written { outcome: write.run(), write, done_us: 0 })
    }

    fn network(&mut self, action: Network) {
        let (id, action) = match action {
            Network::Send(id, bytes, slice) => {
                let records = slice.and_then(|slice| slice.records.load().ok());
                (id, Action::Send([bytes, records.unwrap_or_default()].concat().into()))
            }
            Network::Connect(id, endpoint) => (id, Action::Dial(endpoint.port)),
            Network::Close(id) => (id, Action::Close),
            Network::Resume(_) | Network::Authenticated(_) => return,
        };
        self.network.push((End::Shard(self.node, id), action));
    }

    fn move_connection(&mut self, _: ConnectionId, _: usize, _: MovedConnection) {
        unreachable!("each node has one shard");
    }

    fn run(&mut self, job: Job) {
        self.for_shard.push((job.run)());
    }

    fn post(&mut self, _: usize, _: &mut Vec<Message>) {
        unreachable!("each node has one shard");
    }

    fn tell_control(&mut self, messages: Vec<ToControl>) {
        self.for_control.extend(messages);
    }

    fn flush(&mut self) -> Pressure {
        Pressure::default()
    }

    fn drained(&self) -> &[ConnectionId] {
        &[]
    }
}
