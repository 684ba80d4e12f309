//! The active controller's exchanges with other nodes. A response is sent only after an entry
//! proposed after the decision has committed, so a deposed controller sends no responses.

use std::collections::{BTreeMap, VecDeque};

use penstock_config::default_replication_factor;
use penstock_core::access::Change;
use penstock_core::metadata::{self, Broker, FeatureLevel, Member};
use penstock_core::{ErrorCode, Millis, NodeId, Uuid};

use super::levels;
use super::links::{Links, Peer};
use super::voter_change::PendingVoterChange;
use super::wire::{ToController, ToNode};
use crate::controller::{Controller, Process, RegisteredProcess, Registration};
use crate::quorum::Quorum;
use crate::{LinkId, Outcome, QuorumReplica, Request, Response};

/// A dying process may close its connections before its listener, so one probe is not enough.
const PROBE_INTERVAL_MS: Millis = 100;
/// How long topic creation waits for brokers that are connected and about to register.
const REGISTRATION_WAIT_MS: Millis = 1500;
/// The index of a response whose entry has not been proposed yet.
const UNPROPOSED: u64 = u64::MAX;

pub(super) struct Active {
    pub term: u64,
    controller: Controller,
    /// The responses that wait for their entries to commit, in order of index.
    answers: VecDeque<PendingResponse>,
    observers: BTreeMap<LinkId, Observer>,
    probe_at: Option<Millis>,
    /// Requests that wait for brokers to register, the oldest first.
    deferred: VecDeque<Deferred>,
    voter_change: Option<PendingVoterChange>,
    /// The last index when this term began. Only a broker connected in this term saw a higher one.
    first_index: u64,
    /// Each broker's latest registered incarnation that has been connected in this term.
    linked_incarnations: BTreeMap<NodeId, Uuid>,
}

/// What a new cluster starts with, if this node is its first active controller.
pub(super) struct BootstrapOptions {
    pub credentials: Vec<Change>,
    pub max_level: FeatureLevel,
}

struct Deferred {
    until: Millis,
    from: (Peer, NodeId),
    id: u64,
    request: Request,
}

struct PendingResponse {
    to: Peer,
    index: u64,
    content: ResponseKind,
}

enum ResponseKind {
    Reply(u64, Outcome<Response>),
    Rejected(String),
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
        bootstrap: &BootstrapOptions,
        (quorum, links): (&mut Quorum, &Links),
        rng: fastrand::Rng,
        now: Millis,
    ) -> Self {
        let predecessor = quorum.take_predecessor();
        let own = links.hello_of(Peer::Local).expect("a node has its own Hello");
        let settings = own.file_settings.clone();
        let mut controller = Controller::new(settings, quorum.image(), predecessor, rng, now);
        if quorum.image().metadata_log_id == Uuid::ZERO {
            let level = levels::of_initial_voters(quorum.image(), links).min(bootstrap.max_level);
            controller.raise_level(level, |_| None, now);
            controller.bootstrap(&bootstrap.credentials);
        }
        Self {
            term,
            controller,
            answers: VecDeque::new(),
            observers: BTreeMap::new(),
            probe_at: None,
            deferred: VecDeque::new(),
            voter_change: None,
            first_index: quorum.last_index(),
            linked_incarnations: BTreeMap::new(),
        }
    }

    pub fn receive(
        &mut self,
        (quorum, links): (&mut Quorum, &mut Links),
        (peer, from): (Peer, Process),
        message: ToController,
        now: Millis,
    ) {
        let (sender, mut result) = ((peer, from.node), Ok(()));
        match message {
            ToController::Join(member) => result = join(quorum, from.node, member, now),
            ToController::Register(registration) if process_of(&registration.broker) == from => {
                result = self.register(links, peer, registration, now);
            }
            ToController::Register(_) => {}
            ToController::Heartbeat { heartbeat, sent_at, applied } => {
                if self.controller.heartbeat(from, heartbeat, now) {
                    links.tell_node(peer, ToNode::Acknowledged { sent_at });
                }
                if let Peer::Link(link) = peer {
                    self.observers
                        .entry(link)
                        .and_modify(|it| (it.applied, it.heard_at) = (applied, now));
                }
            }
            ToController::Follow { metadata_log_id, applied } => {
                result = self.follow(sender, (metadata_log_id, applied), quorum, now);
            }
            ToController::Request { id, request: Request::DescribeQuorum } => {
                let response = Ok(self.describe(quorum, now));
                links.tell_node(peer, ToNode::Reply { id, index: 0, response });
            }
            ToController::Request { id, request: Request::RaiseLevel { level, validate_only } } => {
                let checked = levels::check_raise(self.controller.image(), links, level);
                if checked.is_ok() && !validate_only {
                    let hello_of =
                        |broker: &Broker| links.hello_of(links.to_process(process_of(broker))?);
                    let settings_of = |it: &Broker| Some(hello_of(it)?.file_settings.clone());
                    self.controller.raise_level(level, settings_of, now);
                }
                self.answer(peer, ResponseKind::Reply(id, checked.map(|()| Response::Done)));
            }
            ToController::Request { id, request: Request::ChangeVoters(change) } => {
                if self.voter_change.is_some() {
                    let why = "Another change to the voters is under way.";
                    let response = Err(ErrorCode::RequestTimedOut.because(why));
                    return links.tell_node(peer, ToNode::Reply { id, index: 0, response });
                }
                self.voter_change = Some(PendingVoterChange::new((peer, id), change, quorum, now));
            }
            ToController::Request { id, request }
                if uses_default_replication_factor(&request) && self.expects_brokers(links) =>
            {
                let until = now + REGISTRATION_WAIT_MS;
                self.deferred.push_back(Deferred { until, from: sender, id, request });
            }
            ToController::Request { id, request } => self.decide(sender, id, request, now),
            ToController::LogEnds { index, ends } => {
                self.controller.log_ends(from, index, &ends, now)
            }
        }
        if let Err(reason) = result {
            tracing::warn!("rejecting node {}: {reason}", from.node);
            links.tell_node(peer, ToNode::Rejected(reason));
        }
    }

    fn decide(&mut self, (peer, node): (Peer, NodeId), id: u64, request: Request, now: Millis) {
        let response = self.controller.decide(node, request, now);
        self.answer(peer, ResponseKind::Reply(id, response));
    }

    fn answer(&mut self, to: Peer, content: ResponseKind) {
        self.answers.push_back(PendingResponse { to, index: UNPROPOSED, content });
    }

    /// Whether a broker that is about to register would raise the default replication factor. The
    /// nodes of a new cluster register moments apart, and a client may reach the first at once.
    fn expects_brokers(&self, links: &Links) -> bool {
        let registered = &self.controller.image().brokers;
        default_replication_factor(registered.len() + 1) > registered.len()
            && links.hellos().any(|it| it.is_broker && !registered.contains_key(&it.process.node))
    }

    fn register(
        &mut self,
        links: &Links,
        peer: Peer,
        mut registration: Registration,
        now: Millis,
    ) -> Result<(), String> {
        let level = self.controller.image().level;
        if registration.broker.newest_level < level {
            return Err(format!("the cluster is at feature level {level}; run a newer release"));
        }
        if let Some(hello) = links.hello_of(peer).filter(|_| level >= FeatureLevel::V2) {
            registration.broker.file_settings = hello.file_settings.clone();
        }
        let node = registration.broker.id;
        let stopped_at = links.hello_of(peer).map_or(0, |it| it.stopped_at);
        let last = self.controller.image().brokers.get(&node).map(|last| process_of(last));
        let was_linked =
            self.linked_incarnations.get(&node).copied() == last.map(|it| it.incarnation);
        let seems_restored = stopped_at > self.first_index && !was_linked;
        if seems_restored && registration.clean_epoch.take().is_some() {
            tracing::warn!(
                "broker {node} stopped at metadata entry {stopped_at}, which this log did not give \
                 it, as if the log was restored from an older copy; its shutdown counts as unclean"
            );
            self.controller.skip_producer_ids();
        }
        let registered = match last.and_then(|last| links.to_process(last)) {
            Some(_) if peer != Peer::Local => RegisteredProcess::Linked,
            // The quorum has already accepted this process as the node.
            _ if peer == Peer::Local => RegisteredProcess::Gone,
            _ => RegisteredProcess::Unlinked,
        };
        self.controller.register(registration, registered, now)
    }

    fn follow(
        &mut self,
        (peer, node): (Peer, NodeId),
        (metadata_log_id, applied): (Uuid, u64),
        quorum: &Quorum,
        now: Millis,
    ) -> Result<(), String> {
        let own_id = self.controller.image().metadata_log_id;
        if metadata_log_id != Uuid::ZERO && metadata_log_id != own_id {
            let reason = "the controllers have lost the metadata that this broker was following, \
                          and started a new log; restore their disks, or its topics are gone";
            return Err(reason.into());
        }
        if applied > quorum.last_index() {
            // A deposed controller may be this far behind too, but its rejection never commits.
            let reason = format!(
                "this broker has applied the metadata log up to entry {applied}, and the \
                 controllers' log ends at {}, as if restored from an older copy. Restore their \
                 latest, or start this broker again to go by the older one",
                quorum.last_index()
            );
            self.controller.skip_producer_ids();
            self.answer(peer, ResponseKind::Rejected(reason));
        } else if let Peer::Link(link) = peer {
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

    /// Sends what has committed, and proposes what was decided. Returns true if that has
    /// left more work to do.
    pub fn tick(&mut self, quorum: &mut Quorum, links: &mut Links, now: Millis) -> bool {
        self.note_linked_incarnations(links);
        self.feed_observers(quorum, links);
        while let Some(answer) = self.answers.pop_front_if(|it| it.index <= quorum.image().index) {
            let PendingResponse { to, index, content } = answer;
            let message = match content {
                ResponseKind::Reply(id, response) => ToNode::Reply { id, index, response },
                ResponseKind::Rejected(reason) => ToNode::Rejected(reason),
            };
            links.tell_node(to, message);
        }
        while let Some(first) = self.deferred.front()
            && (now >= first.until || !self.expects_brokers(links))
        {
            let Some(Deferred { from, id, request, .. }) = self.deferred.pop_front() else { break };
            self.decide(from, id, request, now);
        }
        self.probe_unlinked(quorum.id().node(), links, now);
        let proposed = self.propose(quorum, now);
        for (node, partitions) in self.controller.tick(now) {
            let broker = self.controller.image().brokers.get(&node);
            if let Some(peer) = broker.and_then(|broker| links.to_process(process_of(broker))) {
                let index = quorum.last_index();
                links.tell_node(peer, ToNode::QueryLogEnds { index, partitions });
            }
        }
        let proposed = self.propose(quorum, now) || proposed;
        // A voter change comes last, since it may end this node's leadership.
        self.advance_voter_change(quorum, links, now) || proposed
    }

    fn advance_voter_change(
        &mut self,
        quorum: &mut Quorum,
        links: &mut Links,
        now: Millis,
    ) -> bool {
        let Some(pending) = &self.voter_change else { return false };
        let ((peer, id), outcome) = (pending.from, pending.advance(quorum, links, now));
        let Some(outcome) = outcome else { return quorum.leading_term().is_none() };
        self.voter_change = None;
        self.answer(peer, ResponseKind::Reply(id, outcome.map(|()| Response::Done)));
        true
    }

    fn propose(&mut self, quorum: &mut Quorum, now: Millis) -> bool {
        let answered = self.answers.back().is_some_and(|answer| answer.index == UNPROPOSED);
        if !answered && !self.controller.has_records() {
            return false;
        }
        let index = quorum.last_index() + 1;
        quorum.propose(self.controller.image().level, self.controller.take_records(index, now));
        let waiting = self.answers.iter_mut().rev().take_while(|answer| answer.index == UNPROPOSED);
        waiting.for_each(|answer| answer.index = index);
        true
    }

    fn note_linked_incarnations(&mut self, links: &Links) {
        let brokers = &self.controller.image().brokers;
        for Process { node, incarnation } in links.hellos().map(|hello| hello.process) {
            if brokers.get(&node).is_some_and(|broker| broker.incarnation == incarnation) {
                self.linked_incarnations.insert(node, incarnation);
            }
        }
    }

    fn feed_observers(&mut self, quorum: &Quorum, links: &mut Links) {
        self.observers.retain(|link, _| links.is_open(*link));
        let image = quorum.image();
        for (link, observer) in self.observers.iter_mut().filter(|it| it.1.sent < image.index) {
            let message = match quorum.applied_after(observer.sent) {
                Some(entries) => ToNode::Committed(entries.to_vec()),
                None if image.level == FeatureLevel::V1 => ToNode::Snapshot(image.clone()),
                None => ToNode::EncodedSnapshot(metadata::encode(image.level, image).into()),
            };
            links.tell_node(Peer::Link(*link), message);
            observer.sent = image.index;
        }
    }

    /// Probes each unfenced broker without a link, since a live broker links to every controller.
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
        let deferred = self.deferred.front().map(|deferred| deferred.until);
        let refusal = self.voter_change.as_ref().map(|pending| pending.refuse_at);
        [self.controller.deadline(), self.probe_at, deferred, refusal].into_iter().flatten().min()
    }
}

/// Whether a request creates a topic with the default replication factor.
fn uses_default_replication_factor(request: &Request) -> bool {
    let Request::CreateTopics { topics, .. } = request else { return false };
    topics.iter().any(|topic| topic.replication_factor == -1 && topic.assignments.is_empty())
}

fn join(quorum: &mut Quorum, node: NodeId, member: Member, now: Millis) -> Result<(), String> {
    if member.raft_id.node() != node || member.raft_id.0 == 0 {
        return Err(format!("node {node} asks to join as {}", member.raft_id));
    }
    // A new cluster has no feature level until its first entry commits, and the node asks again.
    if quorum.image().metadata_log_id == Uuid::ZERO {
        return Ok(());
    }
    // A controller of release 0.1.0 would promote any learner.
    let is_member = quorum.image().quorum.iter().any(|it| it.raft_id.node() == node);
    if quorum.image().level == FeatureLevel::V1 && !is_member && !quorum.lists(node) {
        return Err(format!(
            "node {node} has the controller role, but is not one of the voters. Run `penstock \
             cluster upgrade` first, after which `penstock cluster voter add` adds a voter"
        ));
    }
    quorum.admit(member, now)
}
