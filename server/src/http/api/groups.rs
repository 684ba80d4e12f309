//! `/api/groups`: every group's lag at the latest scan, or one group with its members as they are now.

use std::collections::BTreeMap;

use penstock_broker::CLUSTER;
use penstock_client::Error;
use penstock_client::groups::{Group, Protocol};
use penstock_core::access::{Operation, ResourceType};
use penstock_core::protocol::OFFSETS_TOPIC;
use serde_json::{Value, json};

use super::{ApiResult, Query, latest_scan};
use crate::http::scan::{MONITORING_CPU_PERCENT, Scan};
use crate::http::viewer::Viewer;
use crate::http::{Monitor, lags};

pub(crate) fn groups(monitor: &Monitor, viewer: &Viewer, query: &Query) -> ApiResult {
    let wanted = query.text("name").ok();
    wanted
        .iter()
        .try_for_each(|name| viewer.require(Operation::Describe, (ResourceType::Group, name)))?;
    let (described, scan) =
        (wanted.map(|name| describe(monitor, name)), latest_scan(monitor, MONITORING_CPU_PERCENT)?);
    let is_listed =
        |name: &str| wanted.map_or_else(|| viewer.may_describe_group(name), |it| it == name);
    let lags = monitor.lags.at(&scan, &monitor.peers, |group| is_listed(&group.id));
    let scan = lags.scan.as_deref().unwrap_or(&scan);
    let row = |name: &str| summary(name, scan, &lags, viewer, wanted.is_some());
    let (groups, coordinator_error) = match wanted.zip(described) {
        None => (
            lags.groups.keys().filter(|name| is_listed(name)).map(|name| row(name)).collect(),
            None,
        ),
        Some((_, Ok(None))) => (Vec::new(), None),
        Some((name, Ok(Some(group)))) => (vec![with_members(row(name), &group, viewer)], None),
        Some((name, Err(why))) => (
            Vec::from_iter(lags.groups.contains_key(name).then(|| row(name))),
            Some(format!("{why:#}")),
        ),
    };
    let page = json!({
        "groups": groups,
        "coordinator_error": coordinator_error,
        "age_seconds": scan.began.elapsed().as_secs_f64(),
        "notes": notes(scan, viewer),
    });
    Ok(page.to_string())
}

/// The scan's notes may name any group or topic.
fn notes(scan: &Scan, viewer: &Viewer) -> Vec<String> {
    match viewer.may(Operation::Describe, CLUSTER) {
        true => scan.report.notes.clone(),
        false => {
            Vec::from_iter((!scan.is_complete).then(|| "Some groups or figures are missing".into()))
        }
    }
}

/// Asks a group's coordinator. `None` if the coordinator says that there is no such group.
fn describe(monitor: &Monitor, name: &str) -> anyhow::Result<Option<Group>> {
    // Looking for a coordinator would create this topic.
    if monitor.inspector.node_status().0.image.topic_named(OFFSETS_TOPIC).is_none() {
        return Ok(None);
    }
    match monitor.peers.client()?.group(name) {
        Ok(group) => Ok(Some(group)),
        Err(Error::NoSuchGroup(_)) => Ok(None),
        Err(Error::TimedOut { last, .. }) => Err((*last).into()),
        Err(error) => Err(error.into()),
    }
}

/// A group's figures. Those that the scan lacks are null, and `last_seen` says what it had before.
fn summary(
    name: &str,
    scan: &Scan,
    lags: &lags::State,
    viewer: &Viewer,
    is_detailed: bool,
) -> Value {
    let (all, outlooks, known) = (&scan.all_offsets, &scan.report.groups, lags.groups.get(name));
    let group =
        all.groups.binary_search_by(|it| it.id.as_str().cmp(name)).ok().map(|at| &all.groups[at]);
    let topics = known.iter().flat_map(|it| &it.topics);
    let topics: Vec<_> = topics.filter(|topic| viewer.may_describe_topic(topic)).collect();
    let each = || {
        let every = group.into_iter().flat_map(|group| all.lags(group));
        every.filter(|(id, ..)| topics.binary_search(&&id.topic).is_ok())
    };
    let partitions = each().map(|(id, offset, lag)| {
        json!({
            "topic": id.topic,
            "partition": id.index,
            "committed_offset": offset,
            "end_offset": all.partitions[id].map(|log| log.end),
            "lag_records": lag,
            "lag_seconds": lags.seconds(id, offset),
        })
    });
    let records = each().try_fold(0u64, |sum, one| Some(sum.saturating_add(one.2?)));
    let seconds =
        each().try_fold(0f64, |most, (id, offset, _)| Some(most.max(lags.seconds(id, offset)?)));
    // The samples and the outlook cover all of a group's topics.
    let whole = known.filter(|it| it.topics.len() == topics.len());
    let age = |ms: i64| scan.began.elapsed().as_secs_f64() + (scan.wall_ms - ms) as f64 / 1e3;
    let samples =
        whole.filter(|_| is_detailed).map(|it| it.samples.iter().map(|(ms, lag)| (age(*ms), lag)));
    let outlook = outlooks.binary_search_by(|one| one.group.as_str().cmp(name)).ok();
    let outlook = outlook
        .filter(|_| whole.is_some() && viewer.may(Operation::Describe, CLUSTER))
        .map(|at| &outlooks[at]);
    let last_seen = known.filter(|_| group.is_none()).map(|it| {
        let lag = whole.and_then(|it| it.samples.back()).map(|sample| sample.1);
        json!({ "age_seconds": age(it.seen_ms), "lag_records": lag })
    });
    json!({
        "name": name,
        "state": group.map_or("Unknown", |it| &it.state),
        "is_share": group.is_some_and(|it| it.is_share),
        "coordinator": known.map(|it| it.coordinator),
        "topics": topics,
        "lag_records": group.and(records),
        "lag_seconds": group.and(seconds),
        "trend": group.and(whole).and_then(|it| it.trend()),
        "last_seen": last_seen,
        "is_stopped": outlook.map(|it| it.is_stopped),
        "outlook": outlook.map(|it| it.outlook),
        "falls_out_in_seconds": outlook.and_then(|it| it.falls_out_in_seconds),
        "partitions": is_detailed.then(|| Value::from_iter(partitions)),
        "lag_history": samples.map(Vec::from_iter),
    })
}

fn with_members(mut row: Value, group: &Group, viewer: &Viewer) -> Value {
    // Only DescribeGroups shows a group that reads a topic which the user may not describe.
    let mut assigned = group.members.iter().flat_map(|member| &member.assignment);
    if group.protocol != Protocol::Classic
        && !assigned.all(|id| viewer.may_describe_topic(&id.topic))
    {
        return row;
    }
    let members = group.members.iter().map(|member| {
        let mut assignment = BTreeMap::<_, Vec<_>>::new();
        member
            .assignment
            .iter()
            .for_each(|id| assignment.entry(&id.topic).or_default().push(id.index));
        assignment.retain(|topic, _| viewer.may_describe_topic(topic));
        let mut fields = json!(member);
        fields["assignment"] = json!(assignment);
        fields
    });
    row["members"] = Value::from_iter(members);
    row["state"] = json!(group.state);
    row["coordinator"] = json!(group.coordinator);
    row["protocol"] = json!(format!("{:?}", group.protocol).to_lowercase());
    row["assignor"] = json!(group.assignor);
    row["last_rebalance"] = json!(group.last_rebalance);
    row
}
