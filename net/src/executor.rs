//! The glommio executor that runs a shard which has a ring. This is the only module that knows glommio.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use glommio::io::PollableFd;
use glommio::{GlommioError, LocalExecutor, LocalExecutorBuilder, Placement};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::{Reactor, RingRefused};

/// A shard with traffic waits in its own ring, at one system call a turn. After this long without
/// traffic it parks in the executor, which takes several system calls.
const LINGER: Duration = Duration::from_millis(20);
/// The least that glommio accepts. Sockets and appends use the shard's own ring and buffers.
const EXECUTOR_IO_MEMORY: usize = 64 << 10;
const EXECUTOR_RING_DEPTH: usize = 32;

pub struct Executor(LocalExecutor);

impl Executor {
    /// Makes an executor for the calling thread, which it keeps on `cpu`.
    pub fn new(cpu: Option<usize>) -> Result<Self, RingRefused> {
        let builder = LocalExecutorBuilder::new(cpu.map_or(Placement::Unbound, Placement::Fixed));
        match builder.io_memory(EXECUTOR_IO_MEMORY).ring_depth(EXECUTOR_RING_DEPTH).make() {
            Ok(executor) => Ok(Self(executor)),
            Err(GlommioError::IoError(cause)) => Err(cause.into()),
            Err(other) => Err(RingRefused::Exhausted(io::Error::other(other.to_string()))),
        }
    }

    /// Takes turns for ever, and after each waits in the reactor for as long as that turn returned.
    /// The reactor must have a ring.
    pub fn run<T, F>(
        self,
        state: &mut T,
        reactor: impl Fn(&mut T) -> &mut Reactor<F>,
        mut turn: impl FnMut(&mut T) -> Duration,
    ) -> io::Result<()> {
        self.0.run(async {
            let parking = Parking::new(reactor(state))?;
            loop {
                let timeout = turn(state);
                parking.wait(reactor(state), timeout).await;
            }
        })
    }
}

/// Lets a reactor wait from inside a shard's executor.
struct Parking {
    watched: PollableFd<RawFd>,
    /// What the executor watches in place of a ring that cannot be polled.
    event: Option<EventFd>,
}

impl Parking {
    /// `reactor` must outlive this value.
    fn new<F>(reactor: &mut Reactor<F>) -> io::Result<Self> {
        let (descriptor, event) = match reactor.ring().pollable() {
            Some(ring) => (ring, None),
            None => {
                let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
                (event.as_raw_fd(), Some(event))
            }
        };
        Ok(Self { watched: PollableFd::new(descriptor).expect("this runs on a shard"), event })
    }

    /// Waits as [`Reactor::wait`] does, but parks in the executor after `LINGER`.
    async fn wait<F>(&self, reactor: &mut Reactor<F>, timeout: Duration) {
        glommio::yield_if_needed().await;
        let timeout = reactor.begin_wait(timeout);
        if !reactor.poll(timeout.min(LINGER)) && timeout > LINGER {
            self.park(reactor, timeout - LINGER).await;
        }
        reactor.end_wait();
    }

    async fn park<F>(&self, reactor: &mut Reactor<F>, timeout: Duration) {
        // If the kernel has no memory for this, the shard takes a turn and waits in its ring again.
        if let Some(event) = &self.event
            && reactor.ring().signal_events(Some(event.as_raw_fd())).is_err()
        {
            return;
        }
        // An event from before the registration signals nothing, so this poll looks for one.
        if !reactor.poll(Duration::ZERO) {
            // Whether the ring or the timer ended the wait, the next poll tells.
            let _ = glommio::future::timeout(timeout, self.watched.readable()).await;
            reactor.poll(Duration::ZERO);
        }
        if let Some(event) = &self.event {
            reactor.ring().signal_events(None).expect("an eventfd is registered");
            // The read clears the count, and fails if that is zero already.
            _ = event.read();
        }
    }
}
