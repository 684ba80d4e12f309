//! `/api/links`: each cluster link, as `penstock link status --json` gives it.

use hyper::StatusCode;
use penstock_broker::CLUSTER;
use penstock_client::links::LinkStatus;
use penstock_core::access::Operation;
use serde_json::{Value, json};

use super::{ApiResult, HttpError, Query};
use crate::http::Monitor;
use crate::http::viewer::Viewer;

pub(crate) fn links(monitor: &Monitor, viewer: &Viewer, _: &Query) -> ApiResult {
    viewer.require(Operation::Describe, CLUSTER)?;
    let statuses = match monitor.inspector.node_status().0.image.links.is_empty() {
        true => Ok(Vec::new()),
        false => monitor.peers.client().and_then(|mut client| Ok(client.link_statuses(None)?)),
    };
    let statuses = statuses
        .map_err(|error| HttpError(StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")))?;
    Ok(json!({ "links": Value::from_iter(statuses.iter().map(LinkStatus::to_json)) }).to_string())
}
