//! Everything that a shard wants done outside itself: sends, writes, jobs, and messages to other
//! threads. The outbox fills during a turn, and is emptied at the end of that turn.

use std::collections::VecDeque;

use bytes::Bytes;
use foldhash::HashMap;
use penstock_core::{Endpoint, NodeId, PartitionId};
use penstock_protocol::ConnectionId;
use penstock_replication::{FetcherNetwork, Source};
use penstock_storage::log::{Slice, Write};

use crate::message::{
    Address, ControlMessage, Message, PartitionRequest, Pool, Recipient, ReplyTo, ShardMessage,
    ShardResponse, Slot, ToControl,
};
use crate::view::{Route, ShardId};

/// Blocking work for a worker thread. Its result goes to [`Shard::receive`](crate::Shard::receive).
pub struct Job {
    pub pool: Pool,
    /// The index into `log.dirs` of the directory that the job uses, which has threads of its own.
    pub log_dir: Option<usize>,
    /// The partition whose files the job uses.
    pub partition: Option<PartitionId>,
    pub run: Box<dyn FnOnce() -> Message + Send>,
}

pub enum Network {
    /// Sends the bytes, and then the slice's records.
    Send(ConnectionId, Bytes, Option<Slice>),
    /// The connection is no longer muted, although nothing may have been sent on it.
    Resume(ConnectionId),
    Close(ConnectionId),
    /// The connection has authenticated, so its deadline and its limit to small frames end.
    Authenticated(ConnectionId),
    /// Ends in a call of [`Shard::connected`](crate::Shard::connected) or of `closed`.
    Connect(ConnectionId, Endpoint),
}

/// What a connection that this shard has opened to another broker is for.
#[derive(Clone, Copy)]
pub(crate) enum Outbound {
    Fetcher(Source),
    Rpc(NodeId),
}

/// The shards whose partitions a client's request has asked.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Asked {
    #[default]
    Nobody,
    One(ShardId),
    Several,
}

#[derive(Default)]
pub(crate) struct Outbox {
    pub shard: ShardId,
    pub network: Vec<Network>,
    pub control: Vec<ToControl>,
    /// Each write has its replica, and the index of its log directory.
    pub writes: Vec<(Slot, usize, Write)>,
    pub jobs: Vec<Job>,
    /// The shard's messages to itself, which it handles before its turn ends.
    pub local: VecDeque<ShardMessage>,
    /// The messages for each other shard, in order.
    shards: Vec<Vec<Message>>,
    /// The shards that have messages, so that a turn need not look at every shard.
    addressed: Vec<usize>,
    pub outbound: HashMap<ConnectionId, Outbound>,
    last_connection: u64,
    /// A connection clears this before it starts a request.
    pub asked: Asked,
}

impl Outbox {
    pub fn new(shard: ShardId, shards: usize) -> Self {
        Self { shard, shards: (0..shards).map(|_| Vec::new()).collect(), ..Self::default() }
    }

    /// Hands over the messages for each shard that has any. `take` must take them all.
    pub fn take_messages(&mut self, mut take: impl FnMut(usize, &mut Vec<Message>)) {
        self.addressed.sort_unstable();
        self.addressed.drain(..).for_each(|to| take(to, &mut self.shards[to]));
    }

    pub fn post(&mut self, to: ShardId, message: ShardMessage) {
        if to == self.shard {
            self.local.push_back(message);
        } else {
            let messages = &mut self.shards[usize::from(to)];
            self.addressed.extend(messages.is_empty().then_some(usize::from(to)));
            messages.push(Message(message));
        }
    }

    /// The return address of a recipient on this shard.
    pub fn reply_to(&self, recipient: Recipient, request: u64) -> ReplyTo {
        ReplyTo { address: Address { shard: self.shard, recipient }, request, part: 0 }
    }

    pub fn request(&mut self, route: Route, reply_to: ReplyTo, request: PartitionRequest) {
        let only = Asked::One(route.shard);
        self.asked =
            if [Asked::Nobody, only].contains(&self.asked) { only } else { Asked::Several };
        self.post(route.shard, ShardMessage::Partition(reply_to, route.partition, request));
    }

    pub fn respond(&mut self, reply_to: ReplyTo, response: ShardResponse) {
        self.post(reply_to.address.shard, ShardMessage::Response(reply_to, response));
    }

    pub fn tell_control(&mut self, message: ControlMessage) {
        self.control.push(ToControl(self.shard, message));
    }

    pub fn new_connection(&mut self) -> ConnectionId {
        self.last_connection += 1;
        ConnectionId(self.last_connection)
    }

    pub fn connect(&mut self, purpose: Outbound, endpoint: &Endpoint) -> ConnectionId {
        let id = self.new_connection();
        self.outbound.insert(id, purpose);
        self.network.push(Network::Connect(id, endpoint.clone()));
        id
    }

    pub fn send(&mut self, id: ConnectionId, frame: Bytes) {
        self.network.push(Network::Send(id, frame, None));
    }

    pub fn close(&mut self, id: ConnectionId) {
        self.outbound.remove(&id);
        self.network.push(Network::Close(id));
    }
}

impl FetcherNetwork for Outbox {
    fn connect(&mut self, source: Source, endpoint: &Endpoint) -> ConnectionId {
        self.connect(Outbound::Fetcher(source), endpoint)
    }

    fn send(&mut self, id: ConnectionId, frame: Bytes) {
        self.send(id, frame);
    }

    fn close(&mut self, id: ConnectionId) {
        self.close(id);
    }
}
