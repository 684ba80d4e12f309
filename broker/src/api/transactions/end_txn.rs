//! EndTxn, which is answered once the decision is replicated. The markers follow. Version 5 belongs
//! to transactions v2: it bumps the producer's epoch, and returns the new one.

use penstock_coordinator::Reply;
use penstock_coordinator::transactions::Request;

use super::producer_ids::with_fresh_id;
use super::{ask, code, granted, permit};
use crate::api::coordinated::id_and_epoch;
use crate::api::prelude::*;

impl Handler for EndTxnRequest {
    const SHAPE: &'static [Field] = &[TEXT, INT64, INT16, INT8];

    fn handle(self, call: &mut Call) -> Step {
        let (id, commits) = (&self.transactional_id, self.committed);
        let id_and_epoch = id_and_epoch(self.producer_id, self.producer_epoch);
        if call.header.version < 5 || !call.ctx.view.image.serves_transactions_v2() {
            return ask(id, Request::End(id_and_epoch, commits), call, respond);
        }
        let request = move |fresh| Request::EndAndBump { id_and_epoch, commits, fresh };
        if !id_and_epoch.is_last() {
            return ask(id, request(None), call, respond);
        }
        if let Err(refusal) = permit(Operation::Write, id, call) {
            return respond(call, Err(refusal));
        }
        let id = id.to_string();
        with_fresh_id(call, move |call, fresh| match fresh {
            Ok(fresh) => ask(&id, request(Some(fresh)), call, respond),
            Err(code) => respond(call, Err(code.because("no producer id is available"))),
        })
    }
}

/// Without a bump the producer id and epoch are -1, which has a client keep its sequences.
fn respond(call: &mut Call, reply: Reply) -> Step {
    let (producer, epoch) = granted(&reply).map_or((-1, -1), |next| (next.producer.0, next.epoch));
    let response = EndTxnResponse::default().with_error_code(code(&reply, 2, call));
    call.reply(&response.with_producer_id(producer.into()).with_producer_epoch(epoch))
}
