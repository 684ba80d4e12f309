//! Aborts a transaction through its coordinator, or a hanging transaction in one partition.

use std::collections::BTreeMap;
use std::slice;

use kafka_protocol::ResponseError::{
    ConcurrentTransactions, InvalidTransactionTimeout, ProducerFenced,
};
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::{InitProducerIdRequest, WriteTxnMarkersRequest};
use penstock_core::{NodeId, Offset, ProducerId};

use super::{ONGOING, OpenStatus, OpenTransaction, Transaction};
use crate::{Client, Error, Result, TopicPartition, check, text};

impl Transaction {
    /// Fails unless the transaction can still be aborted.
    pub fn require_ongoing(&self) -> Result<()> {
        let (id, state) = (self.id.escape_debug(), &self.state);
        Err(Error::Invalid(match self.is_open() {
            true if state == ONGOING => return Ok(()),
            true => format!("the transaction of {id} is decided already: its state is {state}"),
            false => format!("{id} has no open transaction: its state is {state}"),
        }))
    }
}

impl Client {
    /// Aborts a transaction by fencing its producer, and waits for the markers. Fails if the
    /// transaction has ended since `seen` was described.
    pub fn abort_transaction(&mut self, seen: &Transaction) -> Result<()> {
        let (id, shown) = (&seen.id, seen.id.escape_debug());
        let now = self.describe_transaction(id)?;
        now.require_ongoing()?;
        if (now.producer, now.epoch, now.started_ms) != (seen.producer, seen.epoch, seen.started_ms)
        {
            let cause = format!("nothing changed, as {shown} has begun another transaction");
            return Err(Error::Invalid(cause));
        }
        // A bump on the producer's behalf aborts its open transaction, and leaves the outcome to be
        // described. The producer could take that epoch over, so a fence follows.
        match self.init_producer_id(seen, Some((seen.producer, seen.epoch))) {
            Err(error) if error.code() == Some(ProducerFenced) => {}
            outcome => outcome?,
        }
        let after = self.describe_transaction(id)?;
        self.init_producer_id(seen, None)?;
        let is_next = (after.producer, after.epoch) == (seen.producer, seen.epoch.wrapping_add(1));
        if !(is_next && after.state.ends_with("Abort")) {
            return Err(Error::Invalid(format!(
                "the producer of {shown} is fenced, but it had just ended the transaction itself, \
                 and may have committed it"
            )));
        }
        Ok(())
    }

    /// Bumps a transactional id's epoch, as the `producer` or else as a new one that fences it.
    fn init_producer_id(
        &mut self,
        seen: &Transaction,
        producer: Option<(ProducerId, i16)>,
    ) -> Result<()> {
        let (id, shown) = (&seen.id, seen.id.escape_debug());
        let (producer_id, epoch) = producer.unwrap_or((ProducerId(-1), -1));
        let mut request = InitProducerIdRequest::default()
            .with_transactional_id(Some(text(id)))
            .with_transaction_timeout_ms(seen.timeout.as_millis() as i32)
            .with_producer_id(producer_id.0.into())
            .with_producer_epoch(epoch);
        self.retry(|client| {
            let coordinator = client.transaction_coordinator(id)?;
            let mut code = client.call(coordinator, &request)?.error_code;
            // `transaction.max.timeout.ms` has been lowered since. Any timeout will do, as no
            // producer uses it.
            if code == InvalidTransactionTimeout.code() {
                request.transaction_timeout_ms = 1;
                code = client.call(coordinator, &request)?.error_code;
            }
            match code == ConcurrentTransactions.code() {
                true if producer.is_some() => Ok(()),
                true => Err(Error::Unavailable(format!(
                    "the transaction of {shown} is decided, and some partition still lacks its marker"
                ))),
                false => check(code, None, format_args!("cannot abort the transaction of {shown}")),
            }
        })
    }

    /// Finds the hanging transaction in a partition: the only one, or the one that starts at
    /// `start`.
    pub fn hanging_in(
        &mut self,
        id: &TopicPartition,
        start: Option<Offset>,
    ) -> Result<OpenTransaction> {
        self.topic(&id.topic)?.partition(id.index)?;
        let open = self.open_transactions(slice::from_ref(id))?;
        let starts = |open_txns: &[&OpenTransaction]| {
            Vec::from_iter(open_txns.iter().map(|open_txn| open_txn.start.to_string())).join(", ")
        };
        let (hanging, live): (Vec<_>, Vec<_>) = (open.iter())
            .filter(|open_txn| start.is_none_or(|start| open_txn.start == start))
            .partition(|open_txn| open_txn.is_hanging());
        Err(Error::Invalid(match (&hanging[..], live.first(), start) {
            ([only], ..) => return Ok((*only).clone()),
            ([_, ..], ..) => format!(
                "several transactions hang in {id}, from offsets {}. Choose one by its start offset",
                starts(&hanging)
            ),
            (_, Some(live), _) => not_hanging(live),
            (_, _, Some(start)) if !open.is_empty() => format!(
                "no open transaction starts at offset {start} of {id}, only at {}",
                starts(&Vec::from_iter(&open))
            ),
            _ => format!("no transaction is open in {id}"),
        }))
    }

    /// Writes an abort marker for a transaction, provided that it is still hanging.
    pub fn abort_hanging(&mut self, seen: &OpenTransaction) -> Result<()> {
        let id = &seen.partition;
        self.hanging_in(id, Some(seen.start))?;
        let outcome = self.call_leaders([id], |client, leader, led| {
            // A marker ends whatever its producer has open, so a retry must not repeat a marker
            // that was written.
            let open = client.open_at(leader, led)?.remove(id);
            let open = open.ok_or_else(|| Error::omitted(id))??;
            let open_txn = open.iter().find(|open_txn| open_txn.key() == seen.key());
            let written = open_txn.map_or(Ok(()), |open_txn| client.write_abort(leader, open_txn));
            Ok(BTreeMap::from([(id.clone(), written)]))
        });
        outcome.map(drop)
    }

    fn write_abort(&mut self, leader: NodeId, open_txn: &OpenTransaction) -> Result<()> {
        let id = &open_txn.partition;
        let topic = WritableTxnMarkerTopic::default()
            .with_name(text(&id.topic))
            .with_partition_indexes(vec![id.index]);
        let marker = WritableTxnMarker::default()
            .with_producer_id(open_txn.producer.0.into())
            .with_producer_epoch(open_txn.epoch)
            .with_transaction_result(false)
            .with_coordinator_epoch(open_txn.coordinator_epoch.max(0))
            .with_topics(vec![topic]);
        let request = WriteTxnMarkersRequest::default().with_markers(vec![marker]);
        let response = self.call(leader, &request)?;
        let topics = response.markers.iter().flat_map(|marker| &marker.topics);
        let result = topics.flat_map(|topic| &topic.partitions).next();
        let result = result.ok_or_else(|| Error::omitted(id))?;
        check(result.error_code, None, format_args!("cannot write the marker to {id}"))
    }
}

fn not_hanging(open_txn: &OpenTransaction) -> String {
    let reason = match (open_txn.id.as_deref().map(str::escape_debug), open_txn.status) {
        (Some(id), OpenStatus::Ending) => format!("the coordinator of {id} is ending it"),
        (Some(id), _) => format!("its coordinator still has it. Abort the id {id} instead"),
        (None, _) => "it has only just begun".into(),
    };
    let OpenTransaction { start, partition, .. } = open_txn;
    format!("the transaction at offset {start} of {partition} does not hang: {reason}")
}
