//! Switches that take out one safety rule, so that the simulator can show it would notice.
//! Without the `sabotage` feature no rule can be removed.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// A follower finds where it diverges by leader epoch.
    EpochTruncation,
    /// The high watermark waits for both the old and the proposed ISR.
    IsrUnion,
    /// A broker that did not stop cleanly is not trusted to hold what it held.
    UncleanRestart,
    /// A partition asks the coordinator before it takes a transaction's first batch.
    Verification,
    /// A marker that is late or repeated is known by its serial, and ends nothing.
    MarkerSerial,
}

#[cfg(feature = "sabotage")]
thread_local! {
    static REMOVED: std::cell::Cell<Option<Rule>> = const { std::cell::Cell::new(None) };
}

/// Takes out a rule on this thread, and puts back any other.
#[cfg(feature = "sabotage")]
pub fn remove(rule: Option<Rule>) {
    REMOVED.set(rule);
}

#[cfg(feature = "sabotage")]
pub fn is_removed(rule: Rule) -> bool {
    REMOVED.get() == Some(rule)
}

#[cfg(not(feature = "sabotage"))]
pub const fn is_removed(_: Rule) -> bool {
    false
}
