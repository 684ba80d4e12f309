//! The coordinators that a client has found. Each transactional id has a group of its own.

use std::collections::BTreeMap;

use kafka_protocol::messages::FindCoordinatorRequest;
use kafka_protocol::protocol::StrBytes;

use super::Link;
use super::line::Reply;
use crate::stage::Stage;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Group(usize),
    Id(usize),
}

#[derive(Default)]
pub struct Directory {
    nodes: BTreeMap<Key, usize>,
    sought: Option<Key>,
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

impl Directory {
    /// Asks, if it does not know.
    pub fn find(&mut self, key: Key, link: &mut Link, stage: &mut Stage) -> Option<usize> {
        let known = self.nodes.get(&key).copied();
        if known.is_none() {
            self.sought = Some(key);
            let request = FindCoordinatorRequest::default()
                .with_key(key.name())
                .with_key_type(matches!(key, Key::Id(_)).into());
            link.line.send(stage.rng.usize(stage.plan.brokers.clone()), &request, 3, stage);
        }
        known
    }

    pub fn hear(&mut self, reply: Reply, link: &mut Link, stage: &mut Stage) {
        let response = reply.decode::<FindCoordinatorRequest>();
        let key = self.sought.take().expect("a response has a request");
        match response.error_code {
            0 => drop(self.nodes.insert(key, response.node_id.0 as usize)),
            _ => link.back_off(stage),
        }
    }

    pub fn forget(&mut self) {
        self.nodes.clear();
    }
}
