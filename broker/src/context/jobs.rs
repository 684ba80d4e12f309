//! A shard's jobs on worker threads. Each log directory has pools and queues of its own, so that a
//! hung disk uses up only its own.

use std::collections::VecDeque;
use std::path::PathBuf;

use penstock_core::{Millis, PartitionId};

use super::Context;
use crate::message::{JobResult, Message, Pool, ReplyTo, ShardMessage, Slot};
use crate::outbox::Job;

/// How many urgent jobs one replica may have running, so that a stuck file leaves threads free.
const MAX_URGENT_PER_REPLICA: usize = 3;
/// A shard has one request in flight to each source broker that it copies from.
pub const MAX_LINK_JOBS: usize = 128;

/// How many jobs a shard may have running in a pool, for one log directory. A job may hold a
/// descriptor until the shard has handled its result.
fn max_running(pool: Pool) -> usize {
    match pool {
        Pool::Link => MAX_LINK_JOBS,
        Pool::Urgent | Pool::Download => 32,
        Pool::Background | Pool::Cold => 16,
        Pool::Passwords | Pool::Upload => 4,
        Pool::Provider | Pool::Compute | Pool::LargeResponses | Pool::Health => 2,
        Pool::Validation | Pool::Monitoring | Pool::Copy => 1,
    }
}

pub(crate) struct Jobs {
    /// The queues of the jobs that use no log directory, and then those of each directory.
    queues: Vec<[Queue; Pool::COUNT]>,
    pub running: Vec<RunningJob>,
    last: u64,
    max_cold_per_replica: usize,
}

#[derive(Default)]
struct Queue {
    running: usize,
    waiting: VecDeque<(RunningJob, Job)>,
}

#[derive(Clone, Copy)]
pub(crate) struct RunningJob {
    number: u64,
    pub pool: Pool,
    pub log_dir: Option<usize>,
    /// The replica that the job works for.
    pub slot: Option<Slot>,
    pub started_ms: Millis,
    /// How late the job's replica has been told that the job is.
    pub lateness: Lateness,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lateness {
    OnTime,
    /// A background job has taken `log.io.timeout.ms`, so other replicas should not wait for it.
    Long,
    /// Readers should not wait for the job.
    Slow,
    /// The job counts as stuck.
    Overdue,
}

impl Jobs {
    pub fn new(log_dirs: usize, cold_readers: usize) -> Self {
        let queues = (0..=log_dirs).map(|_| Default::default()).collect();
        let max_cold_per_replica = (cold_readers * 3 / 4).max(1);
        Self { queues, running: Vec::new(), last: 0, max_cold_per_replica }
    }

    fn queue(&self, job: &RunningJob) -> &Queue {
        &self.queues[job.log_dir.map_or(0, |dir| dir + 1)][job.pool as usize]
    }

    fn queue_mut(&mut self, job: &RunningJob) -> &mut Queue {
        &mut self.queues[job.log_dir.map_or(0, |dir| dir + 1)][job.pool as usize]
    }

    fn may_start(&self, job: &RunningJob) -> bool {
        let share = match job.pool {
            Pool::Urgent if job.slot.is_some() => MAX_URGENT_PER_REPLICA,
            Pool::Cold => self.max_cold_per_replica,
            _ => usize::MAX,
        };
        let alike = self.running.iter().filter(|it| (it.pool, it.slot) == (job.pool, job.slot));
        self.queue(job).running < max_running(job.pool) && alike.count() < share
    }

    fn create(
        &mut self,
        pool: Pool,
        (log_dir, replica): (Option<usize>, Option<(Slot, PartitionId)>),
        work: impl FnOnce() -> JobResult + Send + 'static,
    ) -> (RunningJob, Job) {
        self.last += 1;
        let (number, (slot, partition), lateness) = (self.last, replica.unzip(), Lateness::OnTime);
        let run = Box::new(move || Message(ShardMessage::JobDone(number, Box::new(work()))));
        let running = RunningJob { number, pool, log_dir, slot, started_ms: 0, lateness };
        (running, Job { pool, log_dir, partition, run })
    }
}

impl Context {
    /// Runs `work`, which uses no log directory, and delivers its result to `reply_to` on this
    /// shard.
    pub fn offload(
        &mut self,
        pool: Pool,
        reply_to: ReplyTo,
        work: impl FnOnce() -> Box<dyn std::any::Any + Send> + Send + 'static,
    ) {
        self.run_apart(pool, move || JobResult::Offloaded(reply_to, work()));
    }

    /// Runs `work`, which uses no log directory.
    pub fn run_apart(&mut self, pool: Pool, work: impl FnOnce() -> JobResult + Send + 'static) {
        let job = self.jobs.create(pool, (None, None), work);
        self.enqueue(job);
    }

    /// Runs `work` on a thread of a log directory, now or when fewer of the pool's jobs are running.
    pub fn run(
        &mut self,
        pool: Pool,
        log_dir: usize,
        replica: Option<(Slot, PartitionId)>,
        work: impl FnOnce() -> JobResult + Send + 'static,
    ) {
        let job = self.jobs.create(pool, (Some(log_dir), replica), work);
        self.enqueue(job);
    }

    /// Removes a directory in one of the log directories, with its files.
    pub fn remove_dir(&mut self, dir: PathBuf) {
        let disk = self.node.disk.clone();
        self.run(Pool::Background, self.node.log_dir_of(&dir), None, move || {
            disk.remove(&dir).unwrap_or_else(|error| tracing::warn!("{error}"));
            JobResult::Nothing
        });
    }

    fn enqueue(&mut self, job: (RunningJob, Job)) {
        match self.jobs.may_start(&job.0) {
            true => self.dispatch(job),
            false => self.jobs.queue_mut(&job.0).waiting.push_back(job),
        }
    }

    fn dispatch(&mut self, (running, job): (RunningJob, Job)) {
        self.jobs.queue_mut(&running).running += 1;
        self.jobs.running.push(RunningJob { started_ms: self.now.steady_ms, ..running });
        self.out.jobs.push(job);
        if running.log_dir.is_some() {
            self.schedule_io_check();
        }
    }

    /// How many jobs that use no log directory wait for `pool`.
    pub fn jobs_waiting(&self, pool: Pool) -> usize {
        self.jobs.queues[0][pool as usize].waiting.len()
    }

    /// How many jobs that use no log directory are running in `pool`.
    pub fn jobs_running(&self, pool: Pool) -> usize {
        self.jobs.queues[0][pool as usize].running
    }

    pub fn job_returned(&mut self, number: u64) -> RunningJob {
        let at = self.jobs.running.iter().position(|job| job.number == number);
        let job = self.jobs.running.swap_remove(at.expect("a job returns once"));
        self.jobs.queue_mut(&job).running -= 1;
        let next = self.jobs.queue(&job).waiting.iter().position(|it| self.jobs.may_start(&it.0));
        if let Some(next) = next.and_then(|at| self.jobs.queue_mut(&job).waiting.remove(at)) {
            self.dispatch(next);
        }
        job
    }
}
