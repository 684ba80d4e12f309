//! The settings of a run. The field names are `--json` keys, and never change.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use penstock_core::Codec;
use serde::{Deserialize, Serialize};

/// The size of the stamp that starts each record's value, and so the smallest record size.
pub(crate) const STAMP_BYTES: usize = 16;
/// The most producers and consumers in one generator. Each has a connection to every broker, and a
/// step in its thread's loop.
const MAX_CLIENTS: u64 = 10_000;
/// The most positions that the check tracks: one for each producer, partition and subscription.
const MAX_STREAMS: u64 = 2_000_000;
const MAX_BATCH_BYTES: usize = 64 << 20;
const MAX_POOL_BYTES: usize = 1 << 30;
const MAX_SECONDS: f64 = 30.0 * 86_400.0;
/// How many batches of an idempotent producer a broker remembers.
const IDEMPOTENT_IN_FLIGHT: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Acks {
    #[serde(rename = "0")]
    None = 0,
    #[serde(rename = "1")]
    Leader = 1,
    #[serde(rename = "all")]
    All = -1,
}

impl fmt::Display for Acks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::All { f.write_str("all") } else { write!(f, "{}", *self as i16) }
    }
}

/// Kafka's `group.protocol`, or a share group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GroupProtocol {
    Classic,
    Consumer,
    Share,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// Records a second over all producers. `None` means as fast as the cluster allows.
    pub rate: Option<u64>,
    pub duration_seconds: f64,
    pub warmup_seconds: f64,
    pub topics: u32,
    /// Partitions per topic. `producers` and `subscriptions` are also per topic.
    pub partitions: u32,
    /// `None` means three, or the number of brokers if that is less. Results always state the
    /// value.
    #[serde(rename = "copies")]
    pub replication_factor: Option<u16>,
    pub topic_config: BTreeMap<String, String>,
    pub producers: u16,
    /// Consumers per subscription. With none, the log is read back after the run.
    pub consumers: u16,
    pub subscriptions: u16,
    pub backlog_bytes: u64,
    pub acks: Acks,
    pub idempotence: bool,
    /// How often a batch is retried. `None` means until it is acknowledged.
    pub retries: Option<u32>,
    pub in_flight: usize,
    pub request_timeout_ms: f64,
    pub record_bytes: usize,
    pub keys: u64,
    pub compressible: f64,
    pub payload_file: Option<PathBuf>,
    pub payload_pool: Option<usize>,
    pub batch_bytes: usize,
    pub request_bytes: usize,
    pub linger_ms: f64,
    pub codec: Codec,
    pub fetch_bytes: usize,
    /// `None` means that consumers are assigned their partitions, and join no group.
    pub group_protocol: Option<GroupProtocol>,
    /// How often a group's members commit. `None` without groups.
    pub commit_interval_ms: Option<f64>,
    /// How long a transaction stays open. `None` means that producers use no transactions.
    pub transaction_interval_ms: Option<f64>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            rate: None,
            duration_seconds: 15.0,
            warmup_seconds: 3.0,
            topics: 1,
            partitions: 8,
            replication_factor: None,
            topic_config: BTreeMap::new(),
            producers: 1,
            consumers: 1,
            subscriptions: 1,
            backlog_bytes: 0,
            acks: Acks::All,
            idempotence: true,
            retries: None,
            in_flight: IDEMPOTENT_IN_FLIGHT,
            request_timeout_ms: 30_000.0,
            record_bytes: 1024,
            keys: 0,
            compressible: 0.5,
            payload_file: None,
            payload_pool: None,
            batch_bytes: 128 << 10,
            request_bytes: 1 << 20,
            linger_ms: 1.0,
            codec: Codec::None,
            fetch_bytes: 1 << 20,
            group_protocol: None,
            commit_interval_ms: None,
            transaction_interval_ms: None,
        }
    }
}

impl Settings {
    /// Rejects settings that cannot be run. The errors name the flags.
    pub fn check(&self) -> Result<()> {
        self.check_result()?;
        self.check_size()
    }

    /// Rejects settings that no result can have. A merged result may be too large for one generator.
    pub(crate) fn check_result(&self) -> Result<()> {
        self.check_amounts()?;
        if self.idempotence {
            ensure!(self.acks == Acks::All, "--idempotence needs --acks all");
            ensure!(
                self.in_flight <= IDEMPOTENT_IN_FLIGHT,
                "--idempotence allows at most --in-flight {IDEMPOTENT_IN_FLIGHT}"
            );
        }
        ensure!(self.backlog_bytes == 0 || self.consumers > 0, "--backlog needs --consumers");
        if self.transaction_interval_ms.is_some() {
            ensure!(self.idempotence, "--transaction-interval needs --idempotence and --acks all");
            ensure!(
                self.retries.is_none(),
                "--transaction-interval cannot go with --retries: a batch that fails would abort \
                 its transaction"
            );
        }
        if self.is_share() {
            ensure!(
                self.commit_interval_ms.is_none(),
                "a share group commits nothing, so it has no --commit-interval"
            );
            ensure!(
                self.transaction_interval_ms.is_none(),
                "--transaction-interval cannot go with a share group"
            );
        }
        match self.group_protocol {
            Some(_) => ensure!(self.consumers > 0, "--group-protocol needs --consumers"),
            None => ensure!(
                self.commit_interval_ms.is_none(),
                "--commit-interval needs --group-protocol"
            ),
        }
        ensure!(
            !self.topic_config.get("cleanup.policy").is_some_and(|it| it.contains("compact")),
            "cleanup.policy=compact removes records, which the check would count as lost"
        );
        Ok(())
    }

    fn check_size(&self) -> Result<()> {
        let [topics, partitions] = [self.topics, self.partitions].map(u128::from);
        let [producers, subscriptions] = [self.producers, self.subscriptions].map(u128::from);
        let clients = topics * (producers + subscriptions * u128::from(self.readers()));
        ensure!(
            clients <= MAX_CLIENTS.into(),
            "--topics, --producers, --subscriptions and --consumers make {clients} clients, and one \
             generator runs at most {MAX_CLIENTS}. Lower --topics, or spread them over several \
             generators with --start-at"
        );
        let streams = topics * partitions * producers * subscriptions;
        ensure!(
            streams <= MAX_STREAMS.into(),
            "--topics, --partitions, --producers and --subscriptions multiply to {streams}, and \
             one generator checks at most {MAX_STREAMS}"
        );
        Ok(())
    }

    fn check_amounts(&self) -> Result<()> {
        for (flag, is_zero) in [
            ("rate", self.rate == Some(0)),
            ("duration", self.duration_seconds <= 0.0),
            ("topics", self.topics == 0),
            ("partitions", self.partitions == 0),
            ("replication-factor", self.replication_factor == Some(0)),
            ("producers", self.producers == 0),
            ("subscriptions", self.subscriptions == 0),
            ("in-flight", self.in_flight == 0),
            ("request-timeout", self.request_timeout_ms <= 0.0),
            ("payload-pool", self.payload_pool == Some(0)),
            ("request-size", self.request_bytes == 0),
            ("fetch-size", self.fetch_bytes == 0),
        ] {
            ensure!(!is_zero, "--{flag} must be above zero");
        }
        for (flag, bytes) in [
            ("record-size", self.record_bytes),
            ("batch-size", self.batch_bytes),
            ("request-size", self.request_bytes),
            ("fetch-size", self.fetch_bytes),
        ] {
            ensure!(bytes <= MAX_BATCH_BYTES, "--{flag} may be at most 64 MiB");
        }
        for (flag, seconds, most, limit) in [
            ("duration", self.duration_seconds, MAX_SECONDS, "30 days"),
            ("warmup", self.warmup_seconds, MAX_SECONDS, "30 days"),
            ("request-timeout", self.request_timeout_ms / 1e3, 3600.0, "an hour"),
            ("linger", self.linger_ms / 1e3, 60.0, "a minute"),
            ("commit-interval", self.commit_interval_ms.unwrap_or(0.0) / 1e3, 3600.0, "an hour"),
            ("transaction-interval", self.transaction_seconds(), 300.0, "five minutes"),
        ] {
            ensure!(seconds <= most, "--{flag} may be at most {limit}");
        }
        ensure!(self.rate <= Some(1_000_000_000), "--rate may be at most 1000M");
        ensure!(
            self.record_bytes >= STAMP_BYTES,
            "--record-size must be at least {STAMP_BYTES} bytes, which number and date a record"
        );
        ensure!((0.0..=1.0).contains(&self.compressible), "--compressible must be from 0 to 1");
        ensure!(
            self.payload_pool.unwrap_or(1).saturating_mul(self.record_bytes) <= MAX_POOL_BYTES,
            "--payload-pool times --record-size may be at most 1 GiB"
        );
        Ok(())
    }

    /// How many consumers share a topic's partitions, during the run or after it.
    pub(crate) fn readers(&self) -> u32 {
        let wanted = if self.consumers == 0 { self.producers } else { self.consumers };
        if self.is_share() { wanted.into() } else { u32::from(wanted).min(self.partitions) }
    }

    pub fn is_share(&self) -> bool {
        self.group_protocol == Some(GroupProtocol::Share)
    }

    /// How long a transaction may keep a record from the consumers.
    pub(crate) fn transaction_seconds(&self) -> f64 {
        self.transaction_interval_ms.unwrap_or(0.0) / 1e3
    }

    /// Whether Kafka promises that nothing is lost, repeated or reordered.
    pub(crate) fn is_safe(&self) -> bool {
        self.acks == Acks::All && self.idempotence
    }
}
