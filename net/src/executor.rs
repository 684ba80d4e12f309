//! The glommio executor that runs a shard which has a ring. This is the only module that knows glommio.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use glommio::io::PollableFd;
use glommio::{GlommioError, LocalExecutor, LocalExecutorBuilder, Placement};

use crate::{Reactor, RingRefused};

/// A shard with traffic waits in its own ring, at one system call a turn. After this long without
/// traffic it parks in the executor if that can poll the ring, which takes several system calls.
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
    ) -> ! {
        self.0.run(async {
            let ring = reactor(state).ring().pollable();
            let ring = ring.map(|ring| PollableFd::new(ring).expect("this runs on a shard"));
            loop {
                let timeout = turn(state);
                glommio::yield_if_needed().await;
                match &ring {
                    Some(ring) => wait_and_park(reactor(state), ring, timeout).await,
                    // The executor could learn of this ring's events only by a registered eventfd.
                    // Linux may signal that an RCU grace period late, which is 10 to 20 ms.
                    None => reactor(state).wait(timeout),
                }
            }
        })
    }
}

/// Waits as [`Reactor::wait`] does, but parks in the executor after `LINGER`.
async fn wait_and_park<F>(reactor: &mut Reactor<F>, ring: &PollableFd<RawFd>, timeout: Duration) {
    let timeout = reactor.begin_wait(timeout);
    if !reactor.poll(timeout.min(LINGER)) && timeout > LINGER {
        // Whether the ring or the timer ended the wait, the next poll tells.
        let _ = glommio::future::timeout(timeout - LINGER, ring.readable()).await;
        reactor.poll(Duration::ZERO);
    }
    reactor.end_wait();
}
