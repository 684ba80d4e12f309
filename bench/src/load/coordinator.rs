//! A client's link to its group or transaction coordinator, with one request in flight. It finds
//! the coordinator, and repeats a request whose connection fails.
//!
//! Members join before the run's clock starts, so the pauses here go by the system's clock.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::FindCoordinatorRequest;
use kafka_protocol::protocol::{Request, StrBytes};
use penstock_client::api_name;

use super::connection::{Connection, Outcome};
use super::socket::Socket;
use super::worker::StepContext;
use super::{BACKOFF, Nanos};

/// The Java producer's pause while the coordinator is still ending the previous transaction.
const CONCURRENT_BACKOFF: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub(super) enum KeyType {
    Group = 0,
    Transaction = 1,
}

pub(super) struct Coordinator {
    /// The group id or the transactional id.
    pub key: StrBytes,
    key_type: KeyType,
    /// The connection to the coordinator, or to the broker that is asked for the coordinator.
    connection: Connection<()>,
    is_found: bool,
    /// The API key of the request in flight.
    in_flight: Option<i16>,
    not_before: Instant,
}

impl Coordinator {
    pub fn new(key: String, key_type: KeyType, ask: i32) -> Self {
        let (connection, not_before) = (Connection::closed(ask), Instant::now());
        Self { key: key.into(), key_type, connection, is_found: false, in_flight: None, not_before }
    }

    pub fn socket_mut(&mut self) -> Option<&mut Socket> {
        self.connection.socket_mut()
    }

    /// Whether a request of this type has been sent, and awaits its response.
    pub fn awaits<R: Request>(&self) -> bool {
        self.in_flight == Some(R::KEY)
    }

    /// Makes progress with a request, and returns its response once that has come. `request` is
    /// called each time that the request is sent. A request of another type is abandoned.
    pub fn call<R: Request>(
        &mut self,
        context: &mut StepContext,
        request: impl FnOnce() -> R,
    ) -> Result<Option<R::Response>> {
        self.call_in(None, context, request)
    }

    /// As [`call`](Self::call), in the given version of the request if there is one.
    pub fn call_in<R: Request>(
        &mut self,
        version: Option<i16>,
        context: &mut StepContext,
        request: impl FnOnce() -> R,
    ) -> Result<Option<R::Response>> {
        if !self.is_found {
            self.find(context)?;
        }
        if self.is_found { self.exchange(version, context, request) } else { Ok(None) }
    }

    /// Notices a connection that the broker has closed while no request was in flight.
    pub fn idle(&mut self, context: &mut StepContext) {
        if self.in_flight.is_none() {
            self.connection.next::<FindCoordinatorRequest>(context);
        }
    }

    fn find(&mut self, context: &mut StepContext) -> Result<()> {
        let (key, key_type) = (self.key.clone(), self.key_type as i8);
        let request = || FindCoordinatorRequest::default().with_key(key).with_key_type(key_type);
        let Some(response) = self.exchange(None, context, request)? else { return Ok(()) };
        let node = response.node_id.0;
        if !self.accepts(response.error_code, context)? {
            return Ok(());
        } else if !context.routes.addresses.contains_key(&node) {
            context.shared.router.request_refresh();
            self.pause(Duration::from_nanos(BACKOFF), context);
            return Ok(());
        }
        self.is_found = true;
        if self.connection.node != node {
            self.connection = Connection::closed(node);
        }
        Ok(())
    }

    fn exchange<R: Request>(
        &mut self,
        version: Option<i16>,
        context: &mut StepContext,
        request: impl FnOnce() -> R,
    ) -> Result<Option<R::Response>> {
        if self.in_flight.take_if(|key| *key != R::KEY).is_some() {
            self.connection = Connection::closed(self.connection.node);
        }
        if self.in_flight.is_none() {
            self.idle(context);
            if !has_come(self.not_before, context) {
                return Ok(None);
            }
            self.connection.reopen(context)?;
            if self.connection.is_closed() {
                self.look_elsewhere(context);
            }
            let socket = self.connection.socket().filter(|_| self.connection.is_ready(context.now));
            let Some(socket) = socket else { return Ok(None) };
            let version = (version.or(socket.versions.newest::<R>()))
                .with_context(|| format!("the broker does not support {}", api_name::<R>()))?;
            let mut body = Vec::new();
            request().encode(&mut body, version)?;
            self.connection.send::<R>(version, vec![body.into()], true, (), context);
            self.in_flight = Some(R::KEY);
        }
        self.connection.flush(context);
        let Some(((), outcome)) = self.connection.next::<R>(context) else { return Ok(None) };
        self.in_flight = None;
        // The caller's next step follows at once.
        context.wake_by(context.now);
        let Outcome::Response(response) = outcome else {
            self.look_elsewhere(context);
            return Ok(None);
        };
        Ok(Some(response))
    }

    /// Whether a response's error code means success. After a retriable error, the next request
    /// waits or goes to the new coordinator. Any other error ends the run.
    pub fn accepts(&mut self, code: i16, context: &mut StepContext) -> Result<bool> {
        let Some(error) = ResponseError::try_from_code(code) else { return Ok(true) };
        match error {
            ConcurrentTransactions => {
                self.pause(CONCURRENT_BACKOFF, context);
                return Ok(false);
            }
            NotCoordinator | CoordinatorNotAvailable => self.look_elsewhere(context),
            _ if error.is_retriable() => self.pause(Duration::from_nanos(BACKOFF), context),
            _ => bail!("the coordinator of {} returned {error}{}", self.key, advice(error)),
        }
        context.shared.control.note_error(&error.to_string());
        Ok(false)
    }

    /// Forgets the coordinator, and prepares to ask the next broker for it.
    fn look_elsewhere(&mut self, context: &mut StepContext) {
        let (nodes, node) = (context.routes.addresses.keys(), self.connection.node);
        let next = nodes.clone().find(|other| **other > node).or(nodes.min()).unwrap_or(&node);
        (self.connection, self.is_found) = (Connection::closed(*next), false);
        self.pause(Duration::from_nanos(BACKOFF), context);
    }

    fn pause(&mut self, length: Duration, context: &mut StepContext) {
        self.not_before = Instant::now() + length;
        has_come(self.not_before, context);
    }
}

/// Whether `time` has come. If it has not, the worker wakes by then.
pub(super) fn has_come(time: Instant, context: &mut StepContext) -> bool {
    let left = time.saturating_duration_since(Instant::now());
    if !left.is_zero() {
        context.wake_by(context.now + left.as_nanos() as Nanos);
    }
    left.is_zero()
}

fn advice(error: ResponseError) -> &'static str {
    match error {
        GroupAuthorizationFailed => {
            ". The user needs all on the groups that begin with penstock-bench-"
        }
        UnsupportedVersion => ". The broker has this --group-protocol turned off",
        ProducerFenced | InvalidProducerEpoch | InvalidTxnState => {
            ". The transaction was aborted, perhaps by its timeout, so the run cannot be checked"
        }
        _ => "",
    }
}
