//! Listing, adding and removing ACLs.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest, DescribeAclsResponse,
};
use penstock_core::access::{Acl, Operation, Pattern, PatternType, Permission, ResourceType, Rule};

use crate::{Client, Error, Result, check, text};

const ANY: i8 = 1;
const ACLS_PER_REQUEST: usize = 500;

pub(crate) fn everything() -> DescribeAclsRequest {
    DescribeAclsRequest::default()
        .with_resource_type_filter(ANY)
        .with_pattern_type_filter(ANY)
        .with_operation(ANY)
        .with_permission_type(ANY)
        .with_resource_name_filter(None)
        .with_principal_filter(None)
        .with_host_filter(None)
}

pub(crate) fn read_one(resource: &DescribeAclsResource, rule: &AclDescription) -> Option<Acl> {
    let pattern = Pattern {
        resource: ResourceType::from_code(resource.resource_type)?,
        kind: PatternType::from_code(resource.pattern_type)?,
        name: resource.resource_name.to_string(),
    };
    let rule = Rule {
        principal: rule.principal.to_string(),
        host: rule.host.to_string(),
        operation: Operation::from_code(rule.operation)?,
        permission: Permission::from_code(rule.permission_type)?,
    };
    Some(Acl { pattern, rule })
}

fn read(response: &DescribeAclsResponse) -> Result<BTreeSet<Acl>> {
    check(response.error_code, response.error_message.as_ref(), "cannot list the ACLs")?;
    let acls = response.resources.iter().flat_map(|on| on.acls.iter().map(|it| read_one(on, it)));
    let unknown = || Error::Invalid("the cluster has a kind of ACL that this client lacks".into());
    acls.collect::<Option<_>>().ok_or_else(unknown)
}

fn creation(Acl { pattern, rule }: &Acl) -> AclCreation {
    AclCreation::default()
        .with_resource_type(pattern.resource as i8)
        .with_resource_pattern_type(pattern.kind as i8)
        .with_resource_name(text(&pattern.name))
        .with_principal(text(&rule.principal))
        .with_host(text(&rule.host))
        .with_operation(rule.operation as i8)
        .with_permission_type(rule.permission as i8)
}

/// A filter that matches exactly one ACL.
fn filter(Acl { pattern, rule }: &Acl) -> DeleteAclsFilter {
    DeleteAclsFilter::default()
        .with_resource_type_filter(pattern.resource as i8)
        .with_pattern_type_filter(pattern.kind as i8)
        .with_resource_name_filter(Some(text(&pattern.name)))
        .with_principal_filter(Some(text(&rule.principal)))
        .with_host_filter(Some(text(&rule.host)))
        .with_operation(rule.operation as i8)
        .with_permission_type(rule.permission as i8)
}

impl Client {
    pub fn acls(&mut self) -> Result<BTreeSet<Acl>> {
        self.retry(|client| read(&client.call_any(&everything())?))
    }

    /// Like [`acls`](Self::acls), but `None` if the cluster has no authorizer.
    pub fn acls_if_enabled(&mut self) -> Result<Option<BTreeSet<Acl>>> {
        match self.acls() {
            Err(error) if error.code() == Some(ResponseError::SecurityDisabled) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Creates ACLs. An ACL that already exists is not an error.
    pub fn add_acls(&mut self, acls: &[Acl]) -> Result<()> {
        for acls in acls.chunks(ACLS_PER_REQUEST) {
            let request =
                CreateAclsRequest::default().with_creations(acls.iter().map(creation).collect());
            self.retry(|client| {
                let results = client.call_any(&request)?.results;
                (0..acls.len()).try_for_each(|at| {
                    let result = results.get(at).ok_or_else(|| Error::omitted("an ACL"))?;
                    check(result.error_code, result.error_message.as_ref(), "cannot add an ACL")
                })
            })?;
        }
        self.await_acls(acls, true);
        Ok(())
    }

    /// Deletes ACLs. An ACL that does not exist is not an error.
    pub fn remove_acls(&mut self, acls: &[Acl]) -> Result<()> {
        const SUBJECT: &str = "cannot remove an ACL";
        for acls in acls.chunks(ACLS_PER_REQUEST) {
            let request =
                DeleteAclsRequest::default().with_filters(acls.iter().map(filter).collect());
            self.retry(|client| {
                let results = client.call_any(&request)?.filter_results;
                (0..acls.len()).try_for_each(|at| {
                    let result = results.get(at).ok_or_else(|| Error::omitted("an ACL"))?;
                    check(result.error_code, result.error_message.as_ref(), SUBJECT)?;
                    let mut found = result.matching_acls.iter();
                    found
                        .try_for_each(|it| check(it.error_code, it.error_message.as_ref(), SUBJECT))
                })
            })?;
        }
        self.await_acls(acls, false);
        Ok(())
    }

    fn await_acls(&mut self, acls: &[Acl], are_present: bool) {
        self.await_propagation(|client, broker| {
            let seen = read(&client.call(broker, &everything())?)?;
            Ok(acls.iter().all(|acl| seen.contains(acl) == are_present))
        });
    }
}
