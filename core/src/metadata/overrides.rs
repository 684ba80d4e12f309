//! Settings as the metadata stores them, and the one setting that the image itself acts on.

use std::collections::BTreeMap;

/// Settings that someone has set, by name, as they wrote them.
pub type Overrides = BTreeMap<String, String>;

pub const MIN_ISR: &str = "min.insync.replicas";

/// The minimum ISR when none is set, for a partition of this many replicas.
pub fn default_min_isr(replicas: usize) -> usize {
    if replicas >= 3 { 2 } else { 1 }
}
