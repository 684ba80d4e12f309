//! A blocking client. It keeps a connection to each broker, routes each request, and retries
//! retriable errors until its timeout.

mod connection;
mod dial;
mod leaders;
mod metadata;
mod versions;

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::thread::sleep;
use std::time::{Duration, Instant};

use kafka_protocol::protocol::Request;
use penstock_core::{Endpoint, NodeId};

use crate::{Dialer, Error, Result, TopicPartition};
pub use connection::Connection;
pub use dial::dial;
pub(crate) use leaders::by_topic;
pub use versions::{Versions, api_name};

const DEFAULT_PORT: u16 = 9092;
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const MIN_REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// Reads `HOST[:PORT]`, with or without a listener's name in front.
pub fn parse_address(text: &str) -> Result<Endpoint> {
    let bare = text.trim().rsplit("://").next().unwrap_or_default();
    let address = Endpoint::parse(bare).or(Endpoint::parse(&format!("{bare}:{DEFAULT_PORT}")));
    let address = address.filter(|address| !address.host.is_empty());
    address.ok_or_else(|| Error::Invalid(format!("`{text}` is not HOST or HOST:PORT")))
}

#[derive(Default)]
pub struct Client {
    bootstrap: Vec<Endpoint>,
    dialer: Dialer,
    timeout: Duration,
    connections: HashMap<Endpoint, Connection>,
    /// A broker that is reached at the bootstrap address, whatever it advertises.
    pub(crate) host: Option<(NodeId, Endpoint)>,
    /// The host name in the certificate of the broker in `host`.
    host_name: Option<String>,
    /// The address that last responded to `call_any`, which is tried first next time.
    last_responder: Option<Endpoint>,
    /// The brokers that are known not to respond, for which no request waits.
    pub unresponsive: BTreeSet<NodeId>,
    /// The routes from the latest metadata. Every retry clears the leaders and the controller.
    pub(crate) brokers: BTreeMap<NodeId, Endpoint>,
    pub(crate) controller: Option<NodeId>,
    pub(crate) leaders: HashMap<TopicPartition, NodeId>,
}

impl Client {
    /// Connects in plaintext, and fails at once if no address responds. Later operations are each
    /// retried for `timeout`.
    pub fn connect(bootstrap: &[Endpoint], timeout: Duration) -> Result<Self> {
        Self::connect_with(bootstrap, Dialer::default(), timeout)
    }

    /// Like [`connect`](Self::connect), with the dialer's TLS and SASL settings.
    pub fn connect_with(bootstrap: &[Endpoint], dialer: Dialer, timeout: Duration) -> Result<Self> {
        let mut client = Self::new(bootstrap, dialer, timeout);
        let first = client.refresh(Some(&[]));
        first.map_err(|error| dial::explain_first_failure(error, &client.dialer))?;
        Ok(client)
    }

    /// Connects a client that runs inside broker `id`, which listens at `address` and advertises
    /// `name`.
    pub fn connect_inside(
        id: NodeId,
        address: Endpoint,
        name: &str,
        dialer: Dialer,
        timeout: Duration,
    ) -> Result<Self> {
        let mut client = Self::new(std::slice::from_ref(&address), dialer, timeout);
        (client.host, client.host_name) = (Some((id, address)), Some(name.into()));
        client.refresh(Some(&[]))?;
        Ok(client)
    }

    fn new(bootstrap: &[Endpoint], dialer: Dialer, timeout: Duration) -> Self {
        let timeout = timeout.min(LONGEST_TIMEOUT);
        Self { bootstrap: bootstrap.into(), dialer, timeout, ..Self::default() }
    }

    pub fn dialer(&self) -> &Dialer {
        &self.dialer
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The timeout of one request, which leaves time to try another broker if this one hangs.
    fn request_timeout(&self) -> Duration {
        (self.timeout / 3).max(MIN_REQUEST_TIMEOUT)
    }

    /// The value for a request's timeout field, so that the broker gives up before this client
    /// does.
    pub(crate) fn broker_timeout_ms(&self) -> i32 {
        (self.request_timeout() * 4 / 5).as_millis() as i32
    }

    pub(crate) fn connection(&mut self, address: &Endpoint) -> Result<&mut Connection> {
        let request_timeout = self.request_timeout();
        if self.connections.get(address).is_some_and(Connection::is_expiring) {
            self.connections.remove(address);
        }
        let is_host = self.host.as_ref().is_some_and(|(_, own)| own == address);
        let name = self.host_name.as_ref().filter(|_| is_host).unwrap_or(&address.host);
        Ok(match self.connections.entry(address.clone()) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(slot) => {
                slot.insert(Connection::open(address, name, &self.dialer, request_timeout)?)
            }
        })
    }

    fn call_at<R: Request>(&mut self, at: &Endpoint, request: &R) -> Result<R::Response> {
        let response = self.connection(at)?.call(request);
        if let Err(Error::Network { .. } | Error::Denied { .. } | Error::NotKafka { .. }) = response
        {
            self.connections.remove(at);
        }
        response
    }

    /// Sends a request to one broker, without retries.
    pub fn call<R: Request>(&mut self, broker: NodeId, request: &R) -> Result<R::Response> {
        if self.unresponsive.contains(&broker) {
            return Err(Error::Unavailable(format!("broker {broker} does not respond")));
        }
        let address = self.brokers.get(&broker).cloned();
        let address =
            address.ok_or_else(|| Error::Unavailable(format!("broker {broker} is down")))?;
        self.call_at(&address, request)
    }

    /// Runs `work` on the connection to one broker, and closes that connection if `work` fails. A new
    /// connection must lead to the cluster with this id.
    pub(crate) fn with_broker<T>(
        &mut self,
        broker: NodeId,
        cluster_id: &str,
        work: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let address = self.brokers.get(&broker).cloned();
        let address =
            address.ok_or_else(|| Error::Unavailable(format!("broker {broker} is down")))?;
        if self.connections.get(&address).is_none_or(Connection::is_expiring)
            && self.cluster_id_at(broker)?.unwrap_or_default() != cluster_id
        {
            self.connections.remove(&address);
            return Err(Error::Unavailable(format!("{address} belongs to another cluster")));
        }
        work(self.connection(&address)?).inspect_err(|_| drop(self.connections.remove(&address)))
    }

    /// Closes every connection, and keeps the routes.
    pub(crate) fn disconnect(&mut self) {
        self.connections.clear();
    }

    /// Runs `work` for each of these live brokers at once, each with a client of its own.
    pub(crate) fn in_parallel<T: Send>(
        &mut self,
        brokers: impl IntoIterator<Item = NodeId>,
        work: impl Fn(&mut Self, NodeId) -> Result<T> + Sync,
    ) -> BTreeMap<NodeId, Result<T>> {
        std::thread::scope(|scope| {
            let start = |broker| {
                let mut client = Self::new(&self.bootstrap, self.dialer.clone(), self.timeout);
                let open =
                    self.brokers.get(&broker).and_then(|at| self.connections.remove_entry(at));
                client.connections.extend(open);
                client.brokers = self.brokers.clone();
                client.unresponsive = self.unresponsive.clone();
                let work = &work;
                let run = move || (work(&mut client, broker), client.connections);
                (broker, std::thread::Builder::new().spawn_scoped(scope, run))
            };
            let threads: Vec<_> = brokers.into_iter().map(start).collect();
            let outcomes = threads.into_iter().map(|(broker, thread)| match thread {
                Ok(thread) => {
                    let (outcome, connections) = thread.join().expect("a request does not panic");
                    self.connections.extend(connections);
                    (broker, outcome)
                }
                Err(error) => {
                    (broker, Err(Error::Invalid(format!("cannot start a thread: {error}"))))
                }
            });
            outcomes.collect()
        })
    }

    /// Sends a request to each known address until one responds.
    pub(crate) fn call_any<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        let mut candidates: Vec<_> = self.last_responder.take().into_iter().collect();
        for address in self.brokers.values().chain(&self.bootstrap) {
            if !candidates.contains(address) {
                candidates.push(address.clone());
            }
        }
        let mut failures = Vec::new();
        for address in candidates {
            match self.call_at(&address, request) {
                Ok(response) => {
                    self.last_responder = Some(address);
                    return Ok(response);
                }
                Err(error) => failures.push(error),
            }
        }
        Err(Error::of_all(failures))
    }

    /// Sends a request to the address that last responded, without retries.
    pub(crate) fn call_last_responder<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        match self.last_responder.clone() {
            Some(last_responder) => self.call_at(&last_responder, request),
            None => self.call_any(request),
        }
    }

    /// Sends a request to the broker that metadata names as the controller, without retries.
    pub(crate) fn call_controller<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        if self.controller.is_none() {
            self.refresh(Some(&[]))?;
        }
        match self.controller {
            Some(controller) => self.call(controller, request),
            None => Err(Error::Unavailable("the cluster has no controller".into())),
        }
    }

    /// Repeats `attempt` after retriable errors, until the client's timeout.
    pub fn retry<T>(&mut self, attempt: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        self.retry_for(self.timeout, attempt)
    }

    pub(crate) fn retry_for<T>(
        &mut self,
        limit: Duration,
        mut attempt: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            match attempt(self) {
                Err(error) if error.is_retriable() && start.elapsed() >= limit => {
                    return Err(Error::TimedOut { after: limit, last: error.into() });
                }
                Err(error) if error.is_retriable() => sleep(pause),
                outcome => return outcome,
            }
            pause = (pause * 2).min(LONGEST_PAUSE);
            self.controller = None;
            self.leaders.clear();
        }
    }

    /// Waits briefly for a change to reach every broker, so that the next command sees it on any of
    /// them. The change is already committed, so a broker that fails or lags is not an error.
    pub(crate) fn await_propagation(
        &mut self,
        mut shows: impl FnMut(&mut Self, NodeId) -> Result<bool>,
    ) {
        let mut behind: Vec<_> = self.brokers.keys().copied().collect();
        let _ = self.retry_for(self.request_timeout() / 2, |client| {
            behind.retain(|broker| matches!(shows(client, *broker), Ok(false)));
            if behind.is_empty() { Ok(()) } else { Err(Error::Unavailable(String::new())) }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_lack_its_port_or_carry_a_listener_name() {
        for (typed, meant) in [
            ("kafka", Some("kafka:9092")),
            ("[::1]", Some("[::1]:9092")),
            (" PLAINTEXT://10.0.0.1:19092", Some("10.0.0.1:19092")),
            ("kafka:99999", None),
            (":9092", None),
            ("", None),
        ] {
            assert_eq!(parse_address(typed).ok().map(|a| a.to_string()).as_deref(), meant);
        }
    }
}
