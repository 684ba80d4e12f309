//! ApiVersions: what this node serves.

use kafka_protocol::messages::api_versions_response::{
    ApiVersion, FinalizedFeatureKey, SupportedFeatureKey,
};
use kafka_protocol::protocol::StrBytes;
use penstock_core::metadata::{FeatureLevel, Image};
use penstock_core::protocol::{LEVEL_FEATURE, TRANSACTION_FEATURE, TRANSACTION_V2};

use super::APIS;
use crate::api::prelude::*;

/// Tools take the broker's release from this feature. The level is Kafka's for 3.9.
pub(super) const METADATA_VERSION: (&str, i16) = ("metadata.version", 21);

/// Kafka's feature for share groups, which in Penstock follows the cluster's feature level.
pub(super) const SHARE_FEATURE: &str = "share.version";

pub(super) fn share_version(level: FeatureLevel) -> i16 {
    penstock_coordinator::share::require_level(level).is_ok().into()
}

/// A node without an HTTP listener has nowhere to serve clients' metrics, and so asks for none.
fn served(call: &Call) -> ApiVersionsResponse {
    let config = &call.ctx.node.config;
    let serves_metrics = config.http_listener.is_some() || config.https_listener.is_some();
    let telemetry = [ApiKey::GetTelemetrySubscriptions as i16, ApiKey::PushTelemetry as i16];
    let apis =
        APIS.iter().filter(|api| serves_metrics || !telemetry.contains(&api.key)).map(|api| {
            let range = ApiVersion::default().with_api_key(api.key);
            range.with_min_version(api.advertised_from).with_max_version(api.versions.max)
        });
    ApiVersionsResponse::default().with_api_keys(apis.collect())
}

/// A client that uses a newer version is answered in v0, which every client can read.
pub(super) fn unsupported(call: &mut Call) -> Step {
    call.header.version = 0;
    call.reply(&served(call).with_error_code(ErrorCode::UnsupportedVersion.into()))
}

/// Kafka's rule for a client's software name and version (KIP-511).
fn is_valid_software(text: &str) -> bool {
    let is_word = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_word)
        && text.ends_with(is_word)
        && text.chars().all(|c| is_word(c) || "-.".contains(c))
}

/// From version 5 on, a client may name the cluster and the node that it means to reach (KIP-1242).
fn check(request: &ApiVersionsRequest, call: &Call) -> Result<(), ErrorCode> {
    let software = [&request.client_software_name, &request.client_software_version];
    if call.header.version >= 3 && !software.into_iter().all(|it| is_valid_software(it)) {
        return Err(ErrorCode::InvalidRequest);
    }
    match (&request.cluster_id, request.node_id) {
        (None, -1) => Ok(()),
        (None, _) | (_, -1) => Err(ErrorCode::InvalidRequest),
        (Some(cluster), node)
            if **cluster == *call.ctx.node.cluster_id && node == call.ctx.me().0 =>
        {
            Ok(())
        }
        _ => Err(ErrorCode::RebootstrapRequired),
    }
}

/// A feature's name, its lowest and highest supported levels, and its level in the cluster.
fn features(image: &Image) -> [(&'static str, i16, i16, i16); 4] {
    let (name, kafkas) = METADATA_VERSION;
    let (oldest, newest) = (FeatureLevel::OLDEST.0.into(), FeatureLevel::NEWEST.0.into());
    [
        (name, kafkas, kafkas, kafkas),
        (LEVEL_FEATURE, oldest, newest, image.level.0.into()),
        (SHARE_FEATURE, 0, 1, share_version(image.level)),
        (TRANSACTION_FEATURE, 0, TRANSACTION_V2.into(), image.transaction_version().into()),
    ]
}

impl Handler for ApiVersionsRequest {
    const SHAPE: &'static [Field] =
        &[since(3, &TEXT), since(3, &TEXT), since(5, &TEXT), since(5, &INT32)];

    fn handle(self, call: &mut Call) -> Step {
        if let Err(code) = check(&self, call) {
            return call.reply(&ApiVersionsResponse::default().with_error_code(code.into()));
        }
        if call.header.version >= 3 {
            let software = [&self.client_software_name, &self.client_software_version];
            call.client = call.client.with_software(software.map(|text| &**text));
        }
        let features = features(&call.ctx.view.image);
        // Clients of the versions before 4 fail on a supported level of 0.
        let supported = features.iter().filter(|it| it.1 > 0 || call.header.version >= 4);
        let supported = supported.map(|&(name, min, max, _)| {
            let key = SupportedFeatureKey::default().with_name(StrBytes::from_static_str(name));
            key.with_min_version(min).with_max_version(max)
        });
        let finalized = features.iter().filter(|it| it.3 > 0).map(|&(name, _, _, level)| {
            let key = FinalizedFeatureKey::default().with_name(StrBytes::from_static_str(name));
            key.with_min_version_level(level).with_max_version_level(level)
        });
        call.reply(
            &served(call)
                .with_supported_features(supported.collect())
                .with_finalized_features(finalized.collect())
                .with_finalized_features_epoch(call.ctx.view.image.index as i64),
        )
    }
}
