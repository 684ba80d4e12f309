//! `penstock cluster status`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use penstock_client::units::show_size;
use penstock_client::{
    BrokerState, BrokerStatus, Client, Controller, Damage, Quorum, Status, TopicPartition, Voter,
};
use serde_json::{Value, json};

use crate::output::{Output, cells, commas, labelled_present, or_dash, table, word};
use crate::reassignments::{ROWS_SHOWN, log_dir_table, reassignment_table};

pub fn run(check: bool, client: &mut Client, output: Output) -> Result<()> {
    let status = client.status()?;
    output.show(&text(&status), &json(&status))?;
    ensure!(!check || status.is_healthy(), "the cluster is not healthy");
    Ok(())
}

fn address_and_rack(broker: &BrokerStatus) -> (Option<String>, Option<&str>) {
    let known = broker.registration.as_ref();
    (known.map(|known| known.address.to_string()), known.and_then(|known| known.rack.as_deref()))
}

/// Summarises the voters, as in "2 of 3 up: 101 is down".
fn voters(quorum: &Quorum) -> String {
    let unhealthy =
        quorum.unhealthy().map(|voter| format!("{} is {}", voter.id, voter.state.name()));
    let (unhealthy, all) = (Vec::from_iter(unhealthy), quorum.voters.len());
    let up = format!("{} of {all} up", all - unhealthy.len());
    if unhealthy.is_empty() { up } else { format!("{up}: {}", unhealthy.join(", ")) }
}

/// Lists the directories that `of` picks from each broker, as in "/data on broker 1".
fn dirs(status: &Status, of: fn(&BrokerStatus) -> &[String]) -> Option<String> {
    let all = status
        .brokers
        .iter()
        .flat_map(|broker| of(broker).iter().map(|path| format!("{path} on broker {}", broker.id)));
    all.reduce(|left, right| format!("{left}, {right}"))
}

/// Lists the cordons, as in "broker 1, /data on broker 2".
fn cordoned(status: &Status) -> Option<String> {
    let all = status.brokers.iter().flat_map(|BrokerStatus { id, cordon, .. }| {
        cordon.0.iter().map(move |path| match cordon.is_whole() {
            true => format!("broker {id}"),
            false => format!("{path} on broker {id}"),
        })
    });
    all.reduce(|left, right| format!("{left}, {right}"))
}

/// Lists the rates of the throttled reassignments.
fn throttles(status: &Status) -> Option<String> {
    let rates = BTreeSet::from_iter(status.reassignments.iter().filter_map(|one| one.throttle));
    let shown = rates.into_iter().map(|rate| format!("{}/s", show_size(rate)));
    shown.reduce(|left, right| format!("{left}, {right}"))
}

type Failures = [(TopicPartition, String)];

/// How many partitions fail on each broker, with the first one's cause.
fn failure_table(
    status: &Status,
    heading: &str,
    of: fn(&BrokerStatus) -> &Failures,
) -> Option<String> {
    let rows = status
        .brokers
        .iter()
        .filter_map(|it| Some(cells([&it.id, &of(it).len(), &of(it).first()?.1])));
    rows.clone().next().map(|_| table([">BROKER", ">PARTITIONS", heading], rows))
}

fn failure_json(failures: &Failures) -> Value {
    let one = |(id, cause): &(TopicPartition, _)| json!({"topic": id.topic, "partition": id.index, "cause": cause});
    failures.iter().map(one).collect()
}

fn text(status: &Status) -> String {
    let (offline, short) = (status.offline().count(), status.under_replicated().count());
    let (all, moving) = (status.metadata.partitions().count(), status.reassignments.len());
    let damaged = status.damage.len();
    let up = status.brokers.iter().filter(|broker| broker.state == BrokerState::Up).count();
    let controller = match &status.controller {
        Controller::Active(quorum) => Some(quorum.leader.to_string()),
        Controller::Missing => Some("none, so the rest may be out of date".into()),
        Controller::Undisclosed => None,
    };
    let partitions =
        format!("{all}: {offline} offline, {short} under-replicated, {moving} reassigning");
    let mut sections = vec![labelled_present([
        ("Cluster", status.metadata.cluster_id.clone()),
        ("Health", Some(if status.is_healthy() { "ok" } else { "DEGRADED" }.into())),
        ("Controller", controller),
        ("Voters", status.quorum().map(voters)),
        ("Brokers", Some(format!("{up} of {} up", status.brokers.len()))),
        ("Cordoned", cordoned(status)),
        ("Disk full", dirs(status, |broker| broker.full_dirs.as_deref().unwrap_or_default())),
        ("Disk offline", dirs(status, |broker| &broker.offline_dirs)),
        ("Damaged ranges", Some(damaged).filter(|count| *count > 0).map(|it| it.to_string())),
        ("Topics", Some(status.metadata.topics.len().to_string())),
        ("Partitions", Some(partitions)),
        ("Throttle", throttles(status)),
    ])];

    let rows = status.brokers.iter().map(|broker| {
        let BrokerStatus { id, state, leaders, replicas, size_bytes, .. } = broker;
        let ((address, rack), size) =
            (address_and_rack(broker), or_dash(size_bytes.map(show_size)));
        cells([id, &or_dash(address), &or_dash(rack), &word(state), leaders, replicas, &size])
    });
    let headings = [">BROKER", "ADDRESS", "RACK", "STATE", ">LEADERS", ">REPLICAS", ">SIZE"];
    sections.push(table(headings, rows));
    let failures = status.brokers.iter().flat_map(|broker| {
        broker.fetch_failures.iter().map(|failure| cells([&broker.id, failure]))
    });
    if failures.clone().next().is_some() {
        sections.push(table([">BROKER", "REPLICATION FAILURE"], failures));
    }
    sections.extend(failure_table(status, "UPLOAD FAILURE", |broker| &broker.upload_failures));
    sections.extend(failure_table(status, "LINK FAILURE", |broker| &broker.link_failures));

    let rows = status.offline().chain(status.under_replicated()).take(ROWS_SHOWN).map(|one| {
        let problem = if one.leader.is_none() { "offline" } else { "under-replicated" };
        let (topic, index) = (one.id.topic.clone(), one.id.index.to_string());
        [topic, index, problem.into(), or_dash(one.leader), commas(&one.replicas), commas(&one.isr)]
    });
    let problems = table(["TOPIC", ">PARTITION", "PROBLEM", ">LEADER", "REPLICAS", "ISR"], rows);
    let reassignments = reassignment_table(status.reassignments.iter().take(ROWS_SHOWN));
    let rows = status.damage.iter().take(ROWS_SHOWN).map(|Damage { id, broker, offsets }| {
        let offsets = format!("{} to {}", offsets.start, offsets.end - 1);
        [id.topic.clone(), id.index.to_string(), broker.to_string(), offsets]
    });
    let damage = table(["TOPIC", ">PARTITION", ">BROKER", "DAMAGED OFFSETS"], rows);
    let copies =
        (log_dir_table(status.log_dir_moves.iter().take(ROWS_SHOWN)), status.log_dir_moves.len());
    for (table, count) in
        [(problems, offline + short), (damage, damaged), (reassignments, moving), copies]
    {
        match count {
            0 => {}
            1..=ROWS_SHOWN => sections.push(table),
            _ => sections
                .push(format!("{table}\nand {} more, which --json lists", count - ROWS_SHOWN)),
        }
    }
    sections.join("\n\n")
}

fn json(status: &Status) -> Value {
    let brokers = status.brokers.iter().map(|broker| {
        let (address, rack) = address_and_rack(broker);
        json!({
            "id": broker.id,
            "address": address,
            "rack": rack,
            "state": word(broker.state),
            "cordoned_log_dirs": broker.cordon.0,
            "leader_count": broker.leaders,
            "replica_count": broker.replicas,
            "size_bytes": broker.size_bytes,
            "full_dirs": broker.full_dirs,
            "offline_dirs": broker.offline_dirs,
            "fetch_failures": broker.fetch_failures,
            "upload_failures": failure_json(&broker.upload_failures),
            "link_failures": failure_json(&broker.link_failures),
        })
    });
    let damage = status.damage.iter().map(|Damage { id, broker, offsets }| {
        json!({
            "topic": id.topic,
            "partition": id.index,
            "broker": broker,
            "first_offset": offsets.start,
            "last_offset": offsets.end - 1,
        })
    });
    let voter = |it: &Voter| json!({ "id": it.id, "state": it.state.name(), "lag": it.lag });
    json!({
        "cluster_id": status.metadata.cluster_id,
        "healthy": status.is_healthy(),
        "controller": status.quorum().map(|quorum| quorum.leader),
        "voters": status.quorum().map(|quorum| Value::from_iter(quorum.voters.iter().map(voter))),
        "topic_count": status.metadata.topics.len(),
        "partition_count": status.metadata.partitions().count(),
        "brokers": Value::from_iter(brokers),
        "offline": Vec::from_iter(status.offline()),
        "under_replicated": Vec::from_iter(status.under_replicated()),
        "damage": Value::from_iter(damage),
        "moves": status.reassignments,
        "log_dir_moves": status.log_dir_moves,
    })
}
