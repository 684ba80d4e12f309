//! Holds back the copying that a reassignment causes, on the leader that sends and on the new replica
//! that fetches. The node's [pacer](crate::pacer) decides for how long.

use std::ops::Range;

use penstock_core::{Millis, NodeId, Offset};

use super::Replica;
use crate::context::Context;
use crate::message::Read;
use crate::pacer::{Direction, Pace};

impl Replica {
    /// The pace of the copy to `broker`, which lacks the offsets `left`. `None` is full speed.
    fn reassignment_pace(
        &mut self,
        broker: NodeId,
        left: Range<Offset>,
        ctx: &Context,
    ) -> Option<Pace> {
        let direction = if broker == ctx.me() { Direction::Fetched } else { Direction::Sent };
        let pace = match self.state.throttle {
            Some(rate) => Pace::Throttled(direction, rate.get()),
            None => ctx.view.dynamic.reassignments_yield.then_some(Pace::Yielding)?,
        };
        let at = self.backlogs.iter().position(|it| it.0 == broker).unwrap_or_else(|| {
            self.backlogs.push((broker, Default::default()));
            self.backlogs.len() - 1
        });
        let start = self.log()?.start();
        self.backlogs[at].1.pace(pace, start, left)
    }

    /// The pace of a read, if it is by a follower that a reassignment is adding.
    #[inline]
    pub(super) fn pace_of_read(&mut self, read: &Read, ctx: &Context) -> Option<Pace> {
        let (follower, _) = read.follower.filter(|it| self.state.is_copying_to(it.0))?;
        self.reassignment_pace(follower, read.position.offset..self.log()?.end(), ctx)
    }

    /// Until when a reassignment holds back a read.
    #[inline]
    pub(super) fn read_paced_until(&mut self, read: &Read, ctx: &Context) -> Option<Millis> {
        ctx.node.pacer.closed_until(self.pace_of_read(read, ctx)?, ctx.now.steady_ms)
    }

    /// The pace of this replica's own fetches, if a reassignment is adding it.
    #[inline]
    pub(super) fn pace_of_fetch(&mut self, ctx: &Context) -> Option<Pace> {
        if !self.state.is_copying_to(ctx.me()) {
            return None;
        }
        // Until the leader has answered, the replica's lag is not known, and reads as zero.
        let end = self.log()?.end();
        match self.lag(self.log()?) {
            0 if self.state.throttle.is_none() => None,
            lag => self.reassignment_pace(ctx.me(), end..end + lag, ctx),
        }
    }

    /// Until when a reassignment pauses this replica's fetches.
    #[inline]
    pub(super) fn fetch_paced_until(&mut self, ctx: &Context) -> Option<Millis> {
        ctx.node.pacer.closed_until(self.pace_of_fetch(ctx)?, ctx.now.steady_ms)
    }
}
