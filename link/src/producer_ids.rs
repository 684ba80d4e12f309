//! Keeps the source's producer ids apart from this cluster's own.
//!
//! Clusters count their ids up from 0. A copied id gets bit 62, and is shifted by a hash of the cluster
//! that issued it. It then stays the same along a chain of links, and a reversed link gives the issuing
//! cluster its own id back, so that a marker still ends the transaction that began there.

use penstock_core::ProducerId;
use twox_hash::XxHash32;

const FOREIGN: i64 = 1 << 62;
/// No cluster of Penstock's counts this far.
const OWN_IDS: i64 = 1 << 44;

#[derive(Clone, Copy, Debug)]
pub struct ProducerIds {
    source_shift: i64,
    own_shift: i64,
}

/// Stored batches depend on this function, so it must never change.
fn shift(cluster_id: &str) -> i64 {
    let [high, low] = [0, 1].map(|seed| i64::from(XxHash32::oneshot(seed, cluster_id.as_bytes())));
    (high >> 2) << 32 | low
}

impl ProducerIds {
    pub fn new(source_cluster: &str, own_cluster: &str) -> Self {
        Self { source_shift: shift(source_cluster), own_shift: shift(own_cluster) }
    }

    /// The id that a producer in the source's log has in the copy.
    pub fn translate(self, ProducerId(id): ProducerId) -> ProducerId {
        let unshifted = (id - self.own_shift) & (FOREIGN - 1);
        ProducerId(match id {
            ..FOREIGN => FOREIGN | (id + self.source_shift),
            _ if unshifted < OWN_IDS => unshifted,
            _ => id,
        })
    }
}
