//! `/api/cluster` and `/api/history`: how every broker is now, and its traffic in the last hour.

use std::collections::BTreeMap;

use hyper::StatusCode;
use penstock_broker::CLUSTER;
use penstock_core::NodeId;
use penstock_core::access::Operation;
use penstock_core::metadata::Image;
use serde_json::{Value, json};

use super::common::{with_broker, with_node};
use super::{ApiResult, HttpError, Query};
use crate::http::cluster::{Peer, Rates};
use crate::http::partition_counts::PartitionCounts;
use crate::http::viewer::Viewer;
use crate::http::{Monitor, health};

/// Each span of the history in minutes, with the seconds between its points.
const SPANS: [(i64, i64); 4] = [(1, 2), (5, 5), (15, 20), (60, 60)];
/// The history ends this long ago, since a broker's latest samples are still to be polled.
const HISTORY_DELAY_MS: i64 = 2200;

/// Without a quorum the metadata is frozen, so only a broker's own response tells whether it is up.
fn state(image: &Image, has_quorum: bool, id: NodeId, peer: Option<&Peer>) -> &'static str {
    let is_silent = peer.is_some_and(|peer| peer.is_silent);
    match has_quorum {
        true if image.brokers[&id].fenced => "down",
        true if !image.is_active(id) => "stopping",
        true if is_silent => "silent",
        true => "up",
        false if is_silent => "down",
        false if peer.is_some_and(Peer::has_been_polled) => "up",
        false => "unknown",
    }
}

pub(crate) fn cluster(monitor: &Monitor, viewer: &Viewer, _: &Query) -> ApiResult {
    let (inspector, has_figures) = (&monitor.inspector, viewer.may(Operation::Describe, CLUSTER));
    let (node, node_status) = (inspector.node(), inspector.node_status().0);
    let (image, has_quorum) = (&node_status.image, health::has_quorum(inspector));
    let (mut counts, mut led, mut topic_count) = (PartitionCounts::default(), BTreeMap::new(), 0);
    for topic in image.topics.values().filter(|topic| viewer.may_describe_topic(&topic.name)) {
        topic_count += 1;
        for (_, partition) in topic.iter() {
            counts.add(image, topic, partition);
            *led.entry(partition.leader).or_insert(0) += 1;
        }
    }
    let (peers, now_ms) = (monitor.peers.watch(), inspector.uptime_ms());
    let age = |ms: i64| (now_ms - ms) as f64 / 1e3;
    let figures = |id: &NodeId| {
        let peer = peers.by_id.get(id).filter(|_| has_figures)?;
        Some(json!({
            "is_current": peer.is_current(now_ms),
            "age_seconds": peer.reported_ms.map(age),
            "error": peer.failure,
            "facts": peer.facts,
            "recent": Rates::of(&[peer.recent(now_ms)], true),
        }))
    };
    let brokers = image.brokers.values().map(|broker| {
        with_broker(broker, json!({
            "state": state(image, has_quorum, broker.id, peers.by_id.get(&broker.id)),
            "leader_count": led.get(&Some(broker.id)).unwrap_or(&0),
            "replica_count": has_figures.then(|| image.load.get(&broker.id).map_or(0, |it| it.replicas)),
            "report": figures(&broker.id),
        }))
    });
    let recent = Vec::from_iter(peers.by_id.values().map(|peer| peer.recent(now_ms)));
    let page = json!({
        "is_ready": health::readiness(inspector).is_ok(),
        "has_quorum": has_quorum,
        "metadata_age_seconds": if has_quorum { Some(0.0) } else { peers.quorum_seen_ms.map(age) },
        "controller": node_status.status.active_controller.filter(|_| has_quorum),
        "brokers": Value::from_iter(brokers),
        "topic_count": topic_count,
        "partition_count": counts.partitions,
        "offline_count": counts.offline,
        "under_replicated_count": counts.under_replicated,
        "under_min_isr_count": counts.under_min_isr,
        "user": viewer.0.as_ref().map(|it| json!({ "principal": it.principal, "has_session": it.has_session })),
        "has_figures": has_figures,
        "report": figures(&node.config.node_id),
        "recent": Rates::of(&recent, true).filter(|_| has_figures),
    });
    Ok(with_node(inspector, page).to_string())
}

pub(crate) fn history(monitor: &Monitor, viewer: &Viewer, query: &Query) -> ApiResult {
    viewer.require(Operation::Describe, CLUSTER)?;
    let (image, wanted) =
        (monitor.inspector.node_status().0.image, query.number::<i64>("minutes")?);
    let (peers, now_ms) = (monitor.peers.watch(), monitor.inspector.uptime_ms());
    let brokers = || peers.by_id.iter().filter(|(id, _)| image.brokers.contains_key(*id));
    let covers_all = |minutes: i64| {
        let earlier = i64::MIN..now_ms - minutes * 60_000;
        minutes == 60
            || brokers().all(|(_, peer)| peer.history.within(earlier.clone()).next().is_none())
    };
    let span =
        SPANS.into_iter().find(|span| wanted.map_or_else(|| covers_all(span.0), |it| it == span.0));
    let bad = || HttpError(StatusCode::BAD_REQUEST, "minutes must be 1, 5, 15 or 60".into());
    let (minutes, step_seconds) = span.ok_or_else(bad)?;
    let (step_ms, last_ms) = (step_seconds * 1000, now_ms - HISTORY_DELAY_MS);
    // Steps keep their places from one request to the next. The last one grows until another fits.
    let steps =
        (last_ms - minutes * 60_000).div_euclid(step_ms) + 1..=(last_ms - 1500).div_euclid(step_ms);
    let points = steps.clone().map(|step| {
        let end_ms = if step == *steps.end() { last_ms } else { (step + 1) * step_ms };
        let each =
            Vec::from_iter(brokers().map(|(_, it)| it.history.within(step * step_ms..end_ms)));
        json!({
            "age_seconds": (last_ms - end_ms) as f64 / 1e3,
            "total": Rates::of(&each, false),
            "brokers": Vec::from_iter(each.chunks(1).map(|one| Rates::of(one, false))),
        })
    });
    let page = json!({
        "minutes": minutes,
        "step_seconds": step_seconds,
        "delay_seconds": HISTORY_DELAY_MS as f64 / 1e3,
        "brokers": Vec::from_iter(brokers().map(|(id, _)| id)),
        "points": Value::from_iter(points),
    });
    Ok(page.to_string())
}
