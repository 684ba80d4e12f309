//! The sessions that wait for a share partition's records. They get offers one at a time and in turn,
//! so that none starves, and a new batch wakes one session however many wait.

use std::collections::VecDeque;

use penstock_core::{Millis, PartitionId};

use super::respond;
use crate::context::Context;
use crate::message::{ReplyTo, ShareResponse};

/// How long the others wait for a session's answer, in case its shard has stalled.
const OFFER_MS: Millis = 50;

#[derive(Default)]
pub(super) struct Queue {
    waiting: VecDeque<ReplyTo>,
    turn: Turn,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Turn {
    #[default]
    Free,
    /// A session has an offer until this time.
    Offered(ReplyTo, Millis),
    /// No offer is made before this time.
    Paused(Millis),
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.turn == Turn::Free
    }

    /// Whether an offer can be made now.
    pub fn may_offer(&self) -> bool {
        !self.waiting.is_empty() && self.turn == Turn::Free
    }

    /// Takes a session out of the queue. Returns false if it is not that session's turn.
    pub fn take_turn(&mut self, session: ReplyTo) -> bool {
        self.leave(session);
        self.turn == Turn::Free
    }

    pub fn leave(&mut self, session: ReplyTo) {
        match self.turn {
            Turn::Offered(to, _) if to.address == session.address => self.turn = Turn::Free,
            _ => self.waiting.retain(|it| it.address != session.address),
        }
    }

    /// A session that has started a read from the disk keeps its place at the front.
    pub fn join(&mut self, session: ReplyTo, is_first: bool) {
        self.waiting.insert(if is_first { 0 } else { self.waiting.len() }, session);
    }

    /// Leaves the shard to its other work for the rest of this millisecond.
    pub fn pause(&mut self, now_ms: Millis) {
        self.turn = Turn::Paused(now_ms + 1);
    }

    pub fn offer(&mut self, id: PartitionId, ctx: &mut Context) {
        if let Some(session) = self.waiting.pop_front() {
            self.turn = Turn::Offered(session, ctx.now.steady_ms + OFFER_MS);
            respond(session, id, ShareResponse::Offer, ctx);
        }
    }

    /// Has every session ask again, and so learn of an error.
    pub fn offer_to_all(&mut self, id: PartitionId, ctx: &mut Context) {
        self.waiting.drain(..).for_each(|session| respond(session, id, ShareResponse::Offer, ctx));
    }

    pub fn expire_offer(&mut self, now_ms: Millis) {
        if self.next_deadline().is_some_and(|due| due <= now_ms) {
            self.turn = Turn::Free;
        }
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        match self.turn {
            Turn::Free => None,
            Turn::Offered(_, until_ms) | Turn::Paused(until_ms) => Some(until_ms),
        }
    }
}
