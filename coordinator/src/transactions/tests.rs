//! One coordinator with the id `t`, driven request by request and reloaded from its records.

use penstock_config::NodeConfig;
use penstock_core::{PartitionId, ProducerId, TopicId};

use super::*;

const TIMEOUT_MS: i32 = 5000;

struct Bench {
    coordinator: Coordinator,
    log: Vec<Record>,
    markers: Vec<TxnMarker>,
    replies: Vec<Reply>,
    now: Now,
    last_id: i64,
}

fn partition(index: i32) -> PartitionId {
    PartitionId { topic: TopicId(Default::default()), index }
}

fn code(reply: Option<Reply>) -> Option<ErrorCode> {
    reply.expect("it is answered").err().map(|error| error.code)
}

impl Bench {
    fn new() -> Self {
        let config = NodeConfig::from_pairs(&[]).unwrap().transactions;
        let (log, markers, replies) = Default::default();
        let now = Now { steady_ms: 0, wall_ms: 1000 };
        Self {
            coordinator: Coordinator::new(config, LeaderEpoch(0)),
            log,
            markers,
            replies,
            now,
            last_id: 0,
        }
    }

    fn collect(&mut self) {
        let effects = self.coordinator.take_effects();
        self.log.extend(effects.records);
        self.markers.extend(effects.markers);
        self.replies.extend(effects.replies.into_iter().map(|reply| reply.1));
    }

    /// `None` if it has to wait.
    fn ask(&mut self, request: Request) -> Option<Reply> {
        self.coordinator.handle(0, "t", request, self.now, &Image::default());
        self.collect();
        self.replies.pop()
    }

    fn try_init(&mut self, holder: Option<ProducerIdAndEpoch>) -> Option<Reply> {
        self.last_id += 1;
        self.ask(Request::Init { timeout_ms: TIMEOUT_MS, holder, fresh: ProducerId(self.last_id) })
    }

    fn init(&mut self, holder: Option<ProducerIdAndEpoch>) -> ProducerIdAndEpoch {
        let reply = self.try_init(holder).or_else(|| {
            self.deliver();
            self.replies.pop()
        });
        let Some(Ok(crate::Response::Transaction(Response::Initialised(holder)))) = reply else {
            panic!("{reply:?}")
        };
        holder
    }

    fn begin(&mut self, holder: ProducerIdAndEpoch) {
        assert_eq!(code(self.ask(Request::Add(holder, [partition(0), partition(1)].into()))), None);
    }

    fn deliver(&mut self) -> Vec<Marker> {
        let all = std::mem::take(&mut self.markers);
        all.iter().for_each(|one| self.coordinator.delivered(one, self.now, &Image::default()));
        self.collect();
        all.iter().map(|one| one.marker).collect()
    }

    fn pass(&mut self, ms: Millis) {
        self.now =
            Now { steady_ms: self.now.steady_ms + ms, wall_ms: self.now.wall_ms + ms as i64 };
        self.coordinator.tick(self.now);
        self.collect();
    }

    fn fail_over(&mut self) {
        let mut next = Coordinator::new(
            self.coordinator.config.clone(),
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
        self.coordinator.entries.get("t").map(Entry::state_name)
    }
}

#[test]
fn the_next_coordinator_completes_a_decided_transaction_under_the_same_serial() {
    let mut bench = Bench::new();
    let holder = bench.init(None);
    bench.begin(holder);
    assert_eq!(code(bench.ask(Request::End(holder, true))), None);
    let first = bench.markers[0].marker;
    bench.fail_over();
    assert_eq!(code(bench.ask(Request::End(holder, false))), Some(ErrorCode::InvalidTxnState));
    assert_eq!(bench.deliver(), [Marker { coordinator_epoch: 1, ..first }; 2]);
    bench.fail_over();
    assert_eq!((bench.state(), bench.markers.len()), (Some("CompleteCommit"), 0));
    assert_eq!(code(bench.ask(Request::End(holder, true))), None);
    bench.now.wall_ms = 0;
    bench.begin(holder);
    bench.ask(Request::End(holder, true));
    assert!(bench.markers[0].marker.serial > first.serial, "even if the clock goes back");
}

#[test]
fn the_next_transaction_waits_for_the_markers_but_not_for_long() {
    let mut bench = Bench::new();
    let holder = bench.init(None);
    bench.begin(holder);
    bench.ask(Request::End(holder, true));
    let add = || Request::Add(holder, [partition(5)].into());
    assert!(bench.ask(add()).is_none());
    bench.pass(PATIENCE_MS);
    assert_eq!(code(bench.replies.pop()), Some(ErrorCode::ConcurrentTransactions));
    assert!(bench.ask(add()).is_none());
    bench.deliver();
    assert_eq!((code(bench.replies.pop()), bench.state()), (None, Some("Ongoing")));
    assert_eq!(code(bench.ask(Request::Verify(holder, partition(5)))), None);
    assert_eq!(
        code(bench.ask(Request::Verify(holder, partition(0)))),
        Some(ErrorCode::InvalidTxnState)
    );
}

#[test]
fn a_time_out_counts_from_the_start_across_a_failover_and_fences_the_producer() {
    let mut bench = Bench::new();
    let holder = bench.init(None);
    bench.begin(holder);
    bench.pass(TIMEOUT_MS as u64 - 1);
    bench.fail_over();
    bench.pass(0);
    assert_eq!(bench.state(), Some("Ongoing"));
    bench.pass(1);
    assert!(matches!(bench.deliver()[..], [Marker { commits: false, epoch: 1, .. }, _]));
    assert_eq!(code(bench.ask(Request::End(holder, true))), Some(ErrorCode::ProducerFenced));
    assert_eq!(code(bench.try_init(Some(holder))), Some(ErrorCode::ProducerFenced));
}

#[test]
fn a_producer_may_raise_its_own_epoch_and_a_repeat_of_that_changes_nothing() {
    let mut bench = Bench::new();
    let first = bench.init(None);
    bench.begin(first);
    let second = bench.init(Some(first));
    assert_eq!(
        (second, bench.state()),
        (ProducerIdAndEpoch { epoch: 1, ..first }, Some("CompleteAbort"))
    );
    bench.begin(second);
    bench.fail_over();
    assert_eq!((bench.init(Some(first)), bench.state()), (second, Some("Ongoing")));
    assert!(bench.init(None).epoch > second.epoch);
    for zombie in [first, second] {
        assert_eq!(code(bench.try_init(Some(zombie))), Some(ErrorCode::ProducerFenced));
    }
}

#[test]
fn an_id_gets_a_new_producer_before_its_epochs_run_out() {
    for is_own in [false, true] {
        let mut bench = Bench::new();
        let last = ProducerIdAndEpoch { epoch: i16::MAX - 1, ..bench.init(None) };
        bench.coordinator.entries.get_mut("t").unwrap().holder = last;
        bench.begin(last);
        let next = bench.init(is_own.then_some(last));
        assert!(next.epoch == 0 && next.producer != last.producer);
        assert!(!is_own || bench.init(Some(last)) == next);
        assert_eq!(
            code(bench.ask(Request::End(last, true))),
            Some(ErrorCode::InvalidProducerIdMapping)
        );
    }
}

#[test]
fn only_an_idle_id_expires() {
    let mut bench = Bench::new();
    let (holder, week_ms) = (bench.init(None), bench.coordinator.config.id_expiration_ms as u64);
    bench.begin(holder);
    bench.ask(Request::End(holder, true));
    bench.pass(week_ms);
    assert_eq!(bench.state(), Some("PrepareCommit"));
    bench.deliver();
    bench.pass(week_ms - 1);
    assert_eq!(bench.state(), Some("CompleteCommit"));
    bench.pass(week_ms);
    bench.fail_over();
    assert_eq!(bench.state(), None);
}

#[test]
fn a_refusal_that_a_successor_might_not_share_waits_for_a_record() {
    let mut bench = Bench::new();
    let (over, present) = (bench.init(None), bench.init(None));
    let later = ProducerIdAndEpoch { epoch: present.epoch + 1, ..present };
    let mut records_for = |request| {
        let before = bench.log.len();
        assert!(code(bench.ask(request)).is_some());
        bench.log.len() - before
    };
    for (holder, records) in [(over, 0), (later, 1)] {
        let requests = [
            Request::Init { timeout_ms: TIMEOUT_MS, holder: Some(holder), fresh: ProducerId(99) },
            Request::Add(holder, [partition(0)].into()),
            Request::Verify(holder, partition(0)),
            Request::End(holder, true),
        ];
        assert_eq!(requests.map(&mut records_for), [records; 4]);
    }
    assert_eq!(records_for(Request::Verify(present, partition(0))), 1);
}
