//! A Kafka client inside the node, which fetches groups' offsets and records.

use std::time::Duration;

use anyhow::{Context, Result};
use penstock_client::Client;

use crate::inspector::Inspector;

/// How long the client retries a request.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Connects through the inter-broker listener. This node is reached at its bind address, since its
/// advertised address may work only from outside.
pub(crate) fn connect(inspector: &Inspector) -> Result<Client> {
    let config = &inspector.node().config;
    let listener = config.listener_for_brokers().filter(|_| config.is_broker);
    let listener = listener.context("a node that is only a controller has no groups or records")?;
    let (mut own, name) = (listener.bind.clone(), &listener.advertised.host);
    if own.is_wildcard() {
        own.host = "localhost".into();
    }
    Ok(Client::connect_inside(config.node_id, own, name, inspector.dialer(), TIMEOUT)?)
}
