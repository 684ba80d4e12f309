//! Carries out what a linked partition's [`Copier`] decides. One response may wait in the queue while the
//! one before it is replicated, so the link never outruns the partition's followers.

use penstock_controller::LinkCommit;
use penstock_core::batch::{Batch, Header};
use penstock_core::link_messages::LinkedLogReport;
use penstock_core::metadata::LinkStop;
use penstock_core::{LeaderEpoch, Millis, NodeId, Now, Offset};
use penstock_link::{Answer, Copier, Position, Verdict};
use penstock_storage::log::Log;

use super::super::leader::Leader;
use super::{LinkWork, Replica, Role};
use crate::context::{Context, Warning};
use crate::message::{Pool, ReplicaJobResult};

/// How soon a failed read or write of the log is tried again, and a commit is sent again.
const RETRY_MS: Millis = 1000;
/// A failover of the source takes about this long, and is no problem to report.
const QUIET_MS: Millis = 2000;
/// A copy that had everything this recently has no lag, since a long poll is still out.
const POLL_MS: Millis = 1000;

#[derive(Default)]
pub(in crate::partition) struct Copying {
    /// `None` until the log's last batch has been read.
    copier: Option<Copier>,
    is_reading: bool,
    /// The partition's leader on the source, and that leader's epoch.
    route: Option<(NodeId, LeaderEpoch)>,
    /// The number of the last connection that fetched the partition.
    connection: u64,
    /// Whether the shard's fetchers have the partition as ready.
    is_offered: bool,
    /// What the controller is to record before the copy goes on.
    commit: Option<Result<Offset, LinkStop>>,
    /// When a read or a commit is next tried.
    pub due_ms: Millis,
    /// Why the copy fails, and since when.
    problem: Option<(String, Millis)>,
}

impl Leader {
    fn copying(&mut self) -> Option<&mut Copying> {
        if let Some(LinkWork::Copying(copying)) = &mut self.link { Some(copying) } else { None }
    }

    /// The next batch from the source, if it may be written now.
    pub(in crate::partition) fn next_copied(
        &self,
        log: &Log,
        high_watermark: Offset,
    ) -> Option<Header> {
        let Some(LinkWork::Copying(copying)) = &self.link else { return None };
        let header = copying.copier.as_ref()?.queue.front()?.header;
        let is_allowed = header.base_offset() <= log.assigned_end().max(log.stored_gaps_below());
        (is_allowed && high_watermark >= log.end()).then_some(header)
    }

    pub(in crate::partition) fn take_copied(&mut self) -> Option<Batch> {
        self.copying()?.copier.as_mut()?.queue.pop_front()
    }
}

impl Replica {
    fn copying_from_source(&mut self) -> Option<&mut Copying> {
        if let Role::Leader(leader) = &mut self.role { leader.copying() } else { None }
    }

    pub(super) fn advance_copying_from_source(&mut self, ctx: &mut Context) {
        for queued in std::mem::take(&mut self.queue) {
            self.refuse_append(queued.reply_to, &queued.append, ctx);
        }
        self.raise_high_watermark(ctx);
        self.follow_source_start(ctx);
        let (Role::Leader(leader), Some(log), Some(link)) =
            (&mut self.role, self.storage.log(), self.state.active_link())
        else {
            return;
        };
        let (copying, now_ms) = (leader.copying().expect("the leader copies"), ctx.now.steady_ms);
        if copying
            .commit
            .take_if(|it| link.stop.is_some() || (it.is_ok() && link.has_begun()))
            .is_some()
        {
            copying.due_ms = 0;
        }
        if let Some(copier) = &mut copying.copier {
            copier.committed(self.high_watermark);
        }
        if copying.due_ms > now_ms || copying.is_reading {
            return;
        }
        if let Some(outcome) = copying.commit.clone() {
            copying.due_ms = now_ms + RETRY_MS;
            let (partition, leader_epoch) = (self.id, self.state.leader_epoch);
            ctx.for_controller.link_commits.push(LinkCommit { partition, leader_epoch, outcome });
        } else if copying.copier.is_none() && !log.is_writing() {
            let end = log.end();
            if log.first_offset() == end {
                return copying.copier = Some(Copier::new(end, None, ctx.now.wall_ms));
            }
            copying.is_reading = true;
            let export = log.export(end + -1..end, ctx.now.wall_ms);
            let read = move || export.open().and_then(|it| it.last_header());
            self.run(Pool::Urgent, ctx, move || ReplicaJobResult::LastBatch(end, read()));
        }
    }

    /// Deletes the records that the source has deleted.
    fn follow_source_start(&mut self, ctx: &mut Context) {
        let (remote_start, now_ms) = (self.remote_log().start, ctx.now.steady_ms);
        let (high_watermark, is_tiered) = (self.high_watermark, self.config.remote.is_enabled);
        let floor = self.state.link.as_ref().map_or(Offset(0), |link| link.start);
        let Some(copying) = self.copying_from_source() else { return };
        let of_source = copying.copier.as_ref().map_or(floor, Copier::source_start);
        // Records that the source has deleted before they were copied leave the earlier ones here.
        let is_reached = of_source <= high_watermark;
        let start = if is_reached { of_source.max(floor) } else { floor };
        if !is_tiered {
            self.storage.log_mut().into_iter().for_each(|log| _ = log.advance_start(start));
        } else if start > remote_start
            && copying.due_ms <= now_ms
            && copying.commit.is_none()
            && copying.copier.is_some()
        {
            copying.due_ms = now_ms + RETRY_MS;
            self.commit_remote(start, None, ctx);
        }
    }

    pub(in crate::partition) fn last_batch_read(
        &mut self,
        end: Offset,
        outcome: penstock_storage::Result<Option<Header>>,
        ctx: &mut Context,
    ) {
        let is_current = self.log().is_some_and(|log| log.assigned_end() == end);
        // A reversed link's log has records from before the link.
        let is_reversed = self.state.link.as_ref().is_some_and(|link| link.reversed.is_some());
        let link = ctx.view.image.link_of(self.id.topic).filter(|_| !is_reversed);
        let since_ms = link.map_or(0, |link| link.since_ms);
        let Some(copying) = self.copying_from_source() else { return };
        copying.is_reading = false;
        match outcome {
            Ok(_) if copying.copier.is_some() => {}
            Ok(last) => copying.copier = is_current.then(|| Copier::new(end, last, since_ms)),
            Err(error) => {
                self.read_failed(&error, ctx);
                self.restart_copying(&error, ctx);
            }
        }
    }

    /// Drops what was fetched and not written, and goes on from the log's end after a pause.
    pub(in crate::partition) fn restart_copying(
        &mut self,
        cause: &dyn std::fmt::Display,
        ctx: &mut Context,
    ) {
        if let Some(copying) = self.copying_from_source() {
            (copying.copier, copying.due_ms) = (None, ctx.now.steady_ms + RETRY_MS);
            self.link_failed(cause.to_string(), ctx);
        }
    }

    /// The copier, if it can take another response.
    fn idle_copier(&mut self) -> Option<&mut Copier> {
        self.state.active_link().filter(|link| link.stop.is_none() && self.log().is_some())?;
        let copying = self.copying_from_source().filter(|it| it.commit.is_none())?;
        copying.copier.as_mut().filter(|copier| copier.queue.is_empty())
    }

    /// Tells the shard's fetchers once the partition can take another response. Call this after the
    /// turn's write has been staged.
    #[inline]
    pub(in crate::partition) fn offer_to_link(&mut self, ctx: &mut Context) {
        if self.state.link.is_none() || self.idle_copier().is_none() {
            return;
        }
        let oldest =
            self.log().and_then(|log| log.transactions().open().map(|it| it.1.first).min());
        if let Some(stop) = oldest.and_then(|first| self.idle_copier()?.check_open(first)) {
            self.stop_link(stop, ctx);
            return self.advance_copying_from_source(ctx);
        }
        let (id, copying) = (self.id, self.copying_from_source().expect("it has a copier"));
        if !std::mem::replace(&mut copying.is_offered, true) {
            ctx.ready_links.push((id, copying.route.map(|route| route.0)));
        }
    }

    /// The source's leader epoch and where to fetch from, on the connection with this number to the
    /// source's `broker`, if the partition is ready for that.
    pub fn link_position(
        &mut self,
        broker: NodeId,
        connection: u64,
    ) -> Option<(LeaderEpoch, Position)> {
        self.idle_copier()?;
        let copying = self.copying_from_source()?;
        let ((_, epoch), copier) =
            copying.route.filter(|it| it.0 == broker).zip(copying.copier.as_mut())?;
        if std::mem::replace(&mut copying.connection, connection) != connection {
            copier.recheck();
        }
        Some((epoch, copier.position()))
    }

    /// The fetchers have dropped the partition, which is offered again once it is ready.
    pub fn withdraw_from_link(&mut self) {
        self.copying_from_source().into_iter().for_each(|copying| copying.is_offered = false);
    }

    pub fn is_writing_copied(&mut self) -> bool {
        self.copying_from_source()
            .and_then(|it| it.copier.as_ref())
            .is_some_and(|it| !it.queue.is_empty())
    }

    /// Takes the partition's leader on the source, and has the partition offered again.
    pub fn link_routed(&mut self, route: (NodeId, LeaderEpoch), ctx: &mut Context) {
        let Some(copying) = self.copying_from_source() else { return };
        let read_in =
            copying.copier.as_ref().map_or(LeaderEpoch::NONE, |it| it.position().last_epoch);
        if (LeaderEpoch(0)..read_in).contains(&route.1) {
            let cause = format!(
                "the source names a leader of epoch {}, after records of {read_in}",
                route.1
            );
            return self.link_failed(cause, ctx);
        }
        (copying.route, copying.is_offered) = (Some(route), false);
    }

    /// Notes a failure, after which the partition's leader on the source is looked up again.
    pub fn link_failed(&mut self, cause: String, ctx: &mut Context) {
        let (Some(copying), now_ms) = (self.copying_from_source(), ctx.now.steady_ms) else {
            return;
        };
        let since_ms = copying.problem.as_ref().map_or(now_ms, |problem| problem.1);
        (copying.route, copying.is_offered, copying.connection) = (None, false, 0);
        copying.problem = Some((cause.clone(), since_ms));
        if since_ms + QUIET_MS <= now_ms {
            ctx.warn_throttled(Warning::Link, format_args!("cannot copy {}: {cause}", self.name()));
        }
    }

    pub fn stop_link(&mut self, stop: LinkStop, ctx: &mut Context) {
        let text = format!("{} is no longer copied: {}", self.name(), stop.cause);
        if let Some(copying) = self.copying_from_source() {
            (copying.commit, copying.due_ms, copying.is_offered) = (Some(Err(stop)), 0, false);
            ctx.warn_throttled(Warning::Link, format_args!("{text}"));
        }
    }

    /// Takes the source's answer to a fetch from `position`. Returns whether the partition has anything
    /// to do before its next fetch.
    pub fn link_answered(&mut self, position: Position, answer: Answer, ctx: &mut Context) -> bool {
        let (state, tombstone_ms) =
            (self.state.clone(), self.config.compact.then_some(self.config.delete_retention_ms));
        let (Some(link), Some(copier)) = (state.active_link(), self.idle_copier()) else {
            return false;
        };
        if copier.position() != position {
            return false;
        }
        let verdict = copier.answered(answer, link, tombstone_ms, ctx.now.wall_ms);
        let (source_end, mut queue) = (copier.source_end(), std::mem::take(&mut copier.queue));
        let log = self.storage.log_mut().expect("an idle copier has its log");
        let mut next = log.assigned_end();
        // A follower truncates to where the leader's epoch begins. If the epoch began after a gap, the
        // follower would keep what an earlier leader had written there.
        if log.epochs().latest() < state.leader_epoch
            && queue.front().is_some_and(|first| first.header.base_offset() > next)
        {
            let mut filler = Batch::empty(1);
            filler.header.assign(next, state.leader_epoch);
            queue.push_front(filler);
        }
        for Batch { header, .. } in &mut queue {
            let offset = header.base_offset();
            header.assign(offset, state.leader_epoch);
            if std::mem::replace(&mut next, header.next_offset()) < offset
                && offset > log.gaps_below()
            {
                log.allow_gaps_below(offset.max(source_end.unwrap_or(offset)));
            }
        }
        let is_busy = !queue.is_empty() || verdict != Verdict::GoOn;
        let copying = self.copying_from_source().expect("it has a copier");
        copying.copier.as_mut().expect("it has answered").queue = queue;
        copying.is_offered &= !is_busy;
        match verdict {
            Verdict::GoOn => copying.problem = None,
            Verdict::Begin(offset) => (copying.commit, copying.due_ms) = (Some(Ok(offset)), 0),
            Verdict::Wait(cause) => self.link_failed(cause, ctx),
            Verdict::Stop(stop) => self.stop_link(stop, ctx),
        }
        is_busy
    }

    pub(super) fn describe_copy(&self, copying: &Copying, log: &Log, now: Now) -> LinkedLogReport {
        let (copier, copied) = (copying.copier.as_ref(), self.high_watermark);
        let source_end = copier.and_then(Copier::source_end);
        let stop = self.state.link.as_ref().and_then(|link| link.stop.as_ref());
        let failure = copying.problem.as_ref().filter(|it| it.1 + QUIET_MS <= now.steady_ms);
        let is_held = self.state.isr.len() < self.min_isr && copied < log.end();
        let held = is_held.then(|| {
            "the partition has fewer in-sync replicas here than min.insync.replicas".into()
        });
        let lag_ms =
            copier.map_or(0, |it| now.wall_ms.saturating_sub(it.caught_up_ms()).max(0) as Millis);
        LinkedLogReport {
            copied,
            is_final: false,
            source_end,
            lag_ms: if source_end == Some(copied) && lag_ms < POLL_MS { 0 } else { lag_ms },
            open_transactions: log.transactions().open().count(),
            problem: stop.map(|it| it.cause.clone()).or(failure.map(|it| it.0.clone())).or(held),
        }
    }
}
