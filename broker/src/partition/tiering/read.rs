//! Reads from the bucket. A shard serves only chunks that are in its cache, so a read that misses starts
//! a load and is served again when that ends.

use std::sync::Arc;

use penstock_core::metadata::ManifestHead;
use penstock_core::{ErrorCode, Millis, Offset};
use penstock_remote::{Chunk, Result};
use penstock_storage::log::{LookupResult, TimestampAndOffset};

use super::Replica;
use crate::context::Context;
use crate::message::{OffsetQuery, OffsetSpec, Pool, RemoteJobResult, ReplyTo, ShardResponse};

/// The most chunks that one replica loads at once.
const MAX_LOADS: usize = 24;
/// The most downloads that may wait on a shard when a look-up by time adds its own.
const MAX_WAITING: usize = 256;
/// How long the readers of a chunk get its load's error.
const FAILURE_MS: Millis = 1000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Load {
    Running,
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
            self.load_chunk(offset, head, ctx);
            return if has_failed { Err(ErrorCode::KafkaStorageError) } else { Ok(None) };
        };
        for &next in &chunk.ahead {
            if self.is_remote(next) && ctx.chunks.should_load_ahead(self.id, head.lineage, next) {
                self.load_chunk(next, head, ctx);
            }
        }
        Ok(Some(chunk))
    }

    fn load_chunk(&mut self, offset: Offset, head: ManifestHead, ctx: &mut Context) {
        let (id, loads) = (self.id, &mut self.tiering.get_or_insert_default().loads);
        if loads.contains_key(&offset)
            || loads.values().filter(|it| **it == Load::Running).count() >= MAX_LOADS
        {
            return;
        }
        loads.insert(offset, Load::Running);
        self.run_remote(Pool::Download, ctx, move |remote| {
            let chunk = remote.and_then(|remote| remote.chunk(id, &head, offset));
            RemoteJobResult::Loaded(offset, Box::new(head), chunk.map(Arc::new))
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
        outcome: Result<Arc<Chunk>>,
        ctx: &mut Context,
    ) {
        self.tiering.get_or_insert_default().loads.remove(&offset);
        match outcome {
            Ok(chunk) => ctx.chunks.insert(self.id, head.lineage, chunk),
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
