//! Fetches the cache reports of running nodes, through Kafka's protocol or over HTTP.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use penstock_client::Client;
use penstock_core::{Endpoint, NodeId};
use serde::{Deserialize, Serialize};

use super::Report;
use super::report::FORMAT_VERSION;

const MAX_REPORT_BYTES: u64 = 1 << 30;

/// Asks a broker for a report that lists at most `limit` partitions, of one topic or of all.
#[derive(Debug, Serialize, Deserialize)]
pub struct Query {
    pub topic: Option<String>,
    pub limit: usize,
    /// Whether the query is repeated for as long as a console is open, so that an older scan will do.
    pub is_repeated: bool,
}

/// Adds up the reports of all brokers, or of `only` one. A broker that gives none is named in the
/// result, which is an error if no broker gives one.
pub fn cluster_report(client: &mut Client, only: Option<NodeId>, query: &Query) -> Result<Report> {
    let (mut reports, mut missing) = (Vec::new(), Vec::new());
    for (id, encoded) in client.cache_reports(only, serde_json::to_vec(query)?)? {
        match encoded.map_err(Into::into).and_then(|it| decode(&it, &format!("broker {id}"))) {
            Ok(report) => reports.push(report),
            Err(error) => missing.push((id.0, error.to_string())),
        }
    }
    if reports.is_empty() {
        let causes: Vec<_> = missing.into_iter().map(|(_, why)| why).collect();
        bail!(
            "{}",
            if causes.is_empty() { "the cluster has no brokers".into() } else { causes.join("; ") }
        );
    }
    let mut report = Report::of_nodes(reports, missing);
    report.truncate(query.limit);
    Ok(report)
}

/// Fetches from a node's `http.listener` a report that lists at most `limit` partitions, of one
/// topic or of all.
pub fn fetch_report(
    at: &Endpoint,
    topic: Option<&str>,
    limit: usize,
    timeout: Duration,
) -> Result<Report> {
    let settings = ureq::Agent::config_builder().proxy(None).max_redirects(0);
    let agent =
        settings.timeout_global(Some(timeout)).http_status_as_error(false).build().new_agent();
    let request = agent.get(format!("http://{at}/api/cache")).query("limit", limit.to_string());
    let mut response = (request.query_pairs(topic.map(|topic| ("topic", topic))).call())
        .map_err(|error| anyhow!("cannot reach a node's http.listener at {at}: {error}"))?;
    let body = response.body_mut().with_config().limit(MAX_REPORT_BYTES).read_to_vec();
    let body = body.map_err(|error| anyhow!("cannot read the response from {at}: {error}"))?;
    let said = String::from_utf8_lossy(&body[..body.len().min(300)]);
    let status = response.status();
    ensure!(status.is_success(), "{at} answers {status}: {}", said.trim().escape_debug());
    decode(&body, &at.to_string())
}

fn decode(encoded: &[u8], sender: &str) -> Result<Report> {
    let report: Report = serde_json::from_slice(encoded)
        .map_err(|error| anyhow!("{sender} does not answer as a Penstock node does: {error}"))?;
    let version = report.format_version;
    ensure!(
        version == FORMAT_VERSION,
        "{sender} reports in format {version}, which needs a later penstock"
    );
    Ok(report)
}
