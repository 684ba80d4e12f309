//! Which partition of which internal topic stores a group or a transactional id.

use penstock_core::protocol::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use penstock_core::{ApiError, ErrorCode, NodeId, PartitionId};

use super::{Route, View};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CoordinatorType {
    Group,
    Transaction,
}

impl CoordinatorType {
    pub const ALL: [Self; 2] = [Self::Group, Self::Transaction];

    pub fn topic(self) -> &'static str {
        [OFFSETS_TOPIC, TRANSACTIONS_TOPIC][self as usize]
    }

    pub fn stored_in(topic: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.topic() == topic)
    }

    /// The partition that a group or a transactional id is kept in, if its topic exists.
    pub fn partition(self, name: &str, view: &View) -> Option<PartitionId> {
        let topic = &view.named(self.topic()).ok()?.topic;
        Some(PartitionId { topic: topic.id, index: partition_of(name, topic.partitions.len()) })
    }

    pub fn route(self, name: &str, view: &View) -> Result<Route, ApiError> {
        let route =
            self.partition(name, view).and_then(|id| view.route(self.topic(), id.index).ok());
        route.ok_or_else(not_coordinator)
    }

    /// The routes to the internal topic's partitions that this node leads.
    pub fn routes_here(self, view: &View, me: NodeId) -> impl Iterator<Item = Route> {
        view.named(self.topic()).into_iter().flat_map(move |topic| {
            let led = topic.topic.iter().filter(move |(_, state)| state.leader == Some(me));
            led.filter_map(|(id, _)| topic.route(id.index).ok())
        })
    }
}

pub(crate) fn not_coordinator() -> ApiError {
    ErrorCode::NotCoordinator.because("another broker is the coordinator")
}

/// The partition that Kafka keeps a group or a transactional id in: by Java's hash of its name.
fn partition_of(name: &str, partitions: usize) -> i32 {
    let hash = name
        .encode_utf16()
        .fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    hash.checked_abs().unwrap_or(0) % partitions as i32
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_group_is_kept_where_kafka_keeps_it() {
        // Java's hashes are 99162322, -782153044, i32::MIN and, of two UTF-16 units, 1772899.
        let names = ["hello", "Hello, World!!", "polygenelubricants", "\u{1f600}"];
        assert_eq!(names.map(|name| super::partition_of(name, 50)), [22, 44, 0, 49]);
    }
}
