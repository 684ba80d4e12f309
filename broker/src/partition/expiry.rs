//! Decides when compaction may remove a tombstone or a transaction marker.
//!
//! Every replica must first have removed the records that the tombstone or marker ends. Otherwise a
//! replica that is catching up could copy such a record from one leader, miss its end under the next,
//! and keep a deleted key or an open transaction for good. So a replica with tombstones that are due
//! asks the others whether they have compacted as far as it has.

use penstock_core::metadata::FeatureLevel;
use penstock_core::{NodeId, Offset};
use penstock_replication::{RangeStatus, RepairRequest, RepairResponse};
use penstock_storage::log::Expiry;

use super::Replica;
use crate::context::Context;

/// A replica's question to the others, which holds for one partition epoch.
pub(super) struct Inquiry {
    expiry: Expiry,
    partition_epoch: i32,
    /// The replicas that have yet to agree, each with the number of the RPC that asks it, if any.
    awaited: Vec<(NodeId, Option<u64>)>,
}

impl Inquiry {
    pub fn is_agreed(&self) -> bool {
        self.awaited.is_empty()
    }
}

impl Replica {
    /// What a round of compaction that starts now may remove.
    pub(super) fn expiry(&self, ctx: &Context) -> Expiry {
        // At feature level 1 no replica can be asked.
        let decides_alone =
            self.state.replicas.len() == 1 || ctx.view.image.level < FeatureLevel::V2;
        match &self.inquiry {
            // A replica that is out of sync may have a record and lack what ends it.
            _ if self.state.isr.len() < self.state.replicas.len() => Expiry::default(),
            _ if decides_alone => Expiry::at(ctx.now.wall_ms),
            Some(it) if it.partition_epoch == self.state.partition_epoch && it.is_agreed() => {
                it.expiry
            }
            _ => Expiry::default(),
        }
    }

    /// Asks the replicas that have not agreed yet, if tombstones are due.
    pub(super) fn inquire(&mut self, ctx: &mut Context) {
        let (state, wall_ms) = (&self.state, ctx.now.wall_ms);
        self.inquiry.take_if(|inquiry| inquiry.partition_epoch != state.partition_epoch);
        let Some(log) = self.storage.log().filter(|log| log.has_due_tombstones(wall_ms)) else {
            return;
        };
        if ctx.view.image.level < FeatureLevel::V2 || state.isr.len() < state.replicas.len() {
            return;
        }
        self.inquiry.take_if(|inquiry| !log.has_due_tombstones(inquiry.expiry.by_ms));
        let others = state.replicas.iter().filter(|node| **node != ctx.me());
        let inquiry = self.inquiry.get_or_insert_with(|| {
            Box::new(Inquiry {
                expiry: Expiry { below: log.compacted_to(), by_ms: wall_ms },
                partition_epoch: state.partition_epoch,
                awaited: others.map(|node| (*node, None)).collect(),
            })
        });
        for (node, rpc) in inquiry.awaited.iter_mut().filter(|(_, rpc)| rpc.is_none()) {
            let request = RepairRequest::Compact(inquiry.expiry.below);
            *rpc = Some(ctx.send_repair_rpc(self.slot, self.id, *node, request));
        }
    }

    /// Takes the outcome of an RPC, if the RPC was an inquiry's.
    pub(super) fn inquiry_answered(&mut self, rpc: u64, response: Option<&RepairResponse>) {
        let agrees = response.is_some_and(|response| response.holding == RangeStatus::Compacted);
        if let Some(inquiry) = &mut self.inquiry {
            inquiry
                .awaited
                .retain_mut(|(_, asked)| asked.take_if(|it| *it == rpc).is_none() || !agrees);
        }
    }

    /// Answers another replica's inquiry.
    pub(super) fn compact_up_to(&mut self, offset: Offset) -> RangeStatus {
        if self.log().is_some_and(|log| log.compacted_to().max(log.first_offset()) >= offset) {
            return RangeStatus::Compacted;
        }
        self.compaction_wanted_to = self.compaction_wanted_to.max(offset);
        self.want_checkpoint();
        RangeStatus::Missing
    }
}
