//! EndTxn, which is answered once the decision is replicated. The markers follow.

use penstock_coordinator::transactions::Request;

use super::{ask, code};
use crate::api::coordinated::id_and_epoch;
use crate::api::prelude::*;

impl Handler for EndTxnRequest {
    const SHAPE: &'static [Field] = &[TEXT, INT64, INT16, INT8];
    const NEWEST: i16 = 4;

    fn handle(self, call: &mut Call) -> Step {
        let request =
            Request::End(id_and_epoch(self.producer_id, self.producer_epoch), self.committed);
        ask(&self.transactional_id, request, call, |call, reply| {
            call.reply(&EndTxnResponse::default().with_error_code(code(&reply, 2, call)))
        })
    }
}
