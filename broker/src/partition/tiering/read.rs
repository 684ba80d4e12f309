//! Reads from the bucket. A shard serves only chunks that are in its cache, so a read that misses starts
//! a load and is served again when that ends.

use std::ops::Range;
use std::sync::Arc;

use penstock_core::metadata::ManifestHead;
use penstock_core::{ErrorCode, Millis, Offset};
use penstock_remote::{Chunk, RUN_CHUNKS, Result};
use penstock_storage::log::{LookupResult, TimestampAndOffset};

use super::Replica;
use crate::context::Context;
use crate::message::{OffsetQuery, OffsetSpec, Pool, RemoteJobResult, ReplyTo, ShardResponse};

/// The most loads that one replica has at once.
const MAX_LOADS: usize = 24;
/// The most downloads that may wait on a shard when a look-up by time adds its own.
const MAX_WAITING: usize = 256;
/// How long the readers of a chunk get its load's error.
const FAILURE_MS: Millis = 1000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Load {
    /// The load is for the offsets up to this one.
    Running(Offset),
    FailedUntil(Millis),
}

impl Replica {
    /// The cached chunk for `offset`. Without one, the readers are served again after the next load.
    pub(in crate::partition) fn remote_chunk(
        &mut self,
        offset: Offset,
        ctx: &mut Context,
    ) -> std::result::Result<Option<Arc<Chunk>>, ErrorCode> {
        let (head, now_ms) = (self.remote_log().manifest, ctx.now.steady_ms);
        let loads = &mut self.tiering.get_or_insert_default().loads;
        loads.retain(|_, load| !matches!(load, Load::FailedUntil(until) if *until <= now_ms));
        let has_failed = matches!(loads.get(&offset), Some(Load::FailedUntil(_)));
        let Some(chunk) = ctx.chunks.get(self.id, head.lineage, offset) else {
            self.load_chunks(offset..offset + 1, false, head, ctx);
            return if has_failed { Err(ErrorCode::KafkaStorageError) } else { Ok(None) };
        };
        let run_bytes = ctx.node.remote.as_ref().map_or(0, |it| it.chunk_bytes * RUN_CHUNKS);
        for run in &chunk.ahead {
            let loading_bytes = ctx.jobs_running(Pool::Download) * run_bytes;
            if self.is_remote(run.start)
                && ctx.chunks.should_load_ahead(self.id, head.lineage, run.start, loading_bytes)
            {
                self.load_chunks(run.clone(), true, head, ctx);
            }
        }
        Ok(Some(chunk))
    }

    fn load_chunks(
        &mut self,
        offsets: Range<Offset>,
        is_ahead: bool,
        head: ManifestHead,
        ctx: &mut Context,
    ) {
        let (id, offset, loads) =
            (self.id, offsets.start, &mut self.tiering.get_or_insert_default().loads);
        let covers = |load: &Load| matches!(load, Load::Running(end) if *end > offset);
        if loads.contains_key(&offset)
            || loads.range(..offset).any(|(_, load)| covers(load))
            || loads.values().filter(|it| matches!(it, Load::Running(_))).count() >= MAX_LOADS
        {
            return;
        }
        loads.insert(offset, Load::Running(offsets.end));
        self.run_remote(Pool::Download, ctx, move |remote| {
            let chunks = remote.and_then(|remote| remote.chunks(id, &head, offset, is_ahead));
            RemoteJobResult::Loaded(offset, Box::new(head), chunks)
        });
    }

    /// Whether a job's failure may only mean that a later manifest has replaced the objects it read.
    fn is_outdated(&self, head: &ManifestHead) -> bool {
        head.id != self.remote_log().manifest.id
    }

    pub(super) fn chunk_loaded(
        &mut self,
        offset: Offset,
        head: &ManifestHead,
        outcome: Result<Vec<Chunk>>,
        ctx: &mut Context,
    ) {
        self.tiering.get_or_insert_default().loads.remove(&offset);
        match outcome {
            Ok(chunks) => chunks
                .into_iter()
                .for_each(|it| ctx.chunks.insert(self.id, head.lineage, Arc::new(it))),
            Err(_) if self.is_outdated(head) => {}
            Err(error) => {
                let failed = Load::FailedUntil(ctx.now.steady_ms + FAILURE_MS);
                self.tiering.get_or_insert_default().loads.insert(offset, failed);
                self.warn_of_bucket("read", &error, ctx);
            }
        }
        self.serve_remote_reads(ctx);
        self.resume_share_reads();
    }

    /// Starts a look-up by time in the bucket. Returns false if only the local log can have the record.
    pub(in crate::partition) fn look_up_remotely(
        &mut self,
        reply_to: ReplyTo,
        query: OffsetQuery,
        ctx: &mut Context,
    ) -> bool {
        let (id, head) = (self.id, self.remote_log().manifest);
        let (Some(offsets), Some(log)) = (self.remote_offsets(), self.log()) else { return false };
        let (least, from) = match query.spec {
            OffsetSpec::Timestamp(time, from) => (time, from.max(offsets.start)),
            OffsetSpec::MaxTimestamp(from) => (log.max_timestamp().max(0), from.max(offsets.start)),
            _ => return false,
        };
        if !self.is_remote(from) || head.all.max_timestamp < least {
            return false;
        }
        if ctx.jobs_waiting(Pool::Download) >= MAX_WAITING {
            ctx.out.respond(reply_to, ShardResponse::query_error(ErrorCode::KafkaStorageError));
            return true;
        }
        self.run_remote(Pool::Download, ctx, move |remote| {
            let found = remote.and_then(|remote| match query.spec {
                OffsetSpec::Timestamp(..) => remote.find_time(id, &head, least, from),
                _ => Ok(remote
                    .find_greatest_time(id, &head, from)?
                    .filter(|it| it.timestamp >= least)),
            });
            RemoteJobResult::LookedUp(reply_to, query, Box::new(head), found)
        });
        true
    }

    pub(super) fn looked_up_remotely(
        &mut self,
        reply_to: ReplyTo,
        query: OffsetQuery,
        head: &ManifestHead,
        outcome: Result<Option<TimestampAndOffset>>,
        ctx: &mut Context,
    ) {
        let result = match outcome {
            Ok(found) => {
                Some(Ok(found.map_or(LookupResult::TryFrom(head.all.end), LookupResult::Found)))
            }
            Err(_) if self.is_outdated(head) => None,
            Err(error) => {
                self.warn_of_bucket("search", &error, ctx);
                return ctx
                    .out
                    .respond(reply_to, ShardResponse::query_error(ErrorCode::KafkaStorageError));
            }
        };
        self.looked_up(reply_to, query, result, ctx);
    }
}
