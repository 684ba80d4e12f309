//! What keeps one connection from starving the others: the memory budget and the idle limit.
//!
//! When the budget is spent, senders get backpressure. Small requests are still read, one partial
//! frame may always finish, and a connection that holds memory without moving bytes is closed.

use std::time::{Duration, Instant};

use super::{CloseCause, Connection, ConnectionId, PreAuthLimits, Reactor, ReadInterest};
use crate::Budget;
use crate::buffers::capacity_for;
use crate::outbound::Pinned;

const SWEEP: Duration = Duration::from_secs(1);
const SWEEP_WHEN_SHORT: Duration = Duration::from_millis(100);
/// A connection that takes longer than `STALL` to move `STRIDE_BYTES` has stalled.
const STALL: Duration = Duration::from_secs(1);
const STRIDE_BYTES: usize = 16 << 10;
/// Frames above this size may take only half the budget, which leaves the rest to ordinary frames.
const HUGE_FRAME: usize = 2 << 20;

#[derive(Clone, Debug)]
pub struct Limits {
    pub max_frame_bytes: usize,
    /// The budget for requests, from when they are read until they are dropped.
    pub requests: Budget,
    /// The budget for the parts of unsent responses that are held in memory.
    pub responses: Budget,
    /// How much memory each pool of buffers keeps for reuse.
    pub spare_bytes: usize,
    /// How many files unsent ranges may hold open before readers that have stalled are closed.
    pub pinned_files: usize,
    pub max_idle: Option<Duration>,
}

impl Limits {
    /// Limits for a reactor that shares its memory with no other, and closes no idle connection.
    pub fn alone(max_frame_bytes: usize, memory_bytes: usize) -> Self {
        Self {
            max_frame_bytes,
            requests: Budget::new(memory_bytes, 1),
            responses: Budget::new(memory_bytes, 1),
            spare_bytes: memory_bytes / 4,
            pinned_files: usize::MAX,
            max_idle: None,
        }
    }
}

pub(super) struct Activity {
    last: Instant,
    stride_started: Instant,
    stride_bytes: usize,
}

impl Activity {
    pub fn new(now: Instant) -> Self {
        Self { last: now, stride_started: now, stride_bytes: 0 }
    }

    pub fn moved(&mut self, bytes: usize, now: Instant) {
        if bytes > 0 {
            (self.last, self.stride_bytes) = (now, self.stride_bytes + bytes);
        }
        if self.stride_bytes >= STRIDE_BYTES {
            self.restart_stride(now);
        }
    }

    pub fn restart_stride(&mut self, now: Instant) {
        (self.stride_started, self.stride_bytes) = (now, 0);
    }
}

pub(super) struct Memory {
    /// How many of the pool's lent bytes are in frames that have not all come.
    partial_bytes: usize,
    pub unsent_bytes: usize,
    pub pinned: Pinned,
    starved: Vec<ConnectionId>,
    /// The connection whose frame may finish whatever the budget.
    overdraft: Option<ConnectionId>,
    swept: Instant,
}

impl Memory {
    pub fn new(now: Instant) -> Self {
        let (pinned, starved) = Default::default();
        Self { partial_bytes: 0, unsent_bytes: 0, pinned, starved, overdraft: None, swept: now }
    }

    pub fn is_short(&self) -> bool {
        !self.starved.is_empty()
    }

    pub fn until_sweep(&self, now: Instant) -> Duration {
        let interval = if self.is_short() { SWEEP_WHEN_SHORT } else { SWEEP };
        (self.swept + interval).saturating_duration_since(now)
    }

    pub fn was_read<F>(&mut self, id: ConnectionId, before: usize, connection: &Connection<F>) {
        self.partial_bytes = self.partial_bytes - before + connection.budgeted_bytes();
        if !connection.inbound.frames.is_empty() {
            self.overdraft.take_if(|holder| *holder == id);
        }
    }

    /// Counts what a connection from another reactor holds.
    pub fn take_on<F>(&mut self, connection: &Connection<F>) {
        self.partial_bytes += connection.budgeted_bytes();
        self.unsent_bytes += connection.outbound.memory_bytes;
        connection.outbound.pin(&mut self.pinned);
    }

    pub fn forget<F>(&mut self, id: ConnectionId, connection: &Connection<F>) {
        self.partial_bytes -= connection.budgeted_bytes();
        self.unsent_bytes -= connection.outbound.memory_bytes;
        connection.outbound.abandon(&mut self.pinned);
        self.overdraft.take_if(|holder| *holder == id);
    }
}

impl<F> Connection<F> {
    pub(super) fn has_tls_output(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.has_unsent())
    }

    pub(super) fn budgeted_bytes(&self) -> usize {
        if self.is_outbound { 0 } else { self.inbound.partial_bytes() }
    }
}

impl<F> Reactor<F> {
    /// Whether a connection is waiting for request memory.
    pub fn is_short_of_memory(&self) -> bool {
        self.memory.is_short()
    }

    /// Whether requests may be kept for longer than they must be. Their memory may be any shard's.
    pub fn has_memory_to_spare(&self) -> bool {
        !self.memory.is_short() && self.limits.requests.is_ample()
    }

    /// How many more files unsent ranges may hold open.
    pub fn files_to_spare(&self) -> usize {
        self.limits.pinned_files.saturating_sub(self.memory.pinned.files())
    }

    /// How far a connection may fill its buffer now. With `None`, the connection waits for memory.
    pub(super) fn allowance(&mut self, id: ConnectionId, interest: ReadInterest) -> Option<usize> {
        // The overdraft is on top of the budget, or one huge frame would shut out every other.
        let overdrawn = self.memory.overdraft.and_then(|holder| self.connections.get(&holder));
        let overdrawn = overdrawn.map_or(0, Connection::budgeted_bytes);
        let connection = self.connections.get_mut(&id)?;
        let inbound = &connection.inbound;
        let (target, held) = (inbound.target(), inbound.partial_bytes());
        if held == 0 {
            // The time before a frame starts does not count as a stall.
            connection.activity.restart_stride(self.now);
        }
        let (lent, budget) = (self.pool.lent_bytes(), &mut self.limits.requests);
        let is_huge = inbound.frame_size().is_some_and(|size| size > HUGE_FRAME);
        let needed = (lent - overdrawn + capacity_for(target)) << u8::from(is_huge);
        let needs_nothing =
            target <= held || connection.is_outbound || self.memory.overdraft == Some(id);
        if needs_nothing || budget.covers(needed) {
            return Some(target);
        }
        if let Some(target) = inbound.minimal_target()
            && (held > 0 || interest == ReadInterest::Idle)
        {
            return Some(target);
        }
        // Whole frames free their memory unaided, but partial frames could deadlock each other.
        let whole_bytes = lent.saturating_sub(self.memory.partial_bytes);
        if held > 0 && self.memory.overdraft.is_none() && whole_bytes <= budget.limit() / 2 {
            self.memory.overdraft = Some(id);
            return Some(target);
        }
        connection.activity.restart_stride(self.now);
        self.memory.starved.push(id);
        None
    }

    /// Lets the connections that wait for memory try again, those with the smallest frames first.
    pub(super) fn resume_starved(&mut self) {
        let mut starved = std::mem::take(&mut self.memory.starved);
        let size = |id: &ConnectionId| self.connections.get(id)?.inbound.frame_size();
        starved.sort_by_cached_key(|id| (size(id), *id));
        starved.into_iter().for_each(|id| self.resume(id));
    }

    /// Closes connections that have been idle for too long or, while others wait for memory, have
    /// stalled. Call this every turn, after taking frames. A connection that `is_waiting` for a
    /// response is not idle.
    pub fn sweep(&mut self, is_waiting: impl Fn(ConnectionId) -> bool) {
        if !self.memory.until_sweep(self.now).is_zero() {
            return;
        }
        self.memory.swept = self.now;
        self.pool.shrink_if_idle();
        self.own_pool.shrink_if_idle();
        let is_short = self.memory.is_short() || self.limits.requests.is_crowding_others();
        let close_cause = |(id, connection): (&ConnectionId, &Connection<F>)| {
            let (Connection { inbound, activity, .. }, now) = (connection, self.now);
            let owes_bytes = inbound.partial_bytes() > 0 && !connection.readable;
            let holds_input = inbound.partial_bytes() > 0 || !inbound.frames.is_empty();
            let wastes_memory = owes_bytes || (holds_input && !connection.writable);
            let is_in_the_way = (wastes_memory && is_short)
                || (connection.outbound.holds_files() && self.files_to_spare() == 0);
            let is_idle = self.limits.max_idle.is_some_and(|limit| now - activity.last > limit)
                && (connection.hung_up || !connection.writable || !is_waiting(*id));
            let is_late = |(limits, since): (PreAuthLimits, _)| now - since > limits.timeout;
            if connection.is_outbound {
                None
            } else if connection.pre_auth.is_some_and(is_late) {
                Some((*id, CloseCause::AuthTimeout))
            } else if is_in_the_way && now - activity.stride_started > STALL {
                Some((*id, CloseCause::Stalled))
            } else {
                is_idle.then_some((*id, CloseCause::Idle))
            }
        };
        let to_close: Vec<_> = self.connections.iter().filter_map(close_cause).collect();
        to_close.into_iter().for_each(|(id, cause)| self.remove(id, cause));
    }

    /// Keeps unsent responses within the budget, by closing the connections that have read least
    /// lately. The last connection stays, so that a response of any size can be sent.
    /// Borrowed memory that is no longer used goes back to the other shards.
    pub(super) fn shed_slow_readers(&mut self) {
        self.limits.requests.trim(self.pool.lent_bytes());
        self.limits.responses.trim(self.memory.unsent_bytes);
        while !self.limits.responses.covers(self.memory.unsent_bytes) {
            let holders = self.connections.iter().filter(|(_, connection)| {
                (1..self.memory.unsent_bytes).contains(&connection.outbound.memory_bytes)
                    && !connection.writable
                    && !connection.is_outbound
            });
            let slowest = holders.min_by_key(|(_, connection)| connection.activity.last);
            let Some((&id, _)) = slowest else { return };
            self.remove(id, CloseCause::Stalled);
        }
    }
}
