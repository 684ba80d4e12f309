//! A partition leader's view of its followers: how far the high watermark may rise, and which ISR
//! to ask the controller for. The leader never changes the ISR itself.

use std::ops::Range;

use penstock_controller::IsrChange;
use penstock_core::metadata::{Image, Nodes, Partition};
use penstock_core::sabotage::{Rule, is_removed};
use penstock_core::{BrokerEpoch, LeaderEpoch, Millis, NodeId, Offset, PartitionId};
use smallvec::SmallVec;

/// Under steady writes a follower is always a little behind, and would never reach the high
/// watermark to join the ISR. So the high watermark waits for a follower for this long after it has
/// caught up.
const JOINING_MS: Millis = 500;

#[derive(Debug)]
pub struct IsrTracker {
    me: NodeId,
    epoch: LeaderEpoch,
    epoch_start: Offset,
    /// The most that an earlier leader can have shown as its high watermark.
    inherited_end: Offset,
    since_ms: Millis,
    partition_epoch: i32,
    isr: Nodes,
    min_isr: usize,
    proposal: Option<Proposal>,
    followers: SmallVec<[FollowerState; 2]>,
}

/// An ISR change that was sent to the controller. Whatever the response, the change may be applied
/// at any time until a later partition epoch is seen.
#[derive(Debug)]
struct Proposal {
    isr: Vec<(NodeId, BrokerEpoch)>,
    resend_at: Option<Millis>,
}

#[derive(Debug)]
struct FollowerState {
    id: NodeId,
    /// The follower's last fetch in this leader epoch.
    fetch: Option<Fetch>,
    /// When the follower last had the leader's whole log. An ISR member starts out as caught up.
    caught_up_ms: Option<Millis>,
}

#[derive(Clone, Copy, Debug)]
struct Fetch {
    broker_epoch: BrokerEpoch,
    log_start: Offset,
    offset: Offset,
    at_ms: Millis,
    leader_end: Offset,
}

/// What a leader's decisions depend on, besides what it has been told.
#[derive(Clone, Copy)]
pub struct LeaderContext<'a> {
    pub image: &'a Image,
    pub log_end: Offset,
    pub now_ms: Millis,
    pub max_lag_ms: Millis,
}

impl IsrTracker {
    pub fn new(me: NodeId, state: &Partition, min_isr: usize, end: Offset, now_ms: Millis) -> Self {
        let mut leader = Self {
            me,
            epoch: state.leader_epoch,
            epoch_start: end,
            inherited_end: end,
            since_ms: now_ms,
            partition_epoch: state.partition_epoch,
            isr: Nodes::new(),
            min_isr,
            proposal: None,
            followers: SmallVec::new(),
        };
        leader.update(state, min_isr, end, now_ms);
        leader
    }

    /// Whether `state` goes on from this leadership with nobody else's in between.
    pub fn continues_in(&self, state: &Partition) -> bool {
        state.leader == Some(self.me) && (0..=1).contains(&(state.leader_epoch.0 - self.epoch.0))
    }

    /// Takes a committed state that this leadership [continues in](Self::continues_in).
    pub fn update(&mut self, state: &Partition, min_isr: usize, end: Offset, now_ms: Millis) {
        if state.leader_epoch != self.epoch {
            (self.epoch, self.epoch_start) = (state.leader_epoch, end);
            self.followers.iter_mut().for_each(|follower| follower.fetch = None);
        }
        if state.partition_epoch != self.partition_epoch {
            self.proposal = None;
        }
        self.followers.retain(|follower| state.replicas.contains(&follower.id));
        for &id in state.replicas.iter().filter(|id| **id != self.me) {
            if !self.has_follower(id) {
                self.followers.push(FollowerState { id, fetch: None, caught_up_ms: None });
            }
        }
        for follower in &mut self.followers {
            match (self.isr.contains(&follower.id), state.isr.contains(&follower.id)) {
                (false, true) => follower.caught_up_ms = Some(now_ms),
                // A replica may have left because its disk hangs, so only a new fetch readmits it.
                (true, false) => (follower.caught_up_ms, follower.fetch) = (None, None),
                _ => {}
            }
        }
        (self.isr, self.min_isr) = (state.isr.clone(), min_isr);
        self.partition_epoch = state.partition_epoch;
    }

    pub fn epoch(&self) -> LeaderEpoch {
        self.epoch
    }

    /// Whether another node may have led within the last `span_ms`.
    pub fn took_over_within(&self, span_ms: Millis, now_ms: Millis) -> bool {
        self.epoch > LeaderEpoch(0)
            && !self.followers.is_empty()
            && now_ms < self.since_ms + span_ms
    }

    pub fn has_follower(&self, id: NodeId) -> bool {
        self.followers.iter().any(|follower| follower.id == id)
    }

    pub fn has_min_isr(&self) -> bool {
        self.isr.len() >= self.min_isr
    }

    /// Whether `high_watermark` has reached the log end that this leader inherited. Showing a lower
    /// one could take a consumer back in time.
    pub fn may_show(&self, high_watermark: Offset) -> bool {
        high_watermark >= self.inherited_end
    }

    /// Notes a fetch from a follower that holds this range, in agreement with the leader.
    pub fn fetched(
        &mut self,
        id: NodeId,
        broker_epoch: BrokerEpoch,
        Range { start: log_start, end: offset }: Range<Offset>,
        ctx: LeaderContext,
    ) {
        let Some(follower) = self.followers.iter_mut().find(|one| one.id == id) else { return };
        if follower.fetch.is_some_and(|last| last.broker_epoch > broker_epoch) {
            return;
        }
        let fetch =
            Fetch { broker_epoch, log_start, offset, at_ms: ctx.now_ms, leader_end: ctx.log_end };
        let last = follower.fetch.replace(fetch).filter(|last| last.broker_epoch == broker_epoch);
        let reached = [Some(fetch), last].into_iter().flatten().find(|f| offset >= f.leader_end);
        follower.caught_up_ms = follower.caught_up_ms.max(reached.map(|fetch| fetch.at_ms));
    }

    /// The lowest log start in the ISR, given the leader's own.
    pub fn lowest_start(&self, own: Offset) -> Offset {
        let members = self.followers.iter().filter(|follower| self.isr.contains(&follower.id));
        members
            .map(|follower| follower.fetch.map_or(Offset(0), |fetch| fetch.log_start))
            .fold(own, Offset::min)
    }

    /// Whether an in-sync follower can serve a consumer from `offset`.
    pub fn can_serve_consumer(&self, id: NodeId, offset: Offset) -> bool {
        let fetch =
            self.followers.iter().find(|one| one.id == id).and_then(|follower| follower.fetch);
        self.isr.contains(&id)
            && fetch.is_some_and(|fetch| (fetch.log_start..=fetch.offset).contains(&offset))
    }

    /// Call this as the log grows past `old_end`. An idle follower does not fetch again until there
    /// are new records, so its lag starts now.
    pub fn appended(&mut self, old_end: Offset, now_ms: Millis) {
        for follower in self.followers.iter_mut().filter(|follower| follower.holds(old_end)) {
            follower.caught_up_ms = Some(now_ms);
        }
    }

    /// How far the high watermark may rise. `None` holds it where it is.
    pub fn replicated_end(&self, ctx: LeaderContext) -> Option<Offset> {
        if !self.has_min_isr() {
            return None;
        }
        let proposed = |id| {
            self.proposal.as_ref().map(|proposal| proposal.isr.iter().any(|member| member.0 == id))
        };
        let counts = |follower: &&FollowerState| {
            let committed = self.isr.contains(&follower.id);
            if is_removed(Rule::IsrUnion) {
                return proposed(follower.id).unwrap_or(committed) && committed;
            }
            committed
                || proposed(follower.id) == Some(true)
                || (follower.caught_up_within(JOINING_MS, ctx) && follower.is_electable(ctx))
        };
        let mut followers = self.followers.iter().filter(counts);
        followers.try_fold(ctx.log_end, |end, follower| Some(end.min(follower.fetch?.offset)))
    }

    /// A change to send to the controller, if one is due.
    pub fn propose(
        &mut self,
        partition: PartitionId,
        own_epoch: BrokerEpoch,
        high_watermark: Offset,
        ctx: LeaderContext,
    ) -> Option<IsrChange> {
        if let Some(proposal) = &mut self.proposal {
            proposal.resend_at.take_if(|due| *due <= ctx.now_ms)?;
        } else {
            let belongs = |follower: &&FollowerState| {
                let keeps_up =
                    follower.holds(ctx.log_end) || follower.caught_up_within(ctx.max_lag_ms, ctx);
                let may_join = || {
                    follower.holds(high_watermark.max(self.epoch_start))
                        && follower.is_electable(ctx)
                };
                keeps_up && (self.isr.contains(&follower.id) || may_join())
            };
            if self.followers.iter().all(|one| belongs(&one) == self.isr.contains(&one.id)) {
                return None;
            }
            let members = self.followers.iter().filter(belongs).map(|follower| {
                (follower.id, follower.fetch.map_or(BrokerEpoch(-1), |fetch| fetch.broker_epoch))
            });
            let isr = [(self.me, own_epoch)].into_iter().chain(members).collect();
            self.proposal = Some(Proposal { isr, resend_at: None });
        }
        let isr = self.proposal.as_ref()?.isr.clone();
        let (leader_epoch, partition_epoch) = (self.epoch, self.partition_epoch);
        Some(IsrChange { partition, leader_epoch, partition_epoch, isr })
    }

    /// The controller has responded. If that brought no new partition epoch, the change is proposed
    /// again at `due_ms`.
    pub fn answered(&mut self, partition_epoch: i32, due_ms: Millis) {
        let proposal = self.proposal.as_mut().filter(|_| partition_epoch == self.partition_epoch);
        if let Some(proposal) = proposal {
            proposal.resend_at = Some(due_ms);
        }
    }

    /// True if no ISR change can become due by the passing of time alone.
    pub fn is_idle(&self, ctx: LeaderContext) -> bool {
        let is_idle = |follower: &FollowerState| match self.isr.contains(&follower.id) {
            true => follower.holds(ctx.log_end),
            false => {
                !follower.holds(ctx.log_end) && !follower.caught_up_within(ctx.max_lag_ms, ctx)
            }
        };
        self.proposal.is_none() && self.followers.iter().all(is_idle)
    }
}

impl FollowerState {
    fn holds(&self, end: Offset) -> bool {
        self.fetch.is_some_and(|fetch| fetch.offset >= end)
    }

    fn caught_up_within(&self, span_ms: Millis, ctx: LeaderContext) -> bool {
        self.caught_up_ms.is_some_and(|then| ctx.now_ms <= then + span_ms)
    }

    /// Whether the broker is unfenced, and is still the incarnation that made the last fetch.
    fn is_electable(&self, ctx: LeaderContext) -> bool {
        let (Some(fetch), Some(broker)) = (self.fetch, ctx.image.brokers.get(&self.id)) else {
            return false;
        };
        !broker.fenced && !broker.shutting_down && broker.epoch == fetch.broker_epoch
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use penstock_core::metadata::Broker;
    use penstock_core::{TopicId, Uuid};

    use super::*;

    const EPOCH: BrokerEpoch = BrokerEpoch(7);

    struct Rig {
        leader: IsrTracker,
        image: Image,
        log_end: i64,
        now_ms: Millis,
    }

    fn state(isr: &[i32], partition_epoch: i32) -> Partition {
        Partition {
            replicas: [1, 2, 3].map(NodeId).into_iter().collect(),
            isr: isr.iter().copied().map(NodeId).collect(),
            leader: Some(NodeId(1)),
            partition_epoch,
            ..Partition::default()
        }
    }

    fn context(image: &Image, log_end: i64, now_ms: Millis) -> LeaderContext<'_> {
        LeaderContext { image, log_end: Offset(log_end), now_ms, max_lag_ms: 10_000 }
    }

    impl Rig {
        /// Node 1 takes over a log that ends at offset 10, with a minimum ISR of two.
        fn new(isr: &[i32]) -> Self {
            let leader = IsrTracker::new(NodeId(1), &state(isr, 0), 2, Offset(10), 0);
            let mut rig = Self { leader, image: Image::default(), log_end: 10, now_ms: 0 };
            (2..=3).for_each(|id| rig.register(id, EPOCH, false));
            rig
        }

        fn register(&mut self, id: i32, epoch: BrokerEpoch, fenced: bool) {
            let broker = Broker { id: NodeId(id), epoch, fenced, ..Broker::default() };
            self.image.brokers.insert(NodeId(id), Arc::new(broker));
        }

        fn append(&mut self, now_ms: Millis, log_end: i64) {
            self.leader.appended(Offset(self.log_end), now_ms);
            (self.now_ms, self.log_end) = (now_ms, log_end);
        }

        fn fetch(&mut self, id: i32, offset: i64) {
            let ctx = context(&self.image, self.log_end, self.now_ms);
            self.leader.fetched(NodeId(id), EPOCH, Offset(0)..Offset(offset), ctx);
        }

        fn replicated(&self) -> Option<i64> {
            let ctx = context(&self.image, self.log_end, self.now_ms);
            self.leader.replicated_end(ctx).map(|end| end.0)
        }

        fn propose(&mut self, high_watermark: i64) -> Option<Vec<i32>> {
            let ctx = context(&self.image, self.log_end, self.now_ms);
            let partition = PartitionId { topic: TopicId(Uuid::ZERO), index: 0 };
            let change = self.leader.propose(partition, EPOCH, Offset(high_watermark), ctx)?;
            Some(change.isr.iter().map(|member| member.0.0).collect())
        }

        fn commit(&mut self, isr: &[i32]) {
            let state = state(isr, self.leader.partition_epoch + 1);
            self.leader.update(&state, 2, Offset(self.log_end), self.now_ms);
        }
    }

    #[test]
    fn the_high_watermark_waits_for_every_member_and_stands_still_below_the_minimum() {
        let mut rig = Rig::new(&[1, 2, 3]);
        rig.fetch(2, 10);
        assert_eq!(rig.replicated(), None);
        rig.fetch(3, 4);
        assert_eq!(rig.replicated(), Some(4));
        assert!(!rig.leader.may_show(Offset(4)));
        rig.commit(&[1]);
        assert_eq!(rig.replicated(), None);
    }

    #[test]
    fn a_change_in_flight_counts_both_the_old_members_and_the_new() {
        let mut rig = Rig::new(&[1, 2]);
        (2..=3).for_each(|id| rig.fetch(id, 10));
        assert_eq!(rig.propose(10), Some(vec![1, 2, 3]));
        rig.append(1, 20);
        rig.now_ms = 20_000;
        rig.fetch(2, 20);
        assert_eq!(rig.replicated(), Some(10));
        rig.commit(&[1, 2, 3]);
        rig.now_ms = 40_000;
        assert_eq!(rig.propose(10), Some(vec![1, 2]));
        assert_eq!((rig.replicated(), rig.propose(10)), (Some(10), None));
        rig.commit(&[1, 2]);
        assert_eq!((rig.replicated(), rig.propose(10)), (Some(20), None));
    }

    #[test]
    fn an_idle_followers_lag_starts_with_the_next_append() {
        let mut rig = Rig::new(&[1, 2]);
        rig.fetch(2, 10);
        rig.append(60_000, 11);
        assert_eq!(rig.propose(10), None);
        rig.now_ms = 70_001;
        assert_eq!(rig.propose(10), Some(vec![1]));
    }

    #[test]
    fn only_an_unfenced_incarnation_caught_up_in_this_epoch_joins() {
        let mut rig = Rig::new(&[1]);
        rig.fetch(2, 9);
        assert_eq!(rig.propose(5), None);
        rig.fetch(2, 10);
        rig.register(2, EPOCH, true);
        assert_eq!(rig.propose(5), None);
        rig.register(2, BrokerEpoch(8), false);
        assert_eq!(rig.propose(5), None);
        rig.register(2, EPOCH, false);
        assert_eq!(rig.propose(5), Some(vec![1, 2]));
    }

    #[test]
    fn a_follower_that_keeps_pace_with_steady_writes_gets_to_join() {
        let mut rig = Rig::new(&[1, 2]);
        for end in [20, 30] {
            rig.append(rig.now_ms + 1, end);
            rig.fetch(2, end);
            rig.fetch(3, end - 10);
        }
        assert_eq!(rig.replicated(), Some(20));
        assert_eq!(rig.propose(20), Some(vec![1, 2, 3]));
    }
}
