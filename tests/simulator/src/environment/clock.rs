//! The simulated clock, which orders the events and the actors' turns.

use std::collections::BTreeMap;

use penstock_core::Millis;

use super::Event;
use crate::actor::{ACTORS, Actor};

pub struct Clock {
    pub now: Millis,
    /// The pending events, by time and then by order of scheduling.
    queue: BTreeMap<(Millis, u64), Box<Event>>,
    scheduled: u64,
    turns: [Millis; ACTORS],
    paused_until: [Millis; ACTORS],
}

impl Clock {
    pub fn new() -> Self {
        let (turns, paused_until) = ([Millis::MAX; ACTORS], [0; ACTORS]);
        Self { now: 0, queue: BTreeMap::new(), scheduled: 0, turns, paused_until }
    }

    /// Events of one time happen in the order that they were scheduled.
    pub fn schedule(&mut self, at: Millis, event: Event) {
        self.scheduled += 1;
        self.queue.insert((at, self.scheduled), Box::new(event));
    }

    /// Gives the actor a turn no later than `at`, or when its pause ends.
    pub fn wake(&mut self, actor: Actor, at: Millis) {
        let index = actor.index();
        self.turns[index] = self.turns[index].min(at.max(self.now).max(self.paused_until[index]));
    }

    pub fn pause(&mut self, actor: Actor, until: Millis) {
        let index = actor.index();
        self.paused_until[index] = self.paused_until[index].max(until);
        self.turns[index] = self.turns[index].max(until);
    }

    pub fn forget(&mut self, actor: Actor) {
        (self.turns[actor.index()], self.paused_until[actor.index()]) = (Millis::MAX, 0);
    }

    /// Moves the clock to the next event, and returns that event.
    pub fn advance(&mut self) -> Event {
        let first = self.queue.first_entry().expect("an inspection is always to come");
        let at = first.key().0;
        if at > self.now {
            let earliest = self.turns.iter().copied().fold(at, Millis::min);
            if earliest < at {
                let index = self.turns.iter().position(|turn| *turn == earliest);
                let index = index.expect("the earliest turn was just found");
                (self.now, self.turns[index]) = (earliest, Millis::MAX);
                return Event::Turn(Actor::at(index));
            }
        }
        self.now = self.now.max(at);
        *first.remove()
    }
}
