//! A consumer's share session with one broker. Each fetch accepts the records of the one before, as
//! under the Java client's implicit acknowledgement.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::share_fetch_request::{
    AcknowledgementBatch, FetchPartition, FetchTopic, ForgottenTopic,
};
use kafka_protocol::messages::{ShareFetchRequest, ShareFetchResponse};
use kafka_protocol::protocol::Encodable;

use super::connection::{Connection, Outcome};
use super::cursor::{Scratch, Subscription};
use super::member::Member;
use super::worker::StepContext;
use super::{BACKOFF, MAX_FETCH_WAIT, MS, Nanos};

const ACCEPT: i8 = 1;

/// Acquired offsets, by partition.
type Acquired = BTreeMap<usize, Vec<Range<i64>>>;

#[derive(Default)]
pub(super) struct ShareSession {
    /// The next request's epoch. Zero starts a new session.
    epoch: i32,
    /// The partitions that the broker has in the session.
    listed: BTreeSet<usize>,
    /// The offsets that the next request accepts, and those that the request in flight does.
    held: Acquired,
    accepting: Acquired,
    not_before: Nanos,
}

impl ShareSession {
    pub fn step(
        &mut self,
        connection: &mut Connection<()>,
        member: &Member,
        (subscription, scratch): (&Subscription, &mut Scratch),
        context: &mut StepContext,
    ) -> Result<()> {
        while let Some(((), outcome)) = connection.next::<ShareFetchRequest>(context) {
            let Outcome::Response(response) = outcome else {
                *self = Self::default();
                continue;
            };
            connection.throttle(response.throttle_time_ms, context.now);
            self.take(&response, (subscription, scratch), context)?;
        }
        let (leaders, node) = (&context.routes.leaders[subscription.topic], connection.node);
        let led = member.assignment.iter().copied().filter(|it| leaders[*it] == node);
        let wants_records = context.shared.control.is_reading() && led.clone().next().is_some();
        if connection.in_flight() == 0 && (wants_records || !self.held.is_empty()) {
            if connection.reopen(context)? {
                *self = Self::default();
            }
            if context.now < self.not_before {
                context.wake_by(self.not_before);
            } else if connection.is_ready(context.now) {
                let socket = connection.socket().expect("the connection is ready");
                let version = socket
                    .versions
                    .newest::<ShareFetchRequest>()
                    .context("the broker has no share groups")?;
                let mut body = Vec::new();
                self.request(led.collect(), wants_records, member, context)
                    .encode(&mut body, version)?;
                connection.send::<ShareFetchRequest>(version, vec![body.into()], true, (), context);
            }
        }
        connection.flush(context);
        Ok(())
    }

    fn request(
        &mut self,
        wanted: BTreeSet<usize>,
        wants_records: bool,
        member: &Member,
        context: &StepContext,
    ) -> ShareFetchRequest {
        self.accepting = std::mem::take(&mut self.held);
        let accept = |offsets: &Range<i64>| {
            let batch = AcknowledgementBatch::default().with_acknowledge_types(vec![ACCEPT]);
            batch.with_first_offset(offsets.start).with_last_offset(offsets.end - 1)
        };
        let named: BTreeSet<_> =
            wanted.difference(&self.listed).chain(self.accepting.keys()).copied().collect();
        let partitions = named.iter().map(|index| {
            let batches = self.accepting.get(index).into_iter().flatten().map(accept);
            FetchPartition::default()
                .with_partition_index(*index as i32)
                .with_acknowledgement_batches(batches.collect())
        });
        let topic = FetchTopic::default()
            .with_topic_id(member.topic_id)
            .with_partitions(partitions.collect());
        let gone = self.listed.union(&named).filter(|it| !wanted.contains(it)).map(|it| *it as i32);
        let forgotten = ForgottenTopic::default()
            .with_topic_id(member.topic_id)
            .with_partitions(gone.collect());
        self.listed = wanted;
        let settings = &context.shared.settings;
        let max_records = if wants_records {
            (settings.fetch_bytes / settings.record_bytes).max(1) as i32
        } else {
            0
        };
        let max_wait =
            MAX_FETCH_WAIT.min(context.shared.request_timeout / 2) * u64::from(wants_records);
        ShareFetchRequest::default()
            .with_group_id(Some(member.coordinator.key.clone().into()))
            .with_member_id(Some(member.id.clone()))
            .with_share_session_epoch(self.epoch)
            .with_max_wait_ms((max_wait / MS) as i32)
            .with_min_bytes(1)
            .with_max_bytes(super::MAX_FETCH_BYTES)
            .with_max_records(max_records)
            .with_batch_size(max_records)
            .with_topics(vec![topic])
            .with_forgotten_topics_data(vec![forgotten])
    }

    fn take(
        &mut self,
        response: &ShareFetchResponse,
        (subscription, scratch): (&Subscription, &mut Scratch),
        context: &mut StepContext,
    ) -> Result<()> {
        context.meter.fetch_throttle.add(response.throttle_time_ms);
        self.epoch = self.epoch % i32::MAX + 1;
        if !self.succeeded(response.error_code, context)? {
            *self = Self { not_before: self.not_before, ..Self::default() };
        }
        for data in response.responses.iter().flat_map(|topic| &topic.partitions) {
            let (index, mut cursors) = (data.partition_index as usize, subscription.unowned());
            let cursor = cursors
                .get_mut(&index)
                .context("a broker has sent a partition that the topic lacks")?;
            if self.succeeded(data.acknowledge_error_code, context)? {
                cursor
                    .deliveries
                    .accepted
                    .extend(self.accepting.remove(&index).into_iter().flatten());
            }
            let acquired = Vec::from_iter(
                data.acquired_records
                    .iter()
                    .map(|it| it.first_offset..it.last_offset + 1)
                    .filter(|it| !it.is_empty()),
            );
            if self.succeeded(data.error_code, context)? && !acquired.is_empty() {
                cursor.read_acquired(
                    data.records.as_deref().unwrap_or_default(),
                    &acquired,
                    scratch,
                    context,
                )?;
                self.held.insert(index, acquired);
            }
        }
        Ok(())
    }

    /// An error that a leader change or an expired lock explains is noted. Any other ends the run.
    fn succeeded(&mut self, code: i16, context: &StepContext) -> Result<bool> {
        let Some(error) = ResponseError::try_from_code(code) else { return Ok(true) };
        ensure!(
            error.is_retriable() || error == ResponseError::InvalidRecordState,
            "a broker refused a share fetch with {error}"
        );
        context.shared.control.note_error(&error.to_string());
        context.shared.router.request_refresh();
        self.not_before = context.now + BACKOFF;
        Ok(false)
    }
}
