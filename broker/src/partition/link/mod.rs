//! A linked partition's leader. It refuses clients' writes, and [`copy`] appends the source's batches
//! in their place. Followers know nothing of the link.
//!
//! This file brings a log in line with the metadata when a link begins, is reversed or is promoted. Every
//! new leader does that from the metadata and its log alone, so a failover in between loses no step.

mod copy;

use penstock_core::batch::Marker;
use penstock_core::link_messages::LinkedLogReport;
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{ApiError, ErrorCode, LeaderEpoch, Millis, Now, Offset};
use penstock_storage::log::Log;

use super::storage::Storage;
use super::{Replica, Role};
use crate::context::Context;
use crate::message::{Append, Appended, Pool, Recipient, ReplicaJobResult, ReplyTo, ShardResponse};
pub(super) use copy::Copying;

const ABORT_RETRY_MS: Millis = 1000;

pub(super) enum LinkWork {
    Copying(Box<Copying>),
    /// The partition has been promoted, and is next checked for open transactions at this time.
    Aborting(Millis),
}

/// The offset at which the records of `epoch` or of any later epoch begin.
fn start_of_epoch(log: &Log, epoch: LeaderEpoch) -> Offset {
    log.epochs().end_of(LeaderEpoch(epoch.0 - 1), log.end()).1
}

impl Replica {
    /// What a new leader has to do for a link.
    pub(super) fn link_work(&self) -> Option<LinkWork> {
        Some(match self.state.link.as_ref()?.promoted_in {
            None => LinkWork::Copying(Box::default()),
            Some(_) => LinkWork::Aborting(0),
        })
    }

    /// The offset at which a new leader's log must end before the link goes on, if it ends elsewhere.
    pub(super) fn link_boundary(&self, log: &Log) -> Option<Offset> {
        let link = self.state.link.as_deref()?;
        if log.end() < link.start {
            return Some(link.start);
        }
        let (epoch, offset) = link.reversed.filter(|_| !is_removed(Rule::ReversalTruncation))?;
        let offset = offset.max(link.start);
        // A log with a batch from after the reversal has been truncated already.
        let is_earlier = (LeaderEpoch(0)..epoch).contains(&log.epochs().latest());
        (log.end() > offset && is_earlier).then_some(offset)
    }

    /// Truncates or restarts the log at `offset`, once no job uses the log.
    pub(super) fn end_log_at(&mut self, offset: Offset, ctx: &mut Context) {
        if !self.is_idle() {
            return;
        }
        let Storage::Open(mut log) = std::mem::replace(&mut self.storage, Storage::Busy) else {
            unreachable!("a replica that takes a role has an open log");
        };
        let (name, config, wall_ms) =
            (self.name().to_string(), self.config.clone(), ctx.now.wall_ms);
        self.compacting = None;
        self.outdate_future(Offset::NONE);
        self.run(Pool::Urgent, ctx, move || {
            let adjust = || {
                if offset > log.end() {
                    tracing::info!("{name} starts at offset {offset}, as its link's source does");
                    return log.restart_at(offset, LeaderEpoch::NONE, wall_ms);
                }
                let (last, kept) = (log.end() + -1, log.keep_from(offset, wall_ms)?);
                let kept = kept.map_or("nowhere".into(), |path| format!("from {} on", path.display()));
                tracing::warn!(
                    "{name} truncates offsets {offset} to {last}, which its link's source never had. It \
                     keeps them {kept}"
                );
                log.truncate(offset, &config, wall_ms)
            };
            ReplicaJobResult::Opened(adjust().map(Box::new))
        });
    }

    pub(super) fn read_only_error(&self, ctx: &Context) -> ApiError {
        let link = ctx.view.image.topic_links.get(&self.id.topic).map_or("", |it| &it.link);
        ErrorCode::PolicyViolation.because(format!(
            "{} is read-only while link {link} copies it from another cluster. `penstock link promote \
             {link}` makes it writable",
            self.name()
        ))
    }

    /// Answers an append to a linked partition. A coordinator's marker is from before a reversal, and
    /// is acknowledged unwritten, since the source's log says how that transaction ended.
    #[cold]
    pub(super) fn refuse_append(&self, reply_to: ReplyTo, append: &Append, ctx: &mut Context) {
        let marker = Marker::read(&append.batch.header, &append.batch.records);
        let outcome = match marker.and_then(|marker| marker.serial) {
            Some(_) => {
                let (base_offset, log_start, timings) =
                    (Offset::NONE, Offset::NONE, Default::default());
                Ok(Appended { base_offset, log_append_time: -1, log_start, timings })
            }
            None => Err(self.read_only_error(ctx)),
        };
        ctx.out.respond(reply_to, ShardResponse::Appended(outcome));
    }

    #[inline]
    pub(super) fn advance_link(&mut self, ctx: &mut Context) {
        let Role::Leader(leader) = &self.role else { return };
        match leader.link {
            Some(LinkWork::Copying(_)) => self.advance_copying_from_source(ctx),
            Some(LinkWork::Aborting(due_ms)) if due_ms <= ctx.now.steady_ms => {
                self.abort_copied(ctx)
            }
            _ => {}
        }
    }

    /// Where a promoted partition's copy ends.
    fn promoted_at(&self, log: &Log) -> Option<Offset> {
        Some(start_of_epoch(log, self.state.link.as_ref()?.promoted_in?))
    }

    /// Aborts the transactions that began before the promotion, since no coordinator here will end them.
    fn abort_copied(&mut self, ctx: &mut Context) {
        let Some(log) = self.log() else { return };
        let below = self.promoted_at(log).filter(|_| !is_removed(Rule::PromotionAborts));
        let open = log.transactions().open().filter(|(_, open)| Some(open.first) < below);
        let markers = Vec::from_iter(open.map(|(producer, open)| {
            let last = log.transactions().last_marker(producer);
            let epoch = last.map_or(open.epoch, |it| it.epoch.max(open.epoch));
            let coordinator_epoch = last.map_or(0, |it| it.coordinator_epoch);
            Marker { producer, epoch, commits: false, coordinator_epoch, serial: None }
        }));
        // The write in flight may have the markers, and may yet fail.
        let is_done = markers.is_empty() && !log.is_writing();
        let due_ms = ctx.now.steady_ms + ABORT_RETRY_MS;
        self.role.expect_leader().link = (!is_done).then_some(LinkWork::Aborting(due_ms));
        let reply_to = ctx.out.reply_to(Recipient::Nobody, 0);
        if self.queue.iter().all(|queued| queued.reply_to.address.recipient != Recipient::Nobody) {
            for marker in markers {
                self.append(reply_to, Append::acks_all(marker.batch(ctx.now.wall_ms), None), ctx);
            }
        }
    }

    pub(super) fn link_deadline(&self) -> Option<Millis> {
        let Role::Leader(leader) = &self.role else { return None };
        match leader.link.as_ref()? {
            LinkWork::Copying(copying) => Some(copying.due_ms),
            LinkWork::Aborting(due_ms) => Some(*due_ms),
        }
    }

    pub(super) fn describe_link(&self, log: &Log, now: Now) -> Option<LinkedLogReport> {
        let Role::Leader(leader) = &self.role else { return None };
        let copied = self.high_watermark;
        match (&leader.link, self.promoted_at(log)) {
            (Some(LinkWork::Copying(copying)), _) => Some(self.describe_copy(copying, log, now)),
            (_, end) => end.map(|end| LinkedLogReport {
                copied: copied.min(end),
                is_final: end <= copied,
                ..LinkedLogReport::default()
            }),
        }
    }
}
