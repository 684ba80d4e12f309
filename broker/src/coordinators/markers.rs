//! The markers of a coordinator's decided transactions. Each is tried until its partition has
//! committed it, or no longer exists.

use std::collections::{BTreeMap, BTreeSet};

use penstock_coordinator::transactions::TxnMarker;
use penstock_core::{ErrorCode, Millis};

use super::seat::Line;
use crate::relay::{Errand, Sender};
use crate::shard::{Env, backoff_ms};

/// A leader that has just died is replaced within this many tries, which needs no warning.
const QUIET_FAILURES: u32 = 10;

#[derive(Default)]
pub(super) struct Markers {
    /// By the number of its last errand, each with how often it has failed.
    all: BTreeMap<u64, (TxnMarker, u32)>,
    retries: BTreeSet<(Millis, u64)>,
}

impl Markers {
    pub fn send(&mut self, delivery: TxnMarker, failures: u32, line: Line, env: &mut Env) {
        let number = env.send_errand(
            Sender::Seat(line.ticket),
            delivery.partition,
            Errand::Mark(delivery.marker),
        );
        self.all.insert(number, (delivery, failures));
    }

    /// Gives the delivery back if it is done.
    pub fn relayed(
        &mut self,
        number: u64,
        outcome: Result<u64, ErrorCode>,
        env: &mut Env,
    ) -> Option<TxnMarker> {
        let (delivery, failures) = self.all.get_mut(&number).expect("an errand is answered once");
        let image = &env.view.image;
        let is_gone =
            image.index >= delivery.metadata_index && image.partition(delivery.partition).is_none();
        let Some(code) = outcome.err().filter(|_| !is_gone) else {
            return self.all.remove(&number).map(|done| done.0);
        };
        self.retries.insert((env.now.steady_ms + backoff_ms(failures, &env.node.config), number));
        if *failures > QUIET_FAILURES {
            let topic = image.topics.get(&delivery.partition.topic).map(|topic| topic.name.clone());
            let (topic, index) = (topic.unwrap_or_default(), delivery.partition.index);
            let id = delivery.id.escape_debug().to_string();
            env.complain(
                |log| &mut log.coordinators,
                format_args!(
                    "the transaction of {id:.255} waits for its marker in {topic}-{index}: {code:?}"
                ),
            );
        }
        None
    }

    /// Tries again those that are due, and says when the next is.
    pub fn advance(&mut self, line: Line, env: &mut Env) -> Option<Millis> {
        while let Some(&(_, number)) =
            self.retries.first().filter(|first| first.0 <= env.now.steady_ms)
        {
            self.retries.pop_first();
            let (delivery, failures) = self.all.remove(&number).expect("it stays until it is done");
            self.send(delivery, failures, line, env);
        }
        self.retries.first().map(|first| first.0)
    }
}
