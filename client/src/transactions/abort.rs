//! Aborting a transaction: through its coordinator, or in one partition if it hangs there.

use std::collections::BTreeMap;
use std::slice;

use kafka_protocol::ResponseError::{ConcurrentTransactions, InvalidTransactionTimeout};
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::{InitProducerIdRequest, WriteTxnMarkersRequest};
use penstock_core::{NodeId, Offset, ProducerId};

use super::{Hold, ONGOING, Standing, Transaction};
use crate::error::check;
use crate::{Client, Error, Result, TopicPartition, text};

impl Transaction {
    /// Fails unless it can still be aborted.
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
    /// Fences its producer, and waits for its markers. Fails if it has ended since it was seen.
    pub fn abort_transaction(&mut self, seen: &Transaction) -> Result<()> {
        let (id, shown) = (&seen.id, seen.id.escape_debug());
        let now = self.coordinated(id)?;
        now.require_ongoing()?;
        if (now.producer, now.epoch, now.started_ms) != (seen.producer, seen.epoch, seen.started_ms)
        {
            let cause = format!("nothing changed, as {shown} has begun another transaction");
            return Err(Error::Invalid(cause));
        }
        let holder = match self.fence(id, seen.timeout.as_millis() as i32) {
            // The limit has been lowered since. No producer is going to use this time-out.
            Err(error) if error.code() == Some(InvalidTransactionTimeout) => self.fence(id, 1),
            outcome => outcome,
        }?;
        // An abort takes an epoch of its own, before the one that is handed out.
        if holder == (seen.producer, seen.epoch.wrapping_add(1)) {
            return Err(Error::Invalid(format!(
                "the producer of {shown} is fenced, but nothing was aborted: it had just ended the \
                 transaction itself, and may have committed it"
            )));
        }
        Ok(())
    }

    /// Gives the id's new producer and epoch.
    fn fence(&mut self, id: &str, timeout_ms: i32) -> Result<(ProducerId, i16)> {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(text(id)))
            .with_transaction_timeout_ms(timeout_ms);
        let shown = id.escape_debug();
        self.retry(|client| {
            let coordinator = client.transaction_coordinator(id)?;
            let reply = client.call(coordinator, &request)?;
            match reply.error_code {
                code if code == ConcurrentTransactions.code() => Err(Error::Unavailable(format!(
                    "the transaction of {shown} is decided, and some partition still lacks its marker"
                ))),
                code => check(code, None, format_args!("cannot abort the transaction of {shown}")),
            }?;
            Ok((ProducerId(reply.producer_id.0), reply.producer_epoch))
        })
    }

    /// The transaction that hangs in a partition: the only one, or that which starts at `start`.
    pub fn hanging_in(&mut self, id: &TopicPartition, start: Option<Offset>) -> Result<Hold> {
        self.topic(&id.topic)?.partition(id.index)?;
        let open = self.holds(slice::from_ref(id))?;
        let starts = |holds: &[&Hold]| {
            holds.iter().map(|hold| hold.start.to_string()).collect::<Vec<_>>().join(", ")
        };
        let (hanging, live): (Vec<_>, Vec<_>) = (open.iter())
            .filter(|hold| start.is_none_or(|start| hold.start == start))
            .partition(|hold| hold.is_hanging());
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

    /// Writes its abort marker, provided that it still hangs.
    pub fn abort_hanging(&mut self, seen: &Hold) -> Result<()> {
        let id = &seen.partition;
        self.hanging_in(id, Some(seen.start))?;
        let outcome = self.ask_leaders([id], |client, leader, led| {
            // A marker ends whatever its producer has open, so one that got through is not repeated.
            let open = client.open_at(leader, led)?.remove(id);
            let open = open.ok_or_else(|| Error::omitted(id))??;
            let hold = open.iter().find(|hold| hold.key() == seen.key());
            let written = hold.map_or(Ok(()), |hold| client.write_abort(leader, hold));
            Ok(BTreeMap::from([(id.clone(), written)]))
        });
        outcome.map(drop)
    }

    fn write_abort(&mut self, leader: NodeId, hold: &Hold) -> Result<()> {
        let id = &hold.partition;
        let topic = WritableTxnMarkerTopic::default()
            .with_name(text(&id.topic))
            .with_partition_indexes(vec![id.index]);
        let marker = WritableTxnMarker::default()
            .with_producer_id(hold.producer.0.into())
            .with_producer_epoch(hold.epoch)
            .with_transaction_result(false)
            .with_coordinator_epoch(hold.coordinator_epoch.max(0))
            .with_topics(vec![topic]);
        let request = WriteTxnMarkersRequest::default().with_markers(vec![marker]);
        let reply = self.call(leader, &request)?;
        let topics = reply.markers.iter().flat_map(|marker| &marker.topics);
        let result = topics.flat_map(|topic| &topic.partitions).next();
        let result = result.ok_or_else(|| Error::omitted(id))?;
        check(result.error_code, None, format_args!("cannot write the marker to {id}"))
    }
}

fn not_hanging(hold: &Hold) -> String {
    let reason = match (hold.id.as_deref().map(str::escape_debug), hold.standing) {
        (Some(id), Standing::Ending) => format!("the coordinator of {id} is ending it"),
        (Some(id), _) => format!("its coordinator still has it. Abort the id {id} instead"),
        (None, _) => "it has only just begun".into(),
    };
    format!(
        "the transaction at offset {} of {} does not hang: {reason}",
        hold.start, hold.partition
    )
}
