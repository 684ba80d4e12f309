//! A log in a temporary directory: appending through a ring, and finding an offset.

use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use io_uring::{IoUring, squeue};
use penstock_config::TopicConfig;
use penstock_core::batch::{Batch, BatchBuilder};
use penstock_core::{Codec, LeaderEpoch, Offset, TopicId, Uuid};
use penstock_storage::disk::RealDisk;
use penstock_storage::log::{Log, ReadRequest};
use penstock_storage::ring::RingWrites;
use tempfile::TempDir;

/// The most bytes appended to one log, so that a long measurement does not fill the disk.
const LOG_BYTES: usize = 64 << 20;

struct Rig {
    log: Log,
    config: TopicConfig,
    ring: IoUring,
    writes: RingWrites<()>,
    _dir: TempDir,
}

fn batch(size: usize) -> Batch {
    BatchBuilder::default().record(0, None, Some(&vec![7; size])).build(Codec::None)
}

fn submit(ring: &mut IoUring, entry: squeue::Entry, tag: u64) {
    // SAFETY: `RingWrites` keeps the memory that the entry points to until it has completed.
    unsafe { ring.submission().push(&entry.user_data(tag)) }.unwrap();
}

impl Rig {
    fn new() -> Self {
        let (dir, config) = (TempDir::new().unwrap(), TopicConfig::default());
        let (path, topic) = (dir.path().join("events-0"), TopicId(Uuid([7; 16])));
        let mut log =
            Log::open(Arc::new(RealDisk), &path, topic, &config, Default::default()).unwrap();
        while let Some(work) = log.prepare(Some(&batch(1).header), &config, false, 0) {
            log.prepared(work.run().unwrap());
        }
        Self {
            log,
            config,
            ring: IoUring::new(8).unwrap(),
            writes: RingWrites::default(),
            _dir: dir,
        }
    }

    fn append(&mut self, mut batch: Batch) {
        let Self { log, config, ring, writes, .. } = self;
        batch.header.assign(log.end(), LeaderEpoch(0));
        log.stage(batch, config, 0);
        writes.start((), log.begin_write(config, false).unwrap(), |e, tag| submit(ring, e, tag));
        loop {
            ring.submit_and_wait(1).unwrap();
            let done = ring.completion().next().unwrap();
            let step =
                writes.complete(done.user_data(), done.result(), |e, tag| submit(ring, e, tag));
            if let Some(((), write, outcome)) = step {
                return log.end_write(write, outcome).unwrap();
            }
        }
    }
}

/// Measures one write at a time, from staging until the batch is in the page cache.
fn append(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("append");
    for size in [1 << 10, 16 << 10, 128 << 10] {
        let (batch, per_log) = (batch(size), LOG_BYTES / size);
        let fill = |count: usize| {
            let (mut rig, start) = (Rig::new(), Instant::now());
            (0..count).for_each(|_| rig.append(batch.clone()));
            start.elapsed()
        };
        group.throughput(Throughput::Bytes(batch.size() as u64));
        group.bench_function(size.to_string(), |b| {
            b.iter_custom(|count| {
                let starts = (0..count as usize).step_by(per_log);
                starts.map(|start| fill(per_log.min(count as usize - start))).sum::<Duration>()
            });
        });
    }
}

/// Measures finding a random offset's position: the sparse index, then a scan of cached headers.
fn index_lookup(criterion: &mut Criterion) {
    let (mut rig, batch, mut rng) = (Rig::new(), batch(1 << 10), fastrand::Rng::with_seed(1));
    (0..LOG_BYTES / batch.size()).for_each(|_| rig.append(batch.clone()));
    let (below, interval) = (rig.log.end(), rig.config.index_interval_bytes);
    criterion.bench_function("index-lookup", |b| {
        b.iter(|| {
            let offset = Offset(rng.i64(0..below.0));
            let wanted = ReadRequest { offset, below, max_bytes: 16 << 10, at_least_one: true };
            rig.log.read_blocking(wanted, interval, 0).unwrap()
        });
    });
}

criterion_group!(benches, append, index_lookup);
criterion_main!(benches);
