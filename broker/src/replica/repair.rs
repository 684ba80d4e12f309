//! Repairing a log's damaged ranges from the other replicas, and serving their repairs.
//!
//! A damaged replica stays in the ISR, since it may hold the only intact copy of what is damaged
//! elsewhere. A round tries each range once, asking one replica after another. If ranges remain
//! after several rounds though the leader is intact, the whole log is copied again.

use std::collections::VecDeque;
use std::ops::Range;

use penstock_core::metadata::FeatureLevel;
use penstock_core::{ApiError, ErrorCode, Millis, NodeId, Offset};
use penstock_storage::log::{Excerpt, Lost, Patch, Repair};
use penstock_storage::{Result, StorageError};

use super::scrub::Scrubbing;
use super::storage::{Storage, end_of};
use super::{Finished, Replica, Role};
use crate::Lane;
use crate::message::{Answer, Ticket};
use crate::relay::{Holding, RepairRequest, RepairResponse};
use crate::shard::Env;

const FIRST_PAUSE_MS: Millis = 100;
const LONGEST_PAUSE_MS: Millis = 10_000;
/// Of rounds that leave damage though the leader is intact, before the log is copied whole.
const ROUNDS_BEFORE_REFILL: u32 = 4;
/// Of one shard's requests for excerpts. Each answer may take a mebibyte of the shared connection.
const MAX_REQUESTS_OUT: usize = 4;

/// A replica has this only while its log has damage.
#[derive(Default)]
pub(super) struct Repairs {
    attempt: Option<Attempt>,
    round: Round,
    failed_rounds: u32,
    /// Of those, the rounds in which an intact leader was asked.
    stuck_rounds: u32,
    resume_ms: Millis,
    /// The ranges that every other replica has said it lacks.
    lost: Vec<Range<Offset>>,
}

#[derive(Default)]
struct Round {
    /// The ranges that end at or below this have been tried.
    reached: Offset,
    /// The segment that has been patched, and is yet to be scrubbed again.
    patched: Option<Offset>,
    has_patched: bool,
    /// The replicas that have said that they know of no damage of their own.
    intact: Vec<NodeId>,
    /// A patch could not be written for a cause that a whole new copy would meet too.
    is_unwritable: bool,
}

/// The repair of one range.
struct Attempt {
    repair: Repair,
    step: Step,
    /// Those that have not been asked for the next offset.
    unasked: VecDeque<NodeId>,
    /// Those that did not answer, or hold other batches. They are not asked again.
    passed_over: Vec<NodeId>,
    /// The lowest offset at which a replica's own damage ends.
    resumes_at: Option<Offset>,
    has_patched: bool,
}

enum Step {
    Ask,
    /// With the errand's number.
    Asking(u64),
    Write(Box<Patch>),
    /// A helper is writing a patch, or looking at the range again.
    Working,
}

/// Whether no replica has the offset intact.
pub(super) fn is_lost(repairs: &Option<Box<Repairs>>, offset: Offset) -> bool {
    repairs.iter().flat_map(|repairs| &repairs.lost).any(|lost| lost.contains(&offset))
}

/// What a producer is told of a batch that was lost before it could be acknowledged.
pub(super) fn lost_batch() -> ApiError {
    ErrorCode::CorruptMessage.because("the batch was damaged on the leader's disk, and has no copy")
}

impl Replica {
    /// Starts whatever the log's faults call for.
    #[inline]
    pub(super) fn heal(&mut self, env: &mut Env) {
        let is_scrubbing = matches!(self.scrubbing, Scrubbing::Ready(_));
        if is_scrubbing || self.repairs.is_some() || self.log().is_some_and(|log| log.has_faults())
        {
            self.heal_faults(env);
        }
    }

    fn heal_faults(&mut self, env: &mut Env) {
        if !self.is_settled() {
            return;
        }
        self.scrub_urgently(env);
        let is_quiet = self.is_quiet() && self.compacting.is_none();
        let Storage::Open(log) = &self.storage else { return };
        if log.needs_rebuild() && is_quiet {
            return self.start_rebuild(env);
        }
        if self.repairs.as_ref().is_some_and(|repairs| repairs.attempt.is_some()) {
            return self.continue_attempt(env);
        }
        if log.damage().next().is_none() {
            self.repairs = None;
            return;
        }
        let repairs = self.repairs.get_or_insert_default();
        let is_between_rounds = repairs.round.reached == Offset(0);
        if repairs.resume_ms <= env.now.steady_ms && !(is_between_rounds && log.has_suspects()) {
            self.start_attempt(env);
        }
    }

    fn other_replicas(&self, env: &Env) -> impl Iterator<Item = NodeId> {
        let (state, me) = (&self.state, env.me());
        let out_of_sync = state.replicas.iter().filter(|node| !state.isr.contains(node));
        state.isr.iter().chain(out_of_sync).copied().filter(move |node| *node != me)
    }

    fn start_attempt(&mut self, env: &mut Env) {
        let unasked = self.other_replicas(env).collect();
        let (Some(repairs), Storage::Open(log)) = (&mut self.repairs, &mut self.storage) else {
            return;
        };
        let next = log.repair(repairs.round.reached);
        let segment = next.as_ref().map(|(repair, _)| repair.segment());
        if let Some(patched) = repairs.round.patched.take_if(|patched| Some(*patched) != segment) {
            log.scrub_again(patched);
        }
        let Some((repair, recheck)) = next else { return self.end_round(env) };
        repairs.round.reached = repair.offsets().end;
        repairs.attempt = Some(Attempt {
            repair,
            step: Step::Working,
            unasked,
            passed_over: Vec::new(),
            resumes_at: None,
            has_patched: false,
        });
        self.run(Lane::Background, env, move || Finished::Rechecked(recheck.run()));
    }

    pub(super) fn rechecked(&mut self, is_intact: bool) {
        let Some(repairs) = &mut self.repairs else { return };
        let Some(attempt) = &mut repairs.attempt else { return };
        attempt.step = Step::Ask;
        if is_intact {
            repairs.round.patched = Some(attempt.repair.segment());
        }
    }

    fn continue_attempt(&mut self, env: &mut Env) {
        let others: Vec<_> = self.other_replicas(env).collect();
        let (Some(repairs), Storage::Open(log)) = (&mut self.repairs, &self.storage) else {
            return;
        };
        let Some(attempt) = &mut repairs.attempt else { return };
        match std::mem::replace(&mut attempt.step, Step::Working) {
            step @ (Step::Asking(_) | Step::Working) => attempt.step = step,
            _ if !log.needs(&attempt.repair) => self.end_attempt(env),
            // A round of compaction that began before the damage was known may replace the file.
            step @ Step::Write(_) if self.compacting.is_some() || log.is_swapping() => {
                attempt.step = step;
            }
            Step::Write(patch) => {
                self.run(Lane::Background, env, move || Finished::Patched(patch.run()));
            }
            Step::Ask if env.repair_requests_out >= MAX_REQUESTS_OUT => {
                (attempt.step, repairs.resume_ms) = (Step::Ask, env.now.steady_ms + FIRST_PAUSE_MS);
            }
            Step::Ask => match attempt.next_request(&others, env) {
                Some((node, offsets)) => {
                    let request = RepairRequest::Excerpt(offsets);
                    attempt.step = Step::Asking(env.ask_replica(self.slot, self.id, node, request));
                }
                None => self.end_attempt(env),
            },
        }
    }

    /// Takes another replica's answer to this one's errand.
    pub(super) fn repair_answered(
        &mut self,
        errand: u64,
        response: std::result::Result<Box<RepairResponse>, ErrorCode>,
        env: &mut Env,
    ) {
        let others: Vec<_> = self.other_replicas(env).collect();
        let repairs = self.repairs.as_deref_mut();
        let Some(Repairs { attempt: Some(attempt), round, .. }) = repairs.filter(|repairs| {
            repairs
                .attempt
                .as_ref()
                .is_some_and(|it| matches!(it.step, Step::Asking(n) if n == errand))
        }) else {
            return self.leader_rechecked(errand, response, env);
        };
        attempt.step = Step::Ask;
        let node = attempt.unasked.pop_front().expect("the first was asked");
        let (Ok(response), Some(log)) = (response, self.storage.log()) else {
            return attempt.passed_over.push(node);
        };
        round.intact.retain(|other| *other != node);
        round.intact.extend(response.is_intact.then_some(node));
        match response.holding {
            Holding::Missing | Holding::Lost { .. } => {}
            Holding::Damaged { until } => {
                attempt.resumes_at = Some(attempt.resumes_at.map_or(until, |at| at.min(until)));
            }
            Holding::Intact { batches, reached, epoch_after } => {
                let excerpt = Excerpt { batches, reached, epoch_after };
                let Ok(patch) = log.patch(&mut attempt.repair, excerpt, env.now.wall_ms) else {
                    return attempt.passed_over.push(node);
                };
                attempt.step = patch.map_or(Step::Ask, |patch| Step::Write(Box::new(patch)));
                attempt.ask_again(
                    [node].into_iter().chain(others.into_iter().filter(|it| *it != node)),
                );
            }
        }
    }

    pub(super) fn patched(&mut self, outcome: Result<()>, env: &mut Env) {
        outcome.as_ref().err().into_iter().for_each(|error| env.storage_failed(error));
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

    fn end_attempt(&mut self, env: &mut Env) {
        let name = self.name().to_string();
        let Some(repairs) = &mut self.repairs else { return };
        let Some(attempt) = repairs.attempt.take() else { return };
        let offsets = attempt.repair.offsets();
        let is_needed = self.storage.log().is_some_and(|log| log.needs(&attempt.repair));
        let was_lost = repairs.lost.contains(&offsets);
        repairs.lost.retain(|lost| lost.end <= offsets.start || offsets.end <= lost.start);
        let has_failed = is_needed && !attempt.has_patched && attempt.passed_over.is_empty();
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
            self.replicating.retain(|waiter| {
                let is_lost = offsets.contains(&waiter.appended.base_offset);
                if is_lost {
                    env.out.answer(waiter.ticket, Answer::Appended(Err(lost_batch())));
                }
                !is_lost
            });
            repairs.lost.push(offsets);
        }
        self.start_attempt(env);
    }

    fn end_round(&mut self, env: &mut Env) {
        let Some(repairs) = &mut self.repairs else { return };
        let round = std::mem::take(&mut repairs.round);
        // A round that has patched counts too, until a scrub has found the patches intact.
        repairs.failed_rounds = repairs.failed_rounds.saturating_add(1);
        let leader_is_intact = self.state.leader.is_some_and(|node| round.intact.contains(&node));
        repairs.stuck_rounds = repairs.stuck_rounds.saturating_add(leader_is_intact.into());
        let is_stuck = repairs.stuck_rounds >= ROUNDS_BEFORE_REFILL;
        let rounds = if leader_is_intact { repairs.stuck_rounds } else { repairs.failed_rounds };
        let pause_ms = FIRST_PAUSE_MS << rounds.min(16);
        repairs.resume_ms = env.now.steady_ms + pause_ms.min(LONGEST_PAUSE_MS);
        if is_stuck && leader_is_intact && !round.is_unwritable {
            let error = StorageError::damaged(&self.dir, "its damaged ranges cannot be repaired");
            self.go_offline(&error, self.log().map(end_of), env);
        } else if !round.has_patched && round.intact.iter().any(|it| self.state.isr.contains(it)) {
            self.give_up_leadership(env);
        } else if env.view.image.level < FeatureLevel::V2 && self.state.replicas.len() > 1 {
            let name = self.name();
            env.complain(
                |log| &mut log.storage,
                format_args!(
                    "{name} is repaired only once `penstock cluster upgrade` has raised the \
                     feature level to 2"
                ),
            );
        }
        self.scrub_urgently(env);
    }

    /// The damage has changed, so it is worth trying again at once.
    pub(super) fn restart_repairs(&mut self) {
        if let Some(repairs) = &mut self.repairs {
            (repairs.failed_rounds, repairs.stuck_rounds, repairs.resume_ms) = (0, 0, 0);
        }
    }

    /// The leader has changed, so the next round may end otherwise.
    pub(super) fn hasten_repairs(&mut self) {
        self.repairs.iter_mut().for_each(|repairs| repairs.resume_ms = 0);
    }

    /// Asks the controller for another leader, if this node is the leader and there could be one.
    pub(super) fn give_up_leadership(&mut self, env: &mut Env) {
        if matches!(self.role, Role::Leader(_)) && self.is_one_of_several_in_sync(env) {
            match env.view.image.level >= FeatureLevel::V2 {
                true => env.damaged_replicas.push(self.id),
                false => env.unwritable_replicas.push(self.id),
            }
        }
    }

    /// Whether batches that a repair may yet bring back are missing from the producers' state.
    #[inline]
    pub(super) fn awaits_hidden_batches(&self) -> bool {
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

    pub(super) fn repair_wake_at(&self) -> Option<Millis> {
        self.repairs.as_ref().map(|repairs| repairs.resume_ms)
    }

    fn start_rebuild(&mut self, env: &mut Env) {
        let end = self.log().map_or(Offset(0), |log| log.end());
        let Storage::Open(log) = std::mem::replace(&mut self.storage, Storage::Rebuilding { end })
        else {
            unreachable!("only an open log is rebuilt");
        };
        tracing::info!("{} reads its log again, now that it is repaired", self.name());
        let (interval_bytes, wall_ms) = (self.config.index_interval_bytes, env.now.wall_ms);
        self.run(Lane::Background, env, move || {
            Finished::Opened(log.rebuild(interval_bytes, wall_ms).map(Box::new))
        });
    }

    /// Serves another replica, whatever this one's role.
    pub(super) fn serve_repair(&mut self, ticket: Ticket, request: RepairRequest, env: &mut Env) {
        let Storage::Open(log) = &mut self.storage else {
            return env.out.answer(ticket, Answer::Found(Err(ErrorCode::KafkaStorageError)));
        };
        let work = match request {
            RepairRequest::Excerpt(_) if log.is_swapping() => {
                return env.out.answer(ticket, Answer::Found(Err(ErrorCode::KafkaStorageError)));
            }
            RepairRequest::Excerpt(offsets) => log.excerpt(offsets),
            RepairRequest::Recheck(offset) => {
                let lost = log.lost_at(offset).filter(|_| is_lost(&self.repairs, offset));
                if let Some(Lost { until, bytes, epoch }) = lost {
                    return self.answer_repair(ticket, Holding::Lost { until, bytes, epoch }, env);
                }
                log.distrust(offset);
                None
            }
        };
        let layout = log.layout();
        match work {
            Some(work) => {
                self.run(Lane::Cold, env, move || Finished::Excerpted(ticket, layout, work.run()));
            }
            None => self.answer_repair(ticket, Holding::Missing, env),
        }
    }

    pub(super) fn excerpted(
        &mut self,
        ticket: Ticket,
        layout: u64,
        outcome: Result<std::result::Result<Excerpt, Offset>>,
        env: &mut Env,
    ) {
        let is_current = self.log().is_some_and(|log| log.layout() == layout);
        let holding = match outcome {
            Ok(Ok(Excerpt { batches, reached, epoch_after })) => {
                Holding::Intact { batches, reached, epoch_after }
            }
            Ok(Err(until)) => Holding::Damaged { until },
            Err(error) => {
                if is_current {
                    self.read_failed(&error, env);
                }
                // The scrub that follows will tell whether this is damage.
                return env.out.answer(ticket, Answer::Found(Err(ErrorCode::KafkaStorageError)));
            }
        };
        self.answer_repair(ticket, holding, env);
    }

    fn answer_repair(&self, ticket: Ticket, holding: Holding, env: &mut Env) {
        let answer = self.log().map_or(Answer::Found(Err(ErrorCode::KafkaStorageError)), |log| {
            let (is_intact, gaps_below) = (log.is_intact(), log.gaps_below());
            Answer::Repair(Box::new(RepairResponse { is_intact, gaps_below, holding }))
        });
        env.out.answer(ticket, answer);
    }
}

impl Attempt {
    fn ask_again(&mut self, replicas: impl Iterator<Item = NodeId>) {
        self.unasked = replicas.filter(|node| !self.passed_over.contains(node)).collect();
        self.resumes_at = None;
    }

    /// Whom to ask for which offsets, if there is anything left to try.
    fn next_request(&mut self, others: &[NodeId], env: &Env) -> Option<(NodeId, Range<Offset>)> {
        if env.view.image.level < FeatureLevel::V2 {
            self.passed_over.extend(self.unasked.drain(..));
        }
        if let Some(offset) = self.resumes_at.filter(|_| self.unasked.is_empty()) {
            self.repair.skip_to(offset);
            self.ask_again(others.iter().copied());
        }
        Some((*self.unasked.front()?, self.repair.wanted()?))
    }
}
