//! Bounds the memory of producer state, since clients can invent producer ids.
//!
//! At a limit, producers that have been idle for longer than any retry takes expire early. If that
//! frees no room, a leader refuses new producers, and those that it knows go on.

use penstock_core::{ApiError, ErrorCode, Millis};

use super::{Replica, Role};
use crate::context::{Context, Warning};

const MAX_ENTRIES_PER_LOG: usize = 100_000;
/// Kafka's producers give up on a batch after `delivery.timeout.ms`, by default 2 minutes in Java's
/// client and 5 in librdkafka.
const MIN_IDLE_MS: i64 = 300_000;
/// How often a full log or shard is searched for idle producers.
pub(super) const EXPIRY_INTERVAL_MS: Millis = 10_000;

/// How full a log with this many entries is, in percent. On a full shard, a log with under half of
/// an equal share still has room, so that one flooded topic does not close the others.
fn fullness(entries: usize, ctx: &Context) -> usize {
    let (limit, (total, logs)) =
        (ctx.node.config.max_producer_entries_per_shard, ctx.producer_entries);
    let is_large = entries > 0 && entries * 2 * logs >= limit;
    let of_shard = if is_large { total * 100 / limit } else { 0 };
    of_shard.max(entries * 100 / MAX_ENTRIES_PER_LOG)
}

impl Replica {
    /// Expires producers early if the log is full, and brings the shard's count up to date.
    #[inline]
    pub(super) fn count_producers(&mut self, ctx: &mut Context) {
        if self.log().map_or(0, |log| log.producer_entries()) != self.producer_entries {
            self.recount_producers(ctx);
            self.make_room_for_producers(ctx);
        }
    }

    pub(super) fn recount_producers(&mut self, ctx: &mut Context) {
        let log = self.log().filter(|_| !self.is_leaving);
        self.set_producer_entries(log.map_or(0, |log| log.producer_entries()), ctx);
    }

    pub(super) fn set_producer_entries(&mut self, entries: usize, ctx: &mut Context) {
        let before = std::mem::replace(&mut self.producer_entries, entries);
        let (total, logs) = &mut ctx.producer_entries;
        *total = *total + entries - before;
        *logs = *logs + usize::from(entries > 0) - usize::from(before > 0);
    }

    fn make_room_for_producers(&mut self, ctx: &mut Context) {
        let percent = fullness(self.producer_entries, ctx);
        let Some(log) = self.storage.log_mut().filter(|_| percent >= 100) else { return };
        if self.next_producer_expiry_ms <= ctx.now.steady_ms {
            self.next_producer_expiry_ms = ctx.now.steady_ms + EXPIRY_INTERVAL_MS;
            log.expire_producers(ctx.now.wall_ms - MIN_IDLE_MS);
        } else if percent >= 200
            && (!matches!(self.role, Role::Leader(_)) || self.state.active_link().is_some())
        {
            // A follower or a link cannot refuse what a leader has taken, and a recovery meets every
            // producer in the log.
            log.expire_longest_idle_producers();
        }
        self.recount_producers(ctx);
    }

    /// Forgets the producers whose ids have expired or, if the log is full, that are merely idle.
    pub(super) fn expire_producers(&mut self, ctx: &mut Context) {
        let idle_since_ms = ctx.now.wall_ms - ctx.node.config.producer_id_expiration_ms;
        self.storage.log_mut().into_iter().for_each(|log| log.expire_producers(idle_since_ms));
        self.recount_producers(ctx);
        self.make_room_for_producers(ctx);
    }

    /// Checks that the log has room for a producer that it does not know.
    pub(super) fn admit_producer(&mut self, ctx: &mut Context) -> Result<(), ApiError> {
        self.recount_producers(ctx);
        self.make_room_for_producers(ctx);
        let limit = match self.producer_entries {
            entries if fullness(entries, ctx) < 100 => return Ok(()),
            MAX_ENTRIES_PER_LOG.. => "the limit for one partition",
            _ => "its shard is at producer.state.max.entries.per.shard",
        };
        let cause = format!(
            "{} takes no new producer: it has {} that wrote within {} minutes ({limit}). Look for a \
             client that creates a producer for each record",
            self.name(),
            self.producer_entries,
            MIN_IDLE_MS / 60_000
        );
        ctx.warn_throttled(Warning::Denial, format_args!("{cause}"));
        Err(ErrorCode::ThrottlingQuotaExceeded.because(cause))
    }
}
