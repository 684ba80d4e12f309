//! Subscriptions by regular expression, under ACLs.

use penstock_core::access::{
    Acl, Authorizer, Change, Operation, Pattern, PatternType, Permission, ResourceType, Rule,
};

use super::bench::Bench;
use super::*;
use crate::{ConsumerGroupHeartbeat, Identity, Request, Response, User};

fn describing(user: &str, topic: &str) -> Acl {
    let (resource, kind) = (ResourceType::Topic, PatternType::Literal);
    let (operation, permission) = (Operation::Describe, Permission::Allow);
    Acl {
        pattern: Pattern { resource, kind, name: topic.into() },
        rule: Rule { principal: format!("User:{user}"), host: "*".into(), operation, permission },
    }
}

fn change(bench: &mut Bench, change: Change) {
    Arc::make_mut(&mut bench.image.access).apply(&change);
    bench.image.index += 1;
}

fn take_over(bench: &mut Bench) {
    let next = loaded(&bench.log, config(), bench.now_ms, &bench.image);
    bench.coordinator = next.with_authorizer(Some(Authorizer::default()));
}

/// Each member is named after its user, and gives up at once what it is told to.
fn settle(bench: &mut Bench, members: &mut [(&str, i32, Partitions)]) {
    for _ in 0..3 {
        for (name, epoch, held) in members.iter_mut() {
            let beat = ConsumerGroupHeartbeat {
                who: Identity { member: (*name).into(), instance: None, generation: *epoch },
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
            } = bench.ask(Request::ConsumerHeartbeat(Box::new(beat)))
            else {
                panic!("a full heartbeat gets an assignment")
            };
            (*epoch, *held) = (next, assigned);
        }
    }
}

#[test]
fn a_pattern_follows_each_members_rights_through_their_changes_and_a_failover() {
    let bench = &mut Bench::new();
    set_topic(&mut bench.image, 8, 2);
    set_topic(&mut bench.image, 9, 2);
    take_over(bench);
    change(bench, Change::AddAcl(describing("ann", "t7")));
    change(bench, Change::AddAcl(describing("bob", "t8")));
    let of = |bench: &Bench, names: &[&str]| partitions_of(&bench.image, |it| names.contains(&it));
    let members = &mut [("ann", 0, Partitions::new()), ("bob", 0, Partitions::new())];
    settle(bench, members);
    assert_eq!([&members[0].2, &members[1].2], [&of(bench, &["t7"]), &of(bench, &["t8"])]);

    let before = members.clone();
    take_over(bench);
    settle(bench, members);
    assert_eq!(*members, before, "a new coordinator causes no rebalance");

    // The group's topics stay the same, and only whose they are changes.
    change(bench, Change::RemoveAcl(describing("bob", "t8")));
    change(bench, Change::AddAcl(describing("ann", "t8")));
    settle(bench, members);
    assert_eq!([&members[0].2, &members[1].2], [&of(bench, &["t7", "t8"]), &of(bench, &[])]);

    change(bench, Change::AddAcl(describing("bob", "t9")));
    take_over(bench);
    settle(bench, members);
    assert_eq!(members[1].2, of(bench, &["t9"]));
}
