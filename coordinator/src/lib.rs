//! The group coordinator and the [`transactions`] coordinator, as state machines without I/O or
//! clocks.
//!
//! A [`Coordinator`] holds the groups of one partition of `__consumer_offsets`. A request changes
//! the state at once, and produces records and replies. The caller sends a reply only after its
//! group's earlier records have committed. If a record does not reach the log, the caller drops the
//! coordinator and replays the log.

mod classic;
mod consumer;
mod context;
mod effects;
mod group;
mod offsets;
mod pattern;
mod pending;
mod record;
mod request;
#[cfg(test)]
mod tests;
mod topics_version;
pub mod transactions;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use penstock_config::GroupConfig;
use penstock_core::access::Authorizer;
use penstock_core::metadata::Image;
use penstock_core::{Millis, Now};

use context::Context;
pub use effects::Effects;
use group::{Change, Group};
use pending::PendingOffsets;
use record::{Key, MAX_STORED_BYTES};
pub use record::{Record, Unreadable};
pub use request::*;
use topics_version::TopicsVersion;

pub struct Coordinator {
    config: GroupConfig,
    /// The authorizer, or `None` if ACLs are off.
    authorizer: Option<Authorizer>,
    rng: fastrand::Rng,
    topics_version: TopicsVersion,
    groups: BTreeMap<Arc<str>, Group>,
    timers: BTreeSet<(Millis, Arc<str>)>,
    pending: PendingOffsets,
    next_expiry_ms: Millis,
    effects: Effects,
}

impl Coordinator {
    pub fn new(config: GroupConfig, seed: u64) -> Self {
        let (topics_version, groups, timers, effects) = Default::default();
        Self {
            config,
            authorizer: None,
            rng: fastrand::Rng::with_seed(seed),
            topics_version,
            groups,
            timers,
            pending: PendingOffsets::default(),
            next_expiry_ms: 0,
            effects,
        }
    }

    /// Sets the authorizer, which limits a regex to the topics that the member's user may describe.
    pub fn with_authorizer(self, authorizer: Option<Authorizer>) -> Self {
        Self { authorizer, ..self }
    }

    /// Applies a record of the log. Every record must be replayed before [`start`](Self::start).
    pub fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Unreadable> {
        let (id, change) = match record::decode_key(key).ok_or(Unreadable)? {
            Key::Offset(id, at) => (id, Change::Offset(at, record::decode_offset(value)?)),
            Key::Group(id) => (id, Change::Group(record::decode_state(value)?)),
            Key::Member(id, member) => (id, Change::Member(member, record::decode_state(value)?)),
            Key::PendingOffsets(producer) => {
                self.pending.replay(producer, record::decode_state(value)?);
                return Ok(());
            }
        };
        let group = self.groups.entry(id.clone()).or_default();
        group.replay(change);
        if group.is_dead() {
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

    /// Handles a request. Its one reply comes from [`take_effects`](Self::take_effects), now or
    /// later.
    pub fn handle(&mut self, token: Token, group: &str, request: Request, now: Now, image: &Image) {
        if let Request::List = request {
            let listed = self.groups.iter().map(|(id, group)| group.listing(id)).collect();
            return self.effects.replies.push((token, Ok(Response::Listed(listed))));
        }
        if let Request::WriteTxnMarker(marker) = &request {
            let apply = |group: &str, at, committed| {
                self.groups
                    .entry(group.into())
                    .or_default()
                    .replay(Change::Offset(at, Some(committed)));
            };
            self.pending.end(marker, now.wall_ms, image.level, &mut self.effects.records, apply);
            return self.effects.replies.push((token, Ok(Response::Done)));
        }
        self.with_group(group, now, image, |group, ctx| {
            if let Some(reply) = group.handle(token, request, ctx).transpose() {
                ctx.reply(token, reply);
            }
        });
    }

    fn with_group(
        &mut self,
        id: &str,
        now: Now,
        image: &Image,
        act: impl FnOnce(&mut Group, &mut Context),
    ) {
        let (id, mut group) =
            self.groups.remove_entry(id).unwrap_or_else(|| (id.into(), Group::default()));
        let Self { config, authorizer, rng, effects, topics_version, pending, .. } = self;
        let (version, authorizer) = (topics_version.update(image), authorizer.as_ref());
        act(
            &mut group,
            &mut Context {
                group: &id,
                now,
                image,
                version,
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
        if !group.is_dead() {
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
