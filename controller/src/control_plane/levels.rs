//! Which feature levels the nodes read, and so whether the cluster's level may be raised.
//!
//! A node's registered level counts only while its process runs, since a stopped node may return as
//! an older release.

use std::collections::BTreeMap;

use penstock_core::metadata::{FeatureLevel, Image};
use penstock_core::{ErrorCode, NodeId};

use super::links::Links;
use crate::controller::Process;
use crate::{NodeLevel, Outcome};

/// Lists every broker and controller, and any other node linked to this one, in order of id.
pub(super) fn describe(image: &Image, links: &Links) -> Vec<NodeLevel> {
    let voters = image.quorum.iter().map(|member| member.raft_id.node());
    let linked = links.hellos().map(|hello| hello.process.node);
    let describe_one = |node: NodeId| {
        let broker = image.brokers.get(&node);
        let is_controller = image.quorum.iter().any(|member| member.raft_id.node() == node);
        let runs = links.hellos().filter(|hello| hello.process.node == node);
        let greeted = runs.map(|hello| hello.newest_level).min();
        let registered = broker.map(|broker| broker.newest_level);
        let is_up =
            broker.is_none_or(|broker| !broker.fenced) && (greeted.is_some() || !is_controller);
        let newest = greeted.into_iter().chain(registered).min();
        (node, NodeLevel { node, is_broker: broker.is_some(), is_controller, is_up, newest })
    };
    let nodes = image.brokers.keys().copied().chain(voters).chain(linked);
    nodes.map(describe_one).collect::<BTreeMap<_, _>>().into_values().collect()
}

/// Checks that every node reads `level`. Runs on the active controller, to which every running node
/// has a link.
pub(super) fn check_raise(image: &Image, links: &Links, level: FeatureLevel) -> Outcome {
    let refuse = |why: String| Err(ErrorCode::InvalidUpdateVersion.because(why));
    if level < image.level {
        let now = image.level;
        return refuse(format!("The cluster is at feature level {now}, which cannot be lowered."));
    }
    let obstacle = |NodeLevel { node, is_up, newest, .. }| {
        let is_linked = image.brokers.get(&node).is_none_or(|broker| {
            links.to_process(Process { node, incarnation: broker.incarnation }).is_some()
        });
        match newest {
            _ if !(is_up && is_linked) => Some(format!("node {node} is not running")),
            Some(newest) if newest < level => {
                Some(format!("node {node} reads only up to level {newest}"))
            }
            _ => None,
        }
    };
    let obstacles: Vec<_> = describe(image, links).into_iter().filter_map(obstacle).collect();
    if level == image.level || obstacles.is_empty() {
        return Ok(());
    }
    refuse(format!(
        "Feature level {level} needs every node to run a release that reads it, but {}. Upgrade \
         and start each node, or unregister a broker that has left for good.",
        obstacles.join(", and ")
    ))
}

/// The highest level that all of a new cluster's voters read.
pub(super) fn of_initial_voters(image: &Image, links: &Links) -> FeatureLevel {
    let levels = image.quorum.iter().map(|member| links.last_level_of(member.raft_id.node()));
    levels.min().flatten().unwrap_or(FeatureLevel::OLDEST)
}
