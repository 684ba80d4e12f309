//! Lists and unregisters broker registrations.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{DescribeClusterRequest, UnregisterBrokerRequest};
use penstock_core::NodeId;

use crate::{Broker, Client, Error, Metadata, Result, check};

/// A request for all registered brokers, including fenced ones. Older brokers do not support it.
pub(crate) fn all_registered() -> DescribeClusterRequest {
    DescribeClusterRequest::default().with_include_fenced_brokers(true)
}

impl Metadata {
    /// Fails if a broker is live. Kafka would unregister a live broker, which cuts it off from the
    /// cluster.
    pub fn require_stopped(&self, broker: NodeId) -> Result<()> {
        let Some(live) = self.brokers.iter().find(|live| live.id == broker) else { return Ok(()) };
        Err(Error::Invalid(format!(
            "broker {broker} is running, at {}. Drain it and stop it first",
            live.address
        )))
    }
}

impl Client {
    /// The brokers that are live, have replicas, or are registered but fenced.
    pub(crate) fn known_brokers(&mut self, cluster: &Metadata) -> BTreeMap<NodeId, Option<Broker>> {
        let holders = cluster.partitions().flat_map(|partition| &partition.replicas);
        let mut brokers: BTreeMap<_, _> = holders.map(|id| (*id, None)).collect();
        let registered = self.call_last_responder(&all_registered());
        let registered = registered.map(|response| response.brokers).unwrap_or_default();
        let registered =
            registered.iter().map(|b| Broker::new(b.broker_id, &b.host, b.port, b.rack.as_ref()));
        let described = registered.chain(cluster.brokers.iter().cloned());
        brokers.extend(described.map(|broker| (broker.id, Some(broker))));
        brokers
    }

    /// Fails unless each of these brokers is [known](Self::known_brokers).
    pub fn require_brokers(&mut self, cluster: &Metadata, brokers: &[NodeId]) -> Result<()> {
        let known = Vec::from_iter(self.known_brokers(cluster).into_keys());
        brokers.iter().find(|id| !known.contains(id)).map_or(Ok(()), |unknown| {
            Err(Error::Invalid(format!("there is no broker {unknown}, only {known:?}")))
        })
    }

    /// Unregisters a broker, which must not be running.
    pub fn unregister_broker(&mut self, broker: NodeId) -> Result<()> {
        let request = UnregisterBrokerRequest::default().with_broker_id(broker.0.into());
        self.retry_change(Some(ResponseError::BrokerIdNotRegistered), |client| {
            client.refresh(Some(&[]))?.require_stopped(broker)?;
            let response = client.call_controller(&request)?;
            let subject = format_args!("cannot unregister broker {broker}");
            check(response.error_code, response.error_message.as_ref(), subject)
        })?;
        self.await_propagation(|client, asked| {
            let registered = client.call(asked, &all_registered())?.brokers;
            Ok(registered.iter().all(|one| one.broker_id.0 != broker.0))
        });
        Ok(())
    }
}
