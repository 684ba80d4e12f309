//! A shard's connections to the sources of cluster links: for each link one that looks up leaders, and
//! one to each source broker that leads a partition. Each has one job in flight on a worker thread.
//!
//! A fetcher has only the partitions that are ready for a fetch. Whatever else happens to a partition
//! takes it out, and its replica offers it again.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use penstock_core::metadata::{Image, Link, LinkState, LinkStop};
use penstock_core::{Millis, NodeId, PartitionId};
use penstock_link::{
    Answer, Fetch, FetchPartition, Position, ProducerIds, Result, Source, SourceMetadata,
};

use super::reads_alike;
use crate::context::Context;
use crate::link_sources::LinkThrottle;
use crate::message::{Pool, Recipient};
use crate::partition::Replicas;

/// The least time between two look-ups of leaders, and the time after one that has failed.
const ROUTING_MS: Millis = 200;
const RETRY_MS: Millis = 1000;
/// How long the source holds a fetch while records flow, to fill it, and how long while none do.
const FLOWING_WAIT_MS: Millis = 50;
const IDLE_WAIT_MS: Millis = 500;
/// How long the next fetch waits for the partitions that have yet to write the last one's batches.
const WRITE_WAIT_MS: Millis = 20;
/// A connection that has had nothing to do for this long is closed.
const UNUSED_MS: Millis = 10_000;
/// A connection's first fetch is small, so that a slow network does not time it out.
const FIRST_FETCH_BYTES: usize = 256 << 10;
const MAX_FETCH_BYTES: usize = 8 << 20;
/// What one link's fetches on a shard may ask for together, if each still gets a first fetch's size.
const SHARD_FETCH_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(crate) struct LinkFetchers {
    by_link: BTreeMap<Arc<str>, LinkFetcher>,
    last_number: u64,
}

struct LinkFetcher {
    link: Arc<Link>,
    throttle: Arc<LinkThrottle>,
    /// By the source's broker. The one without a broker has the partitions whose leader is unknown.
    lanes: BTreeMap<Option<NodeId>, Lane>,
}

/// One connection, and the partitions that wait for it.
#[derive(Default)]
struct Lane {
    /// No two lanes of a node have the same number.
    number: u64,
    connection: Option<Box<dyn Source>>,
    is_running: bool,
    ready: BTreeSet<PartitionId>,
    /// The partitions that are writing the last response, and when that came.
    writing: BTreeSet<PartitionId>,
    answered_ms: Millis,
    not_before_ms: Millis,
    /// The last partition that got records. The next fetch starts after it, so that none starves.
    last_served: Option<PartitionId>,
    fetch_bytes: usize,
    is_flowing: bool,
}

/// What a lane's job returns.
struct Returned {
    link: Arc<str>,
    broker: Option<NodeId>,
    connection: Option<Box<dyn Source>>,
    started_ms: Millis,
    outcome: Outcome,
}

enum Outcome {
    Routed(Vec<PartitionId>, Result<SourceMetadata>),
    /// Each partition's position and answer, and the rate that the bytes count against.
    Fetched(Vec<(PartitionId, Position)>, Result<Vec<Result<Answer>>>, Option<u64>),
}

impl Lane {
    /// When the lane next starts a job, or else is closed.
    fn due_ms(&self) -> Option<Millis> {
        let after_ms = match (self.ready.is_empty(), self.writing.is_empty()) {
            (true, _) => UNUSED_MS,
            (false, true) => 0,
            (false, false) => WRITE_WAIT_MS,
        };
        (!self.is_running).then(|| self.not_before_ms.max(self.answered_ms + after_ms))
    }
}

impl LinkFetchers {
    pub fn next_deadline(&self) -> Option<Millis> {
        let active = self.by_link.values().filter(|it| it.link.state == LinkState::Active);
        active.flat_map(|it| it.lanes.values()).filter_map(Lane::due_ms).min()
    }

    /// Closes the connections of links that have changed, and starts again from their leaders' look-up.
    pub fn follow_view(&mut self, ctx: &mut Context) {
        let links = &ctx.view.image.links;
        let has_changed = |name: &Arc<str>, it: &mut LinkFetcher| {
            links.get(name).is_none_or(|link| !reads_alike(link, &it.link))
        };
        for (_, fetcher) in self.by_link.extract_if(.., has_changed) {
            fetcher.throttle.bucket.reset();
            let ready = fetcher.lanes.into_values().flat_map(|lane| lane.ready);
            ctx.ready_links.extend(ready.map(|id| (id, None)));
        }
    }

    /// Starts the jobs that are due. Returns true if a replica may have something to do.
    #[inline]
    pub fn advance(&mut self, replicas: &mut Replicas, ctx: &mut Context) -> bool {
        !(self.by_link.is_empty() && ctx.ready_links.is_empty())
            && self.advance_lanes(replicas, ctx)
    }

    fn advance_lanes(&mut self, replicas: &mut Replicas, ctx: &mut Context) -> bool {
        for (id, broker) in std::mem::take(&mut ctx.ready_links) {
            self.add(id, broker, ctx);
        }
        let (now_ms, mut has_woken) = (ctx.now.steady_ms, false);
        for (name, LinkFetcher { link, throttle, lanes }) in &mut self.by_link {
            let shared_bytes =
                (SHARD_FETCH_BYTES / lanes.len().max(1)).clamp(FIRST_FETCH_BYTES, MAX_FETCH_BYTES);
            lanes.retain(|&broker, lane| {
                if link.state != LinkState::Active || lane.due_ms().is_none_or(|due| due > now_ms) {
                    return true;
                }
                let is_used = !lane.ready.is_empty();
                match (broker, throttle.bucket.closed_until(now_ms)) {
                    _ if !is_used => {}
                    (None, _) => lane.route(name, link, ctx),
                    (_, Some(until_ms)) => lane.not_before_ms = until_ms,
                    (Some(broker), None) => {
                        lane.fetch_bytes = lane.fetch_bytes.min(shared_bytes);
                        has_woken |= lane.fetch((name, link, throttle), broker, replicas, ctx);
                    }
                }
                is_used
            });
        }
        self.by_link.retain(|_, fetcher| !fetcher.lanes.is_empty());
        has_woken
    }

    fn add(&mut self, id: PartitionId, broker: Option<NodeId>, ctx: &Context) {
        let image = &ctx.view.image;
        let Some((name, link)) =
            image.link_of(id.topic).and_then(|it| image.links.get_key_value(&it.link))
        else {
            return;
        };
        let fetcher = self.by_link.entry(name.clone()).or_insert_with(|| LinkFetcher {
            link: link.clone(),
            throttle: ctx.node.links.throttle(name),
            lanes: BTreeMap::new(),
        });
        let lane = fetcher.lanes.entry(broker).or_insert_with(|| {
            self.last_number += 1;
            let number = self.last_number << 16 | u64::from(ctx.out.shard);
            Lane { number, fetch_bytes: FIRST_FETCH_BYTES, ..Lane::default() }
        });
        lane.writing.remove(&id);
        lane.ready.insert(id);
    }

    /// Takes the result of the job of the lane with this number.
    pub fn job_done(
        &mut self,
        number: u64,
        result: Box<dyn Any + Send>,
        replicas: &mut Replicas,
        ctx: &mut Context,
    ) {
        let Returned { link, broker, connection, started_ms, outcome } =
            *result.downcast().expect("a lane runs no other job");
        let Some(LinkFetcher { throttle, lanes, .. }) = self.by_link.get_mut(&link) else { return };
        let Some(lane) = lanes.get_mut(&broker).filter(|lane| lane.number == number) else {
            return;
        };
        let now_ms = ctx.now.steady_ms;
        (lane.connection, lane.is_running, lane.answered_ms) = (connection, false, now_ms);
        match outcome {
            Outcome::Routed(ids, metadata) => {
                lane.not_before_ms = now_ms + if metadata.is_ok() { ROUTING_MS } else { RETRY_MS };
                for id in ids {
                    lane.ready.remove(&id);
                    route((&link, id), &metadata, replicas, ctx);
                }
            }
            Outcome::Fetched(_, Err(cause), _) => {
                for id in lanes.remove(&broker).into_iter().flat_map(|lane| lane.ready) {
                    replicas
                        .wake_partition(id)
                        .into_iter()
                        .for_each(|it| it.link_failed(cause.clone(), ctx));
                }
            }
            Outcome::Fetched(asked, Ok(answers), rate) => {
                let bytes = answers.iter().flatten().map(Answer::bytes).sum();
                rate.into_iter().for_each(|rate| throttle.bucket.spend(bytes, rate, now_ms));
                // Only the network's speed can make a fetch take longer than the source holds it.
                let is_quick = now_ms < started_ms + 2 * IDLE_WAIT_MS;
                lane.fetch_bytes *= 1 + usize::from(is_quick && bytes > lane.fetch_bytes / 2);
                lane.answered(asked.into_iter().zip(answers), replicas, ctx);
                // A source that answers at once with nothing new is not asked in a busy loop.
                lane.not_before_ms = if lane.is_flowing { 0 } else { started_ms + FLOWING_WAIT_MS };
            }
        }
    }
}

fn route(
    (name, id): (&str, PartitionId),
    metadata: &Result<SourceMetadata>,
    replicas: &mut Replicas,
    ctx: &mut Context,
) {
    let (image, Some(replica)) = (ctx.view.image.clone(), replicas.wake_partition(id)) else {
        return;
    };
    let Some(link) = image.link_of(id.topic).filter(|it| *it.link == *name) else {
        return replica.withdraw_from_link();
    };
    let topic = metadata
        .as_ref()
        .map_err(Clone::clone)
        .and_then(|it| it.topic(&image.topics[&id.topic].name));
    match topic.map(|topic| (topic.check_id(link), topic.leader(id.index))) {
        Ok((Err(cause), _)) => replica.stop_link(LinkStop { cause, is_skippable: false }, ctx),
        Ok((_, Ok(leader))) => replica.link_routed(leader, ctx),
        Ok((_, Err(cause))) | Err(cause) => replica.link_failed(cause, ctx),
    }
}

impl Lane {
    fn start(
        &mut self,
        (link, broker): (&Arc<str>, Option<NodeId>),
        ctx: &mut Context,
        work: impl FnOnce(&mut Option<Box<dyn Source>>, &Image) -> Outcome + Send + 'static,
    ) {
        let (link, mut connection) = (link.clone(), self.connection.take());
        let (started_ms, image) = (ctx.now.steady_ms, ctx.view.image.clone());
        self.is_running = true;
        ctx.offload(
            Pool::Link,
            ctx.out.reply_to(Recipient::LinkFetchers, self.number),
            move || {
                let outcome = work(&mut connection, &image);
                Box::new(Returned { link, broker, connection, started_ms, outcome })
            },
        );
    }

    fn route(&mut self, name: &Arc<str>, link: &Arc<Link>, ctx: &mut Context) {
        let (ids, link, node) =
            (Vec::from_iter(self.ready.iter().copied()), link.clone(), ctx.node.clone());
        self.start((name, None), ctx, move |connection, image| {
            let topics = ids.iter().filter_map(|id| Some(&*image.topics.get(&id.topic)?.name));
            let names = Vec::from_iter(BTreeSet::from_iter(topics));
            let look_up = |source: &mut dyn Source| source.metadata(Some(&names))?.of(&link.source);
            let metadata = node.links.with_connection(connection, &link.source, look_up);
            Outcome::Routed(ids, metadata)
        });
    }

    /// Returns true if a partition has turned out not to be ready.
    fn fetch(
        &mut self,
        (name, link, throttle): (&Arc<str>, &Arc<Link>, &Arc<LinkThrottle>),
        broker: NodeId,
        replicas: &mut Replicas,
        ctx: &mut Context,
    ) -> bool {
        let (image, count) = (&ctx.view.image, self.ready.len());
        let (mut asked, mut partitions) = (Vec::with_capacity(count), Vec::with_capacity(count));
        self.ready.retain(|&id| {
            let position =
                replicas.get_mut(id).and_then(|it| it.link_position(broker, self.number));
            let linked = image.link_of(id.topic).filter(|it| it.link == *name);
            let Some(((leader_epoch, position), linked)) = position.zip(linked) else {
                // A partition that is ready for another lane is offered there once it advances.
                replicas.wake_partition(id).into_iter().for_each(|it| it.withdraw_from_link());
                return false;
            };
            let (Position { offset, last_epoch }, index) = (position, id.index);
            let (topic, topic_id) = (image.topics[&id.topic].name.clone(), linked.source_topic);
            partitions.push(FetchPartition {
                topic,
                topic_id,
                index,
                leader_epoch,
                offset,
                last_epoch,
            });
            asked.push((id, position));
            true
        });
        let has_woken = asked.len() < count;
        if asked.is_empty() {
            return has_woken;
        }
        let first = asked.partition_point(|it| Some(it.0) <= self.last_served);
        asked.rotate_left(first);
        partitions.rotate_left(first);
        let (max_bytes, is_flowing) =
            (self.fetch_bytes, self.is_flowing || !self.writing.is_empty());
        let (own_name, link, throttle, node) =
            (name.clone(), link.clone(), throttle.clone(), ctx.node.clone());
        self.start((name, Some(broker)), ctx, move |connection, image| {
            let rate =
                link.options.throttle.map(|rate| throttle.share(rate.get(), &own_name, image));
            let max_bytes = rate.map_or(max_bytes, |rate| max_bytes.min(rate.div_ceil(4) as usize));
            let (min_bytes, max_wait_ms) =
                if is_flowing { (max_bytes / 2, FLOWING_WAIT_MS) } else { (1, IDLE_WAIT_MS) };
            let fetch =
                Fetch { partitions, min_bytes, max_bytes, max_wait_ms, is_read_committed: false };
            let ids = ProducerIds::new(&link.source.cluster_id, &node.cluster_id);
            let fetched =
                node.links.with_connection(connection, &link.source, |it| it.fetch(broker, &fetch));
            let checked =
                |all: Vec<Result<_>>| all.into_iter().map(|it| Answer::new(it?, ids)).collect();
            Outcome::Fetched(asked, fetched.map(checked), rate)
        });
        has_woken
    }

    fn answered(
        &mut self,
        answers: impl Iterator<Item = ((PartitionId, Position), Result<Answer>)>,
        replicas: &mut Replicas,
        ctx: &mut Context,
    ) {
        self.is_flowing = false;
        // A partition that was left out of this fetch keeps the next one short too, unless it has gone.
        self.writing.retain(|id| replicas.get_mut(*id).is_some_and(|it| it.is_writing_copied()));
        for ((id, position), answer) in answers {
            let Some(replica) = replicas.wake_partition(id) else { continue };
            let has_records = answer.as_ref().is_ok_and(|it| it.bytes() > 0);
            self.last_served = if has_records { Some(id) } else { self.last_served };
            let taken = answer.map(|answer| replica.link_answered(position, answer, ctx));
            if taken.map_err(|cause| replica.link_failed(cause, ctx)) != Ok(false) {
                self.ready.remove(&id);
            }
            if replica.is_writing_copied() {
                self.is_flowing = true;
                self.writing.insert(id);
            }
        }
    }
}
