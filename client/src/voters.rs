//! Adds and removes the controller quorum's voters. Kafka names a voter by its directory id too, so
//! each request takes that id from DescribeQuorum.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_raft_voter_request::Listener;
use kafka_protocol::messages::describe_quorum_response::ReplicaState;
use kafka_protocol::messages::{AddRaftVoterRequest, RemoveRaftVoterRequest};
use penstock_core::{Endpoint, NodeId};

use crate::{Client, Error, Result, check, ignore_code, text};

fn find(replicas: &[ReplicaState], node: NodeId) -> Option<&ReplicaState> {
    replicas.iter().find(|replica| replica.replica_id.0 == node.0)
}

impl Client {
    /// The ids of the voters, in order.
    pub fn voter_ids(&mut self) -> Result<Vec<NodeId>> {
        self.retry(|client| {
            client.refresh(Some(&[]))?;
            let voters = client.describe_quorum_and_nodes()?.0.current_voters;
            let mut ids = Vec::from_iter(voters.iter().map(|voter| NodeId(voter.replica_id.0)));
            ids.sort();
            Ok(ids)
        })
    }

    /// Gives a vote to a running controller, and returns once the change has committed.
    pub fn add_voter(&mut self, node: NodeId, address: &Endpoint) -> Result<()> {
        if self.voter_ids()?.contains(&node) {
            return Err(Error::Invalid(format!("controller {node} is already a voter")));
        }
        self.retry(|client| {
            let cluster_id = client.refresh(Some(&[]))?.cluster_id;
            let (quorum, nodes) = client.describe_quorum_and_nodes()?;
            let listeners = nodes.into_iter().flat_map(|node| node.listeners);
            let name = listeners.map(|listener| listener.name).next().unwrap_or_default();
            let listener = Listener::default().with_name(name).with_host(text(&address.host));
            let directory = find(&quorum.observers, node).map(|it| it.replica_directory_id);
            let request = AddRaftVoterRequest::default()
                .with_cluster_id(cluster_id.as_deref().map(text))
                .with_timeout_ms(client.broker_timeout_ms())
                .with_voter_id(node.0)
                .with_voter_directory_id(directory.unwrap_or_default())
                .with_listeners(vec![listener.with_port(address.port)]);
            let response = client.call_last_responder(&request)?;
            let subject = format_args!("cannot add voter {node}");
            // The node was no voter before, so an earlier attempt has added it.
            let outcome = check(response.error_code, response.error_message.as_ref(), subject);
            ignore_code(outcome, ResponseError::DuplicateVoter)
        })
    }

    /// Takes a voter's vote, and returns once the change has committed.
    pub fn remove_voter(&mut self, node: NodeId) -> Result<()> {
        // An earlier attempt may remove the voter, and so may a broker's own retry.
        let was_voter = self.voter_ids()?.contains(&node);
        self.retry(|client| {
            let cluster_id = client.refresh(Some(&[]))?.cluster_id;
            let quorum = client.describe_quorum_and_nodes()?.0;
            let directory = find(&quorum.current_voters, node).map(|it| it.replica_directory_id);
            let request = RemoveRaftVoterRequest::default()
                .with_cluster_id(cluster_id.as_deref().map(text))
                .with_voter_id(node.0)
                .with_voter_directory_id(directory.unwrap_or_default());
            let response = client.call_last_responder(&request)?;
            let subject = format_args!("cannot remove voter {node}");
            let outcome = check(response.error_code, response.error_message.as_ref(), subject);
            if was_voter { ignore_code(outcome, ResponseError::VoterNotFound) } else { outcome }
        })
    }
}
