//! A small pool of worker threads, for work that would block a shard. A pool starts with one thread.
//! A worker that takes a job and leaves none idle starts another, so no shard ever starts a thread.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_channel::{Receiver, Sender};

type Job = Box<dyn FnOnce() + Send>;

const STACK_BYTES: usize = 1 << 20;

/// The threads end when the last clone is dropped. Callers bound how many jobs they have queued.
#[derive(Clone)]
pub struct ThreadPool(Sender<Job>);

struct Workers {
    name: String,
    jobs: Receiver<Job>,
    /// Runs in the first thread. The others inherit what it sets.
    prepare: fn(),
    max_threads: usize,
    started: AtomicUsize,
    idle: AtomicUsize,
}

impl ThreadPool {
    pub fn start(name: &str, max_threads: usize) -> io::Result<Self> {
        Self::start_with(name, max_threads, || {})
    }

    /// Starts a pool whose threads yield to the shards on a core, and to other work on a device.
    pub fn start_low_priority(name: &str, max_threads: usize) -> io::Result<Self> {
        Self::start_with(name, max_threads, penstock_host::lower_priority)
    }

    /// Each thread calls `prepare` as it starts.
    pub fn start_with(name: &str, max_threads: usize, prepare: fn()) -> io::Result<Self> {
        let ((sender, jobs), (started, idle)) =
            (crossbeam_channel::unbounded(), Default::default());
        Arc::new(Workers { name: name.into(), jobs, prepare, max_threads, started, idle })
            .grow()?;
        Ok(Self(sender))
    }

    /// Jobs start in the order given, so a pool of one thread also finishes them in order.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        self.0.send(Box::new(job)).expect("worker threads outlive their senders");
    }
}

impl Workers {
    /// Starts another thread, unless the pool is full.
    fn grow(self: Arc<Self>) -> io::Result<()> {
        let next = |count| (count < self.max_threads).then_some(count + 1);
        let Ok(index) = self.started.fetch_update(Relaxed, Relaxed, next) else { return Ok(()) };
        self.idle.fetch_add(1, Relaxed);
        let thread = std::thread::Builder::new().name(format!("{}-{index}", self.name));
        let workers = self.clone();
        thread.stack_size(STACK_BYTES).spawn(move || workers.work(index)).map(drop).inspect_err(
            |_| {
                self.idle.fetch_sub(1, Relaxed);
                self.started.fetch_sub(1, Relaxed);
            },
        )
    }

    fn work(self: Arc<Self>, index: usize) {
        if index == 0 {
            (self.prepare)();
        }
        for job in &self.jobs {
            if self.idle.fetch_sub(1, Relaxed) == 1 {
                // If no thread can be started, the pool goes on with those that it has.
                _ = self.clone().grow();
            }
            job();
            self.idle.fetch_add(1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn a_pool_grows_until_as_many_jobs_as_its_limit_run_at_once() {
        let (pool, all) = (ThreadPool::start("test", 3).unwrap(), Arc::new(Barrier::new(3)));
        let (report, names) = crossbeam_channel::unbounded();
        for _ in 0..9 {
            let (all, report) = (all.clone(), report.clone());
            pool.run(move || {
                all.wait();
                report.send(std::thread::current().name().unwrap().to_string()).unwrap();
            });
        }
        let names: std::collections::BTreeSet<_> = names.iter().take(9).collect();
        assert!(names.iter().eq(["test-0", "test-1", "test-2"]));
    }

    #[test]
    fn the_threads_of_a_low_priority_pool_have_the_same_niceness() {
        let pool = ThreadPool::start_low_priority("test", 3).unwrap();
        let (all, (report, values)) = (Arc::new(Barrier::new(3)), crossbeam_channel::unbounded());
        for _ in 0..3 {
            let (all, report) = (all.clone(), report.clone());
            pool.run(move || {
                all.wait();
                let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
                report.send(stat.split(' ').nth(18).unwrap().to_string()).unwrap();
            });
        }
        let values: std::collections::BTreeSet<_> = values.iter().take(3).collect();
        assert_eq!(values.len(), 1, "{values:?}");
    }
}
