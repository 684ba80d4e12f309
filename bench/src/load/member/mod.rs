//! A consumer's membership of its group, by any protocol, and its offset commits.

mod classic;
mod consumer;
mod share;

use std::time::{Duration, Instant};

use anyhow::Result;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::OffsetCommitRequest;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::protocol::StrBytes;

use super::coordinator::{Coordinator, has_come};
use super::cursor::Cursor;
use super::worker::StepContext;
use crate::{GroupProtocol, Settings};

/// The Java consumer's default `auto.commit.interval.ms`.
pub const COMMIT_INTERVAL_MS: f64 = 5000.0;
/// The Java consumer's default `max.poll.interval.ms`.
const REBALANCE_TIMEOUT_MS: i32 = 300_000;
/// The heartbeat interval before the run starts, which lets the group settle quickly.
const SETTLING_INTERVAL: Duration = Duration::from_millis(100);
const JOINING_EPOCH: i32 = 0;
const LEAVING_EPOCH: i32 = -1;

pub(super) struct Member {
    pub coordinator: Coordinator,
    protocol: GroupProtocol,
    topic: StrBytes,
    partitions: usize,
    pub id: StrBytes,
    /// The generation or the member epoch.
    epoch: i32,
    state: State,
    /// The partitions that the coordinator has assigned, in ascending order.
    pub assignment: Vec<usize>,
    /// The id of the topic, which the assignments of all but the classic protocol carry.
    pub topic_id: uuid::Uuid,
    heartbeat_at: Instant,
    commit_interval: Duration,
    commit_at: Instant,
    /// The partitions and offsets of the commit in flight.
    committing: Vec<(usize, i64)>,
}

enum State {
    Joining,
    /// A member of a classic group has joined. If it leads the group, it has every member's id.
    Syncing(Vec<StrBytes>),
    Stable,
    Left,
}

/// The error code of a heartbeat that leaves. The response to an earlier heartbeat may come first.
fn code_of_leaving(code: i16, epoch: i32) -> Option<i16> {
    (code != 0 || epoch == LEAVING_EPOCH).then_some(code)
}

impl Member {
    pub fn new(
        coordinator: Coordinator,
        protocol: GroupProtocol,
        topic: &str,
        settings: &Settings,
    ) -> Self {
        let commit_ms = settings.commit_interval_ms.unwrap_or(COMMIT_INTERVAL_MS);
        Self {
            coordinator,
            protocol,
            topic: penstock_protocol::text(topic),
            partitions: settings.partitions as usize,
            id: match protocol {
                GroupProtocol::Classic => StrBytes::default(),
                GroupProtocol::Consumer | GroupProtocol::Share => {
                    uuid::Uuid::new_v4().to_string().into()
                }
            },
            epoch: 0,
            state: State::Joining,
            assignment: Vec::new(),
            topic_id: uuid::Uuid::nil(),
            heartbeat_at: Instant::now(),
            commit_interval: Duration::from_secs_f64(commit_ms / 1e3),
            commit_at: Instant::now(),
            committing: Vec::new(),
        }
    }

    /// Takes the next step in the group's protocol. `cursors` are the partitions that the consumer
    /// reads, and must not include any that an earlier step took out of `assignment`.
    pub fn step(&mut self, cursors: &mut [Cursor], context: &mut StepContext) -> Result<()> {
        self.coordinator.idle(context);
        let is_stable = matches!(self.state, State::Stable);
        let is_beating = !is_stable || has_come(self.heartbeat_at, context);
        if self.coordinator.awaits::<OffsetCommitRequest>()
            || (!is_beating && self.is_commit_due(cursors, context))
        {
            return self.commit(cursors, context);
        }
        match self.protocol {
            _ if !is_beating => Ok(()),
            GroupProtocol::Classic => self.step_classic(context),
            GroupProtocol::Consumer => self.step_consumer(context),
            GroupProtocol::Share => self.step_share(context),
        }
    }

    /// Takes a step towards leaving the group, and returns whether the member has left.
    pub fn leave(&mut self, context: &mut StepContext) -> Result<bool> {
        let code = match self.protocol {
            _ if matches!(self.state, State::Left) => return Ok(true),
            GroupProtocol::Classic => self.leave_classic(context)?,
            GroupProtocol::Consumer => self.leave_consumer(context)?,
            GroupProtocol::Share => self.leave_share(context)?,
        };
        if let Some(code) = code
            && (code == UnknownMemberId.code() || self.coordinator.accepts(code, context)?)
        {
            self.state = State::Left;
        }
        Ok(false)
    }

    fn beat_after(&mut self, interval: Duration, context: &StepContext) {
        let is_settling = !context.shared.control.is_scheduled();
        self.heartbeat_at = Instant::now() + if is_settling { SETTLING_INTERVAL } else { interval };
    }

    /// Gives up every partition, to join the group again.
    fn rejoin(&mut self, cause: ResponseError, context: &StepContext) {
        context.shared.control.note_error(&cause.to_string());
        self.state = State::Joining;
        self.assignment.clear();
    }

    /// A partition that has been read to its end is committed at once, as by a consumer that closes.
    fn is_commit_due(&self, cursors: &[Cursor], context: &mut StepContext) -> bool {
        let mut moved = cursors.iter().filter(|it| it.committed < it.offset).peekable();
        moved.peek().is_some()
            && (has_come(self.commit_at, context) || moved.any(Cursor::is_closed))
    }

    fn commit(&mut self, cursors: &mut [Cursor], context: &mut StepContext) -> Result<()> {
        let group = self.coordinator.key.clone();
        let request = || {
            self.committing = cursors.iter().map(|it| (it.partition, it.offset)).collect();
            let partitions = self.committing.iter().map(|(partition, offset)| {
                OffsetCommitRequestPartition::default()
                    .with_partition_index(*partition as i32)
                    .with_committed_offset(*offset)
            });
            let topic = OffsetCommitRequestTopic::default()
                .with_name(self.topic.clone().into())
                .with_partitions(partitions.collect());
            OffsetCommitRequest::default()
                .with_group_id(group.into())
                .with_member_id(self.id.clone())
                .with_generation_id_or_member_epoch(self.epoch)
                .with_topics(vec![topic])
        };
        let Some(response) = self.coordinator.call(context, request)? else { return Ok(()) };
        let results = response.topics.iter().flat_map(|topic| &topic.partitions);
        let code = results.map(|it| it.error_code).find(|code| *code != 0).unwrap_or(0);
        if let Some(
            RebalanceInProgress | IllegalGeneration | UnknownMemberId | StaleMemberEpoch
            | FencedMemberEpoch,
        ) = ResponseError::try_from_code(code)
        {
            // The next heartbeat's response says what has become of the member.
            self.heartbeat_at = Instant::now();
        } else if self.coordinator.accepts(code, context)? {
            for (partition, offset) in self.committing.drain(..) {
                if let Ok(at) = cursors.binary_search_by_key(&partition, |it| it.partition) {
                    cursors[at].committed = offset;
                }
            }
            self.commit_at = Instant::now() + self.commit_interval;
            context.meter.offset_commits += 1;
        }
        Ok(())
    }

    /// Sets the assignment, from the partition numbers that the coordinator has sent.
    fn assign(&mut self, partitions: impl Iterator<Item = i32>) {
        let partitions = partitions.filter_map(|index| usize::try_from(index).ok());
        self.assignment = partitions.filter(|index| *index < self.partitions).collect();
        self.assignment.sort_unstable();
        self.state = State::Stable;
    }
}
