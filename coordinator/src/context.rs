//! What groups of both protocols share: the context that they run in, and their last rebalance.

use std::sync::Arc;

use penstock_config::{GroupConfig, GroupSettings};
use penstock_core::access::Authorizer;
use penstock_core::metadata::Image;
use penstock_core::{ErrorCode, Now};
use serde::{Deserialize, Serialize};

use crate::effects::Effects;
use crate::memory::Account;
use crate::pending::PendingOffsets;
use crate::request::{Reply, Token, api_error};
use crate::work::Work;

/// What a group can read and change while it handles a request or a timer.
pub(crate) struct Context<'a> {
    pub group: &'a str,
    pub now: Now,
    pub image: &'a Arc<Image>,
    /// The version of the image's topics and ACLs.
    pub version: u64,
    pub config: &'a GroupConfig,
    pub authorizer: Option<&'a Arc<Authorizer>>,
    /// The most work on a target assignment that is done at once, before it becomes a job.
    pub inline_work: Work,
    pub group_memory: &'a mut Account,
    pub offset_memory: &'a mut Account,
    pub rng: &'a mut fastrand::Rng,
    pub pending: &'a mut PendingOffsets,
    pub effects: &'a mut Effects,
}

impl Context<'_> {
    pub fn settings(&self) -> GroupSettings {
        self.config.of_group(self.image, self.group)
    }

    pub fn reply(&mut self, token: Token, reply: Reply) {
        self.effects.replies.push((token, reply));
    }

    pub fn reply_error(&mut self, token: Option<Token>, code: ErrorCode) {
        self.effects.replies.extend(token.map(|token| (token, Err(api_error(code)))));
    }

    pub fn new_member_id(&mut self, prefix: &str) -> String {
        let prefix = &prefix[..prefix.floor_char_boundary(200)];
        format!("{prefix}-{}", penstock_core::Uuid::random(self.rng))
    }
}

/// A group's last rebalance, under either protocol.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LastRebalance {
    /// Which member caused the last rebalance, and why.
    pub cause: String,
    pub wall_ms: i64,
    /// Whether the group's record is out of date.
    #[serde(skip)]
    pub must_store: bool,
}

impl LastRebalance {
    pub fn record(&mut self, cause: String, ctx: &Context) {
        let group = ctx.group.escape_debug().to_string();
        let shown = cause.escape_debug().to_string();
        tracing::info!("group {group:.255} rebalances: {shown:.1000}");
        (self.cause, self.wall_ms) = (cause, ctx.now.wall_ms);
    }
}
