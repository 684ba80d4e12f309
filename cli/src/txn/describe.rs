//! `penstock txn describe`.

use anyhow::Result;
use penstock_client::Client;
use penstock_client::transactions::{OpenTransaction, Transaction};
use penstock_client::units::{counted, show_duration};

use super::show::{offline_json, transaction_json, warn_offline};
use crate::output::{Output, labelled_present, or_dash, table};

#[derive(clap::Args)]
pub struct Args {
    /// A transactional id
    id: String,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let (transaction, offline) = client.transaction(&args.id)?;
    warn_offline(&offline);
    let mut json = transaction_json(&transaction);
    json["offline"] = offline_json(&offline);
    output.show(&text(&transaction), &json)
}

pub fn text(transaction: &Transaction) -> String {
    let held: Vec<_> =
        transaction.open_transactions().filter_map(|open_txn| open_txn.held_back).collect();
    let records = counted(held.iter().sum::<u64>() as usize, "record");
    let holds_back = format!("{records} in {}", counted(held.len(), "partition"));
    let summary = labelled_present([
        ("Id", Some(transaction.id.clone())),
        ("State", Some(transaction.state.clone())),
        ("Producer", Some(format!("{}, epoch {}", transaction.producer, transaction.epoch))),
        ("Coordinator", Some(transaction.coordinator.to_string())),
        ("Timeout", Some(show_duration(transaction.timeout))),
        ("Age", transaction.age().map(show_duration)),
        ("Holds back", (!held.is_empty()).then_some(holds_back)),
    ]);
    if transaction.partitions.is_empty() {
        return summary;
    }
    let rows = transaction.partitions.iter().map(|(id, open_txn)| {
        let open_txn = open_txn.as_ref();
        [
            id.topic.clone(),
            id.index.to_string(),
            or_dash(open_txn.map(|open_txn| open_txn.start)),
            or_dash(open_txn.and_then(OpenTransaction::age).map(show_duration)),
            or_dash(open_txn.and_then(|open_txn| open_txn.held_back)),
        ]
    });
    let partitions = table(["TOPIC", ">PARTITION", ">START", ">OPEN-FOR", ">HELD-BACK"], rows);
    format!("{summary}\n\n{partitions}")
}
