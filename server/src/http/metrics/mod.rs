//! `/metrics`. Each metric is declared once, where it is written, and the manual's table is made
//! from those declarations.

mod exposition;
mod families;
mod process;

use std::sync::Arc;
use std::time::Duration;

use crate::http::counters::Reading;
use crate::http::space::{DataDir, data_dirs};
use crate::http::survey::Survey;
use crate::http::tally::Tally;
use crate::http::{Monitor, health};
use process::Process;

/// Surveys for scrapes take at most a hundredth of a core.
const THRIFT: u32 = 100;
const PATIENCE: Duration = Duration::from_secs(1);

/// All that one scrape tells.
#[derive(Default)]
struct Facts {
    node_id: i32,
    cluster_id: String,
    is_ready: bool,
    reading: Reading,
    led: Tally,
    offline: usize,
    /// Those that are up, and the rest.
    brokers: [usize; 2],
    controller: Option<i32>,
    controller_changes: u64,
    data_dirs: Vec<DataDir>,
    survey: Option<Arc<Survey>>,
    process: Process,
}

pub(crate) fn render(monitor: &Monitor) -> String {
    let (inspector, survey) = (&monitor.inspector, monitor.surveys.get(THRIFT, PATIENCE));
    let (node, node_status) = (inspector.node(), inspector.node_status().0);
    let (image, tallies) = (&node_status.image, Tally::by_leader(&node_status.image));
    let up = image.brokers.keys().filter(|id| image.is_active(**id)).count();
    let facts = Facts {
        node_id: node.config.node_id.0,
        cluster_id: node.cluster_id.clone(),
        is_ready: health::readiness(inspector).is_ok(),
        reading: monitor.counters.read(),
        led: tallies.get(&Some(node.config.node_id)).copied().unwrap_or_default(),
        offline: tallies.get(&None).map_or(0, |tally| tally.offline),
        brokers: [up, image.brokers.len() - up],
        controller: node_status.status.active_controller.map(|id| id.0),
        controller_changes: node_status.controller_changes,
        data_dirs: data_dirs(node),
        survey,
        process: Process::read(inspector.uptime()),
    };
    families::expose(&facts).text
}

#[cfg(test)]
mod tests {
    use super::*;

    const MARKER: &str =
        "<!-- The rest of this page is generated from server/src/http/metrics/. -->\n";

    #[test]
    fn the_manual_lists_every_metric_as_it_is_declared() {
        let mut table = "\n| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n".to_string();
        for family in families::expose(&Facts::default()).families {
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
