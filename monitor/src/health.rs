//! Whether the node is alive, and whether clients should be sent to it.

use penstock_broker::runtime::Inspector;
use penstock_broker::{Stage, Standing};

/// An error means that only a restart, or time, can help.
pub(crate) fn health(inspector: &Inspector) -> Result<(), &'static str> {
    let (standing, age) = inspector.standing();
    let session_ms = inspector.node().config.broker_session_timeout_ms;
    match standing.are_shards_healthy {
        false => Err("a shard has made no progress for a whole broker.session.timeout.ms"),
        // It reads the metadata log before its first turn, however long that takes.
        _ if standing.stage == Stage::Open && age.as_millis() > u128::from(session_ms) => {
            Err("the control thread has made no progress for a whole broker.session.timeout.ms")
        }
        true => Ok(()),
    }
}

/// Whether the node has opened its client ports, and if not what it waits for.
pub(crate) fn openness(standing: &Standing) -> Result<(), &'static str> {
    match standing.stage {
        Stage::Loading => Err("the node is starting, and reads its metadata log"),
        Stage::Joining if standing.status.active_controller.is_none() => Err(
            "the node is starting, and waits for a quorum to elect a controller. A new cluster \
             needs all its voters up, and an existing one a majority",
        ),
        Stage::Joining => Err("the node is starting, and has yet to register and catch up"),
        Stage::Open => Ok(()),
        Stage::Stopping => Err("the node is stopping"),
    }
}

pub(crate) fn readiness(inspector: &Inspector) -> Result<(), &'static str> {
    health(inspector)?;
    let (standing, config) = (inspector.standing().0, &inspector.node().config);
    openness(&standing)?;
    match config.is_broker {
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
