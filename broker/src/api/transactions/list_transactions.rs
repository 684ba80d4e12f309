//! ListTransactions: the ids that this node coordinates, from all its shards.

use std::sync::Arc;

use kafka_protocol::messages::list_transactions_response::TransactionState;
use penstock_coordinator::transactions::{self, Filter, Request, STATES};
use penstock_coordinator::{Reply, Response};
use penstock_core::ProducerId;

use crate::api::gather::ask_coordinators;
use crate::api::prelude::*;
use crate::message::CoordinatorRequest;
use crate::view::CoordinatorType;

impl Handler for ListTransactionsRequest {
    const SHAPE: &'static [Field] = &[Each(&TEXT), Each(&INT64), since(1, &INT64), since(2, &TEXT)];

    fn handle(self, call: &mut Call) -> Step {
        let (known, unknown): (Vec<_>, Vec<_>) =
            self.state_filters.iter().partition(|state| STATES.contains(&&***state));
        let mut response = ListTransactionsResponse::default();
        response.unknown_state_filters = unknown.into_iter().map(|state| text(state)).collect();
        let filter = Arc::new(Filter {
            states: (!self.state_filters.is_empty())
                .then(|| known.iter().map(|state| state.to_string()).collect()),
            producers: self.producer_id_filters.iter().map(|id| ProducerId(id.0)).collect(),
            older_than_ms: Some(self.duration_filter).filter(|ms| *ms >= 0),
            pattern: self
                .transactional_id_pattern
                .filter(|it| !it.is_empty())
                .map(|it| it.to_string()),
        });
        let request =
            || CoordinatorRequest::Transaction(String::new(), Request::List(filter.clone()));
        let requests = CoordinatorType::Transaction
            .routes_here(&call.ctx.view, call.ctx.me())
            .map(|route| Ok((route, request())));
        let respond = move |call: &mut Call, replies: Vec<Reply>| {
            for reply in replies {
                match reply {
                    Ok(Response::Transaction(transactions::Response::Listed(all))) => {
                        let is_visible = |id: &str| {
                            call.auth()
                                .may(Operation::Describe, (ResourceType::TransactionalId, id))
                        };
                        response.transaction_states.extend(
                            all.into_iter().filter(|one| is_visible(&one.0)).map(
                                |(id, producer, state)| {
                                    TransactionState::default()
                                        .with_transactional_id(TransactionalId(id.into()))
                                        .with_producer_id(producer.0.into())
                                        .with_transaction_state(state.into())
                                },
                            ),
                        );
                    }
                    Err(error) if error.code != ErrorCode::NotCoordinator => {
                        response.error_code = error.code.into()
                    }
                    _ => {}
                }
            }
            call.reply(&response)
        };
        ask_coordinators(requests.collect(), respond)
    }
}
