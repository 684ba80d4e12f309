//! Bounds the memory that all of a node's coordinators hold.
//!
//! At a limit, new groups and transactional ids are refused. Those that exist share a headroom of
//! half the limit to grow in, which does not depend on how much was loaded from the log.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use penstock_core::{ApiError, ErrorCode};

/// What a node's coordinators hold. Clones share their counts.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub groups: Arc<Usage>,
    pub offsets: Arc<Usage>,
    pub transactions: Arc<Usage>,
}

/// The bytes that count against one limit.
#[derive(Debug, Default)]
pub struct Usage {
    bytes: AtomicUsize,
    /// The part of `bytes` that was added above the limit, other than by a load.
    headroom_bytes: AtomicUsize,
}

impl Usage {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }
}

/// One coordinator's part of a [`Usage`], which is given back when the coordinator is dropped.
pub(crate) struct Account {
    usage: Arc<Usage>,
    setting: &'static str,
    limit: usize,
    bytes: usize,
    headroom_bytes: usize,
    pub is_loading: bool,
    /// The cause of the latest refusal, until it is taken for the log.
    pub refusal: Option<String>,
}

impl Account {
    pub fn new(usage: &Arc<Usage>, setting: &'static str, limit: usize) -> Self {
        let (usage, is_loading) = (usage.clone(), true);
        Self { usage, setting, limit, bytes: 0, headroom_bytes: 0, is_loading, refusal: None }
    }

    /// Records that something has changed its size.
    pub fn resize(&mut self, before: usize, after: usize) {
        if after > before {
            let added = after - before;
            let total = self.usage.bytes.fetch_add(added, Relaxed) + added;
            let above = if self.is_loading { 0 } else { total.saturating_sub(self.limit) };
            self.usage.headroom_bytes.fetch_add(above.min(added), Relaxed);
            self.bytes += added;
            self.headroom_bytes += above.min(added);
        } else if after < before {
            let (freed, headroom) = (before - after, self.headroom_bytes.min(before - after));
            self.usage.bytes.fetch_sub(freed, Relaxed);
            self.usage.headroom_bytes.fetch_sub(headroom, Relaxed);
            self.bytes -= freed;
            self.headroom_bytes -= headroom;
        }
    }

    /// Whether `growth` more bytes fit. `held` is the size of the group or transactional id that
    /// grows, or `None` if it is new. One that is as large as the headroom gets none of it, so that
    /// it cannot leave the others without.
    pub fn has_room(&self, growth: usize, held: Option<usize>) -> bool {
        let headroom = self.limit / 2;
        growth == 0
            || self.usage.bytes() + growth <= self.limit
            || held.is_some_and(|held| {
                held.max(self.usage.headroom_bytes.load(Relaxed)) + growth <= headroom
            })
    }

    /// Fails with `code`, and notes the refusal for the log, unless [`Self::has_room`].
    pub fn admit(
        &mut self,
        growth: usize,
        held: Option<usize>,
        code: ErrorCode,
    ) -> Result<(), ApiError> {
        if self.has_room(growth, held) {
            return Ok(());
        }
        let (setting, limit, used) = (self.setting, self.limit, self.usage.bytes());
        let cause = format!(
            "there is no room for {growth} more bytes: {setting} is {limit}, and this node holds \
             {used}"
        );
        Err(code.because(self.refusal.insert(cause).clone()))
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.resize(self.bytes, 0);
    }
}
