//! DescribeTransactions, of ids that this node coordinates.

use std::collections::BTreeSet;

use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use penstock_coordinator::transactions::{self, Description, Request};
use penstock_coordinator::{Reply, Response};

use super::{addressed, code};
use crate::api::coordinated::by_topic;
use crate::api::gather::ask_coordinators;
use crate::api::prelude::*;

impl Handler for DescribeTransactionsRequest {
    const SHAPE: &'static [Field] = &[Each(&TEXT)];

    fn handle(self, call: &mut Call) -> Step {
        let mut seen = BTreeSet::new();
        let ids = self.transactional_ids.iter().filter(|id| seen.insert(*id));
        let (ids, requests): (Vec<_>, _) =
            ids.map(|id| (text(id), addressed(id, Request::Describe, call))).unzip();
        let respond = move |call: &mut Call, replies: Vec<Reply>| {
            let states = ids.into_iter().zip(replies).map(|(id, reply)| {
                let state = match &reply {
                    Ok(Response::Transaction(transactions::Response::Described(found))) => {
                        described(found, call)
                    }
                    _ => TransactionState::default().with_error_code(code(&reply, 0, call)),
                };
                state.with_transactional_id(id.into())
            });
            call.reply(
                &DescribeTransactionsResponse::default().with_transaction_states(states.collect()),
            )
        };
        ask_coordinators(requests, respond)
    }
}

fn described(found: &Description, call: &Call) -> TransactionState {
    let topics = by_topic(&found.partitions).into_iter().filter_map(|(id, indexes)| {
        let name = text(&call.ctx.view.image.topics.get(&id)?.name);
        call.auth()
            .may_describe_topic(&name)
            .then(|| TopicData::default().with_topic(name.into()).with_partitions(indexes))
    });
    TransactionState::default()
        .with_transaction_state(found.state.into())
        .with_transaction_timeout_ms(found.timeout_ms)
        .with_transaction_start_time_ms(found.started_ms.unwrap_or(-1))
        .with_producer_id(found.id_and_epoch.producer.0.into())
        .with_producer_epoch(found.id_and_epoch.epoch)
        .with_topics(topics.collect())
}
