//! Request memory. A buffer counts against its pool until the last `Bytes` that shares it is
//! dropped, on whichever thread, and is then used again.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use crossbeam_queue::SegQueue;

pub(crate) const SMALLEST: usize = 4 << 10;
pub(crate) const LARGEST_KEPT: usize = 4 << 20;
const CLASSES: usize = (LARGEST_KEPT / SMALLEST).ilog2() as usize + 1;

#[derive(Default)]
struct Shared {
    lent_bytes: AtomicUsize,
    returned: SegQueue<Vec<u8>>,
}

#[derive(Default)]
pub(crate) struct Pool {
    shared: Arc<Shared>,
    /// Spare buffers by size class. The last buffer returned is the first reused, while it is still
    /// in the CPU cache.
    spare: [Vec<Vec<u8>>; CLASSES],
    spare_bytes: usize,
    max_spare_bytes: usize,
    was_used: bool,
}

pub(crate) struct Buffer {
    pub bytes: Vec<u8>,
    pool: Arc<Shared>,
}

/// The capacity of a buffer that is asked to hold `size` bytes.
pub(crate) fn capacity_for(size: usize) -> usize {
    if size > LARGEST_KEPT { size } else { size.max(SMALLEST).next_power_of_two() }
}

fn class(capacity: usize) -> usize {
    (capacity / SMALLEST).ilog2() as usize
}

impl Pool {
    pub fn new(max_spare_bytes: usize) -> Self {
        Self { max_spare_bytes, ..Self::default() }
    }

    pub fn lent_bytes(&self) -> usize {
        self.shared.lent_bytes.load(Ordering::Relaxed)
    }

    /// A buffer for `size` bytes that starts with `contents`, or `None` if memory has run out.
    pub fn lend(&mut self, size: usize, contents: &[u8]) -> Option<Buffer> {
        self.collect();
        self.was_used = true;
        let capacity = capacity_for(size);
        let spare = (capacity <= LARGEST_KEPT).then(|| self.spare[class(capacity)].pop());
        let mut bytes = spare.flatten().unwrap_or_default();
        self.spare_bytes -= bytes.capacity();
        bytes.clear();
        bytes.try_reserve_exact(capacity).ok()?;
        bytes.extend_from_slice(contents);
        self.shared.lent_bytes.fetch_add(bytes.capacity(), Ordering::Relaxed);
        Some(Buffer { bytes, pool: self.shared.clone() })
    }

    fn collect(&mut self) {
        while let Some(bytes) = self.shared.returned.pop() {
            if self.spare_bytes + bytes.capacity() <= self.max_spare_bytes {
                self.spare_bytes += bytes.capacity();
                self.spare[class(bytes.capacity())].push(bytes);
            }
        }
    }

    /// Frees the spare buffers if none was wanted since the last call.
    pub fn shrink_if_idle(&mut self) {
        self.collect();
        if !std::mem::take(&mut self.was_used) {
            (self.spare, self.spare_bytes) = Default::default();
        }
    }
}

impl Buffer {
    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.lent_bytes.fetch_sub(self.capacity(), Ordering::Relaxed);
        if self.capacity() <= LARGEST_KEPT {
            self.pool.returned.push(std::mem::take(&mut self.bytes));
        }
    }
}

/// Keeps the allocator from reserving 64 MiB of address space for each thread, at some cost in
/// speed. Where address space is limited, call this before starting any thread.
pub fn spare_address_space() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this sets one of the allocator's parameters, and takes no pointer.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
