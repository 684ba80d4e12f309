//! `penstock txn list`.

use anyhow::Result;
use penstock_client::Client;
use penstock_client::transactions::{Transaction, TransactionListing};
use penstock_client::units::show_duration;
use serde_json::{Value, json};

use super::show::{hanging_json, open_transactions_table, transaction_json, warn_offline};
use crate::output::{Output, cells, or_dash, table};

pub fn run(all: bool, client: &mut Client, output: Output) -> Result<()> {
    let listing = client.list_transactions(all)?;
    warn_offline(&listing.offline);
    let json = json!({
        "transactions": Value::from_iter(listing.transactions.iter().map(transaction_json)),
        "hanging": Value::from_iter(listing.hanging.iter().map(hanging_json)),
        "offline": listing.offline,
    });
    output.show(&text(&listing, all), &json)
}

fn text(listing: &TransactionListing, all: bool) -> String {
    let TransactionListing { transactions, hanging, .. } = listing;
    let mut sections = Vec::new();
    if !transactions.is_empty() {
        let rows = transactions.iter().map(|one| {
            let (age, timeout) =
                (or_dash(one.age().map(show_duration)), show_duration(one.timeout));
            cells([
                &one.id,
                &one.state,
                &one.producer,
                &one.epoch,
                &age,
                &timeout,
                &one.partitions.len(),
            ])
        });
        let headings = ["ID", "STATE", ">PRODUCER", ">EPOCH", ">AGE", ">TIMEOUT", ">PARTITIONS"];
        sections.push(table(headings, rows));
    }
    let holding = transactions.iter().flat_map(Transaction::open_transactions);
    let open_txns: Vec<_> =
        hanging.iter().chain(holding.filter(|open_txn| open_txn.held_back.is_some())).collect();
    if !open_txns.is_empty() {
        sections.push(open_transactions_table(open_txns));
    }
    if let Some(first) = hanging.first() {
        sections.push(format!(
            "No coordinator will end a hanging transaction. To abort the first:\n  \
             penstock txn abort --topic {} --partition {} --start-offset {}",
            first.partition.topic, first.partition.index, first.start
        ));
    }
    match (sections.is_empty(), all) {
        (true, true) => "There is no transactional id.".into(),
        (true, false) => "No transaction is open.".into(),
        (false, _) => sections.join("\n\n"),
    }
}
