//! A consumer. It connects to the leader of its home partition and reads every partition of that
//! leader, with or without a fetch session. Occasionally it lists the latest offset or seeks to the
//! beginning.

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{FetchRequest, ListOffsetsRequest};
use penstock_core::batch::Batch;
use penstock_core::{ErrorCode, LeaderEpoch, Millis, Offset};

use super::connection::Reply;
use super::{NetworkClient, Role, next_batch, topic_name};
use crate::actor::Incarnation;
use crate::check::{CheckResult, Checker};
use crate::environment::Environment;
use crate::plan::pick;

pub struct Consumer {
    home: usize,
    version: i16,
    max_bytes: i32,
    wants_session: bool,
    /// The fetch session's id and next epoch.
    session: Option<(i32, i32)>,
    cursors: Vec<Cursor>,
    next_at: Millis,
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    offset: Offset,
    last_epoch: Option<LeaderEpoch>,
    /// The fetch offset that the session has cached.
    session_offset: Option<Offset>,
    /// The lowest high watermark that the next response may show.
    floor: Offset,
    /// The cursor was out of range, and waits to learn where the log starts.
    is_lost: bool,
}

impl Consumer {
    pub fn new(home: usize, env: &mut Environment) -> Self {
        Self {
            home,
            version: pick(&mut env.rng, &[11, 12]),
            max_bytes: pick(&mut env.rng, &[1000, 1 << 20]),
            wants_session: env.rng.bool(),
            session: None,
            cursors: vec![Cursor::default(); env.plan.partitions],
            next_at: 0,
        }
    }

    fn fetch(&mut self, leader: usize, network: &mut NetworkClient, env: &mut Environment) {
        let mut topic = FetchTopic::default().with_topic(topic_name());
        for (index, cursor) in self.cursors.iter_mut().enumerate() {
            let (node, epoch) = network.leaders[index];
            let is_new = cursor.session_offset != Some(cursor.offset) || self.session.is_none();
            if node == Some(leader) && is_new {
                cursor.session_offset = Some(cursor.offset);
                cursor.floor = cursor.floor.max(env.checks.watermarks.floor(index, epoch));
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
        network.connection.send(leader, &request, self.version, env);
    }

    /// Lists the earliest offset of a partition whose cursor is lost, or else its latest.
    fn list_offset(
        &mut self,
        (leader, index): (usize, usize),
        network: &mut NetworkClient,
        env: &mut Environment,
    ) {
        let (cursor, epoch) = (&mut self.cursors[index], network.leaders[index].1);
        cursor.floor = cursor.floor.max(env.checks.watermarks.floor(index, epoch));
        let partition = ListOffsetsPartition::default()
            .with_partition_index(index as i32)
            .with_current_leader_epoch(epoch.0)
            .with_timestamp(if cursor.is_lost { -2 } else { -1 });
        let topic = ListOffsetsTopic::default().with_name(topic_name());
        let request = ListOffsetsRequest::default()
            .with_replica_id((-1).into())
            .with_topics(vec![topic.with_partitions(vec![partition])]);
        network.connection.send(leader, &request, 7, env);
    }

    /// Checks the error code and high watermark of a Fetch or ListOffsets. Returns true on success.
    fn check_response(
        &mut self,
        (index, from): (usize, Incarnation),
        (code, high_watermark): (i16, Offset),
        network: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult<bool> {
        let (cursor, epoch) = (&mut self.cursors[index], network.leaders[index].1);
        if code == 0 {
            env.checks.leaders.served(index, epoch, from)?;
            env.checks.watermarks.shown(index, epoch, high_watermark, &mut cursor.floor)?;
            return Ok(true);
        }
        match ErrorCode::from(code) {
            ErrorCode::OffsetOutOfRange => {
                cursor.is_lost = true;
                return Ok(false);
            }
            ErrorCode::NotLeaderOrFollower
            | ErrorCode::UnknownTopicOrPartition
            | ErrorCode::FencedLeaderEpoch
            | ErrorCode::UnknownLeaderEpoch
            | ErrorCode::OffsetNotAvailable
            | ErrorCode::KafkaStorageError => {}
            code => return Checker::Protocol.fails(format!("a read was answered with {code:?}")),
        }
        network.back_off(env);
        Ok(false)
    }

    /// Moves a cursor that was out of range, which it may be only below the log start offset.
    fn seek_to_start(&mut self, index: usize, start: Offset, env: &mut Environment) -> CheckResult {
        let cursor = &mut self.cursors[index];
        env.checks.log_starts(index, start, env.wall_ms())?;
        // A new leader may start lower than the one that refused the cursor.
        let may_be_deleted =
            env.plan.has_retention() || cursor.offset < env.checks.deletions.requested[index];
        if start <= cursor.offset && !may_be_deleted {
            env.checks.read_is_gone(index, cursor.offset)?;
        }
        env.totals.add("consumers reset to the log start", 1);
        (cursor.offset, cursor.last_epoch, cursor.is_lost) = (start, None, false);
        Ok(())
    }

    fn handle_truncation(&mut self, index: usize, env: &Environment) -> CheckResult {
        let cursor = &mut self.cursors[index];
        env.checks.read_is_gone(index, cursor.offset)?;
        (cursor.offset, cursor.last_epoch) = (Offset(0), None);
        Ok(())
    }

    fn consume_records(&mut self, part: PartitionData, env: &mut Environment) -> CheckResult {
        let (index, mut records) =
            (part.partition_index as usize, part.records.unwrap_or_default());
        // A replica lacks the epochs that compaction or deletion has left no batch of. Kafka's
        // consumer sees a truncation only in an end offset below its position.
        let diverging = Offset(part.diverging_epoch.end_offset);
        if diverging >= self.cursors[index].offset {
            // The fetch session still has the epoch, so the partition must be sent again.
            let cursor = &mut self.cursors[index];
            (cursor.last_epoch, cursor.session_offset) = (None, None);
            return Ok(());
        }
        if diverging >= Offset(0) {
            return self.handle_truncation(index, env);
        }
        env.checks.log_starts(index, Offset(part.log_start_offset.max(0)), env.wall_ms())?;
        let (cursor, mut count) = (&mut self.cursors[index], 0);
        while let Some(Batch { header, .. }) = next_batch(&mut records)? {
            let (base, next) = (header.base_offset(), header.next_offset());
            if base > cursor.offset {
                env.checks.skipped(index, cursor.offset..base)?;
                env.totals.add("gaps consumed", 1);
            }
            if next <= cursor.offset || (0..next.0).contains(&part.high_watermark) {
                return Checker::Protocol.fails(format!(
                    "offsets {base} to {next} came for {}, under a high watermark of {}",
                    cursor.offset, part.high_watermark
                ));
            }
            env.checks.committed(index, base, &header, "consumed")?;
            (cursor.offset, cursor.last_epoch) = (next, Some(header.leader_epoch()));
            count += header.record_count() as u64;
        }
        env.totals.add("records consumed", count);
        Ok(())
    }
}

impl Role for Consumer {
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis {
        if !network.connection.is_idle() {
            return Millis::MAX;
        }
        if env.clock.now < self.next_at {
            return self.next_at;
        }
        let Some(leader) = network.leader(self.home, env) else { return Millis::MAX };
        if !env.faults_are_over() && env.rng.u8(..60) == 0 {
            let cursor = &mut self.cursors[self.home];
            (cursor.offset, cursor.last_epoch) = (Offset(0), None);
        }
        let is_lost = |index: &usize| {
            self.cursors[*index].is_lost && network.leaders[*index].0 == Some(leader)
        };
        match (0..self.cursors.len()).find(is_lost) {
            Some(index) => self.list_offset((leader, index), network, env),
            None if env.rng.u8(..6) == 0 => self.list_offset((leader, self.home), network, env),
            None => self.fetch(leader, network, env),
        }
        Millis::MAX
    }

    fn handle_reply(
        &mut self,
        reply: Reply,
        network: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult {
        let from = reply.from;
        self.next_at = env.clock.now + if env.faults_are_over() { 0 } else { env.rng.u64(..150) };
        if reply.is::<ListOffsetsRequest>() {
            let response = reply.decode::<ListOffsetsRequest>();
            let found = &response.topics[0].partitions[0];
            let (index, offset) = (found.partition_index as usize, Offset(found.offset));
            if self.cursors[index].is_lost && found.error_code == 0 {
                return self.seek_to_start(index, offset, env);
            }
            return self
                .check_response((index, from), (found.error_code, offset), network, env)
                .map(drop);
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
            if self.check_response((part.partition_index as usize, from), answer, network, env)? {
                self.consume_records(part, env)?;
            }
        }
        Ok(())
    }

    fn forget_in_flight(&mut self, _: &mut Environment) {
        self.session = None;
    }

    fn unfinished(&self, ends: Option<&[Offset]>) -> Option<String> {
        let (home, offset, end) = (self.home, self.cursors[self.home].offset, ends?[self.home]);
        (offset != end).then(|| format!("a consumer of partition {home} is at {offset} of {end}"))
    }
}
