//! The coordinators that a client has found. Each transactional id has a group of its own.

use std::collections::BTreeMap;

use kafka_protocol::messages::FindCoordinatorRequest;
use kafka_protocol::protocol::StrBytes;

use super::NetworkClient;
use super::connection::Reply;
use crate::environment::Environment;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Group(usize),
    Id(usize),
}

#[derive(Default)]
pub struct Coordinators {
    nodes: BTreeMap<Key, usize>,
    pending_key: Option<Key>,
}

impl Key {
    pub fn name<T: From<StrBytes>>(self) -> T {
        let name = match self {
            Self::Group(id) => format!("group-{id}"),
            Self::Id(id) => format!("worker-{id}"),
        };
        StrBytes::from_string(name).into()
    }
}

impl Coordinators {
    /// Returns the key's coordinator, or sends FindCoordinator if the coordinator is unknown.
    pub fn find(
        &mut self,
        key: Key,
        network: &mut NetworkClient,
        env: &mut Environment,
    ) -> Option<usize> {
        let known = self.nodes.get(&key).copied();
        if known.is_none() {
            self.pending_key = Some(key);
            let request = FindCoordinatorRequest::default()
                .with_key(key.name())
                .with_key_type(matches!(key, Key::Id(_)).into());
            network.connection.send(env.any_broker(), &request, 3, env);
        }
        known
    }

    pub fn handle_reply(
        &mut self,
        reply: Reply,
        network: &mut NetworkClient,
        env: &mut Environment,
    ) {
        let response = reply.decode::<FindCoordinatorRequest>();
        let key = self.pending_key.take().expect("a response has a request");
        match response.error_code {
            0 => drop(self.nodes.insert(key, response.node_id.0 as usize)),
            _ => network.back_off(env),
        }
    }

    pub fn forget(&mut self) {
        self.nodes.clear();
    }
}
