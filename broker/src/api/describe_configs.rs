//! DescribeConfigs, for topics, groups, client metrics subscriptions and this broker.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use penstock_config::{Described, describe_client_metrics};
use penstock_controller::{ConfigResource, check_topic_name};

use super::alter_configs::resource;
use super::settings_in_force;
use crate::api::prelude::*;
use crate::view::layers;

/// About how many items a topic's settings count as in a response.
pub(super) const SETTINGS_PER_TOPIC: usize = 100;

/// How many resources one response may list the settings of. Each resource has some dozens of
/// settings.
pub(super) fn max_described(call: &Call) -> usize {
    call.ctx.node.capacity.request_elements / 25
}

impl Handler for DescribeConfigsRequest {
    const SHAPE: &'static [Field] =
        &[Each(&Struct(&[INT8, TEXT, Each(&TEXT)])), INT8, since(3, &INT8)];

    fn handle(self, call: &mut Call) -> Step {
        let mut room = max_described(call);
        let resources = Vec::from_iter(self.resources.iter().map(|it| admit(it, &mut room, call)));
        let items = resources.len() + (max_described(call) - room) * SETTINGS_PER_TOPIC;
        call.reply_with(items, move |snapshot| {
            let results = self.resources.iter().zip(resources).map(|(asked, resource)| {
                let outcome = resource.and_then(|resource| describe(resource, snapshot));
                let (code, cause) = error_fields(&outcome);
                let keys = asked.configuration_keys.as_deref().unwrap_or_default();
                let is_asked = |setting: &Described| {
                    keys.is_empty() || keys.iter().any(|key| **key == *setting.name)
                };
                let settings = outcome.unwrap_or_default().into_iter().filter(is_asked);
                DescribeConfigsResult::default()
                    .with_error_code(code)
                    .with_error_message(cause)
                    .with_resource_type(asked.resource_type)
                    .with_resource_name(asked.resource_name.clone())
                    .with_configs(settings.map(|setting| entry(setting, &self)).collect())
            });
            DescribeConfigsResponse::default().with_results(results.collect())
        })
    }
}

/// The resource, if the client may describe it and the response has room for it.
fn admit(
    asked: &DescribeConfigsResource,
    room: &mut usize,
    call: &Call,
) -> Outcome<ConfigResource> {
    /// A broker has about this many times a topic's settings.
    const BROKER_WEIGHT: usize = 8;
    let operation = Operation::DescribeConfigs;
    let resource = resource(asked.resource_type, &asked.resource_name, operation, call)?;
    let is_broker = matches!(resource, ConfigResource::Broker(_) | ConfigResource::Cluster);
    let weight = if is_broker { BROKER_WEIGHT } else { 1 };
    *room = room.checked_sub(weight).ok_or_else(|| {
        ErrorCode::InvalidRequest
            .because(format!("a request may describe at most {} topics", max_described(call)))
    })?;
    Ok(resource)
}

fn describe(resource: ConfigResource, snapshot: &Snapshot) -> Outcome<Vec<Described>> {
    let (view, config) = (snapshot.view, &snapshot.node.config);
    match resource {
        ConfigResource::Topic(name) => {
            check_topic_name(&name)?;
            let unknown = |code: ErrorCode| code.because(format!("there is no topic {name}"));
            let topic = view.named(&name).map_err(unknown)?;
            // Where partitions differ, the smallest gives the minimum ISR that holds for all.
            let factors = topic.topic.partitions.iter().map(|it| it.replication_factor());
            Ok(settings_in_force::of_topic(
                &topic.topic.overrides,
                factors.min().unwrap_or(1),
                snapshot,
            ))
        }
        ConfigResource::Group(id) => {
            let own = view.image.group_overrides.get(id.as_str()).cloned().unwrap_or_default();
            Ok(layers(&view.image, config).describe_group(&own, &config.groups.defaults))
        }
        ConfigResource::ClientMetrics(name) => {
            let own = view.image.client_metrics.get(name.as_str()).cloned().unwrap_or_default();
            Ok(describe_client_metrics(&own))
        }
        ConfigResource::Cluster => Ok(layers(&view.image, config).describe_cluster()),
        ConfigResource::Broker(node) if node == config.node_id => {
            Ok(settings_in_force::of_broker(snapshot))
        }
        ConfigResource::Broker(node) => Err(ErrorCode::InvalidRequest.because(format!(
            "this is node {}; ask node {node} for its own settings",
            config.node_id
        ))),
    }
}

fn entry(setting: Described, request: &DescribeConfigsRequest) -> DescribeConfigsResourceResult {
    let synonyms =
        setting.synonyms.into_iter().filter(|_| request.include_synonyms).map(|synonym| {
            DescribeConfigsSynonym::default()
                .with_name(synonym.name.into())
                .with_value(synonym.value.map(Into::into))
                .with_source(synonym.source as i8)
        });
    DescribeConfigsResourceResult::default()
        .with_name(text(&setting.name))
        .with_value(setting.value.map(Into::into))
        .with_read_only(setting.read_only)
        .with_config_source(setting.source as i8)
        .with_is_sensitive(setting.sensitive)
        .with_synonyms(synonyms.collect())
        .with_config_type(setting.value_type as i8)
        .with_documentation(request.include_documentation.then(|| setting.doc.into()))
}
