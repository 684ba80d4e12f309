//! `/api/topics` and `/api/topic`: the cluster's topics, from this node's metadata image.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{ApiResult, HttpError, Query};
use crate::http::Monitor;
use crate::http::partition_counts::PartitionCounts;

pub(crate) fn topics(monitor: &Monitor, _: &Query) -> ApiResult {
    let (image, totals) = (monitor.inspector.node_status().0.image, monitor.counters.read());
    let topics = image.names.values().map(|id| &image.topics[id]).map(|topic| {
        let mut counts = PartitionCounts::default();
        topic.iter().for_each(|(_, partition)| counts.add(&image, topic, partition));
        let traffic = totals.topics.get(&*topic.name).copied().unwrap_or_default();
        json!({
            "name": *topic.name,
            "partition_count": counts.partitions,
            "replication_factor": topic.iter().map(|(_, it)| it.replicas.len()).min(),
            "offline_count": counts.offline,
            "under_replicated_count": counts.under_replicated,
            "under_min_isr_count": counts.under_min_isr,
            "produced_bytes": traffic.produced_bytes,
            "consumed_bytes": traffic.by_consumers.cache + traffic.by_consumers.disk,
        })
    });
    let uptime_seconds = monitor.inspector.uptime().as_secs_f64();
    Ok(json!({ "uptime_seconds": uptime_seconds, "topics": Value::from_iter(topics) }).to_string())
}

pub(crate) fn topic(monitor: &Monitor, query: &Query) -> ApiResult {
    let (image, name) = (monitor.inspector.node_status().0.image, query.text("name")?);
    let missing = || HttpError(StatusCode::NOT_FOUND, format!("topic {name} does not exist"));
    let topic = image.topic_named(name).ok_or_else(missing)?;
    let partitions = topic.iter().map(|(id, partition)| {
        json!({
            "partition": id.index,
            "leader": partition.leader,
            "leader_epoch": partition.leader_epoch,
            "replicas": partition.replicas,
            "adding": partition.adding,
            "isr": partition.isr,
            "min_isr": image.min_isr(topic, partition),
        })
    });
    let partitions = Value::from_iter(partitions);
    Ok(json!({ "name": name, "settings": *topic.overrides, "partitions": partitions }).to_string())
}
