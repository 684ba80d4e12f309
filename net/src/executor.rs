//! A shard's thread: a pinned glommio executor. This is the only module that knows glommio.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use glommio::io::PollableFd;
use glommio::{LocalExecutorBuilder, Placement};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::Reactor;

/// A shard with traffic waits in its own ring, at one system call a turn. After this long without
/// traffic it parks in the executor, which takes several system calls.
const LINGER: Duration = Duration::from_millis(20);
/// The least that glommio accepts. Sockets and appends use the shard's own ring and buffers.
const EXECUTOR_IO_MEMORY: usize = 64 << 10;
const EXECUTOR_RING_DEPTH: usize = 32;

/// Runs `main` on a new thread pinned to `cpu`, or tells `failed` why no executor could start.
pub fn spawn_shard(
    name: String,
    cpu: usize,
    main: impl AsyncFnOnce() + Send + 'static,
    failed: impl FnOnce(String) + Send + 'static,
) -> io::Result<std::thread::JoinHandle<()>> {
    std::thread::Builder::new().name(name).spawn(move || {
        penstock_host::wake_promptly();
        let builder = LocalExecutorBuilder::new(Placement::Fixed(cpu));
        match builder.io_memory(EXECUTOR_IO_MEMORY).ring_depth(EXECUTOR_RING_DEPTH).make() {
            Ok(executor) => executor.run(main()),
            Err(error) => failed(format!("cannot start an executor on CPU {cpu}: {error}")),
        }
    })
}

/// Lets a reactor wait from inside a shard's executor.
pub struct Parking {
    watched: PollableFd<RawFd>,
    /// What the executor watches in place of a ring that cannot be polled.
    event: Option<EventFd>,
}

impl Parking {
    /// `reactor` must outlive this value.
    pub fn new<F>(reactor: &Reactor<F>) -> io::Result<Self> {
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
    pub async fn wait<F>(&self, reactor: &mut Reactor<F>, timeout: Duration) {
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
