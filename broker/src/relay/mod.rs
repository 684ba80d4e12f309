//! Errands for a partition's leader, on whichever node that is: a transaction's markers, and the
//! check with its coordinator. A repair's errands go to the replica that they name. Each shard keeps
//! one connection to each node that it has errands for, and answers come in any order. An errand
//! that fails is its sender's to repeat.

mod frames;
mod repair;
mod serve;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use penstock_coordinator::transactions::ProducerIdAndEpoch;
use penstock_core::batch::Marker;
use penstock_core::{ErrorCode, Millis, NodeId, PartitionId, ProducerId};
use penstock_protocol::ConnectionId;
use serde::{Deserialize, Serialize};

pub(crate) use frames::{API_KEY, is_errand};
pub(crate) use repair::{Holding, RepairRequest, RepairResponse};

use crate::Slot;
use crate::message::{Answer, Content, Ticket};
use crate::outbox::Network;
use crate::shard::Env;

/// An errand fails if it has no answer by then.
const PATIENCE_MS: Millis = 5000;
/// Set in the caller of a ticket that the relay has given out, and in no socket's id. The other
/// bits are the connection that the errand came by, or zero for this shard's own.
const CALLER: u64 = 1 << 61;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Errand {
    /// Whether the partition is in this id's open transaction. Gives that transaction's serial.
    Verify(String, ProducerIdAndEpoch, PartitionId),
    /// Answered once the marker has committed.
    Mark(Marker),
    Repair(NodeId, RepairRequest),
}

#[derive(Clone, Debug, PartialEq)]
enum Returned {
    Serial(u64),
    Repair(Box<RepairResponse>),
}

type Outcome = Result<Returned, ErrorCode>;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Sender {
    Client(Ticket),
    Seat(Ticket),
    Replica(Slot, ProducerId),
    Repair(Slot),
}

/// An errand with its number, which is never the same twice on one shard.
pub(crate) struct Order {
    pub number: u64,
    pub sender: Sender,
    pub partition: PartitionId,
    pub errand: Errand,
}

#[derive(Default)]
pub(crate) struct Relay {
    /// By number, and so by deadline.
    out: BTreeMap<u64, Out>,
    links: BTreeMap<NodeId, Link>,
    /// How many errands of other nodes are being run.
    serving: usize,
}

struct Out {
    sender: Sender,
    partition: PartitionId,
    /// The node that it was sent to.
    leader: NodeId,
    deadline_ms: Millis,
}

struct Link {
    connection: ConnectionId,
    /// `None` once it is connected.
    unsent: Option<Vec<Bytes>>,
    heard_ms: Millis,
    renewal_ms: Millis,
}

/// Whether an answer with this ticket is for [`Relay::answer`].
pub(crate) fn awaits(ticket: Ticket) -> bool {
    ticket.caller.connection.0 & CALLER != 0
}

impl Relay {
    /// Starts new errands and fails overdue ones, and tells whether there were any.
    pub fn advance(&mut self, env: &mut Env) -> bool {
        let is_overdue = |relay: &Self, env: &Env| {
            relay.next_deadline().is_some_and(|due| due <= env.now.steady_ms)
        };
        if env.errands.is_empty() && !is_overdue(self, env) {
            return false;
        }
        std::mem::take(&mut env.errands).into_iter().for_each(|order| self.start(order, env));
        while is_overdue(self, env) {
            let (&number, &Out { leader, .. }) =
                self.out.first_key_value().expect("one is overdue");
            self.finish(number, Err(ErrorCode::RequestTimedOut), env);
            if self
                .links
                .get(&leader)
                .is_some_and(|link| link.heard_ms + PATIENCE_MS <= env.now.steady_ms)
            {
                self.hang_up(leader, env);
            }
        }
        true
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        self.out.first_key_value().map(|(_, first)| first.deadline_ms)
    }

    fn start(&mut self, Order { number, sender, partition, errand }: Order, env: &mut Env) {
        let node = match errand {
            Errand::Repair(node, _) => Some(node).filter(|node| env.view.image.is_active(*node)),
            _ => leader_of(partition, env),
        };
        let Some(leader) = node else {
            let refusal = returned(sender, number, Err(ErrorCode::LeaderNotAvailable));
            return env.out.local.push_back(refusal);
        };
        if self.links.get(&leader).is_some_and(|link| link.renewal_ms <= env.now.steady_ms)
            && self.out.values().all(|out| out.leader != leader)
        {
            self.hang_up(leader, env);
        }
        self.out.insert(
            number,
            Out { sender, partition, leader, deadline_ms: env.now.steady_ms + PATIENCE_MS },
        );
        if leader == env.me() {
            return serve::run(ConnectionId(0), number, partition, errand, env);
        }
        let frame = frames::request(number, partition, &errand);
        match self.link(leader, env) {
            Some(Link { unsent: Some(unsent), .. }) => unsent.push(frame),
            Some(link) => env.out.send(link.connection, frame),
            None => self.finish(number, Err(ErrorCode::BrokerNotAvailable), env),
        }
    }

    fn link(&mut self, node: NodeId, env: &mut Env) -> Option<&mut Link> {
        if let Entry::Vacant(place) = self.links.entry(node) {
            let endpoint = env.view.image.brokers.get(&node)?.inter_broker_endpoint()?.clone();
            let (connection, heard_ms) = (env.new_connection(), env.now.steady_ms);
            env.out.network.push(Network::Connect(connection, endpoint));
            place.insert(Link {
                connection,
                unsent: Some(Vec::new()),
                heard_ms,
                renewal_ms: env.renewal_ms(),
            });
        }
        self.links.get_mut(&node)
    }

    fn finish(&mut self, number: u64, outcome: Outcome, env: &mut Env) {
        let relayed = |out: Out| returned(out.sender, number, outcome);
        env.out.local.extend(self.out.remove(&number).map(relayed));
    }

    fn fail_where(&mut self, fails: impl Fn(&Out, &Env) -> bool, code: ErrorCode, env: &mut Env) {
        let failed = self.out.iter().filter(|(_, out)| fails(out, env)).map(|(number, _)| *number);
        failed
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|number| self.finish(number, Err(code), env));
    }

    fn hang_up(&mut self, node: NodeId, env: &mut Env) {
        env.out
            .network
            .extend(self.links.remove(&node).map(|link| Network::Close(link.connection)));
        self.fail_where(|out, _| out.leader == node, ErrorCode::BrokerNotAvailable, env);
    }

    /// Does not wait for a leader that has been replaced, or a broker that has been fenced.
    pub fn follow_view(&mut self, env: &mut Env) {
        let has_moved = |out: &Out, env: &Env| {
            !matches!(out.sender, Sender::Repair(_))
                && leader_of(out.partition, env) != Some(out.leader)
        };
        self.fail_where(has_moved, ErrorCode::NotLeaderOrFollower, env);
        let is_gone =
            |node: &NodeId| env.view.image.brokers.get(node).is_none_or(|broker| broker.fenced);
        let gone: BTreeSet<_> = self.links.keys().copied().filter(is_gone).collect();
        gone.into_iter().for_each(|node| self.hang_up(node, env));
    }

    fn on(&mut self, connection: ConnectionId) -> Option<(NodeId, &mut Link)> {
        let found = self.links.iter_mut().find(|(_, link)| link.connection == connection);
        found.map(|(node, link)| (*node, link))
    }

    pub fn connected(&mut self, connection: ConnectionId, env: &mut Env) {
        let unsent = self.on(connection).and_then(|(_, link)| link.unsent.take());
        unsent.into_iter().flatten().for_each(|frame| env.out.send(connection, frame));
    }

    pub fn closed(&mut self, connection: ConnectionId, env: &mut Env) {
        if let Some((node, _)) = self.on(connection) {
            self.hang_up(node, env);
        }
    }

    /// Gives the frame back if the connection is not the relay's.
    pub fn frame(
        &mut self,
        connection: ConnectionId,
        frame: Bytes,
        env: &mut Env,
    ) -> Result<(), Bytes> {
        let Some((node, link)) = self.on(connection) else { return Err(frame) };
        link.heard_ms = env.now.steady_ms;
        match frames::read_reply(&frame) {
            Some((number, outcome)) => self.finish(number, outcome, env),
            None => self.hang_up(node, env),
        }
        Ok(())
    }

    /// From the shard that has run an errand, for this one or for another node.
    pub fn answer(&mut self, ticket: Ticket, answer: Answer, env: &mut Env) {
        let (number, outcome) = (ticket.request, serve::outcome(answer));
        match ticket.caller.connection.0 & !CALLER {
            0 => self.finish(number, outcome, env),
            connection => {
                self.serving -= 1;
                env.out.send(ConnectionId(connection), frames::reply(number, outcome));
            }
        }
    }
}

/// The message that brings an errand's outcome to its sender.
fn returned(sender: Sender, number: u64, outcome: Outcome) -> Content {
    let (serial, repair) = match outcome {
        Ok(Returned::Serial(serial)) => (Ok(serial), Err(ErrorCode::InvalidRequest)),
        Ok(Returned::Repair(response)) => (Err(ErrorCode::InvalidRequest), Ok(response)),
        Err(code) => (Err(code), Err(code)),
    };
    match sender {
        Sender::Repair(slot) => Content::RepairAnswered(slot, number, repair),
        _ => Content::Relayed(sender, number, serial),
    }
}

fn leader_of(partition: PartitionId, env: &Env) -> Option<NodeId> {
    env.view.image.partition(partition)?.1.leader
}
