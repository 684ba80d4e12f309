//! Whether each topic outlives the loss of a broker, with its records and still taking writes.

use anyhow::Result;
use penstock_client::Client;
use penstock_client::units::counted;

use super::{Check, Cluster};
use crate::report::Severity::{Advice, Warning};
use crate::report::Verdicts;
use crate::words::some_of;

/// Topics at fault, each with the command that fixes it.
type Faults<'a> = Vec<(&'a str, String)>;

fn conclude(verdicts: &mut Verdicts, faults: Faults, flaw: &str) {
    let (names, fixes): (Vec<_>, Vec<_>) = faults.into_iter().unzip();
    if names.is_empty() {
        verdicts.pass(format!("no topic with {flaw}"));
    } else {
        let found = format!("{} with {flaw}: {}", counted(names.len(), "topic"), some_of(names));
        verdicts.find(Warning, found, fixes);
    }
}

pub const SINGLE_COPY: Check = Check {
    id: "single-copy",
    why: "A partition with one copy is offline whenever its broker is, and is lost with its disk.",
    run: single_copy,
};

fn single_copy(cluster: &Cluster, _: &mut Client, verdicts: &mut Verdicts) -> Result<()> {
    let metadata = &cluster.metadata;
    let live = metadata.brokers.len();
    let flags = format!("--replication-factor {}", live.clamp(2, 3));
    let single = metadata.topics.iter().filter(|topic| topic.replication_factor() == 1);
    let faults: Faults = single.map(|one| (&*one.name, cluster.alter(&one.name, &flags))).collect();
    if live > 1 || faults.is_empty() {
        conclude(verdicts, faults, "a single copy");
    } else {
        let (names, fixes): (Vec<_>, Vec<_>) = faults.into_iter().unzip();
        let found = format!("the only live broker has the only copy of {}", some_of(names));
        let fixes = fixes.iter().map(|fix| format!("{fix}  # once a second broker is up"));
        verdicts.find(Advice, found, fixes);
    }
    Ok(())
}

pub const MIN_ISR: Check = Check {
    id: "min-isr",
    why: "With no copy to spare, any one broker's restart stops acks=all writes.",
    run: min_isr,
};

/// A topic with one copy has a finding of its own.
fn min_isr(cluster: &Cluster, _: &mut Client, verdicts: &mut Verdicts) -> Result<()> {
    let mut faults = Faults::new();
    for topic in &cluster.metadata.topics {
        let copies = topic.replication_factor();
        let least: usize = cluster.setting(topic, "min.insync.replicas")?;
        if copies > 1 && copies <= least {
            let flags = if least < cluster.metadata.brokers.len() {
                format!("--replication-factor {}", least + 1)
            } else {
                format!("--config min.insync.replicas={}", copies - 1)
            };
            faults.push((&topic.name, cluster.alter(&topic.name, &flags)));
        }
    }
    conclude(verdicts, faults, "several copies but no more than min.insync.replicas");
    Ok(())
}

pub const UNCLEAN_ELECTION: Check = Check {
    id: "unclean-election",
    why: "A replica that lacks acknowledged records may become the leader, and they are then lost.",
    run: unclean_election,
};

fn unclean_election(cluster: &Cluster, _: &mut Client, verdicts: &mut Verdicts) -> Result<()> {
    const KEY: &str = "unclean.leader.election.enable";
    let mut faults = Faults::new();
    for topic in &cluster.metadata.topics {
        if cluster.setting(topic, KEY)? {
            faults
                .push((&topic.name, cluster.alter(&topic.name, &format!("--config {KEY}=false"))));
        }
    }
    conclude(verdicts, faults, "unclean election on");
    Ok(())
}
