//! The pages that come from the node's survey: its cache, and its groups.

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{Answer, Query, Refusal};
use crate::http::Monitor;
use crate::http::survey::Survey;

/// Surveys for these pages take at most a tenth of a core.
const THRIFT: u32 = 10;
const PATIENCE: Duration = Duration::from_secs(8);

fn survey(monitor: &Monitor) -> Result<Arc<Survey>, Refusal> {
    let why = "the node's first survey is still under way; ask again";
    monitor
        .surveys
        .get(THRIFT, PATIENCE)
        .ok_or(Refusal(StatusCode::SERVICE_UNAVAILABLE, why.into()))
}

pub(crate) fn cache(monitor: &Monitor, query: &Query) -> Answer {
    let limit = query.number("limit")?.unwrap_or(usize::MAX);
    let mut report = survey(monitor)?.report.clone();
    report.narrow(query.text("topic").ok(), limit);
    Ok(serde_json::to_string(&report).expect("a report has only plain fields"))
}

pub(crate) fn groups(monitor: &Monitor, query: &Query) -> Answer {
    let (survey, wanted) = (survey(monitor)?, query.text("name").ok());
    let (all_offsets, outlooks) = (&survey.all_offsets, &survey.report.groups);
    let groups =
        all_offsets.groups.iter().filter(|group| wanted.is_none_or(|name| group.id == name));
    let groups = groups.map(|group| {
        let lags = || all_offsets.lags(group);
        let partitions = lags().map(|(id, offset, lag)| {
            json!({
                "topic": id.topic,
                "partition": id.index,
                "committed_offset": offset,
                "end_offset": all_offsets.partitions[id].map(|log| log.end),
                "lag_records": lag,
            })
        });
        let outlook = outlooks.binary_search_by(|one| one.group.cmp(&group.id)).ok();
        json!({
            "name": group.id,
            "state": group.state,
            "coordinator": group.coordinator,
            "topics": group.topics,
            "lag_records": lags().try_fold(0u64, |sum, one| Some(sum.saturating_add(one.2?))),
            "outlook": outlook.map(|at| outlooks[at].outlook),
            "falls_out_in_seconds": outlook.and_then(|at| outlooks[at].falls_out_in_seconds),
            "partitions": wanted.map(|_| Value::from_iter(partitions)),
        })
    });
    Ok(json!({ "groups": Value::from_iter(groups), "notes": survey.report.notes }).to_string())
}
