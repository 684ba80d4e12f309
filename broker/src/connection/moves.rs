//! Moves a connection to another shard: to the owner of all the partitions that it uses, so that its
//! requests cross no cores, or else away from a shard that is much busier than another.
//!
//! A connection moves only while it has no request in flight, so its requests keep their order.

use std::net::SocketAddr;
use std::rc::Rc;

use bytes::Bytes;
use penstock_core::Millis;
use penstock_protocol::ConnectionId;

use super::{Connection, SaslSession, Unsent};
use crate::api::fetch::{ConnectionFetches, Session};
use crate::api::share::{ShareFetches, ShareSession};
use crate::context::{Context, RequestContext};
use crate::load::{self, Load, REQUEST, Work, percent};
use crate::message::Recipient;
use crate::metrics::Micros;
use crate::node::ConnectionNumber;
use crate::outbox::Asked;
use crate::view::ShardId;

/// After this many requests in a row for one shard's partitions, a connection belongs there.
const STREAK: u32 = 16;
/// If the connection has used another shard before, the streak must also span this many windows, since
/// a client sends its partitions' requests in bursts.
const STREAK_WINDOWS: u64 = 4;
/// A connection joins its partitions' shard if that leaves the shard below this load.
const COMFORTABLE: Load = percent(70);
/// Above this load, a shard gives up even the connections that belong to it.
const OVERLOADED: Load = percent(85);
/// A smaller difference between two shards is not worth a move.
const LEAST_GAP: Load = percent(3);
/// After a move, a connection stays for this many windows, unless it moves to its partitions.
const SETTLING_WINDOWS: u64 = 20;

/// Which shards a connection uses, and how much work it makes.
#[derive(Default)]
pub(super) struct Usage {
    /// The shard that the latest requests were for, and how many in a row.
    streak: Option<(ShardId, u32)>,
    /// The first window in which that streak counts.
    streak_from: u64,
    /// The work in the shard's window with this number, and in the window before.
    window: u64,
    work: Work,
    last_work: Work,
    /// The first windows in which a move to the partitions, and a move for balance, may be made.
    follow_from: u64,
    balance_from: u64,
    /// In how many windows the connection has worked for several shards.
    spread_windows: u64,
    /// The connection stays until this time, since its shard holds back some of its batches.
    pinned_until_ms: Millis,
}

/// A connection's state, on its way to another shard.
pub struct MovedConnection {
    peer: SocketAddr,
    number: ConnectionNumber,
    listener: usize,
    client: RequestContext,
    sasl: SaslSession,
    held: Option<(Bytes, Micros)>,
    unsent: Unsent,
    session: Session,
    share_session: Option<Box<ShareSession>>,
    was_redirected_blindly: bool,
    home: Option<ShardId>,
}

impl Usage {
    /// Notes which shards the request that has just started has asked.
    pub fn asked(&mut self, ctx: &Context) {
        let asked = ctx.out.asked;
        match (asked, &mut self.streak) {
            (Asked::Nobody, _) => {}
            (Asked::One(shard), None) => self.streak = Some((shard, 1)),
            (Asked::One(shard), Some((last, count))) if shard == *last => {
                *count = STREAK.min(*count + 1)
            }
            (_, streak) => {
                *streak = Some(if let Asked::One(shard) = asked { (shard, 1) } else { (0, 0) });
                self.streak_from = ctx.load.window + STREAK_WINDOWS;
            }
        }
    }

    /// The shard that the connection belongs to, if any.
    fn home(&self) -> Option<ShardId> {
        let (shard, count) = self.streak?;
        (count == STREAK && self.window >= self.streak_from).then_some(shard)
    }

    /// Counts a request that has this many bytes of records.
    pub fn count(&mut self, bytes: usize, ctx: &mut Context) {
        if self.window != ctx.load.window {
            self.last_work = if self.window + 1 == ctx.load.window { self.work } else { 0 };
            (self.window, self.work) = (ctx.load.window, 0);
            self.spread_windows += u64::from(self.home().is_none());
        }
        // A request takes a receive and a send, and each byte costs half of what appending it does.
        let work = 2 * REQUEST + bytes as Work / 2;
        self.work += work;
        match self.home() == Some(ctx.out.shard) {
            true => ctx.load.add(work),
            false => ctx.load.add_fixed(work),
        }
    }

    /// The shard that the connection should move to, if any. Call this after [`count`](Self::count).
    #[inline]
    pub fn destination(&mut self, ctx: &Context) -> Option<ShardId> {
        let is_away = self.home().is_some_and(|home| home != ctx.out.shard);
        let due = if is_away { self.follow_from.min(self.balance_from) } else { self.balance_from };
        if due > self.window { None } else { self.choose(ctx) }
    }

    #[cold]
    fn choose(&mut self, ctx: &Context) -> Option<ShardId> {
        let (me, loads, next) = (ctx.out.shard, &ctx.node.loads, self.window + 1);
        let home = self.home();
        let may_balance = self.balance_from <= self.window;
        self.balance_from = self.balance_from.max(next);
        if home.is_some_and(|home| home != me) {
            self.follow_from = next;
        }
        if !ctx.node.config.balances_shards || ctx.now.steady_ms <= self.pinned_until_ms {
            return None;
        }
        let (mine, share) =
            (loads.get(me), load::share(ctx.load.last.0, self.last_work, ctx.load.last.1));
        // If replicas have left this shard to make room for the connection, it must not follow them.
        let limit =
            if self.spread_windows > SETTLING_WINDOWS { mine } else { mine.max(COMFORTABLE) };
        let to = match home {
            Some(home) if home != me && loads.get(home) + share <= limit => home,
            _ if !may_balance || share == 0 || (home == Some(me) && mine < OVERLOADED) => {
                return None;
            }
            _ => Some(loads.idlest(me, &ctx.node.numa_nodes))
                .filter(|to| evens_out(mine, loads.get(*to), share))?,
        };
        loads.transfer(me, to, share);
        Some(to)
    }
}

/// `share` is an estimate, so the gap must be well above it.
fn evens_out(from: Load, to: Load, share: Load) -> bool {
    from.saturating_sub(to) > share / 2 * 3 + (from / 5).max(LEAST_GAP)
}

impl Connection {
    /// Keeps the connection here if the shard has recorded a rejection since it had `recorded_before`.
    /// Only this shard can hold back the batches behind the rejected one.
    pub(super) fn stay_if_rejected(&mut self, recorded_before: u64, ctx: &Context) {
        if ctx.connection_rejections.recorded != recorded_before {
            self.usage.pinned_until_ms = ctx.connection_rejections.expiry_ms(ctx.now.steady_ms);
            self.destination = None;
        }
    }

    pub(super) fn leave(self, ctx: &mut Context) -> MovedConnection {
        MovedConnection {
            peer: self.peer,
            number: self.connection_number,
            listener: self.listener,
            client: Rc::unwrap_or_clone(self.client),
            sasl: self.sasl,
            held: self.held,
            unsent: self.unsent,
            session: self.fetches.suspend(self.id, ctx),
            share_session: self
                .shares
                .suspend(ctx.out.reply_to(Recipient::Connection(self.id), 0), ctx),
            was_redirected_blindly: self.was_redirected_blindly,
            home: self.usage.home(),
        }
    }

    pub(super) fn arrive(id: ConnectionId, moved: MovedConnection, ctx: &Context) -> Self {
        let window = ctx.load.window;
        let usage = Usage {
            streak: Some(moved.home.map_or((ctx.out.shard, 0), |home| (home, STREAK))),
            streak_from: if moved.home.is_some() { 0 } else { window + STREAK_WINDOWS },
            // A connection that has left its partitions' shard must show its load before it returns.
            follow_from: if moved.home == Some(ctx.out.shard) { 0 } else { window + 2 },
            balance_from: window + SETTLING_WINDOWS,
            ..Usage::default()
        };
        Self {
            client: Rc::new(moved.client),
            sasl: moved.sasl,
            held: moved.held,
            unsent: moved.unsent,
            fetches: ConnectionFetches::new(moved.number, moved.session),
            shares: ShareFetches::new(moved.share_session),
            was_redirected_blindly: moved.was_redirected_blindly,
            usage,
            ..Self::new(id, moved.listener, moved.peer, moved.number, ctx)
        }
    }
}
