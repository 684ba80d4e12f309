//! The doctor's checks of a cluster. They change nothing, and use only Kafka's protocol.

mod brokers;
mod full_disk;
mod listeners;
mod quorum;
mod replication;
mod retention;
mod transactions;

use std::collections::BTreeMap;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use penstock_client::{Client, Config, LogDir, Metadata, Quorum, Topic};
use penstock_core::{Endpoint, NodeId};

use crate::quoted;
use crate::report::{CheckResults, Note, Report};

struct Check {
    /// The check's id. Scripts depend on it, so it never changes.
    id: &'static str,
    why: &'static str,
    run: fn(&Cluster, &mut Client, &mut CheckResults) -> Result<()>,
}

const BROKER_CHECKS: &[Check] = &[
    brokers::ADVERTISED_ADDRESS,
    listeners::UNAUTHENTICATED,
    listeners::CLEAR_PASSWORDS,
    quorum::HEALTH,
    quorum::SIZE,
    full_disk::FULL,
];

/// The checks that cannot pass unless the user may describe every topic.
const TOPIC_CHECKS: &[Check] = &[
    replication::SINGLE_REPLICA,
    replication::MIN_ISR,
    replication::UNCLEAN_ELECTION,
    brokers::LEADER_SKEW,
    retention::OVERFILL,
    transactions::STUCK,
];

const SETTINGS: [&str; 7] = [
    "cleanup.policy",
    "min.insync.replicas",
    "retention.bytes",
    "retention.ms",
    "segment.bytes",
    "segment.ms",
    "unclean.leader.election.enable",
];

/// The information that several checks need, fetched once.
struct Cluster {
    /// The flags that connect to the cluster, for the commands that fixes suggest.
    flags: String,
    listeners: listeners::ExposedListeners,
    metadata: Metadata,
    configs: penstock_client::Result<BTreeMap<String, Vec<Config>>>,
    quorum: penstock_client::Result<Quorum>,
    /// The log directories of each live broker that was reached.
    log_dirs: BTreeMap<NodeId, penstock_client::Result<Vec<LogDir>>>,
    /// Why each unreachable live broker could not be reached at its advertised address.
    unreachable: BTreeMap<NodeId, String>,
    /// How long an open transaction may block a partition's last stable offset before it is
    /// reported.
    max_transaction_age: Duration,
}

/// Adds the cluster's checks to a report.
pub fn examine(
    client: &mut Client,
    bootstrap: &[Endpoint],
    command_config: Option<&Path>,
    max_transaction_age: Duration,
    report: &mut Report,
) -> Result<()> {
    let mut metadata = client.metadata(None)?;
    let names: Vec<_> = metadata.topics.iter().map(|topic| topic.name.as_str()).collect();
    let configs = client.topic_configs(&names, &SETTINGS);
    if let Ok(configs) = &configs {
        metadata.topics.retain(|topic| configs.contains_key(&topic.name));
    }
    let bootstrap: Vec<_> = bootstrap.iter().map(Endpoint::to_string).collect();
    let unreachable = brokers::unreachable(&metadata, client);
    let mut flags = format!("-b {}", quoted(&bootstrap.join(",")));
    if let Some(path) = command_config {
        flags += &format!(" --command-config {}", quoted(&path.to_string_lossy()));
    }
    let reached = metadata.brokers.iter().filter(|broker| !unreachable.contains_key(&broker.id));
    let cluster = Cluster {
        flags,
        quorum: client.quorum(),
        log_dirs: reached.map(|broker| (broker.id, client.log_dirs(broker.id))).collect(),
        listeners: listeners::find_exposed(&metadata, &unreachable, client),
        metadata,
        configs,
        unreachable,
        max_transaction_age,
    };
    for check in BROKER_CHECKS.iter().chain(TOPIC_CHECKS) {
        report.check(check.id, check.why, |results| (check.run)(&cluster, client, results));
    }
    // Metadata for all topics silently omits unauthorized topics. Asking for a topic by name
    // returns an authorization error, even if the topic does not exist.
    if client.metadata(Some(&["penstock-doctor-probe"])).is_err_and(|it| it.is_acl_refusal()) {
        let is_partial = |note: &mut Note| TOPIC_CHECKS.iter().any(|check| check.id == note.id);
        for Note { id, text } in report.passed.extract_if(.., is_partial) {
            let text =
                format!("this user may not describe every topic. Of those that it may: {text}");
            report.unchecked.push(Note { id, text });
        }
    }
    Ok(())
}

impl Cluster {
    fn setting<T: FromStr>(&self, topic: &Topic, key: &str) -> Result<T> {
        let configs = self.configs.as_ref().map_err(|cause| anyhow!("{cause}"))?;
        let config = configs.get(&topic.name).into_iter().flatten().find(|one| one.name == key);
        let value = config.and_then(|config| config.value.as_ref()?.to_lowercase().parse().ok());
        value.with_context(|| format!("the cluster does not give {key} for {}", topic.name))
    }

    /// Calls `judge` for each log directory of each live broker, with a description of the
    /// directory's location.
    fn each_log_dir(
        &self,
        results: &mut CheckResults,
        judge: impl Fn(&str, &LogDir, &mut CheckResults) -> Result<()>,
    ) -> Result<()> {
        ensure!(!self.metadata.brokers.is_empty(), "the cluster names no live broker");
        for id in self.metadata.brokers.iter().map(|broker| broker.id) {
            results.part(|results| {
                let dirs = self.log_dirs.get(&id);
                let dirs = dirs.with_context(|| format!("broker {id} cannot be reached"))?;
                for dir in dirs.as_ref().map_err(|cause| anyhow!("{cause}"))? {
                    let place = format!("{} on broker {id}", dir.path);
                    results.part(|results| judge(&place, dir, results));
                }
                Ok(())
            });
        }
        Ok(())
    }

    fn command(&self, arguments: &str) -> String {
        format!("penstock {arguments} {}", self.flags)
    }

    fn alter(&self, topic: &str, flags: &str) -> String {
        self.command(&format!("topic alter {} {flags}", quoted(topic)))
    }
}
