//! The APIs of transactions.

mod add_offsets_to_txn;
mod add_partitions_to_txn;
mod describe_producers;
mod describe_transactions;
mod end_txn;
mod init_producer_id;
mod list_transactions;
mod producer_ids;
mod write_txn_markers;

use penstock_coordinator::transactions::{self, ProducerIdAndEpoch, Request};
use penstock_coordinator::{Reply, Response};
use penstock_core::access::{Operation, ResourceType};
use penstock_core::{ApiError, ErrorCode};

use super::coordinated::ask_coordinator;
use super::{Call, Step};
use crate::message::CoordinatorRequest;
use crate::view::{CoordinatorType, Route};

fn permit(operation: Operation, id: &str, call: &Call) -> Result<(), ApiError> {
    call.auth().require(operation, (ResourceType::TransactionalId, id))
}

fn addressed(
    id: &str,
    request: Request,
    call: &Call,
) -> Result<(Route, CoordinatorRequest), ApiError> {
    let operation =
        if let Request::Describe = request { Operation::Describe } else { Operation::Write };
    permit(operation, id, call)?;
    let route = CoordinatorType::Transaction.route(id, &call.ctx.view)?;
    Ok((route, CoordinatorRequest::Transaction(id.into(), request)))
}

fn ask(
    id: &str,
    request: Request,
    call: &Call,
    then: impl FnOnce(&mut Call, Reply) -> Step + 'static,
) -> Step {
    ask_coordinator(addressed(id, request, call), then)
}

/// The id and epoch that a reply gives the producer, if it gives any.
fn granted(reply: &Reply) -> Option<ProducerIdAndEpoch> {
    match reply {
        Ok(Response::Transaction(transactions::Response::Initialized(next))) => Some(*next),
        _ => None,
    }
}

/// Before version `knows_fencing`, a fenced producer is told that its epoch is invalid.
fn code(reply: &Reply, knows_fencing: i16, call: &Call) -> i16 {
    match reply.as_ref().map_err(|error| error.code) {
        Ok(_) => 0,
        Err(ErrorCode::ProducerFenced) if call.header.version < knows_fencing => {
            ErrorCode::InvalidProducerEpoch.into()
        }
        Err(code) => code.into(),
    }
}
