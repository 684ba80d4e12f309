//! Subscriptions by regular expression, under ACLs.

use penstock_core::access::{
    Acl, Authorizer, Change, Operation, Pattern, PatternType, Permission, ResourceType, Rule,
};

use super::fixture::Fixture;
use super::*;
use crate::{ConsumerGroupHeartbeat, MemberIdentity, Request, Response, User};

pub(super) fn describing(user: &str, topic: &str) -> Acl {
    let (resource, kind) = (ResourceType::Topic, PatternType::Literal);
    let (operation, permission) = (Operation::Describe, Permission::Allow);
    Acl {
        pattern: Pattern { resource, kind, name: topic.into() },
        rule: Rule { principal: format!("User:{user}"), host: "*".into(), operation, permission },
    }
}

pub(super) fn change(fixture: &mut Fixture, change: Change) {
    Arc::make_mut(&mut fixture.image.access).apply(&change);
    fixture.image.index += 1;
}

pub(super) fn take_over(fixture: &mut Fixture) {
    let next = loaded(&fixture.log, config(), fixture.now_ms, &fixture.image);
    fixture.coordinator = next.with_authorizer(Some(Authorizer::default()));
}

/// Sends heartbeats until the group is stable. Each member is named after its user, and revokes at
/// once.
fn stabilize(fixture: &mut Fixture, members: &mut [(&str, i32, Partitions)]) {
    for _ in 0..3 {
        for (name, epoch, held) in members.iter_mut() {
            let heartbeat = ConsumerGroupHeartbeat {
                identity: MemberIdentity {
                    member: (*name).into(),
                    instance: None,
                    generation: *epoch,
                },
                user: Some(User {
                    principal: format!("User:{name}"),
                    address: [127, 0, 0, 1].into(),
                }),
                regex: Some("t.*".into()),
                rebalance_timeout_ms: Some(1),
                owned: Some(held.clone()),
                ..ConsumerGroupHeartbeat::default()
            };
            let Response::ConsumerGroupHeartbeat {
                epoch: next, assignment: Some(assigned), ..
            } = fixture.request(Request::ConsumerHeartbeat(Box::new(heartbeat)))
            else {
                panic!("a full heartbeat gets an assignment")
            };
            (*epoch, *held) = (next, Arc::unwrap_or_clone(assigned));
        }
    }
}

#[test]
fn a_pattern_follows_each_members_rights_through_their_changes_and_a_failover() {
    let fixture = &mut Fixture::new();
    set_topic(&mut fixture.image, 8, 2);
    set_topic(&mut fixture.image, 9, 2);
    take_over(fixture);
    change(fixture, Change::AddAcl(describing("ann", "t7")));
    change(fixture, Change::AddAcl(describing("bob", "t8")));
    let of =
        |fixture: &Fixture, names: &[&str]| partitions_of(&fixture.image, |it| names.contains(&it));
    let members = &mut [("ann", 0, Partitions::new()), ("bob", 0, Partitions::new())];
    stabilize(fixture, members);
    assert_eq!([&members[0].2, &members[1].2], [&of(fixture, &["t7"]), &of(fixture, &["t8"])]);

    let before = members.clone();
    take_over(fixture);
    stabilize(fixture, members);
    assert_eq!(*members, before, "a new coordinator causes no rebalance");

    // The group's topics stay the same, and only their owners change.
    change(fixture, Change::RemoveAcl(describing("bob", "t8")));
    change(fixture, Change::AddAcl(describing("ann", "t8")));
    stabilize(fixture, members);
    assert_eq!([&members[0].2, &members[1].2], [&of(fixture, &["t7", "t8"]), &of(fixture, &[])]);

    change(fixture, Change::AddAcl(describing("bob", "t9")));
    take_over(fixture);
    stabilize(fixture, members);
    assert_eq!(members[1].2, of(fixture, &["t9"]));
}
