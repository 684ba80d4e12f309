//! The messages that move a replica to another shard while it serves.
//!
//! 1. The control thread tells the owner to [`Depart`](MoveMessage::Depart). When the replica has no
//!    I/O in flight, the owner commits the [`Move`] and sends the replica on. It forwards every
//!    later request, so the replica serves throughout.
//! 2. Once the replica has arrived, a new view routes requests to the new owner.
//! 3. Each shard then sends [`Rerouted`](MoveMessage::Rerouted) by way of the old owner, behind its
//!    last forwarded request. The new owner holds a shard's direct requests until that has come, so
//!    no request overtakes another.
//!
//! New metadata cancels a move that is not committed, so a replica always leaves and arrives under
//! the same image.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use penstock_core::PartitionId;

use crate::view::ShardId;

const PENDING: u8 = 0;
const COMMITTED: u8 = 1;
const CANCELLED: u8 = 2;

/// One replica's move. The old owner commits it or the control thread cancels it, whichever comes
/// first, and neither waits for the other.
#[derive(Debug)]
pub(crate) struct Move {
    pub id: PartitionId,
    pub from: ShardId,
    pub to: ShardId,
    state: AtomicU8,
}

pub(crate) enum MoveMessage {
    /// The control thread asks for the shard's [`LoadReport`](crate::load::LoadReport).
    ReportLoad,
    Depart(Arc<Move>),
    /// The replica itself, for its new owner.
    Arrive(Box<dyn Any + Send>),
    /// The new owner must take no later view until this replica has arrived.
    Await(PartitionId),
    /// The last view routes these moves' requests to their new owners.
    Reroute(Arc<[Arc<Move>]>),
    /// This shard sends no more requests for the partition to its old owner.
    Rerouted(PartitionId, ShardId),
}

impl Move {
    pub fn new(id: PartitionId, from: ShardId, to: ShardId) -> Self {
        Self { id, from, to, state: AtomicU8::new(PENDING) }
    }

    /// Returns false if the move has been cancelled.
    pub fn commit(&self) -> bool {
        self.state.compare_exchange(PENDING, COMMITTED, Relaxed, Relaxed).is_ok()
    }

    /// Returns false if the move has been committed.
    pub fn cancel(&self) -> bool {
        self.state.compare_exchange(PENDING, CANCELLED, Relaxed, Relaxed) != Err(COMMITTED)
    }
}
