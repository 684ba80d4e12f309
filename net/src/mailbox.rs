//! Bounded lock-free mailboxes, which any thread may post to. Nothing posted is ever dropped.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use nix::sys::eventfd::{EfdFlags, EventFd};

const AWAKE: u8 = 0;
const RUNG: u8 = 1;
const ASLEEP: u8 = 2;

/// Wakes a reactor, at the price of a system call only if it sleeps.
#[derive(Debug)]
// The owner writes the doorbell twice a turn, so no two doorbells may share a cache line.
#[repr(align(128))]
pub struct Doorbell {
    state: AtomicU8,
    event: EventFd,
}

impl Doorbell {
    pub fn new() -> io::Result<Arc<Self>> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Arc::new(Self { state: AtomicU8::new(AWAKE), event }))
    }

    pub fn ring(&self) {
        if self.state.swap(RUNG, Ordering::AcqRel) == ASLEEP {
            self.event.write(1).expect("a 64-bit count of wake-ups does not overflow");
        }
    }

    /// Returns whether the owner may sleep: false if the doorbell has rung since it last woke.
    pub(crate) fn fall_asleep(&self) -> bool {
        self.state.compare_exchange(AWAKE, ASLEEP, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    /// The owner checks its mailboxes after this call, so any message that it misses rings again.
    pub(crate) fn wake(&self) {
        self.state.swap(AWAKE, Ordering::AcqRel);
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// What one thread posts arrives in the order posted.
pub struct Mailbox<T> {
    queue: ArrayQueue<T>,
    doorbell: Arc<Doorbell>,
}

impl<T> Mailbox<T> {
    pub fn new(capacity: usize, doorbell: Arc<Doorbell>) -> Self {
        Self { queue: ArrayQueue::new(capacity), doorbell }
    }

    pub fn doorbell(&self) -> &Arc<Doorbell> {
        &self.doorbell
    }

    /// Gives the message back if the mailbox is full. A reactor's thread keeps that message for a
    /// later turn and goes on emptying its own mailbox, so two full mailboxes never deadlock.
    pub fn try_post(&self, message: T) -> Result<(), T> {
        let outcome = self.queue.push(message);
        self.doorbell.ring();
        outcome
    }

    /// Waits for room. Only a thread that has no mailbox of its own may call this.
    pub fn post(&self, mut message: T) {
        while let Err(returned) = self.try_post(message) {
            message = returned;
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Takes the messages that are here now. Later messages ring again, so busy senders cannot
    /// prolong a turn.
    pub fn drain(&self) -> impl Iterator<Item = T> {
        std::iter::from_fn(|| self.queue.pop()).take(self.queue.len())
    }
}
