//! `penstock group list`.

use anyhow::Result;
use penstock_client::groups::{Group, Lag};
use penstock_client::{Client, Error};
use serde_json::{Value, json};

use crate::output::{Output, in_seconds, or_dash, table, word};

/// The lag's age in seconds, to the millisecond.
pub fn seconds(lag: Option<Lag>) -> Option<f64> {
    lag?.age.map(in_seconds)
}

/// The table cells for consumer lag in records and in seconds.
pub fn lag_cells(lag: Option<Lag>) -> [String; 2] {
    [or_dash(lag.map(|lag| lag.records)), or_dash(seconds(lag).map(|age| format!("{age:.1}")))]
}

pub fn summary_json(group: &Group, lag: Option<Lag>) -> Value {
    json!({
        "name": group.id,
        "type": word(group.protocol),
        "protocol_type": group.protocol_type,
        "state": group.state,
        "coordinator": group.coordinator,
        "member_count": group.members.len(),
        "lag_records": lag.map(|lag| lag.records),
        "lag_seconds": seconds(lag),
    })
}

pub fn run(client: &mut Client, output: Output) -> Result<()> {
    let mut groups = Vec::new();
    for id in client.group_ids()? {
        let group = match client.group(&id) {
            // The group has been deleted since it was listed, or is of a type that has no offsets.
            Err(Error::NoSuchGroup(_)) => continue,
            group => group?,
        };
        groups.push((Lag::total(&client.lag(&group)?), group));
    }
    let rows = groups.iter().map(|(lag, group)| {
        let ([records, seconds], members) = (lag_cells(*lag), group.members.len().to_string());
        [group.id.clone(), word(group.protocol), group.state.clone(), members, records, seconds]
    });
    let summaries = groups.iter().map(|(lag, group)| summary_json(group, *lag));
    output.show(
        &table(["GROUP", "TYPE", "STATE", ">MEMBERS", ">LAG", ">LAG-SECONDS"], rows),
        &json!({ "groups": Value::from_iter(summaries) }),
    )
}
