//! One connection to one broker, with one request in flight.

use std::io::{self, ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::messages::ApiVersionsRequest;
use kafka_protocol::protocol::Request;
use penstock_core::Endpoint;
use penstock_protocol::{decode_response, encode_request, frame};
use penstock_security::{Channel, Dialer, SecuredChannel};

use super::dial::{connection_error, dial};
use super::versions::{Versions, api_name};
use crate::{Error, Result, check};

const CLIENT_ID: &str = "penstock-admin";
const MAX_API_VERSIONS_BYTES: usize = 64 << 10;
const MAX_RESPONSE_BYTES: usize = 1 << 30;
/// Responses of at least this size share so many buffers, since new memory costs a page fault for each page.
const LARGE_BYTES: usize = 64 << 10;
const LARGE_BUFFERS: usize = 3;
/// The first bytes of a TLS alert record.
const TLS_ALERT: [u8; 2] = [21, 3];

/// A connection must be dropped after a network or decoding error, which leaves it out of step.
pub struct Connection {
    address: Endpoint,
    channel: Channel,
    /// When to replace the connection, well before its SASL session expires.
    replace_at: Option<Instant>,
    versions: Versions,
    correlation_id: i32,
    timeout: Duration,
    /// The buffers of the latest large responses. One is used again once its response has been dropped.
    buffers: Vec<Bytes>,
}

impl Connection {
    /// Connects and negotiates API versions. Each request is limited to `timeout`. The broker's
    /// certificate must be valid for `name`.
    pub fn open(
        address: &Endpoint,
        name: &str,
        dialer: &Dialer,
        timeout: Duration,
    ) -> Result<Self> {
        let SecuredChannel { channel, session } = dial(address, name, dialer, timeout / 2)?;
        let mut connection = Self {
            address: address.clone(),
            channel,
            replace_at: session.and_then(|session| Instant::now().checked_add(session / 4 * 3)),
            versions: Versions::default(),
            correlation_id: 0,
            timeout: timeout / 2,
            buffers: Vec::new(),
        };
        // Every broker supports version 0 of ApiVersions.
        let api_versions =
            connection.exchange(&ApiVersionsRequest::default(), 0, MAX_API_VERSIONS_BYTES)?;
        check(api_versions.error_code, None, address)?;
        connection.versions = Versions::of(&api_versions);
        connection.timeout = timeout;
        Ok(connection)
    }

    /// Whether the SASL session is about to expire, so that a new connection is needed.
    pub fn is_expiring(&self) -> bool {
        self.replace_at.is_some_and(|time| time <= Instant::now())
    }

    /// The newest version of a request that both sides support.
    pub fn version<R: Request>(&self) -> Result<i16> {
        let unsupported =
            || Error::Unsupported { address: self.address.clone(), api: api_name::<R>() };
        self.versions.newest::<R>().ok_or_else(unsupported)
    }

    pub fn into_versions(self) -> Versions {
        self.versions
    }

    pub fn call<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        self.exchange(request, self.version::<R>()?, MAX_RESPONSE_BYTES)
    }

    /// Whether the broker has a version of a request, even one that [`call`](Self::call) never uses.
    pub(crate) fn has_version<R: Request>(&self, version: i16) -> bool {
        self.versions.has::<R>(version)
    }

    pub(crate) fn call_in<R: Request>(&mut self, request: &R, version: i16) -> Result<R::Response> {
        self.exchange(request, version, MAX_RESPONSE_BYTES)
    }

    fn exchange<R: Request>(
        &mut self,
        request: &R,
        version: i16,
        max_bytes: usize,
    ) -> Result<R::Response> {
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let request =
            encode_request(request, version, self.correlation_id, CLIENT_ID).map_err(|cause| {
                Error::Invalid(format!("{} v{version} cannot carry this: {cause}", api_name::<R>()))
            })?;
        let has_tls = self.channel.tls.is_some();
        let mut stream =
            DeadlineStream { channel: &mut self.channel, deadline: Instant::now() + self.timeout };
        let connection_error = |cause: io::Error| connection_error(&self.address, &cause);
        let not_kafka = |cause: String| Error::NotKafka { address: self.address.clone(), cause };

        stream.write_all(&request).and_then(|()| stream.flush()).map_err(connection_error)?;
        let free = self.buffers.iter().position(Bytes::is_unique);
        let mut buffer = free.map_or(Vec::new(), |at| self.buffers.remove(at).into());
        let mut body = match frame::read_into(&mut stream, max_bytes, &mut buffer)
            .map_err(connection_error)?
        {
            Ok(size @ ..LARGE_BYTES) => Bytes::copy_from_slice(&buffer[..size]),
            Ok(size) => {
                self.buffers.truncate(LARGE_BUFFERS - 1);
                self.buffers.insert(0, buffer.into());
                self.buffers[0].slice(..size)
            }
            Err(prefix) if !has_tls && prefix.starts_with(&TLS_ALERT) => {
                let cause = "the listener speaks TLS. Set security.protocol to SSL or SASL_SSL in a \
                             --command-config file";
                return Err(Error::Denied { address: self.address.clone(), cause: cause.into() });
            }
            Err(prefix) => {
                let start = prefix.escape_ascii();
                return Err(not_kafka(format!("its response begins \"{start}\"")));
            }
        };
        let garbled =
            |cause| not_kafka(format!("its {} response is garbled: {cause}", api_name::<R>()));
        let (correlation_id, response) =
            decode_response::<R>(&mut body, version).map_err(garbled)?;
        if correlation_id != self.correlation_id {
            return Err(not_kafka("its response has the wrong correlation id".into()));
        }
        Ok(response)
    }
}

/// Applies one deadline to a whole request and response, however slowly the bytes arrive.
struct DeadlineStream<'a> {
    channel: &'a mut Channel,
    deadline: Instant,
}

impl DeadlineStream<'_> {
    fn time_left(&self) -> io::Result<Duration> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(ErrorKind::TimedOut.into()) } else { Ok(left) }
    }
}

impl Read for DeadlineStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.channel.socket.set_read_timeout(Some(self.time_left()?))?;
        self.channel.read(buffer)
    }
}

impl Write for DeadlineStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.channel.socket.set_write_timeout(Some(self.time_left()?))?;
        self.channel.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.channel.flush()
    }
}
