//! The flags that describe a run. They come in layers, and the last layer to set a flag wins: the
//! driver file, the workload file, the command line, an `--against`, and one value of a sweep.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::BoolishValueParser;
use clap::error::{ContextKind, ErrorKind};
use clap::{Parser, value_parser};
use penstock_bench::{
    Acks, COMMIT_INTERVAL_MS, Cores, GroupProtocol, Plan, Settings, Target, default_data_dir,
};
use penstock_client::parse_address;
use penstock_core::{Codec, Endpoint};

use super::values::{self, Rate};
use crate::numbers::{self, count, count_in};

const CLUSTER: &str = "Cluster";
const LOAD: &str = "Load";
const TOPICS: &str = "Topics";
const RECORDS: &str = "Records";
const CLIENTS: &str = "Clients";

#[derive(Parser, Clone, Default)]
#[command(no_binary_name = true, about = None, long_about = None)]
pub struct Flags {
    /// Measure a running cluster of any Kafka-protocol brokers, and start none
    #[arg(help_heading = CLUSTER, short, long, value_name = "HOST:PORT", conflicts_with = "nodes")]
    #[arg(value_delimiter = ',', value_parser = parse_address)]
    pub bootstrap_server: Option<Vec<Endpoint>>,
    /// With -b: the process ids of the brokers on this host, to measure their CPU and memory
    #[arg(help_heading = CLUSTER, long, value_name = "PID", value_delimiter = ',')]
    #[arg(value_parser = value_parser!(i32).range(1..))]
    broker_pid: Option<Vec<i32>>,
    /// How many brokers to start [default: 1]
    #[arg(help_heading = CLUSTER, long, value_name = "N", value_parser = count_in(1..=100u16))]
    pub nodes: Option<u16>,
    /// Where the started brokers make their temporary directory [default: $TMPDIR, /tmp, or
    /// /var/tmp if /tmp is tmpfs]
    #[arg(help_heading = CLUSTER, long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// A setting for the started brokers
    #[arg(help_heading = CLUSTER, long = "override", value_name = "KEY=VALUE")]
    #[arg(value_parser = values::setting)]
    overrides: Vec<(String, String)>,

    /// Records a second in all, as 50k, or bytes, as 100MiB/s [default: max]
    #[arg(help_heading = LOAD, long, value_parser = values::rate)]
    pub rate: Option<Rate>,
    /// How long to measure [default: 15s]
    #[arg(help_heading = LOAD, long, value_name = "TIME", value_parser = numbers::seconds)]
    duration: Option<Duration>,
    /// How long to run before measuring [default: 3s]
    #[arg(help_heading = LOAD, long, alias = "warm-up", value_name = "TIME")]
    #[arg(value_parser = numbers::seconds)]
    warmup: Option<Duration>,
    /// Pause the consumers until consumer lag reaches this size, then time their catch-up;
    /// --duration counts from there
    #[arg(help_heading = LOAD, long, value_name = "SIZE", value_parser = values::size)]
    backlog: Option<usize>,
    /// The generator's cores [default: half of them; with -b, all that --broker-pid leaves]
    #[arg(help_heading = LOAD, long, value_name = "N", value_parser = count::<usize>)]
    pub threads: Option<usize>,

    /// How many topics [default: 1]
    #[arg(help_heading = TOPICS, long, value_name = "N", value_parser = count::<u32>)]
    topics: Option<u32>,
    /// Partitions per topic [default: 8]
    #[arg(help_heading = TOPICS, long, value_name = "N", value_parser = count::<u32>)]
    partitions: Option<u32>,
    /// The replication factor [default: 3, or as many as there are brokers]
    #[arg(help_heading = TOPICS, long, value_name = "N", value_parser = count::<u16>)]
    replication_factor: Option<u16>,
    /// A setting for the topics
    #[arg(help_heading = TOPICS, long, value_name = "KEY=VALUE", value_parser = values::setting)]
    topic_config: Vec<(String, String)>,

    /// The size of a value [default: 1KiB]
    #[arg(help_heading = RECORDS, long, value_name = "SIZE", value_parser = values::size)]
    record_size: Option<usize>,
    /// How many distinct keys to draw from; without keys, batches go round-robin to the partitions
    /// [default: 0]
    #[arg(help_heading = RECORDS, long, value_name = "N", value_parser = count::<u64>)]
    keys: Option<u64>,
    /// How much of a value is zeros, the rest being random [default: 0.5]
    #[arg(help_heading = RECORDS, long, value_name = "SHARE", value_parser = values::share)]
    compressible: Option<f64>,
    /// How many distinct values to cycle through [default: too many for a batch to repeat one]
    #[arg(help_heading = RECORDS, long, value_name = "N", value_parser = count::<usize>)]
    payload_pool: Option<usize>,
    /// Send this file as every value
    #[arg(help_heading = RECORDS, long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["compressible", "payload_pool"])]
    payload_file: Option<PathBuf>,

    /// Producers per topic [default: one for every two threads]
    #[arg(help_heading = CLIENTS, long, value_name = "N", value_parser = count::<u16>)]
    producers: Option<u16>,
    /// Consumers that share a topic; with 0 the topic is read only after the run [default: one for
    /// every two threads]
    #[arg(help_heading = CLIENTS, long, value_name = "N", value_parser = count::<u16>)]
    consumers: Option<u16>,
    /// How many sets of consumers each read every record, like consumer groups [default: 1]
    #[arg(help_heading = CLIENTS, long, value_name = "N", value_parser = count::<u16>)]
    subscriptions: Option<u16>,
    /// Have each set of consumers join a group: classic or consumer, which commit, or share, which
    /// acknowledges each record [default: no group]
    #[arg(help_heading = CLIENTS, long, value_name = "PROTOCOL", value_parser = values::group_protocol)]
    group_protocol: Option<GroupProtocol>,
    /// How often a group's members commit their offsets [default: 5s]
    #[arg(help_heading = CLIENTS, long, value_name = "TIME", value_parser = numbers::millis)]
    commit_interval: Option<Duration>,
    /// Have producers commit a transaction this often, and consumers read committed records
    /// [default: no transactions]
    #[arg(help_heading = CLIENTS, long, value_name = "TIME", value_parser = numbers::millis)]
    transaction_interval: Option<Duration>,
    /// The producers' acks: 0, 1 or all [default: all]
    #[arg(help_heading = CLIENTS, long, value_parser = values::acks, allow_negative_numbers = true)]
    acks: Option<Acks>,
    /// Whether producers are idempotent [default: true where --acks and --in-flight allow it]
    #[arg(help_heading = CLIENTS, long, value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, default_missing_value = "true", hide_possible_values = true)]
    idempotence: Option<bool>,
    /// The largest batch, before compression [default: 128KiB]
    #[arg(help_heading = CLIENTS, long, value_name = "SIZE", value_parser = values::size)]
    batch_size: Option<usize>,
    /// How long a batch waits to fill [default: 1ms]
    #[arg(help_heading = CLIENTS, long, value_name = "TIME", value_parser = numbers::millis)]
    linger: Option<Duration>,
    /// The compression type: none, gzip, snappy, lz4 or zstd [default: none]
    #[arg(help_heading = CLIENTS, long, alias = "compression", value_parser = values::codec)]
    codec: Option<Codec>,
    /// The most requests that a producer has in flight to one broker [default: 5]
    #[arg(help_heading = CLIENTS, long, value_name = "N", value_parser = count::<usize>)]
    in_flight: Option<usize>,
    /// A request takes no more batches once it has this much [default: 1MiB]
    #[arg(help_heading = CLIENTS, long, value_name = "SIZE", value_parser = values::size)]
    request_size: Option<usize>,
    /// The most to fetch of one partition at once [default: 1MiB]
    #[arg(help_heading = CLIENTS, long, value_name = "SIZE", value_parser = values::size)]
    fetch_size: Option<usize>,
    /// How often to retry a batch before it counts as failed [default: no limit]
    #[arg(help_heading = CLIENTS, long, value_name = "N", value_parser = count::<u32>)]
    retries: Option<u32>,
    /// How long to wait for a response [default: 30s]
    #[arg(help_heading = CLIENTS, long, value_name = "TIME", value_parser = numbers::seconds)]
    request_timeout: Option<Duration>,
}

impl Flags {
    /// Parses a layer that consists of one flag.
    pub fn one(name: &str, value: &str) -> Result<Self> {
        parse_layer([format!("--{name}={value}")])
    }

    /// Leaves out what describes brokers that the `other` layer replaces.
    pub fn under(&self, other: &Self) -> Self {
        let mut flags = self.clone();
        if other.bootstrap_server.is_some() {
            (flags.data_dir, flags.overrides) = (None, Vec::new());
        }
        if other.bootstrap_server.is_some() || other.nodes.is_some() {
            flags.broker_pid = None;
        }
        flags
    }
}

/// Parses flags from elsewhere than the command line, with errors of one line.
pub fn parse_layer<T: Parser>(words: impl IntoIterator<Item = String>) -> Result<T> {
    T::try_parse_from(words).map_err(|error| match error.get(ContextKind::InvalidArg) {
        Some(flag) if error.kind() == ErrorKind::UnknownArgument => {
            anyhow!("{flag} is not a flag that describes a run")
        }
        _ => {
            let text = error.to_string();
            anyhow!("{}", text.lines().next().unwrap_or_default().trim_start_matches("error: "))
        }
    })
}

pub struct Layers(pub Vec<Flags>);

impl Layers {
    fn last<T>(&self, get: impl Fn(&Flags) -> Option<T>) -> Option<T> {
        self.0.iter().rev().find_map(get)
    }

    pub fn plan(&self) -> Result<Plan> {
        let (target, threads) = (self.target()?, self.last(|it| it.threads));
        let cores = match &target {
            Target::Local { .. } => Cores::split(threads)?,
            Target::Running { pids, .. } => Cores::beside(pids, threads)?,
        };
        let settings = self.settings(cores.generator.len())?;
        settings.check()?;
        Ok(Plan { settings, target, cores, start_at: None })
    }

    fn target(&self) -> Result<Target> {
        let pids = self.last(|it| it.broker_pid.clone());
        let dir = self.last(|it| it.data_dir.clone());
        let overrides: Vec<_> = self.0.iter().flat_map(|it| it.overrides.clone()).collect();
        let choice = self.0.iter().rfind(|it| it.nodes.is_some() || it.bootstrap_server.is_some());
        if let Some(bootstrap) = choice.and_then(|it| it.bootstrap_server.clone()) {
            ensure!(
                dir.is_none() && overrides.is_empty(),
                "--data-dir and --override are for brokers that the benchmark starts, and it has \
                 been given running ones. --nodes has it start its own"
            );
            let mut pids = pids.unwrap_or_default();
            pids.sort_unstable();
            pids.dedup();
            return Ok(Target::Running { bootstrap, pids, dialer: Default::default() });
        }
        ensure!(pids.is_none(), "--broker-pid needs -b: brokers started here are measured anyway");
        for (key, _) in &overrides {
            ensure!(
                !crate::local::RESERVED.contains(&key.as_str()) && key != "shard.cpus",
                "--override: {key} is chosen for each node. --data-dir moves the data, and \
                 --threads and taskset choose the cores"
            );
        }
        let nodes = choice.and_then(|it| it.nodes).unwrap_or(1);
        Ok(Target::Local { nodes, dir: dir.unwrap_or_else(default_data_dir), overrides })
    }

    fn settings(&self, threads: usize) -> Result<Settings> {
        let usual = Settings::default();
        let seconds = |time: Duration| time.as_secs_f64();
        let millis = |time: Duration| time.as_nanos() as f64 / 1e6;
        let payload = self.0.iter().rfind(|it| {
            it.payload_file.is_some() || it.compressible.is_some() || it.payload_pool.is_some()
        });
        let payload_file = payload.and_then(|it| it.payload_file.clone());
        let file_size = payload_file.as_ref().map(|path| {
            let found = std::fs::metadata(path).map(|file| file.len() as usize);
            found.with_context(|| format!("cannot read the --payload-file {}", path.display()))
        });
        let record_bytes = self.last(|it| it.record_size).or(file_size.transpose()?);
        let record_bytes = record_bytes.unwrap_or(usual.record_bytes);
        let partitions = self.last(|it| it.partitions).unwrap_or(usual.partitions);
        let clients = (threads as u32 / 2).min(partitions).max(1) as u16;
        let acks = self.last(|it| it.acks).unwrap_or(usual.acks);
        let in_flight = self.last(|it| it.in_flight).unwrap_or(usual.in_flight);
        let may_be_idempotent = acks == Acks::All && in_flight <= usual.in_flight;
        let group_protocol = self.last(|it| it.group_protocol);
        let committing = group_protocol.filter(|it| *it != GroupProtocol::Share);
        let commit_interval_ms = self.last(|it| it.commit_interval).map(millis);
        Ok(Settings {
            group_protocol,
            commit_interval_ms: commit_interval_ms.or(committing.map(|_| COMMIT_INTERVAL_MS)),
            transaction_interval_ms: self.last(|it| it.transaction_interval).map(millis),
            rate: self.last(|it| it.rate).and_then(|rate| match rate {
                Rate::Unlimited => None,
                Rate::Records(records) => Some(records),
                Rate::Bytes(bytes) => Some(bytes.div_ceil(record_bytes.max(1) as u64)),
            }),
            duration_seconds: self.last(|it| it.duration).map_or(usual.duration_seconds, seconds),
            warmup_seconds: self.last(|it| it.warmup).map_or(usual.warmup_seconds, seconds),
            topics: self.last(|it| it.topics).unwrap_or(usual.topics),
            partitions,
            replication_factor: self.last(|it| it.replication_factor),
            topic_config: self.0.iter().flat_map(|it| it.topic_config.clone()).collect(),
            producers: self.last(|it| it.producers).unwrap_or(clients),
            consumers: self.last(|it| it.consumers).unwrap_or(clients),
            subscriptions: self.last(|it| it.subscriptions).unwrap_or(usual.subscriptions),
            backlog_bytes: self.last(|it| it.backlog).unwrap_or(0) as u64,
            acks,
            idempotence: self.last(|it| it.idempotence).unwrap_or(may_be_idempotent),
            retries: self.last(|it| it.retries),
            in_flight,
            request_timeout_ms: self
                .last(|it| it.request_timeout)
                .map_or(usual.request_timeout_ms, millis),
            record_bytes,
            keys: self.last(|it| it.keys).unwrap_or(usual.keys),
            compressible: self.last(|it| it.compressible).unwrap_or(usual.compressible),
            payload_pool: self.last(|it| it.payload_pool).filter(|_| payload_file.is_none()),
            payload_file,
            batch_bytes: self.last(|it| it.batch_size).unwrap_or(usual.batch_bytes),
            request_bytes: self.last(|it| it.request_size).unwrap_or(usual.request_bytes),
            linger_ms: self.last(|it| it.linger).map_or(usual.linger_ms, millis),
            codec: self.last(|it| it.codec).unwrap_or(usual.codec),
            fetch_bytes: self.last(|it| it.fetch_size).unwrap_or(usual.fetch_bytes),
        })
    }
}
