//! AlterConfigs and IncrementalAlterConfigs, which differ only in what happens to the settings
//! that they do not name.

use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;
use penstock_core::settings::AlterOp;
use penstock_core::{ErrorCode, NodeId};
use penstock_replication::{ConfigChange, ConfigResource, Outcome, Request};

use super::{Call, Handler, Step, ask_controller, each_verdict};
use crate::wire::shape::Field::{Each, Struct};
use crate::wire::shape::{Field, INT8, TEXT};
use crate::wire::{text, verdict};

pub(super) fn resource(kind: i8, name: &str) -> Outcome<ConfigResource> {
    let invalid = |cause: String| ErrorCode::InvalidRequest.because(cause);
    match (kind, name) {
        (2, _) => Ok(ConfigResource::Topic(name.into())),
        (4, "") => Ok(ConfigResource::Cluster),
        (4, _) => (name.parse().map(|id| ConfigResource::Broker(NodeId(id))))
            .map_err(|_| invalid(format!("a broker is named by its node.id, not {name:?}"))),
        _ => {
            Err(invalid(format!("only topics and brokers have settings, not resource type {kind}")))
        }
    }
}

/// A resource's type and name, and the change to it.
type Asked = (i8, StrBytes, Outcome<ConfigChange>);
/// A resource's type and name, and its error code and message.
type Answered = (i8, StrBytes, (i16, Option<StrBytes>));

fn asked<'a>(
    (kind, name): (i8, &str),
    replace: bool,
    edits: impl Iterator<Item = (&'a StrBytes, i8, &'a Option<StrBytes>)>,
) -> Asked {
    let edits = edits.map(|(key, number, value)| {
        let operations = [AlterOp::Set, AlterOp::Delete, AlterOp::Append, AlterOp::Subtract];
        let unknown =
            || ErrorCode::InvalidRequest.because(format!("{key} has unknown operation {number}"));
        let operation = *operations.get(number as usize).ok_or_else(unknown)?;
        Ok((key.to_string(), operation, value.as_ref().map(StrBytes::to_string)))
    });
    let change = resource(kind, name).and_then(|resource| {
        Ok(ConfigChange { resource, replace, edits: edits.collect::<Outcome<_>>()? })
    });
    (kind, text(name), change)
}

fn alter(
    asked: Vec<Asked>,
    validate_only: bool,
    respond: fn(&Call, Vec<Answered>) -> Step,
) -> Step {
    let changes = asked.iter().filter_map(|(.., change)| change.clone().ok()).collect();
    ask_controller(Request::AlterConfigs { changes, validate_only }, 0, move |call, reply| {
        let mut next = each_verdict(reply);
        let answer =
            |(kind, name, change): Asked| (kind, name, verdict(&change.and_then(|_| next())));
        respond(call, asked.into_iter().map(answer).collect())
    })
}

/// The two responses have the same fields under different types.
macro_rules! respond {
    ($response:ty, $module:ident) => {
        |call, answered| {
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

    fn handle(self, _: &mut Call) -> Step {
        let asked = self.resources.iter().map(|one| {
            let edits = one.configs.iter().map(|config| (&config.name, 0, &config.value));
            asked((one.resource_type, &one.resource_name), true, edits)
        });
        alter(
            asked.collect(),
            self.validate_only,
            respond!(AlterConfigsResponse, alter_configs_response),
        )
    }
}

impl Handler for IncrementalAlterConfigsRequest {
    const SHAPE: &'static [Field] =
        &[Each(&Struct(&[INT8, TEXT, Each(&Struct(&[TEXT, INT8, TEXT]))])), INT8];

    fn handle(self, _: &mut Call) -> Step {
        let asked = self.resources.iter().map(|one| {
            let edits =
                one.configs.iter().map(|edit| (&edit.name, edit.config_operation, &edit.value));
            asked((one.resource_type, &one.resource_name), false, edits)
        });
        let respond: fn(&Call, Vec<Answered>) -> Step =
            respond!(IncrementalAlterConfigsResponse, incremental_alter_configs_response);
        alter(asked.collect(), self.validate_only, respond)
    }
}
