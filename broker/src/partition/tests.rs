//! One partition's leader, with its log on a disk in memory and its jobs run on the spot.

use penstock_config::NodeConfig;
use penstock_coordinator::share::{RecordLimit, ShareMember, ShareState};
use penstock_core::batch::{Batch, BatchBuilder};
use penstock_core::metadata::{Broker, FeatureLevel, Image, Topic};
use penstock_core::protocol::OFFSETS_TOPIC;
use penstock_core::{BrokerEpoch, Codec, Now, TopicId, Uuid};
use penstock_protocol::ConnectionId;
use penstock_protocol::fetch_response::PartitionState;
use penstock_replication::{FetchPosition, Fetchers};
use penstock_storage::StorageError;
use penstock_storage::disk::{Disk, MemoryDisk};
use penstock_storage::log::Records;

use super::*;
use crate::capacity::{Capacity, Resources};
use crate::message::{
    Acquire, Append, JobResult, Read, Recipient, ReplicaChange, RpcResponse, ShardMessage,
    ShareRequest, ShareResponse,
};
use crate::node::Node;
use crate::view::TopicView;

const ID: PartitionId = PartitionId { topic: TopicId(Uuid([1; 16])), index: 0 };
const TIMEOUT_MS: Millis = 1000;

struct Rig {
    ctx: Context,
    replicas: Replicas,
    disk: MemoryDisk,
    /// The leader and its epoch.
    leader: i32,
    epoch: i32,
    /// Each produce's base offset or error, in the order of the responses.
    produced: Vec<Result<i64, ErrorCode>>,
    /// How many bytes each response to a read has.
    fetched: Vec<usize>,
    last_state: Option<PartitionState>,
    /// How many responses to reads have had their records in memory.
    from_memory: usize,
    /// Whether a follower's read stays as a watch, as in a fetch session.
    followers_watch: bool,
    shared: Vec<ShareResponse>,
}

fn share_member() -> Arc<ShareMember> {
    Arc::new(ShareMember { connection: 1, session: 1, id: "m".into(), group: "g".into() })
}

fn batch(sequence: i32) -> Batch {
    batch_of(1, sequence)
}

fn batch_of(producer: i64, sequence: i32) -> Batch {
    BatchBuilder::idempotent(ProducerId(producer), 0, sequence)
        .record(1, None, Some(b"v"))
        .build(Codec::None)
}

impl Rig {
    /// Node 1 leads replicas 1 to 3, which are all in sync, and the minimum ISR is 2.
    fn new() -> Self {
        let limit = ("producer.state.max.entries.per.shard", "3");
        let config =
            NodeConfig::from_pairs(&[("node.id", "1"), ("log.dirs", "data"), limit]).unwrap();
        let (capacity, disk) =
            (Capacity::new(&config, 1, Resources::with_descriptors(1024)), MemoryDisk::default());
        disk.create_dir("data".as_ref()).unwrap();
        let node = Node::new(config, "test".into(), Arc::new(disk.clone()), capacity);
        let ctx = Context::new(Arc::new(node), 0, 1, Now { steady_ms: 1, wall_ms: 1 });
        let (replicas, produced, fetched) = Default::default();
        let mut rig = Self {
            ctx,
            replicas,
            disk,
            leader: 1,
            epoch: 0,
            produced,
            fetched,
            last_state: None,
            from_memory: 0,
            followers_watch: false,
            shared: Vec::new(),
        };
        let dir = Path::new("data/t-0").into();
        rig.assign(1, &[1, 2, 3], ReplicaChange::Add { id: ID, dir, is_found: false });
        rig
    }

    fn assign(&mut self, leader: i32, isr: &[i32], change: ReplicaChange) {
        self.epoch += i32::from(std::mem::replace(&mut self.leader, leader) != leader);
        let index = self.ctx.view.image.index + 1;
        let mut image = Image { index, level: FeatureLevel::V2, ..Image::default() };
        let state = Partition {
            replicas: [1, 2, 3].map(NodeId).into_iter().collect(),
            isr: isr.iter().copied().map(NodeId).collect(),
            leader: Some(NodeId(leader)),
            leader_epoch: LeaderEpoch(self.epoch),
            partition_epoch: image.index as i32,
            ..Partition::default()
        };
        let partitions = [Arc::new(state)].into_iter().collect();
        let topic = Topic { id: ID.topic, name: "t".into(), overrides: Arc::default(), partitions };
        image.brokers.extend((1..=3).map(|id| (NodeId(id), Arc::<Broker>::default())));
        let mut view = View { image: Arc::new(image), ..View::empty(&self.ctx.node.config) };
        let topic =
            TopicView { topic: Arc::new(topic), config: Arc::default(), owners: vec![Some(0)] };
        view.by_id.insert(ID.topic, Arc::new(topic));
        view.status.broker_epoch = Some(BrokerEpoch(0));
        self.ctx.view = Arc::new(view);
        self.replicas.change(change, &mut self.ctx);
        self.run();
    }

    /// Runs timers, jobs and writes until nothing is left to do.
    fn run(&mut self) {
        let Self { ctx, replicas, .. } = self;
        replicas.tick(ctx);
        while replicas.advance(&mut Fetchers::default(), ctx) {
            for (slot, _, write) in std::mem::take(&mut ctx.out.writes) {
                let outcome = write.run();
                replicas.wake(slot).unwrap().written(write, outcome, ctx);
            }
            for job in std::mem::take(&mut ctx.out.jobs) {
                let ShardMessage::JobDone(number, result) = (job.run)().0 else { unreachable!() };
                let lateness = ctx.job_returned(number).lateness;
                match *result {
                    JobResult::Replica(slot, result) => {
                        replicas.job_done(slot, result, lateness, ctx)
                    }
                    JobResult::Measured(dir, space) => {
                        ctx.measured(dir, space).into_iter().for_each(|it| _ = replicas.wake(it))
                    }
                    _ => unreachable!(),
                }
            }
            if ctx.refresh_dir_health(0) {
                replicas.wake_partition(ID);
            }
        }
        for message in ctx.out.local.drain(..) {
            match message {
                ShardMessage::Response(_, ShardResponse::Appended(outcome)) => {
                    self.produced.push(outcome.map(|it| it.base_offset.0).map_err(|it| it.code))
                }
                ShardMessage::Response(_, ShardResponse::Fetched(it)) => {
                    self.fetched.push(it.slice.records.size());
                    self.last_state = Some(it.state);
                    if let Records::Range { in_memory, .. } = it.slice.records {
                        self.from_memory += usize::from(!in_memory.is_empty());
                    }
                }
                ShardMessage::Response(_, ShardResponse::Share(_, it)) => self.shared.push(it),
                _ => {}
            }
        }
    }

    fn send(&mut self, connection: u64, request: PartitionRequest) {
        let reply_to = self.ctx.out.reply_to(Recipient::Connection(ConnectionId(connection)), 0);
        self.replicas.handle(reply_to, ID, request, &mut self.ctx);
    }

    /// Queues a batch for each sequence, so that all go into one write.
    fn produce(&mut self, sequences: &[i32], waits_for_isr: bool) {
        for &sequence in sequences {
            let append =
                Append::acks_all(batch(sequence), Some(self.ctx.now.steady_ms + TIMEOUT_MS));
            self.send(1, PartitionRequest::Append(Append { waits_for_isr, ..append }));
        }
        self.run();
    }

    /// Produces one batch under `acks=1`, and returns the response.
    fn produce_as(&mut self, producer: i64, sequence: i32) -> Result<i64, ErrorCode> {
        let append = Append::acks_all(batch_of(producer, sequence), Some(Millis::MAX));
        self.send(1, PartitionRequest::Append(Append { waits_for_isr: false, ..append }));
        self.run();
        self.produced.pop().unwrap()
    }

    /// Reads as the follower with that id, or as a consumer if the id is 0.
    fn fetch(&mut self, id: i32, offset: i64) {
        self.fetch_after(id, offset, LeaderEpoch::NONE);
    }

    fn fetch_after(&mut self, id: i32, offset: i64, last_epoch: LeaderEpoch) {
        let (epoch, offset, log_start) = (LeaderEpoch::NONE, Offset(offset), Offset(0));
        let read = Read {
            reader: 0,
            position: FetchPosition { offset, last_epoch, leader_epoch: epoch, log_start },
            follower: (id > 0).then_some((NodeId(id), BrokerEpoch(0))),
            may_use_follower: false,
            nearest: None,
            isolation: IsolationLevel::ReadUncommitted,
            max_bytes: 1 << 20,
            at_least_one: true,
            watch_below: usize::from(id == 0 || self.followers_watch),
            may_defer: false,
        };
        self.send(10 + id as u64, PartitionRequest::Read(read));
        self.run();
    }

    /// Asks for a record as a share group's member.
    fn acquire(&mut self) {
        let limit = RecordLimit { max_records: 1, is_strict: false };
        let acquire =
            Acquire { limit, max_bytes: 1, at_least_one: true, min_bytes: 0, is_first: true };
        self.send(1, PartitionRequest::Share(share_member(), ShareRequest::Acquire(acquire)));
        self.run();
    }

    fn pass(&mut self, ms: Millis) {
        self.ctx.now.steady_ms += ms;
        self.ctx.now.wall_ms += ms as i64;
        self.run();
    }
}

#[test]
fn acks_all_and_consumers_wait_for_every_in_sync_follower_and_acks_1_does_not() {
    let mut rig = Rig::new();
    rig.fetch(0, 0);
    rig.produce(&[0], false);
    rig.produce(&[1], true);
    rig.fetch(2, 2);
    rig.fetch(3, 0);
    assert_eq!(rig.produced, [Ok(0)]);
    let both = 2 * batch(0).size();
    assert_eq!(rig.fetched, [0, 0, both], "only the follower that lacks records has got any");
    rig.fetch(3, 2);
    assert_eq!(rig.produced, [Ok(0), Ok(1)]);
    assert_eq!(rig.fetched[3..], [0, both], "the consumer's watch has been answered");
}

#[test]
fn a_follower_hears_of_the_high_watermark_with_the_next_records_or_else_a_little_later() {
    let mut rig = Rig { followers_watch: true, ..Rig::new() };
    rig.produce(&[0], false);
    [2, 3].into_iter().for_each(|follower| rig.fetch(follower, 1));
    rig.fetched.clear();
    rig.pass(99);
    assert!(rig.fetched.is_empty());
    rig.pass(1);
    assert_eq!(rig.fetched, [0, 0]);
    assert_eq!(rig.last_state.unwrap().high_watermark, Offset(1));
}

#[test]
fn only_followers_get_batches_from_memory_and_a_stuck_high_watermark_frees_them() {
    let mut rig = Rig::new();
    rig.fetch(0, 0);
    let large = BatchBuilder::default().record(1, None, Some(&[7; 5000])).build(Codec::None);
    for _ in 0..2 {
        rig.send(1, PartitionRequest::Append(Append::acks_all(large.clone(), None)));
        rig.run();
    }
    [2, 3].into_iter().for_each(|follower| rig.fetch(follower, 1));
    assert_eq!(rig.from_memory, 2);
    assert_eq!(rig.fetched[1..], [large.size(); 3], "the consumer has read too");
    rig.pass(100);
    rig.fetch(2, 1);
    assert_eq!((rig.from_memory, rig.fetched[4]), (2, large.size()));
}

#[test]
fn a_retry_gets_its_first_offset_and_a_skipped_sequence_is_rejected() {
    let mut rig = Rig::new();
    rig.produce(&[0, 1], false);
    rig.produce(&[1, 3, 2], false);
    assert_eq!(rig.produced[2..], [Ok(1), Err(ErrorCode::OutOfOrderSequenceNumber), Ok(2)]);
}

#[test]
fn a_produce_that_is_not_replicated_in_time_fails_and_its_retry_is_not_written_twice() {
    let mut rig = Rig::new();
    rig.produce(&[0], true);
    rig.pass(TIMEOUT_MS);
    rig.produce(&[0, 1], true);
    [2, 3].into_iter().for_each(|follower| rig.fetch(follower, 2));
    assert_eq!(rig.produced, [Err(ErrorCode::RequestTimedOut), Ok(0), Ok(1)]);
}

#[test]
fn a_lagging_follower_is_proposed_out_and_below_the_minimum_isr_acks_all_fails() {
    let mut rig = Rig::new();
    rig.produce(&[0], false);
    rig.fetch(2, 1);
    rig.pass(rig.ctx.node.config.replica_lag_time_max_ms + 1);
    let proposed = rig.ctx.for_controller.isr_changes.iter().flat_map(|change| &change.isr);
    assert_eq!(Vec::from_iter(proposed.map(|member| member.0.0)), [1, 2]);
    rig.produce(&[1], true);
    rig.assign(1, &[1], ReplicaChange::Update(ID));
    rig.produce(&[1], true);
    let errors = [ErrorCode::NotEnoughReplicasAfterAppend, ErrorCode::NotEnoughReplicas];
    assert_eq!(rig.produced[1..], errors.map(Err));
}

#[test]
fn a_leader_that_is_replaced_rejects_what_waits_and_what_comes_later() {
    let mut rig = Rig::new();
    rig.produce(&[0], true);
    rig.assign(2, &[1, 2, 3], ReplicaChange::Update(ID));
    rig.produce(&[1], false);
    assert_eq!(rig.produced, [Err(ErrorCode::NotLeaderOrFollower); 2]);
}

#[test]
fn a_failed_write_is_reported_and_no_later_batch_overtakes_its_retry() {
    let mut rig = Rig::new();
    rig.disk.fail_after(Some(0));
    rig.produce(&[0], false);
    assert_eq!(rig.ctx.for_controller.unwritable, [ID]);
    rig.disk.fail_after(None);
    rig.produce(&[1], false);
    rig.produce(&[0, 1], false);
    let failed = Err(ErrorCode::KafkaStorageError);
    assert_eq!(rig.produced, [failed, failed, Ok(0), Ok(1)]);
}

#[test]
fn an_append_without_a_deadline_outlasts_timeouts_and_an_isr_below_the_minimum() {
    let mut rig = Rig::new();
    rig.assign(1, &[1], ReplicaChange::Update(ID));
    rig.send(1, PartitionRequest::Append(Append::acks_all(batch(0), None)));
    rig.pass(100 * TIMEOUT_MS);
    assert_eq!(rig.produced, []);
    rig.assign(1, &[1, 2], ReplicaChange::Update(ID));
    rig.fetch(2, 1);
    assert_eq!(rig.produced, [Ok(0)]);
}

#[test]
fn a_replica_whose_write_hangs_rejects_produces_asks_to_leave_the_isr_and_later_takes_the_result() {
    let mut rig = Rig::new();
    rig.produce(&[0], false);
    rig.send(1, PartitionRequest::Append(Append::acks_all(batch(1), Some(Millis::MAX))));
    rig.replicas.advance(&mut Fetchers::default(), &mut rig.ctx);
    let hung = rig.ctx.out.writes.pop().unwrap();
    rig.pass(9_999);
    assert_eq!(rig.ctx.for_controller.unwritable, []);
    rig.pass(1);
    assert_eq!(rig.ctx.for_controller.unwritable, [ID]);
    rig.produce(&[2], false);
    assert_eq!(rig.produced[1..], [Err(ErrorCode::KafkaStorageError); 2]);
    rig.assign(2, &[2, 3], ReplicaChange::Update(ID));
    rig.replicas.wake(hung.0);
    rig.ctx.out.writes.push(hung);
    rig.run();
    assert!(matches!(rig.replicas.get(ID).unwrap().role, Role::Follower(_)));
    assert!(!rig.ctx.node.is_hung(0));
}

#[test]
fn no_follower_is_told_to_truncate_batches_that_are_damaged_on_the_leader() {
    assert_eq!(fetch_after_damage(true), (None, None));
    assert_eq!(fetch_after_damage(false), (Some(ErrorCode::KafkaStorageError), None));
}

/// The error and the divergence that a follower is told, whose log ends with the damaged batch.
fn fetch_after_damage(has_epoch_file: bool) -> (Option<ErrorCode>, Option<(LeaderEpoch, Offset)>) {
    let mut rig = Rig::new();
    rig.produce(&[0, 1], false);
    rig.assign(2, &[1, 2, 3], ReplicaChange::Update(ID));
    rig.assign(1, &[1, 2, 3], ReplicaChange::Update(ID));
    rig.produce(&[2], false);
    let dir = Path::new("data/t-0");
    if !has_epoch_file {
        rig.disk.remove(&dir.join("leader-epoch-checkpoint")).unwrap();
    }
    rig.disk.sync_filesystem(dir).unwrap();
    assert!(rig.disk.flip(&dir.join("00000000000000000000.log"), 2 * batch(0).size() - 2, 1));
    rig.disk.lose_power(&mut fastrand::Rng::with_seed(0));
    rig.replicas = Replicas::default();
    rig.assign(1, &[1], ReplicaChange::Add { id: ID, dir: dir.into(), is_found: true });

    rig.fetch_after(2, 2, LeaderEpoch(0));
    let PartitionState { error, diverging, .. } = rig.last_state.take().unwrap();
    (error, diverging)
}

#[test]
fn at_the_limit_known_producers_go_on_and_a_new_one_waits_until_another_is_long_idle() {
    let mut rig = Rig::new();
    assert_eq!([1, 2, 3].map(|producer| rig.produce_as(producer, 0)), [Ok(0), Ok(1), Ok(2)]);
    rig.pass(290_000);
    assert_eq!(rig.produce_as(4, 0), Err(ErrorCode::ThrottlingQuotaExceeded));
    assert_eq!([rig.produce_as(1, 0), rig.produce_as(2, 1)], [Ok(0), Ok(3)]);
    rig.pass(20_000);
    assert_eq!([rig.produce_as(4, 0), rig.produce_as(2, 1)], [Ok(4), Ok(3)]);
    assert_eq!(rig.ctx.producer_entries, (2, 1));
}

#[test]
fn a_new_leader_takes_an_unknown_producers_retry_only_if_records_were_deleted() {
    let mut rig = Rig::new();
    rig.assign(2, &[1, 2, 3], ReplicaChange::Update(ID));
    rig.assign(1, &[1, 2, 3], ReplicaChange::Update(ID));
    let refused = Err(ErrorCode::NotLeaderOrFollower);
    assert_eq!([rig.produce_as(7, 5), rig.produce_as(7, 5)], [refused; 2]);
    assert_eq!(rig.produce_as(1, 0), Ok(0));
    rig.replicas.wake_partition(ID).unwrap().storage.log_mut().unwrap().advance_start(Offset(1));
    assert_eq!([rig.produce_as(7, 5), rig.produce_as(7, 6)], [refused; 2]);
    assert_eq!([rig.produce_as(7, 5), rig.produce_as(7, 6)], [Ok(1), Ok(2)]);
}

#[test]
fn a_replica_that_has_failed_sends_a_share_fetch_on_once_another_leads() {
    let mut rig = Rig::new();
    let error = StorageError::FromTheFuture { path: "file".into(), version: 99 };
    rig.replicas.wake_partition(ID).unwrap().go_offline(&error, None, &mut rig.ctx);
    rig.acquire();
    rig.assign(2, &[2, 3], ReplicaChange::Update(ID));
    rig.acquire();
    let [ShareResponse::Failed(before), ShareResponse::Failed(after)] = &rig.shared[..] else {
        panic!("both fetches must fail")
    };
    assert_eq!(before.code, ErrorCode::KafkaStorageError);
    assert_eq!(after.code, ErrorCode::NotLeaderOrFollower);
}

/// The rig has no coordinator, so a read of the state is refused at once, which ends in an offer.
#[test]
fn a_share_partition_reads_no_state_while_a_worker_thread_has_the_log() {
    let mut rig = Rig::new();
    let log = rig.replicas.wake_partition(ID).unwrap().lend_log();
    rig.acquire();
    assert!(matches!(rig.shared[..], [ShareResponse::Watching]));
    rig.replicas.wake_partition(ID).unwrap().opened(log, &rig.ctx);
    rig.run();
    assert!(matches!(rig.shared[1..], [ShareResponse::Offer]));
}

#[test]
fn a_record_that_its_member_was_never_sent_has_had_no_delivery() {
    let mut rig = Rig::new();
    rig.produce(&[0], false);
    [2, 3].into_iter().for_each(|follower| rig.fetch(follower, 1));
    // The partition stands in for the coordinator's too, which the test answers for.
    let mut view = View::clone(&rig.ctx.view);
    view.by_name.insert(OFFSETS_TOPIC.into(), view.by_id[&ID.topic].clone());
    rig.ctx.view = Arc::new(view);
    rig.acquire();
    let Recipient::SharePartition(slot, key) = rig.ctx.rpcs[0].reply_to.address.recipient else {
        panic!("the share partition reads its state")
    };
    let state = RpcResponse::ShareState(1, Some(ShareState::starting_at(Offset(0))));
    rig.replicas.wake(slot).unwrap().share_response(
        key,
        ShardResponse::Rpc(1, Ok(state)),
        &mut rig.ctx,
    );
    for _ in 0..2 {
        rig.acquire();
        let Some(ShareResponse::Acquired(_, acquired)) = rig.shared.pop() else {
            panic!("it gets the record")
        };
        assert_eq!(acquired, [(Offset(0)..Offset(1), 1)]);
        rig.send(1, PartitionRequest::Share(share_member(), ShareRequest::Release));
    }
}
