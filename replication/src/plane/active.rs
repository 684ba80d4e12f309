//! The active controller's dealings with other nodes. An answer leaves only once an entry proposed
//! after it was decided has committed, so a deposed controller answers nothing.

use std::collections::{BTreeMap, VecDeque};

use penstock_core::access::Change;
use penstock_core::metadata::{Broker, Member};
use penstock_core::{Millis, NodeId, Uuid};

use super::links::{Links, Peer};
use super::wire::{ToController, ToNode};
use crate::controller::{Controller, Holder, Policy, Process, Registration};
use crate::quorum::Quorum;
use crate::{LinkId, Outcome, QuorumReplica, Request, Response};

/// A dying process may close its connections before its listener, so one probe is not enough.
const PROBE_INTERVAL_MS: Millis = 100;
/// The index of an answer whose entry is yet to be proposed.
const UNPROPOSED: u64 = u64::MAX;

pub(super) struct Active {
    pub term: u64,
    controller: Controller,
    /// In order of index.
    answers: VecDeque<Answer>,
    observers: BTreeMap<LinkId, Observer>,
    probe_at: Option<Millis>,
}

struct Answer {
    to: Peer,
    id: u64,
    index: u64,
    response: Outcome<Response>,
}

/// A node outside the quorum that follows the log.
struct Observer {
    node: NodeId,
    sent: u64,
    applied: u64,
    heard_at: Millis,
}

fn process_of(broker: &Broker) -> Process {
    Process { node: broker.id, incarnation: broker.incarnation }
}

impl Active {
    pub fn new(
        term: u64,
        (policy, seed): (Policy, &[Change]),
        quorum: &mut Quorum,
        rng: fastrand::Rng,
        now: Millis,
    ) -> Self {
        let predecessor = quorum.take_predecessor();
        let mut controller = Controller::new(policy, quorum.image(), predecessor, rng, now);
        if quorum.image().history == Uuid::ZERO {
            controller.sow(seed);
        }
        Self {
            term,
            controller,
            answers: VecDeque::new(),
            observers: BTreeMap::new(),
            probe_at: None,
        }
    }

    /// `listed` is whether this node's settings name the sender as a voter.
    pub fn receive(
        &mut self,
        (quorum, links): (&mut Quorum, &mut Links),
        (peer, from, listed): (Peer, Process, bool),
        message: ToController,
        now: Millis,
    ) {
        let mut verdict = Ok(());
        match message {
            ToController::Join(member) => verdict = join(quorum, from.node, listed, member, now),
            ToController::Register(offer) if process_of(&offer.broker) == from => {
                verdict = self.register(links, peer, offer, now);
            }
            ToController::Register(_) => {}
            ToController::Heartbeat { pulse, sent_at, applied } => {
                if self.controller.heartbeat(from, pulse, now) {
                    links.tell_node(peer, ToNode::Acknowledged { sent_at });
                }
                if let Peer::Link(link) = peer {
                    self.observers
                        .entry(link)
                        .and_modify(|it| (it.applied, it.heard_at) = (applied, now));
                }
            }
            ToController::Follow { history, applied } => {
                verdict = self.follow(peer, from.node, history, applied, now);
            }
            ToController::Request { id, request: Request::DescribeQuorum } => {
                let response = Ok(self.describe(quorum, now));
                links.tell_node(peer, ToNode::Reply { id, index: 0, response });
            }
            ToController::Request { id, request } => {
                let response = self.controller.decide(from.node, request);
                self.answers.push_back(Answer { to: peer, id, index: UNPROPOSED, response });
            }
            ToController::LogEnds { index, ends } => {
                self.controller.log_ends(from, index, &ends, now)
            }
        }
        if let Err(reason) = verdict {
            tracing::warn!("turning node {} away: {reason}", from.node);
            links.tell_node(peer, ToNode::TurnedAway(reason));
        }
    }

    fn register(
        &mut self,
        links: &Links,
        peer: Peer,
        offer: Registration,
        now: Millis,
    ) -> Result<(), String> {
        let last = self.controller.image().brokers.get(&offer.broker.id);
        let holder = match last.and_then(|last| links.to_process(process_of(last))) {
            Some(_) if peer != Peer::Local => Holder::Linked,
            // The quorum has chosen this process to be this node.
            _ if peer == Peer::Local => Holder::Gone,
            _ => Holder::Unlinked,
        };
        self.controller.register(offer, holder, now)
    }

    fn follow(
        &mut self,
        peer: Peer,
        node: NodeId,
        history: Uuid,
        applied: u64,
        now: Millis,
    ) -> Result<(), String> {
        if history != Uuid::ZERO && history != self.controller.image().history {
            return Err(
                "the controllers have lost the metadata that this broker was following, and \
                        begun anew; restore their disks, or its topics are gone"
                    .into(),
            );
        }
        if let Peer::Link(link) = peer {
            self.observers.insert(link, Observer { node, sent: applied, applied, heard_at: now });
        }
        Ok(())
    }

    fn describe(&self, quorum: &Quorum, now: Millis) -> Response {
        let mut report = quorum.report(now);
        report.observers.extend(self.observers.values().map(|observer| QuorumReplica {
            node: observer.node,
            raft_id: None,
            endpoint: None,
            log_end: observer.applied.saturating_add(1),
            silent_ms: now - observer.heard_at,
        }));
        Response::Quorum(report)
    }

    pub fn broker_refused(&mut self, links: &Links, broker: Process) {
        if links.to_process(broker).is_none() {
            self.controller.port_refused(broker);
        }
    }

    /// Sends out what has committed, and proposes what was decided. Returns whether it proposed.
    pub fn tick(&mut self, quorum: &mut Quorum, links: &mut Links, now: Millis) -> bool {
        self.feed_observers(quorum, links);
        while self.answers.front().is_some_and(|answer| answer.index <= quorum.image().index) {
            let Some(Answer { to, id, index, response }) = self.answers.pop_front() else { break };
            links.tell_node(to, ToNode::Reply { id, index, response });
        }
        self.probe_unlinked(quorum.id().node(), links, now);
        let proposed = self.propose(quorum, now);
        for (node, partitions) in self.controller.tick(now) {
            let broker = self.controller.image().brokers.get(&node);
            if let Some(peer) = broker.and_then(|broker| links.to_process(process_of(broker))) {
                links.tell_node(
                    peer,
                    ToNode::QueryLogEnds { index: quorum.last_index(), partitions },
                );
            }
        }
        self.propose(quorum, now) || proposed
    }

    fn propose(&mut self, quorum: &mut Quorum, now: Millis) -> bool {
        let answered = self.answers.back().is_some_and(|answer| answer.index == UNPROPOSED);
        if !answered && !self.controller.has_records() {
            return false;
        }
        let index = quorum.last_index() + 1;
        quorum.propose(&self.controller.take_records(index, now));
        let waiting = self.answers.iter_mut().rev().take_while(|answer| answer.index == UNPROPOSED);
        waiting.for_each(|answer| answer.index = index);
        true
    }

    fn feed_observers(&mut self, quorum: &Quorum, links: &mut Links) {
        self.observers.retain(|link, _| links.is_open(*link));
        let image = quorum.image();
        for (link, observer) in self.observers.iter_mut().filter(|it| it.1.sent < image.index) {
            let message = match quorum.applied_after(observer.sent) {
                Some(entries) => ToNode::Committed(entries.to_vec()),
                None => ToNode::Snapshot(image.clone()),
            };
            links.tell_node(Peer::Link(*link), message);
            observer.sent = image.index;
        }
    }

    /// A live broker keeps a link to every controller, so one without is probed until it is fenced.
    fn probe_unlinked(&mut self, own: NodeId, links: &mut Links, now: Millis) {
        if self.probe_at.is_some_and(|at| now < at) {
            return;
        }
        self.probe_at = None;
        for broker in self.controller.image().brokers.values().filter(|broker| !broker.fenced) {
            if broker.id != own
                && links.to_process(process_of(broker)).is_none()
                && let Some(endpoint) = broker.inter_broker_endpoint()
            {
                links.probe(process_of(broker), endpoint, now);
                self.probe_at = Some(now + PROBE_INTERVAL_MS);
            }
        }
    }

    pub fn deadline(&self) -> Option<Millis> {
        self.controller.deadline().into_iter().chain(self.probe_at).min()
    }
}

fn join(
    quorum: &mut Quorum,
    node: NodeId,
    listed: bool,
    member: Member,
    now: Millis,
) -> Result<(), String> {
    let seated = quorum.image().quorum.iter().any(|it| it.raft_id.node() == node);
    if member.raft_id.node() != node || member.raft_id.0 == 0 || !(listed || seated) {
        return Err(format!("node {node} has the controller role, but is not one of the voters"));
    }
    quorum.admit(member, now)
}
