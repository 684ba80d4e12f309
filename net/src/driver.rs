//! What a reactor waits in: its thread's io_uring ring, or epoll.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use io_uring::cqueue;

use crate::RingRefused;
use crate::epoll::Poller;
use crate::ring::Ring;

/// The tag of a ring's cancellations, whose completions mean nothing.
pub(crate) const UNWATCHED: u64 = u64::MAX;

pub enum Driver {
    Ring(Box<Ring>),
    Epoll(Poller),
}

/// A watched descriptor that is ready, or a ring's entry that has completed.
pub(crate) struct Completion {
    pub tag: u64,
    /// The bits of `poll` for a watch, or else the entry's result.
    pub result: i32,
    /// A ring ends a watch when its completion queue overflows.
    pub is_last: bool,
}

impl Driver {
    /// Only the calling thread may use the ring. `cpu` is the core that it is pinned to, if any.
    pub fn ring(cpu: Option<usize>) -> Result<Self, RingRefused> {
        Ring::new(cpu).map(|ring| Self::Ring(Box::new(ring)))
    }

    pub fn epoll() -> io::Result<Self> {
        Poller::new().map(Self::Epoll)
    }

    /// Reports each time `descriptor` becomes ready for `events`, until [`unwatch`](Self::unwatch).
    pub(crate) fn watch(
        &mut self,
        descriptor: BorrowedFd,
        events: i16,
        tag: u64,
    ) -> io::Result<()> {
        match self {
            Self::Ring(ring) => ring.watch(descriptor.as_raw_fd(), events, tag),
            Self::Epoll(poller) => poller.watch(descriptor, events, tag)?,
        }
        Ok(())
    }

    /// Ends a watch, after which the descriptor may be closed or given to another thread.
    pub(crate) fn unwatch(&mut self, descriptor: BorrowedFd, tag: u64) {
        match self {
            Self::Ring(ring) => {
                ring.unwatch(tag, UNWATCHED);
                // A queued watch must be submitted before the descriptor's number is reused.
                ring.submit();
            }
            Self::Epoll(poller) => poller.unwatch(descriptor),
        }
    }

    /// Waits for up to `timeout`, and adds all that has happened to `reaped`.
    pub(crate) fn turn(&mut self, timeout: Duration, reaped: &mut Vec<Completion>) {
        match self {
            Self::Ring(ring) => reaped.extend(ring.turn(timeout).map(|entry| Completion {
                tag: entry.user_data(),
                result: entry.result(),
                is_last: !cqueue::more(entry.flags()),
            })),
            Self::Epoll(poller) => reaped.extend(poller.turn(timeout).iter().map(|event| {
                Completion { tag: event.data(), result: event.events().bits(), is_last: false }
            })),
        }
    }
}
