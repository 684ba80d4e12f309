//! What the three ACL APIs share: their fields, and who may call them.

use kafka_protocol::protocol::StrBytes;
use penstock_controller::Outcome;
use penstock_core::ErrorCode;
use penstock_core::access::{AclFilter, Operation, PatternType, Permission, ResourceType};
use penstock_protocol::shape::{Field, INT8, TEXT};

use super::invalid;
use crate::api::Call;
use crate::context::CLUSTER;

pub(super) const FIELDS: &[Field] = &[INT8, TEXT, INT8, TEXT, TEXT, INT8, INT8];
const ANY: i8 = 1;
const MATCH: i8 = 2;

/// Without an authorizer, tools expect SECURITY_DISABLED.
pub(super) fn permit(operation: Operation, call: &Call) -> Outcome {
    match call.ctx.node.config.security.authorizer {
        Some(_) => call.auth().require(operation, CLUSTER),
        None => Err(ErrorCode::SecurityDisabled
            .because("the broker has no authorizer: set authorizer.class.name")),
    }
}

pub(super) fn known<T>(what: &str, code: i8, read: fn(i8) -> Option<T>) -> Outcome<T> {
    read(code).ok_or_else(|| invalid(format!("an ACL's {what} cannot be {code}")))
}

pub(super) fn filter(
    [resource, kind, operation, permission]: [i8; 4],
    [name, principal, host]: [&Option<StrBytes>; 3],
) -> Outcome<AclFilter> {
    fn unless_any<T>(what: &str, code: i8, read: fn(i8) -> Option<T>) -> Outcome<Option<T>> {
        (code != ANY).then(|| known(what, code, read)).transpose()
    }
    let owned = |text: &Option<StrBytes>| text.as_deref().map(String::from);
    Ok(AclFilter {
        resource: unless_any("resource type", resource, ResourceType::from_code)?,
        kind: unless_any(
            "pattern type",
            if kind == MATCH { ANY } else { kind },
            PatternType::from_code,
        )?,
        name: owned(name),
        is_covering: kind == MATCH,
        principal: owned(principal),
        host: owned(host),
        operation: unless_any("operation", operation, Operation::from_code)?,
        permission: unless_any("permission", permission, Permission::from_code)?,
    })
}
