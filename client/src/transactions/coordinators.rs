//! Lists and describes transactional ids at their coordinators, without causing
//! `__transaction_state` to be created.

use std::collections::BTreeSet;
use std::time::Duration;

use kafka_protocol::ResponseError::TransactionalIdNotFound;
use kafka_protocol::messages::describe_transactions_response::TransactionState;
use kafka_protocol::messages::{
    DescribeTransactionsRequest, FindCoordinatorRequest, ListTransactionsRequest, TransactionalId,
};
use penstock_core::protocol::TRANSACTIONS_TOPIC;
use penstock_core::{NodeId, ProducerId};

use super::{OPEN_STATES, Transaction};
use crate::{Client, Error, Result, TopicPartition, check, metadata, text};

const TRANSACTION_KEY: i8 = 1;
const IDS_PER_REQUEST: usize = 1000;

pub(super) enum Filter {
    All,
    Open,
    /// The transactional ids of these producers. The set must not be empty.
    Producers(BTreeSet<ProducerId>),
}

impl Client {
    /// Describes the transactional ids that match. Fails unless every coordinator responds, so an
    /// id that is missing from the result does not exist.
    pub(super) fn transactions(&mut self, filter: Filter) -> Result<Vec<Transaction>> {
        let mut request = ListTransactionsRequest::default();
        match filter {
            Filter::All => {}
            Filter::Open => request.state_filters = OPEN_STATES.map(text).into(),
            Filter::Producers(ids) => {
                request.producer_id_filters = ids.iter().map(|id| id.0.into()).collect();
            }
        }
        self.retry(|client| {
            let cluster = client.refresh(Some(&[TRANSACTIONS_TOPIC]))?;
            let mut leaders = BTreeSet::new();
            for partition in cluster.partitions() {
                leaders.insert(partition.leader.ok_or_else(|| no_coordinator(&partition.id))?);
            }
            let (mut found, mut heard) = (Vec::new(), BTreeSet::new());
            for broker in leaders {
                // ListTransactions does not say which partitions it covered, so check leadership
                // before and after.
                let before = client.coordinated_by(broker)?;
                let response = client.call(broker, &request)?;
                let subject = format_args!("cannot list the transactions of broker {broker}");
                check(response.error_code, None, subject)?;
                heard.extend(&before & &client.coordinated_by(broker)?);
                for listed in response.transaction_states.chunks(IDS_PER_REQUEST) {
                    let ids = listed.iter().map(|one| one.transactional_id.clone());
                    found.extend(client.describe_at(broker, ids.collect())?);
                }
            }
            let missing = cluster.partitions().find(|one| !heard.contains(&one.id.index));
            missing.map_or(Ok(found), |partition| Err(no_coordinator(&partition.id)))
        })
    }

    /// The partitions of `__transaction_state` that a broker believes it leads.
    fn coordinated_by(&mut self, broker: NodeId) -> Result<BTreeSet<i32>> {
        let response = self.call(broker, &metadata::request(Some(&[TRANSACTIONS_TOPIC])))?;
        let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
        let led = partitions.filter(|partition| partition.leader_id.0 == broker.0);
        Ok(led.map(|partition| partition.partition_index).collect())
    }

    /// Describes one transactional id at its coordinator.
    pub(super) fn describe_transaction(&mut self, id: &str) -> Result<Transaction> {
        if id.is_empty() {
            return Err(Error::Invalid("a transactional id cannot be empty".into()));
        }
        let unknown = || Error::NoSuchTransaction(id.into());
        self.metadata(Some(&[TRANSACTIONS_TOPIC]))?.topics.first().ok_or_else(unknown)?;
        self.retry(|client| {
            let coordinator = client.transaction_coordinator(id)?;
            client.describe_at(coordinator, vec![text(id)])?.pop().ok_or_else(unknown)
        })
    }

    /// Finds a transaction coordinator, without retries. This creates `__transaction_state` if
    /// that topic is missing.
    pub fn transaction_coordinator(&mut self, id: &str) -> Result<NodeId> {
        let request = FindCoordinatorRequest::default().with_key_type(TRANSACTION_KEY);
        self.find_coordinator(&request.with_key(text(id)), &id.escape_debug().to_string())
    }

    /// Sends DescribeTransactions without retries, and leaves out the ids that do not exist.
    fn describe_at(
        &mut self,
        coordinator: NodeId,
        ids: Vec<TransactionalId>,
    ) -> Result<Vec<Transaction>> {
        let request = DescribeTransactionsRequest::default().with_transactional_ids(ids);
        let states = self.call(coordinator, &request)?.transaction_states;
        if states.len() < request.transactional_ids.len() {
            return Err(Error::omitted("a transactional id"));
        }
        let known = states.iter().filter(|one| one.error_code != TransactionalIdNotFound.code());
        known.map(|state| read(coordinator, state)).collect()
    }
}

fn no_coordinator(id: &TopicPartition) -> Error {
    Error::Unavailable(format!("{id} has no leader, so some transactions have no coordinator"))
}

fn read(coordinator: NodeId, state: &TransactionState) -> Result<Transaction> {
    let id = state.transactional_id.to_string();
    check(state.error_code, None, format_args!("cannot describe {}", id.escape_debug()))?;
    let partitions = state.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|index| (TopicPartition::new(&topic.topic, *index), None))
    });
    Ok(Transaction {
        id,
        coordinator,
        state: state.transaction_state.to_string(),
        producer: ProducerId(state.producer_id.0),
        epoch: state.producer_epoch,
        timeout: Duration::from_millis(state.transaction_timeout_ms.max(0) as u64),
        started_ms: Some(state.transaction_start_time_ms).filter(|ms| *ms >= 0),
        partitions: partitions.collect(),
    })
}
