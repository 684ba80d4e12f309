//! Fetches the cache report that a running node serves over HTTP.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use penstock_client::{Client, Resource};
use penstock_core::{Endpoint, NodeId};

use super::Report;
use super::report::FORMAT_VERSION;

const MAX_REPORT_BYTES: u64 = 1 << 30;

/// Finds a broker's HTTP listener. `node` may be `None` if the cluster has only one broker, or if
/// `via` is that broker's address.
pub fn http_listener_of(
    client: &mut Client,
    node: Option<NodeId>,
    via: &Endpoint,
) -> Result<Endpoint> {
    let brokers = client.metadata(Some(&[]))?.brokers;
    let only = |fits: &dyn Fn(&Endpoint) -> bool| {
        let mut fitting = brokers.iter().filter(|broker| fits(&broker.address));
        fitting.next().filter(|_| fitting.next().is_none())
    };
    let broker = match node {
        Some(id) => brokers.iter().find(|broker| broker.id == id),
        None => only(&|_| true).or(only(&|at| at == via)).or(only(&|at| at.port == via.port)),
    };
    let ids: Vec<_> = brokers.iter().map(|broker| broker.id.to_string()).collect();
    let broker = broker.with_context(|| {
        format!("each node has a cache of its own: choose among {} with --broker", ids.join(", "))
    })?;
    let (id, settings) = (broker.id, client.configs(Resource::Broker(broker.id))?);
    let instead = "or run `penstock profile cache DIR` on its host, with one of its log.dirs";
    let setting = settings.into_iter().find(|setting| setting.name == "http.listener");
    let setting = setting
        .with_context(|| format!("broker {id} is not Penstock. Name one that is, {instead}"))?;
    let mut address = Endpoint::parse(&setting.value.unwrap_or_default())
        .with_context(|| format!("node {id} serves no HTTP. Set its http.listener, {instead}"))?;
    if address.is_wildcard() {
        address.host = broker.address.host.clone();
    }
    Ok(address)
}

/// Fetches a report that lists at most `limit` partitions, of one topic or of all.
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
    let report: Report = serde_json::from_slice(&body)
        .map_err(|error| anyhow!("{at} does not answer as a Penstock node does: {error}"))?;
    let version = report.format_version;
    ensure!(
        version == FORMAT_VERSION,
        "{at} reports in format {version}, which needs a later penstock"
    );
    Ok(report)
}
