//! Bounds the lines that logins, denials and failed changes add in one window. Repeats of an event are
//! only counted. Each address and each kind of event has a limit of its own, so that a flood hides no
//! other client.

use std::collections::HashMap;
use std::net::IpAddr;

use super::{Event, Kind, Outcome};

const MAX_PER_ADDRESS: usize = 200;
const MAX_PER_KIND: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct Limiter {
    repeats: HashMap<Event, u64>,
    /// The different events of each kind: from one address, and from all under `None`.
    counts: HashMap<(Kind, Outcome, Option<IpAddr>), usize>,
}

impl Limiter {
    /// Returns whether the event is the first of its like in this window, or `None` if it is over
    /// a limit.
    pub fn admit(&mut self, event: &Event) -> Option<bool> {
        if let Some(repeats) = self.repeats.get_mut(event) {
            *repeats += 1;
            return Some(false);
        }
        let limits = [(Some(event.address), MAX_PER_ADDRESS), (None, MAX_PER_KIND)];
        let limits = limits.map(|(address, limit)| ((event.kind, event.outcome, address), limit));
        if limits.iter().any(|(key, limit)| self.counts.get(key) >= Some(limit)) {
            return None;
        }
        limits.into_iter().for_each(|(key, _)| *self.counts.entry(key).or_default() += 1);
        self.repeats.insert(event.clone(), 0);
        Some(true)
    }

    /// Ends the window, and returns each event that was repeated, with how often.
    pub fn take_repeats(&mut self) -> impl Iterator<Item = (Event, u64)> + use<> {
        std::mem::take(self).repeats.into_iter().filter(|(_, repeats)| *repeats > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_from_many_addresses_is_bounded_and_hides_no_successful_login() {
        let mut limiter = Limiter::default();
        let from = |number: u32| IpAddr::from(number.to_be_bytes());
        let failure = |number| Event::login("L", "PLAIN", from(number), Err((None, "no")));
        let admitted = (0..30_000).filter(|number| limiter.admit(&failure(*number)).is_some());
        assert_eq!(admitted.count(), MAX_PER_KIND);
        assert_eq!(limiter.admit(&failure(0)), Some(false));
        assert_eq!(limiter.admit(&Event::login("L", "PLAIN", from(0), Ok("User:a"))), Some(true));
        assert_eq!(Vec::from_iter(limiter.take_repeats()), [(failure(0), 1)]);
        assert_eq!(limiter.admit(&failure(29_999)), Some(true));
    }
}
