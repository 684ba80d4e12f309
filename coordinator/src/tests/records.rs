use penstock_core::metadata::FeatureLevel;

use super::bench::Bench;
use super::*;
use crate::{Identity, Join, Request, Response, Unreadable};

const WEEK_MS: Millis = 7 * 24 * 3_600_000;

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn a_commit_is_stored_as_kafka_stores_it() {
    // Level 1 has the bytes that release 0.1.0 writes and reads.
    for (level, version, metadata) in
        [(FeatureLevel::V1, "0004", "026d"), (FeatureLevel::V2, "0003", "00016d")]
    {
        let mut bench = Bench::new();
        bench.image.level = level;
        bench.commit(None);
        let [Record { key, value: Some(value) }] = &bench.log[..] else { panic!("one record") };
        assert_eq!(hex(key), ["0001", "000167", "00027437", "00000001"].concat());
        let fields =
            [version, "0000000000000102", "00000003", metadata, "0000000000000001", "010010"];
        assert_eq!(hex(value), fields.concat() + &"07".repeat(16));
        bench.commit(Some(2 * WEEK_MS as i64));
        assert!(bench.is_kept_until(2 * WEEK_MS) && !bench.is_kept_until(2 * WEEK_MS + 1));
    }
}

/// Later releases must read these bytes, so a change here needs a new version.
#[test]
fn groups_and_members_are_stored_in_their_first_format() {
    let mut bench = Bench::new();
    bench.beat(0);
    bench.beat(-1);
    bench.ask(Request::Delete);
    let who = Identity { instance: Some("i".into()), ..Identity::default() };
    let protocols = vec![("p".into(), "data".into())];
    let join = Join {
        who,
        session_timeout_ms: SESSION_MS,
        protocol_type: "c".into(),
        protocols,
        ..Join::default()
    };
    let Response::Joined(joined) = bench.ask(Request::Join(Box::new(join))) else {
        panic!("it joins")
    };
    let who = Identity { member: joined.member.clone(), instance: None, generation: 1 };
    bench.ask(Request::Sync {
        who,
        protocol_type: None,
        protocol: None,
        assignments: vec![(joined.member, "all".into())],
    });
    let line = |record: &Record| {
        format!("{} {}\n", hex(&record.key), record.value.as_deref().map_or("-".into(), hex))
    };
    assert_eq!(bench.log.iter().map(line).collect::<String>(), include_str!("records-v1.txt"));
}

#[test]
fn a_record_cut_short_or_from_a_later_release_is_refused() {
    let mut bench = Bench::new();
    bench.commit(None);
    bench.image.level = FeatureLevel::V2;
    bench.commit(None);
    bench.beat(0);
    for Record { key, value } in &bench.log {
        let (value, mut next) = (value.clone().unwrap(), Coordinator::new(config(), 0));
        for size in 0..value.len() {
            assert_eq!(next.replay(key, Some(&value[..size])), Err(Unreadable));
        }
        assert_eq!(next.replay(key, Some(&[&[0, 99], &value[2..]].concat())), Err(Unreadable));
        assert_eq!(next.replay(&key[..key.len() - 1], Some(&value)), Err(Unreadable));
    }
}

#[test]
fn offsets_age_from_the_commit_or_from_when_the_group_emptied() {
    let mut bench = Bench::new();
    bench.commit(None);
    assert!(bench.is_kept_until(WEEK_MS) && !bench.is_kept_until(WEEK_MS + 1));
    bench.now_ms = 1000;
    bench.beat(0);
    bench.beat(-1);
    assert!(bench.is_kept_until(WEEK_MS + 999) && !bench.is_kept_until(WEEK_MS + 1000));
    bench.commit(Some(2 * WEEK_MS as i64));
    assert!(bench.is_kept_until(2 * WEEK_MS + 999) && !bench.is_kept_until(2 * WEEK_MS + 1000));
}

#[test]
fn a_refused_join_on_the_other_protocol_does_not_age_the_offsets() {
    let mut bench = Bench::new();
    bench.commit(None);
    bench.now_ms = 2 * WEEK_MS;
    bench.beat(0);
    bench.beat(-1);
    assert!(bench.try_ask(Request::Join(Box::default())).is_err());
    bench.tick(3 * WEEK_MS - 1);
    assert!(!bench.coordinator.groups.is_empty() && bench.is_kept_until(3 * WEEK_MS - 1));
    bench.tick(4 * WEEK_MS);
    assert!(bench.coordinator.groups.is_empty() && !bench.is_kept_until(0));
}
