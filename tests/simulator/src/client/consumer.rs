//! A consumer. It goes to the leader of its own partition and reads all that node leads, with a
//! fetch session or without. Now and then it asks for the latest offset, or starts from the top.

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{FetchRequest, ListOffsetsRequest};
use penstock_core::batch::Batch;
use penstock_core::{ErrorCode, LeaderEpoch, Millis, Offset};

use super::line::Reply;
use super::{Link, Role, next_batch, topic_name};
use crate::agenda::Run;
use crate::check::{Checker, Verdict};
use crate::plan::pick;
use crate::stage::Stage;

pub struct Consumer {
    home: usize,
    version: i16,
    max_bytes: i32,
    wants_session: bool,
    /// Its id and next epoch.
    session: Option<(i32, i32)>,
    cursors: Vec<Cursor>,
    next_at: Millis,
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    offset: Offset,
    last_epoch: Option<LeaderEpoch>,
    /// The offset that the session has.
    told: Option<Offset>,
    /// The least that the next answer may show as the high watermark.
    floor: Offset,
}

impl Consumer {
    pub fn new(home: usize, stage: &mut Stage) -> Self {
        Self {
            home,
            version: pick(&mut stage.rng, &[11, 12]),
            max_bytes: pick(&mut stage.rng, &[1000, 1 << 20]),
            wants_session: stage.rng.bool(),
            session: None,
            cursors: vec![Cursor::default(); stage.plan.partitions],
            next_at: 0,
        }
    }

    fn fetch(&mut self, leader: usize, link: &mut Link, stage: &mut Stage) {
        let mut topic = FetchTopic::default().with_topic(topic_name());
        for (index, cursor) in self.cursors.iter_mut().enumerate() {
            let (node, epoch) = link.leaders[index];
            let is_new = cursor.told != Some(cursor.offset) || self.session.is_none();
            if node == Some(leader) && is_new {
                cursor.told = Some(cursor.offset);
                cursor.floor = cursor.floor.max(stage.checks.watermarks.floor(index, epoch));
                let last_epoch = cursor.last_epoch.filter(|_| self.version >= 12);
                let partition = FetchPartition::default()
                    .with_partition(index as i32)
                    .with_current_leader_epoch(epoch.0)
                    .with_fetch_offset(cursor.offset.0)
                    .with_last_fetched_epoch(last_epoch.map_or(-1, |epoch| epoch.0))
                    .with_partition_max_bytes(self.max_bytes);
                topic.partitions.push(partition);
            }
        }
        let (id, epoch) = self.session.unwrap_or((0, if self.wants_session { 0 } else { -1 }));
        let request = FetchRequest::default()
            .with_max_wait_ms(200)
            .with_min_bytes(1)
            .with_max_bytes(self.max_bytes)
            .with_session_id(id)
            .with_session_epoch(epoch)
            .with_topics(vec![topic]);
        link.line.send(leader, &request, self.version, stage);
    }

    fn ask_for_latest(&mut self, leader: usize, link: &mut Link, stage: &mut Stage) {
        let (cursor, epoch) = (&mut self.cursors[self.home], link.leaders[self.home].1);
        cursor.floor = cursor.floor.max(stage.checks.watermarks.floor(self.home, epoch));
        let partition = ListOffsetsPartition::default()
            .with_partition_index(self.home as i32)
            .with_current_leader_epoch(epoch.0)
            .with_timestamp(-1);
        let topic = ListOffsetsTopic::default().with_name(topic_name());
        let request = ListOffsetsRequest::default()
            .with_replica_id((-1).into())
            .with_topics(vec![topic.with_partitions(vec![partition])]);
        link.line.send(leader, &request, 7, stage);
    }

    /// Takes the part that a fetch and an offset look-up share, and tells whether it succeeded.
    fn take_answer(
        &mut self,
        (index, from): (usize, Run),
        (code, high_watermark): (i16, Offset),
        link: &mut Link,
        stage: &mut Stage,
    ) -> Verdict<bool> {
        let (cursor, epoch) = (&mut self.cursors[index], link.leaders[index].1);
        if code == 0 {
            stage.checks.leaders.served(index, epoch, from)?;
            stage.checks.watermarks.shown(index, epoch, high_watermark, &mut cursor.floor)?;
            return Ok(true);
        }
        match ErrorCode::from(code) {
            ErrorCode::OffsetOutOfRange => self.find_log_shorter(index, stage)?,
            ErrorCode::NotLeaderOrFollower
            | ErrorCode::UnknownTopicOrPartition
            | ErrorCode::FencedLeaderEpoch
            | ErrorCode::UnknownLeaderEpoch
            | ErrorCode::OffsetNotAvailable
            | ErrorCode::KafkaStorageError => {}
            code => return Checker::Protocol.fails(format!("a read was answered with {code:?}")),
        }
        link.back_off(stage);
        Ok(false)
    }

    fn find_log_shorter(&mut self, index: usize, stage: &Stage) -> Verdict {
        let cursor = &mut self.cursors[index];
        stage.checks.read_is_gone(index, cursor.offset)?;
        (cursor.offset, cursor.last_epoch) = (Offset(0), None);
        Ok(())
    }

    fn take_records(&mut self, part: PartitionData, stage: &mut Stage) -> Verdict {
        let (index, mut records) =
            (part.partition_index as usize, part.records.unwrap_or_default());
        // A copy of a compacted log lacks the epochs that have no batch left. Kafka's consumer sees
        // a truncation only in an end offset below its position.
        if stage.plan.compacts && part.diverging_epoch.end_offset >= self.cursors[index].offset.0 {
            self.cursors[index].last_epoch = None;
            return Ok(());
        }
        if part.diverging_epoch.end_offset >= 0 {
            return self.find_log_shorter(index, stage);
        }
        let (cursor, mut count) = (&mut self.cursors[index], 0);
        while let Some(Batch { header, .. }) = next_batch(&mut records)? {
            let (base, next) = (header.base_offset(), header.next_offset());
            if base > cursor.offset {
                stage.checks.skipped(index, cursor.offset..base)?;
                stage.totals.add("gaps consumed", 1);
            }
            if next <= cursor.offset || (0..next.0).contains(&part.high_watermark) {
                return Checker::Protocol.fails(format!(
                    "offsets {base} to {next} came for {}, under a high watermark of {}",
                    cursor.offset, part.high_watermark
                ));
            }
            stage.checks.committed(index, base, &header, "consumed")?;
            (cursor.offset, cursor.last_epoch) = (next, Some(header.leader_epoch()));
            count += header.record_count() as u64;
        }
        stage.totals.add("records consumed", count);
        Ok(())
    }
}

impl Role for Consumer {
    fn act(&mut self, link: &mut Link, stage: &mut Stage) -> Millis {
        if !link.line.is_idle() {
            return Millis::MAX;
        }
        if stage.agenda.now < self.next_at {
            return self.next_at;
        }
        let Some(leader) = link.leader(self.home, stage) else { return Millis::MAX };
        if !stage.is_calm() && stage.rng.u8(..60) == 0 {
            let cursor = &mut self.cursors[self.home];
            (cursor.offset, cursor.last_epoch) = (Offset(0), None);
        }
        match stage.rng.u8(..6) {
            0 => self.ask_for_latest(leader, link, stage),
            _ => self.fetch(leader, link, stage),
        }
        Millis::MAX
    }

    fn hear(&mut self, reply: Reply, link: &mut Link, stage: &mut Stage) -> Verdict {
        let from = reply.from;
        self.next_at = stage.agenda.now + if stage.is_calm() { 0 } else { stage.rng.u64(..150) };
        if reply.is::<ListOffsetsRequest>() {
            let response = reply.decode::<ListOffsetsRequest>();
            let found = &response.topics[0].partitions[0];
            let answer = (found.error_code, Offset(found.offset));
            return self.take_answer((self.home, from), answer, link, stage).map(drop);
        }
        let response = reply.decode::<FetchRequest>();
        if response.error_code != 0 {
            let code = ErrorCode::from(response.error_code);
            return Checker::Protocol.fails(format!("a whole fetch was answered with {code:?}"));
        }
        let epoch = self.session.map_or(1, |session| session.1 + 1);
        self.session = (response.session_id != 0).then_some((response.session_id, epoch));
        for part in response.responses.into_iter().flat_map(|topic| topic.partitions) {
            let answer = (part.error_code, Offset(part.high_watermark));
            if self.take_answer((part.partition_index as usize, from), answer, link, stage)? {
                self.take_records(part, stage)?;
            }
        }
        Ok(())
    }

    fn start_over(&mut self, _: &mut Stage) {
        self.session = None;
    }

    fn unfinished(&self, ends: Option<&[Offset]>) -> Option<String> {
        let (home, offset, end) = (self.home, self.cursors[self.home].offset, ends?[self.home]);
        (offset != end).then(|| format!("a consumer of partition {home} is at {offset} of {end}"))
    }
}
