//! An operator's request to add or remove a voter, while the active controller checks it.
//!
//! The change is proposed only once a majority of the resulting voters has answered since the
//! request arrived, so a voter that has just died does not count. A refused change leaves no trace.

use penstock_core::metadata::Member;
use penstock_core::{ErrorCode, Millis, NodeId};
use tracing::info;

use super::links::{Links, Peer};
use crate::quorum::Quorum;
use crate::{Outcome, VoterChange};

pub(super) struct PendingVoterChange {
    /// The link and the id of the request.
    pub from: (Peer, u64),
    change: VoterChange,
    /// The last committed entry when the request arrived.
    index: u64,
    arrived_at: Millis,
    pub refuse_at: Millis,
}

/// Why a change cannot be proposed now.
enum Obstacle {
    Final(ErrorCode, String),
    /// An obstacle that an answer from another node may remove.
    Temporary(ErrorCode, String),
}

impl PendingVoterChange {
    pub fn new(from: (Peer, u64), change: VoterChange, quorum: &mut Quorum, now: Millis) -> Self {
        quorum.ping();
        let (index, refuse_at) = (quorum.image().index, now + 2 * quorum.election_ms());
        Self { from, change, index, arrived_at: now, refuse_at }
    }

    /// Proposes the change or refuses it, or returns `None` while that is undecided. An active
    /// controller that is to be removed hands over its role, and its successor gets the request.
    pub fn advance(&self, quorum: &mut Quorum, links: &mut Links, now: Millis) -> Option<Outcome> {
        let (node, votes) = match self.change {
            VoterChange::Add(node, _) => (node, true),
            VoterChange::Remove(node) => (node, false),
        };
        match self.checked_members(quorum, links, now) {
            Err(Obstacle::Temporary(..)) if now < self.refuse_at => None,
            Err(Obstacle::Final(code, why) | Obstacle::Temporary(code, why)) => {
                Some(Err(code.because(why)))
            }
            Ok(_) if node == quorum.id().node() => {
                quorum.hand_over_or_resume(now);
                let why = format!("No other voter has taken over from active controller {node}.");
                quorum.leading_term().map(|_| Err(ErrorCode::RequestTimedOut.because(why)))
            }
            Ok(members) => {
                info!("{} voter {node} on request", if votes { "adding" } else { "removing" });
                quorum.propose_voter_set(members, Some((node, votes)));
                Some(Ok(()))
            }
        }
    }

    /// The quorum's members after the change.
    fn checked_members(
        &self,
        quorum: &Quorum,
        links: &mut Links,
        now: Millis,
    ) -> Result<Vec<Member>, Obstacle> {
        let wait = |why: String| Err(Obstacle::Temporary(ErrorCode::RequestTimedOut, why));
        if !quorum.may_change_voter_set() {
            return wait("The previous change to the voters has not committed yet.".into());
        }
        let mut members = quorum.image().quorum.clone();
        let is_live = |it: &Member| quorum.has_confirmed(it.raft_id, self.index, self.arrived_at);
        match &self.change {
            VoterChange::Add(node, _) if voters(&members).any(|it| it.raft_id.node() == *node) => {
                let why = format!("Controller {node} is already a voter.");
                return Err(Obstacle::Final(ErrorCode::DuplicateVoter, why));
            }
            VoterChange::Add(node, endpoint) => {
                let Some(learner) = members.iter_mut().find(|it| it.raft_id.node() == *node) else {
                    return wait(format!(
                        "Controller {node} has not joined. Format it with the cluster's id, and \
                         start it with the controller role and the address of a running controller."
                    ));
                };
                if !is_live(learner) {
                    return wait(format!("Controller {node} is down or has not caught up."));
                }
                links.keep_dialled(endpoint);
                links.tick(now);
                match links.node_at(endpoint) {
                    None => {
                        return wait(format!("Controller {node} does not answer at {endpoint}."));
                    }
                    Some(other) if other != *node => {
                        let why = format!("{endpoint} is the address of controller {other}.");
                        return Err(Obstacle::Final(ErrorCode::InvalidRequest, why));
                    }
                    Some(_) => (learner.endpoint, learner.votes) = (endpoint.clone(), true),
                }
            }
            VoterChange::Remove(node) if !quorum.should_vote(*node) => {
                let why = format!("Node {node} is not a voter.");
                return Err(Obstacle::Final(ErrorCode::VoterNotFound, why));
            }
            VoterChange::Remove(node) => take_vote(&mut members, *node),
        }
        let silent = Vec::from_iter(voters(&members).filter(|it| !is_live(it)));
        match voters(&members).count() {
            0 => {
                let why = "The only voter cannot be removed. Add another first.";
                Err(Obstacle::Final(ErrorCode::InvalidRequest, why.into()))
            }
            count if 2 * silent.len() < count => Ok(members),
            count => {
                let silent = Vec::from_iter(silent.iter().map(|it| it.raft_id.node().to_string()));
                let why = format!(
                    "The change would leave no live majority: of {count} voters, {} would be down \
                     or behind (node {}). Start or remove those first.",
                    silent.len(),
                    silent.join(", node ")
                );
                Err(Obstacle::Temporary(ErrorCode::InvalidRequest, why))
            }
        }
    }
}

fn voters(members: &[Member]) -> impl Iterator<Item = &Member> {
    members.iter().filter(|member| member.votes)
}

/// Makes a voter a learner, so that it goes on following the log. A voter whose node has returned
/// with a new log has such a learner already.
fn take_vote(members: &mut Vec<Member>, node: NodeId) {
    let is_its = |member: &Member| member.raft_id.node() == node;
    if members.iter().any(|member| is_its(member) && !member.votes) {
        members.retain(|member| !(is_its(member) && member.votes));
    }
    members.iter_mut().filter(|member| is_its(member)).for_each(|member| member.votes = false);
}
