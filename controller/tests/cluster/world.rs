//! Control planes on a simulated network, with real Raft logs on in-memory disks. The world checks
//! that all images of one index agree, and that replies follow their images.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use penstock_config::NodeConfig;
use penstock_controller::{
    ControlPlane, Input, LinkId, LogEnd, NewTopic, Outcome, Output, Request, Response, Status,
    Transport,
};
use penstock_core::metadata::{CleanShutdown, FeatureLevel, Image, Partition, RaftState};
use penstock_core::{Endpoint, LeaderEpoch, Millis, NodeId, Now, Offset};
use penstock_storage::disk::MemoryDisk;
use penstock_storage::raft_log::RaftLog;

/// A machine, and one run of its process.
type Run = (usize, u64);

enum Event {
    Input(Input),
    Write(u64, RaftState),
    /// A connection attempt reaches this port.
    Dial(LinkId, u16),
}

pub struct Node {
    pub config: NodeConfig,
    pub cluster: &'static str,
    pub disk: MemoryDisk,
    pub fsync_ms: Millis,
    pub log_end: i64,
    pub frozen: bool,
    pub image: Arc<Image>,
    pub status: Status,
    pub fatal: Option<String>,
    pub wake_ups: u64,
    running: Option<(ControlPlane, RaftLog)>,
    run: u64,
    clean_shutdown: Option<CleanShutdown>,
    backlog: Vec<Event>,
}

pub struct World {
    pub now: Millis,
    pub rng: fastrand::Rng,
    pub nodes: Vec<Node>,
    /// The network partitions. No message passes from the first node of a pair to the second.
    pub network_partitions: BTreeSet<(usize, usize)>,
    pub max_delay_ms: Millis,
    pub bootstrap_level: FeatureLevel,
    /// Corrupts about one frame in this many.
    pub garble: Option<u32>,
    pub replies: BTreeMap<u64, Outcome<Response>>,
    pub images: BTreeMap<u64, Arc<Image>>,
    events: BTreeMap<(Millis, u64), (Run, Event)>,
    /// Each end of a connection, with the other end and the time of its last delivery.
    ends: BTreeMap<(Run, LinkId), (Run, LinkId, Millis)>,
    counter: u64,
}

/// The address of a machine's controller listener.
pub fn address(at: usize) -> Endpoint {
    Endpoint { host: "localhost".into(), port: 2000 + at as u16 }
}

pub fn topic(name: &str, on: &[i32]) -> Request {
    let topic = NewTopic {
        name: name.into(),
        partitions: -1,
        replication_factor: -1,
        assignments: vec![(0, on.iter().copied().map(NodeId).collect())],
        overrides: [("min.insync.replicas".into(), "2".into())].into(),
    };
    Request::CreateTopics { topics: vec![topic], validate_only: false }
}

impl Node {
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn partition(&self, topic: &str) -> &Partition {
        &self.image.topic_named(topic).expect("the topic exists").partitions[0]
    }

    fn deadline(&self) -> Option<Millis> {
        self.running.as_ref().filter(|_| !self.frozen)?.0.next_deadline()
    }
}

impl World {
    /// Creates a world in which node `n` has id `n` and `roles[n]`. No node is started.
    pub fn new(seed: u64, roles: &[&str]) -> Self {
        let mut world = Self {
            now: 0,
            rng: fastrand::Rng::with_seed(seed),
            nodes: Vec::new(),
            network_partitions: BTreeSet::new(),
            max_delay_ms: 2,
            bootstrap_level: FeatureLevel::NEWEST,
            garble: None,
            replies: BTreeMap::new(),
            images: BTreeMap::new(),
            events: BTreeMap::new(),
            ends: BTreeMap::new(),
            counter: 0,
        };
        let voters = (0..roles.len()).filter(|id| roles[*id].contains("controller"));
        let voters: Vec<_> = voters.map(|id| format!("{id}@localhost:{}", 2000 + id)).collect();
        (0..roles.len()).for_each(|id| _ = world.add(id, roles[id], &voters.join(",")));
        world
    }

    /// Adds a machine, with ports of its own whatever its id.
    pub fn add(&mut self, id: usize, roles: &str, voters: &str) -> usize {
        let at = self.nodes.len();
        let listeners = [("broker", "PLAINTEXT", 1000), ("controller", "CONTROLLER", 2000)];
        let listeners = listeners.iter().filter(|listener| roles.contains(listener.0));
        let listeners =
            listeners.map(|(_, name, base)| format!("{name}://localhost:{}", base + at));
        let config = NodeConfig::from_pairs(&[
            ("node.id", &id.to_string()),
            ("process.roles", roles),
            ("controller.quorum.voters", voters),
            ("controller.listener.names", "CONTROLLER"),
            ("listeners", &listeners.collect::<Vec<_>>().join(",")),
            ("metadata.log.max.record.bytes.between.snapshots", "2000"),
        ]);
        self.nodes.push(Node {
            config: config.expect("the settings are valid"),
            cluster: "ours",
            disk: MemoryDisk::default(),
            fsync_ms: 5,
            log_end: 0,
            frozen: false,
            image: Arc::default(),
            status: Status::default(),
            fatal: None,
            wake_ups: 0,
            running: None,
            run: 0,
            clean_shutdown: None,
            backlog: Vec::new(),
        });
        at
    }

    /// Adds and starts a controller that no settings list, and that knows these nodes' addresses.
    pub fn start_newcomer(&mut self, roles: &str, knows: std::ops::Range<usize>) -> usize {
        let at = self.add(self.nodes.len(), roles, &format!("{}@localhost:1", self.nodes.len()));
        let config = &mut self.nodes[at].config;
        (config.voters, config.bootstrap_controllers) = (Vec::new(), knows.map(address).collect());
        self.start(at);
        at
    }

    /// The voters in the newest image.
    pub fn voters(&self) -> Vec<usize> {
        let newest = self.images.values().next_back().expect("the cluster has formed");
        let voters = newest.quorum.iter().filter(|member| member.votes);
        BTreeSet::from_iter(voters.map(|it| it.raft_id.node().0 as usize)).into_iter().collect()
    }

    /// A world whose nodes have all started and registered.
    pub fn formed(seed: u64, roles: &[&str]) -> Self {
        let mut world = Self::new(seed, roles);
        (0..roles.len()).for_each(|at| world.start(at));
        world.within(3000, "the cluster forms", Self::is_converged);
        world
    }

    /// Whether every node is up, votes if it should, is unfenced if it is a broker, and has the
    /// same image.
    pub fn is_converged(&self) -> bool {
        let image = &self.nodes[0].image;
        let voters = self.nodes[0].config.voters.len();
        image.quorum.len() == voters
            && image.quorum.iter().all(|member| member.votes)
            && self.nodes.iter().all(|node| {
                let serves =
                    node.status.broker_epoch.is_some() && image.is_active(node.config.node_id);
                node.status.active_controller.is_some()
                    && node.image.index == image.index
                    && (serves || !node.config.is_broker)
            })
    }

    pub fn controller(&self) -> usize {
        self.nodes.iter().find_map(|node| node.status.active_controller).unwrap().0 as usize
    }

    fn clock(&self) -> Now {
        Now { steady_ms: self.now, wall_ms: 0 }
    }

    pub fn start(&mut self, at: usize) {
        let (now, seed) = (self.clock(), self.rng.u64(..));
        let node = &mut self.nodes[at];
        let (log, stored) = RaftLog::open(Arc::new(node.disk.clone()), Path::new("/")).unwrap();
        let (voters, clean) = (node.config.voters.clone(), node.clean_shutdown.take());
        let mut plane =
            ControlPlane::new(&node.config, node.cluster, voters, stored, clean, seed, now);
        plane.limit_bootstrap_level(self.bootstrap_level);
        plane.handle(Input::MayRegister, now);
        node.running = Some((plane, log));
    }

    pub fn kill(&mut self, at: usize) {
        let run = (at, self.nodes[at].run);
        let links: Vec<_> = self.ends.keys().filter(|end| end.0 == run).map(|end| end.1).collect();
        links.into_iter().for_each(|link| self.close(run, link));
        let node = &mut self.nodes[at];
        (node.running, node.frozen, node.run) = (None, false, node.run + 1);
        (node.image, node.status, node.backlog) = Default::default();
        node.disk.lose_power(&mut self.rng);
    }

    /// Cuts a machine's power, so that no peer sees its connections close.
    pub fn vanish(&mut self, at: usize) {
        self.ends.retain(|end, _| end.0.0 != at);
        self.kill(at);
    }

    pub fn wipe(&mut self, at: usize) {
        self.kill(at);
        let node = &mut self.nodes[at];
        (node.disk, node.clean_shutdown, node.log_end) = Default::default();
    }

    pub fn thaw(&mut self, at: usize) {
        self.nodes[at].frozen = false;
        let run = (at, self.nodes[at].run);
        self.poll(at);
        std::mem::take(&mut self.nodes[at].backlog)
            .into_iter()
            .for_each(|it| self.deliver(run, it));
    }

    pub fn input(&mut self, at: usize, input: Input) {
        self.deliver((at, self.nodes[at].run), Event::Input(input));
    }

    pub fn submit(&mut self, at: usize, request: Request) -> u64 {
        self.counter += 1;
        let id = self.counter;
        self.input(at, Input::Request { id, request, timeout_ms: 20_000 });
        id
    }

    pub fn ask(&mut self, at: usize, request: Request) -> Outcome<Response> {
        let id = self.submit(at, request);
        self.within(20_001, "a reply comes", |world| world.replies.contains_key(&id));
        self.replies[&id].clone()
    }

    pub fn run(&mut self, span_ms: Millis) {
        let end = self.now + span_ms;
        while self.step(end) {}
    }

    #[track_caller]
    pub fn within(&mut self, span_ms: Millis, what: &str, done: impl Fn(&Self) -> bool) {
        let end = self.now + span_ms;
        while !done(self) {
            let states = |world: &Self| {
                let states = world.nodes.iter().map(|it| (it.image.index, it.status, &it.fatal));
                format!("{:?} {:?}", states.collect::<Vec<_>>(), world.nodes[0].image.quorum)
            };
            assert!(self.step(end), "not within {span_ms} ms: {what}: {}", states(self));
        }
    }

    fn step(&mut self, end: Millis) -> bool {
        let event = self.events.keys().next().map(|key| (key.0, None));
        let timers = self.nodes.iter().enumerate();
        let timers = timers.filter_map(|(at, node)| Some((node.deadline()?, Some(at))));
        let Some((time, timer)) = timers.chain(event).min().filter(|next| next.0 <= end) else {
            self.now = end;
            return false;
        };
        self.now = self.now.max(time);
        match timer {
            Some(at) => {
                self.nodes[at].wake_ups += 1;
                self.poll(at);
                assert!(self.nodes[at].deadline().is_none_or(|due| due > self.now), "a busy loop");
            }
            None => {
                let (run, event) = self.events.pop_first().unwrap().1;
                self.deliver(run, event);
            }
        }
        true
    }

    fn schedule(&mut self, time: Millis, run: Run, event: Event) {
        self.counter += 1;
        self.events.insert((time, self.counter), (run, event));
    }

    fn deliver(&mut self, run: Run, event: Event) {
        let now = self.clock();
        let node = &mut self.nodes[run.0];
        let Some((plane, log)) = node.running.as_mut().filter(|_| node.run == run.1) else {
            return;
        };
        match event {
            Event::Dial(link, port) => self.connect(run, link, port),
            _ if node.frozen => node.backlog.push(event),
            Event::Input(input) => plane.handle(input, now),
            Event::Write(seq, write) => {
                log.write(&write).unwrap();
                plane.handle(Input::Persisted { seq }, now);
            }
        }
    }

    fn connect(&mut self, run: Run, link: LinkId, port: u16) {
        let at = usize::from(port % 1000);
        if self.network_partitions.contains(&(run.0, at))
            || self.network_partitions.contains(&(at, run.0))
        {
            return;
        }
        if !self.nodes.get(at).is_some_and(Node::is_running) {
            return self.deliver(run, Event::Input(Input::Closed { link, refused: true }));
        }
        if port >= 2000 {
            self.counter += 1;
            let (peer, accepted) = ((at, self.nodes[at].run), LinkId::Accepted(self.counter));
            self.ends.insert((run, link), (peer, accepted, 0));
            self.ends.insert((peer, accepted), (run, link, 0));
            self.deliver(peer, Event::Input(Input::Accepted { link: accepted }));
        }
        self.deliver(run, Event::Input(Input::Connected { link }));
    }

    /// Sends on a link. A network partition breaks the link silently and for good, since TCP never
    /// skips bytes.
    fn transmit(&mut self, run: Run, link: LinkId, input: impl FnOnce(LinkId) -> Input) {
        let Some((peer, far_link, last)) = self.ends.get_mut(&(run, link)) else { return };
        if self.network_partitions.contains(&(run.0, peer.0)) {
            self.ends.remove(&(run, link));
            return;
        }
        *last = (self.now + self.rng.u64(..=self.max_delay_ms)).max(*last);
        let (time, peer, event) = (*last, *peer, Event::Input(input(*far_link)));
        self.schedule(time, peer, event);
    }

    fn close(&mut self, run: Run, link: LinkId) {
        self.transmit(run, link, |link| Input::Closed { link, refused: false });
        self.ends.remove(&(run, link));
    }

    fn poll(&mut self, at: usize) {
        let now = self.clock();
        while let Some(mut running) = self.nodes[at].running.take() {
            let output = running.0.poll(now, &mut Wires((at, self.nodes[at].run), self));
            self.nodes[at].running = Some(running);
            let Some(output) = output else { break };
            self.carry_out(at, output);
        }
    }

    fn carry_out(&mut self, at: usize, output: Output) {
        let node = &mut self.nodes[at];
        let run = (at, node.run);
        match output {
            Output::Image(image) => {
                assert!(image.index > node.image.index, "an image goes back");
                let first = self.images.entry(image.index).or_insert_with(|| image.clone());
                assert!(
                    *first == image || self.garble.is_some(),
                    "images of {} differ",
                    image.index
                );
                node.image = image;
            }
            Output::Status(status) => node.status = status,
            Output::Reply { id, response } => {
                if let (Ok(Response::Created(topics)), None) = (&response, self.garble) {
                    let mut created = topics.iter().flatten();
                    assert!(created.all(|topic| node.image.topics.contains_key(&topic.id)));
                }
                assert!(self.replies.insert(id, response).is_none(), "a second reply");
            }
            Output::QueryLogEnds { id, partitions } => {
                let end = Some(LogEnd::new([(LeaderEpoch(0), Offset(node.log_end))]));
                let ends =
                    partitions.into_iter().map(|partition| (partition, end.clone())).collect();
                self.schedule(self.now + 1, run, Event::Input(Input::LogEnds { id, ends }));
            }
            Output::Fatal(reason) => {
                node.fatal = Some(reason);
                self.kill(at);
            }
            Output::Stopped => {
                let metadata_index = node.image.index;
                node.clean_shutdown =
                    node.status.broker_epoch.map(|epoch| CleanShutdown { epoch, metadata_index });
                self.kill(at);
            }
        }
    }
}

/// The network and the disk, as one run of one node reaches them.
struct Wires<'a>(Run, &'a mut World);

impl Transport for Wires<'_> {
    fn connect(&mut self, link: LinkId, endpoint: Endpoint, _: bool) {
        let Self(run, world) = self;
        let time = world.now + world.rng.u64(1..=world.max_delay_ms);
        world.schedule(time, *run, Event::Dial(link, endpoint.port));
    }

    fn send(&mut self, link: LinkId, mut bytes: Bytes) {
        let Self(run, world) = self;
        if world.garble.is_some_and(|odds| world.rng.u32(..odds) == 0) {
            let mut changed = bytes.to_vec();
            changed[world.rng.usize(..bytes.len())] = world.rng.u8(..) >> world.rng.u8(..8);
            bytes = changed.into();
        }
        world.transmit(*run, link, |link| Input::Received { link, bytes });
    }

    fn close(&mut self, link: LinkId) {
        self.1.close(self.0, link);
    }

    fn persist(&mut self, seq: u64, write: RaftState) {
        let Self(run, world) = self;
        world.schedule(world.now + world.nodes[run.0].fsync_ms, *run, Event::Write(seq, write));
    }
}
