//! Target assignments that are computed on a worker thread.

use penstock_core::access::Change;

use super::fixture::Fixture;
use super::patterns::{change, describing, take_over};
use super::*;
use crate::{ConsumerGroupHeartbeat, MemberIdentity, Priority, Request, Response, User};

/// Creates the topics `n0`, `n1` and so on, with one partition each.
pub(super) fn add_topics(image: &mut Image, count: u128) {
    for number in 0..count {
        let (id, name) =
            (TopicId(Uuid((number + 1).to_be_bytes())), Arc::from(format!("n{number}")));
        let partitions = [Arc::default()].into_iter().collect();
        image.names.insert(Arc::clone(&name), id);
        image
            .topics
            .insert(id, Arc::new(Topic { id, name, overrides: Arc::default(), partitions }));
    }
    image.index += 1;
}

pub(super) fn by_regex(member: &str, generation: i32, regex: &str) -> ConsumerGroupHeartbeat {
    ConsumerGroupHeartbeat {
        identity: MemberIdentity { member: member.into(), instance: None, generation },
        user: Some(User { principal: "User:ann".into(), address: [127, 0, 0, 1].into() }),
        regex: Some(regex.into()),
        rebalance_timeout_ms: Some(1),
        owned: Some(Partitions::new()),
        ..ConsumerGroupHeartbeat::default()
    }
}

/// Returns the member's epoch, how many partitions it has, and its heartbeat interval.
pub(super) fn beat(
    fixture: &mut Fixture,
    group: &str,
    heartbeat: ConsumerGroupHeartbeat,
) -> (i32, usize, Millis) {
    match fixture.try_request_to(group, Request::ConsumerHeartbeat(Box::new(heartbeat))) {
        Ok(Response::ConsumerGroupHeartbeat { epoch, assignment, interval_ms, .. }) => {
            (epoch, assignment.map_or(0, |it| it.len()), interval_ms)
        }
        other => panic!("a heartbeat got {other:?}"),
    }
}

fn with_topics(count: u128) -> Fixture {
    let mut fixture = Fixture::new();
    add_topics(&mut fixture.image, count);
    fixture
}

#[test]
fn a_regex_meets_many_topics_in_pieces_and_one_more_topic_at_once() {
    let fixture = &mut with_topics(20_000);
    let regex = "n.*77|t8";
    assert_eq!(beat(fixture, "g", by_regex("m", 0, regex)), (1, 0, 250));
    assert!(fixture.run_jobs() > 3);
    assert_eq!(beat(fixture, "g", by_regex("m", 1, regex)), (2, 200, HEARTBEAT_MS));
    set_topic(&mut fixture.image, 8, 1);
    assert_eq!(beat(fixture, "g", by_regex("m", 2, regex)), (3, 201, HEARTBEAT_MS));

    fixture.coordinator = loaded(&fixture.log, config(), 0, &fixture.image);
    assert_eq!(beat(fixture, "g", by_regex("m", 3, regex)), (3, 201, 250));
    assert_eq!(fixture.coordinator.next_job(), Some(Priority::BackgroundMatch));
    beat(fixture, "new", by_regex("m", 0, regex));
    assert_eq!(fixture.coordinator.next_job(), Some(Priority::RequestedMatch));
    fixture.run_jobs();
    assert_eq!(beat(fixture, "g", by_regex("m", 3, regex)), (3, 201, HEARTBEAT_MS));
}

#[test]
fn a_job_assigns_only_the_topics_that_the_user_may_describe() {
    let fixture = &mut with_topics(2000);
    take_over(fixture);
    change(fixture, Change::AddAcl(describing("ann", "n1999")));
    beat(fixture, "g", by_regex("m", 0, "n.*"));
    assert!(fixture.run_jobs() > 0);
    assert_eq!(beat(fixture, "g", by_regex("m", 1, "n.*")).1, 1);
}

#[test]
fn the_job_of_a_group_that_has_emptied_changes_nothing() {
    let fixture = &mut with_topics(2000);
    beat(fixture, "g", by_regex("m", 0, "n.*"));
    let abandoned = fixture.coordinator.take_job().unwrap();
    beat(fixture, "g", by_regex("m", -1, ""));
    let (epoch, ..) = beat(fixture, "g", by_regex("m", 0, "n1."));
    fixture.run_job(abandoned);
    assert_eq!(beat(fixture, "g", by_regex("m", epoch, "n1.")).1, 0);
    fixture.run_jobs();
    assert_eq!(beat(fixture, "g", by_regex("m", epoch, "n1.")).1, 10);
}

#[test]
fn a_static_member_that_is_replaced_during_a_job_gets_its_target() {
    let fixture = &mut with_topics(2000);
    let as_static = |member, epoch| {
        let mut heartbeat = by_regex(member, epoch, "n1.");
        heartbeat.identity.instance = Some("i".into());
        heartbeat
    };
    for (member, epoch) in [("old", 0), ("old", -2), ("new", 0)] {
        beat(fixture, "g", as_static(member, epoch));
    }
    fixture.run_jobs();
    assert_eq!(beat(fixture, "g", as_static("new", 1)).1, 10);
}

#[test]
fn old_offsets_stay_while_a_regex_that_may_match_their_topic_is_being_matched() {
    let fixture = &mut with_topics(2000);
    fixture.commit(Some(1));
    fixture.now_ms = config().expiry_check_interval_ms;
    beat(fixture, "g", by_regex("m", 0, "t7"));
    fixture.tick(fixture.now_ms);
    assert!(fixture.log.iter().all(|record| record.value.is_some()));
}
