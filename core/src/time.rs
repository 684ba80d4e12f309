//! Time as an argument. Only the runtime and the simulator make a [`Now`].

/// A time on a monotonic clock, or a duration, in milliseconds.
pub type Millis = u64;

/// One reading of both clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    /// The monotonic time, for deadlines. Its zero differs between processes.
    pub steady_ms: Millis,
    /// The time since 1970, for values that are stored or shown. This clock may jump.
    pub wall_ms: i64,
}
