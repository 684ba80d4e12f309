//! All that passes between a node's control plane and the thread that drives it.

use std::sync::Arc;

use bytes::Bytes;
use penstock_core::metadata::{Image, RaftState};
use penstock_core::{BrokerEpoch, Endpoint, Millis, NodeId, PartitionId};

use crate::{LogEnd, Outcome, Request, Response};

/// The size limit of a frame. The transport may close a link that announces a longer one.
pub const MAX_FRAME_BYTES: usize = 1 << 20;

/// Identifies one connection. Neither the control plane nor the transport ever reuses a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LinkId {
    /// An outbound link, numbered by the control plane.
    Dialled(u64),
    /// An inbound link, numbered by the transport.
    Accepted(u64),
}

/// An event for the control plane. Input about a link that the control plane has closed is ignored.
#[derive(Clone, Debug)]
pub enum Input {
    /// The controller listener accepted a connection.
    Accepted { link: LinkId },
    /// A connection that [`Transport::connect`] started is established.
    Connected { link: LinkId },
    /// One whole frame.
    Received { link: LinkId, bytes: Bytes },
    /// The link broke or was never established. `refused` means that nothing listens on the port.
    Closed { link: LinkId, refused: bool },
    /// A write that [`Transport::persist`] started is durable.
    Persisted { seq: u64 },
    /// A request, which gets exactly one [`Output::Reply`]. A timeout of `Millis::MAX` means none.
    Request { id: u64, request: Request, timeout_ms: Millis },
    /// The response to [`Output::QueryLogEnds`]. An unloaded log has `None`, and is queried again.
    LogEnds { id: u64, ends: Vec<(PartitionId, Option<LogEnd>)> },
    /// The node has passed its startup checks. A broker registers only after this input, so a
    /// broker that refuses to start is never listed.
    MayRegister,
    /// Whether the shards are healthy, as they are at first. While they are not, the node's
    /// heartbeats do not keep it unfenced.
    ShardsHealthy(bool),
    /// Begins a controlled shutdown, which ends in [`Output::Stopped`].
    Shutdown,
}

/// The connections and the Raft log that [`ControlPlane::poll`](crate::ControlPlane::poll) uses.
pub trait Transport {
    /// Starts to connect, and ends in [`Input::Connected`] or [`Input::Closed`]. The control plane
    /// times the attempt out. A probe only tests whether a broker's port is open, and carries nothing.
    fn connect(&mut self, link: LinkId, endpoint: Endpoint, is_probe: bool);
    /// Sends the body of one frame, on a link that is connected.
    fn send(&mut self, link: LinkId, bytes: Bytes);
    /// Closes a link after a best effort at what was sent. No input follows from this.
    fn close(&mut self, link: LinkId);
    /// Writes to the Raft log, and ends in [`Input::Persisted`]. One write is in flight at a time.
    fn persist(&mut self, seq: u64, write: RaftState);
}

/// A call of [`Transport`] that waits for the next poll.
pub(crate) enum Io {
    Connect { link: LinkId, endpoint: Endpoint, is_probe: bool },
    Send { link: LinkId, bytes: Bytes },
    Close { link: LinkId },
    Persist { seq: u64, write: RaftState },
}

#[derive(Clone, Debug)]
pub enum Output {
    /// A newer image of the committed metadata.
    Image(Arc<Image>),
    /// The node's status, which follows the image that it refers to.
    Status(Status),
    /// The reply to a request, which follows an image that includes the change. After a
    /// `RequestTimedOut` error the request may have been applied, or may yet be.
    Reply { id: u64, response: Outcome<Response> },
    /// A query to answer with [`Input::LogEnds`], once the earlier images have been applied.
    QueryLogEnds { id: u64, partitions: Vec<PartitionId> },
    /// The node must stop, for this reason. No output follows.
    Fatal(String),
    /// The controlled shutdown that [`Input::Shutdown`] began is complete. No output follows.
    Stopped,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// This run's broker epoch, once its registration is in the image. The epoch never changes.
    pub broker_epoch: Option<BrokerEpoch>,
    /// Whether no heartbeat sent within the last session timeout has been acknowledged.
    pub controller_silent: bool,
    pub active_controller: Option<NodeId>,
}
