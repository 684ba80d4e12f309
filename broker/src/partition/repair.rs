//! Repairs a log's damaged ranges from the other replicas, and serves their repairs.
//!
//! A damaged replica stays in the ISR, since it may hold the only intact copy of what is damaged
//! elsewhere. A round tries each range once, asking one replica after another. If ranges remain
//! after several rounds though the leader is intact, the whole log is replicated again.

use std::collections::VecDeque;
use std::ops::Range;

use penstock_core::metadata::FeatureLevel;
use penstock_core::{ApiError, ErrorCode, Millis, NodeId, Offset};
use penstock_replication::{RangeStatus, RepairRequest, RepairResponse};
use penstock_storage::log::{Excerpt, LostRange, Patch, Repair};
use penstock_storage::{Result, StorageError};

use super::scrub::Scrubbing;
use super::storage::{Storage, end_of};
use super::{Replica, Role};
use crate::context::{Context, Warning};
use crate::message::{Pool, QueryOutcome, QueryResult, ReplicaJobResult, ReplyTo, ShardResponse};

const FIRST_PAUSE_MS: Millis = 100;
const LONGEST_PAUSE_MS: Millis = 10_000;
/// After this many rounds that leave damage though the leader is intact, the whole log is
/// replicated again.
const MAX_STUCK_ROUNDS: u32 = 4;
/// The most repair RPCs that a shard has in flight. Each response may take a mebibyte of the shared
/// connection.
const MAX_RPCS_IN_FLIGHT: usize = 4;

/// The state of a replica's repairs, which exists only while its log has damage.
#[derive(Default)]
pub(super) struct Repairs {
    attempt: Option<Attempt>,
    round: Round,
    failed_rounds: u32,
    /// How many of the failed rounds asked an intact leader.
    stuck_rounds: u32,
    resume_ms: Millis,
    /// The ranges that every other replica has said it lacks.
    lost: Vec<Range<Offset>>,
    /// The replicas that have sent batches which differ from the damaged ones.
    mismatched: Vec<NodeId>,
}

#[derive(Default)]
struct Round {
    /// The ranges that end at or below this offset have been tried.
    reached: Offset,
    /// The segment that has been patched, and is yet to be scrubbed again.
    patched: Option<Offset>,
    has_patched: bool,
    /// The replicas that have said that they know of no damage of their own.
    intact: Vec<NodeId>,
    /// A patch could not be written, for a cause that would also stop a fresh replica.
    is_unwritable: bool,
}

/// The repair of one range.
struct Attempt {
    repair: Repair,
    step: Step,
    /// The replicas that have not been asked for the next offset.
    unasked: VecDeque<NodeId>,
    /// The replicas that did not respond, or that hold other batches. They are not asked again.
    skipped: Vec<NodeId>,
    /// The lowest offset at which a replica's own damage ends.
    resumes_at: Option<Offset>,
    has_patched: bool,
}

enum Step {
    Ask,
    /// The RPC with this number is in flight.
    Asking(u64),
    Write(Box<Patch>),
    /// A worker thread is writing a patch, or checking the range again.
    Working,
}

/// Whether no replica has the offset intact.
pub(super) fn is_lost(repairs: &Option<Box<Repairs>>, offset: Offset) -> bool {
    repairs.iter().flat_map(|repairs| &repairs.lost).any(|lost| lost.contains(&offset))
}

/// What a producer is told of a batch that was lost before it could be acknowledged.
pub(super) fn lost_batch() -> ApiError {
    ErrorCode::CorruptMessage
        .because("the batch was damaged on the leader's disk, and no replica has it")
}

impl Replica {
    /// Starts whatever the log's faults call for.
    #[inline]
    pub(super) fn advance_repair(&mut self, ctx: &mut Context) {
        let is_scrubbing = matches!(self.scrubbing, Scrubbing::Ready(_));
        if is_scrubbing || self.repairs.is_some() || self.log().is_some_and(|log| log.has_faults())
        {
            self.handle_faults(ctx);
        }
    }

    fn handle_faults(&mut self, ctx: &mut Context) {
        if !self.allows_jobs() {
            return;
        }
        self.scrub_urgently(ctx);
        let is_idle = self.is_idle() && self.compacting.is_none();
        let Storage::Open(log) = &self.storage else { return };
        if log.needs_rebuild() && is_idle {
            return self.start_rebuild(ctx);
        }
        if self.repairs.as_ref().is_some_and(|repairs| repairs.attempt.is_some()) {
            return self.continue_attempt(ctx);
        }
        if log.damage().next().is_none() {
            self.repairs = None;
            return;
        }
        let repairs = self.repairs.get_or_insert_default();
        let is_between_rounds = repairs.round.reached == Offset(0);
        if repairs.resume_ms <= ctx.now.steady_ms && !(is_between_rounds && log.has_suspects()) {
            self.start_attempt(ctx);
        }
    }

    fn other_replicas(&self, ctx: &Context) -> impl Iterator<Item = NodeId> {
        let (state, me) = (&self.state, ctx.me());
        let out_of_sync = state.replicas.iter().filter(|node| !state.isr.contains(node));
        state.isr.iter().chain(out_of_sync).copied().filter(move |node| *node != me)
    }

    fn start_attempt(&mut self, ctx: &mut Context) {
        let unasked = self.other_replicas(ctx).collect();
        let (Some(repairs), Storage::Open(log)) = (&mut self.repairs, &mut self.storage) else {
            return;
        };
        let next = log.repair(repairs.round.reached);
        let segment = next.as_ref().map(|(repair, _)| repair.segment());
        if let Some(patched) = repairs.round.patched.take_if(|patched| Some(*patched) != segment) {
            log.scrub_again(patched);
        }
        let Some((repair, recheck)) = next else { return self.end_round(ctx) };
        repairs.round.reached = repair.offsets().end;
        repairs.attempt = Some(Attempt {
            repair,
            step: Step::Working,
            unasked,
            skipped: Vec::new(),
            resumes_at: None,
            has_patched: false,
        });
        self.run(Pool::Background, ctx, move || ReplicaJobResult::Rechecked(recheck.run()));
    }

    pub(super) fn rechecked(&mut self, is_intact: bool) {
        let Some(repairs) = &mut self.repairs else { return };
        let Some(attempt) = &mut repairs.attempt else { return };
        attempt.step = Step::Ask;
        if is_intact {
            repairs.round.patched = Some(attempt.repair.segment());
        }
    }

    fn continue_attempt(&mut self, ctx: &mut Context) {
        let others: Vec<_> = self.other_replicas(ctx).collect();
        let is_checkpoint_syncing = self.is_checkpoint_syncing();
        let (Some(repairs), Storage::Open(log)) = (&mut self.repairs, &self.storage) else {
            return;
        };
        let Some(attempt) = &mut repairs.attempt else { return };
        match std::mem::replace(&mut attempt.step, Step::Working) {
            step @ (Step::Asking(_) | Step::Working) => attempt.step = step,
            _ if !log.needs(&attempt.repair) => self.end_attempt(ctx),
            // A round of compaction that began before the damage was known may replace the file.
            step @ Step::Write(_)
                if self.compacting.is_some() || log.is_swapping() || is_checkpoint_syncing =>
            {
                attempt.step = step;
            }
            Step::Write(patch) => {
                self.run(Pool::Background, ctx, move || ReplicaJobResult::Patched(patch.run()));
            }
            Step::Ask if ctx.repair_rpcs_in_flight >= MAX_RPCS_IN_FLIGHT => {
                (attempt.step, repairs.resume_ms) = (Step::Ask, ctx.now.steady_ms + FIRST_PAUSE_MS);
            }
            Step::Ask => match attempt.next_request(&others, ctx) {
                Some((node, offsets)) => {
                    let request = RepairRequest::Excerpt(offsets);
                    attempt.step =
                        Step::Asking(ctx.send_repair_rpc(self.slot, self.id, node, request));
                }
                None => self.end_attempt(ctx),
            },
        }
    }

    /// Takes the outcome of this replica's repair RPC.
    pub fn repair_answered(
        &mut self,
        rpc: u64,
        response: std::result::Result<Box<RepairResponse>, ErrorCode>,
        ctx: &mut Context,
    ) {
        let others: Vec<_> = self.other_replicas(ctx).collect();
        let repairs = self.repairs.as_deref_mut();
        let Some(Repairs { attempt: Some(attempt), round, mismatched, .. }) =
            repairs.filter(|repairs| {
                let attempt = repairs.attempt.as_ref();
                attempt.is_some_and(|it| matches!(it.step, Step::Asking(n) if n == rpc))
            })
        else {
            self.inquiry_answered(rpc, response.as_deref().ok());
            return self.leader_rechecked(rpc, response.ok().as_deref(), ctx);
        };
        attempt.step = Step::Ask;
        let node = attempt.unasked.pop_front().expect("the first was asked");
        let (Ok(response), Some(log)) = (response, self.storage.log()) else {
            return attempt.skipped.push(node);
        };
        round.intact.retain(|other| *other != node);
        round.intact.extend(response.is_intact.then_some(node));
        match response.holding {
            RangeStatus::Missing | RangeStatus::Lost { .. } | RangeStatus::Compacted => {}
            RangeStatus::Damaged { until } => {
                attempt.resumes_at = Some(attempt.resumes_at.map_or(until, |at| at.min(until)));
            }
            RangeStatus::Intact { batches, reached, epoch_after } => {
                let excerpt = Excerpt { batches, reached, epoch_after };
                let Ok(patch) = log.patch(&mut attempt.repair, excerpt, ctx.now.wall_ms) else {
                    mismatched.extend((!mismatched.contains(&node)).then_some(node));
                    return attempt.skipped.push(node);
                };
                attempt.step = patch.map_or(Step::Ask, |patch| Step::Write(Box::new(patch)));
                attempt.ask_again(
                    [node].into_iter().chain(others.into_iter().filter(|it| *it != node)),
                );
            }
        }
    }

    pub(super) fn patched(&mut self, outcome: Result<()>, ctx: &mut Context) {
        outcome.as_ref().err().into_iter().for_each(|error| ctx.storage_failed(error));
        let Some(Repairs { attempt: slot @ Some(_), round, .. }) = self.repairs.as_deref_mut()
        else {
            return;
        };
        let attempt = slot.as_mut().expect("it was just matched");
        match outcome {
            Ok(()) => {
                (attempt.step, attempt.has_patched) = (Step::Ask, true);
                (round.patched, round.has_patched) = (Some(attempt.repair.segment()), true);
            }
            Err(error) => {
                round.is_unwritable |= error.unreadable_file().is_none();
                *slot = None;
            }
        }
    }

    fn end_attempt(&mut self, ctx: &mut Context) {
        let name = self.name().to_string();
        let Some(repairs) = &mut self.repairs else { return };
        let Some(attempt) = repairs.attempt.take() else { return };
        let offsets = attempt.repair.offsets();
        let is_needed = self.storage.log().is_some_and(|log| log.needs(&attempt.repair));
        let was_lost = repairs.lost.contains(&offsets);
        repairs.lost.retain(|lost| lost.end <= offsets.start || offsets.end <= lost.start);
        let has_failed = is_needed && !attempt.has_patched && attempt.skipped.is_empty();
        if has_failed && !attempt.repair.is_forbidden() {
            if !was_lost {
                tracing::error!(
                    "no replica has an intact copy of offsets {} to {} of {name}. Readers get \
                     CORRUPT_MESSAGE there. Restore the segment from a backup, or have them seek past it",
                    offsets.start,
                    offsets.end + -1
                );
            }
            // Followers go on past a lost range, so the high watermark says nothing of its batches.
            if let Role::Leader(leader) = &mut self.role {
                leader.replicating.retain(|produce| {
                    let is_lost = offsets.contains(&produce.appended.base_offset);
                    if is_lost {
                        ctx.out
                            .respond(produce.reply_to, ShardResponse::Appended(Err(lost_batch())));
                    }
                    !is_lost
                });
            }
            repairs.lost.push(offsets);
        }
        self.start_attempt(ctx);
    }

    fn end_round(&mut self, ctx: &mut Context) {
        let Some(repairs) = &mut self.repairs else { return };
        let round = std::mem::take(&mut repairs.round);
        // A round that has patched counts too, until a scrub has found the patches intact.
        repairs.failed_rounds = repairs.failed_rounds.saturating_add(1);
        let leader_is_intact = self.state.leader.is_some_and(|node| round.intact.contains(&node));
        repairs.stuck_rounds = repairs.stuck_rounds.saturating_add(leader_is_intact.into());
        let is_stuck = repairs.stuck_rounds >= MAX_STUCK_ROUNDS;
        let rounds = if leader_is_intact { repairs.stuck_rounds } else { repairs.failed_rounds };
        let pause_ms = FIRST_PAUSE_MS << rounds.min(16);
        repairs.resume_ms = ctx.now.steady_ms + pause_ms.min(LONGEST_PAUSE_MS);
        if is_stuck && leader_is_intact && !round.is_unwritable {
            let error = StorageError::damaged(&self.dir, "its damaged ranges cannot be repaired");
            self.go_offline(&error, self.log().map(end_of), ctx);
        } else if !round.has_patched && round.intact.iter().any(|it| self.state.isr.contains(it)) {
            self.give_up_leadership(ctx);
        } else if ctx.view.image.level < FeatureLevel::V2 && self.state.replicas.len() > 1 {
            let name = self.name();
            let text = format_args!(
                "{name} is repaired only once `penstock cluster upgrade` has raised the feature \
                 level to 2"
            );
            ctx.warn_throttled(Warning::Storage, text);
        }
        self.scrub_urgently(ctx);
    }

    /// Starts repairs over, because the damage has changed.
    pub(super) fn restart_repairs(&mut self) {
        if let Some(repairs) = &mut self.repairs {
            (repairs.failed_rounds, repairs.stuck_rounds, repairs.resume_ms) = (0, 0, 0);
        }
    }

    /// Starts the next round now, because a new leader may change its outcome.
    pub(super) fn retry_repairs_now(&mut self) {
        self.repairs.iter_mut().for_each(|repairs| repairs.resume_ms = 0);
    }

    /// Asks the controller for another leader, if this node is the leader and there could be one.
    /// Returns true if it has asked.
    pub(super) fn give_up_leadership(&mut self, ctx: &mut Context) -> bool {
        let asks = self.state.leader == Some(ctx.me()) && self.is_one_of_several_in_sync(ctx);
        if asks {
            match ctx.view.image.level >= FeatureLevel::V2 {
                true => ctx.for_controller.damaged.push(self.id),
                false => ctx.for_controller.unwritable.push(self.id),
            }
        }
        asks
    }

    /// Whether a worker thread may be writing a patch.
    pub(super) fn is_patching(&self) -> bool {
        let attempt = self.repairs.as_ref().and_then(|repairs| repairs.attempt.as_ref());
        attempt.is_some_and(|attempt| matches!(attempt.step, Step::Working))
    }

    /// Whether the end of an epoch at `end` may be a guess, because damage next to it hid batches
    /// from recovery. A reader that truncated there could destroy the only intact copy, so it must
    /// wait until the damage is repaired, is lost, or is known to differ from the `follower`'s log.
    pub(super) fn is_epoch_end_guessed(&self, end: Offset, follower: Option<NodeId>) -> bool {
        let differs = |node| self.repairs.iter().any(|it| it.mismatched.contains(&node));
        let hides = |range: &Range<Offset>| {
            (range.start..=range.end).contains(&end) && !is_lost(&self.repairs, range.end + -1)
        };
        self.log().is_some_and(|log| log.undecided().iter().any(hides))
            && !follower.is_some_and(differs)
    }

    /// Whether batches that a repair may yet bring back are missing from the producers' state.
    #[inline]
    pub(super) fn producer_state_awaits_repair(&self) -> bool {
        self.log().is_some_and(|log| {
            let mut hidden = log.undecided().iter().filter(|range| range.end > log.start());
            hidden.any(|range| !is_lost(&self.repairs, range.end + -1))
        })
    }

    /// What a reader of damaged offsets is told. Clients retry a storage error by themselves.
    pub(super) fn damage_error(&self, offset: Offset) -> ErrorCode {
        match is_lost(&self.repairs, offset) {
            true => ErrorCode::CorruptMessage,
            false => ErrorCode::KafkaStorageError,
        }
    }

    pub(super) fn repair_deadline(&self) -> Option<Millis> {
        self.repairs.as_ref().map(|repairs| repairs.resume_ms)
    }

    fn start_rebuild(&mut self, ctx: &mut Context) {
        let log = self.lend_log();
        tracing::info!("{} reads its log again, now that it is repaired", self.name());
        let (interval_bytes, wall_ms) = (self.config.index_interval_bytes, ctx.now.wall_ms);
        self.run(Pool::Background, ctx, move || {
            ReplicaJobResult::Opened(log.rebuild(interval_bytes, wall_ms).map(Box::new))
        });
    }

    /// Serves another replica's request, whatever this replica's role. Returns `None` if the
    /// response comes later.
    pub(super) fn serve_repair(
        &mut self,
        reply_to: ReplyTo,
        request: RepairRequest,
        ctx: &mut Context,
    ) -> std::result::Result<Option<QueryResult>, ErrorCode> {
        let Storage::Open(log) = &mut self.storage else {
            return Err(ErrorCode::KafkaStorageError);
        };
        let holding = match request {
            RepairRequest::Excerpt(_) if log.is_swapping() => {
                return Err(ErrorCode::KafkaStorageError);
            }
            RepairRequest::Excerpt(offsets) => match (log.excerpt(offsets), log.generation()) {
                (Some(work), generation) => {
                    let run = move || ReplicaJobResult::Excerpted(reply_to, generation, work.run());
                    self.run(Pool::Cold, ctx, run);
                    return Ok(None);
                }
                (None, _) => RangeStatus::Missing,
            },
            RepairRequest::Compact(offset) => self.compact_up_to(offset),
            RepairRequest::Recheck(offset) => {
                match log.lost_at(offset).filter(|_| is_lost(&self.repairs, offset)) {
                    Some(LostRange { until, bytes, epoch }) => {
                        RangeStatus::Lost { until, bytes, epoch }
                    }
                    None => {
                        log.mark_unverified(offset);
                        RangeStatus::Missing
                    }
                }
            }
        };
        self.repair_response(holding).map(Some)
    }

    pub(super) fn excerpted(
        &mut self,
        reply_to: ReplyTo,
        generation: u64,
        outcome: Result<std::result::Result<Excerpt, Offset>>,
        ctx: &mut Context,
    ) {
        let outcome = match outcome {
            Ok(Ok(Excerpt { batches, reached, epoch_after })) => {
                self.repair_response(RangeStatus::Intact { batches, reached, epoch_after })
            }
            Ok(Err(until)) => self.repair_response(RangeStatus::Damaged { until }),
            Err(error) => {
                if self.log().is_some_and(|log| log.generation() == generation) {
                    self.read_failed(&error, ctx);
                }
                // The scrub that follows a failed read will tell whether this is damage.
                Err(ErrorCode::KafkaStorageError)
            }
        };
        ctx.out.respond(reply_to, ShardResponse::Query(outcome));
    }

    fn repair_response(&self, holding: RangeStatus) -> QueryOutcome {
        let log = self.log().ok_or(ErrorCode::KafkaStorageError)?;
        let (is_intact, gaps_below) = (log.is_intact(), log.gaps_below());
        Ok(QueryResult::Repair(Box::new(RepairResponse { is_intact, gaps_below, holding })))
    }
}

impl Attempt {
    fn ask_again(&mut self, replicas: impl Iterator<Item = NodeId>) {
        self.unasked = replicas.filter(|node| !self.skipped.contains(node)).collect();
        self.resumes_at = None;
    }

    /// Which replica to ask for which offsets, if anything is left to try.
    fn next_request(
        &mut self,
        others: &[NodeId],
        ctx: &Context,
    ) -> Option<(NodeId, Range<Offset>)> {
        if ctx.view.image.level < FeatureLevel::V2 {
            self.skipped.extend(self.unasked.drain(..));
        }
        if let Some(offset) = self.resumes_at.filter(|_| self.unasked.is_empty()) {
            self.repair.skip_to(offset);
            self.ask_again(others.iter().copied());
        }
        Some((*self.unasked.front()?, self.repair.wanted()?))
    }
}
