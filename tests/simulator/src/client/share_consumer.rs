//! The part of a share group's member that fetches and acknowledges, from one broker at a time. It
//! accepts, releases, rejects and renews, lets locks expire, and closes or resets its session.

use std::collections::BTreeMap;

use kafka_protocol::messages::share_fetch_response::PartitionData;
use kafka_protocol::messages::{
    ShareAcknowledgeRequest, ShareFetchRequest, share_acknowledge_request, share_fetch_request,
};
use kafka_protocol::protocol::StrBytes;
use penstock_core::batch::{Batch, Records};
use penstock_core::{ErrorCode, Millis, Offset};

use super::connection::Reply;
use super::share_member::SHARE_GROUP;
use super::transactional::read_label;
use super::{NetworkClient, Role, next_batch};
use crate::check::shares::RecordId;
use crate::check::{CheckResult, Checker};
use crate::environment::Environment;
use crate::plan::pick;

const GAP: i8 = 0;
const ACCEPT: i8 = 1;
const RELEASE: i8 = 2;
const REJECT: i8 = 3;
const RENEW: i8 = 4;
const CLOSING: i32 = -1;

pub struct ShareConsumer {
    id: StrBytes,
    max_records: i32,
    is_strict: bool,
    min_bytes: i32,
    max_bytes: i32,
    /// The session's broker, and its next epoch.
    session: Option<(usize, i32)>,
    /// The offsets that the member holds, and whether each has a record.
    held: BTreeMap<RecordId, bool>,
    sent: Option<Sent>,
    next_at: Millis,
}

struct Sent {
    at: Millis,
    acknowledgements: BTreeMap<RecordId, i8>,
    is_fetch: bool,
}

/// The topics of either request: `$indexes`, each with its acknowledgements.
macro_rules! topics {
    ($request:ident::{$topic:ident, $partition:ident}, $indexes:expr, $all:expr, $env:expr) => {{
        let partition = |index: usize| {
            let own = Vec::from_iter($all.iter().filter(|(id, _)| id.0 == index));
            let batches = own.chunk_by(|a, b| a.0.1 + 1 == b.0.1).map(|run| {
                $request::AcknowledgementBatch::default()
                    .with_first_offset(run[0].0.1.0)
                    .with_last_offset(run[run.len() - 1].0.1.0)
                    .with_acknowledge_types(run.iter().map(|it| *it.1).collect())
            });
            let partition = $request::$partition::default().with_partition_index(index as i32);
            partition.with_acknowledgement_batches(batches.collect())
        };
        let topic =
            $request::$topic::default().with_topic_id($env.checks.partition_id(0).topic.0.into());
        vec![topic.with_partitions($indexes.map(partition).collect())]
    }};
}

fn is_final(kind: i8) -> bool {
    [GAP, ACCEPT, REJECT].contains(&kind)
}

impl ShareConsumer {
    pub fn new(number: usize, env: &mut Environment) -> Self {
        Self {
            id: format!("consumer-{number}").into(),
            max_records: pick(&mut env.rng, &[3, 20, 500]),
            is_strict: env.rng.bool(),
            min_bytes: pick(&mut env.rng, &[1, 1, 400]),
            max_bytes: pick(&mut env.rng, &[200, 1000, 1 << 20]),
            session: None,
            held: BTreeMap::new(),
            sent: None,
            next_at: 0,
        }
    }

    /// Decides on the records that the member holds. It forgets some, whose locks then expire.
    fn decide(&mut self, may_renew: bool, env: &mut Environment) -> BTreeMap<RecordId, i8> {
        let mut all = BTreeMap::new();
        let is_calm = env.faults_are_over() || env.rng.bool();
        for (id, has_record) in std::mem::take(&mut self.held) {
            let kind = match env.rng.u8(..20) {
                _ if !has_record => GAP,
                _ if is_calm => ACCEPT,
                0 => continue,
                1..3 if may_renew => RENEW,
                1..7 => RELEASE,
                7..10 => REJECT,
                _ => ACCEPT,
            };
            if is_final(kind) {
                env.checks.shares.acknowledged(id);
            }
            all.insert(id, kind);
        }
        all
    }

    fn send(
        &mut self,
        (node, epoch): (usize, i32),
        network: &mut NetworkClient,
        env: &mut Environment,
    ) {
        let led = Vec::from_iter(
            (0..env.plan.partitions).filter(|it| network.leaders[*it].0 == Some(node)),
        );
        let closes = epoch > 0 && (led.is_empty() || env.rng.u8(..8) == 0);
        let is_fetch = !closes && (epoch == 0 || self.held.is_empty() || env.rng.u8(..3) > 0);
        let all = if epoch == 0 { BTreeMap::new() } else { self.decide(!is_fetch, env) };
        let indexes = (0..env.plan.partitions).filter(|index| {
            (is_fetch && led.contains(index)) || all.keys().any(|id| id.0 == *index)
        });
        if env.faults_are_over() {
            // Small fetches would not catch up in the time that the cluster has to converge.
            (self.max_records, self.max_bytes) = (500, 1 << 20);
        }
        let (group, member) = (Some(SHARE_GROUP.name()), Some(self.id.clone()));
        if is_fetch {
            let request = ShareFetchRequest::default()
                .with_group_id(group)
                .with_member_id(member)
                .with_share_session_epoch(epoch)
                .with_max_wait_ms(pick(&mut env.rng, &[0, 150, 150]))
                .with_min_bytes(self.min_bytes)
                .with_max_bytes(self.max_bytes)
                .with_max_records(self.max_records)
                .with_share_acquire_mode(self.is_strict.into())
                .with_topics(
                    topics!(share_fetch_request::{FetchTopic, FetchPartition}, indexes, all, env),
                );
            network.connection.send(node, &request, 2, env);
        } else {
            let request = ShareAcknowledgeRequest::default()
                .with_group_id(group)
                .with_member_id(member)
                .with_share_session_epoch(if closes { CLOSING } else { epoch })
                .with_is_renew_ack(true)
                .with_topics(topics!(share_acknowledge_request::{AcknowledgeTopic, AcknowledgePartition}, indexes, all, env));
            network.connection.send(node, &request, 2, env);
        }
        let resets = !env.faults_are_over() && env.rng.u8(..50) == 0;
        self.session = (!closes).then_some((node, if resets { 0 } else { epoch + 1 }));
        self.sent = Some(Sent { at: env.clock.now, acknowledgements: all, is_fetch });
    }

    /// Takes the outcome of one partition's acknowledgements.
    fn answered(
        &mut self,
        index: usize,
        code: i16,
        sent: &Sent,
        env: &mut Environment,
    ) -> CheckResult {
        use ErrorCode::*;
        for (id, kind) in sent.acknowledgements.iter().filter(|(id, _)| id.0 == index && code == 0)
        {
            if is_final(*kind) {
                env.checks.shares.confirmed(*id, env.clock.now);
                env.totals.add("shared records acknowledged", 1);
            } else if *kind == RENEW && self.session.is_some() {
                self.held.insert(*id, true);
                env.totals.add("record locks renewed", 1);
            }
        }
        match ErrorCode::from(code) {
            _ if code == 0 => {}
            InvalidRecordState => env.totals.add("acknowledgements of lost locks", 1),
            NotLeaderOrFollower
            | UnknownTopicId
            | UnknownTopicOrPartition
            | KafkaStorageError
            | RequestTimedOut => {}
            // A state that has lost its latest writes has never heard of the offsets.
            InvalidRequest if env.plan.allows_data_loss => {}
            code => {
                return Checker::Protocol
                    .fails(format!("an acknowledgement was answered with {code:?}"));
            }
        }
        Ok(())
    }

    /// Takes one partition's records, and returns how many offsets were acquired.
    fn fetched(
        &mut self,
        part: PartitionData,
        sent: &Sent,
        env: &mut Environment,
    ) -> CheckResult<i32> {
        let (index, mut bytes) = (part.partition_index as usize, part.records.unwrap_or_default());
        let mut batches = BTreeMap::new();
        while let Some(batch) = next_batch(&mut bytes)? {
            env.checks.committed(index, batch.header.base_offset(), &batch.header, "acquired")?;
            batches.insert(batch.header.base_offset(), batch);
        }
        if !bytes.is_empty() {
            return Checker::Protocol.fails("a share fetch got a partial batch");
        }
        let limit = env.plan.delivery_limit.expect("the plan has a share group");
        let mut count = 0;
        for run in &part.acquired_records {
            for offset in (run.first_offset..=run.last_offset).map(Offset) {
                let batch = batches.range(..=offset).next_back().map(|(_, batch)| batch);
                let has_record = is_for_application(batch, offset, env)?;
                let result = env.checks.shares.delivered(
                    (index, offset),
                    run.delivery_count,
                    limit,
                    sent.at,
                );
                env.checks.if_durable(result)?;
                env.totals.add("shared records delivered again", (run.delivery_count > 1).into());
                self.held.insert((index, offset), has_record);
                count += 1;
            }
        }
        Ok(count)
    }
}

/// Whether an acquired offset has a record, given the last batch that starts at or before it.
fn is_for_application(
    batch: Option<&Batch>,
    offset: Offset,
    env: &mut Environment,
) -> CheckResult<bool> {
    let Some(Batch { header, records }) = batch.filter(|it| offset < it.header.next_offset())
    else {
        return match env.plan.compacts {
            true => Ok(false),
            false => Checker::Shares.fails(format!("offset {offset} was acquired and not sent")),
        };
    };
    if header.is_control() {
        return Ok(false);
    } else if header.is_transactional() {
        let (number, position) = read_label(records);
        let result = env.checks.transactions.visible(number, position, header.base_offset());
        env.checks.if_durable(result)?;
    }
    Ok(Records::new(records)
        .flatten()
        .any(|it| header.base_offset() + it.offset_delta.into() == offset))
}

impl Role for ShareConsumer {
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis {
        if !network.connection.is_idle() {
            return Millis::MAX;
        }
        if env.clock.now < self.next_at || env.checks.partition(0).is_none() {
            return self.next_at.max(env.clock.now + 10);
        }
        // A session ends with its connection.
        self.session.take_if(|session| network.connection.node() != Some(session.0));
        if self.session.is_none() {
            self.held.clear();
            let index = env.rng.usize(..env.plan.partitions);
            self.session = network.leader(index, env).map(|node| (node, 0));
        }
        self.session.into_iter().for_each(|session| self.send(session, network, env));
        Millis::MAX
    }

    fn handle_reply(
        &mut self,
        reply: Reply,
        network: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult {
        use ErrorCode::*;
        let sent = self.sent.take().expect("a response has a request");
        let pause_ms =
            if env.faults_are_over() { 5 } else { pick(&mut env.rng, &[5, 5, 60, 60, 60, 1500]) };
        self.next_at = env.clock.now + env.rng.u64(..pause_ms);
        let code = if sent.is_fetch {
            let (response, mut count) = (reply.decode::<ShareFetchRequest>(), 0);
            for part in response.responses.into_iter().flat_map(|topic| topic.partitions) {
                self.answered(
                    part.partition_index as usize,
                    part.acknowledge_error_code,
                    &sent,
                    env,
                )?;
                match ErrorCode::from(part.error_code) {
                    _ if part.error_code == 0 => count += self.fetched(part, &sent, env)?,
                    NotLeaderOrFollower
                    | FencedLeaderEpoch
                    | UnknownTopicId
                    | UnknownTopicOrPartition
                    | KafkaStorageError => network.back_off(env),
                    code => {
                        return Checker::Protocol
                            .fails(format!("a share fetch was answered with {code:?}"));
                    }
                }
            }
            if self.is_strict && count > self.max_records {
                return Checker::Shares
                    .fails(format!("a fetch of {} records got {count}", self.max_records));
            }
            response.error_code
        } else {
            let response = reply.decode::<ShareAcknowledgeRequest>();
            for part in response.responses.iter().flat_map(|topic| &topic.partitions) {
                self.answered(part.partition_index as usize, part.error_code, &sent, env)?;
            }
            response.error_code
        };
        match ErrorCode::from(code) {
            _ if code == 0 => Ok(()),
            // The connection was replaced, or the broker has only just started.
            ShareSessionNotFound | UnsupportedVersion => {
                self.session = None;
                network.back_off(env);
                Ok(())
            }
            code => Checker::Protocol.fails(format!("a share session was answered with {code:?}")),
        }
    }

    fn forget_in_flight(&mut self, env: &mut Environment) {
        if self.sent.take().is_some_and(|sent| sent.is_fetch) {
            let wall_ms = env.wall_ms();
            (0..env.plan.partitions)
                .for_each(|index| env.checks.shares.may_have_missed(index, wall_ms));
        }
    }
}
