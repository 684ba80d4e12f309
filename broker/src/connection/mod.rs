//! One client connection, from a request's frame to its response. Responses leave in request order.
//! Consecutive produce requests overlap, and any other request waits for those before it.

mod moves;
mod sasl;
mod table;
mod timing;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;

use bytes::Bytes;
use kafka_protocol::messages::ApiKey;
use penstock_core::access::{Operation, QuotaType};
use penstock_core::{ErrorCode, Millis};
use penstock_protocol::{ConnectionId, ReadInterest};

use crate::api::fetch::{ConnectionFetches, replica_id};
use crate::api::produce::ProduceState;
use crate::api::share::ShareFetches;
use crate::api::{self, Call, DelayedClose, Gather, SaslInput, Step};
use crate::context::{AuthHelper, CLUSTER, ConnectionQuota, Context, RequestContext};
use crate::message::{Recipient, ReplyTo, ShardResponse};
use crate::metrics::{Micros, RequestKind, Stage, Stopwatch};
use crate::node::ConnectionNumber;
use crate::outbox::{Asked, Network};
use crate::rpc;
use crate::view::ShardId;
pub use moves::MovedConnection;
use moves::Usage;
use sasl::SaslSession;
pub(crate) use table::{Connections, report_fault};
use timing::Unsent;

/// How long a refused connection stays open after its response. kafka-python drops a response that it
/// reads together with the end of the stream, and its user would not learn the cause.
const LINGER_MS: Millis = 200;
const MAX_REQUESTS: usize = 128;
/// The most partitions that a connection's produce requests in flight may name together.
const MAX_PARTITIONS: usize = 10_000;
/// A waiting frame this small is copied, so that it does not hold a whole read buffer.
const COPIED_FRAME_BYTES: usize = 16 << 10;

pub(crate) struct Connection {
    id: ConnectionId,
    peer: SocketAddr,
    connection_number: ConnectionNumber,
    /// An index into the `listeners` setting.
    pub listener: usize,
    client: Rc<RequestContext>,
    sasl: SaslSession,
    quota: ConnectionQuota,
    requests: VecDeque<InFlight>,
    /// The number of the request at the front of `requests`.
    first: u64,
    partitions_in_flight: usize,
    /// The next request, which must wait for `requests` to empty, and when it was read.
    held: Option<(Bytes, Micros)>,
    unsent: Unsent,
    fetches: ConnectionFetches,
    shares: ShareFetches,
    /// The connection's last fetch was a follower's.
    is_follower: bool,
    was_muted: bool,
    /// The client got a not-leader error while this node could not reach the controller.
    was_redirected_blindly: bool,
    usage: Usage,
    /// The shard that the connection moves to, once its requests in flight are done.
    destination: Option<ShardId>,
}

/// A request in progress.
struct InFlight {
    header: api::Header,
    state: State,
    stopwatch: Stopwatch,
}

enum State {
    Ready(Bytes),
    Produce(ProduceState),
    /// A fetch that waits until the earlier use of its quota has been paid for.
    Throttled(Box<Step>),
    Fetch,
    Share,
    Gather(Gather),
    /// The connection closes, for this reason, when the request reaches the front.
    Fault(String),
    DelayedClose(DelayedClose),
    /// A refusal has been sent and logged, and the connection closes at this time.
    Lingering(Millis),
}

fn is_for(frame: &[u8], api: ApiKey) -> bool {
    frame.starts_with(&(api as i16).to_be_bytes())
}

impl State {
    fn awaits_coordinator(&self) -> bool {
        matches!(self, Self::Gather(gather) if gather.awaits_coordinator)
    }
}

impl Connection {
    fn new(
        id: ConnectionId,
        listener: usize,
        peer: SocketAddr,
        connection_number: ConnectionNumber,
        ctx: &Context,
    ) -> Self {
        Self {
            id,
            peer,
            connection_number,
            listener,
            client: RequestContext::new(peer, &ctx.node),
            sasl: SaslSession::new(&ctx.node.config.listeners[listener]),
            quota: ConnectionQuota::default(),
            requests: VecDeque::new(),
            first: 0,
            partitions_in_flight: 0,
            held: None,
            unsent: Unsent::default(),
            fetches: ConnectionFetches::new(connection_number, Default::default()),
            shares: ShareFetches::default(),
            is_follower: false,
            was_muted: false,
            was_redirected_blindly: false,
            usage: Usage::default(),
            destination: None,
        }
    }

    /// Gives the connection the principal that its TLS handshake has established.
    pub fn authenticate_as(&mut self, principal: &str, ctx: &mut Context) {
        self.sasl.audit((&ctx.node, self.listener), self.peer.ip(), Ok(principal));
        self.client = self.client.with_principal(principal, &ctx.node);
        ctx.out.network.push(Network::Authenticated(self.id));
    }

    fn read_interest(&self) -> ReadInterest {
        let blocks_others = |last: &InFlight| match &last.state {
            State::Produce(produce) => produce.is_offloaded(),
            state => {
                matches!(state, State::Fault(_) | State::DelayedClose(_) | State::Lingering(_))
            }
        };
        match self.requests.back() {
            _ if self.quota.deadline().is_some() => ReadInterest::Muted,
            None => ReadInterest::Idle,
            Some(last)
                if blocks_others(last)
                    || self.held.is_some()
                    || self.destination.is_some()
                    || self.requests.len() >= MAX_REQUESTS
                    || self.partitions_in_flight >= MAX_PARTITIONS =>
            {
                ReadInterest::Muted
            }
            Some(InFlight { state: State::Fetch, .. }) if self.fetches.deadline().is_some() => {
                ReadInterest::Polling
            }
            Some(InFlight { state: State::Share, .. }) if self.shares.deadline().is_some() => {
                ReadInterest::Polling
            }
            Some(last) if last.state.awaits_coordinator() => ReadInterest::Polling,
            Some(_) => ReadInterest::Busy,
        }
    }

    /// Starts a request, or holds its frame until the requests before it are done.
    pub fn handle_frame(&mut self, frame: Bytes, read_us: Micros, ctx: &mut Context) {
        let config = &ctx.node.config;
        let may_start = self.requests.back().is_none_or(|last| {
            is_for(&frame, ApiKey::Produce) && matches!(last.state, State::Produce(_))
        });
        if rpc::is_request(&frame)
            && config.listeners[self.listener].name == config.inter_broker_listener
        {
            if let Err(fault) = self.serve_rpc(&frame, ctx) {
                let (header, stopwatch) = (api::Header::default(), Stopwatch::new(0, read_us));
                self.requests.push_back(InFlight { header, state: State::Fault(fault), stopwatch });
            }
        } else if may_start {
            self.start(frame, read_us, ctx);
        } else {
            let is_small = frame.len() <= COPIED_FRAME_BYTES;
            self.held =
                Some((if is_small { Bytes::copy_from_slice(&frame) } else { frame }, read_us));
        }
        self.was_muted |= self.read_interest() == ReadInterest::Muted;
    }

    /// Another broker's RPCs are answered in any order, so they bypass `requests`. An error is why
    /// the connection must close.
    fn serve_rpc(&self, frame: &[u8], ctx: &mut Context) -> Result<(), String> {
        self.sasl.check_request(rpc::API_KEY, ctx.now.steady_ms)?;
        let auth = AuthHelper { ctx, client: &self.client };
        auth.require(Operation::ClusterAction, CLUSTER).map_err(|error| error.message)?;
        Ok(rpc::serve(self.id, frame, ctx)?)
    }

    fn start(&mut self, frame: Bytes, read_us: Micros, ctx: &mut Context) {
        let is_token = self.sasl.expects_bare_token();
        let key = match is_token {
            true => ApiKey::SaslAuthenticate as i16,
            false => frame.first_chunk().map_or(0, |key| i16::from_be_bytes(*key)),
        };
        let mut stopwatch = Stopwatch::new(key, read_us);
        stopwatch.lap(Stage::Queue, ctx.now_us);
        // A node that cannot reach the controller has stale metadata, which would send the client
        // straight back here. Closing the connection makes the client ask another broker.
        let would_mislead = self.was_redirected_blindly
            && ctx.view.status.controller_silent
            && (is_for(&frame, ApiKey::Metadata) || is_for(&frame, ApiKey::FindCoordinator));
        let number = self.first + self.requests.len() as u64;
        if !is_token {
            self.client.update_client_id(&frame);
        }
        let allowed = self.sasl.check_request(key, ctx.now.steady_ms);
        if key == ApiKey::Produce as i16 && allowed.is_ok() {
            if self.quota.join(QuotaType::ProducedBytes, &self.client, ctx) {
                self.held = Some((frame, read_us));
                return;
            }
            self.quota.spend(QuotaType::ProducedBytes, frame.len(), &self.client, ctx);
            self.usage.count(frame.len(), ctx);
            self.destination = self.destination.or_else(|| self.usage.destination(ctx));
        }
        ctx.out.asked = Asked::Nobody;
        let (rejections, bytes) = (ctx.connection_rejections.recorded, frame.len());
        let mut call = self.call(api::Header::default(), number, ctx);
        let step = if let Err(fault) = allowed {
            Step::Close(fault)
        } else if is_token {
            Step::Sasl(SaslInput::Token(frame))
        } else if would_mislead {
            Step::Close(
                "this node is cut off from its cluster, so the client should ask another".into(),
            )
        } else {
            api::dispatch(&mut call, frame).unwrap_or_else(Step::Close)
        };
        let header = call.header;
        match &step {
            Step::Sasl(_) => {}
            _ if key == ApiKey::ApiVersions as i16 => self.client = call.client.clone(),
            Step::Fetch(request) => {
                self.is_follower = replica_id(request, header.version) >= 0
                    && call.auth().may(Operation::ClusterAction, CLUSTER);
                self.charge_fetch(bytes, call.ctx);
            }
            _ => self.quota.spend_time(bytes, &self.client, call.ctx),
        }
        let state = self.begin(step, call);
        self.usage.asked(ctx);
        self.stay_if_rejected(rejections, ctx);
        self.requests.push_back(InFlight { header, state, stopwatch });
    }

    /// Charges a fetch or its response to the request time quota, unless it is a follower's.
    fn charge_fetch(&mut self, bytes: usize, ctx: &mut Context) {
        if !self.is_follower {
            self.quota.spend_time(bytes, &self.client, ctx);
        }
    }

    fn call<'a>(&self, header: api::Header, request: u64, ctx: &'a mut Context) -> Call<'a> {
        let reply_to = ctx.out.reply_to(Recipient::Connection(self.id), request);
        let (connection, listener, client) = (self.id, self.listener, self.client.clone());
        Call { ctx, header, connection, listener, client, reply_to }
    }

    /// Carries out what a handler has asked for, and returns what the request then waits for.
    fn begin(&mut self, step: Step, mut call: Call) -> State {
        match step {
            Step::Reply(bytes) => State::Ready(bytes),
            Step::Close(fault) => State::Fault(fault),
            Step::DelayedClose(close) => State::DelayedClose(close),
            Step::Produce(produce) => {
                self.partitions_in_flight += produce.partitions();
                State::Produce(produce)
            }
            Step::Fetch(request)
                if replica_id(&request, call.header.version) < 0
                    && self.quota.join(QuotaType::FetchedBytes, &call.client, call.ctx) =>
            {
                State::Throttled(Box::new(Step::Fetch(request)))
            }
            Step::Share(share)
                if share.limits.is_some()
                    && self.quota.join(QuotaType::FetchedBytes, &call.client, call.ctx) =>
            {
                State::Throttled(Box::new(Step::Share(share)))
            }
            Step::Share(share) => {
                match self.shares.start(*share, self.connection_number, &mut self.quota, &mut call)
                {
                    Some(rejection) => self.begin(rejection, call),
                    None => State::Share,
                }
            }
            Step::Fetch(request) => {
                let rejection = self.fetches.start(*request, &mut self.quota, &mut call);
                rejection.map_or(State::Fetch, State::Ready)
            }
            Step::Gather(mut gather) => {
                gather.scatter(self.connection_number, &mut call);
                State::Gather(gather)
            }
            Step::Sasl(input) => {
                let step = self.sasl.handle(input, &mut call);
                self.client = call.client.clone();
                self.begin(step, call)
            }
        }
    }

    /// Takes a response from a partition, a coordinator, the controller or a worker thread.
    pub fn handle_response(
        &mut self,
        reply_to: ReplyTo,
        response: ShardResponse,
        ctx: &mut Context,
    ) {
        let error = match &response {
            ShardResponse::Appended(Err(error)) => Some(error.code),
            ShardResponse::Coordinator(reply) => reply.as_ref().as_ref().err().map(|it| it.code),
            _ => None,
        };
        if let Some(ErrorCode::NotLeaderOrFollower | ErrorCode::NotCoordinator) = error {
            self.was_redirected_blindly |= ctx.view.status.controller_silent;
        }
        if let ShardResponse::Fetched(fetched) = response {
            return self.fetches.handle_response(reply_to, fetched, ctx);
        }
        if let ShardResponse::Share(id, response) = response {
            return self.shares.handle_response(reply_to, id, response, ctx);
        }
        let pending = self.requests.get_mut((reply_to.request - self.first) as usize);
        match pending.expect("a request stays until all its responses are in") {
            InFlight { state: State::Produce(produce), stopwatch, .. } => {
                let rejections = ctx.connection_rejections.recorded;
                produce.handle_response(reply_to, response, stopwatch, ctx);
                self.stay_if_rejected(rejections, ctx);
            }
            InFlight { state: State::Gather(gather), .. } => gather.put(reply_to.part, response),
            _ => unreachable!("no other state has sent a request"),
        }
    }

    fn deadline(&self) -> Option<Millis> {
        let request = match self.requests.front() {
            Some(InFlight { state: State::DelayedClose(close), .. }) => Some(close.at_ms),
            Some(InFlight { state: State::Lingering(until_ms), .. }) => Some(*until_ms),
            Some(InFlight { state: State::Share, .. }) => self.shares.deadline(),
            _ => self.fetches.deadline(),
        };
        request.into_iter().chain(self.quota.deadline()).min()
    }

    /// Sends the responses that are ready, and returns the shard that the connection must now move
    /// to, if any. An error closes the connection, and its text is logged.
    fn advance(&mut self, ctx: &mut Context) -> Result<Option<ShardId>, Option<String>> {
        self.quota.tick(&self.client, ctx);
        loop {
            while self.is_first_ready(ctx) {
                self.finish_first(ctx)?;
            }
            let is_free = self.requests.is_empty() && self.quota.deadline().is_none();
            if is_free && self.destination.is_some() {
                return Ok(self.destination);
            }
            let Some((frame, read_us)) = self.held.take_if(|_| is_free) else { break };
            self.start(frame, read_us, ctx);
        }
        // A JoinGroup may wait for minutes, and other connections need the held frame's memory.
        if ctx.pressure.is_short_of_memory
            && self.held.as_ref().is_some_and(|held| held.0.len() > COPIED_FRAME_BYTES)
            && self.requests.front().is_some_and(|first| first.state.awaits_coordinator())
        {
            return Err(Some(
                "memory is short, and its large request waits behind a group request".into(),
            ));
        }
        let is_muted = self.read_interest() == ReadInterest::Muted;
        if std::mem::replace(&mut self.was_muted, is_muted) && !is_muted {
            ctx.out.network.push(Network::Resume(self.id));
        }
        Ok(None)
    }

    fn is_first_ready(&mut self, ctx: &mut Context) -> bool {
        self.requests.front().is_some_and(|first| match &first.state {
            State::Ready(_) | State::Fault(_) => true,
            State::Produce(produce) => produce.is_complete(),
            State::Fetch => self.fetches.is_ready(self.held.is_some(), ctx),
            State::Share => self.shares.is_ready(self.held.is_some(), ctx),
            State::Gather(gather) => gather.is_complete(),
            State::Throttled(_) => self.quota.deadline().is_none(),
            State::DelayedClose(close) => close.at_ms <= ctx.now.steady_ms,
            State::Lingering(until_ms) => *until_ms <= ctx.now.steady_ms,
        })
    }

    /// Responds to the first request, or begins its next step if it has another.
    fn finish_first(&mut self, ctx: &mut Context) -> Result<(), Option<String>> {
        let InFlight { header, state, mut stopwatch } =
            self.requests.pop_front().expect("it is ready");
        let mut call = self.call(header, self.first, ctx);
        self.first += 1;
        let step = match state {
            State::Ready(bytes) => Step::Reply(bytes),
            State::Fault(fault) => Step::Close(fault),
            State::DelayedClose(DelayedClose { response, cause, .. }) => {
                ctx.out.send(self.id, response);
                report_fault(self.peer, &cause, ctx);
                let state = State::Lingering(ctx.now.steady_ms + LINGER_MS);
                self.first -= 1;
                self.requests.push_front(InFlight { header, state, stopwatch });
                return Ok(());
            }
            State::Lingering(_) => return Err(None),
            State::Produce(produce) => {
                self.partitions_in_flight -= produce.partitions();
                stopwatch.kind = RequestKind::Produce;
                stopwatch.lap(Stage::Queue, call.ctx.now_us);
                let throttle_ms = self.quota.throttle_ms(call.ctx.now.steady_ms);
                let Some(step) = produce.respond(throttle_ms, &mut call).map_err(|_| None)? else {
                    // Under acks=0 no send will resume the socket, so an explicit resume must.
                    self.was_muted |= self.requests.is_empty();
                    timing::finish(stopwatch, &self.client, ctx);
                    return Ok(());
                };
                step
            }
            State::Throttled(step) => *step,
            State::Fetch | State::Share => {
                let bytes = match state {
                    State::Fetch => {
                        self.fetches.respond(&mut self.quota, &mut stopwatch, &mut call)
                    }
                    _ => self.shares.respond(&mut self.quota, &mut stopwatch, &mut call),
                };
                self.usage.count(bytes, ctx);
                ctx.request_time.count(bytes);
                self.charge_fetch(bytes, ctx);
                self.destination = self.destination.or_else(|| self.usage.destination(ctx));
                self.unsent.push(stopwatch, &self.client, ctx);
                return Ok(());
            }
            State::Gather(gather) => gather.finish(&mut stopwatch, &mut call),
        };
        match step {
            Step::Reply(mut bytes) => {
                let mutations = header.may_refuse_mutations();
                let owed_ms =
                    mutations.map_or(0, |it| self.quota.after_mutation(it, &self.client, ctx));
                if let throttle_ms @ 1.. = owed_ms.max(self.quota.throttle_ms(ctx.now.steady_ms)) {
                    bytes = api::with_throttle_time(bytes, header, throttle_ms);
                }
                ctx.out.send(self.id, bytes);
                self.unsent.push(stopwatch, &self.client, ctx);
            }
            Step::Close(fault) => return Err(Some(fault)),
            next => {
                self.first -= 1;
                let state = self.begin(next, call);
                self.requests.push_front(InFlight { header, state, stopwatch });
            }
        }
        Ok(())
    }
}
