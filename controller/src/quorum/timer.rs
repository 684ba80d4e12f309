//! Raft's timers. The `raft` crate's tick is never called, because its timeouts come from an
//! unseeded generator and need periodic wake-ups. One seeded deadline replaces the tick.

use penstock_core::metadata::RaftId;
use penstock_core::{Millis, NodeId};
use raft::StateRole;
use tracing::{info, warn};

use super::Quorum;

/// The first backoff between pre-vote rounds. Like `VOTE_RETRY_MS`, it doubles with each failure.
const PRE_VOTE_RETRY_MS: Millis = 80;
const VOTE_RETRY_MS: Millis = 250;
/// Voters that detect a dead leader together campaign this far apart, to avoid a split vote.
const STAGGER_MS: Millis = 50;

impl Quorum {
    /// The next timer, or `None` for a leader without followers.
    pub fn deadline(&self) -> Option<Millis> {
        (!self.is_leader() || self.image().quorum.len() > 1).then_some(self.timer_at)
    }

    /// Runs the timer if it is due. `may_campaign` is false during the cluster's bootstrap.
    pub fn tick(&mut self, may_campaign: bool, now: Millis) {
        if self.deadline().is_none_or(|at| now < at) {
            return;
        }
        if self.is_leader() {
            self.timer_at = now + (self.election_ms / 5).max(1);
            return self.keep_leading(now);
        }
        let wait_ms =
            (PRE_VOTE_RETRY_MS << self.pre_vote_rounds.min(8)).min(self.election_ms / 2 + 1);
        self.timer_at = now + self.rng.u64(wait_ms..2 * wait_ms);
        if may_campaign && self.raw.raft.promotable() && self.is_persisted() {
            if let Some(leader) = self.leader() {
                info!("calling an election: active controller {leader} is not answering");
            }
            self.pre_vote_rounds += 1;
            self.raw.campaign().expect("any node may campaign");
            self.note_role(now);
            // A sole voter has already won, and its first heartbeat is due.
            self.tick(false, now);
        }
    }

    fn keep_leading(&mut self, now: Millis) {
        let voters = self.image().quorum.iter().filter(|member| member.votes);
        let present = |id: RaftId| now < self.heard_at(id, now) + 2 * self.election_ms;
        let has_majority =
            2 * voters.clone().filter(|member| present(member.raft_id)).count() > voters.count();
        // A leader applies nothing that its own disk lacks, even if the other voters have committed it.
        let log = &self.raw.raft.raft_log;
        let lags_ms = if log.committed > log.persisted { self.writer.pending_ms(now) } else { 0 };
        let is_transferring = self.raw.raft.lead_transferee.is_some();
        if has_majority && lags_ms < 2 * self.election_ms {
            if is_transferring && self.transfer_until.is_some_and(|until| until <= now) {
                self.transfer_until = None;
                self.raw.raft.abort_leader_transfer();
            } else if lags_ms >= self.election_ms && !is_transferring {
                warn!("a write to the metadata log has taken {lags_ms} ms. Check the device");
                self.hand_over_or_resume(now);
            }
            return self.raw.ping();
        }
        let cause =
            if has_majority { "its disk hangs" } else { "a majority of the voters is silent" };
        self.step_down(cause, now);
    }

    pub(super) fn step_down(&mut self, cause: &str, now: Millis) {
        warn!("stepping down as active controller: {cause}");
        let term = self.raw.raft.term;
        self.raw.raft.become_follower(term, raft::INVALID_ID);
        self.note_role(now);
    }

    pub(super) fn wait_for_leader(&mut self, now: Millis) {
        self.timer_at = now + self.election_ms + self.rng.u64(..=self.election_ms / 2);
    }

    pub(super) fn note_leader_contact(&mut self, leader: RaftId, now: Millis) {
        self.wait_for_leader(now);
        self.lease_until = now + self.election_ms * 9 / 10;
        (self.pre_vote_rounds, self.vote_rounds, self.predecessor) = (0, 0, Some(leader));
    }

    /// Resets the timer if the role or the vote has changed.
    pub(super) fn note_role(&mut self, now: Millis) {
        let raft = &self.raw.raft;
        let role = (raft.state, raft.term, raft.vote);
        let before = std::mem::replace(&mut self.role, role);
        match role.0 {
            _ if role == before => {}
            StateRole::Leader => {
                self.transfer_until = None;
                (self.timer_at, self.leader_since) = (now, now);
                self.duplicate_ids.clear();
                (self.pre_vote_rounds, self.vote_rounds) = (0, 0);
            }
            // Votes wait for the voters' disks, so the timeout must grow to outlast the slowest.
            StateRole::Candidate => {
                let wait_ms = VOTE_RETRY_MS << self.vote_rounds.min(5);
                self.timer_at = now + self.rng.u64(wait_ms..2 * wait_ms);
                self.vote_rounds += 1;
            }
            _ if before.0 == StateRole::Leader => self.wait_for_leader(now),
            _ if role.2 != raft::INVALID_ID && (role.1, role.2) != (before.1, before.2) => {
                self.wait_for_leader(now);
            }
            _ => {}
        }
    }

    /// Handles a controller whose port refuses connections. If it led, the election starts at once.
    pub fn port_refused(&mut self, node: NodeId, now: Millis) {
        if self.leader() == Some(node) && !self.is_leader() && now < self.lease_until {
            let voters =
                self.image().quorum.iter().filter(|it| it.votes).map(|it| it.raft_id.node());
            let rank = voters.filter(|it| *it != node && *it < self.id.node()).count() as Millis;
            (self.lease_until, self.timer_at) = (0, now + rank * STAGGER_MS);
        }
    }

    /// Starts a transfer of leadership, and goes on leading if it fails for an election timeout.
    pub fn hand_over_or_resume(&mut self, now: Millis) {
        self.transfer_until = Some(now + self.election_ms);
        self.hand_over(now);
    }

    /// Transfers leadership to the most up-to-date voter. Returns false if this node does not lead
    /// or no other voter is alive.
    pub fn hand_over(&mut self, now: Millis) -> bool {
        let others = self.image().quorum.iter().filter(|it| it.votes && it.raft_id != self.id);
        let present = others.filter(|member| self.is_present(member.raft_id, now));
        let rank = |id: &RaftId| (self.matched(*id), self.heard_at(*id, now));
        let successor = present.map(|member| member.raft_id).max_by_key(rank);
        let Some(successor) = successor.filter(|_| self.is_leader()) else { return false };
        info!("handing the active controller's role to controller {}", successor.node());
        self.raw.transfer_leader(successor.0);
        true
    }
}
