//! The events that the clock schedules, and their payloads.

use penstock_broker::{Job, Message, MovedConnection, Slot, ToControl};
use penstock_core::metadata::RaftState;
use penstock_storage::log::{Write, WriteError};

use super::late_requests::LateRequest;
use super::{Packet, Socket};
use crate::actor::{Actor, Incarnation};

pub enum Event {
    Turn(Actor),
    Dial(Socket, u16),
    Packet(Socket, Packet),
    Envelope(Incarnation, Actor, Envelope),
    Disk(Incarnation, Actor, DiskWork),
    Start(usize),
    /// The node's disk takes writes again, and its page cache is warm.
    RepairDisk(usize),
    Fault,
    LateRequest(LateRequest),
    /// The connection of a late request closes.
    HangUp(Socket),
    /// Checks whether the cluster has converged.
    Inspect,
}

/// An item in a thread's mailbox.
pub enum Envelope {
    ToShard(Vec<Message>),
    Written(Slot, Write, Result<(), WriteError>),
    /// An accepted connection, with its serial number.
    Connection(Socket, u64),
    Moved(Socket, Box<MovedConnection>),
    ToControl(Vec<ToControl>),
    Persisted(u64),
    Shutdown,
}

/// The work of io_uring and the worker threads. Each piece runs at one instant, and its result is
/// delivered later.
pub enum DiskWork {
    /// A write, with the index of its log directory.
    Write(Slot, usize, Write),
    Job(Job),
    Persist(u64, RaftState),
}
