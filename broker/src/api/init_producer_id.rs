//! InitProducerId, for idempotent producers. Each shard hands out ids from a block of its own.

use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};
use penstock_core::ErrorCode;
use penstock_replication::{Request, Response};

use super::{Call, Handler, Step, ask_controller};
use crate::wire::shape::{Field, INT16, INT32, INT64, TEXT, since};

/// The client is told to try again if the controller takes longer.
const ALLOCATION_TIMEOUT_MS: i32 = 2000;

impl Handler for InitProducerIdRequest {
    const SHAPE: &'static [Field] = &[TEXT, INT32, since(3, &INT64), since(3, &INT16)];

    fn handle(self, call: &mut Call) -> Step {
        match self.transactional_id {
            Some(id) if id.is_empty() => refuse(call, ErrorCode::InvalidRequest),
            Some(_) => refuse(call, ErrorCode::CoordinatorNotAvailable),
            None if (self.producer_id.0 == -1) != (self.producer_epoch == -1) => {
                refuse(call, ErrorCode::InvalidRequest)
            }
            None if !call.env.producer_ids.is_empty() => hand_out(call),
            None => ask_controller(
                Request::AllocateProducerIds,
                ALLOCATION_TIMEOUT_MS,
                |call, reply| {
                    if let Ok(Response::ProducerIds { first, count }) = reply {
                        call.env.producer_ids = first.0..first.0 + i64::from(count);
                    }
                    hand_out(call)
                },
            ),
        }
    }
}

fn hand_out(call: &mut Call) -> Step {
    match call.env.producer_ids.next() {
        Some(id) => call.reply(&InitProducerIdResponse::default().with_producer_id(id.into())),
        None => refuse(call, ErrorCode::CoordinatorLoadInProgress),
    }
}

fn refuse(call: &Call, code: ErrorCode) -> Step {
    call.reply(
        &InitProducerIdResponse::default().with_error_code(code.into()).with_producer_epoch(-1),
    )
}
