//! One request in progress: what it has asked of others, and which answers it still lacks.

use bytes::Bytes;
use kafka_protocol::messages::FetchRequest;
use penstock_controller::{Outcome, Response};
use penstock_coordinator::Reply;
use penstock_core::{ApiError, ErrorCode, PartitionId};

use super::{Dismissal, Env};
use crate::api;
use crate::api::produce::Producing;
use crate::coordinators::Question;
use crate::message::{Answer, Ask, Content, Fact, Find, Found, Target, Ticket};
use crate::metrics::{Stage, Stopwatch};
use crate::node::ConnectionSerial;
use crate::relay::{Errand, Sender};
use crate::view::Route;

pub(super) struct Pending {
    pub header: api::Header,
    pub state: State,
    pub watch: Stopwatch,
}

pub(super) enum State {
    Ready(Bytes),
    Produce(Producing),
    /// Until its quota's earlier debts are paid.
    Deferred(Box<FetchRequest>),
    Fetch,
    Finding {
        found: Vec<Found>,
        missing: usize,
        /// What the wait for the owners counts as.
        stage: Stage,
        then: api::AfterFinding,
    },
    AtCoordinators {
        replies: Vec<Reply>,
        missing: usize,
        then: api::AfterCoordinators,
    },
    Relayed {
        outcomes: Vec<Result<u64, ErrorCode>>,
        missing: usize,
        then: api::AfterRelay,
    },
    AtController(api::AfterController),
    /// The connection closes when this comes to the front.
    Fault(String),
    Dismissed(Dismissal),
    AtHelper(Option<api::Resumption>),
}

impl State {
    pub fn finding(
        finds: Vec<Result<(Route, Find), ErrorCode>>,
        then: api::AfterFinding,
        ticket: Ticket,
        env: &mut Env,
    ) -> Self {
        let (mut found, mut missing) = (Vec::with_capacity(finds.len()), 0);
        let stage = finds.iter().flatten().find_map(|(_, find)| match find.target {
            Target::Time(..) | Target::MaxTime(_) => Some(Stage::ColdRead),
            Target::NewStart(..) => Some(Stage::Replication),
            _ => None,
        });
        for (part, find) in (0..).zip(finds) {
            found.push(find.map(|(route, find)| {
                env.out.ask(route, Ticket { part, ..ticket }, Ask::Find(find));
                missing += 1;
                Fact::NoMatch
            }));
        }
        Self::Finding { found, missing, stage: stage.unwrap_or(Stage::CrossCore), then }
    }

    pub fn at_coordinators(
        questions: Vec<Result<(Route, Question), ApiError>>,
        then: api::AfterCoordinators,
        (ticket, connection): (Ticket, ConnectionSerial),
        env: &mut Env,
    ) -> Self {
        let (mut replies, mut missing) = (Vec::with_capacity(questions.len()), 0);
        for (part, question) in (0..).zip(questions) {
            replies.push(question.map(|(route, question)| {
                let content = Content::Coordinate(
                    Ticket { part, ..ticket },
                    route.partition,
                    Box::new(question),
                    connection,
                );
                env.out.post(route.shard, content);
                missing += 1;
                penstock_coordinator::Response::Done
            }));
        }
        Self::AtCoordinators { replies, missing, then }
    }

    pub fn relayed(
        errands: Vec<Result<(PartitionId, Errand), ErrorCode>>,
        then: api::AfterRelay,
        ticket: Ticket,
        env: &mut Env,
    ) -> Self {
        let (mut outcomes, mut missing) = (Vec::with_capacity(errands.len()), 0);
        for (part, errand) in (0..).zip(errands) {
            outcomes.push(errand.map(|(partition, errand)| {
                missing += 1;
                env.send_errand(Sender::Client(Ticket { part, ..ticket }), partition, errand)
            }));
        }
        Self::Relayed { outcomes, missing, then }
    }
}

impl Pending {
    #[inline]
    pub fn answer(&mut self, ticket: Ticket, answer: Answer, env: &Env) {
        let Self { state, watch, .. } = self;
        match (state, answer) {
            (State::Produce(producing), Answer::Appended(outcome)) => {
                producing.time(&outcome, watch, env.now_us);
                producing.answer(ticket.part, outcome);
            }
            (State::Finding { found, missing, .. }, Answer::Found(one)) => {
                found[ticket.part as usize] = one;
                *missing -= 1;
            }
            (State::AtCoordinators { replies, missing, .. }, Answer::Coordinated(reply)) => {
                replies[ticket.part as usize] = *reply;
                *missing -= 1;
            }
            _ => unreachable!("an answer is of its question's kind"),
        }
    }
}

/// The errors in a controller's reply.
pub(super) fn refusals(reply: &Outcome<Response>) -> Vec<ErrorCode> {
    fn codes<'a, T: 'a>(all: impl IntoIterator<Item = &'a Outcome<T>>) -> Vec<ErrorCode> {
        all.into_iter().filter_map(|one| Some(one.as_ref().err()?.code)).collect()
    }
    match reply {
        Ok(Response::Each(all)) => codes(all),
        Ok(Response::Created(all)) => codes(all),
        Ok(Response::Deleted(all)) => codes(all),
        Ok(Response::Elected(all)) => codes(all.iter().map(|one| &one.1)),
        whole => codes([whole]),
    }
}
