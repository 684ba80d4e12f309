//! A consumer of one partition's committed records, which drops aborted ones as Java's does: by each
//! response's list, and the markers. Now and then it goes back, often into a transaction's middle.

use std::collections::BTreeSet;

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use penstock_core::batch::{Batch, Marker};
use penstock_core::{ErrorCode, Millis, Offset};

use super::line::Reply;
use super::transactor::read_label;
use super::{Link, Role, next_batch, topic_name};
use crate::check::{Checker, Verdict};
use crate::plan::pick;
use crate::stage::Stage;

pub struct Reader {
    partition: usize,
    max_bytes: i32,
    offset: Offset,
    next_at: Millis,
    /// Where records may be lost, a transaction may hang, and hold it back for good.
    must_finish: bool,
}

/// Answered at once if `max_bytes` is zero.
pub fn fetch(partition: usize, offset: Offset, max_bytes: i32) -> FetchRequest {
    let partition = FetchPartition::default()
        .with_partition(partition as i32)
        .with_fetch_offset(offset.0)
        .with_partition_max_bytes(max_bytes);
    let topic = FetchTopic::default().with_topic(topic_name()).with_partitions(vec![partition]);
    FetchRequest::default()
        .with_isolation_level(1)
        .with_max_wait_ms(200)
        .with_min_bytes(max_bytes.min(1))
        .with_topics(vec![topic])
}

pub fn fetched(reply: Reply) -> PartitionData {
    reply.decode::<FetchRequest>().responses.remove(0).partitions.remove(0)
}

/// Shows the checkers what is kept and what is dropped, and moves `offset` past it.
pub fn filter(part: PartitionData, offset: &mut Offset, stage: &mut Stage) -> Verdict {
    let (index, mut records) = (part.partition_index as usize, part.records.unwrap_or_default());
    let mut listed = part.aborted_transactions.unwrap_or_default();
    let mut aborting = BTreeSet::new();
    while let Some(Batch { header, records }) = next_batch(&mut records)? {
        let (base, next) = (header.base_offset(), header.next_offset());
        if !(base..next).contains(offset) || (0..next.0).contains(&part.last_stable_offset) {
            return Checker::Protocol.fails(format!(
                "offsets {base} to {next} came for {offset}, under a last stable offset of {}",
                part.last_stable_offset
            ));
        }
        *offset = next;
        stage.checks.committed(index, base, &header, "consumed")?;
        let begun = listed.extract_if(.., |one| one.first_offset < next.0);
        aborting.extend(begun.map(|one| one.producer_id.0));
        if let Some(marker) = Marker::read(&header, &records) {
            aborting.retain(|producer| marker.commits || *producer != marker.producer.0);
        } else if let Some((producer, _)) = header.producer().filter(|_| header.is_transactional())
        {
            let (number, place) = read_label(&records);
            let transactions = &mut stage.checks.transactions;
            let (verdict, total) = match aborting.contains(&producer.0) {
                true => (
                    transactions.ended(number, false, "a batch was dropped"),
                    "aborted batches dropped",
                ),
                false => (transactions.visible(number, place, base), "committed batches kept"),
            };
            stage.checks.if_durable(verdict)?;
            stage.totals.add(total, 1);
        }
    }
    Ok(())
}

impl Reader {
    pub fn new(partition: usize, stage: &mut Stage) -> Self {
        let (max_bytes, must_finish) =
            (pick(&mut stage.rng, &[300, 1000, 1 << 20]), !stage.plan.is_reckless);
        Self { partition, max_bytes, offset: Offset(0), next_at: 0, must_finish }
    }
}

impl Role for Reader {
    fn act(&mut self, link: &mut Link, stage: &mut Stage) -> Millis {
        if !link.line.is_idle() {
            return Millis::MAX;
        }
        if stage.agenda.now < self.next_at {
            return self.next_at;
        }
        let Some(leader) = link.leader(self.partition, stage) else { return Millis::MAX };
        if !stage.is_calm() && stage.rng.u8(..10) == 0 {
            self.offset = Offset(stage.rng.i64(0..=self.offset.0));
        }
        link.line.send(leader, &fetch(self.partition, self.offset, self.max_bytes), 10, stage);
        Millis::MAX
    }

    fn hear(&mut self, reply: Reply, link: &mut Link, stage: &mut Stage) -> Verdict {
        self.next_at = stage.agenda.now + if stage.is_calm() { 0 } else { stage.rng.u64(..100) };
        let part = fetched(reply);
        match ErrorCode::from(part.error_code) {
            _ if part.error_code == 0 => return filter(part, &mut self.offset, stage),
            // It names no epoch, so this may be from a leader that has been replaced.
            ErrorCode::OffsetOutOfRange => self.offset = Offset(0),
            ErrorCode::NotLeaderOrFollower
            | ErrorCode::UnknownTopicOrPartition
            | ErrorCode::OffsetNotAvailable
            | ErrorCode::KafkaStorageError => {}
            code => return Checker::Protocol.fails(format!("a read was answered with {code:?}")),
        }
        link.back_off(stage);
        Ok(())
    }

    fn unfinished(&self, ends: Option<&[Offset]>) -> Option<String> {
        let (index, offset, end) = (self.partition, self.offset, ends?[self.partition]);
        (self.must_finish && offset != end)
            .then(|| format!("a reader of partition {index} is at {offset} of {end}"))
    }
}
