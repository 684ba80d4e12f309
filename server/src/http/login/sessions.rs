//! The console's sessions, which are kept in memory and end with the node.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use penstock_security::sasl::scram;

pub(super) const LIFETIME: Duration = Duration::from_secs(12 * 3600);
const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// One more session ends the user's longest idle one.
const MAX_PER_USER: usize = 20;

pub(super) type Salts = [Option<Vec<u8>>; 2];

struct Session {
    user: String,
    principal: String,
    salts: Salts,
    opened: Instant,
    used: Instant,
}

#[derive(Default)]
pub(super) struct Sessions(HashMap<String, Session>);

impl Session {
    fn is_live(&self, now: Instant) -> bool {
        now - self.opened < LIFETIME && now - self.used < IDLE_TIMEOUT
    }
}

impl Sessions {
    /// Returns the new session's token.
    pub fn open(&mut self, user: &str, principal: String, salts: Salts, now: Instant) -> String {
        self.0.retain(|_, session| session.is_live(now));
        let own = || self.0.iter().filter(|(_, session)| session.user == user);
        if own().count() >= MAX_PER_USER
            && let Some((idlest, _)) = own().min_by_key(|(_, session)| session.used)
        {
            self.close(&idlest.clone());
        }
        let token = scram::random_text();
        self.0.insert(
            token.clone(),
            Session { user: user.into(), principal, salts, opened: now, used: now },
        );
        token
    }

    /// Whose session this is, unless it has expired or its user's `salts` have changed.
    pub fn principal(
        &mut self,
        token: &str,
        now: Instant,
        salts: impl Fn(&str) -> Salts,
    ) -> Option<String> {
        let session =
            self.0.get_mut(token).filter(|it| it.is_live(now) && salts(&it.user) == it.salts)?;
        session.used = now;
        Some(session.principal.clone())
    }

    pub fn close(&mut self, token: &str) {
        self.0.remove(token);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_ends_when_it_is_idle_or_old_or_one_too_many() {
        let (mut sessions, start) = (Sessions::default(), Instant::now());
        let open = |all: &mut Sessions, at| all.open("a", "User:a".into(), [None, None], at);
        let is_live = |all: &mut Sessions, token: &str, minutes: u64| {
            all.principal(token, start + Duration::from_secs(60 * minutes), |_| [None, None])
                .is_some()
        };
        let [idle, busy] = [(); 2].map(|()| open(&mut sessions, start));
        assert_eq!((1..30).take_while(|step| is_live(&mut sessions, &busy, step * 30)).count(), 23);
        assert!(!is_live(&mut sessions, &idle, 60));
        let tokens = Vec::from_iter(
            (0..21).map(|at| open(&mut sessions, start + LIFETIME + Duration::from_secs(at))),
        );
        assert_eq!(tokens.iter().position(|token| is_live(&mut sessions, token, 721)), Some(1));
    }
}
