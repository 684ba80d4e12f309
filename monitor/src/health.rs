//! Whether the node is alive, and whether clients should be sent to it.

use penstock_broker::runtime::Inspector;

/// An error means that only a restart, or time, can help.
pub(crate) fn health(inspector: &Inspector) -> Result<(), &'static str> {
    let (standing, age) = inspector.standing();
    let session_ms = inspector.node().config.broker_session_timeout_ms;
    match standing.are_shards_healthy {
        false => Err("a shard has made no progress for a whole broker.session.timeout.ms"),
        // It reads the metadata log before its first turn, however long that takes.
        _ if standing.is_open && age.as_millis() > u128::from(session_ms) => {
            Err("the control thread has made no progress for a whole broker.session.timeout.ms")
        }
        true => Ok(()),
    }
}

pub(crate) fn readiness(inspector: &Inspector) -> Result<(), &'static str> {
    health(inspector)?;
    let (standing, config) = (inspector.standing().0, &inspector.node().config);
    match config.is_broker {
        _ if !standing.is_open => Err("the node is starting or stopping"),
        true if standing.status.controller_silent => Err("no controller answers this node"),
        true if !standing.image.is_active(config.node_id) => {
            Err("the controller has fenced this node")
        }
        false if standing.status.active_controller.is_none() => {
            Err("there is no active controller")
        }
        _ => Ok(()),
    }
}
