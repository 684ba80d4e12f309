//! The group coordinator and the [`transactions`] coordinator, as state machines without I/O or
//! clocks.
//!
//! A [`Coordinator`] holds the groups of one partition of `__consumer_offsets`. A request changes
//! the state at once, and produces records and replies. The caller sends a reply only after its
//! group's earlier records have committed. If a record does not reach the log, the caller drops the
//! coordinator and replays the log.
//!
//! No call does work that grows with the number of groups or topics. Listings come in pages, timers
//! and expiry run in pieces, and a large target assignment is a [`Job`] for a worker thread.

mod classic;
mod consumer;
mod context;
mod effects;
mod group;
mod memory;
mod offsets;
mod pattern;
mod pending;
mod record;
mod request;
pub mod share;
#[cfg(test)]
mod tests;
mod topics_version;
pub mod transactions;
pub mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use penstock_config::GroupConfig;
use penstock_core::access::Authorizer;
use penstock_core::metadata::Image;
use penstock_core::{Millis, Now, ProducerId};

pub use consumer::{Job, Priority};
use context::Context;
pub use effects::Effects;
use group::{Change, Group};
use memory::Account;
pub use memory::{Memory, Usage};
pub use pattern::Pattern;
use pending::PendingOffsets;
use record::Key;
pub use record::{Record, Unreadable};
pub use request::*;
use topics_version::TopicsVersion;
use work::{PIECE, Work};

pub struct Coordinator {
    config: GroupConfig,
    /// The authorizer, or `None` if ACLs are off.
    authorizer: Option<Arc<Authorizer>>,
    rng: fastrand::Rng,
    topics_version: TopicsVersion,
    groups: BTreeMap<Arc<str>, Group>,
    timers: BTreeSet<(Millis, Arc<str>)>,
    pending: PendingOffsets,
    /// The bytes that the account of offsets has for `pending`.
    pending_bytes: usize,
    group_memory: Account,
    offset_memory: Account,
    /// The groups whose jobs wait for a worker thread, by priority and then in order of arrival.
    jobs: BTreeMap<(Priority, u64), Arc<str>>,
    jobs_queued: u64,
    /// The group whose job a worker thread has.
    running: Option<Arc<str>>,
    inline_work: Work,
    next_expiry_ms: Millis,
    expiry: Expiry,
    effects: Effects,
}

/// Where the next piece of the expiry check starts.
enum Expiry {
    /// A group, and one of its offsets if the group has been begun.
    Groups(Arc<str>, Option<NamedPartition>),
    Producers(ProducerId),
}

impl Default for Expiry {
    fn default() -> Self {
        Self::Groups("".into(), None)
    }
}

impl Coordinator {
    pub fn new(config: GroupConfig, memory: &Memory, seed: u64) -> Self {
        let (topics_version, groups, timers, effects) = Default::default();
        let (group_bytes, offset_bytes) = (config.group_memory_bytes, config.offset_memory_bytes);
        Self {
            config,
            authorizer: None,
            rng: fastrand::Rng::with_seed(seed),
            topics_version,
            groups,
            timers,
            pending: PendingOffsets::default(),
            pending_bytes: 0,
            group_memory: Account::new(&memory.groups, "group.memory.max.bytes", group_bytes),
            offset_memory: Account::new(&memory.offsets, "offsets.memory.max.bytes", offset_bytes),
            jobs: BTreeMap::new(),
            jobs_queued: 0,
            running: None,
            inline_work: PIECE,
            next_expiry_ms: 0,
            expiry: Expiry::default(),
            effects,
        }
    }

    /// Sets the authorizer, which limits a regex to the topics that the member's user may describe.
    pub fn with_authorizer(self, authorizer: Option<Authorizer>) -> Self {
        Self { authorizer: authorizer.map(Arc::new), ..self }
    }

    /// Applies a record of the log. Every record must be replayed before [`start`](Self::start).
    pub fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Unreadable> {
        let (id, change) = match record::decode_key(key).ok_or(Unreadable)? {
            Key::Offset(id, at) => (id, Change::Offset(at, record::decode_offset(value)?)),
            Key::Group(id) => (id, Change::Group(record::decode_state(value)?)),
            Key::Member(id, member) => {
                (id, Change::Member(member, consumer::Member::decode(value)?))
            }
            Key::ShareGroup(id) => {
                (id, Change::Share(share::Change::Group(record::decode_state(value)?)))
            }
            Key::ShareMember(id, member) => {
                (id, Change::Share(share::Change::Member(member, record::decode_state(value)?)))
            }
            Key::SharePartition(id, at) => {
                (id, Change::Share(share::Change::Partition(at, record::decode_state(value)?)))
            }
            Key::PendingOffsets(producer) => {
                self.pending.replay(producer, record::decode_state(value)?);
                return Ok(());
            }
        };
        let group = self.groups.entry(id.clone()).or_default();
        group.replay(&id, change);
        if group.is_dead() {
            self.groups.remove(&id);
        }
        Ok(())
    }

    /// Gives every member a fresh session, so that a change of coordinator causes no rebalance.
    /// Like a replay, this takes time in proportion to the state, so a worker thread does it.
    pub fn start(&mut self, now: Now, image: &Image) {
        self.next_expiry_ms = now.steady_ms + self.config.expiry_check_interval_ms;
        for id in self.groups.keys().cloned().collect::<Vec<_>>() {
            self.with_group(&id, now, image, Group::resume);
        }
        self.count_pending_bytes();
        (self.group_memory.is_loading, self.offset_memory.is_loading) = (false, false);
        self.effects.work = 0;
    }

    /// Handles a request. Its one reply comes from [`take_effects`](Self::take_effects), now or
    /// later.
    pub fn handle(&mut self, token: Token, group: &str, request: Request, now: Now, image: &Image) {
        match request {
            Request::List { from } => {
                let page = self.list(&from);
                self.effects.replies.push((token, Ok(Response::Listed(page))));
            }
            Request::WriteTxnMarker(marker) => {
                let (mut changed, records) =
                    (BTreeSet::<Arc<str>>::new(), &mut self.effects.records);
                self.pending.end(
                    &marker,
                    now.wall_ms,
                    image.level,
                    records,
                    |id, at, committed| {
                        let group = self.groups.entry(id.into()).or_default();
                        group.replay(id, Change::Offset(at, Some(committed)));
                        changed.extend((!changed.contains(id)).then(|| id.into()));
                    },
                );
                self.count_pending_bytes();
                changed.iter().for_each(|id| self.with_group(id, now, image, |_, _| {}));
                self.effects.replies.push((token, Ok(Response::Done)));
            }
            request => self.with_group(group, now, image, |group, ctx| {
                if let Some(reply) = group.handle(token, request, ctx).transpose() {
                    ctx.reply(token, reply);
                }
            }),
        }
    }

    fn groups_from(&self, id: &str) -> impl Iterator<Item = (&Arc<str>, &Group)> + use<'_> {
        self.groups.range::<str, _>((Bound::Included(id), Bound::Unbounded))
    }

    fn list(&mut self, from: &str) -> Page<Listing> {
        let (mut page, mut work) = (Page { items: Vec::new(), next: None }, 0);
        for (id, group) in self.groups_from(from) {
            if work >= PIECE {
                page.next = Some(id.to_string());
                break;
            }
            work += group.listing_work(id);
            page.items.push(group.listing(id));
        }
        self.effects.work += work;
        page
    }

    /// Runs `act` on a group, and then updates the timers, the queue of jobs and the accounts.
    fn with_group<T>(
        &mut self,
        id: &str,
        now: Now,
        image: &Image,
        act: impl FnOnce(&mut Group, &mut Context) -> T,
    ) -> T {
        let (id, mut group) =
            self.groups.remove_entry(id).unwrap_or_else(|| (id.into(), Group::default()));
        let version = self.topics_version.update(image);
        let ctx = &mut Context {
            group: &id,
            now,
            image: self.topics_version.image(),
            version,
            config: &self.config,
            authorizer: self.authorizer.as_ref(),
            inline_work: self.inline_work,
            group_memory: &mut self.group_memory,
            offset_memory: &mut self.offset_memory,
            rng: &mut self.rng,
            pending: &mut self.pending,
            effects: &mut self.effects,
        };
        let outcome = act(&mut group, ctx);
        group.count_bytes(ctx);
        self.count_pending_bytes();
        self.effects.work += 2;
        if let Some(cause) = self.group_memory.refusal.take().or(self.offset_memory.refusal.take())
        {
            let shown = id.escape_debug().take(255).collect::<String>();
            self.effects.refusal = Some(format!("group {shown} is refused memory: {cause}"));
        }
        let due = group.deadline();
        if due != group.timer {
            std::mem::replace(&mut group.timer, due)
                .map(|old| self.timers.remove(&(old, id.clone())));
            self.timers.extend(due.map(|due| (due, id.clone())));
        }
        let priority = group.job_priority();
        if priority != group.queued.map(|key| key.0) {
            self.jobs_queued += 1;
            let key = priority.map(|priority| (priority, self.jobs_queued));
            std::mem::replace(&mut group.queued, key).map(|old| self.jobs.remove(&old));
            self.jobs.extend(key.map(|key| (key, id.clone())));
        }
        if !group.is_dead() {
            self.groups.insert(id, group);
        }
        outcome
    }

    fn count_pending_bytes(&mut self) {
        let before = std::mem::replace(&mut self.pending_bytes, self.pending.bytes());
        self.offset_memory.resize(before, self.pending_bytes);
    }

    /// The priority of the job that [`Self::take_job`] would return.
    pub fn next_job(&self) -> Option<Priority> {
        self.jobs.keys().next().filter(|_| self.running.is_none()).map(|key| key.0)
    }

    /// The next job to [run](Job::run). There is no other until [`Self::job_returned`] has it back.
    pub fn take_job(&mut self) -> Option<Box<Job>> {
        self.next_job()?;
        let (_, id) = self.jobs.pop_first()?;
        let group = self.groups.get_mut(&id).expect("a group in the queue has members");
        (self.running, group.queued) = (Some(id), None);
        group.take_job()
    }

    pub fn job_returned(&mut self, job: Box<Job>, now: Now, image: &Image) {
        let id = self.running.take().expect("the job was taken");
        self.with_group(&id, now, image, |group, ctx| group.job_returned(job, ctx));
    }

    /// When [`Self::tick`] next has work, which is at once if its last call left some.
    pub fn next_deadline(&self) -> Millis {
        self.timers.first().map_or(Millis::MAX, |timer| timer.0).min(self.next_expiry_ms)
    }

    /// Does a piece of the work that is due.
    pub fn tick(&mut self, now: Now, image: &Image) {
        let end = self.effects.progress() + PIECE;
        let due = self.timers.iter().take(PIECE).take_while(|timer| timer.0 <= now.steady_ms);
        for id in due.map(|timer| timer.1.clone()).collect::<Vec<_>>() {
            self.with_group(&id, now, image, Group::tick);
            if self.effects.progress() >= end {
                return;
            }
        }
        while self.next_expiry_ms <= now.steady_ms && self.effects.progress() < end {
            self.expiry = self.expire(now, image).unwrap_or_else(|| {
                self.next_expiry_ms = now.steady_ms + self.config.expiry_check_interval_ms;
                Expiry::default()
            });
        }
    }

    /// Takes one step of the expiry check, and returns the next, unless the check is complete.
    fn expire(&mut self, now: Now, image: &Image) -> Option<Expiry> {
        match std::mem::take(&mut self.expiry) {
            Expiry::Groups(from, offset) => {
                let mut ids = self.groups_from(&from).map(|(id, _)| id.clone());
                let ([id, after], producers) = ([ids.next(), ids.next()], ProducerId(i64::MIN));
                drop(ids);
                let offset = offset.filter(|_| id.as_ref() == Some(&from));
                let rest = id.and_then(|id| {
                    let next = self.with_group(&id, now, image, |it, ctx| it.expire(offset, ctx));
                    next.map(|offset| Expiry::Groups(id, Some(offset)))
                });
                let next_group = after.map(|id| Expiry::Groups(id, None));
                Some(rest.or(next_group).unwrap_or(Expiry::Producers(producers)))
            }
            Expiry::Producers(from) => {
                let (kept_ms, records) =
                    (self.config.offsets_retention_ms, &mut self.effects.records);
                let next = self.pending.expire(from, now.wall_ms, kept_ms, records);
                self.effects.work += work::for_scan(PIECE);
                self.count_pending_bytes();
                next.map(Expiry::Producers)
            }
        }
    }

    pub fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.effects)
    }
}
