//! One client connection's requests. Responses leave in request order. Consecutive produces
//! overlap, and any other request waits for those before it.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::rc::Rc;

use bytes::Bytes;
use kafka_protocol::messages::ApiKey;
use penstock_controller::{Outcome, Response};
use penstock_core::access::{Operation, Rate};
use penstock_core::{ErrorCode, Millis};
use penstock_protocol::ReadInterest;

use super::pending::{Pending, State, refusals};
use super::session::Session;
use super::timing::{self, Unsent};
use super::{CLUSTER, Dismissal, Env, Guard, Move, Origin};
use crate::api::produce::Admitted;
use crate::api::{self, Call, Step};
use crate::fetch::{Fetching, SessionBudget, replica_id};
use crate::message::{Answer, Asker, Caller, Report, Ticket, Work};
use crate::metrics::{Kind, Micros, Stage, Stopwatch};
use crate::node::ConnectionSerial;
use crate::outbox::Network;
use crate::quota::Meter;

const MAX_REQUESTS: usize = 128;
/// Of all the produces in flight together.
const MAX_PARTITIONS: usize = 10_000;
/// A waiting frame this small is copied, so that it does not hold a whole read buffer.
const COPIED_FRAME_BYTES: usize = 16 << 10;

pub(super) struct Client {
    caller: Caller,
    serial: ConnectionSerial,
    pub listener: usize,
    origin: Rc<Origin>,
    session: Session,
    meter: Meter,
    requests: VecDeque<Pending>,
    /// The number of the first of them.
    first: u64,
    partitions_in_flight: usize,
    /// The next request, which has to wait for those, and when it was read.
    held: Option<(Bytes, Micros)>,
    unsent: Unsent,
    fetching: Fetching,
    was_full: bool,
    /// It was told to find another leader while this node could not know of one.
    was_turned_away: bool,
}

fn is_for(frame: &[u8], api: ApiKey) -> bool {
    frame.starts_with(&(api as i16).to_be_bytes())
}

impl Client {
    pub fn new(
        caller: Caller,
        listener: usize,
        address: IpAddr,
        serial: ConnectionSerial,
        env: &Env,
    ) -> Self {
        Self {
            caller,
            serial,
            listener,
            origin: Origin::new(address, &env.node),
            session: Session::new(&env.node.config.listeners[listener]),
            meter: Meter::default(),
            requests: VecDeque::new(),
            first: 0,
            partitions_in_flight: 0,
            held: None,
            unsent: Unsent::default(),
            fetching: Fetching::default(),
            was_full: false,
            was_turned_away: false,
        }
    }

    pub fn end(mut self, sessions: &mut SessionBudget, env: &mut Env) {
        self.fetching.end_session(self.caller, sessions, env);
        self.sent(env);
    }

    pub fn identify(&mut self, principal: &str, env: &Env) {
        self.origin = self.origin.known_as(principal, &env.node);
    }

    /// The error is why the connection must close.
    pub fn permit_errand(&self, env: &Env) -> Result<(), String> {
        self.session.admit(crate::relay::API_KEY, env.now.steady_ms)?;
        Guard { env, origin: &self.origin }
            .require(Operation::ClusterAction, CLUSTER)
            .map_err(|error| error.message)
    }

    /// Its socket has taken all its responses.
    pub fn sent(&mut self, env: &mut Env) {
        self.unsent.sent(&self.origin, env);
    }

    pub fn appetite(&self) -> ReadInterest {
        let is_blocked = |last: &Pending| match &last.state {
            State::Produce(producing) => producing.is_with_helper(),
            state => matches!(state, State::Fault(_) | State::Dismissed(_)),
        };
        match self.requests.back() {
            _ if self.meter.deadline().is_some() => ReadInterest::Muted,
            None => ReadInterest::Idle,
            Some(last)
                if is_blocked(last)
                    || self.held.is_some()
                    || self.requests.len() >= MAX_REQUESTS
                    || self.partitions_in_flight >= MAX_PARTITIONS =>
            {
                ReadInterest::Muted
            }
            Some(Pending { state: State::Fetch, .. }) if self.fetching.deadline().is_some() => {
                ReadInterest::Polling
            }
            Some(Pending { state: State::AtCoordinators { .. }, .. }) => ReadInterest::Polling,
            Some(_) => ReadInterest::Busy,
        }
    }

    pub fn frame(
        &mut self,
        frame: Bytes,
        read_at: Micros,
        sessions: &mut SessionBudget,
        env: &mut Env,
    ) {
        let is_produce = is_for(&frame, ApiKey::Produce);
        let may_start = match self.requests.back() {
            Some(last) => is_produce && matches!(last.state, State::Produce(_)),
            None => true,
        };
        if may_start {
            self.start(frame, read_at, sessions, env);
        } else {
            let is_small = frame.len() <= COPIED_FRAME_BYTES;
            self.held =
                Some((if is_small { Bytes::copy_from_slice(&frame) } else { frame }, read_at));
        }
        self.was_full |= self.appetite() == ReadInterest::Muted;
    }

    fn start(
        &mut self,
        frame: Bytes,
        read_at: Micros,
        sessions: &mut SessionBudget,
        env: &mut Env,
    ) {
        let is_token = self.session.expects_bare_token();
        let key = match is_token {
            true => ApiKey::SaslAuthenticate as i16,
            false => frame.first_chunk().map_or(0, |key| i16::from_be_bytes(*key)),
        };
        let mut watch = Stopwatch::new(key, read_at);
        watch.lap(Stage::Queue, env.now_us);
        // Our metadata would only send it back here, for as long as the node is cut off.
        let is_misled = self.was_turned_away
            && env.view.status.controller_silent
            && (is_for(&frame, ApiKey::Metadata) || is_for(&frame, ApiKey::FindCoordinator));
        let number = self.first + self.requests.len() as u64;
        if !is_token {
            self.origin.note(&frame);
        }
        let admitted = self.session.admit(key, env.now.steady_ms);
        if key == ApiKey::Produce as i16 && admitted.is_ok() {
            if self.meter.join(Rate::ProducedBytes, &self.origin, env) {
                self.held = Some((frame, read_at));
                return;
            }
            self.meter.spend(Rate::ProducedBytes, frame.len(), &self.origin, env);
        }
        let mut call = self.call(api::Header::default(), number, env);
        let step = if let Err(fault) = admitted {
            Step::Close(fault)
        } else if is_token {
            Step::Sasl(Move::Token(frame))
        } else if is_misled {
            Step::Close(
                "this node is cut off from its cluster, so the client should ask another".into(),
            )
        } else {
            api::dispatch(&mut call, frame).unwrap_or_else(Step::Close)
        };
        let header = call.header;
        let state = self.begin(step, call, sessions);
        self.requests.push_back(Pending { header, state, watch });
    }

    fn call<'a>(&self, header: api::Header, request: u64, env: &'a mut Env) -> Call<'a> {
        Call {
            env,
            header,
            listener: self.listener,
            origin: self.origin.clone(),
            ticket: Ticket { caller: self.caller, request, part: 0 },
        }
    }

    fn begin(&mut self, step: Step, mut call: Call, sessions: &mut SessionBudget) -> State {
        let ticket = call.ticket;
        match step {
            Step::Reply(bytes) => State::Ready(bytes),
            Step::Close(fault) => State::Fault(fault),
            Step::Produce(producing) => {
                self.partitions_in_flight += producing.partitions();
                State::Produce(producing)
            }
            Step::Dismiss(dismissal) => State::Dismissed(dismissal),
            Step::Sasl(asked) => {
                let step = self.session.play(asked, &mut call);
                self.origin = call.origin.clone();
                self.begin(step, call, sessions)
            }
            Step::Offload(lane, job) => {
                call.env.run(lane, move || Work::Resume(ticket, job()));
                State::AtHelper(None)
            }
            Step::Fetch(request)
                if replica_id(&request, call.header.version) < 0
                    && self.meter.join(Rate::FetchedBytes, &call.origin, call.env) =>
            {
                State::Deferred(request)
            }
            Step::Fetch(request) => {
                match self.fetching.start(*request, &mut self.meter, sessions, &mut call) {
                    Some(refusal) => State::Ready(refusal),
                    None => State::Fetch,
                }
            }
            Step::Find(finds, then) => State::finding(finds, then, ticket, call.env),
            Step::AskCoordinators(questions, then) => {
                State::at_coordinators(questions, then, (ticket, self.serial), call.env)
            }
            Step::Relay(errands, then) => State::relayed(errands, then, ticket, call.env),
            Step::AskController { request, timeout_ms, then } => {
                let asker = Asker::Client(ticket);
                call.env.out.report(Report::Request { asker, request, timeout_ms });
                State::AtController(then)
            }
        }
    }

    fn pending(&mut self, ticket: Ticket) -> &mut Pending {
        let place = (ticket.request - self.first) as usize;
        self.requests.get_mut(place).expect("a request stays until all its answers are in")
    }

    pub fn answer(&mut self, ticket: Ticket, answer: Answer, env: &mut Env) {
        if let Answer::Read(fetched) = answer {
            return self.fetching.answer(ticket, fetched, env);
        }
        let refusal = match &answer {
            Answer::Appended(Err(error)) => Some(error.code),

            Answer::Coordinated(reply) => reply.as_ref().as_ref().err().map(|error| error.code),
            _ => None,
        };
        if let Some(ErrorCode::NotLeaderOrFollower | ErrorCode::NotCoordinator) = refusal {
            self.was_turned_away |= env.view.status.controller_silent;
        }
        self.pending(ticket).answer(ticket, answer, env);
    }

    pub fn relayed(&mut self, ticket: Ticket, outcome: Result<u64, ErrorCode>) {
        let State::Relayed { outcomes, missing, .. } = &mut self.pending(ticket).state else {
            unreachable!("an answer is of its question's kind");
        };
        outcomes[ticket.part as usize] = outcome;
        *missing -= 1;
    }

    pub fn resume(&mut self, ticket: Ticket, resumption: api::Resumption) {
        self.pending(ticket).state = State::AtHelper(Some(resumption));
    }

    pub fn admitted(&mut self, ticket: Ticket, batches: Vec<Admitted>, env: &mut Env) {
        let Pending { state: State::Produce(producing), watch, .. } = self.pending(ticket) else {
            unreachable!("only a produce has batches");
        };
        watch.lap(Stage::Queue, env.now_us);
        producing.dispatch(batches, ticket, env);
    }

    pub fn reply(
        &mut self,
        ticket: Ticket,
        reply: Outcome<Response>,
        sessions: &mut SessionBudget,
        env: &mut Env,
    ) {
        let Some(Pending { header, state: State::AtController(then), mut watch }) =
            self.requests.pop_front()
        else {
            unreachable!("a request at the controller is its connection's only one");
        };
        watch.lap(Stage::Replication, env.now_us);
        refusals(&reply).into_iter().for_each(|code| env.counts.error(watch.api, code));
        let mut call = self.call(header, ticket.request, env);
        let step = then(&mut call, reply);
        let state = self.begin(step, call, sessions);
        self.requests.push_front(Pending { header, state, watch });
    }

    pub fn holds_a_request(&self) -> bool {
        self.held.is_some()
    }

    pub fn deadline(&self) -> Option<Millis> {
        let request = match self.requests.front() {
            Some(Pending { state: State::Dismissed(dismissal), .. }) => Some(dismissal.at_ms),
            _ => self.fetching.deadline(),
        };
        request.into_iter().chain(self.meter.deadline()).min()
    }

    /// Sends what is ready. An error closes the connection, and its text is for the log.
    pub fn advance(
        &mut self,
        sessions: &mut SessionBudget,
        env: &mut Env,
    ) -> Result<(), Option<String>> {
        self.meter.tick(&self.origin, env);
        loop {
            while self.is_first_ready(env) {
                let Pending { header, state, mut watch } =
                    self.requests.pop_front().expect("it has a front");
                let mut call = self.call(header, self.first, env);
                self.first += 1;
                let step = match state {
                    State::Ready(bytes) => Step::Reply(bytes),
                    State::Fault(fault) => Step::Close(fault),
                    State::Dismissed(Dismissal { last_words, cause, .. }) => {
                        call.env.out.send(self.caller.connection, last_words);
                        Step::Close(cause)
                    }
                    State::AtHelper(resumption) => {
                        watch.lap(Stage::Queue, call.env.now_us);
                        resumption.expect("it is ready")(&mut call)
                    }
                    State::Produce(producing) => {
                        self.partitions_in_flight -= producing.partitions();
                        watch.kind = Kind::Produce;
                        watch.lap(Stage::Queue, call.env.now_us);
                        let throttle_ms = self.meter.throttle_ms(call.env.now.steady_ms);
                        let Some(step) =
                            producing.respond(throttle_ms, &mut call).map_err(|_| None)?
                        else {
                            // With nothing sent, the connection must be told that it need wait no longer.
                            self.was_full |= self.requests.is_empty();
                            timing::finish(watch, &self.origin, env);
                            continue;
                        };
                        step
                    }
                    State::Deferred(request) => Step::Fetch(request),
                    State::Fetch => {
                        self.fetching.respond(&mut self.meter, sessions, &mut watch, &mut call);
                        self.unsent.push(watch, &self.origin, env);
                        continue;
                    }
                    State::Finding { found, stage, then, .. } => {
                        watch.lap(stage, call.env.now_us);
                        let codes = found.iter().filter_map(|found| found.as_ref().err().copied());
                        codes.for_each(|code| call.env.counts.error(watch.api, code));
                        then(&mut call, found)
                    }
                    State::AtCoordinators { replies, then, .. } => {
                        let is_round = [ApiKey::JoinGroup, ApiKey::SyncGroup]
                            .map(|api| api as i16)
                            .contains(&watch.api);
                        watch.lap(
                            if is_round { Stage::Wait } else { Stage::Replication },
                            call.env.now_us,
                        );
                        let errors = replies.iter().filter_map(|reply| reply.as_ref().err());
                        errors.for_each(|error| call.env.counts.error(watch.api, error.code));
                        then(&mut call, replies)
                    }
                    State::Relayed { outcomes, then, .. } => {
                        watch.lap(Stage::Replication, call.env.now_us);
                        then(&mut call, outcomes)
                    }
                    State::AtController(_) => unreachable!("it is not ready"),
                };
                match step {
                    Step::Reply(bytes) => env.out.send(self.caller.connection, bytes),
                    Step::Close(fault) => return Err(Some(fault)),
                    next => {
                        self.first -= 1;
                        let state = self.begin(next, call, sessions);
                        self.requests.push_front(Pending { header, state, watch });
                        continue;
                    }
                }
                self.unsent.push(watch, &self.origin, env);
            }
            let is_free = self.requests.is_empty() && self.meter.deadline().is_none();
            let Some((frame, read_at)) = self.held.take_if(|_| is_free) else {
                break;
            };
            self.start(frame, read_at, sessions, env);
        }
        // A join may wait for minutes, and others need the memory.
        if env.pressure.is_short_of_memory
            && self.held.as_ref().is_some_and(|held| held.0.len() > COPIED_FRAME_BYTES)
            && matches!(
                self.requests.front(),
                Some(Pending { state: State::AtCoordinators { .. }, .. })
            )
        {
            return Err(Some(
                "memory is short, and its large request waits behind a group's".into(),
            ));
        }
        let is_full = self.appetite() == ReadInterest::Muted;
        if std::mem::replace(&mut self.was_full, is_full) && !is_full {
            env.out.network.push(Network::Resume(self.caller.connection));
        }
        Ok(())
    }

    fn is_first_ready(&mut self, env: &Env) -> bool {
        self.requests.front().is_some_and(|first| match &first.state {
            State::Ready(_) | State::Fault(_) => true,
            State::Produce(producing) => producing.is_complete(),
            State::Fetch => self.fetching.is_ready(self.held.is_some(), env),
            State::Finding { missing, .. }
            | State::AtCoordinators { missing, .. }
            | State::Relayed { missing, .. } => *missing == 0,
            State::Deferred(_) => self.meter.deadline().is_none(),
            State::AtController(_) => false,
            State::AtHelper(resumption) => resumption.is_some(),
            State::Dismissed(dismissal) => dismissal.at_ms <= env.now.steady_ms,
        })
    }
}
