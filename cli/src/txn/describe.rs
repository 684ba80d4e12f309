//! `penstock txn describe`.

use anyhow::Result;
use penstock_client::Client;
use penstock_client::transactions::{OpenTransaction, Transaction};
use penstock_client::units::{counted, show_duration};
use serde_json::json;

use super::show::{transaction_json, warn_offline};
use crate::output::{Output, cells, labelled_present, or_dash, table};

pub fn run(id: &str, client: &mut Client, output: Output) -> Result<()> {
    let (transaction, offline) = client.transaction(id)?;
    warn_offline(&offline);
    let mut json = transaction_json(&transaction);
    json["offline"] = json!(offline);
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
        let start = or_dash(open_txn.as_ref().map(|open_txn| open_txn.start));
        let age = or_dash(open_txn.as_ref().and_then(OpenTransaction::age).map(show_duration));
        let held = or_dash(open_txn.as_ref().and_then(|open_txn| open_txn.held_back));
        cells([&id.topic, &id.index, &start, &age, &held])
    });
    let partitions = table(["TOPIC", ">PARTITION", ">START", ">OPEN-FOR", ">HELD-BACK"], rows);
    format!("{summary}\n\n{partitions}")
}
