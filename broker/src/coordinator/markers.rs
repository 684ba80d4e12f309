//! The markers of a coordinator's decided transactions. Each is tried until its partition has
//! committed it, or no longer exists.

use std::collections::{BTreeMap, BTreeSet};

use penstock_coordinator::transactions::TxnMarker;
use penstock_core::{ErrorCode, Millis};

use super::shard::PartitionHandle;
use super::turn_budget::{SEND_WORK, TurnBudget};
use crate::context::{Context, Warning};
use crate::message::Rpc;

/// A leader that has just died is replaced within this many tries, which needs no warning.
const QUIET_FAILURES: u32 = 10;

#[derive(Default)]
pub(super) struct Markers {
    /// Each marker by the number of its last RPC, with how often it has failed.
    all: BTreeMap<u64, (TxnMarker, u32)>,
    retries: BTreeSet<(Millis, u64)>,
}

impl Markers {
    pub fn send(
        &mut self,
        marker: TxnMarker,
        failures: u32,
        handle: PartitionHandle,
        ctx: &mut Context,
    ) {
        let number =
            ctx.send_rpc(handle.reply_to, marker.partition, Rpc::WriteMarker(marker.marker));
        self.all.insert(number, (marker, failures));
    }

    /// Takes the outcome of a marker's RPC. Returns the marker if it needs no further try.
    pub fn answered(
        &mut self,
        number: u64,
        outcome: Result<(), ErrorCode>,
        ctx: &mut Context,
    ) -> Option<TxnMarker> {
        let (marker, failures) = self.all.get_mut(&number).expect("an RPC is answered once");
        let image = &ctx.view.image;
        let is_gone =
            image.index >= marker.metadata_index && image.partition(marker.partition).is_none();
        let Some(code) = outcome.err().filter(|_| !is_gone) else {
            return self.all.remove(&number).map(|done| done.0);
        };
        self.retries.insert((ctx.retry_at(failures), number));
        if *failures > QUIET_FAILURES {
            let topic = image.topics.get(&marker.partition.topic).map(|topic| topic.name.clone());
            let (topic, index) = (topic.unwrap_or_default(), marker.partition.index);
            let id = marker.id.escape_debug().to_string();
            let text = format_args!(
                "the transaction of {id:.255} waits for its marker in {topic}-{index}: {code:?}"
            );
            ctx.warn_throttled(Warning::Coordinator, text);
        }
        None
    }

    /// Sends again the markers whose retry is due, and returns when the next retry is.
    pub fn advance(
        &mut self,
        handle: PartitionHandle,
        budget: &mut TurnBudget,
        ctx: &mut Context,
    ) -> Option<Millis> {
        while let Some(&(_, number)) =
            self.retries.first().filter(|first| first.0 <= ctx.now.steady_ms && budget.has_room())
        {
            budget.spend(SEND_WORK);
            self.retries.pop_first();
            let (marker, failures) = self.all.remove(&number).expect("it stays until it is done");
            self.send(marker, failures, handle, ctx);
        }
        self.retries.first().map(|first| first.0)
    }
}
