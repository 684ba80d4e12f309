//! DescribeTransactions, of ids that this node coordinates.

use std::collections::BTreeSet;

use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use penstock_coordinator::transactions::{self, Description, Request};
use penstock_coordinator::{Reply, Response};

use super::addressed;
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
            let items = replies.iter().map(|it| 1 + found(it).map_or(0, |it| it.partitions.len()));
            call.reply_with(items.sum(), |snapshot| {
                let states = ids.into_iter().zip(replies).map(|(id, reply)| {
                    let state = match found(&reply) {
                        Some(found) => described(found, snapshot),
                        None => TransactionState::default().with_error_code(error_fields(&reply).0),
                    };
                    state.with_transactional_id(id.into())
                });
                DescribeTransactionsResponse::default().with_transaction_states(states.collect())
            })
        };
        ask_coordinators(requests, respond)
    }
}

fn found(reply: &Reply) -> Option<&Description> {
    match reply {
        Ok(Response::Transaction(transactions::Response::Described(found))) => Some(found),
        _ => None,
    }
}

fn described(found: &Description, snapshot: &Snapshot) -> TransactionState {
    let topics = by_topic(&found.partitions).into_iter().filter_map(|(id, indexes)| {
        let name = text(&snapshot.view.image.topics.get(&id)?.name);
        snapshot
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
