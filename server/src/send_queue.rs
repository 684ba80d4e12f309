//! Envelopes on their way to a mailbox. While the mailbox is full they wait here, in order, for a
//! later turn.

use std::collections::VecDeque;
use std::time::Duration;

use penstock_net::Mailbox;

/// How soon to try a full mailbox again.
pub(super) const RETRY: Duration = Duration::from_millis(1);

pub(super) struct SendQueue<T>(VecDeque<T>);

impl<T> Default for SendQueue<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> SendQueue<T> {
    pub fn push(&mut self, envelope: T) {
        self.0.push_back(envelope);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns true if every envelope fitted.
    pub fn deliver(&mut self, mailbox: &Mailbox<T>) -> bool {
        while let Some(envelope) = self.0.pop_front() {
            if let Err(envelope) = mailbox.try_post(envelope) {
                self.0.push_front(envelope);
                return false;
            }
        }
        true
    }
}

/// One queue for each of several mailboxes. Only the queues that have envelopes are visited.
pub(super) struct SendQueues<T> {
    all: Vec<SendQueue<T>>,
    filled: Vec<usize>,
}

impl<T> SendQueues<T> {
    pub fn new(count: usize) -> Self {
        Self { all: (0..count).map(|_| SendQueue::default()).collect(), filled: Vec::new() }
    }

    pub fn push(&mut self, to: usize, envelope: T) {
        self.filled.extend(self.all[to].0.is_empty().then_some(to));
        self.all[to].push(envelope);
    }

    pub fn len(&self) -> usize {
        self.filled.iter().map(|to| self.all[*to].len()).sum()
    }

    pub fn push_to_all(&mut self, envelope: impl Fn() -> T) {
        (0..self.all.len()).for_each(|to| self.push(to, envelope()));
    }

    /// Returns true if every envelope fitted.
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
        let mut queues = SendQueues::new(3);
        [(0, 'a'), (0, 'b'), (0, 'c'), (2, 'x')]
            .into_iter()
            .for_each(|(to, envelope)| queues.push(to, envelope));
        assert!(!queues.deliver(&mailboxes));
        assert_eq!(arrived(), ["ab", "", "x"]);
        queues.push(0, 'd');
        assert!(queues.deliver(&mailboxes));
        assert_eq!(arrived(), ["cd", "", ""]);
    }
}
