//! Changes the protocol of a group that has members. Each member keeps every partition that it may
//! own, so none gets a second owner.
//!
//! The log may end after any record, so the group's own record is what makes the change. The members'
//! records are written before it in an upgrade, and are deleted after it in a downgrade.

use std::collections::BTreeMap;
use std::sync::Arc;

use penstock_core::metadata::FeatureLevel;
use penstock_core::{ApiError, ErrorCode};

use super::embedded::{ClassicAssignment, ClassicSubscription, PROTOCOL_TYPE};
use super::{AssignmentEpochs, ClassicMetadata, ConsumerGroup, Member, Subscription};
use crate::classic::{self, ClassicGroup};
use crate::{ConsumerGroupHeartbeat, Context, MAX_STORED_BYTES, Partitions, work};

/// The clients' own assignors. Any user data in their assignments is only an echo of the member's.
const STANDARD_ASSIGNORS: [&str; 4] = ["range", "roundrobin", "sticky", "cooperative-sticky"];

fn refusal(group: &str, cause: &str) -> ApiError {
    ErrorCode::GroupIdNotFound.because(format!(
        "group {group} has members on the classic protocol, and cannot take one on the consumer \
         protocol beside them: {cause}"
    ))
}

impl ConsumerGroup {
    /// Makes the group that takes the place of `old`, for `heartbeat` to join. After an error, `old`
    /// is unchanged.
    pub fn upgraded(
        old: &mut ClassicGroup,
        heartbeat: &ConsumerGroupHeartbeat,
        ctx: &mut Context,
    ) -> Result<Self, ApiError> {
        let instance = &heartbeat.identity.instance;
        let stays = |member: &&classic::Member| instance.is_none() || member.instance != *instance;
        let obstacle = match ctx.image.level {
            FeatureLevel::V1 => Some("the cluster is at feature level 1"),
            _ if !ctx.config.allows_upgrade => Some("group.consumer.migration.policy forbids that"),
            _ if old.protocol_type != PROTOCOL_TYPE => Some("they are not consumers"),
            _ if old.members.values().filter(stays).count() >= ctx.config.max_consumers => {
                Some("they would be more than group.consumer.max.size")
            }
            _ => None,
        };
        if let Some(cause) = obstacle {
            return Err(refusal(ctx.group, cause));
        }
        let mut new = Self::with_members_of(old, ctx)?;
        let growth = (new.bytes() + new.growth(heartbeat)).saturating_sub(old.bytes());
        ctx.group_memory.admit(growth, Some(old.bytes()), ErrorCode::GroupMaxSizeReached)?;
        old.interrupt_waiting(ctx);
        new.members.keys().for_each(|id| new.store_member(id, ctx));
        new.last_rebalance = std::mem::take(&mut old.last_rebalance);
        new.last_rebalance.must_store = true;
        new.waiting_cause = Some("its first member on the consumer protocol joined".into());
        Ok(new)
    }

    fn with_members_of(old: &ClassicGroup, ctx: &mut Context) -> Result<Self, ApiError> {
        let group = ctx.group;
        let malformed = || refusal(group, "a subscription or an assignment of theirs is malformed");
        ctx.effects.work += work::for_bytes(8 * old.bytes());
        let mut decoded = Vec::new();
        for member in old.members.values() {
            let metadata = member.metadata(&old.protocol).unwrap_or(&member.protocols[0].1);
            let subscription =
                ClassicSubscription::decode(metadata, ctx.image).ok_or_else(malformed)?;
            let assignment =
                ClassicAssignment::decode(&member.assignment, ctx.image).ok_or_else(malformed)?;
            if assignment.has_user_data && !STANDARD_ASSIGNORS.contains(&&*old.protocol) {
                let cause = "their assignor gives them data that the broker's assignors cannot";
                return Err(refusal(group, cause));
            }
            // The classic leader's metadata may be newer than this broker's. A partition that cannot
            // be recorded as held now would count as free once it appears. Clients retry this error.
            if subscription.owns_unknown || assignment.has_unknown {
                return Err(ErrorCode::CoordinatorLoadInProgress.because(format!(
                    "a classic member of group {group} holds a partition that this broker does not \
                     know yet, or that has been deleted"
                )));
            }
            decoded.push((subscription, assignment.partitions));
        }
        // A cooperative member owns what it was assigned, and what it has not yet reported revoking.
        // If members contradict each other, the assignment counts.
        let mut taken = Partitions::new();
        decoded.iter_mut().for_each(|(_, assigned)| assigned.retain(|id| taken.insert(*id)));
        let mut new = Self { epoch: old.generation, ..Self::default() };
        for ((id, member), (subscription, mut assigned)) in old.members.iter().zip(decoded) {
            let target = Arc::new(assigned.clone());
            assigned.extend(subscription.owned.into_iter().filter(|id| taken.insert(*id)));
            let classic::Member { session_timeout_ms, rebalance_timeout_ms, .. } = *member;
            let protocols = member.protocols.clone();
            let member = Member {
                instance: member.instance.clone(),
                client: member.client.clone(),
                rack: subscription.rack,
                rebalance_timeout_ms,
                subscription: Subscription { topics: Arc::new(subscription.topics), regex: None },
                epoch: old.generation,
                previous_epoch: old.generation,
                assigned: Arc::new(assigned),
                target,
                assignment_epochs: AssignmentEpochs::all_in(old.generation),
                classic: Some(Arc::new(ClassicMetadata { session_timeout_ms, protocols })),
                expires_ms: ctx.now.steady_ms + session_timeout_ms,
                ..Member::default()
            };
            new.insert_member(id.clone(), member);
        }
        Ok(new)
    }

    /// Makes the classic group that takes this group's place, if only classic members are left. The
    /// change waits until they are in one epoch, since a classic group has one generation.
    pub fn downgraded(&mut self, ctx: &mut Context) -> Option<ClassicGroup> {
        let generation = self.members.values().next()?.epoch;
        let is_possible = self.classic_count == self.size()
            && ctx.config.allows_downgrade
            && self.size() <= ctx.config.max_members
            && self.member_bytes <= MAX_STORED_BYTES;
        if !is_possible {
            return None;
        }
        ctx.effects.work += work::for_scan(self.size());
        if self.members.values().any(|member| member.epoch != generation) {
            return None;
        }
        ctx.effects.work += work::for_bytes(self.bytes());
        let members = self.members.iter().map(|(id, member)| {
            let ClassicMetadata { session_timeout_ms, protocols } =
                member.classic.as_deref()?.clone();
            let held = member.held().copied().collect();
            let mut new = classic::Member::default();
            new.assignment = ClassicAssignment::encode(&held, &protocols[0].1, ctx.image);
            (new.instance, new.client) = (member.instance.clone(), member.client.clone());
            (new.session_timeout_ms, new.protocols) = (session_timeout_ms, protocols);
            new.rebalance_timeout_ms = member.rebalance_timeout_ms;
            Some((id.clone(), new))
        });
        let members = members.collect::<Option<BTreeMap<_, _>>>()?;
        let mut new = ClassicGroup::without_leader(PROTOCOL_TYPE, generation, members, ctx);
        new.last_rebalance.record("its last member on the consumer protocol is gone".into(), ctx);
        new.last_rebalance.must_store = true;
        Some(new)
    }

    /// Takes the members out, of a group that has been replaced.
    pub fn take_members(&mut self) -> BTreeMap<String, Member> {
        std::mem::take(&mut self.members)
    }
}
