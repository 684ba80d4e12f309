//! `penstock txn list`.

use anyhow::Result;
use penstock_client::Client;
use penstock_client::transactions::{Transaction, TransactionListing};
use penstock_client::units::show_duration;
use serde_json::{Value, json};

use super::show::{
    hanging_json, offline_json, open_transactions_table, transaction_json, warn_offline,
};
use crate::output::{Output, or_dash, table};

#[derive(clap::Args)]
pub struct Args {
    /// Also list the transactional ids that have no open transaction
    #[arg(long)]
    all: bool,
}

pub fn run(args: Args, client: &mut Client, output: Output) -> Result<()> {
    let listing = client.list_transactions(args.all)?;
    warn_offline(&listing.offline);
    let json = json!({
        "transactions": Value::from_iter(listing.transactions.iter().map(transaction_json)),
        "hanging": Value::from_iter(listing.hanging.iter().map(hanging_json)),
        "offline": offline_json(&listing.offline),
    });
    output.show(&text(&listing, args.all), &json)
}

fn text(
    TransactionListing { transactions, hanging, .. }: &TransactionListing,
    all: bool,
) -> String {
    let mut sections = Vec::new();
    if !transactions.is_empty() {
        let rows = transactions.iter().map(|one| {
            [
                one.id.clone(),
                one.state.clone(),
                one.producer.to_string(),
                one.epoch.to_string(),
                or_dash(one.age().map(show_duration)),
                show_duration(one.timeout),
                one.partitions.len().to_string(),
            ]
        });
        sections.push(table(
            ["ID", "STATE", ">PRODUCER", ">EPOCH", ">AGE", ">TIMEOUT", ">PARTITIONS"],
            rows,
        ));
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
