//! The liveness and readiness checks.

use penstock_broker::{NodeState, NodeStatus};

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

pub(crate) fn readiness(inspector: &Inspector) -> Result<(), &'static str> {
    health(inspector)?;
    let (node_status, config) = (inspector.node_status().0, &inspector.node().config);
    check_listening(&node_status)?;
    match config.is_broker {
        true if node_status.status.controller_silent => Err("no controller answers this node"),
        true if !node_status.image.is_active(config.node_id) => {
            Err("the controller has fenced this node")
        }
        false if node_status.status.active_controller.is_none() => {
            Err("there is no active controller")
        }
        _ => Ok(()),
    }
}
