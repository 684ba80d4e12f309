//! `/api/cache`: the page cache report of this node, of another broker, or of all of them.

use hyper::StatusCode;
use penstock_broker::CLUSTER;
use penstock_core::NodeId;
use penstock_core::access::Operation;
use penstock_tuning::cache::{self, cluster_report};

use super::{ApiResult, HttpError, Query, latest_scan};
use crate::http::Monitor;
use crate::http::scan::PROFILE_CPU_PERCENT;
use crate::http::viewer::Viewer;

pub(crate) fn cache(monitor: &Monitor, viewer: &Viewer, query: &Query) -> ApiResult {
    viewer.require(Operation::Describe, CLUSTER)?;
    let (topic, limit) = (query.text("topic").ok(), query.number("limit")?.unwrap_or(usize::MAX));
    let may_see = |group: &str, topic: &str| {
        viewer.may_describe_group(group) && viewer.may_describe_topic(topic)
    };
    let report = match query.text("broker") {
        Err(_) => latest_scan(monitor, PROFILE_CPU_PERCENT)?.report_for(&may_see, topic, limit),
        Ok(broker) => {
            let only = if broker == "all" { None } else { query.number("broker")?.map(NodeId) };
            let query = cache::Query { topic: topic.map(String::from), limit, is_repeated: true };
            let report =
                monitor.peers.client().and_then(|mut it| cluster_report(&mut it, only, &query));
            let mut report = report
                .map_err(|why| HttpError(StatusCode::SERVICE_UNAVAILABLE, format!("{why:#}")))?;
            report.hide_groups(may_see);
            report.groups.retain(|it| viewer.may_describe_group(&it.group));
            report
        }
    };
    Ok(serde_json::to_string(&report).expect("a report has only plain fields"))
}
