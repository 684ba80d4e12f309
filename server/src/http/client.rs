//! A Kafka client inside the node, which fetches groups' offsets and records.

use std::time::Duration;

use anyhow::{Result, ensure};
use penstock_client::Client;

use crate::inspector::Inspector;

/// How long the client retries a request.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Connects through the inter-broker listener. This node is reached at its bind address, since its
/// advertised address may work only from outside. A node that is only a controller uses the brokers.
pub(crate) fn connect(inspector: &Inspector) -> Result<Client> {
    let config = &inspector.node().config;
    let Some(listener) = config.listener_for_brokers().filter(|_| config.is_broker) else {
        let image = inspector.node_status().0.image;
        let live = image.brokers.values().filter(|broker| !broker.fenced);
        let addresses: Vec<_> = live.filter_map(|it| it.inter_broker_endpoint().cloned()).collect();
        ensure!(!addresses.is_empty(), "no broker is up");
        return Ok(Client::connect_with(&addresses, inspector.dialer(), TIMEOUT)?);
    };
    let (mut own, name) = (listener.bind.clone(), &listener.advertised.host);
    if own.is_wildcard() {
        own.host = "localhost".into();
    }
    Ok(Client::connect_inside(config.node_id, own, name, inspector.dialer(), TIMEOUT)?)
}
