//! The cells and the JSON that the `txn` commands share.

use penstock_client::TopicPartition;
use penstock_client::transactions::{OpenTransaction, Transaction};
use penstock_client::units::{counted, show_duration};
use serde_json::{Value, json};

use crate::output::{cells, in_seconds, or_dash, print_stderr, table};

const OFFLINE_NAMED: usize = 5;

pub fn open_transactions_table<'a>(
    open_txns: impl IntoIterator<Item = &'a OpenTransaction>,
) -> String {
    let rows = open_txns.into_iter().map(|open_txn| {
        let OpenTransaction { partition, start, producer, .. } = open_txn;
        let (age, held) = (or_dash(open_txn.age().map(show_duration)), or_dash(open_txn.held_back));
        let (id, hangs) =
            (or_dash(open_txn.id.as_ref()), if open_txn.is_hanging() { "yes" } else { "no" });
        cells([&partition.topic, &partition.index, start, &age, &held, producer, &id, &hangs])
    });
    table(
        ["TOPIC", ">PARTITION", ">START", ">OPEN-FOR", ">HELD-BACK", ">PRODUCER", "ID", "HANGING"],
        rows,
    )
}

fn partition_json(id: &TopicPartition, open_txn: Option<&OpenTransaction>) -> Value {
    json!({
        "topic": id.topic,
        "partition": id.index,
        "start_offset": open_txn.map(|open_txn| open_txn.start),
        "open_seconds": open_txn.and_then(OpenTransaction::age).map(in_seconds),
        "held_back_records": open_txn.and_then(|open_txn| open_txn.held_back),
    })
}

pub fn hanging_json(open_txn: &OpenTransaction) -> Value {
    let mut json = partition_json(&open_txn.partition, Some(open_txn));
    json["id"] = json!(open_txn.id);
    json["producer_id"] = json!(open_txn.producer);
    json["producer_epoch"] = json!(open_txn.epoch);
    json
}

pub fn transaction_json(transaction: &Transaction) -> Value {
    let partitions =
        transaction.partitions.iter().map(|(id, open_txn)| partition_json(id, open_txn.as_ref()));
    json!({
        "id": transaction.id,
        "state": transaction.state,
        "coordinator": transaction.coordinator,
        "producer_id": transaction.producer,
        "producer_epoch": transaction.epoch,
        "timeout_seconds": in_seconds(transaction.timeout),
        "age_seconds": transaction.age().map(in_seconds),
        "partitions": Value::from_iter(partitions),
    })
}

pub fn warn_offline(offline: &[TopicPartition]) {
    if !offline.is_empty() {
        let names: Vec<_> = offline.iter().take(OFFLINE_NAMED).map(ToString::to_string).collect();
        print_stderr(&format!(
            "warning: cannot tell what is open in {}: {}{}",
            counted(offline.len(), "offline partition"),
            names.join(", "),
            if offline.len() > names.len() { ", ..." } else { "" },
        ));
    }
}
