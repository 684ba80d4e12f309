//! A member of a group on the consumer protocol, with its record and its memory.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use penstock_core::metadata::FeatureLevel;
use penstock_core::{Millis, PartitionId};
use serde::{Deserialize, Serialize};

use super::assignment_epochs::AssignmentEpochs;
use super::subscription::Subscription;
use crate::record::{self, Unreadable};
use crate::{ClientInfo, Context, Partitions, Record, User};

/// The memory of a member apart from its strings and partitions, and of each subscribed name apart
/// from its text.
const MEMBER_BYTES: usize = 1536;
const NAME_BYTES: usize = 64;

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(super) instance: Option<String>,
    pub(super) client: ClientInfo,
    pub(super) rack: Option<String>,
    pub(super) rebalance_timeout_ms: Millis,
    pub(super) subscription: Subscription,
    pub(super) assignor: Option<String>,
    pub(super) epoch: i32,
    pub(super) previous_epoch: i32,
    pub(super) assigned: Arc<Partitions>,
    /// The partitions that the member was told to revoke, and has not yet confirmed revoking.
    pub(super) revoking: Arc<Partitions>,
    pub(super) target: Arc<Partitions>,
    /// This field and `classic` follow the others in the record, from feature level 2 on.
    #[serde(skip)]
    pub(super) assignment_epochs: AssignmentEpochs,
    #[serde(skip)]
    pub(super) classic: Option<Arc<ClassicMetadata>>,
    #[serde(skip)]
    pub(super) user: Option<Arc<User>>,
    /// The member's memory apart from its partitions, as of when the member was last counted.
    #[serde(skip)]
    pub(super) bytes: usize,
    #[serde(skip)]
    pub(super) expires_ms: Millis,
    /// When the member must have revoked its partitions or, if it is classic, joined or synced.
    #[serde(skip)]
    pub(super) revoke_by: Option<Millis>,
    /// Whether the member is classic, and has joined without syncing.
    #[serde(skip)]
    pub(super) needs_sync: bool,
}

/// What a member on the classic protocol joined with.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ClassicMetadata {
    pub(super) session_timeout_ms: Millis,
    /// At least one protocol, each with its metadata, in order of preference.
    pub(super) protocols: Vec<(String, Bytes)>,
}

/// The memory of a member that has these strings and subscribes to these names.
pub(super) fn member_bytes(strings: [Option<&str>; 5], names: &BTreeSet<String>) -> usize {
    // A member's id and its instance id are each kept in several places.
    let strings = strings.into_iter().flatten().map(|string| 3 * string.len());
    MEMBER_BYTES + strings.chain(names.iter().map(|name| NAME_BYTES + name.len())).sum::<usize>()
}

impl Member {
    pub(super) fn count_bytes(&self, id: &str) -> usize {
        let Self { instance, client, rack, subscription: Subscription { topics, regex }, .. } =
            self;
        let (instance, rack, regex) = (instance.as_deref(), rack.as_deref(), regex.as_deref());
        let protocols = self.classic.iter().flat_map(|classic| &classic.protocols);
        let classic: usize = protocols.map(|(name, it)| NAME_BYTES + name.len() + it.len()).sum();
        classic + member_bytes([Some(id), instance, Some(&client.id), rack, regex], topics)
    }

    pub(super) fn record(&self, id: &str, ctx: &Context) -> Record {
        match ctx.image.level {
            FeatureLevel::V1 => Record::member(ctx.group, id, Some(self)),
            _ => Record::member_v2(ctx.group, id, &(self, &self.assignment_epochs, &self.classic)),
        }
    }

    pub fn decode(value: Option<&[u8]>) -> Result<Option<Self>, Unreadable> {
        if let Some((member, assignment_epochs, classic)) = record::decode_v2(value)? {
            let member = Self { assignment_epochs, classic, ..member };
            let has_protocol = member.classic.as_ref().is_none_or(|it| !it.protocols.is_empty());
            return if has_protocol { Ok(Some(member)) } else { Err(Unreadable) };
        }
        let with_epochs =
            |it: Self| Self { assignment_epochs: AssignmentEpochs::all_in(it.epoch), ..it };
        Ok(record::decode_state(value)?.map(with_epochs))
    }

    /// Whether the member's regex cannot be resolved yet. A member's user is not stored, so a new
    /// coordinator learns the user from the next heartbeat.
    pub(super) fn lacks_user(&self, ctx: &Context) -> bool {
        ctx.authorizer.is_some() && self.subscription.regex.is_some() && self.user.is_none()
    }

    pub(super) fn held(&self) -> impl Iterator<Item = &PartitionId> {
        self.assigned.iter().chain(self.revoking.iter())
    }

    pub(super) fn timeout_ms(&self) -> Millis {
        self.revoke_by.map_or(self.expires_ms, |due| due.min(self.expires_ms))
    }
}
