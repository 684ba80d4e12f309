//! DescribeAcls, from this node's metadata.

use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use penstock_core::access::Acl;

use super::acl_fields::{FIELDS, filter, permit};
use crate::api::prelude::*;

impl Handler for DescribeAclsRequest {
    const SHAPE: &'static [Field] = FIELDS;

    fn handle(self, call: &mut Call) -> Step {
        let codes = [
            self.resource_type_filter,
            self.pattern_type_filter,
            self.operation,
            self.permission_type,
        ];
        let texts = [&self.resource_name_filter, &self.principal_filter, &self.host_filter];
        let filter = permit(Operation::Describe, call).and_then(|()| filter(codes, texts));
        // The ACLs are not counted, and a single resource may have any number.
        call.reply_with(if filter.is_ok() { usize::MAX } else { 0 }, |snapshot| {
            let (code, cause) = error_fields(&filter);
            let found = filter
                .map(|filter| snapshot.view.image.access.acls.matching(&filter))
                .unwrap_or_default();
            let resources = found.chunk_by(|one, next| one.pattern == next.pattern).map(resource);
            let response =
                DescribeAclsResponse::default().with_error_code(code).with_error_message(cause);
            response.with_resources(resources.collect())
        })
    }
}

fn resource(acls: &[Acl]) -> DescribeAclsResource {
    let rules = acls.iter().map(|Acl { rule, .. }| {
        AclDescription::default()
            .with_principal(text(&rule.principal))
            .with_host(text(&rule.host))
            .with_operation(rule.operation as i8)
            .with_permission_type(rule.permission as i8)
    });
    let pattern = &acls[0].pattern;
    DescribeAclsResource::default()
        .with_resource_type(pattern.resource as i8)
        .with_resource_name(text(&pattern.name))
        .with_pattern_type(pattern.kind as i8)
        .with_acls(rules.collect())
}
