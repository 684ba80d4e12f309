//! Share groups: a share partition against a plain list of its records, and what a coordinator stores.

use std::ops::Range;

use penstock_config::ShareSettings;
use penstock_core::metadata::FeatureLevel;
use penstock_core::{ErrorCode, LeaderEpoch, Offset, PartitionId};

use super::fixture::Fixture;
use super::records::listed;
use super::*;
use crate::share::{self, *};
use crate::{Request, Response};

const RECORDS: i64 = 400;
const BATCH: i64 = 8;

#[derive(Clone, Copy, Default)]
struct Expected {
    deliveries: i16,
    /// The member that holds the record, and until when.
    lock: Option<(usize, Millis)>,
    is_done: bool,
}

struct Model {
    partition: SharePartition,
    records: Vec<Expected>,
    members: Vec<Arc<ShareMember>>,
    settings: ShareSettings,
    now_ms: Millis,
}

fn indexes(offsets: &Range<Offset>) -> Range<usize> {
    offsets.start.0 as usize..offsets.end.0 as usize
}

impl Model {
    fn new() -> Self {
        let settings = config().of_group(&Image::default(), "g").share;
        let settings = ShareSettings { max_record_locks: 100, ..settings };
        let member = |at| {
            Arc::new(ShareMember {
                connection: at,
                session: 0,
                id: at.to_string().into(),
                group: "g".into(),
            })
        };
        Self {
            partition: SharePartition::new(
                ShareState::starting_at(Offset(0)),
                Offset(0),
                &settings,
            ),
            records: vec![Expected::default(); RECORDS as usize],
            members: (0..3).map(member).collect(),
            settings,
            now_ms: 0,
        }
    }

    fn acquire(&mut self, member: usize, limit: RecordLimit) -> AcquiredRecords {
        let Self { partition, settings, now_ms, .. } = self;
        let Some(wanted) = partition.wanted(limit.max_records, Offset(RECORDS), settings) else {
            return Vec::new();
        };
        let [first, last] = [wanted.start.0, wanted.end.0 - 1].map(|at| Offset(at - at % BATCH));
        let batches = (first..last + BATCH, Vec::new());
        let acquired = partition.acquire(batches, limit, &self.members[member], *now_ms, settings);
        assert!(
            !acquired.is_empty()
                && (!limit.is_strict || record_count(&acquired) <= limit.max_records)
        );
        for (offsets, count) in &acquired {
            for it in &mut self.records[indexes(offsets)] {
                assert!(!it.is_done && it.lock.is_none() && it.deliveries + 1 == *count);
                it.deliveries = *count;
                it.lock = Some((member, *now_ms + settings.record_lock_duration_ms));
            }
        }
        acquired
    }

    fn unlock(&mut self, range: Range<usize>, ends: impl Fn((usize, Millis)) -> bool) {
        for it in self.records[range].iter_mut().filter(|it| it.lock.is_some_and(&ends)) {
            (it.lock, it.is_done) = (None, it.deliveries == self.settings.delivery_count_limit);
        }
    }

    fn acknowledge(&mut self, member: usize, offsets: Range<Offset>, kind: AcknowledgeType) {
        let range =
            indexes(&(offsets.start.max(self.partition.start()).min(offsets.end)..offsets.end));
        let holds =
            self.records[range.clone()].iter().all(|it| it.lock.is_some_and(|it| it.0 == member));
        let (all, counts) = (vec![(offsets, kind)], &mut ShareCounts::default());
        let outcome = self.partition.acknowledge(
            &all,
            &self.members[member],
            self.now_ms,
            &self.settings,
            counts,
        );
        assert_eq!(outcome.is_ok(), holds);
        let renewed = Some((member, self.now_ms + self.settings.record_lock_duration_ms));
        match kind {
            _ if !holds => {}
            AcknowledgeType::Release => self.unlock(range, |_| true),
            AcknowledgeType::Renew => {
                self.records[range].iter_mut().for_each(|it| it.lock = renewed)
            }
            _ => self.records[range].fill(Expected { is_done: true, ..Expected::default() }),
        }
    }

    fn wait(&mut self, ms: Millis) {
        let now_ms = self.now_ms + ms;
        self.now_ms = now_ms;
        self.partition.expire(now_ms, &self.settings, &mut ShareCounts::default());
        self.unlock(0..RECORDS as usize, |(_, until_ms)| until_ms <= now_ms);
    }

    fn fail_over(&mut self) {
        let state = self.partition.state(LeaderEpoch(0));
        self.partition = SharePartition::new(state, Offset(RECORDS), &self.settings);
        let most = self.settings.delivery_count_limit - 1;
        self.records
            .iter_mut()
            .for_each(|it| (it.lock, it.deliveries) = (None, it.deliveries.min(most)));
    }

    fn check(&self) {
        let Progress { start, completed, .. } = self.partition.state(LeaderEpoch(0)).progress();
        let (below, above) = self.records.split_at(start.0 as usize);
        assert!(below.iter().all(|it| it.is_done) && above.first().is_none_or(|it| !it.is_done));
        assert_eq!(above.iter().filter(|it| it.is_done).count() as i64, completed);
        let locks = self.records.iter().filter_map(|it| it.lock);
        assert!(locks.clone().count() < self.settings.max_record_locks + BATCH as usize);
        assert_eq!(self.partition.next_expiry_ms(), locks.map(|it| it.1).min());
    }
}

#[test]
fn a_share_partition_agrees_with_a_list_of_its_records() {
    for seed in 0..100 {
        let (mut model, mut rng) = (Model::new(), fastrand::Rng::with_seed(seed));
        let mut held = Vec::new();
        while model.partition.start() < Offset(RECORDS) {
            let member = rng.usize(..3);
            match rng.u8(..20) {
                0 => model.fail_over(),
                1 => {
                    let counts = &mut ShareCounts::default();
                    model.partition.release(&model.members[member], &model.settings, counts);
                    model.unlock(0..RECORDS as usize, |(holder, _)| holder == member);
                }
                2..5 => model.wait(rng.u64(..20_000)),
                5..11 => {
                    let limit = RecordLimit { max_records: rng.i64(1..40), is_strict: rng.bool() };
                    held.extend(model.acquire(member, limit).into_iter().map(|it| (member, it.0)));
                }
                _ if held.is_empty() => {}
                _ => {
                    let (holder, offsets) = held.swap_remove(rng.usize(..held.len()));
                    let cut = Offset(rng.i64(offsets.start.0..offsets.end.0) + 1);
                    held.extend((cut < offsets.end).then_some((holder, cut..offsets.end)));
                    let sender = if rng.u8(..10) == 0 { member } else { holder };
                    model.acknowledge(
                        sender,
                        offsets.start..cut,
                        AcknowledgeType::ALL[rng.usize(..5)],
                    );
                }
            }
            model.check();
        }
    }
}

const PARTITION: PartitionId = PartitionId { topic: TopicId(Uuid([7; 16])), index: 1 };

impl Fixture {
    fn with_share_member() -> Self {
        let mut fixture = Self::new();
        fixture.image.level = FeatureLevel::V2;
        let topics = Some(["t7".into()].into());
        let heartbeat = Heartbeat { member: "m".into(), topics, ..Heartbeat::default() };
        fixture.request(Request::Share(share::Request::Heartbeat(Box::new(heartbeat))));
        fixture
    }

    fn ask_state(&mut self, request: StateRequest) -> Result<Response, ErrorCode> {
        self.try_request(Request::Share(share::Request::State(PARTITION, request)))
            .map_err(|it| it.code)
    }

    fn read_state(&mut self, leader_epoch: i32) -> (StateEpoch, Option<ShareState>) {
        match self.ask_state(StateRequest::Read(LeaderEpoch(leader_epoch))) {
            Ok(Response::Share(share::Response::State(epoch, state))) => (epoch, state),
            other => panic!("a read got {other:?}"),
        }
    }

    fn write_state(&mut self, state_epoch: StateEpoch, version: u64) -> Option<ErrorCode> {
        self.ask_state(StateRequest::Write { state_epoch, version, state: state(version) }).err()
    }
}

fn state(version: u64) -> ShareState {
    let in_flight = vec![(Offset(3)..Offset(5), 2)];
    ShareState { leader_epoch: LeaderEpoch(1), end: Offset(10 + version as i64), in_flight }
}

#[test]
fn only_the_latest_reader_writes_and_only_in_order_even_after_a_failover() {
    let mut fixture = Fixture::with_share_member();
    let (old, first) = fixture.read_state(1);
    assert_eq!((first, fixture.write_state(old, 2)), (None, None));
    assert_eq!(fixture.write_state(old, 1), Some(ErrorCode::FencedStateEpoch));
    let (new, second) = fixture.read_state(2);
    assert_eq!(second, Some(state(2)));
    fixture.coordinator = loaded(&fixture.log, config(), 5, &fixture.image);
    assert_eq!(fixture.write_state(old, 3), Some(ErrorCode::FencedStateEpoch));
    assert_eq!(
        fixture.ask_state(StateRequest::Read(LeaderEpoch(1))),
        Err(ErrorCode::FencedLeaderEpoch)
    );
    assert_eq!((fixture.write_state(new, 1), fixture.read_state(2).1), (None, Some(state(1))));
}

#[test]
fn a_share_groups_offsets_last_as_long_as_their_topic() {
    let mut fixture = Fixture::with_share_member();
    fixture.read_state(1);
    fixture.tick(Millis::from(u32::MAX));
    assert!(fixture.is_kept_until(2 * fixture.now_ms));
    fixture.image.topics.clear();
    fixture.image.index += 1;
    fixture.tick(2 * fixture.now_ms);
    assert!(fixture.coordinator.groups.is_empty());
    assert!(!fixture.is_kept_until(0));
}

/// Later releases must read these bytes, so a change here needs a new version.
#[test]
fn share_groups_are_stored_in_their_first_format() {
    let mut fixture = Fixture::with_share_member();
    let (epoch, _) = fixture.read_state(1);
    fixture.write_state(epoch, 1);
    assert_eq!(listed(&fixture.log), include_str!("share-records-v1.txt"));
}
