//! Changes to the quorum's members. Every controller joins as a learner, and is promoted once it has
//! caught up, if it should vote. A node's previous incarnation is removed first. So there is one
//! change at a time, and a node never has two votes.

use std::collections::BTreeSet;

use penstock_config::MAX_CONTROLLERS;
use penstock_core::metadata::{self, FeatureLevel, Member, RaftId, Record};
use penstock_core::{Millis, NodeId};
use raft::eraftpb::{ConfChange, ConfChangeType};
use tracing::info;

use super::Quorum;

/// A learner that is silent for this many election timeouts is dropped. It joins again if it returns.
const LEARNER_TIMEOUTS: Millis = 10;

pub(super) fn is_valid(members: &[Member]) -> bool {
    let ids: BTreeSet<_> = members.iter().map(|member| member.raft_id.0).collect();
    ids.len() == members.len()
        && !ids.contains(&raft::INVALID_ID)
        && members.iter().any(|member| member.votes)
}

impl Quorum {
    /// Handles a join request from a controller without a vote or a leader. An error is the reason
    /// to reject that controller.
    pub fn admit(&mut self, newcomer: Member, now: Millis) -> Result<(), String> {
        let (id, node) = (newcomer.raft_id, newcomer.raft_id.node());
        let mut members = self.image().quorum.clone();
        if !self.may_change_voter_set() || members.iter().any(|member| member.raft_id == id) {
            return Ok(());
        }
        let incarnations = members.iter().map(|it| it.raft_id).filter(|it| it.node() == node);
        if let Some(heard_at) = incarnations.map(|it| self.heard_at(it, now)).max() {
            if self.duplicate_ids.is_duplicate(id, heard_at, now) {
                return Err(format!(
                    "another controller with node.id {node} is running; give each node its own id"
                ));
            }
            if now < heard_at + self.election_ms {
                return Ok(());
            }
        }
        members.retain(|member| member.votes || member.raft_id.node() != node);
        if members.len() >= MAX_CONTROLLERS {
            return Err(format!("the cluster has its limit of {MAX_CONTROLLERS} controllers"));
        }
        info!("controller {node} joins as learner {id}");
        members.push(Member { votes: false, ..newcomer });
        self.heard.insert(id, now);
        self.propose_voter_set(members, None);
        Ok(())
    }

    /// Whether this node's settings name `node` as a voter.
    pub fn lists(&self, node: NodeId) -> bool {
        self.listed.contains(&node)
    }

    /// Whether `node` is a voter under some Raft id, or is to become one without being asked.
    pub fn should_vote(&self, node: NodeId) -> bool {
        let image = self.image();
        let by_default = || image.level == FeatureLevel::V1 || self.lists(node);
        image.quorum.iter().any(|member| member.votes && member.raft_id.node() == node)
            || image.should_vote.get(&node).copied().unwrap_or_else(by_default)
    }

    /// Takes one step toward promoting a learner that should vote, or drops a silent learner.
    pub(super) fn review_learners(&mut self, now: Millis) {
        if !self.may_change_voter_set() || self.image().quorum.iter().all(|member| member.votes) {
            return;
        }
        let mut members = self.image().quorum.clone();
        let mut learners = members.iter().filter(|it| !it.votes).map(|member| member.raft_id);
        let is_ready = |id: &RaftId| {
            self.should_vote(id.node())
                && self.matched(*id) >= self.raw.raft.raft_log.committed
                && self.is_present(*id, now)
        };
        let is_gone =
            |id: &RaftId| now >= self.heard_at(*id, now) + LEARNER_TIMEOUTS * self.election_ms;
        if let Some(id) = learners.clone().find(is_ready) {
            self.promote(id);
        } else if let Some(id) = learners.find(is_gone) {
            info!("learner {id} is silent, and leaves the quorum");
            members.retain(|member| member.raft_id != id);
            self.propose_voter_set(members, None);
        }
    }

    fn promote(&mut self, id: RaftId) {
        let mut members = self.image().quorum.clone();
        match members.iter().position(|it| it.votes && it.raft_id.node() == id.node()) {
            Some(former) if members[former].raft_id == self.id => return,
            Some(former) => {
                let former = members.remove(former).raft_id;
                info!("voter {former} leaves the quorum: its successor {id} has caught up");
            }
            None => {
                info!("learner {id} has caught up, and becomes a voter");
                members.iter_mut().for_each(|member| member.votes |= member.raft_id == id);
            }
        }
        self.propose_voter_set(members, Some((id.node(), true)));
    }

    pub fn may_change_voter_set(&self) -> bool {
        self.leading_term().is_some() && !self.raw.raft.has_pending_conf()
    }

    /// Whether a member has answered at or after `since`, and has every entry up to `index`.
    pub fn has_confirmed(&self, id: RaftId, index: u64, since: Millis) -> bool {
        let has_answered = id == self.id || self.heard.get(&id).is_some_and(|at| *at >= since);
        has_answered && self.matched(id) >= index
    }

    /// Proposes the members, which may differ from the present ones by one vote, and with them
    /// whether a node should vote from now on.
    pub fn propose_voter_set(&mut self, members: Vec<Member>, should_vote: Option<(NodeId, bool)>) {
        let (level, mut records) = (self.image().level, vec![Record::Quorum(members)]);
        let should_vote = should_vote.filter(|_| level >= FeatureLevel::V2);
        records.extend(should_vote.map(|(node, votes)| Record::ShouldVote(node, votes)));
        let records = metadata::encode(level, &records);
        let proposed = self.raw.propose_conf_change(records, ConfChange::default());
        proposed.expect("a leader that is not handing over takes proposals");
    }

    /// Tells Raft how the image's voter set differs from `before`.
    pub(super) fn apply_voter_set(&mut self, before: &[Member], now: Millis) -> Result<(), String> {
        let after = self.image().quorum.clone();
        let stays = |id: RaftId| after.iter().any(|member| member.raft_id == id);
        if !is_valid(&after) {
            return Err(format!("the metadata log holds an impossible quorum: {after:?}"));
        }
        // A voter that holds its own removal can be elected before that entry commits.
        if self.is_leader() && !after.iter().any(|it| it.votes && it.raft_id == self.id) {
            self.step_down("it is no longer a voter", now);
        }
        let gone = before.iter().filter(|member| !stays(member.raft_id));
        let gone = gone.map(|member| (member.raft_id, ConfChangeType::RemoveNode));
        let new = after.iter().filter(|member| !before.contains(member)).map(|it| match it.votes {
            true => (it.raft_id, ConfChangeType::AddNode),
            false => (it.raft_id, ConfChangeType::AddLearnerNode),
        });
        for (id, change_type) in new.chain(gone) {
            let change = ConfChange { change_type, node_id: id.0, ..Default::default() };
            let applied = self.raw.apply_conf_change(&change);
            applied.map_err(|why| format!("cannot change the quorum: {why}"))?;
        }
        // Unless the commit index is saved, a restart goes back to a quorum that may be gone.
        self.queue(None, Vec::new()).has_voter_set = true;
        self.heard.retain(|id, _| stays(*id));
        Ok(())
    }
}
