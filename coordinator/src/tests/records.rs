use penstock_core::metadata::FeatureLevel;

use super::fixture::Fixture;
use super::*;
use crate::{Join, MemberIdentity, Request, Response, Unreadable};

const WEEK_MS: Millis = 7 * 24 * 3_600_000;

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Each record's key and value, on a line of its own.
pub(super) fn listed(log: &[Record]) -> String {
    let line = |record: &Record| {
        format!("{} {}\n", hex(&record.key), record.value.as_deref().map_or("-".into(), hex))
    };
    log.iter().map(line).collect()
}

#[test]
fn a_commit_is_stored_as_kafka_stores_it() {
    // Level 1 has the bytes that release 0.1.0 writes and reads.
    for (level, version, metadata) in
        [(FeatureLevel::V1, "0004", "026d"), (FeatureLevel::V2, "0003", "00016d")]
    {
        let mut fixture = Fixture::new();
        fixture.image.level = level;
        fixture.commit(None);
        let [Record { key, value: Some(value) }] = &fixture.log[..] else { panic!("one record") };
        assert_eq!(hex(key), ["0001", "000167", "00027437", "00000001"].concat());
        let fields =
            [version, "0000000000000102", "00000003", metadata, "0000000000000001", "010010"];
        assert_eq!(hex(value), fields.concat() + &"07".repeat(16));
        fixture.commit(Some(2 * WEEK_MS as i64));
        assert!(fixture.is_kept_until(2 * WEEK_MS) && !fixture.is_kept_until(2 * WEEK_MS + 1));
    }
}

/// Later releases must read these bytes, so a change here needs a new version.
#[test]
fn groups_and_members_are_stored_in_their_first_format() {
    let mut fixture = Fixture::new();
    fixture.heartbeat(0);
    fixture.heartbeat(-1);
    fixture.request(Request::Delete);
    let identity = MemberIdentity { instance: Some("i".into()), ..MemberIdentity::default() };
    let protocols = vec![("p".into(), "data".into())];
    let join = Join {
        identity,
        session_timeout_ms: SESSION_MS,
        protocol_type: "c".into(),
        protocols,
        ..Join::default()
    };
    let Response::Joined(joined) = fixture.request(Request::Join(Box::new(join))) else {
        panic!("it joins")
    };
    let identity = MemberIdentity { member: joined.member.clone(), instance: None, generation: 1 };
    fixture.request(Request::Sync {
        identity,
        protocol_type: None,
        protocol: None,
        assignments: vec![(joined.member, "all".into())],
    });
    assert_eq!(listed(&fixture.log), include_str!("records-v1.txt"));
}

#[test]
fn a_truncated_record_or_one_from_a_later_release_is_refused() {
    let mut fixture = Fixture::new();
    fixture.commit(None);
    fixture.image.level = FeatureLevel::V2;
    fixture.commit(None);
    fixture.heartbeat(0);
    for Record { key, value } in &fixture.log {
        let (value, mut next) =
            (value.clone().unwrap(), Coordinator::new(config(), &Memory::default(), 0));
        for size in 0..value.len() {
            assert_eq!(next.replay(key, Some(&value[..size])), Err(Unreadable));
        }
        assert_eq!(next.replay(key, Some(&[&[0, 99], &value[2..]].concat())), Err(Unreadable));
        assert_eq!(next.replay(&key[..key.len() - 1], Some(&value)), Err(Unreadable));
    }
}

#[test]
fn offsets_age_from_the_commit_or_from_when_the_group_emptied() {
    let mut fixture = Fixture::new();
    fixture.commit(None);
    assert!(fixture.is_kept_until(WEEK_MS) && !fixture.is_kept_until(WEEK_MS + 1));
    fixture.now_ms = 1000;
    fixture.heartbeat(0);
    fixture.heartbeat(-1);
    assert!(fixture.is_kept_until(WEEK_MS + 999) && !fixture.is_kept_until(WEEK_MS + 1000));
    fixture.commit(Some(2 * WEEK_MS as i64));
    assert!(fixture.is_kept_until(2 * WEEK_MS + 999) && !fixture.is_kept_until(2 * WEEK_MS + 1000));
}

#[test]
fn a_refused_join_on_the_other_protocol_does_not_age_the_offsets() {
    let mut fixture = Fixture::new();
    fixture.commit(None);
    fixture.now_ms = 2 * WEEK_MS;
    fixture.heartbeat(0);
    fixture.heartbeat(-1);
    assert!(fixture.try_request(Request::Join(Box::default())).is_err());
    fixture.tick(3 * WEEK_MS - 1);
    assert!(!fixture.coordinator.groups.is_empty() && fixture.is_kept_until(3 * WEEK_MS - 1));
    fixture.tick(4 * WEEK_MS);
    assert!(fixture.coordinator.groups.is_empty() && !fixture.is_kept_until(0));
}
