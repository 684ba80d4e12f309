//! Cordons brokers and log directories, by `cordoned.log.dirs` (KIP-1066).

use std::collections::BTreeMap;
use std::path::Path;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::DescribeClusterResponse;
use penstock_core::NodeId;
use penstock_core::protocol::{ALL_LOG_DIRS, CORDONED_LOG_DIRS, CORDONED_TAG};

use crate::registrations::all_registered;
use crate::{Client, Error, Resource, Result};

/// A broker's cordoned log directories, or `*` alone for all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cordon(pub Vec<String>);

impl Cordon {
    pub fn whole() -> Self {
        Self(vec![ALL_LOG_DIRS.into()])
    }

    /// Whether the broker itself is cordoned.
    pub fn is_whole(&self) -> bool {
        self.0 == [ALL_LOG_DIRS]
    }

    pub fn covers(&self, log_dir: &str) -> bool {
        self.is_whole() || self.0.iter().any(|it| Path::new(it) == Path::new(log_dir))
    }
}

fn read(response: &DescribeClusterResponse) -> BTreeMap<NodeId, Cordon> {
    let cordons = response.brokers.iter().filter_map(|broker| {
        let list = String::from_utf8_lossy(broker.unknown_tagged_fields.get(&CORDONED_TAG)?);
        let paths = list.split(',').map(str::trim).filter(|path| !path.is_empty());
        Some((NodeId(broker.broker_id.0), Cordon(paths.map(String::from).collect())))
    });
    cordons.collect()
}

impl Error {
    /// Whether the error rules out a cordon and not a drain: the cluster is too old for cordons, the
    /// user may not configure brokers, or the broker is no longer registered.
    pub fn prevents_only_cordon(&self) -> bool {
        use ResponseError::{BrokerIdNotRegistered, ClusterAuthorizationFailed, InvalidConfig};
        matches!(
            self,
            Self::Refused {
                code: InvalidConfig | ClusterAuthorizationFailed | BrokerIdNotRegistered,
                ..
            }
        )
    }
}

impl Client {
    /// The cordon of each registered broker that has one. Only Penstock reports these.
    pub fn cordons(&mut self) -> BTreeMap<NodeId, Cordon> {
        self.call_last_responder(&all_registered()).map(|it| read(&it)).unwrap_or_default()
    }

    /// Replaces a broker's cordon. The broker may be down.
    pub fn set_cordon(&mut self, broker: NodeId, cordon: &Cordon) -> Result<()> {
        let resource = Resource::Broker(broker);
        // Kafka stores a setting that it does not know, and ignores it.
        if let Some(live) = self.metadata(Some(&[]))?.brokers.first().map(|it| it.id)
            && !self.configs(Resource::Broker(live))?.iter().any(|it| it.name == CORDONED_LOG_DIRS)
        {
            let message = format!("this cluster's brokers have no {CORDONED_LOG_DIRS}");
            return Err(Error::Refused { code: ResponseError::InvalidConfig, message });
        }
        let change = |value| [(CORDONED_LOG_DIRS.to_owned(), value)];
        let value = Some(cordon.0.join(",")).filter(|list| !list.is_empty());
        self.submit_configs(resource, &change(value), false)?;
        // A deletion brings back any cordon in the broker's file, which an empty value overrides.
        let seen =
            self.call(broker, &all_registered()).or_else(|_| self.call_any(&all_registered()));
        if cordon.0.is_empty() && seen.is_ok_and(|it| read(&it).contains_key(&broker)) {
            self.submit_configs(resource, &change(Some(String::new())), false)?;
        }
        self.await_propagation(|client, asked| {
            let seen = read(&client.call(asked, &all_registered())?).remove(&broker);
            let seen = seen.unwrap_or_default();
            Ok(seen == *cordon || (seen.is_whole() && !cordon.0.is_empty()))
        });
        Ok(())
    }
}
