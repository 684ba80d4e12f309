//! A loaded coordinator at work. Its records go to the log one batch at a time, under `acks=all`,
//! and no reply or marker leaves before every record made ahead of it has committed.

use std::collections::{BTreeMap, VecDeque};

use penstock_coordinator::transactions::TxnMarker;
use penstock_coordinator::{Record, Reply, Token};
use penstock_core::batch::BatchBuilder;
use penstock_core::{ApiError, ErrorCode, Millis};

use super::markers::Markers;
use super::respond;
use super::shard::PartitionHandle;
use super::state_machine::StateMachine;
use crate::context::Context;
use crate::message::{Append, CoordinatorRequest, PartitionRequest, ReplyTo};

/// A batch takes no further record once it has this many bytes.
const BATCH_BYTES: usize = 4 << 20;

pub(super) struct Serving {
    coordinator: StateMachine,
    /// Every request that has not been answered.
    pending: BTreeMap<Token, ReplyTo>,
    last_token: Token,
    unsent: VecDeque<Record>,
    /// How many records have been sent to the log, and have committed, since the load.
    sent: usize,
    committed: usize,
    /// Replies and markers, each with how many records must have committed before it leaves.
    replies: VecDeque<(usize, Token, Reply)>,
    decided: VecDeque<(usize, TxnMarker)>,
    markers: Markers,
}

impl Serving {
    pub fn new(mut coordinator: StateMachine, ctx: &Context) -> Self {
        coordinator.start(ctx);
        let (pending, last_token, unsent, sent, committed, replies, decided, markers) =
            Default::default();
        let mut serving = Self {
            coordinator,
            pending,
            last_token,
            unsent,
            sent,
            committed,
            replies,
            decided,
            markers,
        };
        serving.collect();
        serving
    }

    pub fn handle(&mut self, reply_to: ReplyTo, request: CoordinatorRequest, ctx: &Context) {
        self.last_token += 1;
        self.pending.insert(self.last_token, reply_to);
        self.coordinator.handle(self.last_token, request, ctx);
        self.collect();
    }

    pub fn marker_answered(&mut self, rpc: u64, outcome: Result<(), ErrorCode>, ctx: &mut Context) {
        if let Some(marker) = self.markers.answered(rpc, outcome, ctx) {
            self.coordinator.marker_written(&marker, ctx);
            self.collect();
        }
    }

    fn collect(&mut self) {
        let effects = self.coordinator.take_effects();
        self.unsent.extend(effects.records);
        let made = self.sent + self.unsent.len();
        self.replies.extend(effects.replies.into_iter().map(|(token, reply)| (made, token, reply)));
        self.decided.extend(effects.markers.into_iter().map(|marker| (made, marker)));
    }

    pub fn committed(&mut self) {
        self.committed = self.sent;
    }

    pub fn reject_all(&mut self, error: &ApiError, ctx: &mut Context) {
        std::mem::take(&mut self.pending)
            .into_values()
            .for_each(|reply_to| respond(reply_to, Err(error.clone()), ctx));
    }

    pub fn advance(&mut self, handle: PartitionHandle, ctx: &mut Context) -> Millis {
        if self.coordinator.next_deadline() <= ctx.now.steady_ms {
            self.coordinator.tick(ctx);
            self.collect();
        }
        while let Some((_, token, reply)) =
            self.replies.pop_front_if(|reply| reply.0 <= self.committed)
        {
            respond(self.pending.remove(&token).expect("a request is answered once"), reply, ctx);
        }
        while let Some((_, marker)) = self.decided.pop_front_if(|first| first.0 <= self.committed) {
            self.markers.send(marker, 0, handle, ctx);
        }
        if self.sent == self.committed && !self.unsent.is_empty() {
            self.append(handle, ctx);
        }
        self.markers
            .advance(handle, ctx)
            .unwrap_or(Millis::MAX)
            .min(self.coordinator.next_deadline())
    }

    fn append(&mut self, handle: PartitionHandle, ctx: &mut Context) {
        let (mut builder, mut size) = (BatchBuilder::default(), 0);
        while let Some(Record { key, value }) = self.unsent.pop_front_if(|_| size < BATCH_BYTES) {
            size += key.len() + value.as_ref().map_or(0, Vec::len);
            builder = builder.record(ctx.now.wall_ms, Some(&key), value.as_deref());
            self.sent += 1;
        }
        let deadline_ms = ctx.now.steady_ms + ctx.node.config.groups.commit_timeout_ms;
        let batch = builder.build(self.coordinator.codec(ctx));
        handle.send(PartitionRequest::Append(Append::acks_all(batch, deadline_ms)), ctx);
    }
}
