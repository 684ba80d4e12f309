//! `/api/node`: this node's load and running totals, and the cluster's brokers. The client computes
//! rates from two responses.

use penstock_broker::CLUSTER;
use penstock_broker::metrics::{Histogram, RequestKind, Stage};
use penstock_core::access::Operation;
use serde_json::{Map, Value, json};

use super::common::{with_broker, with_node};
use super::{ApiResult, Query};
use crate::http::counters::Totals;
use crate::http::data_dirs::data_dirs;
use crate::http::partition_counts::PartitionCounts;
use crate::http::viewer::Viewer;
use crate::http::{Monitor, health};

const PRODUCE_KEY: usize = 0;
const FETCH_KEY: usize = 1;

pub(crate) fn node(monitor: &Monitor, viewer: &Viewer, _: &Query) -> ApiResult {
    viewer.require(Operation::Describe, CLUSTER)?;
    let (inspector, totals) = (&monitor.inspector, monitor.counters.read());
    let (node, node_status) = (inspector.node(), inspector.node_status().0);
    let (image, by_leader) = (&node_status.image, PartitionCounts::by_leader(&node_status.image));
    let sum = |part: fn(&PartitionCounts) -> usize| by_leader.values().map(part).sum::<usize>();
    let brokers = image.brokers.values().map(|broker| {
        let leaving = if broker.fenced { "down" } else { "stopping" };
        with_broker(broker, json!({
            "state": if image.is_active(broker.id) { "up" } else { leaving },
            "leader_count": by_leader.get(&Some(broker.id)).map_or(0, |counts| counts.partitions),
            "replica_count": image.load.get(&broker.id).map_or(0, |load| load.replicas),
        }))
    });

    let page = json!({
        "not_ready_because": health::readiness(inspector).err(),
        "controller": node_status.status.active_controller,
        "brokers": Value::from_iter(brokers),
        "topic_count": image.topics.len(),
        "partition_count": sum(|counts| counts.partitions),
        "offline_count": sum(|counts| counts.offline),
        "under_replicated_count": sum(|counts| counts.under_replicated),
        "under_min_isr_count": sum(|counts| counts.under_min_isr),
        "shards": totals.shards,
        "data_dirs": data_dirs(node),
        "totals": totals_json(&totals),
        "latency": latency(&totals),
    });
    Ok(with_node(inspector, page).to_string())
}

fn totals_json(totals: &Totals) -> Value {
    let traffic = totals.counts.traffic();
    json!({
        "produced_bytes": traffic.produced_bytes,
        "produced_records": traffic.produced_records,
        "consumed_bytes": traffic.consumed_bytes(),
        "cache_bytes": traffic.fetched().cache,
        "disk_bytes": traffic.fetched().disk,
        "slow_requests": totals.counts.slow_requests.iter().sum::<u64>(),
        "errors": totals.counts.errors.values().sum::<u64>(),
    })
}

fn latency(totals: &Totals) -> Value {
    let none = Histogram::default();
    let of = |key: usize, kind: RequestKind| {
        let buckets = totals.counts.requests.get(key).unwrap_or(&none).buckets();
        let stages = Stage::ALL.iter().zip(&totals.counts.stages[kind as usize]);
        let stages = stages.map(|(stage, spent)| (stage.name().into(), json!(spent.sum_us)));
        json!({
            "counts": Value::from_iter(buckets.map(|(_, count)| count)),
            "stage_us": Map::from_iter(stages),
        })
    };
    json!({
        "bounds_us": Value::from_iter(none.buckets().map(|(bound, _)| bound)),
        "produce": of(PRODUCE_KEY, RequestKind::Produce),
        "fetch": of(FETCH_KEY, RequestKind::Fetch),
    })
}
