//! A node's worker threads. Each log directory has its own, so that a hung disk holds up no other.

use std::io;

use penstock_broker::{Capacity, MAX_LINK_JOBS, Pool};
use penstock_config::{IoBackend, NodeConfig};
use penstock_net::ThreadPool;

/// Each shard's share of a directory's writers. A write that syncs holds its thread until it is done.
const WRITERS_PER_SHARD: usize = 8;
/// More threads than this on one device only lengthen its queue.
const MAX_THREADS_PER_DEVICE: usize = 64;
/// How many replicas are copied into one log directory at once.
const MAX_COPIES_PER_DEVICE: usize = 2;

pub(crate) struct Pools {
    urgent: ThreadPool,
    validation: ThreadPool,
    passwords: ThreadPool,
    provider: ThreadPool,
    compute: ThreadPool,
    large_responses: ThreadPool,
    monitoring: ThreadPool,
    links: ThreadPool,
    /// The threads that upload and those that download, if tiered storage is on.
    bucket: Option<(ThreadPool, ThreadPool)>,
    /// In the order of `log.dirs`.
    pub dirs: Vec<DirPools>,
}

pub(crate) struct DirPools {
    urgent: ThreadPool,
    background: ThreadPool,
    cold: ThreadPool,
    health: ThreadPool,
    copy: ThreadPool,
    pub writeback: ThreadPool,
    pub allocation: ThreadPool,
    /// The threads that append for a shard that has no ring, and for every shard of a node with several
    /// log directories. There, a shard that wrote to a hung disk itself would stop. Its ring is no help,
    /// since the kernel queues a thread's buffered writes by a 6-bit hash of the inode, whatever the
    /// device.
    pub writers: Option<ThreadPool>,
}

impl Pools {
    pub fn start(config: &NodeConfig, capacity: &Capacity) -> io::Result<Self> {
        let shards = capacity.shards;
        let urgent = shards.clamp(8, MAX_THREADS_PER_DEVICE);
        // A shard may have two jobs in each of these pools, but they need a core to make progress.
        let computing = shards + shards.min(8);
        let has_sasl = config.listeners.iter().any(|listener| listener.security.sasl.is_some());
        let dirs = if config.is_broker { config.log_dirs.len() } else { 0 };
        let start_dir = |dir| {
            let pool = |name, threads| ThreadPool::start(&format!("{name}-{dir}"), threads);
            Ok(DirPools {
                urgent: pool("helper", urgent)?,
                // Compactions and the shards' checkpoints may each run for a long time.
                background: pool("background", capacity.compactions + shards.min(16) + 1)?,
                cold: match config.has_backfill_protection {
                    true => ThreadPool::start_low_priority(
                        &format!("cold-{dir}"),
                        capacity.cold_readers,
                    )?,
                    false => pool("cold", capacity.cold_readers)?,
                },
                // Each shard may have a probe and a measurement running. A probe that had to queue
                // would make a slow directory look hung.
                health: pool("health", 2 * shards)?,
                copy: pool("copy", if dirs > 1 { MAX_COPIES_PER_DEVICE } else { 0 })?,
                writeback: pool("writeback", shards.div_ceil(4))?,
                allocation: pool("allocation", shards.div_ceil(4))?,
                writers: (dirs > 1 || config.io_backend != IoBackend::IoUring)
                    .then(|| {
                        pool("writer", (WRITERS_PER_SHARD * shards).min(MAX_THREADS_PER_DEVICE))
                    })
                    .transpose()?,
            })
        };
        let start_bucket = || {
            let upload = ThreadPool::start_with(
                "upload",
                (4 * shards).min(16),
                penstock_host::lower_priority_for_bulk,
            )?;
            io::Result::Ok((
                upload,
                ThreadPool::start_low_priority("download", (32 * shards).min(128))?,
            ))
        };
        let with_oauth =
            config.listeners.iter().filter_map(|it| it.security.sasl.as_ref()?.oauth.as_ref());
        let hashers = if has_sasl { shards.div_ceil(4).max(1) } else { 0 };
        Ok(Self {
            urgent: ThreadPool::start("worker", urgent)?,
            validation: ThreadPool::start("checker", shards)?,
            passwords: ThreadPool::start("passwords", hashers)?,
            provider: ThreadPool::start("provider", with_oauth.count())?,
            compute: ThreadPool::start_low_priority("compute", computing)?,
            large_responses: ThreadPool::start_low_priority("responses", computing)?,
            monitoring: ThreadPool::start_low_priority("reports", 1)?,
            links: ThreadPool::start("link", MAX_LINK_JOBS * shards)?,
            bucket: config.remote.url.as_ref().map(|_| start_bucket()).transpose()?,
            dirs: (0..dirs).map(start_dir).collect::<io::Result<_>>()?,
        })
    }

    /// The threads for a job that uses the log directory with this index, or none.
    pub fn get(&self, pool: Pool, log_dir: Option<usize>) -> &ThreadPool {
        match (pool, log_dir.map(|index| &self.dirs[index])) {
            (Pool::Validation, _) => &self.validation,
            (Pool::Passwords, _) => &self.passwords,
            (Pool::Provider, _) => &self.provider,
            (Pool::Compute, _) => &self.compute,
            (Pool::LargeResponses, _) => &self.large_responses,
            (Pool::Monitoring, _) => &self.monitoring,
            (Pool::Link, _) => &self.links,
            (Pool::Upload, _) if let Some((upload, _)) = &self.bucket => upload,
            (Pool::Download, _) if let Some((_, download)) = &self.bucket => download,
            (Pool::Upload | Pool::Download, _) | (_, None) => &self.urgent,
            (Pool::Urgent, Some(dir)) => &dir.urgent,
            (Pool::Background, Some(dir)) => &dir.background,
            (Pool::Cold, Some(dir)) => &dir.cold,
            (Pool::Health, Some(dir)) => &dir.health,
            (Pool::Copy, Some(dir)) => &dir.copy,
        }
    }
}
