//! The consumer protocol (KIP-848). The coordinator sets each member a target, and moves it there
//! through heartbeats. A partition is given to a member only once its last owner has let it go.

pub(crate) mod assign;
mod subscription;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use penstock_core::metadata::Image;
use penstock_core::{ApiError, ErrorCode, Millis, TopicId};
use serde::{Deserialize, Serialize};

use crate::group::History;
use crate::pattern::compile;
use crate::{
    Client, ConsumerGroupHeartbeat, DescribedMember, Identity, Partitions, Record, Response, Turn,
    User, refusal,
};
use assign::{ASSIGNORS, Claim};
use subscription::Subscription;

const LEAVING: i32 = -1;
/// A static member that means to come back, and keeps its partitions for a session.
const AWAY: i32 = -2;
/// A member that waits for others to let go of its partitions is told to ask this often.
const EAGER_INTERVAL_MS: Millis = 250;
const MAX_SUBSCRIPTION_BYTES: usize = 1 << 20;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Consumers {
    pub history: History,
    epoch: i32,
    assignor: String,
    /// The partition counts that the targets were worked out for.
    topics: BTreeMap<TopicId, i32>,
    /// Each has a record of its own.
    #[serde(skip)]
    members: BTreeMap<String, Member>,
    /// The [`Catalogue`](crate::catalogue::Catalogue)'s edition that `topics` was last held against.
    #[serde(skip)]
    edition: Option<u64>,
    /// Each member's topics when they were last matched, in the members' order.
    #[serde(skip)]
    resolved: Vec<Arc<BTreeSet<TopicId>>>,
    /// The user of a member with a pattern has changed since they were last matched.
    #[serde(skip)]
    has_new_user: bool,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    instance: Option<String>,
    client: Client,
    rack: Option<String>,
    rebalance_timeout_ms: Millis,
    subscription: Subscription,
    assignor: Option<String>,
    epoch: i32,
    previous_epoch: i32,
    assigned: Partitions,
    /// Taken from it, and not yet known to be given up.
    revoking: Partitions,
    target: Partitions,
    #[serde(skip)]
    user: Option<User>,
    #[serde(skip)]
    expires_ms: Millis,
    #[serde(skip)]
    revoke_by: Option<Millis>,
}

impl Consumers {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn replay(&mut self, new: Self) {
        *self = Self { members: std::mem::take(&mut self.members), ..new };
    }

    pub fn replay_member(&mut self, id: String, member: Option<Member>) {
        match member {
            Some(member) => self.members.insert(id, member),
            None => self.members.remove(&id),
        };
    }

    pub fn resume(&mut self, turn: &Turn) {
        for member in self.members.values_mut() {
            member.expires_ms = turn.now.steady_ms + turn.config.consumer_session_timeout_ms;
            member.revoke_by = (!member.revoking.is_empty())
                .then_some(turn.now.steady_ms + member.rebalance_timeout_ms);
        }
    }

    /// What can be told of a heartbeat without knowing the group.
    pub fn check(beat: &ConsumerGroupHeartbeat, turn: &Turn) -> Result<(), ApiError> {
        let invalid = |cause: &str| Err(ErrorCode::InvalidRequest.because(cause));
        let subscribes = beat.topics.is_some() || beat.regex.is_some();
        match beat.who.generation {
            _ if !turn.config.offers_consumer_protocol => {
                let cause = "group.coordinator.rebalance.protocols does not list consumer";
                return Err(ErrorCode::UnsupportedVersion.because(cause));
            }
            ..AWAY => return invalid("there is no such member epoch"),
            AWAY if beat.who.instance.is_none() => {
                return invalid("only a static member can be away");
            }
            0 if !subscribes || beat.rebalance_timeout_ms.is_none() => {
                return invalid("a member joins with a subscription and a rebalance timeout");
            }
            _ if beat.topics.iter().flatten().map(String::len).sum::<usize>()
                > MAX_SUBSCRIPTION_BYTES =>
            {
                return invalid("the subscription's names take more than 1 MiB");
            }
            _ => {}
        }
        if let Some(name) =
            beat.assignor.as_ref().filter(|name| !ASSIGNORS.contains(&name.as_str()))
        {
            let cause = format!("there is no assignor {name}, only {}", ASSIGNORS.join(" and "));
            return Err(ErrorCode::UnsupportedAssignor.because(cause));
        }
        beat.regex.as_deref().map_or(Ok(()), |regex| compile(regex).map(drop))
    }

    pub fn check_epoch(&self, who: &Identity) -> Result<(), ApiError> {
        match self.members.get(&who.member) {
            Some(member) if member.epoch == who.generation => Ok(()),
            Some(_) => Err(refusal(ErrorCode::StaleMemberEpoch)),
            None => Err(refusal(ErrorCode::UnknownMemberId)),
        }
    }

    pub fn heartbeat(
        &mut self,
        beat: ConsumerGroupHeartbeat,
        turn: &mut Turn,
    ) -> Result<Response, ApiError> {
        Self::check(&beat, turn)?;
        let (epoch, interval_ms) =
            (beat.who.generation, turn.config.consumer_heartbeat_interval_ms);
        let (id, is_new) =
            if epoch == 0 { self.admit(&beat, turn)? } else { (self.recognize(&beat)?, false) };
        let member = self.members.get_mut(&id).expect("it has been admitted or recognized");
        member.expires_ms = turn.now.steady_ms + turn.config.consumer_session_timeout_ms;
        if epoch < 0 {
            if epoch == AWAY {
                (member.epoch, member.revoking, member.revoke_by) = (AWAY, Partitions::new(), None);
                self.store_member(&id, turn);
            } else {
                self.remove([(id.clone(), "left")], turn);
            }
            return Ok(Response::ConsumerGroupHeartbeat {
                member: id,
                epoch,
                interval_ms,
                assignment: None,
            });
        }
        self.has_new_user |= member.subscription.regex.is_some() && member.user != beat.user;
        member.user = beat.user;
        let before = member.clone();
        if epoch == 0 {
            // It inherits partitions from its predecessor, but no wishes.
            (member.subscription, member.assignor, member.rack) = Default::default();
        }
        member.subscription.update(beat.topics, beat.regex);
        member.assignor = beat.assignor.or(member.assignor.take());
        member.rack = beat.rack.or(member.rack.take());
        member.rebalance_timeout_ms =
            beat.rebalance_timeout_ms.unwrap_or(member.rebalance_timeout_ms);
        member.client = beat.client;
        let has_changed =
            (&member.subscription, &member.assignor) != (&before.subscription, &before.assignor);
        let why =
            if is_new { Some("joined") } else { has_changed.then_some("changed its subscription") };
        self.retarget(why.map(|why| format!("member {id} {why}")), turn);
        // One that joins holds nothing, whatever it held before.
        let owned = if epoch == 0 { Some(Partitions::new()) } else { beat.owned };
        self.reconcile(&id, owned.as_ref(), turn);

        let member = &self.members[&id];
        if *member != before || epoch == 0 {
            self.store_member(&id, turn);
        }
        let is_news =
            epoch != member.epoch || member.assigned != *owned.as_ref().unwrap_or(&before.assigned);
        let assignment =
            (is_news || !member.revoking.is_empty() || beat.rebalance_timeout_ms.is_some())
                .then(|| member.assigned.clone());
        let is_waiting = member.assigned != member.target;
        let interval_ms = if is_waiting { interval_ms.min(EAGER_INTERVAL_MS) } else { interval_ms };
        Ok(Response::ConsumerGroupHeartbeat {
            epoch: member.epoch,
            member: id,
            interval_ms,
            assignment,
        })
    }

    /// The id of a member that joins, and whether it is new to the group.
    fn admit(
        &mut self,
        beat: &ConsumerGroupHeartbeat,
        turn: &mut Turn,
    ) -> Result<(String, bool), ApiError> {
        let who = &beat.who;
        let id = if who.member.is_empty() {
            turn.new_member_id(&beat.client.id)
        } else {
            who.member.clone()
        };
        let holder = self
            .members
            .iter()
            .find(|(_, member)| who.instance.is_some() && member.instance == who.instance);
        let mut member = match holder.map(|(id, member)| (id.clone(), member.epoch)) {
            Some((other, epoch))
                if other != id && (epoch != AWAY || self.members.contains_key(&id)) =>
            {
                return Err(ErrorCode::UnreleasedInstanceId
                    .because(format!("member {other} has that instance id")));
            }
            Some((other, _)) if other != id => {
                turn.effects.records.push(Record::member(turn.group, &other, None));
                self.members.remove(&other)
            }
            _ => self.members.remove(&id),
        };
        let is_new = member.is_none();
        if is_new && self.members.len() >= turn.config.max_consumers {
            return Err(ErrorCode::GroupMaxSizeReached
                .because(format!("the group has its {} members", self.members.len())));
        }
        let member = Member {
            instance: who.instance.clone(),
            epoch: 0,
            ..member.take().unwrap_or_default()
        };
        self.members.insert(id.clone(), member);
        Ok((id, is_new))
    }

    fn recognize(&self, beat: &ConsumerGroupHeartbeat) -> Result<String, ApiError> {
        let who = &beat.who;
        let Some(member) = self.members.get(&who.member) else {
            let is_replaced = who.instance.is_some()
                && self.members.values().any(|member| member.instance == who.instance);
            return Err(refusal(if is_replaced {
                ErrorCode::FencedInstanceId
            } else {
                ErrorCode::UnknownMemberId
            }));
        };
        // The answer that moved it on may have been lost.
        let missed_one = who.generation == member.previous_epoch
            && member.epoch != AWAY
            && beat.owned.as_ref().is_some_and(|owned| owned.is_subset(&member.assigned));
        if who.generation <= LEAVING || who.generation == member.epoch || missed_one {
            return Ok(who.member.clone());
        }
        Err(ErrorCode::FencedMemberEpoch
            .because(format!("the member's epoch is {}, not {}", member.epoch, who.generation)))
    }

    /// An operator names each member by its id, or by its instance id alone.
    pub fn expel<'a>(
        &mut self,
        all: impl Iterator<Item = &'a Identity>,
        turn: &mut Turn,
    ) -> Vec<Option<ErrorCode>> {
        let statics =
            self.members.iter().filter_map(|(id, one)| Some((one.instance.as_ref()?, id)));
        let (statics, mut gone) = (statics.collect::<BTreeMap<_, _>>(), BTreeMap::new());
        let judge = |who: &Identity| {
            let id = match &who.instance {
                Some(instance) => statics.get(instance).copied(),
                None => self.members.get_key_value(&who.member).map(|found| found.0),
            };
            match id.filter(|id| !gone.contains_key(*id)) {
                None => Some(ErrorCode::UnknownMemberId),
                Some(id) if !who.member.is_empty() && who.member != *id => {
                    Some(ErrorCode::FencedInstanceId)
                }
                Some(id) => {
                    gone.insert(id.clone(), "was removed by an operator");
                    None
                }
            }
        };
        let codes = all.map(judge).collect();
        self.remove(gone, turn);
        codes
    }

    fn store_member(&self, id: &str, turn: &mut Turn) {
        turn.effects.records.push(Record::member(turn.group, id, self.members.get(id)));
    }

    /// However many go, the rest get new targets once. The first is named as the cause.
    fn remove(&mut self, gone: impl IntoIterator<Item = (String, &'static str)>, turn: &mut Turn) {
        let mut cause = None;
        for (id, why) in gone {
            self.members.remove(&id);
            self.store_member(&id, turn);
            cause.get_or_insert_with(|| format!("member {id} {why}"));
        }
        if cause.is_some() {
            self.retarget(cause, turn);
        }
    }

    /// Works out new targets, if there is a cause or the subscribed topics have changed.
    fn retarget(&mut self, cause: Option<String>, turn: &mut Turn) {
        if cause.is_none() && self.edition == Some(turn.edition) && !self.has_new_user {
            return;
        }
        // After a load, waiting for every user spares a sound group a rebalance.
        let is_sound = self.epoch > 0 && self.members.values().all(|it| it.epoch <= self.epoch);
        let is_loaded = cause.is_none() && self.edition.is_none();
        if is_loaded && is_sound && self.members.values().any(|member| member.lacks_user(turn)) {
            return;
        }
        let last_edition = self.edition.replace(turn.edition);
        let resolved = subscription::resolve(self.members.values(), turn);
        let has_same_topics = resolved == self.resolved;
        (self.resolved, self.has_new_user) = (resolved.clone(), false);
        let count = |id: &TopicId| (*id, turn.image.topics[id].partitions.len() as i32);
        let topics: BTreeMap<_, _> =
            resolved.iter().flat_map(|topics| topics.iter().map(count)).collect();
        let cause = cause.or_else(|| {
            (topics != self.topics).then(|| "its topics or their partitions changed".into())
        });
        // After a load the targets are checked, since the log may hold only part of a rebalance.
        if cause.is_none() && last_edition.is_some() && has_same_topics {
            return;
        }
        let votes = |name: &&str| {
            self.members.values().filter(|member| member.assignor.as_deref() == Some(name)).count()
        };
        let assignor = ASSIGNORS.into_iter().rev().max_by_key(votes).expect("there is an assignor");
        let claims = self
            .members
            .values()
            .zip(&resolved)
            .map(|(member, topics)| Claim { topics, held: &member.target });
        let targets = assign::assign(assignor, &claims.collect::<Vec<_>>(), &topics);
        let is_torn = || {
            let mut members = self.members.values().zip(&targets);
            self.epoch == 0
                || members
                    .any(|(member, target)| member.target != *target || member.epoch > self.epoch)
        };
        let why = match last_edition {
            Some(_) => "the topics that its members may describe changed",
            None => "its coordinator changed during a rebalance",
        };
        let cause = cause.or_else(|| is_torn().then(|| why.into()));
        let Some(cause) = cause else { return };
        self.history.rebalance(cause, turn);
        (self.assignor, self.topics) = (assignor.into(), topics);
        (self.epoch, self.history.must_store) = (self.epoch % i32::MAX + 1, true);
        for ((id, member), target) in self.members.iter_mut().zip(targets) {
            if member.target != target {
                member.target = target;
                turn.effects.records.push(Record::member(turn.group, id, Some(member)));
            }
        }
    }

    /// Takes a member one step towards its target.
    fn reconcile(&mut self, id: &str, owned: Option<&Partitions>, turn: &Turn) {
        let (id, mut member) = self.members.remove_entry(id).expect("it is a member");
        if owned.is_some_and(|owned| owned.is_disjoint(&member.revoking)) {
            (member.revoking, member.revoke_by) = (Partitions::new(), None);
        }
        let surplus = &member.assigned - &member.target;
        if member.revoking.is_empty() && !surplus.is_empty() {
            member.assigned = &member.assigned - &surplus;
            // If it says that it never took them, it will see no change to acknowledge.
            if owned.is_none_or(|owned| !owned.is_disjoint(&surplus)) {
                (member.revoking, member.revoke_by) =
                    (surplus, Some(turn.now.steady_ms + member.rebalance_timeout_ms));
            }
        }
        if member.revoking.is_empty() {
            let mut free = &member.target - &member.assigned;
            for other in self.members.values() {
                free.retain(|partition| {
                    !other.assigned.contains(partition) && !other.revoking.contains(partition)
                });
            }
            member.assigned.extend(free);
            if member.epoch != self.epoch {
                member.previous_epoch = std::mem::replace(&mut member.epoch, self.epoch);
            }
        }
        self.members.insert(id, member);
    }

    pub fn deadline(&self) -> Option<Millis> {
        self.members
            .values()
            .flat_map(|member| [Some(member.expires_ms), member.revoke_by])
            .flatten()
            .min()
    }

    pub fn tick(&mut self, turn: &mut Turn) {
        let now_ms = turn.now.steady_ms;
        let gone = self.members.iter().filter_map(|(id, member)| match member.revoke_by {
            _ if member.expires_ms <= now_ms => {
                Some((id.clone(), "sent no heartbeat within the session timeout"))
            }
            Some(due) if due <= now_ms => {
                Some((id.clone(), "did not give up its partitions in time"))
            }
            _ => None,
        });
        self.remove(gone.collect::<Vec<_>>(), turn);
    }

    pub fn subscribed(&self, image: &Image) -> BTreeSet<String> {
        let matched =
            self.topics.keys().filter_map(|id| Some(image.topics.get(id)?.name.to_string()));
        matched
            .chain(
                self.members.values().flat_map(|member| member.subscription.topics.iter().cloned()),
            )
            .collect()
    }

    pub fn state_name(&self) -> &'static str {
        let has_arrived =
            |member: &Member| member.epoch == self.epoch && member.assigned == member.target;
        match self.members.values().all(has_arrived) {
            _ if self.is_empty() => "Empty",
            true => "Stable",
            false => "Reconciling",
        }
    }

    pub fn describe(&self) -> (i32, String, Vec<DescribedMember>) {
        let members = self.members.iter().map(|(id, member)| DescribedMember {
            id: id.clone(),
            instance: member.instance.clone(),
            client: member.client.clone(),
            epoch: member.epoch,
            rack: member.rack.clone(),
            topics: member.subscription.topics.clone(),
            regex: member.subscription.regex.clone(),
            assigned: member.assigned.clone(),
            target: member.target.clone(),
            ..DescribedMember::default()
        });
        (self.epoch, self.assignor.clone(), members.collect())
    }
}
