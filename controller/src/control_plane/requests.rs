//! This node's requests to the active controller. Each request is resent whenever the controller or
//! the link changes, and gets one reply, once this node's image includes its effect.

use std::collections::{BTreeMap, VecDeque};

use penstock_core::metadata::FeatureLevel;
use penstock_core::{ErrorCode, Millis};

use super::links::{Links, Peer};
use super::wire::ToController;
use crate::{IsrOutcome, Outcome, Output, Request, Response};

#[derive(Default)]
pub(super) struct Requests {
    /// The pending requests, by a number that is never reused, unlike the caller's id.
    pending: BTreeMap<u64, Pending>,
    issued: u64,
    /// The requests up to this number have been sent to the current controller.
    sent: u64,
}

struct Pending {
    id: u64,
    request: Request,
    /// When the request times out, on the steady clock.
    deadline: Millis,
    attempts: u32,
    answer: Option<(u64, Outcome<Response>)>,
}

impl Requests {
    pub fn add(&mut self, id: u64, request: Request, deadline: Millis) {
        self.issued += 1;
        let pending = Pending { id, request, deadline, attempts: 0, answer: None };
        self.pending.insert(self.issued, pending);
    }

    pub fn reroute(&mut self) {
        self.sent = 0;
    }

    /// Sends the unsent requests. Returns whether it failed any that the controller cannot read.
    pub fn send(&mut self, links: &mut Links, controller: Peer) -> bool {
        let is_old = links.hello_of(controller).filter(|it| it.newest_level == FeatureLevel::V1);
        let (old_node, mut has_answered) = (is_old.map(|hello| hello.process.node), false);
        let unsent = self.pending.range_mut(self.sent + 1..);
        for (id, pending) in unsent.filter(|(_, pending)| pending.answer.is_none()) {
            if let (Request::RaiseLevel { .. }, Some(node)) = (&pending.request, old_node) {
                let error = ErrorCode::InvalidUpdateVersion.because(format!(
                    "The feature level cannot change yet: node {node}, the active controller, \
                     reads only up to level 1. Upgrade every node first."
                ));
                (pending.answer, has_answered) = (Some((0, Err(error))), true);
                continue;
            }
            pending.attempts += 1;
            let request = pending.request.clone();
            links.tell_controller(controller, ToController::Request { id: *id, request });
        }
        self.sent = self.issued;
        has_answered
    }

    pub fn answered(&mut self, number: u64, index: u64, mut response: Outcome<Response>) {
        let Some(pending) = self.pending.get_mut(&number) else { return };
        if let (Ok(Response::Isr(outcomes)), 2..) = (&mut response, pending.attempts) {
            let refused = outcomes.iter_mut().filter(|outcome| **outcome != IsrOutcome::Applied);
            refused.for_each(|outcome| *outcome = IsrOutcome::Unknown);
        }
        pending.answer.get_or_insert((index, response));
    }

    /// Replies to the requests that the image at `applied` covers, and to any that have timed out.
    pub fn deliver(&mut self, applied: u64, steady_ms: Millis, outputs: &mut VecDeque<Output>) {
        self.pending.retain(|_, pending| {
            let response = match pending.answer.take_if(|(index, _)| *index <= applied) {
                Some((_, response)) => response,
                None if steady_ms < pending.deadline => return true,
                None => Err(ErrorCode::RequestTimedOut.because(match pending.attempts {
                    0 => "There is no active controller.",
                    _ => "The active controller did not answer in time.",
                })),
            };
            outputs.push_back(Output::Reply { id: pending.id, response });
            false
        });
    }

    pub fn deadline(&self) -> Option<Millis> {
        self.pending.values().map(|pending| pending.deadline).filter(|at| *at < Millis::MAX).min()
    }
}
