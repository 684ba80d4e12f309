//! How a controller comes by its place in the quorum.
//!
//! A first boot and a wiped disk look the same from inside, so a controller with no log asks. It
//! takes its founding id only if *every* other founder has seen no election, which proves that the
//! id never voted. A majority would not do: a wiped node and one that never started make a majority
//! that knows nothing of the data on the third. If any controller is running, it takes a fresh id.

use std::sync::Arc;

use penstock_config::NodeConfig;
use penstock_core::Endpoint;
use penstock_core::metadata::{Member, RaftId, RaftState};
use penstock_core::{Millis, NodeId};
use tracing::{info, warn};

use super::links::{Links, Peer};
use super::wire::{Message, Phase, Standing, ToController};
use crate::quorum::{self, Quorum, Tuning};

const JOIN_INTERVAL_MS: Millis = 300;
const REMINDER_INTERVAL_MS: Millis = 10_000;

pub(super) struct Seat {
    node: NodeId,
    endpoint: Option<Endpoint>,
    /// Sorted by id.
    voters: Vec<(NodeId, Endpoint)>,
    founders: Arc<[NodeId]>,
    members: Arc<[(NodeId, Endpoint)]>,
    tuning: Tuning,
    rng: fastrand::Rng,
    join_at: Millis,
    remind_at: Millis,
    /// `None` until this node has an id.
    pub quorum: Option<Quorum>,
}

impl Seat {
    pub fn new(
        config: &NodeConfig,
        mut voters: Vec<(NodeId, Endpoint)>,
        stored: RaftState,
        mut rng: fastrand::Rng,
        now: Millis,
    ) -> Self {
        voters.sort();
        let listed = voters.iter().find(|voter| voter.0 == config.node_id).map(|voter| &voter.1);
        let listener = config.listeners.iter().find(|listener| listener.is_controller);
        let tuning = Tuning {
            election_ms: config.controller_election_timeout_ms,
            snapshot_bytes: config.metadata_snapshot_bytes,
        };
        Self {
            node: config.node_id,
            endpoint: listed.or(listener.map(|listener| &listener.advertised)).cloned(),
            founders: voters.iter().map(|voter| voter.0).collect(),
            voters,
            members: Arc::default(),
            tuning,
            quorum: stored.id.is_some().then(|| Quorum::new(stored, true, tuning, rng.fork(), now)),
            rng,
            join_at: now,
            remind_at: now + REMINDER_INTERVAL_MS / 2,
        }
    }

    /// Whether this node's settings name `node` as a voter.
    pub fn lists(&self, node: NodeId) -> bool {
        self.founders.contains(&node)
    }

    pub fn standing(&self, active_term: Option<u64>) -> Standing {
        let phase = match &self.quorum {
            Some(quorum) if quorum.has_begun() => Phase::Running,
            Some(quorum) if quorum.is_durable() => Phase::Seated,
            _ => Phase::Blank,
        };
        Standing {
            phase,
            founders: self.founders.clone(),
            members: self.members.clone(),
            active_term,
        }
    }

    /// The other founders that have not reported one of `phases` and the same list of founders.
    fn awaited(&self, links: &Links, phases: &[Phase]) -> Vec<NodeId> {
        let agrees = |founder: NodeId| {
            links.standings().any(|(_, node, standing)| {
                node == founder
                    && phases.contains(&standing.phase)
                    && standing.founders == self.founders
            })
        };
        self.founders.iter().copied().filter(|node| *node != self.node && !agrees(*node)).collect()
    }

    fn take_seat(&mut self, links: &mut Links, now: Millis) {
        let awaited = self.awaited(links, &[Phase::Blank, Phase::Seated]);
        let state = if links.standings().any(|it| it.2.phase == Phase::Running) {
            let id = RaftId::fresh(self.node, &mut self.rng);
            info!("the cluster is running and this node has no metadata log, so it joins as {id}");
            // If another process answers at this node's address, it may be the active controller.
            self.endpoint.iter().for_each(|endpoint| links.keep_dialled(endpoint));
            RaftState { id: Some(id), ..RaftState::default() }
        } else if awaited.is_empty() && self.lists(self.node) {
            info!("founding a new cluster with controllers {:?}", self.founders);
            quorum::founding_state(self.node, &self.voters)
        } else {
            return self.remind(&awaited, now);
        };
        self.quorum = Some(Quorum::new(state, false, self.tuning, self.rng.fork(), now));
    }

    fn remind(&mut self, awaited: &[NodeId], now: Millis) {
        if now >= self.remind_at {
            self.remind_at = now + REMINDER_INTERVAL_MS;
            warn!(
                "no running controller is in reach, and a new cluster forms only once all its \
                 voters are up with the same list of voters; waiting for {awaited:?}"
            );
        }
    }

    /// Runs Raft. `controller` is the way to the active controller, if there is one.
    pub fn tick(
        &mut self,
        links: &mut Links,
        controller: Option<Peer>,
        now: Millis,
    ) -> Result<(), String> {
        if self.quorum.is_none() {
            self.take_seat(links, now);
        }
        // The first election waits for every founder's seat, or the late ones would have no vote.
        let awaited = match &self.quorum {
            Some(quorum) if quorum.has_begun() => Vec::new(),
            _ => self.awaited(links, &[Phase::Seated, Phase::Running]),
        };
        let begun_elsewhere = || links.standings().any(|it| it.2.phase == Phase::Running);
        let may_stand = awaited.is_empty() || begun_elsewhere();
        if !may_stand {
            self.remind(&awaited, now);
        }
        let Some(quorum) = &mut self.quorum else { return Ok(()) };
        quorum.drive(now)?;
        quorum.tick(may_stand, now);
        quorum.drive(now)?;
        let members = quorum.image().quorum.iter().map(|it| (it.raft_id.node(), &it.endpoint));
        if !members.clone().eq(self.members.iter().map(|(node, endpoint)| (*node, endpoint))) {
            self.members = members.map(|(node, endpoint)| (node, endpoint.clone())).collect();
        }
        for message in quorum.take_messages() {
            if let Some(peer) = links.to_controller(message.to.node()) {
                links.send(peer, Message::Raft(message));
            }
        }
        if let (Some(peer), Some(endpoint)) = (controller, &self.endpoint)
            && !quorum.is_at_home()
            && now >= self.join_at
        {
            self.join_at = now + JOIN_INTERVAL_MS;
            let member = Member { raft_id: quorum.id(), endpoint: endpoint.clone(), votes: false };
            links.tell_controller(peer, ToController::Join(member));
        }
        Ok(())
    }
}
