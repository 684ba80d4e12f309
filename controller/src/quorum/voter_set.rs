//! Changes to the voter set. A controller with a new log joins as a learner. Once the learner has
//! caught up, the node's previous incarnation is removed and then the learner is promoted. So there
//! is one change at a time, and a node never has two votes.

use std::collections::BTreeSet;

use penstock_core::Millis;
use penstock_core::metadata::{self, Member, RaftId, Record};
use raft::eraftpb::{ConfChange, ConfChangeType};
use tracing::info;

use super::Quorum;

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
        info!("controller {node} has a new metadata log, and joins as learner {id}");
        members.retain(|member| member.votes || member.raft_id.node() != node);
        members.push(Member { votes: false, ..newcomer });
        self.propose_voter_set(members);
        Ok(())
    }

    pub(super) fn promote_learners(&mut self, now: Millis) {
        let raft = &self.raw.raft;
        let is_ready = |member: &&Member| {
            let progress = raft.prs().get(member.raft_id.0);
            !member.votes
                && progress.is_some_and(|it| it.matched >= raft.raft_log.committed)
                && now < self.heard_at(member.raft_id, now) + self.election_ms
        };
        let learner =
            self.image().quorum.iter().find(is_ready).filter(|_| self.may_change_voter_set());
        let Some(id) = learner.map(|member| member.raft_id) else { return };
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
        self.propose_voter_set(members);
    }

    fn may_change_voter_set(&self) -> bool {
        self.leading_term().is_some() && !self.raw.raft.has_pending_conf()
    }

    fn propose_voter_set(&mut self, members: Vec<Member>) {
        let records = metadata::encode(self.image().level, &vec![Record::Quorum(members)]);
        let proposed = self.raw.propose_conf_change(records, ConfChange::default());
        proposed.expect("a leader that is not handing over takes proposals");
    }

    /// Tells Raft how the image's voter set differs from `before`.
    pub(super) fn apply_voter_set(&mut self, before: &[Member]) -> Result<(), String> {
        let after = self.image().quorum.clone();
        let stays = |id: RaftId| after.iter().any(|member| member.raft_id == id);
        if !is_valid(&after) || (self.is_leader() && !stays(self.id)) {
            return Err(format!("the metadata log holds an impossible quorum: {after:?}"));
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
