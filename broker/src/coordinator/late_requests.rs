//! Catches a transactional request that was delayed until its producer had gone on (KAFKA-17754).
//!
//! In Kafka's first transaction protocol nothing in a request says which transaction it is for. But
//! a producer retries on a new connection, so a delayed request sits on an older one than the
//! producer's latest request did. That connection is closed. If a live producer was using it after
//! all, the producer connects again and retries.
//!
//! In transactions v2 the epoch says which transaction a request is for. The check there only keeps
//! a delayed TxnOffsetCommit from replacing a later one of the same transaction.

use std::collections::BTreeMap;

use penstock_coordinator::Request;
use penstock_coordinator::transactions::{self, ProducerIdAndEpoch};
use penstock_core::{LeaderEpoch, ProducerId};

use crate::message::CoordinatorRequest;
use crate::node::{ConnectionNumber, Node};

/// The most producers that one coordinator tracks. Past this many, all are forgotten, as after a
/// change of coordinator.
const MAX_PRODUCERS: usize = 100_000;

pub(super) struct LateRequests {
    /// The connection of each producer's latest request, by producer id and epoch. An epoch's entry
    /// goes with the next epoch's first request, since the coordinator itself then fences the epoch.
    latest: BTreeMap<(ProducerId, i16), ConnectionNumber>,
    /// A connection with a serial up to this may have been abandoned for one that is not in
    /// `latest`.
    doubtful_to: ConnectionNumber,
}

impl LateRequests {
    /// In a partition's first epoch, no other coordinator has served its producers.
    pub fn new(epoch: LeaderEpoch, node: &Node) -> Self {
        let doubtful_to = if epoch > LeaderEpoch(0) { node.last_connection() } else { 0 };
        Self { latest: BTreeMap::new(), doubtful_to }
    }

    /// Records a request, and returns true if it came on a connection that its producer has
    /// abandoned.
    pub fn is_late(
        &mut self,
        request: &CoordinatorRequest,
        connection: ConnectionNumber,
        node: &Node,
    ) -> bool {
        // A late AddPartitionsToTxn opens at worst an empty transaction, so it is served when in
        // doubt.
        let (ProducerIdAndEpoch { producer, epoch }, does_harm) = match request {
            CoordinatorRequest::Transaction(_, transactions::Request::Add(id_and_epoch, _)) => {
                (*id_and_epoch, false)
            }
            CoordinatorRequest::Transaction(_, transactions::Request::End(id_and_epoch, _))
            | CoordinatorRequest::Group(_, Request::TxnOffsetCommit { id_and_epoch, .. }) => {
                (*id_and_epoch, true)
            }
            _ => return false,
        };
        let is_late = match self.latest.get(&(producer, epoch)) {
            Some(latest) => connection < *latest,
            None => does_harm && connection <= self.doubtful_to,
        };
        if !is_late {
            let earlier = (producer, i16::MIN)..(producer, epoch);
            self.latest.extract_if(earlier, |_, _| true).for_each(drop);
            if self.latest.len() >= MAX_PRODUCERS {
                (self.latest, self.doubtful_to) = (BTreeMap::new(), node.last_connection());
            }
            self.latest.insert((producer, epoch), connection);
        }
        is_late
    }
}
