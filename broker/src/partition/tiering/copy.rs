//! A leader's changes to the bucket, one at a time: it writes a manifest, has the controller commit it,
//! and then deletes what the manifest has dropped.

use std::ops::Range;

use penstock_controller::RemoteCommit;
use penstock_core::metadata::{ManifestHead, Overrides, RemoteLog};
use penstock_core::tag_values::RemoteLogReport;
use penstock_core::{LeaderEpoch, Millis, Offset};
use penstock_remote::{Expiry, RemoteError, Result, TopicInfo, Update, Updated};
use penstock_storage::epochs::Epochs;
use penstock_storage::log::{Log, SegmentExport};

use super::super::storage::Storage;
use super::Replica;
use crate::context::{Context, Warning};
use crate::message::{Pool, RemoteJobResult};

/// How soon a commit is sent again, if the metadata does not show it.
const COMMIT_RESEND_MS: Millis = 5000;
/// How long the first retry waits after a failure. The wait doubles up to 64 times that.
const RETRY_MS: Millis = 250;

#[derive(Default)]
pub(super) struct Copying {
    /// The leader epoch that the other fields are about.
    epoch: Option<LeaderEpoch>,
    step: Step,
    failures: u32,
    not_before_ms: Millis,
    /// When the replica next has something to do, if nothing else happens.
    pub due_ms: Option<Millis>,
    /// Since when there have been stable records that no upload has taken.
    waiting_since: Option<Millis>,
    sweep_at_ms: Millis,
    /// The serial from which a sweep can delete the objects of a failed update.
    sweep_from_serial: Option<u64>,
    has_all_epochs: bool,
    /// The cause of the last failure, while uploads fail.
    failure: Option<String>,
}

#[derive(Default)]
enum Step {
    #[default]
    Idle,
    Running,
    Committing(Box<Updated>),
}

impl Replica {
    fn copying(&mut self) -> &mut Copying {
        &mut self.tiering.get_or_insert_default().copying
    }

    /// What a leader of a tiered partition tells operators.
    pub(in crate::partition) fn describe_remote(&self, log: &Log) -> Option<RemoteLogReport> {
        let copying = &self.tiering.as_ref().filter(|_| self.config.remote.is_enabled)?.copying;
        let remote = self.remote_log();
        (copying.epoch == Some(self.state.leader_epoch)).then(|| RemoteLogReport {
            bytes: remote.manifest.all.bytes,
            local_start: log.start(),
            pending_records: (self.high_watermark - remote.end().max(log.start())).max(0),
            failure: copying.failure.clone(),
        })
    }

    /// Asks the controller to raise the partition's start, and to take the manifest if there is one.
    pub(in crate::partition) fn commit_remote(
        &self,
        start: Offset,
        manifest: Option<ManifestHead>,
        ctx: &mut Context,
    ) {
        let (partition, leader_epoch) = (self.id, self.state.leader_epoch);
        ctx.for_controller.remote_commits.push(RemoteCommit {
            partition,
            leader_epoch,
            start,
            manifest,
        });
    }

    pub(super) fn advance_copying(&mut self, ctx: &mut Context) {
        let (epoch, remote, now_ms) =
            (self.state.leader_epoch, self.remote_log(), ctx.now.steady_ms);
        let copying = self.copying();
        match std::mem::take(&mut copying.step) {
            Step::Running => return (copying.step, copying.due_ms) = (Step::Running, None),
            _ if copying.epoch != Some(epoch) => {
                // An earlier leader may have left an update that was never committed.
                let sweep_from_serial = Some(remote.manifest.id.serial + 1);
                let sweep_at_ms = now_ms + ctx.node.config.retention_check_interval_ms;
                *copying = Copying {
                    epoch: Some(epoch),
                    sweep_at_ms,
                    sweep_from_serial,
                    ..Copying::default()
                };
            }
            Step::Committing(updated) if updated.head.id == remote.manifest.id => {
                copying.not_before_ms = 0;
                let garbage = updated.garbage;
                return self.start_step(ctx, move |it| {
                    RemoteJobResult::Collected(it.and_then(|it| it.delete(garbage)))
                });
            }
            Step::Committing(updated) if updated.head.id.serial > remote.manifest.id.serial => {
                let resent = (copying.not_before_ms <= now_ms).then_some(updated.head);
                copying.not_before_ms =
                    resent.map_or(copying.not_before_ms, |_| now_ms + COMMIT_RESEND_MS);
                (copying.step, copying.due_ms) =
                    (Step::Committing(updated), Some(copying.not_before_ms));
                return resent
                    .into_iter()
                    .for_each(|head| self.commit_remote(head.start, Some(head), ctx));
            }
            Step::Committing(_) => copying.sweep_at_ms = 0,
            Step::Idle => {}
        }
        copying.due_ms = Some(copying.not_before_ms).filter(|due| *due > now_ms);
        if copying.due_ms.is_none() {
            self.start_next_step(remote, ctx);
        }
    }

    fn start_step(
        &mut self,
        ctx: &mut Context,
        work: impl FnOnce(Result<&penstock_remote::Remote>) -> RemoteJobResult + Send + 'static,
    ) {
        let copying = self.copying();
        (copying.step, copying.due_ms) = (Step::Running, None);
        self.run_remote(Pool::Upload, ctx, work);
    }

    fn start_next_step(&mut self, remote: RemoteLog, ctx: &mut Context) {
        let (partition, head, now_ms) = (self.id, remote.manifest, ctx.now.steady_ms);
        // An upload from a disk that hangs would take a thread from the other disks' uploads.
        let next = self.next_upload(ctx).filter(|_| !self.is_dir_hung(ctx));
        let (Storage::Open(log), Some(tiering)) = (&self.storage, &self.tiering) else { return };
        let (copying, expiry) = (&tiering.copying, self.remote_expiry(log, ctx));
        let lacks_epochs =
            self.remote_offsets().is_some_and(|it| log.epochs().at(it.start) == LeaderEpoch::NONE);
        let needs_sweep = copying.sweep_at_ms <= now_ms
            || copying.sweep_from_serial.is_some_and(|it| it <= head.id.serial);
        let is_enabled = self.config.remote.is_enabled;
        // A restore takes the partition's start from the manifest.
        let is_manifest_outdated =
            if is_enabled { head.start < remote.start } else { !head.all.is_empty() };
        if lacks_epochs && !copying.has_all_epochs {
            self.start_step(ctx, move |it| {
                RemoteJobResult::Epochs(it.and_then(|it| it.epochs(partition, &head)))
            });
        } else if needs_sweep && head.id.serial > 0 {
            let copying = self.copying();
            copying.sweep_at_ms = now_ms + ctx.node.capacity.remote_sweep_ms;
            copying.sweep_from_serial.take_if(|serial| *serial <= head.id.serial);
            self.start_step(ctx, move |it| {
                RemoteJobResult::Collected(it.and_then(|it| it.sweep(partition, &head)))
            });
        } else if next.is_some() || expiry.covers(&head.oldest) || is_manifest_outdated {
            let export = next.map(|offsets| log.export(offsets, ctx.now.wall_ms));
            self.start_update(expiry, export, ctx);
        }
    }

    fn start_update(&mut self, expiry: Expiry, export: Option<SegmentExport>, ctx: &mut Context) {
        if let Some((uploaded, export)) = self.remote_offsets().zip(export.as_ref())
            && uploaded.end < export.offsets.start
        {
            let (name, first, last) = (self.name(), uploaded.end, export.offsets.start + -1);
            let text = format_args!(
                "{name} has lost offsets {first} to {last}: they left the disk before they were uploaded"
            );
            ctx.warn_throttled(Warning::Storage, text);
        }
        let Some(topic) = ctx.view.image.topics.get(&self.id.topic) else { return };
        // A cluster that restores the topic may have shorter defaults.
        let (mut overrides, total) = (Overrides::clone(&topic.overrides), self.config.retention());
        for (name, limit) in [("retention.ms", total.ms), ("retention.bytes", total.bytes)] {
            overrides.insert(name.into(), limit.map_or("-1".into(), |it| it.to_string()));
        }
        let (name, partitions) = (topic.name.to_string(), topic.partitions.len());
        let topic =
            self.config.remote.is_enabled.then_some(TopicInfo { name, partitions, overrides });
        let (partition, head) = (self.id, self.remote_log().manifest);
        let update = Update { partition, head, tag: ctx.rng.u64(..), topic, expiry, export };
        self.start_step(ctx, move |it| {
            RemoteJobResult::Updated(it.and_then(|it| it.update(update)).map(Box::new))
        });
    }

    /// The offsets to upload now: the rest of a closed segment, or any stable records that have waited
    /// for `remote.log.upload.interval.ms`.
    fn next_upload(&mut self, ctx: &Context) -> Option<Range<Offset>> {
        let (remote, now_ms) = (&self.config.remote, ctx.now.steady_ms);
        let log = self.storage.log().filter(|_| remote.is_enabled && !remote.is_copy_disabled)?;
        let from = log.start().max(self.remote_log().end());
        // A log with undecided offsets does not know which of its transactions were aborted.
        let undecided = log.undecided().iter().map(|it| it.start);
        // An upload that begins at damage fails, which tells operators.
        let damaged = log.damage().map(|it| it.offsets.start).filter(|start| *start > from);
        let stable =
            undecided.chain(damaged).fold(log.last_stable(self.high_watermark), Offset::min);
        let closed_end = log.closed_end(from);
        let copying = &mut self.tiering.get_or_insert_default().copying;
        copying.waiting_since = (from < stable).then(|| copying.waiting_since.unwrap_or(now_ms));
        let due_ms =
            copying.waiting_since?.saturating_add(ctx.node.config.remote.upload_interval_ms);
        copying.due_ms = Some(due_ms);
        (closed_end.is_some_and(|end| end <= stable) || due_ms <= now_ms)
            .then(|| from..closed_end.map_or(stable, |end| end.min(stable)))
    }

    fn remote_expiry(&self, log: &Log, ctx: &Context) -> Expiry {
        let (remote, retention) = (self.remote_log(), self.config.retention());
        let size = || remote.manifest.all.bytes + log.size_from(remote.end());
        Expiry {
            below: remote.start,
            before_ms: retention
                .ms
                .map_or(i64::MIN, |ms| ctx.now.wall_ms.saturating_sub(ms as i64)),
            excess_bytes: retention.bytes.map_or(0, |limit| size().saturating_sub(limit)),
        }
    }

    /// Ends a step. Returns its value, or else starts the wait before the next.
    fn end_step<T>(&mut self, doing: &str, outcome: Result<T>, ctx: &mut Context) -> Option<T> {
        let copying = self.copying();
        (copying.step, copying.failure) =
            (Step::Idle, outcome.as_ref().err().map(ToString::to_string));
        copying.failures = if outcome.is_ok() { 0 } else { copying.failures + 1 };
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        copying.not_before_ms = ctx.now.steady_ms + (RETRY_MS << (copying.failures - 1).min(6));
        self.warn_of_bucket(doing, &error, ctx);
        if let RemoteError::Local(error) = &error {
            self.read_failed(error, ctx);
        }
        None
    }

    pub(super) fn manifest_updated(&mut self, outcome: Result<Box<Updated>>, ctx: &mut Context) {
        let (before, updated) = (self.remote_log().manifest, self.end_step("upload", outcome, ctx));
        let copying = self.copying();
        match updated {
            Some(updated) => {
                copying.waiting_since.take_if(|_| updated.head.all.end > before.all.end);
                (copying.step, copying.not_before_ms) = (Step::Committing(updated), 0);
            }
            None => copying.sweep_from_serial = Some(before.id.serial + 1),
        }
    }

    pub(super) fn garbage_collected(&mut self, outcome: Result<()>, ctx: &mut Context) {
        if self.end_step("delete the expired objects of", outcome, ctx).is_none() {
            // Uploads go on meanwhile, since a bucket may refuse only deletions.
            self.copying().sweep_at_ms =
                ctx.now.steady_ms + ctx.node.config.retention_check_interval_ms;
        }
    }

    pub(super) fn epochs_loaded(&mut self, outcome: Result<Epochs>, ctx: &mut Context) {
        if let Some(epochs) = self.end_step("read the leader epochs of", outcome, ctx) {
            self.copying().has_all_epochs = true;
            self.storage.log_mut().into_iter().for_each(|log| log.add_earlier_epochs(&epochs));
        }
    }
}
