//! A small pool of worker threads, for work that would block a shard.

use std::io;

use crossbeam_channel::Sender;

type Job = Box<dyn FnOnce() + Send>;

const STACK_BYTES: usize = 1 << 20;

/// The threads end when the last clone is dropped. Callers bound how many jobs they have queued.
#[derive(Clone)]
pub struct ThreadPool(Sender<Job>);

impl ThreadPool {
    pub fn start(name: &str, threads: usize) -> io::Result<Self> {
        Self::start_with(name, threads, || {})
    }

    /// Starts threads that yield to the shards on a core, and to other work on a device.
    pub fn start_low_priority(name: &str, threads: usize) -> io::Result<Self> {
        Self::start_with(name, threads, penstock_host::lower_priority)
    }

    fn start_with(name: &str, threads: usize, prepare: fn()) -> io::Result<Self> {
        let (sender, receiver) = crossbeam_channel::unbounded::<Job>();
        for index in 0..threads {
            let jobs = receiver.clone();
            let thread = std::thread::Builder::new().name(format!("{name}-{index}"));
            thread.stack_size(STACK_BYTES).spawn(move || {
                prepare();
                jobs.into_iter().for_each(|job| job());
            })?;
        }
        Ok(Self(sender))
    }

    /// Jobs start in the order given, so a pool of one thread also finishes them in order.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        self.0.send(Box::new(job)).expect("worker threads outlive their senders");
    }
}
