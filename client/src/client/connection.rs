//! One connection to one broker, with one request in flight.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use kafka_protocol::protocol::Request;
use penstock_core::Endpoint;
use penstock_protocol::{decode_response, encode_request, frame};
use penstock_security::{Channel, Dialer, Greeted};

use super::dial::{dial, lost};
use crate::error::check;
use crate::{Error, Result};

const CLIENT_ID: &str = "penstock-admin";
const MAX_GREETING_BYTES: usize = 64 << 10;
const MAX_REPLY_BYTES: usize = 1 << 30;
/// How a TLS alert begins.
const TLS_ALERT: [u8; 2] = [21, 3];

/// After an error of the network or of decoding, it is out of step and must be dropped.
pub struct Connection {
    address: Endpoint,
    channel: Channel,
    /// Well before its login runs out, if that does.
    spent_at: Option<Instant>,
    versions: HashMap<i16, RangeInclusive<i16>>,
    correlation_id: i32,
    patience: Duration,
}

/// The versions whose fields this crate fills in. Later ones name topics by id, or batch their keys.
fn spoken<R: Request>() -> RangeInclusive<i16> {
    match ApiKey::try_from(R::KEY) {
        Ok(ApiKey::Produce | ApiKey::Fetch) => R::VERSIONS.min..=12,
        Ok(ApiKey::Metadata) => 4..=12,
        Ok(ApiKey::DeleteTopics) => 1..=5,
        Ok(ApiKey::FindCoordinator) => 0..=3,
        Ok(ApiKey::OffsetFetch) => 2..=7,
        _ => R::VERSIONS.min..=R::VERSIONS.max,
    }
}

fn api_name<R: Request>() -> String {
    ApiKey::try_from(R::KEY).map_or(format!("API {}", R::KEY), |key| format!("{key:?}"))
}

impl Connection {
    /// Connects and learns the broker's versions. No answer is awaited for longer than `patience`.
    /// The broker's certificate must be for `name`.
    pub fn open(
        address: &Endpoint,
        name: &str,
        dialer: &Dialer,
        patience: Duration,
    ) -> Result<Self> {
        let Greeted { channel, session } = dial(address, name, dialer, patience / 2)?;
        let mut connection = Self {
            address: address.clone(),
            channel,
            spent_at: session.and_then(|session| Instant::now().checked_add(session / 4 * 3)),
            versions: HashMap::new(),
            correlation_id: 0,
            patience: patience / 2,
        };
        // Every broker answers version 0.
        let greeting =
            connection.exchange(&ApiVersionsRequest::default(), 0, MAX_GREETING_BYTES)?;
        check(greeting.error_code, None, address)?;
        let apis = greeting.api_keys.iter();
        connection.versions = apis.map(|a| (a.api_key, a.min_version..=a.max_version)).collect();
        connection.patience = patience;
        Ok(connection)
    }

    /// Whether it should give way to one with a fresh login.
    pub(super) fn is_spent(&self) -> bool {
        self.spent_at.is_some_and(|time| time <= Instant::now())
    }

    /// The newest version of a request that both sides speak.
    pub fn version<R: Request>(&self) -> Result<i16> {
        let theirs = self.versions.get(&R::KEY);
        let version = theirs.and_then(|theirs| spoken::<R>().rfind(|v| theirs.contains(v)));
        version.ok_or_else(|| Error::Unsupported {
            address: self.address.clone(),
            api: api_name::<R>(),
        })
    }

    pub fn call<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        self.exchange(request, self.version::<R>()?, MAX_REPLY_BYTES)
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
            Timed { channel: &mut self.channel, deadline: Instant::now() + self.patience };
        let lost = |cause: io::Error| lost(&self.address, &cause);
        let alien = |cause: String| Error::NotKafka { address: self.address.clone(), cause };

        stream.write_all(&request).and_then(|()| stream.flush()).map_err(lost)?;
        let mut body = match frame::read(&mut stream, max_bytes).map_err(lost)? {
            Ok(body) => body,
            Err(prefix) if !has_tls && prefix.starts_with(&TLS_ALERT) => {
                let cause = "the listener speaks TLS. Set security.protocol to SSL or SASL_SSL in a \
                             --command-config file";
                return Err(Error::Denied { address: self.address.clone(), cause: cause.into() });
            }
            Err(prefix) => {
                return Err(alien(format!("its answer begins \"{}\"", prefix.escape_ascii())));
            }
        };
        let garbled = |cause| alien(format!("its {} answer is garbled: {cause}", api_name::<R>()));
        let (correlation_id, response) =
            decode_response::<R>(&mut body, version).map_err(garbled)?;
        if correlation_id != self.correlation_id {
            return Err(alien("its answer is not to the request that was sent".into()));
        }
        Ok(response)
    }
}

/// Holds a whole exchange to one deadline, however slowly its bytes trickle.
struct Timed<'a> {
    channel: &'a mut Channel,
    deadline: Instant,
}

impl Timed<'_> {
    fn time_left(&self) -> io::Result<Duration> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(ErrorKind::TimedOut.into()) } else { Ok(left) }
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.channel.socket.set_read_timeout(Some(self.time_left()?))?;
        self.channel.read(buffer)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.channel.socket.set_write_timeout(Some(self.time_left()?))?;
        self.channel.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.channel.flush()
    }
}
