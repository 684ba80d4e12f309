//! `/metrics`. Each metric is declared once, where it is written, and the manual's table is made
//! from those declarations.

mod exposition;
mod families;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use penstock_broker::telemetry;
use penstock_client::groups::GroupOffsets;
use penstock_host::process::ProcessStats;
use penstock_remote::Remote;
use penstock_security::Expiry;

use crate::http::counters::Totals;
use crate::http::data_dirs::{DataDir, data_dirs, hung_dirs};
use crate::http::partition_counts::PartitionCounts;
use crate::http::scan::{MONITORING_CPU_PERCENT, Scan};
use crate::http::{Monitor, health};

const SCAN_TIMEOUT: Duration = Duration::from_secs(1);

/// The values that one scrape reports.
#[derive(Default)]
struct Scrape {
    node_id: i32,
    cluster_id: String,
    is_ready: bool,
    uses_epoll: bool,
    certificates: BTreeSet<Expiry>,
    audit_drops: Option<u64>,
    totals: Totals,
    led: PartitionCounts,
    offline: usize,
    /// The numbers of brokers that are up and down.
    brokers: [usize; 2],
    controller: Option<i32>,
    controller_changes: u64,
    data_dirs: Vec<DataDir>,
    hung_dirs: Vec<(String, bool)>,
    coordinator_bytes: [(&'static str, usize); 3],
    /// The bytes that have been uploaded to the bucket and downloaded from it, if there is one.
    remote_bytes: Option<[u64; 2]>,
    /// How many problems each link's last survey had, if this node makes the surveys.
    link_problems: Vec<(Arc<str>, usize)>,
    scan: Option<Arc<Scan>>,
    /// The lag in records and in seconds of the groups that this node coordinates, by group and topic.
    lags: BTreeMap<(String, String), (Option<u64>, Option<f64>)>,
    telemetry: telemetry::Report,
    process: ProcessStats,
}

pub(crate) fn render(monitor: &Monitor) -> String {
    let (inspector, scan) =
        (&monitor.inspector, monitor.scanner.get(MONITORING_CPU_PERCENT, SCAN_TIMEOUT));
    let (node, node_status) = (inspector.node(), inspector.node_status().0);
    let (image, by_leader) = (&node_status.image, PartitionCounts::by_leader(&node_status.image));
    let up = image.brokers.keys().filter(|id| image.is_active(**id)).count();
    let link_problems =
        node.links.surveys().iter().map(|(name, it)| (name.clone(), it.1.problems.len())).collect();
    let scrape = Scrape {
        node_id: node.config.node_id.0,
        cluster_id: node.cluster_id.clone(),
        is_ready: health::readiness(inspector).is_ok(),
        uses_epoll: inspector.uses_epoll(),
        certificates: inspector.certificate_expiries(),
        audit_drops: inspector.node().audit_log.as_ref().map(|log| log.dropped()),
        totals: monitor.counters.read(),
        led: by_leader.get(&Some(node.config.node_id)).copied().unwrap_or_default(),
        offline: by_leader.get(&None).map_or(0, |counts| counts.offline),
        brokers: [up, image.brokers.len() - up],
        controller: node_status.status.active_controller.map(|id| id.0),
        controller_changes: node_status.controller_changes,
        data_dirs: data_dirs(node),
        hung_dirs: hung_dirs(node),
        remote_bytes: node.remote.as_ref().map(Remote::transferred_bytes),
        link_problems,
        coordinator_bytes: [
            ("group", node.coordinator_memory.groups.bytes()),
            ("offsets", node.coordinator_memory.offsets.bytes()),
            ("transaction", node.coordinator_memory.transactions.bytes()),
        ],
        lags: scan.as_ref().map(|scan| own_lags(monitor, scan)).unwrap_or_default(),
        scan,
        telemetry: node.telemetry.report(image, inspector.steady_ms()),
        process: ProcessStats::of_this_process(),
    };
    families::expose(&scrape).text
}

fn own_lags(
    monitor: &Monitor,
    scan: &Arc<Scan>,
) -> BTreeMap<(String, String), (Option<u64>, Option<f64>)> {
    let is_own =
        |group: &GroupOffsets| group.coordinator == monitor.inspector.node().config.node_id;
    let (state, mut lags) = (monitor.lags.at(scan, &monitor.peers, is_own), BTreeMap::new());
    let all_offsets = &state.scan.as_ref().unwrap_or(scan).all_offsets;
    for group in all_offsets.groups.iter().filter(|group| is_own(group)) {
        for (id, committed, lag) in all_offsets.lags(group) {
            let key = (group.id.clone(), id.topic.clone());
            let (records, seconds) = lags.entry(key).or_insert((Some(0u64), Some(0f64)));
            *records = records.zip(lag).map(|(sum, lag)| sum.saturating_add(lag));
            *seconds = seconds.zip(state.seconds(id, committed)).map(|(a, b)| a.max(b));
        }
    }
    lags
}

#[cfg(test)]
mod tests {
    use super::*;

    const MARKER: &str =
        "<!-- The rest of this page is generated from server/src/http/metrics/. -->\n";

    #[test]
    fn the_manual_lists_every_metric_as_it_is_declared() {
        let mut table = "\n| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n".to_string();
        for family in families::expose(&Scrape::default()).families {
            let (name, labels) = (family.name, family.labels.join(", "));
            table += &format!("| `{name}` | {} | {labels} | {} |\n", family.kind, family.help);
        }
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/monitoring.md");
        let page = std::fs::read_to_string(path).unwrap();
        let (prose, listed) = page.split_once(MARKER).unwrap();
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(path, [prose, MARKER, &table].concat()).unwrap();
        } else {
            assert!(listed == table, "run UPDATE_DOCS=1 cargo test -p penstock-server");
        }
    }
}
