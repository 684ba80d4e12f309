//! CreateAcls. An ACL that exists already is no error.

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use penstock_core::access::{Acl, Change, Pattern, PatternType, Permission, Rule};

use super::acl_fields::{FIELDS, known, permit};
use super::{alter, invalid};
use crate::api::prelude::*;

impl Handler for CreateAclsRequest {
    const SHAPE: &'static [Field] = &[Each(&Struct(FIELDS))];

    fn handle(self, call: &mut Call) -> Step {
        let permitted = permit(Operation::Alter, call);
        let change = |one| permitted.clone().and_then(|()| Ok(vec![Change::AddAcl(acl(one)?)]));
        let asked = self.creations.iter().map(change);
        alter(asked.collect(), call, |call, outcomes| {
            let results = outcomes.iter().map(error_fields).map(|(code, cause)| {
                AclCreationResult::default().with_error_code(code).with_error_message(cause)
            });
            call.reply(&CreateAclsResponse::default().with_results(results.collect()))
        })
    }
}

fn acl(asked: &AclCreation) -> Outcome<Acl> {
    let pattern = Pattern {
        resource: known("resource type", asked.resource_type, ResourceType::from_code)?,
        kind: known("pattern type", asked.resource_pattern_type, PatternType::from_code)?,
        name: asked.resource_name.to_string(),
    };
    let rule = Rule {
        principal: asked.principal.to_string(),
        host: asked.host.to_string(),
        operation: known("operation", asked.operation, Operation::from_code)?,
        permission: known("permission", asked.permission_type, Permission::from_code)?,
    };
    let acl = Acl { pattern, rule };
    acl.check().map_err(|why| invalid(format!("the ACL is refused: {why}")))?;
    Ok(acl)
}
