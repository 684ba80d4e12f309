//! ListTransactions: the ids that this node coordinates, from all its shards.

use std::sync::Arc;

use kafka_protocol::messages::list_transactions_response::TransactionState;
use penstock_coordinator::transactions::{self, Filter, Listing, Request, STATES};
use penstock_coordinator::work::JOB_PIECE;
use penstock_coordinator::{Pattern, Response};
use penstock_core::ProducerId;

use crate::api::coordinated::{Listed, Lister};
use crate::api::prelude::*;
use crate::message::CoordinatorRequest;
use crate::message::Pool;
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
        });
        let regex =
            self.transactional_id_pattern.filter(|it| !it.is_empty()).map(|it| it.to_string());
        let request = move |from| {
            let filter = filter.clone();
            CoordinatorRequest::Transaction(String::new(), Request::List { filter, from })
        };
        let page = |response| match response {
            Response::Transaction(transactions::Response::Listed(page)) => Some(page),
            _ => None,
        };
        let then = move |call: &mut Call, Listed { pages, error_code }| {
            let response = response.with_error_code(error_code);
            let Some(regex) = regex else { return respond(response, pages, call) };
            Step::offload(
                Pool::Compute,
                move || Pattern::compile(&regex),
                |call, pattern| match pattern {
                    Ok(pattern) => keep_matching(pattern, pages, Vec::new(), response),
                    Err(error) => call.reply(&response.with_error_code(error.code.into())),
                },
            )
        };
        Lister::list(CoordinatorType::Transaction, request, page, call, then)
    }
}

/// Moves the ids that match from `pages` to `matched`, in one job for each piece, and responds.
fn keep_matching(
    pattern: Pattern,
    mut pages: Vec<Vec<Listing>>,
    mut matched: Vec<Listing>,
    response: ListTransactionsResponse,
) -> Step {
    let work = move || {
        let mut work = 0;
        while work < JOB_PIECE
            && let Some(page) = pages.last_mut()
        {
            let Some(one) = page.pop() else {
                pages.pop();
                continue;
            };
            work += 1 + pattern.match_work(&one.id);
            matched.extend(pattern.is_match(&one.id).then_some(one));
        }
        if pages.is_empty() {
            matched.reverse();
        }
        (pattern, pages, matched)
    };
    Step::offload(Pool::Compute, work, |call, (pattern, pages, matched)| match pages.is_empty() {
        true => respond(response, vec![matched], call),
        false => keep_matching(pattern, pages, matched, response),
    })
}

fn respond(response: ListTransactionsResponse, pages: Vec<Vec<Listing>>, call: &Call) -> Step {
    call.reply_with(pages.iter().map(Vec::len).sum(), |snapshot| {
        let is_visible = |one: &Listing| {
            snapshot.may(Operation::Describe, (ResourceType::TransactionalId, &one.id))
        };
        let states = pages.into_iter().flatten().filter(is_visible).map(|one| {
            TransactionState::default()
                .with_transactional_id(TransactionalId(text(&one.id)))
                .with_producer_id(one.producer.0.into())
                .with_transaction_state(one.state.into())
        });
        response.with_transaction_states(states.collect())
    })
}
