//! A small pool of plain threads, for what would block a shard.

use std::io;

use crossbeam_channel::Sender;

type Job = Box<dyn FnOnce() + Send>;

const STACK_BYTES: usize = 1 << 20;

/// The threads end with the last clone. Callers bound how many jobs they have out.
#[derive(Clone)]
pub struct Helpers(Sender<Job>);

impl Helpers {
    pub fn start(name: &str, threads: usize) -> io::Result<Self> {
        Self::start_with(name, threads, || {})
    }

    /// Threads that give way to the shards on a core, and to other work on a device.
    pub fn start_humble(name: &str, threads: usize) -> io::Result<Self> {
        Self::start_with(name, threads, give_way)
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
        self.0.send(Box::new(job)).expect("helpers outlive their senders");
    }
}

/// Lowers the calling thread's priority, but not so far that it starves. A refusal costs only latency.
pub fn give_way() {
    const NICENESS: i32 = 5;
    /// For one thread, the lowest level of the best-effort class.
    const IO_PRIORITY: (i32, i32) = (1, 2 << 13 | 7);
    // SAFETY: a scheduling parameter is plain numbers. It outlives the call that points to it, and
    // the others take no pointer.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        libc::nice(NICENESS);
        libc::syscall(libc::SYS_ioprio_set, IO_PRIORITY.0, 0, IO_PRIORITY.1);
    }
}
