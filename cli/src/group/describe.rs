//! `penstock group describe`.

use anyhow::Result;
use penstock_client::Client;
use penstock_client::groups::{Group, Lag, PartitionLag, Protocol};
use penstock_client::units::{counted, show_duration};
use serde_json::{Value, json};

use super::list::{lag_cells, seconds, summary_json};
use crate::output::{Output, cells, labelled_present, or_dash, table, word};

pub fn run(name: &str, client: &mut Client, output: Output) -> Result<()> {
    let group = client.group(name)?;
    let partitions = client.lag(&group)?;
    output.show(&text(&group, &partitions), &json(&group, &partitions))
}

fn owner<'a>(group: &'a Group, partition: &PartitionLag) -> Option<&'a str> {
    Some(&group.members[partition.owner?].id)
}

fn text(group: &Group, partitions: &[PartitionLag]) -> String {
    let lag = Lag::total(partitions).map(|Lag { records, age }| {
        let age = age
            .filter(|age| records > 0 && !age.is_zero())
            .map(|age| format!(", the oldest {} old", show_duration(age)));
        counted(records as usize, "record") + &age.unwrap_or_default()
    });
    let mut sections = vec![labelled_present([
        ("Group", Some(group.id.clone())),
        ("Type", Some(word(group.protocol))),
        ("Protocol type", group.protocol_type.clone().filter(|kind| kind != "consumer")),
        ("State", Some(group.state.clone())),
        ("Assignor", group.assignor.clone()),
        ("Coordinator", Some(group.coordinator.to_string())),
        ("Lag", lag),
        ("Last rebalance", group.last_rebalance.clone()),
    ])];
    if !group.members.is_empty() {
        let rows = group.members.iter().map(|member| {
            let (instance, owned) = (or_dash(member.instance_id.as_ref()), member.assignment.len());
            cells([&member.id, &instance, &member.client_id, &member.host, &owned])
        });
        sections.push(table(["MEMBER", "INSTANCE", "CLIENT", "HOST", ">PARTITIONS"], rows));
    }
    if !partitions.is_empty() {
        let rows = partitions.iter().map(|one| {
            let [records, seconds] = lag_cells(one.lag);
            let (committed, end, owner) =
                (or_dash(one.committed), or_dash(one.end), owner(group, one));
            cells([
                &one.id.topic,
                &one.id.index,
                &committed,
                &end,
                &records,
                &seconds,
                &or_dash(owner),
            ])
        });
        let offset = if group.protocol == Protocol::Share { ">START" } else { ">COMMITTED" };
        let headings = ["TOPIC", ">PARTITION", offset, ">END", ">LAG", ">LAG-SECONDS", "MEMBER"];
        sections.push(table(headings, rows));
    }
    sections.join("\n\n")
}

fn json(group: &Group, partitions: &[PartitionLag]) -> Value {
    let mut json = summary_json(group, Lag::total(partitions));
    json["assignor"] = json!(group.assignor);
    json["last_rebalance"] = json!(group.last_rebalance);
    json["members"] = json!(group.members);
    json["partitions"] = Value::from_iter(partitions.iter().map(|one| {
        json!({
            "topic": one.id.topic,
            "partition": one.id.index,
            "committed_offset": one.committed,
            "end_offset": one.end,
            "lag_records": one.lag.map(|lag| lag.records),
            "lag_seconds": seconds(one.lag),
            "member_id": owner(group, one),
        })
    }));
    json
}
