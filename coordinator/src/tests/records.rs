use penstock_core::{LeaderEpoch, Offset};

use super::*;
use crate::{Beat, Identity, Join, Position, Request, Response, Unreadable};

const WEEK_MS: Millis = 7 * 24 * 3_600_000;

struct Bench {
    image: Image,
    coordinator: Coordinator,
    log: Vec<Record>,
    now_ms: Millis,
}

impl Bench {
    fn new() -> Self {
        let mut image = Image::default();
        set_topic(&mut image, 7, 2);
        let config = GroupConfig { initial_rebalance_delay_ms: 0, ..config() };
        Self { coordinator: loaded(&[], config, 0, &image), image, log: Vec::new(), now_ms: 1 }
    }

    fn ask(&mut self, request: Request) -> Response {
        self.coordinator.handle(0, "g", request, at(self.now_ms), &self.image);
        let mut effects = self.coordinator.take_effects();
        self.log.append(&mut effects.records);
        effects.replies.pop().unwrap().1.unwrap()
    }

    fn commit(&mut self, retention_ms: Option<i64>) {
        let position =
            Position { offset: Offset(258), leader_epoch: LeaderEpoch(3), metadata: "m".into() };
        let who = Identity { generation: -1, ..Identity::default() };
        self.ask(Request::Commit {
            who,
            positions: vec![(("t7".into(), 1), position)],
            retention_ms,
        });
    }

    fn beat(&mut self, generation: i32) {
        let who = Identity { member: "m".into(), instance: None, generation };
        let beat = Beat {
            who,
            topics: Some(["t7".into()].into()),
            rebalance_timeout_ms: Some(1),
            ..Beat::default()
        };
        self.ask(Request::ConsumerHeartbeat(Box::new(beat)));
    }

    /// Whether a coordinator that takes over now still has the group after its first expiry check.
    fn is_kept_until(&self, now_ms: Millis) -> bool {
        let mut next = loaded(&self.log, config(), 0, &self.image);
        next.tick(at(now_ms), &self.image);
        !next.groups.is_empty()
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn a_commit_is_stored_as_kafka_stores_it() {
    let mut bench = Bench::new();
    bench.commit(None);
    let [Record { key, value: Some(value) }] = &bench.log[..] else { panic!("one record") };
    assert_eq!(hex(key), ["0001", "000167", "00027437", "00000001"].concat());
    let fields = ["0004", "0000000000000102", "00000003", "026d", "0000000000000001", "010010"];
    assert_eq!(hex(value), fields.concat() + &"07".repeat(16));
}

/// Later releases must read these bytes, so a change here needs a new version.
#[test]
fn groups_and_members_are_stored_in_their_first_format() {
    let mut bench = Bench::new();
    bench.beat(0);
    bench.beat(-1);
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
