//! The responses to ShareFetch and ShareAcknowledge.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use kafka_protocol::messages::ApiKey;
use penstock_coordinator::share::AcquiredRecords;
use penstock_core::{ApiError, ErrorCode, PartitionId};
use penstock_protocol::TopicKey;
use penstock_protocol::share_response::{self, Head, Part};
use penstock_storage::log::Slice;

use crate::api::fetch::sendable;
use crate::api::{Call, Step};
use crate::metrics::FetchedBytes;
use crate::outbox::Network;

#[derive(Default)]
pub(super) struct PartitionResult {
    /// Why the acknowledgements failed, if they did.
    pub acknowledged: Option<ApiError>,
    /// Why the fetch failed, if it did.
    pub error: Option<ApiError>,
    pub records: Option<(Slice, AcquiredRecords)>,
    /// Whether the acquisition of `records` has been undone.
    pub is_unstored: bool,
}

fn head(call: &Call) -> Head<'static> {
    Head {
        is_fetch: call.header.key == ApiKey::ShareFetch as i16,
        version: call.header.version,
        correlation_id: call.header.correlation_id,
        ..Head::default()
    }
}

/// The response to a request that is rejected as a whole.
pub(super) fn refusal(error: &ApiError, call: &mut Call) -> Step {
    call.ctx.counts.error(call.header.key, error.code);
    let head = Head { error: Some(error), ..head(call) };
    Step::Reply(share_response::encode::<()>(head, Vec::new()).swap_remove(0).0)
}

/// Counts the errors and the records that are about to be sent, and returns the records' size.
pub(super) fn count(results: &BTreeMap<PartitionId, PartitionResult>, call: &mut Call) -> usize {
    let (counts, mut total) = (&mut call.ctx.counts, FetchedBytes::default());
    for (id, result) in results {
        let errors = result.acknowledged.iter().chain(&result.error);
        errors.for_each(|error| counts.error(call.header.key, error.code));
        if let Some((slice, _)) = result.records.as_ref().filter(|_| !result.is_unstored) {
            let bytes = FetchedBytes::of(slice);
            counts.topic(id.topic).by_consumers += bytes;
            total += bytes;
        }
    }
    if total.cache + total.disk > 0 {
        counts.fetched_by(&call.client.client_id, total, call.ctx.now.steady_ms);
    }
    (total.cache + total.disk) as usize
}

pub(super) fn send(
    results: BTreeMap<PartitionId, PartitionResult>,
    group: &str,
    throttle_ms: i32,
    call: &mut Call,
) {
    let (ctx, listener) = (&*call.ctx, call.listener_name());
    let newest_view = LazyCell::new(|| ctx.node.newest_view());
    let part = |(id, result): (PartitionId, PartitionResult)| {
        let PartitionResult { acknowledged, error, records, is_unstored } = result;
        let codes = error.iter().chain(&acknowledged).map(|it| it.code);
        let current_leader =
            codes.filter(|code| *code == ErrorCode::NotLeaderOrFollower).find_map(|code| {
                newest_view.current_leader(
                    (&TopicKey::Id(id.topic), id.index),
                    code,
                    listener,
                    ctx.me(),
                )
            });
        let (slice, acquired) = records.filter(|_| !is_unstored).unwrap_or_default();
        Part { id, error, acknowledged, current_leader, records: sendable(slice), acquired }
    };
    let lock_ms =
        ctx.node.config.groups.of_group(&ctx.view.image, group).share.record_lock_duration_ms
            as i32;
    let pieces = share_response::encode(
        Head { throttle_ms, lock_ms, ..head(call) },
        results.into_iter().map(part).collect(),
    );
    drop(newest_view);
    let send = |(bytes, slice)| Network::Send(call.connection, bytes, slice);
    call.ctx.out.network.extend(pieces.into_iter().map(send));
}
