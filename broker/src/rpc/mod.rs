//! RPCs between brokers. A transaction's markers, verifications and added partitions, and a share
//! group's state, go to a partition's leader. Repair requests go to the replica that they name.
//!
//! Each shard keeps one connection to each node that it has RPCs for, and responses come in any
//! order. The channel retries nothing: a failed RPC is its sender's to repeat.

mod frames;
mod serve;

use std::collections::BTreeMap;

use bytes::Bytes;
use penstock_core::{ErrorCode, Millis, NodeId, PartitionId, PeerLink};
use penstock_protocol::ConnectionId;
use penstock_replication::renewal_ms;

use crate::context::{Context, OutgoingRpc};
use crate::message::{Recipient, ReplyTo, Rpc, RpcOutcome, ShardResponse};
use crate::outbox::Outbound;
pub(crate) use frames::{API_KEY, is_request};
pub(crate) use serve::serve;

const TIMEOUT_MS: Millis = 5000;

#[derive(Default)]
pub(crate) struct RpcChannel {
    /// RPCs by number, which is also the order of their deadlines.
    in_flight: BTreeMap<u64, InFlight>,
    peers: BTreeMap<NodeId, Peer>,
}

struct InFlight {
    reply_to: ReplyTo,
    partition: PartitionId,
    node: NodeId,
    deadline_ms: Millis,
}

#[derive(Default)]
struct Peer {
    link: PeerLink<ConnectionId>,
    /// The frames that wait for the connection to be established.
    unsent: Vec<Bytes>,
    heard_ms: Millis,
}

impl RpcChannel {
    /// Sends new RPCs and fails overdue ones. Returns true if there were any of either.
    pub fn advance(&mut self, ctx: &mut Context) -> bool {
        let now_ms = ctx.now.steady_ms;
        if ctx.rpcs.is_empty() && self.next_deadline().is_none_or(|due| due > now_ms) {
            return false;
        }
        std::mem::take(&mut ctx.rpcs).into_iter().for_each(|rpc| self.start(rpc, ctx));
        while let Some((&number, &InFlight { node, .. })) =
            self.in_flight.first_key_value().filter(|(_, first)| first.deadline_ms <= now_ms)
        {
            self.finish(number, Err(ErrorCode::RequestTimedOut), ctx);
            if self.peers.get(&node).is_some_and(|peer| peer.heard_ms + TIMEOUT_MS <= now_ms) {
                self.disconnect(node, ctx);
            }
        }
        true
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        self.in_flight.first_key_value().map(|(_, first)| first.deadline_ms)
    }

    fn start(&mut self, outgoing: OutgoingRpc, ctx: &mut Context) {
        let (OutgoingRpc { number, reply_to, partition, rpc }, now_ms) =
            (outgoing, ctx.now.steady_ms);
        let node = match rpc {
            Rpc::Repair(node, _) => Some(node).filter(|node| ctx.view.image.is_active(*node)),
            _ => leader_of(partition, ctx),
        };
        let Some(node) = node else {
            let response = ShardResponse::Rpc(number, Err(ErrorCode::LeaderNotAvailable));
            return ctx.out.respond(reply_to, response);
        };
        if self.peers.get(&node).is_some_and(|peer| peer.link.is_renewal_due(now_ms))
            && self.in_flight.values().all(|other| other.node != node)
        {
            self.disconnect(node, ctx);
        }
        let deadline_ms = now_ms + TIMEOUT_MS;
        self.in_flight.insert(number, InFlight { reply_to, partition, node, deadline_ms });
        if node == ctx.me() {
            return serve::start(None, number, partition, rpc, ctx);
        }
        let peer = self.peers.entry(node).or_default();
        if peer.link.connection().is_none() {
            let broker = ctx.view.image.brokers.get(&node);
            let Some(endpoint) = broker.and_then(|broker| broker.inter_broker_endpoint()) else {
                return self.disconnect(node, ctx);
            };
            peer.link.dialled(ctx.out.connect(Outbound::Rpc(node), endpoint));
            peer.heard_ms = now_ms;
        }
        let frame = frames::request(number, partition, &rpc);
        match peer.link.established() {
            Some(connection) => ctx.out.send(connection, frame),
            None => peer.unsent.push(frame),
        }
    }

    fn finish(&mut self, number: u64, outcome: RpcOutcome, ctx: &mut Context) {
        if let Some(rpc) = self.in_flight.remove(&number) {
            ctx.out.respond(rpc.reply_to, ShardResponse::Rpc(number, outcome));
        }
    }

    fn fail_where(
        &mut self,
        fails: impl Fn(&InFlight, &Context) -> bool,
        code: ErrorCode,
        ctx: &mut Context,
    ) {
        for (number, rpc) in Vec::from_iter(self.in_flight.extract_if(.., |_, it| fails(it, ctx))) {
            ctx.out.respond(rpc.reply_to, ShardResponse::Rpc(number, Err(code)));
        }
    }

    /// Closes the connection to a node, and fails the RPCs that were sent to it.
    pub fn disconnect(&mut self, node: NodeId, ctx: &mut Context) {
        if let Some(connection) = self.peers.remove(&node).and_then(|mut peer| peer.link.close()) {
            ctx.out.close(connection);
        }
        self.fail_where(|rpc, _| rpc.node == node, ErrorCode::BrokerNotAvailable, ctx);
    }

    /// Fails at once the RPCs to a leader that has been replaced, or to a fenced broker.
    pub fn follow_view(&mut self, ctx: &mut Context) {
        let has_moved = |rpc: &InFlight, ctx: &Context| {
            !matches!(rpc.reply_to.address.recipient, Recipient::Repair(_))
                && leader_of(rpc.partition, ctx) != Some(rpc.node)
        };
        self.fail_where(has_moved, ErrorCode::NotLeaderOrFollower, ctx);
        let is_gone =
            |node: &NodeId| ctx.view.image.brokers.get(node).is_none_or(|broker| broker.fenced);
        let gone: Vec<_> = self.peers.keys().copied().filter(is_gone).collect();
        gone.into_iter().for_each(|node| self.disconnect(node, ctx));
    }

    pub fn connected(&mut self, node: NodeId, ctx: &mut Context) {
        if let Some(peer) = self.peers.get_mut(&node)
            && let Some(connection) = peer.link.connection()
        {
            peer.link.connected(renewal_ms(&ctx.node.config, ctx.now.steady_ms));
            peer.unsent.drain(..).for_each(|frame| ctx.out.send(connection, frame));
        }
    }

    /// Takes a response from another node.
    pub fn handle_frame(&mut self, node: NodeId, frame: &[u8], ctx: &mut Context) {
        self.peers.entry(node).and_modify(|peer| peer.heard_ms = ctx.now.steady_ms);
        match frames::read_response(frame) {
            Some((number, outcome)) => self.finish(number, outcome, ctx),
            None => self.disconnect(node, ctx),
        }
    }

    /// Takes the response of the partition or coordinator that has served an RPC. `caller` is the
    /// connection that the RPC came on, or `None` if it is this shard's own.
    pub fn served(
        &mut self,
        caller: Option<ConnectionId>,
        number: u64,
        response: ShardResponse,
        ctx: &mut Context,
    ) {
        let outcome = serve::outcome(response);
        let Some(connection) = caller else { return self.finish(number, outcome, ctx) };
        ctx.rpcs_being_served -= 1;
        ctx.out.send(connection, frames::response(number, outcome));
    }
}

fn leader_of(partition: PartitionId, ctx: &Context) -> Option<NodeId> {
    ctx.view.image.partition(partition)?.1.leader
}
