//! The cells and the JSON that the `txn` commands share.

use std::time::Duration;

use penstock_client::TopicPartition;
use penstock_client::transactions::{Hold, Transaction};
use penstock_client::units::{counted, show_duration};
use serde_json::{Value, json};

use crate::output::{or_dash, remark, table};

const OFFLINE_NAMED: usize = 5;

/// To the millisecond.
fn seconds(length: Option<Duration>) -> Option<f64> {
    Some(length?.as_millis() as f64 / 1000.0)
}

pub fn holds_table<'a>(holds: impl IntoIterator<Item = &'a Hold>) -> String {
    let rows = holds.into_iter().map(|hold| {
        [
            hold.partition.topic.clone(),
            hold.partition.index.to_string(),
            hold.start.to_string(),
            or_dash(hold.age().map(show_duration)),
            or_dash(hold.held_back),
            hold.producer.to_string(),
            or_dash(hold.id.as_ref()),
            if hold.is_hanging() { "yes" } else { "no" }.into(),
        ]
    });
    table(
        ["TOPIC", ">PARTITION", ">START", ">OPEN-FOR", ">HELD-BACK", ">PRODUCER", "ID", "HANGING"],
        rows,
    )
}

fn partition_json(id: &TopicPartition, hold: Option<&Hold>) -> Value {
    json!({
        "topic": id.topic,
        "partition": id.index,
        "start_offset": hold.map(|hold| hold.start),
        "open_seconds": seconds(hold.and_then(Hold::age)),
        "held_back_records": hold.and_then(|hold| hold.held_back),
    })
}

pub fn hanging_json(hold: &Hold) -> Value {
    let mut json = partition_json(&hold.partition, Some(hold));
    json["id"] = json!(hold.id);
    json["producer_id"] = json!(hold.producer);
    json["producer_epoch"] = json!(hold.epoch);
    json
}

pub fn transaction_json(transaction: &Transaction) -> Value {
    let partitions =
        transaction.partitions.iter().map(|(id, hold)| partition_json(id, hold.as_ref()));
    json!({
        "id": transaction.id,
        "state": transaction.state,
        "coordinator": transaction.coordinator,
        "producer_id": transaction.producer,
        "producer_epoch": transaction.epoch,
        "timeout_seconds": seconds(Some(transaction.timeout)),
        "age_seconds": seconds(transaction.age()),
        "partitions": Value::from_iter(partitions),
    })
}

pub fn offline_json(offline: &[TopicPartition]) -> Value {
    offline.iter().map(|id| json!({ "topic": id.topic, "partition": id.index })).collect()
}

pub fn warn_of(offline: &[TopicPartition]) {
    if !offline.is_empty() {
        let names: Vec<_> = offline.iter().take(OFFLINE_NAMED).map(ToString::to_string).collect();
        remark(&format!(
            "warning: cannot tell what is open in {}: {}{}",
            counted(offline.len(), "offline partition"),
            names.join(", "),
            if offline.len() > names.len() { ", ..." } else { "" },
        ));
    }
}
