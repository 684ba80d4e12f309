//! Single cases of classic members beside members on the consumer protocol.

use penstock_core::ErrorCode::{self, *};
use penstock_core::metadata::FeatureLevel;

use super::classic_client::subscription;
use super::fixture::Fixture;
use super::*;
use crate::consumer::embedded::{ClassicAssignment, ClassicSubscription};
use crate::{ConsumerGroupHeartbeat, Join, MemberIdentity, Request, Response};

impl Fixture {
    /// Sends JoinGroup as the static member `old`, which is alone in a classic group.
    fn try_join(&mut self, member: &str, owned: &Partitions) -> Result<MemberIdentity, ErrorCode> {
        let identity =
            MemberIdentity { member: member.into(), instance: Some("old".into()), generation: -1 };
        let metadata = subscription(&["t7".into()].into(), &[], owned, &self.image);
        let join = Join {
            identity: identity.clone(),
            session_timeout_ms: SESSION_MS,
            rebalance_timeout_ms: REBALANCE_MS,
            protocol_type: "consumer".into(),
            protocols: vec![("custom".into(), metadata)],
            ..Join::default()
        };
        match self.try_request(Request::Join(Box::new(join))).map_err(|error| error.code)? {
            Response::Joined(it) => {
                Ok(MemberIdentity { member: it.member, generation: it.generation, ..identity })
            }
            other => panic!("a join got {other:?}"),
        }
    }

    fn sync(&mut self, identity: &MemberIdentity, own: &[u8]) -> Partitions {
        let assignments = vec![(identity.member.clone(), own.to_vec().into())];
        let (identity, protocol_type, protocol) = (identity.clone(), None, None);
        match self.request(Request::Sync { identity, protocol_type, protocol, assignments }) {
            Response::Synced { assignment, .. } => {
                ClassicAssignment::decode(&assignment, &self.image).unwrap().partitions
            }
            other => panic!("a sync got {other:?}"),
        }
    }

    fn kind_and_size(&mut self) -> (&'static str, usize) {
        match self.request(Request::Describe) {
            Response::Described(group) => (group.listing.kind, group.members.len()),
            other => panic!("a description was {other:?}"),
        }
    }

    fn classic_beat(&mut self, identity: &MemberIdentity) -> Option<ErrorCode> {
        self.try_request(Request::Heartbeat(identity.clone())).err().map(|error| error.code)
    }

    fn upgrade_refusal(&mut self, code: ErrorCode) -> String {
        let heartbeat = ConsumerGroupHeartbeat {
            topics: Some(["t7".into()].into()),
            rebalance_timeout_ms: Some(1),
            ..ConsumerGroupHeartbeat::default()
        };
        let error = self.try_request(Request::ConsumerHeartbeat(Box::new(heartbeat))).unwrap_err();
        assert_eq!((error.code, self.kind_and_size()), (code, ("classic", 1)));
        error.message
    }

    /// A coordinator that takes over when the log has only this many of its records.
    fn cut_to(&self, records: usize) -> Self {
        let (log, image) = (self.log[..records].to_vec(), self.image.clone());
        Self { coordinator: loaded(&log, config(), 0, &image), image, log, now_ms: 1 }
    }
}

/// A classic group whose one member owns both partitions.
fn classic_group() -> (Fixture, MemberIdentity, Partitions) {
    let mut fixture = Fixture::new();
    (fixture.image.level, fixture.image.index) = (FeatureLevel::V2, 9);
    let all = partitions_of(&fixture.image, |_| true);
    let old = fixture.try_join("", &Partitions::new()).unwrap();
    fixture.sync(&old, &ClassicAssignment::encode(&all, &[], &fixture.image));
    (fixture, old, all)
}

#[test]
fn a_partition_that_a_cooperative_member_has_yet_to_revoke_stays_with_it_in_an_upgrade() {
    let (mut fixture, old, all) = classic_group();
    let old = fixture.try_join(&old.member, &all).unwrap();
    assert!(fixture.sync(&old, &[]).is_empty());
    let (epoch, taken) = fixture.heartbeat_as("new", 0, None);
    assert!(taken.is_empty());
    fixture.try_join(&old.member, &Partitions::new()).unwrap();
    assert_eq!(fixture.heartbeat_as("new", epoch, None).1.len(), 1);
}

#[test]
fn an_upgrade_waits_until_the_coordinator_knows_every_partition_that_is_held() {
    for (topic, is_revoking) in [(7, false), (7, true), (8, false), (8, true)] {
        let (mut fixture, old, _) = classic_group();
        let stale = fixture.image.clone();
        set_topic(&mut fixture.image, topic, 4);
        let all = partitions_of(&fixture.image, |_| true);
        let none = Partitions::new();
        let (owned, assigned) = if is_revoking { (&all, &none) } else { (&none, &all) };
        let old = fixture.try_join(&old.member, owned).unwrap();
        fixture.sync(&old, &ClassicAssignment::encode(assigned, &[], &fixture.image));

        let current = std::mem::replace(&mut fixture.image, stale);
        assert!(fixture.upgrade_refusal(CoordinatorLoadInProgress).contains("does not know yet"));
        fixture.image = current;
        assert!(fixture.heartbeat_as("new", 0, None).1.is_empty());
    }
}

#[test]
fn a_log_that_ends_anywhere_in_an_upgrade_keeps_the_classic_members_partitions() {
    let (mut fixture, old, _) = classic_group();
    let before = fixture.log.len();
    fixture.heartbeat_as("new", 0, None);
    assert_eq!(fixture.kind_and_size(), ("consumer", 2));
    for records in before..=fixture.log.len() {
        let mut next = fixture.cut_to(records);
        let expected = if records == fixture.log.len() { ("consumer", 2) } else { ("classic", 1) };
        assert_eq!(next.kind_and_size(), expected);
        assert!(next.heartbeat_as("other", 0, None).1.is_empty());
        assert_eq!(next.classic_beat(&old), Some(RebalanceInProgress));
        assert_eq!(next.cut_to(next.log.len()).kind_and_size().1, expected.1 + 1);
    }
}

#[test]
fn a_log_that_ends_anywhere_in_a_downgrade_still_leads_to_a_classic_rebalance() {
    let (mut fixture, old, _) = classic_group();
    fixture.heartbeat_as("new", 0, None);
    let before = fixture.log.len();
    fixture.heartbeat_as("new", -1, None);
    for records in before + 1..=fixture.log.len() {
        let mut next = fixture.cut_to(records);
        next.classic_beat(&old);
        assert_eq!(next.kind_and_size(), ("classic", 1));
        assert_eq!(next.classic_beat(&old), Some(RebalanceInProgress));
        let is_member = |record: &&Record| record.key.ends_with(old.member.as_bytes());
        assert_eq!(next.log.iter().rfind(is_member).unwrap().value, None);
    }
}

#[test]
fn a_classic_member_that_does_not_rejoin_or_does_not_sync_is_removed() {
    for rejoins in [false, true] {
        let (mut fixture, mut old, _) = classic_group();
        fixture.heartbeat_as("new", 0, None);
        assert_eq!(fixture.classic_beat(&old), Some(RebalanceInProgress));
        if rejoins {
            old = fixture.try_join(&old.member, &Partitions::new()).unwrap();
        }
        fixture.tick(REBALANCE_MS);
        assert_eq!(fixture.classic_beat(&old), (!rejoins).then_some(RebalanceInProgress));
        fixture.tick(REBALANCE_MS + 1);
        assert_eq!(fixture.classic_beat(&old), Some(UnknownMemberId));
    }
}

#[test]
fn a_classic_member_that_replaces_one_with_an_assignor_ends_that_choice() {
    let (mut fixture, ..) = classic_group();
    fixture.heartbeat_as("new", 0, None);
    fixture.request(Request::ConsumerHeartbeat(Box::new(ConsumerGroupHeartbeat {
        identity: MemberIdentity { instance: Some("old".into()), ..MemberIdentity::default() },
        topics: Some(["t7".into()].into()),
        rebalance_timeout_ms: Some(1),
        assignor: Some("range".into()),
        ..ConsumerGroupHeartbeat::default()
    })));
    fixture.try_join("", &Partitions::new()).unwrap();
    let Response::Described(group) = fixture.request(Request::Describe) else {
        panic!("it exists")
    };
    assert_eq!((&*group.protocol, group.members.len()), ("uniform", 2));
}

#[test]
fn a_refused_upgrade_names_its_cause() {
    let (mut fixture, old, _) = classic_group();
    fixture.coordinator.config.max_consumers = 1;
    assert!(fixture.upgrade_refusal(GroupIdNotFound).contains("group.consumer.max.size"));
    fixture.coordinator.config.max_consumers = 2;
    let old = fixture.try_join(&old.member, &Partitions::new()).unwrap();
    fixture.sync(&old, &[0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 7]);
    assert!(fixture.upgrade_refusal(GroupIdNotFound).contains("their assignor"));
    fixture.coordinator.config.allows_upgrade = false;
    assert!(fixture.upgrade_refusal(GroupIdNotFound).contains("group.consumer.migration.policy"));
    (fixture.image.level, fixture.image.index) = (FeatureLevel::V1, 10);
    assert!(fixture.upgrade_refusal(GroupIdNotFound).contains("feature level 1"));
}

#[test]
fn a_classic_member_cannot_join_at_level_1_or_without_migration() {
    for (level, migrates) in [(FeatureLevel::V1, true), (FeatureLevel::V2, false)] {
        let mut fixture = Fixture::new();
        (fixture.image.level, fixture.image.index) = (level, 9);
        let config = &mut fixture.coordinator.config;
        (config.allows_upgrade, config.allows_downgrade) = (migrates, migrates);
        fixture.heartbeat(0);
        assert_eq!(fixture.try_join("", &Partitions::new()).err(), Some(InconsistentGroupProtocol));
    }
}

#[test]
fn a_truncated_subscription_or_assignment_is_malformed() {
    let (fixture, _, all) = classic_group();
    let image = &fixture.image;
    let metadata = subscription(&["t7".into()].into(), b"data", &all, image);
    let assignment = ClassicAssignment::encode(&all, &metadata, image);
    assert!(
        (0..metadata.len())
            .all(|end| ClassicSubscription::decode(&metadata[..end], image).is_none())
    );
    assert!(
        (1..assignment.len())
            .all(|end| ClassicAssignment::decode(&assignment[..end], image).is_none())
    );
}

/// Later releases must read these bytes, so a change here needs a new version.
#[test]
fn members_keep_their_format_of_level_2() {
    let (mut fixture, old, _) = classic_group();
    fixture.heartbeat_as("new", 0, None);
    fixture.try_join(&old.member, &Partitions::new()).unwrap();
    fixture.heartbeat_as("new", -1, None);
    let values = fixture.log.iter().filter_map(|record| record.value.as_deref());
    let lines: String = values.map(|value| super::records::hex(value) + "\n").collect();
    assert_eq!(lines, include_str!("records-v2.txt"));
}
