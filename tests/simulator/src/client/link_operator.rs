//! A client that creates a cluster link, pauses, resumes and promotes it, and has the source take over
//! again. In between it writes to the linked topic, and reads it from the start over and over.

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    FetchRequest, IncrementalAlterConfigsRequest, ListOffsetsRequest, OffsetFetchRequest,
    ProduceRequest,
};
use kafka_protocol::protocol::StrBytes;
use penstock_core::batch::{Batch, BatchBuilder};
use penstock_core::link_messages::{LinkAction, LinkChange};
use penstock_core::metadata::{LinkOptions, LinkSource, LinkState, Topic, TopicLink};
use penstock_core::protocol::{LINK_TAG, OFFSETS_TOPIC};
use penstock_core::tag_values::TagValue;
use penstock_core::{Codec, ErrorCode, Millis, Offset};
use penstock_link::{ProducerIds, Promotion};

use super::connection::Reply;
use super::{NetworkClient, Role, next_batch};
use crate::check::{CheckResult, Checker, lineage};
use crate::environment::{Environment, SOURCE_CLUSTER, SourceLog};
use crate::plan::{CLUSTER_ID, LINKED_GROUP, LINKED_TOPIC, Mishap, pick};

const LINK: &str = "link";
const EARLIEST: i64 = -2;

pub struct LinkOperator {
    /// One step in this many promotes the topic.
    promotion_odds: u32,
    /// The topic's count of reversals when the last request was sent.
    reversals: u32,
    partitions: Vec<Seen>,
    /// The timestamp of the last batch that was sent.
    written_ms: i64,
    /// What the last audit still lacks.
    obstacle: Option<String>,
    next_at: Millis,
}

/// What the client has seen of a partition since the last reversal.
#[derive(Default)]
struct Seen {
    /// The present pass over the log: where it began, its batches and where it goes on.
    start: Offset,
    batches: Vec<Batch>,
    next: Offset,
    /// Whether the pass has reached the high watermark, and no transaction was open there.
    is_complete: bool,
    is_stable: bool,
    /// The pass is out of range, and waits to learn where the log starts.
    is_lost: bool,
    /// The pass began after the last fault.
    is_final: bool,
    acknowledged: Vec<(Offset, i64)>,
    committed: Option<Offset>,
}

impl Seen {
    fn restart(&mut self, start: Offset) {
        (self.start, self.next, self.is_complete, self.is_lost) = (start, start, false, false);
        self.batches.clear();
    }

    /// Says how a partition that is still copied differs from its source.
    fn lacks(&self, log: &SourceLog) -> Option<String> {
        let last = log.batches.last().filter(|it| it.header.next_offset() > log.start);
        let has_last =
            last.is_none_or(|it| self.batches.last().map(lineage::name) == Some(lineage::name(it)));
        let committed = log.committed.map(|offset| offset.min(log.end));
        match () {
            _ if !has_last || self.start > log.start || self.next != log.end => {
                Some(format!("has {:?} of {:?}", self.start..self.next, log.start..log.end))
            }
            _ if self.committed != committed => {
                Some(format!("has its group at {:?}, and not {committed:?}", self.committed))
            }
            _ => None,
        }
    }
}

fn change(action: LinkAction) -> IncrementalAlterConfigsRequest {
    let change = LinkChange { name: LINK.into(), action }.encode();
    IncrementalAlterConfigsRequest::default().with_unknown_tagged_field(LINK_TAG, change.into())
}

fn options(env: &mut Environment) -> LinkOptions {
    let throttle = pick(&mut env.rng, &[0, 0, 3000]).try_into().ok();
    LinkOptions {
        topics: ".*".into(),
        groups: ".*".into(),
        copies_acls: false,
        reverses: true,
        throttle,
    }
}

impl LinkOperator {
    pub fn new(env: &mut Environment) -> Self {
        let (promotion_odds, obstacle) =
            (pick(&mut env.rng, &[40, 150, u32::MAX]), Some("has yet to be made".into()));
        Self {
            promotion_odds,
            reversals: 0,
            partitions: Vec::new(),
            written_ms: 0,
            obstacle,
            next_at: 0,
        }
    }

    /// Makes the source a standby that had copied a part of each partition, and has been promoted.
    fn fail_over(&self, topic: &Topic, own: &TopicLink, env: &mut Environment) {
        let (mut source, ids) = (env.source.state(), ProducerIds::new(CLUSTER_ID, SOURCE_CLUSTER));
        let is_pending =
            source.promotion.as_ref().is_some_and(|it| it.link.reversals > own.reversals);
        let is_read = |(seen, log): (&Seen, &SourceLog)| {
            seen.is_complete && (seen.start..=seen.next).contains(&log.start)
        };
        if is_pending || !self.partitions.iter().zip(&source.logs).all(is_read) {
            return;
        }
        let offsets = self.partitions.iter().enumerate().map(|(index, seen)| {
            let ends = seen.batches.iter().map(|it| it.header.next_offset()).rev().take(8);
            let ends = Vec::from_iter(
                ends.filter(|end| *end >= source.logs[index].start).chain([seen.next]),
            );
            let end = pick(&mut env.rng, &ends);
            let copied =
                seen.batches.iter().filter(|it| it.header.base_offset() < end).cloned().map(
                    |mut batch| {
                        batch
                            .header
                            .producer()
                            .into_iter()
                            .for_each(|it| batch.set_producer_id(ids.translate(it.0)));
                        batch
                    },
                );
            source.take_over(index, copied.collect(), end);
            Some(end)
        });
        let (offsets, reversals) = (offsets.collect(), own.reversals + 1);
        tracing::info!("the source takes over at offsets {offsets:?}");
        let link = TopicLink {
            source_cluster: CLUSTER_ID.into(),
            source_topic: Some(topic.id),
            reversals,
            ..own.clone()
        };
        source.promotion = Some(Promotion { link, offsets });
    }

    fn fetched(&mut self, reply: Reply, env: &mut Environment) -> CheckResult {
        let part = reply.decode::<FetchRequest>().responses.remove(0).partitions.remove(0);
        let (index, source) = (part.partition_index as usize, env.source.state());
        let (seen, mut records) = (&mut self.partitions[index], part.records.unwrap_or_default());
        seen.is_lost = ErrorCode::from(part.error_code) == ErrorCode::OffsetOutOfRange;
        while let Some(batch) = next_batch(&mut records)? {
            seen.next = batch.header.next_offset();
            if batch.header.record_count() > 0 {
                source.lineage.check(&batch, seen.batches.last())?;
                seen.batches.push(batch);
                env.totals.add("linked batches read", 1);
            }
        }
        seen.is_complete = part.error_code == 0 && seen.next.0 == part.high_watermark;
        seen.is_stable = part.last_stable_offset == part.high_watermark;
        Ok(())
    }

    /// Says what must still happen once the faults are over.
    fn audit(&self, env: &Environment) -> CheckResult<Option<String>> {
        let (image, source) = (&env.checks.newest, env.source.state());
        let Some(topic) = image.topic_named(LINKED_TOPIC) else {
            return Ok(Some("has no topic".into()));
        };
        let own = &image.topic_links[&topic.id];
        let is_pending =
            source.promotion.as_ref().is_some_and(|it| it.link.reversals > own.reversals);
        if own.reversals != self.reversals || (is_pending && !env.plan.is_tiered()) {
            return Ok(Some("has yet to be reversed".into()));
        } else if self.partitions.len()
            < if own.is_promoted { topic.partitions.len() } else { source.logs.len() }
        {
            return Ok(Some("lacks a partition".into()));
        }
        for (index, (seen, log)) in self.partitions.iter().zip(&source.logs).enumerate() {
            let stop = topic.partitions[index].link.as_ref().and_then(|it| it.stop.as_ref());
            let cause =
                stop.map(|it| if it.is_skippable { Mishap::Deletion } else { Mishap::Truncation });
            let is_kept =
                |name: &(Offset, i64)| seen.batches.iter().any(|it| lineage::name(it) == *name);
            let obstacle = match () {
                _ if cause.is_some() && (cause != env.plan.source_mishap || !log.had_mishap) => {
                    return Checker::Link
                        .fails(format!("partition {index} has stopped for no reason: {stop:?}"));
                }
                _ if !own.is_promoted && !seen.acknowledged.is_empty() => {
                    return Checker::Link
                        .fails(format!("partition {index} took a write while it was linked"));
                }
                _ if !(seen.is_complete && seen.is_final) => Some("is not read to its end".into()),
                _ if own.is_promoted && !seen.is_stable => Some("has an open transaction".into()),
                _ if !seen.acknowledged.iter().all(is_kept) => {
                    Some("lacks an acknowledged write".into())
                }
                _ if own.is_promoted || stop.is_some() => None,
                // A source that lacks only the last offset may be a new leader that will have it soon.
                _ if log.had_mishap && seen.next == log.end + 1 => None,
                _ => seen.lacks(log),
            };
            if let Some(obstacle) = obstacle {
                return Ok(Some(format!("has a partition {index} that {obstacle}")));
            }
        }
        Ok(None)
    }
}

impl Role for LinkOperator {
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis {
        if !network.connection.is_idle() {
            return Millis::MAX;
        } else if env.clock.now < self.next_at {
            return self.next_at;
        }
        let (image, any, connection) =
            (env.checks.newest.clone(), env.any_broker(), &mut network.connection);
        let (is_over, name) =
            (env.faults_end_at < Millis::MAX, StrBytes::from_static_str(LINKED_TOPIC));
        let topic = image.topic_named(LINKED_TOPIC);
        let action = match (image.links.get(LINK), env.rng.u8(..60)) {
            (None, _) => Some(LinkAction::Create(LinkSource::default(), options(env))),
            (Some(link), 0..12) if link.state == LinkState::Paused => {
                Some(LinkAction::Resume { skips_deleted: false })
            }
            (Some(_), 0) if !is_over => Some(LinkAction::Pause),
            (Some(_), 1) if !is_over => Some(LinkAction::Alter(None, options(env))),
            (Some(_), 2..4) if !is_over => Some(LinkAction::Resume { skips_deleted: true }),
            _ if !is_over && env.rng.u32(..self.promotion_odds) == 0 => {
                Some(LinkAction::Promote { topics: vec![LINKED_TOPIC.into()], ends_link: false })
            }
            _ => None,
        };
        let (None, Some(topic)) = (&action, topic) else {
            action.into_iter().for_each(|action| connection.send(any, &change(action), 1, env));
            self.next_at = env.clock.now + 50;
            return self.next_at;
        };
        let own = &image.topic_links[&topic.id];
        if std::mem::replace(&mut self.reversals, own.reversals) != own.reversals {
            self.partitions.clear();
            env.totals.add("links reversed", 1);
        }
        self.partitions.resize_with(topic.partitions.len(), Seen::default);
        if own.is_promoted && !is_over && env.rng.u8(..6) == 0 {
            self.fail_over(topic, own, env);
        }
        let index = env.rng.usize(..topic.partitions.len());
        let (state, seen) = (&topic.partitions[index], &mut self.partitions[index]);
        let leader = state.leader.map_or(any, |id| id.0 as usize);
        let coordinator = env.checks.partition_of(OFFSETS_TOPIC, 0).and_then(|it| it.leader);
        match (env.rng.u8(..8), coordinator) {
            (0, Some(node)) => {
                let indexes = (0..topic.partitions.len() as i32).collect();
                let asked = OffsetFetchRequestTopic::default()
                    .with_name(name.into())
                    .with_partition_indexes(indexes);
                let group = StrBytes::from_static_str(LINKED_GROUP).into();
                let request = OffsetFetchRequest::default()
                    .with_group_id(group)
                    .with_topics(Some(vec![asked]));
                connection.send(node.0 as usize, &request, 7, env);
            }
            (1, _) if !is_over => {
                self.written_ms = env.wall_ms();
                let batch = BatchBuilder::default()
                    .record(self.written_ms, None, Some(b"own"))
                    .encode(Codec::None);
                let data = PartitionProduceData::default()
                    .with_index(index as i32)
                    .with_records(Some(batch));
                let topic = TopicProduceData::default()
                    .with_name(name.into())
                    .with_partition_data(vec![data]);
                let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(300);
                connection.send(leader, &request.with_topic_data(vec![topic]), 9, env);
            }
            _ if seen.is_lost || (seen.is_complete && !seen.is_final && env.rng.u8(..10) == 0) => {
                let partition = ListOffsetsPartition::default()
                    .with_partition_index(index as i32)
                    .with_current_leader_epoch(state.leader_epoch.0)
                    .with_timestamp(EARLIEST);
                let topic = ListOffsetsTopic::default()
                    .with_name(name.into())
                    .with_partitions(vec![partition]);
                let request = ListOffsetsRequest::default().with_replica_id((-1).into());
                connection.send(leader, &request.with_topics(vec![topic]), 7, env);
            }
            _ => {
                let partition = FetchPartition::default()
                    .with_partition(index as i32)
                    .with_current_leader_epoch(state.leader_epoch.0)
                    .with_fetch_offset(seen.next.0)
                    .with_partition_max_bytes(1 << 20);
                let topic =
                    FetchTopic::default().with_topic(name.into()).with_partitions(vec![partition]);
                connection.send(
                    leader,
                    &FetchRequest::default().with_max_wait_ms(100).with_topics(vec![topic]),
                    11,
                    env,
                );
            }
        }
        Millis::MAX
    }

    fn handle_reply(
        &mut self,
        reply: Reply,
        _: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult {
        self.next_at = env.clock.now + env.rng.u64(..if env.faults_are_over() { 10 } else { 40 });
        if reply.is::<FetchRequest>() {
            self.fetched(reply, env)?;
        } else if reply.is::<ListOffsetsRequest>() {
            let found = &reply.decode::<ListOffsetsRequest>().topics[0].partitions[0];
            if found.error_code == 0 {
                let seen = &mut self.partitions[found.partition_index as usize];
                seen.restart(Offset(found.offset));
                seen.is_final = env.faults_are_over();
            }
        } else if reply.is::<ProduceRequest>() {
            let answer = &reply.decode::<ProduceRequest>().responses[0].partition_responses[0];
            let written =
                (answer.error_code == 0).then_some((Offset(answer.base_offset), self.written_ms));
            env.totals.add("writes to promoted topics", written.is_some().into());
            self.partitions[answer.index as usize].acknowledged.extend(written);
        } else if reply.is::<OffsetFetchRequest>() {
            let topics = reply.decode::<OffsetFetchRequest>().topics;
            for it in
                topics.iter().flat_map(|it| &it.partitions).filter(|it| it.committed_offset >= 0)
            {
                self.partitions[it.partition_index as usize].committed =
                    Some(Offset(it.committed_offset));
            }
        }
        if env.faults_are_over() {
            self.obstacle = self.audit(env)?;
        }
        Ok(())
    }

    fn unfinished(&self, _: Option<&[Offset]>) -> Option<String> {
        self.obstacle.as_ref().map(|obstacle| format!("the link {obstacle}"))
    }
}
