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

/// One for each of several mailboxes. Only those with letters are visited.
pub(super) struct Postboxes<T> {
    all: Vec<Postbox<T>>,
    filled: Vec<usize>,
}

impl<T> Postboxes<T> {
    pub fn new(count: usize) -> Self {
        Self { all: (0..count).map(|_| Postbox::default()).collect(), filled: Vec::new() }
    }

    pub fn push(&mut self, to: usize, letter: T) {
        self.filled.extend(self.all[to].0.is_empty().then_some(to));
        self.all[to].push(letter);
    }

    pub fn push_to_all(&mut self, letter: impl Fn() -> T) {
        (0..self.all.len()).for_each(|to| self.push(to, letter()));
    }

    /// Tells whether all went.
    pub fn deliver(&mut self, mailboxes: &[Mailbox<T>]) -> bool {
        self.filled.retain(|&to| !self.all[to].deliver(&mailboxes[to]));
        self.filled.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use penstock_net::Doorbell;

    use super::*;

    #[test]
    fn a_full_mailbox_gets_the_rest_later_in_order_and_holds_up_no_other() {
        let mailboxes = [2, 2, 2].map(|room| Mailbox::new(room, Doorbell::new().unwrap()));
        let arrived = || mailboxes.each_ref().map(|mailbox| mailbox.drain().collect::<String>());
        let mut postboxes = Postboxes::new(3);
        [(0, 'a'), (0, 'b'), (0, 'c'), (2, 'x')]
            .into_iter()
            .for_each(|(to, letter)| postboxes.push(to, letter));
        assert!(!postboxes.deliver(&mailboxes));
        assert_eq!(arrived(), ["ab", "", "x"]);
        postboxes.push(0, 'd');
        assert!(postboxes.deliver(&mailboxes));
        assert_eq!(arrived(), ["cd", "", ""]);
    }
}
