//! The client's side of SASL authentication. It blocks, and hashes the password on the calling
//! thread.

use std::io::{self, ErrorKind, Read, Write};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use kafka_protocol::protocol::Request;
use penstock_config::SaslCredentials;
use penstock_core::access::{Mechanism, Scram};
use penstock_protocol::{decode_response, encode_request, frame, text};

use super::controller;
use super::scram::{self, attribute, binary_attribute};

const MAX_RESPONSE_BYTES: usize = 64 << 10;
/// The most SCRAM iterations accepted: more than any broker uses, and too few to hang a client.
const MAX_ITERATIONS: u32 = 1 << 20;
const CLIENT_ID: &str = "penstock";
/// The version of both SaslHandshake and SaslAuthenticate.
const VERSION: i16 = 1;

/// How SASL tokens are framed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Version 1 of Kafka's SaslHandshake and SaslAuthenticate requests.
    Broker,
    Controller,
}

fn denied(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, format!("authentication failed: {cause}"))
}

fn garbled() -> io::Error {
    denied("the response is not that of a SASL listener; check security.protocol")
}

/// Authenticates, and returns the session's lifetime if the server limits it. For OAUTHBEARER, the
/// password must be the token.
pub(crate) fn authenticate(
    stream: &mut (impl Read + Write),
    credentials: &SaslCredentials,
    dialect: Dialect,
) -> io::Result<Option<Duration>> {
    if dialect == Dialect::Controller {
        let mut ask = |body: &[u8]| {
            let reply = round_trip(stream, &frame::of(&[body]))?;
            controller::read_reply(&reply).ok_or_else(garbled)?.map_err(denied)
        };
        ask(&controller::opening(credentials.mechanism))?;
        return prove(credentials, ask).map(|()| None);
    }
    handshake(stream, credentials.mechanism)?;
    let mut lifetime_ms = 0;
    prove(credentials, |token| {
        let request = SaslAuthenticateRequest::default().with_auth_bytes(token.to_vec().into());
        let response = call(stream, &request)?;
        lifetime_ms = response.session_lifetime_ms;
        match response.error_code {
            0 => Ok(response.auth_bytes.into()),
            _ => Err(denied(response.error_message.unwrap_or_default())),
        }
    })?;
    Ok((lifetime_ms > 0).then(|| Duration::from_millis(lifetime_ms as u64)))
}

fn handshake(stream: &mut (impl Read + Write), mechanism: Mechanism) -> io::Result<()> {
    let name = mechanism.name();
    let response = call(stream, &SaslHandshakeRequest::default().with_mechanism(text(name)))?;
    let enabled: Vec<_> = response.mechanisms.iter().map(|it| it.as_str()).collect();
    match response.error_code {
        0 => Ok(()),
        _ if enabled.is_empty() => {
            Err(denied("the listener does not use SASL; check security.protocol"))
        }
        _ => Err(denied(format!("the listener has {}, and not {name}", enabled.join(", ")))),
    }
}

fn call<R: Request>(stream: &mut (impl Read + Write), request: &R) -> io::Result<R::Response> {
    let request = encode_request(request, VERSION, 0, CLIENT_ID).map_err(denied)?;
    let response = decode_response::<R>(&mut round_trip(stream, &request)?, VERSION);
    response.map(|(_, response)| response).map_err(|_| garbled())
}

fn round_trip(stream: &mut (impl Read + Write), request: &[u8]) -> io::Result<bytes::Bytes> {
    stream.write_all(request)?;
    stream.flush()?;
    frame::read(stream, MAX_RESPONSE_BYTES)?.map_err(|_| garbled())
}

pub(super) fn prove(
    credentials: &SaslCredentials,
    mut ask: impl FnMut(&[u8]) -> io::Result<Vec<u8>>,
) -> io::Result<()> {
    let (user, password) = (&credentials.user, credentials.password.expose());
    if let Some(endpoint) = &credentials.token_endpoint {
        let extensions =
            endpoint.extensions.iter().map(|(key, it)| format!("{key}={}\x01", it.expose()));
        let extensions: String = extensions.collect();
        // Kafka refuses a token with a challenge that describes the error.
        return match &ask(format!("n,,\x01auth=Bearer {password}\x01{extensions}\x01").as_bytes())?
            [..]
        {
            [] => Ok(()),
            error => Err(denied(String::from_utf8_lossy(error).escape_debug())),
        };
    }
    let Mechanism::Scram(scram) = credentials.mechanism else {
        return ask(format!("\0{user}\0{password}").as_bytes()).map(drop);
    };
    let mut ask =
        |message: String| String::from_utf8(ask(message.as_bytes())?).map_err(|_| garbled());
    let own_nonce = scram::random_text();
    let first = format!("n={},r={own_nonce}", user.replace('=', "=3D").replace(',', "=2C"));
    let challenge = ask(format!("n,,{first}"))?;
    let read = || {
        let iterations = attribute(&challenge, "i")?.parse().ok();
        let iterations = iterations
            .filter(|count| (*Scram::ITERATIONS.start()..=MAX_ITERATIONS).contains(count))?;
        let nonce = attribute(&challenge, "r").filter(|nonce| nonce.starts_with(&own_nonce))?;
        Some((nonce, binary_attribute(&challenge, "s")?, iterations))
    };
    let (nonce, salt, iterations) =
        read().ok_or_else(|| denied("the server's SCRAM challenge is invalid"))?;
    let salted = scram::salted_password(scram, password.as_bytes(), &salt, iterations);
    let (keys, last) =
        (scram::credential(scram, &salted, &salt, iterations), format!("c=biws,r={nonce}"));
    let sign = |key| scram::sign(scram, key, format!("{first},{challenge},{last}").as_bytes());
    let proof = scram::xor(&scram::client_key(scram, &salted), &sign(&keys.stored_key));
    let answer = ask(format!("{last},p={}", BASE64_STANDARD.encode(proof)))?;
    match binary_attribute(&answer, "v") {
        Some(signature) if scram::are_equal(&signature, &sign(&keys.server_key)) => Ok(()),
        _ => Err(denied("the server does not know this user's credential")),
    }
}
