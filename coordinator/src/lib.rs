//! Consumer groups and [`transactions`] as plain state machines: no I/O and no clocks.
//!
//! A [`Coordinator`] holds the groups of one partition of `__consumer_offsets`. A request changes
//! its state at once and leaves records and replies. Its owner sends a reply only when every record
//! before it has committed, and if one fails, throws the coordinator away and replays the log.

mod catalogue;
mod classic;
mod consumer;
mod group;
mod offsets;
mod pattern;
mod pending;
mod record;
mod request;
#[cfg(test)]
mod tests;
pub mod transactions;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use penstock_config::GroupConfig;
use penstock_core::access::Authorizer;
use penstock_core::metadata::Image;
use penstock_core::{ApiError, ErrorCode, Millis, Now};

pub use record::{Record, Unreadable};
pub use request::*;

use catalogue::Catalogue;
use group::Group;
use pending::Pending;
use record::Stored;

/// The most that one commit, one classic group's members, or its assignment may take up in the log.
const MAX_STORED_BYTES: usize = 16 << 20;

/// Names a request, so that its reply can be told from others.
pub type Token = u64;
pub type Reply = Result<Response, ApiError>;

#[derive(Default)]
pub struct Effects {
    /// To be appended in order.
    pub records: Vec<Record>,
    pub replies: Vec<(Token, Reply)>,
    pub markers: Vec<transactions::TxnMarker>,
}

pub struct Coordinator {
    config: GroupConfig,
    /// `None` if ACLs are off.
    authorizer: Option<Authorizer>,
    rng: fastrand::Rng,
    catalogue: Catalogue,
    groups: BTreeMap<Arc<str>, Group>,
    timers: BTreeSet<(Millis, Arc<str>)>,
    pending: Pending,
    next_expiry_ms: Millis,
    effects: Effects,
}

/// What one group sees while it acts.
struct Turn<'a> {
    group: &'a str,
    now: Now,
    image: &'a Image,
    /// Of the image's topics and ACLs, by the [`Catalogue`].
    edition: u64,
    config: &'a GroupConfig,
    authorizer: Option<&'a Authorizer>,
    rng: &'a mut fastrand::Rng,
    pending: &'a mut Pending,
    effects: &'a mut Effects,
}

impl Turn<'_> {
    fn reply(&mut self, token: Token, reply: Reply) {
        self.effects.replies.push((token, reply));
    }

    fn refuse(&mut self, token: Option<Token>, code: ErrorCode) {
        self.effects.replies.extend(token.map(|token| (token, Err(refusal(code)))));
    }

    fn new_member_id(&mut self, prefix: &str) -> String {
        let prefix = &prefix[..prefix.floor_char_boundary(200)];
        format!("{prefix}-{}", penstock_core::Uuid::random(self.rng))
    }
}

/// For the codes that are part of the protocol's ordinary course, and say all there is to say.
fn refusal(code: ErrorCode) -> ApiError {
    code.because(format!("{code:?}"))
}

impl Coordinator {
    pub fn new(config: GroupConfig, seed: u64) -> Self {
        let (catalogue, groups, timers, effects) = Default::default();
        Self {
            config,
            authorizer: None,
            rng: fastrand::Rng::with_seed(seed),
            catalogue,
            groups,
            timers,
            pending: Pending::default(),
            next_expiry_ms: 0,
            effects,
        }
    }

    /// With an authorizer, a pattern matches only the topics that its member's user may describe.
    pub fn with_authorizer(self, authorizer: Option<Authorizer>) -> Self {
        Self { authorizer, ..self }
    }

    /// Takes in a record of the log. All come before [`start`](Self::start).
    pub fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Unreadable> {
        let (id, change) = match record::decode(key, value)? {
            Stored::Group(id, change) => (id, *change),
            Stored::Stake(producer, stake) => {
                self.pending.replay(producer, stake);
                return Ok(());
            }
        };
        let group = self.groups.entry(id.clone()).or_default();
        group.replay(change);
        if group.is_void() {
            self.groups.remove(&id);
        }
        Ok(())
    }

    /// Gives every member a fresh session, so that a change of coordinator causes no rebalance.
    pub fn start(&mut self, now: Now, image: &Image) {
        self.next_expiry_ms = now.steady_ms + self.config.expiry_check_interval_ms;
        for id in self.groups.keys().cloned().collect::<Vec<_>>() {
            self.with_group(&id, now, image, Group::resume);
        }
    }

    /// The reply comes through [`take_effects`](Self::take_effects), now or later, and only once.
    pub fn handle(&mut self, token: Token, group: &str, request: Request, now: Now, image: &Image) {
        if let Request::List = request {
            let listed = self.groups.iter().map(|(id, group)| group.listing(id)).collect();
            return self.effects.replies.push((token, Ok(Response::Listed(listed))));
        }
        if let Request::Mark(marker) = &request {
            let apply = |group: &str, at, committed| {
                self.groups
                    .entry(group.into())
                    .or_default()
                    .replay(record::Change::Offset(at, Some(committed)));
            };
            self.pending.end(marker, now.wall_ms, image.level, &mut self.effects.records, apply);
            return self.effects.replies.push((token, Ok(Response::Done)));
        }
        self.with_group(group, now, image, |group, turn| {
            if let Some(reply) = group.handle(token, request, turn).transpose() {
                turn.reply(token, reply);
            }
        });
    }

    fn with_group(
        &mut self,
        id: &str,
        now: Now,
        image: &Image,
        act: impl FnOnce(&mut Group, &mut Turn),
    ) {
        let (id, mut group) =
            self.groups.remove_entry(id).unwrap_or_else(|| (id.into(), Group::default()));
        let Self { config, authorizer, rng, effects, catalogue, pending, .. } = self;
        let (edition, authorizer) = (catalogue.edition(image), authorizer.as_ref());
        act(
            &mut group,
            &mut Turn {
                group: &id,
                now,
                image,
                edition,
                config,
                authorizer,
                rng,
                pending,
                effects,
            },
        );
        let due = group.deadline();
        if due != group.timer {
            std::mem::replace(&mut group.timer, due)
                .map(|old| self.timers.remove(&(old, id.clone())));
            self.timers.extend(due.map(|due| (due, id.clone())));
        }
        if !group.is_void() {
            self.groups.insert(id, group);
        }
    }

    pub fn next_deadline(&self) -> Millis {
        self.timers.first().map_or(Millis::MAX, |timer| timer.0).min(self.next_expiry_ms)
    }

    pub fn tick(&mut self, now: Now, image: &Image) {
        let due = self.timers.iter().take_while(|timer| timer.0 <= now.steady_ms);
        for id in due.map(|timer| timer.1.clone()).collect::<Vec<_>>() {
            self.with_group(&id, now, image, Group::tick);
        }
        if self.next_expiry_ms <= now.steady_ms {
            self.next_expiry_ms = now.steady_ms + self.config.expiry_check_interval_ms;
            for id in self.groups.keys().cloned().collect::<Vec<_>>() {
                self.with_group(&id, now, image, Group::expire);
            }
            self.pending.expire(
                now.wall_ms,
                self.config.offsets_retention_ms,
                &mut self.effects.records,
            );
        }
    }

    pub fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.effects)
    }
}
