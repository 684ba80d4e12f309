//! The timed loop of a job that keeps a number of requests in flight through io_uring.
//!
//! The kernel uses a slot's block until the slot's request completes. So the loop reaps every
//! request before it returns, and leaks the blocks if it cannot.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use io_uring::{IoUring, opcode, squeue, types};
use penstock_net::RingRefused;

use super::block::Block;
use super::job::{Access, Job};
use super::measurement::{Measurement, Recorder};
use super::order::offsets;

/// One place in the queue, which has at most one request in flight.
struct Slot {
    file: types::Fd,
    block: Block,
    /// Where this slot's next append goes, in a job that gives each slot its own file.
    file_end: u64,
    is_syncing: bool,
    started: Instant,
}

struct Queue {
    ring: IoUring,
    slots: Vec<Slot>,
    access: Access,
    in_flight: usize,
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.in_flight > 0 {
            std::mem::forget(std::mem::take(&mut self.slots));
        }
    }
}

impl Queue {
    fn new(files: &[File], job: Job, depth: u32) -> Result<Self, RingRefused> {
        let ring = IoUring::new(depth)?;
        // Syncs run on the kernel's workers, of which a ring has four for each CPU by default.
        // Before Linux 5.15 that limit cannot be raised.
        let _ = ring.submitter().register_iowq_max_workers(&mut [depth, 0]);
        let block = Block::random(job.block_bytes());
        let slots = files.iter().cycle().take(depth as usize).map(|file| Slot {
            file: types::Fd(file.as_raw_fd()),
            block: block.clone(),
            file_end: 0,
            is_syncing: false,
            started: Instant::now(),
        });
        Ok(Self { ring, slots: slots.collect(), access: job.access, in_flight: 0 })
    }

    /// Queues an idle slot's read or write at `offset`, or its append.
    fn start(&mut self, index: usize, offset: u64) {
        let slot = &mut self.slots[index];
        if self.access != Access::Read {
            slot.block.make_unique();
        }
        let bytes = slot.block.bytes();
        let (pointer, size) = (bytes.as_mut_ptr(), bytes.len() as u32);
        let entry = match self.access {
            Access::Read => opcode::Read::new(slot.file, pointer, size).offset(offset).build(),
            Access::Write => opcode::Write::new(slot.file, pointer, size).offset(offset).build(),
            Access::Sync => {
                opcode::Write::new(slot.file, pointer, size).offset(slot.file_end).build()
            }
        };
        slot.file_end += u64::from(size);
        (slot.is_syncing, slot.started) = (false, Instant::now());
        self.push(index, entry);
    }

    fn push(&mut self, index: usize, entry: squeue::Entry) {
        // SAFETY: the entry points at most into its slot's block, which is not touched again until
        // the entry's completion is reaped, and is leaked if that never happens.
        let pushed = unsafe { self.ring.submission().push(&entry.user_data(index as u64)) };
        pushed.expect("the ring has an entry for each slot");
        self.in_flight += 1;
    }

    /// Submits what is queued, waits for a completion, and reaps each slot's index and result.
    fn wait(&mut self, reaped: &mut Vec<(usize, i32)>) -> io::Result<()> {
        match self.ring.submit_and_wait(1) {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        reaped.clear();
        reaped.extend(self.ring.completion().map(|it| (it.user_data() as usize, it.result())));
        self.in_flight -= reaped.len();
        Ok(())
    }

    /// Handles a completion. Returns when the slot's operation started, or `None` if the operation
    /// goes on to an fdatasync.
    fn complete(&mut self, index: usize, result: i32) -> io::Result<Option<Instant>> {
        let slot = &mut self.slots[index];
        let moved = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))?;
        if slot.is_syncing {
            return Ok(Some(slot.started));
        }
        let size = slot.block.bytes().len();
        if moved != size {
            return Err(io::Error::other(format!("a request moved only {moved} of {size} bytes")));
        }
        if self.access != Access::Sync {
            return Ok(Some(slot.started));
        }
        slot.is_syncing = true;
        let sync = opcode::Fsync::new(slot.file).flags(types::FsyncFlags::DATASYNC).build();
        self.push(index, sync);
        Ok(None)
    }
}

/// Runs a job until its pass over `span_bytes` of each file or its time ends, but for at least one
/// operation in each slot. An append and its fdatasync are timed together.
pub fn run(
    files: &[File],
    job: Job,
    depth: u32,
    span_bytes: u64,
    time: Duration,
) -> anyhow::Result<Measurement> {
    let mut queue = Queue::new(files, job, depth)?;
    let mut offsets = offsets(job, span_bytes * files.len() as u64);
    let (mut reaped, mut failure) = (Vec::with_capacity(depth as usize), None);
    let mut recorder = Recorder::start(time)?;
    for (index, offset) in (0..depth as usize).zip(&mut offsets) {
        queue.start(index, offset);
    }
    while queue.in_flight > 0 {
        queue.wait(&mut reaped)?;
        let now = Instant::now();
        let is_over = recorder.is_over(now);
        for &(index, result) in &reaped {
            match queue.complete(index, result) {
                Ok(Some(started)) => recorder.record(now - started)?,
                Ok(None) => continue,
                Err(error) => failure = failure.or(Some(error)),
            }
            if !is_over
                && failure.is_none()
                && let Some(offset) = offsets.next()
            {
                queue.start(index, offset);
            }
        }
    }
    Ok(failure.map_or_else(|| recorder.finish(job.block_bytes()), Err)?)
}
