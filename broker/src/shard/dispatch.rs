//! Routes each of a shard's messages to the part that handles it. The control thread's messages wait
//! until the view before them has been applied.

use penstock_core::{ErrorCode, ProducerId};

use super::{Phase, Shard};
use crate::context::{Context, Lateness};
use crate::message::{
    ControlMessage, JobResult, Message, MoveMessage, Recipient, RemoteJobResult, ReplyTo,
    RpcResponse, ShardMessage, ShardResponse,
};

impl Shard {
    pub fn receive(&mut self, message: Message) {
        self.handle(message.0);
    }

    pub(super) fn handle(&mut self, message: ShardMessage) {
        let is_for_later = || self.is_applying_view() || !self.from_control.is_empty();
        let is_from_control = matches!(
            message,
            ShardMessage::View(..)
                | ShardMessage::IsrAnswered(_)
                | ShardMessage::QueryLogEnds(..)
                | ShardMessage::Ping(_)
                | ShardMessage::Stop
                | ShardMessage::Move(
                    MoveMessage::Depart(_) | MoveMessage::Await(_) | MoveMessage::Reroute(_)
                )
        );
        match is_from_control && is_for_later() {
            true => self.from_control.push_back(message),
            false => self.dispatch(message),
        }
    }

    fn dispatch(&mut self, message: ShardMessage) {
        let ctx = &mut self.ctx;
        match message {
            ShardMessage::Partition(reply_to, id, request) => {
                self.replicas.route(reply_to, id, request, ctx)
            }
            ShardMessage::Forwarded(reply_to, id, request) => {
                self.replicas.handle(reply_to, id, request, ctx)
            }
            ShardMessage::Move(message) => self.replicas.handle_move(message, ctx),
            ShardMessage::Coordinator(reply_to, id, request, connection) => {
                let writable = |waits_for_isr, ctx: &Context| {
                    self.replicas.check_writable(id, waits_for_isr, ctx)
                };
                self.coordinators.handle(reply_to, id, (*request, connection), writable, ctx);
            }
            ShardMessage::Response(reply_to, response) => self.handle_response(reply_to, response),
            ShardMessage::JobDone(number, result) => {
                let lateness = ctx.job_returned(number).lateness;
                self.handle_job_result(*result, lateness);
            }
            ShardMessage::DirHealth(log_dir) => self.replicas.dir_health_changed(log_dir, ctx),
            ShardMessage::View(view, changes) => {
                (ctx.view, self.changes) = (view, changes.into_iter());
                self.apply_changes();
                let ctx = &mut self.ctx;
                self.coordinators.follow_view(ctx);
                self.rpcs.follow_view(ctx);
                self.link_fetchers.follow_view(ctx);
                self.surveys.follow_view(ctx);
                if ctx.counts.topics.len() > 2 * ctx.view.by_id.len() {
                    ctx.counts.forget_topics(|id| !ctx.view.by_id.contains_key(id));
                }
            }
            ShardMessage::IsrAnswered(proposals) => {
                for (id, partition_epoch) in proposals {
                    if let Some(replica) = self.replicas.wake_partition(id) {
                        replica.isr_answered(partition_epoch, ctx);
                    }
                }
            }
            ShardMessage::QueryLogEnds(query, ids) => {
                let ends = ids.into_iter().map(|id| (id, self.replicas.log_end(id))).collect();
                ctx.out.tell_control(ControlMessage::LogEnds(query, ends));
            }
            ShardMessage::Ping(number) => ctx.out.tell_control(ControlMessage::Pong(number)),
            ShardMessage::Stop => self.phase = Phase::Draining,
        }
    }

    fn is_applying_view(&self) -> bool {
        self.changes.len() > 0 || self.replicas.awaits_arrival()
    }

    pub(super) fn can_continue_view(&self) -> bool {
        self.changes.len() > 0 || !(self.from_control.is_empty() || self.replicas.awaits_arrival())
    }

    /// Applies a turn's share of the view's changes. Until its own change is applied, a replica acts
    /// as if the view had not arrived yet.
    fn apply_changes(&mut self) {
        let ctx = &mut self.ctx;
        let share = self.changes.by_ref().take(ctx.node.capacity.replicas_per_turn);
        share.for_each(|change| self.replicas.change(change, ctx));
        if self.changes.len() == 0 {
            self.changes = Default::default();
        }
    }

    pub(super) fn continue_view(&mut self) {
        if self.changes.len() > 0 {
            self.apply_changes();
        }
        while !self.is_applying_view()
            && let Some(message) = self.from_control.pop_front()
        {
            self.dispatch(message);
        }
    }

    fn handle_response(&mut self, reply_to: ReplyTo, response: ShardResponse) {
        let ctx = &mut self.ctx;
        match (reply_to.address.recipient, response) {
            (Recipient::Connection(id), response) => {
                if let Some(connection) = self.connections.wake(id) {
                    connection.handle_response(reply_to, response, ctx);
                }
            }
            (Recipient::Coordinator, response) => {
                self.coordinators.handle_response(reply_to, response, ctx)
            }
            (Recipient::Rpc(caller), response) => {
                self.rpcs.served(caller, reply_to.request, response, ctx)
            }
            (Recipient::Verification(slot), ShardResponse::Rpc(number, outcome)) => {
                if let Some(replica) = self.replicas.wake(slot) {
                    let producer = ProducerId(reply_to.request as i64);
                    replica.verified(producer, number, outcome.and_then(RpcResponse::serial), ctx);
                }
            }
            (Recipient::Repair(slot), ShardResponse::Rpc(number, outcome)) => {
                ctx.repair_rpcs_in_flight -= 1;
                if let Some(replica) = self.replicas.wake(slot) {
                    replica.repair_answered(number, outcome.and_then(RpcResponse::repair), ctx);
                }
            }
            (Recipient::History(slot), ShardResponse::Rpc(_, outcome)) => {
                if let Some(replica) = self.replicas.wake(slot) {
                    replica.history_arrived(outcome, ctx);
                }
            }
            (Recipient::SharePartition(slot, key), response) => {
                if let Some(replica) = self.replicas.wake(slot) {
                    replica.share_response(key, response, ctx);
                }
            }
            (Recipient::LinkFetchers, ShardResponse::Job(result)) => {
                self.link_fetchers.job_done(reply_to.request, result, &mut self.replicas, ctx)
            }
            (Recipient::LinkSurvey, response) => {
                self.surveys.handle_response(reply_to, response, ctx)
            }
            (Recipient::Nobody, _) => {}
            _ => unreachable!("a replica sends nothing but RPCs"),
        }
    }

    fn handle_job_result(&mut self, result: JobResult, lateness: Lateness) {
        let ctx = &mut self.ctx;
        match result {
            JobResult::Replica(slot, result) => self.replicas.job_done(slot, result, lateness, ctx),
            JobResult::Measured(log_dir, space) => ctx
                .measured(log_dir, space)
                .into_iter()
                .for_each(|slot| _ = self.replicas.wake(slot)),
            JobResult::Copied(slot, copy, outcome) => match self.replicas.wake(slot) {
                Some(replica) => replica.copied(copy, outcome, ctx),
                None => ctx.remove_dir(copy.dir().into()),
            },
            JobResult::Remote(slot, result) => match (self.replicas.wake(slot), result) {
                (Some(replica), result) => replica.remote_job_done(result, ctx),
                (None, RemoteJobResult::LookedUp(reply_to, ..)) => ctx
                    .out
                    .respond(reply_to, ShardResponse::query_error(ErrorCode::NotLeaderOrFollower)),
                (None, _) => {}
            },
            JobResult::TopicsSwept(outcome) => ctx.topics_swept(outcome),
            JobResult::Probed(log_dir) => ctx.probed(log_dir),
            JobResult::Renamed(removal, outcome) => self.replicas.renamed(removal, outcome, ctx),
            JobResult::Offloaded(reply_to, result) => {
                self.handle_response(reply_to, ShardResponse::Job(result))
            }
            JobResult::Stopped { is_clean } => {
                ctx.out.tell_control(ControlMessage::Stopped { is_clean })
            }
            JobResult::Nothing => {}
        }
    }
}
