//! The broker that the profile measures, with its backlog. Only the backlog's files are ever
//! evicted from the page cache.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use penstock_client::records::{Producer, Record};
use penstock_client::units::show_size;
use penstock_client::{Client, NewTopic, Position, TopicPartition};
use penstock_core::Endpoint;
use penstock_host::check_interrupt;
use penstock_host::cpus::set_affinity;
use penstock_host::local_cluster::Signal;
use penstock_host::process::Usage;
use penstock_storage::disk::{Access, Disk, File, RealDisk};
use penstock_tuning::cache::{Hits, fetch_report};

use super::reader::{self, Reader};
use super::{HOT_BYTES, MIB, Reads};
use crate::Cores;
use crate::results::LatencyHistogram;
use crate::temp_cluster::{TempCluster, free_addresses};

pub(super) const TOPIC: &str = "backlog";
pub const RECORD_BYTES: usize = 1 << 10;
const RECORDS_PER_BATCH: u64 = 126;
const STEP_INTERVAL: Duration = Duration::from_secs(30);
const RESCAN_PAUSE: Duration = Duration::from_millis(1);
const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct ProfiledBroker {
    cluster: TempCluster,
    pub address: Endpoint,
    http: Endpoint,
    pub records: i64,
}

/// Fails unless `dir` has room for `bytes`. `advice` says how to write less.
pub(super) fn check_space(dir: &Path, bytes: u64, advice: &str) -> Result<()> {
    let free = RealDisk.space(TempCluster::empty(dir)?.dir())?.free_bytes;
    ensure!(
        bytes <= free / 4 * 3,
        "the profile writes {}, and {} has {} free. {advice}, or choose another --data-dir",
        show_size(bytes),
        dir.display(),
        show_size(free)
    );
    Ok(())
}

impl ProfiledBroker {
    /// Starts a broker without a backlog.
    pub fn start(dir: &Path, cores: &Cores, settings: &[(String, String)]) -> Result<Self> {
        let mut cluster = TempCluster::empty(dir)?;
        set_affinity(&cores.generator)?;
        let http = free_addresses(1)?.remove(0);
        let overrides = [&[("http.listener".into(), http.to_string())], settings].concat();
        let address = cluster.start_combined(1, &cores.brokers, &overrides)?.remove(0);
        Ok(Self { cluster, address, http, records: 0 })
    }

    pub fn client(&self) -> Result<Client> {
        Ok(Client::connect(std::slice::from_ref(&self.address), TIMEOUT)?)
    }

    /// Writes the backlog, and passes `step` its progress if that takes long.
    pub fn fill(&mut self, bytes: u64, step: &mut dyn FnMut(&str)) -> Result<()> {
        let batches = bytes.div_ceil(RECORDS_PER_BATCH * RECORD_BYTES as u64);
        self.records = (batches * RECORDS_PER_BATCH) as i64;
        let mut client = self.client()?;
        let (name, partitions, replication_factor) = (TOPIC.into(), Some(1), Some(1));
        let topic = NewTopic { name, partitions, replication_factor, configs: Vec::new() };
        client.create_topic(&topic)?;
        let mut producer = Producer::new(client, TOPIC, None)?;
        // The values are random, so that a filesystem cannot compress them.
        let mut values = vec![0; RECORD_BYTES * RECORDS_PER_BATCH as usize];
        fastrand::fill(&mut values);
        let values = bytes::Bytes::from(values);
        let mut last_step = Instant::now();
        for batch in 0..batches {
            check_interrupt()?;
            if last_step.elapsed() > STEP_INTERVAL {
                step(&format!("{}% of the backlog is written", 100 * batch / batches));
                last_step = Instant::now();
            }
            let timestamp_ms = jiff::Timestamp::now().as_millisecond();
            for value in values.chunks(RECORD_BYTES).map(|value| Some(values.slice_ref(value))) {
                producer.push(Record { timestamp_ms, value, ..Record::default() });
            }
            producer.flush()?;
        }
        // Dirty pages cannot be evicted.
        self.segments()?.iter().try_for_each(|(file, _)| Ok(file.sync()?))
    }

    /// The backlog's segment files in offset order, each with its size.
    fn segments(&self) -> Result<Vec<(File, u64)>> {
        let dir = self.cluster.dir().join("node-1").join(format!("{TOPIC}-0"));
        let open = || {
            let paths = fs::read_dir(&dir)?.map(|entry| Ok(entry?.path()));
            let mut paths = paths.collect::<std::io::Result<Vec<PathBuf>>>()?;
            paths.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
            paths.sort();
            let sized = |path: &PathBuf| {
                Ok((RealDisk.open(path, Access::Read)?, fs::metadata(path)?.len()))
            };
            paths.iter().map(sized).collect::<Result<_>>()
        };
        open().with_context(|| format!("cannot open the segments in {}", dir.display()))
    }

    pub fn evict(&self) -> Result<()> {
        self.segments()?.iter().for_each(|(file, size)| file.evict(0..*size));
        Ok(())
    }

    /// Reads the start of the backlog into the page cache, and returns the offset where that part
    /// ends.
    fn warm(&self) -> Result<i64> {
        self.evict()?;
        let (file, size) = self.segments()?.swap_remove(0);
        file.warm(0, size.min(HOT_BYTES + 2 * reader::FETCH_BYTES as u64) as usize)?;
        Ok(self.records.min((HOT_BYTES / (RECORD_BYTES as u64 + 16)) as i64))
    }

    pub fn restart(&mut self, send_path: &str) -> Result<()> {
        self.cluster.processes.terminate(1, Signal::SIGTERM);
        self.cluster.set(1, "fetch.send.path", send_path);
        self.cluster.start(&[1])?;
        self.client()?.list_offsets(&[TopicPartition::new(TOPIC, 0)], Position::Latest)?;
        Ok(())
    }

    pub fn pids(&self) -> Vec<i32> {
        self.cluster.processes.pids()
    }

    /// Runs `work`, and returns its result with each client id's cache hit rate during the work.
    pub fn with_hit_rates<T, const N: usize>(
        &self,
        clients: [&str; N],
        work: impl FnOnce() -> Result<T>,
    ) -> Result<(T, [Option<f64>; N])> {
        let counts = || {
            // The broker reuses a scan for a while, and only one that began after now has every read.
            let asked = Instant::now();
            let report = loop {
                let waited = asked.elapsed().as_secs_f64();
                match fetch_report(&self.http, None, 0, TIMEOUT)? {
                    report if report.age_seconds <= waited => break report,
                    _ => std::thread::sleep(RESCAN_PAUSE),
                }
            };
            anyhow::Ok(clients.map(|id| {
                let found = report.clients.iter().find(|client| client.client_id == id);
                found.map_or([0; 2], |it| [it.hits.cache_bytes, it.hits.disk_bytes])
            }))
        };
        let (before, outcome, after) = (counts()?, work()?, counts()?);
        let hit_rate = |at: usize| Hits::new(after[at], Some(before[at])).recent_hit_rate;
        Ok((outcome, std::array::from_fn(hit_rate)))
    }

    /// Reads the backlog repeatedly for `duration`. Only the fetches are timed.
    pub fn read(&self, send_path: &'static str, is_hot: bool, duration: Duration) -> Result<Reads> {
        let end = if is_hot { self.warm()? } else { self.records };
        let (mut usage, mut latencies) = (Usage::of(&self.pids()), LatencyHistogram::empty());
        let (mut bytes, mut spent, mut cpu_seconds) = (0, Duration::ZERO, 0.0);
        let ((), [hit_rate]) = self.with_hit_rates([reader::CLIENT_ID], || {
            while spent < duration {
                if !is_hot {
                    self.evict()?;
                }
                let (mut reader, cpu_before) =
                    (Reader::connect(&self.address)?, usage.cpu_seconds());
                while reader.offset < end && spent < duration {
                    check_interrupt()?;
                    let started = Instant::now();
                    bytes += reader.fetch()?;
                    latencies.record(started.elapsed());
                    spent += started.elapsed();
                }
                cpu_seconds += usage.cpu_seconds() - cpu_before;
            }
            Ok(())
        })?;
        let mib = bytes as f64 / MIB;
        let cpu_seconds_per_gib = cpu_seconds / mib * 1024.0;
        Ok(Reads {
            send_path,
            cache: if is_hot { "hot" } else { "cold" },
            bytes,
            mib_per_second: (mib / spent.as_secs_f64()).round(),
            broker_cpu_seconds_per_gib: (cpu_seconds_per_gib * 100.0).round() / 100.0,
            latency_ms: latencies.latency(),
            hit_rate,
        })
    }
}
