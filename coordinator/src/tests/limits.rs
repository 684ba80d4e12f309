//! The limits on the memory of groups and offsets.

use penstock_core::{ErrorCode, LeaderEpoch, Offset};

use super::fixture::Fixture;
use super::jobs::{add_topics, beat, by_regex};
use super::*;
use crate::{Join, MemberIdentity, OffsetAndMetadata, Request, Response};

const LIMIT: usize = 100_000;

fn limited(limit: usize) -> GroupConfig {
    let (group_memory_bytes, offset_memory_bytes) = (limit, limit);
    GroupConfig {
        group_memory_bytes,
        offset_memory_bytes,
        initial_rebalance_delay_ms: 0,
        ..config()
    }
}

fn start(memory: &Memory) -> Fixture {
    let mut fixture = Fixture::new();
    fixture.coordinator = loaded_into(memory, &[], limited(LIMIT), 0, &fixture.image);
    fixture
}

/// Commits to partitions of `t7`, and returns each one's error.
pub(super) fn commit(
    fixture: &mut Fixture,
    group: &str,
    partitions: impl IntoIterator<Item = i32>,
) -> Vec<Option<ErrorCode>> {
    let (offset, leader_epoch, metadata) = (Offset(1), LeaderEpoch(0), String::new());
    let position = OffsetAndMetadata { offset, leader_epoch, metadata };
    let offsets = partitions.into_iter().map(|index| (("t7".into(), index), position.clone()));
    let identity = MemberIdentity { generation: -1, ..MemberIdentity::default() };
    let request = Request::Commit {
        identity,
        offsets: offsets.collect(),
        retention_ms: None,
        topic_ids: None,
    };
    match fixture.try_request_to(group, request) {
        Ok(Response::Each(errors)) => errors,
        other => vec![other.err().map(|error| error.code)],
    }
}

#[test]
fn coordinators_share_the_limit_and_give_back_what_they_held() {
    let memory = Memory::default();
    let (mut first, mut second) = (start(&memory), start(&memory));
    let groups =
        (0..1000).take_while(|n| commit(&mut first, &n.to_string(), [0]) == [None]).count();
    assert!((10..100).contains(&groups) && memory.offsets.bytes() <= LIMIT);
    assert_eq!(commit(&mut second, "new", [0]), [Some(ErrorCode::InvalidCommitOffsetSize)]);
    assert_eq!(commit(&mut first, "0", [0, 1]), [None, None]);
    drop(first);
    assert_eq!((memory.groups.bytes(), memory.offsets.bytes()), (0, 0));
    assert_eq!(commit(&mut second, "new", [0]), [None]);
}

#[test]
fn groups_that_were_loaded_above_the_limit_have_the_whole_headroom_and_no_more() {
    let (mut fixture, memory) = (Fixture::new(), Memory::default());
    set_topic(&mut fixture.image, 7, 100);
    (0..500).for_each(|number| _ = commit(&mut fixture, &number.to_string(), [0]));
    fixture.coordinator = loaded_into(&memory, &fixture.log, limited(LIMIT), 0, &fixture.image);
    let loaded = memory.offsets.bytes();
    assert!(loaded > 10 * LIMIT && memory.groups.bytes() > 5 * LIMIT);
    assert_eq!(beat(&mut fixture, "499", by_regex("m", 0, "t7")).1, 100);

    let refused = (0..500).find_map(|number| {
        Some(commit(&mut fixture, &number.to_string(), 0..2)).filter(|errors| errors[1].is_some())
    });
    assert_eq!(refused, Some(vec![None, Some(ErrorCode::InvalidCommitOffsetSize)]));
    assert!((LIMIT / 3..=LIMIT / 2).contains(&(memory.offsets.bytes() - loaded)));
}

#[test]
fn one_group_cannot_take_the_headroom_of_the_others() {
    let fixture = &mut start(&Memory::default());
    beat(fixture, "small", by_regex("first", 0, "t7"));
    let refusal = (0..1000).find_map(|number| {
        let heartbeat = Box::new(by_regex(&number.to_string(), 0, "t7"));
        fixture.try_request_to("large", Request::ConsumerHeartbeat(heartbeat)).err()
    });
    let refusal = refusal.unwrap();
    assert_eq!(refusal.code, ErrorCode::GroupMaxSizeReached);
    assert!(refusal.message.contains("group.memory.max.bytes"));
    (0..10).for_each(|number| _ = beat(fixture, "small", by_regex(&number.to_string(), 0, "t7")));
}

#[test]
fn an_assignment_that_does_not_fit_waits_for_room() {
    let memory = Memory::default();
    let (mut other, mut fixture) = (start(&memory), start(&memory));
    (0..40).for_each(|number| _ = commit(&mut other, &number.to_string(), [0]));
    add_topics(&mut fixture.image, 300);
    fixture.coordinator.inline_work = 0;
    beat(&mut fixture, "g", by_regex("m", 0, "n.*"));
    fixture.run_jobs();
    assert_eq!(beat(&mut fixture, "g", by_regex("m", 1, "n.*")).1, 0);
    assert!(fixture.coordinator.next_job().is_none() && memory.groups.bytes() <= LIMIT);
    drop(other);
    fixture.tick(fixture.coordinator.next_deadline());
    fixture.run_jobs();
    assert_eq!(beat(&mut fixture, "g", by_regex("m", 1, "n.*")).1, 300);
}

#[test]
fn nothing_is_counted_once_every_group_has_expired() {
    let memory = Memory::default();
    let fixture = &mut start(&memory);
    commit(fixture, "offsets", 0..2);
    commit(fixture, "offsets", 0..2);
    beat(fixture, "consumer", by_regex("m", 0, "t7"));
    beat(fixture, "consumer", by_regex("m", 1, "t7|a-longer-regex"));
    let join = Join {
        session_timeout_ms: SESSION_MS,
        protocol_type: "c".into(),
        protocols: vec![("p".into(), vec![0; 20_000].into())],
        ..Join::default()
    };
    fixture.try_request_to("classic", Request::Join(Box::new(join))).unwrap();
    assert!(memory.groups.bytes() > 20_000 && memory.offsets.bytes() > 0);
    fixture.tick(1 << 40);
    assert_eq!((memory.groups.bytes(), memory.offsets.bytes()), (0, 0));
}
