//! Authorizes as Kafka's standard authorizer does: a super user may do anything, a deny overrides
//! an allow, and `allow.everyone.if.no.acl.found` decides for a resource without ACLs.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::acl::Rules;
use super::{Acls, Operation, Permission, ResourceType, Rule, WILDCARD};

/// The principal of a client that has not authenticated.
pub const ANONYMOUS: &str = "User:ANONYMOUS";
pub const EVERYONE: &str = "User:*";

#[derive(Clone, Debug, Default)]
pub struct Authorizer {
    pub super_users: BTreeSet<String>,
    pub allows_if_no_acl: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Subject<'a> {
    pub principal: &'a str,
    pub address: IpAddr,
}

impl Subject<'_> {
    fn rules(self, rules: &Rules) -> impl Iterator<Item = &Rule> {
        let is_here = move |rule: &&Rule| {
            rule.host == WILDCARD
                || rule.host.parse().is_ok_and(|host: IpAddr| host.to_canonical() == self.address)
        };
        let applicable = [rules.get(self.principal), rules.get(EVERYONE)];
        applicable.into_iter().flatten().flatten().filter(is_here)
    }
}

impl Rule {
    /// Whether the rule applies to `asked`. Allowing read, write, delete or alter also allows
    /// describe. A deny implies nothing.
    fn applies_to(&self, asked: Operation) -> bool {
        use Operation::*;
        let implies = matches!(
            (self.operation, asked),
            (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
        );
        [asked, All].contains(&self.operation) || (implies && self.permission == Permission::Allow)
    }
}

impl Authorizer {
    pub fn allows(
        &self,
        acls: &Acls,
        subject: Subject,
        operation: Operation,
        (resource, name): (ResourceType, &str),
    ) -> bool {
        if self.super_users.contains(subject.principal) {
            return true;
        }
        let (mut is_covered, mut is_allowed) = (false, false);
        for rules in acls.covering(resource, name) {
            is_covered = true;
            for rule in subject.rules(rules).filter(|rule| rule.applies_to(operation)) {
                match rule.permission {
                    Permission::Deny => return false,
                    Permission::Allow => is_allowed = true,
                }
            }
        }
        is_allowed || (!is_covered && self.allows_if_no_acl)
    }

    /// Whether there could be a resource of the type on which the operation is allowed.
    pub fn allows_some(
        &self,
        acls: &Acls,
        subject: Subject,
        operation: Operation,
        resource: ResourceType,
    ) -> bool {
        let allows = |name: &str| self.allows(acls, subject, operation, (resource, name));
        // No literal ACL is likely to name a resource that ends in a NUL.
        let extended = |name: &str| allows(&format!("{name}\0"));
        let mut own = acls.patterns(resource).filter(|it| subject.rules(it.2).next().is_some());
        extended("")
            || own.any(|(name, is_prefix, _)| allows(name) || (is_prefix && extended(name)))
    }
}
