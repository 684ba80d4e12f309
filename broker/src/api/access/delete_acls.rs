//! DeleteAcls: removes the ACLs that each filter matches, and lists them.

use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use penstock_controller::{Request, Response};
use penstock_core::access::{Acl, AclFilter};

use super::acl_fields::{FIELDS, filter, permit};
use super::check_count;
use crate::api::prelude::*;
use crate::api::{ask_controller, each};

/// The limit on filters, since the controller goes through all ACLs once for each filter.
const MAX_FILTERS: usize = 1000;

impl Handler for DeleteAclsRequest {
    const SHAPE: &'static [Field] = &[Each(&Struct(FIELDS))];

    fn handle(self, call: &mut Call) -> Step {
        let permitted =
            permit(Operation::Alter, call).and(check_count(self.filters.len(), MAX_FILTERS));
        let asked = self.filters.iter().map(|one| {
            let codes = [
                one.resource_type_filter,
                one.pattern_type_filter,
                one.operation,
                one.permission_type,
            ];
            let texts = [&one.resource_name_filter, &one.principal_filter, &one.host_filter];
            permitted.clone().and_then(|()| filter(codes, texts))
        });
        let asked: Vec<_> = asked.collect();
        let filters: Vec<_> = asked.iter().flatten().cloned().collect();
        if filters.is_empty() {
            return respond(asked, Ok(Response::Done), call);
        }
        ask_controller(Request::DeleteAcls(filters), 0, |call, reply| respond(asked, reply, call))
    }
}

fn respond(asked: Vec<Outcome<AclFilter>>, reply: Outcome<Response>, call: &Call) -> Step {
    let deleted = if let Ok(Response::DeletedAcls(all)) = &reply { &all[..] } else { &[] };
    call.reply_with(asked.len() + deleted.iter().map(Vec::len).sum::<usize>(), |_| {
        let mut next = each(reply, |response| {
            let Response::DeletedAcls(all) = response else { return None };
            Some(all.into_iter().map(Ok).collect())
        });
        let results = asked.into_iter().map(|filter| {
            let outcome = filter.and_then(|_| next());
            let (code, cause) = error_fields(&outcome);
            let result =
                DeleteAclsFilterResult::default().with_error_code(code).with_error_message(cause);
            result.with_matching_acls(outcome.unwrap_or_default().into_iter().map(listed).collect())
        });
        DeleteAclsResponse::default().with_filter_results(results.collect())
    })
}

fn listed(Acl { pattern, rule }: Acl) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl::default()
        .with_error_message(None)
        .with_resource_type(pattern.resource as i8)
        .with_resource_name(pattern.name.into())
        .with_pattern_type(pattern.kind as i8)
        .with_principal(rule.principal.into())
        .with_host(rule.host.into())
        .with_operation(rule.operation as i8)
        .with_permission_type(rule.permission as i8)
}
