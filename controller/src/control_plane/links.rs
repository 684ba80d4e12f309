//! A node's control-plane connections. Every node keeps a link to every controller, so that a
//! change of active controller needs no new connection. Messages are accepted only from a peer
//! whose `Hello` names this cluster.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use penstock_config::MAX_CONTROLLERS;
use penstock_core::metadata::{self, FeatureLevel};
use penstock_core::{Endpoint, Millis, NodeId, PeerLink};

use super::wire::{self, ControllerStatus, Hello, Message, ToController, ToNode};
use crate::LinkId;
use crate::controller::Process;
use crate::io::Io;

const KEEP_ALIVE_MS: Millis = 500;
/// A link that is silent for this long is closed, since TCP may take minutes to notice.
const DIALLED_SILENCE_MS: Millis = 3000;
const ACCEPTED_SILENCE_MS: Millis = 10_000;
const MAX_REDIAL_MS: Millis = 400;
/// An address that is no longer wanted is dropped once it has failed this often in a row.
const FAILURES_TO_FORGET: u32 = 8;
/// A controller may have an address in the settings, and another in the log.
const MAX_TARGETS: usize = 2 * MAX_CONTROLLERS;
const WARNING_INTERVAL_MS: Millis = 10_000;

/// A message's destination, which is local if the node is its own controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Peer {
    Local,
    Link(LinkId),
}

pub(super) enum Event {
    HelloReceived,
    Message(Process, Box<Message>),
    ControllerRefused(NodeId),
    BrokerRefused(Process),
}

#[derive(Default)]
pub(super) struct Links {
    hello: Hello,
    targets: Vec<Target>,
    /// The addresses that have turned out to be this process's own.
    own_endpoints: Vec<Endpoint>,
    open: BTreeMap<LinkId, Link>,
    dialled: u64,
    keep_alive_at: Millis,
    warn_at: Millis,
    status: Option<ControllerStatus>,
    pub io: VecDeque<Io>,
    pub loopback: VecDeque<Message>,
}

/// A controller's address, and the state of this node's link to it.
struct Target {
    endpoint: Endpoint,
    /// The node that last answered at this address.
    node: Option<NodeId>,
    /// The highest feature level that the node read when it last answered.
    newest_level: FeatureLevel,
    link: PeerLink<LinkId>,
    refused: bool,
    incompatibility: Option<String>,
}

#[derive(Default)]
struct Link {
    peer: Option<Hello>,
    status: Option<ControllerStatus>,
    /// The broker whose port this connection probes, if the connection is only a probe.
    probing: Option<Process>,
    heard_at: Millis,
    partial: Vec<u8>,
}

impl Links {
    pub fn new(hello: Hello) -> Self {
        Self { hello, ..Self::default() }
    }

    fn target(&self, endpoint: &Endpoint) -> Option<&Target> {
        self.targets.iter().find(|target| target.endpoint == *endpoint)
    }

    /// The controller that is answering at this address.
    pub fn node_at(&self, endpoint: &Endpoint) -> Option<NodeId> {
        let link = self.open.get(&self.target(endpoint)?.link.connection()?)?;
        link.peer.as_ref().map(|hello| hello.process.node)
    }

    /// Whether the last attempt to connect to this address was refused.
    pub fn refuses(&self, endpoint: &Endpoint) -> bool {
        self.target(endpoint).is_some_and(|target| target.refused)
    }

    /// Whether this address is being dialled, and has neither failed nor reported a status.
    pub fn awaits(&self, endpoint: &Endpoint) -> bool {
        self.target(endpoint).is_some_and(|Target { link, .. }| {
            let open = link.connection().and_then(|id| self.open.get(&id));
            link.failures() == 0 && open.is_none_or(|it| it.status.is_none())
        })
    }

    /// Dials these addresses, and gives up any other once nothing answers there.
    pub fn keep_only(&mut self, wanted: &[Endpoint]) {
        self.targets.retain(|Target { endpoint, link, .. }| {
            link.connection().is_some()
                || link.failures() < FAILURES_TO_FORGET
                || wanted.contains(endpoint)
        });
        wanted.iter().for_each(|endpoint| self.keep_dialled(endpoint));
    }

    pub fn keep_dialled(&mut self, endpoint: &Endpoint) {
        let is_new = self.target(endpoint).is_none() && !self.own_endpoints.contains(endpoint);
        if is_new && self.targets.len() < MAX_TARGETS {
            self.targets.push(Target {
                endpoint: endpoint.clone(),
                node: None,
                newest_level: FeatureLevel::OLDEST,
                link: PeerLink::default(),
                refused: false,
                incompatibility: None,
            });
        }
    }

    fn dial(&mut self, endpoint: Endpoint, probing: Option<Process>, now: Millis) -> LinkId {
        self.dialled += 1;
        let link = LinkId::Dialled(self.dialled);
        self.add(link, probing, now);
        self.io.push_back(Io::Connect { link, endpoint, is_probe: probing.is_some() });
        link
    }

    fn add(&mut self, link: LinkId, probing: Option<Process>, now: Millis) {
        if self.open.is_empty() {
            self.keep_alive_at = now + KEEP_ALIVE_MS;
        }
        self.open.insert(link, Link { probing, heard_at: now, ..Link::default() });
    }

    /// Checks whether a broker's port refuses connections, unless a probe is already running.
    pub fn probe(&mut self, broker: Process, endpoint: &Endpoint, now: Millis) {
        if self.open.values().all(|link| link.probing != Some(broker)) {
            self.dial(endpoint.clone(), Some(broker), now);
        }
    }

    pub fn accepted(&mut self, link: LinkId, now: Millis) {
        self.add(link, None, now);
        self.connected(link, now);
    }

    pub fn connected(&mut self, link: LinkId, now: Millis) {
        match self.open.get(&link) {
            Some(Link { probing: Some(_), .. }) => self.close(link, now),
            Some(_) => self.send_bytes(link, &self.hello.encode()),
            None => {}
        }
    }

    fn close(&mut self, link: LinkId, now: Millis) {
        self.io.push_back(Io::Close { link });
        self.closed(link, false, now);
    }

    pub fn closed(&mut self, link: LinkId, refused: bool, now: Millis) -> Option<Event> {
        if let Some(broker) = self.open.remove(&link)?.probing {
            return refused.then_some(Event::BrokerRefused(broker));
        }
        let target = self.targets.iter_mut().find(|it| it.link.connection() == Some(link))?;
        // The first redial is immediate, because a refused connection reveals a dead node.
        target.link.fail(now, |failures| ((5 << failures.min(9)) - 10).min(MAX_REDIAL_MS));
        target.refused = refused;
        target.node.filter(|_| refused).map(Event::ControllerRefused)
    }

    pub fn received(&mut self, link: LinkId, frame: Bytes, now: Millis) -> Option<Event> {
        self.read(link, frame, now).unwrap_or_else(|why| {
            if now >= self.warn_at {
                self.warn_at = now + WARNING_INTERVAL_MS;
                tracing::warn!("closing a controller connection: {why}");
            }
            self.close(link, now);
            None
        })
    }

    fn read(&mut self, id: LinkId, frame: Bytes, now: Millis) -> Result<Option<Event>, String> {
        let Some(link) = self.open.get_mut(&id) else { return Ok(None) };
        let Some(peer) = link.peer.as_ref().map(|hello| hello.process) else {
            let bytes = wire::assemble(&mut link.partial, frame, wire::MAX_HELLO_BYTES)?;
            return bytes.map_or(Ok(None), |bytes| self.on_hello(id, &bytes, now));
        };
        link.heard_at = now;
        let Some(bytes) = wire::assemble(&mut link.partial, frame, wire::MAX_MESSAGE_BYTES)? else {
            return Ok(None);
        };
        let message = metadata::decode(&bytes);
        match message.map_err(|why| format!("cannot read what node {} sent: {why}", peer.node))? {
            Message::KeepAlive => {}
            Message::Status(status) => {
                // A controller that has founded a second log may dial none of the first log's.
                let is_other_log = |own: &&ControllerStatus| {
                    status.history.is_other_log(own.history.metadata_log_id)
                };
                let answer = self.status.as_ref().filter(is_other_log).cloned();
                link.status = Some(status);
                if let (LinkId::Dialled(_), Some(own)) = (id, answer) {
                    self.send(Peer::Link(id), Message::Status(own));
                }
            }
            message => return Ok(Some(Event::Message(peer, Box::new(message)))),
        }
        Ok(None)
    }

    fn on_hello(&mut self, id: LinkId, bytes: &[u8], now: Millis) -> Result<Option<Event>, String> {
        let peer = Hello::decode(bytes).ok_or("the peer is not a Penstock node")?;
        if peer.process == self.hello.process {
            if let LinkId::Dialled(_) = id {
                let own = self.targets.extract_if(.., |it| it.link.connection() == Some(id));
                self.own_endpoints.extend(own.map(|target| target.endpoint));
                self.close(id, now);
            }
            return Ok(None);
        }
        let incompatibility = self.hello.incompatibility_with(&peer);
        // A controller of too old a release is no reason for this node to stop.
        let is_rejection =
            peer.cluster != self.hello.cluster || peer.level > self.hello.newest_level;
        if let Some(target) = self.targets.iter_mut().find(|it| it.link.connection() == Some(id)) {
            target.refused = false;
            target.incompatibility = incompatibility.clone().filter(|_| is_rejection);
            if incompatibility.is_none() {
                target.node = Some(peer.process.node);
                target.link.succeeded();
                target.newest_level = peer.newest_level;
            }
        }
        incompatibility.map_or(Ok(()), Err)?;
        self.open.entry(id).and_modify(|link| link.peer = Some(peer.clone()));
        if let (LinkId::Accepted(_), Some(status)) = (id, self.status.clone()) {
            self.send(Peer::Link(id), Message::Status(status));
            // The peer may be a controller that has just started, so dial it at once.
            let may_be_peer = |it: &&mut Target| it.node.is_none_or(|it| it == peer.process.node);
            self.targets.iter_mut().filter(may_be_peer).for_each(|it| it.link.redial_at(now));
        }
        Ok(Some(Event::HelloReceived))
    }

    /// Sends a message, or drops it if the link is closed.
    pub fn send(&mut self, to: Peer, message: Message) {
        match to {
            Peer::Local => self.loopback.push_back(message),
            Peer::Link(link) if self.is_open(link) => {
                self.send_bytes(link, &metadata::encode(self.hello.level, &message));
            }
            Peer::Link(_) => {}
        }
    }

    pub fn tell_controller(&mut self, to: Peer, message: ToController) {
        self.send(to, Message::ToController(message));
    }

    pub fn tell_node(&mut self, to: Peer, message: ToNode) {
        self.send(to, Message::ToNode(message));
    }

    fn send_bytes(&mut self, link: LinkId, message: &[u8]) {
        self.io.extend(wire::frames(message).map(|bytes| Io::Send { link, bytes }));
    }

    pub fn is_open(&self, link: LinkId) -> bool {
        self.open.contains_key(&link)
    }

    fn identified(&self) -> impl DoubleEndedIterator<Item = (LinkId, Process)> {
        self.open.iter().filter_map(|(id, link)| Some((*id, link.peer.as_ref()?.process)))
    }

    pub fn limit_level(&mut self, level: FeatureLevel) {
        self.hello.newest_level = level;
    }

    /// This node's `Hello`, and that of the peer on each link.
    pub fn hellos(&self) -> impl Iterator<Item = &Hello> {
        self.open.values().filter_map(|link| link.peer.as_ref()).chain([&self.hello])
    }

    pub fn hello_of(&self, peer: Peer) -> Option<&Hello> {
        match peer {
            Peer::Local => Some(&self.hello),
            Peer::Link(link) => self.open.get(&link)?.peer.as_ref(),
        }
    }

    /// The highest feature level that a controller read when it last answered.
    pub fn last_level_of(&self, controller: NodeId) -> Option<FeatureLevel> {
        let target = self.targets.iter().find(|target| target.node == Some(controller));
        let own = (controller == self.hello.process.node).then_some(self.hello.newest_level);
        own.or(target.map(|target| target.newest_level))
    }

    /// Sets the cluster's feature level, and disconnects the peers that do not read it. Each peer
    /// learns why from the `Hello` on its next link.
    pub fn set_level(&mut self, level: FeatureLevel, now: Millis) {
        if level <= self.hello.level {
            return;
        }
        self.hello.level = level;
        let is_behind = |link: &Link| link.peer.as_ref().is_some_and(|it| it.newest_level < level);
        let behind = self.open.iter().filter(|(_, link)| is_behind(link)).map(|(id, _)| *id);
        behind.collect::<Vec<_>>().into_iter().for_each(|link| self.close(link, now));
    }

    fn callers(&self) -> impl DoubleEndedIterator<Item = (LinkId, Process)> {
        self.identified().filter(|(id, _)| matches!(id, LinkId::Accepted(_)))
    }

    /// A link to a controller, preferring the one that this node dialled.
    pub fn to_controller(&self, node: NodeId) -> Option<Peer> {
        self.identified().find(|(_, peer)| peer.node == node).map(|(id, _)| Peer::Link(id))
    }

    /// The newest link that `process` has dialled to this node.
    pub fn to_process(&self, process: Process) -> Option<Peer> {
        let link = self.callers().rfind(|(_, peer)| *peer == process).map(|(id, _)| Peer::Link(id));
        if process == self.hello.process { Some(Peer::Local) } else { link }
    }

    /// The status that each dialled controller has reported.
    pub fn statuses(&self) -> impl Iterator<Item = (LinkId, NodeId, &ControllerStatus)> {
        let dialled = self.open.iter().take_while(|(id, _)| matches!(id, LinkId::Dialled(_)));
        dialled.filter_map(|(id, link)| {
            Some((*id, link.peer.as_ref()?.process.node, link.status.as_ref()?))
        })
    }

    /// The status of each controller that has dialled this one, and found another log than its own.
    pub fn statuses_of_callers(&self) -> impl Iterator<Item = (NodeId, &ControllerStatus)> {
        self.callers().filter_map(|(id, peer)| Some((peer.node, self.open[&id].status.as_ref()?)))
    }

    pub fn announce(&mut self, status: ControllerStatus) {
        if self.status.as_ref() != Some(&status) {
            for (link, _) in self.callers().collect::<Vec<_>>() {
                self.send(Peer::Link(link), Message::Status(status.clone()));
            }
            self.status = Some(status);
        }
    }

    /// How many controllers there seem to be, counting this node if it is one.
    fn controllers(&self) -> usize {
        self.targets.len() + usize::from(self.status.is_some())
    }

    /// The reason why a majority of the controllers rejects this node, if one does.
    pub fn rejection(&self) -> Option<&String> {
        let mut reasons = self.targets.iter().filter_map(|target| target.incompatibility.as_ref());
        reasons.nth(self.controllers() / 2)
    }

    pub fn tick(&mut self, now: Millis) {
        if !self.open.is_empty() && now >= self.keep_alive_at {
            self.keep_alive_at = now + KEEP_ALIVE_MS;
            let links = self.open.iter().map(|(id, it)| (*id, it.heard_at, it.peer.is_some()));
            for (link, heard_at, identified) in links.collect::<Vec<_>>() {
                let dialled = matches!(link, LinkId::Dialled(_));
                let silence_ms = if dialled { DIALLED_SILENCE_MS } else { ACCEPTED_SILENCE_MS };
                if now >= heard_at + silence_ms {
                    self.close(link, now);
                } else if identified {
                    self.send(Peer::Link(link), Message::KeepAlive);
                }
            }
        }
        for at in 0..self.targets.len() {
            let target = &self.targets[at];
            if target.link.is_dial_due(now) {
                let link = self.dial(target.endpoint.clone(), None, now);
                self.targets[at].link.dialled(link);
            }
        }
    }

    pub fn deadline(&self) -> Option<Millis> {
        let dials = self.targets.iter().filter_map(|target| target.link.next_dial_ms());
        let keep_alive = (!self.open.is_empty()).then_some(self.keep_alive_at);
        dials.chain(keep_alive).min()
    }
}
