//! Holds clients to their quotas. All connections under one quota spend from one
//! [`Throttle`], whichever shards they are on. A connection that is over its quota is told for how
//! long, and is not read until then.

use std::rc::Rc;
use std::sync::Arc;

use penstock_core::Millis;
use penstock_core::access::{Access, QuotaType};

use super::{Context, RequestContext};
use crate::throttle::Throttle;

/// How often a paused connection looks whether its quota has changed.
const RECHECK_MS: Millis = 1000;

/// One connection's quotas. If the cluster has none, this costs one test for each request.
#[derive(Default)]
pub(crate) struct ConnectionQuota(Option<Box<Limited>>);

struct Limited {
    /// The quotas and the client that the limits were worked out from.
    basis: (Arc<Access>, Rc<RequestContext>),
    /// The limit of each [`QuotaType`], as it is stored.
    limits: [Option<(u64, Arc<Throttle>)>; QuotaType::ALL.len()],
    /// For the two byte rates, whether the connection has been held to it yet.
    has_joined: [bool; 2],
    /// Until when the connection is paused, and when to look again.
    pause: Option<(Millis, Millis)>,
}

impl ConnectionQuota {
    #[inline]
    fn refresh(&mut self, client: &Rc<RequestContext>, ctx: &Context) -> Option<&mut Limited> {
        let access = &ctx.view.image.access;
        let is_current =
            |it: &Limited| Arc::ptr_eq(&it.basis.0, access) && Rc::ptr_eq(&it.basis.1, client);
        if access.quotas.0.is_empty() {
            self.0 = None;
        } else if !self.0.as_deref().is_some_and(is_current) {
            self.0 = Some(Box::new(Limited::new(self.0.take(), client, ctx)));
        }
        self.0.as_deref_mut()
    }

    /// The limit, in bytes a second.
    pub fn limit(
        &mut self,
        rate: QuotaType,
        client: &Rc<RequestContext>,
        ctx: &Context,
    ) -> Option<u64> {
        Some(self.refresh(client, ctx)?.limits[rate as usize].as_ref()?.0)
    }

    /// Returns true if the connection must first wait for what other connections under its quota
    /// owe. Without this wait on its first request, a client could escape throttling by
    /// reconnecting.
    #[inline]
    pub fn join(
        &mut self,
        rate: QuotaType,
        client: &Rc<RequestContext>,
        ctx: &mut Context,
    ) -> bool {
        let Some(limited) = self.refresh(client, ctx) else { return false };
        !std::mem::replace(&mut limited.has_joined[rate as usize], true)
            && limited.pause_if_over(rate, ctx)
    }

    #[inline]
    pub fn spend(
        &mut self,
        rate: QuotaType,
        bytes: usize,
        client: &Rc<RequestContext>,
        ctx: &mut Context,
    ) {
        let Some(limited) = self.refresh(client, ctx) else { return };
        if let Some((limit, throttle)) =
            limited.limits[rate as usize].as_ref().filter(|_| bytes > 0)
        {
            throttle.spend(bytes, *limit, ctx.now.steady_ms);
            limited.pause_if_over(rate, ctx);
        }
    }

    /// Charges the handling of a request or a response to the request time quota. The turn's time is
    /// known only at its end, so a pause is for what earlier turns have cost.
    #[inline]
    pub fn spend_time(&mut self, bytes: usize, client: &Rc<RequestContext>, ctx: &mut Context) {
        const RATE: QuotaType = QuotaType::RequestTime;
        let Some(limited) = self.refresh(client, ctx) else { return };
        if let Some((limit, throttle)) = &limited.limits[RATE as usize] {
            ctx.request_time.charge(bytes, RATE.value(*limit), throttle);
            limited.pause_if_over(RATE, ctx);
        }
    }

    /// The throttle time of a response that has spent from the mutation quota. The connection is
    /// paused only if its requests cannot be refused.
    pub fn after_mutation(
        &mut self,
        may_refuse: bool,
        client: &Rc<RequestContext>,
        ctx: &mut Context,
    ) -> i32 {
        let now_ms = ctx.now.steady_ms;
        let Some(limited) = self.refresh(client, ctx) else { return 0 };
        if !may_refuse {
            limited.pause_if_over(QuotaType::Mutations, ctx);
        }
        let limit = limited.limits[QuotaType::Mutations as usize].as_ref();
        let until = limit.and_then(|(_, throttle)| throttle.closed_until(now_ms));
        until.map_or(0, |until| (until - now_ms).min(i32::MAX as u64) as i32)
    }

    /// The throttle time that a response reports.
    pub fn throttle_ms(&self, now_ms: Millis) -> i32 {
        let pause = self.0.as_ref().and_then(|it| it.pause);
        pause.map_or(0, |pause| pause.0.saturating_sub(now_ms).min(i32::MAX as u64) as i32)
    }

    /// When to look at the connection again, if it is paused.
    pub fn deadline(&self) -> Option<Millis> {
        Some(self.0.as_ref()?.pause?.1)
    }

    #[inline]
    pub fn tick(&mut self, client: &Rc<RequestContext>, ctx: &Context) {
        let now_ms = ctx.now.steady_ms;
        if self.deadline().is_some_and(|due| due <= now_ms)
            && let Some(Limited { pause, .. }) = self.refresh(client, ctx)
        {
            let until = pause.map(|pause| pause.0).filter(|until| *until > now_ms);
            *pause = until.map(|until| (until, until.min(now_ms + RECHECK_MS)));
        }
    }
}

impl Context {
    /// A client's limit as it is stored, and the throttle that it shares under that quota.
    pub fn quota_of(
        &self,
        rate: QuotaType,
        client: &RequestContext,
    ) -> Option<(u64, Arc<Throttle>)> {
        let user = client.principal.split_once(':').map_or("", |(_, name)| name);
        let client_id = String::from_utf8_lossy(&client.client_id);
        let (sharers, limit) = self.view.image.access.quotas.of_client(rate, user, &client_id)?;
        Some((limit, self.node.quotas.throttle((rate, sharers, limit), self.now.steady_ms)))
    }
}

impl Limited {
    /// The pause of `old` carries over, unless the limits have changed.
    fn new(old: Option<Box<Self>>, client: &Rc<RequestContext>, ctx: &Context) -> Self {
        let access = &ctx.view.image.access;
        let limits = QuotaType::ALL.map(|rate| ctx.quota_of(rate, client));
        let rates = |limits: &[Option<(u64, _)>; QuotaType::ALL.len()]| {
            limits.each_ref().map(|it| Some(it.as_ref()?.0))
        };
        let old = old.filter(|old| rates(&old.limits) == rates(&limits));
        let (has_joined, pause) = old.map(|old| (old.has_joined, old.pause)).unwrap_or_default();
        Self { basis: (access.clone(), client.clone()), limits, has_joined, pause }
    }

    /// Returns true if the pause has grown.
    fn pause_if_over(&mut self, rate: QuotaType, ctx: &mut Context) -> bool {
        let now_ms = ctx.now.steady_ms;
        let before = self.pause.map_or(now_ms, |pause| pause.0.max(now_ms));
        let limit = self.limits[rate as usize].as_ref();
        let Some(until) = limit.and_then(|it| it.1.closed_until(before)) else { return false };
        ctx.counts.events.throttled_ms += until - before;
        self.pause = Some((until, until.min(now_ms + RECHECK_MS)));
        true
    }
}
