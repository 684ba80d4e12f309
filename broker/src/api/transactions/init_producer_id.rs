//! InitProducerId. The coordinator of a transactional id is offered an unused producer id, and takes
//! it if the transactional id is new.

use penstock_coordinator::transactions::{self, ProducerIdAndEpoch};
use penstock_core::ProducerId;

use super::producer_ids::with_fresh_id;
use super::{ask, code, granted, permit};
use crate::api::coordinated::id_and_epoch;
use crate::api::prelude::*;

struct InitRequest {
    id: Option<String>,
    timeout_ms: i32,
    id_and_epoch: Option<ProducerIdAndEpoch>,
}

impl Handler for InitProducerIdRequest {
    const SHAPE: &'static [Field] = &[TEXT, INT32, since(3, &INT64), since(3, &INT16)];

    fn handle(self, call: &mut Call) -> Step {
        let (id, is_new) =
            (self.transactional_id.map(|id| id.to_string()), self.producer_id.0 == -1);
        if id.as_deref() == Some("") || is_new != (self.producer_epoch == -1) {
            return refuse(call, ErrorCode::InvalidRequest.into());
        }
        let permitted = match &id {
            Some(id) => permit(Operation::Write, id, call),
            None if call.auth().may_write_some_topic() => Ok(()),
            None => call.auth().require(Operation::IdempotentWrite, CLUSTER),
        };
        if let Err(refusal) = permitted {
            return refuse(call, refusal.code.into());
        }
        let id_and_epoch = (!is_new).then(|| id_and_epoch(self.producer_id, self.producer_epoch));
        let asked = InitRequest { id, timeout_ms: self.transaction_timeout_ms, id_and_epoch };
        with_fresh_id(call, |call, fresh| match fresh {
            Ok(fresh) => hand_out(asked, fresh, call),
            Err(code) => refuse(call, code.into()),
        })
    }
}

fn hand_out(asked: InitRequest, fresh: ProducerId, call: &mut Call) -> Step {
    let InitRequest { id, timeout_ms, id_and_epoch } = asked;
    let Some(id) = id else { return grant(call, ProducerIdAndEpoch { producer: fresh, epoch: 0 }) };
    let request = transactions::Request::Init { timeout_ms, id_and_epoch, fresh };
    ask(&id, request, call, |call, reply| match granted(&reply) {
        Some(id_and_epoch) => grant(call, id_and_epoch),
        None => refuse(call, code(&reply, 4, call)),
    })
}

fn grant(call: &Call, id_and_epoch: ProducerIdAndEpoch) -> Step {
    let response =
        InitProducerIdResponse::default().with_producer_id(id_and_epoch.producer.0.into());
    call.reply(&response.with_producer_epoch(id_and_epoch.epoch))
}

fn refuse(call: &Call, code: i16) -> Step {
    call.reply(&InitProducerIdResponse::default().with_error_code(code).with_producer_epoch(-1))
}
