//! `/api/cache` and `/api/groups`, which report the latest scan.

use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{ApiResult, HttpError, Query};
use crate::http::Monitor;
use crate::http::scan::Scan;

/// The share of a core that scans for these routes may use.
const MAX_CPU_PERCENT: u32 = 10;
const SCAN_TIMEOUT: Duration = Duration::from_secs(8);

fn latest(monitor: &Monitor) -> Result<Arc<Scan>, HttpError> {
    let why = "the node's first scan is still under way; ask again";
    let scan = monitor.scanner.get(MAX_CPU_PERCENT, SCAN_TIMEOUT);
    scan.ok_or(HttpError(StatusCode::SERVICE_UNAVAILABLE, why.into()))
}

pub(crate) fn cache(monitor: &Monitor, query: &Query) -> ApiResult {
    let limit = query.number("limit")?.unwrap_or(usize::MAX);
    let mut report = latest(monitor)?.report.clone();
    report.narrow(query.text("topic").ok(), limit);
    Ok(serde_json::to_string(&report).expect("a report has only plain fields"))
}

pub(crate) fn groups(monitor: &Monitor, query: &Query) -> ApiResult {
    let (scan, wanted) = (latest(monitor)?, query.text("name").ok());
    let (all_offsets, outlooks) = (&scan.all_offsets, &scan.report.groups);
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
            "is_stopped": outlook.map(|at| outlooks[at].is_stopped),
            "outlook": outlook.map(|at| outlooks[at].outlook),
            "falls_out_in_seconds": outlook.and_then(|at| outlooks[at].falls_out_in_seconds),
            "partitions": wanted.map(|_| Value::from_iter(partitions)),
        })
    });
    Ok(json!({ "groups": Value::from_iter(groups), "notes": scan.report.notes }).to_string())
}
