//! One node's control plane: its quorum membership, the controller while it is active, and its
//! broker's registration. Inputs are only recorded, and each turn does all the work then possible.

mod active;
mod broker;
mod clock;
mod discovery;
mod history;
mod inbox;
mod levels;
mod links;
mod quorum_member;
mod requests;
mod shutdown;
mod startup_access;
mod voter_change;
mod wire;
#[cfg(test)]
mod wire_tests;

use std::collections::VecDeque;
use std::sync::Arc;

use penstock_config::NodeConfig;
use penstock_core::access::Change;
use penstock_core::metadata::{CleanShutdown, FeatureLevel, Image, RaftState};
use penstock_core::{Endpoint, Millis, NodeId, Now, PartitionId, Uuid};
use tracing::info;

use self::active::{Active, BootstrapOptions};
use self::broker::BrokerRole;
use self::clock::{Clock, Time};
use self::links::{Links, Peer};
use self::quorum_member::QuorumMember;
use self::requests::Requests;
use self::shutdown::Shutdown;
pub use self::startup_access::StartupAccess;
use self::wire::{Hello, ToController};
use crate::controller::Process;
use crate::io::Io;
use crate::{Output, Status, Transport};

/// A node's control plane. Give it inputs with [`handle`](Self::handle), call [`poll`](Self::poll)
/// until that returns `None`, and poll again by [`next_deadline`](Self::next_deadline).
pub struct ControlPlane {
    process: Process,
    bootstrap: BootstrapOptions,
    controlled_shutdown: bool,
    /// The voters that the settings or the formatting list.
    listed: Vec<(NodeId, Endpoint)>,
    /// The addresses at which to look for controllers.
    seeds: Vec<Endpoint>,
    rng: fastrand::Rng,
    clock: Clock,
    links: Links,
    member: Option<QuorumMember>,
    active: Option<Active>,
    broker: Option<BrokerRole>,
    requests: Requests,
    route: Option<Route>,
    /// The image that a node outside the quorum has built from the active controller's messages.
    followed: Arc<Image>,
    /// The last image and status that were output.
    image: Arc<Image>,
    status: Status,
    /// A query for log ends, which waits until the image has reached its index.
    query: Option<(u64, Vec<PartitionId>)>,
    shutdown: Option<Shutdown>,
    outputs: VecDeque<Output>,
    /// Whether another turn may find work.
    has_work: bool,
    deadline: Option<Millis>,
    finished: bool,
}

/// The active controller, and the link to it.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Route {
    term: u64,
    node: NodeId,
    peer: Peer,
}

impl ControlPlane {
    /// Creates the control plane. `stored` is the Raft log's state, empty except on a controller.
    /// `clean_shutdown` is set if the last run shut down cleanly. `seed` must differ between runs. The
    /// node's listeners must already be bound, or the node will be taken for dead.
    pub fn new(
        config: &NodeConfig,
        cluster_id: &str,
        initial_voters: Vec<(NodeId, Endpoint)>,
        stored: RaftState,
        clean_shutdown: Option<CleanShutdown>,
        seed: u64,
        now: Now,
    ) -> Self {
        let node = config.node_id;
        let mut rng = fastrand::Rng::with_seed(seed ^ (node.0 as u64).rotate_left(40));
        let process = Process { node, incarnation: Uuid::random(&mut rng) };
        let mut clock = Clock::default();
        let time = clock.read(now);
        let stopped_at = clean_shutdown.map_or(0, |stop| stop.metadata_index);
        let mut links = Links::new(Hello { stopped_at, ..Hello::new(cluster_id, process, config) });
        links.set_level(stored.level, time.awake_ms);
        let listed = initial_voters.clone();
        let is_initial_voter = config.is_controller && listed.iter().any(|voter| voter.0 == node);
        let others = initial_voters.iter().filter(|voter| !is_initial_voter || voter.0 != node);
        let seeds = others.map(|it| &it.1).chain(&config.bootstrap_controllers).cloned().collect();
        let misplaced = stored.id.map(|id| id.node()).filter(|owner| *owner != node);
        let member =
            || QuorumMember::new(config, initial_voters, stored, rng.fork(), time.awake_ms);
        let clean_epoch = clean_shutdown.map(|stop| stop.epoch);
        let broker = || BrokerRole::new(config, process.incarnation, clean_epoch, time);
        let max_level = FeatureLevel::NEWEST;
        let mut plane = Self {
            process,
            bootstrap: BootstrapOptions { credentials: Vec::new(), max_level },
            controlled_shutdown: config.controlled_shutdown,
            listed,
            seeds,
            member: config.is_controller.then(member),
            broker: config.is_broker.then(broker),
            rng,
            clock,
            links,
            active: None,
            requests: Requests::default(),
            route: None,
            followed: Arc::default(),
            image: Arc::default(),
            status: Status::default(),
            query: None,
            shutdown: None,
            outputs: VecDeque::new(),
            has_work: true,
            deadline: Some(now.steady_ms),
            finished: false,
        };
        if let Some(owner) = misplaced {
            let reason = format!("the metadata log is node {owner}'s, not {node}'s");
            plane.finish(Output::Fatal(reason));
        }
        plane
    }

    /// Sets the initial credentials, which apply if this node is a new cluster's first controller.
    pub fn bootstrap(&mut self, seed: Vec<Change>) {
        self.bootstrap.credentials = seed;
    }

    /// Limits the feature level of a cluster that this node bootstraps.
    pub fn limit_bootstrap_level(&mut self, level: FeatureLevel) {
        self.bootstrap.max_level = level;
    }

    /// Makes the node claim to read only up to `level`, as an older release would.
    pub fn limit_level(&mut self, level: FeatureLevel) {
        self.links.limit_level(level);
        self.broker.iter_mut().for_each(|broker| broker.limit_level(level));
    }

    /// Does what is due, and returns the next output. Call this until it returns `None`.
    pub fn poll(&mut self, now: Now, transport: &mut impl Transport) -> Option<Output> {
        loop {
            let is_drained = self.outputs.is_empty() && self.links.io.is_empty();
            if is_drained && self.deadline.is_some_and(|at| now.steady_ms >= at) {
                let time = self.clock.read(now);
                self.has_work = true;
                while std::mem::take(&mut self.has_work) && !self.finished {
                    if let Err(reason) = self.turn(time) {
                        self.finish(Output::Fatal(reason));
                    }
                }
                self.deadline = self.earliest_deadline(time).filter(|_| !self.finished);
            }
            match self.links.io.pop_front() {
                Some(Io::Connect { link, endpoint, is_probe }) => {
                    transport.connect(link, endpoint, is_probe)
                }
                Some(Io::Send { link, bytes }) => transport.send(link, bytes),
                Some(Io::Close { link }) => transport.close(link),
                Some(Io::Persist { seq, write }) => transport.persist(seq, write),
                None => return self.outputs.pop_front(),
            }
        }
    }

    /// When to poll next, on the steady clock.
    pub fn next_deadline(&self) -> Option<Millis> {
        self.deadline
    }

    fn earliest_deadline(&mut self, time: Time) -> Option<Millis> {
        let awake = [
            self.links.deadline(),
            self.member.as_ref().and_then(|member| member.quorum.as_ref()?.deadline()),
            self.active.as_ref().and_then(Active::deadline),
            self.broker.as_ref().and_then(BrokerRole::deadline),
            self.shutdown.map(Shutdown::deadline),
        ];
        let steady = [
            self.clock.wake_at(awake.into_iter().flatten().min(), time),
            self.requests.deadline(),
            self.broker.as_ref().map(BrokerRole::silent_at).filter(|at| *at > time.steady_ms),
        ];
        steady.into_iter().flatten().min()
    }

    /// Replies to every pending request, and makes `last` the final output.
    fn finish(&mut self, last: Output) {
        self.requests.deliver(self.image.index, Millis::MAX, &mut self.outputs);
        self.outputs.push_back(last);
        self.finished = true;
    }

    fn turn(&mut self, time: Time) -> Result<(), String> {
        let now = time.awake_ms;
        self.check_history()?;
        self.check_founding()?;
        self.discover_controllers();
        self.links.tick(now);
        self.run_controller(now)?;
        if let Some(reason) = self.links.rejection().filter(|_| self.route.is_none()) {
            return Err(format!("the controllers rejected this node: {reason}"));
        }
        self.publish_image()?;
        self.links.set_level(self.image.level, now);
        self.find_route();
        self.publish_status(time);
        self.requests.deliver(self.image.index, time.steady_ms, &mut self.outputs);
        if let Some(Route { peer, .. }) = self.route {
            let is_admitted = self.is_admitted();
            let broker = self.broker.as_mut();
            if let Some(message) = broker.and_then(|it| it.tick(&self.image, is_admitted, time)) {
                self.links.tell_controller(peer, message);
            }
            self.has_work |= self.requests.send(&mut self.links, peer);
        }
        let answerable = self.status.broker_epoch.is_some();
        let query = self.query.take_if(|it| answerable && it.0 <= self.image.index);
        if let Some((id, partitions)) = query {
            self.outputs.push_back(Output::QueryLogEnds { id, partitions });
        }
        while let Some(message) = self.links.loopback.pop_front() {
            self.has_work = true;
            self.dispatch(Peer::Local, self.process, message, time)?;
        }
        if self.continue_shutdown(now) {
            self.finish(Output::Stopped);
        }
        Ok(())
    }

    /// False for a controller that the quorum may still reject, whose broker must not register yet.
    fn is_admitted(&self) -> bool {
        self.member.as_ref().is_none_or(|member| {
            let id = member.quorum.as_ref().map(|quorum| quorum.id());
            self.image.quorum.iter().any(|member| Some(member.raft_id) == id)
        })
    }

    fn run_controller(&mut self, now: Millis) -> Result<(), String> {
        let Some(member) = &mut self.member else { return Ok(()) };
        member.tick(&mut self.links, self.route.map(|route| route.peer), now)?;
        if let Some(quorum) = &mut member.quorum {
            // A controller must start from all that is proposed. After a failed transfer of the role,
            // that includes the entries of this term's earlier controller.
            let is_current = quorum.image().index == quorum.last_index();
            let own_term = self.active.as_ref().map(|active| active.term);
            let term = quorum.leading_term().filter(|term| is_current || own_term == Some(*term));
            if term != own_term {
                let activate = |term| {
                    Active::new(term, &self.bootstrap, (quorum, &self.links), self.rng.fork(), now)
                };
                self.active = term.map(activate);
            }
            if let Some(active) = &mut self.active {
                self.has_work |= active.tick(quorum, &mut self.links, now);
            }
            // Waiting for the last turn lets all the earlier turns' decisions share one write.
            if !self.has_work
                && let Some((seq, write)) = quorum.take_write(now)
            {
                self.links.io.push_back(Io::Persist { seq, write });
            }
            // A status carries its log's id only from level 2 on, and is sent once for each change.
            self.links.set_level(quorum.image().level, now);
        }
        self.links.announce(member.status(self.active.as_ref().map(|active| active.term)));
        Ok(())
    }

    fn publish_image(&mut self) -> Result<(), String> {
        let quorum = self.member.as_ref().and_then(|member| member.quorum.as_ref());
        let latest = quorum.map_or(Some(&self.followed), |quorum| quorum.image_to_publish());
        let Some(latest) = latest.filter(|latest| latest.index != self.image.index) else {
            return Ok(());
        };
        self.image = latest.clone();
        // Shards must never act on an image in which another process has their node's id.
        self.broker.as_mut().map_or(Ok(()), |broker| broker.observe(&self.image))?;
        self.outputs.push_back(Output::Image(self.image.clone()));
        Ok(())
    }

    /// Finds the active controller: the one with the latest term among all that claim the role.
    fn find_route(&mut self) {
        let (node, peer) = (self.process.node, Peer::Local);
        let local = self.active.as_ref().map(|active| Route { term: active.term, node, peer });
        let remote = self.heeded().filter_map(|(link, node, status)| {
            Some(Route { term: status.active_term?, node, peer: Peer::Link(link) })
        });
        let best = remote.chain(local).max_by_key(|route| (route.term, Some(*route) == self.route));
        if best == self.route {
            return;
        }
        match best {
            Some(Route { node, term, .. }) => {
                info!("node {node} is the active controller, in term {term}")
            }
            None => info!("no active controller is reachable"),
        }
        (self.route, self.query) = (best, None);
        // Without a route, the next turn dials more addresses.
        self.has_work |= best.is_none();
        self.requests.reroute();
        self.broker.iter_mut().for_each(BrokerRole::reroute);
        if let (Some(route), None) = (best, &self.member) {
            let (metadata_log_id, applied) = (self.followed.metadata_log_id, self.followed.index);
            let follow = ToController::Follow { metadata_log_id, applied };
            self.links.tell_controller(route.peer, follow);
        }
    }

    fn publish_status(&mut self, time: Time) {
        let broker = self.broker.as_ref();
        let status = Status {
            broker_epoch: broker.and_then(|broker| broker.epoch),
            controller_silent: broker.is_some_and(|broker| time.steady_ms >= broker.silent_at()),
            active_controller: self.route.map(|route| route.node),
        };
        if std::mem::replace(&mut self.status, status) != status {
            self.outputs.push_back(Output::Status(status));
        }
    }
}
