//! Switches that disable one safety rule, so that the simulator can show that it detects the loss.
//! Without the `sabotage` feature no rule can be disabled.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// A follower finds where it diverges by leader epoch.
    EpochTruncation,
    /// The high watermark waits for both the old and the proposed ISR.
    IsrUnion,
    /// A broker that did not shut down cleanly is assumed to have lost records.
    UncleanRestart,
    /// A partition leader verifies a transaction with its coordinator before the first append.
    Verification,
    /// A late or repeated marker is recognized by its serial, and ends no transaction.
    MarkerSerial,
}

#[cfg(feature = "sabotage")]
thread_local! {
    static REMOVED: std::cell::Cell<Option<Rule>> = const { std::cell::Cell::new(None) };
}

/// Disables a rule on this thread, and enables all the others.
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
