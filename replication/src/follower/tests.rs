use std::sync::Arc;

use penstock_config::TopicConfig;
use penstock_core::batch::BatchBuilder;
use penstock_core::{Codec, TopicId, Uuid};
use penstock_storage::disk::MemoryDisk;
use penstock_storage::log::OpenContext;

use super::*;

const LEVEL: FeatureLevel = FeatureLevel::V2;

struct Rig {
    follower: Follower,
    log: Log,
}

/// One record for each pair of an offset and a leader epoch.
fn batches(all: &[(i64, i32)]) -> Bytes {
    let batch = |&(offset, epoch): &(i64, i32)| {
        let mut batch = BatchBuilder::default().record(1, None, Some(b"v")).build(Codec::None);
        batch.header.assign(Offset(offset), LeaderEpoch(epoch));
        batch.to_vec()
    };
    all.iter().flat_map(batch).collect()
}

impl Rig {
    /// A follower in leader epoch 5, whose log has offsets 0 and 1 of epoch 1, and 2 of epoch 3.
    fn new() -> Self {
        let leader_epoch = LeaderEpoch(5);
        let context = OpenContext { level: LEVEL, leader_epoch, is_in_sync: true, wall_ms: 0 };
        let (disk, topic) = (Arc::new(MemoryDisk::default()), TopicId(Uuid([1; 16])));
        let log = Log::open(disk, "t-0".as_ref(), topic, &TopicConfig::default(), context).unwrap();
        let mut rig = Self { follower: Follower::new(NodeId(2), leader_epoch), log };
        rig.fetch(|it| it.records = batches(&[(0, 1), (1, 1), (2, 3)])).unwrap();
        rig.write();
        rig
    }

    fn fetch(&mut self, edit: impl FnOnce(&mut FetchedPartition)) -> Result<(), FetchFault> {
        let mut fetched = FetchedPartition {
            position: self.follower.position(&self.log).unwrap(),
            error: None,
            high_watermark: Offset(0),
            log_start: Offset(0),
            diverging: None,
            records: Bytes::new(),
        };
        edit(&mut fetched);
        self.follower.fetched(fetched, &mut self.log, LEVEL)
    }

    fn write(&mut self) {
        let config = TopicConfig::default();
        while let Some(batch) = self.follower.queue.pop_front() {
            if let Some(work) = self.log.prepare(Some(&batch.header), &config, false, 0) {
                self.log.prepared(work.run().unwrap());
            }
            self.log.stage(batch, &config, 0);
            let write = self.log.begin_write(&config, false).unwrap();
            let outcome = write.run();
            self.log.end_write(write, outcome).unwrap();
        }
    }

    fn queued(&self) -> Vec<i64> {
        self.follower.queue.iter().map(|batch| batch.header.base_offset().0).collect()
    }

    fn state(&self, now_ms: Millis) -> FetchState {
        self.follower.fetch_state(Some(&self.log), false, now_ms)
    }
}

#[test]
fn the_high_watermark_and_the_log_start_follow_the_leaders_only_as_far_as_the_log_reaches() {
    let (mut rig, mut high_watermark) = (Rig::new(), Offset(0));
    rig.fetch(|it| {
        (it.records, it.high_watermark, it.log_start) = (batches(&[(3, 5)]), Offset(9), Offset(1))
    })
    .unwrap();
    assert_eq!(rig.state(0), FetchState::Writing);
    rig.follower.catch_up(&mut rig.log, &mut high_watermark);
    assert_eq!((high_watermark, rig.log.start()), (Offset(3), Offset(1)));
    rig.write();
    rig.follower.catch_up(&mut rig.log, &mut high_watermark);
    assert_eq!((high_watermark, rig.follower.lag(&rig.log)), (Offset(4), 5));
    assert!(matches!(rig.state(0), FetchState::At(it) if it.last_epoch == LeaderEpoch(5)));
}

#[test]
fn a_diverging_epoch_truncates_to_where_that_epoch_ends_in_the_shorter_log() {
    for (epoch, end, expected) in [(1, 1, Some(1)), (1, 7, Some(2)), (2, 7, Some(2)), (3, 7, None)]
    {
        let mut rig = Rig::new();
        let outcome = rig.fetch(|it| it.diverging = Some((LeaderEpoch(epoch), Offset(end))));
        assert_eq!(outcome.is_ok(), expected.is_some());
        assert_eq!(rig.follower.truncation, expected.map(|it| Truncation::To(Offset(it))));
        assert_eq!(rig.state(0) == FetchState::Paused, expected.is_some());
    }
}

#[test]
fn a_log_with_records_is_truncated_fully_only_if_the_leaders_starts_after_its_end() {
    for (leader_start, expected) in
        [(4, Some(Truncation::Fully(Offset(4), LeaderEpoch::NONE))), (3, None), (1, None)]
    {
        let (mut rig, error) = (Rig::new(), Some(ErrorCode::OffsetOutOfRange));
        let _ = rig.fetch(|it| (it.error, it.log_start) = (error, Offset(leader_start)));
        assert_eq!(rig.follower.truncation, expected);
    }
}

#[test]
fn batches_are_accepted_up_to_the_first_bad_one_and_an_unconfirmed_jump_goes_with_it() {
    let mut corrupt = batches(&[(3, 3), (4, 3)]).to_vec();
    *corrupt.last_mut().unwrap() ^= 1;
    for (records, expected) in [
        (corrupt.into(), vec![3]),
        (batches(&[(3, 3), (4, 2)]), vec![3]),
        (batches(&[(3, 3), (4, 5), (5, 3)]), vec![3]),
        (batches(&[(3, 6)]), vec![]),
    ] {
        let mut rig = Rig::new();
        let fault = rig.fetch(|it| it.records = records).unwrap_err();
        assert!(fault.warning.is_some() && fault.recheck.is_some());
        assert_eq!(rig.queued(), expected);
    }
}

#[test]
fn a_gap_is_accepted_only_once_the_leader_has_confirmed_it_and_a_checkpoint_records_it() {
    let mut rig = Rig::new();
    let skip = |it: &mut FetchedPartition| it.records = batches(&[(8, 3)]);
    for (gaps_below, is_confirmed) in [(Offset(7), false), (Offset(8), true)] {
        let recheck = rig.fetch(skip).unwrap_err().recheck.unwrap();
        rig.follower.recheck_sent(1, recheck);
        assert_eq!(rig.fetch(skip), Err(FetchFault::default()), "one recheck is in flight");
        let response =
            RepairResponse { is_intact: true, gaps_below, holding: RangeStatus::Missing };
        let outcome = rig.follower.rechecked(1, Some(&response), Some(&mut rig.log));
        assert_eq!(outcome.is_ok(), is_confirmed);
    }
    assert_eq!(rig.fetch(skip), Err(FetchFault::default()));
    rig.log.checkpointed(rig.log.checkpoint(Offset(0)).run().unwrap());
    rig.fetch(skip).unwrap();
    assert_eq!(rig.queued(), [8]);
}

#[test]
fn stale_metadata_pauses_the_follower_without_a_warning() {
    let mut rig = Rig::new();
    let fault = rig.fetch(|it| it.error = Some(ErrorCode::UnknownLeaderEpoch)).unwrap_err();
    assert_eq!(fault, FetchFault::default());
    rig.follower.back_off(&NodeConfig::from_pairs(&[]).unwrap(), 100);
    assert_eq!(rig.state(100), FetchState::Paused);
    assert!(matches!(rig.state(rig.follower.paused_until), FetchState::At(_)));
}
