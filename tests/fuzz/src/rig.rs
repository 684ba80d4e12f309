//! Whole nodes in memory, with one shard each, on a network that loses and delays nothing.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use penstock_broker::{Capacity, Control, ControlOutput, Network, Node, Shard};
use penstock_config::NodeConfig;
use penstock_controller::{Input, LinkId, Output};
use penstock_core::{Millis, Now};
use penstock_protocol::ConnectionId;
use penstock_protocol::ReadInterest;
use penstock_storage::disk::{Disk, MemoryDisk};
use penstock_storage::raft_log::RaftLog;

const BROKER_PORTS: usize = 9000;
const CONTROLLER_PORTS: usize = 9100;
const TICK_MS: Millis = 50;
/// A connection that never rests must not keep the clock from moving.
const ROUNDS_PER_TICK: usize = 40;
/// A node with more is left there: a disk in memory copies a directory for each change to it.
const MAX_PARTITIONS: usize = 200;

/// One end of a connection, on the node with that index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Control(usize, LinkId),
    Shard(usize, ConnectionId),
}

struct Host {
    control: Control,
    raft_log: RaftLog,
    shard: Shard,
    is_ready: bool,
    /// It has met something that it rightly does not go on from, or has too many partitions.
    has_stopped: bool,
}

impl Host {
    fn is_small(&self) -> bool {
        let topics = self.control.image().topics.values();
        topics.map(|topic| topic.partitions.len()).sum::<usize>() <= MAX_PARTITIONS
    }
}

#[derive(Default)]
struct Socket {
    /// `None` for a client's.
    peer: Option<End>,
    unread: VecDeque<Bytes>,
    /// The start of a frame that it is sending.
    partial: BytesMut,
}

pub struct Rig {
    hosts: Vec<Host>,
    sockets: BTreeMap<End, Socket>,
    now: Now,
    accepted: u64,
    /// Every frame that has been read, and by whom.
    pub heard: Vec<(End, Bytes)>,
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
        ("log.dirs", "data"),
        ("socket.request.max.bytes", "1000000"),
        ("offsets.topic.num.partitions", "1"),
        ("transaction.state.log.num.partitions", "1"),
        ("group.initial.rebalance.delay.ms", "0"),
        ("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer"),
        ("allow.everyone.if.no.acl.found", "true"),
    ];
    NodeConfig::from_pairs(&settings).expect("the settings are sound")
}

impl Rig {
    /// The same on every call, and serving.
    pub fn start(nodes: usize) -> Self {
        let now = Now { steady_ms: 3_600_000, wall_ms: 1_700_000_000_000 };
        let host = |index| {
            let (config, disk) = (config(index, nodes), MemoryDisk::default());
            disk.create_dir("data".as_ref()).expect("memory takes writes");
            let (capacity, voters) =
                (Capacity::new(&config, 1, 1024, u64::MAX), config.voters.clone());
            let node = Arc::new(Node::new(config, "fuzzed".into(), Arc::new(disk), capacity));
            let (control, raft_log) = Control::open(node.clone(), voters, Vec::new(), 1, now)
                .expect("an empty disk opens");
            let (raft_log, shard) = (raft_log.expect("each votes"), Shard::new(node, 0, 1, now));
            Host { control, raft_log, shard, is_ready: false, has_stopped: false }
        };
        let mut rig = Self {
            hosts: (0..nodes).map(host).collect(),
            sockets: BTreeMap::new(),
            now,
            accepted: 0,
            heard: Vec::new(),
        };
        while !rig.hosts.iter().all(|host| host.is_ready) {
            rig.pass(TICK_MS);
        }
        rig
    }

    /// A new client of a node.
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
        self.sockets.contains_key(&end) && self.hosts[node].shard.appetite(id) == ReadInterest::Idle
    }

    /// Both ends of every connection between nodes.
    pub fn inner_ends(&self) -> Vec<End> {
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
        self.settle();
    }

    /// Moves the clock in one leap.
    pub fn pass(&mut self, ms: Millis) {
        self.now =
            Now { steady_ms: self.now.steady_ms + ms, wall_ms: self.now.wall_ms + ms as i64 };
        self.settle();
    }

    fn settle(&mut self) {
        for _ in 0..ROUNDS_PER_TICK {
            let mut is_busy = self.read();
            for node in 0..self.hosts.len() {
                if !self.hosts[node].has_stopped {
                    is_busy |= self.control_turn(node) | self.shard_turn(node);
                }
            }
            if !is_busy {
                break;
            }
        }
    }

    fn read(&mut self) -> bool {
        let before = self.heard.len();
        for (&end, socket) in &mut self.sockets {
            let (End::Control(node, _) | End::Shard(node, _)) = end;
            let host = &mut self.hosts[node];
            let is_full =
                matches!(end, End::Shard(_, id) if host.shard.appetite(id) == ReadInterest::Muted);
            let Some(bytes) = socket.unread.pop_front_if(|_| !is_full && !host.has_stopped) else {
                continue;
            };
            self.heard.push((end, bytes.clone()));
            match end {
                End::Control(_, link) => {
                    host.control.handle(Input::Received { link, bytes }, self.now)
                }
                End::Shard(_, id) => host.shard.frame(id, bytes, None),
            }
        }
        self.heard.len() > before
    }

    fn control_turn(&mut self, node: usize) -> bool {
        let mut is_busy = false;
        while let Some(output) = self.hosts[node].control.poll(self.now) {
            let host = &mut self.hosts[node];
            is_busy = true;
            match output {
                ControlOutput::Plane(Output::Connect { link, endpoint, .. }) => {
                    self.dial(End::Control(node, link), endpoint.port)
                }
                ControlOutput::Plane(Output::Send { link, bytes }) => {
                    self.send(End::Control(node, link), bytes)
                }
                ControlOutput::Plane(Output::Close { link }) => {
                    self.close(End::Control(node, link))
                }
                ControlOutput::Plane(Output::Persist { seq, write }) => {
                    host.raft_log.write(&write).expect("memory takes writes");
                    host.control.handle(Input::Persisted { seq }, self.now);
                }
                ControlOutput::Shard(_, message) if host.is_small() => host.shard.receive(message),
                ControlOutput::Ready => host.is_ready = true,
                _ => {
                    host.has_stopped = true;
                    break;
                }
            }
        }
        is_busy
    }

    fn shard_turn(&mut self, node: usize) -> bool {
        let Host { control, shard, .. } = &mut self.hosts[node];
        shard.set_time(self.now);
        shard.end_turn();
        let out = shard.outbox();
        let (network, writes) = (std::mem::take(&mut out.network), std::mem::take(&mut out.writes));
        let (jobs, reports) = (std::mem::take(&mut out.jobs), std::mem::take(&mut out.control));
        let is_busy = network.len() + writes.len() + jobs.len() + reports.len() > 0;
        reports.into_iter().for_each(|report| control.receive(report, self.now));
        jobs.into_iter().for_each(|job| shard.receive((job.run)()));
        for (slot, write) in writes {
            let outcome = write.run();
            shard.written(slot, write, outcome);
        }
        for action in network {
            match action {
                Network::Send(id, bytes, slice) => {
                    let records = slice.and_then(|slice| slice.records.load().ok());
                    self.stream(
                        End::Shard(node, id),
                        &[bytes, records.unwrap_or_default()].concat(),
                    );
                }
                Network::Connect(id, endpoint) => self.dial(End::Shard(node, id), endpoint.port),
                Network::Close(id) => self.close(End::Shard(node, id)),
                Network::Resume(_) | Network::Trust(_) => {}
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

    fn stream(&mut self, from: End, bytes: &[u8]) {
        let Some(Socket { partial, .. }) = self.sockets.get_mut(&from) else { return };
        partial.extend_from_slice(bytes);
        if partial.len() >= 4 && partial.len() - 4 == (&partial[..]).get_u32() as usize {
            let frame = partial.split().freeze().slice(4..);
            self.send(from, frame);
        }
    }

    fn send(&mut self, from: End, frame: Bytes) {
        let peer = self.sockets.get(&from).and_then(|socket| socket.peer);
        peer.and_then(|peer| self.sockets.get_mut(&peer))
            .into_iter()
            .for_each(|to| to.unread.push_back(frame.clone()));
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
            End::Shard(node, id) => self.hosts[node].shard.closed(id, &"it was closed", false),
        }
    }
}
