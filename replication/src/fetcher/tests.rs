use std::sync::Arc;

use kafka_protocol::messages::RequestHeader;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use penstock_core::Uuid;
use penstock_core::metadata::Broker;
use penstock_protocol::{decode, encode_response};

use super::*;

const LEADER: Source = Source { leader: NodeId(2), is_in_sync: true };
const TOPIC: TopicId = TopicId(Uuid([7; 16]));

#[derive(Debug, PartialEq)]
enum Sent {
    Connect,
    Close,
    Wakeup,
    /// The session's epoch, each partition with its offset, and the forgotten partitions.
    Fetch(i32, Vec<(i32, i64)>, Vec<i32>),
}

impl FetcherNetwork for Vec<Sent> {
    fn connect(&mut self, _: Source, _: &Endpoint) -> ConnectionId {
        self.push(Sent::Connect);
        ConnectionId(1)
    }

    fn send(&mut self, _: ConnectionId, frame: Bytes) {
        let mut body = frame.slice(4..);
        if body[4..8] == WAKEUP_ID.to_be_bytes() {
            return self.push(Sent::Wakeup);
        }
        decode::<RequestHeader>(&mut body, 2).unwrap();
        let request: FetchRequest = decode(&mut body, FETCH_VERSION).unwrap();
        let listed = request.topics.iter().flat_map(|topic| &topic.partitions);
        let listed = listed.map(|it| (it.partition, it.fetch_offset)).collect();
        let forgotten = request.forgotten_topics_data.into_iter().flat_map(|it| it.partitions);
        self.push(Sent::Fetch(request.session_epoch, listed, forgotten.collect()));
    }

    fn close(&mut self, _: ConnectionId) {
        self.push(Sent::Close);
    }
}

struct Rig {
    fetchers: Fetchers<u8>,
    config: NodeConfig,
    image: Image,
    now_ms: Millis,
    sent: Vec<Sent>,
}

fn at(offset: i64) -> FetchState {
    let epoch = LeaderEpoch(0);
    let (offset, log_start) = (Offset(offset), Offset(0));
    FetchState::At(FetchPosition { offset, last_epoch: epoch, leader_epoch: epoch, log_start })
}

fn id(index: i32) -> PartitionId {
    PartitionId { topic: TOPIC, index }
}

impl Rig {
    /// Partitions 0 and 1 are at offsets 10 and 20, and their first fetch is in flight.
    fn fetching() -> Self {
        let config = NodeConfig::from_pairs(&[]).unwrap();
        let (fetchers, image, now_ms, sent) = Default::default();
        let mut rig = Self { fetchers, config, image, now_ms, sent };
        rig.register(1);
        rig.fetchers.set(LEADER, id(0), 0, at(10));
        rig.fetchers.set(LEADER, id(1), 0, at(20));
        assert_eq!(rig.advance(), [Sent::Connect]);
        assert_eq!(rig.connect(), [Sent::Fetch(0, vec![(0, 10), (1, 20)], vec![])]);
        rig
    }

    fn register(&mut self, epoch: i64) {
        let endpoint = Endpoint { host: "leader".into(), port: 9092 };
        let broker = Broker {
            id: LEADER.leader,
            epoch: BrokerEpoch(epoch),
            endpoints: [("B".into(), endpoint)].into(),
            inter_broker_listener: "B".into(),
            ..Broker::default()
        };
        self.image.brokers.insert(LEADER.leader, Arc::new(broker));
    }

    fn with<T>(&mut self, act: impl FnOnce(&mut Fetchers<u8>, &mut FetcherContext) -> T) -> T {
        let Self { fetchers, config, image, now_ms, sent } = self;
        let (cluster_id, broker_epoch, now_ms) = ("cluster", None, *now_ms);
        let mut ctx = FetcherContext {
            config,
            cluster_id,
            image,
            broker_epoch,
            now_ms,
            network: sent,
            failures: &mut BTreeMap::new(),
        };
        act(fetchers, &mut ctx)
    }

    fn advance(&mut self) -> Vec<Sent> {
        self.with(|fetchers, ctx| fetchers.advance(ctx));
        std::mem::take(&mut self.sent)
    }

    fn connect(&mut self) -> Vec<Sent> {
        self.with(|fetchers, ctx| fetchers.connected(LEADER, ctx));
        self.advance()
    }

    fn await_deadline(&mut self) -> Vec<Sent> {
        self.now_ms = self.fetchers.next_deadline().unwrap();
        self.advance()
    }

    /// Returns each partition that is handed on, with the offset that was asked for.
    fn respond(&mut self, error_code: i16, indexes: &[i32]) -> Vec<(i32, i64)> {
        let partitions =
            indexes.iter().map(|it| PartitionData::default().with_partition_index(*it));
        let topic = FetchableTopicResponse::default()
            .with_topic_id(TOPIC.0.into())
            .with_partitions(partitions.collect());
        let response = FetchResponse::default().with_error_code(error_code).with_session_id(5);
        let frame = encode_response(&response.with_responses(vec![topic]), FETCH_VERSION, FETCH_ID);
        let body = frame.unwrap().slice(4..);
        let fetched = self.with(|fetchers, ctx| fetchers.handle_frame(LEADER, body, ctx));
        fetched.iter().map(|(id, fetched)| (id.index, fetched.position.offset.0)).collect()
    }
}

#[test]
fn the_next_fetch_waits_for_writes_and_lists_only_what_has_changed() {
    let mut rig = Rig::fetching();
    assert_eq!(rig.respond(0, &[1, 9]), [(1, 20)]);
    rig.fetchers.set(LEADER, id(1), 0, FetchState::Writing);
    assert_eq!(rig.advance(), []);
    rig.fetchers.set(LEADER, id(1), 0, at(25));
    assert_eq!(rig.advance(), [Sent::Fetch(1, vec![(1, 25)], vec![])]);
    rig.respond(0, &[]);
    rig.fetchers.set(LEADER, id(0), 0, FetchState::Paused);
    assert_eq!(rig.advance(), [Sent::Fetch(2, vec![], vec![0])]);
}

#[test]
fn a_write_that_hangs_delays_only_one_fetch_of_the_other_partitions() {
    let mut rig = Rig::fetching();
    rig.respond(0, &[1]);
    rig.fetchers.set(LEADER, id(1), 0, FetchState::Writing);
    assert_eq!(rig.advance(), []);
    assert_eq!(rig.await_deadline(), [Sent::Fetch(1, vec![], vec![1])]);
    assert_eq!(rig.now_ms, WRITE_WAIT_MS);
    rig.respond(0, &[]);
    assert_eq!(rig.advance(), [Sent::Fetch(2, vec![], vec![])]);
    rig.fetchers.set(LEADER, id(1), 0, at(25));
    assert_eq!(rig.advance(), [Sent::Wakeup]);
}

#[test]
fn a_replica_that_is_catching_up_has_a_connection_of_its_own() {
    let mut rig = Rig::fetching();
    rig.fetchers.set(Source { is_in_sync: false, ..LEADER }, id(2), 0, at(0));
    assert_eq!(rig.advance(), [Sent::Connect]);
    rig.respond(0, &[]);
    assert_eq!(rig.advance(), [Sent::Fetch(1, vec![], vec![])]);
}

#[test]
fn a_new_partition_ends_the_long_poll_with_one_wakeup() {
    let mut rig = Rig::fetching();
    rig.fetchers.set(LEADER, id(2), 0, at(0));
    assert_eq!(rig.advance(), [Sent::Wakeup]);
    rig.fetchers.set(LEADER, id(3), 0, at(0));
    assert_eq!(rig.advance(), []);
    rig.respond(0, &[]);
    assert_eq!(rig.advance(), [Sent::Fetch(1, vec![(2, 0), (3, 0)], vec![])]);
}

#[test]
fn a_timeout_or_a_lost_session_leads_to_a_new_connection_and_a_full_fetch() {
    let full = [Sent::Fetch(0, vec![(0, 10), (1, 20)], vec![])];
    let mut rig = Rig::fetching();
    assert_eq!(rig.await_deadline(), [Sent::Close]);
    assert_eq!(rig.await_deadline(), [Sent::Connect]);
    assert_eq!(rig.connect(), full);
    assert_eq!(rig.respond(ErrorCode::FetchSessionIdNotFound.into(), &[0]), []);
    assert_eq!(rig.await_deadline(), [Sent::Close, Sent::Connect]);
    assert_eq!(rig.connect(), full);
}

#[test]
fn only_lasting_failures_are_logged_and_a_restarted_leader_is_dialled_at_once() {
    let mut rig = Rig::fetching();
    for failures in 1..=QUIET_FAILURES + 1 {
        rig.with(|fetchers, ctx| fetchers.fail(LEADER, &"refused", ctx));
        assert_eq!(rig.fetchers.warnings.len(), usize::from(failures > QUIET_FAILURES));
    }
    assert_eq!(rig.advance(), [Sent::Close]);
    rig.register(2);
    assert_eq!(rig.advance(), [Sent::Connect]);
}

#[test]
fn a_removed_replica_does_not_take_its_successor_out_of_the_session() {
    let mut rig = Rig::fetching();
    rig.fetchers.set(LEADER, id(0), 1, at(10));
    (0..2).for_each(|index| rig.fetchers.remove(LEADER, id(index), 0));
    assert_eq!(rig.advance(), []);
    rig.fetchers.remove(LEADER, id(0), 1);
    assert_eq!(rig.advance(), [Sent::Close]);
}
