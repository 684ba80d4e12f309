//! Produce. Batches are validated on the connection's shard, while they are hot in its CPU cache,
//! and then sent to their partitions' shards in request order.

use std::cell::{LazyCell, RefCell};
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse,
    TopicProduceResponse,
};
use penstock_config::TopicConfig;
use penstock_core::Millis;
use penstock_core::batch::{Batch, BatchError, Header, LogValidator, RecordFault, Sequenced};
use penstock_core::protocol::INTERNAL_TOPICS;
use penstock_protocol::CurrentLeader;
use smallvec::SmallVec;

use crate::api::prelude::*;
use crate::context::{AuthHelper, Context, Warning};
use crate::message::{
    Append, Appended, PartitionRequest, Pool, ReplyTo, ShardResponse, TxnVerification,
};
use crate::metrics::{Stage, Stopwatch};
use crate::view::Route;

/// A request that decompresses to more than this is validated on a worker thread, so that it stalls
/// no other connection.
const INLINE_WORK_BYTES: usize = 4 << 20;
/// A request larger than this goes to a worker thread too, since its checksums take milliseconds.
const INLINE_REQUEST_BYTES: usize = 16 << 20;

/// The most work that one request gets, as a multiple of what one batch may decompress to.
const MOST_WORK: usize = 8;
/// The most invalid records that one response names: as many as librdkafka puts in a batch.
const MOST_FAULTS_NAMED: usize = 10_000;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// One partition's batch, once it has been validated.
struct Validated {
    part: u32,
    route: Route,
    sequenced: Option<Sequenced>,
    batch: Result<Batch, BatchError>,
}

struct Unvalidated<C> {
    part: u32,
    route: Route,
    records: Bytes,
    config: C,
}

/// A produce request in progress. It holds nothing of its frame.
pub(crate) struct ProduceState {
    acks: i16,
    deadline_ms: Millis,
    transactional_id: Option<Arc<str>>,
    /// Whether a transactional batch adds its partition to the transaction (KIP-890).
    adds_partitions: bool,
    topics: SmallVec<[TopicKey; 1]>,
    parts: SmallVec<[Part; 1]>,
    missing: usize,
    is_offloaded: bool,
}

struct Part {
    topic: usize,
    index: i32,
    outcome: Option<Result<Appended, ApiError>>,
    records_at_fault: Vec<RecordFault>,
}

/// An error under `acks=0` closes the connection, which is the only way to tell the client.
pub(crate) struct CloseConnection;

impl Handler for ProduceRequest {
    const SHAPE: &'static [Field] = &[
        TEXT,
        INT16,
        INT32,
        Each(&Struct(&[until(12, &TEXT), since(13, &UUID), Each(&Struct(&[INT32, Blob]))])),
    ];
    /// Older librdkafka compresses only for a broker that lists v0, though it never sends that
    /// version.
    const ADVERTISED_FROM: i16 = 0;

    fn handle(self, call: &mut Call) -> Step {
        let (ctx, client, version) = (&mut *call.ctx, &*call.client, call.header.version);
        let mut produce = ProduceState {
            acks: self.acks,
            deadline_ms: ctx.now.steady_ms + self.timeout_ms.max(0) as u64,
            transactional_id: self
                .transactional_id
                .filter(|id| !id.is_empty())
                .map(|id| Arc::from(&**id)),
            adds_partitions: version >= 12 && ctx.view.image.serves_transactions_v2(),
            topics: SmallVec::new(),
            parts: SmallVec::new(),
            missing: 0,
            is_offloaded: false,
        };
        let mut unvalidated = SmallVec::<[_; 1]>::new();
        let may_transact = produce.transactional_id.as_ref().map_or(Ok(()), |id| {
            AuthHelper { ctx, client }
                .require(Operation::Write, (ResourceType::TransactionalId, id))
        });
        for topic in self.topic_data {
            let key = TopicKey::new(&topic.name, topic.topic_id, version >= 13);
            let permitted = may_transact
                .clone()
                .and_then(|()| AuthHelper { ctx, client }.require_topic(Operation::Write, &key));
            let found = ctx.view.topic(&key).and_then(|found| {
                match INTERNAL_TOPICS.contains(&&*found.topic.name) {
                    true => Err(ErrorCode::InvalidTopic),
                    false => Ok(found),
                }
            });
            for data in topic.partition_data {
                let (part, records) =
                    (produce.parts.len() as u32, data.records.unwrap_or_default());
                let routed = match self.acks {
                    -1..=1 => found.and_then(|found| Ok((found.route(data.index)?, &found.config))),
                    _ => Err(ErrorCode::InvalidRequiredAcks),
                };
                let outcome = match routed {
                    _ if let Err(refusal) = &permitted => Some(Err(refusal.clone())),
                    Ok((route, config)) => {
                        unvalidated.push(Unvalidated { part, route, records, config });
                        None
                    }
                    Err(code) => {
                        if let Some(batch) =
                            sequenced(&records).filter(|_| (-1..=1).contains(&self.acks))
                        {
                            let now_ms = ctx.now.steady_ms;
                            ctx.connection_rejections
                                .record(&key, data.index, &batch, code, now_ms);
                        }
                        Some(Err(unrouted(code)))
                    }
                };
                let topic = produce.topics.len();
                produce.parts.push(Part {
                    topic,
                    index: data.index,
                    outcome,
                    records_at_fault: Vec::new(),
                });
            }
            produce.topics.push(key);
        }
        produce.missing = unvalidated.len();

        let rules = (ctx.now.wall_ms, version >= 7, ctx.node.capacity.request_bytes);
        let is_small =
            unvalidated.iter().map(|one| one.records.len()).sum::<usize>() <= INLINE_REQUEST_BYTES;
        let inline =
            |scratch: &mut _| validate(&unvalidated, rules, Some(INLINE_WORK_BYTES), scratch);
        if let Some(batches) = is_small.then(|| SCRATCH.with_borrow_mut(inline)).flatten() {
            drop(unvalidated);
            produce.dispatch(batches, call.reply_to, ctx);
        } else {
            let own = |Unvalidated { part, route, records, config }| Unvalidated {
                part,
                route,
                records,
                config: Arc::clone(config),
            };
            let (unvalidated, reply_to): (Vec<_>, _) =
                (unvalidated.into_iter().map(own).collect(), call.reply_to);
            produce.is_offloaded = true;
            ctx.offload(Pool::Validation, reply_to, move || {
                let batches = validate(&unvalidated, rules, None, &mut Vec::new());
                Box::new(batches.expect("without a limit, every batch is validated").into_vec())
            });
        }
        Step::Produce(produce)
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

/// Returns `None` if validation takes more than `work_limit`. Without that limit, a generous one
/// applies, and the batches past it are rejected.
fn validate<C: std::borrow::Borrow<Arc<TopicConfig>>>(
    unvalidated: &[Unvalidated<C>],
    (wall_ms, allows_zstd, max_decompressed_bytes): (i64, bool, usize),
    work_limit: Option<usize>,
    scratch: &mut Vec<u8>,
) -> Option<SmallVec<[Validated; 1]>> {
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
    let validate = |Unvalidated { part, route, records, config }: &Unvalidated<C>| {
        let batch = validator.validate(records.clone(), &config.borrow().batch).and_then(|batch| {
            room = room
                .checked_sub(batch.size())
                .ok_or_else(|| too_large("recompressed, the request is too large"))?;
            Ok(batch)
        });
        let batch = match batch {
            Err(BatchError::TooMuchWork) if work_limit.is_some() => return None,
            Err(BatchError::TooMuchWork) => {
                Err(too_large("the request's batches together decompress to too much"))
            }
            other => other,
        };
        Some(Validated { part: *part, route: *route, sequenced: sequenced(records), batch })
    };
    unvalidated.iter().map(validate).collect()
}

impl ProduceState {
    pub fn partitions(&self) -> usize {
        self.parts.len()
    }

    /// While a worker thread validates this request, later requests must wait, or their batches
    /// would overtake this request's.
    pub fn is_offloaded(&self) -> bool {
        self.is_offloaded
    }

    pub fn is_complete(&self) -> bool {
        self.missing == 0
    }

    /// Sends each valid batch to the shard that owns its partition.
    fn dispatch(
        &mut self,
        batches: impl IntoIterator<Item = Validated>,
        reply_to: ReplyTo,
        ctx: &mut Context,
    ) {
        self.is_offloaded = false;
        for Validated { part, route, sequenced, batch } in batches {
            let Part { topic, index, records_at_fault, .. } = &mut self.parts[part as usize];
            let (topic, index, rejections) =
                (&self.topics[*topic], *index, &mut ctx.connection_rejections);
            match batch {
                Ok(batch) if batch.header.is_transactional() && self.transactional_id.is_none() => {
                    let cause =
                        "the batch is transactional, and its request names no transactional id";
                    let error = ErrorCode::TransactionalIdAuthorizationFailed.because(cause);
                    self.answer(part, Err(error));
                }
                Ok(batch) => {
                    let earlier_rejection = sequenced.and_then(|batch| {
                        rejections.earlier_rejection(topic, index, &batch, ctx.now.steady_ms)
                    });
                    let (waits_for_isr, deadline_ms) = (self.acks == -1, Some(self.deadline_ms));
                    let id =
                        self.transactional_id.as_ref().filter(|_| batch.header.is_transactional());
                    let verification =
                        id.map(|id| Box::new(TxnVerification { id: id.clone(), serial: None }));
                    let append = Append {
                        batch,
                        waits_for_isr,
                        deadline_ms,
                        earlier_rejection,
                        is_txn_v2: self.adds_partitions && id.is_some(),
                        verification,
                    };
                    let reply_to = ReplyTo { part, ..reply_to };
                    ctx.out.request(route, reply_to, PartitionRequest::Append(append));
                }
                Err(BatchError::Refused { error, records }) => {
                    // Clients retry a batch with either error, whole or split. The producer's later
                    // batches get the error that the log would give them if it knew the producer.
                    if let (Some(batch), ErrorCode::MessageTooLarge | ErrorCode::CorruptMessage) =
                        (sequenced, error.code)
                    {
                        let code = ErrorCode::OutOfOrderSequenceNumber;
                        rejections.record(topic, index, &batch, code, ctx.now.steady_ms);
                    }
                    *records_at_fault = records;
                    self.answer(part, Err(error));
                }
                Err(BatchError::TooMuchWork) => unreachable!("such a request is offloaded"),
            }
        }
    }

    /// Takes a partition's response, or the batches that a worker thread has validated.
    pub fn handle_response(
        &mut self,
        reply_to: ReplyTo,
        response: ShardResponse,
        stopwatch: &mut Stopwatch,
        ctx: &mut Context,
    ) {
        use ErrorCode::{NotEnoughReplicasAfterAppend, RequestTimedOut};
        let outcome = match response {
            ShardResponse::Appended(outcome) => outcome,
            ShardResponse::Job(batches) => {
                let mut batches: Box<Vec<Validated>> =
                    batches.downcast().expect("the job validates");
                batches.iter_mut().for_each(|batch| batch.route = ctx.view.current(batch.route));
                stopwatch.lap(Stage::Queue, ctx.now_us);
                return self.dispatch(*batches, reply_to, ctx);
            }
            _ => unreachable!("a produce only appends and validates"),
        };
        // A request's stages are those of the last of its batches to be answered.
        match &outcome {
            _ if self.missing > 1 => {}
            Ok(appended) => stopwatch.follow(&appended.timings, ctx.now_us),
            Err(ApiError { code: RequestTimedOut | NotEnoughReplicasAfterAppend, .. }) => {
                stopwatch.lap(Stage::Replication, ctx.now_us)
            }
            Err(_) => stopwatch.lap(Stage::Append, ctx.now_us),
        }
        self.answer(reply_to.part, outcome);
    }

    fn answer(&mut self, part: u32, outcome: Result<Appended, ApiError>) {
        self.parts[part as usize].outcome = Some(outcome);
        self.missing -= 1;
    }

    /// Returns `None` under `acks=0`, which has no response.
    pub fn respond(
        self,
        throttle_ms: i32,
        call: &mut Call,
    ) -> Result<Option<Step>, CloseConnection> {
        for part in &self.parts {
            if let Some(Err(error)) = &part.outcome {
                call.ctx.counts.error(ApiKey::Produce as i16, error.code);
            }
        }
        if self.acks == 0 {
            return self.log_losses(call.ctx).map(|()| None);
        }
        let (ctx, version) = (&*call.ctx, call.header.version);
        let newest_view = LazyCell::new(|| ctx.node.newest_view());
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
                    && let Some(next) = newest_view.current_leader(
                        (key, part.index),
                        error.code,
                        call.listener_name(),
                        ctx.me(),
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

    fn log_losses(&self, ctx: &mut Context) -> Result<(), CloseConnection> {
        let mut outcome = Ok(());
        for Part { topic, index, outcome: result, .. } in &self.parts {
            if let Some(Err(error)) = result {
                let (topic, code) = (&self.topics[*topic], error.code);
                let text = format_args!(
                    "dropped a batch for {topic}-{index} that was sent with acks=0, and closed its \
                     connection: {code:?}, {error}"
                );
                ctx.warn_throttled(Warning::LostProduce, text);
                outcome = Err(CloseConnection);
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
                    ErrorCode::TransactionAbortable if version < 11 => ErrorCode::InvalidTxnState,
                    code => code,
                };
                let at_fault = self.records_at_fault.iter().map(|fault| {
                    let record = BatchIndexAndErrorMessage::default().with_batch_index(fault.index);
                    record.with_batch_index_error_message(Some(fault.cause.into()))
                });
                response
                    .with_error_code(code.into())
                    .with_base_offset(-1)
                    .with_error_message(penstock_protocol::error_message(error))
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
        let endpoint = NodeEndpoint::default()
            .with_node_id(id)
            .with_host(penstock_protocol::text(&next.endpoint.host));
        let rack = next.broker.rack.as_deref().map(penstock_protocol::text);
        endpoints.push(endpoint.with_port(next.endpoint.port.into()).with_rack(rack));
    }
}
