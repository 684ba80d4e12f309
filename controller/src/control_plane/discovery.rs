//! Which controllers a node dials and heeds. The settings only give addresses to start from: the log
//! says who the controllers are, and so does each controller to whoever dials it.

use std::sync::Arc;

use penstock_core::metadata::{Image, RaftId};
use penstock_core::{Endpoint, NodeId};

use super::ControlPlane;
use super::links::Peer;
use super::wire::ControllerStatus;
use crate::LinkId;

impl ControlPlane {
    /// The newest image that this node has, published or not.
    fn latest_image(&self) -> &Arc<Image> {
        let quorum = self.member.as_ref().and_then(|member| member.quorum.as_ref());
        quorum.map_or(&self.followed, |quorum| quorum.image())
    }

    /// The status of each dialled controller whose log this node may follow.
    pub(super) fn heeded(&self) -> impl Iterator<Item = (LinkId, NodeId, &ControllerStatus)> {
        self.links.statuses().filter(|it| it.2.history.is_heeded_by(self.latest_image()))
    }

    /// Fails if the quorum was recovered without this node, whose metadata is then a dead end.
    pub(super) fn check_history(&self) -> Result<(), String> {
        let own = self.latest_image();
        let Some((_, node, _)) = self.links.statuses().find(|it| it.2.history.supersedes(own))
        else {
            return Ok(());
        };
        let remedy = match self.member {
            Some(_) => {
                "this controller's metadata log is from before that. To rejoin, move the folder \
                 `metadata` out of its metadata directory, and start it again. Its partitions can stay"
            }
            None => "this broker was following the former quorum. Start it again",
        };
        Err(format!(
            "node {node} reports that the quorum was recovered from a survivor, and {remedy}"
        ))
    }

    /// Fails if this controller has founded a log, though its node is a member of a quorum that runs
    /// without it. That happens to an initial voter that was emptied after the voters had changed.
    pub(super) fn check_founding(&self) -> Result<(), String> {
        let Some(quorum) = self.member.as_ref().and_then(|it| it.quorum.as_ref()) else {
            return Ok(());
        };
        let (own, me) = (quorum.image(), self.process.node);
        let is_in_earlier_quorum = |(node, status): &(NodeId, &ControllerStatus)| {
            quorum.id() == RaftId::initial(me)
                && status.history.is_other_log(own.metadata_log_id)
                && status.members.iter().any(|member| member.0 == me)
                && own.quorum.iter().all(|member| member.raft_id.node() != *node)
        };
        self.links.statuses_of_callers().find(is_in_earlier_quorum).map_or(Ok(()), |(node, _)| {
            Err(format!(
                "this controller has begun a new metadata log, but controller {node} still has the \
                 cluster's. To rejoin, list the running controllers in \
                 controller.quorum.bootstrap.servers, move the folder `metadata` out of this \
                 node's metadata directory, and start it again"
            ))
        })
    }

    fn listed_address(&self, node: NodeId) -> Option<&Endpoint> {
        self.listed.iter().find(|voter| voter.0 == node).map(|voter| &voter.1)
    }

    /// Dials the quorum's members and, while there is no active controller, every other address
    /// that may lead to one.
    pub(super) fn discover_controllers(&mut self) {
        let logged = self.image.quorum.iter().map(|it| (it.raft_id.node(), &it.endpoint));
        let is_current = |link| self.route.is_none_or(|route| route.peer == Peer::Link(link));
        let told = self.heeded().filter(|it| is_current(it.0)).flat_map(|it| it.2.members.iter());
        let mut wanted = Vec::new();
        for (node, endpoint) in logged.chain(told.map(|it| (it.0, &it.1))) {
            let listed = self.listed_address(node);
            let answers_as_listed = listed.is_some_and(|it| self.links.node_at(it) == Some(node));
            if node != self.process.node {
                wanted.extend(listed.into_iter().chain((!answers_as_listed).then_some(endpoint)));
            }
        }
        if self.route.is_none() {
            wanted.extend(&self.seeds);
        }
        let wanted = Vec::from_iter(wanted.into_iter().cloned());
        self.links.keep_only(&wanted);
    }

    /// Whether so many voters refuse connections that the rest are not a majority.
    pub(super) fn is_quorum_gone(&self) -> bool {
        let voters = self.image.quorum.iter().filter(|member| member.votes);
        let refusing = voters.clone().filter(|voter| {
            let listed = self.listed_address(voter.raft_id.node());
            self.links.refuses(&voter.endpoint) && listed.is_none_or(|it| self.links.refuses(it))
        });
        2 * refusing.count() >= voters.count()
    }
}
