use proptest::prelude::*;

use super::Operation::*;
use super::PatternType::{Literal, Prefixed};
use super::Permission::{Allow, Deny};
use super::*;

const ALICE: Subject = Subject {
    principal: "User:alice",
    address: std::net::IpAddr::V6(std::net::Ipv6Addr::LOCALHOST),
};

fn acl(permission: Permission, operation: Operation, kind: PatternType, name: &str) -> Acl {
    Acl {
        pattern: Pattern { resource: ResourceType::Topic, kind, name: name.into() },
        rule: Rule { principal: ALICE.principal.into(), host: "*".into(), operation, permission },
    }
}

fn access(acls: impl IntoIterator<Item = Acl>) -> Access {
    let mut access = Access::default();
    acls.into_iter().for_each(|acl| access.apply(&Change::AddAcl(acl)));
    access
}

fn allows(authorizer: &Authorizer, acls: &[Acl], operation: Operation, name: &str) -> bool {
    authorizer.allows(&access(acls.to_vec()).acls, ALICE, operation, (ResourceType::Topic, name))
}

#[test]
fn a_deny_overrides_any_allow_and_implies_nothing() {
    let strict = Authorizer::default();
    let acls = [acl(Allow, All, Literal, "logs"), acl(Deny, Write, Prefixed, "lo")];
    assert!(!allows(&strict, &acls, Write, "logs"));
    assert!(allows(&strict, &acls, Describe, "logs"));
    assert!(!allows(&strict, &acls, Describe, "logs2"));
    let acls = [acl(Allow, Read, Literal, "*"), acl(Allow, AlterConfigs, Literal, "a")];
    let allowed = Operation::ALL.iter().filter(|it| allows(&strict, &acls, **it, "a"));
    assert!(allowed.eq(&[Read, Describe, DescribeConfigs, AlterConfigs]));
    let lenient = Authorizer { super_users: [ALICE.principal.into()].into(), ..strict };
    assert!(allows(&lenient, &[acl(Deny, All, Literal, "*")], Read, "a"));
}

#[test]
fn a_rule_for_anyone_ends_the_default_and_holds_only_for_its_own_principal_and_host() {
    let open = Authorizer { allows_if_no_acl: true, ..Authorizer::default() };
    for (principal, host, expected) in [
        ("User:bob", "*", false),
        ("User:*", "*", true),
        ("User:alice", "0:0:0:0:0:0:0:1", true),
        ("User:alice", "10.0.0.1", false),
    ] {
        let mut acl = acl(Allow, Read, Literal, "a");
        (acl.rule.principal, acl.rule.host) = (principal.into(), host.into());
        assert_eq!(allows(&open, &[acl.clone()], Read, "a"), expected, "{acl}");
        assert!(allows(&open, &[acl], Read, "b"));
    }
}

#[test]
fn some_topic_is_writable_unless_every_allow_is_overridden() {
    let some = |acls: &[Acl]| {
        Authorizer::default().allows_some(
            &access(acls.to_vec()).acls,
            ALICE,
            Write,
            ResourceType::Topic,
        )
    };
    assert!(!some(&[acl(Allow, Read, Literal, "*")]));
    assert!(some(&[acl(Allow, Write, Literal, "*"), acl(Deny, Write, Prefixed, "a")]));
    assert!(some(&[acl(Allow, Write, Prefixed, "ab"), acl(Deny, Write, Literal, "ab")]));
    assert!(!some(&[acl(Allow, Write, Prefixed, "ab"), acl(Deny, All, Prefixed, "a")]));
}

proptest! {
    #[test]
    fn the_index_finds_what_a_scan_finds_and_empties_again(
        patterns in prop::collection::btree_set((any::<bool>(), "[abéè*]{1,4}"), 0..30),
        name in "[abéè]{0,5}",
    ) {
        let kind = |is_prefix| if is_prefix { Prefixed } else { Literal };
        let acls: Vec<_> = patterns.iter().map(|it| acl(Allow, Read, kind(it.0), &it.1)).collect();
        let mut access = access(acls.clone());
        let filter = AclFilter { name: Some(name.clone()), is_covering: true, ..AclFilter::default() };
        let indexed = access.acls.covering(ResourceType::Topic, &name).count();
        prop_assert_eq!(indexed, access.acls.matching(&filter).len());
        acls.into_iter().for_each(|acl| access.apply(&Change::RemoveAcl(acl)));
        prop_assert_eq!(access, Access::default());
    }
}

#[test]
fn quotas_apply_in_kafkas_order_and_a_default_is_for_each_alone() {
    let entity = |user: &str, client: &str| {
        let parts = [(EntityType::User, user), (EntityType::ClientId, client)].into_iter();
        let parts = parts.filter(|part| !part.1.is_empty());
        Entity(parts.map(|(party, name)| (party, (name != "-").then(|| name.into()))).collect())
    };
    let weakest_first = [
        (entity("", "-"), entity("", "c")),
        (entity("", "c"), entity("", "c")),
        (entity("-", ""), entity("u", "")),
        (entity("-", "-"), entity("u", "c")),
        (entity("-", "c"), entity("u", "c")),
        (entity("u", ""), entity("u", "")),
        (entity("u", "-"), entity("u", "c")),
        (entity("u", "c"), entity("u", "c")),
    ];
    let mut quotas = Quotas::default();
    for (limit, (set, sharers)) in (1..).zip(weakest_first) {
        quotas.set(set, QuotaType::ProducedBytes, Some(limit));
        assert_eq!(quotas.of_client(QuotaType::ProducedBytes, "u", "c"), Some((sharers, limit)));
        assert_eq!(quotas.of_client(QuotaType::FetchedBytes, "u", "c"), None);
    }
}
