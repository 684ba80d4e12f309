//! Bounds how fast passwords can be guessed, from one address and for one user.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_secs(60);
const MAX_PER_ADDRESS: u32 = 5;
/// This is higher, so that a few addresses cannot lock a user out.
const MAX_PER_USER: u32 = 30;
/// With more counts than this, addresses that have none wait for the oldest to end.
const MAX_COUNTS: usize = 10_000;

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Address(IpAddr),
    User(String),
}

/// For each key, when its window began and how many attempts in it have not succeeded.
#[derive(Default)]
pub(super) struct Attempts(HashMap<Key, (Instant, u32)>);

fn keys(address: IpAddr, user: &str) -> [(Key, u32); 2] {
    // One host may have a whole IPv6 network of 64 bits.
    let address = match address.to_canonical() {
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
        address => address,
    };
    [
        (Key::Address(address), MAX_PER_ADDRESS),
        (Key::User(user.chars().take(100).collect()), MAX_PER_USER),
    ]
}

impl Attempts {
    /// Counts an attempt as failed until it is forgiven, so that attempts at the same time count too.
    /// The error is how long to wait.
    pub fn begin(&mut self, address: IpAddr, user: &str, now: Instant) -> Result<(), Duration> {
        self.0.retain(|_, (began, _)| now - *began < WINDOW);
        for (key, most) in keys(address, user) {
            match self.0.get(&key) {
                Some((began, count)) if *count >= most => return Err(*began + WINDOW - now),
                None if self.0.len() >= MAX_COUNTS => return Err(WINDOW),
                _ => {}
            }
        }
        keys(address, user)
            .into_iter()
            .for_each(|(key, _)| self.0.entry(key).or_insert((now, 0)).1 += 1);
        Ok(())
    }

    pub fn forgive(&mut self, address: IpAddr, user: &str) {
        for (key, _) in keys(address, user) {
            self.0.entry(key).and_modify(|(_, count)| *count = count.saturating_sub(1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_are_bounded_by_network_and_by_user_until_their_window_ends() {
        let (mut attempts, now) = (Attempts::default(), Instant::now());
        let mut tries = |address: String, user: &str, at| {
            attempts.begin(address.parse().unwrap(), user, at).is_ok()
        };
        assert_eq!(
            (1..100)
                .filter(|host| tries(format!("fd00::{host}"), &format!("u{host}"), now))
                .count(),
            5
        );
        assert_eq!(
            (1..100).filter(|host| tries(format!("10.0.0.{host}"), "admin", now)).count(),
            30
        );
        assert!(tries("10.0.0.99".into(), "alice", now));
        assert!(tries("fd00::1".into(), "admin", now + WINDOW));
    }
}
