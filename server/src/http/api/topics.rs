//! `/api/topics` and `/api/topic`: the cluster's topics, from this node's metadata image, with
//! their sizes and traffic from the brokers.

use hyper::StatusCode;
use penstock_broker::CLUSTER;
use penstock_client::TopicPartition;
use penstock_core::access::{Operation, ResourceType};
use serde_json::{Value, json};

use super::{ApiResult, HttpError, Query};
use crate::http::Monitor;
use crate::http::partition_counts::PartitionCounts;
use crate::http::viewer::Viewer;

pub(crate) fn topics(monitor: &Monitor, viewer: &Viewer, query: &Query) -> ApiResult {
    let (image, totals) = (monitor.inspector.node_status().0.image, monitor.counters.read());
    let has_figures = viewer.may(Operation::Describe, CLUSTER);
    let has_sizes = has_figures && query.text("sizes").ok() != Some("false");
    let measured = has_sizes.then(|| monitor.sizes.of(&monitor.peers, None));
    let (peers, now_ms) = (monitor.peers.watch(), monitor.inspector.uptime_ms());
    let visible = image.names.values().map(|id| &image.topics[id]);
    let topics = visible.filter(|topic| viewer.may_describe_topic(&topic.name)).map(|topic| {
        let size =
            |index| measured.as_ref()?.sizes.get(&TopicPartition::new(&topic.name, index)).copied();
        // A leader that gives no report leaves its topics' rates unknown.
        let is_reported = |id| peers.by_id.get(&id).is_some_and(|peer| peer.is_current(now_ms));
        let has_rates =
            has_figures && topic.iter().all(|(_, it)| it.leader.is_none_or(is_reported));
        let reports = || peers.by_id.values().filter(|peer| peer.is_current(now_ms));
        let rate = |at: usize| {
            let rates = reports().filter_map(|peer| Some(peer.topics.get(&*topic.name)?[at]));
            has_rates.then(|| rates.fold(0.0, |sum, rate| sum + rate))
        };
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
            "size_bytes": topic.iter().map(|(id, _)| size(id.index)).sum::<Option<u64>>(),
            "produced_bytes": has_figures.then_some(traffic.produced_bytes),
            "consumed_bytes": has_figures.then_some(traffic.consumed_bytes()),
            "produced_bytes_per_second": rate(0),
            "consumed_bytes_per_second": rate(1),
        })
    });
    let page = json!({
        "uptime_seconds": monitor.inspector.uptime().as_secs_f64(),
        "sizes_age_seconds": measured.as_ref().map(|it| it.at.elapsed().as_secs_f64()),
        "topics": Value::from_iter(topics),
    });
    Ok(page.to_string())
}

pub(crate) fn topic(monitor: &Monitor, viewer: &Viewer, query: &Query) -> ApiResult {
    let (image, name) = (monitor.inspector.node_status().0.image, query.text("name")?);
    viewer.require(Operation::Describe, (ResourceType::Topic, name))?;
    let missing = || HttpError(StatusCode::NOT_FOUND, format!("topic {name} does not exist"));
    let topic = image.topic_named(name).ok_or_else(missing)?;
    let measured = monitor.sizes.of(&monitor.peers, Some(name));
    let has_sizes = viewer.may(Operation::Describe, CLUSTER);
    let partitions = topic.iter().map(|(id, partition)| {
        let named = TopicPartition::new(name, id.index);
        json!({
            "partition": id.index,
            "leader": partition.leader,
            "leader_epoch": partition.leader_epoch,
            "replicas": partition.replicas,
            "adding": partition.adding,
            "isr": partition.isr,
            "min_isr": image.min_isr(topic, partition),
            "start_offset": measured.bounds.get(&named).map(|log| log.start),
            "end_offset": measured.bounds.get(&named).map(|log| log.end),
            "size_bytes": measured.sizes.get(&named).filter(|_| has_sizes),
        })
    });
    let has_settings = viewer.may(Operation::DescribeConfigs, (ResourceType::Topic, name));
    let page = json!({
        "name": name,
        "settings": has_settings.then_some(&*topic.overrides),
        "sizes_age_seconds": measured.at.elapsed().as_secs_f64(),
        "partitions": Value::from_iter(partitions),
    });
    Ok(page.to_string())
}
