//! Makes the producers and consumers of a run, and spreads them over the workers.

use anyhow::{Context, Result, ensure};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::InitProducerIdRequest;
use penstock_client::{Client, Error};
use penstock_core::{NodeId, ProducerId};

use super::batch::ProducerIdentity;
use super::consumer::Consumer;
use super::coordinator::{Coordinator, KeyType};
use super::producer::Producer;
use super::transaction::Transactions;
use super::worker::Worker;
use super::{Shared, nanos};

/// The Java producer's default `transaction.timeout.ms`, which is added to a transaction's interval.
const TRANSACTION_TIMEOUT_MS: f64 = 60_000.0;

/// Assigns clients to threads round-robin. Producers come first, so that they share a thread with
/// consumers only when threads are few.
pub(super) fn add_clients(
    workers: &mut [Worker],
    client: &mut Client,
    shared: &Shared,
) -> Result<()> {
    let settings = &shared.settings;
    let mut turns = (0..workers.len()).cycle();
    for topic in 0..shared.topics.len() {
        for (id, at) in (0..settings.producers).zip(&mut turns) {
            penstock_host::check_interrupt()?;
            workers[at].producers.push(producer(topic, id, client, shared)?);
        }
    }
    for subscription in 0..shared.subscriptions.len() {
        for (place, at) in (0..settings.readers() as usize).zip(&mut turns) {
            workers[at].consumers.push(Consumer::new(subscription, place, shared));
        }
    }
    Ok(())
}

fn producer(topic: usize, id: u16, client: &mut Client, shared: &Shared) -> Result<Producer> {
    let settings = &shared.settings;
    let Some(interval_ms) = settings.transaction_interval_ms else {
        let identity = settings.idempotence.then(|| idempotent_identity(client)).transpose()?;
        return Ok(Producer::new(topic, id, identity, shared));
    };
    let key = format!("{}-producer-{id}", shared.topics[topic]);
    let request = InitProducerIdRequest::default()
        .with_transactional_id(Some(penstock_protocol::text(&key).into()))
        .with_transaction_timeout_ms((interval_ms + TRANSACTION_TIMEOUT_MS) as i32);
    let found = client.retry(|client| {
        let node = client.transaction_coordinator(&key)?;
        Ok((node, client.uses_transactions_v2(node)?, init_producer_id(client, node, &request)?))
    });
    let (node, is_v2, identity) =
        found.with_context(|| format!("cannot begin transactions as {key}"))?;
    let coordinator = Coordinator::new(key, KeyType::Transaction, node.0);
    let (interval, partitions) = (nanos(interval_ms / 1e3), settings.partitions as usize);
    let mut producer = Producer::new(topic, id, Some(identity), shared);
    producer.transactions =
        Some(Transactions::new(coordinator, identity, is_v2, interval, partitions));
    Ok(producer)
}

fn idempotent_identity(client: &mut Client) -> Result<ProducerIdentity> {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let brokers = client.metadata(Some(&[]))?.brokers;
    ensure!(!brokers.is_empty(), "the cluster has no live broker");
    let mut attempts = 0;
    let identity = client.retry(|client| {
        attempts += 1;
        init_producer_id(client, brokers[attempts % brokers.len()].id, &request)
    });
    identity.context("cannot get a producer id; --idempotence false needs none")
}

fn init_producer_id(
    client: &mut Client,
    node: NodeId,
    request: &InitProducerIdRequest,
) -> Result<ProducerIdentity, Error> {
    let response = client.call(node, request)?;
    if let Some(code) = ResponseError::try_from_code(response.error_code) {
        return Err(Error::Refused { code, message: format!("the broker returned {code}") });
    }
    Ok(ProducerIdentity {
        id: ProducerId(response.producer_id.0),
        epoch: response.producer_epoch,
        first_number: 0,
        is_transactional: request.transactional_id.is_some(),
    })
}
