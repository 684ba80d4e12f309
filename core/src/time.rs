//! Time as an argument. Only the runtime and the simulator make a [`Now`].

/// Milliseconds on a clock that never goes back, or a span of them.
pub type Millis = u64;

/// One reading of both clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    /// For deadlines. Its zero differs between processes.
    pub steady_ms: Millis,
    /// Since 1970, for what is stored or shown. It may jump.
    pub wall_ms: i64,
}
