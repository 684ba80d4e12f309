//! All that passes between a node's control plane and the thread that drives it.

use std::sync::Arc;

use bytes::Bytes;
use penstock_core::Endpoint;
use penstock_core::metadata::{Image, RaftState};
use penstock_core::{BrokerEpoch, Millis, NodeId, PartitionId};

use crate::{LogEnd, Outcome, Request, Response};

/// No frame is longer, so the transport may close a link that announces one.
pub const MAX_FRAME_BYTES: usize = 1 << 20;

/// One connection. Each side numbers the links that it opens, and never uses a number twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LinkId {
    /// Numbered by the control plane.
    Dialled(u64),
    /// Numbered by the transport.
    Accepted(u64),
}

/// Input about a link that the control plane has closed is ignored.
#[derive(Clone, Debug)]
pub enum Input {
    /// The controller listener took a connection.
    Accepted {
        link: LinkId,
    },
    Connected {
        link: LinkId,
    },
    /// One whole frame.
    Received {
        link: LinkId,
        bytes: Bytes,
    },
    /// The link broke, or could not be made. `refused` means that nothing listens on the port.
    Closed {
        link: LinkId,
        refused: bool,
    },
    Persisted {
        seq: u64,
    },
    /// Gets exactly one [`Output::Reply`]. `Millis::MAX` waits for ever.
    Request {
        id: u64,
        request: Request,
        timeout_ms: Millis,
    },
    /// `None` for a log that is not loaded yet, which is asked about again soon.
    LogEnds {
        id: u64,
        ends: Vec<(PartitionId, Option<LogEnd>)>,
    },
    /// Nothing on this node stands in the way of its start. A broker registers only after this, so
    /// that one which refuses to start is never listed.
    MayRegister,
    /// While false, the node's heartbeats do not keep it unfenced. It starts out true.
    ShardsHealthy(bool),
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
    Image(Arc<Image>),
    /// Comes after the image that it speaks of.
    Status(Status),
    /// Comes after an image that includes the change. After a `RequestTimedOut` error the request
    /// may have been applied, or may yet be.
    Reply {
        id: u64,
        response: Outcome<Response>,
    },
    /// Answer with [`Input::LogEnds`], as the logs stand once the images before this are applied.
    QueryLogEnds {
        id: u64,
        partitions: Vec<PartitionId>,
    },
    /// The node must stop, for this reason. Nothing follows.
    Fatal(String),
    /// The handover that [`Input::Shutdown`] began is over. Nothing follows.
    Stopped,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// This run's epoch, once its registration is in the image. It never changes after that.
    pub broker_epoch: Option<BrokerEpoch>,
    /// No controller has acknowledged a heartbeat sent within the last session.
    pub controller_silent: bool,
    pub active_controller: Option<NodeId>,
}
