//! ApiVersions: what this node serves.

use kafka_protocol::messages::api_versions_response::{
    ApiVersion, FinalizedFeatureKey, SupportedFeatureKey,
};
use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse};
use kafka_protocol::protocol::StrBytes;
use penstock_core::ErrorCode;

use super::{APIS, Call, Handler, Step};
use crate::wire::shape::{Field, TEXT, since};

/// Tools take the broker's release from this feature. The level is Kafka's for 3.9.
const METADATA_VERSION: (&str, i16) = ("metadata.version", 21);

fn served() -> ApiVersionsResponse {
    let apis = APIS.iter().map(|api| {
        let range = ApiVersion::default().with_api_key(api.key);
        range.with_min_version(api.advertised_from).with_max_version(api.versions.max)
    });
    ApiVersionsResponse::default().with_api_keys(apis.collect())
}

/// A client newer than us is answered in v0, which it can always read.
pub(super) fn unsupported(call: &mut Call) -> Step {
    call.header.version = 0;
    call.reply(&served().with_error_code(ErrorCode::UnsupportedVersion.into()))
}

impl Handler for ApiVersionsRequest {
    const SHAPE: &'static [Field] = &[since(3, &TEXT), since(3, &TEXT)];

    fn handle(self, call: &mut Call) -> Step {
        let (name, level) = (StrBytes::from_static_str(METADATA_VERSION.0), METADATA_VERSION.1);
        let supported = SupportedFeatureKey::default().with_name(name.clone());
        let finalized = FinalizedFeatureKey::default().with_name(name);
        call.reply(
            &served()
                .with_supported_features(vec![
                    supported.with_min_version(level).with_max_version(level),
                ])
                .with_finalized_features(vec![
                    finalized.with_min_version_level(level).with_max_version_level(level),
                ])
                .with_finalized_features_epoch(call.env.view.image.index as i64),
        )
    }
}
