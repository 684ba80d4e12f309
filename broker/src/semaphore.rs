//! A count that all shards draw from, without waiting.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Debug)]
pub(crate) struct Semaphore(Arc<AtomicUsize>);

/// Part of a [`Semaphore`]'s count, which goes back when this value is dropped.
pub(crate) struct Permits {
    free: Arc<AtomicUsize>,
    count: usize,
}

impl Semaphore {
    pub fn new(count: usize) -> Self {
        Self(Arc::new(AtomicUsize::new(count)))
    }

    pub fn try_acquire(&self, count: usize) -> Option<Permits> {
        let mut permits = Permits { free: self.0.clone(), count: 0 };
        permits.try_resize(count).then_some(permits)
    }
}

impl Permits {
    /// Returns false, and keeps the present count, if too few are free.
    pub fn try_resize(&mut self, count: usize) -> bool {
        let left = |free: usize| (free + self.count).checked_sub(count);
        let fits = count == self.count || self.free.try_update(Relaxed, Relaxed, left).is_ok();
        if fits {
            self.count = count;
        }
        fits
    }
}

impl Drop for Permits {
    fn drop(&mut self) {
        self.try_resize(0);
    }
}
