//! Checks that each topic survives the loss of a broker without losing records or rejecting writes.

use anyhow::Result;
use penstock_client::Client;
use penstock_client::units::counted;

use super::{Check, Cluster};
use crate::report::CheckResults;
use crate::report::Severity::{Advice, Warning};
use crate::text::some_of;

/// The topics that fail a check, each with the command that fixes it.
type Faults<'a> = Vec<(&'a str, String)>;

fn conclude(results: &mut CheckResults, faults: Faults, flaw: &str) {
    let (names, fixes): (Vec<_>, Vec<_>) = faults.into_iter().unzip();
    if names.is_empty() {
        results.pass(format!("no topic with {flaw}"));
    } else {
        let found = format!("{} with {flaw}: {}", counted(names.len(), "topic"), some_of(names));
        results.find(Warning, found, fixes);
    }
}

pub const SINGLE_REPLICA: Check = Check {
    id: "single-copy",
    why: "A partition with one replica is offline whenever its broker is, and is lost with its disk.",
    run: single_replica,
};

fn single_replica(cluster: &Cluster, _: &mut Client, results: &mut CheckResults) -> Result<()> {
    let metadata = &cluster.metadata;
    let live = metadata.brokers.len();
    let flags = format!("--replication-factor {}", live.clamp(2, 3));
    let single = metadata.topics.iter().filter(|topic| topic.replication_factor() == 1);
    let faults: Faults = single.map(|one| (&*one.name, cluster.alter(&one.name, &flags))).collect();
    if live > 1 || faults.is_empty() {
        conclude(results, faults, "replication factor 1");
    } else {
        let (names, fixes): (Vec<_>, Vec<_>) = faults.into_iter().unzip();
        let found = format!("the only live broker has the only replica of {}", some_of(names));
        let fixes = fixes.iter().map(|fix| format!("{fix}  # once a second broker is up"));
        results.find(Advice, found, fixes);
    }
    Ok(())
}

pub const MIN_ISR: Check = Check {
    id: "min-isr",
    why: "With no replica to spare, any one broker's restart stops acks=all writes.",
    run: min_isr,
};

/// Topics with replication factor 1 are skipped, since another check reports them.
fn min_isr(cluster: &Cluster, _: &mut Client, results: &mut CheckResults) -> Result<()> {
    let mut faults = Faults::new();
    for topic in &cluster.metadata.topics {
        let replication_factor = topic.replication_factor();
        let least: usize = cluster.setting(topic, "min.insync.replicas")?;
        if replication_factor > 1 && replication_factor <= least {
            let flags = if least < cluster.metadata.brokers.len() {
                format!("--replication-factor {}", least + 1)
            } else {
                format!("--config min.insync.replicas={}", replication_factor - 1)
            };
            faults.push((&topic.name, cluster.alter(&topic.name, &flags)));
        }
    }
    conclude(results, faults, "a replication factor above 1 but not above min.insync.replicas");
    Ok(())
}

pub const UNCLEAN_ELECTION: Check = Check {
    id: "unclean-election",
    why: "A replica that lacks acknowledged records may become the leader, and they are then lost.",
    run: unclean_election,
};

fn unclean_election(cluster: &Cluster, _: &mut Client, results: &mut CheckResults) -> Result<()> {
    const KEY: &str = "unclean.leader.election.enable";
    let mut faults = Faults::new();
    for topic in &cluster.metadata.topics {
        if cluster.setting(topic, KEY)? {
            faults
                .push((&topic.name, cluster.alter(&topic.name, &format!("--config {KEY}=false"))));
        }
    }
    conclude(results, faults, "unclean election on");
    Ok(())
}
