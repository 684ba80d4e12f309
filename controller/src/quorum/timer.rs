//! Raft's timing. The library's tick is never called: its timeouts come from an unseeded generator
//! and would need steady wake-ups. One deadline, drawn from the seed, stands in for it.

use penstock_core::metadata::RaftId;
use penstock_core::{Millis, NodeId};
use raft::StateRole;
use tracing::{info, warn};

use super::Quorum;

/// The first wait before asking again for pre-votes, and for votes. Each doubles with failure.
const CANVASS_RETRY_MS: Millis = 80;
const BALLOT_RETRY_MS: Millis = 250;
/// Voters that find the leader dead at one instant stand this far apart, so as not to split.
const STAGGER_MS: Millis = 50;

impl Quorum {
    /// `None` for a leader with no one to lead.
    pub fn deadline(&self) -> Option<Millis> {
        (!self.is_leader() || self.image().quorum.len() > 1).then_some(self.timer_at)
    }

    /// `may_stand` is false while the cluster is being founded.
    pub fn tick(&mut self, may_stand: bool, now: Millis) {
        if self.deadline().is_none_or(|at| now < at) {
            return;
        }
        if self.is_leader() {
            self.timer_at = now + (self.election_ms / 5).max(1);
            return self.keep_leading(now);
        }
        let wait_ms = (CANVASS_RETRY_MS << self.canvasses.min(8)).min(self.election_ms / 2 + 1);
        self.timer_at = now + self.rng.u64(wait_ms..2 * wait_ms);
        if may_stand && self.raw.raft.promotable() && self.is_settled() {
            if let Some(leader) = self.leader() {
                info!("calling an election: active controller {leader} is not answering");
            }
            self.canvasses += 1;
            self.raw.campaign().expect("any node may campaign");
            self.note_role(now);
        }
    }

    fn keep_leading(&mut self, now: Millis) {
        let voters = self.image().quorum.iter().filter(|member| member.votes);
        let present = |id: RaftId| now < self.heard_at(id, now) + 2 * self.election_ms;
        if 2 * voters.clone().filter(|member| present(member.raft_id)).count() > voters.count() {
            return self.raw.ping();
        }
        warn!("stepping down as active controller: a majority of the voters is silent");
        let term = self.raw.raft.term;
        self.raw.raft.become_follower(term, raft::INVALID_ID);
        self.note_role(now);
    }

    pub(super) fn wait_for_leader(&mut self, now: Millis) {
        self.timer_at = now + self.election_ms + self.rng.u64(..=self.election_ms / 2);
    }

    pub(super) fn note_leader_contact(&mut self, leader: RaftId, now: Millis) {
        self.wait_for_leader(now);
        self.loyal_until = now + self.election_ms * 9 / 10;
        (self.canvasses, self.ballots, self.predecessor) = (0, 0, Some(leader));
    }

    /// Sets the timer anew if the role or the vote has changed.
    pub(super) fn note_role(&mut self, now: Millis) {
        let raft = &self.raw.raft;
        let role = (raft.state, raft.term, raft.vote);
        let before = std::mem::replace(&mut self.role, role);
        match role.0 {
            _ if role == before => {}
            StateRole::Leader => {
                (self.timer_at, self.leader_since) = (now, now);
                self.contests.clear();
                (self.canvasses, self.ballots) = (0, 0);
            }
            // Votes wait for the voters' disks, so the wait must come to outlast the slowest.
            StateRole::Candidate => {
                let wait_ms = BALLOT_RETRY_MS << self.ballots.min(5);
                self.timer_at = now + self.rng.u64(wait_ms..2 * wait_ms);
                self.ballots += 1;
            }
            _ if before.0 == StateRole::Leader => self.wait_for_leader(now),
            _ if role.2 != raft::INVALID_ID && (role.1, role.2) != (before.1, before.2) => {
                self.wait_for_leader(now);
            }
            _ => {}
        }
    }

    /// Nothing listens on this controller's port, so if it led there is no point in waiting.
    pub fn port_refused(&mut self, node: NodeId, now: Millis) {
        if self.leader() == Some(node) && !self.is_leader() && now < self.loyal_until {
            let voters =
                self.image().quorum.iter().filter(|it| it.votes).map(|it| it.raft_id.node());
            let rank = voters.filter(|it| *it != node && *it < self.id.node()).count() as Millis;
            (self.loyal_until, self.timer_at) = (0, now + rank * STAGGER_MS);
        }
    }

    /// Asks the best placed voter to take over. False if this node does not lead or has no heir.
    pub fn hand_over(&mut self, now: Millis) -> bool {
        let others = self.image().quorum.iter().filter(|it| it.votes && it.raft_id != self.id);
        let present = others.filter(|it| now < self.heard_at(it.raft_id, now) + self.election_ms);
        let rank = |id: &RaftId| (self.matched(*id), self.heard_at(*id, now));
        let heir = present.map(|member| member.raft_id).max_by_key(rank);
        let Some(heir) = heir.filter(|_| self.is_leader()) else { return false };
        info!("handing the active controller's role to controller {}", heir.node());
        self.raw.transfer_leader(heir.0);
        true
    }
}
