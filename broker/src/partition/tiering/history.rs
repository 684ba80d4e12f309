//! A follower that must restart its log at the leader's local start first asks the leader for the
//! [`History`] below that offset. It can then tell a producer's retry from a new batch, as if it had
//! copied the whole log.

use penstock_core::{LeaderEpoch, Offset};
use penstock_replication::Truncation;
use penstock_storage::log::History;

use super::super::Role;
use super::Replica;
use crate::context::Context;
use crate::message::{Recipient, Rpc, RpcOutcome, RpcResponse};

pub(super) struct Wanted {
    offset: Offset,
    leader_epoch: LeaderEpoch,
    /// `None` while the RPC is in flight.
    history: Option<Box<History>>,
}

impl Replica {
    /// The history that a log is to restart with, or `None` while it is being fetched.
    pub(in crate::partition) fn history_for(
        &mut self,
        truncation: Truncation,
        ctx: &mut Context,
    ) -> Option<History> {
        let offset = match truncation {
            Truncation::Fully(offset, _) if self.config.remote.is_enabled => offset,
            _ => return Some(History::default()),
        };
        let (leader_epoch, tiering) =
            (self.state.leader_epoch, self.tiering.get_or_insert_default());
        let arrived = tiering.history.take_if(|it| it.history.is_some());
        if let Some(wanted) =
            arrived.filter(|it| (it.offset, it.leader_epoch) == (offset, leader_epoch))
        {
            return wanted.history.map(|history| *history);
        }
        if tiering.history.is_none() {
            tiering.history = Some(Wanted { offset, leader_epoch, history: None });
            let reply_to = ctx.out.reply_to(Recipient::History(self.slot), 0);
            ctx.send_rpc(reply_to, self.id, Rpc::History(leader_epoch, offset));
        }
        None
    }

    /// Drops a history that has arrived for a role that has ended.
    pub(in crate::partition) fn forget_history(&mut self) {
        if let Some(tiering) = &mut self.tiering {
            tiering.history.take_if(|it| it.history.is_some());
        }
    }

    pub fn history_arrived(&mut self, outcome: RpcOutcome, ctx: &Context) {
        let wanted = &mut self.tiering.get_or_insert_default().history;
        match (outcome, wanted.as_mut(), &mut self.role) {
            (Ok(RpcResponse::History(history)), Some(wanted), _) => wanted.history = Some(history),
            (.., role) => {
                *wanted = None;
                if let Role::Follower(follower) = role {
                    follower.truncation.take_if(|it| matches!(it, Truncation::Fully(..)));
                    follower.back_off(&ctx.node.config, ctx.now.steady_ms);
                }
            }
        }
    }
}
