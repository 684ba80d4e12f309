//! Single cases of the consumer protocol.

use penstock_core::metadata::FeatureLevel;
use penstock_core::{ErrorCode, LeaderEpoch, Offset};

use super::fixture::Fixture;
use super::*;
use crate::topics_version::TopicsVersion;
use crate::{MemberIdentity, OffsetAndMetadata, Request, Response};

fn epoch_and_size(fixture: &mut Fixture) -> (i32, usize) {
    match fixture.request(Request::Describe) {
        Response::Described(group) => (group.epoch, group.members.len()),
        other => panic!("a description was {other:?}"),
    }
}

#[test]
fn a_partition_that_its_member_never_heard_of_moves_on_without_being_revoked() {
    let mut fixture = Fixture::new();
    let (epoch, _) = fixture.heartbeat_as("first", 0, None);
    let (second_epoch, _) = fixture.heartbeat_as("second", 0, None);
    let (epoch, kept) = fixture.heartbeat_as("first", epoch, None);
    let (epoch, _) = fixture.heartbeat_as("first", epoch, Some(&kept));
    fixture.heartbeat_as("second", second_epoch, None);
    fixture.heartbeat_as("second", -1, None);
    let (_, lost_answer) = fixture.heartbeat_as("first", epoch, None);
    assert_eq!((kept.len(), lost_answer.len()), (1, 2));

    let (third_epoch, _) = fixture.heartbeat_as("third", 0, None);
    assert_eq!(fixture.heartbeat_as("first", epoch, Some(&kept)), (third_epoch, kept.clone()));
    assert_eq!(fixture.heartbeat_as("third", third_epoch, None).1, &lost_answer - &kept);
}

/// The error of a commit by the member `first`, to one partition of `t7`.
fn commit_error(
    fixture: &mut Fixture,
    generation: i32,
    index: i32,
    topic: u8,
) -> Option<ErrorCode> {
    let position =
        OffsetAndMetadata { offset: Offset(1), leader_epoch: LeaderEpoch(0), metadata: "".into() };
    let reply = fixture.try_request(Request::Commit {
        identity: MemberIdentity { member: "first".into(), instance: None, generation },
        offsets: vec![(("t7".into(), index), position)],
        retention_ms: None,
        topic_ids: Some(Arc::new([topic_id(topic)].into())),
    });
    match reply {
        Ok(Response::Each(errors)) => errors[0],
        other => Some(other.unwrap_err().code),
    }
}

#[test]
fn an_older_epoch_commits_only_to_partitions_held_since_then_even_after_a_failover() {
    let (mut fixture, stale) = (Fixture::new(), Some(ErrorCode::StaleMemberEpoch));
    (fixture.image.level, fixture.image.index) = (FeatureLevel::V2, 9);
    let (first_epoch, all) = fixture.heartbeat_as("first", 0, None);
    fixture.heartbeat_as("second", 0, None);
    let (_, kept) = fixture.heartbeat_as("first", first_epoch, None);
    let (epoch, _) = fixture.heartbeat_as("first", first_epoch, Some(&kept));
    let [kept, moved] = [&kept, &(&all - &kept)].map(|it| it.first().unwrap().index);
    assert_eq!(commit_error(&mut fixture, first_epoch, moved, 7), stale);
    fixture.heartbeat_as("second", -1, None);
    let (last_epoch, _) = fixture.heartbeat_as("first", epoch, None);
    for _ in 0..2 {
        let cases = [
            (first_epoch, kept),
            (epoch, moved),
            (last_epoch, moved),
            (last_epoch + 1, kept),
            (0, kept),
        ];
        let errors = cases.map(|(epoch, index)| commit_error(&mut fixture, epoch, index, 7));
        assert_eq!(errors, [None, stale, None, stale, stale]);
        fixture.coordinator = loaded(&fixture.log, config(), 0, &fixture.image);
    }
}

#[test]
fn a_commit_by_topic_id_does_not_reach_a_new_topic_of_the_same_name() {
    let mut fixture = Fixture::new();
    let (epoch, _) = fixture.heartbeat_as("first", 0, None);
    assert_eq!(commit_error(&mut fixture, epoch, 0, 6), Some(ErrorCode::UnknownTopicId));
}

#[test]
fn a_transactions_commit_by_topic_id_does_not_reach_a_new_topic_of_the_same_name() {
    for (topic, error) in [(6, Some(ErrorCode::UnknownTopicId)), (7, None)] {
        let position = OffsetAndMetadata {
            offset: Offset(1),
            leader_epoch: LeaderEpoch(0),
            metadata: "".into(),
        };
        let response = Fixture::new().request(Request::TxnOffsetCommit {
            identity: MemberIdentity { generation: -1, ..MemberIdentity::default() },
            offsets: vec![(("t7".into(), 0), position)],
            id_and_epoch: Default::default(),
            serial: Some(1),
            topic_ids: Some(Arc::new([topic_id(topic)].into())),
        });
        assert!(matches!(response, Response::Each(errors) if errors == [error]));
    }
}

#[test]
fn members_that_expire_or_are_removed_together_cause_one_rebalance() {
    let mut fixture = Fixture::new();
    for number in 0..10 {
        fixture.heartbeat_as(&number.to_string(), 0, None);
    }
    let named =
        |id: &str| (MemberIdentity { member: id.into(), ..MemberIdentity::default() }, None);
    let codes = fixture.request(Request::Leave(["0", "1", "1"].map(named).into()));
    assert_eq!(codes, Response::Each(vec![None, None, Some(ErrorCode::UnknownMemberId)]));
    assert_eq!(epoch_and_size(&mut fixture), (11, 8));
    fixture.tick(fixture.now_ms + SESSION_MS);
    assert_eq!(epoch_and_size(&mut fixture), (12, 0));
}

#[test]
fn subscriptions_are_resolved_again_only_when_a_topic_comes_grows_or_goes() {
    let (mut topics_version, mut image) = (TopicsVersion::default(), Image::default());
    let mut versions = Vec::new();
    for partitions in [2, 2, 3] {
        set_topic(&mut image, 1, partitions);
        versions.push(topics_version.update(&image));
    }
    versions.push(topics_version.update(&Image { index: 9, ..Image::default() }));
    assert_eq!(versions, [1, 1, 2, 3]);
}

#[test]
fn members_that_join_a_large_group_together_share_one_rebalance_even_across_a_failover() {
    for fails_over in [false, true] {
        let mut fixture = Fixture::new();
        fixture.coordinator.inline_work = usize::MAX;
        set_topic(&mut fixture.image, 7, 300);
        let ids = Vec::from_iter((0..300).map(|number| number.to_string()));
        let mut members = Vec::from_iter(ids.iter().map(|id| fixture.heartbeat_as(id, 0, None)));
        assert_eq!(epoch_and_size(&mut fixture), (99, 300));
        if fails_over {
            fixture.coordinator = loaded(&fixture.log, config(), 0, &fixture.image);
            fixture.coordinator.inline_work = usize::MAX;
        } else {
            fixture.tick(fixture.coordinator.next_deadline());
            assert_eq!(epoch_and_size(&mut fixture), (100, 300));
        }
        for _ in 0..3 {
            for (id, member) in ids.iter().zip(&mut members) {
                *member = fixture.heartbeat_as(id, member.0, Some(&member.1));
            }
        }
        let owned: Partitions = members.iter().flat_map(|member| member.1.clone()).collect();
        assert_eq!(owned.len(), 300);
        assert!(members.iter().all(|(epoch, owned)| (*epoch, owned.len()) == (100, 1)));
    }
}
