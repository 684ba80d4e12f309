//! Whether a transaction keeps committed readers from a partition's newer records.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use penstock_client::Client;
use penstock_client::transactions::{Hold, Standing};
use penstock_client::units::{counted, show_duration};

use super::{Check, Cluster};
use crate::quoted;
use crate::report::Severity::Warning;
use crate::report::Verdicts;
use crate::words::some_of;

pub const STUCK: Check = Check {
    id: "stuck-transaction",
    why: "Consumers with read_committed get nothing past the first record of an open \
          transaction, and compaction stops there.",
    run: stuck,
};

fn stuck(cluster: &Cluster, client: &mut Client, verdicts: &mut Verdicts) -> Result<()> {
    ensure!(!cluster.metadata.brokers.is_empty(), "the cluster names no live broker");
    // It may be a coordinator, without whose word no transaction can be judged.
    let unreachable = cluster.unreachable.keys();
    ensure!(unreachable.len() == 0, "cannot reach broker {}", some_of(unreachable));
    let (online, offline): (Vec<_>, Vec<_>) =
        cluster.metadata.partitions().partition(|partition| partition.leader.is_some());
    if !offline.is_empty() {
        verdicts.unchecked(format!("no leader for {}", some_of(offline.iter().map(|it| &it.id))));
    }
    let holds = client.holds(&Vec::from_iter(online.iter().map(|one| one.id.clone())))?;
    let limit = cluster.max_transaction_age;
    let (mut hanging, mut old) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for hold in &holds {
        let is_old = hold.held_back.is_some() && hold.age().is_some_and(|age| age >= limit);
        match &hold.id {
            _ if hold.is_hanging() => hanging.push(hold),
            Some(id) if is_old => old.entry(id).or_default().push(hold),
            _ => {}
        }
    }
    if hanging.is_empty() && old.is_empty() {
        let limit = show_duration(limit);
        verdicts.pass(format!("no transaction hangs, or has held a partition back for {limit}"));
    }
    if !hanging.is_empty() {
        let count = counted(hanging.len(), "hanging transaction");
        let found = format!("{count}, which no coordinator will end: {}", places(&hanging));
        let fixes = hanging.iter().map(|Hold { partition, start, .. }| {
            let (topic, index) = (quoted(&partition.topic), partition.index);
            let abort = cluster.command(&format!(
                "txn abort --topic={topic} --partition={index} --start-offset={start}"
            ));
            format!("{abort}  # DISCARDS the transaction's records")
        });
        verdicts.find(Warning, found, fixes);
    }
    for (id, holds) in old {
        let found = format!("the transaction of {id} holds back {}", places(&holds));
        verdicts.find(Warning, found, [fix(cluster, id, holds[0].standing)]);
    }
    Ok(())
}

fn places(holds: &[&Hold]) -> String {
    some_of(holds.iter().map(|hold| {
        let age = hold.age().map(|age| format!(" for {}", show_duration(age)));
        let records =
            hold.held_back.map(|count| format!(" ({})", counted(count as usize, "record")));
        format!("{}{}{}", hold.partition, age.unwrap_or_default(), records.unwrap_or_default())
    }))
}

fn fix(cluster: &Cluster, id: &str, standing: Standing) -> String {
    if standing == Standing::Ending {
        let status = cluster.command("cluster status");
        return format!("{status}  # it is decided, and ends once its partitions take writes");
    }
    let abort = match id.starts_with('-') {
        true => format!("{} -- {}", cluster.command("txn abort"), quoted(id)),
        false => cluster.command(&format!("txn abort {}", quoted(id))),
    };
    format!("{abort}  # DISCARDS the transaction's records, and fences its producer")
}
