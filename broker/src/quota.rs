//! Holds clients to their byte rates. All connections under one quota spend from one [`Throttle`],
//! on whichever shards they are. One that is over it is told for how long, and is not read until then.

use std::rc::Rc;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use penstock_core::Millis;
use penstock_core::access::{Access, Entity, Rate};

use crate::shard::{Env, Origin};
use crate::throttle::Throttle;

/// How often a paused connection looks whether its quota has changed.
const REVIEW_MS: Millis = 1000;

/// A node's throttles. The lock is taken only when a connection's user, client id or quota changes.
#[derive(Debug, Default)]
pub(crate) struct Accounts(Mutex<Book>);

#[derive(Debug, Default)]
struct Book {
    throttles: HashMap<(Rate, Entity, u64), Arc<Throttle>>,
    sweep_above: usize,
}

impl Accounts {
    fn open(&self, key: (Rate, Entity, u64), now_ms: Millis) -> Arc<Throttle> {
        let mut book = self.0.lock().expect("a panic ends the process");
        if book.throttles.len() > book.sweep_above {
            book.throttles.retain(|_, it| Arc::strong_count(it) > 1 || !it.is_rested(now_ms));
            book.sweep_above = 2 * book.throttles.len() + 64;
        }
        book.throttles.entry(key).or_default().clone()
    }
}

/// One connection's. Without quotas it costs one test a request.
#[derive(Default)]
pub(crate) struct Meter(Option<Box<Limited>>);

struct Limited {
    /// What the limits were worked out from.
    basis: (Arc<Access>, Rc<Origin>),
    /// For producing and for fetching, in bytes a second.
    limits: [Option<(u64, Arc<Throttle>)>; 2],
    /// For each limit, whether the connection has been held to it yet.
    has_joined: [bool; 2],
    /// Until when the connection is paused, and when to look again.
    pause: Option<(Millis, Millis)>,
}

impl Meter {
    #[inline]
    fn refresh(&mut self, origin: &Rc<Origin>, env: &Env) -> Option<&mut Limited> {
        let access = &env.view.image.access;
        let is_current =
            |it: &Limited| Arc::ptr_eq(&it.basis.0, access) && Rc::ptr_eq(&it.basis.1, origin);
        if access.quotas.0.is_empty() {
            self.0 = None;
        } else if !self.0.as_deref().is_some_and(is_current) {
            self.0 = Some(Box::new(Limited::new(self.0.take(), origin, env)));
        }
        self.0.as_deref_mut()
    }

    /// In bytes a second.
    pub fn limit(&mut self, rate: Rate, origin: &Rc<Origin>, env: &Env) -> Option<u64> {
        Some(self.refresh(origin, env)?.limits[rate as usize].as_ref()?.0)
    }

    /// Tells whether the connection must first wait for what others under its quota owe. It does so
    /// once, or a client could escape each pause by connecting again.
    #[inline]
    pub fn join(&mut self, rate: Rate, origin: &Rc<Origin>, env: &mut Env) -> bool {
        let Some(limited) = self.refresh(origin, env) else { return false };
        !std::mem::replace(&mut limited.has_joined[rate as usize], true)
            && limited.pause_if_over(rate, env)
    }

    #[inline]
    pub fn spend(&mut self, rate: Rate, bytes: usize, origin: &Rc<Origin>, env: &mut Env) {
        let Some(limited) = self.refresh(origin, env) else { return };
        if let Some((limit, throttle)) =
            limited.limits[rate as usize].as_ref().filter(|_| bytes > 0)
        {
            throttle.spend(bytes, *limit, env.now.steady_ms);
            limited.pause_if_over(rate, env);
        }
    }

    /// What a response tells the client.
    pub fn throttle_ms(&self, now_ms: Millis) -> i32 {
        let pause = self.0.as_ref().and_then(|it| it.pause);
        pause.map_or(0, |pause| pause.0.saturating_sub(now_ms).min(i32::MAX as u64) as i32)
    }

    /// Set while the connection is paused.
    pub fn deadline(&self) -> Option<Millis> {
        Some(self.0.as_ref()?.pause?.1)
    }

    #[inline]
    pub fn tick(&mut self, origin: &Rc<Origin>, env: &Env) {
        let now_ms = env.now.steady_ms;
        if self.deadline().is_some_and(|due| due <= now_ms)
            && let Some(Limited { pause, .. }) = self.refresh(origin, env)
        {
            let until = pause.map(|pause| pause.0).filter(|until| *until > now_ms);
            *pause = until.map(|until| (until, until.min(now_ms + REVIEW_MS)));
        }
    }
}

impl Limited {
    /// A pause ends if the limits have changed.
    fn new(old: Option<Box<Self>>, origin: &Rc<Origin>, env: &Env) -> Self {
        let (access, client_id) =
            (&env.view.image.access, String::from_utf8_lossy(&origin.client_id));
        let user = origin.principal.split_once(':').map_or("", |(_, name)| name);
        let limits = [Rate::ProducedBytes, Rate::FetchedBytes].map(|rate| {
            let (sharers, limit) = access.quotas.of_client(rate, user, &client_id)?;
            Some((limit, env.node.accounts.open((rate, sharers, limit), env.now.steady_ms)))
        });
        let rates =
            |limits: &[Option<(u64, _)>; 2]| limits.each_ref().map(|it| Some(it.as_ref()?.0));
        let old = old.filter(|old| rates(&old.limits) == rates(&limits));
        let (has_joined, pause) = old.map(|old| (old.has_joined, old.pause)).unwrap_or_default();
        Self { basis: (access.clone(), origin.clone()), limits, has_joined, pause }
    }

    /// Tells whether the pause has grown.
    fn pause_if_over(&mut self, rate: Rate, env: &mut Env) -> bool {
        let now_ms = env.now.steady_ms;
        let before = self.pause.map_or(now_ms, |pause| pause.0.max(now_ms));
        let limit = self.limits[rate as usize].as_ref();
        let Some(until) = limit.and_then(|it| it.1.closed_until(before)) else { return false };
        env.counts.events.throttled_ms += until - before;
        self.pause = Some((until, until.min(now_ms + REVIEW_MS)));
        true
    }
}
