//! Configuration as the metadata stores it, and `min.insync.replicas`, which the image itself uses.

use std::collections::BTreeMap;

/// The settings that were set explicitly, as text, by name.
pub type Overrides = BTreeMap<String, String>;

pub const MIN_ISR: &str = "min.insync.replicas";

/// The minimum ISR when none is set, for a partition of this many replicas.
pub fn default_min_isr(replicas: usize) -> usize {
    if replicas >= 3 { 2 } else { 1 }
}
