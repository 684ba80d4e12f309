//! A share group's members. No partition is revoked, since any number of members may read one. So an
//! assignment follows from the subscriptions alone, and is not stored.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use penstock_core::metadata::Image;
use penstock_core::{ApiError, ErrorCode, Millis, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use crate::context::LastRebalance;
use crate::request::share::Heartbeat;
use crate::{ClientInfo, Context, DescribedMember, Partitions, Record, Response, api_error, work};

const LEAVING: i32 = -1;
/// Kafka's name for its one assignor of share groups.
const ASSIGNOR: &str = "simple";
const MAX_SUBSCRIPTION_BYTES: usize = 1 << 20;
/// The memory of a member apart from its strings, and of each subscribed name apart from its text.
const MEMBER_BYTES: usize = 1024;
const NAME_BYTES: usize = 192;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct StoredGroup {
    pub last_rebalance: LastRebalance,
    /// The epoch is 0 only for a group that has never been stored.
    pub epoch: i32,
}

#[derive(Default)]
pub(crate) struct Members {
    pub stored: StoredGroup,
    by_id: BTreeMap<Arc<str>, Member>,
    /// The ids of each topic's subscribers, in order.
    subscribers: BTreeMap<String, Vec<Arc<str>>>,
    /// The subscribed topics' partition counts in this epoch, and the topics version that they were
    /// last checked against. `None` until the first heartbeat after a load.
    sizes: Option<(Vec<(TopicId, usize)>, u64)>,
    /// No member times out before this.
    next_timeout_ms: Option<Millis>,
    pub bytes: usize,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    client: ClientInfo,
    rack: Option<String>,
    topics: Arc<BTreeSet<String>>,
    epoch: i32,
    previous_epoch: i32,
    #[serde(skip)]
    expires_ms: Millis,
}

impl Member {
    fn bytes(&self, id: &str) -> usize {
        let names: usize = self.topics.iter().map(|name| NAME_BYTES + 2 * name.len()).sum();
        MEMBER_BYTES
            + id.len()
            + self.client.id.len()
            + self.rack.as_ref().map_or(0, String::len)
            + names
    }
}

/// The partitions of a topic's subscriber. Each subscriber covers an equal stretch of the partitions,
/// and shares those at its ends with its neighbours.
pub(crate) fn stretch(rank: usize, subscribers: usize, partitions: usize) -> Range<usize> {
    rank * partitions / subscribers..((rank + 1) * partitions).div_ceil(subscribers)
}

fn check(heartbeat: &Heartbeat) -> Result<(), ApiError> {
    let name_bytes: usize = heartbeat.topics.iter().flatten().map(String::len).sum();
    let cause = match heartbeat.epoch {
        epoch if epoch < LEAVING => "there is no such member epoch",
        _ if heartbeat.member.trim().is_empty() => "a member makes up its own id",
        _ if heartbeat.rack.as_ref().is_some_and(String::is_empty) => {
            "a rack's name cannot be empty"
        }
        0 if heartbeat.topics.as_ref().is_none_or(BTreeSet::is_empty) => {
            "a member joins with a subscription"
        }
        _ if name_bytes > MAX_SUBSCRIPTION_BYTES => "the subscription's names take more than 1 MiB",
        _ => return Ok(()),
    };
    Err(ErrorCode::InvalidRequest.because(cause))
}

impl Members {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn subscribes_to(&self, topic: &str) -> bool {
        self.subscribers.contains_key(topic)
    }

    pub fn replay(&mut self, id: String, member: Option<Member>) {
        self.take(&id);
        member.into_iter().for_each(|member| self.insert(id.as_str().into(), member));
    }

    /// Gives every member a fresh session.
    pub fn resume(&mut self, ctx: &Context) {
        let expires_ms =
            ctx.now.steady_ms + ctx.config.of_group(ctx.image, ctx.group).share.session_timeout_ms;
        self.by_id.values_mut().for_each(|member| member.expires_ms = expires_ms);
        self.next_timeout_ms = Some(expires_ms);
    }

    fn insert(&mut self, id: Arc<str>, member: Member) {
        self.bytes += member.bytes(&id);
        for topic in member.topics.iter() {
            let ids = self.subscribers.entry(topic.clone()).or_default();
            ids.insert(ids.partition_point(|other| *other < id), id.clone());
        }
        self.by_id.insert(id, member);
    }

    fn take(&mut self, id: &str) -> Option<Member> {
        let member = self.by_id.remove(id)?;
        self.bytes -= member.bytes(id);
        for topic in member.topics.iter() {
            let ids = self.subscribers.get_mut(topic).expect("the member subscribes to it");
            ids.remove(ids.partition_point(|other| **other < *id));
            if ids.is_empty() {
                self.subscribers.remove(topic);
            }
        }
        Some(member)
    }

    pub fn heartbeat(
        &mut self,
        heartbeat: Heartbeat,
        ctx: &mut Context,
    ) -> Result<Response, ApiError> {
        check(&heartbeat)?;
        let Heartbeat { member: id, epoch, client_id, client_host, rack, topics } = heartbeat;
        let settings = ctx.config.of_group(ctx.image, ctx.group).share;
        let (interval_ms, is_full) = (settings.heartbeat_interval_ms, topics.is_some());
        let before = self.find(&id, epoch, ctx)?.cloned();
        if epoch == LEAVING {
            self.remove(vec![id.as_str().into()], "left", ctx);
            return Ok(Response::ConsumerGroupHeartbeat {
                member: id,
                epoch,
                interval_ms,
                assignment: None,
            });
        }
        let mut member = before.clone().unwrap_or_default();
        member.client = ClientInfo { id: client_id, host: client_host };
        member.rack = rack.or(member.rack);
        member.topics = topics.map_or(member.topics, Arc::new);
        let has_changed = before.as_ref() != Some(&member);
        if has_changed {
            self.replace(&id, before.as_ref(), member, ctx)?;
        }
        self.follow_topics(ctx);
        let member = self.by_id.get_mut(&*id).expect("it has been admitted or recognized");
        member.expires_ms = ctx.now.steady_ms + settings.session_timeout_ms;
        self.next_timeout_ms = self.next_timeout_ms.into_iter().chain([member.expires_ms]).min();
        let is_behind = member.epoch != self.stored.epoch;
        if is_behind {
            // The member may miss this response too, so its own epoch is the one to go on accepting.
            (member.previous_epoch, member.epoch) = (epoch, self.stored.epoch);
        }
        if is_behind || has_changed {
            ctx.effects.records.push(Record::share_member(ctx.group, &id, Some(&*member)));
        }
        let assignment = (is_full || epoch != self.stored.epoch)
            .then(|| Arc::new(self.assignment(&id, ctx.image)));
        ctx.effects.work += assignment.as_ref().map_or(0, |it| it.len() / 8);
        Ok(Response::ConsumerGroupHeartbeat {
            member: id,
            epoch: self.stored.epoch,
            interval_ms,
            assignment,
        })
    }

    /// The member that sends a heartbeat, or `None` if it is joining and there is room for it.
    fn find(&self, id: &str, epoch: i32, ctx: &Context) -> Result<Option<&Member>, ApiError> {
        match (self.by_id.get(id), self.len()) {
            (Some(member), _)
                if epoch <= 0 || [member.epoch, member.previous_epoch].contains(&epoch) =>
            {
                Ok(Some(member))
            }
            (Some(member), _) => {
                let cause = format!("the member's epoch is {}, not {epoch}", member.epoch);
                Err(ErrorCode::FencedMemberEpoch.because(cause))
            }
            (None, _) if epoch != 0 => Err(api_error(ErrorCode::UnknownMemberId)),
            (None, count) if count >= ctx.config.max_share_members => {
                let cause = format!("the group has reached group.share.max.size, {count} members");
                Err(ErrorCode::GroupMaxSizeReached.because(cause))
            }
            (None, _) => Ok(None),
        }
    }

    /// Adds a member or changes one, if there is memory for that.
    fn replace(
        &mut self,
        id: &str,
        before: Option<&Member>,
        member: Member,
        ctx: &mut Context,
    ) -> Result<(), ApiError> {
        let growth = member.bytes(id).saturating_sub(before.map_or(0, |it| it.bytes(id)));
        let held = (self.stored.epoch > 0).then_some(self.bytes);
        ctx.group_memory.admit(growth, held, ErrorCode::GroupMaxSizeReached)?;
        ctx.effects.work += member.topics.len();
        let why = match before {
            None => Some("joined"),
            Some(before) => (before.topics != member.topics).then_some("changed its subscription"),
        };
        self.take(id);
        self.insert(id.into(), member);
        why.into_iter().for_each(|why| self.rebalance(format!("member {id} {why}"), ctx));
        Ok(())
    }

    fn remove(&mut self, gone: Vec<Arc<str>>, why: &str, ctx: &mut Context) {
        for id in &gone {
            ctx.effects.work += self.take(id).map_or(0, |member| member.topics.len());
            ctx.effects.records.push(Record::share_member::<Member>(ctx.group, id, None));
        }
        gone.first().into_iter().for_each(|id| self.rebalance(format!("member {id} {why}"), ctx));
    }

    pub fn rebalance(&mut self, cause: String, ctx: &mut Context) {
        self.stored.last_rebalance.record(cause, ctx);
        self.begin_epoch(ctx);
    }

    /// Makes each member's next heartbeat carry its assignment.
    fn begin_epoch(&mut self, ctx: &mut Context) {
        self.stored.epoch = self.stored.epoch.checked_add(1).unwrap_or(1);
        self.sizes = Some((self.sizes_in(ctx), ctx.version));
        ctx.effects.records.push(Record::share_group(ctx.group, Some(&self.stored)));
    }

    fn sizes_in(&self, ctx: &mut Context) -> Vec<(TopicId, usize)> {
        ctx.effects.work += self.subscribers.len() / 4;
        let topics = self.subscribers.keys().filter_map(|name| ctx.image.topic_named(name));
        topics.map(|topic| (topic.id, topic.partitions.len())).collect()
    }

    fn follow_topics(&mut self, ctx: &mut Context) {
        match self.sizes.take() {
            // The topics may have changed while the coordinator did.
            None => self.begin_epoch(ctx),
            Some((sizes, version)) if version == ctx.version || sizes == self.sizes_in(ctx) => {
                self.sizes = Some((sizes, ctx.version))
            }
            Some(_) => {
                self.rebalance("a subscribed topic was created, grew or was deleted".into(), ctx)
            }
        }
    }

    fn assignment(&self, id: &str, image: &Image) -> Partitions {
        let topics = self.by_id[id].topics.iter().filter_map(|name| image.topic_named(name));
        let partitions = topics.flat_map(|topic| {
            let ids = &self.subscribers[&*topic.name];
            let rank = ids.partition_point(|other| **other < *id);
            let indexes = stretch(rank, ids.len(), topic.partitions.len());
            indexes.map(|index| PartitionId { topic: topic.id, index: index as i32 })
        });
        partitions.collect()
    }

    pub fn deadline(&self) -> Option<Millis> {
        self.next_timeout_ms.filter(|_| !self.is_empty())
    }

    pub fn tick(&mut self, ctx: &mut Context) {
        ctx.effects.work += work::for_scan(2 * self.len());
        let silent = self.by_id.iter().filter(|(_, member)| member.expires_ms <= ctx.now.steady_ms);
        let gone = silent.map(|(id, _)| id.clone()).collect();
        self.remove(gone, "sent no heartbeat within the session timeout", ctx);
        self.next_timeout_ms = self.by_id.values().map(|member| member.expires_ms).min();
    }

    /// Deletes the record of a group that has no members.
    pub fn delete(&mut self, ctx: &mut Context) {
        if std::mem::take(self).stored.epoch > 0 {
            ctx.effects.records.push(Record::share_group::<StoredGroup>(ctx.group, None));
        }
    }

    pub fn state_name(&self) -> &'static str {
        if self.is_empty() { "Empty" } else { "Stable" }
    }

    pub fn describe(&self, image: &Image) -> (i32, String, Vec<DescribedMember>) {
        let members = self.by_id.iter().map(|(id, member)| DescribedMember {
            id: id.to_string(),
            client: member.client.clone(),
            epoch: member.epoch,
            rack: member.rack.clone(),
            topics: member.topics.clone(),
            assigned: Arc::new(self.assignment(id, image)),
            ..DescribedMember::default()
        });
        (self.stored.epoch, ASSIGNOR.into(), members.collect())
    }
}
