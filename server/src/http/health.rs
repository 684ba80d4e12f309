//! The liveness and readiness checks.

use penstock_broker::{NodeState, NodeStatus};
use penstock_core::NodeId;
use penstock_core::metadata::{Image, Partition};

use super::data_dirs::hung_dirs;
use crate::inspector::Inspector;

/// The liveness check. An error means that only a restart, or time, can help.
pub(crate) fn health(inspector: &Inspector) -> Result<(), &'static str> {
    let (node_status, age) = inspector.node_status();
    let session_ms = inspector.node().config.broker_session_timeout_ms;
    match node_status.are_shards_healthy {
        false => Err("a shard has made no progress for a whole broker.session.timeout.ms"),
        // Until the node is open, the control thread may be reading the metadata log, for however
        // long.
        _ if node_status.state == NodeState::Open && age.as_millis() > u128::from(session_ms) => {
            Err("the control thread has made no progress for a whole broker.session.timeout.ms")
        }
        true => Ok(()),
    }
}

/// Checks that the node has opened its client ports. The error says what the node waits for.
pub(crate) fn check_listening(node_status: &NodeStatus) -> Result<(), &'static str> {
    match node_status.state {
        NodeState::Loading => Err("the node is starting, and reads its metadata log"),
        NodeState::Joining if node_status.status.active_controller.is_none() => Err(
            "the node is starting, and waits for a quorum to elect a controller. A new cluster \
             needs all its voters up, and an existing one a majority",
        ),
        NodeState::Joining => Err("the node is starting, and has yet to register and catch up"),
        NodeState::Open => Ok(()),
        NodeState::Stopping => Err("the node is stopping"),
    }
}

/// Whether this node is in touch with an active controller, so that its metadata is current.
pub(crate) fn has_quorum(inspector: &Inspector) -> bool {
    let status = inspector.node_status().0.status;
    let is_unanswered = inspector.node().config.is_broker && status.controller_silent;
    status.active_controller.is_some() && !is_unanswered
}

/// Whether the node serves clients and is in sync, so that another node may be restarted.
pub(crate) fn readiness(inspector: &Inspector) -> Result<(), String> {
    health(inspector)?;
    let (node_status, config) = (inspector.node_status().0, &inspector.node().config);
    check_listening(&node_status)?;
    let NodeStatus { status, image, .. } = node_status;
    match config.is_broker {
        true if status.controller_silent => Err("no controller answers this node".into()),
        true if !image.is_active(config.node_id) => {
            Err("the controller has fenced this node".into())
        }
        true if let Some(dir) = hung_dirs(inspector.node()).iter().find(|dir| dir.1) => {
            Err(format!("log directory {} hangs", dir.0))
        }
        true => check_replicas(&image, config.node_id),
        false if status.active_controller.is_none() => Err("there is no active controller".into()),
        false => Ok(()),
    }
}

/// Fails if the node has a replica that should be in the ISR and is not. A partition that has no
/// leader while another of its brokers is down does not count, since a cluster that starts its nodes
/// one at a time would wait for ever.
fn check_replicas(image: &Image, node: NodeId) -> Result<(), String> {
    let is_behind = |partition: &Partition| {
        partition.replicas.contains(&node)
            && !partition.isr.contains(&node)
            && !partition.adding.contains(&node)
            && (partition.leader.is_some()
                || partition.replicas.iter().all(|it| image.is_active(*it)))
    };
    let mut behind = image.topics.values().flat_map(|topic| {
        topic.iter().filter(|(_, it)| is_behind(it)).map(|(id, _)| (&topic.name, id.index))
    });
    let Some((topic, index)) = behind.next() else { return Ok(()) };
    let count = 1 + behind.count();
    Err(format!(
        "replicas of this node are offline or out of the ISR: {count}, such as {topic}-{index}"
    ))
}
