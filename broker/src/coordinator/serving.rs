//! A loaded coordinator at work. Its records go to the log one batch at a time, under `acks=all`.
//!
//! A reply waits until the records made so far for its group or transactional id have committed, so
//! one group's stalled commit holds up no other. A reply that waits too long becomes an error,
//! while its records stay on their way to the log.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use penstock_coordinator::transactions::TxnMarker;
use penstock_coordinator::work::{self, Work};
use penstock_coordinator::{Job, Record, Reply, Token};
use penstock_core::batch::BatchBuilder;
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ApiError, Codec, ErrorCode, Millis};

use super::markers::Markers;
use super::respond;
use super::shard::PartitionHandle;
use super::state_machine::StateMachine;
use super::turn_budget::{SEND_WORK, TurnBudget};
use crate::context::{Context, Warning};
use crate::message::{Append, CoordinatorRequest, PartitionRequest, ReplyTo};

/// A batch takes no further record once it has this many bytes.
const BATCH_BYTES: usize = 512 << 10;
/// Requests are rejected while this much waits behind a batch that has yet to commit.
const MAX_UNSENT_BYTES: usize = 64 << 20;
/// The work of taking a request, apart from what the coordinator reports.
const REQUEST_WORK: Work = 2;

/// Requests that a coordinator has yet to handle, each with its deadline.
pub(super) type RequestQueue = VecDeque<(Millis, ReplyTo, CoordinatorRequest)>;

/// The hash of a group id or a transactional id. A collision only makes a reply wait longer.
type IdHash = u64;

pub(super) struct Serving {
    pub coordinator: StateMachine,
    /// Every request that has not been answered. One without an id concerns all groups.
    pending: BTreeMap<Token, (ReplyTo, Option<IdHash>)>,
    last_token: Token,
    unsent: VecDeque<Record>,
    unsent_bytes: usize,
    /// How many records have been sent to the log, and have committed, since the load.
    sent: usize,
    committed: usize,
    /// For each id with uncommitted records, how many records must commit to include its last.
    uncommitted: HashMap<IdHash, usize>,
    /// Replies and markers, each with how many records must have committed before it leaves.
    replies: BTreeMap<(usize, Token), Reply>,
    decided: VecDeque<(usize, TxnMarker)>,
    /// When each of `replies` times out.
    deadlines: VecDeque<(Millis, (usize, Token))>,
    markers: Markers,
    /// The coordinator's work that has yet to be taken from the shard's budget.
    unpaid: Work,
    /// Whether a batch, a reply or a marker was ready to leave when the budget ran out.
    is_behind: bool,
    /// While a tick is due, how many requests were queued before it. They go first, so that no
    /// member times out with its heartbeat in the queue.
    requests_before_tick: Option<usize>,
}

fn hash(id: &[u8]) -> IdHash {
    FixedState::default().hash_one(id)
}

fn size(record: &Record) -> usize {
    record.key.len() + record.value.as_ref().map_or(0, Vec::len)
}

impl Serving {
    /// The coordinator must have been started.
    pub fn new(coordinator: StateMachine, ctx: &mut Context) -> Self {
        let mut serving = Self {
            coordinator,
            pending: BTreeMap::new(),
            last_token: 0,
            unsent: VecDeque::new(),
            unsent_bytes: 0,
            sent: 0,
            committed: 0,
            uncommitted: HashMap::default(),
            replies: BTreeMap::new(),
            decided: VecDeque::new(),
            deadlines: VecDeque::new(),
            markers: Markers::default(),
            unpaid: 0,
            is_behind: false,
            requests_before_tick: None,
        };
        serving.collect(None, ctx);
        serving
    }

    fn handle(&mut self, reply_to: ReplyTo, request: CoordinatorRequest, ctx: &mut Context) {
        let (CoordinatorRequest::Group(id, _) | CoordinatorRequest::Transaction(id, _)) = &request;
        let id = (!id.is_empty()).then(|| hash(id.as_bytes()));
        self.last_token += 1;
        self.pending.insert(self.last_token, (reply_to, id));
        self.coordinator.handle(self.last_token, request, ctx);
        self.collect(id, ctx);
    }

    pub fn marker_answered(&mut self, rpc: u64, outcome: Result<(), ErrorCode>, ctx: &mut Context) {
        if let Some(marker) = self.markers.answered(rpc, outcome, ctx) {
            self.coordinator.marker_written(&marker, ctx);
            self.collect(None, ctx);
        }
    }

    pub fn job_returned(&mut self, job: Box<Job>, ctx: &mut Context) {
        self.coordinator.job_returned(job, ctx);
        self.collect(None, ctx);
    }

    /// Takes the coordinator's effects. `cause` is the id of the request that led to them.
    fn collect(&mut self, cause: Option<IdHash>, ctx: &mut Context) {
        let effects = self.coordinator.take_effects();
        if let Some(refusal) = effects.refusal {
            ctx.warn_throttled(Warning::Coordinator, format_args!("{refusal}"));
        }
        self.unpaid += effects.work;
        let made = self.sent + self.unsent.len() + effects.records.len();
        for record in effects.records {
            self.uncommitted.extend(record.id().map(hash).or(cause).map(|id| (id, made)));
            self.unsent_bytes += size(&record);
            self.unpaid += 1 + work::for_bytes(size(&record));
            self.unsent.push_back(record);
        }
        let deadline_ms = ctx.now.steady_ms + ctx.node.config.groups.commit_timeout_ms;
        for (token, reply) in effects.replies {
            let needed = |id| self.uncommitted.get(&id).copied().unwrap_or(0);
            let key = (self.pending[&token].1.map_or(made, needed), token);
            self.replies.insert(key, reply);
            self.deadlines.extend((key.0 > self.committed).then_some((deadline_ms, key)));
        }
        self.decided.extend(effects.markers.into_iter().map(|marker| (made, marker)));
    }

    pub fn committed(&mut self) {
        self.committed = self.sent;
        self.uncommitted.retain(|_, needed| *needed > self.committed);
        self.uncommitted.shrink_to(1024);
    }

    pub fn is_overloaded(&self) -> bool {
        self.sent > self.committed && self.unsent_bytes > MAX_UNSENT_BYTES
    }

    pub fn reject_all(&mut self, error: &ApiError, ctx: &mut Context) {
        std::mem::take(&mut self.pending)
            .into_values()
            .for_each(|(reply_to, _)| respond(reply_to, Err(error.clone()), ctx));
    }

    fn reply(&mut self, token: Token, reply: Reply, ctx: &mut Context) {
        respond(self.pending.remove(&token).expect("a request is answered once").0, reply, ctx);
    }

    /// Does what is due and handles the queued requests, as far as `budget` allows. Returns when
    /// there is more to do, apart from the queue.
    pub fn advance(
        &mut self,
        queue: &mut RequestQueue,
        handle: PartitionHandle,
        budget: &mut TurnBudget,
        ctx: &mut Context,
    ) -> Millis {
        let now_ms = ctx.now.steady_ms;
        budget.spend(std::mem::take(&mut self.unpaid));
        // What an earlier turn left goes first, so that new requests cannot starve it.
        if std::mem::take(&mut self.is_behind) {
            self.send(handle, budget, ctx);
        }
        if self.coordinator.next_deadline() <= now_ms {
            self.requests_before_tick.get_or_insert(queue.len());
        }
        while budget.has_room() {
            if self.requests_before_tick.take_if(|count| *count == 0 || queue.is_empty()).is_some()
            {
                self.coordinator.tick(ctx);
                self.collect(None, ctx);
            } else if let Some((_, reply_to, request)) = queue.pop_front() {
                self.requests_before_tick.iter_mut().for_each(|count| *count -= 1);
                self.handle(reply_to, request, ctx);
            } else {
                break;
            }
            budget.spend(REQUEST_WORK + std::mem::take(&mut self.unpaid));
        }
        self.send(handle, budget, ctx);
        while let Some((_, key)) =
            self.deadlines.pop_front_if(|(due, key)| *due <= now_ms || key.0 <= self.committed)
        {
            if key.0 > self.committed && self.replies.remove(&key).is_some() {
                let cause = "the followers of the coordinator's partition did not fetch in time";
                self.reply(key.1, Err(ErrorCode::CoordinatorNotAvailable.because(cause)), ctx);
            }
        }
        let deadlines = [
            self.markers.advance(handle, budget, ctx),
            self.deadlines.front().map(|it| it.0),
            self.is_behind.then_some(now_ms),
        ];
        deadlines.into_iter().flatten().fold(self.coordinator.next_deadline(), Millis::min)
    }

    /// Sends the next batch, and the replies and markers whose records have committed.
    fn send(&mut self, handle: PartitionHandle, budget: &mut TurnBudget, ctx: &mut Context) {
        let committed = self.committed;
        self.is_behind = loop {
            let has_batch = self.sent == committed && !self.unsent.is_empty();
            let has_reply = self.replies.first_key_value().is_some_and(|it| it.0.0 <= committed);
            let has_marker = self.decided.front().is_some_and(|first| first.0 <= committed);
            if !(has_batch || has_reply || has_marker) {
                break false;
            } else if !budget.has_room() {
                break true;
            } else if has_batch {
                self.append(handle, budget, ctx);
                continue;
            }
            if has_reply && let Some(((_, token), reply)) = self.replies.pop_first() {
                self.reply(token, reply, ctx);
                budget.spend(SEND_WORK);
            }
            if has_marker && let Some((_, marker)) = self.decided.pop_front() {
                self.markers.send(marker, 0, handle, ctx);
                budget.spend(SEND_WORK);
            }
        };
    }

    fn append(&mut self, handle: PartitionHandle, budget: &mut TurnBudget, ctx: &mut Context) {
        let (mut builder, mut bytes) = (BatchBuilder::default(), 0);
        while let Some(record) = self.unsent.pop_front_if(|_| bytes < BATCH_BYTES) {
            bytes += size(&record);
            builder = builder.record(ctx.now.wall_ms, Some(&record.key), record.value.as_deref());
            self.sent += 1;
        }
        self.unsent_bytes -= bytes;
        let codec = self.coordinator.codec(ctx);
        budget.spend(work::for_bytes(bytes) * if codec == Codec::None { 1 } else { 4 });
        let batch = builder.build(codec);
        let timeout_ms =
            is_removed(Rule::KeptCoordinator).then_some(ctx.node.config.groups.commit_timeout_ms);
        let deadline_ms = timeout_ms.map(|timeout_ms| ctx.now.steady_ms + timeout_ms);
        handle.send(PartitionRequest::Append(Append::acks_all(batch, deadline_ms)), ctx);
    }
}
