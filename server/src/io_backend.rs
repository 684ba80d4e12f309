//! Chooses between io_uring and epoll for each thread that waits on sockets.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use penstock_config::IoBackend;
use penstock_net::{Driver, RingRefused, check_io_uring};

pub(crate) struct IoChoice {
    setting: IoBackend,
    uses_epoll: AtomicBool,
}

impl IoChoice {
    pub fn new(setting: IoBackend) -> Result<Self> {
        let choice = Self { setting, uses_epoll: AtomicBool::new(setting == IoBackend::Epoll) };
        choice.try_ring(check_io_uring)?;
        Ok(choice)
    }

    /// Whether any of the node's threads waits in epoll.
    pub fn uses_epoll(&self) -> bool {
        self.uses_epoll.load(Relaxed)
    }

    /// Makes something that needs a ring, or returns `None` if the thread is to use epoll. The kernel
    /// may refuse a later ring after it has granted the first, as each takes locked memory.
    pub fn try_ring<T>(&self, make: impl FnOnce() -> Result<T, RingRefused>) -> Result<Option<T>> {
        if self.uses_epoll() {
            return Ok(None);
        }
        match make() {
            Err(refusal) if self.setting == IoBackend::Auto => {
                if !self.uses_epoll.swap(true, Relaxed) {
                    tracing::info!("using epoll, since {refusal}");
                }
                Ok(None)
            }
            made => made.map(Some).context("io.backend is io_uring"),
        }
    }
}

/// The ring if there is one, and otherwise epoll.
pub(crate) fn or_epoll(ring: Option<Driver>) -> Result<Driver> {
    ring.map_or_else(Driver::epoll, Ok).context("cannot make an epoll instance")
}
