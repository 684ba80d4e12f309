//! Bounded lock-free mailboxes, which any thread may post to. Nothing posted is ever dropped.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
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
// Its owner writes it twice a turn, so it must share no cache line with another's.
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

    /// False if the bell has rung since the owner last woke, which must then not sleep.
    pub(crate) fn fall_asleep(&self) -> bool {
        self.state.compare_exchange(AWAKE, ASLEEP, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }

    /// The owner looks in its mailboxes after this, so whatever it misses rings anew.
    pub(crate) fn wake(&self) {
        self.state.swap(AWAKE, Ordering::AcqRel);
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.event.as_raw_fd()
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

    /// Gives the letter back if the mailbox is full. A reactor's thread keeps it for a later turn
    /// and goes on emptying its own mailbox, so two full ones never deadlock.
    pub fn try_post(&self, letter: T) -> Result<(), T> {
        let outcome = self.queue.push(letter);
        self.doorbell.ring();
        outcome
    }

    /// Waits for room. Only for threads that nobody posts to.
    pub fn post(&self, mut letter: T) {
        while let Err(returned) = self.try_post(letter) {
            letter = returned;
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// The letters that are here now. Later ones ring again, so busy senders cannot hold a turn.
    pub fn drain(&self) -> impl Iterator<Item = T> {
        std::iter::from_fn(|| self.queue.pop()).take(self.queue.len())
    }
}
