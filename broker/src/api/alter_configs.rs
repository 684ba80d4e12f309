//! AlterConfigs and IncrementalAlterConfigs, which differ only in what happens to the settings
//! that they do not name.

use kafka_protocol::messages::{alter_configs_response, incremental_alter_configs_response};
use kafka_protocol::protocol::StrBytes;
use penstock_config::{AlterOp, Listener, NodeConfig, Resource, alter_overrides};
use penstock_controller::{ConfigChange, ConfigResource, Request};
use penstock_core::metadata::Overrides;
use penstock_core::protocol::LINK_TAG;
use penstock_core::protocol::config_resource::{BROKER, CLIENT_METRICS, GROUP, TOPIC};

use super::{ask_controller, each_outcome};
use crate::api::prelude::*;
use crate::message::Pool;

/// The resource that a request names, if the client is authorized for the operation on it.
pub(super) fn resource(
    kind: i8,
    name: &str,
    operation: Operation,
    call: &Call,
) -> Outcome<ConfigResource> {
    let guarded = match kind {
        TOPIC => (ResourceType::Topic, name),
        GROUP => (ResourceType::Group, name),
        _ => CLUSTER,
    };
    call.auth().require(operation, guarded)?;
    let invalid = |cause: String| ErrorCode::InvalidRequest.because(cause);
    match (kind, name) {
        (TOPIC, _) => Ok(ConfigResource::Topic(name.into())),
        (BROKER, "") => Ok(ConfigResource::Cluster),
        (BROKER, _) => (name.parse().map(|id| ConfigResource::Broker(NodeId(id))))
            .map_err(|_| invalid(format!("a broker is named by its node.id, not {name:?}"))),
        (GROUP, "") => Err(invalid("a group needs a name".into())),
        (GROUP, _) => Ok(ConfigResource::Group(name.into())),
        (CLIENT_METRICS, "") => Err(invalid("a client metrics subscription needs a name".into())),
        (CLIENT_METRICS, _) => Ok(ConfigResource::ClientMetrics(name.into())),
        _ => Err(invalid(format!(
            "only topics, brokers, groups and client metrics have settings, not resource type {kind}"
        ))),
    }
}

/// Checks a change to a group's settings against this broker's bounds, which a dedicated controller's
/// file need not have.
fn check_bounds(change: &ConfigChange, call: &Call) -> Outcome {
    let ConfigResource::Group(id) = &change.resource else { return Ok(()) };
    let none = Overrides::new();
    let before = call.ctx.view.image.group_overrides.get(id.as_str()).map_or(&none, |it| it);
    let edits = change.edits.iter().map(|(key, op, value)| (&**key, *op, value.as_deref()));
    let after =
        alter_overrides(Resource::Group, if change.replace { &none } else { before }, edits)?;
    call.ctx.node.config.groups.defaults.check_change(before, &after)
}

/// A resource's type and name, and the change to it.
type ResourceChange = (i8, StrBytes, Outcome<ConfigChange>);
/// A resource's type and name, and its error code and message.
type Answered = (i8, StrBytes, (i16, Option<StrBytes>));

fn asked<'a>(
    (kind, name): (i8, &str),
    replace: bool,
    edits: impl Iterator<Item = (&'a StrBytes, i8, &'a Option<StrBytes>)>,
    call: &Call,
) -> ResourceChange {
    let edits = edits.map(|(key, number, value)| {
        let operations = [AlterOp::Set, AlterOp::Delete, AlterOp::Append, AlterOp::Subtract];
        let unknown =
            || ErrorCode::InvalidRequest.because(format!("{key} has unknown operation {number}"));
        let operation = *operations.get(number as usize).ok_or_else(unknown)?;
        Ok((key.to_string(), operation, value.as_ref().map(StrBytes::to_string)))
    });
    let change = resource(kind, name, Operation::AlterConfigs, call).and_then(|resource| {
        let change = ConfigChange { resource, replace, edits: edits.collect::<Outcome<_>>()? };
        check_bounds(&change, call).map(|()| change)
    });
    (kind, text(name), change)
}

type Respond = fn(&Call, Vec<Answered>) -> Step;

/// A worker thread first loads any key store or trust store that the request sets for this broker.
fn alter(
    mut asked: Vec<ResourceChange>,
    validate_only: bool,
    respond: Respond,
    call: &Call,
) -> Step {
    let node = call.ctx.node.clone();
    let is_own = move |change: &ConfigChange, me| change.resource == ConfigResource::Broker(me);
    if !asked.iter().flat_map(|one| &one.2).any(|change| is_own(change, node.config.node_id)) {
        return forward(asked, validate_only, respond);
    }
    let try_all = move || {
        for (.., outcome) in &mut asked {
            if let Ok(change) = outcome
                && is_own(change, node.config.node_id)
                && let Err(cause) = try_stores(change, &node.config)
            {
                *outcome = Err(ErrorCode::InvalidConfig.because(cause));
            }
        }
        asked
    };
    Step::offload(Pool::Urgent, try_all, move |_, asked| forward(asked, validate_only, respond))
}

fn try_stores(change: &ConfigChange, config: &NodeConfig) -> Result<(), String> {
    let set = change.edits.iter().filter_map(|(key, _, value)| Some((key.clone(), value.clone()?)));
    let set: Overrides = set.filter(|(key, _)| key.starts_with("listener.name.")).collect();
    for key in set.keys() {
        let is_its = |listener: &&Listener| {
            key.starts_with(&format!("listener.name.{}.", listener.name.to_lowercase()))
        };
        let listener = config.listeners.iter().find(is_its);
        let found = listener.and_then(|it| Some((&it.name, it.security.tls.clone()?)));
        let (name, tls) =
            found.ok_or_else(|| format!("{key:.200} is not for a TLS listener of this broker"))?;
        let tls = tls.with_dynamic_locations(name, &set);
        penstock_security::tls::server(&tls)?;
        penstock_security::check_expiry(&tls)?;
    }
    Ok(())
}

fn forward(asked: Vec<ResourceChange>, validate_only: bool, respond: Respond) -> Step {
    let changes = asked.iter().filter_map(|(.., change)| change.clone().ok()).collect();
    ask_controller(Request::AlterConfigs { changes, validate_only }, 0, move |call, reply| {
        let mut next = each_outcome(reply);
        let answer = |(kind, name, change): ResourceChange| {
            (kind, name, error_fields(&change.and_then(|_| next())))
        };
        respond(call, asked.into_iter().map(answer).collect())
    })
}

/// The two responses have the same fields under different types.
macro_rules! respond {
    ($response:ty, $module:ident) => {
        |call: &Call, answered: Vec<_>| {
            let results = answered.into_iter().map(|(kind, name, (code, cause))| {
                let result = $module::AlterConfigsResourceResponse::default();
                let result = result.with_resource_type(kind).with_resource_name(name);
                result.with_error_code(code).with_error_message(cause)
            });
            call.reply(&<$response>::default().with_responses(results.collect()))
        }
    };
}

impl Handler for AlterConfigsRequest {
    const SHAPE: &'static [Field] =
        &[Each(&Struct(&[INT8, TEXT, Each(&Struct(&[TEXT, TEXT]))])), INT8];

    fn handle(self, call: &mut Call) -> Step {
        let asked = self.resources.iter().map(|one| {
            let edits = one.configs.iter().map(|config| (&config.name, 0, &config.value));
            asked((one.resource_type, &one.resource_name), true, edits, call)
        });
        let respond = respond!(AlterConfigsResponse, alter_configs_response);
        alter(asked.collect(), self.validate_only, respond, call)
    }
}

impl Handler for IncrementalAlterConfigsRequest {
    const SHAPE: &'static [Field] =
        &[Each(&Struct(&[INT8, TEXT, Each(&Struct(&[TEXT, INT8, TEXT]))])), INT8];

    fn handle(self, call: &mut Call) -> Step {
        if let Some(change) = self.unknown_tagged_fields.get(&LINK_TAG) {
            return super::links::change(change, call);
        }
        let asked = self.resources.iter().map(|one| {
            let edits =
                one.configs.iter().map(|edit| (&edit.name, edit.config_operation, &edit.value));
            asked((one.resource_type, &one.resource_name), false, edits, call)
        });
        let respond: Respond =
            respond!(IncrementalAlterConfigsResponse, incremental_alter_configs_response);
        alter(asked.collect(), self.validate_only, respond, call)
    }
}
