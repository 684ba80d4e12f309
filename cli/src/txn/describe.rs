//! `penstock txn describe`.

use anyhow::Result;
use penstock_client::Client;
use penstock_client::transactions::{Hold, Transaction};
use penstock_client::units::{counted, show_duration};

use super::show::{offline_json, transaction_json, warn_of};
use crate::output::{Output, facts, or_dash, table};

#[derive(clap::Args)]
pub struct Args {
    /// A transactional id
    id: String,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let (transaction, offline) = client.transaction(&args.id)?;
    warn_of(&offline);
    let mut json = transaction_json(&transaction);
    json["offline"] = offline_json(&offline);
    output.show(&text(&transaction), &json)
}

pub fn text(transaction: &Transaction) -> String {
    let held: Vec<_> = transaction.holds().filter_map(|hold| hold.held_back).collect();
    let records = counted(held.iter().sum::<u64>() as usize, "record");
    let holds_back = format!("{records} in {}", counted(held.len(), "partition"));
    let summary = facts([
        ("Id", Some(transaction.id.clone())),
        ("State", Some(transaction.state.clone())),
        ("Producer", Some(format!("{}, epoch {}", transaction.producer, transaction.epoch))),
        ("Coordinator", Some(transaction.coordinator.to_string())),
        ("Time-out", Some(show_duration(transaction.timeout))),
        ("Age", transaction.age().map(show_duration)),
        ("Holds back", (!held.is_empty()).then_some(holds_back)),
    ]);
    if transaction.partitions.is_empty() {
        return summary;
    }
    let rows = transaction.partitions.iter().map(|(id, hold)| {
        let hold = hold.as_ref();
        [
            id.topic.clone(),
            id.index.to_string(),
            or_dash(hold.map(|hold| hold.start)),
            or_dash(hold.and_then(Hold::age).map(show_duration)),
            or_dash(hold.and_then(|hold| hold.held_back)),
        ]
    });
    let partitions = table(["TOPIC", ">PARTITION", ">START", ">OPEN-FOR", ">HELD-BACK"], rows);
    format!("{summary}\n\n{partitions}")
}
