//! Produce: batches are checked on the connection's shard, while they are hot in its cache, and
//! then sent to their partitions' owners in request order.

use std::cell::RefCell;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse,
    TopicProduceResponse,
};
use kafka_protocol::messages::{ApiKey, ProduceRequest, ProduceResponse};
use penstock_config::TopicConfig;
use penstock_core::access::{Operation, ResourceType};
use penstock_core::batch::{Batch, BatchError, Header, LogValidator, RecordFault, Sequenced};
use penstock_core::protocol::INTERNAL_TOPICS;
use penstock_core::{ApiError, ErrorCode, Millis};
use smallvec::SmallVec;

use super::{Call, Handler, Step};
use crate::Lane;
use crate::message::{Append, Appended, Ask, Claim, Ticket, Work};
use crate::metrics::{Micros, Stage, Stopwatch};
use crate::shard::{Env, Guard};
use crate::view::Route;
use penstock_protocol as wire;
use penstock_protocol::TopicKey;
use penstock_protocol::fetch_response::CurrentLeader;
use penstock_protocol::shape::Field::{Blob, Each, Struct};
use penstock_protocol::shape::{Field, INT16, INT32, TEXT, UUID, since, until};

/// A request that decompresses to more is checked by a helper, so that it stalls nobody else.
const INLINE_WORK_BYTES: usize = 4 << 20;
/// So is one whose checksums alone would take milliseconds.
const INLINE_REQUEST_BYTES: usize = 16 << 20;

/// The most work that one request gets, as a multiple of what one batch may decompress to.
const MOST_WORK: usize = 8;
/// The most refused records that one response names: as many as librdkafka puts in a batch.
const MOST_FAULTS_NAMED: usize = 10_000;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// One partition's batch, once it has been checked.
pub(crate) struct Admitted {
    part: u32,
    route: Route,
    sequenced: Option<Sequenced>,
    batch: Result<Batch, BatchError>,
}

struct Unchecked<C> {
    part: u32,
    route: Route,
    records: Bytes,
    config: C,
}

/// A produce request in progress. It holds nothing of its frame.
pub(crate) struct Producing {
    acks: i16,
    deadline_ms: Millis,
    transactional_id: Option<Arc<str>>,
    topics: SmallVec<[TopicKey; 1]>,
    parts: SmallVec<[Part; 1]>,
    missing: usize,
    is_with_helper: bool,
}

struct Part {
    topic: usize,
    index: i32,
    outcome: Option<Result<Appended, ApiError>>,
    records_at_fault: Vec<RecordFault>,
}

/// An error under `acks=0` closes the connection, which is the only way to tell the client.
pub(crate) struct Unheard;

impl Handler for ProduceRequest {
    const SHAPE: &'static [Field] = &[
        TEXT,
        INT16,
        INT32,
        Each(&Struct(&[until(12, &TEXT), since(13, &UUID), Each(&Struct(&[INT32, Blob]))])),
    ];
    /// Older librdkafka compresses only for a broker that lists v0, though it never sends it.
    const ADVERTISED_FROM: i16 = 0;

    fn handle(self, call: &mut Call) -> Step {
        let (env, origin, version) = (&mut *call.env, &*call.origin, call.header.version);
        let mut producing = Producing {
            acks: self.acks,
            deadline_ms: env.now.steady_ms + self.timeout_ms.max(0) as u64,
            transactional_id: self
                .transactional_id
                .filter(|id| !id.is_empty())
                .map(|id| Arc::from(&**id)),
            topics: SmallVec::new(),
            parts: SmallVec::new(),
            missing: 0,
            is_with_helper: false,
        };
        let mut unchecked = SmallVec::<[_; 1]>::new();
        let may_transact = producing.transactional_id.as_ref().map_or(Ok(()), |id| {
            Guard { env, origin }.require(Operation::Write, (ResourceType::TransactionalId, id))
        });
        for topic in self.topic_data {
            let key = TopicKey::new(&topic.name, topic.topic_id, version >= 13);
            let permitted = may_transact
                .clone()
                .and_then(|()| Guard { env, origin }.require_topic(Operation::Write, &key));
            let found = env.view.topic(&key).and_then(|found| {
                match INTERNAL_TOPICS.contains(&&*found.topic.name) {
                    true => Err(ErrorCode::InvalidTopic),
                    false => Ok(found),
                }
            });
            for data in topic.partition_data {
                let (part, records) =
                    (producing.parts.len() as u32, data.records.unwrap_or_default());
                let routed = match self.acks {
                    -1..=1 => found.and_then(|found| Ok((found.route(data.index)?, &found.config))),
                    _ => Err(ErrorCode::InvalidRequiredAcks),
                };
                let outcome = match routed {
                    _ if let Err(refusal) = &permitted => Some(Err(refusal.clone())),
                    Ok((route, config)) => {
                        unchecked.push(Unchecked { part, route, records, config });
                        None
                    }
                    Err(code) => {
                        if let Some(batch) =
                            sequenced(&records).filter(|_| (-1..=1).contains(&self.acks))
                        {
                            env.early_refusals.note(
                                &key,
                                data.index,
                                &batch,
                                code,
                                env.now.steady_ms,
                            );
                        }
                        Some(Err(unrouted(code)))
                    }
                };
                let topic = producing.topics.len();
                producing.parts.push(Part {
                    topic,
                    index: data.index,
                    outcome,
                    records_at_fault: Vec::new(),
                });
            }
            producing.topics.push(key);
        }
        producing.missing = unchecked.len();

        let rules = (env.now.wall_ms, version >= 7, env.node.capacity.request_bytes);
        let is_small =
            unchecked.iter().map(|one| one.records.len()).sum::<usize>() <= INLINE_REQUEST_BYTES;
        let inline =
            |scratch: &mut _| validate(&unchecked, rules, Some(INLINE_WORK_BYTES), scratch);
        if let Some(batches) = is_small.then(|| SCRATCH.with_borrow_mut(inline)).flatten() {
            drop(unchecked);
            producing.dispatch(batches, call.ticket, env);
        } else {
            let own = |Unchecked { part, route, records, config }| Unchecked {
                part,
                route,
                records,
                config: Arc::clone(config),
            };
            let (unchecked, ticket): (Vec<_>, _) =
                (unchecked.into_iter().map(own).collect(), call.ticket);
            producing.is_with_helper = true;
            env.run(Lane::Checking, move || {
                let batches = validate(&unchecked, rules, None, &mut Vec::new());
                Work::Admitted(
                    ticket,
                    batches.expect("a helper gives every batch a verdict").into_vec(),
                )
            });
        }
        Step::Produce(producing)
    }
}

fn sequenced(records: &[u8]) -> Option<Sequenced> {
    Header::read(records).ok()??.sequenced()
}

fn too_large(cause: &str) -> BatchError {
    BatchError::Refused { error: ErrorCode::MessageTooLarge.because(cause), records: Vec::new() }
}

fn unrouted(code: ErrorCode) -> ApiError {
    code.because(match code {
        ErrorCode::InvalidRequiredAcks => "acks must be 0, 1 or -1 (all)",
        ErrorCode::InvalidTopic => "only the broker writes to its internal topics",
        ErrorCode::NotLeaderOrFollower => "this node has no replica of the partition",
        _ => "there is no such topic or partition",
    })
}

/// `None` if it takes more than `work_limit`. Without one, a generous limit refuses what is past it.
fn validate<C: std::borrow::Borrow<Arc<TopicConfig>>>(
    unchecked: &[Unchecked<C>],
    (wall_ms, allows_zstd, max_decompressed_bytes): (i64, bool, usize),
    work_limit: Option<usize>,
    scratch: &mut Vec<u8>,
) -> Option<SmallVec<[Admitted; 1]>> {
    let work_left = work_limit
        .unwrap_or(max_decompressed_bytes.saturating_mul(MOST_WORK).max(INLINE_WORK_BYTES << 6));
    let mut validator = LogValidator {
        wall_ms,
        allows_zstd,
        max_decompressed_bytes,
        work_left,
        faults_left: MOST_FAULTS_NAMED,
        scratch,
    };
    // A request may grow by recompression, but not past what it could have been sent as.
    let mut room = max_decompressed_bytes;
    let validate = |Unchecked { part, route, records, config }: &Unchecked<C>| {
        let batch = validator.validate(records.clone(), &config.borrow().batch_config()).and_then(
            |batch| {
                room = room
                    .checked_sub(batch.size())
                    .ok_or_else(|| too_large("recompressed, the request is too large"))?;
                Ok(batch)
            },
        );
        let batch = match batch {
            Err(BatchError::TooMuchWork) if work_limit.is_some() => return None,
            Err(BatchError::TooMuchWork) => {
                Err(too_large("the request's batches together decompress to too much"))
            }
            other => other,
        };
        Some(Admitted { part: *part, route: *route, sequenced: sequenced(records), batch })
    };
    unchecked.iter().map(validate).collect()
}

impl Producing {
    pub fn partitions(&self) -> usize {
        self.parts.len()
    }

    /// The requests behind it must wait, or their batches would overtake its own.
    pub fn is_with_helper(&self) -> bool {
        self.is_with_helper
    }

    pub fn is_complete(&self) -> bool {
        self.missing == 0
    }

    pub fn dispatch(
        &mut self,
        batches: impl IntoIterator<Item = Admitted>,
        ticket: Ticket,
        env: &mut Env,
    ) {
        self.is_with_helper = false;
        for Admitted { part, route, sequenced, batch } in batches {
            let Part { topic, index, records_at_fault, .. } = &mut self.parts[part as usize];
            let (topic, index, refusals) = (&self.topics[*topic], *index, &mut env.early_refusals);
            match batch {
                Ok(batch) if batch.header.is_transactional() && self.transactional_id.is_none() => {
                    let cause =
                        "the batch is transactional, and its request names no transactional id";
                    self.answer(
                        part,
                        Err(ErrorCode::TransactionalIdAuthorizationFailed.because(cause)),
                    );
                }
                Ok(batch) => {
                    let behind_refusal = sequenced.and_then(|batch| {
                        refusals.overtaken(topic, index, &batch, env.now.steady_ms)
                    });
                    let (waits_for_isr, deadline_ms) = (self.acks == -1, self.deadline_ms);
                    let id =
                        self.transactional_id.as_ref().filter(|_| batch.header.is_transactional());
                    let claim = id.map(|id| Box::new(Claim { id: id.clone(), serial: None }));
                    let append =
                        Append { batch, waits_for_isr, deadline_ms, behind_refusal, claim };
                    env.out.ask(route, Ticket { part, ..ticket }, Ask::Append(append));
                }
                Err(BatchError::Refused { error, records }) => {
                    // Clients send these again, split or whole. Those behind get the code that a
                    // producer known to the log would.
                    if let (Some(batch), ErrorCode::MessageTooLarge | ErrorCode::CorruptMessage) =
                        (sequenced, error.code)
                    {
                        let code = ErrorCode::OutOfOrderSequenceNumber;
                        refusals.note(topic, index, &batch, code, env.now.steady_ms);
                    }
                    *records_at_fault = records;
                    self.answer(part, Err(error));
                }
                Err(BatchError::TooMuchWork) => unreachable!("it went to a helper"),
            }
        }
    }

    /// A request's stages are those of the last of its batches to be answered.
    pub fn time(&self, outcome: &Result<Appended, ApiError>, watch: &mut Stopwatch, now: Micros) {
        use ErrorCode::{NotEnoughReplicasAfterAppend, RequestTimedOut};
        match outcome {
            _ if self.missing > 1 => {}
            Ok(appended) => watch.follow(&appended.passage, now),
            Err(ApiError { code: RequestTimedOut | NotEnoughReplicasAfterAppend, .. }) => {
                watch.lap(Stage::Replication, now)
            }
            Err(_) => watch.lap(Stage::Append, now),
        }
    }

    pub fn answer(&mut self, part: u32, outcome: Result<Appended, ApiError>) {
        self.parts[part as usize].outcome = Some(outcome);
        self.missing -= 1;
    }

    /// `None` under `acks=0`.
    pub fn respond(self, throttle_ms: i32, call: &mut Call) -> Result<Option<Step>, Unheard> {
        for part in &self.parts {
            if let Some(Err(error)) = &part.outcome {
                call.env.counts.error(ApiKey::Produce as i16, error.code);
            }
        }
        if self.acks == 0 {
            return self.log_losses(call.env).map(|()| None);
        }
        let (env, version) = (&*call.env, call.header.version);
        let (mut response, mut parts) = (ProduceResponse::default(), self.parts.iter().peekable());
        for (place, key) in self.topics.iter().enumerate() {
            let mut topic = match key {
                TopicKey::Name(name) => {
                    TopicProduceResponse::default().with_name(name.clone().into())
                }
                TopicKey::Id(id) => TopicProduceResponse::default().with_topic_id(id.0.into()),
            };
            while let Some(part) = parts.next_if(|part| part.topic == place) {
                let mut answer = part.response(version);
                if let Some(Err(error)) = &part.outcome
                    && let Some(next) = env.newest_view.current_leader(
                        (key, part.index),
                        error.code,
                        call.listener_name(),
                        env.me(),
                    )
                {
                    point_to(next, &mut answer, &mut response.node_endpoints);
                }
                topic.partition_responses.push(answer);
            }
            response.responses.push(topic);
        }
        Ok(Some(call.reply(&response.with_throttle_time_ms(throttle_ms))))
    }

    fn log_losses(&self, env: &mut Env) -> Result<(), Unheard> {
        let mut outcome = Ok(());
        for Part { topic, index, outcome: result, .. } in &self.parts {
            if let Some(Err(error)) = result {
                let (topic, code) = (&self.topics[*topic], error.code);
                env.complain(
                    |log| &mut log.lost_produces,
                    format_args!(
                        "dropped a batch for {topic}-{index} that was sent with acks=0, and closed \
                         its connection: {code:?}, {error}"
                    ),
                );
                outcome = Err(Unheard);
            }
        }
        outcome
    }
}

impl Part {
    fn response(&self, version: i16) -> PartitionProduceResponse {
        let response = PartitionProduceResponse::default().with_index(self.index);
        match self.outcome.as_ref().expect("every partition has been answered") {
            Ok(appended) => response
                .with_base_offset(appended.base_offset.0)
                .with_log_append_time_ms(appended.log_append_time)
                .with_log_start_offset(appended.log_start.0),
            Err(error) => {
                let code = match error.code {
                    ErrorCode::KafkaStorageError if version < 4 => ErrorCode::NotLeaderOrFollower,
                    code => code,
                };
                let at_fault = self.records_at_fault.iter().map(|fault| {
                    let record = BatchIndexAndErrorMessage::default().with_batch_index(fault.index);
                    record.with_batch_index_error_message(Some(fault.cause.into()))
                });
                response
                    .with_error_code(code.into())
                    .with_base_offset(-1)
                    .with_error_message(wire::error_message(error))
                    .with_record_errors(at_fault.collect())
            }
        }
    }
}

fn point_to(
    next: CurrentLeader,
    answer: &mut PartitionProduceResponse,
    endpoints: &mut Vec<NodeEndpoint>,
) {
    let id = next.broker.id.0.into();
    answer.current_leader =
        LeaderIdAndEpoch::default().with_leader_id(id).with_leader_epoch(next.epoch.0);
    if endpoints.iter().all(|endpoint| endpoint.node_id != id) {
        let endpoint =
            NodeEndpoint::default().with_node_id(id).with_host(wire::text(&next.endpoint.host));
        let rack = next.broker.rack.as_deref().map(wire::text);
        endpoints.push(endpoint.with_port(next.endpoint.port.into()).with_rack(rack));
    }
}
