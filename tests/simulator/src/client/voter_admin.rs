//! A client that adds and removes voters at random until the faults stop. It asks regardless of which
//! nodes are up, since the controller must refuse what is unsafe.

use kafka_protocol::messages::add_raft_voter_request::Listener;
use kafka_protocol::messages::{AddRaftVoterRequest, RemoveRaftVoterRequest};
use penstock_core::Millis;

use super::connection::Reply;
use super::{NetworkClient, Role};
use crate::check::CheckResult;
use crate::environment::Environment;
use crate::plan::CONTROLLER_PORTS;

const LONGEST_GAP_MS: Millis = 300;

#[derive(Default)]
pub struct VoterAdmin {
    next_at: Millis,
}

impl Role for VoterAdmin {
    fn send_due(&mut self, network: &mut NetworkClient, env: &mut Environment) -> Millis {
        if !network.connection.is_idle() || env.faults_end_at < Millis::MAX {
            return Millis::MAX;
        } else if env.clock.now < self.next_at {
            return self.next_at;
        }
        let (broker, id) = (env.any_broker(), env.rng.u16(..env.plan.nodes as u16));
        let mut voters = env.checks.newest.quorum.iter().filter(|member| member.votes);
        if voters.any(|voter| voter.raft_id.node().0 == i32::from(id)) {
            tracing::info!("removing voter {id}");
            let request = RemoveRaftVoterRequest::default().with_cluster_id(None);
            network.connection.send(broker, &request.with_voter_id(id.into()), 0, env);
        } else {
            tracing::info!("adding voter {id}");
            let listener = Listener::default().with_host("localhost".into());
            let request = AddRaftVoterRequest::default()
                .with_cluster_id(None)
                .with_voter_id(id.into())
                .with_listeners(vec![listener.with_port(CONTROLLER_PORTS + id)]);
            network.connection.send(broker, &request, 0, env);
        }
        Millis::MAX
    }

    fn handle_reply(
        &mut self,
        _: Reply,
        _: &mut NetworkClient,
        env: &mut Environment,
    ) -> CheckResult {
        self.next_at = env.clock.now + env.rng.u64(..LONGEST_GAP_MS);
        Ok(())
    }
}
