//! One coordinator with the id `t`, driven request by request and reloaded from its records.

use penstock_config::NodeConfig;
use penstock_core::metadata::FeatureLevel;
use penstock_core::{PartitionId, ProducerId, TopicId};

use super::*;

const TIMEOUT_MS: i32 = 5000;

struct Fixture {
    coordinator: Coordinator,
    log: Vec<Record>,
    markers: Vec<TxnMarker>,
    replies: Vec<Reply>,
    now: Now,
    last_id: i64,
    level: FeatureLevel,
}

fn partition(index: i32) -> PartitionId {
    PartitionId { topic: TopicId(Default::default()), index }
}

fn code(reply: Option<Reply>) -> Option<ErrorCode> {
    reply.expect("it is answered").err().map(|error| error.code)
}

impl Fixture {
    fn new() -> Self {
        let config = NodeConfig::from_pairs(&[]).unwrap().transactions;
        let (log, markers, replies) = Default::default();
        let now = Now { steady_ms: 0, wall_ms: 1000 };
        Self {
            coordinator: Coordinator::new(config, &Memory::default(), LeaderEpoch(0)),
            log,
            markers,
            replies,
            now,
            last_id: 0,
            level: FeatureLevel::NEWEST,
        }
    }

    fn collect(&mut self) {
        let effects = self.coordinator.take_effects();
        self.log.extend(effects.records);
        self.markers.extend(effects.markers);
        self.replies.extend(effects.replies.into_iter().map(|reply| reply.1));
    }

    /// Sends a request, and returns its reply, or `None` if the request has to wait.
    fn request(&mut self, request: Request) -> Option<Reply> {
        self.coordinator.handle(0, "t", request, self.now, &Image::default());
        self.collect();
        self.replies.pop()
    }

    fn try_init(&mut self, id_and_epoch: Option<ProducerIdAndEpoch>) -> Option<Reply> {
        self.last_id += 1;
        self.request(Request::Init {
            timeout_ms: TIMEOUT_MS,
            id_and_epoch,
            fresh: ProducerId(self.last_id),
        })
    }

    fn init(&mut self, id_and_epoch: Option<ProducerIdAndEpoch>) -> ProducerIdAndEpoch {
        let reply = self.try_init(id_and_epoch).or_else(|| {
            self.deliver();
            self.replies.pop()
        });
        let Some(Ok(crate::Response::Transaction(Response::Initialized(id_and_epoch)))) = reply
        else {
            panic!("{reply:?}")
        };
        id_and_epoch
    }

    fn begin(&mut self, id_and_epoch: ProducerIdAndEpoch) {
        assert_eq!(
            code(self.request(Request::Add(id_and_epoch, [partition(0), partition(1)].into()))),
            None
        );
    }

    /// Adds a partition as a write of transactions v2 does.
    fn write(&mut self, id_and_epoch: ProducerIdAndEpoch) -> Option<Reply> {
        let (partition, metadata_index) = (partition(0), 77);
        self.request(Request::AddImplicitly { id_and_epoch, partition, metadata_index })
    }

    /// Sends an EndTxn of transactions v2, and writes the markers only if the reply waits for them.
    fn end(
        &mut self,
        id_and_epoch: ProducerIdAndEpoch,
        commits: bool,
    ) -> Result<ProducerIdAndEpoch, ErrorCode> {
        self.last_id += 1;
        let fresh = id_and_epoch.is_last().then_some(ProducerId(self.last_id));
        let reply = self.request(Request::EndAndBump { id_and_epoch, commits, fresh });
        match reply.or_else(|| (self.deliver(), self.replies.pop()).1).expect("it is answered") {
            Ok(crate::Response::Transaction(Response::Initialized(next))) => Ok(next),
            other => Err(other.unwrap_err().code),
        }
    }

    fn deliver(&mut self) -> Vec<Marker> {
        let all = std::mem::take(&mut self.markers);
        all.iter()
            .for_each(|one| self.coordinator.marker_written(one, self.now, &Image::default()));
        self.collect();
        all.iter().map(|one| one.marker).collect()
    }

    fn pass(&mut self, ms: Millis) {
        self.now =
            Now { steady_ms: self.now.steady_ms + ms, wall_ms: self.now.wall_ms + ms as i64 };
        self.coordinator.tick(self.now, &Image { level: self.level, ..Image::default() });
        self.collect();
    }

    fn fail_over(&mut self) {
        let mut next = Coordinator::new(
            self.coordinator.config.clone(),
            &Memory::default(),
            LeaderEpoch(self.coordinator.epoch.0 + 1),
        );
        self.log
            .iter()
            .for_each(|record| next.replay(&record.key, record.value.as_deref()).unwrap());
        next.start(self.now);
        (self.coordinator, self.markers) = (next, Vec::new());
        self.collect();
    }

    fn state(&self) -> Option<&'static str> {
        self.coordinator.entries.get("t").map(TxnMetadata::state_name)
    }
}

#[test]
fn the_next_coordinator_completes_a_decided_transaction_under_the_same_serial() {
    let mut fixture = Fixture::new();
    let id_and_epoch = fixture.init(None);
    fixture.begin(id_and_epoch);
    assert_eq!(code(fixture.request(Request::End(id_and_epoch, true))), None);
    let first = fixture.markers[0].marker;
    fixture.fail_over();
    assert_eq!(
        code(fixture.request(Request::End(id_and_epoch, false))),
        Some(ErrorCode::InvalidTxnState)
    );
    assert_eq!(fixture.deliver(), [Marker { coordinator_epoch: 1, ..first }; 2]);
    fixture.fail_over();
    assert_eq!((fixture.state(), fixture.markers.len()), (Some("CompleteCommit"), 0));
    assert_eq!(code(fixture.request(Request::End(id_and_epoch, true))), None);
    fixture.now.wall_ms = 0;
    fixture.begin(id_and_epoch);
    fixture.request(Request::End(id_and_epoch, true));
    assert!(fixture.markers[0].marker.serial > first.serial, "even if the clock goes back");
}

#[test]
fn the_next_transaction_waits_for_the_markers_but_not_for_long() {
    let mut fixture = Fixture::new();
    let id_and_epoch = fixture.init(None);
    fixture.begin(id_and_epoch);
    fixture.request(Request::End(id_and_epoch, true));
    let add = || Request::Add(id_and_epoch, [partition(5)].into());
    assert!(fixture.request(add()).is_none());
    fixture.pass(MARKER_WAIT_MS);
    assert_eq!(code(fixture.replies.pop()), Some(ErrorCode::ConcurrentTransactions));
    assert!(fixture.request(add()).is_none());
    fixture.deliver();
    assert_eq!((code(fixture.replies.pop()), fixture.state()), (None, Some("Ongoing")));
    assert_eq!(code(fixture.request(Request::Verify(id_and_epoch, partition(5)))), None);
    assert_eq!(
        code(fixture.request(Request::Verify(id_and_epoch, partition(0)))),
        Some(ErrorCode::InvalidTxnState)
    );
}

#[test]
fn a_timeout_counts_from_the_start_across_a_failover_and_fences_the_producer() {
    let mut fixture = Fixture::new();
    let id_and_epoch = fixture.init(None);
    fixture.begin(id_and_epoch);
    fixture.pass(TIMEOUT_MS as u64 - 1);
    fixture.fail_over();
    fixture.pass(0);
    assert_eq!(fixture.state(), Some("Ongoing"));
    fixture.pass(1);
    assert!(matches!(fixture.deliver()[..], [Marker { commits: false, epoch: 1, .. }, _]));
    assert_eq!(
        code(fixture.request(Request::End(id_and_epoch, true))),
        Some(ErrorCode::ProducerFenced)
    );
    assert_eq!(code(fixture.try_init(Some(id_and_epoch))), Some(ErrorCode::ProducerFenced));
}

#[test]
fn a_producer_may_raise_its_own_epoch_and_a_repeat_of_that_changes_nothing() {
    let mut fixture = Fixture::new();
    let first = fixture.init(None);
    fixture.begin(first);
    let second = fixture.init(Some(first));
    assert_eq!(
        (second, fixture.state()),
        (ProducerIdAndEpoch { epoch: 1, ..first }, Some("CompleteAbort"))
    );
    fixture.begin(second);
    fixture.fail_over();
    assert_eq!((fixture.init(Some(first)), fixture.state()), (second, Some("Ongoing")));
    assert!(fixture.init(None).epoch > second.epoch);
    for zombie in [first, second] {
        assert_eq!(code(fixture.try_init(Some(zombie))), Some(ErrorCode::ProducerFenced));
    }
}

#[test]
fn an_id_gets_a_new_producer_before_its_epochs_run_out() {
    for is_own in [false, true] {
        let mut fixture = Fixture::new();
        let last = ProducerIdAndEpoch { epoch: i16::MAX - 1, ..fixture.init(None) };
        fixture.coordinator.entries.get_mut("t").unwrap().id_and_epoch = last;
        fixture.begin(last);
        let next = fixture.init(is_own.then_some(last));
        assert!(next.epoch == 0 && next.producer != last.producer);
        assert!(!is_own || fixture.init(Some(last)) == next);
        assert_eq!(
            code(fixture.request(Request::End(last, true))),
            Some(ErrorCode::InvalidProducerIdMapping)
        );
    }
}

#[test]
fn only_an_idle_id_expires() {
    let mut fixture = Fixture::new();
    let (id_and_epoch, week_ms) =
        (fixture.init(None), fixture.coordinator.config.id_expiration_ms as u64);
    fixture.begin(id_and_epoch);
    fixture.request(Request::End(id_and_epoch, true));
    fixture.pass(week_ms);
    assert_eq!(fixture.state(), Some("PrepareCommit"));
    fixture.deliver();
    fixture.pass(week_ms - 1);
    assert_eq!(fixture.state(), Some("CompleteCommit"));
    fixture.pass(week_ms);
    fixture.fail_over();
    assert_eq!(fixture.state(), None);
}

#[test]
fn an_error_that_a_new_coordinator_might_not_return_waits_for_a_record() {
    let mut fixture = Fixture::new();
    let (over, present) = (fixture.init(None), fixture.init(None));
    let later = ProducerIdAndEpoch { epoch: present.epoch + 1, ..present };
    let mut records_for = |request| {
        let before = fixture.log.len();
        assert!(code(fixture.request(request)).is_some());
        fixture.log.len() - before
    };
    for (id_and_epoch, records) in [(over, 0), (later, 1)] {
        let requests = [
            Request::Init {
                timeout_ms: TIMEOUT_MS,
                id_and_epoch: Some(id_and_epoch),
                fresh: ProducerId(99),
            },
            Request::Add(id_and_epoch, [partition(0)].into()),
            Request::Verify(id_and_epoch, partition(0)),
            Request::End(id_and_epoch, true),
        ];
        assert_eq!(requests.map(&mut records_for), [records; 4]);
    }
    assert_eq!(records_for(Request::Verify(present, partition(0))), 1);
}

#[test]
fn many_ids_expire_in_pieces_and_give_their_memory_back() {
    let (mut fixture, memory) = (Fixture::new(), Memory::default());
    let config = fixture.coordinator.config.clone();
    fixture.coordinator = Coordinator::new(config, &memory, LeaderEpoch(0));
    fixture.coordinator.start(fixture.now);
    let id_and_epoch = fixture.init(None);
    fixture.begin(id_and_epoch);
    fixture.request(Request::End(id_and_epoch, true));
    fixture.deliver();
    for number in 0..2500 {
        let (timeout_ms, fresh) = (TIMEOUT_MS, ProducerId(100 + number));
        let init = Request::Init { timeout_ms, id_and_epoch: None, fresh };
        fixture.coordinator.handle(0, &number.to_string(), init, fixture.now, &Image::default());
    }
    let mut left = Vec::new();
    for ms in [1 << 40, 0, 0] {
        assert!(memory.transactions.bytes() > 0);
        fixture.pass(ms);
        left.push(fixture.coordinator.entries.len());
    }
    assert_eq!((left, memory.transactions.bytes()), (vec![1501, 501, 0], 0));
    assert!(fixture.coordinator.next_deadline() > fixture.now.steady_ms);
}

fn bumped(id_and_epoch: ProducerIdAndEpoch) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch { epoch: id_and_epoch.epoch + 1, ..id_and_epoch }
}

#[test]
fn an_end_of_v2_bumps_the_epoch_once_and_fences_the_transactions_late_requests() {
    for commits in [false, true] {
        let mut fixture = Fixture::new();
        let first = fixture.init(None);
        assert_eq!(code(fixture.write(first)), None);
        assert_eq!(fixture.end(first, commits), Ok(bumped(first)));
        fixture.fail_over();
        let TxnMarker { marker, metadata_index, .. } = fixture.markers[0];
        assert_eq!((marker.epoch, marker.commits, metadata_index), (1, commits, 77));
        let refusal = if commits { ErrorCode::InvalidTxnState } else { ErrorCode::ProducerFenced };
        for _ in 0..2 {
            assert_eq!(fixture.end(first, commits), Ok(bumped(first)));
            assert_eq!(fixture.end(first, !commits), Err(refusal));
            assert_eq!(code(fixture.write(first)), Some(ErrorCode::ProducerFenced));
            fixture.deliver();
        }
        assert_eq!(fixture.end(bumped(first), true), Err(ErrorCode::InvalidTxnState));
        assert_eq!(code(fixture.write(bumped(first))), None);
        assert_eq!(fixture.end(first, commits), Err(ErrorCode::ProducerFenced));
        assert_eq!(fixture.state(), Some("Ongoing"));
    }
}

#[test]
fn a_write_of_v2_waits_for_the_last_transactions_markers() {
    let mut fixture = Fixture::new();
    let first = fixture.init(None);
    fixture.write(first);
    let second = fixture.end(first, true).unwrap();
    assert!(fixture.write(second).is_none());
    let ended = fixture.deliver()[0].serial.unwrap();
    let reply = fixture.replies.pop().unwrap();
    assert!(
        matches!(reply, Ok(crate::Response::Transaction(Response::Verified(it))) if it > ended)
    );
}

#[test]
fn an_abort_of_v2_needs_no_open_transaction() {
    let mut fixture = Fixture::new();
    let mut present = fixture.init(None);
    assert_eq!(fixture.end(present, true), Err(ErrorCode::InvalidTxnState));
    for _ in 0..2 {
        assert_eq!([(); 2].map(|()| fixture.end(present, false)), [Ok(bumped(present)); 2]);
        assert_eq!((fixture.state(), fixture.markers.len()), (Some("CompleteAbort"), 0));
        present = bumped(present);
    }
}

#[test]
fn a_producer_of_v2_goes_on_after_a_timeout_but_not_after_a_successor() {
    let mut fixture = Fixture::new();
    let first = fixture.init(None);
    fixture.write(first);
    fixture.pass(TIMEOUT_MS as u64);
    fixture.fail_over();
    assert_eq!(fixture.end(first, true), Err(ErrorCode::ProducerFenced));
    assert_eq!(fixture.end(first, false), Ok(bumped(first)));
    fixture.deliver();
    let successor = fixture.init(None);
    fixture.begin(successor);
    fixture.request(Request::End(successor, false));
    assert_eq!(successor, bumped(bumped(first)));
    assert_eq!(fixture.end(bumped(first), false), Err(ErrorCode::ProducerFenced));
}

#[test]
fn a_timeout_at_level_1_is_stored_as_the_first_release_reads_it() {
    let mut fixture = Fixture { level: FeatureLevel::V1, ..Fixture::new() };
    let first = fixture.init(None);
    let second = fixture.init(Some(first));
    let start = |fixture: &Fixture| fixture.log.last().unwrap().value.clone().unwrap();
    assert_eq!(start(&fixture)[..7], [0, 1, 2, 2, 1, 2, 0]);
    fixture.begin(second);
    fixture.pass(TIMEOUT_MS as u64);
    assert_eq!(start(&fixture)[..5], [0, 1, 2, 4, 0]);
}

#[test]
fn a_commit_that_was_served_at_level_1_may_be_retried_at_level_2() {
    let mut fixture = Fixture::new();
    let first = fixture.init(None);
    fixture.begin(first);
    fixture.request(Request::End(first, true));
    assert_eq!(fixture.end(first, true), Ok(bumped(first)));
}

#[test]
fn an_end_of_v2_in_the_last_epoch_marks_the_old_producer_and_gives_a_new_one() {
    for (commits, writes) in [(true, true), (false, true), (false, false)] {
        let mut fixture = Fixture::new();
        let last = ProducerIdAndEpoch { epoch: i16::MAX - 1, ..fixture.init(None) };
        fixture.coordinator.entries.get_mut("t").unwrap().id_and_epoch = last;
        if writes {
            fixture.write(last);
            let fresh = Some(ProducerId(99));
            let end = Request::EndAndBump { id_and_epoch: last, commits, fresh };
            assert!(fixture.request(end).is_none());
            fixture.fail_over();
            let Marker { producer, epoch, .. } = fixture.markers[0].marker;
            assert_eq!((producer, epoch), (last.producer, i16::MAX));
        }
        let next = fixture.end(last, commits).unwrap();
        assert!(next.epoch == 0 && next.producer != last.producer);
        fixture.fail_over();
        assert_eq!(fixture.end(last, commits), Ok(next));
        assert_eq!(code(fixture.write(last)), Some(ErrorCode::InvalidProducerIdMapping));
        assert_eq!(code(fixture.write(next)), None);
    }
}
