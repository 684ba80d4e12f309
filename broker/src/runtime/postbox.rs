//! Letters on their way to one mailbox. A full mailbox keeps them here, in order, for a later turn.

use std::collections::VecDeque;
use std::time::Duration;

use penstock_net::Mailbox;

/// How soon to try a full mailbox again.
pub(super) const RETRY: Duration = Duration::from_millis(1);

pub(super) struct Postbox<T>(VecDeque<T>);

impl<T> Default for Postbox<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Postbox<T> {
    pub fn push(&mut self, letter: T) {
        self.0.push_back(letter);
    }

    /// Tells whether all went.
    pub fn deliver(&mut self, mailbox: &Mailbox<T>) -> bool {
        while let Some(letter) = self.0.pop_front() {
            if let Err(letter) = mailbox.try_post(letter) {
                self.0.push_front(letter);
                return false;
            }
        }
        true
    }
}
