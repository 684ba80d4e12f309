//! What a shard asks of whatever drives it: the server, the simulator or the fuzz rig.

use bytes::Bytes;
use penstock_protocol::ConnectionId;
use penstock_storage::log::{Write, WriteError};

use super::Shard;
use crate::connection::MovedConnection;
use crate::context::Pressure;
use crate::message::{Message, Slot, ToControl};
use crate::metrics::Micros;
use crate::outbox::{Job, Network};

/// The sockets, disks, worker threads and mailboxes that [`Shard::turn`] uses. A turn calls these
/// methods in the order in which they are declared.
pub trait ShardIo {
    /// The steady clock in microseconds, which is used only to time requests.
    fn clock_us(&self) -> Micros;
    /// The CPU time that the shard has used on its core, which is read a few times a second.
    fn cpu_us(&mut self) -> Micros;
    /// Gives the shard every input but frames: connection events, completed writes and messages.
    fn deliver(&mut self, shard: &mut Shard);
    /// The turn's next frame, from a connection whose [`Shard::read_interest`] is not muted.
    fn next_frame(&mut self, shard: &Shard) -> Option<Frame>;
    /// Starts a write in the directory with that index into `log.dirs`. A write that is not returned
    /// at once goes to [`Shard::written`] later.
    fn write(&mut self, slot: Slot, log_dir: usize, write: Write) -> Option<Written>;
    fn network(&mut self, action: Network);
    /// Takes a connection's socket, with all that is unread or unsent, to the shard with index `to`,
    /// and gives `state` to [`Shard::adopt`] there.
    fn move_connection(&mut self, id: ConnectionId, to: usize, state: MovedConnection);
    fn run(&mut self, job: Job);
    /// Takes all of `messages`, to deliver them in order to the shard with index `to`.
    fn post(&mut self, to: usize, messages: &mut Vec<Message>);
    fn tell_control(&mut self, messages: Vec<ToControl>);
    /// Sends what the turn has queued.
    fn flush(&mut self) -> Pressure;
    /// The connections whose sockets took the last of their output in that flush.
    fn drained(&self) -> &[ConnectionId];
}

pub struct Frame {
    pub connection: ConnectionId,
    /// The frame without its length prefix.
    pub body: Bytes,
    /// When the frame was read, if that was before this turn.
    pub read_us: Option<Micros>,
}

/// A write that completed within the turn that started it.
pub struct Written {
    pub write: Write,
    pub outcome: Result<(), WriteError>,
    pub done_us: Micros,
}
