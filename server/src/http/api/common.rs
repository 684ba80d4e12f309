//! The fields that `/api/cluster` and `/api/node` both have.

use penstock_core::metadata::Broker;
use serde_json::{Value, json};

use crate::inspector::Inspector;

fn joined(mut first: Value, rest: Value) -> Value {
    if let (Value::Object(first), Value::Object(rest)) = (&mut first, rest) {
        first.extend(rest);
    }
    first
}

/// An object that names this node, and then has the fields of `rest`.
pub(super) fn with_node(inspector: &Inspector, rest: Value) -> Value {
    let node = inspector.node();
    let own = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "node_id": node.config.node_id,
        "cluster_id": node.cluster_id,
        "is_broker": node.config.is_broker,
        "uptime_seconds": inspector.uptime().as_secs_f64(),
    });
    joined(own, rest)
}

/// An object that names a broker, and then has the fields of `rest`.
pub(super) fn with_broker(broker: &Broker, rest: Value) -> Value {
    let address = broker.inter_broker_endpoint().map(ToString::to_string);
    joined(json!({ "id": broker.id, "address": address, "rack": broker.rack }), rest)
}
