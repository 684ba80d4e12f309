//! This node's load and running totals, and the brokers of its cluster. Rates are the reader's to
//! work out, from two answers.

use penstock_broker::metrics::{Histogram, RequestKind, Stage};
use serde_json::{Map, Value, json};

use super::{Answer, Query};
use crate::http::counters::Reading;
use crate::http::space::data_dirs;
use crate::http::tally::Tally;
use crate::http::{Monitor, health};

const PRODUCE_KEY: usize = 0;
const FETCH_KEY: usize = 1;

pub(crate) fn node(monitor: &Monitor, _: &Query) -> Answer {
    let (inspector, reading) = (&monitor.inspector, monitor.counters.read());
    let (node, node_status) = (inspector.node(), inspector.node_status().0);
    let (image, tallies) = (&node_status.image, Tally::by_leader(&node_status.image));
    let sum = |part: fn(&Tally) -> usize| tallies.values().map(part).sum::<usize>();
    let brokers = image.brokers.values().map(|broker| {
        let leaving = if broker.fenced { "down" } else { "stopping" };
        json!({
            "id": broker.id,
            "address": broker.inter_broker_endpoint().map(ToString::to_string),
            "rack": broker.rack,
            "state": if image.is_active(broker.id) { "up" } else { leaving },
            "leader_count": tallies.get(&Some(broker.id)).map_or(0, |tally| tally.partitions),
            "replica_count": image.load.get(&broker.id).map_or(0, |load| load.replicas),
        })
    });
    let shards = reading.shards.iter().map(|shard| {
        json!({
            "cpu": shard.cpu,
            "is_responsive": shard.is_responsive,
            "cpu_seconds": shard.cpu_seconds,
            "connections": shard.connections,
            "replicas": shard.replicas,
            "stalls": shard.stalls,
        })
    });
    let dirs = data_dirs(node).into_iter().map(|dir| {
        json!({ "path": dir.path, "total_bytes": dir.total_bytes, "free_bytes": dir.free_bytes })
    });
    let page = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "node_id": node.config.node_id,
        "cluster_id": node.cluster_id,
        "is_broker": node.config.is_broker,
        "uptime_seconds": inspector.uptime().as_secs_f64(),
        "not_ready_because": health::readiness(inspector).err(),
        "controller": node_status.status.active_controller,
        "brokers": Value::from_iter(brokers),
        "topic_count": image.topics.len(),
        "partition_count": sum(|tally| tally.partitions),
        "offline_count": sum(|tally| tally.offline),
        "under_replicated_count": sum(|tally| tally.under_replicated),
        "under_min_isr_count": sum(|tally| tally.under_min_isr),
        "shards": Value::from_iter(shards),
        "data_dirs": Value::from_iter(dirs),
        "totals": totals(&reading),
        "latency": latency(&reading),
    });
    Ok(page.to_string())
}

fn totals(reading: &Reading) -> Value {
    let topics = || reading.topics.values();
    json!({
        "produced_bytes": topics().map(|it| it.produced_bytes).sum::<u64>(),
        "produced_records": topics().map(|it| it.produced_records).sum::<u64>(),
        "consumed_bytes": topics().map(|it| it.by_consumers.cache + it.by_consumers.disk).sum::<u64>(),
        "cache_bytes": reading.fetched().map(|(_, bytes)| bytes.cache).sum::<u64>(),
        "disk_bytes": reading.fetched().map(|(_, bytes)| bytes.disk).sum::<u64>(),
        "slow_requests": reading.total.slow_requests.iter().sum::<u64>(),
        "errors": reading.total.errors.values().sum::<u64>(),
    })
}

fn latency(reading: &Reading) -> Value {
    let none = Histogram::default();
    let of = |key: usize, kind: RequestKind| {
        let buckets = reading.total.requests.get(key).unwrap_or(&none).buckets();
        let stages = Stage::ALL.iter().zip(&reading.total.stages[kind as usize]);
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
