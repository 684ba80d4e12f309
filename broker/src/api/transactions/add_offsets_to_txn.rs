//! AddOffsetsToTxn: adds the group's partition of the offsets topic, which it creates if need be.

use penstock_coordinator::transactions::Request;

use super::{ask, code, permit};
use crate::api::coordinated::id_and_epoch;
use crate::api::internal_topics::with_topic;
use crate::api::prelude::*;
use crate::view::CoordinatorType;

impl Handler for AddOffsetsToTxnRequest {
    const SHAPE: &'static [Field] = &[TEXT, INT64, INT16, TEXT];

    fn handle(self, call: &mut Call) -> Step {
        let (id, group) = (self.transactional_id.to_string(), self.group_id.to_string());
        let id_and_epoch = id_and_epoch(self.producer_id, self.producer_epoch);
        let respond = |call: &Call, code| {
            call.reply(&AddOffsetsToTxnResponse::default().with_error_code(code))
        };
        let may_read = || call.auth().require(Operation::Read, (ResourceType::Group, &group));
        if let Err(refusal) = permit(Operation::Write, &id, call).and_then(|()| may_read()) {
            return respond(call, refusal.code.into());
        }
        with_topic(CoordinatorType::Group, call, move |call, _| {
            match CoordinatorType::Group.partition(&group, &call.ctx.view) {
                Some(partition) => {
                    let request = Request::Add(id_and_epoch, [partition].into());
                    ask(&id, request, call, move |call, reply| respond(call, code(&reply, 2, call)))
                }
                None => respond(call, ErrorCode::CoordinatorNotAvailable.into()),
            }
        })
    }
}
