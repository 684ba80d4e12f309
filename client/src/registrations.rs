//! Which brokers the cluster knows of, and making it forget one.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{DescribeClusterRequest, UnregisterBrokerRequest};
use penstock_core::NodeId;

use crate::error::check;
use crate::{Broker, Client, Error, Metadata, Result};

/// Older brokers cannot be asked for the fenced.
fn all_registered() -> DescribeClusterRequest {
    DescribeClusterRequest::default().with_include_fenced_brokers(true)
}

impl Metadata {
    /// Kafka would unregister a live broker, and so cut it off.
    pub fn require_stopped(&self, broker: NodeId) -> Result<()> {
        let Some(live) = self.brokers.iter().find(|live| live.id == broker) else { return Ok(()) };
        Err(Error::Invalid(format!(
            "broker {broker} is running, at {}. Drain it and stop it first",
            live.address
        )))
    }
}

impl Client {
    /// Those that are live, hold replicas, or are registered and fenced.
    pub(crate) fn known_brokers(&mut self, cluster: &Metadata) -> BTreeMap<NodeId, Option<Broker>> {
        let holders = cluster.partitions().flat_map(|partition| &partition.replicas);
        let mut brokers: BTreeMap<_, _> = holders.map(|id| (*id, None)).collect();
        let registered = self.call_guide(&all_registered());
        let registered = registered.map(|reply| reply.brokers).unwrap_or_default();
        let registered =
            registered.iter().map(|b| Broker::new(b.broker_id, &b.host, b.port, b.rack.as_ref()));
        let described = registered.chain(cluster.brokers.iter().cloned());
        brokers.extend(described.map(|broker| (broker.id, Some(broker))));
        brokers
    }

    /// Refuses a broker that is running.
    pub fn unregister_broker(&mut self, broker: NodeId) -> Result<()> {
        let request = UnregisterBrokerRequest::default().with_broker_id(broker.0.into());
        self.change(Some(ResponseError::BrokerIdNotRegistered), |client| {
            client.refresh(Some(&[]))?.require_stopped(broker)?;
            let reply = client.call_controller(&request)?;
            let subject = format_args!("cannot unregister broker {broker}");
            check(reply.error_code, reply.error_message.as_ref(), subject)
        })?;
        self.settle(|client, asked| {
            let registered = client.call(asked, &all_registered())?.brokers;
            Ok(registered.iter().all(|one| one.broker_id.0 != broker.0))
        });
        Ok(())
    }
}
