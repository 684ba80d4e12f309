//! The glommio executor that runs a shard which has a ring. This is the only module that knows glommio.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select;
use glommio::io::PollableFd;
use glommio::{GlommioError, LocalExecutor, LocalExecutorBuilder, Placement};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::{Doorbell, Reactor, RingRefused};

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
            let parking = Parking::new(reactor(state).doorbell().clone(), reactor(state))?;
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
    /// The executor watches the doorbell itself. The kernel lets one eventfd signal another only
    /// after an RCU grace period, so a ring would pass the doorbell on to `event` 10 to 20 ms late.
    bell: PollableFd<RawFd>,
    doorbell: Arc<Doorbell>,
}

impl Parking {
    /// `reactor` must outlive this value.
    fn new<F>(doorbell: Arc<Doorbell>, reactor: &mut Reactor<F>) -> io::Result<Self> {
        let (descriptor, event) = match reactor.ring().pollable() {
            Some(ring) => (ring, None),
            None => {
                let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
                (event.as_raw_fd(), Some(event))
            }
        };
        let watch = |descriptor| PollableFd::new(descriptor).expect("this runs on a shard");
        let (watched, bell) = (watch(descriptor), watch(doorbell.descriptor().as_raw_fd()));
        Ok(Self { watched, event, bell, doorbell })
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
        if !self.doorbell.stay_asleep() {
            return;
        }
        if let Some(event) = &self.event {
            // The read clears the count, and fails if that is zero already.
            _ = event.read();
            // If the kernel has no memory for this, the shard takes a turn and waits in its ring again.
            if reactor.ring().signal_events(Some(event.as_raw_fd())).is_err() {
                return;
            }
        }
        // An event from before the registration signals nothing, so this poll looks for one.
        if !reactor.poll(Duration::ZERO) {
            let (ring, bell) = (pin!(self.watched.readable()), pin!(self.bell.readable()));
            // Whatever ended the wait, the next poll and the next turn tell.
            let _ = glommio::future::timeout(timeout, select(ring, bell)).await;
            reactor.poll(Duration::ZERO);
        }
        if self.event.is_some() {
            reactor.ring().signal_events(None).expect("an eventfd is registered");
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::poll_immediate;

    use super::*;
    use crate::{Driver, Limits};

    #[test]
    fn the_doorbell_wakes_a_parked_shard_without_the_ring_and_once_for_each_ring() {
        let (limits, driver) = (Limits::alone(1 << 20, 1 << 20), Driver::ring(None).unwrap());
        let mut reactor = Reactor::<()>::new(Doorbell::new().unwrap(), limits, driver).unwrap();
        // The ring does not watch this doorbell.
        let (doorbell, for_ever) = (Doorbell::new().unwrap(), Duration::from_secs(60));
        Executor::new(None).unwrap().0.run(async {
            let parking = Parking::new(doorbell.clone(), &mut reactor).unwrap();
            for _ in 0..2 {
                assert!(doorbell.fall_asleep());
                let mut parked = pin!(parking.park(&mut reactor, 2 * for_ever));
                assert!(glommio::future::timeout(LINGER, &mut parked).await.is_err());
                doorbell.ring();
                assert!(glommio::future::timeout(for_ever, parked).await.is_ok());
                doorbell.wake();
            }
            assert!(doorbell.fall_asleep());
            doorbell.ring();
            assert!(poll_immediate(parking.park(&mut reactor, for_ever)).await.is_some());
        });
    }
}
