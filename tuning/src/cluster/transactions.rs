//! Checks for transactions that keep `read_committed` consumers from a partition's newer records.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use penstock_client::Client;
use penstock_client::transactions::{OpenStatus, OpenTransaction};
use penstock_client::units::{counted, show_duration};

use super::{Check, Cluster};
use crate::quoted;
use crate::report::CheckResults;
use crate::report::Severity::Warning;
use crate::text::some_of;

pub const STUCK: Check = Check {
    id: "stuck-transaction",
    why: "Consumers with read_committed get nothing past the first record of an open \
          transaction, and compaction stops there.",
    run: stuck,
};

fn stuck(cluster: &Cluster, client: &mut Client, results: &mut CheckResults) -> Result<()> {
    ensure!(!cluster.metadata.brokers.is_empty(), "the cluster names no live broker");
    // An unreachable broker may be a transaction coordinator, without which no transaction can be
    // assessed.
    let unreachable = cluster.unreachable.keys();
    ensure!(unreachable.len() == 0, "cannot reach broker {}", some_of(unreachable));
    let (online, offline): (Vec<_>, Vec<_>) =
        cluster.metadata.partitions().partition(|partition| partition.leader.is_some());
    if !offline.is_empty() {
        results.unchecked(format!("no leader for {}", some_of(offline.iter().map(|it| &it.id))));
    }
    let open_txns =
        client.open_transactions(&Vec::from_iter(online.iter().map(|one| one.id.clone())))?;
    let limit = cluster.max_transaction_age;
    let (mut hanging, mut old) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for open_txn in &open_txns {
        let is_old = open_txn.held_back.is_some() && open_txn.age().is_some_and(|age| age >= limit);
        match &open_txn.id {
            _ if open_txn.is_hanging() => hanging.push(open_txn),
            Some(id) if is_old => old.entry(id).or_default().push(open_txn),
            _ => {}
        }
    }
    if hanging.is_empty() && old.is_empty() {
        let limit = show_duration(limit);
        results.pass(format!("no transaction hangs, or has held a partition back for {limit}"));
    }
    if !hanging.is_empty() {
        let count = counted(hanging.len(), "hanging transaction");
        let found = format!("{count}, which no coordinator will end: {}", places(&hanging));
        let fixes = hanging.iter().map(|OpenTransaction { partition, start, .. }| {
            let (topic, index) = (quoted(&partition.topic), partition.index);
            let abort = cluster.command(&format!(
                "txn abort --topic={topic} --partition={index} --start-offset={start}"
            ));
            format!("{abort}  # DISCARDS the transaction's records")
        });
        results.find(Warning, found, fixes);
    }
    for (id, open_txns) in old {
        let found = format!("the transaction of {id} holds back {}", places(&open_txns));
        results.find(Warning, found, [fix(cluster, id, open_txns[0].status)]);
    }
    Ok(())
}

fn places(open_txns: &[&OpenTransaction]) -> String {
    some_of(open_txns.iter().map(|open_txn| {
        let age = open_txn.age().map(|age| format!(" for {}", show_duration(age)));
        let records =
            open_txn.held_back.map(|count| format!(" ({})", counted(count as usize, "record")));
        format!("{}{}{}", open_txn.partition, age.unwrap_or_default(), records.unwrap_or_default())
    }))
}

fn fix(cluster: &Cluster, id: &str, status: OpenStatus) -> String {
    if status == OpenStatus::Ending {
        let status = cluster.command("cluster status");
        return format!("{status}  # it is decided, and ends once its partitions take writes");
    }
    let abort = match id.starts_with('-') {
        true => format!("{} -- {}", cluster.command("txn abort"), quoted(id)),
        false => cluster.command(&format!("txn abort {}", quoted(id))),
    };
    format!("{abort}  # DISCARDS the transaction's records, and fences its producer")
}
