//! A cluster's features: its transaction protocol, and Penstock's feature level.

use bytes::Bytes;
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::{ApiVersionsRequest, DescribeClusterRequest, UpdateFeaturesRequest};
use penstock_core::NodeId;
use penstock_core::metadata::FeatureLevel;
use penstock_core::protocol::{
    FEATURE_LEVELS_TAG, LEVEL_FEATURE, TRANSACTION_FEATURE, TRANSACTION_V2, node_flags,
};

use crate::{Client, Error, Result, check, text};

pub struct Features {
    pub level: FeatureLevel,
    /// Every registered node, in order of id.
    pub nodes: Vec<NodeFeatures>,
    /// The broker that reported the features, which therefore runs a release after 0.1.0.
    reported_by: NodeId,
}

pub struct NodeFeatures {
    pub id: NodeId,
    pub is_broker: bool,
    pub is_controller: bool,
    pub is_up: bool,
    /// The highest feature level that the node supports, or supported when it last ran.
    pub newest_level: Option<FeatureLevel>,
}

impl Features {
    fn read(reported_by: NodeId, tagged: &[u8]) -> Option<Self> {
        let (level, nodes) = tagged.split_first()?;
        let nodes = nodes.as_chunks().0.iter().map(|&[a, b, c, d, flags, newest]| NodeFeatures {
            id: NodeId(i32::from_be_bytes([a, b, c, d])),
            is_broker: flags & node_flags::BROKER != 0,
            is_controller: flags & node_flags::CONTROLLER != 0,
            is_up: flags & node_flags::UP != 0,
            newest_level: (newest > 0).then_some(FeatureLevel(newest)),
        });
        Some(Self { level: FeatureLevel(*level), nodes: nodes.collect(), reported_by })
    }

    /// The highest feature level that any node supports, which is the target of an upgrade.
    pub fn newest_level(&self) -> FeatureLevel {
        self.nodes.iter().filter_map(|node| node.newest_level).fold(self.level, Ord::max)
    }
}

impl Client {
    /// Describes the feature levels. Each broker is tried, since release 0.1.0 cannot report them.
    pub fn features(&mut self) -> Result<Features> {
        self.retry(|client| {
            client.refresh(Some(&[]))?;
            let mut failure = None;
            for broker in Vec::from_iter(client.brokers.keys().copied()) {
                match client.features_at(broker) {
                    Ok(Some(features)) => return Ok(features),
                    Ok(None) => {}
                    Err(error) => failure = Some(error),
                }
            }
            let cause = "no broker reports its feature level: they run Penstock 0.1.0, whose level \
                         is 1, or are not Penstock";
            Err(failure.unwrap_or_else(|| Error::Invalid(cause.into())))
        })
    }

    /// Whether a broker tells its clients to use transactions v2 (KIP-890).
    pub fn uses_transactions_v2(&mut self, broker: NodeId) -> Result<bool> {
        let request = ApiVersionsRequest::default()
            .with_client_software_name(text("penstock"))
            .with_client_software_version(text(env!("CARGO_PKG_VERSION")));
        let response = self.call(broker, &request)?;
        check(response.error_code, None, "cannot describe the features")?;
        let mut features = response.finalized_features.iter();
        let feature = features.find(|it| *it.name == *TRANSACTION_FEATURE);
        Ok(feature.is_some_and(|it| it.max_version_level >= TRANSACTION_V2.into()))
    }

    fn features_at(&mut self, broker: NodeId) -> Result<Option<Features>> {
        let request = DescribeClusterRequest::default()
            .with_unknown_tagged_field(FEATURE_LEVELS_TAG, Bytes::new());
        let response = self.call(broker, &request)?;
        let subject = "cannot describe the features";
        check(response.error_code, response.error_message.as_ref(), subject)?;
        let tagged = response.unknown_tagged_fields.get(&FEATURE_LEVELS_TAG);
        Ok(tagged.and_then(|tagged| Features::read(broker, tagged)))
    }

    /// Raises the feature level. The controller rejects this unless every node is up and supports
    /// `level`.
    pub fn raise_level(&mut self, level: FeatureLevel, validate_only: bool) -> Result<()> {
        let update = FeatureUpdateKey::default()
            .with_feature(text(LEVEL_FEATURE))
            .with_max_version_level(level.0.into());
        let request = UpdateFeaturesRequest::default()
            .with_timeout_ms(self.broker_timeout_ms())
            .with_feature_updates(vec![update])
            .with_validate_only(validate_only);
        self.retry(|client| {
            let broker = client.features()?.reported_by;
            let response = client.call(broker, &request)?;
            let subject = format_args!("cannot raise the feature level to {level}");
            check(response.error_code, response.error_message.as_ref(), subject)
        })?;
        if !validate_only {
            self.await_propagation(|client, asked| {
                Ok(client.features_at(asked)?.is_some_and(|features| features.level >= level))
            });
        }
        Ok(())
    }
}
