//! How a controller becomes a member of the quorum.
//!
//! A first boot and a wiped disk look the same, so a controller without a log asks its peers. It
//! takes its initial Raft id only if *every* other initial voter has seen no election, which proves
//! that the id never voted. A majority is not enough: a wiped node and one that never started are a
//! majority that knows nothing of the data on the third. If any controller is running, the node
//! takes a fresh id. Since the voters may have changed, it tries the bootstrap servers too.

use std::sync::Arc;

use penstock_config::NodeConfig;
use penstock_core::metadata::{Member, RaftId, RaftState};
use penstock_core::{Endpoint, Millis, NodeId};
use tracing::{info, warn};

use super::history::History;
use super::links::{Links, Peer};
use super::wire::{ControllerStatus, Message, Phase, ToController};
use crate::quorum::{self, Quorum, QuorumConfig};

const JOIN_INTERVAL_MS: Millis = 300;
const REMINDER_INTERVAL_MS: Millis = 10_000;

pub(super) struct QuorumMember {
    node: NodeId,
    endpoint: Option<Endpoint>,
    /// The initial voters with their addresses, sorted by id.
    voters: Vec<(NodeId, Endpoint)>,
    bootstrap_servers: Vec<Endpoint>,
    members: Arc<[(NodeId, Endpoint)]>,
    config: QuorumConfig,
    rng: fastrand::Rng,
    join_at: Millis,
    remind_at: Millis,
    /// The Raft state machine, or `None` until this node has a Raft id.
    pub quorum: Option<Quorum>,
}

impl QuorumMember {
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
        let quorum_config = QuorumConfig {
            listed: voters.iter().map(|voter| voter.0).collect(),
            election_ms: config.controller_election_timeout_ms,
            snapshot_bytes: config.metadata_snapshot_bytes,
        };
        Self {
            node: config.node_id,
            endpoint: listed.or(listener.map(|listener| &listener.advertised)).cloned(),
            bootstrap_servers: config.bootstrap_controllers.clone(),
            voters,
            members: Arc::default(),
            quorum: stored
                .id
                .is_some()
                .then(|| Quorum::new(stored, true, &quorum_config, rng.fork(), now)),
            config: quorum_config,
            rng,
            join_at: now,
            remind_at: now + REMINDER_INTERVAL_MS / 2,
        }
    }

    pub fn status(&self, active_term: Option<u64>) -> ControllerStatus {
        let phase = match &self.quorum {
            Some(quorum) if quorum.has_begun() => Phase::Running,
            Some(quorum) if quorum.is_durable() => Phase::Bootstrapped,
            _ => Phase::Blank,
        };
        ControllerStatus {
            phase,
            initial_voter_ids: self.config.listed.clone(),
            members: self.members.clone(),
            active_term,
            history: self.quorum.as_ref().map(|it| History::of(it.image())).unwrap_or_default(),
        }
    }

    /// The other initial voters that have not reported one of `phases` and the same list of voters.
    fn awaited(&self, links: &Links, phases: &[Phase]) -> Vec<NodeId> {
        let agrees = |voter: NodeId| {
            links.statuses().any(|(_, node, status)| {
                node == voter
                    && phases.contains(&status.phase)
                    && status.initial_voter_ids == self.config.listed
            })
        };
        let others = self.config.listed.iter().copied().filter(|node| *node != self.node);
        others.filter(|node| !agrees(*node)).collect()
    }

    fn bootstrap(&mut self, links: &mut Links, now: Millis) {
        let awaited = self.awaited(links, &[Phase::Blank, Phase::Bootstrapped]);
        let state = if links.statuses().any(|it| it.2.phase == Phase::Running) {
            let id = RaftId::fresh(self.node, &mut self.rng);
            info!("the cluster is running and this node has no metadata log, so it joins as {id}");
            // Another process that answers at this node's address may be the active controller.
            self.endpoint.iter().for_each(|endpoint| links.keep_dialled(endpoint));
            RaftState { id: Some(id), ..RaftState::default() }
        } else if awaited.is_empty() && self.config.listed.contains(&self.node) {
            if self.bootstrap_servers.iter().any(|server| links.awaits(server)) {
                return;
            }
            info!("bootstrapping a new cluster with controllers {:?}", self.config.listed);
            quorum::initial_state(self.node, &self.voters)
        } else {
            return self.remind(&awaited, now);
        };
        self.quorum = Some(Quorum::new(state, false, &self.config, self.rng.fork(), now));
    }

    fn remind(&mut self, awaited: &[NodeId], now: Millis) {
        if now >= self.remind_at {
            self.remind_at = now + REMINDER_INTERVAL_MS;
            warn!(
                "no running controller is reachable, and a new cluster forms only once all its \
                 voters are up with the same list of voters; waiting for {awaited:?}"
            );
        }
    }

    /// Runs Raft. `controller` is the link to the active controller, if there is one.
    pub fn tick(
        &mut self,
        links: &mut Links,
        controller: Option<Peer>,
        now: Millis,
    ) -> Result<(), String> {
        if self.quorum.is_none() {
            self.bootstrap(links, now);
        }
        // The first election waits until all initial voters have logs, or late ones could not vote.
        let awaited = match &self.quorum {
            Some(quorum) if quorum.has_begun() => Vec::new(),
            _ => self.awaited(links, &[Phase::Bootstrapped, Phase::Running]),
        };
        let begun_elsewhere = || links.statuses().any(|it| it.2.phase == Phase::Running);
        let may_campaign = awaited.is_empty() || begun_elsewhere();
        if !may_campaign {
            self.remind(&awaited, now);
        }
        let Some(quorum) = &mut self.quorum else { return Ok(()) };
        quorum.drive(now)?;
        quorum.tick(may_campaign, now);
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
            && !quorum.is_voter_with_leader()
            && now >= self.join_at
        {
            self.join_at = now + JOIN_INTERVAL_MS;
            let member = Member { raft_id: quorum.id(), endpoint: endpoint.clone(), votes: false };
            links.tell_controller(peer, ToController::Join(member));
        }
        Ok(())
    }
}
