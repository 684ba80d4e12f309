//! ListConfigResources. Version 0, once called ListClientMetricsResources, lists only subscriptions.

use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use penstock_core::metadata::Image;
use penstock_core::protocol::config_resource::*;

use crate::api::prelude::*;

/// Loggers have no settings here, so their list is empty.
const TYPES: [i8; 5] = [GROUP, CLIENT_METRICS, BROKER_LOGGER, BROKER, TOPIC];

impl Handler for ListConfigResourcesRequest {
    const SHAPE: &'static [Field] = &[since(1, &Each(&INT8))];

    fn handle(self, call: &mut Call) -> Step {
        let refusal = match call.auth().require(Operation::DescribeConfigs, CLUSTER) {
            Err(error) => Some(error.code),
            Ok(()) => (self.resource_types.iter().any(|kind| !TYPES.contains(kind)))
                .then_some(ErrorCode::UnsupportedVersion),
        };
        if let Some(code) = refusal {
            return call
                .reply(&ListConfigResourcesResponse::default().with_error_code(code.into()));
        }
        let asked =
            if call.header.version == 0 { vec![CLIENT_METRICS] } else { self.resource_types };
        let image = &call.ctx.view.image;
        call.reply_with(image.group_overrides.len() + image.names.len(), move |snapshot| {
            let kinds = TYPES.into_iter().filter(|kind| asked.is_empty() || asked.contains(kind));
            let resources = kinds.flat_map(|kind| {
                let resource = ConfigResource::default().with_resource_type(kind);
                let names = names(kind, &snapshot.view.image).into_iter();
                names.map(move |name| resource.clone().with_resource_name(name.into()))
            });
            ListConfigResourcesResponse::default().with_config_resources(resources.collect())
        })
    }
}

/// As in Kafka, a group is listed only if it has settings of its own.
fn names(kind: i8, image: &Image) -> Vec<String> {
    match kind {
        GROUP => image.group_overrides.keys().map(ToString::to_string).collect(),
        CLIENT_METRICS => image.client_metrics.keys().map(ToString::to_string).collect(),
        BROKER => image
            .brokers
            .keys()
            .filter(|id| image.is_active(**id))
            .map(ToString::to_string)
            .collect(),
        TOPIC => image.names.keys().map(ToString::to_string).collect(),
        _ => Vec::new(),
    }
}
