//! Watches descriptors with epoll, where there is no io_uring. Edge-triggered epoll reports a
//! descriptor as a ring's multishot poll does: once if it is ready when the watch begins, and then each
//! time that it becomes ready.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

/// The most events that one turn takes. The kernel keeps the rest for the next turn.
const EVENTS: usize = 2048;

pub struct Poller {
    epoll: Epoll,
    events: Vec<EpollEvent>,
}

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        Ok(Self { epoll, events: vec![EpollEvent::empty(); EVENTS] })
    }

    /// `events` has the bits of `poll`, which are also those of epoll.
    pub(crate) fn watch(&self, descriptor: BorrowedFd, events: i16, tag: u64) -> io::Result<()> {
        let events = EpollFlags::from_bits_retain(events.into()) | EpollFlags::EPOLLET;
        Ok(self.epoll.add(descriptor, EpollEvent::new(events, tag))?)
    }

    pub(crate) fn unwatch(&self, descriptor: BorrowedFd) {
        // The call fails only for a descriptor whose watch never began.
        let _ = self.epoll.delete(descriptor);
    }

    /// Waits for up to `timeout`, rounded up to a millisecond, and returns what is ready.
    pub(crate) fn turn(&mut self, timeout: Duration) -> &[EpollEvent] {
        let timeout = EpollTimeout::try_from(timeout.as_micros().div_ceil(1000));
        match self.epoll.wait(&mut self.events, timeout.unwrap_or(EpollTimeout::MAX)) {
            Ok(count) => &self.events[..count],
            Err(Errno::EINTR) => &[],
            Err(error) => panic!("epoll_wait: {error}"),
        }
    }
}
