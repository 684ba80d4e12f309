//! Unused producer ids. A node's shards hand out ids from one block, so that a producer needs the
//! controller only when that is used up.

use penstock_controller::{Request, Response};
use penstock_core::{ErrorCode, ProducerId};

use crate::api::{Call, Step, ask_controller};

/// The client is told to retry if the controller takes longer than this to allocate ids.
const ALLOCATION_TIMEOUT_MS: i32 = 2000;

/// Goes on with an unused producer id, or with an error that clients retry.
pub(super) fn with_fresh_id(
    call: &mut Call,
    then: impl FnOnce(&mut Call, Result<ProducerId, ErrorCode>) -> Step + 'static,
) -> Step {
    let fresh = call.ctx.node.producer_ids().next();
    if let Some(fresh) = fresh {
        return then(call, Ok(ProducerId(fresh)));
    }
    ask_controller(Request::AllocateProducerIds, ALLOCATION_TIMEOUT_MS, |call, reply| {
        let mut ids = call.ctx.node.producer_ids();
        if let Ok(Response::ProducerIds { first, count }) = reply {
            *ids = first.0..first.0 + i64::from(count);
        }
        let fresh = ids.next();
        drop(ids);
        then(call, fresh.map(ProducerId).ok_or(ErrorCode::CoordinatorLoadInProgress))
    })
}
