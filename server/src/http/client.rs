//! A Kafka client inside the node, to ask for groups and records.

use std::time::Duration;

use crate::inspector::Inspector;
use anyhow::{Context, Result};
use penstock_client::Client;

/// How long a request of the client is tried for.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Through the listener that brokers use, and to this node by the address that it is bound to,
/// since the advertised one may lead here only from outside.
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
